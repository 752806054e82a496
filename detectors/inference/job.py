"""One run of predict: from its sources to their results, and the files that it writes."""

import contextlib
import itertools
import tempfile
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detectors.data.images import open_scene
from detectors.data.scenes import Scene
from detectors.errors import UserError
from detectors.inference.annotating import DataSet, open_data_set
from detectors.inference.finder import Finder
from detectors.inference.geojson import features
from detectors.inference.output import LISTING, MAP, Listing, OutputFolder, count
from detectors.inference.predictor import Detections
from detectors.inference.result import Result, draw
from detectors.inference.sources import Source, find_sources, name_drawing
from detectors.inference.video import VideoReader, open_video, write_video
from detectors.support.files import locked
from detectors.support.hardware import default_workers
from detectors.support.threads import map_in_threads

_COLLECTION = b'{"type": "FeatureCollection", "features": [', b"]}"


@dataclass(eq=False)
class Job:
    """Iterating does the work. The lists are written, and `notes` is whole, only at its end."""

    finder: Finder
    source: Any
    out: Path | None
    heatmap: bool
    labels: str | None
    draws: bool
    keeps_pixels: bool = True  # Or else a result reads its picture again when it is drawn.
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # Why files in a folder failed.
    total: int = 0  # Of pictures, as far as is known.
    listings: tuple[Listing, ...] = ()  # predictions.json and predictions.geojson.
    _data_set: DataSet | None = None

    def __iter__(self) -> Iterator[Result]:
        readings: Counter[str] = Counter()
        mapped = tiles = empty = 0
        self.notes, self.skipped, self.listings = [], [], ()
        with contextlib.ExitStack() as stack:
            for is_video, group in itertools.groupby(self._start(stack), lambda one: one.is_video):
                run = (self._run_videos if is_video else self._run_images)(group)
                # Closing waits for the threads, which must not write on after an interruption.
                for scene, result in stack.enter_context(contextlib.closing(run)):
                    readings.update(result.notes)
                    mapped += result.features is not None
                    tiles, empty = tiles + scene.tiles, empty + scene.empty_tiles
                    yield result
            if self.listings:
                self.listings[0].save()
                if mapped or self.listings[1].path.exists():
                    self.listings[1].save(*_COLLECTION)
        self.skipped.sort()
        self.notes += (f"{count(n, 'picture')}: {note}." for note, n in sorted(readings.items()))
        if tiles or empty:
            self.notes += [f"Looked at {count(tiles, 'tile')}, and skipped {empty} without data."]
        self.notes += self.listings[0].notes() if self.listings else []

    def _start(self, stack: contextlib.ExitStack) -> list[Source]:
        if self.out:
            stack.enter_context(locked(self.out))
            self._folder = OutputFolder(self.out)
        sources = find_sources(self.source, self._folder.holds if self.out else None, self.notes)
        self.total = len(sources)
        if self.out:
            self._folder.check_run(sources, self.draws)
            for name in (LISTING, MAP):
                spool = stack.enter_context(tempfile.TemporaryFile(dir=self.out))  # noqa: SIM115
                self.listings += (Listing(self._folder, name, spool),)
            if self.labels:
                classes = self.finder.predictor.model.class_names
                opening = open_data_set(self.out, self.labels, sources, classes)
                self._data_set = stack.enter_context(opening)
        return sources

    def _run_images(self, sources: Iterable[Source]) -> Generator[tuple[Scene, Result], None, None]:
        def read(source: Source) -> tuple[Scene, Source] | None:
            with self._skipping(source):
                return self._open(source.content), source
            return None

        def finish(item: tuple[Scene, Detections, Source]) -> tuple[Scene, Result] | None:
            scene, found, source = item
            with self._skipping(source):
                if self.draws:
                    drawing = draw(self.finder, self.heatmap, found, scene)
                    self._folder.save_picture(drawing, name_drawing(source.name), scene.is_huge)
                return scene, self._result(source, None, scene, found)
            return None

        # A scene that needs tiles may be gigabytes, so none is read ahead. Two cores are kept
        # busy by the network, and more threads would only push it out of their caches.
        device = self.finder.predictor.device
        few_cores = device.type == "cpu" and torch.get_num_threads() <= 2
        workers = 0 if self.finder.tile or self.total == 1 or few_cores else default_workers(device)
        results = self.finder.run(filter(None, map_in_threads(read, sources, workers)))
        with contextlib.closing(map_in_threads(finish, results, workers)) as finished:
            for scene, result in filter(None, finished):
                self._list(result)
                for listing in self.listings:
                    listing.finish_file(result.image)
                yield scene, result

    def _run_videos(self, sources: Iterable[Source]) -> Generator[tuple[Scene, Result], None, None]:
        for source in sources:
            with self._skipping(source):
                with open_video(source.content) as video:
                    yield from self._run_video(source, video)
                self.notes += [f"{source.content}: {video.damage}."] if video.damage else []
                for listing in self.listings:
                    listing.finish_file(source.name)
            for listing in self.listings:
                listing.drop_unfinished()

    def _run_video(self, source: Source, video: VideoReader) -> Iterator[tuple[Scene, Result]]:
        def finish(item: tuple[Scene, Detections, Any]) -> tuple[Scene, Result]:
            scene, found, (index, time) = item
            if self.draws:
                writer.append(draw(self.finder, self.heatmap, found, scene), time)
            return scene, self._result(source, index, scene, found)

        self.total += max(video.stated_frames - 1, 0)
        with contextlib.ExitStack() as stack:
            if self.draws:
                path = self._folder.path / name_drawing(source.name)
                temporary = stack.enter_context(self._folder.writing(path))
                writer = stack.enter_context(write_video(temporary, video))
            frames = enumerate(video.frames())
            results = self.finder.run((self._open(one.pixels), (i, one.time)) for i, one in frames)
            finished = map_in_threads(finish, results, 1)  # One thread keeps the frames in order.
            for scene, result in stack.enter_context(contextlib.closing(finished)):
                self._list(result)
                yield scene, result

    def _open(self, content: Any, frame: int | None = None) -> Scene:
        if frame is not None:
            with open_video(content) as video:
                content = next(itertools.islice(video.frames(), frame, None)).pixels
        return open_scene(content, self.finder.predictor.model.rendering)

    def _result(self, source: Source, frame: int | None, scene: Scene, found: Detections) -> Result:
        classes = self.finder.predictor.model.class_names
        kept = scene if self.keeps_pixels else None
        names = [classes[label] for label in found.labels.tolist()]

        def drawing() -> np.ndarray:
            return draw(self.finder, self.heatmap, found, kept or self._open(source.content, frame))

        try:
            on_map, notes = features(scene, found, classes), scene.notes
        except UserError as error:  # The boxes in pixels still hold.
            on_map, notes = None, (*scene.notes, f"{source.name} left off the map, as {error}")
        for feature in on_map or []:
            feature["properties"]["image"] = source.name
        place = source.name, frame, scene.width, scene.height
        result = Result(*place, *found, names, notes, on_map, drawing)
        if self._data_set:
            self._data_set.add(source, scene, result)
        return result

    def _list(self, result: Result) -> None:
        if self.listings:
            self.listings[0].add(result.entries())
            self.listings[1].add(result.features or [])

    @contextlib.contextmanager
    def _skipping(self, source: Source) -> Iterator[None]:
        """A failure costs a folder only that file. A file that the caller named raises it."""
        try:
            yield
        except (UserError, OSError) as error:
            cause = str(error)
            if isinstance(error, OSError) and self.draws:
                cause = f"cannot make {name_drawing(source.name)}: {error.strerror or error}"
            label = source.content if isinstance(source.content, Path) else source.name
            cause = f"{label}: {cause.removeprefix(f'{label}: ')}"
            if not source.from_folder:
                raise UserError(cause) from error
            self.skipped.append(cause)
