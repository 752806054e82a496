"""From a reader's labels to the record: each image is checked, and its boxes are put in order."""

import hashlib
import mmap
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from detectors.data.images import Header, Rendering, check_image
from detectors.data.labels.annotations import Annotation, Labels
from detectors.data.labels.orientation import on_stored_pixels, turned_upright
from detectors.data.record import Dataset, Repair, Report, Sample
from detectors.data.splits import stated_splits
from detectors.errors import UserError
from detectors.support.console import progress_bar
from detectors.support.threads import map_in_threads


def make_dataset(labels: Labels, rendering: Rendering, report: Report) -> Dataset:
    splits = stated_splits(labels.groups, lambda one: one.image, report)
    annotations = [
        one for split in splits.values() for one in sorted(split, key=lambda one: str(one.image))
    ]
    corners = (abs(side) for one in annotations for box in one.boxes for side in box.corners)
    example = next((one.source for one in annotations if one.boxes), None)
    if example and not labels.normalised and all(side <= 1 for side in corners):
        raise UserError(f"{example}: {labels.format} boxes are in pixels, but these are fractions")

    def check(annotation: Annotation) -> tuple[Header, int]:
        return check_image(annotation.image, rendering), _digest(annotation.image)

    with progress_bar() as bar:
        checks = map_in_threads(check, annotations, os.cpu_count() or 1)
        checked = list(bar.track(checks, len(annotations), description="Checking images"))
    headers = [header for header, _ in checked]
    remarks = Counter(note for header in headers for note in header.notes)
    report.notes += [f"{count} images: {note}." for note, count in remarks.items()]
    turns = on_stored_pixels(annotations, headers, labels.normalised, report)
    numbers = {name: label for label, name in enumerate(labels.classes)}
    samples = (
        _sample(
            one,
            header,
            digest,
            _pixel_boxes(one, header, labels.normalised, turn, report),
            numbers,
            report,
        )
        for one, (header, digest), turn in zip(annotations, checked, turns, strict=True)
    )
    by_split = {name: [next(samples) for _ in split] for name, split in splits.items()}
    return Dataset(labels.format, labels.classes, by_split, report)


def _digest(path: Path) -> int:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return int.from_bytes(hashlib.sha256(content).digest()[:8], "big")


def _pixel_boxes(
    annotation: Annotation, header: Header, normalised: bool, turn: bool, report: Report
) -> np.ndarray:
    given = np.array([box.corners for box in annotation.boxes], np.float64).reshape(-1, 4)
    boxes = np.sort(given.reshape(-1, 2, 2), 1).reshape(-1, 4)
    report.repairs[Repair.SWAPPED] += int((boxes != given).any(1).sum())
    if normalised:
        boxes *= (header.width, header.height) * 2
    # Rounded, so that the digits that a format keeps make no difference. Adding 0 clears -0.0.
    return (turned_upright(boxes, header) if turn else boxes).round(2) + 0


def _sample(
    annotation: Annotation,
    header: Header,
    digest: int,
    whole: np.ndarray,
    numbers: Mapping[str, int],
    report: Report,
) -> Sample:
    boxes = whole.clip(0, (header.width, header.height) * 2)
    has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    firsts: dict[tuple[object, ...], int] = {}
    for index, (box, corners) in enumerate(zip(annotation.boxes, whole.tolist(), strict=True)):
        if has_area[index]:
            firsts.setdefault((box.name, box.kind, *corners), index)
    kept = list(firsts.values())
    repairs, boxes, given = report.repairs, boxes[kept], [annotation.boxes[i] for i in kept]
    repairs[Repair.CLIPPED] += int((boxes != whole[kept]).any(1).sum())
    repairs[Repair.EMPTY] += int((~has_area).sum())
    repairs[Repair.REPEATED] += int(has_area.sum()) - len(kept)
    repairs[Repair.BACKGROUND] += annotation.source is None
    areas = np.array([box.area for box in given], np.float64)
    return Sample(
        annotation.image,
        header.width,
        header.height,
        boxes.astype(np.float32),
        np.array([numbers[box.name] for box in given], np.int64),
        np.array([box.kind for box in given], np.int8),
        np.where(np.isnan(areas), (boxes[:, 2:] - boxes[:, :2]).prod(1), areas),
        digest,
        annotation.coco,
    )
