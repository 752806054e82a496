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
from detectors.data.windows import Window, cut_windows
from detectors.recipes import Augmentation
from detectors.support.processes import in_own_process, shared_zeros
from detectors.support.threads import map_in_threads

# How many more pictures are drawn for each mosaic. A batch's mosaics share them.
_FILLERS = 3
# In a larger data set they are drawn from this many pictures, the latest in the training order. So
# a cache of about that size is enough to decode each file once an epoch.
_POOL = 1024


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
    # Both are rows of (a picture's slot in the cache, its index in the data set).
    own: np.ndarray
    pool: np.ndarray | None  # What fillers are drawn from, if there are to be mosaics.


_Targets = tuple[np.ndarray, np.ndarray, list[int]]
_Reader = Callable[[int, int], np.ndarray]  # From a row of a job to its pixels.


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
    cache_bytes: int = 0  # The most memory that decoded pictures may keep. It changes no batch.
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
        share, side = len(range(self.rank, self.batch_size, self.processes)), self.image_size
        ahead = self.workers + min(self.workers, 4)
        # A slot comes round again only when no batch that is under way can want its picture.
        ring = max(_POOL, share) + ahead * share
        idle: queue.SimpleQueue[tuple[np.ndarray, Callable[[_Job], _Targets]]] = queue.SimpleQueue()

        def fetch(job: _Job) -> Batch:
            worker = canvas, draw = idle.get()
            try:
                boxes, labels, counts = draw(job)
                return Batch(self._copy(canvas), self._copy(boxes), self._copy(labels), counts)
            finally:
                idle.put(worker)

        with contextlib.ExitStack() as stack:
            if windows := [one for one in self.samples if isinstance(one, Window)]:
                squares, keeps_all = stack.enter_context(cut_windows(windows, self.rendering)), True
                read: _Reader = lambda _, index: np.asarray(squares[index])  # noqa: E731
            else:
                slot_bytes = max(map(self._most_bytes, self.samples))
                slots = self.cache_bytes // slot_bytes
                keeps_all = len(self.samples) <= max(slots, ring)
                slots = min(slots, len(self.samples) if keeps_all else ring)
                read = functools.partial(self._read, PictureCache(slots, slot_bytes))
            for _ in range(max(self.workers, 1)):
                canvas = shared_zeros((share, side, side, 3))
                draw = functools.partial(self._draw, canvas, read)
                call = stack.enter_context(in_own_process(draw)) if self.workers else draw
                idle.put((canvas, call))
            # These threads only wait for a worker, and copy what it drew.
            jobs = self._jobs(first_epoch, wants_mosaic, None if keeps_all else ring)
            with contextlib.closing(map_in_threads(fetch, jobs, self.workers, ahead)) as batches:
                yield batches

    def _order(self, epoch: int) -> np.ndarray:
        """This process's pictures. The last batch is filled up from the epoch's start."""
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.samples))
        rows = np.resize(order, (len(self), self.batch_size))
        return rows[:, self.rank :: self.processes].ravel()

    def _jobs(
        self, first_epoch: int, wants_mosaic: Callable[[int], bool], ring: int | None
    ) -> Iterator[_Job]:
        """A picture's slot is its index, or with `ring` its place in the run, modulo that."""
        everything = np.arange(len(self.samples)).repeat(2).reshape(-1, 2)
        for epoch in itertools.count(first_epoch):
            order = self._order(epoch)
            share, before = len(order) // len(self), self._order(max(epoch - 1, 0))[-_POOL:]
            indexes = np.concatenate([before, order])
            places = epoch * len(order) + np.arange(-len(before), len(order))
            rows = np.column_stack([places % ring if ring else indexes, indexes])
            for step in range(len(self)):
                so_far = rows[: len(before) + (step + 1) * share]
                pool = everything if len(self.samples) <= _POOL else so_far[-_POOL:]
                mosaic = wants_mosaic(epoch * len(self) + step)
                yield _Job(epoch, step, so_far[-share:], pool if mosaic else None)

    def _copy(self, array: np.ndarray) -> Tensor:
        source = torch.from_numpy(array)
        tensor = torch.empty(source.shape, dtype=source.dtype, pin_memory=self.pinned)
        tensor.numpy()[:] = array  # torch's own copy would take the training loop's threads.
        return tensor

    def _draw(self, canvas: np.ndarray, read: _Reader, job: _Job) -> _Targets:
        random = np.random.default_rng([self.seed, job.epoch, job.step + 1, self.rank])
        pictures, fillers = [self._picture(read, *row) for row in job.own], []
        if job.pool is not None:
            drawn = random.choice(job.pool, _FILLERS * len(pictures))
            fillers = [self._picture(read, *row) for row in drawn]
        squares = augment(pictures, fillers, canvas, self.augmentation, random)
        _, boxes, labels = zip(*squares, strict=True)
        return np.concatenate(boxes), np.concatenate(labels), [len(one) for one in labels]

    def _needed_side(self) -> int:
        """A picture's long side at the greatest zoom. One over twice as large is shrunk to it."""
        return round(self.image_size * self.augmentation.zoom)

    def _most_bytes(self, sample: Sample) -> int:
        scale = min(2 * self._needed_side() / max(sample.width, sample.height), 1)
        return 3 * math.ceil(sample.width * scale) * math.ceil(sample.height * scale)

    def _read(self, cache: PictureCache, slot: int, index: int) -> np.ndarray:
        if (pixels := cache.get(slot, index)) is None:
            pixels = read_picture(self.samples[index].path, self.rendering, self._needed_side())
            if max(pixels.shape) > 2 * self._needed_side():
                pixels = resize_long_side(pixels, self._needed_side())
            cache.offer(slot, index, pixels)
        return pixels

    def _picture(self, read: _Reader, slot: int, index: int) -> Picture:
        sample, pixels = self.samples[index], read(slot, index)
        scale = (pixels.shape[1] / sample.width, pixels.shape[0] / sample.height) * 2
        kept = sample.kinds != Kind.CROWD
        return Picture(pixels, sample.boxes[kept] * scale, sample.labels[kept])
