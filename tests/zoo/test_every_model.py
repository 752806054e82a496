import dataclasses
import itertools
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch

from detectors import checkpoint, create_model, list_models, load
from detectors.data.demo import write_scenes
from detectors.errors import UserError
from detectors.inference.predictor import for_inference
from detectors.registry import all_options, entry
from detectors.training.settings import Settings
from tests.zoo.parts import BASELINES, PARTS_OFF
from tests.zoo.support import run, small_flags, small_options, target

# One size of each YOLOX is enough here.
NAMES = [name for name in list_models() if not name.endswith(("-tiny", "-s"))]
each_model = pytest.mark.parametrize("name", NAMES)
TARGETS = [target((0, 4, 6, 50, 30), (0, 40, 20, 90, 66)), target()]


def small_model(name, classes=1, **options):
    torch.manual_seed(0)
    return create_model(name, classes, **small_options(name), **options)


def settled(model, images):
    """In evaluation mode, with BatchNorm statistics that keep the signal alive."""
    for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(images, TARGETS)
    model.min_score = 0
    return model.eval()


@each_model
def test_training_reaches_every_parameter_on_odd_sizes_even_without_boxes(name):
    model = small_model(name)
    for targets, autocast in ((TARGETS, True), ([target(), target()], False)):
        model.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            losses = model(torch.rand(2, 3, 67, 93), targets)
        assert all(loss.isfinite() and loss.dtype == torch.float32 for loss in losses.values())
        sum(losses.values()).backward()
        for key, parameter in model.named_parameters():
            assert not parameter.requires_grad or parameter.grad.isfinite().all(), key


@each_model
@torch.no_grad()
def test_detections_survive_a_checkpoint_and_folding(name, tmp_path):
    images = torch.rand(2, 3, 67, 93)
    model = settled(small_model(name, 3), images)
    model.class_names, model.image_size = ["=a", "船", "$c$"], 96
    checkpoint.save(model, tmp_path / "m.safetensors")
    again = load(tmp_path / "m.safetensors")
    again.min_score = 0
    assert (again.class_names, again.image_size, again.training) == (model.class_names, 96, False)
    torch.testing.assert_close(again(images), model(images), rtol=0, atol=0)
    if "yolo" in name:  # In float64, since an untrained network magnifies rounding.
        exact = again.double().candidates(images.double())
        torch.testing.assert_close(for_inference(again).candidates(images.double()), exact)
    with torch.autocast("cpu"):
        found = model(images)[0]
    assert found["boxes"].dtype == found["scores"].dtype == torch.float32
    assert set(found["labels"].tolist()) <= {0, 1, 2}
    assert 0 <= found["boxes"].min() < found["boxes"].max() <= 93
    assert (found["scores"].diff() <= 0).all()


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("name", BASELINES)
def test_with_its_parts_off_a_model_is_built_and_trained_as_its_baseline(name, recipe):
    """Each family's own tests hold that model to an outside one."""

    def plan(name, options):
        chosen = Settings(name, recipe=recipe).chosen_recipe()
        built = all_options(name, chosen.options | options)
        built.pop("summed", None)  # It only arranges the branches, which a baseline has none of.
        return entry(name).network, built, dataclasses.replace(chosen, options={})

    assert plan(name, PARTS_OFF[name]) == plan(BASELINES[name], {})
    assert plan(name, {}) != plan(BASELINES[name], {})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("yolox", {}, "the model must be one of 'yolox-nano'"),
        ("yolox-s", {"widht": 1}, "no option 'widht'; it has size, enhance"),
        ("saf-yolox-s", {"enhance": "no"}, "enhance must be one of True, False"),
        ("saf-yolox-s", {"fields": [[[3, 3]]]}, "three lists"),
        ("saf-yolox-s", {"m": 99}, "from 1 to 64"),
        ("yolov3", {"simam": "spp"}, "simam must be one of 'upsample'"),
        ("ms-yolov3", {"anchors": [[3, 3]] * 9}, "12 positive"),
        ("attention-faster-rcnn", {"gc_stages": [2]}, "must be one of 3, 4, 5"),
    ],
)
def test_a_bad_option_is_named(name, options, message):
    with pytest.raises(UserError, match=message):
        create_model(name, 1, **options)


