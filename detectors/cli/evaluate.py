"""fracconv-detect eval"""

import json
from pathlib import Path

from detectors.checkpoint import load
from detectors.data.images import Rendering
from detectors.data.sources import open_dataset
from detectors.data.splits import ALL, for_scoring
from detectors.errors import UserError
from detectors.inference.predictor import Predictor
from detectors.scoring.precision import Figure, Scores, score
from detectors.support.console import print_table, progress_bar, say
from detectors.support.files import picture_path
from detectors.support.hardware import pick_device

_COLUMNS = ("ap", "ap50", "ap75", "precision", "recall", "f1")


def evaluate(
    weights: Path,
    data: str,
    split: str | None,
    as_json: bool,
    out: Path | None,
    image_size: int | None,
    device: str | None,
    rendering: Rendering,
) -> None:
    model = load(weights)
    model.rendering = rendering.over(model.rendering)
    model.prepare_for_scoring()
    predictor, known = Predictor(model, pick_device(device), image_size), model.class_names
    dataset = for_scoring(open_dataset(data, model.rendering), split, model.trained_on)
    say(*dataset.report.lines())
    unknown = [name for name in dataset.classes if name not in known]
    if unknown == dataset.classes:
        raise UserError(
            f"{weights} finds {', '.join(known)}, but the data's classes are {', '.join(unknown)}"
        )
    if unknown:
        say(f"The model cannot find {', '.join(unknown)}: any such boxes count as missed.")
    dataset = dataset.with_classes(known)
    ((split, samples),) = dataset.splits.items()
    with progress_bar() as bar:
        found = list(
            bar.track(predictor.on_samples(samples), len(samples), description="Detecting")
        )
    scores = score(samples, found, dataset.classes)
    if as_json:
        facts = {"per_class": scores.classes, "split": split, "images": len(samples)}
        seen = sum(one.digest in model.trained_on for one in samples) if model.trained_on else None
        print(json.dumps(scores.overall | facts | {"trained_on": seen}))
    else:
        print(
            f"{len(samples)} images" + ("" if split == ALL else f" of the {split} split"),
            end="\n\n",
        )
        _print(scores)
    if out:
        from detectors.support.plots import precision_recall

        precision_recall(scores.curves, path := picture_path(out, "precision-recall.png"))
        say(f"Saved {path}")


def _print(scores: Scores) -> None:
    def text(figure: Figure) -> str:
        return "-" if figure is None else f"{figure:.3f}"

    rows = [("all classes", scores.overall), *scores.classes.items()]
    print_table(
        ("class", *_COLUMNS),
        [(name, *(text(figures[key]) for key in _COLUMNS)) for name, figures in rows],
    )
    rest = (f"{key} {text(value)}" for key, value in scores.overall.items() if key not in _COLUMNS)
    print("\n" + ", ".join(rest))
    print("Precision, recall and F1 are at IoU 0.5, and at the score threshold of the best F1.")
