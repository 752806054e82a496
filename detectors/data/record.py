"""The one in-memory form of a data set, whatever format it came in."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detectors.errors import UserError


class Kind(IntEnum):
    ORDINARY = 0
    DIFFICULT = 1  # Trained on, but ignored in scoring.
    CROWD = 2  # Neither trained on nor scored.


class CocoIds(NamedTuple):
    """How an image's COCO file numbers things, and so how a results file for it does."""

    image: str
    categories: Mapping[str, str]  # From id to class name.


@dataclass(frozen=True, slots=True)
class Sample:
    path: Path
    width: int
    height: int
    boxes: np.ndarray  # (n, 4) float32: x1, y1, x2, y2 on the upright picture
    labels: np.ndarray  # (n,) int64
    kinds: np.ndarray  # (n,) of Kind
    areas: np.ndarray  # (n,) float64: the object's own if the labels give it, else its box's
    digest: int  # 64 bits of a hash of the image file
    coco: CocoIds | None = None

    @property
    def has_objects(self) -> bool:
        return bool((self.kinds == Kind.ORDINARY).any())


class Repair(Enum):
    """Each value follows a count in the report."""

    FOUND_ELSEWHERE = "images found under another name or folder"
    BACKGROUND = "images without a label file kept as background"
    POLYGON = "polygons or oriented boxes made upright boxes"
    ROTATED = "rotated boxes replaced by the box around them"
    ANGLE = "boxes taken as upright despite their angle or theta"
    KEYPOINTS = "boxes whose keypoints were passed over"
    COLUMNS = "scores or track ids beside boxes passed over"
    SCORE = "scores beside boxes passed over"
    PART = "boxes of parts passed over"
    IGNORED = "boxes marked ignore, neither trained on nor scored"
    MARKED = "boxes marked difficult or as a crowd in another way than their format's own"
    WRAPPED = "objects read from inside a wrapper, or from a tag in capitals"
    DELETED = "objects marked deleted dropped"
    SWAPPED = "boxes with swapped corners put in order"
    CLIPPED = "boxes clipped to the image"
    EMPTY = "boxes without area dropped"
    REPEATED = "repeated boxes dropped"
    TURNED = "images whose boxes were turned upright with them"
    NOT_TURNED = "images whose boxes lie on the upright picture despite the declared size"
    MAYBE_STORED = "EXIF-turned images whose boxes fit either way, taken as on the stored picture"
    MAYBE_UPRIGHT = "EXIF-turned images whose boxes fit either way, taken as on the upright picture"


# Release 0.1.0 read other boxes from such files.
_SINCE_RELEASE = {Repair.ROTATED, Repair.KEYPOINTS, Repair.COLUMNS, Repair.IGNORED, Repair.DELETED}
_SINCE_RELEASE |= {Repair.REPEATED, Repair.TURNED, Repair.NOT_TURNED, Repair.MARKED, Repair.WRAPPED}


@dataclass
class Report:
    """What was converted, skipped or dropped on the way in."""

    repairs: Counter[Repair] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def counts(self) -> dict[str, int]:
        return {repair.value: self.repairs[repair] for repair in Repair if self.repairs[repair]}

    def changed_since_release(self) -> bool:
        """If so, the fingerprint in a run of release 0.1.0 cannot be compared with ours."""
        return any(self.repairs[repair] for repair in _SINCE_RELEASE)

    def lines(self) -> list[str]:
        repairs = ", ".join(f"{count} {what}" for what, count in self.counts().items())
        return [*self.notes, *([f"Repairs: {repairs}."] if repairs else [])]


@dataclass(frozen=True)
class Dataset:
    format: str
    classes: list[str]
    splits: dict[str, list[Sample]]
    report: Report

    def split(self, name: str) -> list[Sample]:
        if (samples := self.splits.get(name)) is None:
            raise UserError(f"the data has no {name!r} split; it has {', '.join(self.splits)}")
        if not any(one.has_objects for one in samples):
            raise UserError(f"the {name} split has no boxes in its {len(samples)} images")
        return samples

    def with_splits(self, splits: dict[str, list[Sample]], *notes: str) -> "Dataset":
        report = Report(self.report.repairs, [*self.report.notes, *notes])
        return dataclasses.replace(self, splits=splits, report=report)

    def with_classes(self, classes: Sequence[str]) -> "Dataset":
        """The same boxes, numbered as in `classes`. Our other classes follow those."""
        numbers = {name: k for k, name in enumerate(dict.fromkeys([*classes, *self.classes]))}
        renumbered = np.array([numbers[name] for name in self.classes], np.int64)
        splits = {
            name: [dataclasses.replace(one, labels=renumbered[one.labels]) for one in samples]
            for name, samples in self.splits.items()
        }
        return dataclasses.replace(self, classes=list(numbers), splits=splits)

    def fingerprint(self) -> str:
        """Changes with the classes, boxes and image files, but not when the folder moves.

        Every resume.pt holds one, so the recipe must stay as it is.
        """
        digest = hashlib.sha256(repr(self.classes).encode())
        for name in ("train", "val"):
            for one in self.splits[name]:
                facts = name, one.path.name, one.path.stat().st_size, one.width, one.height
                digest.update(repr(facts).encode())
                digest.update(one.boxes.tobytes() + one.labels.tobytes() + one.kinds.tobytes())
        return digest.hexdigest()[:16]


def box_sizes(samples: Sequence[Sample], image_size: int) -> np.ndarray:
    """(n, 2): the width and height of the boxes to train on, once letterboxed."""
    sizes = [
        (one.boxes[:, 2:] - one.boxes[:, :2])[one.kinds != Kind.CROWD]
        * (image_size / max(one.width, one.height))
        for one in samples
    ]
    return np.concatenate(sizes)


def natural_image_size(samples: Sequence[Sample]) -> int:
    """The typical long side, as a multiple of 32 and at most 640."""
    long_side = np.median([max(one.width, one.height) for one in samples])
    return int(np.clip(np.ceil(long_side / 32) * 32, 64, 640))
