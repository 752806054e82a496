"""Convolution, BatchNorm and activation: the unit of both Darknets."""

import torch
from torch import Tensor, nn

from fracconv import FracConv2d, batch_norm_silu


class ConvBlock(nn.Module):
    def __init__(
        self, conv: nn.Conv2d | FracConv2d, bn: nn.BatchNorm2d, activation: nn.Module
    ) -> None:
        super().__init__()
        self.conv = conv
        self.bn: nn.Module = bn
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return batch_norm_silu(self.conv(input), self.bn, self.activation)

    @torch.no_grad()
    def fold_batch_norm(self) -> None:
        """The same function in evaluation mode, with one pass less over the output."""
        if isinstance(bn := self.bn, nn.BatchNorm2d):
            assert bn.running_mean is not None
            assert bn.running_var is not None
            self.conv.weight, self.conv.bias = nn.utils.fuse_conv_bn_weights(
                self.conv.weight, None, bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
            )
            self.bn = nn.Identity()


def pooled_pyramid(input: Tensor) -> list[Tensor]:
    """The input and its stride-1 max-pools of 5, 9 and 13. A pool of 5 widens the last by 4."""
    maps = [input]
    for _ in range(3):
        maps.append(nn.functional.max_pool2d(maps[-1], 5, 1, 2))
    return maps
