"""From pictures to their detections and drawings, whole or in tiles."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from detectors.errors import UserError
from detectors.inference.drawing import draw_detections
from detectors.inference.predictor import Detections, Predictor
from detectors.inference.tiling import Tile, merge_tiles, tiles_of
from detectors.models.detector import SCORING_FLOOR
from detectors.models.one_stage import OneStageDetector

T = TypeVar("T")


@dataclass
class Finder:
    predictor: Predictor
    min_score: float
    tile: int | None = None
    heatmap: bool = False

    def __post_init__(self) -> None:
        model = self.predictor.model
        if self.heatmap and not isinstance(model, OneStageDetector):
            raise UserError(f"--heatmap needs a one-stage model, and {model.name} is not one")
        # NMS drops nothing for a weaker box, so this saves work and changes no result.
        model.min_score = max(float(np.nextafter(np.float32(self.min_score), -1)), SCORING_FLOOR)

    def run(
        self, pictures: Iterable[tuple[np.ndarray, T]]
    ) -> Iterator[tuple[np.ndarray, Detections, T]]:
        """Each picture's drawing and detections, with whatever came with it."""
        results = (
            ((picture, self._find_in_tiles(picture[0])) for picture in pictures)
            if self.tile
            else self.predictor.stream(pictures, lambda picture: picture[0])
        )
        for (pixels, tag), found in results:
            found = self._keep_confident(found)
            heat = self._heat(pixels) if self.heatmap else None
            yield draw_detections(pixels, found, self.predictor.model.class_names, heat), found, tag

    def _keep_confident(self, found: Detections) -> Detections:
        return found.select(found.scores >= self.min_score)

    def _tiles(self, pixels: np.ndarray) -> list[Tile]:
        return tiles_of(pixels.shape[1], pixels.shape[0], self.tile or max(pixels.shape))

    def _find_in_tiles(self, pixels: np.ndarray) -> Detections:
        tiles = self._tiles(pixels)
        results = self.predictor.stream(tiles, lambda tile: _crop(pixels, tile))
        return merge_tiles(tiles, [self._keep_confident(found) for _, found in results])

    def _heat(self, pixels: np.ndarray) -> np.ndarray:
        heat = np.zeros(pixels.shape[:2], np.uint8)
        for tile in self._tiles(pixels):
            part = _crop(heat, tile)
            np.maximum(part, self.predictor.heat(_crop(pixels, tile)), out=part)
        return heat


def _crop(pixels: np.ndarray, tile: Tile) -> np.ndarray:
    return pixels[tile[1] : tile[3], tile[0] : tile[2]]
