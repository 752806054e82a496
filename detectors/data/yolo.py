"""YOLO: a data.yaml, and a text file of boxes for each image."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from detectors.data.annotations import (
    Annotation,
    Box,
    assemble,
    class_name,
    clean_name,
    number,
    read_lines,
)
from detectors.data.images import IMAGE_SUFFIXES
from detectors.data.record import Dataset, split_called
from detectors.errors import UserError
from detectors.support.files import files_under

# Boxes overshoot their image, but not by a whole image.
_LARGEST_FRACTION = 2
_NULLS = ("", "~", "null", "None")


def read_yolo(path: Path) -> Dataset:
    config = _read_config(path)
    folder = path.parent
    stated = _portable(str(config.get("path", ".")))
    roots = [folder / stated, folder, folder.parent / stated]
    names = _class_names(config, path)
    splits: dict[str, list[Annotation]] = {}
    notes = []
    for key, value in config.items():
        if (split := split_called(key)) is None or value in _NULLS:
            continue
        for entry in value if isinstance(value, list) else [value]:
            if source := _locate(_portable(str(entry)), roots):
                splits.setdefault(split, []).extend(_read_split(source, roots, names))
            elif split == "test":  # Exporters list it whether or not there is one.
                notes.append(f"Left out the test split: {entry} does not exist.")
            else:
                raise UserError(f"{path}: the {key} split, {entry}, does not exist")
    if not splits:
        raise UserError(f"{path} names no train, val or test split")
    dataset = assemble("YOLO", list(dict.fromkeys(names.values())), splits)
    dataset.notes += notes
    return dataset


def _read_config(path: Path) -> dict[str, Any]:
    try:
        # This loader builds only strings, lists and dicts, so a class called "no" stays a name.
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: broken YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold the keys train, val and names")
    for key, value in config.items():
        items = value.values() if isinstance(value, dict) else value
        if (key in ("names", "path") or split_called(key)) and not all(
            isinstance(item, str) for item in items
        ):
            raise UserError(f"{path}: {key} must hold text, not nested lists or mappings")
    return config


def _class_names(config: dict[str, Any], path: Path) -> dict[float, str]:
    names = config.get("names") or "classes.txt"
    if isinstance(names, str):
        found = _locate(_portable(names), [path.parent, path.parent / "labels"])
        if found is None:
            raise UserError(f"{path} must list the classes under names")
        names = [line for _, line in read_lines(found)]
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    numbered = {
        number(key, f"{path}, names"): class_name(name, f"{path}, class {key}")
        for key, name in pairs
    }
    return dict(sorted(numbered.items()))


def _portable(text: str) -> PurePosixPath:
    return PurePosixPath(os.path.expanduser(text.strip().replace("\\", "/")))


def _locate(entry: PurePosixPath, roots: Sequence[Path]) -> Path | None:
    """Where a path from a config or list leads, allowing for what exporters and moves do to it."""
    parts = entry.parts
    spellings = [parts, tuple(part for part in parts if part != "..")]
    # A path from another machine still ends in the data set's own folders.
    spellings += [
        parts[index:]
        for index, part in enumerate(parts)
        if part == "images" or split_called(part)
        if not any(earlier == "images" or split_called(earlier) for earlier in parts[:index])
    ]
    other = {"val": "valid", "valid": "val"}
    spellings += [tuple(other.get(part, part) for part in spelling) for spelling in spellings]
    for spelling in spellings:
        for root in roots:
            if (candidate := root.joinpath(*spelling)).exists():
                return Path(os.path.abspath(candidate))
    return None


def _read_split(source: Path, roots: Sequence[Path], names: dict[float, str]) -> list[Annotation]:
    if source.is_dir():
        images = files_under(source, IMAGE_SUFFIXES)
        if not images:
            raise UserError(f"{source} holds no images")
    else:
        images = []
        for index, line in read_lines(source):
            if (image := _locate(_portable(line), [source.parent, *roots])) is None:
                raise UserError(f"{source}, line {index}: the image {line} is missing")
            images.append(image)
    folders = {folder: _label_folder(folder) for folder in {image.parent for image in images}}
    unused = _label_files(folders.values())
    owners: dict[tuple[Path, str], Path] = {}
    annotations = []
    for image in dict.fromkeys(images):
        key = folders[image.parent], clean_name(image.stem)
        if owners.setdefault(key, image) != image:
            raise UserError(f"{owners[key]} and {image} have one name, and so one label file")
        labels = unused.pop(key, None)
        boxes = _read_labels(labels, names) if labels else []
        annotations.append(Annotation(image, labels, boxes, normalised=True))
    # A list picks some of a folder's images, but a folder must have them all.
    for labels in unused.values() if source.is_dir() else ():
        if (
            labels.name != "classes.txt"
            and labels.read_bytes().strip(b"\xef\xbb\xbf")[:1].isdigit()
        ):
            raise UserError(f"{labels}: its image is missing from {source}")
    return annotations


def _label_folder(folder: Path) -> Path:
    """The folder with `labels` in place of the last `images`, or else the images' own."""
    parts = folder.parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() in ("images", "jpegimages"):
            for name in ("labels", "Labels"):
                if (candidate := Path(*parts[:index], name, *parts[index + 1 :])).is_dir():
                    return candidate
    return folder


def _label_files(folders: Iterable[Path]) -> dict[tuple[Path, str], Path]:
    return {
        (folder, clean_name(path.stem)): path
        for folder in sorted(set(folders))
        for path in sorted(folder.glob("[!.]*.[tT][xX][tT]"))
    }


def _read_labels(path: Path, names: dict[float, str]) -> list[Box]:
    boxes = []
    for index, line in read_lines(path):
        if line.startswith("#"):
            continue
        where = f"{path}, line {index}"
        label, *values = (number(word, where) for word in line.split())
        if len(values) < 4 or len(values) % 2:
            raise UserError(
                f"{where}: expected a class and then 4 numbers or a polygon, "
                f"found {len(values)} numbers after the class"
            )
        if label not in names:
            raise UserError(f"{where}: class {label:g} is not among the {len(names)} names")
        if (largest := max(map(abs, values))) > _LARGEST_FRACTION:
            raise UserError(
                f"{where}: {largest:g} looks like pixels; YOLO coordinates are fractions of the "
                "image's sides, from 0 to 1"
            )
        if len(values) == 4:
            x, y, width, height = values
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        else:
            corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
        boxes.append(Box(names[label], corners))
    return boxes
