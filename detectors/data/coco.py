"""COCO: a JSON file for each split."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from detectors.data.annotations import Annotation, Box, assemble, class_name, clean_name, number
from detectors.data.images import IMAGE_SUFFIXES
from detectors.data.record import Dataset, Kind, split_called
from detectors.errors import UserError
from detectors.support.files import files_under

# COCO's own download describes the same images again in these.
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")


def read_coco(source: Path) -> Dataset:
    folder = source if source.is_dir() else source.parent
    root = folder.parent if folder.name.lower() == "annotations" else folder
    paths = [source]
    if source.is_dir():
        paths = [p for p in files_under(source, {".json"}) if not p.name.startswith(_OTHER_TASKS)]
    images = _ImageIndex(root)
    named = [(path, _split_of(path, root)) for path in paths]
    splits: dict[str, list[Annotation]] = {}
    categories: list[dict[str, Any]] = []
    notes = []
    # Training's classes come first, and a file that names no split counts only if none is train.
    for path, split in sorted(named, key=lambda pair: (pair[1] != "train", pair[1] is None)):
        content = _parse(path)
        if not isinstance(content, dict) or "images" not in content:
            continue
        if split is None and any(name == "train" for _, name in named):
            notes.append(f"Left out {path.name}: its name gives no split.")
            continue
        try:
            own = sorted(content.get("categories") or [], key=lambda one: _order(one["id"]))
            found = _annotations(content, own, path, split, images)
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{path}: not laid out as COCO: {cause}") from None
        categories += own
        splits.setdefault(split or "train", []).extend(found)
    if not splits:
        raise UserError(f"{source}: found no COCO JSON with images, annotations and categories")
    for annotations in splits.values():
        _refuse_repeats(annotations)
    dataset = assemble("COCO", _classes(categories, splits), splits)
    dataset.notes += notes
    return dataset


def _parse(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: broken JSON: {error.msg}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None


def _split_of(path: Path, root: Path) -> str | None:
    folders = [root.name, *path.relative_to(root).parts[:-1]]
    words = [*re.findall(r"[A-Z]?[a-z]+|[A-Z]+", path.stem)[::-1], *folders[::-1]]
    return next(filter(None, map(split_called, words)), None)


def _id(value: object) -> str:
    """1, 1.0 and "1" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _order(value: object) -> tuple[int, str]:
    return len(_id(value)) if _id(value).isdigit() else 99, _id(value)


class _ImageIndex:
    """COCO does not say where its images are, so they are found by name."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        self.split_of_folder: dict[Path, str | None] = {}
        for path in files_under(root, IMAGE_SUFFIXES):
            self.by_name[clean_name(path.name).lower()].append(path)
            if path.parent not in self.split_of_folder:
                names = path.parent.relative_to(root).parts[::-1]
                self.split_of_folder[path.parent] = next(
                    filter(None, map(split_called, names)), None
                )
        self.splits = set(self.split_of_folder.values())

    def find(self, file_name: str, source: Path, split: str | None) -> Path:
        wanted = PureWindowsPath(clean_name(file_name))

        def fit(path: Path) -> tuple[int, bool, bool, bool]:
            pairs = zip(path.parts[-2::-1], wanted.parts[-2::-1], strict=False)
            shared = next((i for i, (a, b) in enumerate(pairs) if a != b), len(wanted.parts) - 1)
            in_split = split is not None and self.split_of_folder[path.parent] == split
            return shared, in_split, path.parent == source.parent, path.name == wanted.name

        candidates = [
            path
            for path in self.by_name.get(wanted.name.lower(), [])
            # Another split's folder may hold another picture of the same name.
            if self.split_of_folder[path.parent] in (split, None)
            or split is None
            or split not in self.splits
            or fit(path)[0]
        ]
        candidates.sort(key=fit, reverse=True)
        if not candidates:
            if (stated := source.parent / wanted.as_posix()).is_file():
                return stated
            raise UserError(f"{source}: the image {file_name} is missing from {self.root}")
        if len(candidates) > 1 and fit(candidates[0]) == fit(candidates[1]):
            raise UserError(f"{source}: {file_name} may be {candidates[0]} or {candidates[1]}")
        return candidates[0]


def _annotations(
    content: dict[str, Any],
    categories: Sequence[dict[str, Any]],
    path: Path,
    split: str | None,
    images: _ImageIndex,
) -> list[Annotation]:
    names: dict[str, str] = {}
    for category in categories:
        name = category["name"] = class_name(category["name"], f"{path}, category {category['id']}")
        if names.setdefault(_id(category["id"]), name) != name:
            raise UserError(f"{path}: two categories have the id {category['id']}")
    by_id: dict[str, Annotation] = {}
    for image in content["images"]:
        if (key := _id(image["id"])) in by_id:
            raise UserError(f"{path}: two images have the id {key}")
        width, height = (
            number(image.get(side) or 0, f"{path}, image {key}") for side in ("width", "height")
        )
        found = images.find(image["file_name"], path, split)
        by_id[key] = Annotation(found, path, declared_size=(width, height))
    for index, item in enumerate(content.get("annotations") or [], 1):
        where = f"{path}, annotation {index}"
        if (owner := by_id.get(_id(item["image_id"]))) is None:
            raise UserError(f"{where}: no image has the id {item['image_id']}")
        if (label := names.get(_id(item["category_id"]))) is None:
            raise UserError(f"{where}: no category has the id {item['category_id']}")
        if not isinstance(bbox := item.get("bbox"), list) or len(bbox) != 4:
            raise UserError(f"{where}: bbox must be [x, y, width, height], found {bbox!r}")
        x, y, width, height = (number(value, where) for value in bbox)
        crowd = _id(item.get("iscrowd")).lower() in ("1", "true")
        kind = Kind.CROWD if crowd else Kind.ORDINARY
        owner.boxes.append(Box(label, (x, y, x + width, y + height), kind))
    return list(by_id.values())


def _refuse_repeats(annotations: Sequence[Annotation]) -> None:
    seen: dict[Path, Annotation] = {}
    for one in annotations:
        if (first := seen.setdefault(one.image, one)) is not one:
            raise UserError(f"{one.image} is listed twice: in {first.source} and {one.source}")


def _classes(
    categories: Sequence[dict[str, Any]], splits: dict[str, list[Annotation]]
) -> list[str]:
    used = {box.name for split in splits.values() for one in split for box in one.boxes}
    pairs = [(one["name"], clean_name(one.get("supercategory"))) for one in categories]
    parents = {parent for name, parent in pairs if parent != name} - used
    return list(dict.fromkeys(name for name, _ in pairs if name not in parents))
