"""The objects in a picture or scene, whole or in tiles: for validation, eval and predict alike."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from detectors.checkpoint import MAX_IMAGE_SIZE, tile_size
from detectors.data.geometry import pad_to_square, resize
from detectors.data.images import open_scene, read_picture
from detectors.data.record import Sample
from detectors.data.scenes import Frame, Scene, crop, tiles_of
from detectors.errors import integer_in
from detectors.inference.predictor import Detections, Predictor
from detectors.inference.tiling import merge_tiles
from detectors.models.detector import SCORING_FLOOR, Detector

T = TypeVar("T")
_MUCH = 4  # Sooner than shrink it more, we tile a map or a huge scene.
_NOTHING = Detections(np.zeros((0, 4)), np.zeros(0, np.float32), np.zeros(0, np.int64))


def tiling_for(model: Detector, tile: int | None, image_size: int | None) -> tuple[int | None, int]:
    """Fills in the model's own. Other tiles than it was trained on are seen at the same scale."""
    # Only for such a model does a tile take memory that the picture does not.
    most = MAX_IMAGE_SIZE if model.tile else math.inf
    tile = model.tile if tile is None else tile_size(tile, most)
    if image_size is not None:
        return tile, integer_in("--image-size", image_size, 32, MAX_IMAGE_SIZE)
    scale = tile / model.tile if tile and model.tile else 1
    return tile, int(np.clip(round(model.image_size * scale), 1, MAX_IMAGE_SIZE))


@dataclass
class Finder:
    predictor: Predictor
    min_score: float = 0.0
    tile: int | None = None  # 0 for never. None tiles only what is plainly no photograph.

    def __post_init__(self) -> None:
        # The model keeps scores above its floor. NMS drops nothing for a weaker box.
        floor = float(np.nextafter(np.float32(self.min_score), -1))
        self.predictor.model.min_score = max(floor, SCORING_FLOOR)

    def run(self, scenes: Iterable[tuple[Scene, T]]) -> Iterator[tuple[Scene, Detections, T]]:
        """Each scene's detections in its own pixels, with whatever came with it."""
        for side, alike in itertools.groupby(scenes, lambda pair: self._side(pair[0])):
            if side:
                yield from ((scene, self._in_tiles(scene, side), tag) for scene, tag in alike)
                continue
            results = self.predictor.stream(alike, lambda p: p[0].overview(), lambda p: _size(p[0]))
            for (scene, tag), found in results:
                # A model's own 0 may only mean that its training pictures had large objects.
                if self._shrinks_much(scene) and (
                    self.tile is None or self.predictor.model.tile == 0
                ):
                    scene.notes += (f"shrunk over {_MUCH} times; --tile finds smaller objects",)
                yield scene, self._confident(found), tag

    def on_samples(self, samples: Sequence[Sample]) -> Iterator[Detections]:
        """Their labels have settled whether to tile, so None is no here."""
        rendering, side = self.predictor.model.rendering, self.tile
        if side:
            return (self._in_tiles(open_scene(one.path, rendering), side) for one in samples)
        results = self.predictor.stream(samples, lambda s: read_picture(s.path, rendering), _size)
        return (self._confident(found) for _, found in results)

    def heat(self, scene: Scene) -> np.ndarray:
        """The score map as bytes, of the overview's size."""
        if not (side := self._side(scene)):
            return self.predictor.heat(scene.overview())
        heat = np.zeros(scene.overview_size()[::-1], np.uint8)
        scale = np.divide(scene.overview_size(), _size(scene))
        for (x1, y1, x2, y2), pixels in self._tiles_with_data(scene, side):
            part = crop(heat, np.rint(np.tile(scale, 2) * (x1, y1, x2, y2)).astype(int).tolist())
            scores = self.predictor.heat(pixels)[: y2 - y1, : x2 - x1]
            np.maximum(part, resize(scores, *part.shape[::-1]), out=part)
        return heat

    def _shrinks_much(self, scene: Scene) -> bool:
        return max(scene.width, scene.height) > _MUCH * self.predictor.image_size

    def _side(self, scene: Scene) -> int:
        if self.tile is None and self._shrinks_much(scene) and (scene.locate or scene.is_huge):
            return self.predictor.image_size
        return self.tile or 0

    def _confident(self, found: Detections) -> Detections:
        return found.select(found.scores >= self.min_score)

    def _tiles_with_data(self, scene: Scene, side: int) -> Iterator[tuple[Frame, np.ndarray]]:
        frames = tiles_of(scene.width, scene.height, side)
        for frame, pixels in zip(frames, scene.windows(frames), strict=True):
            if pixels.min() != pixels.max():  # Many files fill their borders, and do not say so.
                # A model that was trained on windows has only met objects at their own size.
                yield frame, pad_to_square(pixels, side) if self.predictor.model.tile else pixels

    def _in_tiles(self, scene: Scene, side: int) -> Detections:
        results = self.predictor.stream(self._tiles_with_data(scene, side), lambda tile: tile[1])
        found = {frame: self._confident(one) for (frame, _), one in results}
        frames = tiles_of(scene.width, scene.height, side)
        scene.tiles, scene.empty_tiles = len(found), len(frames) - len(found)
        if self.tile is None:
            scene.notes += (f"too large to shrink, so cut into tiles of {side}; see --tile",)
        merged = merge_tiles(frames, [found.get(frame, _NOTHING) for frame in frames])
        return merged.clipped(_size(scene))  # Some reach the padding.


def _size(picture: Scene | Sample) -> tuple[int, int]:
    return picture.width, picture.height
