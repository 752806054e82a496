"""torch.ops.fracconv.dynamic_k_assign and task_aligned_assign"""

from typing import Any

import torch
from torch import Tensor

from fracconv.assign_options import (
    DynamicK,
    TaskAligned,
    check_dynamic_k,
    check_task_aligned,
    rule_options,
)
from fracconv.backends import runs_natively
from fracconv.fallback import assign as fallback
from fracconv.ops.library import LIBRARY, define, register_fallback
from fracconv.reference.assign import Assignment
from fracconv.reference.matching import result_dtype
from fracconv.reference.task_aligned import AlignedAssignment

_dynamic_k = define(
    "dynamic_k_assign(Tensor pred_boxes, Tensor cls_logits, Tensor? obj_logits, Tensor points, "
    "Tensor strides, Tensor gt_boxes, Tensor gt_labels, float radius, bool uses_inside, "
    "bool soft_labels, float iou_floor, int top_m, float keep_fraction) "
    "-> (Tensor gt_index, Tensor iou)"
)
_task_aligned = define(
    "task_aligned_assign(Tensor pred_boxes, Tensor cls_scores, Tensor points, Tensor gt_boxes, "
    "Tensor gt_labels, int top_k, int? keep_k, float alpha, float beta, float min_side, float eps) "
    "-> (Tensor gt_index, Tensor target)"
)


def dynamic_k_assign(
    pred_boxes: Tensor,
    cls_logits: Tensor,
    obj_logits: Tensor | None,
    points: Tensor,
    strides: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    *,
    rule: str = "yolox",
    top_m: int | None = None,
    keep_fraction: float = 1.0,
) -> Assignment:
    """Matches a batch of predictions to its ground truth by SimOTA (Ge et al., 2021).

    Each box claims its k cheapest predictions, where k is the sum of its `top_m` best IoUs. Slices
    of one head output are read in place.

    Args:
        pred_boxes: (B, A, 4) decoded x1, y1, x2, y2 in pixels.
        cls_logits: (B, A, C) raw logits.
        obj_logits: (B, A) raw logits, or None for a head without objectness.
        points: (A, 2) the x, y centre of each prediction's cell.
        strides: (A,) the stride of each prediction's level.
        gt_boxes: (B, G, 4) x1, y1, x2, y2. G may be 0.
        gt_labels: (B, G) int64. A negative label marks a padding row.
        rule: "yolox" (YOLOX since 2023), "mmdet" (MMDetection's SimOTAAssigner) or "rtmdet" (its
            DynamicSoftLabelAssigner).
        top_m: 1 to 64. By default 10, or 13 for "rtmdet".
        keep_fraction: Below 1, only this share of the most confident predictions may be matched.

    Returns:
        `gt_index` and `iou`, both (B, A). Neither carries a gradient.
    """
    tensors = pred_boxes, cls_logits, obj_logits, points, strides, gt_boxes, gt_labels
    options = check_dynamic_k(*tensors, rule_options(rule, top_m, keep_fraction))
    if runs_natively(pred_boxes):
        return Assignment(*_dynamic_k(*tensors, *options))
    return Assignment(*fallback.dynamic_k_assign(*tensors, options))


def task_aligned_assign(
    pred_boxes: Tensor,
    cls_scores: Tensor,
    points: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    *,
    top_k: int = 13,
    keep_k: int | None = None,
    alpha: float = 1.0,
    beta: float = 6.0,
    min_side: float = 16.0,
    eps: float = 1e-9,
) -> AlignedAssignment:
    """Matches a batch of predictions to its ground truth as TOOD does (Feng et al., 2021).

    Among the points in it, each box claims the `top_k` of highest metric, which is
    score^alpha x overlap^beta. The overlap is CIoU, or ProbIoU for rotated boxes.

    Args:
        pred_boxes: (B, A, 4) decoded x1, y1, x2, y2 in pixels. Or rotated, (B, A, 5): centre x,
            centre y, width, height, angle in radians.
        cls_scores: (B, A, C) scores from 0 to 1, not logits.
        points: (A, 2) the x, y centre of each prediction's cell, in pixels.
        gt_boxes: (B, G, 4 or 5), as `pred_boxes`. G may be 0.
        gt_labels: (B, G) int64. A negative label marks a padding row.
        top_k: 1 to 64.
        keep_k: For one-to-one heads, each box keeps only this many positives in the end: 1 to 64.
        alpha: The score's power.
        beta: The overlap's power.
        min_side: Shorter sides are raised to this, but only to find the points in a box.
        eps: Added to a box's best metric, by which its targets are divided.

    Returns:
        `gt_index` and `target`, both (B, A). Neither carries a gradient.
    """
    tensors = pred_boxes, cls_scores, points, gt_boxes, gt_labels
    options = check_task_aligned(*tensors, TaskAligned(top_k, keep_k, alpha, beta, min_side, eps))
    if runs_natively(pred_boxes):
        return AlignedAssignment(*_task_aligned(*tensors, *options))
    return AlignedAssignment(*fallback.task_aligned_assign(*tensors, options))


def _register(op: Any, options_type: Any, check: Any, plain: Any) -> None:
    """An op's arguments are its tensors, which end with the ground truth, and then its options."""
    count = len(options_type._fields)

    def without_kernels(*arguments: Any) -> Any:
        tensors = arguments[:-count]
        return plain(*tensors, check(*tensors, options_type(*arguments[-count:])))

    def fake(pred_boxes: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        shape, gt_boxes = pred_boxes.shape[:2], rest[-count - 2]
        return (
            pred_boxes.new_empty(shape, dtype=torch.int64),
            pred_boxes.new_empty(shape, dtype=result_dtype(pred_boxes, gt_boxes)),
        )

    register_fallback(op, without_kernels)
    torch.library.register_fake(op, fake, lib=LIBRARY)
    # Autograd passes the op by, so its outputs never require grad.
    LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")


_register(_dynamic_k, DynamicK, check_dynamic_k, fallback.dynamic_k_assign)
_register(_task_aligned, TaskAligned, check_task_aligned, fallback.task_aligned_assign)
