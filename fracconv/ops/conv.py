"""torch.ops.fracconv.frac_conv2d"""

from typing import Any

import torch
from torch import Tensor, fx

from fracconv import extensions
from fracconv.autocast import autocast_conv, without_autocast
from fracconv.backends import runs_natively
from fracconv.checks import FieldLike, IntPair, check_conv
from fracconv.fallback import conv as fallback
from fracconv.layout import empty_map, is_channels_last
from fracconv.ops import flops
from fracconv.ops.conv_schema import BACKWARD, FORWARD, Settings
from fracconv.ops.cuda_conv import routes
from fracconv.ops.library import (
    LIBRARY,
    backward_is_native,
    define,
    differentiable,
    gradients_through,
    register_fallback,
)
from fracconv.tracing import record_call

_forward = define(f"frac_conv2d{FORWARD}")
_backward = define(f"frac_conv2d_backward{BACKWARD}")


def frac_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    field: FieldLike,
    stride: IntPair = 1,
    groups: int = 1,
) -> Tensor:
    """Convolution whose taps are spread evenly over a receptive field of any real size.

    Along an axis with k taps and field f, tap i reads the input, bilinearly and with zeros outside,
    at (i - (k - 1) / 2) * (f - 1) / (k - 1) pixels from the output's centre.

    Args:
        input: (N, C, H, W) or (C, H, W).
        weight: (O, C / groups, kh, kw).
        bias: (O,).
        field: The extent that the taps cover, in pixels: a number, a (height, width) pair, or a
            tensor of shape (2,) that may require grad. Numbers must be at least 1; in a tensor,
            less acts as 1.
        stride: A number or a (height, width) pair.
        groups: As in conv2d.

    Returns:
        (N, O, ceil(H / stride), ceil(W / stride)), in the memory format of `input`.
    """
    if not runs_natively(input):
        if isinstance(input, fx.Proxy):
            return record_call(
                frac_conv2d, input, weight, bias, field=field, stride=stride, groups=groups
            )
        return fallback.frac_conv2d(input, weight, bias, field=field, stride=stride, groups=groups)
    input, weight, bias = autocast_conv(input, weight, bias)
    field, stride, groups = check_conv(input, weight, bias, field, stride, groups)
    if input.dim() == 3:
        return frac_conv2d(input[None], weight, bias, field=field, stride=stride, groups=groups)[0]
    if 1 < groups < weight.shape[0] and weight.shape[1] == 1:
        # Depthwise with a channel multiplier: the depthwise kernels beat many tiny products.
        input, groups = _repeat_channels(input, weight.shape[0] // groups), weight.shape[0]
    fields = (field, 1.0, 1.0) if isinstance(field, Tensor) else (None, *field)
    flops.teach_active_counters()
    output: Tensor = _call(input, weight, bias, *fields, *stride, groups)
    return output


def _repeat_channels(input: Tensor, times: int) -> Tensor:
    if is_channels_last(input):
        pixels = input.permute(0, 2, 3, 1)
        return pixels[..., None].expand(*pixels.shape, times).flatten(3).permute(0, 3, 1, 2)
    return input[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def _through_fallback(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    settings = Settings(*rest)
    settings.check(input, weight, bias)
    with without_autocast(input.device.type):
        return fallback.frac_conv2d(
            input,
            weight,
            bias,
            field=settings.any_field,
            stride=settings.stride,
            groups=settings.groups,
        )


def _fake_forward(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    settings = Settings(*rest)
    settings.check(input, weight, bias)
    flops.register_formulas()  # For the compiler, which has imported the counter by now.
    return empty_map(input, settings.output_shape(input, weight))


def _fake_backward(grad: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    needs_input, needs_weight, needs_field = rest[-3:]
    return (
        empty_map(input) if needs_input else input.new_empty(0),
        empty_map(weight) if needs_weight else input.new_empty(0),
        input.new_empty(2 if needs_field else 0, dtype=torch.float64),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, _, field, *ctx.numbers = inputs
    ctx.save_for_backward(input, weight, field)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, field = ctx.saved_tensors
    needs_input, needs_weight, needs_bias, needs_field = ctx.needs_input_grad[:4]
    needed = needs_input, needs_weight, needs_field
    if any(needed) and backward_is_native(input):
        flops.teach_active_counters()
        found = _backward(grad, input, weight, field, *ctx.numbers, *needed)
    else:
        found = gradients_through(
            lambda x, taps, sides: _through_fallback(x, taps, None, sides, *ctx.numbers),
            (input, weight, field),
            needed,
            grad,
        )
    return (
        found[0] if needs_input else None,
        found[1] if needs_weight else None,
        grad.sum((0, 2, 3)) if needs_bias else None,
        found[2].to(field.dtype) if needs_field else None,
        *[None] * len(ctx.numbers),
    )


register_fallback(_forward, _through_fallback)
torch.library.register_fake(_forward, _fake_forward, lib=LIBRARY)
torch.library.register_fake(_backward, _fake_backward, lib=LIBRARY)
_call = differentiable(_forward, _save, _differentiate)
flops.register_formulas()
if extensions.load("cuda").module is not None:
    LIBRARY.impl(_forward, routes.forward, "CUDA")
    LIBRARY.impl(_backward, routes.backward, "CUDA")
