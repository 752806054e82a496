"""Detections for pictures of any size, in their own pixels."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import cv2
import numpy as np
import torch

from detectors.data.geometry import GREY, as_images, resize, resize_long_side
from detectors.inference.tracing import open_session
from detectors.models.conv_block import ConvBlock
from detectors.models.detector import Boxes, Detector
from detectors.models.one_stage import OneStageDetector
from detectors.support.hardware import default_workers, use_own_convolutions
from detectors.support.threads import map_in_threads

T = TypeVar("T")
_SMALL_MODEL = 2_000_000  # Parameters. For wider layers, ONNX Runtime is about as fast as torch.


class Detections(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def select(self, which: np.ndarray) -> "Detections":
        return Detections(self.boxes[which], self.scores[which], self.labels[which])


class _Input(NamedTuple):
    pixels: np.ndarray  # Resized, and padded below and to the right.
    inner: tuple[int, int]  # The picture's width and height there, and in its own pixels.
    original: tuple[int, ...]


def for_inference(model: Detector) -> Detector:
    """A copy with BatchNorm folded into the weights, in evaluation mode and the fastest layout."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for block in [module for module in model.modules() if isinstance(module, ConvBlock)]:
        block.fold_batch_norm()
    return model.to(memory_format=torch.channels_last)


def pad_multiple(model: Detector, image_size: int) -> int:
    """Of an input's sides. An R-CNN gets a square, the one shape that its export takes."""
    return model.stride if isinstance(model, OneStageDetector) else image_size


class Predictor:
    """Runs in float32, so that validation, `eval` and `predict` all give the same boxes.

    Args:
        onnx_after: After this many pictures, a small one-stage model on a CPU moves to ONNX
            Runtime. That takes half a second, and then under half of torch's time a picture.
    """

    def __init__(
        self,
        model: Detector,
        device: torch.device,
        image_size: int | None = None,
        onnx_after: float = math.inf,
    ) -> None:
        self.model, self.device = for_inference(model).to(device), device
        use_own_convolutions(self.model, device)
        self.image_size = image_size or model.image_size
        # On a CPU, a batch that outgrows the cache is slower than a small one.
        pixels_at_once = 640**2 * (16 if device.type == "cuda" else 1)
        self.batch_size = max(pixels_at_once // self.image_size**2, 1)
        small = sum(one.numel() for one in model.parameters()) < _SMALL_MODEL
        suits_onnx = small and device.type == "cpu" and isinstance(model, OneStageDetector)
        self._until_onnx, self._session = onnx_after if suits_onnx else math.inf, None
        self._count(0)

    def stream(
        self, items: Iterable[T], pixels_of: Callable[[T], np.ndarray]
    ) -> Iterator[tuple[T, Detections]]:
        """Each item with its detections, in order. Only the model's inputs wait in memory."""
        workers = default_workers(self.device)
        prepared = map_in_threads(lambda item: (item, self._fit(pixels_of(item))), items, workers)
        while not self._session and (batch := list(itertools.islice(prepared, self.batch_size))):
            tags, inputs = zip(*batch, strict=True)
            self._count(len(batch))
            yield from zip(tags, self._detect(inputs), strict=True)
        # Its layers are too small to share between cores, so each core takes whole pictures.
        cores = min(torch.get_num_threads(), 8)
        yield from map_in_threads(lambda one: (one[0], self._detect(one[1:])[0]), prepared, cores)

    def _count(self, pictures: int) -> None:
        self._until_onnx -= pictures
        if self._until_onnx <= 0:
            self._until_onnx, self._session = math.inf, open_session(self.model)

    def _fit(self, pixels: np.ndarray) -> _Input:
        inner = resize_long_side(pixels, self.image_size)
        height, width = inner.shape[:2]
        below, right = (
            -side % pad_multiple(self.model, self.image_size) for side in (height, width)
        )
        padded = cv2.copyMakeBorder(
            inner, 0, below, 0, right, cv2.BORDER_CONSTANT, None, [GREY] * 3
        )
        return _Input(padded, (width, height), pixels.shape[1::-1])

    @torch.inference_mode()
    def _detect(self, inputs: Sequence[_Input]) -> list[Detections]:
        """Only inputs of one shape share a pass, so no picture's boxes depend on its neighbours."""
        found = {}
        for shape in {one.pixels.shape for one in inputs}:
            alike = {index: one for index, one in enumerate(inputs) if one.pixels.shape == shape}
            outputs = self._pass(np.stack([one.pixels for one in alike.values()]))
            for (index, (_, inner, original)), output in zip(alike.items(), outputs, strict=True):
                boxes, scores, labels = (output[key].cpu().numpy() for key in Detections._fields)
                boxes = (boxes * np.tile(np.divide(original, inner), 2)).clip(0, original * 2)
                on_picture = (boxes[:, 2:] > boxes[:, :2]).all(1)
                found[index] = Detections(boxes, scores, labels).select(on_picture)
        return [found[index] for index in range(len(inputs))]

    def _pass(self, pixels: np.ndarray) -> list[Boxes]:
        if not self._session:
            return self.model.detect(as_images(pixels, self.device))
        assert isinstance(self.model, OneStageDetector)
        rows = zip(*map(torch.from_numpy, self._session.run(None, {"images": pixels})), strict=True)
        return [self.model.select(*one, size=pixels.shape[1:3]) for one in rows]

    @torch.inference_mode()
    def heat(self, pixels: np.ndarray) -> np.ndarray:
        """(H, W): the score map as bytes."""
        assert isinstance(self.model, OneStageDetector)
        padded, (width, height), original = self._fit(pixels)
        scores = self.model.score_map(as_images([padded], self.device))[0, :height, :width]
        return resize((scores * 255).byte().cpu().numpy(), *original)
