"""RoIAlign. On a CPU, torchvision's is slower, and takes a third of a training step."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from detectors.models.detector import is_traced

BINS, SAMPLES = 7, 2


class RegionPool(MultiScaleRoIAlign):  # type: ignore[misc]
    """On a CPU, a bin is a weighted sum of 16 rows of a table of all the pixels.

    `origin` is where the first cell's centre lies in the picture, along both axes.
    """

    origin = 0.0

    def __init__(self, levels: int, origin: float = 0.0) -> None:
        super().__init__(["0", "1", "2", "3"][:levels], BINS, SAMPLES)
        self.origin = origin

    def forward(self, maps: dict[str, Tensor], regions: list[Tensor], sizes: Any) -> Any:
        regions = [own - self.origin for own in regions]
        if (is_traced() and not self.training) or not regions[0].is_cpu:
            # RoIAlign would make this copy for each call, and its backward pass a slower one.
            return super().forward({k: one.contiguous() for k, one in maps.items()}, regions, sizes)
        levels = [maps[name] for name in self.featmap_names]
        shapes = torch.tensor([one.shape[2:] for one in levels])
        strides = sizes[0][0] // shapes[:, 0]
        level = LevelMapper(*strides[[0, -1]].log2().int().tolist())(regions)
        boxes, (height, width) = torch.cat(regions) / strides[level, None], shapes[level].T
        rows, row_weights = _taps(boxes[:, 1], boxes[:, 3], height)
        columns, column_weights = _taps(boxes[:, 0], boxes[:, 2], width)

        image = torch.repeat_interleave(torch.tensor([len(own) for own in regions]))
        counts = len(regions) * shapes.prod(1)
        first = (counts.cumsum(0) - counts)[level] + image * height * width
        rows = first[:, None, None] + rows * width[:, None, None]
        pixels = rows[:, :, None, :, None] + columns[:, None, :, None]
        weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None]
        table = torch.cat([one.permute(0, 2, 3, 1).flatten(0, 2) for one in levels])
        bags = -1, (2 * SAMPLES) ** 2
        pooled = nn.functional.embedding_bag(
            pixels.view(bags), table, mode="sum", per_sample_weights=weights.view(bags)
        )
        return pooled.unflatten(0, (-1, BINS, BINS)).permute(0, 3, 1, 2)


def _taps(low: Tensor, high: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """(regions, bins, 4): along one axis, the pixels that each bin averages, and their weights."""
    shares = (torch.arange(BINS * SAMPLES) + 0.5) / (BINS * SAMPLES)
    places, last = low[:, None] + shares * (high - low).clamp(min=1)[:, None], length[:, None] - 1
    inside = (places >= -1) & (places <= last + 1)
    places = places.nan_to_num().clamp(min=0).minimum(last)
    pixels = torch.stack([places.long(), (places.long() + 1).minimum(last)], 2)
    weights = torch.stack([1 - places.frac(), places.frac()], 2) * inside[..., None] / SAMPLES
    return pixels.view(-1, BINS, 2 * SAMPLES), weights.view(-1, BINS, 2 * SAMPLES)
