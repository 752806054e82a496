"""A map interpolated at each tap along one axis, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fracconv.backends import is_exporting, is_learning
from fracconv.checks import MAX_SIDE
from fracconv.layout import is_channels_last
from fracconv.taps import folded_radius, taps_of

# Up to this field, taps are slices of a padded copy. Beyond it they are gathered.
_MAX_SHIFTED_FIELD = 65


def tap_samples(
    x: Tensor, dim: int, taps: int, field: float | Tensor, known: float | None, stride: int
) -> list[Tensor]:
    """`known` is the value of `field`, if Python may know it."""
    if is_learning(x) or is_learning(field):
        x = x.to(torch.promote_types(x.dtype, torch.float32))  # Gradients are sums of many terms.
    if known is None or known > _MAX_SHIFTED_FIELD:
        return _gathered(x, dim, taps, field, stride)
    margin, size = folded_radius(taps, known, True), x.shape[dim]
    padded = F.pad(x, (margin, margin) if dim == 3 else (0, 0, margin, margin))

    def shifted(offset: int) -> Tensor:
        window = padded.narrow(dim, margin + offset, size) if offset else x
        return (
            window if stride == 1 else window[:, :, ::stride] if dim == 2 else window[..., ::stride]
        )

    growth = (field - known).to(x.dtype) if is_learning(field) else None
    samples = []
    for near, outward, fraction, rate in taps_of(taps, known):
        if growth is not None and outward:
            samples.append(shifted(near).lerp(shifted(near + outward), fraction + rate * growth))
        else:
            samples.append(
                shifted(near).lerp(shifted(near + outward), fraction) if fraction else shifted(near)
            )
    return samples


def _gathered(x: Tensor, dim: int, taps: int, field: float | Tensor, stride: int) -> list[Tensor]:
    size = x.shape[dim]
    steps = torch.arange(1 - taps, taps, 2, device=x.device)
    # In float64 where the device has it, which is exact wherever a tap lies on a pixel.
    precise = torch.float32 if x.device.type == "mps" else torch.float64
    field = field.to(precise) if isinstance(field, Tensor) else min(field, 1e30)
    reach, outward = steps.abs().to(precise) * (field - 1) / (2 * (taps - 1)), steps.sign()
    whole = reach.detach().floor()
    near = whole.nan_to_num().clamp(max=MAX_SIDE).long() * outward
    centres = torch.arange(0, size, stride, device=x.device)

    dtype = torch.promote_types(x.dtype, torch.float32)
    padded = F.pad(x.to(dtype), (1, 0) if dim == 3 else (0, 0, 1, 0))
    # index_select is quick only when whole rows of memory move.
    last = not is_exporting() and is_channels_last(x)
    padded, dim = (padded.permute(0, 2, 3, 1), dim - 1) if last else (padded, dim)

    def pixels_at(offsets: Tensor) -> Tensor:
        index = (offsets[:, None] + centres).flatten()
        return padded.index_select(dim, torch.where((index >= 0) & (index < size), index + 1, 0))

    fraction = ((reach - whole)[:, None] + torch.zeros_like(centres)).to(dtype)
    samples = pixels_at(near).lerp(
        pixels_at(near + outward), fraction.reshape(-1, *[1] * (3 - dim))
    )
    split = samples.reshape(*samples.shape[:dim], taps, centres.shape[0], *samples.shape[dim + 1 :])
    return [tap.permute(0, 3, 1, 2) if last else tap for tap in split.unbind(dim)]


def side_by_side(samples: list[Tensor], dim: int, channels_last: bool) -> Tensor:
    if not channels_last:
        return torch.stack(samples, dim + 1).flatten(dim, dim + 1)
    pixels = [sample.permute(0, 2, 3, 1) for sample in samples]
    return torch.stack(pixels, dim).flatten(dim - 1, dim).permute(0, 3, 1, 2)
