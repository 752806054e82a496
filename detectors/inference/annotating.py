"""Detections as a data set, for people to correct."""

import contextlib
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from detectors.data.geometry import box_areas
from detectors.data.labels.coco_export import as_coco
from detectors.data.record import Sample
from detectors.data.scenes import Scene
from detectors.errors import UserError
from detectors.inference.result import Result
from detectors.inference.sources import Source, name_drawing
from detectors.support.files import replacing

DATA_SET = "pre-annotated"


class DataSet:
    """It has copies of the pictures, so that no reader takes the drawings for them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.samples: list[Sample] = []

    def add(self, source: Source, scene: Scene, result: Result) -> None:
        name = f"{source.name}-{result.frame:06}.jpg" if source.is_video else source.name
        with replacing(path := self.folder / "images" / _flat(name), False) as temporary:
            if isinstance(source.content, Path) and not source.is_video:
                shutil.copyfile(source.content, temporary)
                for suffix in (".aux.xml", ".msk"):  # They say which pixels have no data.
                    if os.path.isfile(sidecar := f"{source.content}{suffix}"):
                        shutil.copyfile(sidecar, f"{path}{suffix}")
            else:
                Image.fromarray(scene.whole()).save(temporary, quality=95)
        boxes, labels = result.boxes, result.labels
        kinds, areas = np.zeros_like(labels), box_areas(boxes)
        self.samples.append(Sample(path, scene.width, scene.height, boxes, labels, kinds, areas, 0))

    def write_coco(self, classes: list[str]) -> None:
        content = as_coco(sorted(self.samples, key=lambda one: one.path), classes, self.folder)
        content["info"] = {"description": "Written by fracconv-detect predict"}
        (self.folder / "annotations.json").write_text(json.dumps(content))

    def write_yolo(self, classes: list[str]) -> None:
        (self.folder / "labels").mkdir()
        for one in self.samples:
            low, high = np.split(one.boxes / ([one.width, one.height] * 2), 2, axis=1)
            rows = np.column_stack([one.labels, (low + high) / 2, high - low])
            np.savetxt(
                self.folder / "labels" / f"{one.path.stem}.txt", rows, "%d %.6f %.6f %.6f %.6f"
            )
        config = yaml.safe_dump({"train": "images", "names": classes}, allow_unicode=True)
        (self.folder / "data.yaml").write_text(config, "utf-8")


def _flat(name: str) -> str:
    """Without folders, as labelling tools go by a file's name alone."""
    return name_drawing(name).replace("/", "-")


@contextlib.contextmanager
def open_data_set(
    out: Path, kind: str, sources: Sequence[Source], classes: list[str]
) -> Iterator[DataSet]:
    """It appears whole or not at all, and never in the place of one that may have been edited."""
    if os.path.lexists(out / DATA_SET):
        raise UserError(f"this would replace {out / DATA_SET}; move it, or choose another --out")
    names = (Path(_flat(f"{one.name}-N.jpg" if one.is_video else one.name)) for one in sources)
    counts = Counter(name.with_suffix(".txt") if kind == "yolo" else name for name in names)
    if shared := [name for name, count in counts.items() if count > 1]:
        raise UserError(f"two sources would share {shared[0]} among the labels; rename one")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as temporary:
        (folder := Path(temporary, DATA_SET)).mkdir()
        yield (data := DataSet(folder))
        (data.write_coco if kind == "coco" else data.write_yolo)(classes)
        folder.rename(out / DATA_SET)
