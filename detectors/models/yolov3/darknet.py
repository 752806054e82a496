"""Darknet-53 and YOLOv3's neck. Modules are defined in the order of a .weights file."""

import torch
from torch import Tensor, nn

from detectors.models.conv_block import ConvBlock, pooled_pyramid
from detectors.models.one_stage import PRIOR_LOGIT, OutputConv
from fracconv import FracConv2d, SimAM

ANCHORS_PER_LEVEL = 3


def leaky_conv(
    inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: float = 1
) -> ConvBlock:
    conv: nn.Conv2d | FracConv2d
    if dilation == 1:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    else:
        conv = FracConv2d(inputs, outputs, kernel, field=dilation * (kernel - 1) + 1, bias=False)
    return ConvBlock(conv, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True))


class Residual(nn.Sequential):
    def __init__(self, width: int, dilation: float) -> None:
        super().__init__(
            leaky_conv(width, width // 2, 1), leaky_conv(width // 2, width, 3, dilation=dilation)
        )

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = input + super().forward(input)
        return output


class Darknet53(nn.Module):
    """Our reading of the dilated stem leaves out its stride-2 layer, which would then skip three
    quarters of its input."""

    def __init__(self, base: int, stem_dilation: float) -> None:
        super().__init__()
        self.stem = leaky_conv(3, base, 3, dilation=stem_dilation)
        self.stages = nn.ModuleList(
            nn.Sequential(
                leaky_conv(base << stage, 2 * base << stage, 3, stride=2),
                *(Residual(2 * base << stage, 1 if stage else stem_dilation) for _ in range(depth)),
            )
            for stage, depth in enumerate((1, 2, 8, 8, 4))
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """The maps at strides 32, 16, 8 and 4."""
        maps = [self.stem(images.contiguous(memory_format=torch.channels_last))]
        for stage in self.stages:
            maps = [stage(maps[0]), *maps[:3]]
        return maps


class PyramidPooling(nn.Module):
    def __init__(self, width: int, attend: bool) -> None:
        super().__init__()
        self.attention = SimAM() if attend else nn.Identity()
        self.squeeze = leaky_conv(4 * width, width, 1)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.squeeze(self.attention(torch.cat(pooled_pyramid(input)[::-1], 1)))
        return output


class NeckLevel(nn.Module):
    """`simam` and `dilate` name the placements; those that are not in this level do nothing."""

    def __init__(
        self,
        inputs: int,
        width: int,
        num_classes: int,
        spp: bool,
        feeds_finer: bool,
        simam: str | None,
        dilate: dict[str | None, float],
    ) -> None:
        super().__init__()
        self.entry = nn.Sequential(
            leaky_conv(inputs, width, 1),
            leaky_conv(width, 2 * width, 3, dilation=dilate.get("spp", 1) if spp else 1),
            leaky_conv(2 * width, width, 1),
        )
        self.spp = PyramidPooling(width, simam == "spp") if spp else nn.Identity()
        self.exit = nn.Sequential(leaky_conv(width, 2 * width, 3), leaky_conv(2 * width, width, 1))
        self.head = leaky_conv(width, 2 * width, 3, dilation=dilate.get("heads", 1))
        self.attention = SimAM() if simam == "heads" else nn.Identity()
        self.output = OutputConv(2 * width, ANCHORS_PER_LEVEL * (5 + num_classes))
        self.lateral = leaky_conv(width, width // 2, 1) if feeds_finer else nn.Identity()
        assert self.output.bias is not None
        nn.init.constant_(self.output.bias[4 :: 5 + num_classes], PRIOR_LOGIT)

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """The raw predictions, and the map for the next finer level."""
        features = self.exit(self.spp(self.entry(input)))
        raw = self.output(self.attention(self.head(features)))
        by_anchor = raw.reshape(*raw.shape[:3], ANCHORS_PER_LEVEL, -1).permute(0, 3, 1, 2, 4)
        return by_anchor, self.lateral(features)
