"""Training batches. Each depends only on the seed and its place in the run, as resuming needs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from detectors.data.augment import Picture, augmented
from detectors.data.geometry import resize_long_side
from detectors.data.images import AUTOMATIC, Rendering, read_picture
from detectors.data.record import Kind, Sample
from detectors.recipes import Augmentation
from detectors.support.threads import map_in_threads

# How many more files are decoded for each mosaic. A batch's mosaics share them.
_FILLERS = 3


@dataclass(frozen=True)
class Batches:
    samples: Sequence[Sample]
    image_size: int
    batch_size: int  # Over all processes.
    augmentation: Augmentation
    seed: int
    workers: int = 0
    rank: int = 0
    processes: int = 1
    rendering: Rendering = AUTOMATIC

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.batch_size)

    def epoch(self, epoch: int, wants_mosaic: Callable[[int], bool]) -> Iterator[list[Picture]]:
        """This process's part of each batch. The last is filled up from the epoch's start."""
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.samples))
        rows = np.resize(order, (len(self), self.batch_size))[:, self.rank :: self.processes]

        def batch(job: tuple[int, bool]) -> list[Picture]:
            step, mosaic = job
            random = np.random.default_rng([self.seed, epoch, step + 1, self.rank])
            pictures = [self._picture(self.samples[index]) for index in rows[step]]
            drawn = random.integers(len(self.samples), size=_FILLERS * len(pictures) * mosaic)
            fillers = [self._picture(self.samples[index]) for index in drawn]
            return augmented(pictures, fillers, self.image_size, self.augmentation, random)

        return map_in_threads(
            batch, ((step, wants_mosaic(step)) for step in range(len(self))), self.workers
        )

    def _picture(self, sample: Sample) -> Picture:
        needed = round(self.image_size * self.augmentation.zoom)
        pixels = read_picture(sample.path, self.rendering, needed)
        # A batch holds dozens of pictures, so large ones must not stay large.
        if max(pixels.shape) > 2 * needed:
            pixels = resize_long_side(pixels, needed)
        scale = np.divide(pixels.shape[1::-1], (sample.width, sample.height))
        kept = sample.kinds != Kind.CROWD
        return Picture(pixels, sample.boxes[kept] * np.tile(scale, 2), sample.labels[kept])
