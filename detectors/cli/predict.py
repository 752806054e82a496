"""fracconv-detect predict"""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from detectors.checkpoint import load
from detectors.data.demo import demo_folder
from detectors.data.images import AUTOMATIC, IMAGE_SUFFIXES, Rendering, read_picture
from detectors.errors import UserError
from detectors.inference.drawing import draw_detections
from detectors.inference.predictor import Detections, Predictor
from detectors.inference.tiling import Tile, merge_tiles, tiles_of
from detectors.inference.video import VIDEO_SUFFIXES, Video, writing_video
from detectors.models.one_stage import OneStageDetector
from detectors.support.console import progress_bar, say
from detectors.support.files import files_under, replacing
from detectors.support.hardware import default_workers, pick_device
from detectors.support.threads import map_in_threads

_LIST = "predictions.json"


class Scene(NamedTuple):
    place: dict[str, Any]  # "image", and for a video also "frame".
    pixels: np.ndarray


@dataclass
class Finder:
    predictor: Predictor
    min_score: float
    tile: int | None
    heatmap: bool

    def run(self, scenes: Iterable[Scene]) -> Iterator[tuple[Scene, Detections, np.ndarray]]:
        """Each scene with its detections and its drawing."""
        if self.tile:
            results: Iterable[tuple[Scene, Detections]] = (
                (s, self._tiled(s.pixels)) for s in scenes
            )
        else:
            results = self.predictor.stream(scenes, lambda scene: scene.pixels)
        for scene, found in results:
            found = found.select(found.scores >= self.min_score)
            heat = self._heat(scene.pixels) if self.heatmap else None
            yield (
                scene,
                found,
                draw_detections(scene.pixels, found, self.predictor.model.class_names, heat),
            )

    def _tiles(self, pixels: np.ndarray) -> list[Tile]:
        return tiles_of(pixels.shape[1], pixels.shape[0], self.tile or max(pixels.shape))

    def _tiled(self, pixels: np.ndarray) -> Detections:
        tiles = self._tiles(pixels)
        results = self.predictor.stream(tiles, lambda tile: _part(pixels, tile))
        return merge_tiles(
            tiles, [found.select(found.scores >= self.min_score) for _, found in results]
        )

    def _heat(self, pixels: np.ndarray) -> np.ndarray:
        heat = np.zeros(pixels.shape[:2], np.uint8)
        for tile in self._tiles(pixels):
            part = _part(heat, tile)
            np.maximum(part, self.predictor.heat(_part(pixels, tile)), out=part)
        return heat


def _part(pixels: np.ndarray, tile: Tile) -> np.ndarray:
    return pixels[tile[1] : tile[3], tile[0] : tile[2]]


def predict(
    weights: Path,
    source: str,
    out: Path,
    min_score: float,
    tile: int | None,
    heatmap: bool,
    image_size: int | None,
    device: str | None,
    rendering: Rendering = AUTOMATIC,
) -> None:
    root, files = _sources(demo_folder() / "images/val" if source == "demo" else Path(source), out)
    targets = _targets(root, files, out)
    predictor = Predictor(load(weights), pick_device(device), image_size)
    predictor.model.rendering = rendering.over(predictor.model.rendering)
    if heatmap and not isinstance(predictor.model, OneStageDetector):
        raise UserError(f"--heatmap needs a one-stage model, and {predictor.model.name} is not one")
    # NMS drops nothing for a weaker box, so this saves work and changes no result.
    predictor.model.min_score = max(float(np.nextafter(np.float32(min_score), -1)), 1e-3)
    finder = Finder(predictor, min_score, tile, heatmap)
    videos = [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES]
    images = [path for path in files if path.suffix.lower() not in VIDEO_SUFFIXES]
    failures: list[UserError] = []
    began, done = time.monotonic(), 0
    with _listing(out / _LIST, predictor.model.class_names) as record, progress_bar() as bar:
        results = itertools.chain(
            bar.track(_on_images(finder, images, root, targets, failures), len(images)),
            *(_on_video(finder, path, root, targets[path], failures, bar) for path in videos),
        )
        for scene, found in results:
            record(scene.place, found)
            done += 1
    say(f"Wrote {out}: {done} pictures, {done / (time.monotonic() - began):.1f} a second.")
    for failure in failures[1:]:
        say(f"Skipped {failure}")
    if failures:
        raise failures[0]


