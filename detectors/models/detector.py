"""The interface that the trainer and the commands know."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detectors.data.geometry import GREY
from detectors.data.images import Rendering
from detectors.errors import UserError, integer_in
from detectors.support.torch_internals import assert_on_device
from fracconv import FracConv2d

# Scoring keeps detections down to this score, in validation as in `eval`.
SCORING_FLOOR = 0.001
# Bicubic resizing overshoots 0..1 at sharp edges, by less than this.
_OVERSHOOT = 0.25
Boxes = dict[str, Tensor]
State = dict[str, Tensor]


class Detector(nn.Module):
    """Takes (N, 3, H, W) RGB images in 0..1, of any size.

    In training mode it also takes each image's {"boxes", "labels"} and returns a dict of losses.
    In evaluation mode it returns each image's {"boxes", "scores", "labels"}, best first. Boxes are
    x1, y1, x2, y2 in pixels, and labels run from 0 to num_classes - 1.
    """

    stride = 32
    min_score = 0.01
    rendering = Rendering()  # How the files that it was trained on became pictures.
    tile: int | None = None  # The side of the windows that it was trained on; 0 for whole pictures.
    # Hashes of the images that it was trained on, so that scoring can tell when it meets them.
    trained_on: frozenset[int] = frozenset()
    # How the state dict's keys begin for the parts that the option `residual` would rearrange.
    paper_parts: tuple[str, ...] = ()

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.num_classes = integer_in("num_classes", num_classes, 1)
        # What a checkpoint needs to rebuild the model.
        self.name = ""
        self.options: dict[str, Any] = {}
        self.class_names = [str(label) for label in range(num_classes)]
        self.image_size = 640

    def forward(
        self, images: Tensor, targets: Sequence[Boxes] | None = None
    ) -> dict[str, Tensor] | list[Boxes]:
        _check_images(images)
        if not self.training:
            return self.detect(images)
        if targets is None or len(targets) != len(images):
            raise UserError("training needs one target for each image; to detect, call .eval()")
        labels, last = torch.cat([target["labels"] for target in targets]), self.num_classes - 1
        _require_within(labels, 0, last, f"labels must run from 0 to {last}")
        return self.losses(images, targets)

    def prepare_for_scoring(self) -> None:
        """Keeps faint detections too, which average precision gives credit for."""
        self.min_score = SCORING_FLOOR

    def pad_to_stride(self, images: Tensor) -> Tensor:
        # Arithmetic on the shape, not a branch on it, so that an exported model pads too.
        below, right = (
            (side + self.stride - 1) // self.stride * self.stride - side
            for side in images.shape[2:]
        )
        if not is_traced() and below == right == 0:
            return images
        return nn.functional.pad(images, (0, right, 0, below), value=GREY / 255)

    def losses(self, images: Tensor, targets: Sequence[Boxes]) -> dict[str, Tensor]:
        raise NotImplementedError

    def detect(self, images: Tensor) -> list[Boxes]:
        raise NotImplementedError

    def candidates(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Decoded boxes (N, A, 4) and scores (N, A, K) before NMS: what an export computes."""
        raise NotImplementedError

    def learned_fields(self) -> dict[str, tuple[float, ...]]:
        """The (height, width) of each layer whose field is a parameter."""
        return {
            name: layer.current_field()
            for name, layer in self.named_modules()
            if isinstance(layer, FracConv2d) and layer.learn_field
        }

    def with_own_class_outputs(self, state: State) -> State:
        """`state` from a model of other classes, with this model's class outputs in their place."""
        raise NotImplementedError

    @classmethod
    def fit_options(
        cls, options: Mapping[str, Any], sizes: np.ndarray, image_size: int
    ) -> dict[str, Any]:
        """Options that suit boxes of these (width, height), in input pixels."""
        return {}

    @classmethod
    def read_foreign_weights(cls, path: Path) -> State:
        """The tensors of a file in the format of the model's authors, under our names."""
        raise UserError(f"{path}: this model takes its weights from a .safetensors checkpoint")

    def load_hub_backbone(self) -> str | None:
        """Downloads the backbone's usual starting weights, if it has any, and names them."""
        return None

    def set_phase(self, warming_up: bool, finishing: bool) -> None:
        """Called before each training step. A run is finishing once mosaic has stopped."""

    def after_validation(self, ap50: float) -> dict[str, float]:
        """Called with each validation's score. Returns figures for the log."""
        return {}

    def training_state(self) -> dict[str, Any]:
        """What resuming needs besides the weights."""
        return {}

    def load_training_state(self, state: Mapping[str, Any]) -> None:
        pass


def is_traced() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_compiling()  # type: ignore[attr-defined]


def _check_images(images: object) -> None:
    rule = "images must be (N, 3, H, W) floats in 0..1"
    if not isinstance(images, Tensor):
        raise UserError(
            f"{rule}; got a {type(images).__name__}. For files, arrays and PIL images, call "
            "detectors.predict(model, source)"
        )
    if images.dim() != 4 or images.shape[1] != 3 or not images.is_floating_point():
        raise UserError(f"{rule}; got {images.dtype} of shape {tuple(images.shape)}")
    _require_within(images.detach(), -_OVERSHOOT, 1 + _OVERSHOOT, rule)


def _require_within(values: Tensor, low: float, high: float, rule: str) -> None:
    if is_traced() or not values.numel():
        return
    least, most = values.amin(), values.amax()
    within = (least >= low) & (most <= high)
    if not values.is_cpu:
        assert_on_device(within, rule)  # As cross_entropy does: reading it would stall a GPU.
    elif not within:
        raise UserError(f"{rule}; got {least:g} to {most:g}")
