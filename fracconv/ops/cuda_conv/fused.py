"""The Hopper kernel that interpolates straight into the tensor cores, and when it is used."""

import functools

import torch
from torch import Tensor

from fracconv.ops.conv_schema import FIELD, Settings
from fracconv.ops.cuda_conv import plan
from fracconv.ops.cuda_conv.copies import in_layout
from fracconv.ops.library import define

_fused_conv = define(
    f"_fused_conv(Tensor input, Tensor weight, Tensor? bias, {FIELD}, bool transposed, "
    "bool channels_last) -> Tensor"
)


@functools.cache
def _hopper_multiprocessors(device: torch.device) -> int:
    """0 on any other GPU."""
    properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return properties.multi_processor_count if properties and properties.major == 9 else 0


def applies(source: Tensor, weight: Tensor, outputs: int, settings: Settings) -> bool:
    multiprocessors = _hopper_multiprocessors(source.device)
    if not multiprocessors or settings[3:] != (1, 1, 1) or weight.shape[2:] != (3, 3):
        return False
    if source.dtype == torch.float64 or (source.dtype == torch.float32 and not _tf32_allowed()):
        return False
    return plan.fused_kernel_fits(
        source.shape, outputs, source.element_size()
    ) and plan.fused_kernel_wins(source.shape, outputs, settings.fixed_field, multiprocessors)


def _tf32_allowed() -> bool:
    # Not cudnn.allow_tf32, which raises once a program has used both styles of setting it.
    precision: str = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return precision == "tf32"


def convolve(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: Settings,
    layout: torch.memory_format,
    transposed: bool = False,
) -> Tensor:
    channels_last = layout == torch.channels_last or source.shape[3] % 4 != 0
    source = in_layout(source, torch.channels_last)
    return in_layout(
        _fused_conv(source, weight, bias, *settings[:3], transposed, channels_last), layout
    )
