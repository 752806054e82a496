"""The one in-memory form of a data set, whatever format it came in."""

import dataclasses
import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import numpy as np

from detectors.errors import UserError

SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_called(name: str) -> str | None:
    """The split that a folder or key such as "Valid" or "train2017" stands for."""
    return _SPLIT_NAMES.get(re.sub(r"[-_ ]?\d*$", "", name.lower()))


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


@dataclass
class Dataset:
    format: str
    classes: list[str]
    splits: dict[str, list[Sample]]
    repairs: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def split(self, name: str) -> list[Sample]:
        samples = self.splits.get(split_called(name) or name)
        if samples is None:
            raise UserError(f"the data has no {name!r} split; it has {', '.join(self.splits)}")
        if not any((sample.kinds == Kind.ORDINARY).any() for sample in samples):
            raise UserError(f"the {name} split has no boxes in its {len(samples)} images")
        return samples

    def with_classes(self, classes: Sequence[str]) -> "Dataset":
        """The same boxes, numbered as in `classes`. Our other classes follow those."""
        merged = list(dict.fromkeys([*classes, *self.classes]))
        renumbered = np.array([merged.index(name) for name in self.classes], np.int64)
        splits = {
            name: [dataclasses.replace(one, labels=renumbered[one.labels]) for one in samples]
            for name, samples in self.splits.items()
        }
        return dataclasses.replace(self, classes=merged, splits=splits)

    def holding_out(self, source: str = "train") -> "Dataset":
        """Splits `source` into train and a tenth for val, drawn the same way every time."""
        samples, random = self.splits[source], np.random.RandomState(0)
        labelled = np.array([(one.kinds == Kind.ORDINARY).any() for one in samples], bool)
        if labelled.sum() < 2:
            return self
        held: set[int] = set()
        for group, at_least in ((np.flatnonzero(labelled), 1), (np.flatnonzero(~labelled), 0)):
            held.update(random.permutation(group)[: max(round(len(group) / 10), at_least)])
        splits = {
            "train": [one for index, one in enumerate(samples) if index not in held],
            "val": [one for index, one in enumerate(samples) if index in held],
        }
        others = {name: rest for name, rest in self.splits.items() if name not in (source, "train")}
        note = (
            f"No separate validation split: held out {len(held)} of the {len(samples)} "
            f"{source} images, a seeded tenth."
        )
        return dataclasses.replace(self, splits=splits | others, notes=[*self.notes, note])

    def fingerprint(self) -> str:
        """Changes with the classes, boxes and image files, but not when the folder moves."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for name in ("train", "val"):
            for one in self.splits[name]:
                facts = name, one.path.name, one.path.stat().st_size, one.width, one.height
                digest.update(repr(facts).encode())
                digest.update(one.boxes.tobytes() + one.labels.tobytes() + one.kinds.tobytes())
        return digest.hexdigest()[:16]

    def summary(self) -> list[str]:
        repairs = ", ".join(f"{count} {what}" for what, count in self.repairs.items() if count)
        return [*self.notes, *([f"Repairs: {repairs}."] if repairs else [])]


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
