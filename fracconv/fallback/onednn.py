"""Keeps conv2d on a CPU away from four faults of oneDNN, all seen in torch 2.14.

In bfloat16 it gets the weight's gradient wrong at some shapes, and never returns from some
depthwise kernels that are padded by 7 pixels or more. In float32 too, a strided output that is one
pixel wide can be wrong where a group has a single input channel, and a weight's gradient that
sums over many pixels rounds more than we promise.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fracconv.backends import is_eager, is_exporting, is_learning

# That of a 7 x 7 kernel, the widest that ordinary networks give it.
SAFE_GROUPED_PADDING = 3
# The error grows with the root of the pixels summed, and passes 1e-5 at about twice this many.
MOST_PIXELS_IN_A_SUM = 2**17

Pair = Sequence[int]


def in_safe_dtype(
    dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """In `dtype`, or in float32 wherever a fault of bfloat16 could strike."""
    if input.is_cpu and dtype == torch.bfloat16 and (groups > 1 or is_learning(weight)):
        dtype = torch.float32
    return input.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)


def safe_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> Tensor:
    """conv2d in the weight's dtype, as far as that is safe."""
    at_risk = stride[1] > 1 and input.is_cpu and not is_exporting() and weight.shape[1] == 1
    if at_risk and input.shape[3] <= stride[1]:
        # The one column is also the first at a stride of 1.
        reach = dilation[1] * (weight.shape[3] - 1) + 1 - padding[1]
        rest = (stride[0], 1), padding, dilation, groups
        return safe_conv2d(input[..., :reach], weight, bias, *rest)[..., :1]
    dtype, geometry = weight.dtype, (stride, padding, dilation, groups)
    if (
        input.dtype == dtype == torch.float32
        and input.is_cpu
        and is_learning(weight)
        and is_eager(input)
    ):
        return _in_short_sums(input, weight, bias, *geometry)
    if input.dtype == dtype != torch.bfloat16:
        return F.conv2d(input, weight, bias, *geometry)
    narrow = groups == 1 or max(padding) <= SAFE_GROUPED_PADDING
    if not (dtype == torch.bfloat16 and input.is_cpu and narrow and is_eager(input)):
        input, weight, bias = in_safe_dtype(dtype, input, weight, bias, groups)
        return F.conv2d(input, weight, bias, *geometry).to(dtype)
    if not (is_learning(weight) or (groups > 1 and is_learning(input))):
        return F.conv2d(input.to(dtype), weight, bias, *geometry)
    return _WideGradients.apply(input.to(dtype), weight, bias, geometry)  # type: ignore[no-any-return]


def _in_short_sums(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> Tensor:
    """A few images or rows at a time. Autograd then adds up the parts of the weight's gradient."""
    reach = [dilation[axis] * (weight.shape[2 + axis] - 1) + 1 for axis in (0, 1)]
    rows, columns = (
        (input.shape[2 + axis] + 2 * padding[axis] - reach[axis]) // stride[axis] + 1
        for axis in (0, 1)
    )
    if len(input) * rows * columns <= MOST_PIXELS_IN_A_SUM:
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    if len(input) > 1:
        parts = input.split(max(MOST_PIXELS_IN_A_SUM // (rows * columns), 1))
        geometry = stride, padding, dilation, groups
        return torch.cat([_in_short_sums(part, weight, bias, *geometry) for part in parts])
    padded, band = (
        F.pad(input, (0, 0, padding[0], padding[0])),
        max(MOST_PIXELS_IN_A_SUM // columns, 1),
    )
    bands = (
        padded[:, :, top * stride[0] : (top + band - 1) * stride[0] + reach[0]]
        for top in range(0, rows, band)
    )
    return torch.cat(
        [F.conv2d(one, weight, bias, stride, (0, padding[1]), dilation, groups) for one in bands], 2
    )


class _WideGradients(torch.autograd.Function):
    """Takes the weight's gradient in float32, and with groups the input's too."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Any:
        ctx.save_for_backward(input, weight)
        ctx.geometry = geometry
        return F.conv2d(input, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *geometry, groups = ctx.geometry

        def gradients(dtype: torch.dtype, wanted: Sequence[bool]) -> Any:
            if not any(wanted):
                return None, None, None
            tensors = (tensor.to(dtype) for tensor in (grad, *ctx.saved_tensors))
            options = [grad.shape[1]], *geometry, False, [0, 0], groups, list(wanted)
            with torch.autocast("cpu", enabled=False):
                return torch.ops.aten.convolution_backward(*tensors, *options)

        # A second derivative of the input's gradient would be a weight's gradient again.
        if groups > 1 or torch.is_grad_enabled():
            return *gradients(torch.float32, ctx.needs_input_grad[:3]), None
        of_input = gradients(grad.dtype, [ctx.needs_input_grad[0], False, False])[0]
        return of_input, *gradients(torch.float32, [False, *ctx.needs_input_grad[1:3]])[1:], None
