"""The two ways of training YOLOv3: Darknet's, and that of Ultralytics in mid-2020.

Every box is paired with every anchor, and the pairs that do not count get a weight of 0. So no
shape depends on a tensor's values, and nothing waits for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from detectors.models.boxes import area, box_slices, paired_giou, paired_iou, to_corners
from detectors.models.one_stage import flatten_levels
from detectors.models.yolov3.darknet import ANCHORS_PER_LEVEL


@dataclass(frozen=True)
class Pairs:
    """Each of N images' G boxes, with each anchor's prediction in the cell of the box's centre."""

    boxes: Tensor  # (N, G, 1, 4)
    labels: Tensor  # (N, G, 1)
    positive: Tensor  # (N, G, anchors): whether the pair counts.
    index: Tensor  # (N, G, anchors): among the image's predictions.
    # (N, G, anchors, 4): the centre's place in its cell, and the log of the size over the anchor's.
    terms: Tensor

    def pick(self, predictions: Tensor) -> Tensor:
        """From (N, A, values) to (N, G, anchors, values)."""
        images, count, values = predictions.shape
        starts = count * torch.arange(images, device=predictions.device)[:, None, None]
        rows = predictions.flatten(0, 1).index_select(0, (starts + self.index).flatten())
        return rows.view(*self.index.shape, values)


def pair_with_anchors(
    levels: Sequence[Tensor],
    strides: Sequence[int],
    anchors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    min_iou: float,
) -> Pairs:
    """A box takes its best anchor, and each whose shape has an IoU above `min_iou` with its own."""
    boxes, labels = boxes[:, :, None], labels[:, :, None]
    sizes = (boxes[..., 2:] - boxes[..., :2]).clamp(min=1e-3)
    fit = paired_iou(to_corners(0 * sizes, sizes), to_corners(0 * anchors, anchors))
    numbers = torch.arange(len(anchors), device=anchors.device)
    positive = ((fit > min_iou) | (numbers == fit.argmax(2, keepdim=True))) & (labels >= 0)

    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    indexes, offsets, start = [], [], 0
    for raw, stride in zip(levels, strides, strict=True):
        (rows, columns), (x, y) = raw.shape[2:4], (centres / stride).unbind(3)
        column, row = x.long().clamp(0, columns - 1), y.long().clamp(0, rows - 1)
        indexes.append(start + (numbers[:ANCHORS_PER_LEVEL] * rows + row) * columns + column)
        offsets += [torch.stack([x - column, y - row], 3)] * ANCHORS_PER_LEVEL
        start += ANCHORS_PER_LEVEL * rows * columns
    terms = torch.cat([torch.cat(offsets, 2), (sizes / anchors).log()], 3)
    return Pairs(boxes, labels, positive, torch.cat(indexes, 2), terms)


def _box_errors(chosen: Tensor, decoded: Tensor, pairs: Pairs, kind: str) -> Tensor:
    if kind == "giou":
        return 1 - paired_giou(pairs.pick(decoded), pairs.boxes)
    centres = cross_entropy(chosen[..., :2], pairs.terms[..., :2], reduction="none")
    return (centres + (chosen[..., 2:4] - pairs.terms[..., 2:]) ** 2 / 2).sum(3)


def _class_errors(chosen: Tensor, pairs: Pairs) -> Tensor:
    """Summed over the classes."""
    logits = chosen[..., 5:]
    wanted = pairs.labels[..., None] == torch.arange(logits.shape[3], device=logits.device)
    return cross_entropy(logits, wanted.to(logits.dtype).expand_as(logits), reduction="none").sum(3)


def darknet_losses(
    levels: Sequence[Tensor], decoded: Tensor, pairs: Pairs, image_area: int, box_loss: str
) -> dict[str, Tensor]:
    """Our reading: where two boxes want one prediction, the smaller has it."""
    raw, count, index = flatten_levels(levels), pairs.boxes.shape[1], pairs.index.flatten(1)
    # A bid is the box's rank by size. The lowest wins, and `count` stands for no bid.
    ranks = area(pairs.boxes).argsort(dim=1, stable=True).argsort(dim=1)
    bids = torch.where(pairs.positive, ranks, count).flatten(1)
    lowest = bids.new_full(raw.shape[:2], count).scatter_reduce_(1, index, bids, "amin")
    won = pairs.positive & (lowest.gather(1, index) == bids).view_as(pairs.positive)
    positive = lowest < count

    near_miss = torch.zeros_like(positive)
    for part in box_slices(count, positive.numel()):
        near_miss |= (paired_iou(decoded.detach()[:, None], pairs.boxes[:, part]) > 0.7).any(1)
    counted = (positive | ~near_miss).to(raw.dtype)
    chosen = pairs.pick(raw)
    box_weights = won * (2 - area(pairs.boxes) / image_area)
    sums = {
        "box": (box_weights * _box_errors(chosen, decoded, pairs, box_loss)).sum(),
        "objectness": cross_entropy(raw[..., 4], positive.to(raw.dtype), counted, reduction="sum"),
        "class": (won * _class_errors(chosen, pairs)).sum(),
    }
    return {name: total / len(raw) for name, total in sums.items()}


def ultralytics_losses(
    levels: Sequence[Tensor], decoded: Tensor, pairs: Pairs, box_loss: str
) -> dict[str, Tensor]:
    """Means within each level, summed over the levels. Objectness learns the box's GIoU."""
    raw = flatten_levels(levels)
    chosen = pairs.pick(raw)
    by_level = pairs.positive.unflatten(2, (len(levels), ANCHORS_PER_LEVEL)).to(raw.dtype)
    shares = (by_level / by_level.sum((0, 1, 3), keepdim=True).clamp(min=1)).flatten(2)
    quality = pairs.positive * paired_giou(pairs.pick(decoded.detach()), pairs.boxes)
    wanted = raw.new_zeros(raw.shape[:2])
    wanted.scatter_reduce_(1, pairs.index.flatten(1), quality.flatten(1), "amax")
    objectness = cross_entropy(raw[..., 4], wanted, reduction="none")
    parts = objectness.split([level.shape[1:4].numel() for level in levels], 1)
    losses = {
        "box": 3.54 * (shares * _box_errors(chosen, decoded, pairs, box_loss)).sum(),
        "objectness": 64.3 * torch.stack([part.mean() for part in parts]).sum(),
    }
    if raw.shape[2] - 5 > 1:
        losses["class"] = 37.4 / 80 * (shares * _class_errors(chosen, pairs)).sum()
    return losses
