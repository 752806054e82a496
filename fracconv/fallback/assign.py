"""The assignments in plain PyTorch, for checked arguments.

They use the reference's formulas, but only on the predictions and pairs that can matter. That takes
shapes that depend on values, so where those cannot be read for free, the reference's own steps run.
"""

from functools import partial

import torch
from torch import Tensor

from fracconv.assign_options import DynamicK, TaskAligned
from fracconv.backends import can_read_values
from fracconv.reference import task_aligned as aligned
from fracconv.reference.assign import find_pool, match
from fracconv.reference.matching import Image, each_image


def dynamic_k_assign(
    pred_boxes: Tensor,
    cls_logits: Tensor,
    obj_logits: Tensor | None,
    points: Tensor,
    strides: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    options: DynamicK,
) -> tuple[Tensor, Tensor]:
    obj = None if options.soft_labels else obj_logits
    scene = pred_boxes, cls_logits, points, gt_boxes, gt_labels, obj, strides
    return each_image(partial(_match_the_pool, options=options), *scene)


def task_aligned_assign(
    pred_boxes: Tensor,
    cls_scores: Tensor,
    points: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    options: TaskAligned,
) -> tuple[Tensor, Tensor]:
    scene = pred_boxes, cls_scores, points, gt_boxes, gt_labels
    return each_image(partial(_match_the_candidates, options=options), *scene)


def _match_the_pool(image: Image, options: DynamicK) -> tuple[Tensor, Tensor]:
    pool = find_pool(image, options)
    if not can_read_values(pool) or not pool.any():
        return match(image, pool, options)
    chosen = pool.nonzero()[:, 0]
    names = "boxes", "classes", "obj", "points", "strides"
    members = image._replace(**{name: getattr(image, name)[chosen] for name in names})
    return _among_background(image, chosen, *match(members, pool[chosen], options))


def _match_the_candidates(image: Image, options: TaskAligned) -> tuple[Tensor, Tensor]:
    """Works on a list of pairs, (rows[i], columns[i]), that is in order of row and then column."""
    if not can_read_values(image.classes):
        return aligned.assign_image(image, options)
    rows, columns = aligned.candidates(image, options).nonzero().unbind(1)
    scores = image.classes[columns, image.labels[rows]].to(image.boxes.dtype)
    overlap, log_metric = aligned.fit(image.boxes[columns], image.truth[rows], scores, options)

    claimed = (_places(log_metric, rows) < options.top_k) & (log_metric > aligned.LOG_OF_ZERO)
    claims = columns[claimed].bincount(minlength=len(image.boxes))[columns]
    contested = (claims > 1).nonzero()[:, 0]
    claimed[contested] = _places(overlap[contested], columns[contested]) == 0
    positive = claimed.nonzero()[:, 0]
    if options.keep_k is not None:
        positive = positive[_places(log_metric[positive], rows[positive]) < options.keep_k]

    rows, columns, overlap, log_metric = (x[positive] for x in (rows, columns, overlap, log_metric))
    best_overlap, best_log_metric = (
        x.new_zeros(len(image.truth)).scatter_reduce(0, rows, x, "amax", include_self=False)[rows]
        for x in (overlap, log_metric)
    )
    target = aligned.target(log_metric, best_overlap, best_log_metric, options)
    return _among_background(image, columns, rows, target)


def _places(values: Tensor, groups: Tensor) -> Tensor:
    """Each value's place in its group, from 0 for the highest. The earlier one wins a tie."""
    order = values.argsort(descending=True, stable=True)
    groups, regrouped = groups[order].sort(stable=True)
    places = torch.arange(len(groups)) - torch.searchsorted(groups, groups)
    return torch.empty_like(places).scatter_(0, order[regrouped], places)


def _among_background(
    image: Image, indices: Tensor, rows: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    count = len(image.boxes)
    return (
        rows.new_full((count,), -1).scatter_(0, indices, rows),
        values.new_zeros(count).scatter_(0, indices, values),
    )
