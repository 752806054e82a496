"""The models by name: each baseline, and what a paper changes in it."""

import inspect
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from detectors import recipes
from detectors.errors import UserError, one_of
from detectors.models.detector import Detector
from detectors.models.rcnn.pyramid import PyramidRcnn
from detectors.models.rcnn.single_map import SingleMapRcnn
from detectors.models.yolov3.model import Yolov3
from detectors.models.yolox import official
from detectors.models.yolox.fields import DEFAULT_FIELDS
from detectors.models.yolox.model import BASE_WIDTHS, Yolox
from detectors.recipes import Recipe


@dataclass(frozen=True)
class Entry:
    network: type[Detector]
    presets: dict[str, Any]
    paper: str
    paper_recipe: Recipe
    default_recipe: Recipe = field(default_factory=Recipe)

    def variant(self, paper: str, **changes: Any) -> "Entry":
        """It trains by its baseline's recipes, so that nothing but `changes` tells them apart."""
        return replace(self, presets=self.presets | changes, paper=paper)


def _yolox(size: str) -> Entry:
    return Entry(Yolox, {"size": size}, "Ge et al., arXiv:2107.08430", recipes.SAF_YOLOX)


def _saf_yolox(size: str) -> Entry:
    model = _yolox(size).variant(
        "Luo, Li and He, doi:10.19734/j.issn.1001-3695.2023.10.0558",
        enhance=True,
        fields=DEFAULT_FIELDS,
        prefilter=1 / 3,
        m="dynamic",
    )
    return replace(model, default_recipe=recipes.FRACTIONAL)


_REDMON = "Redmon and Farhadi, arXiv:1804.02767"
_REN = "Ren et al., arXiv:1506.01497"
_YOLOV3 = Entry(Yolov3, {}, _REDMON, recipes.MS_YOLOV3)
_YOLOV3_SPP = Entry(
    Yolov3, {"spp": True, "loss": "ultralytics", "box_loss": "giou"}, _REDMON, recipes.YOLOV3_SPP
)
_RCNN_R50 = Entry(PyramidRcnn, {}, _REN, recipes.ATTENTION_RCNN, recipes.FINE_TUNING)
_RCNN_VGG16 = Entry(SingleMapRcnn, {}, _REN, recipes.SWIN_RCNN, recipes.SINGLE_MAP)

MODELS = {
    **{f"yolox-{size}": _yolox(size) for size in BASE_WIDTHS},
    **{f"saf-yolox-{size}": _saf_yolox(size) for size in BASE_WIDTHS},
    "yolov3": _YOLOV3,
    "ms-yolov3": _YOLOV3.variant(
        "Pan, Duan and Luo: ship detection with multi-scale DCA fusion",
        scales=4,
        upsample="bilinear",
        fusion="dca",
        box_loss="giou",
    ),
    "yolov3-spp": _YOLOV3_SPP,
    "yolov3-spp-simam": _YOLOV3_SPP.variant(
        "Zhang, Deng, Luo, Kong and Xia: small objects in remote sensing images",
        simam="heads",
        dilate="stem",
        generations=1000,
    ),
    "faster-rcnn-r50": _RCNN_R50,
    "attention-faster-rcnn": _RCNN_R50.variant(
        "Liang, Feng and Xu: small water-surface objects by self-attention fusion",
        gc_stages=(3, 4, 5),
        neck="structured",
        loc_loss="balanced_l1",
    ),
    "faster-rcnn-vgg16": _RCNN_VGG16,
    "st-faster-rcnn": _RCNN_VGG16.variant(
        "Wang, Ji and Du: water columns at sea impact points", backbone="swin_t"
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


def coco_weights(name: str, options: dict[str, Any] | None = None) -> Path:
    """Megvii's file for a model of this size, downloaded if torch's cache lacks it."""
    if entry(name).network is not Yolox:
        raise UserError(f"there are COCO weights for YOLOX and SAF-YOLOX, but not for {name}")
    return official.download(one_of("size", all_options(name, options or {})["size"], BASE_WIDTHS))


def create_model(
    name: str, num_classes: int = 80, *, pretrained: bool = False, **options: Any
) -> Detector:
    """A new model. `pretrained` downloads YOLOX's COCO weights, or an R-CNN's backbone."""
    from_coco = pretrained and entry(name).network is Yolox
    options = all_options(name, {"residual": True} | options if from_coco else options)
    model = entry(name).network(num_classes, **options)
    model.name, model.options = name, options
    if from_coco:
        state = official.read_state(coco_weights(name, options))
        if num_classes == len(official.CLASS_NAMES):
            model.class_names = list(official.CLASS_NAMES)
        else:
            state = model.with_own_class_outputs(state)
        model.load_state_dict(state, strict=False)
        model.image_size = official.IMAGE_SIZES[options["size"]]
    elif pretrained and model.load_hub_backbone() is None:
        raise UserError(f"{name} has no pretrained backbone on the hub")
    return model
