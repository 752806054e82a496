"""The depthwise kernels of csrc/conv/cuda, which need no columns and no library call."""

from torch import Tensor

from fracconv.ops.conv_schema import BACKWARD, FORWARD, Settings
from fracconv.ops.library import define

_depthwise = define(f"_depthwise{FORWARD}")
_depthwise_backward = define(f"_depthwise_backward{BACKWARD}")


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Tensor:
    return _depthwise(input, weight, bias, *settings)  # type: ignore[no-any-return]


def backward(
    grad: Tensor, input: Tensor, weight: Tensor, settings: Settings, *needed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of input, weight and field. Those that are not `needed` are empty."""
    return _depthwise_backward(grad, input, weight, *settings, *needed)  # type: ignore[no-any-return]
