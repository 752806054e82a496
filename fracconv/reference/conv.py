"""Fractional convolution in plain PyTorch.

Each axis is either folded into the weight, or sampled: the input is interpolated at every tap, and
conv2d takes the samples as further channels, or with groups steps over them side by side.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fracconv.backends import can_read_values, is_eager, is_exporting, is_learning
from fracconv.checks import MAX_SIDE, FieldLike, IntPair, autocast_conv, check_conv
from fracconv.layout import is_channels_last, laid_out_like
from fracconv.reference.sampling import side_by_side, tap_samples
from fracconv.taps import MAX_FOLDED_FIELD, exact_dilation, fold, folded_radius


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
    sides, known = _sides(field, kernel_size)
    learns = is_learning(field)
    gaps = [
        None if side is None or side > MAX_FOLDED_FIELD or learns else exact_dilation(taps, side)
        for taps, side in zip(kernel_size, known, strict=True)
    ]
    pixels = [
        taps
        if gap
        else math.inf
        if side is None or side > MAX_FOLDED_FIELD
        else 2 * folded_radius(taps, side, learns) + 1
        for taps, side, gap in zip(kernel_size, known, gaps, strict=True)
    ]
    steps = [min(step, MAX_SIDE) for step in stride]
    sampled = _axes_to_sample(input, weight, pixels, steps, learns)

    folded = [None if sampled[axis] or gaps[axis] else known[axis] for axis in (0, 1)]
    growth = torch.stack([side - side.detach() for side in sides]) if learns else None  # type: ignore[union-attr]
    x, weight = input, fold(weight, (folded[0], folded[1]), growth)
    padding, dilation = [0, 0], [1, 1]
    for axis, taps in enumerate(kernel_size):
        if not sampled[axis]:
            dilation[axis] = gaps[axis] or 1
            padding[axis] = dilation[axis] * (int(pixels[axis]) - 1) // 2
            continue
        samples = tap_samples(x, 2 + axis, taps, sides[axis], known[axis], steps[axis])
        if groups == 1:
            x, weight = torch.cat(samples, 1), torch.cat(weight.split(1, 2 + axis), 1)
        else:
            x = side_by_side(samples, 2 + axis, not is_exporting() and is_channels_last(input))
        steps[axis] = 1 if groups == 1 else taps
    dtype = input.dtype
    # In bfloat16, oneDNN gets some such weights' gradients wrong (seen in torch 2.14).
    risky = input.is_cpu and dtype == torch.bfloat16 and (groups > 1 or max(steps) > 1)
    if risky and is_learning(weight):
        dtype = torch.float32
    bias = None if bias is None else bias.to(dtype)
    output = F.conv2d(x.to(dtype), weight.to(dtype), bias, steps, padding, dilation, groups).to(
        input.dtype
    )
    return output if is_exporting() else laid_out_like(output, input)


def _sides(
    field: tuple[float, float] | Tensor, kernel_size: list[int]
) -> tuple[Sequence[float | Tensor], list[float | None]]:
    """The field along each axis, and its value where that may be known here."""
    if not isinstance(field, Tensor):
        return field, [
            side if taps > 1 else 1 for side, taps in zip(field, kernel_size, strict=True)
        ]
    values = field.tolist() if can_read_values(field) else [math.nan]
    if all(1 <= value < math.inf for value in values):
        sides: Sequence[float | Tensor] = field.unbind() if field.requires_grad else values
        return sides, _sides((values[0], values[1]), kernel_size)[1]
    pair = [field[axis] if kernel_size[axis] > 1 else field[axis].nan_to_num() for axis in (0, 1)]
    nan_unless_finite = (pair[0] * 0 + pair[1] * 0).detach()
    # Not clamp, whose gradient at exactly 1 differs between releases of torch.
    sides = [torch.where(side < 1, 1, side) + nan_unless_finite for side in pair]
    return sides, [None if taps > 1 else 1 for taps in kernel_size]


def _axes_to_sample(
    input: Tensor, weight: Tensor, pixels: list[float], steps: list[int], learns: bool
) -> Sequence[bool]:
    """`pixels` is how wide each axis would fold. An exported graph samples only what it must."""
    outputs, inputs, *taps = (int(size) for size in weight.shape)
    choices = [
        [True] if width == math.inf else [False, True][: 1 + (width > count and not is_exporting())]
        for width, count in zip(pixels, taps, strict=True)
    ]
    if len(choices[0]) == len(choices[1]) == 1:
        return choices[0] + choices[1]
    # Costs are in conv2d's multiply-adds for each element of the input, as measured on a CPU.
    per_group = outputs * inputs // int(input.shape[1])
    product = 2 * per_group if inputs == 1 else max(per_group, 16) * (input.itemsize / 4) ** 0.75
    # A compiled graph must not depend on the input's size.
    elements = max(input.numel(), 1) if is_eager(input) else 2**20

    def cost(sampled: Sequence[bool]) -> float:
        kernel, made, total = 1.0, 1.0, 0.0
        for axis in (0, 1):
            kernel *= taps[axis] if sampled[axis] else pixels[axis]
            if sampled[axis]:
                total += 60 * made + 4e5 * (1 + taps[axis]) / elements
                made *= taps[axis] / steps[axis]
                total += (200 if learns else 100) * made
        folding = 60 * outputs * inputs / elements
        return total + kernel * (product / (steps[0] * steps[1]) + folding)

    best, *others = itertools.product(*choices)
    for other in others:
        best = other if cost(other) < cost(best) else best
    return best