def test_bad_calls_are_explained():
    model, images = create_model("yolox-nano", 2), torch.rand(1, 3, 64, 64)
    with pytest.raises(UserError, match=r"call \.eval"):
        model(images)
    with pytest.raises(UserError, match="from 0 to 1; got 2 to 2"):
        model(images, [target((2, 0, 0, 9, 9))])
    with pytest.raises(UserError, match=r"floats in 0\.\.1; got torch\.uint8"):
        model.eval()(images.byte())
    with pytest.raises(UserError, match=r"got a str\. .* detectors\.predict"):
        model("ship.jpg")


@pytest.mark.parametrize(
    ("low", "high"), [(0, 255), (-1, 1), (-2.1, 2.6), (0, 2), (torch.nan, torch.nan)]
)
def test_pictures_outside_0_to_1_are_refused(low, high):
    images = torch.full((1, 3, 64, 64), float(low))
    images[0, 2, 63, 63] = high
    with pytest.raises(UserError, match=rf"floats in 0\.\.1; got {low} to {high}"):
        create_model("yolox-nano", 2).eval()(images)


def test_a_bicubic_resize_may_overshoot():
    edge = torch.zeros(1, 3, 32, 32)
    edge[..., 16:, 16:] = 1
    images = torch.nn.functional.interpolate(edge, scale_factor=2, mode="bicubic")
    assert images.max() > 1.2
    assert len(create_model("yolox-nano", 2).eval()(images)) == 1


@pytest.mark.parametrize("name", [name for name in NAMES if "-" in name and "r50" not in name])
def test_every_command_works(name, tmp_path, capsys):
    write_scenes(data := tmp_path / "data", train=2, val=1)
    flags = ["--model", name, "--image-size=64", "--weights=none", *small_flags(name)]
    assert run("train", data, "--out", tmp_path, "--epochs=1", "--recipe=paper", *flags) is None
    weights = tmp_path / "last.safetensors"
    assert run("eval", weights, data, "--json") is None
    scores = json.loads(capsys.readouterr().out)
    assert (scores["images"], list(scores["per_class"])) == (1, ["cargo", "boat"])
    assert (
        run("predict", weights, data / "images/val", "--out", tmp_path / "p", "--tile=128") is None
    )
    assert (tmp_path / "p/synthetic-000.jpg").exists()
    assert run("export", weights, "--out", tmp_path / "m.onnx") is None
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == [
        "cargo",
        "boat",
    ]
    images = torch.rand(*((1, 3, 64, 64) if "rcnn" in name else (3, 3, 50, 130)))
    with torch.no_grad():
        expected = load(weights).candidates(images)
    for found, own in zip(session.run(None, {"images": images.numpy()}), expected, strict=True):
        np.testing.assert_allclose(np.sort(found, 1), np.sort(own, 1), rtol=1e-2, atol=1e-2)


@pytest.mark.slow
@each_model
def test_it_learns_eight_images(name, tmp_path, capsys):
    write_scenes(tmp_path, train=8)
    (tmp_path / "data.yaml").write_text("train: images/train\nval: images/train\nnames: [a, b]")
    two_stage = "rcnn" in name
    flags = ["--set=rois=64", "--set=proposals=50"] if two_stage else small_flags(name)
    length = ["--epochs=40"] if two_stage else ["--epochs=150", "--batch-size=4"]
    if name in ("faster-rcnn-vgg16", "st-faster-rcnn"):
        # One map at stride 16 is slow to place ships 5 pixels tall. So these see them larger,
        # without mosaics, and in longer epochs.
        for kind, copy in itertools.product(("images", "labels"), range(8)):
            shutil.copytree(tmp_path / kind / "train", tmp_path / kind / f"copies/{copy}")
        (tmp_path / "data.yaml").write_text(
            "train: images/copies\nval: images/train\nnames: [a, b]"
        )
        flags += ["--recipe=paper", "--image-size=224", "--set=anchor_sizes=[20,32,50]"]
        length = ["--epochs=8", "--batch-size=2", "--lr=2e-4"]
    assert (
        run("train", tmp_path, "--model", name, "--out", tmp_path / "run", *length, *flags) is None
    )
    assert run("eval", tmp_path / "run/last.safetensors", tmp_path, "--json") is None
    assert json.loads(capsys.readouterr().out)["ap50"] >= 0.9
