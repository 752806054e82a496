"""Resizing and padding, and the areas of boxes."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

GREY = 114  # What pictures are padded with.


def resize(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    # Below half size, bilinear sampling skips pixels, and small objects with them.
    method = cv2.INTER_AREA if 2 * width < pixels.shape[1] else cv2.INTER_LINEAR
    return cv2.resize(pixels, (width, height), interpolation=method)


def resize_long_side(pixels: np.ndarray, size: int) -> np.ndarray:
    height, width = (max(round(s * size / max(pixels.shape[:2])), 1) for s in pixels.shape[:2])
    return resize(pixels, width, height)


def pad_to_square(pixels: np.ndarray, side: int) -> np.ndarray:
    """A copy of the picture in the top left of a grey square."""
    below, right = side - pixels.shape[0], side - pixels.shape[1]
    return cv2.copyMakeBorder(pixels, 0, below, 0, right, cv2.BORDER_CONSTANT, value=[GREY] * 3)


def as_images(squares: Sequence[np.ndarray] | np.ndarray | Tensor, device: torch.device) -> Tensor:
    """(N, 3, H, W) in 0..1, channels-last. Bytes, not floats, travel to the device."""
    pixels = squares if isinstance(squares, Tensor) else torch.from_numpy(np.asarray(squares))
    return pixels.to(device).permute(0, 3, 1, 2) / 255


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))


def common_areas(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of boxes that broadcast against each other."""
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    return np.asarray(sides[..., 0].clip(0) * sides[..., 1].clip(0))
