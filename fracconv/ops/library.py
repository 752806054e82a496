"""The `fracconv` namespace of torch.ops, and what the ops' backward passes share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from fracconv import extensions
from fracconv.autocast import without_autocast
from fracconv.backends import NATIVE_DEVICES
from fracconv.torch_internals import (
    call_below_autograd,
    dispatch_modes,
    is_transformed,
    wants_gradient,
)

LIBRARY = torch.library.Library("fracconv", "DEF")

# Loaded now, so that a direct call of torch.ops.fracconv finds the kernels too.
for _device_type in NATIVE_DEVICES:
    extensions.load(_device_type)


def define(schema: str) -> Any:
    # The kernels take any strides, but an output's layout follows its input's.
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    return getattr(torch.ops.fracconv, name).default


def register_fallback(op: Any, function: Callable[..., Any]) -> None:
    """What a direct call of the op runs on a device that has no kernel."""
    LIBRARY.impl(op, function, "CompositeExplicitAutograd")


def differentiable(
    op: Any, save: Callable[..., None], differentiate: Callable[..., Any]
) -> Callable[..., Any]:
    """Registers the op's autograd formula, and returns a function that calls the op.

    Where nothing is watching the dispatcher, that function applies the formula itself. It then
    crosses into C++ once and not twice, which is most of a small call's time.
    """
    torch.library.register_autograd(op, differentiate, setup_context=save, lib=LIBRARY)

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = call_below_autograd(op, arguments)
        save(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    formula: Any = type(op.name().replace("::", "_"), (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or has_torch_function(arguments) or dispatch_modes():
            return op(*arguments)
        if wants_gradient(arguments):
            return formula.apply(*arguments)
        return call_below_autograd(op, arguments)

    return call


def backward_is_native(tensor: Tensor) -> bool:
    """The backward kernels cannot themselves be differentiated or transformed."""
    device_type = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else None
    if device_type is None or torch.is_grad_enabled() or is_transformed():
        return False
    return extensions.load(device_type).module is not None


def gradients_through(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    grad: Tensor,
) -> list[Tensor | None]:
    """The gradients of a plain-PyTorch function, differentiable if grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast(grad.device.type):
        # Aliases, or an input that was computed from another would be counted twice.
        aliases = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        wanted = [
            alias for alias, need in zip(aliases, needed, strict=True) if need and alias is not None
        ]
        found = iter(
            torch.autograd.grad(function(*aliases), wanted, grad, create_graph=create_graph)
            if wanted
            else ()
        )
    return [next(found) if need else None for need in needed]
