"""What a layer does with a learned field before it calls the op."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fracconv.backends import can_read_values, is_learning
from fracconv.checks import FieldLike
from fracconv.ops.conv import frac_conv2d
from fracconv.ops.conv_1d_3d import frac_conv1d, frac_conv3d
from fracconv.torch_internals import constant_when_compiled, is_transformed, values_while_exporting
from fracconv.tracing import record_call


class _AtLeastOne(torch.autograd.Function):
    """max(field, 1), from which a field can come back: clamp's gradient would strand it below 1."""

    @staticmethod
    def forward(ctx: Any, field: Tensor) -> Tensor:
        ctx.save_for_backward(field)
        return field.clamp(min=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.where(ctx.saved_tensors[0] > 1, grad, grad.clamp(max=0))


class _TransformableAtLeastOne(_AtLeastOne):
    """The same in the form that torch.func needs, which is slower and does not compile."""

    generate_vmap_rule = True

    @staticmethod
    def forward(field: Tensor) -> Tensor:  # type: ignore[override]
        return field.clamp(min=1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return torch.where(ctx.saved_tensors[0] >= 1, tangent, 0)


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    field: FieldLike,
    stride: Sequence[int],
    groups: int,
) -> Tensor:
    if isinstance(input, fx.Proxy):
        return record_call(convolve, input, weight, bias, field, stride, groups)
    if isinstance(field, Tensor) and field.element_size() < 4:
        raise TypeError(
            f"a learned field was cast to {field.dtype}, which moves its taps. FSDP's mixed "
            "precision does that: leave its param_dtype unset, and run the model under "
            "torch.autocast. Elsewhere, cast with model.to(dtype), which spares the fields"
        )
    # The op itself reads a field under 1 as 1. Only the gradient needs more, and only there.
    if is_learning(field) and not (can_read_values(field) and min(field.tolist()) > 1):
        field = (_TransformableAtLeastOne if is_transformed() else _AtLeastOne).apply(field)
    function = (frac_conv1d, frac_conv2d, frac_conv3d)[len(stride) - 1]
    return function(input, weight, bias, field=field, stride=stride, groups=groups)


@constant_when_compiled
def field_to_export(field: Tensor, training: bool) -> tuple[float, ...] | None:
    """A learned field's value, unless the exported graph may yet be trained."""
    if training and not torch.onnx.is_in_onnx_export():
        return None
    sides = values_while_exporting(field)
    if sides is None or not all(map(math.isfinite, sides)):
        return None
    return tuple(max(side, 1.0) for side in sides)
