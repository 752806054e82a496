"""Boxes, as x1, y1, x2, y2 on a tensor's last axis."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detectors.models.detector import Boxes


def to_corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _intersection_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    low = torch.maximum(first[..., :2], second[..., :2])
    sides = (torch.minimum(first[..., 2:], second[..., 2:]) - low).clamp(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return shared, area(first) + area(second) - shared


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of boxes that broadcast against each other."""
    shared, union = _intersection_and_union(first, second)
    return shared / (union + 1e-16)


def paired_giou(first: Tensor, second: Tensor) -> Tensor:
    """The IoU, less the share of the box around both that neither covers (Rezatofighi, 2019).

    torchvision's selects with a mask, which waits for the device.
    """
    shared, union = _intersection_and_union(first, second)
    low = torch.minimum(first[..., :2], second[..., :2])
    sides = torch.maximum(first[..., 2:], second[..., 2:]) - low
    around = sides[..., 0] * sides[..., 1]
    return shared / (union + 1e-7) - (around - union) / (around + 1e-7)


def pad_targets(targets: Sequence[Boxes], like: Tensor) -> tuple[Tensor, Tensor]:
    """Boxes (N, G, 4) and labels (N, G) on `like`'s device, where label -1 marks padding."""
    boxes = nn.utils.rnn.pad_sequence([one["boxes"].reshape(-1, 4) for one in targets], True)
    labels = nn.utils.rnn.pad_sequence([one["labels"].long() for one in targets], True, -1)
    # A copy that does not block is only safe on its way from the host.
    return (
        boxes.to(like, non_blocking=boxes.is_cpu),
        labels.to(like.device, non_blocking=labels.is_cpu),
    )


def box_slices(boxes: int, values_per_box: int) -> list[slice]:
    """Slices of the boxes that bound a table of boxes by cells, however crowded the image."""
    step = max(2**23 // max(values_per_box, 1), 1)
    return [slice(start, start + step) for start in range(0, boxes, step)]
