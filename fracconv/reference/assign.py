"""Dynamic-k assignment in plain PyTorch, one image at a time."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fracconv.backends import can_read_values, is_transformed
from fracconv.checks import check_assign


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
    top_m, keep_fraction = check_assign(
        pred_boxes,
        cls_logits,
        obj_logits,
        points,
        strides,
        gt_boxes,
        gt_labels,
        rule,
        top_m,
        keep_fraction,
    )
    dtype = iou_dtype(pred_boxes, gt_boxes)
    batch, count, classes = cls_logits.shape
    if batch == 0 or count == 0 or gt_boxes.shape[1] == 0:
        return Assignment(
            gt_labels.new_full((batch, count), -1), gt_labels.new_zeros(batch, count, dtype=dtype)
        )
    _check_truth(gt_boxes, gt_labels, classes)
    if obj_logits is None or rule == "rtmdet":
        obj_logits = torch.full_like(cls_logits[:, :, 0], math.inf)
    grid = torch.cat([points.detach().to(dtype), strides.detach().to(dtype)[:, None]], 1)
    keep = math.ceil(keep_fraction * count) if keep_fraction < 1 else None
    results = []
    for image in range(batch):
        boxes, logits, obj = (
            tensor[image].detach() for tensor in (pred_boxes, cls_logits, obj_logits)
        )
        truth = gt_boxes[image].detach().to(dtype)
        results.append(
            _assign_image(boxes, logits, obj, grid, truth, gt_labels[image], rule, top_m, keep)
        )
    return Assignment(
        torch.stack([rows for rows, _ in results]), torch.stack([iou for _, iou in results])
    )


def iou_dtype(pred_boxes: Tensor, gt_boxes: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (pred_boxes.dtype, gt_boxes.dtype) else torch.float32


def _check_truth(gt_boxes: Tensor, gt_labels: Tensor, classes: int) -> None:
    problems = {
        "gt_labels must be below the number of classes": gt_labels >= classes,
        "gt_boxes must be finite in rows that are not padding": (gt_labels >= 0)
        & ~gt_boxes.isfinite().all(2),
    }
    for message, wrong in problems.items():
        if can_read_values(wrong):
            if wrong.any():
                raise ValueError(f"{message}, but is not at {wrong.nonzero()[0].tolist()}")
        elif not is_transformed():
            torch._assert_async(~wrong.any(), message)


def _assign_image(
    boxes: Tensor,
    logits: Tensor,
    obj: Tensor,
    grid: Tensor,
    truth: Tensor,
    labels: Tensor,
    rule: str,
    top_m: int,
    keep: int | None,
) -> tuple[Tensor, Tensor]:
    """Pairs are (G, A). `grid` holds each prediction's x, y and stride."""
    real = labels[:, None] >= 0
    members, own = _members_and_own(grid, truth, rule)
    members = members & real
    if keep is not None:
        doubt = -_confidence(boxes, logits, obj, truth.dtype)
        members = members & ~doubt.isnan()
        kept = _lowest(doubt.nan_to_num(math.inf)[None], labels.new_full((1, 1), keep), keep)
        members = members & (kept | ~(members & kept).any(1, keepdim=True))
    pool = members.any(0)

    background = torch.full_like(pool, -1, dtype=torch.int64), torch.zeros_like(grid[:, 0])
    # Dropping the others saves most of the work, but gives shapes that depend on values.
    chosen = (
        pool.nonzero()[:, 0]
        if can_read_values(pool)
        else torch.arange(len(pool), device=pool.device)
    )
    if len(chosen) == 0:
        return background
    boxes, logits, obj = (tensor[chosen].to(truth.dtype) for tensor in (boxes, logits, obj))
    usable = ~_confidence(boxes, logits, obj, truth.dtype).isnan()
    allowed, own = real & pool[chosen] & usable, own[:, chosen]
    iou = torch.where(allowed, _iou(truth, boxes), 0)
    cost = _cost(rule, iou, logits, obj, grid[chosen], truth, labels.clamp(min=0))
    own_cost, other_cost = (torch.where(allowed & tier, cost, math.inf) for tier in (own, ~own))

    k = iou.topk(min(top_m, len(chosen))).values.sum(1, keepdim=True).long().clamp(min=1)
    claims = _lowest(own_cost, k, top_m)
    claims = claims | _lowest(other_cost, k - claims.sum(1, keepdim=True), top_m)
    best_box = torch.where((allowed & own).any(0), own_cost, other_cost).min(0).indices
    claimed = claims.sum(0)
    rows = torch.where(claimed > 1, best_box, claims.to(iou.dtype).max(0).indices)
    return (
        background[0].scatter(0, chosen, torch.where(claimed > 0, rows, -1)),
        background[1].scatter(0, chosen, torch.where(claimed > 0, iou.gather(0, rows[None])[0], 0)),
    )


