"""Detections for pictures of any size, in their own pixels."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from detectors.data.geometry import as_images, letterbox, resize
from detectors.data.images import read_picture
from detectors.data.record import Sample
from detectors.models.conv_block import ConvBlock
from detectors.models.detector import Detector
from detectors.models.one_stage import OneStageDetector
from detectors.support.hardware import default_workers, use_own_convolutions
from detectors.support.threads import map_in_threads

T = TypeVar("T")


class Detections(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def select(self, which: np.ndarray) -> "Detections":
        return Detections(self.boxes[which], self.scores[which], self.labels[which])


def for_inference(model: Detector) -> Detector:
    """A copy with BatchNorm folded into the weights, in evaluation mode and the fastest layout."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for block in [module for module in model.modules() if isinstance(module, ConvBlock)]:
        block.fold_batch_norm()
    return model.to(memory_format=torch.channels_last)


class Predictor:
    """Runs in float32, so that validation, `eval` and `predict` all give the same boxes."""

    def __init__(self, model: Detector, device: torch.device, image_size: int | None = None):
        self.model, self.device = for_inference(model).to(device), device
        use_own_convolutions(self.model, device)
        self.image_size = image_size or model.image_size
        # On a CPU, a batch that outgrows the cache is slower than a small one.
        pixels_at_once = 640**2 * (16 if device.type == "cuda" else 1)
        self.batch_size = max(pixels_at_once // self.image_size**2, 1)

    def stream(
        self, items: Iterable[T], pixels_of: Callable[[T], np.ndarray]
    ) -> Iterator[tuple[T, Detections]]:
        """Each item with its detections, in order. Only the letterboxed squares wait in memory."""

        def prepare(item: T) -> tuple[T, np.ndarray, tuple[int, int], tuple[int, ...]]:
            pixels = pixels_of(item)
            return item, *letterbox(pixels, self.image_size), pixels.shape[1::-1]

        prepared = map_in_threads(prepare, items, default_workers(self.device))
        while batch := list(itertools.islice(prepared, self.batch_size)):
            with torch.inference_mode():
                outputs = self.model(as_images([entry[1] for entry in batch], self.device))
            for (item, _, inner, original), output in zip(batch, outputs, strict=True):
                boxes, scores, labels = (output[key].cpu().numpy() for key in Detections._fields)
                boxes = (boxes * np.tile(np.divide(original, inner), 2)).clip(0, original * 2)
                on_picture = (boxes[:, 2:] > boxes[:, :2]).all(1)
                yield item, Detections(boxes, scores, labels).select(on_picture)

    def on_samples(self, samples: Sequence[Sample]) -> Iterator[Detections]:
        results = self.stream(samples, lambda one: read_picture(one.path, self.model.rendering))
        return (found for _, found in results)

    @torch.inference_mode()
    def heat(self, pixels: np.ndarray) -> np.ndarray:
        """(H, W): the score map as bytes."""
        assert isinstance(self.model, OneStageDetector)
        square, (width, height) = letterbox(pixels, self.image_size)
        scores = self.model.score_map(as_images([square], self.device))[0, :height, :width]
        return resize((scores * 255).byte().cpu().numpy(), *pixels.shape[1::-1])
