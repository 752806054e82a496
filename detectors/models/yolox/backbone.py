"""YOLOX's CSP-Darknet and pyramid. Attribute names are the official checkpoints' keys."""

import torch
from torch import Tensor, nn

from detectors.models.autocast import upsample_in_own_dtype
from detectors.models.conv_block import ConvBlock, pooled_pyramid
from fracconv import FracConv2d


def with_norm_and_silu(conv: nn.Conv2d | FracConv2d) -> ConvBlock:
    norm = nn.BatchNorm2d(conv.out_channels, eps=1e-3, momentum=0.03)
    return ConvBlock(conv, norm, nn.SiLU())


def conv1x1(inputs: int, outputs: int) -> ConvBlock:
    return with_norm_and_silu(nn.Conv2d(inputs, outputs, 1, bias=False))


def conv3x3(inputs: int, outputs: int, separable: bool, stride: int = 1) -> nn.Module:
    if not separable:
        return with_norm_and_silu(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False))
    pair = nn.Sequential()
    pair.dconv = with_norm_and_silu(
        nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs, bias=False)
    )
    pair.pconv = conv1x1(inputs, outputs)
    return pair


class Bottleneck(nn.Module):
    def __init__(self, width: int, separable: bool, residual: bool) -> None:
        super().__init__()
        self.conv1 = conv1x1(width, width)
        self.conv2 = conv3x3(width, width, separable)
        self.residual = residual

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.conv2(self.conv1(input))
        return output + input if self.residual else output


class CrossStage(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, separable: bool, depth: int = 1, residual: bool = False
    ) -> None:
        super().__init__()
        half = outputs // 2
        self.conv1 = conv1x1(inputs, half)
        self.conv2 = conv1x1(inputs, half)
        self.conv3 = conv1x1(outputs, outputs)
        self.m = nn.Sequential(*(Bottleneck(half, separable, residual) for _ in range(depth)))

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.conv3(torch.cat([self.m(self.conv1(input)), self.conv2(input)], 1))
        return output


class PyramidPooling(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = conv1x1(width, width // 2)
        self.conv2 = conv1x1(2 * width, width)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.conv2(torch.cat(pooled_pyramid(self.conv1(input)), 1))
        return output


class PatchConv(nn.Conv2d):
    """A 3 x 3 convolution over the 2 x 2 patches of RGB images in 0..1.

    Official weights expect BGR in 0..255, with a patch's pixels column by column. Reordering the
    weights is far cheaper than reordering the pixels.
    """

    def __init__(self, width: int) -> None:
        super().__init__(12, width, 3, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        batch, _, height, width = input.shape
        pairs = input.permute(0, 2, 3, 1).reshape(batch, height // 2, 2, width // 2, 6)
        patches = torch.cat(pairs.unbind(2), 3).permute(0, 3, 1, 2) * 255
        # The weight's 12 inputs are (column, row, BGR), and the patches' are (row, column, RGB).
        weight = self.weight.reshape(-1, 2, 2, 3, 9).transpose(1, 2).flip(3).reshape(-1, 12, 3, 3)
        return nn.functional.conv2d(patches, weight, self.bias, padding=1)


class CspDarknet(nn.Module):
    def __init__(self, base: int, separable: bool) -> None:
        super().__init__()

        def stage(width: int, depth: int) -> nn.Sequential:
            return nn.Sequential(
                conv3x3(width // 2, width, separable, stride=2),
                CrossStage(width, width, separable, depth, residual=True),
            )

        self.stem = nn.Sequential()
        self.stem.conv = with_norm_and_silu(PatchConv(base))
        self.dark2 = stage(2 * base, 1)
        self.dark3 = stage(4 * base, 3)
        self.dark4 = stage(8 * base, 3)
        self.dark5 = nn.Sequential(
            conv3x3(8 * base, 16 * base, separable, stride=2),
            PyramidPooling(16 * base),
            CrossStage(16 * base, 16 * base, separable),
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        c8 = self.dark3(self.dark2(self.stem(images)))
        c16 = self.dark4(c8)
        return [c8, c16, self.dark5(c16)]


class PathAggregation(nn.Module):
    def __init__(self, base: int, separable: bool) -> None:
        super().__init__()
        self.backbone = CspDarknet(base, separable)
        self.lateral_conv0 = conv1x1(16 * base, 8 * base)
        self.C3_p4 = CrossStage(16 * base, 8 * base, separable)
        self.reduce_conv1 = conv1x1(8 * base, 4 * base)
        self.C3_p3 = CrossStage(8 * base, 4 * base, separable)
        self.bu_conv2 = conv3x3(4 * base, 4 * base, separable, stride=2)
        self.C3_n3 = CrossStage(8 * base, 8 * base, separable)
        self.bu_conv1 = conv3x3(8 * base, 8 * base, separable, stride=2)
        self.C3_n4 = CrossStage(16 * base, 16 * base, separable)
        self.upsample = nn.Upsample(scale_factor=2)

    def forward(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The backbone's maps and the pyramid's, at strides 8, 16 and 32."""
        c8, c16, c32 = self.backbone(images)
        top = self.lateral_conv0(c32)
        merged = self.C3_p4(torch.cat([upsample_in_own_dtype(self.upsample, top), c16], 1))
        middle = self.reduce_conv1(merged)
        r8 = self.C3_p3(torch.cat([upsample_in_own_dtype(self.upsample, middle), c8], 1))
        r16 = self.C3_n3(torch.cat([self.bu_conv2(r8), middle], 1))
        r32 = self.C3_n4(torch.cat([self.bu_conv1(r16), top], 1))
        return [c8, c16, c32], [r8, r16, r32]
