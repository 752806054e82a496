"""Random changes to pictures, which their boxes follow."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from detectors.data.geometry import GREY, resize
from detectors.recipes import Augmentation

# A box that a crop leaves less of than this is no longer an object to find.
MIN_VISIBLE = 0.3
# A mosaic's cell is this many times as wide as the box that it is for.
_ROOM = 1.15
Cell = Sequence[int]  # Left, top, right, bottom.
_LUMA = (0.299, 0.587, 0.114)


class Picture(NamedTuple):
    pixels: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


class Piece(NamedTuple):
    """A picture on its way into a square."""

    picture: Picture
    scale: float
    sought: list[float] | None  # The box that its crop is placed over.


def augment(
    pictures: Sequence[Picture],
    fillers: Sequence[Picture],
    canvases: np.ndarray,
    settings: Augmentation,
    random: Generator,
) -> list[Picture]:
    """Draws each picture on its square canvas. With `fillers`, most are mosaics with those too."""
    squares, supply, size = [], itertools.cycle(fillers), canvases.shape[1]
    for picture, canvas in zip(pictures, canvases, strict=True):
        if fillers and random.random() >= settings.whole_pictures:
            square = mosaic(itertools.chain([picture], supply), canvas, settings, random)
        else:
            piece = _make_piece(picture, size, settings.final_zoom, settings, random)
            square = _collage([piece], [(0, 0, size, size)], canvas, settings.colour, random)
        if (settings.rotation or settings.shear) and (fillers or not settings.mosaic_until):
            square = tilt(square, settings, random)
        if settings.quarter_turns and random.random() < 0.5:
            square = _mirror(_transpose(square), axis=1)
        if settings.quarter_turns and random.random() < 0.5:
            square = _mirror(_mirror(square, axis=0), axis=1)
        squares.append(square)
    mixing = settings.mixup if fillers else 0
    squares = [
        _blend(square, squares[index - 1]) if random.random() < mixing else square
        for index, square in enumerate(squares)
    ]
    for square, canvas in zip(squares, canvases, strict=True):
        canvas[:] = square.pixels  # Costs nothing where the square still is the canvas.
    return squares


def mosaic(
    pictures: Iterator[Picture], canvas: np.ndarray, settings: Augmentation, random: Generator
) -> Picture:
    """As many crops as fit, each with room for its box: small objects give many, large ones few."""
    size = len(canvas)
    pieces: list[tuple[float, Piece]] = []
    while sum(area for area, _ in pieces) < size**2:
        piece = _make_piece(next(pictures), size, settings.zoom, settings, random)
        x1, y1, x2, y2 = piece.sought or (0, 0, 0, 0)
        side = max(_ROOM * max(x2 - x1, y2 - y1) * piece.scale, settings.mosaic_cell * size)
        pieces.append((min(side, size) ** 2 * (1 + 0.3 * random.random()), piece))
    pieces.sort(key=lambda pair: -pair[0])
    cells = divide((0, 0, size, size), [area for area, _ in pieces], random)
    return _collage([piece for _, piece in pieces], cells, canvas, settings.colour, random)


def divide(cell: Cell, areas: Sequence[float], random: Generator) -> list[Cell]:
    """Cuts a rectangle into near-square cells, in proportion to `areas`."""
    if len(areas) == 1:
        return [cell]
    *sums, total = itertools.accumulate(areas)
    count, part = min(enumerate(sums, 1), key=lambda pair: abs(pair[1] - total / 2))
    axis = int(cell[3] - cell[1] + 2 * random.random() - 1 > cell[2] - cell[0])
    swap = random.random() < 0.5
    share = 1 - part / total if swap else part / total
    before, after = list(cell), list(cell)
    before[axis + 2] = after[axis] = round(cell[axis] + share * (cell[axis + 2] - cell[axis]))
    first, second = (after, before) if swap else (before, after)
    return divide(first, areas[:count], random) + divide(second, areas[count:], random)


def _make_piece(
    picture: Picture, size: int, zoom: float, settings: Augmentation, random: Generator
) -> Piece:
    scale = size / max(picture.pixels.shape[:2]) * zoom ** (2 * random.random() - 1)
    if len(picture.boxes) and random.random() < settings.seek_boxes:
        return Piece(picture, scale, picture.boxes[random.integers(len(picture.boxes))].tolist())
    return Piece(picture, scale, None)


def _collage(
    pieces: Sequence[Piece],
    cells: Sequence[Cell],
    canvas: np.ndarray,
    colour: float,
    random: Generator,
) -> Picture:
    """Fills each cell from its top left with a crop of its piece, mirrored half of the time."""
    moves = []
    for piece, (left, top, right, bottom) in zip(pieces, cells, strict=True):
        x, across, width = _crop_along(0, piece, right - left, random)
        y, down, height = _crop_along(1, piece, bottom - top, random)
        pixels = resize(piece.picture.pixels[y : y + down, x : x + across], width, height)
        stretch = width / across
        if random.random() < 0.5:
            pixels, x, stretch = cv2.flip(pixels, 1), x + across, -stretch
        _recolour(pixels, canvas[top : top + height, left : left + width], colour, random)
        canvas[top:bottom, left + width : right] = canvas[top + height : bottom, left:right] = GREY
        moves.append((x, y, stretch, height / down, left, top, width, height))

    # All pieces' boxes at once: on so few numbers, NumPy's time goes into its calls.
    counts = [len(piece.picture.boxes) for piece in pieces]
    origin, scale, place, sides = np.repeat(moves, counts, 0).reshape(-1, 4, 1, 2).swapaxes(0, 1)
    corners = np.concatenate([piece.picture.boxes for piece in pieces]).reshape(-1, 2, 2)
    corners, kept = clip_boxes(np.sort((corners - origin) * scale, 1), sides)
    boxes = (corners + place)[kept].reshape(-1, 4).astype(np.float32)
    return Picture(canvas, boxes, np.concatenate([piece.picture.labels for piece in pieces])[kept])


def _crop_along(axis: int, piece: Piece, room: int, random: Generator) -> tuple[int, int, int]:
    """As much of the picture as fits in `room`: its random start, length and scaled length."""
    picture, scale, sought = piece
    whole = picture.pixels.shape[1 - axis]
    length = max(min(round(room / scale), whole), 1)
    low, high = (sought[axis + 2] - length + 1, sought[axis]) if sought else (0, whole - length + 1)
    start = int(min(max(low + random.random() * (high - low), 0), whole - length))
    return start, length, max(min(round(length * scale), room), 1)


def clip_boxes(corners: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(n, 2, 2) corners, clipped to a width and height, and which boxes are still objects."""
    clipped = corners.clip(0, sides)
    before, after = corners[:, 1] - corners[:, 0], clipped[:, 1] - clipped[:, 0]
    return clipped, (after.prod(1) >= MIN_VISIBLE * before.prod(1)) & (after > 0.01).all(1)


