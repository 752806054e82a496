"""Every private name of torch that fracconv uses, each with why no public one serves.

If an upgrade of torch breaks the Python, look here first. tests/test_torch_internals.py tries each
of these, and fails if a private name appears anywhere else.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils import _python_dispatch

F = TypeVar("F", bound=Callable[..., Any])


def constant_when_compiled(function: F) -> F:
    """torch.compiler.assume_constant_result does the same, after seconds of importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work. Neither has a public way to ask."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def dispatch_modes() -> list[Any]:
    """The active modes, such as fake tensors and the FLOP counter. Their stack is private."""
    if not torch._C._len_torch_dispatch_stack():
        return []
    return _python_dispatch._get_current_dispatch_mode_stack()


def assert_on_device(condition: Tensor, message: str) -> None:
    """Every public way to check a value waits for the device, or breaks a compiled graph."""
    torch._assert_async(condition, message)


def has_hooks(module: nn.Module) -> bool:
    """Whether a call runs more than the class's `forward`. Hooks cannot be listed in public."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_global_hooks() -> bool:
    """The same for hooks that were registered on all modules at once."""
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def overrides_forward(conv: nn.Module, base: type[nn.Module]) -> bool:
    """Subclasses of torch's convolutions change what they do through either of two methods."""
    names = "forward", "_conv_forward"
    return any(getattr(type(conv), name) is not getattr(base, name) for name in names)


class ModuleWithCallbacks(nn.Module):
    """Lets a subclass take part in what torch does through private methods."""

    def converted(self, tensor: Tensor, result: Tensor) -> Tensor:
        """What `tensor` becomes, when `.to()` or its like would make it `result`."""
        return result

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # .to(), .half(), .cuda() and the rest reach a submodule through this method alone.
        return super()._apply(lambda tensor: self.converted(tensor, fn(tensor)), recurse)
