"""Faster R-CNN on one feature map: VGG16, or the Swin Transformer of Wang, Ji and Du."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.vgg import cfgs, make_layers

from detectors.errors import one_of
from detectors.models.rcnn.two_stage import TwoStageDetector, download_network, parse_anchor_sizes

STRIDE = 16


class Vgg16(nn.Module):
    hub_name = "vgg16.tv_in1k"
    out_channels = 512

    def __init__(self) -> None:
        super().__init__()
        self.features = make_layers(cfgs["D"][:-1])
        for conv in (layer for layer in self.features if isinstance(layer, nn.Conv2d)):
            nn.init.kaiming_normal_(conv.weight)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {"0": self.features(images)}

    def early_layers(self) -> list[nn.Module]:
        return list(self.features[:10])

    def load_hub_weights(self) -> None:
        hub = download_network(self.hub_name).state_dict()
        self.load_state_dict({key: hub[key] for key in self.state_dict()})


class StageFusion(nn.Module):
    """Our reading of the paper's Swin_res: a 1 x 1 convolution, then one residual block."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(
            nn.Conv2d(inputs, width, 1, bias=False), nn.GroupNorm(32, width), nn.ReLU()
        )
        last_norm = nn.GroupNorm(32, width)
        nn.init.zeros_(last_norm.weight)
        self.residual = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.GroupNorm(32, width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            last_norm,
        )

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        mixed = self.mix(torch.cat([nn.functional.interpolate(coarse, fine.shape[2:]), fine], 1))
        return torch.relu(mixed + self.residual(mixed))


class Swin(nn.Module):
    hub_name = "swin_tiny_patch4_window7_224.ms_in1k"

    def __init__(self, fuse: bool) -> None:
        import timm  # Slow, and only the R-CNNs need it.

        super().__init__()
        stages = (2, 3) if fuse else (2,)
        self.arguments = {"features_only": True, "out_indices": stages, "strict_img_size": False}
        self.body = timm.create_model(self.hub_name, **self.arguments)  # type: ignore[arg-type]
        self.norms = nn.ModuleList(nn.LayerNorm(96 << stage) for stage in stages)
        self.fusion = StageFusion(384 + 768, 512) if fuse else nn.Identity()
        self.out_channels = 512 if fuse else 384

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        pairs = zip(self.norms, self.body(images), strict=True)
        return {"0": self.fusion(*(norm(stage).permute(0, 3, 1, 2) for norm, stage in pairs))}

    def early_layers(self) -> list[nn.Module]:
        return [self.body.get_submodule(name) for name in ("patch_embed", "layers_0")]

    def load_hub_weights(self) -> None:
        self.body.load_state_dict(download_network(self.hub_name, **self.arguments).state_dict())


class SingleMapRcnn(TwoStageDetector):
    """The original Faster R-CNN, which finds everything on one map at stride 16.

    Args:
        backbone: "vgg16", or "swin_t" for ST-Faster R-CNN.
        fuse: Joins Swin's stage 4 to its stage 3. VGG16 ignores it.
        centred: Puts anchors and regions on the cells' centres. torchvision takes those to be at
            multiples of the stride, as in a ResNet, but pooling and patches put them half-way.
        frozen: The backbone's early layers, up to its first map at stride 4, do not learn.
    """

    def __init__(
        self,
        num_classes: int,
        backbone: str = "vgg16",
        fuse: bool = True,
        anchor_sizes: Sequence[float] = (128, 256, 512),
        rois: int = 512,
        proposals: int = 1000,
        centred: bool = False,
        frozen: bool = False,
    ) -> None:
        one_of("fuse", fuse, (True, False))
        is_swin = one_of("backbone", backbone, ("swin_t", "vgg16")) == "swin_t"
        network = Swin(fuse) if is_swin else Vgg16()
        if one_of("frozen", frozen, (True, False)):
            nn.ModuleList(network.early_layers()).requires_grad_(False)
        origin = STRIDE / 2 if one_of("centred", centred, (True, False)) else 0.0
        sizes = [parse_anchor_sizes(anchor_sizes)]
        super().__init__(num_classes, network, sizes, rois, proposals, origin)

    @classmethod
    def fit_options(
        cls, options: Mapping[str, Any], sizes: np.ndarray, image_size: int
    ) -> dict[str, Any]:
        """Three sizes across the boxes' own, but none below the stride, or they leave gaps."""
        low, high = np.quantile(np.sqrt(sizes.prod(1)), (0.15, 0.9))
        low = max(low, STRIDE)
        return {"anchor_sizes": np.geomspace(low, max(high, 2 * low), 3).round().tolist()}

    def load_hub_backbone(self) -> str:
        assert isinstance(self.backbone, Swin | Vgg16)
        self.backbone.load_hub_weights()
        return f"timm/{self.backbone.hub_name}"
