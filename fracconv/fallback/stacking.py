"""What each tap of a fixed field sees along one axis, written straight into place.

Padding, slicing and stacking take twice as long, and their gradients several times as long.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fracconv.taps import Tap


def stacked_taps(
    input: Tensor, dim: int, taps: Sequence[Tap], stride: int, order: Sequence[int]
) -> Tensor:
    """Replaces axis `dim` by (outputs, taps). `order` is that of the result's axes in memory.

    For eager calls only.
    """
    return _Stacked.apply(input, dim, taps, stride, order)  # type: ignore[no-any-return]


class _Share(NamedTuple):
    """Outputs from `first` to `end` take this much of the input at `offset` from their centre."""

    weight: float
    offset: int
    first: int
    end: int


def _shares(tap: Tap, size: int, stride: int) -> Iterator[_Share]:
    """The nearer one comes first, and its outputs include the farther one's."""
    for offset, weight in ((tap.near, 1 - tap.fraction), (tap.near + tap.outward, tap.fraction)):
        first, end = max(-(offset // stride), 0), -((max(offset, 0) - size) // stride)
        if weight and first < end:
            yield _Share(weight, offset, first, end)


def _inputs(tensor: Tensor, dim: int, stride: int, offset: int, first: int, end: int) -> Tensor:
    # Not by indexing, which batched gradients cannot do when it takes the whole axis.
    start, stop = first * stride + offset, (end - 1) * stride + offset + 1
    return torch.ops.aten.slice.Tensor(tensor, dim, start, stop, stride)  # type: ignore[no-any-return]


class _Stacked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, dim: int, taps: Sequence[Tap], stride: int, order: Sequence[int]
    ) -> Tensor:
        size = input.shape[dim]
        count = -(-size // stride)
        shape = *input.shape[:dim], count, len(taps), *input.shape[dim + 1 :]
        result = torch.empty_permuted(shape, [*order], dtype=input.dtype, device=input.device)
        ctx.shares = [list(_shares(tap, size, stride)) for tap in taps]
        ctx.input = input.shape, input.stride(), dim, stride
        for seen, shares in zip(result.unbind(dim + 1), ctx.shares, strict=True):
            if not shares:
                seen.zero_()
                continue
            near, far = shares[0], shares[-1]
            middle = seen.narrow(dim, far.first, far.end - far.first)
            nearer = _inputs(input, dim, stride, near.offset, far.first, far.end)
            if far is not near:
                torch.lerp(nearer, _inputs(input, dim, stride, *far[1:]), far.weight, out=middle)
            elif near.weight == 1:
                middle.copy_(nearer)
            else:
                torch.mul(nearer, near.weight, out=middle)
            for first, end in ((near.first, far.first), (far.end, near.end)):
                if first < end:
                    edge = _inputs(input, dim, stride, near.offset, first, end)
                    torch.mul(edge, near.weight, out=seen.narrow(dim, first, end - first))
            for first, end in ((0, near.first), (near.end, count)):
                if first < end:
                    seen.narrow(dim, first, end - first).zero_()
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shape, strides, dim, stride = ctx.input
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        dtype = torch.promote_types(grad.dtype, torch.float32)  # It is a sum of several terms.
        total = grad.new_zeros([shape[axis] for axis in order], dtype=dtype)
        total = total.permute([order.index(axis) for axis in range(len(shape))])
        for tap, shares in enumerate(ctx.shares):
            seen = grad.select(dim + 1, tap).to(dtype)
            for weight, offset, first, end in shares:
                target = _inputs(total, dim, stride, offset, first, end)
                target.add_(_inputs(seen, dim, 1, 0, first, end), alpha=weight)
        return total.to(grad.dtype), None, None, None, None
