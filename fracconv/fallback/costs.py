"""Which axes the fallback samples and which it folds. Every choice gives the same result."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fracconv.backends import is_exporting, is_learning
from fracconv.fallback.onednn import SAFE_GROUPED_PADDING
from fracconv.layout import is_channels_last

# What each step costs, in multiply-adds of a float32 conv2d. They were fitted to the times of every
# route on 356 of the sweep's timings, on one AMD core with AVX-512.
_SAMPLE = 50  # Interpolating one sample.
_ROW = 350  # Starting a row of samples that lie next to each other.
_TAP = 500_000  # The calls of torch that one tap takes.
_THROUGH_AUTOGRAD = 3  # How many times as dear sampling.py is as stacking.py.
_WEIGHT = 200  # Writing an element of the kernel, which conv2d then reorders.
_IDLE_OUTPUTS, _IDLE_INPUTS = 4, 2  # A group of few channels works as if it had this many more.
_DEPTHWISE_TRAINING = 5  # A multiply-add with no sum over channels, when gradients are wanted.


class Axis(NamedTuple):
    taps: int
    field: float | Tensor
    known: float | None  # The field's value, if Python may know it.
    dilation: int | None  # If the taps lie on pixels, and will stay there.
    pixels: float  # How wide conv2d's kernel is unless the axis is sampled.


class Call(NamedTuple):
    shape: tuple[int, ...]  # The input's.
    outputs: int
    groups: int
    axes: tuple[tuple[int, float, int], ...]  # For each, its taps, pixels and stride.
    channels_last: bool
    bfloat16: bool
    training: bool
    in_place: bool  # Whether stacking.py does the sampling.


def axes_to_sample(
    input: Tensor, weight: Tensor, axes: list[Axis], steps: list[int], learns: bool, eager: bool
) -> Sequence[bool]:
    if all(axis.pixels <= axis.taps for axis in axes):
        return False, False
    channels = int(input.shape[1])
    call = Call(
        # A graph must not depend on sizes, so it is planned for typical ones.
        shape=tuple(input.shape) if eager else (4, channels, 40, 40),
        outputs=int(weight.shape[0]),
        groups=channels // int(weight.shape[1]),
        axes=tuple((axis.taps, axis.pixels, step) for axis, step in zip(axes, steps, strict=True)),
        channels_last=not is_exporting() and is_channels_last(input),
        bfloat16=input.dtype == torch.bfloat16,
        training=learns or is_learning(weight) or is_learning(input),
        in_place=eager and not learns,
    )
    return _remembered(call) if eager else _cheapest(call)


def _cheapest(call: Call) -> Sequence[bool]:
    choices = [
        [True] if pixels == math.inf else [False, True] if pixels > taps else [False]
        for taps, pixels, _ in call.axes
    ]
    best, *others = itertools.product(*choices)
    for other in others:
        best = other if cost(call, other) < cost(call, best) else best
    return best


_remembered = functools.lru_cache(maxsize=1024)(_cheapest)


def cost(call: Call, sampled: Sequence[bool]) -> float:
    batch, channels, height, width = call.shape
    inputs, outputs = channels // call.groups, call.outputs // call.groups
    # `samples` is how many elements conv2d will get.
    samples, pixels_out, kernel, padding, total = batch * channels * height * width, batch, 1, 0, 0
    for index in (1, 0) if call.channels_last else (0, 1):
        taps, pixels, stride = call.axes[index]
        pixels_out *= -(-call.shape[2 + index] // stride)
        if not sampled[index]:
            kernel, padding = kernel * int(pixels), max(padding, int(pixels) // 2)
            continue
        kernel, samples = kernel * taps, samples * taps // stride
        if call.channels_last:
            row = channels if index else channels * width
        else:
            row = 1 if index and (stride > 1 or call.groups > 1) else width
        each = _SAMPLE + _ROW // max(row, 1)
        total += (each * samples + _TAP * taps) * (1 if call.in_place else _THROUGH_AUTOGRAD)

    if inputs == 1 and call.groups > 1:
        product: float = outputs * (_DEPTHWISE_TRAINING if call.training else 1)
    else:
        product = (outputs + _IDLE_OUTPUTS) * (1 + _IDLE_INPUTS / inputs)
        if call.bfloat16 and (call.groups == 1 or padding <= SAFE_GROUPED_PADDING):
            product /= 2
    return total + kernel * (pixels_out * channels * product + _WEIGHT * call.outputs * inputs)
