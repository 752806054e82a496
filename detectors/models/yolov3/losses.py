"""The two ways of training YOLOv3: Darknet's, and that of Ultralytics in mid-2020."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.functional import one_hot
from torchvision.ops import generalized_box_iou_loss

from detectors.models.one_stage import area, corners, flattened, in_parts, paired_iou
from detectors.models.yolov3.darknet import ANCHORS_PER_LEVEL


@dataclass
class Positives:
    """Pairs of a true box and a prediction, one to a row."""

    image: Tensor
    index: Tensor  # Among the image's predictions.
    level: Tensor
    box: Tensor
    label: Tensor
    terms: Tensor  # The centre's place in its cell, and the log of the size over the anchor's.


def match(
    levels: Sequence[Tensor],
    strides: Sequence[int],
    anchors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    min_iou: float,
) -> Positives:
    """At its centre's cell, a box takes its best anchor, and each of shape IoU above `min_iou`."""
    image, row = (labels >= 0).nonzero(as_tuple=True)
    boxes, labels = boxes[image, row], labels[image, row]
    sizes = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-3)
    fit = paired_iou(corners(0 * sizes, sizes)[:, None], corners(0 * anchors, anchors))
    best = one_hot(fit.argmax(1), len(anchors)).bool()
    box, anchor = ((fit > min_iou) | best).nonzero(as_tuple=True)

    level = anchor // ANCHORS_PER_LEVEL
    grids = image.new_tensor([raw.shape[3:1:-1] for raw in levels])  # Columns and rows.
    cells = grids.prod(1)
    starts = ANCHORS_PER_LEVEL * (cells.cumsum(0) - cells)
    centre = (boxes[box, :2] + boxes[box, 2:]) / 2 / boxes.new_tensor(strides)[level, None]
    cell = torch.minimum(centre.long().clamp(min=0), grids[level] - 1)
    index = starts[level] + anchor % ANCHORS_PER_LEVEL * cells[level]
    index = index + cell[:, 1] * grids[level, 0] + cell[:, 0]
    terms = torch.cat([centre - cell, (sizes[box] / anchors[anchor]).log()], 1)
    return Positives(image[box], index, level, boxes[box], labels[box], terms)


def _box_errors(chosen: Tensor, decoded: Tensor, pairs: Positives, kind: str) -> Tensor:
    if kind == "giou":
        errors: Tensor = generalized_box_iou_loss(decoded, pairs.box)
        return errors
    centres = cross_entropy(chosen[:, :2], pairs.terms[:, :2], reduction="none")
    return (centres + (chosen[:, 2:4] - pairs.terms[:, 2:]) ** 2 / 2).sum(1)


def _class_errors(chosen: Tensor, labels: Tensor) -> Tensor:
    wanted = one_hot(labels, chosen.shape[1] - 5).to(chosen.dtype)
    return cross_entropy(chosen[:, 5:], wanted, reduction="none")


def darknet_losses(
    levels: Sequence[Tensor],
    decoded: Tensor,
    pairs: Positives,
    true_boxes: Tensor,
    image_area: int,
    box_loss: str,
) -> dict[str, Tensor]:
    """Our reading: where two boxes want one prediction, the smaller has it."""
    raw = flattened(levels)
    rank = area(pairs.box).argsort(stable=True).argsort()
    slot = pairs.image * raw.shape[1] + pairs.index
    first = rank.new_full((raw.shape[0] * raw.shape[1],), len(rank))
    first.scatter_reduce_(0, slot, rank, "amin")
    pairs = Positives(**{name: part[first[slot] == rank] for name, part in vars(pairs).items()})
    positive = (first < len(rank)).view(raw.shape[:2])

    near_miss = torch.zeros_like(positive)
    for part in in_parts(true_boxes.shape[1], positive.numel()):
        overlap = paired_iou(decoded.detach()[:, None], true_boxes[:, part, None])
        near_miss |= (overlap > 0.7).any(1)
    counted = (positive | ~near_miss).to(raw.dtype)
    chosen = raw[pairs.image, pairs.index]
    errors = _box_errors(chosen, decoded[pairs.image, pairs.index], pairs, box_loss)
    sums = {
        "box": (errors * (2 - area(pairs.box) / image_area)).sum(),
        "objectness": cross_entropy(raw[..., 4], positive.to(raw.dtype), counted, reduction="sum"),
        "class": _class_errors(chosen, pairs.label).sum(),
    }
    return {name: total / len(raw) for name, total in sums.items()}


def ultralytics_losses(
    levels: Sequence[Tensor], decoded: Tensor, pairs: Positives, box_loss: str
) -> dict[str, Tensor]:
    """Means within each level, summed over the levels. Objectness learns the box's GIoU."""
    raw = flattened(levels)
    chosen, boxes = raw[pairs.image, pairs.index], decoded[pairs.image, pairs.index]
    share = 1 / torch.bincount(pairs.level, minlength=len(levels))[pairs.level]
    quality = 1 - generalized_box_iou_loss(boxes.detach(), pairs.box)
    wanted = raw.new_zeros(raw.shape[0] * raw.shape[1])
    wanted.scatter_reduce_(0, pairs.image * raw.shape[1] + pairs.index, quality, "amax")
    objectness = cross_entropy(raw[..., 4], wanted.view(raw.shape[:2]), reduction="none")
    by_level = objectness.split([level.shape[1:4].numel() for level in levels], 1)
    losses = {
        "box": 3.54 * (_box_errors(chosen, boxes, pairs, box_loss) * share).sum(),
        "objectness": 64.3 * torch.stack([part.mean() for part in by_level]).sum(),
    }
    if (classes := raw.shape[2] - 5) > 1:
        losses["class"] = 37.4 / 80 * classes * (_class_errors(chosen, pairs.label).mean(1) @ share)
    return losses
