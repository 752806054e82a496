"""COCO's average precision and recall. The tests hold them to pycocotools' figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detectors.data.record import Sample
from detectors.inference.predictor import Detections
from detectors.scoring.matching import AREA_RANGES, IOU_THRESHOLDS, Matches, match

Figure = float | None
_RECALLS = np.linspace(0, 1, 101)
_SIZES = ("ap_small", "ap_medium", "ap_large")


@dataclass(frozen=True)
class Scores:
    """Fractions. None stands where there were no boxes to find."""

    overall: dict[str, Figure]
    classes: dict[str, dict[str, Figure]]
    curves: dict[int, np.ndarray]  # By label: precision at IoU 0.5, at 101 recalls.
    matches: Matches


def score(
    samples: Sequence[Sample],
    found: Sequence[Detections],
    classes: Sequence[str],
    by_size: bool = True,
) -> Scores:
    most = max(len(one.boxes) for one in samples)
    # COCO's limit of 100 would cap the recall of a fuller image.
    matches = match(samples, found, limit=100 if most <= 100 else 2 * most)
    wanted = np.zeros((len(classes), len(AREA_RANGES)), int)
    np.add.at(wanted, matches.box_labels, matches.box_counted)

    def at_iou_50(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = rows[matches.counted[rows, 0, 0]]
        return matches.scores[rows], matches.hit[rows, 0, 0]

    ranked = np.argsort(-matches.scores, kind="stable")
    threshold = _best_threshold(*at_iou_50(ranked), wanted[:, 0].sum())
    grouped = ranked[np.argsort(matches.labels[ranked], kind="stable")]
    by_class = np.split(grouped, np.bincount(matches.labels, minlength=len(classes)).cumsum()[:-1])
    average = np.full((*wanted.shape, len(IOU_THRESHOLDS)), np.nan)
    recall, curves = average.copy(), {}
    for label, size in zip(*np.nonzero(wanted if by_size else wanted[:, :1]), strict=True):
        rows = by_class[label]
        counted = matches.counted[rows, size].T
        hits = matches.hit[rows, size].T & counted
        precision = _precision_at_recalls(hits, counted, wanted[label, size])
        average[label, size], recall[label, size] = (
            precision.mean(1),
            hits.sum(1) / wanted[label, size],
        )
        if size == 0:
            curves[int(label)] = precision[0]

    def figures(labels: slice, rows: np.ndarray) -> dict[str, Figure]:
        chosen = average[labels, 0]
        averages = {"ap": _mean(chosen), "ap50": _mean(chosen[:, 0]), "ap75": _mean(chosen[:, 5])}
        return averages | _operating_point(
            *at_iou_50(rows), int(wanted[labels, 0].sum()), threshold
        )

    return Scores(
        figures(slice(None), ranked)
        | {name: _mean(average[:, size]) for size, name in enumerate(_SIZES, 1) if by_size}
        | {"ar": _mean(recall[:, 0]), "score_threshold": threshold},
        {name: figures(slice(k, k + 1), by_class[k]) for k, name in enumerate(classes)},
        curves,
        matches,
    )


def _precision_at_recalls(hits: np.ndarray, counted: np.ndarray, wanted: int) -> np.ndarray:
    """For each IoU threshold, the best precision at each recall or beyond it."""
    right = hits.cumsum(1)
    precision = np.zeros((len(hits), hits.shape[1] + 1))  # The last is for recalls never reached.
    precision[:, :-1] = right / counted.cumsum(1).clip(1)
    precision = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
    reached = np.array([recalls.searchsorted(_RECALLS) for recalls in right / wanted])
    return np.take_along_axis(precision, reached, 1)


def _mean(values: np.ndarray) -> Figure:
    known = values[~np.isnan(values)]
    return round(float(known.mean()), 12) if known.size else None


def _best_threshold(scores: np.ndarray, hits: np.ndarray, wanted: int) -> Figure:
    """The lowest score to keep for the best F1 over all classes. `scores` are in falling order."""
    if not len(scores):
        return None
    f1 = 2 * hits.cumsum() / (np.arange(1, len(hits) + 1) + wanted)
    ends_a_tie = np.append(scores[1:] != scores[:-1], True)
    return float(scores[np.where(ends_a_tie, f1, -1).argmax()])


def _operating_point(
    scores: np.ndarray, hits: np.ndarray, wanted: int, threshold: Figure
) -> dict[str, Figure]:
    if not wanted:
        return dict.fromkeys(("precision", "recall", "f1"))
    hits = hits[scores >= (threshold or 0)]
    right = int(hits.sum())
    return {
        "precision": right / max(len(hits), 1),
        "recall": right / wanted,
        "f1": 2 * right / (len(hits) + wanted),
    }
