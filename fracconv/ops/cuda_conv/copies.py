"""Changes of layout on a GPU."""

import torch
from torch import Tensor

from fracconv.ops.library import define

_copy_layout = define("_copy_layout(Tensor(a!) target, Tensor source, bool to_channels_last) -> ()")


def in_layout(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    if tensor.is_contiguous(memory_format=layout):
        return tensor
    return copy_into(torch.empty_like(tensor, memory_format=layout), tensor)


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """torch's own change of layout is several times slower than ours."""
    last = torch.channels_last
    if source.is_contiguous() and target.is_contiguous(memory_format=last):
        _copy_layout(target, source, True)
    elif target.is_contiguous() and source.is_contiguous(memory_format=last):
        _copy_layout(target, source, False)
    else:
        target.copy_(source)
    return target
