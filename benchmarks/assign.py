"""Dynamic-k assignment against YOLOX's own loop, if the pixeltable-yolox package is installed."""

import importlib.util
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

from benchmarks.draws import HALVES, log_uniform
from benchmarks.harness import FALLBACK, OURS, Case, Contender, Results
from benchmarks.scenes import Scene, make_scene
from fracconv import dynamic_k_assign, use_reference

HAS_YOLOX = importlib.util.find_spec("yolox") is not None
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
        yield _case(scene, dynamic_k_assign, with_fallback=not HAS_YOLOX)


def draw_cases(
    random: Random, device: torch.device, through: str
) -> tuple[torch.dtype, list[Case]]:
    """Any rule, 0 to 5,000 boxes and 1 to 1,203 classes, as far as YOLOX's loop has the memory."""
    while True:
        batch, classes = log_uniform(random, 1, 32), log_uniform(random, 1, 1203)
        boxes, side = log_uniform(random, 1, 5001) - 1, 32 * random.randint(10, 32)
        predictions = 21 * (side // 32) ** 2
        if batch * boxes * min(27 * boxes, predictions) * (classes + 10) <= 3e8:
            break
    dtype = random.choice([torch.float32, torch.float32, *HALVES])
    seed = random.getrandbits(31)
    scene = make_scene(batch, boxes, classes, (side, side), seed=seed, device=device, dtype=dtype)
    sliced = random.random() < 0.5
    scene = scene if sliced else Scene(*(tensor.contiguous() for tensor in scene))
    rule, keep = random.choice(["yolox", "mmdet", "rtmdet"]), random.choice([1, 1 / 3])
    torch.compiler.reset()
    ours = torch.compile(dynamic_k_assign) if through == "compiled" else dynamic_k_assign
    case = _case(scene, ours, True, rule, keep)
    case.shape += f", {rule}{', filtered' if keep < 1 else ''}{', sliced' if sliced else ''}"
    return dtype, [case]


def _case(
    scene: Scene,
    ours: Callable[..., Results],
    with_fallback: bool,
    rule: str = "yolox",
    keep_fraction: float = 1,
) -> Case:
    (batch, predictions, classes), boxes = scene.cls_logits.shape, scene.gt_boxes.shape[1]
    options: dict[str, Any] = {"rule": rule, "keep_fraction": keep_fraction}
    contenders = [Contender(OURS, partial(ours, *scene, **options))]
    if HAS_YOLOX and boxes:  # It passes over an image without boxes.
        # It has one rule and no filter, so beside the others it is only a yardstick.
        other = rule != "yolox" or keep_fraction < 1
        peer = Contender("YOLOX", yolox_loop(scene), yardstick=other, capturable=False)
        contenders.append(peer)
    if with_fallback:
        fallback = use_reference()(partial(dynamic_k_assign, *scene, **options))
        contenders.append(Contender(FALLBACK, fallback, capturable=False))
    label = f"{batch} images, {predictions} predictions, {boxes} boxes, {classes} classes"
    tags = ("yolox rule",) if rule == "yolox" and keep_fraction == 1 else ()
    return Case("assign", label, "forward", contenders, _agree, tags=tags)
