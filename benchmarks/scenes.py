"""Synthetic detector outputs and ground truth, for the assignments' benchmark and tests."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Scene(NamedTuple):
    """The arguments of dynamic_k_assign."""

    pred_boxes: Tensor
    cls_logits: Tensor
    obj_logits: Tensor
    points: Tensor
    strides: Tensor
    gt_boxes: Tensor
    gt_labels: Tensor


class AlignedScene(NamedTuple):
    """The arguments of task_aligned_assign."""

    pred_boxes: Tensor
    cls_scores: Tensor
    points: Tensor
    gt_boxes: Tensor
    gt_labels: Tensor


def make_scene(
    batch: int,
    boxes: int,
    classes: int,
    size: tuple[int, int] = (640, 640),
    levels: Sequence[int] = (8, 16, 32),
    seed: int = 0,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    longest_side: float = 144,
) -> Scene:
    """A half-trained head: each cell predicts a noisy copy of a box that lies near it.

    `levels` holds a stride for each branch. The predictions are slices of one tensor of `dtype`.
    The boxes' sides are spread evenly on a logarithmic scale, from 12 pixels to `longest_side`.
    """
    generator = torch.Generator().manual_seed(seed)
    grids = [
        torch.cartesian_prod(torch.arange(size[0] // step), torch.arange(size[1] // step)).flip(1)
        for step in levels
    ]
    strides = torch.cat(
        [torch.full((len(grid),), float(step)) for grid, step in zip(grids, levels, strict=True)]
    )
    points = (torch.cat(grids) + 0.5) * strides[:, None]

    centres = torch.rand(batch, boxes, 2, generator=generator) * torch.tensor(size[::-1])
    halves = 6 * (longest_side / 12) ** torch.rand(batch, boxes, 2, generator=generator)
    gt_boxes = torch.cat([centres - halves, centres + halves], 2)
    gt_labels = torch.randint(classes, (batch, boxes), generator=generator)

    head = torch.randn(batch, len(points), 5 + classes, generator=generator)
    head[:, :, 4:] = head[:, :, 4:] * 1.5 - 3
    for image in range(batch if boxes else 0):
        nearest = torch.cat(
            [torch.cdist(part, centres[image]).argmin(1) for part in points.split(8192)]
        )
        noise = head[image, :, :4] * halves[image, nearest].repeat(1, 2) * 0.4
        head[image, :, :4] = gt_boxes[image, nearest] + noise
    head = head.to(device, dtype)
    geometry = (
        tensor.to(device, torch.promote_types(dtype, torch.float32))
        for tensor in (points, strides, gt_boxes)
    )
    return Scene(head[:, :, :4], head[:, :, 5:], head[:, :, 4], *geometry, gt_labels.to(device))  # type: ignore[call-arg]


def as_aligned(scene: Scene, rotated: bool = False, seed: int = 0) -> AlignedScene:
    """The same scene with scores for logits, and if asked with every box turned."""
    pred_boxes, truth = scene.pred_boxes, scene.gt_boxes
    if rotated:
        generator = torch.Generator().manual_seed(seed)

        def turned(boxes: Tensor, noise: float) -> Tensor:
            low, high = boxes[..., :2].double(), boxes[..., 2:].double()
            centres, sides = (low + high) / 2, (high - low).abs()
            # The angle changes slowly across the image, so a prediction's is near its box's.
            angles = centres.sum(2, keepdim=True) / 200 % math.pi
            angles += noise * torch.randn(angles.shape, generator=generator).to(angles)
            return torch.cat([centres, sides, angles], 2).to(boxes.dtype)

        pred_boxes, truth = turned(pred_boxes, 0.2), turned(truth, 0)
    scores = scene.cls_logits.contiguous().sigmoid()
    return AlignedScene(pred_boxes.contiguous(), scores, scene.points, truth, scene.gt_labels)
