"""Nothing is lost between runs, and what goes wrong is one line."""

import csv
import io
import json
import lzma
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from detectors import checkpoint, create_model, load
from detectors.cli import models
from detectors.data.images import Rendering
from detectors.data.sources import open_dataset
from detectors.support.files import locked, write_file
from detectors.training.run import _recipe
from detectors.training.run_folder import RunFolder
from detectors.training.settings import Settings
from tests.zoo.support import run, train_in_two_processes, write, write_yolo

# Release 0.1.0 wrote this after two of four epochs on `rectangles`. Never regenerate it.
RESUME_1 = Path(__file__).with_name("resume-1.pt.xz")
TINY = "--model=yolov3", "--set=width=0.03125", "--image-size=64", "--batch-size=4", "--workers=0"


@pytest.fixture
def rectangles(tmp_path):
    write(tmp_path / "data/data.yaml", "train: .\nnames: [ship]\n")
    for index in range(12):
        pixels, width, height = np.zeros((64, 64, 3), np.uint8), 12 + 2 * index, 34 - 2 * index
        pixels[32 - height // 2 : 32 + height // 2, 32 - width // 2 : 32 + width // 2] = 255
        Image.fromarray(pixels).save(tmp_path / f"data/{index:02}.ppm")
        write(tmp_path / f"data/{index:02}.txt", f"0 0.5 0.5 {width / 64} {height / 64}\n")
    return tmp_path / "data"


@pytest.fixture
def released_run(tmp_path):
    write(tmp_path / "run/resume.pt", lzma.decompress(RESUME_1.read_bytes()))
    return tmp_path / "run"


def losses(folder):
    return [
        float(row["loss"])
        for row in csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    ]


def test_a_released_run_carries_on_with_its_own_validation_images(
    rectangles, released_run, monkeypatch
):
    save_state = RunFolder.save_state

    def interrupted(folder, state):
        save_state(folder, state)
        raise OSError("interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_state", interrupted)
        assert "interrupted" in run(
            "train", rectangles, "--out", released_run, "--resume", "--workers=0"
        )
    assert run("train", rectangles, "--out", released_run, "--resume", "--workers=0") is None
    assert losses(released_run)[:2] == [26.9539, 27.4835]
    assert len(losses(released_run)) == 4
    trained_on = load(released_run / "last.safetensors").trained_on
    images = open_dataset(rectangles).splits["train"]
    assert [one.path.name for one in images if one.digest not in trained_on] == ["06.ppm"]


def test_a_released_run_refuses_other_data_unless_the_labels_are_now_repaired(
    rectangles, released_run, capsys
):
    write(rectangles / "00.txt", "0 .5 .5 .1 .1\n")
    assert "data has other" in run("train", rectangles, "--out", released_run, "--resume")
    write(rectangles / "00.txt", "0 .5 .5 .1 .1\n" * 2)
    write(rectangles / "data.yaml", "train: .\nnames: [ship, more]\n")
    assert "data has other" in run("train", rectangles, "--out", released_run, "--resume")
    write(rectangles / "data.yaml", "train: .\nnames: [ship]\n")
    assert run("train", rectangles, "--out", released_run, "--resume", "--workers=0") is None
    assert "cannot be compared" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "recipe", "state", "optimizer"),
    [
        ("faster-rcnn-r50", "default", None, "muon"),
        ("faster-rcnn-r50", "default", {"update_rule": "muon"}, "muon"),
        # These are from release 0.1.0, which stored no rule.
        ("faster-rcnn-r50", "default", {}, "adam"),
        ("faster-rcnn-vgg16", "default", {}, "adam"),
        ("faster-rcnn-r50", "paper", {}, "sgd"),
        ("yolov3", "default", {}, "muon"),
    ],
)
def test_a_run_keeps_the_optimiser_that_it_began_with(name, recipe, state, optimizer):
    with torch.device("meta"):
        model = create_model(name, 1)
    assert _recipe(Settings(name, recipe=recipe), model, state).optimizer == optimizer


def test_without_a_shared_disk_every_process_resumes_from_the_firsts_state(rectangles, tmp_path):
    state = torch.load(io.BytesIO(lzma.decompress(RESUME_1.read_bytes())), weights_only=True)
    RunFolder(tmp_path / "0").save_state(state | {"processes": 2})
    assert len(train_in_two_processes(rectangles, tmp_path, resume=True)) == 4


