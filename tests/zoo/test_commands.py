"""inspect, eval, export and models."""

import json
import subprocess
import sys
from pathlib import Path

import torch

from detectors import checkpoint, list_models, load
from detectors.cli import export
from detectors.inference.predictor import for_inference
from detectors.models.detector import Detector
from tests.zoo.support import SCENES, run, target, write_yolo
from tests.zoo.test_predict import NAME, RedFinder, save, scene
from tools.native import ROOT

# Trained on the demo scenes by the release that introduced version 1. Never regenerate it.
VERSION_1 = Path(__file__).with_name("version-1.safetensors")


def test_a_version_1_checkpoint_still_finds_the_demo_ships(capsys):
    model = load(VERSION_1)
    assert (model.name, model.class_names, model.image_size) == (
        "ms-yolov3",
        ["cargo", "boat"],
        160,
    )
    assert run("eval", VERSION_1, "demo", "--json") is None
    output = capsys.readouterr()
    assert json.loads(output.out)["ap50"] > 0.8
    assert "synthetic" in output.err


def test_inspect_counts_and_plots(tmp_path, capsys):
    assert run("inspect", write_yolo(tmp_path), "--json", "--out", tmp_path / "plots") is None
    facts = json.loads(capsys.readouterr().out)
    assert facts["classes"] == ["boat", "ship"]
    assert facts["splits"]["train"] == {
        "images": 3,
        "boxes": 3,
        "backgrounds": 1,
        "ignored": 0,
        "per_class": {"boat": 1, "ship": 2},
    }
    assert {path.name for path in (tmp_path / "plots").iterdir()} == {"boxes.png", "labels.png"}


def test_eval_matches_classes_by_name_and_keeps_them_as_text(tmp_path, capsys, monkeypatch):
    model = RedFinder(2)
    model.class_names, model.image_size = ["other", NAME], 128
    monkeypatch.setattr(checkpoint, "load", lambda _: model)
    scenes = {split: {"d": [(NAME, 25, 25, 75, 50)]} for split in SCENES}
    save(
        write_yolo(tmp_path, scenes, [NAME, "new"]) / "images/val/d.jpg",
        scene(100, 80, (25, 25, 75, 50)),
    )
    assert run("eval", "w", tmp_path, "--json", "--out", tmp_path / "pr.png") is None
    scores = json.loads(capsys.readouterr().out)
    assert (scores["ap"], scores["per_class"][NAME]["ap"], scores["per_class"]["new"]["ap"]) == (
        1,
        1,
        None,
    )
    assert (tmp_path / "pr.png").exists()
    assert run("eval", "w", tmp_path) is None
    assert NAME in capsys.readouterr().out
    assert "has no 'test' split" in run("eval", "w", tmp_path, "--split=test")
    assert "the data's classes are boat, ship" in run("eval", "w", write_yolo(tmp_path / "other"))


def test_eval_counts_faint_detections(tmp_path, capsys, monkeypatch):
    class Faint(Detector):
        def detect(self, images):
            found = target((1, 30, 30, 70, 60)) | {"scores": torch.tensor([0.002])}
            return [{key: value[found["scores"] > self.min_score] for key, value in found.items()}]

    model = Faint(2)
    model.class_names, model.image_size = ["ship", "boat"], 100
    monkeypatch.setattr(checkpoint, "load", lambda _: model)
    assert run("eval", "w", write_yolo(tmp_path), "--json") is None
    assert json.loads(capsys.readouterr().out)["ap"] == 1


def test_an_export_that_computes_something_else_is_not_written(tmp_path, monkeypatch):
    def drifted(model):
        model = for_inference(model)
        model.anchors *= 1.05
        return model

    monkeypatch.setattr(export, "for_inference", drifted)
    assert "results differ" in run("export", VERSION_1, "--out", tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_models_lists_every_name_with_its_size(capsys):
    assert run("models") is None
    rows = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:])
    assert (list(rows), rows["yolox-s"]) == (list_models(), "8,968,255")


def test_help_needs_no_torch_and_a_missing_extra_is_explained():
    def without(module):
        code = f"import sys; sys.modules[{module!r}] = None; "
        code += "from detectors.__main__ import main; main()"
        return subprocess.run(
            [sys.executable, "-c", code, "--help"], cwd=ROOT, capture_output=True, text=True
        )

    assert "predict" in without("torch").stdout
    assert (
        'needs typer; in a clone of fracconv, run: pip install ".[detectors]"'
        in without("typer").stderr
    )
