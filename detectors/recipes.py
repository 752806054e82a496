"""How to train: our defaults, and each paper's settings."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Augmentation:
    mosaic_until: float = 0.9  # The share of the run with mosaic and mixup.
    mosaic_cell: float = 0.25  # The least side of a mosaic's cell, as a share of the whole.
    whole_pictures: float = 0.125  # The share that stays out of mosaics all the same.
    mixup: float = 0.0  # A probability.
    zoom: float = 1.4  # Pictures grow or shrink by up to this factor,
    final_zoom: float = 1.15  # and by this once mosaic has stopped.
    seek_boxes: float = 0.95  # The probability that a crop is placed over a box.
    rotation: float = 0.0  # Degrees.
    shear: float = 0.0
    quarter_turns: bool = False
    colour: float = 0.25  # Brightness, contrast and saturation change by up to this share.


@dataclass(frozen=True)
class Recipe:
    """Points in a run are shares of its length, so a recipe fits any --epochs or --minutes."""

    optimizer: Literal["muon", "adam", "sgd"] = "muon"
    lr: float = 6e-3  # At `batch_size`; it grows with the square root of the batch.
    field_rate: float = 8.0  # Learned fields are in cells, and move at this multiple of `lr`.
    batch_size: int = 8
    accumulate_to: int = 1  # Gradients add up until they cover this many images.
    momentum: float = 0.9
    weight_decay: float = 0.05
    max_gradient_norm: float = 10.0
    warm_up: float = 0.05
    final_lr: float = 0.02  # The cosine ends at this share of the rate,
    drops: tuple[float, ...] = ()  # unless the rate drops tenfold at these points instead.
    averaging: bool = True
    settle_norms: bool = True  # BatchNorm keeps its statistics once mosaic stops.
    epochs: int = 50
    steps: int | None = None  # In place of epochs.
    image_size: int | None = None  # None follows the data, up to 640.
    augmentation: Augmentation = Augmentation()
    options: dict[str, Any] = field(default_factory=dict)

    def lr_factor(self, progress: float) -> float:
        if progress < self.warm_up:
            return max(progress / self.warm_up, 0.01)
        if self.drops:
            return 0.1 ** sum(progress >= point for point in self.drops)
        cosine = math.cos(math.pi * (progress - self.warm_up) / (1 - self.warm_up))
        return self.final_lr + (1 - self.final_lr) * (1 + cosine) / 2


# Options of a recipe, and not of the model, so that `create_model` still fits stored state dicts.
# The paper's assignment is left out, since it lowered the validation score: see docs/zoo.md.
FRACTIONAL = Recipe(options={"summed": True, "learn_fields": True, "prefilter": None, "m": 10})
# The R-CNNs start from a trained backbone, and have no BatchNorm to need a large batch.
FINE_TUNING = Recipe(lr=5e-4, batch_size=2, epochs=12)
# 128 regions are the original Faster R-CNN's.
SINGLE_MAP = replace(FINE_TUNING, options={"centred": True, "rois": 128})

_PLAIN = Augmentation(mosaic_until=0, final_zoom=1, seek_boxes=0)
_SGD = Recipe(
    optimizer="sgd",
    max_gradient_norm=math.inf,
    averaging=False,
    settle_norms=False,
    augmentation=_PLAIN,
)

# A paper trains its baseline as it trains its own model, so each recipe below serves both.
SAF_YOLOX = replace(
    _SGD,
    lr=1e-2,
    momentum=0.937,
    weight_decay=1e-4,
    final_lr=0.01,
    averaging=True,
    epochs=100,
    image_size=640,
    augmentation=Augmentation(
        mosaic_until=0.85,
        mosaic_cell=0.5,
        whole_pictures=0,
        mixup=1,
        zoom=2,
        final_zoom=1,
        seek_boxes=0,
        rotation=10,
        shear=2,
    ),
    options={"rule": "mmdet", "spatial": "per_channel", "min_field": 1},
)
MS_YOLOV3 = replace(
    _SGD,
    lr=1e-3,
    accumulate_to=64,
    weight_decay=5e-4,
    warm_up=0.02,
    drops=(0.8, 0.9),
    steps=50_000,
    image_size=416,
    augmentation=replace(_PLAIN, quarter_turns=True),
)
YOLOV3_SPP = replace(
    _SGD,
    lr=1e-2,
    accumulate_to=64,
    momentum=0.937,
    weight_decay=5e-4,
    warm_up=3 / 273,
    final_lr=0.05,
    epochs=273,
    image_size=512,
    averaging=True,
    augmentation=Augmentation(
        mosaic_until=1, mosaic_cell=0.5, whole_pictures=0, zoom=1, seek_boxes=0
    ),
)
ATTENTION_RCNN = replace(
    _SGD,
    lr=2.5e-3,
    batch_size=2,
    weight_decay=1e-4,
    warm_up=0.002,
    drops=(24 / 36, 33 / 36),
    epochs=36,
    image_size=1333,
    augmentation=replace(_PLAIN, final_zoom=1.2, rotation=10, shear=2),
    options={"anchor_sizes": [32, 64, 128, 256, 512]},
)
SWIN_RCNN = replace(
    _SGD,
    optimizer="adam",
    lr=1e-4,
    batch_size=4,
    weight_decay=0,
    warm_up=0,
    drops=(0.8,),
    steps=5000,
    image_size=1000,
    options={"anchor_sizes": [128, 256, 512]},
)
