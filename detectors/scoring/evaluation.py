"""`detectors.evaluate`: the scores of weights, or of another tool's results, and their pictures."""

import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from detectors.checkpoint import Weights, open_model
from detectors.data.images import Rendering, open_scene
from detectors.data.record import Dataset, Sample
from detectors.data.sources import open_dataset
from detectors.data.splits import for_inspection, for_scoring, split_called
from detectors.data.windows import choose_tile
from detectors.errors import UserError
from detectors.inference.finder import Finder, tiling_for
from detectors.inference.predictor import Detections, Predictor
from detectors.models.detector import Detector
from detectors.scoring.mistakes import Mistake, mistakes
from detectors.scoring.precision import Figure, score
from detectors.scoring.results_file import read_results
from detectors.support import plots
from detectors.support.console import noting, progress_bar, say
from detectors.support.hardware import pick_device

_SHOWN = 8  # Of the misses, and as many of the false alarms.


@dataclasses.dataclass(frozen=True)
class Evaluation:
    overall: dict[str, Figure]  # Fractions. None stands where there were no boxes to find.
    per_class: dict[str, dict[str, Figure]]
    split: str
    images: int
    trained_on: int | None  # How many of those the model was trained on, if it records that.
    notes: list[str]  # What was repaired, skipped, dropped or decided.
    # Rows are the labels and columns what was found, as in `per_class` and then the background.
    confusion: np.ndarray = dataclasses.field(repr=False)
    mistakes: list[Mistake] = dataclasses.field(repr=False)


def evaluate(
    weights: Weights,
    data: str | os.PathLike[str],
    *,
    split: str | None = None,
    out: str | os.PathLike[str] | None = None,
    image_size: int | None = None,
    tile: int | None = None,
    device: str | torch.device | None = None,
    stretch: tuple[float, float] | None = None,
    bands: tuple[int, ...] | None = None,
    model: str | None = None,
    verbose: bool = False,
) -> Evaluation:
    """Scores `weights` by COCO's rules: a file, "coco", a loaded model, or a COCO results .json.

    The keywords are the flags of `eval`. `verbose` prints the notes, as the command does.
    """
    rendering, seen = Rendering(stretch, bands), None
    with noting(verbose) as notes:
        if isinstance(weights, Detector) or Path(weights).suffix.lower() != ".json":
            network = open_model(weights, model)
            tile, image_size = tiling_for(network, tile, image_size)
            predictor = Predictor(network, pick_device(device), image_size)
            predictor.model.rendering = rendering = rendering.over(network.rendering)
            dataset = _for_model(network, open_dataset(data, rendering), split)
            ((split, samples),) = dataset.splits.items()
            found = _detect(predictor, samples, tile)
            if network.trained_on:
                seen = sum(one.digest in network.trained_on for one in samples)
        elif image_size or tile or model:
            raise UserError(
                f"{weights} holds results; --image-size, --tile and --model need weights"
            )
        else:
            dataset = open_dataset(data, rendering)
            split, samples = _for_results(dataset, split)
            found = read_results(Path(weights), samples, dataset.classes)
        scores, classes = score(samples, found, dataset.classes), dataset.classes
        threshold = scores.overall["score_threshold"] or 0
        confusion, errors = mistakes(samples, scores.matches, classes, threshold)
        if out is not None:
            paths = plots.paths(Path(out), "precision-recall", "confusion", "mistakes")
            plots.precision_recall(scores.curves, classes, paths[0])
            plots.confusion(confusion, classes, threshold, paths[1])
            sure = [one.select(one.scores >= threshold) for one in found]
            _draw_worst(errors, samples, sure, classes, rendering, paths[2])
            say(f"Saved {', '.join(map(str, paths))}")
    figures = scores.overall, scores.classes
    return Evaluation(*figures, split, len(samples), seen, notes, confusion, errors)


def _for_model(model: Detector, dataset: Dataset, split: str | None) -> Dataset:
    dataset, known = for_scoring(dataset, split, model.trained_on), model.class_names
    say(*dataset.report.lines())
    unknown = [name for name in dataset.classes if name not in known]
    if unknown == dataset.classes:
        raise UserError(
            f"the model finds {', '.join(known)}, but the data's classes are {', '.join(unknown)}"
        )
    if unknown:
        say(f"The model cannot find {', '.join(unknown)}: any such boxes count as missed.")
    return dataset.with_classes(known)


def _for_results(dataset: Dataset, split: str | None) -> tuple[str, list[Sample]]:
    """Nothing is held out unless that is asked for: the other tool has not heard of our tenth."""
    default = "val" if "val" in dataset.splits else list(dataset.splits)[-1]
    if (split := split_called(split or default) or split or default) not in dataset.splits:
        dataset = for_inspection(dataset)
    say(*dataset.report.lines())
    # pycocotools ranks equal scores by their image's id.
    ids = {one.path: one.coco.image if one.coco else "" for one in dataset.split(split)}
    return split, sorted(dataset.split(split), key=lambda s: (len(ids[s.path]), ids[s.path]))


def _detect(predictor: Predictor, samples: list[Sample], tile: int | None) -> list[Detections]:
    predictor.model.prepare_for_scoring()
    finder = Finder(predictor, tile=choose_tile(samples, predictor.image_size, tile))
    if tile:
        say(f"Looking in tiles of {tile} pixels, and scoring their merged detections.")
    with progress_bar() as bar:
        return list(bar.track(finder.on_samples(samples), len(samples), description="Detecting"))


def _in_turns(errors: Sequence[Mistake]) -> list[Mistake]:
    """The worst of each class, then the second worst, so that one class cannot fill the sheet."""
    turns: dict[str | None, Iterator[int]] = defaultdict(itertools.count)
    return sorted(errors, key=lambda one: next(turns[one.found or one.label]))[:_SHOWN]


def _draw_worst(
    errors: Sequence[Mistake],
    samples: Sequence[Sample],
    found: Sequence[Detections],
    classes: Sequence[str],
    rendering: Rendering,
    path: Path,
) -> None:
    """Each with its surroundings, which show whether the model or the label is to blame."""
    misses, others = ([one for one in errors if bool(one.found) == flag] for flag in (False, True))
    worst, panels = _in_turns(misses) + _in_turns(others), {}
    names: dict[str | None, str] = dict(zip(classes, plots.numbered(classes), strict=True))
    for sample, near in zip(samples, found, strict=True):
        if not (own := [one for one in worst if one.path == sample.path]):
            continue
        scene = open_scene(sample.path, rendering)
        for one in own:
            lines = [plots.short(one.path.name)]
            if one.found:
                lines += [f"false {names[one.found]}, at {one.score:.2f}"]
                lines += [f"labelled {names[one.label]}"] if one.label else []
            else:
                lines += [f"missed {names[one.label]}", f"best score {one.score:.2g}"]
            kinds = sample.boxes, near.boxes, np.array([one.box])
            groups = np.repeat([0, 1, 3 if one.found else 2], [*map(len, kinds)])
            side = max(2.5 * (one.box[2] - one.box[0]), 2.5 * (one.box[3] - one.box[1]), 96)
            panels[one] = plots.close_up(scene, one.box, side, lines, np.concatenate(kinds), groups)
    legend = ["labels", "detections", "the miss", "the wrong detection"]
    plots.sheet([panels[one] for one in worst], legend, path)
