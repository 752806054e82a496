"""Training on windows of large scenes, at full resolution."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from detectors.data.augment import clip_boxes
from detectors.data.geometry import pad_to_square
from detectors.data.images import Rendering, open_scene
from detectors.data.record import Kind, Sample, box_sizes
from detectors.data.scenes import Frame, tiles_of
from detectors.errors import UserError
from detectors.support.console import progress_bar, say

_LEAST_OBJECT = 8  # Pixels: the stride of the models' finest maps.
_LARGE = 1.5  # A picture is large if it is this many times the model's input, and 640 pixels.
_BACKGROUND = 0.5  # The most windows without objects, for each with some.


@dataclass(frozen=True, slots=True, kw_only=True)
class Window(Sample):
    """A square of the picture at `path`, with the boxes that it shows."""

    frame: Frame


def choose_tile(samples: Sequence[Sample], image_size: int, asked: int | None) -> int | None:
    """0 if large pictures can well be shrunk, and None if the pictures are not large."""
    least = _LARGE * max(image_size, 640)
    large = [one for one in samples if max(one.width, one.height) > least]
    sides = np.sqrt(box_sizes(large, image_size).prod(1)) if large else []
    if asked or 2 * len(sides) <= len(box_sizes(samples, image_size)):
        return asked
    if (typical := np.median(sides)) >= _LEAST_OBJECT:
        return 0
    say(
        f"Shrinking the pictures to {image_size} pixels would leave the typical object "
        f"{typical:.1f} across, so they are cut into tiles instead. --tile 0 turns that off."
        if asked is None
        else f"Shrunk whole, the pictures leave the typical object {typical:.1f} pixels across; "
        f"--tile {image_size} keeps it at full size."
    )
    return image_size if asked is None else 0


def training_windows(samples: Sequence[Sample], tile: int | None) -> list[Sample]:
    """Every tile that shows an object, and an even choice of the others. It reads no file."""
    if not tile:
        return list(samples)
    windows = [window for one in samples for window in _windows_of(one, tile)]
    kept = np.array([(one.kinds != Kind.CROWD).any() for one in windows])
    if not kept.any():
        raise UserError(f"no object fits in a window of {tile} pixels; give a larger --tile")
    empty = np.flatnonzero(~kept)
    kept[np.random.default_rng(0).permutation(empty)[: round(_BACKGROUND * kept.sum())]] = True
    return list(itertools.compress(windows, kept))


def describe_windows(samples: Sequence[Sample], tile: int) -> str:
    windows, unseen = training_windows(samples, tile), 0
    for one in samples:
        seen = np.zeros(len(one.boxes), bool)
        for frame in tiles_of(one.width, one.height, tile):
            seen |= _boxes_in(one, frame)[1]
        unseen += int((~seen).sum())
    return (
        f"Cutting {len(samples)} images into {len(windows)} windows of {tile} pixels, "
        f"{sum(not len(one.boxes) for one in windows)} of them background, which take "
        f"{3 * tile**2 * len(windows) / 1e9:.2g} GB in {tempfile.gettempdir()} during the run."
    ) + bool(unseen) * f" {unseen} boxes are too large for any window, and are left out."


@contextlib.contextmanager
def cut_windows(windows: Sequence[Window], rendering: Rendering) -> Iterator[np.ndarray]:
    """Their pixels, (N, side, side, 3). Each scene is decoded once, into a file without a name."""
    side = windows[0].width
    with tempfile.TemporaryFile() as file:
        with progress_bar() as bar:
            task = bar.add_task("Cutting windows", total=len(windows))
            try:
                for path, group in itertools.groupby(windows, lambda one: one.path):
                    for pixels in open_scene(path, rendering).windows(one.frame for one in group):
                        file.write(pad_to_square(pixels, side).data)
                        bar.advance(task)
                file.flush()
            except OSError as error:
                raise UserError(
                    f"cannot keep the windows in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with more room"
                ) from None
        yield np.memmap(file, np.uint8, "r", shape=(len(windows), side, side, 3))


def _boxes_in(sample: Sample, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    origin, end = np.array(frame, np.float32).reshape(2, 2)
    corners, shown = clip_boxes(sample.boxes.reshape(-1, 2, 2) - origin, end - origin)
    return corners.reshape(-1, 4), shown


def _windows_of(sample: Sample, tile: int) -> Iterator[Window]:
    for frame in tiles_of(sample.width, sample.height, tile):
        boxes, shown = _boxes_in(sample, frame)
        parts = boxes[shown], sample.labels[shown], sample.kinds[shown], sample.areas[shown]
        yield Window(sample.path, tile, tile, *parts, sample.digest, frame=frame)
