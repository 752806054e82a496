"""fracconv-detect predict"""

import time
from collections import Counter
from pathlib import Path

from detectors.checkpoint import load
from detectors.data.demo import demo_folder
from detectors.data.images import AUTOMATIC, Rendering
from detectors.errors import UserError
from detectors.inference.finder import Finder
from detectors.inference.job import Job, find_sources, other_suffixes
from detectors.inference.output import OutputFolder, open_listing
from detectors.inference.predictor import Predictor
from detectors.support.console import progress_bar, say
from detectors.support.files import locked
from detectors.support.hardware import pick_device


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
    predictor = Predictor(load(weights), pick_device(device), image_size)
    predictor.model.rendering = rendering.over(predictor.model.rendering)
    finder = Finder(predictor, min_score, tile)
    path = demo_folder() / "images/val" if source == "demo" else Path(source)
    if not path.exists():
        raise UserError(f"{source}: no such file or folder")
    with locked(out):
        folder = OutputFolder(out)
        sources = find_sources(path, folder)
        if others := other_suffixes(path):
            say(f"Passed over the files that end in {', '.join(others)}.")
        began = time.monotonic()
        with open_listing(folder, predictor.model.class_names) as listing, progress_bar() as bar:
            (job := Job(finder, folder, listing, heatmap)).run(sources, bar)
    _report(job, time.monotonic() - began)


def _report(job: Job, seconds: float) -> None:
    for note, images in sorted(Counter(job.notes).items()):
        say(f"{_count(images, 'image')}: {note}.")
    for damage in job.damage:
        say(f"{damage}.")
    if job.listing.kept:
        say(f"Kept {_describe(job.listing.kept)} from earlier runs.")
    if job.listing.replaced:
        say(f"Replaced an earlier run's {_describe(job.listing.replaced)} with the new results.")
    say(
        f"Wrote {job.out.path}: {_count(job.listing.added, 'detection')} in "
        f"{_count(job.pictures, 'picture')}, {job.pictures / seconds:.1f} pictures a second."
    )
    if failures := sorted(job.failures):
        for failure in failures[1:]:
            say(f"Skipped {failure}")
        raise UserError(failures[0])


def _describe(detections: Counter[str]) -> str:
    return f"{_count(detections.total(), 'detection')} in {_count(len(detections), 'file')}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
