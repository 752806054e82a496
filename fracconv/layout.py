"""The memory format that an output takes from its input."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(tensor: Tensor) -> bool:
    """The rule that the kernels follow too; tests/test_layout.py holds them to it.

    Strides of axes of size 1 are not consulted: torch.compile does not preserve them.
    """
    _, channels, height, width = tensor.shape
    return channels > 1 and height * width > 1 and tensor.stride(1) == 1


def format_of(tensor: Tensor) -> torch.memory_format:
    return torch.channels_last if is_channels_last(tensor) else torch.contiguous_format


def empty_map(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    shape = like.shape if shape is None else shape
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=format_of(like))


def laid_out_like(output: Tensor, input: Tensor) -> Tensor:
    if is_channels_last(input):
        # vmap does not support contiguous(memory_format=torch.channels_last).
        return output.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return output.contiguous()
