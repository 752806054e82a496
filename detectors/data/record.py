"""The one in-memory form of a data set, whatever format it came in."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import numpy as np

from detectors.errors import UserError


class Kind(IntEnum):
    ORDINARY = 0
    DIFFICULT = 1  # Trained on, but ignored in scoring.
    CROWD = 2  # Neither trained on nor scored.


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

    @property
    def has_objects(self) -> bool:
        return bool((self.kinds == Kind.ORDINARY).any())


@dataclass
class Report:
    """What was converted, skipped or dropped on the way in."""

    repairs: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        repairs = ", ".join(f"{count} {what}" for what, count in self.repairs.items() if count)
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
