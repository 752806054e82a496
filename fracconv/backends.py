"""Chooses between the native kernels and the plain-PyTorch fallback, call by call."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Literal, TypeGuard

import torch
from torch import Tensor

from fracconv import extensions
from fracconv.torch_internals import constant_when_compiled, dispatch_modes
from fracconv.torch_internals import is_transformed as is_transformed

NATIVE_DEVICES = ("cpu", "cuda")

_requested = os.environ.get("FRACCONV_BACKEND", "")
if _requested not in ("", "native", "reference"):
    raise ValueError(f"FRACCONV_BACKEND must be 'native' or 'reference', got {_requested!r}")
_warned: set[str] = set()


class _Switch(threading.local):
    # Not a ContextVar, which torch.compile cannot trace.
    def __init__(self) -> None:
        self.reference = _requested == "reference"


_switch = _Switch()


@contextlib.contextmanager
def use_reference() -> Iterator[None]:
    """Runs the ops of this thread in plain PyTorch, without a warning."""
    before, _switch.reference = _switch.reference, True
    try:
        yield
    finally:
        _switch.reference = before


def backend(device: torch.device | str = "cpu") -> Literal["native", "reference"]:
    """Which implementation an ordinary call on `device` runs."""
    device = torch.device(device)
    if _switch.reference or device.type not in NATIVE_DEVICES:
        return "reference"
    return "reference" if extensions.problem(device.type, device.index) else "native"


def runs_natively(tensor: object) -> bool:
    if _switch.reference or not isinstance(tensor, Tensor):
        return False
    if tensor.is_cpu:
        return _kernels_apply("cpu", None)
    return tensor.is_cuda and _kernels_apply("cuda", tensor.get_device())


def is_eager(tensor: Tensor) -> bool:
    """Whether it has values, and nothing is recording what is done with them."""
    return (
        not (torch.compiler.is_compiling() or is_exporting() or is_transformed())
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not dispatch_modes()
    )


def is_learning(value: object) -> TypeGuard[Tensor]:
    """Never while exporting: a trace must come out the same with and without grad mode."""
    wanted = isinstance(value, Tensor) and value.requires_grad
    return wanted and torch.is_grad_enabled() and not is_exporting()


def can_read_values(tensor: Tensor) -> bool:
    """Reading them from any other device would stall it."""
    return tensor.is_cpu and is_eager(tensor)


@constant_when_compiled
def is_exporting() -> bool:
    # Asked outside Dynamo's trace: inside it, torch 2.11 says yes to a plain torch.compile.
    # The older ONNX exporter traces, and the newer one exports.
    return torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]


@constant_when_compiled
def _kernels_apply(device_type: str, index: int | None) -> bool:
    if is_transformed() or is_exporting():
        return False
    problem = extensions.problem(device_type, index)
    if problem is None:
        return True
    if _requested == "native":
        raise RuntimeError(f"FRACCONV_BACKEND=native, but {problem}")
    if problem not in _warned:
        _warned.add(problem)
        warnings.warn(f"fracconv runs in plain PyTorch, which is slower: {problem}", stacklevel=4)
    return False
