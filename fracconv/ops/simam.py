"""torch.ops.fracconv.simam"""

from typing import Any

import torch
from torch import Tensor

from fracconv import reference
from fracconv.backends import runs_natively
from fracconv.checks import check_simam
from fracconv.layout import empty_map
from fracconv.ops.library import (
    LIBRARY,
    backward_is_native,
    define,
    gradients_through,
    register_autograd,
    register_fallback,
)

_forward = define("simam(Tensor input, float e_lambda) -> (Tensor output, Tensor stats)")
_backward = define("simam_backward(Tensor grad_output, Tensor input, Tensor stats) -> Tensor")


def simam(input: Tensor, e_lambda: float = 1e-4) -> Tensor:
    """Scales each activation by how far it stands out in its channel (Yang et al., ICML 2021).

    Per H x W plane, with d = x - mean(x) and v = sum(d^2) / max(H W - 1, 1):

        y = x * sigmoid(d^2 / (4 (v + e_lambda)) + 1/2)

    Args:
        input: (N, C, H, W). Statistics are taken in at least float32.
        e_lambda: Positive. The authors' ImageNet and COCO runs use 0.1.

    Returns:
        A tensor with the shape, dtype and memory format of `input`.
    """
    if not runs_natively(input):
        return reference.simam(input, e_lambda)
    output: Tensor = _call(input, check_simam(input, e_lambda))[0]
    return output


def _new_stats(input: Tensor) -> Tensor:
    return input.new_zeros(
        (*input.shape[:2], 2), dtype=torch.promote_types(input.dtype, torch.float32)
    )


def _fake_forward(input: Tensor, e_lambda: float) -> tuple[Tensor, Tensor]:
    check_simam(input, e_lambda)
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
    (found,) = gradients_through(lambda x: reference.simam(x, ctx.e_lambda), [input], [True], grad)
    return found, None


register_fallback(
    _forward, lambda input, e_lambda: (reference.simam(input, e_lambda), _new_stats(input))
)
torch.library.register_fake(_forward, _fake_forward, lib=LIBRARY)
torch.library.register_fake(_backward, lambda grad, input, stats: empty_map(input), lib=LIBRARY)
_call = register_autograd(_forward, _save, _differentiate)
