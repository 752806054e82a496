"""Sends each call to the depthwise kernels, the fused kernel, or columns and cuDNN."""

from typing import Any

import torch
from torch import Tensor

from fracconv.checks import check_beside
from fracconv.layout import empty_map, format_of
from fracconv.ops.conv_schema import Settings
from fracconv.ops.cuda_conv import columns, depthwise, fused
from fracconv.ops.cuda_conv.copies import in_layout


def _is_depthwise(input: Tensor, weight: Tensor, settings: Settings) -> bool:
    return settings.groups == input.shape[1] == weight.shape[0]


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    settings = Settings(*rest)
    settings.check(input, weight, bias)
    layout = format_of(input)
    if input.shape[0] == 0:
        return empty_map(input, settings.output_shape(input, weight))
    if _is_depthwise(input, weight, settings):
        return depthwise.forward(input, weight, bias, settings)
    if fused.applies(input, weight, weight.shape[0], settings):
        return fused.convolve(input, weight, bias, settings, layout)
    return columns.forward(input, weight, bias, settings)


def backward(
    grad: Tensor, input: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    settings, needed = Settings(*rest[:-3]), rest[-3:]
    needs_input, needs_weight, needs_field = needed
    settings.check(input, weight, None)
    check_beside(
        "grad_output", grad, input.device, settings.output_shape(input, weight), (input.dtype,)
    )
    if needs_field and settings.field is None:
        raise ValueError("needs_field requires the field as a tensor")
    last = torch.channels_last
    grad_input = grad_weight = grad_field = None
    if input.shape[0] == 0:
        grad_input, grad_weight = empty_map(input), empty_map(weight).zero_()
    elif _is_depthwise(input, weight, settings):
        grad_input, grad_weight, grad_field = depthwise.backward(
            grad, input, weight, settings, *needed
        )
    elif needs_input and not needs_field and fused.applies(grad, weight, weight.shape[1], settings):
        grad = in_layout(grad, last)
        grad_input = fused.convolve(grad, weight, None, settings, format_of(input), transposed=True)
        if needs_weight:
            grad_weight = columns.backward(grad, input, weight, settings, False, True, False)[1]
    else:
        grad_input, grad_weight, grad_field = columns.backward(
            grad, input, weight, settings, *needed
        )
    if grad_field is None:
        grad_field = input.new_zeros(2 if needs_field else 0, dtype=torch.float64)
    return (
        in_layout(grad_input, format_of(input))
        if needs_input and grad_input is not None
        else input.new_empty(0),
        grad_weight if needs_weight and grad_weight is not None else input.new_empty(0),
        grad_field,
    )
