"""Large scenes as overlapping tiles, and the tiles' detections as one list."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torchvision.ops import box_iou

from detectors.inference.predictor import Detections

Tile = tuple[int, int, int, int]
OVERLAP = 0.25


def tiles_of(width: int, height: int, side: int) -> list[Tile]:
    def starts(length: int) -> list[int]:
        slack = max(length - side, 0)
        count = math.ceil(slack / (side * (1 - OVERLAP))) + 1
        return [round(start) for start in np.linspace(0, slack, count)]

    return [
        (x, y, min(x + side, width), min(y + side, height))
        for y in starts(height)
        for x in starts(width)
    ]


def merge_tiles(tiles: Sequence[Tile], per_tile: Sequence[Detections]) -> Detections:
    """One detection an object, in the scene's pixels.

    Two tiles have seen the same object if their boxes agree where the tiles overlap. It keeps the
    best box that no tile's edge cut, or else becomes the box around all its pieces.
    """
    counts = [len(found.boxes) for found in per_tile]
    frames = np.repeat(np.array(tiles, float), counts, 0)
    boxes, scores, labels = (np.concatenate(parts) for parts in zip(*per_tile, strict=True))
    boxes = boxes + frames[:, [0, 1, 0, 1]]
    scene = np.array([0, 0, *tiles[-1][2:]])
    near = max(2, 0.015 * max(tiles[0][2:]))
    cut = ((np.abs(boxes - frames) <= near) & (frames != scene)).any(1)
    members = np.split(np.arange(len(boxes)), np.cumsum(counts)[:-1])
    leader = list(range(len(boxes)))

    def root(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    for first, second in _neighbours(tiles):
        ours, theirs = members[first], members[second]
        if len(ours) and len(theirs):
            pair = np.array([tiles[first], tiles[second]])
            shared = np.concatenate([pair[:, :2].max(0), pair[:, 2:].min(0)])
            for one, other in _same_objects(boxes, labels, cut, ours, theirs, shared):
                leader[root(one)] = root(other)

    groups: dict[int, list[int]] = {}
    for index in np.argsort(-scores, kind="stable").tolist():
        groups.setdefault(root(index), []).append(index)
    for group in groups.values():
        whole = [index for index in group if not cut[index]]
        pieces = boxes[whole[:1] or group]
        boxes[group[0]] = [*pieces[:, :2].min(0), *pieces[:, 2:].max(0)]
    return Detections(boxes, scores, labels).select(np.array([g[0] for g in groups.values()], int))


def _neighbours(tiles: Sequence[Tile]) -> list[tuple[int, int]]:
    """Pairs that overlap, the earlier first. A tile reaches at most two tiles along an axis."""
    columns = sum(tile[1] == 0 for tile in tiles)
    return [
        (first, second)
        for first, (x1, _, x2, y2) in enumerate(tiles)
        for down, across in itertools.product(range(3), range(-2, 3))
        if 0 <= first % columns + across < columns
        and first < (second := first + down * columns + across) < len(tiles)
        and tiles[second][0] < x2
        and tiles[second][2] > x1
        and tiles[second][1] < y2
    ]


def _same_objects(
    boxes: np.ndarray,
    labels: np.ndarray,
    cut: np.ndarray,
    ours: np.ndarray,
    theirs: np.ndarray,
    shared: np.ndarray,
) -> list[tuple[int, int]]:
    a, b = (boxes[side].clip(shared[[0, 1, 0, 1]], shared[[2, 3, 2, 3]]) for side in (ours, theirs))
    iou = box_iou(torch.from_numpy(a), torch.from_numpy(b)).nan_to_num().numpy()
    iou *= labels[ours, None] == labels[theirs]
    area_a, area_b = ((side[:, 2:] - side[:, :2]).prod(1) for side in (a, b))
    pairs = []
    for row, column in enumerate(iou.argmax(1)):
        if (overlap := iou[row, column]) > 0 and iou[:, column].argmax() == row:
            # The box of a cut-off bow is smaller than that part of the whole ship's box.
            common = overlap * (area_a[row] + area_b[column]) / (1 + overlap)
            inside = common > 0.7 * min(area_a[row], area_b[column])
            if overlap > 0.5 or (inside and (cut[ours[row]] or cut[theirs[column]])):
                pairs.append((int(ours[row]), int(theirs[column])))
    return pairs
