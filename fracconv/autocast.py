"""The convolution under autocast, on any type of device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fracconv.torch_internals import constant_when_compiled


def autocast_conv(input: Any, weight: Any, bias: Any) -> tuple[Any, Any, Any]:
    """Casts as autocast does for conv2d. A registered autocast rule would round the field too."""
    if not (isinstance(input, Tensor) and _is_active(device_type := input.device.type)):
        return input, weight, bias
    dtype = torch.get_autocast_dtype(device_type)

    def cast(value: Any) -> Any:
        eligible = isinstance(value, Tensor) and value.is_floating_point()
        return value.to(dtype) if eligible and value.dtype != torch.float64 else value

    return cast(input), cast(weight), cast(bias)


def without_autocast(device_type: str) -> AbstractContextManager[object]:
    return torch.autocast(device_type, enabled=False) if _is_active(device_type) else nullcontext()


def _is_active(device_type: str) -> bool:
    return _has_autocast(device_type) and torch.is_autocast_enabled(device_type)


@constant_when_compiled
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)
