"""Every private name of torch that fracconv uses, each with why no public one serves.

If an upgrade of torch breaks the Python, look here first. tests/test_torch_internals.py tries each
of these, and fails if a private name appears anywhere else.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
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


def call_below_autograd(op: Any, arguments: tuple[Any, ...]) -> Any:
    """A public call of an op first enters its autograd formula in Python, and dispatches again."""
    with torch._C._AutoDispatchBelowAutograd():
        return op._op(*arguments)


def wants_gradient(arguments: tuple[Any, ...]) -> bool:
    """Asking each argument in Python takes as long as a small kernel."""
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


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


def values_while_exporting(parameter: Tensor) -> list[float] | None:
    """torch.export swaps parameters for fakes, and only its private tables lead back."""
    real: Tensor | None = parameter
    if isinstance(parameter, FakeTensor):
        converter = parameter.fake_mode.fake_tensor_converter.meta_converter
        known = converter.describer.lookup_tensor.items()
        real = next(
            (one for one, key in known if converter.tensor_memo.get(key) is parameter), None
        )
    if real is None or type(real) not in (Tensor, nn.Parameter) or real.is_meta:
        return None
    with (
        _python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Converting a tensor to a Python list")  # A trace's.
        return real.tolist()


def register_fuser(kinds: tuple[type, ...], fuser: Callable[..., nn.Module]) -> None:
    """`fuse_modules` takes more fusers as an argument, but models call it with none."""
    if mappings := sys.modules.get("torch.ao.quantization.fuser_method_mappings"):
        mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD[kinds] = fuser


class ModuleWithCallbacks(nn.Module):
    """Lets a subclass take part in what torch does through private methods."""

    def converted(self, tensor: Tensor, result: Tensor) -> Tensor:
        """What `tensor` becomes, when `.to()` or its like would make it `result`."""
        return result

    def more_state(self) -> dict[str, Tensor]:
        """Further entries of the state dict."""
        return {}

    def before_loading(self, state: dict[str, Any], prefix: str) -> None:
        """May change `state`, which is torch's own copy. Our keys start with `prefix`."""

    # The public `get_extra_state` makes every state dict need its key, and the public hooks would
    # be missing from layers that were pickled without them.
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: value for key, value in self.more_state().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **named: Any) -> None:
        self.before_loading(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # .to(), .half(), .cuda() and the rest reach a submodule through this method alone.
        return super()._apply(lambda tensor: self.converted(tensor, fn(tensor)), recurse)