def _sources(source: Path, out: Path) -> tuple[Path, list[Path]]:
    if not source.exists():
        raise UserError(f"{source}: no such file or folder")
    if source.is_file():
        return source.parent, [source]
    files = files_under(source, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    if source.resolve() in out.resolve().parents and (out / _LIST).exists():
        drawings = source / out.resolve().relative_to(source.resolve())
        files = [path for path in files if not path.is_relative_to(drawings)]
    if not files:
        raise UserError(f"{source} holds no images or videos")
    return source, files


def _targets(root: Path, files: list[Path], out: Path) -> dict[Path, Path]:
    """Where each drawing goes. Only an earlier run's drawings may be replaced."""
    targets = {}
    for path in files:
        suffix = path.suffix.lower()
        added = ".mp4" if suffix in VIDEO_SUFFIXES else "" if suffix in IMAGE_SUFFIXES else ".png"
        targets[path] = out / f"{path.relative_to(root)}{'' if suffix == added else added}"
    existing = [target for target in targets.values() if target.exists()]
    originals = {path.resolve() for path in files} if existing else set()
    for target in existing:
        if not (out / _LIST).exists() or target.resolve() in originals:
            raise UserError(f"a drawing would replace {target}; choose another --out")
    return targets


def _on_images(
    finder: Finder,
    files: list[Path],
    root: Path,
    targets: dict[Path, Path],
    failures: list[UserError],
) -> Iterator[tuple[Scene, Detections]]:
    def read(path: Path) -> Scene | None:
        try:
            pixels = read_picture(path, finder.predictor.model.rendering)
            return Scene({"image": path.relative_to(root).as_posix()}, pixels)
        except UserError as error:
            failures.append(error)
            return None

    def write(result: tuple[Scene, Detections, np.ndarray]) -> tuple[Scene, Detections]:
        scene, found, drawing = result
        target = targets[root / scene.place["image"]]
        kind = Image.registered_extensions()[target.suffix.lower()]
        options = {"JPEG": {"quality": 92}, "PNG": {"compress_level": 1}}.get(kind, {})
        with replacing(target, durable=False) as temporary:
            Image.fromarray(drawing).save(temporary, kind, **options)
        return scene, found

    # A scene that needs tiles may be gigabytes, so only one is in memory at a time.
    workers = 0 if finder.tile else default_workers(finder.predictor.device)
    return map_in_threads(
        write, finder.run(filter(None, map_in_threads(read, files, workers))), workers
    )


def _on_video(
    finder: Finder, path: Path, root: Path, target: Path, failures: list[UserError], bar: Any
) -> Iterator[tuple[Scene, Detections]]:
    name = path.relative_to(root).as_posix()
    try:
        video = Video(path)
        scenes = (Scene({"image": name, "frame": i}, f) for i, f in enumerate(video.frames()))
        results = bar.track(finder.run(scenes), video.stated_frames or None, description=name)
        with writing_video(target, video.rate) as append:
            count = 0
            for scene, found, drawing in results:
                append(drawing)
                count += 1
                yield scene, found
            if not count:
                raise UserError(f"{path}: no frame could be decoded")
        if count < video.stated_frames - 2:
            say(f"{path} states {video.stated_frames} frames, but {count} could be decoded.")
    except UserError as error:
        failures.append(error)


@contextlib.contextmanager
def _listing(
    path: Path, class_names: list[str]
) -> Iterator[Callable[[dict[str, Any], Detections], None]]:
    """Streams the JSON list to disk, so that a long video takes no more memory than a short one."""
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        separators = itertools.chain(["\n"], itertools.repeat(",\n"))

        def record(place: dict[str, Any], found: Detections) -> None:
            for box, score, label in zip(*(part.tolist() for part in found), strict=True):
                box = [round(side, 2) for side in box]
                entry = place | {"label": class_names[label], "score": round(score, 6), "box": box}
                file.write(next(separators) + json.dumps(entry))

        file.write("[")
        yield record
        file.write("\n]\n")
