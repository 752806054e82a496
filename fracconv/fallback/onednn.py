"""Keeps conv2d on a CPU away from four faults of oneDNN, all seen in torch 2.14.

In bfloat16 it gets the weight's gradient wrong at some shapes, and never returns from some
depthwise kernels that are padded by 7 pixels or more. In float32 too, a strided output that is one
pixel wide can be wrong where a group has a single input channel, and a weight's gradient that
sums over many pixels rounds more than we promise.

Graphs for ONNX are left as they are, since another runtime will run them.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fracconv.backends import is_eager, is_exporting, is_learning
from fracconv.torch_internals import constant_when_compiled

# That of a 7 x 7 kernel, the widest that ordinary networks give it.
SAFE_GROUPED_PADDING = 3
# The error grows with the root of the pixels summed, and at this many is half of what float32 is
# promised. The CPU kernels keep to the same limit, which a test compares.
MOST_PIXELS_IN_A_SUM = 2**16

Pair = Sequence[int]


def in_safe_dtype(
    dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """In `dtype`, or in float32 wherever a fault of bfloat16 could strike."""
    if input.is_cpu and dtype == torch.bfloat16 and (groups > 1 or _may_learn(weight)):
        dtype = torch.float32
    return input.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)


@constant_when_compiled
def _exports_for_torch() -> bool:
    return is_exporting() and not torch.onnx.is_in_onnx_export()


def _may_learn(weight: Tensor) -> bool:
    """An exported graph can be trained too. A trace must not depend on what requires grad."""
    return is_learning(weight) or (
        _exports_for_torch() and (torch.jit.is_tracing() or weight.requires_grad)  # type: ignore[attr-defined]
    )


def _is_surely_wider(input: Tensor, pixels: int) -> bool:
    """An exported graph may later get other sizes, and must not be tied to this one."""
    if not is_exporting():
        return input.shape[-1] > pixels
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    return not torch.jit.is_tracing() and statically_known_true(input.shape[-1] > pixels)  # type: ignore[attr-defined]


def never_one_wide(conv: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Where an output of `conv` could be a wrong single column, it makes one more and drops it."""

    def guarded(
        input: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, *rest: Any
    ) -> Tensor:
        *others, step = stride
        runs_here = input.is_cpu and (_exports_for_torch() or not is_exporting())
        if step == 1 or not runs_here or weight.shape[1] != 1 or _is_surely_wider(input, step):
            return conv(input, weight, bias, stride, *rest)
        if not is_exporting():
            step = input.shape[-1]  # It gives the same column, and needs less padding.
        return conv(F.pad(input, (0, step)), weight, bias, [*others, step], *rest)[..., :-1].clone()

    return guarded


@never_one_wide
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
    dtype, geometry = weight.dtype, (stride, padding, dilation, groups)
    if input.dtype == dtype == torch.float32 and input.is_cpu and is_learning(weight):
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
    """A few images, rows or columns at a time. Autograd adds up the weight's gradients."""
    reach = [dilation[axis] * (weight.shape[2 + axis] - 1) + 1 for axis in (0, 1)]
    sides = [
        (input.shape[2 + axis] + 2 * padding[axis] - reach[axis]) // stride[axis] + 1
        for axis in (0, 1)
    ]
    # A power of two, so that one compiled graph serves many sizes.
    batch, parts = input.shape[0], 1
    while batch * sides[0] * sides[1] > parts * MOST_PIXELS_IN_A_SUM:
        parts *= 2
    if parts == 1:
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    if batch > 1:
        geometry = stride, padding, dilation, groups
        some = input.chunk(parts)  # Unlike slices, chunks have one gradient between them.
        return torch.cat([_in_short_sums(images, weight, bias, *geometry) for images in some])
    axis = 0 if sides[0] >= parts else 1
    if axis == 1 and sides[1] < 2 * parts:
        parts = max(sides[1] // 2, 1)  # No band may be a single column.
    padded = F.pad(input, [0, 0] * (1 - axis) + [padding[axis]] * 2)
    geometry = stride, (padding[0] * axis, padding[1] * (1 - axis)), dilation, groups
    cuts = [sides[axis] * part // parts * stride[axis] for part in range(parts + 1)]
    bands = [
        padded.narrow(2 + axis, start, end - start - stride[axis] + reach[axis])
        for start, end in itertools.pairwise(cuts)
    ]
    return torch.cat([F.conv2d(band, weight, bias, *geometry) for band in bands], 2 + axis)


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
