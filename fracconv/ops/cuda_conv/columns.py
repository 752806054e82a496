"""Our kernels fold or interpolate, and cuDNN sums the channels on tensor cores.

A narrow axis is folded into the weight. A wide one is sampled into columns, which hold each tap as
further channels, so that the products cost the same at any field. Going through torch's
convolution makes TF32 and determinism follow torch.backends.cudnn.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fracconv.autocast import without_autocast
from fracconv.layout import empty_map, format_of, is_channels_last
from fracconv.ops.conv_schema import FIELD, STRIDE_AND_GROUPS, Settings
from fracconv.ops.cuda_conv import plan as limits
from fracconv.ops.cuda_conv.copies import copy_into, in_layout
from fracconv.ops.cuda_conv.plan import Plan
from fracconv.ops.library import define

_SAMPLING = f"{FIELD}, int taps_h, int taps_w, {STRIDE_AND_GROUPS}, int first_row"
_FOLDING = (
    "float field_h, float field_w, int? radius_h, int? radius_w, bool sampled_h, bool sampled_w"
)

_sample_taps = define(f"_sample_taps(Tensor input, {_SAMPLING}, int rows) -> Tensor")
_spread_taps = define(
    f"_spread_taps(Tensor(a!) grad_input, Tensor grad_columns, Tensor input, {_SAMPLING}, "
    "bool accumulate, bool needs_field) -> Tensor"
)
_fold_weight = define(f"_fold_weight(Tensor weight, {_FOLDING}, bool channels_last) -> Tensor")
_unfold_weight = define(f"_unfold_weight(Tensor grad_folded, Tensor weight, {_FOLDING}) -> Tensor")
_convolution_backward = torch.ops.aten.convolution_backward.default
_LAST = torch.channels_last


class _Chunk(NamedTuple):
    """A part of the call whose columns are made at once."""

    images: slice
    rows: slice  # Of the output.
    first_column_row: int
    column_rows: int
    padding_h: int


def _folding(plan: Plan, settings: Settings) -> tuple[Any, ...]:
    y, x = plan
    return *(settings.fixed_field or (1.0, 1.0)), y.radius, x.radius, y.sampled, x.sampled


def _sampling(plan: Plan, settings: Settings) -> tuple[Any, ...]:
    y, x = plan
    taps = y.sampled_taps, x.sampled_taps
    return *settings[:3], *taps, y.sampling_stride, x.sampling_stride, settings.groups


def _cudnn_arguments(plan: Plan, padding_h: int, groups: int) -> tuple[Any, ...]:
    y, x = plan
    stride, padding = (y.stride, x.stride), (padding_h, x.padding)
    return stride, padding, (y.dilation, x.dilation), False, (0, 0), groups


def _chunks(plan: Plan, input: Tensor) -> list[_Chunk]:
    return _split(plan, input.shape, limits.MAX_COLUMN_BYTES // input.element_size())


@functools.lru_cache(maxsize=1024)
def _split(plan: Plan, shape: torch.Size, max_elements: int) -> list[_Chunk]:
    """Whole images if their columns fit the bound, else bands of rows."""
    (batch, channels, height, width), (y, x) = shape, plan
    rows = -(-height // y.sampling_stride)
    fitting = max_elements // (-(-width // x.sampling_stride) * plan.sampled_taps * channels)
    if fitting >= rows:
        return [
            _Chunk(images, slice(None), first_column_row=0, column_rows=rows, padding_h=y.padding)
            for images in _parts(batch, fitting // rows)
        ]
    return [
        _Chunk(
            image,
            band,
            first_column_row=band.start * y.stride - y.padding,
            column_rows=(band.stop - band.start - 1) * y.stride + 2 * y.padding + 1,
            padding_h=0,
        )
        for image in _parts(batch, 1)
        for band in _parts(-(-rows // y.stride), max((fitting - 2 * y.padding) // y.stride, 1))
    ]


def _parts(total: int, most: int) -> Iterator[slice]:
    count = -(-total // most)
    return (slice(total * part // count, total * (part + 1) // count) for part in range(count))


def forward(
    plan: Plan, input: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
) -> Tensor:
    layout = format_of(input)
    folded = _fold_weight(weight, *_folding(plan, settings), plan.samples or layout == _LAST)

    def multiply(source: Tensor, padding_h: int) -> Tensor:
        arguments = _cudnn_arguments(plan, padding_h, settings.groups)
        device_type = source.device.type
        if source.dtype == torch.get_autocast_dtype(device_type):  # Leaving autocast is slow.
            return torch.convolution(source, folded, bias, *arguments)
        with without_autocast(device_type):
            return torch.convolution(source, folded, bias, *arguments)

    if not plan.samples:
        return in_layout(multiply(input, plan.y.padding), layout)

    def convolve(images: Tensor, chunk: _Chunk) -> Tensor:
        rows = chunk.first_column_row, chunk.column_rows
        return multiply(_sample_taps(images, *_sampling(plan, settings), *rows), chunk.padding_h)

    source, chunks = in_layout(input, _LAST), _chunks(plan, input)
    if len(chunks) == 1:
        return in_layout(convolve(source, chunks[0]), layout)
    output = empty_map(input, settings.output_shape(input, weight))
    for chunk in chunks:
        copy_into(output[chunk.images, :, chunk.rows], convolve(source[chunk.images], chunk))
    return output


def backward(
    plan: Plan, grad: Tensor, input: Tensor, weight: Tensor, settings: Settings, *needed: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of input, weight and field. Those that are not `needed` are None."""
    needs_input, needs_weight, needs_field = needed
    folding, channels_last = _folding(plan, settings), plan.samples or is_channels_last(input)
    if needs_input or needs_field:
        folded = _fold_weight(weight, *folding, channels_last)
    else:
        shape = weight.shape[0], weight.shape[1] * plan.sampled_taps, plan.y.width, plan.x.width
        folded = _stand_in(weight, shape, channels_last)
    if plan.samples:
        tensors = in_layout(grad, _LAST), in_layout(input, _LAST), folded
        grad_input, grad_folded, grad_field = _through_columns(plan, *tensors, settings, *needed)
    else:
        arguments = _cudnn_arguments(plan, plan.y.padding, settings.groups)
        grad_input, grad_folded, grad_field = _convolution_backward(
            grad, input, folded, None, *arguments, (needs_input, needs_weight, False)
        )
    return (
        in_layout(grad_input, format_of(input)) if needs_input else None,
        _unfold_weight(grad_folded, weight, *folding).to(weight.dtype) if needs_weight else None,
        grad_field if needs_field else None,
    )


