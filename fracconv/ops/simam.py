"""torch.ops.fracconv.simam"""

from typing import Any

import torch
from torch import Tensor, fx

from fracconv.backends import runs_natively
from fracconv.checks import check_four_dimensions, check_simam
from fracconv.fallback import simam as fallback
from fracconv.layout import empty_map
from fracconv.ops.clusters import simam_kernels_work
from fracconv.ops.library import (
    LIBRARY,
    backward_is_native,
    define,
    differentiable,
    gradients_through,
    register_fallback,
)
from fracconv.tracing import record_call

_forward = define("simam(Tensor input, float e_lambda) -> (Tensor output, Tensor stats)")
_backward = define("simam_backward(Tensor grad_output, Tensor input, Tensor stats) -> Tensor")


def simam(input: Tensor, e_lambda: float = 1e-4) -> Tensor:
    """Scales each activation by how far it stands out in its channel (Yang et al., ICML 2021).

    Over a channel's n values in one sample, with d = x - mean(x) and v = sum(d^2) / max(n - 1, 1):

        y = x * sigmoid(d^2 / (4 (v + e_lambda)) + 1/2)

    Args:
        input: (N, C, L), (N, C, H, W) or (N, C, D, H, W). Statistics are taken in at least float32.
        e_lambda: Positive. The authors' ImageNet and COCO runs use 0.1.

    Returns:
        A tensor with the shape, dtype and memory format of `input`.
    """
    if isinstance(input, fx.Proxy):
        return record_call(simam, input, e_lambda)
    e_lambda = check_simam(input, e_lambda)
    if input.dim() == 3:
        return simam(input.unsqueeze(2), e_lambda).squeeze(2)
    if input.dim() == 5:
        return simam(input.flatten(2, 3), e_lambda).reshape(input.shape)
    if not runs_natively(input) or (input.is_cuda and not simam_kernels_work(input.device)):
        return fallback.simam(input, e_lambda)
    output: Tensor = _call(input, e_lambda)[0]
    return output


def _new_stats(input: Tensor) -> Tensor:
    return input.new_zeros(
        (*input.shape[:2], 2), dtype=torch.promote_types(input.dtype, torch.float32)
    )


def _check(input: Tensor, e_lambda: float) -> None:
    check_simam(input, e_lambda)
    check_four_dimensions(input)


def _through_fallback(input: Tensor, e_lambda: float) -> tuple[Tensor, Tensor]:
    _check(input, e_lambda)
    return fallback.simam(input, e_lambda), _new_stats(input)


def _fake_forward(input: Tensor, e_lambda: float) -> tuple[Tensor, Tensor]:
    _check(input, e_lambda)
    return empty_map(input), _new_stats(input)


def _save(ctx: Any, inputs: tuple[Tensor, float], output: tuple[Tensor, Tensor]) -> None:
    ctx.e_lambda = inputs[1]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(inputs[0], output[1])


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, None]:
    input, stats = ctx.saved_tensors
    if grad is None:
        return None, None
    if backward_is_native(input):
        return _backward(grad, input, stats), None
    (found,) = gradients_through(lambda x: fallback.simam(x, ctx.e_lambda), [input], [True], grad)
    return found, None


register_fallback(_forward, _through_fallback)
torch.library.register_fake(_forward, _fake_forward, lib=LIBRARY)
torch.library.register_fake(_backward, lambda grad, input, stats: empty_map(input), lib=LIBRARY)
_call = differentiable(_forward, _save, _differentiate)
