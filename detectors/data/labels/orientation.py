"""Where an EXIF tag turns a picture: do its boxes lie on the stored pixels, or on the upright ones?

Labelling tools differ, and some declare the stored size while they show the picture upright.
"""

from collections.abc import Mapping

import numpy as np

from detectors.data.images import Header
from detectors.data.labels.annotations import Annotation
from detectors.data.record import Repair
from detectors.errors import UserError


def mark_turned(headers: Mapping[Annotation, Header]) -> None:
    """Adds Repair.TURNED to those whose boxes lie on the stored pixels.

    An image's own boxes decide if they can, then those of the others, then its declared size.
    """
    declared = {one: _declares_stored_size(one, header) for one, header in headers.items()}
    turned = [one for one, header in headers.items() if header.orientation > 1 and one.boxes]
    shown = {one: _shown_by_boxes(one, headers[one], declared[one]) for one in turned}
    verdicts = {*shown.values()} - {None}
    for one, stored in shown.items():
        if stored is None and declared[one] is not False:
            stored = True in verdicts if len(verdicts) == 1 else declared[one]
            if len(verdicts) != 1:
                one.repairs.append(Repair.MAYBE_STORED if stored else Repair.MAYBE_UPRIGHT)
        if stored or declared[one]:
            one.repairs.append(Repair.TURNED if stored else Repair.NOT_TURNED)


def turned_upright(boxes: np.ndarray, header: Header) -> np.ndarray:
    """Orientations 5 to 8 swap the axes. Each four then mirror none, x, both or y."""
    boxes = boxes[:, [1, 0, 3, 2] if header.orientation > 4 else [0, 1, 2, 3]]
    if header.orientation in (2, 3, 6, 7):
        boxes[:, [0, 2]] = header.width - boxes[:, [2, 0]]
    if header.orientation in (3, 4, 7, 8):
        boxes[:, [1, 3]] = header.height - boxes[:, [3, 1]]
    return boxes


def _sizes(header: Header) -> tuple[np.ndarray, np.ndarray]:
    """The upright size over the stored one, and how far labels may miss each side."""
    upright = header.width, header.height
    sizes = np.array([upright, upright[::-1] if header.orientation > 4 else upright])
    return sizes, np.maximum(2, 0.01 * sizes)


def _declares_stored_size(one: Annotation, header: Header) -> bool | None:
    """None if the declared size does not tell."""
    if min(one.declared_size) <= 0:
        return None
    sizes, slack = _sizes(header)
    upright, stored = (abs(sizes - one.declared_size) <= slack).all(1).tolist()
    if not (upright or stored):
        raise UserError(
            f"{one.source} declares {one.declared_size[0]:g} x {one.declared_size[1]:g} pixels, "
            f"but {one.image} has {header.width} x {header.height}"
        )
    return None if upright == stored else stored


def _shown_by_boxes(one: Annotation, header: Header, declares_stored: bool | None) -> bool | None:
    """None if they fit either way, as fractions of the sides always do."""
    corners = np.array([box.corners for box in one.boxes]).reshape(-1, 2, 2)
    # A tool that declares the upright size showed that picture, even if a box overshoots it.
    reach = (corners.mean(1) if declares_stored is False else corners.max(1)).max(0)
    sizes, slack = _sizes(header)
    upright, stored = (reach <= sizes + slack).all(1).tolist()
    return None if upright == stored else stored
