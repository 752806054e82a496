"""Fractional convolution on torch's own convolution.

Each axis is either folded into the weight, or sampled: the input is interpolated at every tap, and
conv2d takes the samples as further channels, or with groups steps over them side by side.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fracconv.autocast import autocast_conv, without_autocast
from fracconv.backends import can_read_values, is_eager, is_exporting, is_learning
from fracconv.checks import MAX_SIDE, FieldLike, IntPair, check_conv
from fracconv.fallback.sampling import side_by_side, tap_samples
from fracconv.layout import is_channels_last, laid_out_like
from fracconv.reference.conv import acting_field
from fracconv.standard_form import cheapest_axes, standard_conv
from fracconv.taps import MAX_FOLDED_FIELD, exact_dilation, fold, folded_radius

# What each step costs, in multiply-adds of a float32 conv2d, from timings on a CPU with AVX-512.
# They only choose among exact routes. The sweep's "fallback" figures show how well.
_COPY_COST = 60  # Padding an element of the input, or writing one of the folded weight.
_SAMPLE_COST = 100  # Interpolating and stacking one sample; twice that when the field learns.
_CALL_COST = 4e5  # One more call of a torch function.
_FEWEST_OUTPUTS = 16  # With fewer in a group, conv2d leaves vector lanes idle.
_DEPTHWISE_COST = 2  # A multiply-add with no sum over channels.
_WIDTH_EXPONENT = 0.75  # A multiply-add's cost grows with its dtype's bytes, to this power.
_TYPICAL_ELEMENTS = 2**20  # Assumed when compiling, where the graph must not depend on sizes.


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

    axes, learns = describe_axes(field, weight), is_learning(field)
    steps = [min(step, MAX_SIDE) for step in stride]
    sampled = _axes_to_sample(input, weight, axes, steps, learns)
    y, x = (None if sampled[i] or axes[i].dilation else axes[i].known for i in (0, 1))
    source, weight = input, fold(weight, (y, x), growth_of(field))
    padding, dilation = [0, 0], [1, 1]
    for index, axis in enumerate(axes):
        if not sampled[index]:
            dilation[index] = axis.dilation or 1
            padding[index] = dilation[index] * (int(axis.pixels) - 1) // 2
            continue
        dim = 2 + index
        samples = tap_samples(source, dim, axis.taps, axis.field, axis.known, steps[index])
        if groups == 1:
            source, weight = torch.cat(samples, 1), torch.cat(weight.split(1, dim), 1)
        else:
            source = side_by_side(samples, dim, not is_exporting() and is_channels_last(input))
        steps[index] = 1 if groups == 1 else axis.taps

    tensors = _in_safe_dtype(input.dtype, source, weight, bias, groups)
    with without_autocast(input.device.type):
        output = F.conv2d(*tensors, steps, padding, dilation, groups).to(input.dtype)
    return output if is_exporting() else laid_out_like(output, input)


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
    tensors = _in_safe_dtype(input.dtype, input, weight, bias, groups)
    return standard_conv(*tensors, axes, groups).to(input.dtype)


def _in_safe_dtype(
    dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    # In bfloat16, oneDNN gets the weight's gradient wrong at some shapes, and never returns from
    # some wide depthwise kernels (seen in torch 2.14).
    if input.is_cpu and dtype == torch.bfloat16 and (groups > 1 or is_learning(weight)):
        dtype = torch.float32
    return input.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)


def growth_of(field: tuple[float, ...] | Tensor) -> Tensor | None:
    """Zeros that carry the gradient of a field whose value Python has read."""
    return (field - field.detach()).nan_to_num() if is_learning(field) else None


class _Axis(NamedTuple):
    taps: int
    field: float | Tensor
    known: float | None  # The field's value, if Python may know it.
    dilation: int | None  # If the taps lie on pixels, and will stay there.
    pixels: float  # How wide conv2d's kernel is unless the axis is sampled.


def describe_axes(field: tuple[float, ...] | Tensor, weight: Tensor) -> list[_Axis]:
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
            axes.append(_Axis(1, side, 1, None if learns else 1, 1))
        elif known is None or known > MAX_FOLDED_FIELD:
            axes.append(_Axis(taps, side, known, None, math.inf))
        elif not learns and (dilation := exact_dilation(taps, known)):
            axes.append(_Axis(taps, side, known, dilation, taps))
        else:
            axes.append(_Axis(taps, side, known, None, 2 * folded_radius(taps, known, learns) + 1))
    return axes


def _axes_to_sample(
    input: Tensor, weight: Tensor, axes: list[_Axis], steps: list[int], learns: bool
) -> Sequence[bool]:
    choices = [[axis.pixels == math.inf] for axis in axes]
    for axis, choice in zip(axes, choices, strict=True):
        if axis.taps < axis.pixels < math.inf:
            choice.append(True)
    if len(choices[0]) == len(choices[1]) == 1:
        return choices[0] + choices[1]
    outputs, inputs = int(weight.shape[0]), int(weight.shape[1])
    per_group = outputs * inputs // int(input.shape[1])
    width = max(input.itemsize, 4 * is_learning(weight))
    if inputs == 1:
        product: float = _DEPTHWISE_COST * per_group
    else:
        product = max(per_group, _FEWEST_OUTPUTS) * (width / 4) ** _WIDTH_EXPONENT
    elements = max(input.numel(), 1) if is_eager(input) else _TYPICAL_ELEMENTS

    def cost(sampled: Sequence[bool]) -> float:
        """For each element of the input."""
        kernel, made, total = 1.0, 1.0, 0.0
        for axis, step, is_sampled in zip(axes, steps, sampled, strict=True):
            kernel *= axis.taps if is_sampled else axis.pixels
            if is_sampled:
                total += _COPY_COST * made + _CALL_COST * (1 + axis.taps) / elements
                made *= axis.taps / step
                total += _SAMPLE_COST * (1 + learns) * made
        folding = _COPY_COST * outputs * inputs / elements
        return total + kernel * (product / (steps[0] * steps[1]) + folding)

    best, *others = itertools.product(*choices)
    for other in others:
        best = other if cost(other) < cost(best) else best
    return best
