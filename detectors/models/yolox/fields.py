"""The receptive fields of SAF-YOLOX's branches, as (height, width) in cells."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from detectors.errors import UserError, integer_in, number_in
from detectors.models.clustering import count_distinct, k_means

Field = tuple[float, float]
Fields = Sequence[Sequence[Field]]

STRIDES = (8, 16, 32)
_PAPER = ((1.5, 5.625), (2.375, 10.75))
# Our reading: only stride 8's are known, so the other levels repeat them.
DEFAULT_FIELDS: Fields = (_PAPER, _PAPER, (*_PAPER, (3.0, 7.0), (3.0, 3.0)))
BRANCHES = (2, 2, 4)
SIZE_LIMITS = (0.075, 0.15)
# Small objects are a cell or so wide, and three taps over a field near 1 read one pixel.
MIN_FIELD = 3.0


def parse_fields(fields: Any) -> Fields:
    try:
        levels = [[(height, width) for height, width in level] for level in fields]
    except (TypeError, ValueError):
        levels = []
    if len(levels) != 3 or not all(levels):
        raise UserError(f"fields must be three lists of (height, width), or None; got {fields!r}")
    return [
        [(number_in("a field", height, 1), number_in("a field", width, 1)) for height, width in row]
        for row in levels
    ]


def check_fitting(branches: Any, size_limits: Any, min_field: Any) -> None:
    number_in("min_field", min_field, 1)
    if branches != "auto":
        if not isinstance(branches, list | tuple) or len(branches) != 3:
            raise UserError(f"branches must be three counts or 'auto'; got {branches!r}")
        for count in branches:
            integer_in("a count of branches", count, 1, 32)
    if not isinstance(size_limits, list | tuple) or len(size_limits) != 2:
        raise UserError(f"size_limits must be two fractions; got {size_limits!r}")
    number_in("the second size limit", size_limits[1], number_in("a size limit", size_limits[0], 0))


def share_branches(box_counts: Sequence[int]) -> list[int]:
    """One branch a level, and five more by largest remainder, ties to the finer level."""
    whole, remainders = np.divmod(5 * np.array(box_counts), max(sum(box_counts), 1))
    whole[np.argsort(-remainders, kind="stable")[: 5 - whole.sum()]] += 1
    return [1 + int(extra) for extra in whole]


def fit_fields(
    sizes: np.ndarray,
    image_size: int,
    branches: Sequence[int] | str = BRANCHES,
    size_limits: Sequence[float] = SIZE_LIMITS,
    min_field: float = MIN_FIELD,
) -> Fields:
    """Clusters the small, medium and large boxes, given as (width, height), for a level each.

    Our reading: a box's group is set by sqrt(area) / image_size against `size_limits`.
    """
    check_fitting(branches, size_limits, min_field)
    group = np.digitize(np.sqrt(sizes.prod(1)) / image_size, size_limits)
    groups = [sizes[group == level] for level in range(3)]
    counts = share_branches([*map(len, groups)]) if isinstance(branches, str) else branches
    fields = []
    for boxes, count, stride, default in zip(groups, counts, STRIDES, DEFAULT_FIELDS, strict=True):
        if (distinct := count_distinct(boxes)) < count:
            warnings.warn(
                f"Stride {stride} keeps its default fields: {distinct} distinct box sizes "
                f"fall to it, too few for {count} branches.",
                stacklevel=2,
            )
            fields.append([(max(h, min_field), max(w, min_field)) for h, w in default])
        else:
            cells = np.maximum(k_means(boxes, count) / stride, min_field).round(3)
            fields.append([(height, width) for width, height in cells.tolist()])
    return fields
