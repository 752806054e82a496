"""YOLOX's loss. No shape in it depends on a tensor's values, so it never waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from detectors.models.boxes import paired_iou
from fracconv import Assignment


class Predictions(NamedTuple):
    raw: Tensor  # (N, A, 5 + K): box terms, objectness and class logits.
    boxes: Tensor  # (N, A, 4)
    cells: Tensor  # (A, 2): each one's column and row.
    strides: Tensor  # (A,)


def yolox_losses(
    predictions: Predictions,
    true_boxes: Tensor,
    true_labels: Tensor,
    match: Assignment,
    most_positives: int,
    with_l1: bool,
) -> dict[str, Tensor]:
    """`most_positives` is any number that the batch's positives cannot exceed."""
    raw, boxes, cells, strides = predictions
    positive = (match.gt_index >= 0).to(raw.dtype)
    # All the positives, and background of weight 0 to make up the number.
    weights, rows = positive.flatten().topk(min(most_positives, positive.numel()), sorted=False)

    def pick(table: Tensor) -> Tensor:
        return table.flatten(0, 1).index_select(0, rows)

    image, place = rows // raw.shape[1], rows % raw.shape[1]
    owner, chosen = pick(match.gt_index).clamp(min=0), pick(raw)
    wanted = true_boxes[image, owner]
    is_class = true_labels[image, owner, None] == torch.arange(raw.shape[2] - 5, device=raw.device)
    classes = is_class * pick(match.iou)[:, None].to(raw.dtype)
    sums = {
        "box": 5 * (weights * (1 - paired_iou(pick(boxes), wanted) ** 2)).sum(),
        "objectness": cross_entropy(raw[..., 4], positive, reduction="sum"),
        "class": cross_entropy(chosen[:, 5:], classes, weights[:, None], reduction="sum"),
    }
    if with_l1:
        low, high = (wanted / strides[place, None]).chunk(2, 1)
        sizes = (high - low).clamp(min=1e-8).log()
        terms = torch.cat([(low + high) / 2 - cells[place], sizes], 1)
        sums["l1"] = (weights[:, None] * (chosen[:, :4] - terms).abs()).sum()
    count = weights.sum().clamp(min=1)
    return {name: total / count for name, total in sums.items()}
