"""Opens whatever the user gave as DATA."""

import os
from functools import partial
from pathlib import Path

from detectors.data.demo import demo_folder
from detectors.data.images import AUTOMATIC, Rendering
from detectors.data.labels.annotations import Labels
from detectors.data.labels.coco import read_coco
from detectors.data.labels.repairs import make_dataset
from detectors.data.labels.text import holds_boxes, refuse_other_format
from detectors.data.labels.voc import read_voc
from detectors.data.labels.yolo import TEXT_SUFFIXES, read_yolo_config, read_yolo_folder
from detectors.data.labels.yolo_config import YAML_SUFFIXES, config_among
from detectors.data.record import Dataset, Report
from detectors.errors import UserError
from detectors.support.files import files_under


def open_dataset(data: str | os.PathLike[str], rendering: Rendering = AUTOMATIC) -> Dataset:
    """With the splits that the data states. splits.py adapts them to each command."""
    report = Report()
    if data == "demo":
        data = demo_folder()
        report.notes.append("These scenes are synthetic: their scores say nothing of real data.")
    dataset = make_dataset(_read(Path(os.path.abspath(data)), report), rendering, report)
    if not any(len(one.boxes) for samples in dataset.splits.values() for one in samples):
        images = sum(map(len, dataset.splits.values()))
        raise UserError(f"{data}: found no boxes for its {images} images")
    for name in sorted({"train", "val"} & dataset.splits.keys()):
        dataset.split(name)
    return dataset


def _read(path: Path, report: Report) -> Labels:
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    if path.is_dir():
        return _read_folder(path, report)
    if path.suffix.lower() in YAML_SUFFIXES:
        return read_yolo_config(path, report)
    if path.suffix.lower() == ".json" and (labels := read_coco(path.parent, [path], report)):
        return labels
    refuse_other_format(path)
    raise UserError(
        f"{path}: expected a folder, a YOLO data.yaml or a COCO .json that lists images"
    )


def _read_folder(folder: Path, report: Report) -> Labels:
    if config := config_among(sorted(folder.glob("[!.]*"))):
        return read_yolo_config(config, report)
    files = files_under(
        folder, {".xml", ".json", ".geojson", ".csv", *TEXT_SUFFIXES, *YAML_SUFFIXES}
    )
    # GIS programs leave .aux.xml beside the rasters that they open.
    files = [file for file in files if not file.name.endswith(".aux.xml")]
    xml, json, texts = (
        [file for file in files if file.suffix.lower() in suffixes]
        for suffixes in ({".xml"}, {".json"}, TEXT_SUFFIXES)
    )
    coco = partial(read_coco, folder, json, report)
    voc = partial(read_voc, folder, xml, texts, report)
    yolo = partial(read_yolo_folder, folder, texts, report)
    readers = [voc, coco] if len(xml) > len(json) else [coco, voc]
    # A few stray XML files must not turn the rest of a YOLO set into backgrounds.
    stems = {file.stem for file in xml}
    if xml and len(xml) < sum(holds_boxes(file) for file in texts if file.stem not in stems):
        readers.insert(0, yolo)
    for reader in readers:
        if labels := reader():
            return labels
    if config := config_among(files):
        return read_yolo_config(config, report)
    if labels := yolo():
        return labels
    # One file of each folder and kind is enough to tell.
    for file in {(file.parent, file.suffix): file for file in files}.values():
        refuse_other_format(file)
    for file in filter(holds_boxes, texts):
        raise UserError(f"{file}: no image under {folder} is called {file.stem}")
    raise UserError(f"{folder} holds no YOLO, Pascal VOC or COCO labels")
