"""Decoded pictures, kept in memory that all workers share, for as long as there is room."""

import numpy as np

from detectors.support.processes import shared_zeros


class PictureCache:
    """Nothing is ever replaced, and each worker writes to a part of its own, so no lock is needed.

    With pictures drawn at random, keeping the first that came is as good as any other choice.
    """

    def __init__(self, pictures: int, size: int, workers: int) -> None:
        """`size` is in bytes, for all workers together."""
        self._bytes = shared_zeros((size,))
        self._shapes = shared_zeros((pictures, 3), np.int64)
        self._ends = shared_zeros((pictures,), np.int64)  # 0 until the picture is there.
        self._used = shared_zeros((workers,), np.int64)
        self._part = size // workers

    def get(self, index: int) -> np.ndarray | None:
        if not (end := self._ends[index]):
            return None
        height, width, bands = self._shapes[index].tolist()
        return self._bytes[end - height * width * bands : end].reshape(height, width, bands)

    def offer(self, index: int, pixels: np.ndarray, worker: int) -> None:
        if self._used[worker] + pixels.size <= self._part:
            self._used[worker] += pixels.size
            end = worker * self._part + self._used[worker]
            self._bytes[end - pixels.size : end] = pixels.ravel()
            self._shapes[index] = pixels.shape
            self._ends[index] = end  # Last, so that no reader sees half a picture.
