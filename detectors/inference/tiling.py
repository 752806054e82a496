"""The detections of overlapping tiles as one list, with each object once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from detectors.data.geometry import box_areas, common_areas
from detectors.data.scenes import Frame
from detectors.inference.predictor import Detections

_INWARDS = np.array([1, 1, -1, -1])
_EDGE = 0.015  # A box that ends within this share of a tile from its edge may be cut off.
_SAME_IOU, _INSIDE = 0.5, 0.7
# A box with less than this share of the best one's score has no say in an object's outline.
_FAINT = 0.25


def merge_tiles(tiles: Sequence[Frame], per_tile: Sequence[Detections]) -> Detections:
    """In the scene's pixels, best first. docs/scenes.md gives the rules in words."""
    frames, counts = np.array(tiles, float), [len(found.boxes) for found in per_tile]
    boxes, scores, labels = (np.concatenate(parts) for parts in zip(*per_tile, strict=True))
    boxes = boxes + np.repeat(frames[:, [0, 1, 0, 1]], counts, 0)
    members = np.split(np.arange(len(boxes)), np.cumsum(counts)[:-1])
    near = max(2, _EDGE * frames[0].max()) * _INWARDS
    # The scene's own edges cut nothing off.
    clear = np.where(frames == [0, 0, *frames[-1, 2:]], -np.inf * _INWARDS, frames + near)
    cut = ~_within(boxes, np.repeat(clear, counts, 0))

    settled = np.zeros(len(boxes), bool)
    repeats: defaultdict[int, list[int]] = defaultdict(list)
    for tile, other in _neighbours(frames):
        ours, theirs = members[tile], members[other]
        # The other tile had a better view of these pieces, so its word counts.
        settled[ours] |= cut[ours] & _within(boxes[ours] - 2 * near, clear[other])
        shared = np.clip(frames[tile].reshape(2, 2), frames[other, :2], frames[other, 2:])
        for box, repeat in _same_objects(boxes, labels, cut, ours, theirs, shared):
            repeats[box].append(repeat)

    leaders = []
    for leader in np.argsort(-scores * np.where(cut, 0.5, 1), kind="stable").tolist():
        if settled[leader]:
            continue
        settled[leader], group = True, [leader]
        for member in group:  # It grows as a long object is followed from tile to tile.
            if member == leader or (cut[leader] and cut[member]):
                taken = [box for box in repeats[member] if not settled[box]]
                settled[taken] = True
                group += [box for box in taken if scores[box] >= _FAINT * scores[leader]]
        if len(group) > 1:
            boxes[leader] = _outline(boxes[group], scores[group], cut[group])
            scores[leader] = scores[group].max()
        leaders.append(leader)
    leaders.sort(key=lambda leader: -scores[leader])
    return Detections(boxes, scores, labels).select(np.array(leaders, int))


def _outline(boxes: np.ndarray, scores: np.ndarray, cut: np.ndarray) -> np.ndarray:
    """The box around an object's pieces if the first is one, or else the mean of whole views."""
    if cut[0]:
        return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])
    common, areas = common_areas(boxes[0], boxes), box_areas(boxes)
    weights = scores * (~cut & (common > _SAME_IOU * (areas[0] + areas - common)))
    return np.asarray(boxes[0] + weights @ (boxes - boxes[0]) / weights.sum())


def _same_objects(
    boxes: np.ndarray,
    labels: np.ndarray,
    cut: np.ndarray,
    ours: np.ndarray,
    theirs: np.ndarray,
    shared: np.ndarray,
) -> Iterator[tuple[int, int]]:
    """Each of our boxes with each of theirs that repeats it, in the area that both tiles saw."""
    low, high = np.tile(shared, 2)
    ours, theirs = (side[box_areas(boxes[side].clip(low, high)) > 0] for side in (ours, theirs))
    a, b = boxes[ours].clip(low, high), boxes[theirs].clip(low, high)
    common, area_a, area_b = common_areas(a[:, None], b), box_areas(a)[:, None], box_areas(b)
    # The box of a cut-off bow is smaller than that part of the whole ship's box.
    part = np.where(cut[ours, None], np.minimum(area_a, area_b), area_b)
    same = (common > _SAME_IOU * (area_a + area_b - common)) | (common > _INSIDE * part)
    rows, columns = np.nonzero(same & (labels[ours, None] == labels[theirs]))
    return zip(ours[rows].tolist(), theirs[columns].tolist(), strict=True)


def _neighbours(frames: np.ndarray) -> Iterator[tuple[int, int]]:
    """The pairs of tiles that overlap, both ways round. Tiles come row by row."""
    firsts = np.searchsorted(frames[:, 3], frames[:, 1], "right")
    ends = np.searchsorted(frames[:, 1], frames[:, 3])
    for tile, (first, end) in enumerate(zip(firsts, ends, strict=True)):
        touching = first + np.flatnonzero(common_areas(frames[tile], frames[first:end]))
        yield from ((tile, other) for other in touching.tolist() if other != tile)


def _within(boxes: np.ndarray, frames: np.ndarray) -> np.ndarray:
    return np.asarray(((boxes - frames) * _INWARDS > 0).all(1))
