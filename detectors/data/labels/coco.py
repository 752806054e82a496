"""COCO: a JSON file for each split."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectors.data.labels.annotations import Annotation, Box, Corners, Groups, Labels, distinct
from detectors.data.labels.finding import ImageIndex, Wanted
from detectors.data.labels.text import class_name, clean_name, not_utf_8, number
from detectors.data.record import CocoIds, Kind, Report
from detectors.data.splits import ALL, split_of_json
from detectors.errors import UserError

# COCO's own download describes the same images again in these.
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
# A folder of such a name lies beside the images' folder, unless it has images itself.
_LABEL_FOLDER = re.compile(r"^(ann|label|json|coco.format)|annotation", re.IGNORECASE)
Json = dict[str, Any]


def read_coco(folder: Path, files: Sequence[Path], report: Report) -> Labels | None:
    """None if none of the JSON `files` lists images."""
    root = folder.parent if folder.name.lower() == "annotations" else folder
    files = [path for path in files if not path.name.startswith(_OTHER_TASKS)] or files
    splits = {path: split_of_json(path, root) for path in files}
    groups: Groups = defaultdict(list)
    categories: list[Json] = []
    seen: dict[str, set[Any]] = defaultdict(set)
    # Training's classes come first, and a split's whole comes before any file with a part of it.
    for path in sorted(files, key=lambda p: (splits[p] != "train", splits[p] == ALL, len(p.stem))):
        content, split = parse_json(path), splits[path]
        if not isinstance(content, dict) or not isinstance(content.get("images"), list):
            continue
        if split == ALL and "train" in groups:
            report.notes.append(f"Left out {path.name}: its name gives no single split.")
            continue
        try:
            listed = sorted(content.get("categories") or [], key=lambda one: _order(one["id"]))
            found = _annotations(content, listed, path)
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{path}: not laid out as COCO: {cause}") from None
        contents = {(one.image.name, *(box[:3] for box in one.boxes)) for one in found}
        if contents and contents <= seen[split]:
            report.notes.append(f"Left out {path.name}: another file has all that it has.")
            continue
        seen[split] |= contents
        categories += listed
        groups[split] += found
    if not groups:
        return None
    _find_images(root, distinct(groups), report)
    _refuse_repeats(groups)
    return Labels("COCO", _classes(categories, groups), groups)


def parse_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: broken JSON: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise not_utf_8(path, error) from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}: nested too deeply, or with too long a number") from None


def coco_id(value: object) -> str:
    """1, 1.0 and "1" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _order(value: object) -> tuple[int, str]:
    return len(coco_id(value)) if coco_id(value).isdigit() else 99, coco_id(value)


def _annotations(content: Json, categories: Sequence[Json], path: Path) -> list[Annotation]:
    """Each `image` is the path as the file states it."""
    names: dict[str, str] = {}
    for category in categories:
        name = category["name"] = class_name(category["name"], f"{path}, category {category['id']}")
        if names.setdefault(coco_id(category["id"]), name) != name:
            raise UserError(f"{path}: two categories have the id {category['id']}")
    by_id: dict[str, Annotation] = {}
    for image in content["images"]:
        if (key := coco_id(image["id"])) in by_id:
            raise UserError(f"{path}: two images have the id {key}")
        width, height = (
            number(image.get(side) or 0, f"{path}, image {key}") for side in ("width", "height")
        )
        stated = Path(image["file_name"].replace("\\", "/"))
        by_id[key] = Annotation(stated, path, (width, height), CocoIds(key, names))
    for index, item in enumerate(content.get("annotations") or [], 1):
        where = f"{path}, annotation {index}"
        if (owner := by_id.get(coco_id(item["image_id"]))) is None:
            raise UserError(f"{where}: no image has the id {item['image_id']}")
        if (label := names.get(coco_id(item["category_id"]))) is None:
            raise UserError(f"{where}: no category has the id {item['category_id']}")
        area = number(item.get("area") or 0, f"{where}, area")
        kind = Kind.CROWD if coco_id(item.get("iscrowd")) in ("1", "True") else Kind.ORDINARY
        box = Box(label, _corners(owner, item, where), kind, area if area > 0 else math.nan)
        more = item["attributes"] if isinstance(item.get("attributes"), dict) else {}
        attributes = {key.lower(): value for key, value in (item | more).items()}
        owner.add(box, attributes, where)
    return list(by_id.values())


def _corners(owner: Annotation, item: Json, where: str) -> Corners:
    bbox, outlines = item.get("bbox"), item.get("segmentation")
    if not bbox and isinstance(outlines, list):
        points = [number(value, where) for outline in outlines for value in outline]
        if points and len(points) % 2 == 0:
            return owner.around_polygon(points)
    # Detectron2 says what the four numbers are, and 1 is COCO's own meaning.
    if not isinstance(bbox, list) or len(bbox) != 4 or item.get("bbox_mode", 1) != 1:
        mode = f" with bbox_mode {item['bbox_mode']}" if "bbox_mode" in item else ""
        raise UserError(f"{where}: bbox must be [x, y, width, height], found {bbox!r:.80}{mode}")
    x, y, width, height = (number(value, where) for value in bbox)
    return x, y, x + width, y + height


def _find_images(root: Path, annotations: Sequence[Annotation], report: Report) -> None:
    """A path that leads from the JSON file to an image settles it. Otherwise the name does."""
    wanted = {}
    for one in annotations:
        assert one.source
        if len(one.image.parts) > 1 and os.path.isfile(stated := one.source.parent / one.image):
            one.image = Path(os.path.abspath(stated))
        else:
            wanted[one] = Wanted(one.source, str(one.image), one.source.stem)
    if wanted:
        index = ImageIndex(root)
        if not index.images and _LABEL_FOLDER.search(root.name):
            index = ImageIndex(root.parent)
        for one, image in zip(wanted, index.find_all([*wanted.values()], report), strict=True):
            one.image = image


def _refuse_repeats(groups: Groups) -> None:
    """Splits may share an image, but with other boxes they mean two pictures of one name."""
    seen: dict[Path, dict[str, Annotation]] = defaultdict(dict)
    for split, one in ((split, one) for split, group in groups.items() for one in group):
        for other_split, first in seen[one.image].items():
            files = f"in {first.source} and {one.source}"
            if other_split == split:
                cure = "; name one of them, or move the other away" * (first.source != one.source)
                raise UserError(f"{one.image} is listed twice: {files}{cure}")
            if {box[:2] for box in first.boxes} != {box[:2] for box in one.boxes}:
                raise UserError(f"{one.image} has other boxes {files}; is a folder missing?")
        seen[one.image][split] = one


def _classes(categories: Sequence[Json], groups: Groups) -> list[str]:
    used = {box.name for one in distinct(groups) for box in one.boxes}
    pairs = [(one["name"], clean_name(one.get("supercategory"))) for one in categories]
    parents = {parent for name, parent in pairs if parent != name} - used
    return list(dict.fromkeys(name for name, _ in pairs if name not in parents))
