"""Opens whatever the user gave as DATA."""

import os
import re
from pathlib import Path

from detectors.data.coco import read_coco
from detectors.data.demo import demo_folder
from detectors.data.record import Dataset
from detectors.data.voc import annotation_files, read_voc
from detectors.data.yolo import read_yolo
from detectors.errors import UserError
from detectors.support.files import files_under

_YAML = (".yaml", ".yml")


def open_dataset(data: str | os.PathLike[str]) -> Dataset:
    if data == "demo":
        dataset = read_yolo(demo_folder() / "data.yaml")
        dataset.notes.append("These scenes are synthetic: their scores say nothing of real data.")
        return dataset
    dataset = _read(Path(os.path.abspath(data)))
    if not any(len(one.boxes) for samples in dataset.splits.values() for one in samples):
        images = sum(map(len, dataset.splits.values()))
        raise UserError(f"{data}: found no boxes for its {images} images")
    for name in {"train", "val"} & dataset.splits.keys():
        dataset.split(name)
    if "train" in dataset.splits and "val" not in dataset.splits:
        return dataset.holding_out()
    shared = {one.path for one in dataset.splits.get("train", [])}
    if count := len(shared.intersection(one.path for one in dataset.splits.get("val", []))):
        dataset.notes.append(f"{count} validation images are also training images.")
    return dataset


def _read(path: Path) -> Dataset:
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    if path.is_file():
        if path.suffix.lower() in _YAML:
            return read_yolo(path)
        if path.suffix.lower() == ".json":
            return read_coco(path)
        raise UserError(f"{path}: expected a folder, a YOLO data.yaml or a COCO .json")
    if config := _yolo_config(path):
        return read_yolo(config)
    xml_files, json_files = len(annotation_files(path)), len(files_under(path, {".json"}))
    if xml_files or json_files:
        return read_voc(path) if xml_files > json_files else read_coco(path)
    raise UserError(f"{path} holds no YOLO data.yaml, Pascal VOC XML or COCO JSON")


def _yolo_config(folder: Path) -> Path | None:
    files = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in _YAML]
    configs = [path for path in files if path.stem.lower() == "data"] or [
        path for path in files if re.search(rb"(?m)^\W*(train|val)\s*:", path.read_bytes())
    ]
    if len(configs) > 1:
        raise UserError(f"{folder} holds both {configs[0].name} and {configs[1].name}; name one")
    return configs[0] if configs else None
