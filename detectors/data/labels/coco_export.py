"""Writes a data set as it was read, in COCO's format."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectors.data.record import Dataset, Kind, Sample
from detectors.data.splits import SPLITS
from detectors.errors import UserError
from detectors.support.files import write_file

_INFO = {"description": "Written by fracconv-detect inspect"}


def write_coco(dataset: Dataset, folder: Path) -> list[Path]:
    """A file for each split. Only files of an earlier export are replaced, or removed."""
    paths = {split: folder / f"{split}.json" for split in SPLITS}
    signature = json.dumps({"info": _INFO})[:-1].encode()
    ours = [p for p in paths.values() if p.is_file() and p.read_bytes().startswith(signature)]
    for path in (written := [paths[split] for split in dataset.splits]):
        if os.path.lexists(path) and path not in ours:
            raise UserError(f"{path} exists and is not from inspect; choose another --coco folder")
    for path, samples in zip(written, dataset.splits.values(), strict=True):
        write_file(path, json.dumps(as_coco(samples, dataset.classes, folder)).encode())
    for stale in set(ours).difference(written):
        stale.unlink()
    return written


def as_coco(samples: Sequence[Sample], classes: Sequence[str], folder: Path) -> dict[str, Any]:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, one in enumerate(samples, 1):
        name = Path(os.path.relpath(one.path.parent.resolve() / one.path.name, folder.resolve()))
        images.append(
            {"id": image_id, "file_name": name.as_posix(), "width": one.width, "height": one.height}
        )
        columns = (part.tolist() for part in (one.boxes, one.labels, one.kinds, one.areas))
        for (x1, y1, x2, y2), label, kind, area in zip(*columns, strict=True):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": label + 1,
                    "bbox": [round(side, 2) for side in (x1, y1, x2 - x1, y2 - y1)],
                    "area": round(area, 4),
                    "iscrowd": int(kind != Kind.ORDINARY),
                }
                | ({"difficult": 1} if kind == Kind.DIFFICULT else {})
            )
    categories = [{"id": label, "name": name} for label, name in enumerate(classes, 1)]
    return {"info": _INFO, "images": images, "annotations": annotations, "categories": categories}
