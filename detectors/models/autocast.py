"""Where the models overrule autocast."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    kind = tensor.device.type
    available = torch.amp.is_autocast_available(kind)
    return torch.autocast(kind, enabled=False) if available else nullcontext()


def upsample_in_own_dtype(layer: nn.Module, input: Tensor, copies_only: bool = True) -> Tensor:
    """CUDA's autocast upsamples into float32, and the concatenation that follows would double.

    A layer that interpolates still works in float32: its gradient is a sum of many terms.
    """
    with without_autocast(input) if copies_only else nullcontext():
        output: Tensor = layer(input).to(input.dtype)
    return output
