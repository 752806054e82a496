"""Chooses, for a convolution on a GPU, which axes our kernel samples and which are folded."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fracconv.checks import MAX_SIDE
from fracconv.taps import MAX_FOLDED_FIELD, exact_dilation, folded_radius

# As kSampledAxis and kKeptAxis in csrc/conv/conv.h.
SAMPLED, KEPT = -1, -2

# The most that one chunk's columns may take, unless a single row of them is larger.
MAX_COLUMN_BYTES = 512 * 2**20

# Measured on Hopper.
# In multiply-adds on tensor cores: moving one element to or from memory, and one more launch.
_ELEMENT_COST = 270
_LAUNCH_COST = 1.5e9
# A multiply-add in the fused kernel, against one in cuDNN.
_FUSED_COST = 1.65
# The same for cuDNN's kernels of more than 32 taps, which take a slower route.
_LARGE_KERNEL_COST = 1.45

Shape = tuple[int, ...]
Field = tuple[float, float] | None  # None is a field that only the device knows.


class Axis(NamedTuple):
    radius: int  # Of the folded kernel, or SAMPLED, or KEPT.
    sampled_taps: int
    sampling_stride: int
    # Of the library's convolution that follows:
    width: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


class Plan(NamedTuple):
    y: Axis
    x: Axis

    @property
    def samples(self) -> bool:
        return SAMPLED in (self.y.radius, self.x.radius)

    @property
    def taps(self) -> int:
        return self.y.sampled_taps * self.x.sampled_taps


def _choices(taps: int, field: float | None, stride: int) -> Iterator[Axis]:
    if field is not None and (taps == 1 or field <= MAX_FOLDED_FIELD):
        radius = folded_radius(taps, field)
        if dilation := exact_dilation(taps, field):
            yield Axis(KEPT, 1, 1, taps, stride, radius, dilation)
        else:
            yield Axis(radius, 1, 1, 2 * radius + 1, stride, radius)
    yield Axis(SAMPLED, taps, stride)


def _cost(plan: Plan, input_shape: Shape, outputs_per_group: int, stride: tuple[int, int]) -> float:
    """In multiply-adds on tensor cores."""
    area = stride[0] * stride[1]
    each: float = max(outputs_per_group, 32) * plan.taps * plan.y.width * plan.x.width
    each *= _LARGE_KERNEL_COST if plan.y.width * plan.x.width > 32 else 1
    if not plan.samples:
        return each * math.prod(input_shape) / area
    # Columns are written, then read while the products run, which hides half of that.
    moved = area + 1.5 * plan.taps * plan.y.stride * plan.x.stride
    return (each + _ELEMENT_COST * moved) * math.prod(input_shape) / area + _LAUNCH_COST


@functools.lru_cache(maxsize=4096)
def plan_for(
    input_shape: Shape, weight_shape: Shape, field: Field, stride: tuple[int, int], groups: int
) -> Plan:
    stride = min(stride[0], input_shape[2]), min(stride[1], input_shape[3])
    axes = (
        _choices(weight_shape[2 + axis], field and field[axis], stride[axis]) for axis in (0, 1)
    )
    plans = itertools.starmap(Plan, itertools.product(*axes))
    return min(plans, key=lambda plan: _cost(plan, input_shape, weight_shape[0] // groups, stride))


def fused_kernel_fits(input_shape: Shape, outputs: int, element_size: int) -> bool:
    """The limits of csrc/conv/cuda/fused.cu, beyond 3 x 3 taps, stride 1 and one group."""
    batch, channels, height, width = input_shape
    small_enough = (
        width <= 256
        and channels < 2**24
        and batch * height * width * math.ceil(outputs / 96) <= MAX_SIDE
    )
    return small_enough and channels * element_size % 64 == 0 and outputs % 8 == 0


@functools.lru_cache(maxsize=4096)
def fused_kernel_wins(input_shape: Shape, outputs: int, field: Field, multiprocessors: int) -> bool:
    batch, channels, height, width = input_shape
    columns = 96 if -outputs % 96 < -outputs % 128 else 128
    tiles = math.ceil(batch * height * math.ceil(width / 4) / 64) * math.ceil(outputs / columns)
    rounds = math.ceil(tiles / multiprocessors)
    fused = _FUSED_COST * rounds * multiprocessors * 256 * 9 * channels * columns
    plan = plan_for(input_shape, (outputs, channels, 3, 3), field, (1, 1), 1)
    return fused < _cost(plan, input_shape, outputs, (1, 1))
