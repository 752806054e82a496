"""What the two assignments share in plain PyTorch. Pairs of boxes and predictions are (G, A)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fracconv.backends import can_read_values, is_transformed
from fracconv.torch_internals import assert_on_device


class Image(NamedTuple):
    """One image of a batch."""

    boxes: Tensor  # (A, 4 or 5)
    classes: Tensor  # (A, C) logits or scores, still in their own dtype
    truth: Tensor  # (G, 4 or 5)
    labels: Tensor  # (G,)
    obj: Tensor  # (A,) logits, infinite for a head without objectness
    points: Tensor  # (A, 2)
    strides: Tensor  # (A,)


def result_dtype(pred_boxes: Tensor, gt_boxes: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (pred_boxes.dtype, gt_boxes.dtype) else torch.float32


def each_image(
    assign_image: Callable[[Image], tuple[Tensor, Tensor]],
    pred_boxes: Tensor,
    classes: Tensor,
    points: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    obj_logits: Tensor | None = None,
    strides: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Stacks each image's rows and values. Only one image's pairs are held at a time."""
    dtype, shape = result_dtype(pred_boxes, gt_boxes), classes.shape[:2]
    if shape[0] == 0 or shape[1] == 0 or gt_boxes.shape[1] == 0:
        return gt_labels.new_full(shape, -1), gt_labels.new_zeros(shape, dtype=dtype)
    refuse(gt_labels >= classes.shape[2], "gt_labels must be below the number of classes")
    not_finite = (gt_labels >= 0) & ~gt_boxes.isfinite().all(2)
    refuse(not_finite, "gt_boxes must be finite in rows that are not padding")

    if obj_logits is None:
        obj_logits = points.new_full((), math.inf).expand(shape)
    if strides is None:
        strides = points.new_zeros(shape[1])
    boxes, truth, obj, points, strides = (
        tensor.detach().to(dtype) for tensor in (pred_boxes, gt_boxes, obj_logits, points, strides)
    )
    results = [
        assign_image(
            Image(boxes[i], classes[i].detach(), truth[i], gt_labels[i], obj[i], points, strides)
        )
        for i in range(shape[0])
    ]
    return torch.stack([rows for rows, _ in results]), torch.stack([value for _, value in results])


def refuse(wrong: Tensor, message: str) -> None:
    """Raises if anything is wrong, without making the host wait for another device."""
    if can_read_values(wrong):
        if wrong.any():
            place = f", but is not at {wrong.nonzero()[0].tolist()}" if wrong.dim() else ""
            raise ValueError(message + place)
    elif not is_transformed():
        assert_on_device(~wrong.any(), message)


def lowest(values: Tensor, k: Tensor | int, most: int) -> Tensor:
    """Marks the k (at most `most`) lowest finite values of each row, ties to the lower index."""
    ranked = values.topk(min(most, values.shape[1]), largest=False).values
    places = torch.arange(ranked.shape[1], device=values.device)
    cut = torch.where(places < k, ranked, -math.inf).amax(1, keepdim=True)
    below, tied = values < cut, (values == cut) & (cut < math.inf)
    return below | (tied & (tied.cumsum(1) + below.sum(1, keepdim=True) <= k))


def settle_claims(claims: Tensor, best_row: Tensor) -> Tensor:
    """Each prediction's row: -1 without a claim, its one claimant's, or else `best_row`."""
    claimed, claimant = claims.to(torch.uint8).max(0)
    return torch.where(claims.sum(0) > 1, best_row, torch.where(claimed > 0, claimant, -1))


# Equal predictions must get equal costs, so that the lower index wins. But torch's sigmoid, pow and
# sum round differently from one place in a tensor to another. Its exp, log and arithmetic do not.


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())


def sum_of_rows(rows: Tensor) -> Tensor:
    while len(rows) > 1:
        half = len(rows) // 2
        rows = torch.cat([rows[:half] + rows[half : 2 * half], rows[2 * half :]])
    return rows[0]
