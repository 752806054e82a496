"""torch.ops.fracconv.batch_norm_silu"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fracconv.backends import runs_natively
from fracconv.layout import is_channels_last
from fracconv.ops.library import (
    LIBRARY,
    backward_is_native,
    define,
    differentiable,
    gradients_through,
    register_fallback,
)
from fracconv.reference import norm as reference
from fracconv.torch_internals import has_global_hooks, has_hooks

_forward = define(
    "batch_norm_silu(Tensor input, Tensor weight, Tensor bias, float eps) "
    "-> (Tensor output, Tensor mean, Tensor variance)"
)
_backward = define(
    "batch_norm_silu_backward(Tensor grad_output, Tensor input, Tensor weight, Tensor bias, "
    "Tensor mean, Tensor variance, float eps) -> (Tensor, Tensor, Tensor)"
)


def batch_norm_silu(input: Tensor, norm: nn.Module, silu: nn.Module | None = None) -> Tensor:
    """silu(norm(input)), in one kernel when a plain `nn.BatchNorm2d` trains on a CPU.

    In every other case, hooks on either module among them, it calls the modules.

    Args:
        input: (N, C, H, W). Only a channels-last one takes the kernel.
        norm: Its running statistics are updated as if it had been called.
        silu: The network's own activation module, if it has one.
    """
    plain_silu = silu is None or (type(silu) is nn.SiLU and not has_hooks(silu))
    if not (plain_silu and _kernel_applies(input, norm)):
        activation: Callable[[Tensor], Tensor] = nn.functional.silu if silu is None else silu
        return activation(norm(input))
    results: tuple[Tensor, ...] = _call(input, norm.weight, norm.bias, norm.eps)
    output, mean, variance = results
    _track(norm, mean, variance, input.numel() // input.shape[1])
    return output


def _kernel_applies(input: Tensor, norm: nn.Module) -> bool:
    return (
        type(norm) is nn.BatchNorm2d
        and norm.training
        and not torch.compiler.is_compiling()  # The compiler fuses the two by itself.
        and isinstance(input, Tensor)
        and input.is_cpu
        and input.dim() == 4
        and input.is_floating_point()
        and is_channels_last(input)
        and input.numel() > 0
        and norm.momentum is not None
        and norm.track_running_stats
        and all(
            tensor is not None and tensor.dtype == _real_dtype(input) and tensor.is_contiguous()
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var)
        )
        and not (has_hooks(norm) or has_global_hooks())
        and runs_natively(input)
    )


def _real_dtype(input: Tensor) -> torch.dtype:
    return torch.float64 if input.dtype == torch.float64 else torch.float32


def _track(norm: Any, mean: Tensor, variance: Tensor, count: int) -> None:
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
    norm.num_batches_tracked.add_(1)


def _fake(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Either pass returns a channels-last map and two numbers for each channel."""
    first, second = (input.new_empty(input.shape[1], dtype=_real_dtype(input)) for _ in range(2))
    return torch.empty_like(input, memory_format=torch.channels_last), first, second


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.eps = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *output[1:])


def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 4
    saved = ctx.saved_tensors
    if grad.is_cpu and backward_is_native(grad):
        return *_backward(grad, *saved, ctx.eps), None

    def unfused(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return reference.batch_norm_silu(input, weight, bias, ctx.eps)[0]

    return *gradients_through(unfused, saved[:3], ctx.needs_input_grad[:3], grad), None


register_fallback(_forward, reference.batch_norm_silu)
torch.library.register_fake(_forward, lambda input, *_: _fake(input), lib=LIBRARY)
torch.library.register_fake(_backward, lambda grad, input, *_: _fake(input), lib=LIBRARY)
_call = differentiable(_forward, _save, _differentiate)
