"""Detections and score maps on pictures."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

from detectors.inference.predictor import Detections

_FONT = cv2.FONT_HERSHEY_SIMPLEX


def _colour(label: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep any number of hues apart.
    return tuple(int(255 * c) for c in colorsys.hsv_to_rgb((0.14 + label * 0.618) % 1, 0.75, 1))


def draw_detections(
    pixels: np.ndarray,
    found: Detections,
    class_names: Sequence[str],
    heat: np.ndarray | None = None,
) -> np.ndarray:
    canvas = pixels.copy()
    if heat is not None:
        colours = cv2.cvtColor(cv2.applyColorMap(heat, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
        cv2.addWeighted(canvas, 0.55, colours, 0.45, 0, canvas)
    height, width = canvas.shape[:2]
    line = int(np.clip(max(height, width) // 600, 1, 3))
    boxes = found.boxes.round().astype(int).tolist()
    for (x1, y1, x2, y2), label in zip(boxes, found.labels.tolist(), strict=True):
        cv2.rectangle(canvas, (x1, y1), (x2 - 1, y2 - 1), _colour(label), line)
    # The best come last, on top.
    for box, score, label in [*zip(boxes, found.scores, found.labels.tolist(), strict=True)][::-1]:
        text, scale = f"{class_names[label]} {score:.2f}", 0.2 + 0.15 * line
        (across, up), down = cv2.getTextSize(text, _FONT, scale, 1)
        tall = up + down + 1
        x = max(min(box[0], width - across), 0)
        y = box[1] - tall if box[1] >= tall else min(box[3], height - tall)
        cv2.rectangle(canvas, (x, y), (x + across, y + tall - 1), _colour(label), cv2.FILLED)
        cv2.putText(canvas, text, (x, y + up), _FONT, scale, (0, 0, 0), 1, cv2.LINE_AA)
    return canvas
