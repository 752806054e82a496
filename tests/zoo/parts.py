"""Each paper's baseline, and the options that switch the paper's parts off, from docs/zoo.md."""

_SAF_YOLOX = {"enhance": False, "fields": None, "prefilter": None, "m": 10, "learn_fields": False}
PARTS_OFF = {
    "saf-yolox-nano": _SAF_YOLOX,
    "saf-yolox-tiny": _SAF_YOLOX,
    "ms-yolov3": {"scales": 3, "upsample": "nearest", "fusion": "concat", "box_loss": "mse"},
    "yolov3-spp-simam": {"simam": None, "dilate": None, "generations": 0},
    "attention-faster-rcnn": {"gc_stages": [], "neck": "fpn", "loc_loss": "smooth_l1"},
    "st-faster-rcnn": {"backbone": "vgg16"},
}
BASELINES = {
    "saf-yolox-nano": "yolox-nano",
    "saf-yolox-tiny": "yolox-tiny",
    "ms-yolov3": "yolov3",
    "yolov3-spp-simam": "yolov3-spp",
    "attention-faster-rcnn": "faster-rcnn-r50",
    "st-faster-rcnn": "faster-rcnn-vgg16",
}
