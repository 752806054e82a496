"""Box geometry in plain PyTorch. A box's numbers lie along the last axis; the others broadcast.

Upright boxes are x1, y1, x2, y2. Rotated ones are centre x, centre y, width, height, angle.
"""

import math

import torch
from torch import Tensor

_GUARD = 1e-7  # What CIoU and ProbIoU are customarily given to keep their terms finite.


def _fields(records: Tensor) -> tuple[Tensor, ...]:
    """Each is contiguous, which makes torch's arithmetic on it several times faster."""
    return records.movedim(-1, 0).contiguous().unbind()


def from_centre(box: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    (x1, y1, x2, y2), (x, y) = _fields(box), _fields(points)
    return x - (x1 + x2) / 2, y - (y1 + y2) / 2


def _in_own_axes(box: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The points' offsets from a rotated box's centre, along its width and along its height."""
    (centre_x, centre_y, _, _, angle), (x, y) = _fields(box), _fields(points)
    dx, dy, cos, sin = x - centre_x, y - centre_y, angle.cos(), angle.sin()
    return dx * cos + dy * sin, dy * cos - dx * sin


def contains(box: Tensor, points: Tensor) -> Tensor:
    """A rotated box includes its edge, and an upright one does not."""
    if box.shape[-1] == 5:
        along, across = _in_own_axes(box, points)
        return (along.abs() <= box[..., 2] / 2) & (across.abs() <= box[..., 3] / 2)
    (x1, y1, x2, y2), (x, y) = _fields(box), _fields(points)
    return (x > x1) & (x < x2) & (y > y1) & (y < y2)


def with_sides_of_at_least(box: Tensor, least: float) -> Tensor:
    if box.shape[-1] == 5:
        return torch.cat([box[..., :2], box[..., 2:4].clamp(min=least), box[..., 4:]], -1)
    centre = (box[..., :2] + box[..., 2:]) / 2
    half = (box[..., 2:] - box[..., :2]).clamp(min=least) / 2
    return torch.cat([centre - half, centre + half], -1)


def iou(a: Tensor, b: Tensor) -> Tensor:
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = _fields(a), _fields(b)
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    shared = width * (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    union = (bx2 - bx1) * (by2 - by1) + (ax2 - ax1) * (ay2 - ay1) - shared
    return torch.where(union > 0, shared / union, 0)


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """CIoU (Zheng et al., 2020): IoU, less terms for the centres' distance and unlike shapes."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = _fields(a), _fields(b)
    aw, ah, bw, bh, plain = ax2 - ax1, ay2 - ay1, bx2 - bx1, by2 - by1, iou(a, b)
    dx, dy = (ax1 + ax2) / 2 - (bx1 + bx2) / 2, (ay1 + ay2) / 2 - (by1 + by2) / 2
    width = torch.maximum(ax2, bx2) - torch.minimum(ax1, bx1)
    height = torch.maximum(ay2, by2) - torch.minimum(ay1, by1)
    between_diagonals = ((aw * bh - bw * ah) / (aw * bw + ah * bh)).atan()
    shape = 4 / math.pi**2 * between_diagonals**2
    return (
        plain - (dx**2 + dy**2) / (width**2 + height**2) - shape**2 / (1 - plain + shape + _GUARD)
    )


def probabilistic_iou(a: Tensor, b: Tensor) -> Tensor:
    """ProbIoU (Llerena et al., 2021): 1 less the Hellinger distance of the boxes' Gaussians."""
    # Their variances. In the boxes' own axes, no term below cancels another.
    (aw, ah), (bw, bh) = _fields(a[..., 2:4] ** 2 / 12), _fields(b[..., 2:4] ** 2 / 12)
    turn = a[..., 4] - b[..., 4]
    cos, sin = turn.cos(), turn.sin()
    determinant = aw * ah + bw * bh + cos**2 * (aw * bh + ah * bw) + sin**2 * (aw * bw + ah * bh)
    (ax, ay), (bx, by) = _in_own_axes(a, b[..., :2]), _in_own_axes(b, a[..., :2])
    apart = (ah * ax**2 + aw * ay**2 + bh * bx**2 + bw * by**2) / (determinant + _GUARD)
    areas = (aw * ah).sqrt() * (bw * bh).sqrt()
    unlike = determinant / (4 * areas + _GUARD)
    bhattacharyya = (apart / 4 + (unlike + _GUARD).log() / 2).clamp(_GUARD, 100)
    likeness = (-bhattacharyya).exp() - _GUARD
    overlap = likeness / (1 + (1 - likeness).sqrt())  # 1 - sqrt(1 - likeness), precise near 0 too
    return overlap.where(areas > 0, 0)  # Two flat boxes would match at any distance.
