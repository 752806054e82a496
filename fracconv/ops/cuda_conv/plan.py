"""The ways to hand a convolution to cuDNN: each axis is folded into the weight, or sampled."""

from typing import NamedTuple

from torch import Tensor

from fracconv.ops.conv_schema import Settings
from fracconv.taps import MAX_FOLDED_FIELD, exact_dilation, folded_radius

# The most that one chunk's columns may take, unless a single row of them is larger.
MAX_COLUMN_BYTES = 512 * 2**20


class Axis(NamedTuple):
    """Sampled into columns, folded over `radius` pixels each way, or else a plain dilation."""

    taps: int
    sampled: bool = False
    radius: int | None = None
    sampling_stride: int = 1
    # Of cuDNN's convolution:
    width: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def sampled_taps(self) -> int:
        return self.taps if self.sampled else 1

    @property
    def growth(self) -> float:
        """Its multiply-adds, against those of the taps alone."""
        return 1.0 if self.sampled else self.width / self.taps


class Plan(NamedTuple):
    y: Axis
    x: Axis

    @property
    def samples(self) -> bool:
        return self.y.sampled or self.x.sampled

    @property
    def sampled_taps(self) -> int:
        return self.y.sampled_taps * self.x.sampled_taps

    @property
    def growth(self) -> float:
        return self.y.growth * self.x.growth


def _ways(taps: int, field: float | None, stride: int) -> list[Axis]:
    sampled = Axis(taps, sampled=True, sampling_stride=stride)
    # Only the device knows a field that is a tensor, so that cannot be folded.
    if field is None or (taps > 1 and field > MAX_FOLDED_FIELD):
        return [sampled]
    radius = folded_radius(taps, field)
    if dilation := exact_dilation(taps, field):
        return [Axis(taps, width=taps, stride=stride, padding=radius, dilation=dilation), sampled]
    return [Axis(taps, radius=radius, width=2 * radius + 1, stride=stride, padding=radius), sampled]


def plans_for(input: Tensor, weight: Tensor, settings: Settings) -> list[Plan]:
    """The first folds all that can be folded, and the last samples both axes."""
    rows, columns = (
        _ways(taps, field, min(stride, side))
        for taps, field, stride, side in zip(
            weight.shape[2:],
            settings.fixed_field or (None, None),
            settings.stride,
            input.shape[2:],
            strict=True,
        )
    )
    return [Plan(y, x) for y in rows for x in columns]
