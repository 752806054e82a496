"""SimAM, defined."""

import math

import torch
from torch import Tensor

from fracconv.checks import check_simam


def simam(input: Tensor, e_lambda: float = 1e-4) -> Tensor:
    """See `fracconv.simam`."""
    e_lambda = check_simam(input, e_lambda)
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    space = tuple(range(2, x.dim()))
    deviation = x - x.mean(space, keepdim=True)
    # Again, which takes out the first mean's rounding error, however large that mean was.
    squares = (deviation - deviation.mean(space, keepdim=True)).square()
    variance = squares.sum(space, keepdim=True) / max(math.prod(x.shape[2:]) - 1, 1)
    return (x * torch.sigmoid(squares / (4 * (variance + e_lambda)) + 0.5)).to(input.dtype)
