"""Fractional convolution in plain PyTorch.

Each axis is either folded into the weight, or sampled: the input is interpolated at every tap, with
each output's taps side by side, so that conv2d steps over them with a stride of the tap count.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fracconv.backends import is_exporting
from fracconv.checks import MAX_SIDE, FieldLike, IntPair, autocast_conv, check_conv
from fracconv.layout import is_channels_last, laid_out_like
from fracconv.taps import MAX_FOLDED_FIELD, exact_dilation, fold, folded_radius, tap_positions


def frac_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    field: FieldLike,
    stride: IntPair = 1,
    groups: int = 1,
) -> Tensor:
    """See `fracconv.frac_conv2d`."""
    input, weight, bias = autocast_conv(input, weight, bias)
    field, stride, groups = check_conv(input, weight, bias, field, stride, groups)
    if input.dim() == 3:
        return frac_conv2d(input[None], weight, bias, field=field, stride=stride, groups=groups)[0]

    kernel_size = [int(size) for size in weight.shape[2:]]
    sides: Sequence[float | Tensor]
    sides = _tensor_sides(field, kernel_size) if isinstance(field, Tensor) else field
    x, steps, padding, dilation = input, [min(step, MAX_SIDE) for step in stride], [0, 0], [1, 1]
    for axis in (0, 1):
        taps, side = kernel_size[axis], sides[axis]
        if isinstance(side, Tensor) or _is_worth_sampling(taps, side, weight.shape[0] // groups):
            x, steps[axis] = _sample(x, 2 + axis, taps, side, steps[axis]), taps
            continue
        padding[axis] = folded_radius(taps, side)
        if spacing := exact_dilation(taps, side):
            dilation[axis] = spacing
        else:
            weight = fold(weight, 2 + axis, side)
    output = F.conv2d(
        x.to(input.dtype), weight.to(input.dtype), bias, steps, padding, dilation, groups
    )
    return output if is_exporting() else laid_out_like(output, input)


def _tensor_sides(field: Tensor, kernel_size: list[int]) -> list[Tensor]:
    sides = [field[axis] if kernel_size[axis] > 1 else field[axis].nan_to_num() for axis in (0, 1)]
    nan_unless_finite = (sides[0] * 0 + sides[1] * 0).detach()
    # Not clamp, whose gradient at exactly 1 differs between releases of torch.
    return [torch.where(side < 1, 1, side) + nan_unless_finite for side in sides]


def _is_worth_sampling(taps: int, field: float, outputs_per_group: int) -> bool:
    if taps == 1 or field > MAX_FOLDED_FIELD:
        return taps > 1
    if is_exporting() or exact_dilation(taps, field):
        return False
    # Interpolating one tap costs about as much as 160 multiply-adds do within conv2d.
    extra_pixels = 2 * folded_radius(taps, field) + 1 - taps
    return extra_pixels * max(outputs_per_group, 16) > 160 * taps


def _sample(x: Tensor, dim: int, taps: int, field: float | Tensor, stride: int) -> Tensor:
    size = x.shape[dim]
    outward = torch.arange(1 - taps, taps, 2, device=x.device).sign()
    # Measured outwards, so that on a pixel the gradient is the one for a growing field.
    reach = tap_positions(taps, field, x.device) * outward
    whole = reach.detach().floor()
    near = whole.nan_to_num().clamp(max=MAX_SIDE).long() * outward
    centres = torch.arange(0, size, stride, device=x.device)[:, None]

    dtype = torch.promote_types(x.dtype, torch.float32)
    padded = F.pad(x.to(dtype), (1, 0) if dim == 3 else (0, 0, 1, 0))
    # index_select is quick only when whole rows of memory move.
    last = not is_exporting() and is_channels_last(x)
    padded, dim = (padded.permute(0, 2, 3, 1), dim - 1) if last else (padded, dim)

    def pixels_at(offsets: Tensor) -> Tensor:
        index = (centres + offsets).flatten()
        return padded.index_select(dim, torch.where((index >= 0) & (index < size), index + 1, 0))

    fraction = (reach - whole + torch.zeros_like(centres)).reshape(-1, *[1] * (3 - dim)).to(dtype)
    samples = torch.lerp(pixels_at(near), pixels_at(near + outward), fraction)
    return samples.permute(0, 3, 1, 2) if last else samples
