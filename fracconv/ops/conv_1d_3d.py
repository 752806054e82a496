"""The convolution on signals and on volumes, both through torch.ops.fracconv.frac_conv2d."""

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fracconv.autocast import autocast_conv
from fracconv.backends import is_eager, is_exporting
from fracconv.checks import MAX_SIDE, FieldLike, IntPair, check_conv
from fracconv.fallback.conv import describe_axes, exported_conv, growth_of
from fracconv.fallback.sampling import tap_samples
from fracconv.layout import is_channels_last
from fracconv.ops.conv import frac_conv2d
from fracconv.reference.conv import acting_field
from fracconv.standard_form import single_axes, standard_conv
from fracconv.taps import fold
from fracconv.tracing import record_call

# With fewer, copying the input for each tap in depth costs more than the CPU kernels gain.
_FEWEST_CHANNELS = 32


def frac_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    field: FieldLike,
    stride: IntPair = 1,
    groups: int = 1,
) -> Tensor:
    """`frac_conv2d` along one axis.

    Args:
        input: (N, C, L) or (C, L).
        weight: (O, C / groups, k).
        field: A number, or a tensor of shape (1,).
    """
    if isinstance(input, fx.Proxy):
        return record_call(
            frac_conv1d, input, weight, bias, field=field, stride=stride, groups=groups
        )
    input, weight, bias = autocast_conv(input, weight, bias)
    field, stride, groups = check_conv(input, weight, bias, field, stride, groups, dims=1)
    if not isinstance(field, Tensor) and is_exporting():
        return exported_conv(input, weight, bias, field, stride, groups)
    field = F.pad(field, (1, 0), value=1.0) if isinstance(field, Tensor) else (1.0, *field)
    row, taps = input.unsqueeze(-2), weight.unsqueeze(2)
    return frac_conv2d(row, taps, bias, field=field, stride=(1, *stride), groups=groups).squeeze(-2)


def frac_conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    field: FieldLike,
    stride: IntPair = 1,
    groups: int = 1,
) -> Tensor:
    """`frac_conv2d` along three axes.

    Args:
        input: (N, C, D, H, W) or (C, D, H, W).
        weight: (O, C / groups, kd, kh, kw).
        field: A number, three of them, or a tensor of shape (3,).
    """
    if isinstance(input, fx.Proxy):
        return record_call(
            frac_conv3d, input, weight, bias, field=field, stride=stride, groups=groups
        )
    input, weight, bias = autocast_conv(input, weight, bias)
    field, stride, groups = check_conv(input, weight, bias, field, stride, groups, dims=3)
    if input.dim() == 4:
        return frac_conv3d(input[None], weight, bias, field=field, stride=stride, groups=groups)[0]
    if not isinstance(field, Tensor) and is_exporting():
        return exported_conv(input, weight, bias, field, stride, groups)
    last = not is_exporting() and is_channels_last(input.flatten(3))
    stride = [min(step, MAX_SIDE) for step in stride]

    if not isinstance(field, Tensor) and _conv3d_is_faster(input, weight, groups):
        axes = single_axes(weight.shape[2:], field, stride)
        if all(axis.width <= axis.taps and axis.padding <= MAX_SIDE for axis in axes):
            return _laid_out(standard_conv(input, weight, bias, axes, groups), last)

    if isinstance(field, Tensor):
        field = acting_field(field, weight.shape[2:])
    slices, weight = _seen_in_depth(input, weight, field, stride[0])
    taps = list(weight.unbind(2))
    if groups == 1:  # The taps in depth become further channels of one convolution.
        stacked = [part.movedim(2, 4) if last else part for part in slices]
        joined = torch.cat(stacked, 4 if last else 2)
        slices, taps = [joined.movedim(4, 2) if last else joined], [torch.cat(taps, 1)]
    output = None
    for part, tap in zip(slices, taps, strict=True):
        term = frac_conv2d(
            part.flatten(0, 1), tap, bias, field=field[1:], stride=stride[1:], groups=groups
        )
        output, bias = term if output is None else output + term, None
    assert output is not None
    return _laid_out(output.reshape(*slices[0].shape[:2], *output.shape[1:]).transpose(1, 2), last)


def _conv3d_is_faster(input: Tensor, weight: Tensor, groups: int) -> bool:
    """If every axis folds into no more pixels than it has taps."""
    if not is_eager(input):
        return False
    few = groups == 1 and min(weight.shape[:2]) < _FEWEST_CHANNELS
    return not input.is_cpu or (few and input.dtype == torch.float32)


def _seen_in_depth(
    input: Tensor, weight: Tensor, field: tuple[float, ...] | Tensor, stride: int
) -> tuple[list[Tensor], Tensor]:
    """What each tap in depth sees, as (N, D, C, H, W), and the weight that goes with it."""
    depth = describe_axes(field, weight)[0]
    taps, side, known = depth.taps, depth.field, depth.known
    if not depth.dilation and depth.pixels <= taps:  # Folded, so that the taps lie on slices.
        folded = fold(weight.flatten(3), (known, None), growth_of(field))
        weight, taps = folded.reshape(*folded.shape[:3], *weight.shape[3:]), int(depth.pixels)
        side = known = float(taps)
    elif taps == 1:
        side = known = 1.0
    samples = tap_samples(input.flatten(3), 2, taps, side, known, stride)
    return [
        sample.to(input.dtype).reshape(*sample.shape[:3], *input.shape[3:]).transpose(1, 2)
        for sample in samples
    ], weight


def _laid_out(output: Tensor, channels_last: bool) -> Tensor:
    if channels_last:
        return output.permute(0, 2, 3, 4, 1).contiguous().permute(0, 4, 1, 2, 3)
    return output.contiguous()
