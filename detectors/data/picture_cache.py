"""Decoded pictures, in memory that all workers share."""

import math

import numpy as np

from detectors.support.processes import shared_zeros


class PictureCache:
    """Numbered slots for a picture each. One that is past the last never holds anything.

    There is no lock: callers must not want two different pictures in one slot at the same time.
    """

    def __init__(self, slots: int, slot_bytes: int) -> None:
        self._bytes = shared_zeros((slots, slot_bytes))
        self._shapes = shared_zeros((slots, 3), np.int64)
        self._indexes = shared_zeros((slots,), np.int64)
        self._indexes[:] = -1

    def get(self, slot: int, index: int) -> np.ndarray | None:
        if slot >= len(self._bytes) or self._indexes[slot] != index:
            return None
        shape = self._shapes[slot].tolist()
        return self._bytes[slot, : math.prod(shape)].reshape(shape)

    def offer(self, slot: int, index: int, pixels: np.ndarray) -> None:
        if slot < len(self._bytes) and pixels.size <= self._bytes.shape[1]:
            self._bytes[slot, : pixels.size] = pixels.ravel()
            self._shapes[slot] = pixels.shape
            self._indexes[slot] = index  # Last, so that no reader sees half a picture.
