"""What was found in one picture, as data and as a drawing."""

import colorsys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from PIL import Image

from detectors.data.scenes import Scene
from detectors.inference.finder import Finder
from detectors.inference.predictor import Detections

_FONT = cv2.FONT_HERSHEY_SIMPLEX


@dataclass(eq=False)
class Result:
    """The detections of one picture or frame, best first."""

    image: str  # The file's path within the source.
    frame: int | None  # Counted from 0, in a video.
    width: int
    height: int
    boxes: np.ndarray  # (n, 4): x1, y1, x2, y2 in the upright picture's own pixels.
    scores: np.ndarray
    labels: np.ndarray  # Indices into the model's classes.
    names: list[str]  # Each box's class.
    notes: tuple[str, ...]  # What was converted or left out as the picture was read.
    features: list[dict[str, Any]] | None = field(repr=False)  # GeoJSON, if it is georeferenced.
    _drawing: Callable[[], np.ndarray] = field(repr=False)

    def draw(self) -> Image.Image:
        """The picture with its boxes. A huge scene gives an overview."""
        return Image.fromarray(self._drawing())

    def entries(self) -> list[dict[str, Any]]:
        """The detections as predictions.json lists them."""
        place = {"image": self.image} | ({} if self.frame is None else {"frame": self.frame})
        columns = self.names, self.scores.tolist(), self.boxes.round(2).tolist()
        return [
            place | {"label": name, "score": round(score, 6), "box": box}
            for name, score, box in zip(*columns, strict=True)
        ]


def draw(finder: Finder, heatmap: bool, found: Detections, scene: Scene) -> np.ndarray:
    canvas = scene.overview().copy()
    if heatmap:
        colours = cv2.applyColorMap(finder.heat(scene), cv2.COLORMAP_TURBO)
        cv2.addWeighted(canvas, 0.55, cv2.cvtColor(colours, cv2.COLOR_BGR2RGB), 0.45, 0, canvas)
    boxes = found.boxes * canvas.shape[1] / scene.width
    line = min(max(max(canvas.shape) // 600, 1), 3)
    if scene.is_huge:  # Thick lines or words would bury the few pixels that an object has here.
        boxes, line = boxes + np.array([-2, -2, 2, 2]), 1
    corners, labels = boxes.round().astype(int).tolist(), found.labels.tolist()
    for (x1, y1, x2, y2), label in zip(corners, labels, strict=True):
        cv2.rectangle(canvas, (x1, y1), (x2 - 1, y2 - 1), _colour(label), line)
    if scene.is_huge:
        return canvas
    # The best come last, on top.
    for box, score, label in [*zip(corners, found.scores, labels, strict=True)][::-1]:
        text = f"{finder.predictor.model.class_names[label]} {score:.2f}"
        _caption(canvas, text, box, _colour(label), 0.2 + 0.15 * line)
    return canvas


def _colour(label: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep any number of hues apart.
    return tuple(int(255 * c) for c in colorsys.hsv_to_rgb((0.14 + label * 0.618) % 1, 0.75, 1))


def _caption(
    canvas: np.ndarray, text: str, box: list[int], colour: tuple[int, ...], scale: float
) -> None:
    (across, up), down = cv2.getTextSize(text, _FONT, scale, 1)
    (height, width), tall = canvas.shape[:2], up + down + 1
    x = max(min(box[0], width - across), 0)
    y = box[1] - tall if box[1] >= tall else min(box[3], height - tall)
    cv2.rectangle(canvas, (x, y), (x + across, y + tall - 1), colour, cv2.FILLED)
    cv2.putText(canvas, text, (x, y + up), _FONT, scale, (0, 0, 0), 1, cv2.LINE_AA)
