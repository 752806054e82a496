"""Training batches. Each depends only on the seed and its place in the run, as resuming needs."""

import contextlib
import functools
import itertools
import math
import queue
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from detectors.data.augment import Picture, augment
from detectors.data.geometry import as_images, resize_long_side
from detectors.data.images import AUTOMATIC, Rendering, read_picture
from detectors.data.picture_cache import PictureCache
from detectors.data.record import Kind, Sample
from detectors.recipes import Augmentation
from detectors.support.processes import in_own_process, shared_zeros
from detectors.support.threads import map_in_threads

# How many more pictures are drawn for each mosaic. A batch's mosaics share them.
_FILLERS = 3


class Batch(NamedTuple):
    pixels: Tensor  # (N, H, W, 3) bytes.
    boxes: Tensor  # Those of all its pictures, in order.
    labels: Tensor
    counts: list[int]  # How many boxes each picture has.

    def on(self, device: torch.device) -> tuple[Tensor, list[dict[str, Tensor]]]:
        """A model's images and targets."""
        pixels, boxes, labels = (tensor.to(device, non_blocking=True) for tensor in self[:3])
        parts = zip(boxes.split(self.counts), labels.split(self.counts), strict=True)
        return as_images(pixels, device), [{"boxes": part[0], "labels": part[1]} for part in parts]


class _Job(NamedTuple):
    epoch: int
    step: int  # Within the epoch.
    indexes: list[int]
    mosaic: bool


_Targets = tuple[np.ndarray, np.ndarray, list[int]]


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
    cache_bytes: int = 0  # The most memory that decoded pictures may keep.
    pinned: bool = False

    def __len__(self) -> int:
        """Batches in an epoch."""
        return math.ceil(len(self.samples) / self.batch_size)

    @contextlib.contextmanager
    def stream(
        self, first_epoch: int, wants_mosaic: Callable[[int], bool]
    ) -> Iterator[Iterator[Batch]]:
        """This process's part of each batch, epoch after epoch without end.

        `wants_mosaic` is asked a little ahead, with the number of batches before this one.
        """
        cv2.setNumThreads(0)  # The workers are parallel already, and OpenCV's threads do not fork.
        workers, side = max(self.workers, 1), self.image_size
        # Twice the room, since two workers may both keep a picture.
        room = 2 * sum(3 * one.width * one.height for one in self.samples)
        cache = PictureCache(len(self.samples), min(room, self.cache_bytes), workers)
        own_share = len(range(self.rank, self.batch_size, self.processes))
        idle: queue.SimpleQueue[tuple[np.ndarray, Callable[[_Job], _Targets]]] = queue.SimpleQueue()

        def fetch(job: _Job) -> Batch:
            worker = canvas, draw = idle.get()
            try:
                boxes, labels, counts = draw(job)
                return Batch(self._copy(canvas), self._copy(boxes), self._copy(labels), counts)
            finally:
                idle.put(worker)

        with contextlib.ExitStack() as stack:
            for number in range(workers):
                canvas = shared_zeros((own_share, side, side, 3))
                draw = functools.partial(self._draw, canvas, cache, number)
                idle.put(
                    (canvas, stack.enter_context(in_own_process(draw)) if self.workers else draw)
                )
            # These threads only wait for a worker, and copy what it drew.
            jobs = self._jobs(first_epoch, wants_mosaic)
            with contextlib.closing(map_in_threads(fetch, jobs, self.workers)) as batches:
                yield batches

    def _jobs(self, first_epoch: int, wants_mosaic: Callable[[int], bool]) -> Iterator[_Job]:
        for epoch in itertools.count(first_epoch):
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.samples))
            # The last batch is filled up from the epoch's start.
            rows = np.resize(order, (len(self), self.batch_size))[:, self.rank :: self.processes]
            for step, row in enumerate(rows):
                yield _Job(epoch, step, row.tolist(), wants_mosaic(epoch * len(self) + step))

    def _copy(self, array: np.ndarray) -> Tensor:
        source = torch.from_numpy(array)
        tensor = torch.empty(source.shape, dtype=source.dtype, pin_memory=self.pinned)
        tensor.numpy()[:] = array  # torch's own copy would take the training loop's threads.
        return tensor

    def _draw(self, canvas: np.ndarray, cache: PictureCache, worker: int, job: _Job) -> _Targets:
        random = np.random.default_rng([self.seed, job.epoch, job.step + 1, self.rank])
        drawn = random.integers(len(self.samples), size=_FILLERS * len(job.indexes) * job.mosaic)
        pictures = [self._picture(index, cache, worker) for index in job.indexes]
        fillers = [self._picture(index, cache, worker) for index in drawn]
        squares = augment(pictures, fillers, canvas, self.augmentation, random)
        _, boxes, labels = zip(*squares, strict=True)
        return np.concatenate(boxes), np.concatenate(labels), [len(one) for one in labels]

    def _picture(self, index: int, cache: PictureCache, worker: int) -> Picture:
        sample = self.samples[index]
        if (pixels := cache.get(index)) is None:
            needed = round(self.image_size * self.augmentation.zoom)
            pixels = read_picture(sample.path, self.rendering, needed)
            # A batch holds dozens of pictures, so large ones must not stay large.
            if max(pixels.shape) > 2 * needed:
                pixels = resize_long_side(pixels, needed)
            cache.offer(index, pixels, worker)
        scale = (pixels.shape[1] / sample.width, pixels.shape[0] / sample.height) * 2
        kept = sample.kinds != Kind.CROWD
        return Picture(pixels, sample.boxes[kept] * scale, sample.labels[kept])
