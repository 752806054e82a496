"""The adapter, beside and inside Ultralytics itself."""

import copy
import importlib
import os
import re
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import fracconv
from benchmarks import harness, task_aligned
from benchmarks.offline import import_ultralytics
from benchmarks.scenes import as_aligned, make_scene
from benchmarks.task_aligned import HAS_ULTRALYTICS, peer_arguments
from benchmarks.ultralytics_step import make_batch, make_network
from tools.native import ROOT

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not HAS_ULTRALYTICS, reason="ultralytics is not installed"),
]

PAGE = (ROOT / "docs/ultralytics.md").read_text("utf-8")
ROWS = re.findall(r"```yaml\n(.*?)```", PAGE, re.S)[0]
SMALL = {
    "nc": 3,  # Not the data set's, so that the trainer's model differs from ours.
    "backbone": [[-1, 1, "Conv", [8, 3, 2]]] * 4,
    "head": [[[2, 3], 1, "Detect", ["nc"]]],
}
QUICK = {"imgsz": 64, "batch": 4, "nbs": 4, "plots": False, "device": "cpu", "warmup_epochs": 0}


@pytest.fixture
def ultralytics():
    return import_ultralytics()


@pytest.fixture
def adapter(ultralytics):
    return importlib.import_module("fracconv.integrations.ultralytics")


