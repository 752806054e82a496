"""BatchNorm and SiLU in one CPU kernel. The zoo trains with it; it is not a public operator."""

from typing import Any

import torch
from torch import Tensor, nn

from fracconv.backends import runs_natively
from fracconv.layout import is_channels_last
from fracconv.ops.library import backward_is_native, define, gradients_through

_forward = define(
    "_batch_norm_silu(Tensor input, Tensor weight, Tensor bias, float eps) "
    "-> (Tensor output, Tensor mean, Tensor variance)"
)
_backward = define(
    "_batch_norm_silu_backward(Tensor grad_output, Tensor input, Tensor weight, Tensor bias, "
    "Tensor mean, Tensor variance, float eps) -> (Tensor, Tensor, Tensor)"
)


def batch_norm_silu(input: Tensor, norm: nn.Module) -> Tensor:
    """silu(norm(input)), fused where `norm` is a plain BatchNorm2d in training on a CPU."""
    if (
        type(norm) is nn.BatchNorm2d
        and norm.training
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.weight.dtype == torch.float32
        and not (norm._forward_hooks or norm._forward_pre_hooks or norm._backward_hooks)
        and input.is_cpu
        and input.dtype in (torch.float32, torch.bfloat16)
        and not torch.compiler.is_compiling()
        and is_channels_last(input)
        and input.numel() > input.shape[1]
        and runs_natively(input)
    ):
        output: Tensor = _Fused.apply(input, norm.weight, norm.bias, norm)
        return output
    return nn.functional.silu(norm(input))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Any:
        output, mean, variance = _forward(input, weight, bias, norm.eps)
        count = input.numel() // input.shape[1]
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked.add_(1)
        ctx.eps = norm.eps
        ctx.save_for_backward(input, weight, bias, mean, variance)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if backward_is_native(grad):
            return *_backward(grad, *saved, ctx.eps), None

        def unfused(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            normal = nn.functional.batch_norm(input, None, None, weight, bias, True, eps=ctx.eps)
            return nn.functional.silu(normal)

        return *gradients_through(unfused, saved[:3], ctx.needs_input_grad[:3], grad), None
