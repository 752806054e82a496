"""Faster R-CNN on ResNet-50, with the additions of Liang, Feng and Xu."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import Bottleneck, ResNet
from torchvision.ops import FrozenBatchNorm2d

from detectors.errors import UserError, number_in, one_of
from detectors.models.rcnn.losses import RoiHeadsWithLoss, balanced_l1, smooth_l1
from detectors.models.rcnn.structured_pyramid import ResidualPyramid, StructuredPyramid
from detectors.models.rcnn.two_stage import TwoStageDetector, download_network, parse_anchor_sizes

_WIDTHS = [256, 512, 1024, 2048]
_HUB_NAME = "resnet50.tv_in1k"


class GlobalContext(nn.Module):
    """GCNet's block (Cao et al., 2019). Our reading of the paper's pooling is its attention."""

    def __init__(self, width: int, ratio: int) -> None:
        super().__init__()
        self.key = nn.Conv2d(width, 1, 1)
        self.squeeze = nn.Conv2d(width, width // ratio, 1)
        self.norm = nn.LayerNorm(width // ratio)
        self.expand = nn.Conv2d(width // ratio, width, 1)
        nn.init.kaiming_normal_(self.key.weight)
        for parameter in self.expand.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        attention = self.key(input).flatten(2).softmax(2)
        context = (attention @ input.flatten(2).transpose(1, 2)).transpose(1, 2)[..., None]
        hidden = self.norm(self.squeeze(context).flatten(1)).relu()
        output: Tensor = input + self.expand(hidden[..., None, None])
        return output


class _Bottleneck(Bottleneck):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.context: nn.Module = nn.Identity()

    def forward(self, input: Tensor) -> Any:
        return self.context(super().forward(input))


class PyramidRcnn(TwoStageDetector):
    """Faster R-CNN on ResNet-50 and a feature pyramid: torchvision's, but for `loc_loss`.

    `gc_stages`, `neck` and `loc_loss` each add a part of the attention Faster R-CNN.

    Args:
        gc_stages: Which of stages 3, 4 and 5 get a context block after each bottleneck.
        gc_ratio: By how much those blocks narrow.
        neck: "structured" or "fpn".
        loc_loss: "balanced_l1" (with `alpha` and `gamma`), "smooth_l1" or "torchvision".
        norm: "frozen", which also freezes the first two stages, or "batch" to train from scratch.
        residual: The structured pyramid adds to the FPN, and starts by adding nothing.
    """

    paper_parts = ("backbone.fpn.fusions.", "backbone.fpn.structured.")

    def __init__(
        self,
        num_classes: int,
        gc_stages: Sequence[int] = (),
        gc_ratio: int = 16,
        neck: str = "fpn",
        loc_loss: str = "smooth_l1",
        alpha: float = 0.5,
        gamma: float = 1.0,
        norm: str = "frozen",
        anchor_sizes: Sequence[float] = (32, 64, 128, 256, 512),
        rois: int = 512,
        proposals: int = 1000,
        residual: bool = False,
    ) -> None:
        if not isinstance(gc_stages, list | tuple):
            raise UserError(f"gc_stages must be a list, such as [4,5] or []; got {gc_stages!r}")
        one_of("gc_ratio", gc_ratio, [2**power for power in range(10)])
        frozen = one_of("norm", norm, ("frozen", "batch")) == "frozen"
        resnet = ResNet(_Bottleneck, [3, 4, 6, 3], norm_layer=FrozenBatchNorm2d if frozen else None)
        if frozen:
            resnet.conv1.requires_grad_(False)
            resnet.layer1.requires_grad_(False)
        for block in (module for module in resnet.modules() if isinstance(module, _Bottleneck)):
            # Until weights are loaded, this keeps sixteen unnormalised sums from overflowing.
            nn.init.constant_(block.bn3.weight, 0.2)
        for stage in gc_stages:
            for block in resnet.get_submodule(f"layer{one_of('a gc stage', stage, (3, 4, 5)) - 1}"):
                block.context = GlobalContext(_WIDTHS[stage - 2], gc_ratio)
        outputs = {f"layer{index + 1}": str(index) for index in range(4)}
        backbone = BackboneWithFPN(resnet, outputs, _WIDTHS, 256)
        pyramid = (
            ResidualPyramid if one_of("residual", residual, (True, False)) else StructuredPyramid
        )
        if one_of("neck", neck, ("structured", "fpn")) == "structured":
            backbone.fpn = pyramid(_WIDTHS, 256)
        sizes = [[size] for size in parse_anchor_sizes(anchor_sizes, 5)]
        super().__init__(num_classes, backbone, sizes, rois, proposals)
        one_of("loc_loss", loc_loss, ("balanced_l1", "smooth_l1", "torchvision"))
        alpha, gamma = number_in("alpha", alpha, 0.1, 10), number_in("gamma", gamma, 0.1, 5)
        if loc_loss != "torchvision":
            balanced = functools.partial(balanced_l1, alpha=alpha, gamma=gamma)
            box_loss = balanced if loc_loss == "balanced_l1" else smooth_l1
            self.roi_heads = RoiHeadsWithLoss(self.roi_heads, box_loss)

    @classmethod
    def fit_options(
        cls, options: Mapping[str, Any], sizes: np.ndarray, image_size: int
    ) -> dict[str, Any]:
        """Halves all five anchors, once or twice, if a quarter of the boxes are smaller."""
        small = np.quantile(np.sqrt(sizes.prod(1)), 0.25)
        first = 2 ** int(np.clip(np.round(np.log2(small)), 3, 5))
        return {"anchor_sizes": [first << level for level in range(5)]}

    @torch.no_grad()
    def load_hub_backbone(self) -> str:
        body = self.backbone.get_submodule("body")
        own = body.state_dict()
        hub = download_network(_HUB_NAME).state_dict()
        body.load_state_dict({key: own[key] if ".context." in key else hub[key] for key in own})
        return f"timm/{_HUB_NAME}"
