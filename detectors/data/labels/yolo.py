"""YOLO: a text file of boxes for each image, with or without a data.yaml."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from detectors.data.images import IMAGE_SUFFIXES
from detectors.data.labels import yolo_config
from detectors.data.labels.annotations import Annotation, Box, Labels, read_lines
from detectors.data.labels.finding import ImageIndex, Wanted
from detectors.data.labels.pairing import (
    group_images,
    holds_boxes,
    listed_images,
    pair_up,
    refuse_mixed_formats,
)
from detectors.data.labels.yolo_rows import (
    corners_of,
    fifth_values_are_ids,
    long_rows_are_boxes,
    read_rows,
)
from detectors.data.record import Report
from detectors.data.splits import split_of_list
from detectors.errors import UserError
from detectors.support.files import files_under

_TEXT = {".txt", ".names", ".labels"}


def read_yolo_config(path: Path, report: Report) -> Labels:
    config = yolo_config.read_config(path)
    root, places = yolo_config.locate_splits(config, path, report)
    whole = functools.cache(lambda: ImageIndex(root))
    groups: dict[str, list[Path]] = defaultdict(list)
    for split, place in places:
        if not place.is_dir():
            groups[split] += _at_stated_paths(place, root) or listed_images(whole(), place, report)
        elif images := files_under(place, IMAGE_SUFFIXES):
            groups[split] += images
        else:
            raise UserError(f"{place} holds no images")
    chosen = dict.fromkeys(image for group in groups.values() for image in group)
    tops = {top for folder in {image.parent for image in chosen} for top in _tops(folder, root)}
    tops = {top for top in tops if not tops.intersection(top.parents)} or {root}
    files = [file for top in sorted(tops) for file in files_under(top, IMAGE_SUFFIXES | _TEXT)]
    texts = [file for file in files if file.suffix.lower() in _TEXT]
    index = ImageIndex(
        Path(os.path.commonpath(tops)), sorted({*files, *chosen} - {*texts}, key=str)
    )
    labels, orphans = pair_up(index, _label_files(texts), report)
    # A list picks some of a folder's images, but a folder must have them all.
    used = {labels[image].parent for image in chosen if image in labels}
    orphans = [one for one in orphans if one.source.parent in used or not used]
    _check_orphans(index, orphans, all(place.is_dir() for _, place in places), report)
    if left_out := len(labels.keys() - chosen.keys()):
        report.notes.append(f"Left out {left_out} labelled images that belong to no split.")
    name_files = _name_files(sorted(path.parent.iterdir())) or _name_files(texts)
    names = yolo_config.class_names(config, path, name_files)
    return _read(groups, labels, names, yolo_config.keypoint_columns(config, path), report)


def read_yolo_folder(folder: Path, report: Report) -> Labels | None:
    """As Label Studio, CVAT and FiftyOne export it. None if no text file goes with an image."""
    index, texts = ImageIndex(folder), files_under(folder, _TEXT)
    labels, orphans = pair_up(index, _label_files(texts), report)
    if not labels:
        return None
    lists = sorted({path for path in texts if split_of_list(path)} - {*labels.values()})
    _check_orphans(index, [one for one in orphans if one.source not in lists], not lists, report)
    names = yolo_config.class_names({}, folder, _name_files(texts))
    return _read(group_images(index, labels, lists, report), labels, names, 0, report)


def _at_stated_paths(path: Path, root: Path) -> list[Path]:
    """A list's images, if every line leads to one."""
    lines = [line.replace("\\", "/") for _, line in read_lines(path)]
    for folder in (path.parent, root):
        if all(os.path.isfile(folder / line) for line in lines):
            return [Path(os.path.abspath(folder / line)) for line in lines]
    return []


def _tops(images: Path, root: Path) -> list[Path]:
    """Where a folder's images and labels lie. `root` may hold much else, such as predictions."""
    for folder in (images, *images.parents):
        if folder.name.lower() in ("images", "jpegimages"):
            for labels in filter(Path.is_dir, map(folder.with_name, ("labels", "Labels"))):
                return [folder, labels]
    return [root if images.is_relative_to(root) and not any(images.glob("*.txt")) else images]


def _name_files(files: Iterable[Path]) -> list[Path]:
    return [
        file for file in files if file.name == "classes.txt" or file.suffix in (".names", ".labels")
    ]


def _label_files(texts: Sequence[Path]) -> list[Wanted]:
    names = {*_name_files(texts)}
    return [Wanted(path, path.stem) for path in texts if path not in names]


def _check_orphans(
    index: ImageIndex, orphans: Sequence[Wanted], fatal: bool, report: Report
) -> None:
    with_boxes = [one for one in orphans if holds_boxes(one.source)]
    if with_boxes and fatal:
        raise index.not_found(with_boxes[0])
    if with_boxes:
        report.notes.append(f"Left out {len(with_boxes)} label files that have no image.")


def _read(
    groups: Mapping[str, Sequence[Path]],
    labels: Mapping[Path, Path],
    names: dict[float, str],
    keypoint_columns: int,
    report: Report,
) -> Labels:
    images = dict.fromkeys(image for group in groups.values() for image in group)
    refuse_mixed_formats(images, labels)
    rows = {image: read_rows(labels[image]) if image in labels else [] for image in images}
    every_row = [row for own in rows.values() for row in own]
    only_boxes, has_ids = long_rows_are_boxes(every_row), fifth_values_are_ids(rows.values())
    if not names:
        used = sorted({row.label for row in every_row if row.label.is_integer() and row.label >= 0})
        names = {label: str(int(label)) for label in used}
    if all(name == str(int(label)) for label, name in names.items()):
        report.notes.append("Nothing names the classes, so they go by their numbers.")
    annotations = {}
    for image, own in rows.items():
        one = annotations[image] = Annotation(image, labels.get(image))
        for row in own:
            corners = corners_of(row, keypoint_columns, only_boxes, has_ids, report)
            if row.label not in names:
                raise UserError(
                    f"{row.where}: class {row.label:g} is not among the {len(names)} names"
                )
            one.boxes.append(Box(names[row.label], corners))
    by_split = {
        split: [annotations[i] for i in dict.fromkeys(group)] for split, group in groups.items()
    }
    return Labels("YOLO", list(dict.fromkeys(names.values())), by_split, normalised=True)
