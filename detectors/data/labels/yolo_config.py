"""A YOLO data.yaml: the classes' names, and where each split lies."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from detectors.data.labels.annotations import class_name, number, read_lines
from detectors.data.labels.finding import words
from detectors.data.record import Report
from detectors.data.splits import split_called
from detectors.errors import UserError, integer_in

Config = dict[str, Any]
SUFFIXES = (".yaml", ".yml")
MAX_CLASSES = 100_000
_NULLS = ("", "~", "null", "None")
# Roboflow writes these for folders that lie beside the YAML.
_ROBOFLOW = [PurePosixPath(f"../{name}/images") for name in ("train", "valid", "test")]


def config_among(files: Iterable[Path]) -> Path | None:
    def is_config(path: Path) -> bool:
        keys = re.findall(r"(?m)^\W*(\w+)\s*:", path.read_text("utf-8", "replace"))
        splits = set(map(split_called, keys)) - {None}
        return "train" in splits or bool(splits and {"names", "nc"}.intersection(keys))

    files = [path for path in files if path.suffix.lower() in SUFFIXES]
    configs = [path for path in files if path.stem.lower() == "data"] or [*filter(is_config, files)]
    if len(configs) > 1:
        raise UserError(f"found both {configs[0]} and {configs[1]}; name one")
    return configs[0] if configs else None


def read_config(path: Path) -> Config:
    try:
        # This loader builds only strings, lists and dicts, so a class called "no" stays a name.
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: broken YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply") from None
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold the keys train, val and names")
    for key, value in config.items():
        items = value.values() if isinstance(value, dict) else value
        if (key in ("names", "path", "nc", "kpt_shape") or split_called(key)) and not all(
            isinstance(item, str) for item in items
        ):
            raise UserError(f"{path}: {key} must hold text, not nested lists or mappings")
    return config


def keypoint_columns(config: Config, path: Path) -> int:
    if not (shape := config.get("kpt_shape")) or shape in _NULLS:
        return 0
    if not isinstance(shape, list) or len(shape) != 2:
        raise UserError(f"{path}: kpt_shape must be [points, 2] or [points, 3]")
    return int(number(shape[0], f"{path}, kpt_shape") * number(shape[1], f"{path}, kpt_shape"))


def class_names(config: Config, path: Path, name_files: Sequence[Path]) -> dict[float, str]:
    """From the config, or else from files such as classes.txt. Empty if nothing names them."""
    names = config.get("names")
    if isinstance(names, str) and names not in _NULLS:
        stated = _portable(names)
        nearby = (path.parent / stated, path.parent / "labels" / stated, path.parent / stated.name)
        if not (name_files := [file for file in nearby if file.is_file()][:1]):
            raise UserError(f"{path} must list the classes under names")
    if not names or isinstance(names, str):
        lists = {tuple(line for _, line in read_lines(file)): file for file in name_files}
        if len(lists) > 1:
            raise UserError("{} and {} name different classes".format(*lists.values()))
        names = next(iter(lists), ())
    if not names and config.get("nc", "") not in _NULLS:
        count = integer_in(f"{path}: nc", int(number(config["nc"], f"{path}, nc")), 1, MAX_CLASSES)
        names = range(count)
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    numbered = {
        number(key, f"{path}, names"): class_name(name, f"{path}, class {key}")
        for key, name in pairs
    }
    return dict(sorted(numbered.items()))


def locate_splits(
    config: Config, path: Path, report: Report
) -> tuple[Path, list[tuple[str, Path]]]:
    """The data set's folder, and each split's folders or list files."""
    entries = [
        (split, _portable(str(entry)))
        for key, value in config.items()
        if (split := split_called(key)) and value not in _NULLS
        for entry in (value if isinstance(value, list) else [value])
    ]
    if not entries:
        raise UserError(f"{path} names no train, val or test split")
    stated = _portable(str(config.get("path", ".")))
    roots = [path.parent / stated, path.parent]
    if not _is_roboflow_export(path.parent):  # The folder above may hold another export.
        roots.append(path.parent.parent / stated)
    # One folder serves all the splits, so that none comes from another data set.
    root, found = max(
        ((root, [_locate(entry, entries, root) for entry in entries]) for root in roots),
        key=lambda attempt: sum(map(bool, attempt[1])),
    )
    located = []
    for (split, entry), place in zip(entries, found, strict=True):
        # Exporters list a test folder, and Roboflow a valid one, whether or not they wrote it.
        optional = (split == "test" and "test" in words(str(entry))) or entry == _ROBOFLOW[1]
        if place:
            located.append((split, place))
            if not os.path.exists(root / entry) and not os.path.exists(root / _inside(entry)):
                report.notes.append(f"{entry} does not exist, so the {split} split is {place}.")
        elif optional and split != "train" and any(found):
            report.notes.append(f"Left out the {split} split: {entry} does not exist.")
        else:
            raise UserError(f"{path}: the {split} split, {entry}, does not exist")
    return Path(os.path.abspath(root)), located


def _portable(text: str) -> PurePosixPath:
    return PurePosixPath(os.path.expanduser(text.strip().replace("\\", "/")))


def _inside(entry: PurePosixPath) -> PurePosixPath:
    """Exporters start paths with a ../ that leads nowhere."""
    return PurePosixPath(*(part for part in entry.parts if part != ".."))


def _is_roboflow_export(folder: Path) -> bool:
    return any(os.path.isdir(folder / _inside(entry)) for entry in _ROBOFLOW)


def _locate(
    entry: tuple[str, PurePosixPath], entries: Sequence[tuple[str, PurePosixPath]], root: Path
) -> Path | None:
    """A data set moves as a whole, so only folders that lead to all its splits may be dropped."""
    split, stated = entry
    peers = [other.parts for _, other in entries if _kind(other) == _kind(stated)]
    endings = [
        PurePosixPath(*stated.parts[start:])
        for start in range(1, len(stated.parts))
        if all(peer[:start] == stated.parts[:start] for peer in peers)
    ]
    if len(peers) < len(entries):
        endings = [ending for ending in endings if split in words(str(ending))]
    spellings = [stated, _inside(stated), *endings]
    for spelling in (
        [_inside(stated)] if stated in _ROBOFLOW and _is_roboflow_export(root) else spellings
    ):
        swapped = [{"val": "valid", "valid": "val"}.get(part, part) for part in spelling.parts]
        for candidate in (root / spelling, root.joinpath(*swapped)):
            if os.path.exists(candidate):
                return Path(os.path.abspath(candidate))
    return None


def _kind(path: PurePosixPath) -> tuple[bool, bool]:
    """Absolute, relative or Roboflow's. Paths of different kinds have no start in common."""
    return bool(re.match(r"/|\w:", str(path))), path in _ROBOFLOW