def _confidence(boxes: Tensor, logits: Tensor, obj: Tensor, dtype: torch.dtype) -> Tensor:
    """NaN for a prediction that takes no part: one with a NaN logit or a non-finite box."""
    confidence = obj.to(dtype).sigmoid() * logits.amax(1).to(dtype).sigmoid()
    return torch.where(boxes.isfinite().all(1), confidence, math.nan)


def _lowest(values: Tensor, k: Tensor, most: int) -> Tensor:
    """Marks the k (at most `most`) lowest finite values of each row, ties to the lower index."""
    lowest = values.topk(min(most, values.shape[1]), largest=False).values
    cut = lowest.gather(1, (k - 1).clamp(0, lowest.shape[1] - 1))
    below, tied = values < cut, (values == cut) & (cut < math.inf)
    return below | (tied & (tied.cumsum(1) + below.sum(1, keepdim=True) <= k))


def _from_centres(grid: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    centres = (truth[:, :2] + truth[:, 2:]) / 2
    return grid[:, 0] - centres[:, :1], grid[:, 1] - centres[:, 1:]


def _members_and_own(grid: Tensor, truth: Tensor, rule: str) -> tuple[Tensor, Tensor]:
    x, y, stride = grid.T.contiguous()

    def near(radius: float) -> Tensor:
        dx, dy = _from_centres(grid, truth)
        return torch.maximum(dx.abs(), dy.abs()).lt(radius * stride)

    if rule == "yolox":
        return (near(1.5),) * 2
    x1, y1, x2, y2 = truth.split(1, dim=1)
    inside = (x > x1) & (x < x2) & (y > y1) & (y < y2)
    if rule == "rtmdet":
        return inside, torch.ones_like(inside)
    centred = near(2.5)
    return inside | centred, inside & centred


def _iou(truth: Tensor, boxes: Tensor) -> Tensor:
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = truth.split(1, dim=1), boxes.T.contiguous()
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    shared = width * (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    union = (bx2 - bx1) * (by2 - by1) + (ax2 - ax1) * (ay2 - ay1) - shared
    return torch.where(union > 0, shared / union, 0)


def _cost(
    rule: str, iou: Tensor, logits: Tensor, obj: Tensor, grid: Tensor, truth: Tensor, labels: Tensor
) -> Tensor:
    """One sum over the classes per prediction, and one correction per pair."""
    logits = logits.T.clamp(-1e4, 1e4)
    if rule == "rtmdet":
        as_other, as_label = _soft_label_cost(logits, 0), _soft_label_cost(logits[labels], iou)
        dx, dy = _from_centres(grid, truth)
        power = (dx * dx + dy * dy).sqrt() / grid[:, 2] - 3
        prior: Tensor | float = 10 ** torch.where(power < 38, power, 38)
    else:
        # Once both logits pass 60, 1 - p falls as their exponential. Taking the excess out keeps
        # it from underflowing, and changes p by nothing that shows.
        excess = (torch.minimum(logits, obj) - 60).clamp(min=0)
        log_p = (F.logsigmoid(logits - excess) + F.logsigmoid(obj - excess)) / 2
        as_other = (excess - (-log_p.expm1()).log()).clamp(max=100)
        as_label, prior = (-log_p[labels]).clamp(max=100), 0.0
    overlap = -3 * (iou + (1e-8 if rule == "yolox" else 1e-7)).log()
    # Summed along rows, which treats all predictions alike: equal logits then tie exactly.
    return as_other.T.contiguous().sum(1) - as_other[labels] + overlap + as_label + prior


def _soft_label_cost(logits: Tensor, target: Tensor | float) -> Tensor:
    return (-F.logsigmoid(-logits) - logits * target) * (target - logits.sigmoid()).square()
