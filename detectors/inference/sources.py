"""The pictures and videos that predict is given, and the names that they go by."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from detectors.data.demo import demo_folder
from detectors.data.images import IMAGE_SUFFIXES
from detectors.errors import UserError
from detectors.inference.video import VIDEO_SUFFIXES
from detectors.support.files import files_under

_READ = IMAGE_SUFFIXES | VIDEO_SUFFIXES


class Source(NamedTuple):
    content: Any  # A path, or a picture in memory.
    name: str  # As predictions.json has it.
    from_folder: bool = False

    @property
    def is_video(self) -> bool:
        return os.path.splitext(self.name)[1].lower() in VIDEO_SUFFIXES


def find_sources(
    source: Any, is_output: Callable[[Path, Path], bool] | None, notes: list[str]
) -> list[Source]:
    """Files are named from the folder that holds them all, and the rest by their place."""
    items = [*map(_checked, source if isinstance(source, list | tuple) else [source])]
    folders = [one if one.is_dir() else one.parent for one in items if isinstance(one, Path)]
    root = os.path.commonpath([*map(os.path.abspath, folders)] or ["."])
    sources = []
    for index, item in enumerate(items):
        if not isinstance(item, Path):
            sources.append(Source(item, f"picture-{index}.png"))
            continue
        files = [item]
        if from_folder := item.is_dir():
            files = files_under(item, _READ)
            if not (files := [one for one in files if not (is_output and is_output(one, item))]):
                raise UserError(f"{item} holds no images or videos, drawings in --out aside")
            found = {one.suffix.lower() for one in item.rglob("[!.]*.*") if not one.is_dir()}
            if others := sorted(found - _READ - {".txt", ".xml", ".json", ".msk"}):
                notes.append(f"Passed over the files that end in {', '.join(others)}.")
        names = (Path(os.path.relpath(file, root)).as_posix() for file in files)
        sources += (Source(*pair, from_folder) for pair in zip(files, names, strict=True))
    return sources


def _checked(item: Any) -> Any:
    if isinstance(item, np.ndarray | Image.Image):
        return item
    if not isinstance(item, str | os.PathLike):
        raise UserError(
            f"a source is a path, a NumPy array or a PIL image, or a list of them; got {type(item)}"
        )
    path = demo_folder() / "images/val" if item == "demo" else Path(item)
    if not os.path.exists(item if item == "" else path):
        raise UserError(f"{item}: no such file or folder")
    return path


def name_drawing(name: str) -> str:
    """No two videos share one: a.avi gives a.avi.mp4, so a.avi.mp4 gives a.avi.mp4.mp4."""
    path = Path(name.lower())
    if path.suffix not in VIDEO_SUFFIXES:
        return name if path.suffix in IMAGE_SUFFIXES else f"{name}.png"
    is_plain_mp4 = path.suffix == ".mp4" and Path(path.stem).suffix not in VIDEO_SUFFIXES
    return name if is_plain_mp4 else f"{name}.mp4"
