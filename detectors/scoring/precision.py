"""COCO's average precision, computed by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detectors.data.record import Kind, Sample
from detectors.inference.predictor import Detections

Figure = float | None


@dataclass(frozen=True)
class Scores:
    """Fractions. None stands where there were no boxes to find."""

    overall: dict[str, Figure]
    classes: dict[str, dict[str, Figure]]
    curves: dict[str, np.ndarray]  # Precision at IoU 0.5, at 101 recalls.


class _Evaluation(COCOeval):  # type: ignore[misc]
    def _prepare(self) -> None:
        # pycocotools overwrites `ignore` with `iscrowd`, which also changes how overlap is counted.
        super()._prepare()
        for box in self.cocoGt.dataset["annotations"]:
            box["ignore"] = box["kind"] != Kind.ORDINARY


def score(
    samples: Sequence[Sample],
    found: Sequence[Detections],
    classes: Sequence[str],
    by_size: bool = True,
) -> Scores:
    truth = [
        _entry(image, box, label, kind=kind, iscrowd=kind == Kind.CROWD)
        for image, one in enumerate(samples)
        for box, label, kind in zip(
            one.boxes.tolist(), one.labels.tolist(), one.kinds.tolist(), strict=True
        )
    ]
    detections = [
        _entry(image, box, label, score=confidence)
        for image, one in enumerate(found)
        for box, confidence, label in zip(*(part.tolist() for part in one), strict=True)
    ]
    most = max(len(one.boxes) for one in samples)
    with contextlib.redirect_stdout(io.StringIO()):
        indexes = (_index(boxes, len(samples), len(classes)) for boxes in (truth, detections))
        evaluation = _Evaluation(*indexes, "bbox")
        # COCO's limit of 100 would cap the recall of a fuller image.
        evaluation.params.maxDets = [100 if most <= 100 else 2 * most]
        evaluation.params.areaRng = evaluation.params.areaRng[: 4 if by_size else 1]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0]  # (IoU, recall, class, size)
    everything = evaluation.params.areaRng[0]
    matches = [one for one in evaluation.evalImgs if one and one["aRng"] == everything]
    threshold = _best_threshold(matches)

    def figures(labels: slice, matches: Sequence[dict[str, Any]]) -> dict[str, Figure]:
        chosen = precision[:, :, labels, 0]
        averages = {"ap": _mean(chosen), "ap50": _mean(chosen[0]), "ap75": _mean(chosen[5])}
        return averages | _operating_point(matches, threshold)

    by_class: list[list[dict[str, Any]]] = [[] for _ in classes]
    for match in matches:
        by_class[match["category_id"]].append(match)
    sizes = enumerate(("ap_small", "ap_medium", "ap_large") if by_size else (), 1)
    return Scores(
        figures(slice(None), matches)
        | {name: _mean(precision[..., size]) for size, name in sizes}
        | {"ar": _mean(evaluation.eval["recall"][:, :, 0]), "score_threshold": threshold},
        {name: figures(slice(k, k + 1), by_class[k]) for k, name in enumerate(classes)},
        {
            name: precision[0, :, k, 0]
            for k, name in enumerate(classes)
            if precision[0, 0, k, 0] >= 0
        },
    )


def _entry(image: int, box: Sequence[float], label: int, **more: Any) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    bbox = [box[0], box[1], width, height]
    return {"image_id": image, "category_id": label, "bbox": bbox, "area": width * height, **more}


def _index(boxes: list[dict[str, Any]], images: int, classes: int) -> COCO:
    # pycocotools reads id 0 as "unmatched".
    for number, box in enumerate(boxes, 1):
        box["id"] = number
    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in range(classes)],
        "annotations": boxes,
    }
    index.createIndex()
    return index


def _mean(values: np.ndarray) -> Figure:
    known = values[values >= 0]
    # pycocotools adds an epsilon to each denominator, which would keep a perfect score below 1.
    return round(float(known.mean()), 12) if known.size else None


def _ranked(matches: Sequence[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray, int]:
    """At IoU 0.5: the detections' scores, best first, which of them hit, and the boxes to find."""
    scores, hits = [np.zeros(0)], [np.zeros(0, bool)]
    for match in matches:
        counted = ~match["dtIgnore"][0].astype(bool)
        scores.append(np.array(match["dtScores"])[counted])
        hits.append(match["dtMatches"][0][counted] > 0)
    order = np.argsort(-np.concatenate(scores), kind="stable")
    wanted = sum(int((match["gtIgnore"] == 0).sum()) for match in matches)
    return np.concatenate(scores)[order], np.concatenate(hits)[order], wanted


def _best_threshold(matches: Sequence[dict[str, Any]]) -> Figure:
    """The lowest score to keep for the best F1 over all classes."""
    scores, hits, wanted = _ranked(matches)
    if not len(scores):
        return None
    f1 = 2 * hits.cumsum() / (np.arange(1, len(hits) + 1) + wanted)
    ends_a_tie = np.append(scores[1:] != scores[:-1], True)
    return float(scores[np.where(ends_a_tie, f1, -1).argmax()])


def _operating_point(matches: Sequence[dict[str, Any]], threshold: Figure) -> dict[str, Figure]:
    scores, hits, wanted = _ranked(matches)
    if not wanted:
        return dict.fromkeys(("precision", "recall", "f1"))
    hits = hits[scores >= (threshold or 0)]
    right = int(hits.sum())
    return {
        "precision": right / max(len(hits), 1),
        "recall": right / wanted,
        "f1": 2 * right / (len(hits) + wanted),
    }
