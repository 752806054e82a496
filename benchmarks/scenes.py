"""Synthetic detector outputs and ground truth, for the assignment's benchmark and tests."""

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


def make_scene(
    batch: int,
    boxes: int,
    classes: int,
    size: tuple[int, int] = (640, 640),
    levels: Sequence[int] = (8, 16, 32),
    seed: int = 0,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Scene:
    """A half-trained head: each cell predicts a noisy copy of a box that lies near it.

    `levels` holds a stride for each branch. The predictions are slices of one tensor of `dtype`.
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
    halves = 6 * 12 ** torch.rand(batch, boxes, 2, generator=generator)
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
