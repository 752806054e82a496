"""The attention Faster R-CNN's pyramid: BiFPN's layout with links across levels."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

# Our reading: the paper's wiring is only a sketch. A node's first input has its level.
_ATTENDING = {"T5": ("I5", "I6"), "T4": ("I4", "T5"), "T3": ("I3", "T4")}
_SUMMING = {
    "O2": ("I2", "T3", "T4"),
    "O3": ("I3", "T3", "O2", "T5"),
    "O4": ("I4", "T4", "O3"),
    "O5": ("I5", "T5", "O4", "T3"),
    "O6": ("I6", "O5", "T4"),
}


class AttentionFusion(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first + first.amax((2, 3), keepdim=True).sigmoid() * second


class WeightedFusion(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(count))

    def forward(self, *maps: Tensor) -> Tensor:
        shares = self.weights.relu() / (self.weights.relu().sum() + 1e-4)
        total = shares[0] * maps[0]
        for index in range(1, len(maps)):
            total = total + shares[index] * maps[index]
        return total


class StructuredPyramid(nn.Module):
    def __init__(self, in_channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in in_channels)
        self.fusions = nn.ModuleDict({node: AttentionFusion() for node in _ATTENDING})
        self.fusions.update({node: WeightedFusion(len(_SUMMING[node])) for node in _SUMMING})
        self.convs = nn.ModuleDict(
            {
                node: nn.Sequential(
                    nn.ReLU(),
                    nn.Conv2d(width, width, 3, padding=1, bias=False),
                    nn.GroupNorm(32, width),
                )
                for node in self.fusions
            }
        )

    def forward(self, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        pairs = zip(self.inputs, maps.values(), strict=True)
        nodes = {f"I{level}": conv(features) for level, (conv, features) in enumerate(pairs, 2)}
        nodes["I6"] = nodes["I5"][:, :, ::2, ::2]
        for node, sources in (_ATTENDING | _SUMMING).items():
            like = nodes[sources[0]]
            inputs = [_resize(nodes[name], int(node[1]) - int(name[1]), like) for name in sources]
            nodes[node] = self.convs[node](self.fusions[node](*inputs))
        names = ("0", "1", "2", "3", "pool")
        return OrderedDict((name, nodes[node]) for name, node in zip(names, _SUMMING, strict=True))


class ResidualPyramid(FeaturePyramidNetwork):  # type: ignore[misc]
    """The baseline's FPN, to which a structured pyramid adds its outputs, at first 0."""

    def __init__(self, in_channels: Sequence[int], width: int) -> None:
        super().__init__(in_channels, width, LastLevelMaxPool())
        self.structured = StructuredPyramid(in_channels, width)
        for node in _SUMMING:
            nn.init.zeros_(self.structured.get_parameter(f"convs.{node}.2.weight"))

    def forward(self, maps: dict[str, Tensor]) -> dict[str, Tensor]:
        added = self.structured(maps)
        return OrderedDict((name, one + added[name]) for name, one in super().forward(maps).items())


def _resize(features: Tensor, levels_down: int, like: Tensor) -> Tensor:
    if levels_down < 0:
        features = nn.functional.interpolate(features, like.shape[2:])
    # Adaptive pooling would not export on odd maps.
    for _ in range(levels_down):
        features = nn.functional.max_pool2d(features, 2, ceil_mode=True)
    return features
