"""A YOLO data.yaml: the classes' names, and where each split lies."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from detectors.data.labels.finding import words
from detectors.data.labels.text import class_name, number, read_lines
from detectors.data.record import Report
from detectors.data.splits import split_called
from detectors.errors import UserError, integer_in

YAML_SUFFIXES = {".yaml", ".yml"}
_MAX_CLASSES = 100_000
# Roboflow writes these for folders that lie beside the YAML.
_ROBOFLOW = [PurePosixPath(f"../{name}/images") for name in ("train", "valid", "test")]


def config_among(files: Iterable[Path]) -> Path | None:
    def is_config(path: Path) -> bool:
        keys = re.findall(r"(?m)^\W*(\w+)\s*:", path.read_text("utf-8", "replace"))
        splits = set(map(split_called, keys)) - {None}
        return "train" in splits or bool(splits and {"names", "nc"}.intersection(keys))

    files = [path for path in files if path.suffix.lower() in YAML_SUFFIXES]
    configs = [path for path in files if path.stem.lower() == "data"] or [*filter(is_config, files)]
    if len(configs) > 1:
        raise UserError(f"found both {configs[0]} and {configs[1]}; name one")
    return configs[0] if configs else None


def names_classes(file: Path) -> bool:
    return file.name == "classes.txt" or file.suffix in (".names", ".labels")


def names_in_files(files: Iterable[Path]) -> dict[float, str]:
    """From those such as classes.txt. Empty if there are none."""
    lists = {tuple(read_lines(file).values()): file for file in files if names_classes(file)}
    if len(lists) > 1:
        raise UserError("{} and {} name different classes".format(*lists.values()))
    return next((_numbered(names, file) for names, file in lists.items()), {})


class Config:
    def __init__(self, path: Path) -> None:
        try:
            # This loader builds only strings, lists and dicts, so a class called "no" stays a name.
            content = yaml.load(path.read_bytes(), yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise UserError(f"{path}{line}: broken YAML: {error.problem}") from None
        except yaml.YAMLError:
            raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None
        except RecursionError:
            raise UserError(f"{path}: nested too deeply") from None
        if not isinstance(content, dict):
            raise UserError(f"{path} must hold the keys train, val and names")
        self.path = path
        self.values = {
            key: value
            for key, value in content.items()
            if key in ("names", "path", "nc", "kpt_shape") or split_called(key)
            if value not in ("", "~", "null", "None")
        }
        for key, value in self.values.items():
            items = value.values() if isinstance(value, dict) else value
            if not all(isinstance(item, str) for item in items):
                raise UserError(f"{path}: {key} must hold text, not nested lists or mappings")

    def keypoint_columns(self) -> int:
        shape, where = self.values.get("kpt_shape") or [0, 0], f"{self.path}, kpt_shape"
        if not isinstance(shape, list) or len(shape) != 2:
            raise UserError(f"{where}: must be [points, 2] or [points, 3]")
        return int(number(shape[0], where) * number(shape[1], where))

    def class_names(self, texts: Sequence[Path]) -> dict[float, str]:
        """From the config, or else from files beside it or among the `texts`, or else from nc."""
        path, folder, names = self.path, self.path.parent, self.values.get("names")
        if isinstance(names, str):
            stated = _portable(names)
            nearby = (folder / stated, folder / "labels" / stated, folder / stated.name)
            if not (file := next(filter(Path.is_file, nearby), None)):
                raise UserError(f"{path} must list the classes under names")
            names = list(read_lines(file).values())
        names = names or names_in_files(sorted(folder.iterdir())) or names_in_files(texts)
        if not names and "nc" in self.values:
            count = int(number(self.values["nc"], f"{path}, nc"))
            names = range(integer_in(f"{path}: nc", count, 1, _MAX_CLASSES))
        return _numbered(names, path)

    def locate_splits(self, report: Report) -> tuple[Path, list[tuple[str, Path]]]:
        """The data set's folder, and each split's folders or list files."""
        entries = [
            (split, _portable(entry))
            for key, value in self.values.items()
            if (split := split_called(key))
            for entry in (value if isinstance(value, list) else [value])
        ]
        if not entries:
            raise UserError(f"{self.path} names no train, val or test split")
        folder, stated = self.path.parent, _portable(self.values.get("path", "."))
        roots = [folder / stated, folder]
        if not _is_roboflow_export(folder):  # The folder above may hold another export.
            roots.append(folder.parent / stated)
        # One folder serves all the splits, so that none comes from another data set.
        paths = [entry for _, entry in entries]
        found = {root: [_locate(*entry, paths, root) for entry in entries] for root in roots}
        root = max(found, key=lambda root: sum(map(bool, found[root])))
        located = []
        for (split, entry), place in zip(entries, found[root], strict=True):
            # Exporters list a test folder, and Roboflow a valid one, whether or not they wrote it.
            optional = (split == "test" and "test" in words(str(entry))) or entry == _ROBOFLOW[1]
            if place:
                located.append((split, place))
                if not os.path.exists(root / entry) and not os.path.exists(root / _inside(entry)):
                    report.notes.append(f"{entry} does not exist, so the {split} split is {place}.")
            elif optional and split != "train" and any(found[root]):
                report.notes.append(f"Left out the {split} split: {entry} does not exist.")
            else:
                raise UserError(f"{self.path}: the {split} split, {entry}, does not exist")
        return Path(os.path.abspath(root)), located


def _numbered(names: Any, path: Path) -> dict[float, str]:
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    numbered = {
        number(key, f"{path}, names"): class_name(name, f"{path}, class {key}")
        for key, name in pairs
    }
    return dict(sorted(numbered.items()))


def _portable(text: object) -> PurePosixPath:
    return PurePosixPath(os.path.expanduser(str(text).strip().replace("\\", "/")))


def _inside(entry: PurePosixPath) -> PurePosixPath:
    """Exporters start paths with a ../ that leads nowhere."""
    return PurePosixPath(*(part for part in entry.parts if part != ".."))


def _is_roboflow_export(folder: Path) -> bool:
    return any(os.path.isdir(folder / _inside(entry)) for entry in _ROBOFLOW)


def _locate(
    split: str, stated: PurePosixPath, paths: Sequence[PurePosixPath], root: Path
) -> Path | None:
    """A data set moves as a whole, so only folders that lead to all its `paths` may be dropped."""
    peers = [other.parts for other in paths if _kind(other) == _kind(stated)]
    starts = [n for n in range(1, len(stated.parts)) if len({peer[:n] for peer in peers}) == 1]
    endings = [PurePosixPath(*stated.parts[start:]) for start in starts]
    if len(peers) < len(paths):
        endings = [ending for ending in endings if split in words(str(ending))]
    is_beside = stated in _ROBOFLOW and _is_roboflow_export(root)
    for spelling in [_inside(stated)] if is_beside else [stated, _inside(stated), *endings]:
        swapped = [{"val": "valid", "valid": "val"}.get(part, part) for part in spelling.parts]
        for candidate in filter(os.path.exists, (root / spelling, root.joinpath(*swapped))):
            return Path(os.path.abspath(candidate))
    return None


def _kind(path: PurePosixPath) -> tuple[bool, bool]:
    """Absolute, relative or Roboflow's. Paths of different kinds have no start in common."""
    return bool(re.match(r"/|\w:", str(path))), path in _ROBOFLOW
