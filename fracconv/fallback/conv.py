"""Fractional convolution on torch's own convolution.

Each axis is either folded into the weight, or sampled: the input is interpolated at every tap, and
conv2d takes the samples as further channels, or with groups steps over them side by side.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fracconv.autocast import autocast_conv, without_autocast
from fracconv.backends import can_read_values, is_eager, is_exporting, is_learning
from fracconv.checks import MAX_SIDE, FieldLike, IntPair, check_conv
from fracconv.fallback.costs import Axis, axes_to_sample
from fracconv.fallback.onednn import in_safe_dtype, never_one_wide, safe_conv2d
from fracconv.fallback.sampling import side_by_side, tap_samples
from fracconv.fallback.stacking import stacked_taps
from fracconv.layout import is_channels_last, laid_out_like
from fracconv.reference.conv import acting_field
from fracconv.standard_form import cheapest_axes, standard_conv
from fracconv.taps import MAX_FOLDED_FIELD, Sides, exact_dilation, fold, folded_radius, taps_of

_PIECE = 2**18  # Elements of the weight.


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
    if not isinstance(field, Tensor) and is_exporting():
        return exported_conv(input, weight, bias, field, stride, groups)

    eager, channels_last = is_eager(input), not is_exporting() and is_channels_last(input)
    axes, steps = describe_axes(field, weight), [min(step, MAX_SIDE) for step in stride]
    sampled = axes_to_sample(input, weight, axes, steps, is_learning(field), eager)
    y, x = (None if sampled[i] or axes[i].dilation else axes[i].known for i in (0, 1))
    source, weight = input, _folded(weight, (y, x), growth_of(field), eager)
    padding, dilation = [0, 0], [1, 1]
    # In this order, a weight that is laid out like the input takes both axes' taps without a copy.
    for index in (1, 0) if channels_last else (0, 1):
        axis, dim = axes[index], 2 + index
        if not sampled[index]:
            dilation[index] = axis.dilation or 1
            padding[index] = dilation[index] * (int(axis.pixels) - 1) // 2
            continue
        source = _sampled(source, dim, axis, steps[index], groups == 1, channels_last, eager)
        steps[index] = 1 if groups == 1 else axis.taps
        if groups == 1:
            weight = _taps_as_channels(weight, dim, channels_last)

    with without_autocast(input.device.type):
        output = safe_conv2d(source, weight, bias, steps, padding, dilation, groups)
    return output if is_exporting() else laid_out_like(output, input)


def _folded(weight: Tensor, fields: Sides, growth: Tensor | None, eager: bool) -> Tensor:
    """Half precision is folded in float32. On a CPU, pieces keep those copies in the cache."""
    in_pieces = eager and weight.is_cpu and weight.itemsize == 2 and fields != (None, None)
    if not in_pieces or weight.numel() <= 2 * _PIECE:
        return fold(weight, fields, growth)
    pieces = weight.chunk(weight.numel() // _PIECE)
    return torch.cat([fold(piece, fields, growth) for piece in pieces])


def _sampled(
    x: Tensor, dim: int, axis: Axis, step: int, as_channels: bool, channels_last: bool, eager: bool
) -> Tensor:
    """The taps' samples along `dim`, as further channels or side by side."""
    if eager and axis.known is not None and not is_learning(axis.field):
        order = [0, 2, 3, 4, 1] if channels_last else [0, 1, 2, 3, 4]
        if as_channels:
            order.remove(dim + 1)
            order.insert(3 if channels_last else 2, dim + 1)
        samples = stacked_taps(x, dim, taps_of(axis.taps, axis.known), step, order)
        if not as_channels:
            return samples.flatten(dim, dim + 1)
        return samples.movedim(dim + 1, 1 if channels_last else 2).flatten(1, 2)
    taps = tap_samples(x, dim, axis.taps, axis.field, axis.known, step)
    if not as_channels:
        return side_by_side(taps, dim, channels_last)
    return torch.cat(taps, 1) if channels_last else torch.stack(taps, 2).flatten(1, 2)


def _taps_as_channels(weight: Tensor, dim: int, channels_last: bool) -> Tensor:
    """To go with `_sampled`: a tap's channels lie together if channels are last, else apart."""
    if not channels_last:
        return weight.movedim(dim, 2).flatten(1, 2).unsqueeze(dim)
    merged = weight.permute(0, 5 - dim, dim, 1).flatten(2)
    return merged.unsqueeze(dim - 1).permute(0, 3, 1, 2)


def exported_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    field: Sequence[float],
    stride: Sequence[int],
    groups: int,
) -> Tensor:
    """In any number of dimensions, and in the form that is cheapest for a runtime."""
    axes = cheapest_axes(weight.shape, field, stride, groups)
    tensors = in_safe_dtype(input.dtype, input, weight, bias, groups)
    return standard_conv(*tensors, axes, groups, never_one_wide).to(input.dtype)


def growth_of(field: tuple[float, ...] | Tensor) -> Tensor | None:
    """Zeros that carry the gradient of a field whose value Python has read."""
    return (field - field.detach()).nan_to_num() if is_learning(field) else None


def describe_axes(field: tuple[float, ...] | Tensor, weight: Tensor) -> list[Axis]:
    kernel_size, learns = [int(size) for size in weight.shape[2:]], is_learning(field)
    sides: Sequence[float | Tensor]
    values: Sequence[float | None]
    if not isinstance(field, Tensor):
        sides = values = field
    elif can_read_values(field) and all(1 <= side < math.inf for side in field.tolist()):
        values = field.tolist()
        sides = field.unbind() if learns else field.tolist()
    else:
        sides, values = acting_field(field, kernel_size).unbind(), [None] * len(kernel_size)

    axes = []
    for index, taps in enumerate(kernel_size):
        side, known = sides[index], values[index]
        if taps == 1:
            # While a field learns, even this axis is folded, so that it gets a gradient of zero.
            axes.append(Axis(1, side, 1, None if learns else 1, 1))
        elif known is None or known > MAX_FOLDED_FIELD:
            axes.append(Axis(taps, side, known, None, math.inf))
        elif not learns and (dilation := exact_dilation(taps, known)):
            axes.append(Axis(taps, side, known, dilation, taps))
        else:
            axes.append(Axis(taps, side, known, None, 2 * folded_radius(taps, known, learns) + 1))
    return axes
