"""From a reader's labels to the record: each image is checked, and its boxes are put in order."""

import os
from collections import Counter
from collections.abc import Mapping

import numpy as np

from detectors.data.geometry import box_areas
from detectors.data.images import Header, Rendering, check_image
from detectors.data.labels.annotations import Annotation, Labels, distinct
from detectors.data.labels.orientation import mark_turned, turned_upright
from detectors.data.record import Dataset, Repair, Report, Sample
from detectors.data.splits import stated_splits
from detectors.errors import UserError
from detectors.support.console import progress_bar
from detectors.support.files import sha256_of
from detectors.support.threads import map_in_threads


def make_dataset(labels: Labels, rendering: Rendering, report: Report) -> Dataset:
    splits = stated_splits(labels.groups, lambda one: one.image, report)
    splits = {name: sorted(split, key=lambda one: str(one.image)) for name, split in splits.items()}
    annotations, in_fractions = distinct(splits), labels.format == "YOLO"
    corners = (abs(side) for one in annotations for box in one.boxes for side in box.corners)
    example = next((one.source for one in annotations if one.boxes), None)
    if example and not in_fractions and all(side <= 1 for side in corners):
        raise UserError(f"{example}: {labels.format} boxes are in pixels, but these are fractions")

    def check(one: Annotation) -> tuple[Header, int]:
        return check_image(one.image, rendering), int.from_bytes(sha256_of(one.image)[:8], "big")

    with progress_bar() as bar:
        checks = map_in_threads(check, annotations, os.cpu_count() or 1)
        checked = list(bar.track(checks, len(annotations), description="Checking images"))
    facts = dict(zip(annotations, checked, strict=True))
    remarks = Counter(note for header, _ in checked for note in header.notes)
    report.notes += [f"{count} images: {note}." for note, count in remarks.items()]
    mark_turned({one: header for one, (header, _) in facts.items()})
    numbers = {name: label for label, name in enumerate(labels.classes)}
    samples = {one: _sample(one, *facts[one], in_fractions, numbers) for one in annotations}
    report.repairs.update(repair for one in annotations for repair in one.repairs)
    by_split = {name: [samples[one] for one in split] for name, split in splits.items()}
    return Dataset(labels.format, labels.classes, by_split, report)


def _sample(
    one: Annotation, header: Header, digest: int, in_fractions: bool, numbers: Mapping[str, int]
) -> Sample:
    limits = (header.width, header.height) * 2
    given = np.array([box.corners for box in one.boxes], np.float64).reshape(-1, 4)
    whole = np.sort(given.reshape(-1, 2, 2), 1).reshape(-1, 4)
    one.repairs += [Repair.SWAPPED] * np.count_nonzero((whole != given).any(1))
    if in_fractions:
        whole *= limits
    if Repair.TURNED in one.repairs:
        whole = turned_upright(whole, header)
    # Rounded, so that the digits that a format keeps make no difference. Adding 0 clears -0.0.
    whole = whole.round(2) + 0
    clipped = whole.clip(0, limits)
    kept: dict[tuple[object, ...], int] = {}
    for index, box in enumerate(one.boxes):
        corners, inside = whole[index].tolist(), clipped[index].tolist()
        if inside[0] == inside[2] or inside[1] == inside[3]:
            one.repairs.append(Repair.EMPTY)
        elif kept.setdefault((box.name, box.kind, *corners), index) != index:
            one.repairs.append(Repair.REPEATED)
        elif inside != corners:
            one.repairs.append(Repair.CLIPPED)
    if one.source is None:
        one.repairs.append(Repair.BACKGROUND)
    boxes, objects = clipped[list(kept.values())], [one.boxes[index] for index in kept.values()]
    areas = np.array([box.area for box in objects], np.float64)
    return Sample(
        one.image,
        header.width,
        header.height,
        boxes.astype(np.float32),
        np.array([numbers[box.name] for box in objects], np.int64),
        np.array([box.kind for box in objects], np.int8),
        np.where(np.isnan(areas), box_areas(boxes), areas),
        digest,
        one.coco,
    )
