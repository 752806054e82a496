"""The convolution on signals and on volumes, both through torch.ops.fracconv.frac_conv2d."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fracconv.autocast import autocast_conv
from fracconv.backends import is_eager, is_exporting, is_learning
from fracconv.checks import MAX_SIDE, FieldLike, IntPair, check_conv
from fracconv.fallback.conv import exported_conv
from fracconv.fallback.onednn import MOST_PIXELS_IN_A_SUM, never_one_wide
from fracconv.layout import is_channels_last
from fracconv.ops.conv import frac_conv2d
from fracconv.ops.depth import seen_in_depth
from fracconv.reference.conv import acting_field
from fracconv.standard_form import single_axes, standard_conv
from fracconv.tracing import record_call

# On a CPU, with fewer channels the copies cost more than the kernels gain: 16 lost, and 32 won.
_FEWEST_CHANNELS = 32
# torch gives a lone volume of up to this C x D x H to a conv3d that is ten times slower.
_LARGEST_SLOW_VOLUME = 20480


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

    if not isinstance(field, Tensor) and is_eager(input) and _conv3d_is_faster(input, weight):
        axes = single_axes(weight.shape[2:], field, stride)
        if all(axis.width <= axis.taps and axis.padding <= MAX_SIDE for axis in axes):
            return _laid_out(standard_conv(input, weight, bias, axes, groups, never_one_wide), last)

    if isinstance(field, Tensor):
        field = acting_field(field, weight.shape[2:])
    # With one group, the taps in depth become further channels. Else each has its own convolution.
    order = [0, 1, 4, 5, 2, 3] if last else [0, 1, 2, 3, 4, 5]
    order = order if groups == 1 else [2, *(axis for axis in order if axis != 2)]
    maps, weight = seen_in_depth(input, weight, field, stride[0], order)
    if groups == 1:
        parts = [(maps.flatten(2, 3), weight.transpose(1, 2).flatten(1, 2))]
    else:
        parts = list(zip(maps.unbind(2), weight.unbind(2), strict=True))
    output = None
    for part, taps in parts:
        term = frac_conv2d(
            part.flatten(0, 1), taps, bias, field=field[1:], stride=stride[1:], groups=groups
        )
        output, bias = term if output is None else output + term, None
    assert output is not None
    return _laid_out(output.reshape(*maps.shape[:2], *output.shape[1:]).transpose(1, 2), last)


def _conv3d_is_faster(input: Tensor, weight: Tensor) -> bool:
    """If it needs no more products than there are taps. It makes no copy for each tap in depth."""
    if not input.is_cpu:
        return True
    if is_learning(weight) and input.numel() > MOST_PIXELS_IN_A_SUM * input.shape[1]:
        return False  # Its weight's gradient would round too much.
    dense, few = weight.shape[1] == input.shape[1], min(weight.shape[:2]) < _FEWEST_CHANNELS
    large = len(input) > 1 or math.prod(input.shape[:4]) > _LARGEST_SLOW_VOLUME
    return dense and few and large and input.dtype == torch.float32


def _laid_out(output: Tensor, channels_last: bool) -> Tensor:
    if channels_last:
        return output.permute(0, 2, 3, 4, 1).contiguous().permute(0, 4, 1, 2, 3)
    return output.contiguous()
