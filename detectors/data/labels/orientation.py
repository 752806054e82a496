"""Where an EXIF tag turns a picture: do its boxes lie on the stored pixels, or on the upright ones?

Labelling tools differ, and some declare the stored size while they show the picture upright.
"""

from collections.abc import Sequence

import numpy as np

from detectors.data.images import Header
from detectors.data.labels.annotations import Annotation
from detectors.data.record import Repair, Report
from detectors.errors import UserError

Size = tuple[float, float]


def on_stored_pixels(
    annotations: Sequence[Annotation], headers: Sequence[Header], normalised: bool, report: Report
) -> list[bool]:
    """An image's own boxes decide if they can, then those of the others, then its declared size."""
    pairs = list(zip(annotations, headers, strict=True))
    declared = [_declares_stored_size(*pair) for pair in pairs]
    shown = [None if normalised else _shown_by_boxes(*pair) for pair in pairs]
    verdicts = {*shown} - {None}
    answers = []
    for (annotation, header), says_stored, answer in zip(pairs, declared, shown, strict=True):
        if (
            header.orientation == 1
            or not annotation.boxes
            or (answer is None and says_stored is False)
        ):
            answer = False
        elif answer is None and len(verdicts) == 1:
            answer = True in verdicts
        elif answer is None:
            answer = bool(says_stored)
            report.repairs[Repair.MAYBE_STORED if answer else Repair.MAYBE_UPRIGHT] += 1
        report.repairs[Repair.TURNED] += answer
        report.repairs[Repair.NOT_TURNED] += bool(says_stored and annotation.boxes and not answer)
        answers.append(answer)
    return answers


def turned_upright(boxes: np.ndarray, header: Header) -> np.ndarray:
    """Orientations 5 to 8 swap the axes. Each four then mirror none, x, both or y."""
    boxes = boxes[:, [1, 0, 3, 2] if header.orientation > 4 else [0, 1, 2, 3]]
    if header.orientation in (2, 3, 6, 7):
        boxes[:, [0, 2]] = header.width - boxes[:, [2, 0]]
    if header.orientation in (3, 4, 7, 8):
        boxes[:, [1, 3]] = header.height - boxes[:, [3, 1]]
    return boxes


def _sizes(header: Header) -> tuple[Size, Size]:
    upright = header.width, header.height
    return upright, upright[::-1] if header.orientation > 4 else upright


def _slack(side: float) -> float:
    return max(2, 0.01 * side)


def _declares_stored_size(annotation: Annotation, header: Header) -> bool | None:
    """None if the declared size does not tell."""
    if (declared := annotation.declared_size) is None or min(declared) <= 0:
        return None
    upright, stored = (
        all(abs(stated - side) <= _slack(side) for stated, side in zip(declared, size, strict=True))
        for size in _sizes(header)
    )
    if not (upright or stored):
        raise UserError(
            f"{annotation.source} declares {declared[0]:g} x {declared[1]:g} pixels, but "
            f"{annotation.image} has {header.width} x {header.height}"
        )
    return None if upright == stored else stored


def _shown_by_boxes(annotation: Annotation, header: Header) -> bool | None:
    if header.orientation <= 4 or not annotation.boxes:
        return None
    corners = np.array([box.corners for box in annotation.boxes]).reshape(-1, 2, 2)
    # A tool that declares the upright size showed that picture, even if a box overshoots it.
    trusted = _declares_stored_size(annotation, header) is False
    reach = (corners.mean(1) if trusted else corners.max(1)).max(0)
    upright, stored = (
        all(far <= side + _slack(side) for far, side in zip(reach, size, strict=True))
        for size in _sizes(header)
    )
    return None if upright == stored else stored
