"""inspect, eval and predict. A detector of red rectangles stands in where boxes must be exact."""

import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detectors import list_models, load
from detectors.cli import evaluate, export, predict
from detectors.data.demo import demo_folder
from detectors.inference.predictor import Detections, for_inference
from detectors.inference.tiling import merge_tiles, tiles_of
from detectors.models.detector import Detector
from tests.zoo.support import SCENES, run, write, write_yolo
from tools.native import ROOT

# Trained on the demo scenes by the release that introduced version 1. Never regenerate it.
VERSION_1 = Path(__file__).with_name("version-1.safetensors")
NAME = "=$red$ [b]船"


class RedFinder(Detector):
    def detect(self, images):
        found = []
        for image in images:
            red = (image[0] - image[1] > 0.5).byte().numpy()
            stats = torch.tensor(cv2.connectedComponentsWithStats(red)[2][1:, :4]).float()
            boxes = torch.cat([stats[:, :2], stats[:, :2] + stats[:, 2:]], 1)
            ones = torch.ones(len(boxes))
            found.append({"boxes": boxes, "scores": ones * 0.9, "labels": ones.long()})
        return found


@pytest.fixture
def _red_finder(monkeypatch):
    model = RedFinder(2)
    model.class_names, model.image_size = ["other", NAME], 128
    for command in (predict, evaluate):
        monkeypatch.setattr(command, "load", lambda _: model)


with_red_finder = pytest.mark.usefixtures("_red_finder")


def scene(width, height, *boxes):
    pixels = np.zeros((height, width, 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2, 0] = 255
    return pixels


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def predictions(out):
    return json.loads((out / "predictions.json").read_text())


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


def test_the_heat_map_is_hot_on_a_ship_and_cold_on_the_sea(tmp_path):
    source = demo_folder() / "images/val/synthetic-002.jpg"
    assert (
        run("predict", VERSION_1, source, "--out", tmp_path, "--heatmap", "--min-score=0.3") is None
    )
    x1, y1, x2, y2 = map(round, predictions(tmp_path)[0]["box"])
    warmth = np.asarray(Image.open(tmp_path / source.name)).astype(int).sum(2)
    plain = np.asarray(Image.open(source)).astype(int).sum(2)
    added = warmth - 0.55 * plain
    assert added[(y1 + y2) // 2, (x1 + x2) // 2] > np.median(added) + 50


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
    assert Image.open(tmp_path / "plots/boxes.png").size == (600, 450)


@with_red_finder
def test_eval_matches_classes_by_name_and_keeps_them_as_text(tmp_path, capsys):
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


@with_red_finder
def test_predictions_are_in_original_upright_pixels_and_the_layout_is_kept(tmp_path):
    source, exif = tmp_path / "in", Image.Exif()
    exif[0x0112] = 6
    save(source / "sub/wide 船.PNG", scene(512, 200, (100, 40, 300, 120)))
    save(source / "turned.png", scene(64, 32, (8, 4, 40, 16)), exif=exif)
    for _ in range(2):  # The second run must not take the first one's drawings as input.
        assert run("predict", "w", source, "--out", source / "out") is None
        assert predictions(source / "out") == [
            {"image": "sub/wide 船.PNG", "label": NAME, "score": 0.9, "box": [100, 40, 300, 120]},
            {"image": "turned.png", "label": NAME, "score": 0.9, "box": [16, 8, 28, 40]},
        ]
    drawing = np.asarray(Image.open(source / "out/sub/wide 船.PNG"))
    assert drawing[80, 100, 2] > 200 > drawing[80, 110, 2]
    assert run("predict", "w", source / "turned.png", "--out", tmp_path, "--min-score=0.95") is None
    assert predictions(tmp_path) == []


@with_red_finder
def test_predict_replaces_no_ones_pictures_and_carries_on_past_a_bad_one(tmp_path):
    for folder in ("in", "album"):
        save(tmp_path / folder / "b.png", scene(64, 64, (8, 8, 24, 24)))
    write(tmp_path / "in/predictions.json", "[]")
    for out in ("in", "album"):
        assert "would replace" in run("predict", "w", tmp_path / "in", "--out", tmp_path / out)
    write(tmp_path / "in/a.jpg", "not a picture")
    assert "a.jpg: not an image" in run("predict", "w", tmp_path / "in", "--out", tmp_path / "out")
    assert [one["image"] for one in predictions(tmp_path / "out")] == ["b.png"]


@with_red_finder
def test_tiles_give_each_object_once_even_one_longer_than_a_tile(tmp_path):
    boxes = [[5, 5, 15, 12], [30, 200, 400, 220], [85, 80, 140, 135], [490, 290, 500, 300]]
    save(tmp_path / "a.png", scene(500, 300, *boxes))
    assert run("predict", "w", tmp_path / "a.png", "--out", tmp_path / "out", "--tile=128") is None
    assert sorted(one["box"] for one in predictions(tmp_path / "out")) == boxes


@given(seed=st.integers(0, 10_000), width=st.integers(200, 700), side=st.integers(64, 300))
def test_perfect_tiles_merge_into_the_scenes_boxes(seed, width, side):
    random = np.random.default_rng(seed)
    cells = [(x, y) for x in range(0, width - 99, 100) for y in range(0, 400, 100)]
    truth = np.tile(cells, 2) + random.integers([0, 0, 55, 55], [45, 45, 99, 99], (len(cells), 4))
    tiles, per_tile = tiles_of(width, 400, side), []
    for x1, y1, x2, y2 in tiles:
        seen = truth.clip([x1, y1] * 2, [x2, y2] * 2) - [x1, y1] * 2
        seen = seen[(seen[:, 2:] > seen[:, :2]).all(1)]
        per_tile.append(Detections(seen, random.random(len(seen)), np.zeros(len(seen), int)))
    assert sorted(merge_tiles(tiles, per_tile).boxes.tolist()) == sorted(truth.tolist())


@with_red_finder
def test_a_video_gives_a_video_and_boxes_by_frame(tmp_path):
    writer = cv2.VideoWriter(
        str(tmp_path / "a.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (128, 64)
    )
    for frame in range(3):
        writer.write(scene(128, 64, (16 * frame, 16, 16 * frame + 32, 48))[..., ::-1].copy())
    writer.release()
    assert run("predict", "w", tmp_path / "a.avi", "--out", tmp_path / "out") is None
    found = [(one["image"], one["frame"], one["box"]) for one in predictions(tmp_path / "out")]
    assert found == [("a.avi", i, [16 * i, 16, 16 * i + 32, 48]) for i in range(3)]
    assert cv2.VideoCapture(str(tmp_path / "out/a.avi.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 3
    write(tmp_path / "b.mp4", "no video")
    assert "not a video" in run("predict", "w", tmp_path / "b.mp4", "--out", tmp_path / "out")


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
