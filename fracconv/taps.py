"""Where the taps of a fixed field fall along one axis, and folding them onto pixels."""

import math

import torch
from torch import Tensor

# Past this many pixels a field is never folded or run as a dilation, so costs stop growing.
MAX_FOLDED_FIELD = 255


def tap_positions(taps: int, field: float | Tensor, device: torch.device) -> Tensor:
    """In float64 where the device has it, and exact wherever a tap lies on a pixel."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    steps = torch.arange(1 - taps, taps, 2, dtype=dtype, device=device)
    field = field.to(dtype) if isinstance(field, Tensor) else min(field, 1e30)
    return steps * (field - 1) / (2 * max(taps - 1, 1))


def folded_radius(taps: int, field: float) -> int:
    return math.ceil((field - 1) / 2) if taps > 1 else 0


def exact_dilation(taps: int, field: float) -> int | None:
    """The dilation of the ordinary convolution with the same taps, if there is one."""
    if taps == 1:
        return 1
    span = 2 * folded_radius(taps, field)
    return span // (taps - 1) if span > 0 and span == field - 1 and span % (taps - 1) == 0 else None


def fold(weight: Tensor, dim: int, field: float) -> Tensor:
    """Spreads the taps along `dim` (2 or 3) over the 2 radius + 1 pixels that they reach."""
    taps = int(weight.shape[dim])
    radius = folded_radius(taps, field)
    pixels = torch.arange(-radius, radius + 1, device=weight.device)
    tent = (1 - (tap_positions(taps, field, weight.device)[:, None] - pixels).abs()).clamp(min=0)
    tent = tent.to(torch.promote_types(weight.dtype, torch.float32))
    # Not a matrix product, which autocast or TF32 would round.
    return (weight.unsqueeze(dim + 1) * (tent[:, :, None] if dim == 2 else tent)).sum(dim)
