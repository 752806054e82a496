"""The heart of Muon: makes many matrices of many shapes nearly orthogonal, in few calls."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from detectors.support.hardware import has_bfloat16
from detectors.support.torch_internals import copy_each

# A matrix is treated in bands of up to this many rows: the cost falls with the band's height, and
# training is as good.
_MAX_BAND = 64
# Bands are padded with zeros, which changes no result, to one of this many widths. Each width
# costs ten more calls, and saves work on padding.
_WIDTHS = 3
# Jordan et al.'s Newton-Schulz iteration: X becomes (a + b G + c G^2) X, where G = X X^T.
_A, _B, _C = 3.4445, -4.775, 2.0315
_ITERATIONS = 5


class Orthogonaliser:
    """Each call moves the singular values of every band near its gain, in place.

    Args:
        stacks: Tensors of (count, rows, columns).
        gains: One for each stack.
    """

    def __init__(self, stacks: Sequence[Tensor], gains: Sequence[float]) -> None:
        bands = [_split_into_bands(stack) for stack in stacks]
        device, height = bands[0].device, max(one.shape[2] for one in bands)
        dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
        widths = _cheapest_widths(bands)

        self.bands: list[Tensor] = []
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        band_gains: list[float] = []
        # For each width, two buffers that take turns as an iteration's X and its result.
        buffers = []
        for narrower, width in itertools.pairwise([0, *widths]):
            members = [i for i, one in enumerate(bands) if narrower < one.shape[3] <= width]
            counts = [bands[i].shape[:2].numel() for i in members]
            buffers.append(torch.zeros(2, sum(counts), height, width, dtype=dtype, device=device))
            for i, count, padded in zip(members, counts, buffers[-1].split(counts, 1), strict=True):
                rows, columns = bands[i].shape[2:]
                places = padded[..., :rows, :columns].unflatten(1, bands[i].shape[:2])
                self.bands.append(bands[i])
                self.inputs.append(places[0])
                self.outputs.append(places[_ITERATIONS % 2])
                band_gains += [gains[i]] * count

        # Every view is made here, once, since making one is a call too.
        self.gains = torch.tensor(band_gains, device=device)[:, None, None]
        self.grams, self.factors = buffers[0].new_empty(2, len(band_gains), height, height)
        self.gram_diagonals = self.grams.diagonal(0, 1, 2)[..., None]
        self.factor_diagonals = self.factors.diagonal(0, 1, 2)
        counts = [buffer.shape[1] for buffer in buffers]
        self.by_width = [
            (buffer.unbind(), buffer.mT.unbind(), gram, factor)
            for buffer, gram, factor in zip(
                buffers, self.grams.split(counts), self.factors.split(counts), strict=True
            )
        ]

    def __call__(self) -> None:
        copy_each(self.inputs, self.bands)
        for iteration in range(_ITERATIONS):
            now = iteration % 2
            for x, x_transposed, gram, _ in self.by_width:
                torch.bmm(x[now], x_transposed[now], out=gram)
            if iteration == 0:
                # X must start with a norm of 1. It is cheaper to scale the small G and the factor.
                squared_norms = self.gram_diagonals.sum(1, True, dtype=torch.float32)
                self.grams.div_(squared_norms.clamp_(min=1e-24))
            torch.baddbmm(self.grams, self.grams, self.grams, beta=_B, alpha=_C, out=self.factors)
            self.factor_diagonals.add_(_A)
            if iteration == 0:
                self.factors.mul_(squared_norms.rsqrt_())
            if iteration == _ITERATIONS - 1:
                self.factors.mul_(self.gains)
            for x, _, _, factor in self.by_width:
                torch.bmm(factor, x[now], out=x[1 - now])
        copy_each(self.bands, self.outputs)


def _split_into_bands(stack: Tensor) -> Tensor:
    """A view of (count, bands, rows, columns). A tall matrix is turned on its side first."""
    wide = stack.mT if stack.shape[1] > stack.shape[2] else stack
    rows = next(rows for rows in range(_MAX_BAND, 0, -1) if wide.shape[1] % rows == 0)
    return wide.unflatten(1, (-1, rows))  # type: ignore[no-any-return]


def _cheapest_widths(bands: Sequence[Tensor]) -> tuple[int, ...]:
    *narrower, widest = sorted({one.shape[3] for one in bands})

    def padded_size(widths: tuple[int, ...]) -> int:
        return sum(
            one.shape[:2].numel() * min(width for width in widths if width >= one.shape[3])
            for one in bands
        )

    choices = itertools.combinations(narrower, min(_WIDTHS - 1, len(narrower)))
    return min(((*choice, widest) for choice in choices), key=padded_size)
