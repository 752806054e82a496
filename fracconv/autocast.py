"""The convolution under autocast."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def autocast_conv(input: Any, weight: Any, bias: Any) -> tuple[Any, Any, Any]:
    """Casts as autocast does for conv2d. A registered autocast rule would round the field too."""
    if not (torch._C._is_any_autocast_enabled() and isinstance(input, Tensor)):
        return input, weight, bias
    device_type = input.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return input, weight, bias
    dtype = torch.get_autocast_dtype(device_type)

    def cast(value: Any) -> Any:
        eligible = isinstance(value, Tensor) and value.is_floating_point()
        return value.to(dtype) if eligible and value.dtype != torch.float64 else value

    return cast(input), cast(weight), cast(bias)


def without_autocast(device_type: str) -> AbstractContextManager[object]:
    active = torch._C._is_any_autocast_enabled() and device_type != "meta"
    return torch.autocast(device_type, enabled=False) if active else nullcontext()
