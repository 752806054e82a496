"""The third axis of a convolution: what each tap in depth sees, for the 2-D kernels to take."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fracconv.backends import is_eager, is_learning
from fracconv.fallback.conv import describe_axes, growth_of
from fracconv.fallback.sampling import tap_samples
from fracconv.taps import Tap, fold, taps_of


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
        return _Stacked.apply(input, taps_of(taps, known), stride, order), weight
    samples = tap_samples(input.flatten(3), 2, taps, side, known, stride)
    maps = torch.stack([sample.to(input.dtype).transpose(1, 2) for sample in samples], 2)
    maps = maps.reshape(*maps.shape[:4], *input.shape[3:]).permute(order).contiguous()
    return maps.permute([order.index(axis) for axis in range(6)]), weight


def _shares(tap: Tap, depth: int, stride: int) -> Iterator[tuple[float, slice, slice]]:
    """For each of the two slices that a tap mixes: its share, the outputs, and their inputs."""
    for offset, share in ((tap.near, 1 - tap.fraction), (tap.near + tap.outward, tap.fraction)):
        first, end = max(-(offset // stride), 0), -((max(offset, 0) - depth) // stride)
        if share and first < end:
            inputs = slice(first * stride + offset, (end - 1) * stride + offset + 1, stride)
            yield share, slice(first, end), inputs


class _Stacked(torch.autograd.Function):
    """Writes the maps straight into place. Padding, slicing and stacking take twice as long."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, taps: list[Tap], stride: int, order: list[int]) -> Tensor:
        batch, channels, depth, *sides = input.shape
        shape = batch, -(-depth // stride), len(taps), channels, *sides
        maps = torch.empty_permuted(shape, order, dtype=input.dtype, device=input.device)
        ctx.shares = [list(_shares(tap, depth, stride)) for tap in taps]
        ctx.shape, ctx.order = input.shape, [0, 2, 3, 4, 1] if order[-1] == 3 else [0, 1, 2, 3, 4]
        slices = input.transpose(1, 2)
        for seen, shares in zip(maps.unbind(2), ctx.shares, strict=True):
            written = shares[0][1] if shares else slice(0, 0)
            seen[:, : written.start], seen[:, written.stop :] = 0, 0
            for share, outputs, inputs in shares[:1]:
                torch.mul(slices[:, inputs], share, out=seen[:, outputs])
            for share, outputs, inputs in shares[1:]:
                seen[:, outputs].add_(slices[:, inputs], alpha=share)
        return maps

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dtype = torch.promote_types(grad.dtype, torch.float32)  # It is a sum of several terms.
        total = grad.new_zeros([ctx.shape[axis] for axis in ctx.order], dtype=dtype)
        total = total.permute([ctx.order.index(axis) for axis in range(5)])
        for tap, shares in enumerate(ctx.shares):
            for share, outputs, inputs in shares:
                # Not by indexing, which batched gradients cannot do when it takes the whole axis.
                target = torch.ops.aten.slice(total, 2, inputs.start, inputs.stop, inputs.step)
                target.add_(grad[:, outputs, tap].transpose(1, 2), alpha=share)
        return total.to(grad.dtype), None, None, None
