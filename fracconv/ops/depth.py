"""The third axis of a convolution: what each tap in depth sees, for the 2-D kernels to take."""

import torch
from torch import Tensor

from fracconv.backends import is_eager, is_learning
from fracconv.fallback.conv import describe_axes, growth_of
from fracconv.fallback.sampling import tap_samples
from fracconv.fallback.stacking import stacked_taps
from fracconv.taps import fold, taps_of


def seen_in_depth(
    input: Tensor, weight: Tensor, field: tuple[float, ...] | Tensor, stride: int, order: list[int]
) -> tuple[Tensor, Tensor]:
    """The maps that the taps see, as (N, D, taps, C, H, W), and the weight that goes with them.

    `order` is that of those six axes in memory.
    """
    depth = describe_axes(field, weight)[0]
    taps, side, known = depth.taps, depth.field, depth.known
    # Folding puts the taps on slices. It takes a pass over the weight, to save one over the input.
    worth_it = is_learning(side) or not is_eager(input) or 2 * weight.numel() < input.numel()
    if not depth.dilation and depth.pixels <= taps and (worth_it or taps == 1):
        folded = fold(weight.flatten(3), (known, None), growth_of(field))
        weight, taps = folded.reshape(*folded.shape[:3], *weight.shape[3:]), int(depth.pixels)
        side = known = float(taps)
    elif taps == 1:
        side = known = 1.0
    if known is not None and not is_learning(side) and is_eager(input):
        places = 0, 2, 3, 1, 4, 5  # Of our six axes, among (N, C, D, taps, H, W).
        maps = stacked_taps(input, 2, taps_of(taps, known), stride, [places[i] for i in order])
        return maps.permute(places), weight
    samples = tap_samples(input.flatten(3), 2, taps, side, known, stride)
    maps = torch.stack([sample.to(input.dtype).transpose(1, 2) for sample in samples], 2)
    maps = maps.reshape(*maps.shape[:4], *input.shape[3:]).permute(order).contiguous()
    return maps.permute([order.index(axis) for axis in range(6)]), weight
