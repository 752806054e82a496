"""Task-aligned assignment: its definition. Pairs of boxes and predictions are (G, A)."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fracconv.assign_options import TaskAligned, check_task_aligned
from fracconv.reference import boxes
from fracconv.reference.matching import Image, each_image, lowest, refuse, settle_claims

# Metrics are ranked by their logarithms. One under exp(-87), near the least float32, counts as 0.
LOG_OF_ZERO = -87.0


class AlignedAssignment(NamedTuple):
    gt_index: Tensor
    """(B, A) int64: the row of the matched box, or -1 for background."""
    target: Tensor
    """(B, A): the score to be learned for that box's class, or 0 for background."""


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
    """See `fracconv.task_aligned_assign`."""
    tensors = pred_boxes, cls_scores, points, gt_boxes, gt_labels
    options = check_task_aligned(*tensors, TaskAligned(top_k, keep_k, alpha, beta, min_side, eps))
    return AlignedAssignment(*each_image(partial(assign_image, options=options), *tensors))


def assign_image(image: Image, options: TaskAligned) -> tuple[Tensor, Tensor]:
    scores = image.classes.T[image.labels.clamp(min=0)].to(image.boxes.dtype)
    scores = scores.where(candidates(image, options), math.nan)
    overlap, log_metric = fit(image.boxes, image.truth[:, None], scores, options)

    ranks = (-log_metric).where(log_metric > LOG_OF_ZERO, math.inf)
    rows = settle_claims(lowest(ranks, options.top_k, options.top_k), overlap.max(0).indices)
    positive = rows == torch.arange(len(image.truth), device=rows.device)[:, None]
    if options.keep_k is not None:
        positive = lowest((-log_metric).where(positive, math.inf), options.keep_k, options.keep_k)

    overlap, log_metric = overlap.where(positive, 0), log_metric.where(positive, LOG_OF_ZERO)
    best = overlap.amax(1, keepdim=True), log_metric.amax(1, keepdim=True)
    return rows.where(positive.any(0), -1), target(log_metric, *best, options).amax(0)


def candidates(image: Image, options: TaskAligned) -> Tensor:
    regions = boxes.with_sides_of_at_least(image.truth, options.min_side)
    return boxes.contains(regions[:, None], image.points) & (image.labels[:, None] >= 0)


def fit(
    predicted: Tensor, truth: Tensor, scores: Tensor, options: TaskAligned
) -> tuple[Tensor, Tensor]:
    """The overlap and ln(metric). For a NaN score or a non-finite box: -1 and LOG_OF_ZERO."""
    outside = ((scores < 0) | (scores > 1)).any()
    refuse(outside, "cls_scores must be from 0 to 1: pass the sigmoid of the logits")
    measure = boxes.probabilistic_iou if truth.shape[-1] == 5 else boxes.complete_iou
    overlap = measure(predicted, truth).nan_to_num(0).clamp(min=0)
    log_metric = torch.xlogy(options.alpha, scores) + torch.xlogy(options.beta, overlap)
    sound = predicted.isfinite().all(-1) & ~scores.isnan()
    return overlap.where(sound, -1), log_metric.clamp(min=LOG_OF_ZERO).where(sound, LOG_OF_ZERO)


def target(
    log_metric: Tensor, best_overlap: Tensor, best_log_metric: Tensor, options: TaskAligned
) -> Tensor:
    share = log_metric.exp() / (best_log_metric.exp() + options.eps)
    return (share * best_overlap).where(log_metric > LOG_OF_ZERO, 0)
