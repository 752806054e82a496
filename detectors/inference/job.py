"""One run of predict: which files it reads, where their drawings go, and what became of each."""

import contextlib
import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image
from rich.progress import Progress

from detectors.data.images import IMAGE_SUFFIXES, open_scene
from detectors.data.scenes import Scene
from detectors.errors import UserError, first_line
from detectors.inference.drawing import draw_detections
from detectors.inference.finder import Finder
from detectors.inference.output import LISTING, Listing, OutputFolder
from detectors.inference.predictor import Detections
from detectors.inference.video import VIDEO_SUFFIXES, VideoReader, open_video, write_video
from detectors.support.files import files_under
from detectors.support.hardware import default_workers
from detectors.support.threads import map_in_threads

_SAVE_OPTIONS = {"JPEG": {"quality": 92}, "PNG": {"compress_level": 1}}


@dataclass(frozen=True)
class Source:
    path: Path
    name: str  # As predictions.json has it.
    drawing: Path

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def find_sources(source: Path, out: OutputFolder) -> list[Source]:
    """Refuses the whole run if any of its outputs would replace a file that is not ours."""
    root, files = source.parent, [source]
    if source.is_dir():
        root, files = source, files_under(source, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
        if not (files := [path for path in files if not _is_drawing(path, source, out)]):
            raise UserError(f"{source} holds no images or videos, drawings in --out aside")
    names = [path.relative_to(root).as_posix() for path in files]
    sources = [
        Source(path, name, out.path / name_drawing(name))
        for path, name in zip(files, names, strict=True)
    ]
    taken = [one.drawing for one in sources if os.path.lexists(one.drawing)]
    inputs = {os.path.realpath(path) for path in files} if taken else set()
    for drawing in taken:
        if os.path.realpath(drawing) in inputs:
            raise UserError(f"this would replace {drawing}, an input; choose another --out")
        out.check_free(drawing)
    if (out.path / LISTING).is_dir():
        raise UserError(f"{out.path / LISTING} is a folder; move it, or choose another --out")
    out.check_free(out.path / LISTING)
    return sources


def other_suffixes(source: Path) -> list[str]:
    """Of the files in a folder that are passed over, though they may be pictures."""
    found = {path.suffix.lower() for path in source.rglob("[!.]*.*") if not path.is_dir()}
    return sorted(found - IMAGE_SUFFIXES - VIDEO_SUFFIXES - {".txt", ".xml", ".json", ".msk"})


def _is_drawing(path: Path, source: Path, out: OutputFolder) -> bool:
    if not out.has_ledger:
        return False
    real, inside = Path(os.path.realpath(path)), Path(os.path.realpath(out.path))
    # Drawings are fair input for one who names their own subfolder as the source.
    if inside in Path(os.path.realpath(source)).parents or inside not in real.parents:
        return False
    return out.is_ours(out.path / real.relative_to(inside))


def name_drawing(name: str) -> str:
    """No two videos share one: a.avi gives a.avi.mp4, so a.avi.mp4 gives a.avi.mp4.mp4."""
    path = Path(name.lower())
    if path.suffix not in VIDEO_SUFFIXES:
        return name if path.suffix in IMAGE_SUFFIXES else f"{name}.png"
    is_plain_mp4 = path.suffix == ".mp4" and Path(path.stem).suffix not in VIDEO_SUFFIXES
    return name if is_plain_mp4 else f"{name}.mp4"


@dataclass
class Job:
    """A file that cannot be read or written goes into `failures`, and the others carry on."""

    finder: Finder
    out: OutputFolder
    listing: Listing
    heatmap: bool = False
    pictures: int = 0
    notes: list[str] = field(default_factory=list)  # On reading images, once for each image.
    damage: list[str] = field(default_factory=list)  # Of videos that were read in part.
    failures: list[str] = field(default_factory=list)

    def run(self, sources: list[Source], bar: Progress) -> None:
        self._run_images([one for one in sources if not one.is_video], bar)
        for source in (one for one in sources if one.is_video):
            try:
                self._run_video(source, bar)
            except UserError as error:
                self.failures.append(str(error))
            except OSError as error:
                self._fail(source, error)

    def _run_images(self, sources: list[Source], bar: Progress) -> None:
        # A scene that needs tiles may be gigabytes, so none is read ahead.
        workers = 0 if self.finder.tile else default_workers(self.finder.predictor.device)
        pictures = filter(None, map_in_threads(self._read, sources, workers))
        saved = map_in_threads(self._save, self._drawn(pictures), workers)
        # Closing waits for the threads, which must not write on after an interruption.
        with contextlib.closing(cast(Generator[Any, None, None], saved)):
            for found, source in bar.track(filter(None, saved), len(sources)):
                with self.listing.file(source.name):
                    self.listing.add(found, image=source.name)
                self.pictures += 1

    def _drawn(self, scenes: Any) -> Iterator[tuple[np.ndarray, Detections, Any]]:
        names = self.finder.predictor.model.class_names
        for scene, found, tag in self.finder.run(scenes):
            pixels, heat = scene.overview(), self.finder.heat(scene) if self.heatmap else None
            shown = found._replace(boxes=found.boxes * pixels.shape[1] / scene.width)
            yield draw_detections(pixels, shown, names, heat), found, tag

    def _read(self, source: Source) -> tuple[Scene, Source] | None:
        try:
            scene = open_scene(source.path, self.finder.predictor.model.rendering)
        except UserError as error:
            self.failures.append(str(error))
            return None
        self.notes.extend(scene.notes)
        return scene, source

    def _save(
        self, result: tuple[np.ndarray, Detections, Source]
    ) -> tuple[Detections, Source] | None:
        drawing, found, source = result
        kind = Image.registered_extensions()[source.drawing.suffix.lower()]
        try:
            with self.out.writing(source.drawing) as temporary, temporary.open("w+b") as file:
                Image.fromarray(drawing).save(file, kind, **_SAVE_OPTIONS.get(kind, {}))
        except Exception as error:  # Encoders refuse a picture with errors of several types.
            self._fail(source, error)
            return None
        return found, source

    def _run_video(self, source: Source, bar: Progress) -> None:
        with (
            self.listing.file(source.name),
            open_video(source.path) as video,
            self.out.writing(source.drawing) as temporary,
            write_video(temporary, video) as writer,
        ):
            results = self._drawn(self._frames(source, video))
            for drawing, found, time in bar.track(
                results, video.stated_frames or None, description=source.name
            ):
                self.listing.add(found, image=source.name, frame=writer.count)
                writer.append(drawing, time)
            if not writer.count:
                raise UserError(f"{source.path}: no frame could be decoded")
        self.pictures += writer.count
        if video.damage:
            self.damage.append(f"{source.path}: {video.damage}")

    def _frames(self, source: Source, video: VideoReader) -> Iterator[tuple[Scene, Fraction]]:
        rendering = self.finder.predictor.model.rendering
        try:
            for pixels, time in video.frames():
                yield open_scene(pixels, rendering), time
        except UserError as error:
            raise UserError(f"{source.path}: {error}") from None

    def _fail(self, source: Source, error: Exception) -> None:
        cause = getattr(error, "strerror", None) or first_line(error)
        self.failures.append(f"{source.path}: cannot make {source.drawing}: {cause}")
