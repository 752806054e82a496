"""Argument checks that the native ops and the reference share, so that both refuse alike."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
MAX_SIDE = 2**29

FieldLike = float | Sequence[float] | Tensor
IntPair = int | Sequence[int]


def check_tensor(name: str, value: Any, dtypes: Sequence[torch.dtype] = FLOATS) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        wanted = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must have dtype {wanted}, got {value.dtype}")


def check_beside(
    name: str,
    value: Any,
    device: torch.device,
    shape: Sequence[int],
    dtypes: Sequence[torch.dtype] = FLOATS,
) -> None:
    check_tensor(name, value, dtypes)
    if value.device != device:
        raise ValueError(f"{name} must be on {device} with the other tensors, got {value.device}")
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")


def real_number(name: str, value: Any) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def positive_integer(name: str, value: Any) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt)):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = int(value)
    number: int = value
    if number < 1:
        raise ValueError(f"{name} must be at least 1, got {number}")
    return number


def _pair(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one number or a (height, width) pair, got {value!r}")
    return value


def integer_pair(name: str, value: IntPair) -> tuple[int, int]:
    height, width = _pair(name, value)
    return positive_integer(name, height), positive_integer(name, width)


def fixed_field(field: FieldLike) -> tuple[float, float]:
    height, width = _pair("field", field)
    height, width = real_number("field", height), real_number("field", width)
    if not (1 <= height <= 1.7976931348623157e308 and 1 <= width <= 1.7976931348623157e308):
        raise ValueError(f"field must be finite and at least 1, got {field!r}")
    return height, width


def check_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    field: FieldLike,
    stride: IntPair,
    groups: int,
) -> tuple[tuple[float, float] | Tensor, tuple[int, int], int]:
    """Returns field, stride and groups in their plain forms."""
    check_tensor("input", input)
    check_tensor("weight", weight, (input.dtype,))
    shape, device = input.shape, input.device
    if len(shape) not in (3, 4) or not (0 < shape[-2] <= MAX_SIDE and 0 < shape[-1] <= MAX_SIDE):
        raise ValueError(
            f"input must be (N, C, H, W) or (C, H, W), with sides of 1 to 2^29, got {tuple(shape)}"
        )
    if weight.dim() != 4 or weight.numel() == 0:
        raise ValueError(
            f"weight must be (O, C / groups, kh, kw) and not empty, got {tuple(weight.shape)}"
        )
    groups = positive_integer("groups", groups)
    outputs, _, taps_h, taps_w = weight.shape
    if shape[-3] % groups or outputs % groups:
        raise ValueError(
            f"groups must divide the {shape[-3]} input and {outputs} output channels, got {groups}"
        )
    check_beside("weight", weight, device, (outputs, shape[-3] // groups, taps_h, taps_w))
    if bias is not None:
        check_beside("bias", bias, device, (outputs,), (input.dtype,))
    if isinstance(field, Tensor):
        check_beside("field", field, device, (2,))
        return field, integer_pair("stride", stride), groups
    return fixed_field(field), integer_pair("stride", stride), groups


def check_four_dimensions(input: Tensor) -> None:
    """The registered ops take nothing else. Their wrappers reshape."""
    if input.dim() != 4:
        raise ValueError(f"input must have 4 dimensions, got shape {tuple(input.shape)}")


def check_lambda(e_lambda: float) -> float:
    e_lambda = real_number("e_lambda", e_lambda)
    if not e_lambda > 0:
        raise ValueError(f"e_lambda must be positive, got {e_lambda}")
    return e_lambda


def check_simam(input: Tensor, e_lambda: float) -> float:
    check_tensor("input", input)
    if input.dim() not in (3, 4, 5):
        raise ValueError(
            "input must be (N, C, L), (N, C, H, W) or (N, C, D, H, W), "
            f"got shape {tuple(input.shape)}"
        )
    return check_lambda(e_lambda)