def _stand_in(like: Tensor, shape: tuple[int, ...], channels_last: bool) -> Tensor:
    """For an argument of cuDNN's backward pass of which it reads only the shape."""
    layout = _LAST if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _through_columns(
    plan: Plan, grad: Tensor, input: Tensor, folded: Tensor, settings: Settings, *needed: bool
) -> tuple[Tensor, Any, Tensor | None]:
    """The columns are sampled again, not saved: they are several times the input's size."""
    needs_input, needs_weight, needs_field = needed
    spreads, sampling = needs_input or needs_field, _sampling(plan, settings)
    grad_input = torch.empty_like(input, memory_format=_LAST) if spreads else input
    grad_folded = grad_field = None
    chunks = _chunks(plan, input)
    for chunk in chunks:
        images, grad_images, grad_rows = input, grad_input, grad
        if len(chunks) > 1:  # Slicing takes as long as a launch.
            images, grad_images = input[chunk.images], grad_input[chunk.images]
            grad_rows = grad[chunk.images, :, chunk.rows]
        if needs_weight:
            columns = _sample_taps(images, *sampling, chunk.first_column_row, chunk.column_rows)
        else:
            batch, channels, _, width = images.shape
            sides = chunk.column_rows, -(-width // plan.x.sampling_stride)
            columns = _stand_in(input, (batch, channels * plan.sampled_taps, *sides), True)
        arguments = _cudnn_arguments(plan, chunk.padding_h, settings.groups)
        columns, part, _ = _convolution_backward(
            grad_rows, columns, folded, None, *arguments, (spreads, needs_weight, False)
        )
        grad_folded = _add(grad_folded, part) if needs_weight else None
        if spreads:  # `columns` is now their gradient.
            flags = bool(chunk.rows.start), needs_field
            part = _spread_taps(
                grad_images, columns, images, *sampling, chunk.first_column_row, *flags
            )
            grad_field = _add(grad_field, part)
        del columns
    return grad_input, grad_folded, grad_field


def _add(total: Tensor | None, part: Tensor) -> Tensor:
    """Sums over chunks in at least float32."""
    if total is None:
        return part
    return total.to(torch.promote_types(part.dtype, torch.float32)).add_(part)
