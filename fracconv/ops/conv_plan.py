"""Chooses, for a convolution on a GPU, which axes our kernel samples and which are folded."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fracconv.taps import MAX_FOLDED_FIELD, exact_dilation, folded_radius

# As kSampledAxis and kKeptAxis in csrc/conv/conv.h.
SAMPLED, KEPT = -1, -2

# The most that one chunk's columns may take, unless a single row of them is larger.
MAX_COLUMN_BYTES = 512 * 2**20

# In multiply-adds on tensor cores: moving one element to or from memory, and one more launch.
_ELEMENT_COST = 220
_LAUNCH_COST = 1.5e9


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


@functools.lru_cache(maxsize=4096)
def plan_for(
    input_shape: tuple[int, ...],
    weight_shape: tuple[int, ...],
    field: tuple[float, float] | None,
    stride: tuple[int, int],
    groups: int,
) -> Plan:
    """A `field` of None is one that only the device knows, which cannot be folded."""
    batch, channels, height, width = input_shape
    strides = min(stride[0], height), min(stride[1], width)
    area = strides[0] * strides[1]

    def cost(plan: Plan) -> float:
        """Per output pixel and input channel."""
        products = max(weight_shape[0] // groups, 32) * plan.taps * plan.y.width * plan.x.width
        if not plan.samples:
            return products
        # Columns are written, then read while the products run, which hides half of that.
        moved = area + 1.5 * plan.taps * plan.y.stride * plan.x.stride
        return products + _ELEMENT_COST * moved + _LAUNCH_COST * area / (batch * channels * height * width)

    axes = (_choices(weight_shape[2 + axis], field and field[axis], strides[axis]) for axis in (0, 1))
    return min(itertools.starmap(Plan, itertools.product(*axes)), key=cost)
