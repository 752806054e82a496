"""The confusion matrix, the worst cases, and the pictures of both."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from detectors import evaluate
from detectors.data.record import Kind
from detectors.inference.predictor import Detections
from detectors.scoring.mistakes import mistakes
from detectors.scoring.precision import score
from detectors.support import plots
from tests.zoo.support import coloured_box, sample, voc_xml, write
from tests.zoo.test_scoring import random_scenes


def square(place, side=10):
    return (20 * place, 0, 20 * place + side, side)


def test_a_matrix_worked_by_hand():
    truth = [*map(square, range(4)), square(4, 15), square(5)]
    kinds = [0] * 5 + [Kind.CROWD]
    samples = [
        sample(Path("empty"), (200, 20), [], []),
        sample(Path("full"), (200, 20), truth, [0, 0, 1, 1, 1, 0], kinds),
    ]
    rows = [
        (square(0), 0.6, 0),  # A hit,
        (square(0), 0.9, 1),  # which a surer detection of another class does not take away.
        (square(1), 0.8, 1),  # The wrong class.
        (square(2), 0.2, 1),  # Under the threshold.
        (square(5), 0.9, 0),  # Excused by the crowd.
    ]
    found = [
        Detections(*map(np.array, zip(*some, strict=True)))
        for some in ([(square(1), 0.7, 0)], rows)
    ]
    counts, errors = mistakes(samples, score(samples, found, "ab").matches, "ab", 0.5)
    assert counts.tolist() == [[1, 1, 0], [0, 0, 3], [1, 1, 0]]
    assert [(one.path.name, *one[1:]) for one in errors] == [
        ("full", square(4, 15), "b", None, 0),
        ("full", square(3), "b", None, 0),
        ("full", square(2), "b", None, 0.2),
        ("full", square(0), None, "b", 0.9),
        ("full", square(1), "a", "b", 0.8),
        ("empty", square(1), None, "a", 0.7),
    ]


@given(seed=st.integers(0, 10_000))
def test_the_matrix_gives_the_tables_precision_and_recall(seed):
    samples, found = random_scenes(np.random.default_rng(seed), 3, 3, 20)
    scores = score(samples, found, "abc")
    counts, errors = mistakes(
        samples, scores.matches, "abc", scores.overall["score_threshold"] or 0
    )
    assert len(errors) == counts.sum() - counts.trace()
    for label, figures in enumerate(scores.classes.values()):
        if figures["recall"] is not None:
            assert figures["recall"] == counts[label, label] / counts[label].sum()
            assert figures["precision"] == counts[label, label] / max(counts[:, label].sum(), 1)


NAMES = ["_$x^$", "船", "a very long name " * 9, *map(str, range(42))]
PANEL = plots.Panel(np.zeros((9, 9, 3), np.uint8), "a", np.array([square(0, 5)] * 45), range(45))
LOG = [{"epoch": 1, "loss": 1, "loss_objectness": 1, "ap": 0.1, "ap50": 1}]


@pytest.mark.parametrize(
    "draw",
    [
        lambda path: plots.learning_curves(LOG, path),
        lambda path: plots.fields({"head.a.conv": (3, 4)}, path),
        lambda path: plots.precision_recall(dict(enumerate(np.ones((45, 101)))), NAMES, path),
        lambda path: plots.box_shapes(np.ones((1, 2)), {"anchors": np.ones((1, 2))}, "a", path),
        lambda path: plots.sheet([PANEL] * 4, plots.numbered(NAMES), path),
    ],
    ids=["curves", "fields", "precision", "boxes", "sheet"],
)
def test_no_legend_covers_a_plot_or_is_cut_off(draw, tmp_path, monkeypatch):
    def check(figure, path, bbox_inches, **_):
        FigureCanvasAgg(figure).draw()
        legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
        assert legends
        for box in (legend.get_window_extent() for legend in legends):
            assert not any(box.overlaps(axes.bbox) for axes in figure.axes)
            assert bbox_inches or all(figure.bbox.contains(*corner) for corner in box.corners())
        path.touch()

    monkeypatch.setattr(Figure, "savefig", check)
    draw(tmp_path / "a.png")


def test_the_sheet_shows_each_mistake_where_it_is_and_every_class(tmp_path, monkeypatch):
    boats = [("boat", 20 * k, 0, 20 * k + 15, 15) for k in range(9)]
    pixels = np.zeros((1000, 3000, 3), np.uint8)
    pixels[900:908, 2000:2010, 0] = 255
    write(tmp_path / "a.xml", voc_xml([*boats, ("ship", 2000, 900, 2010, 908)], (3000, 1000)))
    Image.fromarray(pixels).save(tmp_path / "a.png")
    write(results := tmp_path / ".results.json", "[]")
    panels = []
    monkeypatch.setattr(plots, "sheet", lambda shown, *_: panels.extend(shown))
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: path.touch())
    assert len(evaluate(results, tmp_path, out=tmp_path / ".plots").mistakes) == 10
    assert ["ship" in panel.title for panel in panels] == [False, True, *[False] * 6]
    assert panels[1].boxes[-1].tolist() == coloured_box(panels[1].pixels, 0)
