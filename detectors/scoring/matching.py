"""Which detections hit a box, by COCO's rules. The work grows with the boxes, not the classes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from detectors.data.geometry import box_areas, common_areas
from detectors.data.record import Kind, Sample
from detectors.inference.predictor import Detections

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
# The least and the greatest area of all, small, medium and large objects.
AREA_RANGES = np.array([[0, np.inf], [0, 32**2], [32**2, 96**2], [96**2, np.inf]])
_MAX_PAIRS_AT_ONCE = 2**20


class Matches(NamedTuple):
    """A row for each detection, image after image."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    images: np.ndarray
    partner: np.ndarray  # The box that it hit at IoU 0.5, numbered over all images, or -1.
    hit: np.ndarray  # (detections, area ranges, thresholds)
    counted: np.ndarray  # The same shape. False where it hit an ignored box, or has another size.
    box_labels: np.ndarray
    box_counted: np.ndarray  # (boxes, area ranges)


def match(samples: Sequence[Sample], found: Sequence[Detections], limit: int) -> Matches:
    """Best first, each detection takes the free box of its class that it overlaps most.

    `limit` is how many detections count for each image and class.
    """
    kinds = np.concatenate([one.kinds for one in samples])
    box_counted = _in_range(np.concatenate([one.areas for one in samples]))
    box_counted &= (kinds == Kind.ORDINARY)[:, None]
    best, ranks = zip(*(_best_of_each_class(one, limit) for one in found), strict=True)
    corners, scores, labels = map(np.concatenate, zip(*best, strict=True))
    detection, box, iou = map(np.concatenate, zip(*_overlaps(samples, best), strict=True))
    hit = np.zeros((len(scores), len(AREA_RANGES), len(IOU_THRESHOLDS)), bool)
    counted = _in_range(box_areas(corners))[..., None] | hit
    taken = np.zeros((len(kinds), *hit.shape[1:]), bool)
    partner = np.full(len(scores), -1)
    # Detections of one rank are of different images or classes, so they can all choose at once.
    rank = np.concatenate(ranks)[detection]
    order = np.lexsort((box, iou, detection, rank))
    for pairs in np.split(order, np.flatnonzero(np.diff(rank[order])) + 1) if len(order) else ():
        choosers, starts = np.unique(detection[pairs], return_index=True)
        free = (iou[pairs, None, None] >= IOU_THRESHOLDS) & ~taken[box[pairs]]
        # A detection's later pairs overlap more, and any box that counts beats any that does not.
        appeal = np.arange(len(pairs))[:, None] + len(pairs) * box_counted[box[pairs]]
        choice = np.maximum.reduceat(np.where(free, appeal[..., None], -1), starts)
        who, size, threshold = np.nonzero(choice >= 0)
        chosen = box[pairs[choice[who, size, threshold] % len(pairs)]]
        hit[choosers[who], size, threshold] = True
        counted[choosers[who], size, threshold] = box_counted[chosen, size]
        taken[chosen, size, threshold] = kinds[chosen] != Kind.CROWD
        loosest = (size == 0) & (threshold == 0)
        partner[choosers[who[loosest]]] = chosen[loosest]
    images = np.repeat(np.arange(len(best)), [len(one.scores) for one in best])
    box_labels = np.concatenate([one.labels for one in samples])
    return Matches(corners, scores, labels, images, partner, hit, counted, box_labels, box_counted)


def _in_range(areas: np.ndarray) -> np.ndarray:
    return (areas[:, None] >= AREA_RANGES[:, 0]) & (areas[:, None] <= AREA_RANGES[:, 1])


def _best_of_each_class(found: Detections, limit: int) -> tuple[Detections, np.ndarray]:
    """With each one's rank in its class."""
    order = np.lexsort((-found.scores, found.labels))
    ranks = np.arange(len(order)) - np.searchsorted(found.labels[order], found.labels[order])
    best = found.select(order[ranks < limit])
    return best._replace(boxes=best.boxes.astype(np.float64)), ranks[ranks < limit]


def _overlaps(
    samples: Sequence[Sample], found: Sequence[Detections]
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The detection, box and IoU of each pair that could be a hit, numbered over all images."""
    first_detection = first_box = 0
    for sample, detections in zip(samples, found, strict=True):
        step = _MAX_PAIRS_AT_ONCE // max(len(sample.boxes), 1) + 1
        for start in range(0, max(len(detections.boxes), 1), step):
            rows, columns = np.nonzero(
                detections.labels[start : start + step, None] == sample.labels
            )
            ours, theirs = detections.boxes[start + rows], sample.boxes[columns].astype(np.float64)
            shared, own = common_areas(ours, theirs), box_areas(ours)
            # Against a crowd, only the detection's own area counts.
            is_crowd = sample.kinds[columns] == Kind.CROWD
            union = np.where(is_crowd, own, own + box_areas(theirs) - shared)
            iou = shared / union.clip(np.finfo(float).tiny)
            near = iou >= IOU_THRESHOLDS[0]
            yield first_detection + start + rows[near], first_box + columns[near], iou[near]
        first_detection += len(detections.boxes)
        first_box += len(sample.boxes)
