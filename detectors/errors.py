"""The error for a mistake that the user can put right, and checks that raise it."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeVar

T = TypeVar("T")


class UserError(ValueError):
    """The command line prints its message as one line, without a traceback."""


def one_of(name: str, value: T, choices: Collection[Any]) -> T:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise UserError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def number_in(name: str, value: Any, low: float, high: float = math.inf) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not (low <= float(value) <= high and math.isfinite(value))
    ):
        bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise UserError(f"{name} must be a number {bounds}; got {value!r}")
    return float(value)


def integer_in(name: str, value: Any, low: float, high: float = math.inf) -> int:
    if not isinstance(value, numbers.Integral):
        raise UserError(f"{name} must be an integer; got {value!r}")
    return int(number_in(name, value, low, high))


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
