"""A map interpolated at each tap along one axis, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fracconv.backends import is_exporting, is_learning
from fracconv.layout import is_channels_last
from fracconv.reference.conv import sample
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
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if is_exporting() or not is_channels_last(x):
        return list(sample(x, dim, taps, field, stride).unbind(dim))
    # Gathering is quick only when whole rows of memory move.
    samples = sample(x.permute(0, 2, 3, 1), dim - 1, taps, field, stride)
    return [tap.permute(0, 3, 1, 2) for tap in samples.unbind(dim - 1)]


def side_by_side(samples: list[Tensor], dim: int, channels_last: bool) -> Tensor:
    if not channels_last:
        return torch.stack(samples, dim + 1).flatten(dim, dim + 1)
    pixels = [tap.permute(0, 2, 3, 1) for tap in samples]
    return torch.stack(pixels, dim).flatten(dim - 1, dim).permute(0, 3, 1, 2)
