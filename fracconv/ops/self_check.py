"""Tries GPU code that the tests' emulator cannot run, once on each device, before it is used."""

import threading
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fracconv.torch_internals import dispatch_modes

# What was computed, what the plain route gives, and the relative error that is allowed.
Comparison = tuple[Tensor, Tensor, float]


def may_wait_for(device: torch.device) -> bool:
    """Not while a CUDA graph is being captured, or a mode records or fakes the calls."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return False
    return not dispatch_modes()


def noise(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    """The same float64 numbers each time, exact in bfloat16. The user's seeds are left alone."""
    generator = torch.Generator("cpu").manual_seed(0)
    drawn = (torch.randn(shape, generator=generator, device="cpu") for shape in shapes)
    return [tensor.bfloat16().to(device, torch.float64) for tensor in drawn]


class SelfCheck:
    def __init__(
        self, subject: str, instead: str, compare: Callable[[torch.device], Iterable[Comparison]]
    ) -> None:
        self.subject, self.instead, self.compare = subject, instead, compare
        self.verdicts: dict[torch.device, bool] = {}
        self._lock = threading.Lock()

    def verdict(self, device: torch.device) -> bool | None:
        """Whether it passed. None if it has not run, and cannot just now."""
        with self._lock:
            if device not in self.verdicts and may_wait_for(device):
                fault = self._find_fault(device)
                self.verdicts[device] = fault is None
                if fault is not None:
                    warnings.warn(
                        f"fracconv: {self.subject} failed a self-check on {device} ({fault}), so "
                        f"{self.instead}. Results stay right, but may come more slowly. Please "
                        "report this with the output of `python -m fracconv`.",
                        RuntimeWarning,
                        stacklevel=2,
                    )
            return self.verdicts.get(device)

    def _find_fault(self, device: torch.device) -> str | None:
        try:
            for found, expected, tolerance in self.compare(device):
                error = ((found.double() - expected).norm() / expected.norm()).item()
                if not error <= tolerance:
                    return f"a relative error of {error:.2g} in {found.dtype}"
        except torch.OutOfMemoryError:
            raise  # It says nothing about the code, so the next call tries again.
        except (RuntimeError, ValueError) as error:
            return str(error)
        return None
