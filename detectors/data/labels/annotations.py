"""What the readers find, and the spellings and attributes that mean the same in every format."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from detectors.data.record import CocoIds, Kind, Repair, Report
from detectors.errors import UserError

Corners = tuple[float, float, float, float]


class Box(NamedTuple):
    name: str
    corners: Corners
    kind: Kind = Kind.ORDINARY
    area: float = math.nan  # The object's own, if the file gives it.


@dataclass(slots=True)
class Annotation:
    image: Path
    source: Path | None = None  # None if the image has no label file.
    boxes: list[Box] = field(default_factory=list)
    declared_size: tuple[float, float] | None = None
    coco: CocoIds | None = None


class Labels(NamedTuple):
    """A reader's result."""

    format: str
    classes: list[str]
    groups: dict[str, list[Annotation]]  # By split, or under splits.ALL.
    normalised: bool = False  # Corners are fractions of the picture's sides.


def clean_name(name: object) -> str:
    # macOS writes an accent as a letter of its own.
    return unicodedata.normalize("NFC", str(name).strip())


def class_name(name: object, where: str) -> str:
    """One line of text: colour codes and other control characters would act on a terminal."""
    text = re.sub(r"\x1b\[[\d;]*m", "", "" if name is None else str(name))
    if not (text := clean_name(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", text))):
        raise UserError(f"{where}: the class has no name")
    return text


def number(value: object, where: str) -> float:
    # A decimal comma, unless it may as well separate thousands, as in 1,250.
    if isinstance(value, str) and "," in value and not re.search(r"\b[1-9]\d?\d?,\d{3}\b", value):
        value = value.replace(",", ".")
    try:
        result = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise UserError(f"{where}: expected a number, found {value!r:.60}")
    return result


def not_utf_8(path: Path, error: UnicodeDecodeError) -> UserError:
    line = error.object[: error.start].count(b"\n") + 1
    return UserError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8")


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf_8(path, error) from None
    return [(index, line.strip()) for index, line in enumerate(text.split("\n"), 1) if line.strip()]


def around_polygon(points: Sequence[float], report: Report) -> Corners:
    """`points` is x, y, x, y and so on."""
    report.repairs[Repair.POLYGON] += 1
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def around_rotated(corners: Corners, radians: float, report: Report) -> Corners:
    """The upright box around one that is turned about its centre."""
    report.repairs[Repair.ROTATED] += 1
    x1, y1, x2, y2 = corners
    width, height, cos, sin = map(abs, (x2 - x1, y2 - y1, math.cos(radians), math.sin(radians)))
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    return x - across, y - down, x + across, y + down


def with_attributes(box: Box, attributes: Mapping[str, object], where: str, report: Report) -> Box:
    """Applies what a COCO annotation or a VOC object says beside its box. Keys are lower case."""

    def is_set(key: str) -> bool:
        return str(attributes.get(key)).strip().lower() in ("1", "1.0", "true", "yes")

    def value(key: str) -> float:
        return number(str(attributes.get(key) or "").strip() or 0, f"{where}, {key}")

    if degrees := value("rotation") % 360:
        box = box._replace(corners=around_rotated(box.corners, math.radians(degrees), report))
    # Sets that give an angle or a theta give it beside a box that is upright already.
    for key in attributes.keys() & {"angle", "theta"}:
        passed_over = str(attributes[key]).strip() not in ("0", "0.0", "")
        report.repairs[Repair.ANGLE] += passed_over
    report.repairs[Repair.SCORE] += "score" in attributes
    report.repairs[Repair.IGNORED] += is_set("ignore")
    if is_set("difficult") and not is_set("ignore"):
        return box._replace(kind=Kind.DIFFICULT)
    return box._replace(kind=Kind.CROWD) if is_set("iscrowd") or is_set("ignore") else box
