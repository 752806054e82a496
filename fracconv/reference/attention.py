"""SimAM in plain PyTorch."""

import torch
from torch import Tensor

from fracconv.backends import is_exporting
from fracconv.checks import check_simam
from fracconv.layout import laid_out_like


def simam(input: Tensor, e_lambda: float = 1e-4) -> Tensor:
    """See `fracconv.simam`."""
    e_lambda = check_simam(input, e_lambda)
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    # Measured from the first pixel, so that a large mean costs no precision.
    shifted = x - x[:, :, :1, :1].detach()
    squares = (shifted - shifted.mean((2, 3), keepdim=True)).square()
    # A tensor, so that an exported graph works at any size.
    pixels = torch.ones_like(x[:1, :1]).sum()
    variance = squares.sum((2, 3), keepdim=True) / (pixels - 1).clamp(min=1)
    output = (x * torch.sigmoid(squares * (0.25 / (variance + e_lambda)) + 0.5)).to(input.dtype)
    return output if is_exporting() else laid_out_like(output, input)
