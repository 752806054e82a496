"""fracconv-detect eval"""

import json

from detectors.data.splits import ALL
from detectors.scoring.evaluation import Evaluation
from detectors.scoring.precision import Figure
from detectors.support.console import print_table

_COLUMNS = ("ap", "ap50", "ap75", "precision", "recall", "f1")


def print_scores(result: Evaluation, as_json: bool) -> None:
    if as_json:
        facts = {
            key: getattr(result, key) for key in ("per_class", "split", "images", "trained_on")
        }
        print(json.dumps(result.overall | facts))
        return
    print(
        f"{result.images} images" + f" of the {result.split} split" * (result.split != ALL) + "\n"
    )
    rows = [("all classes", result.overall), *result.per_class.items()]
    print_table(("class", *_COLUMNS), [(c, *(_text(f[key]) for key in _COLUMNS)) for c, f in rows])
    rest = (f"{key} {_text(value)}" for key, value in result.overall.items() if key not in _COLUMNS)
    print("\n" + ", ".join(rest))
    print("Precision, recall and F1 are at IoU 0.5, and at the score threshold of the best F1.")


def _text(figure: Figure) -> str:
    return "-" if figure is None else f"{figure:.3f}"
