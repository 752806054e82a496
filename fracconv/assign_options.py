"""The assignments' options, and the checks by which the kernels and plain PyTorch refuse alike.

An op's schema is its tensors followed by the fields of one of these tuples.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fracconv.checks import check_beside, check_tensor, positive_integer, real_number

MAX_TOP_M = 64  # The most predictions that a kernel ranks for a box. It limits top_k too.
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


class DynamicK(NamedTuple):
    radius: float
    """A box admits the points within this many strides of its centre, and prefers them."""
    uses_inside: bool
    """It also admits the points inside it, and prefers only those that are both."""
    soft_labels: bool
    """RTMDet's cost, which ignores objectness, and has a distance term in place of a preference."""
    iou_floor: float
    """Added to the IoU under the logarithm."""
    top_m: int
    keep_fraction: float = 1.0


# The kernels are given a rule's numbers, and know no rule by name.
RULES = {
    "yolox": DynamicK(radius=1.5, uses_inside=False, soft_labels=False, iou_floor=1e-8, top_m=10),
    "mmdet": DynamicK(radius=2.5, uses_inside=True, soft_labels=False, iou_floor=1e-7, top_m=10),
    "rtmdet": DynamicK(radius=0.0, uses_inside=True, soft_labels=True, iou_floor=1e-7, top_m=13),
}
DYNAMIC_K_RULES = tuple(RULES)


class TaskAligned(NamedTuple):
    top_k: int
    keep_k: int | None
    alpha: float
    beta: float
    min_side: float
    eps: float


def rule_options(rule: str, top_m: int | None, keep_fraction: float) -> DynamicK:
    if not isinstance(rule, str) or rule not in RULES:
        raise ValueError(f"rule must be one of {list(RULES)}, got {rule!r}")
    radius, uses_inside, soft_labels, iou_floor, usual_m, _ = RULES[rule]
    top_m = usual_m if top_m is None else top_m
    return DynamicK(radius, uses_inside, soft_labels, iou_floor, top_m, keep_fraction)


def check_dynamic_k(
    pred_boxes: Tensor,
    cls_logits: Tensor,
    obj_logits: Tensor | None,
    points: Tensor,
    strides: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    options: DynamicK,
) -> DynamicK:
    """Returns the options as plain numbers."""
    _check_scene(pred_boxes, "cls_logits", cls_logits, points, gt_boxes, gt_labels, 4)
    check_beside("strides", strides, points.device, points.shape[:1])
    if obj_logits is not None:
        check_beside("obj_logits", obj_logits, points.device, cls_logits.shape[:2])
    keep_fraction = real_number("keep_fraction", options.keep_fraction)
    if not 0 < keep_fraction <= 1:
        raise ValueError(f"keep_fraction must be above 0 and at most 1, got {keep_fraction}")
    return DynamicK(*options[:4], _ranking_length("top_m", options.top_m), keep_fraction)


def check_task_aligned(
    pred_boxes: Tensor,
    cls_scores: Tensor,
    points: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    options: TaskAligned,
) -> TaskAligned:
    """Returns the options as plain numbers."""
    check_tensor("pred_boxes", pred_boxes)
    box_size = 5 if pred_boxes.dim() == 3 and pred_boxes.shape[2] == 5 else 4
    _check_scene(pred_boxes, "cls_scores", cls_scores, points, gt_boxes, gt_labels, box_size)
    return TaskAligned(
        top_k=_ranking_length("top_k", options.top_k),
        keep_k=None if options.keep_k is None else _ranking_length("keep_k", options.keep_k),
        alpha=_not_negative("alpha", options.alpha),
        beta=_not_negative("beta", options.beta),
        min_side=_not_negative("min_side", options.min_side),
        eps=_not_negative("eps", options.eps),
    )


def _check_scene(
    pred_boxes: Tensor,
    classes_name: str,
    classes: Tensor,
    points: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    box_size: int,
) -> None:
    check_tensor(classes_name, classes)
    if classes.dim() != 3 or classes.shape[2] == 0:
        raise ValueError(
            f"{classes_name} must be (B, A, C) with C at least 1, got {tuple(classes.shape)}"
        )
    (batch, count, _), device = classes.shape, classes.device
    check_beside("pred_boxes", pred_boxes, device, (batch, count, box_size))
    check_beside("points", points, device, (count, 2))
    check_tensor("gt_boxes", gt_boxes)
    if gt_boxes.dim() != 3:
        raise ValueError(f"gt_boxes must be (B, G, {box_size}), got {tuple(gt_boxes.shape)}")
    check_beside("gt_boxes", gt_boxes, device, (batch, gt_boxes.shape[1], box_size))
    check_beside("gt_labels", gt_labels, device, (batch, gt_boxes.shape[1]), (torch.int64,))


def _ranking_length(name: str, value: Any) -> int:
    length = positive_integer(name, value)
    if length > MAX_TOP_M:
        raise ValueError(f"{name} must be 1 to {MAX_TOP_M}, got {length}")
    return length


def _not_negative(name: str, value: Any) -> float:
    number = real_number(name, value)
    if not 0 <= number <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} must be finite and at least 0, got {number}")
    return number
