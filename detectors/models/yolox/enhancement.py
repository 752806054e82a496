"""SAF-YOLOX's adaptive feature enhancement."""

import torch
from torch import Tensor, nn


class Enhancement(nn.Module):
    """Lets a backbone map C steer the pyramid map R of the same shape:

        P = (alpha * sigmoid(mean C + max C) + (1 - alpha) * W) * R

    The paper's W is a softmax of C over the positions. Our reading takes it of C's channel mean,
    scaled to average 1. With `per_channel` it is taken of each channel, unscaled, which leaves it
    near 0 almost everywhere. alpha is the sigmoid of one learned number.
    """

    def __init__(self, per_channel: bool = False) -> None:
        super().__init__()
        self.per_channel = per_channel
        self.balance = nn.Parameter(torch.zeros(()))

    def forward(self, backbone_map: Tensor, pyramid_map: Tensor) -> Tensor:
        steering, dtype = backbone_map.permute(0, 2, 3, 1).flatten(1, 2), pyramid_map.dtype
        channels = (steering.mean(1, keepdim=True) + steering.max(1, keepdim=True).values).sigmoid()
        if self.per_channel:
            places = steering.softmax(1)
        else:
            places = steering.mean(2, keepdim=True).softmax(1) * steering.shape[1]
        alpha = self.balance.sigmoid()
        gate = (alpha * channels).to(dtype) + ((1 - alpha) * places).to(dtype)
        return pyramid_map * gate.reshape_as(pyramid_map.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ResidualEnhancement(Enhancement):
    """R + strength * (P - R). The strength is learned, and starts at 0."""

    def __init__(self, per_channel: bool = False) -> None:
        super().__init__(per_channel)
        self.strength = nn.Parameter(torch.zeros(()))

    def forward(self, backbone_map: Tensor, pyramid_map: Tensor) -> Tensor:
        change = super().forward(backbone_map, pyramid_map) - pyramid_map
        return pyramid_map + self.strength * change
