"""BatchNorm on the batch's statistics, then SiLU, defined."""

import torch
from torch import Tensor


def batch_norm_silu(
    input: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each channel's mean and biased variance."""
    x = input.to(torch.promote_types(input.dtype, torch.float32)).permute(0, 2, 3, 1)
    variance, mean = torch.var_mean(x, (0, 1, 2), correction=0)
    z = (x - mean) / (variance + eps).sqrt() * weight + bias
    return (z * z.sigmoid()).to(input.dtype).contiguous().permute(0, 3, 1, 2), mean, variance
