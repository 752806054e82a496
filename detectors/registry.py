"""The models by name."""

import inspect
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from detectors import recipes
from detectors.errors import UserError, one_of
from detectors.models.detector import Detector
from detectors.models.rcnn.pyramid import AttentionRcnn
from detectors.models.rcnn.single_map import SwinRcnn
from detectors.models.yolov3.model import Yolov3
from detectors.models.yolox.model import BASE_WIDTHS, Yolox
from detectors.recipes import Recipe


@dataclass(frozen=True)
class Entry:
    network: type[Detector]
    presets: dict[str, Any]
    paper: str
    paper_recipe: Recipe
    default_recipe: Recipe = field(default_factory=Recipe)


_PLAIN_YOLOX = {"enhance": False, "fields": None, "prefilter": None, "m": 10}
_SPP = {"spp": True, "loss": "ultralytics", "box_loss": "giou"}
_YOLOX = "Ge et al., arXiv:2107.08430"
_SAF_YOLOX = "Luo, Li and He, doi:10.19734/j.issn.1001-3695.2023.10.0558"
_YOLOV3 = "Redmon and Farhadi, arXiv:1804.02767"
_FASTER_RCNN = "Ren et al., arXiv:1506.01497"

MODELS = {
    **{
        f"yolox-{size}": Entry(Yolox, {"size": size, **_PLAIN_YOLOX}, _YOLOX, recipes.YOLOX)
        for size in BASE_WIDTHS
    },
    **{
        f"saf-yolox-{size}": Entry(Yolox, {"size": size}, _SAF_YOLOX, recipes.SAF_YOLOX)
        for size in BASE_WIDTHS
    },
    "yolov3": Entry(Yolov3, {}, _YOLOV3, recipes.MS_YOLOV3),
    "ms-yolov3": Entry(
        Yolov3,
        {"scales": 4, "upsample": "bilinear", "fusion": "dca", "box_loss": "giou"},
        "Pan, Duan and Luo: ship detection with multi-scale DCA fusion",
        recipes.MS_YOLOV3,
    ),
    "yolov3-spp": Entry(Yolov3, _SPP, _YOLOV3, recipes.YOLOV3_SPP),
    "yolov3-spp-simam": Entry(
        Yolov3,
        {**_SPP, "simam": "heads", "dilate": "stem", "generations": 1000},
        "Zhang, Deng, Luo, Kong and Xia: small objects in remote sensing images",
        recipes.YOLOV3_SPP,
    ),
    "faster-rcnn-r50": Entry(
        AttentionRcnn,
        {"gc_stages": (), "neck": "fpn", "loc_loss": "smooth_l1"},
        _FASTER_RCNN,
        recipes.ATTENTION_RCNN,
        recipes.FINE_TUNING,
    ),
    "attention-faster-rcnn": Entry(
        AttentionRcnn,
        {},
        "Liang, Feng and Xu: small water-surface objects by self-attention fusion",
        recipes.ATTENTION_RCNN,
        recipes.FINE_TUNING,
    ),
    "faster-rcnn-vgg16": Entry(
        SwinRcnn, {"backbone": "vgg16"}, _FASTER_RCNN, recipes.SWIN_RCNN, recipes.FINE_TUNING
    ),
    "st-faster-rcnn": Entry(
        SwinRcnn,
        {},
        "Wang, Ji and Du: water columns at sea impact points",
        recipes.SWIN_RCNN,
        recipes.FINE_TUNING,
    ),
}


def list_models() -> list[str]:
    return list(MODELS)


def entry(name: str) -> Entry:
    return MODELS[one_of("the model", name, MODELS)]


def all_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """`options` with the defaults filled in, so that a checkpoint outlives a change of default."""
    parameters = inspect.signature(entry(name).network).parameters
    defaults = {key: value.default for key, value in parameters.items() if key != "num_classes"}
    if unknown := options.keys() - defaults.keys():
        raise UserError(f"{name} has no option {min(unknown)!r}; it has {', '.join(defaults)}")
    merged = defaults | entry(name).presets | options
    plain: dict[str, Any] = json.loads(json.dumps(merged, default=lambda array: array.tolist()))
    return plain


def fitted_options(
    name: str, options: dict[str, Any], sizes: np.ndarray, image_size: int
) -> dict[str, Any]:
    """`options`, plus fields or anchors for these box sizes where `options` sets none."""
    return entry(name).network.fit_options(all_options(name, options), sizes, image_size) | options


def create_model(
    name: str, num_classes: int = 80, *, pretrained: bool = False, **options: Any
) -> Detector:
    """A new model. With `pretrained`, an R-CNN's backbone is downloaded from the hub."""
    options = all_options(name, options)
    model = entry(name).network(num_classes, **options)
    model.name, model.options = name, options
    if pretrained and model.load_hub_backbone() is None:
        raise UserError(f"{name} has no pretrained backbone on the hub")
    return model
