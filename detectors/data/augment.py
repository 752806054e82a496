"""Random changes to pictures, which their boxes follow."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from detectors.data.geometry import grey_square, resized
from detectors.models.detector import GREY
from detectors.recipes import Augmentation

# A box that a crop leaves less of than this is no longer an object to find.
MIN_VISIBLE = 0.3
_LUMA = np.array([0.299, 0.587, 0.114])


class Picture(NamedTuple):
    pixels: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


def augmented(
    pictures: Sequence[Picture], size: int, settings: Augmentation, mosaic: bool, random: Generator
) -> list[Picture]:
    """A square for each picture. Mosaics draw on the same batch, so each file is decoded once."""
    squares = []
    for index, picture in enumerate(pictures):
        if mosaic:
            others = [pictures[(index + step) % len(pictures)] for step in range(4)]
            square = mosaic_of([others[i] for i in random.permutation(4)], size, settings, random)
        else:
            cell = 0, 0, size, size
            square = _collage([picture], [cell], size, settings.final_zoom, settings, random)
        if (settings.rotation or settings.shear) and (mosaic or not settings.mosaic_until):
            square = tilted(square, settings, random)
        if settings.quarter_turns and random.random() < 0.5:
            square = transposed(square)
            square = mirrored(square, axis=1)
        if settings.quarter_turns and random.random() < 0.5:
            square = mirrored(mirrored(square, axis=0), axis=1)
        squares.append(square)
    return [
        blended(square, squares[index - 1])
        if mosaic and random.random() < settings.mixup
        else square
        for index, square in enumerate(squares)
    ]


def mosaic_of(
    pictures: Sequence[Picture], size: int, settings: Augmentation, random: Generator
) -> Picture:
    x, y = (int(side) for side in random.integers(size // 4, size - size // 4, 2))
    cells = [(0, 0, x, y), (x, 0, size, y), (0, y, x, size), (x, y, size, size)]
    return _collage(pictures, cells, size, settings.zoom, settings, random)


def _collage(
    pictures: Sequence[Picture],
    cells: Sequence[tuple[int, int, int, int]],
    size: int,
    zoom: float,
    settings: Augmentation,
    random: Generator,
) -> Picture:
    canvas, boxes, labels = grey_square(size), [], []
    for picture, (left, top, right, bottom) in zip(pictures, cells, strict=True):
        scale = size / max(picture.pixels.shape[:2]) * zoom ** random.uniform(-1, 1)
        piece = cropped(picture, scale, (right - left, bottom - top), settings.seek_boxes, random)
        if random.random() < 0.5:
            piece = mirrored(piece, axis=1)
        height, width = piece.pixels.shape[:2]
        canvas[top : top + height, left : left + width] = recoloured(
            piece.pixels, settings.colour, random
        )
        boxes.append(piece.boxes + np.array([left, top] * 2))
        labels.append(piece.labels)
    return Picture(canvas, np.concatenate(boxes).astype(np.float32), np.concatenate(labels))


def cropped(
    picture: Picture, scale: float, room: tuple[int, int], seek_boxes: float, random: Generator
) -> Picture:
    """As much of the scaled picture as fits in `room`, from a random place."""
    whole = np.array(picture.pixels.shape[1::-1])
    window = np.clip(np.round(np.array(room) / scale), 1, whole).astype(int)
    start = random.uniform(0, whole - window + 1)
    if len(picture.boxes) and random.random() < seek_boxes:
        box = picture.boxes[random.integers(len(picture.boxes))]
        start = box[:2] + random.random(2) * (box[2:] - window - box[:2])
    x, y = start = start.clip(0, whole - window).astype(int)
    width, height = np.clip(np.round(window * scale), 1, room).astype(int)
    pixels = resized(picture.pixels[y : y + window[1], x : x + window[0]], width, height)
    boxes = (picture.boxes - np.tile(start, 2)) * np.tile((width, height) / window, 2)
    return _visible(Picture(pixels, boxes, picture.labels))


def _visible(picture: Picture) -> Picture:
    boxes = picture.boxes.clip(0, picture.pixels.shape[1::-1] * 2)
    before, after = (b[:, 2:] - b[:, :2] for b in (picture.boxes, boxes))
    kept = (after.prod(1) >= MIN_VISIBLE * before.prod(1)) & (after > 0.01).all(1)
    return Picture(picture.pixels, boxes[kept], picture.labels[kept])


def mirrored(picture: Picture, axis: int) -> Picture:
    boxes, low = picture.boxes.copy(), 1 - axis
    boxes[:, [low, low + 2]] = picture.pixels.shape[axis] - boxes[:, [low + 2, low]]
    return Picture(cv2.flip(picture.pixels, axis), boxes, picture.labels)


def transposed(picture: Picture) -> Picture:
    return Picture(cv2.transpose(picture.pixels), picture.boxes[:, [1, 0, 3, 2]], picture.labels)


def tilted(picture: Picture, settings: Augmentation, random: Generator) -> Picture:
    """Rotates and shears about the centre. A box becomes the box around its moved corners."""
    angle = np.radians(random.uniform(-settings.rotation, settings.rotation))
    shear_x, shear_y = np.tan(np.radians(random.uniform(-settings.shear, settings.shear, 2)))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = rotation @ np.array([[1, shear_x], [shear_y, 1]])
    height, width = picture.pixels.shape[:2]
    centre = np.array([width, height]) / 2
    # OpenCV counts from a pixel's centre, and boxes from its corner.
    matrix = np.column_stack([linear, centre - 0.5 - linear @ (centre - 0.5)])
    pixels = cv2.warpAffine(picture.pixels, matrix, (width, height), borderValue=(GREY,) * 3)
    corners = (picture.boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] - centre) @ linear.T + centre
    boxes = np.concatenate([corners.min(1), corners.max(1)], 1).astype(np.float32)
    return _visible(Picture(pixels, boxes, picture.labels))


def blended(first: Picture, second: Picture) -> Picture:
    return Picture(
        cv2.addWeighted(first.pixels, 0.5, second.pixels, 0.5, 0),
        np.concatenate([first.boxes, second.boxes]),
        np.concatenate([first.labels, second.labels]),
    )


def recoloured(pixels: np.ndarray, strength: float, random: Generator) -> np.ndarray:
    """Brightness, contrast and saturation in one pass. Hue stays, as it may tell classes apart."""
    brightness, contrast, saturation = random.uniform(1 - strength, 1 + strength, 3)
    mixing = (saturation * np.eye(3) + (1 - saturation) * _LUMA) * contrast
    offset = np.full(3, (1 - contrast) * pixels[::8, ::8].mean())
    return cv2.transform(pixels, brightness * np.column_stack([mixing, offset]))
