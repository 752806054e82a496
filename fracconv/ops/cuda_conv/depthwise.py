"""The depthwise kernels of csrc/conv/cuda, which need no columns and no library call."""

import torch
from torch import Tensor

from fracconv.layout import format_of
from fracconv.ops.conv_schema import BACKWARD, FORWARD, Settings
from fracconv.ops.cuda_conv.copies import in_layout
from fracconv.ops.library import define

_depthwise = define(f"_depthwise{FORWARD}")
_depthwise_backward = define(f"_depthwise_backward{BACKWARD}")


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Tensor:
    source = in_layout(input, torch.channels_last)
    return in_layout(_depthwise(source, weight, bias, *settings), format_of(input))


def backward(
    grad: Tensor, input: Tensor, weight: Tensor, settings: Settings, *needed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of input, weight and field. Those that are not `needed` are empty."""
    grad, input = in_layout(grad, torch.channels_last), in_layout(input, torch.channels_last)
    return _depthwise_backward(grad, input, weight, *settings, *needed)  # type: ignore[no-any-return]
