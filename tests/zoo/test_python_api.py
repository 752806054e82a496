"""detectors.train and detectors.evaluate, as a notebook or a service calls them."""

import json
import multiprocessing
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import matplotlib
import numpy as np
import pytest
import torch

import detectors
from detectors import UserError
from detectors.cli.app import _parse_option
from detectors.data.sources import open_dataset
from detectors.inference.finder import Finder
from detectors.training import team
from detectors.training.settings import Settings
from detectors.training.start import starting_model
from detectors.training.step import Stepper
from tests.zoo.support import SCENES, save_image, write, write_yolo, yolo_rows
from tools.native import ROOT

TINY = {"model": "yolov3", "options": {"width": 1 / 32}, "image_size": 64, "epochs": 1}
pytestmark = pytest.mark.filterwarnings("ignore:Keeping the default anchors", "ignore:Stride")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    train = SCENES["train"] | {"e": [("ship", 90, 10, 120, 30)]}  # It juts out of its image.
    return write_yolo(tmp_path_factory.mktemp("data"), SCENES | {"train": train})


def process_state():
    return {
        "random": torch.get_rng_state().tolist(),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark),
        "opencv": cv2.getNumThreads(),
        "matplotlib": matplotlib.rcParams["axes.grid"],
        "environment": dict(os.environ),
        "signals": [signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM)],
        "threads": threading.enumerate(),
        "children": multiprocessing.active_children(),
    }


def test_train_and_evaluate_return_what_they_would_have_said(data, tmp_path, capfd):
    run = detectors.train(data, tmp_path, seed=np.int64(3), lr=np.float32(0.5**7), **TINY)
    model = detectors.load(run.best)
    result = detectors.evaluate(model, data, stretch=(0, 9))
    assert capfd.readouterr() == ("", "")
    for notes in (run.notes, result.notes):
        assert "Repairs: 1 boxes clipped to the image." in notes
    assert ([row["epoch"] for row in run.history], run.settings.batch_size) == ([1], 4)
    assert (result.split, result.images, result.trained_on) == ("val", 1, 0)
    assert result.overall["ap"] == run.ap
    assert (model.min_score, model.rendering.stretch) == (0.01, None)

    record = json.loads((tmp_path / "run.json").read_text())
    assert record["arguments"] == TINY | {"seed": 3, "lr": 0.5**7}
    assert (record["data"]["path"], record["data"]["train_images"]) == (str(data), 4)
    assert record["versions"]["torch"] == torch.__version__
    assert detectors.train(data, tmp_path, resume=True, seed=3).history == run.history


def test_runs_leave_the_process_as_it_was_and_do_not_depend_on_it(data, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def weights(name, **more):
        return detectors.load(detectors.train(data, tmp_path / name, **TINY, **more).last)

    first = weights("first").state_dict()  # Imports may set variables.
    cv2.setNumThreads(2)
    torch.manual_seed(1)
    with torch.inference_mode():
        before = process_state()
        with monkeypatch.context() as patch:
            patch.setattr(Stepper, "update", interrupt)
            patch.setattr(team, "training_precision", lambda _: "fp16")
            with pytest.raises(KeyboardInterrupt):
                weights("stopped")
        assert process_state() == before
    with ThreadPoolExecutor(1) as pool:
        resumed = pool.submit(weights, "stopped", resume=True).result()
    torch.testing.assert_close(resumed.state_dict(), first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"imgsz": 64}, "no setting 'imgsz'; it has model, image_size"),
        ({"device": 0}, "--device must be cpu"),
        ({"workers": -1}, "--workers must be"),
        ({"tile": 8}, "--tile, unless 0, must be"),
        ({"stretch": "0:9"}, "stretch must be two numbers"),
        ({"options": ["width=1"]}, "options must be a dict"),
    ],
)
def test_a_wrong_argument_is_named(data, tmp_path, mistake, message):
    with pytest.raises(UserError, match=message):
        detectors.train(data, tmp_path, **TINY | mistake)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1/3", 1 / 3),
        ("1e-3", 0.001),
        ("None", None),
        ("false", False),
        ('"dynamic"', "dynamic"),
        ("[backbone, neck]", ["backbone", "neck"]),
        ("[(1.5,7/2)]", [[1.5, 3.5]]),
        ("1/0", "1/0"),
        ("a b", "a b"),
    ],
)
def test_set_reads_values_with_or_without_their_quotes(text, value):
    assert _parse_option(f"a={text}") == ("a", value)


def documented_options():
    """(model, option, value), from each table of docs/zoo.md whose first column is "Option"."""
    for section in (ROOT / "docs/zoo.md").read_text("utf-8").split("\n## "):
        for header, body in re.findall(r"^\| Option \|(.*)\n.*\n((?:\|.*\n)+)", section, re.M):
            named = re.findall(r"`([\w-]+)`", section)
            model = next(
                name for name in [*named, "saf-yolox-nano"] if name in detectors.list_models()
            )
            for row in body.splitlines():
                first, *cells = row.split("|")[1:]
                option = re.findall("`(.+?)`", first)[0]
                others = re.findall(r"`(\w+)` ([\d.]+)", first)
                yield from ((model, *pair) for pair in others)
                for title, cell in zip(header.split("|"), cells, strict=True):
                    if title.strip() in ("Default", "Off", "Others") and cell.strip():
                        for value in re.findall("`(.+?)`", cell) or [cell.strip()]:
                            yield model, option, value


def test_every_value_in_the_docs_option_tables_is_accepted(data, monkeypatch):
    def on_meta(*arguments, **options):
        with torch.device("meta"):
            return detectors.create_model(*arguments, **options)

    monkeypatch.setattr("detectors.training.start.create_model", on_meta)
    dataset, documented = open_dataset(data), list(documented_options())
    assert len(documented) > 30
    for name, option, text in documented:
        option, value = _parse_option(f"{option}={text}")
        assert _parse_option(f"{option}={text.replace(chr(34), '')}")[1] == value
        settings = Settings(name, 64, seed=0, weights="none", options={option: value})
        assert value in (starting_model(settings, dataset, None).options[option], "fitted")


def test_fitted_gives_a_baseline_the_fields_that_its_paper_model_gets(data):
    def fields(name, **options):
        settings = Settings(name, 64, seed=0, options=options | {"branches": [1, 1, 1]})
        return starting_model(settings, open_dataset(data), None).options["fields"]

    assert fields("yolox-nano") is None
    assert fields("yolox-nano", fields="fitted") == fields("saf-yolox-nano")


def test_specks_are_trained_on_in_tiles_and_the_checkpoint_remembers_it(tmp_path, monkeypatch):
    for split in ("train", "val"):
        save_image(tmp_path / f"images/{split}/{split}.jpg", (1000, 64))
        rows = yolo_rows([("ship", 900, 20, 920, 40)], (1000, 64))
        write(tmp_path / f"labels/{split}/{split}.txt", rows)
    write(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [boat, ship]")
    tiles, on_samples = [], Finder.on_samples
    monkeypatch.setattr(Finder, "on_samples", lambda f, s: tiles.append(f.tile) or on_samples(f, s))
    run = detectors.train(tmp_path, tmp_path / "run", **TINY)
    assert any("1.3 across, so they are cut into tiles" in note for note in run.notes)
    assert detectors.load(run.best).tile == 64
    for tile in (None, 128, 0):
        detectors.evaluate(run.best, tmp_path, tile=tile)
    assert tiles == [64, 64, 128, 0]
    with pytest.raises(UserError, match="--tile is 0, but was 64"):
        detectors.train(tmp_path, tmp_path / "run", resume=True, tile=0)
