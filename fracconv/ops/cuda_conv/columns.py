"""Our kernels interpolate, and cuDNN sums the channels on tensor cores.

A narrow axis is folded into the weight. A wide one is sampled into columns, which hold each tap as
further channels, so that the products cost the same at any field. Going through
torch's convolution makes TF32 and determinism follow torch.backends.cudnn.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fracconv.layout import empty_map, format_of, is_channels_last
from fracconv.ops.conv_schema import FIELD, STRIDE_AND_GROUPS, Settings
from fracconv.ops.cuda_conv import plan
from fracconv.ops.cuda_conv.copies import copy_into, in_layout
from fracconv.ops.cuda_conv.plan import Plan, plan_for
from fracconv.ops.library import define

_SAMPLING = f"{FIELD}, int taps_h, int taps_w, {STRIDE_AND_GROUPS}, int first_row"
_FOLDING = "float field_h, float field_w, int radius_h, int radius_w"

_sample_taps = define(f"_sample_taps(Tensor input, {_SAMPLING}, int rows) -> Tensor")
_spread_taps = define(
    f"_spread_taps(Tensor(a!) grad_input, Tensor grad_columns, Tensor input, {_SAMPLING}, "
    "bool accumulate, bool needs_field) -> Tensor"
)
_fold_weight = define(f"_fold_weight(Tensor weight, {_FOLDING}, bool channels_last) -> Tensor")
_unfold_weight = define(f"_unfold_weight(Tensor grad_folded, Tensor weight, {_FOLDING}) -> Tensor")
_convolution_backward = torch.ops.aten.convolution_backward.default


class _Chunk(NamedTuple):
    images: slice
    rows: slice  # Of the output.
    first_column_row: int
    column_rows: int
    padding_h: int


class _Route:
    """One convolution's plan, in the terms that the steps take."""

    def __init__(self, input: Tensor, weight: Tensor, settings: Settings) -> None:
        fixed = settings.fixed_field
        self.plan: Plan = plan_for(
            input.shape, weight.shape, fixed, settings.stride, settings.groups
        )
        y, x = self.plan
        self.settings = settings
        self.folding = (*(fixed or (1.0, 1.0)), y.radius, x.radius)
        self.sampling = (
            *settings[:3],
            y.sampled_taps,
            x.sampled_taps,
            y.sampling_stride,
            x.sampling_stride,
            settings.groups,
        )

    def library_arguments(self, padding_h: int) -> tuple[Any, ...]:
        y, x = self.plan
        return (
            (y.stride, x.stride),
            (padding_h, x.padding),
            (y.dilation, x.dilation),
            False,
            (0, 0),
            self.settings.groups,
        )

    def chunks(self, input: Tensor) -> list[_Chunk]:
        """Whole images if their columns fit the bound, else bands of rows."""
        (batch, channels, height, width), (y, x) = input.shape, self.plan
        rows = -(-height // y.sampling_stride)
        row_bytes = (
            -(-width // x.sampling_stride) * self.plan.taps * channels * input.element_size()
        )
        fitting = plan.MAX_COLUMN_BYTES // row_bytes
        if fitting >= rows:
            return [
                _Chunk(images, slice(None), 0, rows, y.padding)
                for images in _parts(batch, fitting // rows)
            ]
        return [
            _Chunk(
                image,
                band,
                band.start * y.stride - y.padding,
                (band.stop - band.start - 1) * y.stride + 2 * y.padding + 1,
                0,
            )
            for image in _parts(batch, 1)
            for band in _parts(-(-rows // y.stride), max((fitting - 2 * y.padding) // y.stride, 1))
        ]

    def columns(self, images: Tensor, chunk: _Chunk) -> Tensor:
        columns: Tensor = _sample_taps(
            images, *self.sampling, chunk.first_column_row, chunk.column_rows
        )
        return columns


def _parts(total: int, most: int) -> Iterator[slice]:
    count = -(-total // most)
    return (slice(total * part // count, total * (part + 1) // count) for part in range(count))


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Tensor:
    layout, last = format_of(input), torch.channels_last
    route = _Route(input, weight, settings)
    folded = _fold_weight(weight, *route.folding, route.plan.samples or layout == last)
    with torch._C._DisableAutocast():
        if not route.plan.samples:
            arguments = route.library_arguments(route.plan.y.padding)
            return in_layout(torch.convolution(input, folded, bias, *arguments), layout)

        def convolve(images: Tensor, chunk: _Chunk) -> Tensor:
            arguments = route.library_arguments(chunk.padding_h)
            return torch.convolution(route.columns(images, chunk), folded, bias, *arguments)

        source, chunks = in_layout(input, last), route.chunks(input)
        if len(chunks) == 1:
            return in_layout(convolve(source, chunks[0]), layout)
        output = empty_map(input, settings.output_shape(input, weight))
        for chunk in chunks:
            copy_into(output[chunk.images, :, chunk.rows], convolve(source[chunk.images], chunk))
        return output


def backward(
    grad: Tensor, input: Tensor, weight: Tensor, settings: Settings, *needed: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    route = _Route(input, weight, settings)
    needs_input, needs_weight, needs_field = needed
    channels_last = route.plan.samples or is_channels_last(input)
    if needs_input or needs_field:
        folded = _fold_weight(weight, *route.folding, channels_last)
    else:  # Only its shape is read.
        y, x = route.plan
        shape = weight.shape[0], weight.shape[1] * route.plan.taps, y.width, x.width
        layout = torch.channels_last if channels_last else torch.contiguous_format
        folded = torch.empty(shape, dtype=weight.dtype, device=weight.device, memory_format=layout)
    if route.plan.samples:
        grad, input = in_layout(grad, torch.channels_last), in_layout(input, torch.channels_last)
        grad_input, grad_folded, grad_field = _through_columns(route, grad, input, folded, *needed)
    else:
        arguments = (
            *route.library_arguments(route.plan.y.padding),
            (needs_input, needs_weight, False),
        )
        (grad_input, grad_folded, _), grad_field = (
            _convolution_backward(grad, input, folded, None, *arguments),
            None,
        )
    grad_weight = (
        _unfold_weight(grad_folded, weight, *route.folding).to(weight.dtype)
        if needs_weight
        else None
    )
    return grad_input, grad_weight, grad_field


def _through_columns(
    route: _Route,
    grad: Tensor,
    input: Tensor,
    folded: Tensor,
    needs_input: bool,
    needs_weight: bool,
    needs_field: bool,
) -> tuple[Tensor, Any, Tensor | None]:
    """The columns are sampled again, not saved: they are several times the input's size."""
    spreads = needs_input or needs_field
    grad_input = torch.empty_like(input, memory_format=torch.channels_last)
    grad_folded = grad_field = None
    for chunk in route.chunks(input):
        images = input[chunk.images]
        grad_columns, part, _ = _convolution_backward(
            grad[chunk.images, :, chunk.rows],
            route.columns(images, chunk),
            folded,
            None,
            *route.library_arguments(chunk.padding_h),
            (spreads, needs_weight, False),
        )
        grad_folded = _add(grad_folded, part) if needs_weight else None
        if spreads:
            part = _spread_taps(
                grad_input[chunk.images],
                grad_columns,
                images,
                *route.sampling,
                chunk.first_column_row,
                bool(chunk.rows.start),
                needs_field,
            )
            grad_field = _add(grad_field, part)
        del grad_columns
    return grad_input, grad_folded, grad_field


def _add(total: Tensor | None, part: Tensor) -> Tensor:
    """Sums over chunks in at least float32."""
    return (
        part
        if total is None
        else total.to(torch.promote_types(part.dtype, torch.float32)).add_(part)
    )
