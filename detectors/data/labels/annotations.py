"""What the readers find, and the shapes and attributes that mean the same in every format."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from detectors.data.labels.text import number
from detectors.data.record import CocoIds, Kind, Repair

Corners = tuple[float, float, float, float]


class Box(NamedTuple):
    name: str
    corners: Corners
    kind: Kind = Kind.ORDINARY
    area: float = math.nan  # The object's own, if the file gives it.


@dataclass(slots=True, eq=False)
class Annotation:
    """One image's boxes, and what it took to read them."""

    image: Path
    source: Path | None  # None if the image has no label file.
    declared_size: tuple[float, float] = (0, 0)
    coco: CocoIds | None = None
    boxes: list[Box] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)

    def around_polygon(self, points: Sequence[float]) -> Corners:
        """`points` is x, y, x, y and so on."""
        self.repairs.append(Repair.POLYGON)
        return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])

    def around_rotated(self, corners: Corners, radians: float) -> Corners:
        """The upright box around one that is turned about its centre."""
        self.repairs.append(Repair.ROTATED)
        x1, y1, x2, y2 = corners
        width, height, cos, sin = map(abs, (x2 - x1, y2 - y1, math.cos(radians), math.sin(radians)))
        across, down = width * cos + height * sin, width * sin + height * cos
        return centred((x1 + x2) / 2, (y1 + y2) / 2, across, down)

    def add(self, box: Box, attributes: Mapping[str, object], where: str) -> None:
        """Applies what COCO or VOC says beside a box. The keys are lower case.

        The box comes with the kind that its format's own tag gives it.
        """

        def text(key: str) -> str:
            return str(attributes.get(key) or "").strip().lower()

        corners, kind, yes = box.corners, box.kind, ("1", "1.0", "true", "yes")
        if degrees := number(text("rotation") or 0, f"{where}, rotation") % 360:
            corners = self.around_rotated(corners, math.radians(degrees))
        # Sets that give an angle or a theta give it beside a box that is upright already.
        if {text("angle"), text("theta")} - {"", "0", "0.0"}:
            self.repairs.append(Repair.ANGLE)
        if "score" in attributes:
            self.repairs.append(Repair.SCORE)
        if text("ignore") in yes:
            self.repairs.append(Repair.IGNORED)
            kind = Kind.CROWD
        elif text("difficult") in yes:
            kind = Kind.DIFFICULT
        elif text("iscrowd") in yes:
            kind = Kind.CROWD
        if kind != box.kind and text("ignore") not in yes:
            self.repairs.append(Repair.MARKED)
        self.boxes.append(Box(box.name, corners, kind, box.area))


Groups = dict[str, list[Annotation]]  # By split, or under splits.ALL.


class Labels(NamedTuple):
    """A reader's result. YOLO's corners are fractions of the picture's sides."""

    format: str
    classes: list[str]
    groups: Groups


def distinct(groups: Groups) -> list[Annotation]:
    return list(dict.fromkeys(one for group in groups.values() for one in group))


def centred(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
