"""Wrote released-networks.pt.xz, when run at commit 563b47c. Never regenerate that file.

It holds whole networks, pickled without their weights' values, and the results that each gave with
the weights of `fill`.
"""

import io
import lzma
import sys
import zlib
from pathlib import Path

import torch

from detectors import create_model

SMALL_RCNN = {"rois": 16, "proposals": 20}
NETWORKS = {
    "yolox-nano": {},
    "saf-yolox-nano": {},
    "ms-yolov3": {"width": 0.125},
    "yolov3-spp-simam": {"width": 0.125},
    "faster-rcnn-r50": SMALL_RCNN,
    "attention-faster-rcnn": SMALL_RCNN,
    "faster-rcnn-vgg16": SMALL_RCNN,
    "st-faster-rcnn": SMALL_RCNN,
}


def waves(shape, name):
    """Numbers that depend on no version's random generator."""
    count = torch.Size(shape).numel()
    cycle = (torch.arange(min(count, 10_007.0)).double() ** 2 + zlib.crc32(name.encode())).sin()
    return cycle.float().repeat(count // len(cycle) + 1)[:count].view(shape)


def fill(model):
    state = {}
    for key, tensor in model.state_dict().items():
        if key.endswith(("running_var", "weight", "weights")) and tensor.dim() == 1:
            state[key] = torch.ones(tensor.shape)
        elif key.endswith("weight"):
            state[key] = waves(tensor.shape, key) / tensor[0].numel() ** 0.5
        else:
            state[key] = torch.zeros(tensor.shape, dtype=tensor.dtype)
    model.load_state_dict(state, assign=True)
    return model


def inputs():
    boxes = torch.tensor([[4.0, 6, 50, 30], [30, 20, 60, 62], [9, 40, 20, 55]])
    labels = torch.tensor([0, 1, 1])
    targets = [{"boxes": boxes[:count], "labels": labels[:count]} for count in (3, 1)]
    return waves((2, 3, 64, 64), "images") / 2 + 0.5, targets


if __name__ == "__main__":
    saved = {}
    for name, options in NETWORKS.items():
        model = fill(create_model(name, 2, **options))
        losses = {key: loss.item() for key, loss in model(*inputs()).items()}
        empty = {key: tensor.to("meta") for key, tensor in model.state_dict().items()}
        model.load_state_dict(empty, assign=True)
        if name == "st-faster-rcnn":
            del model.backbone.body  # It is all timm's, whose pickles are not ours to keep working.
        torch.save(model, file := io.BytesIO())
        saved[name] = file.getvalue(), losses
    torch.save(saved, file := io.BytesIO(), pickle_protocol=4)
    Path(sys.argv[1]).write_bytes(lzma.compress(file.getvalue()))
