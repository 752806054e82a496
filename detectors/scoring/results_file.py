"""Another tool's detections, from a COCO results file.

Tools disagree on what its ids stand for: pycocotools means the data's own, and Ultralytics a
file's stem and a class's place in the list, from 1 or, in older releases, from 0.
Only the ids may decide between those: the reading that scores best could flatter the tool.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from detectors.data.labels.coco import coco_id, parse_json
from detectors.data.labels.text import clean_name, number
from detectors.data.record import Sample
from detectors.errors import UserError
from detectors.inference.predictor import Detections
from detectors.models.yolox.official import CLASS_NAMES
from detectors.support.console import say

# For each way to read a column of ids: the number of the image or class that each id then means.
Readings = dict[str, Mapping[str, int | None]]
_OWN = "the data's ids"


class _Row(NamedTuple):
    image: str
    category: str
    file_name: str | None
    category_name: str | None
    numbers: list[float]  # x, y, width, height, score


def read_results(path: Path, samples: Sequence[Sample], classes: Sequence[str]) -> list[Detections]:
    rows = _rows(path)
    table = np.array([row.numbers for row in rows]).reshape(-1, 5)
    if rows and table[:, :4].max() <= 1:
        raise UserError(f"{path}: COCO boxes are in pixels, but these are fractions")
    boxes = np.hstack([table[:, :2], table[:, :2] + table[:, 2:4]])
    images = [row.file_name or row.image for row in rows]
    categories = [row.category_name or row.category for row in rows]
    by_image = _images(set(images), samples, any(row.file_name for row in rows))
    by_class = _classes(samples, classes)
    if rows and all(row.category_name for row in rows):
        by_class = {"names": dict.fromkeys(categories, -1) | {c: k for k, c in enumerate(classes)}}
        if unknown := sorted(set(categories) - set(classes)):
            say(f"Left out the detections of {', '.join(unknown)}: the data has no such class.")

    among = f"the {len(samples)} images that are scored; is --split right?"
    owners = _fitting(by_image, images, f"{path}: image", among)
    labels = _fitting(by_class, categories, f"{path}: category", f"the {len(classes)} classes")
    # Where the data's own ids fit throughout, the file is what COCO defines.
    is_coco = _OWN in owners and (_OWN in labels or "names" in labels)
    for ways, what, key in ((owners, "image", "file_name"), (labels, "category", "category_name")):
        first, *others = ways
        if others and not is_coco:
            raise UserError(
                f"{path}: its {what} ids can be read as {first}, or as {others[0]}, and those "
                f'disagree; give each detection a "{key}" to settle it'
            )
    (image_way, owner), (class_way, label) = (next(iter(one.items())) for one in (owners, labels))
    say(f"Read the images of {path.name} as {image_way}, and its categories as {class_way}.")
    order = np.flatnonzero(label >= 0)[np.argsort(owner[label >= 0], kind="stable")]
    parts = np.split(order, owner[order].searchsorted(np.arange(1, len(samples))))
    if empty := sum(not len(part) for part in parts):
        say(f"It has no detections for {empty} of the {len(samples)} images.")
    return [Detections(boxes, table[:, 4], label).select(part) for part in parts]


def _rows(path: Path) -> list[_Row]:
    """From a list of detections, or from a whole COCO file whose annotations have scores."""
    content: Any = parse_json(path)
    whole, rows = content if isinstance(content, dict) else {"annotations": content}, []
    where = str(path)
    try:
        files = {coco_id(one["id"]): one.get("file_name") for one in whole.get("images") or []}
        names = {coco_id(one["id"]): one.get("name") for one in whole.get("categories") or []}
        for index, item in enumerate(whole["annotations"], 1):
            where = f"{path}, detection {index}"
            if "box" in item:  # From predict's own predictions.json.
                x1, y1, x2, y2 = (item["box"][k] for k in range(4))
                item |= {"image_id": 0, "category_id": 0, "category_name": item["label"]}
                item |= {"file_name": item["image"], "bbox": (x1, y1, x2 - x1, y2 - y1)}
            image, category = coco_id(item["image_id"]), coco_id(item["category_id"])
            numbers = [number(value, where) for value in (*item["bbox"], item["score"])]
            if len(numbers) != 5 or min(numbers[2:4]) < 0:
                raise UserError(
                    f"{where}: bbox must be [x, y, width, height], found {numbers[:-1]}"
                )
            file = item.get("file_name") or files.get(image)
            name = item.get("category_name") or names.get(category)
            rows.append(
                _Row(image, category, file and str(file), name and clean_name(name), numbers)
            )
    except (LookupError, TypeError, AttributeError) as error:
        cause = f"there is no {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{where}: {cause}; COCO results are a list of image_id, category_id, bbox and score"
        ) from None
    return rows


def _images(ids: set[str], samples: Sequence[Sample], named: bool) -> Readings:
    namesakes = defaultdict(set)
    for index, one in enumerate(samples):
        stem = clean_name(one.path.stem)
        for name in (clean_name(one.path.name), stem, stem.lstrip("0") or "0"):
            namesakes[name].add(index)

    def by_name(given: str) -> int | None:
        """As many of its folders as it takes tell images of one name apart."""
        *folders, name = PureWindowsPath(clean_name(given)).parts or [""]
        left = namesakes[name]
        for depth, folder in enumerate(reversed(folders), 2):
            if len(left) > 1:
                left = {k for k in left if samples[k].path.parts[-depth:][0] == folder}
        return min(left) if len(left) == 1 else None

    places = {given: by_name(given) for given in ids}
    # train/1.jpg and val/1.jpg are not both the one 1.jpg that is scored.
    claims = Counter(places.values())
    files: Readings = {"file names": {k: v for k, v in places.items() if claims[v] == 1}}
    if own := {one.coco.image: index for index, one in enumerate(samples) if one.coco}:
        return files if named or len(own) < len(samples) else {_OWN: own} | files
    exported = {str(index + 1): index for index in range(len(samples))}
    return files if named else files | {"the ids of inspect --coco": exported}


def _classes(samples: Sequence[Sample], classes: Sequence[str]) -> Readings:
    labels = {name: label for label, name in enumerate(classes)}
    ways = {_OWN: samples[0].coco.categories} if samples[0].coco else {}
    if list(classes) == CLASS_NAMES:  # Their ids run to 90, with gaps.
        official = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
        ways["COCO's own ids"] = {str(k): name for k, name in enumerate(official)}
    for first in (1, 0):
        way = f"counted from {first}, which is {classes[0]}"
        ways[way] = {str(k): name for k, name in enumerate(classes, first)}
    return {way: {k: labels.get(name) for k, name in names.items()} for way, names in ways.items()}


def _fitting(readings: Readings, ids: list[str], what: str, among: str) -> dict[str, np.ndarray]:
    """The readings that know every id and differ from each other, with the numbers they give."""
    numbers = {way: [meaning.get(one) for one in ids] for way, meaning in readings.items()}
    # Backwards, so that of readings that agree, the first is kept.
    distinct = {tuple(k): way for way, k in reversed(numbers.items()) if None not in k}
    if not distinct:
        nearest = min(numbers.values(), key=lambda column: column.count(None))
        raise UserError(f"{what} {ids[nearest.index(None)]!r:.80} is not exactly one of {among}")
    return {way: np.array(numbers[way], int) for way in numbers if way in distinct.values()}
