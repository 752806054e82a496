"""What went wrong at the score threshold: which classes are confused, and the worst cases."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detectors.data.record import Sample
from detectors.inference.predictor import Detections
from detectors.scoring.matching import Matches, match


class Mistake(NamedTuple):
    path: Path
    box: tuple[float, ...]  # x1, y1, x2, y2
    label: str | None  # What the labels have there; None for a false alarm.
    found: str | None  # What the model found there; None for a miss.
    score: float  # For a miss, that of a detection under the threshold, or else 0.


def mistakes(
    samples: Sequence[Sample], matches: Matches, classes: Sequence[str], threshold: float
) -> tuple[np.ndarray, list[Mistake]]:
    """The confusion matrix, and its errors: misses, faintest first, then the rest, surest first.

    Its diagonal is the hits that precision and recall count. What those leave over is matched
    again without regard to class.
    """
    sure, hit = matches.scores >= threshold, matches.hit[:, 0, 0]
    counted, truth = matches.counted[:, 0, 0], matches.box_labels
    hits, faint = matches.partner[sure & hit & counted], hit & ~sure
    missed, faintest = matches.box_counted[:, 0].copy(), np.zeros(len(truth))
    missed[hits], faintest[matches.partner[faint]] = False, matches.scores[faint]

    wrong = np.flatnonzero(sure & counted & ~hit)
    wrong = wrong[np.lexsort((-matches.scores[wrong], matches.images[wrong]))]
    owners = np.repeat(np.arange(len(samples)), [len(one.boxes) for one in samples])
    firsts = np.arange(1, len(samples))
    # Class 0 is now whatever is left over, and class 1 the boxes that are settled.
    settled = np.split((~missed).astype(int), owners.searchsorted(firsts))
    boxes_left = [dataclasses.replace(s, labels=k) for s, k in zip(samples, settled, strict=True)]
    left = Detections(matches.boxes, matches.scores, np.zeros_like(matches.labels))
    parts = np.split(wrong, matches.images[wrong].searchsorted(firsts))
    partner = match(boxes_left, [left.select(rows) for rows in parts], len(wrong)).partner
    missed[partner[partner >= 0]] = False

    background = len(classes)
    actual = np.append(truth, background)[partner]
    counts = np.zeros((background + 1, background + 1), np.int64)
    np.add.at(counts, (truth[hits], truth[hits]), 1)
    np.add.at(counts, (truth[missed], background), 1)
    np.add.at(counts, (actual, matches.labels[wrong]), 1)

    def mistake(image: int, box: np.ndarray, label: int, found: int, score: float) -> Mistake:
        names = (None if one == background else classes[one] for one in (label, found))
        return Mistake(
            samples[image].path, tuple(box.tolist()), next(names), next(names), float(score)
        )

    boxes, areas = (
        np.concatenate([getattr(s, key) for s in samples]) for key in ("boxes", "areas")
    )
    misses = sorted(np.flatnonzero(missed), key=lambda k: (faintest[k], -areas[k]))
    others = [
        mistake(matches.images[k], matches.boxes[k], label, matches.labels[k], matches.scores[k])
        for k, label in zip(wrong, actual, strict=True)
    ]
    return counts, [
        *(mistake(owners[k], boxes[k], truth[k], background, faintest[k]) for k in misses),
        *sorted(others, key=lambda one: -one.score),
    ]
