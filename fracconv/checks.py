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
# For messages, by the number of dimensions.
_SIDES = {1: "a sequence of one", 2: "a (height, width) pair", 3: "a (depth, height, width) triple"}
_SPACE = {1: "L", 2: "H, W", 3: "D, H, W"}
_TAPS = {1: "k", 2: "kh, kw", 3: "kd, kh, kw"}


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


def _sides(name: str, value: Any, dims: int) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)):
        return [value] * dims
    if len(value) != dims:
        raise ValueError(f"{name} must be one number or {_SIDES[dims]}, got {value!r}")
    return value


def integer_sides(name: str, value: IntPair, dims: int) -> tuple[int, ...]:
    return tuple([positive_integer(name, side) for side in _sides(name, value, dims)])


def fixed_field(field: FieldLike, dims: int) -> tuple[float, ...]:
    field = field.tolist() if isinstance(field, Tensor) else field
    sides = tuple([real_number("field", side) for side in _sides("field", field, dims)])
    for side in sides:
        if not 1 <= side <= 1.7976931348623157e308:
            raise ValueError(f"field must be finite and at least 1, got {field!r}")
    return sides


def check_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    field: FieldLike,
    stride: IntPair,
    groups: int,
    dims: int = 2,
) -> tuple[tuple[float, ...] | Tensor, tuple[int, ...], int]:
    """Returns field, stride and groups in their plain forms."""
    check_tensor("input", input)
    check_tensor("weight", weight, (input.dtype,))
    shape, device = input.shape, input.device
    fits = len(shape) in (dims + 1, dims + 2)
    for side in shape[-dims:]:
        fits = fits and 0 < side <= MAX_SIDE
    if not fits:
        raise ValueError(
            f"input must be (N, C, {_SPACE[dims]}) or (C, {_SPACE[dims]}), "
            f"with sides of 1 to 2^29, got {tuple(shape)}"
        )
    if weight.dim() != dims + 2 or weight.numel() == 0:
        raise ValueError(
            f"weight must be (O, C / groups, {_TAPS[dims]}) and not empty, "
            f"got {tuple(weight.shape)}"
        )
    groups = positive_integer("groups", groups)
    (outputs, _, *taps), channels = weight.shape, shape[-dims - 1]
    if channels % groups or outputs % groups:
        raise ValueError(
            f"groups must divide the {channels} input and {outputs} output channels, got {groups}"
        )
    check_beside("weight", weight, device, (outputs, channels // groups, *taps))
    if bias is not None:
        check_beside("bias", bias, device, (outputs,), (input.dtype,))
    if isinstance(field, Tensor):
        check_beside("field", field, device, (dims,))
        return field, integer_sides("stride", stride, dims), groups
    return fixed_field(field, dims), integer_sides("stride", stride, dims), groups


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
