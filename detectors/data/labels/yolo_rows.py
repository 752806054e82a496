"""What the numbers in a YOLO label file mean."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from detectors.data.labels.annotations import Corners, around_polygon, number, read_lines
from detectors.data.labels.other_formats import refuse_other_format
from detectors.data.record import Repair, Report
from detectors.errors import UserError

# Boxes overshoot their image, but not by a whole image.
_LARGEST_FRACTION = 2
_DECIMAL_COMMAS = re.compile(r"([-+]?\d+(,\d+)?([eE][-+]?\d+)?([\s;]+|$)){5,}")


class Row(NamedTuple):
    where: str
    label: float
    values: list[float]


def read_rows(path: Path) -> list[Row]:
    rows = []
    for index, line in read_lines(path):
        if line.startswith("#"):
            continue
        if "," in line or ";" in line:
            line = line.replace(",", "." if _DECIMAL_COMMAS.fullmatch(line) else " ").replace(
                ";", " "
            )
        where = f"{path}, line {index}"
        try:
            label, *values = (number(word, where) for word in line.split() or [line])
        except UserError:
            refuse_other_format(path)
            raise
        if len(values) == 7:
            refuse_other_format(path)
        rows.append(Row(where, label, values))
    return rows


def long_rows_are_boxes(rows: Iterable[Row]) -> bool:
    """Whether rows of six values or more are boxes with more columns, and not polygons.

    One polygon may look so by chance, where a corner lies on the picture's edge. All cannot.
    """
    return all(_is_tracked(row.values) or _is_pose(row.values) for row in rows if row.values[5:])


def fifth_values_are_ids(files: Iterable[Sequence[Row]]) -> bool:
    """As CVAT and trackers write them. Unlike angles, they count up and differ within a file."""
    ids = [[row.values[4] for row in rows if len(row.values) == 5] for rows in files]
    used = {value for own in ids for value in own}
    counts_up = used in ({*range(len(used))}, {*range(1, len(used) + 1)})
    return counts_up and all(len({*own}) == len(own) for own in ids)


def _is_tracked(values: Sequence[float]) -> bool:
    """A score and an id, in either order."""
    return len(values) == 6 and (values[4].is_integer() or values[5].is_integer())


def _is_pose(values: Sequence[float]) -> bool:
    """Each keypoint is x, y and a visibility of 0, 1 or 2."""
    return len(values) % 3 == 1 and {*values[6::3]} <= {0, 1, 2}


def corners_of(
    row: Row, keypoint_columns: int, only_boxes: bool, has_ids: bool, report: Report
) -> Corners:
    where, _, values = row
    extra = len(values) - 4
    if extra == 1 and not has_ids and not 0 <= values[4] <= 1:
        raise UserError(
            f"{where}: the value after the box, {values[4]:g}, is no score. If it is a track's id, "
            "remove that column; if an angle, give the box's four corners instead"
        )
    if keypoint_columns and extra - keypoint_columns in (0, 1, 2):
        report.repairs[Repair.KEYPOINTS] += 1
    elif extra == 1 or (extra == 2 and only_boxes):
        report.repairs[Repair.COLUMNS] += 1
    elif extra > 0 and only_boxes:
        report.repairs[Repair.KEYPOINTS] += 1
    elif extra > 0 and extra % 2 == 0 and not keypoint_columns:
        return around_polygon(_fractions(values, where), report)
    elif extra:
        more = f"{keypoint_columns} for the keypoints" if keypoint_columns else "a polygon"
        raise UserError(
            f"{where}: expected a class and then 4 numbers {'and' if keypoint_columns else 'or'} "
            f"{more}, found {len(values)} values after the class"
        )
    x, y, width, height = _fractions(values[:4], where)
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _fractions(values: list[float], where: str) -> list[float]:
    if (largest := max(map(abs, values))) > _LARGEST_FRACTION:
        raise UserError(
            f"{where}: {largest:g} looks like pixels; YOLO coordinates are fractions of the "
            "image's sides, from 0 to 1"
        )
    return values
