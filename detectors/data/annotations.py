"""What the readers find, and its way into the record: checked against the images, and repaired."""

import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detectors.data.images import Header, check_image
from detectors.data.record import SPLITS, Dataset, Kind, Sample
from detectors.errors import UserError
from detectors.support.console import progress_bar
from detectors.support.threads import map_in_threads


class Box(NamedTuple):
    name: str
    corners: tuple[float, float, float, float]
    kind: Kind = Kind.ORDINARY


@dataclass(slots=True)
class Annotation:
    image: Path
    source: Path | None = None  # None if the image has no label file.
    boxes: list[Box] = field(default_factory=list)
    declared_size: tuple[float, float] | None = None
    normalised: bool = False  # Corners are fractions of the picture's sides.


def clean_name(name: object) -> str:
    # macOS writes an accent as a letter of its own.
    return unicodedata.normalize("NFC", str(name).strip())


def class_name(name: object, where: str) -> str:
    """One line of text: colour codes and other control characters would act on a terminal."""
    text = re.sub(r"\x1b\[[\d;]*m", "", "" if name is None else str(name))
    if not (text := clean_name(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", text))):
        raise UserError(f"{where}: the class has no name")
    return text


def number(value: object, where: str) -> float:
    try:
        result = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise UserError(f"{where}: expected a number, found {value!r}")
    return result


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None
    return [(index, line.strip()) for index, line in enumerate(text.split("\n"), 1) if line.strip()]


def assemble(
    format: str, classes: Sequence[str], splits: Mapping[str, Sequence[Annotation]]
) -> Dataset:
    if "train" in splits and not splits["train"]:
        raise UserError("the train split lists no images")
    dataset = Dataset(format, list(classes), {})
    labels = {name: label for label, name in enumerate(classes)}
    with progress_bar() as bar:
        for split in (name for name in SPLITS if splits.get(name)):
            annotations = sorted(splits[split], key=lambda one: str(one.image))
            headers = map_in_threads(
                check_image, (one.image for one in annotations), os.cpu_count() or 1
            )
            tracked = bar.track(headers, len(annotations), description=f"Checking {split} images")
            dataset.splits[split] = [
                _sample(annotation, header, labels, dataset.repairs)
                for annotation, header in zip(annotations, tracked, strict=True)
            ]
    return dataset


def _sample(
    annotation: Annotation, header: Header, labels: Mapping[str, int], repairs: Counter[str]
) -> Sample:
    limits = np.array(header[:2] * 2)
    given = np.array([box.corners for box in annotation.boxes], np.float64).reshape(-1, 4)
    ordered = np.sort(given.reshape(-1, 2, 2), 1).reshape(-1, 4)
    repairs["boxes with swapped corners put in order"] += int((ordered != given).any(1).sum())
    if annotation.normalised:
        ordered *= limits
    if _is_declared_unrotated(annotation, header):
        ordered = _turned(ordered, header)
        repairs["images whose boxes were turned upright with them"] += 1
    # Rounded, so that the digits that a format keeps make no difference.
    ordered = ordered.round(2)
    boxes = ordered.clip(0, limits)
    kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
    repairs["boxes clipped to the image"] += int(((boxes != ordered).any(1) & kept).sum())
    repairs["boxes without area dropped"] += int((~kept).sum())
    repairs["images without a label file kept as background"] += annotation.source is None
    return Sample(
        annotation.image,
        header.width,
        header.height,
        boxes[kept].astype(np.float32) + 0,  # Adding 0 turns -0.0 into 0.0.
        np.array([labels[box.name] for box in annotation.boxes], np.int64)[kept],
        np.array([box.kind for box in annotation.boxes], np.int8)[kept],
    )


def _is_declared_unrotated(annotation: Annotation, header: Header) -> bool:
    declared = annotation.declared_size
    if declared is None or min(declared) <= 0:
        return False

    def matches(*size: int) -> bool:
        return all(abs(a - b) <= max(2, 0.01 * b) for a, b in zip(declared, size, strict=True))

    if matches(header.width, header.height):
        return False
    if header.orientation > 4 and matches(header.height, header.width):
        return True
    raise UserError(
        f"{annotation.source} declares {declared[0]:g} x {declared[1]:g} pixels, but "
        f"{annotation.image} has {header.width} x {header.height}"
    )


def _turned(boxes: np.ndarray, header: Header) -> np.ndarray:
    """EXIF orientations 5 to 8 swap the axes, and then mirror none, x, both or y."""
    boxes = boxes[:, [1, 0, 3, 2]]
    if header.orientation in (6, 7):
        boxes[:, [0, 2]] = header.width - boxes[:, [2, 0]]
    if header.orientation in (7, 8):
        boxes[:, [1, 3]] = header.height - boxes[:, [3, 1]]
    return boxes
