"""YOLO: a text file of boxes for each image, with or without a data.yaml."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from detectors.data.images import IMAGE_SUFFIXES
from detectors.data.labels.annotations import Box, Groups, Labels, centred, distinct
from detectors.data.labels.finding import ImageIndex, Wanted
from detectors.data.labels.pairing import Pairing, listed_images
from detectors.data.labels.text import number, read_lines, refuse_other_format
from detectors.data.labels.yolo_config import Config, names_classes, names_in_files
from detectors.data.record import Repair, Report
from detectors.data.splits import split_of_list
from detectors.errors import UserError
from detectors.support.files import files_under

TEXT_SUFFIXES = {".txt", ".names", ".labels"}
# Boxes overshoot their image, but not by a whole image.
_LARGEST_FRACTION = 2
_DECIMAL_COMMAS = re.compile(r"([-+]?\d+(,\d+)?([eE][-+]?\d+)?([\s;]+|$)){5,}")


class Row(NamedTuple):
    where: str
    label: float
    values: list[float]


def read_yolo_folder(folder: Path, texts: Sequence[Path], report: Report) -> Labels | None:
    """As Label Studio, CVAT and FiftyOne export it. None if no text file goes with an image."""
    pairing = _pair(ImageIndex(folder), texts, report)
    if not pairing.labels:
        return None
    lists = sorted({path for path in texts if split_of_list(path)} - {*pairing.labels.values()})
    return _read_boxes(pairing.by_lists_or_folders(lists), names_in_files(texts), 0, report)


def read_yolo_config(path: Path, report: Report) -> Labels:
    config = Config(path)
    root, places = config.locate_splits(report)
    whole = functools.cache(lambda: ImageIndex(root))
    groups: dict[str, list[Path]] = defaultdict(list)
    for split, place in places:
        if not place.is_dir():
            groups[split] += _at_stated_paths(place, root) or listed_images(whole(), place, report)
        elif images := files_under(place, IMAGE_SUFFIXES):
            groups[split] += images
        else:
            raise UserError(f"{place} holds no images")
    chosen = {image for group in groups.values() for image in group}
    tops = {top for folder in {image.parent for image in chosen} for top in _tops(folder, root)}
    tops = {top for top in tops if not tops.intersection(top.parents)} or {root}
    files = [f for top in sorted(tops) for f in files_under(top, IMAGE_SUFFIXES | TEXT_SUFFIXES)]
    texts = [file for file in files if file.suffix.lower() in TEXT_SUFFIXES]
    images = sorted({*files, *chosen} - {*texts}, key=str)
    pairing = _pair(ImageIndex(Path(os.path.commonpath(tops)), images), texts, report)
    if left_out := len(pairing.labels.keys() - chosen):
        report.notes.append(f"Left out {left_out} labelled images that belong to no split.")
    annotations = pairing.annotations(groups, all(place.is_dir() for _, place in places))
    return _read_boxes(annotations, config.class_names(texts), config.keypoint_columns(), report)


def _pair(index: ImageIndex, texts: Sequence[Path], report: Report) -> Pairing:
    return Pairing(
        index, [Wanted(path, path.stem) for path in texts if not names_classes(path)], report
    )


def _at_stated_paths(path: Path, root: Path) -> list[Path]:
    """A list's images, if every line leads to one."""
    lines = [line.replace("\\", "/") for line in read_lines(path).values()]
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


def _read_boxes(groups: Groups, names: dict[float, str], keypoints: int, report: Report) -> Labels:
    """Fills in the `groups`. `keypoints` is the number of columns that the config gives them."""
    files = {one: _read_rows(one.source) for one in distinct(groups) if one.source}
    rows = [row for own in files.values() for row in own]
    # One polygon may look like a box with more columns, if a corner lies on the edge. All cannot.
    only_boxes = all(_may_be_a_box(row.values) for row in rows)
    has_ids = _fifth_values_are_ids(files.values())
    if not names:
        used = sorted({row.label for row in rows if row.label.is_integer() and row.label >= 0})
        names = {label: str(int(label)) for label in used}
    if all(name == str(int(label)) for label, name in names.items()):
        report.notes.append("Nothing names the classes, so they go by their numbers.")
    for one, own in files.items():
        for where, label, values in own:
            repair = _meaning(values, keypoints, only_boxes, has_ids, where)
            is_polygon = repair is Repair.POLYGON
            if (largest := max(map(abs, values if is_polygon else values[:4]))) > _LARGEST_FRACTION:
                raise UserError(
                    f"{where}: {largest:g} looks like pixels; YOLO coordinates are fractions of "
                    "the image's sides, from 0 to 1"
                )
            if label not in names:
                raise UserError(f"{where}: class {label:g} is not among the {len(names)} names")
            corners = one.around_polygon(values) if is_polygon else centred(*values[:4])
            one.boxes.append(Box(names[label], corners))
            one.repairs += [repair] if repair and not is_polygon else []
    return Labels("YOLO", list(dict.fromkeys(names.values())), groups)


def _read_rows(path: Path) -> list[Row]:
    rows = []
    for index, line in read_lines(path).items():
        if line.startswith("#"):
            continue
        comma = "." if "," in line and _DECIMAL_COMMAS.fullmatch(line) else " "
        columns = line.replace(",", comma).replace(";", " ").split() or [line]
        where = f"{path}, line {index}"
        try:
            label, *values = (number(column, where) for column in columns)
        except UserError:
            refuse_other_format(path)
            raise
        if len(values) == 7:  # VisDrone's rows are all numbers too.
            refuse_other_format(path)
        rows.append(Row(where, label, values))
    return rows


def _may_be_a_box(values: Sequence[float]) -> bool:
    if len(values) == 6:  # Then a score and an id, in either order.
        return values[4].is_integer() or values[5].is_integer()
    # Each keypoint is x, y and a visibility of 0, 1 or 2.
    return len(values) < 6 or (len(values) % 3 == 1 and {*values[6::3]} <= {0, 1, 2})


def _fifth_values_are_ids(files: Iterable[Sequence[Row]]) -> bool:
    """As CVAT and trackers write them. Unlike angles, they count up and differ within a file."""
    ids = [[row.values[4] for row in rows if len(row.values) == 5] for rows in files]
    used = {value for own in ids for value in own}
    counts_up = used in ({*range(len(used))}, {*range(1, len(used) + 1)})
    return counts_up and all(len({*own}) == len(own) for own in ids)


def _meaning(
    values: Sequence[float], keypoints: int, only_boxes: bool, has_ids: bool, where: str
) -> Repair | None:
    """What the values after the first four are, if there are any."""
    if (extra := len(values) - 4) == 0:
        return None
    if extra == 1 and not has_ids and not 0 <= values[4] <= 1:
        raise UserError(
            f"{where}: the value after the box, {values[4]:g}, is no score. If it is a track's id, "
            "remove that column; if an angle, give the box's four corners instead"
        )
    if (keypoints and extra - keypoints in (0, 1, 2)) or (extra > 2 and only_boxes):
        return Repair.KEYPOINTS
    if extra == 1 or (extra == 2 and only_boxes):
        return Repair.COLUMNS
    if extra > 0 and extra % 2 == 0 and not keypoints:
        return Repair.POLYGON
    more = f"and {keypoints} for the keypoints" if keypoints else "or a polygon"
    raise UserError(
        f"{where}: expected a class and then 4 numbers {more}, "
        f"found {len(values)} values after the class"
    )
