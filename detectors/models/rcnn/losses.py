"""The RoI head's localisation losses."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.roi_heads import RoIHeads


def balanced_l1(errors: Tensor, alpha: float, gamma: float) -> Tensor:
    """Libra R-CNN's loss (Pang et al., 2019), of absolute errors."""
    b = math.expm1(gamma / alpha)
    inlier = alpha / b * (b * errors + 1) * torch.log1p(b * errors) - alpha * errors
    return torch.where(errors < 1, inlier, gamma * errors + gamma / b - alpha)


def smooth_l1(errors: Tensor) -> Tensor:
    """With MMDetection's knee at 1. torchvision's is at 1/9."""
    return torch.where(errors < 1, errors**2 / 2, errors - 0.5)


class RoiHeadsWithLoss(RoIHeads):  # type: ignore[misc]
    """`heads`, trained with another loss on the boxes."""

    def __init__(self, heads: RoIHeads, box_loss: Callable[[Tensor], Tensor]) -> None:
        self.__setstate__(vars(heads))
        self.box_loss = box_loss

    def forward(self, maps: Any, proposals: Any, sizes: Any, targets: Any = None) -> Any:
        if not self.training:
            return super().forward(maps, proposals, sizes)
        regions, _, labels, wanted = self.select_training_samples(proposals, targets)
        logits, deltas = self.box_predictor(self.box_head(self.box_roi_pool(maps, regions, sizes)))
        labels, wanted = torch.cat(labels), torch.cat(wanted)
        positives = (labels > 0).nonzero()[:, 0]
        errors = deltas.unflatten(1, (-1, 4))[positives, labels[positives]] - wanted[positives]
        return [], {
            "loss_classifier": nn.functional.cross_entropy(logits, labels),
            "loss_box_reg": self.box_loss(errors.abs()).sum() / len(labels),
        }
