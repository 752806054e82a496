"""Dynamic-k assignment against YOLOX's own loop, if the pixeltable-yolox package is installed."""

import importlib.util
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import OURS, Case, Contender, Results
from benchmarks.scenes import Scene, make_scene
from fracconv import dynamic_k_assign, reference

YOLOX_HEAD, BRANCHED_HEAD = (8, 16, 32), (8, 8, 16, 16, 32, 32, 32, 32)
# Batch on the CPU and on a GPU, boxes, classes, head. --quick takes the first two.
SHAPES = [
    (16, 16, 30, 80, YOLOX_HEAD),
    (8, 32, 3, 6, YOLOX_HEAD),
    (8, 64, 8, 1, BRANCHED_HEAD),
    (8, 16, 30, 6, BRANCHED_HEAD),
    (4, 16, 120, 80, YOLOX_HEAD),
    (2, 16, 500, 15, YOLOX_HEAD),
]


def _centred(boxes: Tensor) -> Tensor:
    boxes = boxes.float()
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)


def yolox_loop(scene: Scene) -> Callable[[], Results]:
    """Only the calls of get_assignments are timed. Its inputs are converted beforehand."""
    from yolox.models.yolo_head import YoloxHead

    warnings.filterwarnings("ignore", category=FutureWarning, module="yolox")
    head = YoloxHead(scene.cls_logits.shape[2], width=1 / 64)
    truth, boxes, labels = (
        _centred(scene.gt_boxes),
        _centred(scene.pred_boxes),
        scene.gt_labels.float(),
    )
    grid = scene.strides[None], *(scene.points.T / scene.strides - 0.5).contiguous()[:, None]
    logits = scene.cls_logits, scene.obj_logits[..., None]

    def run() -> Results:
        found = [
            head.get_assignments(
                image, truth.shape[1], truth[image], labels[image], boxes[image], *grid, *logits
            )
            for image in range(len(truth))
        ]
        return [tensor for _, positives, _, rows, _ in found for tensor in (positives, rows)]

    return run


def _agree(ours: Results, theirs: Results) -> bool:
    gt_index = theirs[0]
    if gt_index.dtype == torch.bool:
        gt_index = torch.full_like(ours[0], -1).masked_scatter(
            torch.stack(list(theirs[::2])), torch.cat(list(theirs[1::2]))
        )
    # YOLOX adds 1e6 to some float32 costs, and so breaks a few near-ties the other way.
    return bool((gt_index != ours[0]).sum() <= 0.01 * (ours[0] >= 0).sum())


def cases(device: torch.device, dtype: torch.dtype, quick: bool) -> Iterator[Case]:
    for cpu_batch, gpu_batch, boxes, classes, levels in SHAPES[:2] if quick else SHAPES:
        batch = gpu_batch if device.type == "cuda" else cpu_batch
        scene = make_scene(batch, boxes, classes, levels=levels, device=device, dtype=dtype)
        contenders = [Contender(OURS, partial(dynamic_k_assign, *scene))]
        if importlib.util.find_spec("yolox"):
            contenders.append(Contender("YOLOX", yolox_loop(scene), capturable=False))
        else:
            contenders.append(
                Contender(
                    "our fallback", partial(reference.dynamic_k_assign, *scene), capturable=False
                )
            )
        label = f"{batch} images, {len(scene.points)} predictions, {boxes} boxes, {classes} classes"
        yield Case("assign", label, "forward", contenders, _agree)