def test_a_folder_in_use_is_refused(rectangles, tmp_path):
    with locked(tmp_path / "run"):
        for flags in ([], ["--resume"]):
            assert "another command is writing" in run(
                "train", rectangles, "--out", tmp_path / "run", *TINY, *flags
            )
    assert not (tmp_path / "run").exists()


def test_the_stretch_and_bands_pass_from_checkpoint_to_checkpoint(rectangles, tmp_path):
    flags = "--epochs=1", *TINY
    first = tmp_path / "first/last.safetensors"
    assert (
        run("train", rectangles, "--out", first.parent, *flags, "--stretch=-5:300", "--bands=3,1")
        is None
    )
    assert load(first).rendering == Rendering((-5, 300), (3, 1))
    assert "--bands is (1,)" in run(
        "train", rectangles, "--out", first.parent, "--resume", "--bands=1"
    )
    assert "band" in run("eval", first, rectangles, "--bands=4")
    assert (
        run(
            "train", rectangles, "--out", tmp_path / "next", *flags, "--weights", first, "--bands=2"
        )
        is None
    )
    assert load(tmp_path / "next/last.safetensors").rendering == Rendering((-5, 300), (2,))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("yolov3", {"image_size": "999999999"}, "image_size must be"),
        ("yolov3", {"class_names": '"ab"'}, "a list of names"),
        ("yolov3", {"class_names": "[]"}, "num_classes must be"),
        ("yolov3", {"class_names": json.dumps(["a"] * 10**5)}, "tensors are not those"),
        ("yolov3", {"options": "[" * 10**5}, "damaged metadata"),
        ("yolov3", {"options": '{"pretrained": true}'}, "no option 'pretrained'"),
        ("yolov3", {"options": '{"width": 1e9}'}, "width must be"),
        ("yolov3", {"options": '{"anchors": {"a": 1}}'}, "anchors"),
        ("yolov3", {"stretch": "[NaN, 1]"}, "stretch must be"),
        ("yolov3", {"trained_on": "abc"}, "damaged metadata"),
        ("yolov3", {"model": "\x1b[2J"}, "model must be one of"),
        ("saf-yolox-nano", {"options": '{"branches": 1000000000}'}, "branches"),
        ("yolov3", {}, "holds NaN"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_absurd_checkpoint_is_one_line(tmp_path, name, change, message):
    model = create_model(name, 2, **{"width": 1 / 32} if name == "yolov3" else {})
    next(model.parameters()).data.fill_(0 if change else torch.nan)
    path = tmp_path / "a.safetensors"
    safetensors.torch.save_file(model.state_dict(), path, checkpoint.describe(model) | change)
    error = run("eval", path, "demo")
    assert message in error
    assert error.isprintable()


def test_control_codes_in_file_names_never_reach_the_terminal(tmp_path, capsys):
    name = "\x1b]0;title\x07\n\x9b"
    write_yolo(tmp_path, {split: {name: [("ship", 1, 1, 9, 9)]} for split in ("train", "val")})
    assert run("inspect", tmp_path) is None
    assert r"\x1b]0;title\x07\n\x9b.jpg (val)" in capsys.readouterr().out
    write(tmp_path / f"images/val/{name}.jpg", "damaged")
    assert r"\x1b]0;title\x07\n\x9b.jpg" in run("inspect", tmp_path)


def test_only_a_lack_of_memory_is_called_one(monkeypatch):
    def fail(error):
        raise error

    for work in (
        lambda: fail(torch.OutOfMemoryError("CUDA")),
        lambda: torch.empty(2**58),
        lambda: np.empty(2**58),
    ):
        monkeypatch.setattr(models, "models", work)
        assert "out of memory" in run("models")
    monkeypatch.setattr(
        models, "models", lambda: fail(RuntimeError("CUDA error: an illegal memory access"))
    )
    with pytest.raises(RuntimeError, match="illegal memory access"):
        run("models")


def test_the_longest_name_can_be_written(tmp_path):
    write_file(path := tmp_path / ("船" * 83 + ".png"), b"whole")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"whole")
