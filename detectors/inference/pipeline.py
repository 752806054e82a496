"""predict, for Python."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detectors.checkpoint import Weights, open_model
from detectors.data.rendering import Rendering
from detectors.errors import UserError, number_in, one_of
from detectors.inference.finder import Finder, tiling_for
from detectors.inference.job import Job
from detectors.inference.predictor import Predictor
from detectors.inference.result import Result
from detectors.models.one_stage import OneStageDetector
from detectors.support.hardware import pick_device


class Results(list[Result]):
    """A result for each picture and frame, in order."""

    notes: list[str]  # What was converted, passed over or replaced.
    skipped: list[str]  # Why each file in a folder that gave no result failed.


class Pipeline:
    """A model that is loaded once, to be called often and from any thread.

    It takes the settings of `predict`, and works on its own copy of a loaded model. Without
    `warm_up`, it puts off the work that only many pictures repay until it has seen some.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        model: str | None = None,
        min_score: float = 0.25,
        tile: int | None = None,
        image_size: int | None = None,
        device: str | torch.device | None = None,
        stretch: tuple[float, float] | None = None,
        bands: tuple[int, ...] | None = None,
        warm_up: bool = True,
    ) -> None:
        detector = open_model(weights, model)
        tile, size = tiling_for(detector, tile, image_size)
        predictor = Predictor(detector, pick_device(device), size, onnx_after=0 if warm_up else 48)
        predictor.model.rendering = Rendering(stretch, bands).over(detector.rendering)
        self.class_names = list(detector.class_names)
        self._finder = Finder(predictor, number_in("min_score", min_score, 0, 1), tile)
        if warm_up:
            next(predictor.stream([np.zeros((32, 32, 3), np.uint8)], np.asarray))

    def stream(
        self,
        source: Any,
        out: str | os.PathLike[str] | None = None,
        *,
        heatmap: bool = False,
        labels: str | None = None,
        draw: bool = True,
    ) -> Job:
        """Gives each result as it is found, and keeps none. Then it has `notes` and `skipped`."""
        one_of("--labels", labels, (None, "coco", "yolo"))
        if labels and out is None:
            raise UserError("labels need a folder to go to; give one as out")
        if heatmap and not isinstance(model := self._finder.predictor.model, OneStageDetector):
            raise UserError(f"--heatmap needs a one-stage model, and {model.name} is not one")
        folder = None if out is None else Path(out)
        return Job(self._finder, source, folder, heatmap, labels, draw and folder is not None)

    def __call__(
        self, source: Any, out: str | os.PathLike[str] | None = None, **options: Any
    ) -> Results:
        job = self.stream(source, out, **options)
        job.keeps_pixels = False
        results = Results(job)
        results.notes, results.skipped = job.notes, job.skipped
        return results


def predict(
    weights: Weights,
    source: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    heatmap: bool = False,
    labels: str | None = None,
    draw: bool = True,
    **settings: Any,
) -> Results:
    """Finds objects, as the command does, and prints nothing. To call often, make a `Pipeline`.

    Args:
        weights: A weights file, "coco", or a loaded model.
        source: The path of an image, a video or a folder; an (H, W) or (H, W, bands) array, with
            colours as RGB; a PIL image; or a list of those. One that cannot be read raises a
            ValueError, while a bad file in a folder is only listed in the results' `skipped`.
        out: A folder for the drawings and predictions.json. By default nothing is written.
        heatmap: Overlays a one-stage model's score map on the drawings.
        labels: "coco" or "yolo", to write the detections to `out` as a data set.
        draw: Whether `out` gets drawings.
        settings: model, min_score, tile, image_size, device, stretch and bands, as the flags.
    """
    pipeline = Pipeline(weights, warm_up=False, **settings)
    return pipeline(source, out, heatmap=heatmap, labels=labels, draw=draw)
