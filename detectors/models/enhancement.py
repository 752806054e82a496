"""SAF-YOLOX's adaptive feature enhancement."""

import torch
from torch import Tensor, nn


class Enhancement(nn.Module):
    """Lets a backbone map C steer the pyramid map R of the same shape:

        P = (alpha * sigmoid(mean C + max C) + (1 - alpha) * softmax C) * R

    Our reading: the softmax runs over the positions of each channel, unscaled, and alpha is the
    sigmoid of one learned number.
    """

    def __init__(self) -> None:
        super().__init__()
        self.balance = nn.Parameter(torch.zeros(()))

    def forward(self, backbone_map: Tensor, pyramid_map: Tensor) -> Tensor:
        pixels = backbone_map.permute(0, 2, 3, 1)
        steering = pixels.flatten(1, 2)
        alpha = self.balance.sigmoid()
        summary = steering.mean(1, keepdim=True) + steering.max(1, keepdim=True).values
        gate = alpha * summary.sigmoid() + (1 - alpha) * steering.softmax(1)
        return pyramid_map * gate.to(pyramid_map.dtype).reshape(pixels.shape).permute(0, 3, 1, 2)
