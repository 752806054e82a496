"""Detections for pictures of any size, in their own pixels."""

import copy
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from detectors.data.geometry import GREY, as_images, resize, resize_long_side
from detectors.errors import first_line
from detectors.inference.tracing import open_session
from detectors.models.autocast import without_autocast
from detectors.models.conv_block import ConvBlock
from detectors.models.detector import Detector
from detectors.models.one_stage import OneStageDetector
from detectors.support.hardware import default_workers, use_own_convolutions
from detectors.support.threads import map_in_threads
from detectors.support.torch_internals import forward_hooks

T = TypeVar("T")
_ALL = sys.maxsize
_SMALL_MODEL = 2_000_000  # Parameters. For wider layers, ONNX Runtime is about as fast as torch.
_LIBRARIES = ("detectors.", "fracconv.", "torch.nn.modules.", "torchvision.", "timm.")


class Detections(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def select(self, which: np.ndarray) -> "Detections":
        return Detections(self.boxes[which], self.scores[which], self.labels[which])

    def clipped(self, size: tuple[int, ...]) -> "Detections":
        """To a picture of this width and height. Those that lie outside it are dropped."""
        boxes = self.boxes.clip(0, size * 2)
        return self._replace(boxes=boxes).select(np.all(boxes[:, 2:] > boxes[:, :2], axis=1))


class _Input(NamedTuple):
    pixels: np.ndarray  # Resized, and padded below and to the right.
    inner: tuple[int, int]  # The picture's width and height there, and in its own pixels.
    original: tuple[int, ...]

    def restore(self, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Detections:
        scale = np.divide(self.original * 2, self.inner * 2)
        return Detections(boxes * scale, scores, labels).clipped(self.original)


def is_stock(model: Detector) -> bool:
    """With no class, hook or patched method of the user's, which folding or tracing would lose."""
    return all(
        type(module).__module__.startswith(_LIBRARIES)
        and not forward_hooks(module)
        and not any(callable(getattr(type(module), name, None)) for name in vars(module))
        for module in model.modules()
    )


def for_inference(model: Detector) -> Detector:
    """A copy in evaluation mode and the fastest layout. A stock one has its BatchNorm folded."""
    # A hook that is a method would otherwise report to a copy of its object.
    hooks = {id(hook): hook for module in model.modules() for hook in forward_hooks(module)}
    model = copy.deepcopy(model, hooks).eval().requires_grad_(False)
    if is_stock(model):
        for block in [module for module in model.modules() if isinstance(module, ConvBlock)]:
            block.fold_batch_norm()
    return model.to(memory_format=torch.channels_last)


def pad_multiple(model: Detector, image_size: int) -> int:
    """Of an input's sides. An R-CNN gets a square, the one shape that its export takes."""
    return model.stride if isinstance(model, OneStageDetector) else image_size


class Predictor:
    """Runs in float32, so that validation, `eval` and `predict` all give the same boxes.

    Args:
        onnx_after: After this many pictures, a small stock one-stage model on a CPU moves to ONNX
            Runtime. That takes about a second, and then under half of torch's time a picture.
            The model's `min_score` is fixed from then on.
    """

    def __init__(
        self,
        model: Detector,
        device: torch.device,
        image_size: int | None = None,
        onnx_after: int = _ALL,
    ) -> None:
        self.model, self.device = for_inference(model).to(device, torch.float32), device
        if stock := is_stock(model):
            use_own_convolutions(self.model, device)
        self.image_size = image_size or model.image_size
        # On a CPU, a batch that outgrows the cache is slower than a small one.
        pixels_at_once = 640**2 * (16 if device.type == "cuda" else 1)
        self.batch_size = max(pixels_at_once // self.image_size**2, 1)
        small = sum(one.numel() for one in model.parameters()) < _SMALL_MODEL
        # A trace cannot follow the limit, which depends on how many detections there are.
        traceable = isinstance(model, OneStageDetector) and not model.limits_faint_detections
        suits_onnx = stock and small and traceable and device.type == "cpu"
        self._left_to_torch, self._session = onnx_after if suits_onnx else _ALL, None

    def stream(
        self,
        items: Iterable[T],
        pixels_of: Callable[[T], np.ndarray],
        size_of: Callable[[T], tuple[int, int]] | None = None,
    ) -> Iterator[tuple[T, Detections]]:
        """Each item with its detections, in order. Only the items and their inputs wait in memory.

        `size_of` gives the width and height that the boxes are for, if not those of the pixels.
        """

        def fit(item: T) -> tuple[T, _Input]:
            one = self._fit(pixels_of(item))
            return item, one._replace(original=size_of(item)) if size_of else one

        def in_onnx(item: T) -> tuple[T, Detections]:
            one = fit(item)[1]
            return item, one.restore(*session.run(None, {"images": one.pixels[None]}))

        items = iter(items)
        first = itertools.islice(items, max(self._left_to_torch, 0))
        fitted = map_in_threads(fit, first, default_workers(self.device))
        while batch := list(itertools.islice(fitted, self.batch_size)):
            self._left_to_torch -= len(batch)
            tags, inputs = zip(*batch, strict=True)
            yield from zip(tags, self._in_torch(inputs), strict=True)
        if not (more := list(itertools.islice(items, 2))):
            return
        rest = itertools.chain(more, items)
        try:
            session = self._session = self._session or open_session(self.model)
        except Exception as error:  # torch has deprecated its tracer. The boxes do not need it.
            warnings.warn(f"Staying in PyTorch, which is slower: {first_line(error)}", stacklevel=1)
            self._left_to_torch = _ALL
            yield from self.stream(rest, pixels_of, size_of)
        else:
            # Its layers are too small to share between cores, so each core takes whole pictures.
            cores = min(torch.get_num_threads(), 8) if len(more) > 1 else 0
            yield from map_in_threads(in_onnx, rest, cores, cores + 6)

    def _fit(self, pixels: np.ndarray) -> _Input:
        inner = resize_long_side(pixels, self.image_size)
        (height, width), step = inner.shape[:2], pad_multiple(self.model, self.image_size)
        padded = np.full((height + -height % step, width + -width % step, 3), GREY, np.uint8)
        padded[:height, :width] = inner
        return _Input(padded, (width, height), pixels.shape[1::-1])

    @torch.inference_mode()
    def _in_torch(self, inputs: Sequence[_Input]) -> list[Detections]:
        """Only inputs of one shape share a pass, so no picture's boxes depend on its neighbours."""
        found = {}
        for shape in {one.pixels.shape for one in inputs}:
            alike = {index: one for index, one in enumerate(inputs) if one.pixels.shape == shape}
            images = as_images([one.pixels for one in alike.values()], self.device)
            with without_autocast(images):
                outputs = self.model(images)
            for (index, one), output in zip(alike.items(), outputs, strict=True):
                found[index] = one.restore(*(output[k].cpu().numpy() for k in Detections._fields))
        return [found[index] for index in range(len(inputs))]

    @torch.inference_mode()
    def heat(self, pixels: np.ndarray) -> np.ndarray:
        """(H, W): the score map as bytes."""
        assert isinstance(self.model, OneStageDetector)
        padded, (width, height), original = self._fit(pixels)
        scores = self.model.score_map(as_images([padded], self.device))[0, :height, :width]
        return resize((scores * 255).byte().cpu().numpy(), *original)
