"""The assignments written out with loops in float64, as docs/assignment.md words them."""

import math

import torch
import torch.nn.functional as F
from torchvision.ops import box_iou, complete_box_iou


class NearTie(Exception):
    """Two numbers that decide the result agree to rounding, so either result is right."""


def dynamic_k(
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


def task_aligned(
    pred_boxes,
    cls_scores,
    points,
    gt_boxes,
    gt_labels,
    top_k=13,
    keep_k=None,
    alpha=1.0,
    beta=6.0,
    min_side=16,
    eps=1e-9,
    rounding=1e-5,
):
    gt_index = torch.full(cls_scores.shape[:2], -1)
    target = torch.zeros(gt_index.shape, dtype=torch.float64)
    pred_boxes, cls_scores, points, gt_boxes = (
        tensor.detach().cpu().double() for tensor in (pred_boxes, cls_scores, points, gt_boxes)
    )
    for image, labels in enumerate(gt_labels.tolist()):
        boxes, overlaps, metrics = pred_boxes[image], {}, {}
        for g, label in enumerate(labels):
            if label < 0:
                continue
            box, scores = gt_boxes[image, g], cls_scores[image, :, label]
            usable = boxes.isfinite().all(1) & ~scores.isnan()
            inside = (_holds(box, points, min_side) & usable).nonzero()[:, 0]
            overlap = _overlap(box, boxes[inside]).nan_to_num().clamp(min=0)
            metric = scores[inside] ** alpha * overlap**beta
            overlaps[g] = dict(zip(inside.tolist(), overlap.tolist(), strict=True))
            metrics[g] = dict(zip(inside.tolist(), metric.tolist(), strict=True))

        claimants, positives = {}, {}
        for g, mine in metrics.items():
            keys = [(0, -metric, a) for a, metric in mine.items() if metric > math.exp(-87)]
            for a in _first(keys, top_k, 10 * rounding):
                claimants.setdefault(a, []).append(g)
        for a, found in claimants.items():
            if len(found) > 1:
                keys = [(0, -mine[a], g) for g, mine in overlaps.items() if a in mine]
                found = _first(keys, 1, rounding)
            positives.setdefault(found[0], []).append(a)
        for g, mine in positives.items():
            kept = _first(
                [(0, -metrics[g][a], a) for a in mine], keep_k or len(mine), 10 * rounding
            )
            scale = max(overlaps[g][a] for a in kept) / (max(metrics[g][a] for a in kept) + eps)
            for a in kept:
                gt_index[image, a], target[image, a] = g, metrics[g][a] * scale
    return gt_index, target


def _rotation(angles):
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))


def _holds(box, points, min_side):
    if len(box) == 5:
        offsets = (points - box[:2]) @ _rotation(box[4])
        return (offsets.abs() <= box[2:4].clamp(min=min_side) / 2).all(1)
    offsets = points - (box[:2] + box[2:]) / 2
    return (offsets.abs() < (box[2:] - box[:2]).clamp(min=min_side) / 2).all(1)


def _overlap(box, others):
    if len(box) == 4:
        return complete_box_iou(box[None], others)[0]

    def covariance(boxes):
        rotation = _rotation(boxes[..., 4])
        return rotation @ torch.diag_embed(boxes[..., 2:4] ** 2 / 12) @ rotation.mT

    # The Bhattacharyya distance of two Gaussians from their matrices, with the customary guards.
    first, second = covariance(box), covariance(others)
    both, gap = first + second, others[:, :2] - box[:2]
    across = gap.flip(1) * torch.tensor([1, -1])  # Turning it makes a 2 x 2 matrix its adjugate.
    apart = (across[:, None] @ both @ across[:, :, None]).flatten() / (both.det() + 1e-7)
    roots = (first.det() * second.det()).clamp(min=0).sqrt()
    distance = apart / 4 + (both.det() / (4 * roots + 1e-7) + 1e-7).log() / 2
    flat = box[2] * box[3] * others[:, 2] * others[:, 3] == 0
    return (1 - (1 + 1e-7 - (-distance.clamp(1e-7, 100)).exp()).sqrt()) * ~flat