def _recolour(pixels: np.ndarray, out: np.ndarray, strength: float, random: Generator) -> None:
    """Brightness, contrast and saturation in one pass. Hue stays, as it may tell classes apart."""
    brightness, contrast, saturation = (1 + strength * (2 * random.random() - 1) for _ in range(3))
    # The contrast turns about the mean, which every eighth row tells well enough.
    offset = brightness * (1 - contrast) * sum(cv2.mean(pixels[::8])) / 3
    gain = brightness * contrast
    matrix = [[gain * (1 - saturation) * share for share in _LUMA] + [offset] for _ in range(3)]
    for band in range(3):
        matrix[band][band] += gain * saturation
    cv2.transform(pixels, np.array(matrix), out)


def _mirror(picture: Picture, axis: int) -> Picture:
    boxes, low = picture.boxes.copy(), 1 - axis
    boxes[:, [low, low + 2]] = picture.pixels.shape[axis] - boxes[:, [low + 2, low]]
    return Picture(cv2.flip(picture.pixels, axis), boxes, picture.labels)


def _transpose(picture: Picture) -> Picture:
    return Picture(cv2.transpose(picture.pixels), picture.boxes[:, [1, 0, 3, 2]], picture.labels)


def tilt(picture: Picture, settings: Augmentation, random: Generator) -> Picture:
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
    moved = (picture.boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] - centre) @ linear.T + centre
    corners, kept = clip_boxes(np.stack([moved.min(1), moved.max(1)], 1), 2 * centre)
    return Picture(pixels, corners[kept].reshape(-1, 4).astype(np.float32), picture.labels[kept])


def _blend(first: Picture, second: Picture) -> Picture:
    return Picture(
        cv2.addWeighted(first.pixels, 0.5, second.pixels, 0.5, 0),
        np.concatenate([first.boxes, second.boxes]),
        np.concatenate([first.labels, second.labels]),
    )
