"""A picture of any size, which gives its pixels window by window."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from detectors.data.geometry import resize

Frame = tuple[int, int, int, int]  # Left, top, right, bottom.
_OVERLAP = 0.25
_MOST_PIXELS_SHOWN = 2**26
_OVERVIEW_SIDE = 4096
_STRIP_PIXELS = 2**23


@dataclass
class Scene:
    width: int  # Both as a viewer shows the picture.
    height: int
    window: Callable[[Frame], np.ndarray]  # RGB bytes, (H, W, 3), not to be written to.
    notes: tuple[str, ...] = ()  # What was converted or left out, in words that can be counted.
    # From points (..., 2) in its pixels to longitude and latitude, if it has a place on the Earth.
    locate: Callable[[np.ndarray], np.ndarray] | None = None
    # Counted when objects are sought in it.
    tiles: int = 0
    empty_tiles: int = 0

    @property
    def is_huge(self) -> bool:
        return self.width * self.height > _MOST_PIXELS_SHOWN

    def overview_size(self) -> tuple[int, int]:
        scale = _OVERVIEW_SIDE / max(self.width, self.height) if self.is_huge else 1
        return math.ceil(self.width * scale), math.ceil(self.height * scale)

    def whole(self) -> np.ndarray:
        return self.window((0, 0, self.width, self.height))

    def overview(self) -> np.ndarray:
        """The whole picture, shrunk only if it is huge."""
        if not self.is_huge:
            return self.whole()
        (width, height), parts = self.overview_size(), []
        scale = self.height / height
        for _, top, _, bottom in strips_of(math.ceil(self.width * scale), height):
            frame = 0, round(top * scale), self.width, round(bottom * scale)
            parts.append(resize(self.window(frame), width, bottom - top))
        return np.concatenate(parts)

    def windows(self, frames: Iterable[Frame]) -> Iterator[np.ndarray]:
        """A row of them is read at once, as many files can only be decoded in whole rows."""
        for (top, bottom), row in itertools.groupby(frames, lambda frame: frame[1::2]):
            spans = [frame[::2] for frame in row]
            start = spans[0][0]
            strip = self.window((start, top, spans[-1][1], bottom))
            yield from (strip[:, left - start : right - start] for left, right in spans)


def crop(pixels: np.ndarray, frame: Sequence[int]) -> np.ndarray:
    return pixels[frame[1] : frame[3], frame[0] : frame[2]]


def strips_of(width: int, height: int, multiple: int = 1) -> list[Frame]:
    """Bands of whole rows that fit in memory easily, each a `multiple` of rows high."""
    rows = math.ceil(_STRIP_PIXELS / width / multiple) * multiple
    return [(0, top, width, min(top + rows, height)) for top in range(0, height, rows)]


def tiles_of(width: int, height: int, side: int) -> list[Frame]:
    """Row by row, evenly spread, and overlapping by at least a quarter."""

    def starts(length: int) -> list[int]:
        slack = max(length - side, 0)
        count = math.ceil(slack / (side * (1 - _OVERLAP))) + 1
        return [round(start) for start in np.linspace(0, slack, count)]

    corners = itertools.product(starts(height), starts(width))
    return [(x, y, min(x + side, width), min(y + side, height)) for y, x in corners]
