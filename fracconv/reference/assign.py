"""Dynamic-k assignment: its definition. Pairs of boxes and predictions are (G, A)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fracconv.assign_options import DynamicK, check_dynamic_k, rule_options
from fracconv.reference.boxes import contains, from_centre, iou
from fracconv.reference.matching import (
    Image,
    each_image,
    lowest,
    settle_claims,
    sigmoid,
    sum_of_rows,
)


class Assignment(NamedTuple):
    gt_index: Tensor
    """(B, A) int64: the row of the matched box, or -1 for background."""
    iou: Tensor
    """(B, A): the IoU with that box, or 0 for background."""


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
    """See `fracconv.dynamic_k_assign`."""
    tensors = pred_boxes, cls_logits, obj_logits, points, strides, gt_boxes, gt_labels
    options = check_dynamic_k(*tensors, rule_options(rule, top_m, keep_fraction))
    obj = None if options.soft_labels else obj_logits

    def assign_image(image: Image) -> tuple[Tensor, Tensor]:
        return match(image, find_pool(image, options), options)

    scene = pred_boxes, cls_logits, points, gt_boxes, gt_labels, obj, strides
    return Assignment(*each_image(assign_image, *scene))


def find_pool(image: Image, options: DynamicK) -> Tensor:
    """(A,): the predictions that any box admits, and that the pre-filter leaves."""
    members = _admitted_and_preferred(image, options)[0] & (image.labels[:, None] >= 0)
    if options.keep_fraction < 1:
        doubt, keep = -_confidence(image), math.ceil(options.keep_fraction * len(image.boxes))
        kept, members = lowest(doubt.nan_to_num(math.inf)[None], keep, keep), members & (doubt <= 0)
        members = members & (kept | ~(members & kept).any(1, keepdim=True))
    return members.any(0)


def match(image: Image, pool: Tensor, options: DynamicK) -> tuple[Tensor, Tensor]:
    allowed = (image.labels[:, None] >= 0) & pool & ~_confidence(image).isnan()
    preferred = allowed & _admitted_and_preferred(image, options)[1]
    overlap = torch.where(allowed, iou(image.truth[:, None], image.boxes), 0)
    cost = _cost(image, overlap, options)
    first, second = cost.where(preferred, math.inf), cost.where(allowed & ~preferred, math.inf)

    most = min(options.top_m, len(pool))
    k = overlap.topk(most).values.sum(1, keepdim=True).long().clamp(min=1)
    claims = lowest(first, k, most)
    claims = claims | lowest(second, k - claims.sum(1, keepdim=True), most)
    rows = settle_claims(claims, first.where(preferred.any(0), second).min(0).indices)
    return rows, overlap.gather(0, rows.clamp(min=0)[None])[0].where(rows >= 0, 0)


def _admitted_and_preferred(image: Image, options: DynamicK) -> tuple[Tensor, Tensor]:
    boxes = image.truth[:, None]
    if options.soft_labels:
        inside = contains(boxes, image.points)
        return inside, torch.ones_like(inside)
    dx, dy = from_centre(boxes, image.points)
    near = torch.maximum(dx.abs(), dy.abs()) < options.radius * image.strides
    inside = contains(boxes, image.points) if options.uses_inside else near
    return inside | near, inside & near


def _confidence(image: Image) -> Tensor:
    """NaN for a prediction that takes no part: one with a NaN logit or a non-finite box."""
    confidence = sigmoid(image.obj) * sigmoid(image.classes.amax(1).to(image.obj.dtype))
    return confidence.where(image.boxes.isfinite().all(1), math.nan)


def _cost(image: Image, overlap: Tensor, options: DynamicK) -> Tensor:
    """Sums all classes as if none were the box's, and then swaps the term of the one that is."""
    logits = image.classes.T.to(overlap.dtype).contiguous().clamp(-1e4, 1e4)
    labels = image.labels.clamp(min=0)
    if options.soft_labels:
        dx, dy = from_centre(image.truth[:, None], image.points)
        power = (dx * dx + dy * dy).sqrt() / image.strides - 3
        distance = (power.where(power < 38, 38) * math.log(10)).exp()
        as_other, as_label = _soft_cost(logits, 0), _soft_cost(logits[labels], overlap) + distance
    else:
        # Once both logits pass 60, 1 - p falls as their exponential. Taking the excess out keeps
        # it from underflowing, and changes p by nothing that shows.
        excess = (torch.minimum(logits, image.obj) - 60).clamp(min=0)
        log_p = (F.logsigmoid(logits - excess) + F.logsigmoid(image.obj - excess)) / 2
        as_other = (excess - (-log_p.expm1()).log()).clamp(max=100)
        as_label = (-log_p[labels]).clamp(max=100)
    others = sum_of_rows(as_other) - as_other[labels]
    return others - 3 * (overlap + options.iou_floor).log() + as_label


def _soft_cost(logits: Tensor, target: Tensor | float) -> Tensor:
    return (-F.logsigmoid(-logits) - logits * target) * (target - sigmoid(logits)).square()
