"""Stand-ins for Ultralytics' two assigners, on `task_aligned_assign`."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import ultralytics
from torch import Tensor, nn
from ultralytics.utils import loss, tal

from fracconv.backends import can_read_values
from fracconv.ops.assign import task_aligned_assign


class TaskAlignedAssigner(nn.Module):
    """Takes the arguments of Ultralytics' class, and returns its five tensors."""

    box_size: ClassVar[int] = 4

    def __init__(
        self,
        topk: int = 13,
        num_classes: int = 80,
        alpha: float = 1.0,
        beta: float = 6.0,
        stride: Sequence[float] | None = None,
        eps: float = 1e-9,
        topk2: int | None = None,
    ) -> None:
        super().__init__()
        # Ultralytics' losses read and write these under the same names.
        self.topk, self.topk2, self.num_classes = topk, topk2 or topk, num_classes
        self.alpha, self.beta, self.eps = alpha, beta, eps
        self.stride = [8, 16, 32] if stride is None else list(stride)
        self.stride_val = self.stride[:2][-1]  # The second level's stride is the least side.

    def forward(
        self,
        pd_scores: Tensor,
        pd_bboxes: Tensor,
        anc_points: Tensor,
        gt_labels: Tensor,
        gt_bboxes: Tensor,
        mask_gt: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Returns each prediction's label, box, target scores, whether it is positive, and row.

        Background gets row 0, with that row's label and box, and scores of 0.
        """
        if pd_bboxes.shape[-1] != self.box_size:
            raise ValueError(
                f"pd_bboxes must be (B, A, {self.box_size}) for {type(self).__name__}, "
                f"got {tuple(pd_bboxes.shape)}"
            )
        labels, truth = gt_labels[..., 0].long(), gt_bboxes.detach()
        rows, target = task_aligned_assign(
            pd_bboxes,
            pd_scores,
            anc_points,
            truth,
            labels.where(mask_gt[..., 0].bool(), -1),
            top_k=self.topk,
            keep_k=None if self.topk2 == self.topk else self.topk2,
            alpha=self.alpha,
            beta=self.beta,
            min_side=self.stride_val,
            eps=self.eps,
        )
        positive, rows = rows >= 0, rows.clamp_(min=0)
        target = target.to(torch.promote_types(pd_scores.dtype, pd_bboxes.dtype))
        if truth.shape[1] == 0:
            labels, matched = rows + self.num_classes, torch.zeros_like(pd_bboxes)
        else:
            labels = labels.clamp(min=0).gather(1, rows)
            matched = truth.gather(1, rows[..., None].expand(-1, -1, self.box_size))
        return (
            labels,
            matched,
            _by_class(target, labels * positive, self.num_classes),
            positive,
            rows,
        )


class RotatedTaskAlignedAssigner(TaskAlignedAssigner):
    """The same for boxes of centre x, centre y, width, height and angle."""

    box_size = 5


def _by_class(target: Tensor, labels: Tensor, classes: int) -> Tensor:
    """(B, A, C): each target at its label, and 0 elsewhere."""
    target, labels = target[..., None], labels[..., None]
    if not can_read_values(target) or target.numel() == 0:
        # A GPU's scatter would sort, since Ultralytics asks for deterministic algorithms.
        return target * (labels == torch.arange(classes, device=labels.device))
    # On a CPU, faulting in fresh memory is most of the call. NumPy asks for huge pages.
    memory = np.empty((*target.shape[:2], classes * target.element_size()), np.uint8)
    return torch.from_numpy(memory).view(target.dtype).zero_().scatter_(2, labels, target)


@contextlib.contextmanager
def fast_assigners() -> Iterator[None]:
    """Ultralytics' losses get our assigners if they are built in here, and keep them afterwards."""
    swapped = {}
    for ours in (TaskAlignedAssigner, RotatedTaskAlignedAssigner):
        theirs = getattr(loss, ours.__name__)
        if theirs is ours:
            continue
        if theirs is getattr(tal, ours.__name__) and _agree(ours, theirs):
            swapped[ours.__name__] = theirs
            setattr(loss, ours.__name__, ours)
        else:
            warnings.warn(
                f"fracconv leaves {ours.__name__} as it is: it has been replaced, or Ultralytics "
                f"{ultralytics.__version__} has another rule than 8.4.190",
                stacklevel=3,
            )
    try:
        yield
    finally:
        vars(loss).update(swapped)


@functools.cache
def _agree(ours: type[TaskAlignedAssigner], theirs: Any) -> bool:
    """Ultralytics changes its rule now and then. This tries it on boxes of all sizes."""
    random = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0), device="cpu")
    steps = torch.arange(4.0, 64, 8, device="cpu")
    points = torch.cartesian_prod(steps, steps)

    def boxes(centres: Tensor, sides: Tensor) -> Tensor:
        if ours.box_size == 4:
            return torch.cat([centres - sides / 2, centres + sides / 2], 2)
        return torch.cat([centres, sides, random(*sides.shape[:2], 1)], 2)

    truth = boxes(8 + 48 * random(4, 6, 2), 6 + 30 * random(4, 6, 2))
    predicted = boxes(points.expand(4, -1, -1), 16 + 16 * random(4, len(points), 2))
    labels, mask = (3 * random(4, 6, 1)).floor(), torch.ones_like(truth[..., :1])
    scene = random(4, len(points), 3), predicted, points, labels, truth, mask
    try:
        for topk2 in (None, 1):
            options: Any = {"topk": 3, "num_classes": 3, "stride": [8, 16, 32], "topk2": topk2}
            scores = [assigner(**options)(*scene)[2] for assigner in (ours, theirs)]
            if not torch.allclose(scores[0], scores[1], atol=1e-3):
                return False
    except TypeError:  # It takes other arguments.
        return False
    return True
