"""Random changes to pictures, which their boxes follow."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from detectors.data.geometry import GREY, grey_square, resize
from detectors.recipes import Augmentation

# A box that a crop leaves less of than this is no longer an object to find.
MIN_VISIBLE = 0.3
# A mosaic's cell is this many times as wide as the box that it is for.
_ROOM = 1.15
Cell = Sequence[int]  # Left, top, right, bottom.
_LUMA = np.array([0.299, 0.587, 0.114])


class Picture(NamedTuple):
    pixels: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


class Piece(NamedTuple):
    """A picture on its way into a square."""

    picture: Picture
    scale: float
    sought: np.ndarray | None  # The box that its crop is placed over.


def augmented(
    pictures: Sequence[Picture],
    fillers: Sequence[Picture],
    size: int,
    settings: Augmentation,
    random: Generator,
) -> list[Picture]:
    """A square for each of `pictures`. With `fillers`, each is a mosaic that draws on those too."""
    squares, supply = [], itertools.cycle(fillers)
    for picture in pictures:
        if fillers and random.random() >= settings.whole_pictures:
            square = mosaic(itertools.chain([picture], supply), size, settings, random)
        else:
            piece = _piece(picture, size, settings.final_zoom, settings, random)
            square = _collage([piece], [(0, 0, size, size)], size, settings.colour, random)
        if (settings.rotation or settings.shear) and (fillers or not settings.mosaic_until):
            square = tilted(square, settings, random)
        if settings.quarter_turns and random.random() < 0.5:
            square = mirrored(transposed(square), axis=1)
        if settings.quarter_turns and random.random() < 0.5:
            square = mirrored(mirrored(square, axis=0), axis=1)
        squares.append(square)
    mixing = settings.mixup if fillers else 0
    return [
        blended(square, squares[index - 1]) if random.random() < mixing else square
        for index, square in enumerate(squares)
    ]


def mosaic(
    pictures: Iterator[Picture], size: int, settings: Augmentation, random: Generator
) -> Picture:
    """As many crops as fit, each with room for its box: small objects give many, large ones few."""
    pieces: list[tuple[float, Piece]] = []
    while sum(area for area, _ in pieces) < size**2:
        piece = _piece(next(pictures), size, settings.zoom, settings, random)
        extent = 0 if piece.sought is None else max(piece.sought[2:] - piece.sought[:2])
        side = max(_ROOM * extent * piece.scale, settings.mosaic_cell * size)
        pieces.append((min(side, size) ** 2 * random.uniform(1, 1.3), piece))
    pieces.sort(key=lambda pair: -pair[0])
    cells = divided((0, 0, size, size), [area for area, _ in pieces], random)
    return _collage([piece for _, piece in pieces], cells, size, settings.colour, random)


def divided(cell: Cell, areas: Sequence[float], random: Generator) -> list[Cell]:
    """Cuts a rectangle into near-square cells, in proportion to `areas`."""
    if len(areas) == 1:
        return [cell]
    shares = np.cumsum(areas)[:-1] / sum(areas)
    count = int(np.abs(shares - 0.5).argmin()) + 1
    axis = int(cell[3] - cell[1] + random.uniform(-1, 1) > cell[2] - cell[0])
    swap = random.random() < 0.5
    share = 1 - shares[count - 1] if swap else shares[count - 1]
    before, after = list(cell), list(cell)
    before[axis + 2] = after[axis] = round(cell[axis] + share * (cell[axis + 2] - cell[axis]))
    first, second = (after, before) if swap else (before, after)
    return divided(first, areas[:count], random) + divided(second, areas[count:], random)


def _piece(
    picture: Picture, size: int, zoom: float, settings: Augmentation, random: Generator
) -> Piece:
    scale = size / max(picture.pixels.shape[:2]) * zoom ** random.uniform(-1, 1)
    seek = len(picture.boxes) and random.random() < settings.seek_boxes
    return Piece(
        picture, scale, picture.boxes[random.integers(len(picture.boxes))] if seek else None
    )


def _collage(
    pieces: Sequence[Piece], cells: Sequence[Cell], size: int, colour: float, random: Generator
) -> Picture:
    canvas, boxes, labels = grey_square(size), [], []
    for piece, (left, top, right, bottom) in zip(pieces, cells, strict=True):
        part = cropped(piece, (right - left, bottom - top), random)
        if random.random() < 0.5:
            part = mirrored(part, axis=1)
        height, width = part.pixels.shape[:2]
        canvas[top : top + height, left : left + width] = recoloured(part.pixels, colour, random)
        boxes.append(part.boxes + np.array([left, top] * 2))
        labels.append(part.labels)
    return Picture(canvas, np.concatenate(boxes).astype(np.float32), np.concatenate(labels))


def cropped(piece: Piece, room: tuple[int, int], random: Generator) -> Picture:
    """As much of the scaled picture as fits in `room`, from a random place."""
    picture, scale, sought = piece

    def along(axis: int) -> tuple[int, int, int]:
        whole = picture.pixels.shape[1 - axis]
        window = max(min(round(room[axis] / scale), whole), 1)
        low, high = (
            (0, whole - window + 1)
            if sought is None
            else (sought[axis + 2] - window + 1, sought[axis])
        )
        start = int(min(max(low + random.random() * (high - low), 0), whole - window))
        return start, window, max(min(round(window * scale), room[axis]), 1)

    (x, across, width), (y, down, height) = along(0), along(1)
    pixels = resize(picture.pixels[y : y + down, x : x + across], width, height)
    boxes = (picture.boxes - np.array((x, y) * 2)) * np.array((width / across, height / down) * 2)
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
