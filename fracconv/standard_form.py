"""A convolution with a known field, as ordinary convolutions: what `fold` and the exporters use.

Each axis takes one of three exact forms:

    DILATED       the taps lie on pixels, so the weight stays as it is
    FOLDED        the taps are spread over the pixels that they reach: 3 taps at field 4.5 become 5
    INTERPOLATED  a tiny depthwise convolution makes the map that each tap sees. Each such map is
                  convolved with that tap's weights, and the results are added

Maps are added and not concatenated, because runtimes fuse an addition into the convolution before.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fracconv.autocast import without_autocast
from fracconv.checks import MAX_SIDE
from fracconv.taps import Tap, exact_dilation, folded_radius, shares_and_slopes, taps_of

DILATED, FOLDED, INTERPOLATED = 0, 1, 2  # Stored in the state dicts of folded models.
MAX_GROWTH = 3  # Of the weight, by folding.

# Costs are in a dense convolution's multiply-adds. They come from timing 13 layers of YOLO11n and
# ResNet-18 in every form, in ONNX Runtime on a CPU with AVX-512.
_BLOCK = 16  # Channels are handled in blocks of this many, so fewer cost as much.
_MAP_COST = 15  # Interpolating one element. It was 10 to 25.
_UNBLOCKED_MAP_COST = 200  # The same in an image's few channels, where nothing is fused.
_DEPTHWISE_COST = 2  # A multiply-add with no sum over channels, as in the fallback.


_Map = tuple[Any, list[int]]  # Values, and the strides that are still to be taken.


class Channels(NamedTuple):
    inputs: int
    outputs: int
    groups: int


class Axis(NamedTuple):
    taps: int
    field: float
    stride: int
    form: int

    @property
    def width(self) -> int:
        """Of the kernel that holds the weights."""
        if self.form == FOLDED:
            return 2 * folded_radius(self.taps, self.field) + 1
        return self.taps if self.form == DILATED else 1

    @property
    def dilation(self) -> int:
        return (self.form == DILATED and exact_dilation(self.taps, self.field)) or 1

    @property
    def padding(self) -> int:
        return self.dilation * (self.width - 1) // 2


def single_axes(
    taps: Sequence[int], field: Sequence[float], stride: Sequence[int], dilated: bool = True
) -> list[Axis]:
    """The form that is one convolution, however large."""
    return [
        Axis(count, side, step, DILATED if dilated and exact_dilation(count, side) else FOLDED)
        for count, side, step in zip(taps, field, stride, strict=True)
    ]


def cheapest_axes(
    weight_shape: Sequence[int], field: Sequence[float], stride: Sequence[int], groups: int
) -> Sequence[Axis]:
    outputs, inputs, *taps = (int(size) for size in weight_shape)
    depthwise = inputs == 1 < groups
    product = _DEPTHWISE_COST * outputs // groups if depthwise else max(outputs // groups, _BLOCK)
    map_cost = _MAP_COST if inputs * groups >= _BLOCK // 2 else _UNBLOCKED_MAP_COST

    def cost(axes: Sequence[Axis]) -> float:
        """For each input channel and output pixel."""
        maps, size, total = 1, math.prod([axis.stride for axis in axes]), 0.0
        done_last = _axis_done_last(axes, inputs * groups, outputs)
        for index, axis in enumerate(axes):
            if axis.form == INTERPOLATED:
                size //= axis.stride
                made = outputs / (inputs * groups) if index == done_last else maps * size
                total += map_cost * made * (axis.taps - axis.taps % 2)
                maps *= axis.taps
        kernel = maps * math.prod([axis.width for axis in axes])
        return total + product * kernel if kernel <= MAX_GROWTH * math.prod(taps) else math.inf

    choices = []
    for axis in single_axes(taps, field, [min(step, MAX_SIDE) for step in stride]):
        interpolated = Axis(axis.taps, axis.field, axis.stride, INTERPOLATED)
        if axis.padding > MAX_SIDE:
            choices.append([interpolated])
        else:
            choices.append([axis] if axis.width <= axis.taps else [axis, interpolated])
    best, *others = itertools.product(*choices)
    for other in others:  # Not min(), whose key torch.compile cannot trace.
        best = other if cost(other) < cost(best) else best
    return best


def is_single(axes: Sequence[Axis]) -> bool:
    return all(axis.form != INTERPOLATED for axis in axes)


def packed(weight: Tensor, axes: Sequence[Axis]) -> Tensor:
    """(O, maps x C / groups, *widths). The maps are in the order of the taps that they serve."""
    dtype = weight.dtype
    for index in reversed(range(len(axes))):
        axis, dim = axes[index], 2 + index
        if axis.form == INTERPOLATED:
            weight = weight.movedim(dim, 1).flatten(1, 2).unsqueeze(dim)
        elif axis.form == FOLDED:
            weight = weight.to(torch.promote_types(dtype, torch.float32))
            shares = shares_and_slopes(axis.taps, axis.field, False)[0]
            matrix = torch.tensor(shares, dtype=weight.dtype, device=weight.device)
            with without_autocast(weight.device.type):
                weight = (weight.transpose(dim, 1 + len(axes)) @ matrix).transpose(
                    dim, 1 + len(axes)
                )
    return weight.to(dtype)


def _filters(tap: Tap) -> list[tuple[list[float], int]]:
    """Centred (kernel, dilation) pairs, which one after the other make the map that `tap` sees."""
    distance, filters = min(abs(tap.near), MAX_SIDE), []
    if distance > 1 or (distance and not tap.fraction):
        distance, filters = 0, [([0.0, 0.0, 1.0], distance)]
    if tap.fraction:
        filters.append(([0.0] * (2 * distance + 1) + [1 - tap.fraction, tap.fraction], 1))
    return [(kernel if tap.outward > 0 else kernel[::-1], gap) for kernel, gap in filters]


def _axis_done_last(axes: Sequence[Axis], inputs: int, outputs: int) -> int | None:
    """At stride 1, convolving and interpolating commute. Doing so second may make fewer maps."""
    interpolated = [index for index, axis in enumerate(axes) if axis.form == INTERPOLATED]
    if not interpolated or axes[interpolated[-1]].stride > 1:
        return None
    maps = math.prod([axes[index].taps for index in interpolated[:-1]])
    return interpolated[-1] if outputs <= maps * inputs else None


def convolve(
    input: Any,
    weight: Any,
    bias: Any,
    axes: Sequence[Axis],
    channels: Channels,
    depthwise: Callable[[list[float], list[int]], Any],
    guard: Callable[[Any], Any] = lambda conv: conv,
) -> Any:
    """The convolution, on tensors or on torch.fx's stand-ins for them.

    Args:
        weight: As `packed` returns it.
        depthwise: Makes a weight of the given shape, in which every channel has the given kernel.
        guard: Wraps torch's convolution function.
    """
    (inputs, outputs, groups), dims = channels, len(axes)
    conv = guard((F.conv1d, F.conv2d, F.conv3d)[dims - 1])
    paddings, dilations = [axis.padding for axis in axes], [axis.dilation for axis in axes]

    def along(index: int, value: int, elsewhere: int) -> list[int]:
        return [value if other == index else elsewhere for other in range(dims)]

    def interpolated(source: _Map, index: int, tap: Tap, count: int, bias: Any = None) -> _Map:
        """A stride is taken as soon as its axis is interpolated. `count` is of the channels."""
        (values, left), filters = source, _filters(tap)
        for number, (kernel, gap) in enumerate(filters):
            last = number == len(filters) - 1
            done = [i < index + last and axes[i].form == INTERPOLATED for i in range(dims)]
            now = [step if is_done else 1 for step, is_done in zip(left, done, strict=True)]
            left = [step // taken for step, taken in zip(left, now, strict=True)]
            mixer = depthwise(kernel, [count, 1, *along(index, len(kernel), 1)])
            sizes = now, along(index, gap * (len(kernel) // 2), 0), along(index, gap, 1)
            values = conv(values, mixer, bias if last else None, *sizes, count)
        return values, left

    done_last = _axis_done_last(axes, inputs, outputs)
    maps: list[_Map] = [(input, [axis.stride for axis in axes])]
    for index, axis in enumerate(axes):
        if axis.form == INTERPOLATED and index != done_last:
            taps = taps_of(axis.taps, axis.field)
            maps = [interpolated(one, index, tap, inputs) for one in maps for tap in taps]

    def weighed(place: int, places: int, bias: Any) -> Any:
        """The sum over the maps, for one of the taps along the axis that is done last."""
        total, share = None, inputs // groups
        for number, (values, left) in enumerate(maps):
            start = (number * places + place) * share
            part = weight if is_single(axes) else weight.narrow(1, start, share)
            term = conv(values, part, None if number else bias, left, paddings, dilations, groups)
            total = term + total if number else term
        return total

    if done_last is None:
        return weighed(0, 1, bias)
    total, taps = None, taps_of(axes[done_last].taps, axes[done_last].field)
    for place, tap in enumerate(taps):
        own = None if place else bias  # It joins last, or the border's zeros would dilute it.
        term = weighed(place, len(taps), None if _filters(tap) else own)
        term = interpolated((term, [1] * dims), done_last, tap, outputs, own)[0]
        total = term + total if place else term
    return total


def standard_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    axes: Sequence[Axis],
    groups: int,
    guard: Callable[[Any], Any],
) -> Tensor:
    """The same from the taps' own weight."""

    def depthwise(kernel: list[float], shape: list[int]) -> Tensor:
        rows = torch.tensor([kernel] * shape[0], dtype=weight.dtype, device=weight.device)
        return rows.reshape(shape)

    channels = Channels(int(weight.shape[1]) * groups, int(weight.shape[0]), groups)
    with without_autocast(input.device.type):
        output: Tensor = convolve(
            input, packed(weight, axes), bias, axes, channels, depthwise, guard
        )
    return output
