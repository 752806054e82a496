"""SimAM in plain PyTorch, with few temporary maps."""

from typing import Any

import torch
from torch import Tensor

from fracconv.backends import is_exporting
from fracconv.layout import laid_out_like


def simam(input: Tensor, e_lambda: float = 1e-4) -> Tensor:
    """`fracconv.simam` on an (N, C, H, W) input that has been checked."""
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    # Measured from the first pixel, so that a large mean costs no precision.
    shifted = x - x[:, :, :1, :1].detach()
    squares = shifted.sub_(shifted.mean((2, 3), keepdim=True)).square()
    if is_exporting():  # As a tensor, so that the graph works at any size.
        degrees: Any = (torch.ones_like(x[:1, :1]).sum() - 1).clamp(min=1)
    else:
        degrees = max(x.shape[2] * x.shape[3] - 1, 1)
    sharpness = 0.25 / (squares.sum((2, 3), keepdim=True) / degrees + e_lambda)
    output = (x * (squares * sharpness).add_(0.5).sigmoid_()).to(input.dtype)
    return output if is_exporting() else laid_out_like(output, input)
