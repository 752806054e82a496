"""Fractional convolution, defined: sample the input at every tap, then weigh and sum."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fracconv.autocast import autocast_conv, without_autocast
from fracconv.checks import MAX_SIDE, FieldLike, IntPair, check_conv
from fracconv.layout import laid_out_like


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

    if isinstance(field, Tensor):
        field = acting_field(field, weight.shape[2:])
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    rows = sample(x, 2, weight.shape[2], field[0], stride[0])  # (N, C, kh, y, W)
    samples = sample(rows, 4, weight.shape[3], field[1], stride[1])  # (N, C, kh, y, kw, x)
    with without_autocast(input.device.type):
        output = torch.einsum(
            "ngcaybx,gocab->ngoyx",
            samples.unflatten(1, (groups, weight.shape[1])),
            weight.to(x.dtype).unflatten(0, (groups, -1)),
        ).flatten(1, 2)
    if bias is not None:
        output = output + bias[:, None, None]
    return laid_out_like(output.to(input.dtype), input)


def sample(x: Tensor, dim: int, taps: int, field: float | Tensor, stride: int) -> Tensor:
    """Replaces axis `dim` by (taps, outputs): x, interpolated at each tap of each output.

    Tap i lies (i - (taps - 1) / 2) (field - 1) / (taps - 1) pixels from the output's centre. It
    mixes the pixel nearer the centre with the next one outwards, so for a tap that lies on a pixel
    the gradient is that of a growing field.
    """
    # In float64 where the device has it, which is exact wherever a tap lies on a pixel.
    precise = torch.float32 if x.device.type == "mps" else torch.float64
    half_steps = torch.arange(1 - taps, taps, 2, device=x.device)
    span = (field.to(precise) if isinstance(field, Tensor) else min(field, 1e30)) - 1
    distance = half_steps.abs().to(precise) * span / (2 * max(taps - 1, 1))
    whole, outward = distance.detach().floor(), half_steps.sign()
    near = whole.nan_to_num().clamp(max=MAX_SIDE).long() * outward

    size, later_axes = x.shape[dim], x.dim() - 1 - dim
    centres = torch.arange(0, size, min(stride, MAX_SIDE), device=x.device)
    padded = F.pad(x, [0, 0] * later_axes + [1, 0])  # Index 0 stands for all that is outside.

    def pixels_at(offsets: Tensor) -> Tensor:
        index = (offsets[:, None] + centres).flatten()
        found = padded.index_select(dim, torch.where((index >= 0) & (index < size), index + 1, 0))
        return found.reshape(*x.shape[:dim], taps, centres.shape[0], *x.shape[dim + 1 :])

    fraction = (distance - whole).to(x.dtype).reshape(taps, 1, *[1] * later_axes)
    return pixels_at(near).lerp(pixels_at(near + outward), fraction)


def acting_field(field: Tensor, kernel_size: Sequence[int]) -> Tensor:
    """A side under 1 acts as 1. A non-finite one makes all NaN, unless its axis has one tap."""
    sides = torch.stack(
        [field[i] if k > 1 else field[i].nan_to_num() for i, k in enumerate(kernel_size)]
    )
    # Not clamp, whose gradient at exactly 1 differs between releases of torch.
    return torch.where(sides < 1, 1, sides) + (0 * sides).sum().detach()
