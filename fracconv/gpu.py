"""Asking which route a convolution takes on a GPU, and forcing one."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fracconv.autocast import autocast_conv
from fracconv.backends import runs_natively
from fracconv.checks import FieldLike, IntPair, check_conv
from fracconv.ops import clusters as simam_clusters
from fracconv.ops.conv_schema import Settings
from fracconv.ops.cuda_conv import choice, fused, routes
from fracconv.ops.cuda_conv.choice import Route


class ConvRoutes(NamedTuple):
    """Each has a `name` and a `reason`. The field's gradient takes the weight's route."""

    output: Route
    grad_input: Route
    grad_weight: Route

    def __str__(self) -> str:
        lines = zip(self._fields, self, strict=True)
        return "\n".join(f"{result}: {route.label} ({route.reason})" for result, route in lines)


def conv_route(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    field: FieldLike,
    stride: IntPair = 1,
    groups: int = 1,
) -> ConvRoutes:
    """Which routes `frac_conv2d` takes with these arguments and the present settings, and why.

    Like a first call, it may run the self-checks, and the timings that `cudnn.benchmark` asks for.
    The gradients' routes are those of a backward pass that needs both the input's and the weight's,
    and the field's too if that requires grad.
    """
    input, weight, bias = autocast_conv(input, weight, bias)
    field, stride, groups = check_conv(input, weight, bias, field, stride, groups)
    only = None
    if not runs_natively(input):
        only = Route("reference", "the kernels are off or missing: see `python -m fracconv`")
    elif not fused.generation_of(input.device):
        only = Route("cpu", "the tensors are on the CPU")
    elif groups > 1 and weight.shape[1] == 1:
        only = routes.DEPTHWISE
    if only is not None:
        return ConvRoutes(only, only, only)

    tensor, sides = (field, (1.0, 1.0)) if isinstance(field, Tensor) else (None, field)
    settings = Settings(tensor, sides[0], sides[1], stride[0], stride[1], groups)
    needed = True, True, tensor is not None and tensor.requires_grad
    with torch.no_grad():
        input = input if input.dim() == 4 else input[None]
        output = routes.forward(input, weight, bias, *settings)
        return ConvRoutes(
            routes.forward_route(input, weight, bias, settings),
            *routes.backward_routes(output, input, weight, settings, needed),
        )


def _checked_route(name: str, conv: str | None) -> str | None:
    if conv is not None and conv not in choice.FORCIBLE:
        raise ValueError(f"{name} must be one of {list(choice.FORCIBLE)}, got {conv!r}")
    return conv


@contextlib.contextmanager
def force_gpu_route(conv: str | None = None, clusters: bool = True) -> Iterator[None]:
    """Overrides the choice of GPU kernels, in every thread: backward passes run in their own.

    Args:
        conv: "wgmma" or "mma" for that fused kernel wherever it can take the call, "cudnn" for no
            fused kernel, or None for the usual choice.
        clusters: False keeps SimAM from using clusters of blocks.
    """
    before, choice.forced = choice.forced, _checked_route("conv", conv)
    had_clusters = simam_clusters.want_clusters(clusters)
    try:
        yield
    finally:
        choice.forced = before
        simam_clusters.want_clusters(had_clusters)


def _read_environment() -> None:
    name = "FRACCONV_CONV_ROUTE"
    choice.forced = _checked_route(name, os.environ.get(name) or None)
    clusters = os.environ.get("FRACCONV_CLUSTERS") or "1"
    if clusters not in ("0", "1"):
        raise ValueError(f"FRACCONV_CLUSTERS must be 0 or 1, got {clusters!r}")
    simam_clusters.want_clusters(clusters == "1")


_read_environment()
