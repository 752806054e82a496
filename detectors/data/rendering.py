"""From a file's samples to three bands of bytes: the choice of bands, and the stretch."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from detectors.errors import UserError, integer_in, number_in

Range = tuple[float, float]  # The values that become 0 and 255.
MAX_PIXELS = 2**30
_GLARE = 12  # Times the background's level. Chosen on SSDD's training images.
MOST_VALUES_SORTED = 2**22
_VALUES_AT_ONCE = 2**17  # Their floats stay in the cache.
_LARGEST_MEASUREMENT = np.float32(1e38)  # Past this, a float means "no data", declared or not.


@dataclass(frozen=True)
class Rendering:
    """How a file's samples become three bands of bytes. None leaves the choice to each file."""

    stretch: Range | None = None
    bands: tuple[int, ...] | None = None  # Counted from 1.

    def __post_init__(self) -> None:
        # Lists are taken too, as JSON gives them.
        if self.stretch is not None:
            if not isinstance(self.stretch, tuple | list) or len(self.stretch) != 2:
                raise UserError(f"stretch must be two numbers, low and high; got {self.stretch!r}")
            low, high = (number_in("stretch", end, -1e300, 1e300) for end in self.stretch)
            if low >= high:
                raise UserError(f"stretch must run from low to high; got {low:g}:{high:g}")
            object.__setattr__(self, "stretch", (low, high))
        if self.bands is not None:
            if not isinstance(self.bands, tuple | list) or not 1 <= len(self.bands) <= 3:
                raise UserError(f"bands must be one, two or three numbers; got {self.bands!r}")
            bands = tuple(integer_in("a band", band, 1, 65535) for band in self.bands)
            object.__setattr__(self, "bands", bands)

    @classmethod
    def parse(cls, stretch: str | None, bands: str | None) -> "Rendering":
        """From the text of --stretch LOW:HIGH and --bands 3,2,1."""
        try:
            low, high = (0.0, 0.0) if stretch is None else map(float, stretch.split(":"))
        except ValueError:
            raise UserError(f"--stretch takes LOW:HIGH, as in 0:4000; got {stretch!r}") from None
        try:
            chosen = None if bands is None else tuple(map(int, bands.split(",")))
        except ValueError:
            raise UserError(f"--bands takes numbers, as in 3,2,1; got {bands!r}") from None
        return cls(None if stretch is None else (low, high), chosen)

    def over(self, fallback: "Rendering") -> "Rendering":
        """These settings, with `fallback`'s in the place of those left open."""
        return Rendering(self.stretch or fallback.stretch, self.bands or fallback.bands)


AUTOMATIC = Rendering()


@dataclass
class Bands:
    """What a reader gives: one to three bands, not yet turned or stretched."""

    values: np.ndarray  # (H, W, bands). Bytes are shown as they are; any other type is stretched.
    missing: np.ndarray | None = None  # True where there is no data: (H, W, 1), or like `values`.
    orientation: int = 1
    notes: tuple[str, ...] = ()
    inverted: bool = False  # The least value is white.

    def __post_init__(self) -> None:
        if self.values.dtype.kind == "f":
            self.leave_out(~(np.abs(self.values) < _LARGEST_MEASUREMENT))

    @property
    def deep(self) -> bool:
        return bool(self.values.dtype != np.uint8)

    def leave_out(self, where: np.ndarray) -> None:
        if where.any():
            self.missing = where if self.missing is None else self.missing | where


def is_mask(alpha: np.ndarray) -> bool:
    """Writers call any fourth band alpha, be it near infrared. A mask is mostly 0 or opaque."""
    shown, opaque = np.count_nonzero(alpha), np.count_nonzero(alpha == alpha.max())
    return bool(0 < shown < 2 * opaque and alpha.max() > 0)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(
            f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels; cut it into parts"
        )


def check_bands(wanted: Sequence[int], count: int) -> None:
    if max(wanted) > count:
        raise UserError(f"there is no band {max(wanted)}, as it has {count}; choose with --bands")


