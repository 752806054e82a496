"""The assignment written out with loops in float64, as docs/operators.md words it."""

import math

import torch
import torch.nn.functional as F
from torchvision.ops import box_iou


class NearTie(Exception):
    """Two numbers that decide the result agree to rounding, so either result is right."""


def assign(
    pred_boxes,
    cls_logits,
    obj_logits,
    points,
    strides,
    gt_boxes,
    gt_labels,
    rule="yolox",
    top_m=None,
    keep_fraction=1.0,
    rounding=1e-6,
):
    def widen(tensor):
        return tensor.detach().cpu().double()

    if obj_logits is None or rule == "rtmdet":
        obj_logits = torch.full(cls_logits.shape[:2], math.inf)
    gt_index = torch.full(cls_logits.shape[:2], -1)
    iou = torch.zeros(gt_index.shape, dtype=torch.float64)
    for image, labels in enumerate(gt_labels.cpu()):
        rows = (labels >= 0).nonzero()[:, 0]
        tensors = (
            pred_boxes[image],
            cls_logits[image],
            obj_logits[image],
            points,
            strides,
            gt_boxes[image].cpu()[rows],
        )
        options = rule, top_m or (13 if rule == "rtmdet" else 10), keep_fraction, rounding
        for a, (g, overlap) in _matches(*map(widen, tensors), labels[rows], *options).items():
            gt_index[image, a], iou[image, a] = rows[g], overlap
    return gt_index, iou


def _first(keys, count, rounding):
    """The last items of the `count` lowest of (tier, value, item)."""
    keys = sorted(keys)
    if count < len(keys):
        (tier, value, _), (next_tier, next_value, _) = keys[count - 1 : count + 1]
        if tier == next_tier and 0 < next_value - value < rounding * abs(value):
            raise NearTie
    return [item for _, _, item in keys[:count]]


def _matches(
    boxes, logits, obj, points, strides, truth, labels, rule, top_m, keep_fraction, rounding
):
    offsets = points[None] - (truth[:, None, :2] + truth[:, None, 2:]) / 2
    inside = ((points[None] > truth[:, None, :2]) & (points[None] < truth[:, None, 2:])).all(2)
    near = offsets.abs().amax(2) < (1.5 if rule == "yolox" else 2.5) * strides
    member = {"yolox": near, "mmdet": inside | near, "rtmdet": inside}[rule]
    own = {"yolox": near, "mmdet": inside & near, "rtmdet": inside | True}[rule].tolist()
    usable = boxes.isfinite().all(1) & ~logits.isnan().any(1) & ~obj.isnan()
    logits = logits.clamp(-1e4, 1e4)

    members = [set((row & usable).nonzero()[:, 0].tolist()) for row in member]
    if keep_fraction < 1:
        confidence = (obj.sigmoid() * logits.sigmoid().amax(1)).tolist()
        keys = [(0, -confidence[a], a) for a in range(len(boxes)) if usable[a]]
        kept = set(_first(keys, math.ceil(keep_fraction * len(boxes)), rounding))
        members = [mine & kept or mine for mine in members]
    pool = sorted(set().union(*members))
    if not pool:
        return {}

    iou = box_iou(truth, boxes).nan_to_num().clamp(min=0)
    costs = []
    for g, label in enumerate(labels):
        is_label = F.one_hot(label, logits.shape[1]).bool()
        cost = -3 * (iou[g] + (1e-8 if rule == "yolox" else 1e-7)).log()
        if rule == "rtmdet":
            target = is_label * iou[g, :, None]
            bce = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
            cost += (bce * (target - logits.sigmoid()) ** 2).sum(1)
            cost += 10 ** (offsets[g].norm(dim=1) / strides - 3).clamp(max=38)
        else:
            log_p = (F.logsigmoid(logits) + F.logsigmoid(obj)[:, None]) / 2
            cost -= torch.where(is_label, log_p, (-log_p.expm1()).log()).clamp(min=-100).sum(1)
        costs.append(cost.tolist())

    claimants = {}
    for g in range(len(truth)):
        total = iou[g, pool].sort(descending=True).values[:top_m].sum().item()
        if total > 1.5 and 0 < abs(total - round(total)) < rounding * total:
            raise NearTie
        for a in _first(
            [(not own[g][a], costs[g][a], a) for a in pool], max(int(total), 1), rounding
        ):
            claimants.setdefault(a, []).append(g)
    matches = {}
    for a, found in claimants.items():
        if len(found) > 1:
            found = _first(
                [(not own[g][a], costs[g][a], g) for g in range(len(truth))], 1, rounding
            )
        matches[a] = found[0], iou[found[0], a]
    return matches
