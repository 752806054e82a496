"""From an exported file and the sample alone to predict's boxes."""

import json
import runpy
import subprocess
import sys

import cv2
import numpy as np
import onnxruntime
import pytest
import torch

import detectors
from detectors import checkpoint
from detectors.cli import export
from detectors.data.demo import demo_folder
from detectors.inference.tracing import Candidates
from detectors.models.detector import Detector
from tests.zoo.support import run, small_options
from tools.native import ROOT

SAMPLE = ROOT / "examples/onnx_detect.py"
VERSION_1 = ROOT / "tests/zoo/version-1.safetensors"
CURRENT_EXPORTER = export._export


def ships():
    """Shrunk to under half, shrunk a little and enlarged, wide and tall."""
    picture = detectors.read_image(demo_folder() / "images/val/synthetic-002.jpg")
    return [cv2.resize(picture, size) for size in [(901, 507), (200, 333), (70, 50)]]


def untrained(name, path):
    torch.manual_seed(0)
    model = detectors.create_model(name, 3, **small_options(name))
    model.image_size = 72
    checkpoint.save(model, path)
    return path


def assert_the_sample_agrees(weights, exported, min_score):
    sample = runpy.run_path(str(SAMPLE))["OnnxDetector"](exported)
    sample.min_score = min_score
    results = detectors.predict(weights, ships(), min_score=min_score)
    assert sum(len(one.boxes) for one in results) > 10
    for picture, result in zip(ships(), results, strict=True):
        ours = np.column_stack([result.boxes, 100 * result.scores, result.labels])
        boxes, scores, labels = sample(picture)
        theirs = np.column_stack([boxes, 100 * scores, labels])
        assert len(ours) == len(theirs)
        assert (np.abs(ours[:, None] - theirs).max(2).min(1, initial=9) < 0.05).all()


def test_the_current_exporter_leaves_sizes_free_and_no_paths():
    class Cells(Detector):
        def candidates(self, images):
            cells = torch.nn.functional.avg_pool2d(self.pad_to_stride(images), 32).flatten(2).mT
            return cells[..., [0, 1, 2, 0]], cells

    content = CURRENT_EXPORTER(Candidates(Cells(3)).eval()).SerializeToString()
    assert str(ROOT).encode() not in content
    images = np.full((3, 3, 32, 33), 114 / 255, np.float32)
    (scores,) = onnxruntime.InferenceSession(content).run(["scores"], {"images": images})
    np.testing.assert_allclose(scores, np.full((3, 2, 3), 114 / 255), atol=1e-4)


@pytest.mark.parametrize("exporter", ["traced", pytest.param("current", marks=pytest.mark.slow)])
def test_the_sample_gives_predicts_boxes(exporter, tmp_path, capsys):
    path = tmp_path / "a.onnx"
    assert run("export", VERSION_1, "--out", path) is None
    assert "the same boxes" in capsys.readouterr().err
    assert_the_sample_agrees(VERSION_1, path, min_score=0.01)

    picture = demo_folder() / "images/val/synthetic-002.jpg"
    code = "import runpy, sys; sys.modules.update(torch=None, detectors=None, PIL=None); "
    code += f"runpy.run_path({str(SAMPLE)!r}, run_name='__main__')"
    printed = subprocess.check_output([sys.executable, "-c", code, path, picture], text=True)
    boxes = [json.loads(line)["box"] for line in printed.splitlines()]
    assert boxes
    np.testing.assert_allclose(boxes, detectors.predict(VERSION_1, picture)[0].boxes, atol=0.02)


@pytest.mark.slow
def test_the_sample_gives_an_rcnns_boxes_with_several_classes_a_region(tmp_path):
    weights = untrained("faster-rcnn-r50", tmp_path / "m.safetensors")
    assert run("export", weights, "--out", tmp_path / "a.onnx") is None
    assert_the_sample_agrees(weights, tmp_path / "a.onnx", min_score=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in detectors.list_models() if "yolo" in n])
def test_the_current_exporter_takes_every_one_stage_model(name, tmp_path):
    weights = untrained(name, tmp_path / "m.safetensors")
    assert run("export", weights, "--out", tmp_path / "a.onnx") is None
    facts = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map
    assert (facts["pad_multiple"], facts["max_detections"]) == ("32", "null")


@pytest.mark.parametrize(("moved", "refused"), [(0, False), (1, False), (3, True)])
def test_an_rcnns_regions_may_swap_but_each_that_differs_is_counted(moved, refused):
    class Regions(Detector):
        def candidates(self, images):
            return boxes, scores

    boxes = (torch.arange(80.0)[:, None] + torch.tensor([0, 0, 9, 9]))[None]
    scores = torch.eye(2).repeat(40, 1)[None] / 2
    theirs = [part.roll(2, 1) for part in (boxes, scores)]
    theirs[0][0, : 2 * moved] += 0.3
    if refused:
        with pytest.raises(ValueError, match="results differ"):
            export._check(Regions(2), None, theirs)
    else:
        assert (export._check(Regions(2), None, theirs) > 1).sum() == 2 * moved


def test_a_box_that_differs_is_owned_up_to(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(export, "_check", lambda *_: torch.tensor([0.5, 1.5, 0]))
    assert run("export", VERSION_1, "--out", tmp_path / "a.onnx") is None
    said = capsys.readouterr().err
    assert ("2 of 6 candidate boxes differ" in said, "the same" in said) == (True, False)


@torch.no_grad()
def test_an_rcnns_rows_grow_with_its_classes_only_up_to_20_and_lose_no_detection():
    torch.manual_seed(0)
    model = detectors.create_model("faster-rcnn-r50", 300, rois=16, proposals=4).eval()
    torch.nn.init.zeros_((logits := model.roi_heads.box_predictor.cls_score).weight)
    logits.bias[1::16] = 9  # 19 classes, of just over 0.05 each.
    model.roi_heads.nms_thresh, model.roi_heads.detections_per_img = 1, 100
    (boxes,), (scores,) = model.candidates(images := torch.rand(1, 3, 64, 64))
    assert scores.shape == (4 * 20, 300)
    rows, labels = (scores > 0.05).nonzero().T
    assert labels.tolist() == [*range(0, 300, 16)] * 4
    (found,) = model(images)
    assert len(found["boxes"]) > 19
    same = (torch.cdist(found["boxes"], boxes[rows], torch.inf) < 1e-3).bool()
    assert (same & (found["labels"][:, None] == labels)).any(1).all()