@pytest.fixture
def train_options(ultralytics, tmp_path, monkeypatch):
    """Works in a folder with eight pictures and two small models. Undoes what a training sets."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    for index in range(8):
        pixels, (x, y) = random.integers(0, 60, (64, 64, 3), np.uint8), random.integers(20, 44, 2)
        pixels[y - 8 : y + 8, x - 16 : x + 16] = 255
        Image.fromarray(pixels).save(f"images/{index}.png")
        Path(f"labels/{index}.txt").write_text(f"0 {x / 64} {y / 64} 0.5 0.25")
    data = {"path": str(tmp_path), "train": "images", "val": "images", "names": ["ship"]}
    Path("ships.yaml").write_text(yaml.safe_dump(data))
    Path("small.yaml").write_text(yaml.safe_dump(SMALL))
    Path("flat-ships.yaml").write_text(ROWS)
    threads = torch.get_num_threads()
    with (
        mock.patch.dict(os.environ),
        mock.patch("socket.getaddrinfo", side_effect=OSError) as lookup,
    ):
        yield {"data": "ships.yaml", "project": str(tmp_path / "runs"), "epochs": 1, **QUICK}
    torch.set_num_threads(threads)
    lookup.assert_not_called()


def fields_of(model):
    layers = model.named_modules()
    return {name: one.current_field() for name, one in layers if type(one) is fracconv.FracConv2d}


@pytest.mark.parametrize("options", [{}, {"topk": 7, "topk2": 1, "alpha": 0.5, "stride": [4, 8]}])
@pytest.mark.parametrize("name", ["TaskAlignedAssigner", "RotatedTaskAlignedAssigner"])
@pytest.mark.parametrize("boxes", [0, 25])
def test_the_five_tensors_are_the_originals(ultralytics, adapter, name, options, boxes):
    theirs, ours = (
        getattr(module, name)(num_classes=5, **options)
        for module in (ultralytics.utils.tal, adapter)
    )
    for seed in range(4):
        scene = make_scene(3, boxes, 5, (160, 224), seed=seed, longest_side=100)
        scene = as_aligned(scene, name.startswith("Rotated"), seed)
        scene.gt_labels[0, 10:], scene.gt_labels[1] = -1, -1
        found, expected = (assigner(*peer_arguments(scene)) for assigner in (ours, theirs))
        torch.testing.assert_close(found[2], expected[2], rtol=0, atol=1e-4)
        # The original takes some of the predictions that tie at a metric of 0.
        compared = ~expected[3] | (expected[2].sum(2) > 0)
        assert compared.float().mean() > 0.99
        for mine, wanted in zip(found, expected, strict=True):
            if mine is not found[2]:
                torch.testing.assert_close(mine[compared], wanted[compared], check_dtype=boxes > 0)


def test_the_assigner_reads_no_value_on_the_host(adapter):
    # As on a GPU, an export cannot read them.
    arguments = peer_arguments(as_aligned(make_scene(1, 4, 3, (64, 64))))
    assigner = adapter.TaskAlignedAssigner(num_classes=3)
    exported = torch.export.export(assigner, tuple(arguments)).module()
    torch.testing.assert_close(exported(*arguments), assigner(*arguments))


@pytest.mark.parametrize("name", ["yolo11n", "yolo26n", "yolo26n-obb"])
def test_the_losses_and_their_gradients_are_the_same(adapter, name):
    network = make_network(name, classes=3)
    batch = make_batch(2, 96, boxes=6, classes=3, rotated="obb" in name)
    outputs, theirs = network(batch["img"]), network.init_criterion()
    with adapter.fast_assigners():
        ours = network.init_criterion()
    assert isinstance(getattr(ours, "one2one", ours).assigner, adapter.TaskAlignedAssigner)
    assert type(network.init_criterion()) is type(theirs)
    assert "fracconv" not in type(getattr(theirs, "one2one", theirs).assigner).__module__
    losses = [criterion(outputs, batch)[0] for criterion in (ours, theirs)]
    assert (losses[1] > 0).all()
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    head = [weight for weight in network.model[-1].parameters() if weight.requires_grad]
    found, expected = (
        torch.cat(
            [grad.flatten() for grad in torch.autograd.grad(x.sum(), head, retain_graph=True)]
        )
        for x in losses
    )
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_the_benchmark_checks_its_contenders(monkeypatch):
    monkeypatch.setattr(task_aligned, "SHAPES", [(2, 96, 5, 3, 60)])
    for case in task_aligned.cases(torch.device("cpu"), torch.float32, quick=True):
        harness.check(case)
        ours = case.contenders[0].run()
        assert not case.agree(ours, [tensor.roll(1, 1) for tensor in ours])


def test_an_assigner_with_another_rule_is_left_alone(ultralytics, adapter, monkeypatch):
    class Changed(ultralytics.utils.tal.TaskAlignedAssigner):
        def __init__(self, **options):
            super().__init__(**options)
            self.stride_val = 8

    for module in (ultralytics.utils.tal, ultralytics.utils.loss):
        monkeypatch.setattr(module, "TaskAlignedAssigner", Changed)
    with pytest.warns(UserWarning, match="leaves TaskAlignedAssigner"), adapter.fast_assigners():
        swapped = dict(vars(ultralytics.utils.loss))
    assert swapped["TaskAlignedAssigner"] is Changed
    assert swapped["RotatedTaskAlignedAssigner"] is adapter.RotatedTaskAlignedAssigner


class Interrupted(Exception):
    pass


def test_layers_last_through_training_resuming_and_fine_tuning(adapter, train_options):
    def interrupt(trainer):
        assert isinstance(trainer.model.criterion.assigner, adapter.TaskAlignedAssigner)
        raise Interrupted

    model = adapter.YOLO("small.yaml")
    fracconv.convert(model.model, "model.1", field=(2.5, 4.5))
    fracconv.convert(model.model, ["model.2", "model.4"], learn_field=True)
    start = fields_of(model.model)
    model.add_callback("on_model_save", interrupt)
    with pytest.raises(Interrupted):
        model.train(**train_options | {"epochs": 2, "lrf": 0.5}, field_lr=0.04, optimizer="SGD")

    model = adapter.YOLO(model.trainer.last)
    halfway = fields_of(model.model)
    model.train(resume=True)
    *others, group = model.trainer.optimizer.param_groups
    assert (group["lr"], group["weight_decay"]) == (pytest.approx(0.04 * 0.75), 0)
    assert group["steps"] == 4  # Two in each epoch.
    assert [field.shape for field in group["params"]] == [(2,)] * (len(start) - 1)
    assert not set(group["params"]) & {weight for one in others for weight in one["params"]}
    end = fields_of(model.model)
    assert start.keys() == halfway.keys() == end.keys()
    assert end["model.1.conv"] == (2.5, 4.5)
    assert len({fields["model.2.conv"] for fields in (start, halfway, end)}) == 3

    model.train(**train_options, field_lr=0, optimizer="MuSGD")
    assert fields_of(model.model) == end
    snapped = fracconv.snap(model.model)
    model.train(**train_options)
    assert fields_of(model.model) == snapped


@pytest.mark.parametrize("name", ["AdamW", "SGD", "MuSGD"])
def test_a_steady_gradient_of_any_size_moves_a_field_by_its_rate(adapter, train_options, name):
    model = adapter.YOLO("small.yaml")
    fracconv.convert(model.model, "model.1", learn_field=True)
    trainer = adapter.adapt_trainer(model.task_map["detect"]["trainer"], field_lr=0.02)
    trainer = trainer(overrides={"model": "small.yaml", **train_options})
    optimizer = trainer.build_optimizer(model.model, name, momentum=0.5, decay=0.1)
    field = model.model.model[1].conv.field
    for _ in range(12):
        before, field.grad = field.detach().clone(), torch.tensor([-1e-4, 30])
        optimizer.step()
    assert (field - before).tolist() == pytest.approx([0.02, -0.02], rel=0.01)


@pytest.mark.filterwarnings("ignore")
def test_fusing_and_export_keep_the_function(adapter, train_options):
    import onnxruntime

    model, x = adapter.YOLO("small.yaml"), torch.rand(1, 3, 64, 64)
    fracconv.convert(model.model, field=(2.4, 4.7), learn_field=True)
    for norm in (one for one in model.model.modules() if isinstance(one, torch.nn.BatchNorm2d)):
        norm.running_var.uniform_(0.02, 0.1)  # Or the input would fade out before the head.
    expected = model.model.eval()(x)[0]
    moved = copy.deepcopy(model.model)
    fracconv.snap(moved)
    assert (moved(x)[0] - expected).abs().max() > 0.1

    session = onnxruntime.InferenceSession(model.export(format="onnx", imgsz=64, simplify=False))
    exported = torch.tensor(session.run(None, {"images": x.numpy()})[0])
    for found in (exported, model.fuse().model(x)[0]):
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("file", "message"), [("small.yaml", "will drop 1 "), ("flat-ships.yaml", "train 1 fields")]
)
def test_the_original_training_warns(ultralytics, adapter, train_options, file, message):
    model = ultralytics.YOLO(file)
    if file == "small.yaml":
        fracconv.convert(model.model, "model.1")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Ultralytics' trainer")
        with pytest.raises(UserWarning, match=message):
            model.train(**train_options)


def test_a_layer_that_the_yaml_has_no_place_for_is_named(adapter, train_options):
    model = adapter.YOLO("small.yaml")
    model.model.model[1].conv = fracconv.FracConv2d(8, 8, 5, 2, bias=False)
    trainer = adapter.adapt_trainer(model.task_map["detect"]["trainer"], model.model)
    with pytest.warns(UserWarning, match=r"no place for \['model.1.conv'\]"):
        trainer(overrides={"model": "small.yaml", **train_options}).get_model("small.yaml")


def test_rows_are_scaled_repeated_and_given_their_fields(ultralytics, adapter):
    rows = yaml.safe_load(ROWS) | {"scale": "n"}
    rows["backbone"][1] = [-1, 4, "FracConvBlock", [128, [3, 2], 1, "None"]]
    layers = ultralytics.nn.tasks.DetectionModel(rows).model
    assert [(one.conv.in_channels, one.conv.out_channels) for one in layers[1]] == [
        (16, 32),
        (32, 32),
    ]
    assert layers[1][0].conv.field == (3, 2)
    assert layers[2].conv.field.tolist() == pytest.approx([2.4, 6.5])
    assert layers[2].conv.bias is None
    assert layers[3].e_lambda == 0.1
    assert (layers[4].in_channels, layers[4].out_channels, layers[4].field) == (32, 64, (4.5, 4.5))


@pytest.mark.parametrize(
    ("values", "message"), [([], "takes"), ([8, "wide"], "takes"), ([8, 3, 1, 0.5], "field must")]
)
def test_a_bad_row_is_named(ultralytics, adapter, values, message):
    rows = SMALL | {"backbone": [*SMALL["backbone"], [-1, 1, "FracConv2d", values]]}
    with pytest.raises(ValueError, match=f"row 4 of the model, FracConv2d.*{message}"):
        ultralytics.nn.tasks.DetectionModel(rows)


@pytest.mark.filterwarnings("ignore", "error:Ultralytics' trainer")
@pytest.mark.parametrize("index", range(PAGE.count("```py\n")))
def test_the_samples_of_the_docs(adapter, train_options, index):
    """A small model stands in for the download, and the runs are cut short."""
    adapter.YOLO("small.yaml").save("yolo11n.pt")
    code = re.findall(r"```py\n(.*?)```", PAGE, re.S)[index]
    code = code.replace('data="ships.yaml"', "**options").replace(
        '"onnx"', '"onnx", simplify=False'
    )
    code = code.replace(".val()", ".val(plots=False, project=options['project'])")
    scope = {"options": train_options}
    exec(code, scope)
    assert ".train(" not in code or scope["model"].trainer.last.exists()