def note_unused(unused: Sequence[int], count: int) -> tuple[str, ...]:
    if len(unused) > 10:
        return (f"{len(unused)} of {count} bands unused",)
    listed = ", ".join(map(str, unused))
    return (f"band{'s' * (len(unused) > 1)} {listed} of {count} unused",) if unused else ()


def pick_bands(values: np.ndarray, wanted: Sequence[int] | None) -> Bands:
    """From the bands of a picture that is already in memory."""
    if wanted is None:
        return Bands(values)
    check_bands(wanted, count := values.shape[2])
    unused = [band for band in range(1, count + 1) if band not in wanted]
    return Bands(values.take(np.subtract(wanted, 1), 2), notes=note_unused(unused, count))


def measure_range(values: np.ndarray) -> Range:
    """The values that become black and white. docs/pictures.md gives the reasons."""
    if not values.size:
        return 0.0, 1.0
    ranked = np.sort(values[:: values.size // MOST_VALUES_SORTED | 1].astype(np.float64))
    count = len(ranked)
    low, median, bright = ranked[[count // 200, count // 2, count - 1 - count // 50]]
    # No one percentile suits radar: ships are 0.1% of the open sea, and glare is 1% of a harbour.
    # So glare is told by its distance from the background, and white is the top of the rest.
    rest = int(np.searchsorted(ranked, max(bright, low + _GLARE * (median - low)), "right"))
    high = ranked[rest - 1 - min(rest // 100, max(rest // 10_000, 3))]
    if high == low:  # A flat background, so the few other values set the range.
        others = ranked[ranked > low]
        low, high = (low, others[(len(others) - 1) // 2]) if len(others) else (ranked[0], low)
    return float(low), float(high)


def ranges_of(bands: Bands, stretch: Range | None) -> list[Range]:
    """One for each deep band. Three share theirs, which keeps colours; two are not colours."""
    if not bands.deep:
        return []
    planes = bands.values.transpose(2, 0, 1)  # Band by band, as rasters lie in memory.

    def measure(which: slice) -> Range:
        if bands.missing is None:
            return measure_range(planes[which].ravel())
        missing = np.broadcast_to(bands.missing.transpose(2, 0, 1), planes.shape)
        return measure_range(planes[which][~missing[which]])

    if len(planes) == 2 and not stretch:
        return [measure(slice(0, 1)), measure(slice(1, 2))]
    return [stretch or measure(slice(None))] * len(planes)


def stretch_to_bytes(plane: np.ndarray, low: float, high: float) -> np.ndarray:
    result = np.empty(plane.shape, np.uint8)
    # float32 would round away the differences between large 32-bit or 64-bit values.
    precision = np.float32 if plane.itemsize <= 2 else np.float64
    rows = max(_VALUES_AT_ONCE // plane.shape[1], 1)
    with np.errstate(all="ignore"):
        for top in range(0, len(plane), rows):
            part: np.ndarray = plane[top : top + rows].astype(precision)
            part -= low
            part *= 255 / (high - low) if high > low else 0
            result[top : top + rows] = part.clip(0, 255, out=part).round(out=part)
    return result


def render(bands: Bands, ranges: Sequence[Range] = ()) -> np.ndarray:
    """(H, W, 3) bytes, upright."""
    pixels, count = bands.values, bands.values.shape[2]
    if bands.deep:
        pixels = np.dstack([stretch_to_bytes(pixels[..., i], *ranges[i]) for i in range(count)])
    if bands.inverted:
        pixels = ~pixels
    if bands.missing is not None:
        pixels = pixels * ~bands.missing
    if count < 3 or not pixels.flags.c_contiguous:
        planes = [pixels[..., band] for band in range(count)]
        if count == 2:
            planes.append(cv2.addWeighted(planes[0], 0.5, planes[1], 0.5, 0))
        pixels = cv2.merge(planes * 3 if count == 1 else planes)
    return turn_upright(pixels, bands.orientation)


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """EXIF's orientations 1 to 4 mirror nothing, x, both or y. 5 to 8 first swap the axes."""
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    mirror = (None, 1, -1, 0)[(orientation - 1) % 4]
    return pixels if mirror is None else cv2.flip(pixels, mirror)
