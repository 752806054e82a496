"""The standard form of a convolution as a layer that holds nothing but torch's own classes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fracconv.standard_form import Axis, Channels, convolve, is_single

CONVS: dict[int, Any] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
# Where a folded layer's state dict says what it was folded from. See `record_of`.
RECORD = "folded_from"
RECORD_KEYS = RECORD, f"record.{RECORD}"


def record_of(axes: Sequence[Axis]) -> Tensor:
    """A row of taps, form and field for each axis.

    The field is a float64's bits, since casts of a model or its state dict leave integers alone.
    """
    bits = torch.tensor([axis.field for axis in axes], dtype=torch.float64, device="cpu")
    rows = zip(axes, bits.view(torch.int64).tolist(), strict=True)
    return torch.tensor([[axis.taps, axis.form, field] for axis, field in rows], device="cpu")


def axes_of(record: Tensor, stride: Sequence[int]) -> list[Axis]:
    taps, forms, bits = record.cpu().unbind(1)
    fields = bits.clone().view(torch.float64)
    return [
        Axis(*row)
        for row in zip(taps.tolist(), fields.tolist(), stride, forms.tolist(), strict=True)
    ]


def standard_layer(
    weight: nn.Parameter,
    bias: nn.Parameter | None,
    axes: Sequence[Axis],
    channels: Channels,
    record: bool,
) -> nn.Module:
    """`weight` is packed. A layer of several convolutions always has a record."""
    if not is_single(axes):
        return _interpolating(weight, bias, axes, channels)
    conv: nn.Module = CONVS[len(axes)](
        channels.inputs,
        channels.outputs,
        *zip(
            *((axis.width, axis.stride, axis.padding, axis.dilation) for axis in axes), strict=True
        ),
        groups=channels.groups,
        bias=bias is not None,
        device="meta",
    )
    conv.weight = weight
    conv.register_parameter("bias", bias)
    if record:
        conv.register_buffer(RECORD, record_of(axes).to(weight.device))
    return conv


def _interpolating(
    weight: nn.Parameter, bias: nn.Parameter | None, axes: Sequence[Axis], channels: Channels
) -> fx.GraphModule:
    """It has one `weight` and one `bias`, so that a BatchNorm folds into it as into a Conv2d."""
    holder, graph = nn.Module(), fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def parameter(name: str, value: nn.Parameter) -> Any:
        holder.register_parameter(name, value)
        return fx.Proxy(graph.get_attr(name), tracer)

    mixers: dict[tuple[float, ...], Any] = {}

    def depthwise(kernel: list[float], shape: list[int]) -> Any:
        if tuple(kernel) not in mixers:
            value = nn.Parameter(weight.new_tensor(kernel), requires_grad=False)
            mixers[tuple(kernel)] = parameter(f"mixer_{len(mixers)}", value)
        return mixers[tuple(kernel)].reshape([1, *shape[1:]]).expand(shape)

    # A copy of a GraphModule keeps only what its graph uses, so the graph calls this module.
    holder.record = nn.Identity()
    holder.record.register_buffer(RECORD, record_of(axes).to(weight.device))
    input = fx.Proxy(graph.call_module("record", (graph.placeholder("input"),)), tracer)
    if bias is None:
        bias = nn.Parameter(weight.new_zeros(weight.shape[0]), requires_grad=False)
    tensors = input, parameter("weight", weight), parameter("bias", bias)
    graph.output(convolve(*tensors, axes, channels, depthwise).node)
    return fx.GraphModule(holder, graph, f"InterpolatedConv{len(axes)}d")
