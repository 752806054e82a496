"""Where the taps fall along one axis, and folding them onto pixels."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fracconv.autocast import without_autocast
from fracconv.backends import is_eager
from fracconv.layout import is_channels_last

# Past this many pixels a field is never folded or run as a dilation, so costs stop growing.
MAX_FOLDED_FIELD = 255

Sides = tuple[float | None, float | None]


class Tap(NamedTuple):
    """Reads 1 - `fraction` of the pixel at `near`, and `fraction` of the next one outwards.

    So on a pixel, the fraction's derivative `rate` gives the gradient for a growing field.
    """

    near: int
    outward: int
    fraction: float
    rate: float


def taps_of(count: int, field: float) -> list[Tap]:
    taps = []
    for steps in range(1 - count, count, 2):
        outward, gaps = (steps > 0) - (steps < 0), 2 * max(count - 1, 1)
        reach = abs(steps) * (min(field, 1e30) - 1) / gaps
        taps.append(Tap(outward * int(reach), outward, reach - int(reach), abs(steps) / gaps))
    return taps


def folded_radius(taps: int, field: float, with_slope: bool = False) -> int:
    """`with_slope` keeps the pixels that only the field's gradient reads."""
    if taps == 1:
        return 0
    return int((field - 1) / 2) + 1 if with_slope else math.ceil((field - 1) / 2)


def exact_dilation(taps: int, field: float) -> int | None:
    """The dilation of the ordinary convolution with the same taps, if there is one."""
    if taps == 1:
        return 1
    span = 2 * folded_radius(taps, field)
    return span // (taps - 1) if span > 0 and span == field - 1 and span % (taps - 1) == 0 else None


def mixing(
    kernel_size: Sequence[int], fields: Sides, like: Tensor, growth: Tensor | None
) -> Tensor:
    """(taps, pixels y, pixels x): each tap's share of each pixel, in at least float32.

    An axis whose field is None keeps its taps. `growth` is zeros that carry the fields' gradient.
    """
    dtype, matrices = torch.promote_types(like.dtype, torch.float32), []
    for axis, (taps, field) in enumerate(zip(kernel_size, fields, strict=True)):
        if field is None:
            matrices.append(torch.eye(taps, dtype=dtype, device=like.device))
            continue
        lines = shares_and_slopes(taps, field, growth is not None)
        shares, slopes = torch.tensor(lines, dtype=dtype, device=like.device).unbind()
        matrices.append(shares if growth is None else shares + growth[axis].to(dtype) * slopes)
    return (matrices[0][:, None, :, None] * matrices[1][None, :, None, :]).flatten(0, 1)


def shares_and_slopes(taps: int, field: float, with_slope: bool) -> list[list[list[float]]]:
    radius = folded_radius(taps, field, with_slope)
    shares, slopes = ([[0.0] * (2 * radius + 1) for _ in range(taps)] for _ in range(2))
    for row, tap in enumerate(taps_of(taps, field)):
        near, far = radius + tap.near, radius + tap.near + tap.outward
        shares[row][near], slopes[row][near] = 1 - tap.fraction, -tap.rate
        if tap.fraction or (tap.outward and with_slope):
            shares[row][far], slopes[row][far] = tap.fraction, tap.rate
    return [shares, slopes]


@functools.lru_cache(maxsize=256)
def _fixed_mixing(
    kernel_size: Sequence[int], fields: Sides, dtype: torch.dtype, device: torch.device
) -> Tensor:
    with torch.inference_mode(False):  # Or it could not be used in training later.
        return mixing(kernel_size, fields, torch.empty(0, dtype=dtype, device=device), None)


def fold(weight: Tensor, fields: Sides, growth: Tensor | None = None) -> Tensor:
    """Spreads the taps over the pixels that they reach, along each axis that has a field."""
    if fields[0] is None and fields[1] is None:
        return weight
    kernel_size, eager = (int(weight.shape[2]), int(weight.shape[3])), is_eager(weight)
    if growth is None and eager:
        shares = _fixed_mixing(kernel_size, fields, weight.dtype, weight.device)
    else:
        shares = mixing(kernel_size, fields, weight, growth)
    wide, sides = weight.to(shares.dtype), shares.shape[1:]
    with without_autocast(weight.device.type):
        if eager and is_channels_last(weight):
            pixels = shares.flatten(1).T @ wide.permute(0, 2, 3, 1).flatten(1, 2)
            return pixels.to(weight.dtype).unflatten(1, sides).permute(0, 3, 1, 2)  # type: ignore[no-any-return]
        return (
            (wide.flatten(2) @ shares.flatten(1))
            .to(weight.dtype)
            .reshape(*weight.shape[:2], *sides)
        )
