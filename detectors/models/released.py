"""Opens whole networks that release 0.1.0 pickled, as `torch.save(model)` does.

A pickle names each class by the module that it was in. This answers to the old names, and imports
nothing until one is asked for. An attribute that a class gains needs a default on the class, since
unpickling does not call `__init__`.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_PACKAGE = "detectors.models"
# For each old module: the module that took over, and the names that pickles hold.
MOVED = {
    "attention_rcnn": ("rcnn.pyramid", "AttentionRcnn GlobalContext _Bottleneck"),
    "darknet": ("yolov3.darknet", "Darknet53 NeckLevel PyramidPooling Residual"),
    "dca": ("yolov3.dca", "DcaFusion _Side"),
    "enhancement": ("yolox.enhancement", "Enhancement"),
    "one_stage": ("one_stage", "Predictor"),
    "roi_losses": ("rcnn.losses", "RoiHeadsWithLoss balanced_l1 smooth_l1"),
    "structured_pyramid": (
        "rcnn.structured_pyramid",
        "AttentionFusion StructuredPyramid WeightedFusion",
    ),
    "swin_rcnn": ("rcnn.single_map", "StageFusion Swin SwinRcnn Vgg16"),
    "two_stage": ("rcnn.two_stage", "_FloatPredictor _FloatRpnHead"),
    "yolov3": ("yolov3.model", "Yolov3"),
    "yolox": ("yolox.model", "Yolox"),
    "yolox_backbone": (
        "yolox.backbone",
        "Bottleneck CrossStage CspDarknet PatchConv PathAggregation PyramidPooling",
    ),
    "yolox_head": ("yolox.head", "Branch DecoupledHead FractionalHead"),
}
RENAMED = {"AttentionRcnn": "PyramidRcnn", "Predictor": "OutputConv", "SwinRcnn": "SingleMapRcnn"}
# These names belong to modules of today, each of which calls `add_old_names` for itself.
_STILL_MODULES = {"one_stage", "yolov3", "yolox"}


def add_old_names(module: str) -> None:
    home, names = MOVED[module.removeprefix(f"{_PACKAGE}.")]

    def find(name: str) -> Any:
        if name not in names.split():
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{_PACKAGE}.{home}"), RENAMED.get(name, name))

    vars(sys.modules.setdefault(module, ModuleType(module)))["__getattr__"] = find


def add_old_modules() -> None:
    for old in MOVED.keys() - _STILL_MODULES:
        add_old_names(f"{_PACKAGE}.{old}")
