"""torch.ops.fracconv.dynamic_k_assign"""

from typing import Any

import torch
from torch import Tensor

from fracconv import reference
from fracconv.backends import runs_natively
from fracconv.checks import RULES, check_assign
from fracconv.ops.library import LIBRARY, define, register_fallback
from fracconv.reference.assign import Assignment, iou_dtype

_RULE_NAMES = tuple(RULES)

_assign = define(
    "dynamic_k_assign(Tensor pred_boxes, Tensor cls_logits, Tensor? obj_logits, Tensor points, "
    "Tensor strides, Tensor gt_boxes, Tensor gt_labels, int rule, int top_m, float keep_fraction) "
    "-> (Tensor gt_index, Tensor iou)"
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
    if not runs_natively(pred_boxes):
        return reference.dynamic_k_assign(
            *tensors, rule=rule, top_m=top_m, keep_fraction=keep_fraction
        )
    options = check_assign(*tensors, rule, top_m, keep_fraction)
    return Assignment(*_assign(*tensors, _RULE_NAMES.index(rule), *options))


def _fallback(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, rule, top_m, keep_fraction = arguments
    if not 0 <= rule < len(_RULE_NAMES):
        raise ValueError(f"rule must be 0, 1 or 2, got {rule}")
    return tuple(
        reference.dynamic_k_assign(
            *tensors, rule=_RULE_NAMES[rule], top_m=top_m, keep_fraction=keep_fraction
        )
    )


def _fake(pred_boxes: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shape, gt_boxes = pred_boxes.shape[:2], rest[4]
    return (
        pred_boxes.new_empty(shape, dtype=torch.int64),
        pred_boxes.new_empty(shape, dtype=iou_dtype(pred_boxes, gt_boxes)),
    )


register_fallback(_assign, _fallback)
torch.library.register_fake(_assign, _fake, lib=LIBRARY)
# Autograd passes the op by, so its outputs never require grad.
LIBRARY.impl(_assign, torch.library.fallthrough_kernel, "Autograd")
