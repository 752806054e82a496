"""Starting from trained weights. Downloads come from a server of the tests' own."""

import hashlib
import http.server
import io
import json
import threading

import pytest
import torch

from detectors import checkpoint, create_model, load
from detectors.data.demo import write_scenes
from detectors.data.geometry import as_images, pad_to_square, resize_long_side
from detectors.data.images import read_image
from detectors.data.sources import open_dataset
from detectors.errors import UserError
from detectors.models.rcnn.single_map import SingleMapRcnn
from detectors.models.yolox import official
from detectors.training.settings import Settings
from detectors.training.start import _starting_options, starting_checkpoint, starting_model
from tests.zoo.support import SHARED_DATA, run, small_options, target, write_yolo

pytestmark = pytest.mark.filterwarnings("ignore:Stride")
COCO_NANO = SHARED_DATA / "yolox_nano_coco.pth"
needs_coco = pytest.mark.skipif(not COCO_NANO.exists(), reason="needs trained weights")


def random_yolox(classes=80, **options):
    """With statistics under which the signal reaches the outputs."""
    torch.manual_seed(0)
    model = create_model("yolox-nano", classes, **options)
    for norm in (one for one in model.modules() if isinstance(one, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        model.levels(torch.rand(4, 3, 96, 96))
    return model.eval()


@pytest.fixture(scope="module")
def release():
    torch.save({"model": random_yolox().state_dict()}, content := io.BytesIO())
    return content.getvalue()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_scenes(folder := tmp_path_factory.mktemp("data"), train=4, val=1)
    return folder


@pytest.fixture(autouse=True)
def server(release, tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            own.asked.append(self.path)
            self.send_response(own.status)
            self.send_header("Content-Length", str(len(release)))
            self.end_headers()
            self.wfile.write(own.content)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as own:
        own.asked, own.status, own.content = [], 200, release
        monkeypatch.setattr(official, "RELEASE", f"http://127.0.0.1:{own.server_port}")
        monkeypatch.setitem(official.SHA256, "nano", hashlib.sha256(release).hexdigest())
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=own.serve_forever, args=[0.01]).start()
        yield own
        own.shutdown()


def started(data, model, weights, **settings):
    settings = Settings(model, image_size=64, seed=1, weights=weights and str(weights), **settings)
    return starting_model(settings, open_dataset(data), starting_checkpoint(settings))


@torch.no_grad()
def assert_every_branch_predicts_as(baseline, model, images, terms=slice(None)):
    for own, expected in zip(model.eval().levels(images), baseline.levels(images), strict=True):
        assert expected[..., :4].std((2, 3)).min() > 0.01
        torch.testing.assert_close(
            own[..., terms], expected[..., terms].expand_as(own[..., terms]), atol=2e-3, rtol=0
        )


def test_pretrained_downloads_once_and_keeps_what_fits_the_classes(server):
    images, baseline = torch.rand(2, 3, 96, 96), random_yolox()
    for name, options in (("yolox-nano", {}), ("saf-yolox-nano", {"learn_fields": True})):
        model = create_model(name, pretrained=True, **options)
        assert (model.class_names[8], model.image_size) == ("boat", 416)
        assert_every_branch_predicts_as(baseline, model, images)
    model = create_model("saf-yolox-nano", 2, pretrained=True)
    assert_every_branch_predicts_as(baseline, model, images, slice(5))
    assert (model.class_names, server.asked) == (["0", "1"], ["/yolox_nano.pth"])


def test_the_class_names_are_those_of_the_yolox_package():
    datasets = pytest.importorskip("yolox.data.datasets")
    assert list(datasets.COCO_CLASSES) == official.CLASS_NAMES


@pytest.mark.parametrize(
    ("status", "content", "cause"),
    [(404, b"", "404"), (200, b"<html>Sign in", "invalid hash"), (200, None, "invalid hash")],
    ids=["missing", "another-file", "cut-short"],
)
def test_a_failed_download_is_one_line_and_leaves_nothing(
    server, release, data, tmp_path, status, content, cause
):
    server.status, server.content = status, release[:9999] if content is None else content
    error = run("train", data, "--model=yolox-nano", "--weights=coco", "--out", tmp_path / "run")
    assert cause in error
    assert error.endswith(f"save it as {official.cached('nano')}")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    server.status, server.content = 200, release
    assert official.download("nano").read_bytes() == release


def test_a_server_that_hangs_up_is_explained(server, monkeypatch):
    monkeypatch.setattr(server.RequestHandlerClass, "do_GET", lambda _: None)
    with pytest.raises(UserError, match=r"could not download http://127.0.0.1:\d+/yolox_s.pth"):
        create_model("saf-yolox-s", pretrained=True)


def test_every_command_takes_coco(server, data, tmp_path, capsys):
    small, out = "--image-size=64", tmp_path / "run"
    flags = "--model=saf-yolox-nano", "--weights=coco", "--epochs=2", "--set=learn_fields=true"
    assert run("train", data, "--out", out, small, "--workers=0", *flags) is None
    model = load(out / "last.safetensors")
    # Every part that began at 0 or on a plain field has moved.
    assert all(one.strength != 0 for one in model.enhancements)
    assert all(branch.box_pred.weight.any() for level in model.head.branches for branch in level)
    assert (3, 3) not in list(model.learned_fields().values())[:11]  # The backbone and neck.
    assert (out / "fields.png").exists()
    assert "--set frozen=false" in capsys.readouterr().err
    before = dict(random_yolox().backbone.backbone.named_parameters())
    moved = {
        name.partition(".")[0]
        for name, weight in model.backbone.backbone.named_parameters()
        if name in before and not torch.equal(weight, before[name])
    }
    assert moved == {"dark3", "dark4", "dark5"}
    assert run("export", out / "last.safetensors", "--out", tmp_path / "a.onnx") is None

    boats = write_yolo(tmp_path / "boats")
    assert run("eval", "coco", boats, "--model=yolox-nano", small, "--json") is None
    assert list(json.loads(capsys.readouterr().out)["per_class"])[:2] == ["person", "bicycle"]
    found = "--out", tmp_path / "found"
    assert run("predict", "coco", data / "images/val", "--model=yolox-nano", small, *found) is None
    assert len(server.asked) == 1


def test_coco_is_refused_where_it_makes_no_sense(server, data, tmp_path):
    flags = "--model=yolov3", "--weights=coco", "--out", tmp_path
    assert "but not for yolov3" in run("train", data, *flags)
    assert "take --model yolox-s" in run("eval", "coco", data, "--model=saf-yolox-s")
    assert "only goes with 'coco'" in run("eval", "a.safetensors", data, "--model=yolox-s")
    assert not server.asked


def test_a_pth_file_loads_with_a_word_on_what_it_does_not_record(tmp_path):
    torch.save({"model": (state := random_yolox(2).state_dict())}, path := tmp_path / "own.pth")
    with pytest.warns(UserWarning, match="taking numbers from 0 and 416 pixels"):
        assert load(path).class_names == ["0", "1"]
    del state["head.stems.0.conv.weight"]
    for content, message in ((state, "not those of yolox-nano"), ({}, "none of YOLOX's sizes")):
        torch.save(content, path)
        with pytest.raises(UserError, match=message):
            load(path)


def test_saf_yolox_starts_as_the_yolox_that_it_is_given_but_not_in_the_papers_recipe(
    data, tmp_path, capsys
):
    baseline = random_yolox(2, learn_fields="neck", residual=True)
    baseline.class_names = ["cargo", "boat"]
    baseline.backbone.C3_p3.m[0].conv2.dconv.conv.set_field((2.5, 6))
    checkpoint.save(baseline, path := tmp_path / "yolox.safetensors")
    model = started(data, "saf-yolox-nano", path)
    assert_every_branch_predicts_as(baseline, model, torch.rand(2, 3, 96, 96))
    assert "no place" not in capsys.readouterr().err
    assert not started(data, "saf-yolox-nano", path, recipe="paper").options["residual"]
    assert "have no place, in head.cls_convs" in capsys.readouterr().err
    assert not started(data, "saf-yolox-nano", None).options["residual"]
    assert "--weights coco" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"summed": True, "learn_fields": True}])
def test_weights_that_have_the_papers_parts_keep_their_arrangement(options, data, tmp_path):
    model = create_model("saf-yolox-nano", 2, **options)
    model.class_names, state = ["cargo", "boat"], model.state_dict()
    torch.save(state, tmp_path / "saf.pth")
    checkpoint.save(model, tmp_path / "saf.safetensors")
    for path in tmp_path.glob("saf.*"):
        torch.testing.assert_close(started(data, "saf-yolox-nano", path).state_dict(), state)


@pytest.mark.parametrize(("recipe", "ours"), [("default", True), ("paper", False)])
def test_from_scratch_only_our_recipe_sums_the_branches_and_learns_fields(recipe, ours, data):
    model = started(data, "saf-yolox-nano", None, recipe=recipe)
    assert (model.options["summed"], bool(model.learned_fields())) == (ours, ours)


@needs_coco
@pytest.mark.filterwarnings("ignore:.*records no classes")
def test_saf_yolox_starts_with_the_boxes_of_trained_weights(data):
    pixels = read_image(min((data / "images/val").iterdir()))
    images = as_images([pad_to_square(resize_long_side(pixels, 160), 160)], torch.device("cpu"))
    model = started(data, "saf-yolox-nano", COCO_NANO)
    assert_every_branch_predicts_as(load(COCO_NANO), model, images, slice(5))


@pytest.mark.parametrize(
    ("weights", "recipe", "frozen", "centred"),
    [
        (None, "default", True, True),
        ("none", "default", False, True),
        (None, "paper", False, False),
    ],
)
def test_only_trained_layers_are_frozen_and_only_by_our_recipe(
    weights, recipe, frozen, centred, data, monkeypatch
):
    monkeypatch.setattr(SingleMapRcnn, "load_hub_backbone", lambda _: "a stand-in")
    with torch.device("meta"):
        options = started(data, "faster-rcnn-vgg16", weights, recipe=recipe).options
    assert (options["frozen"], options["centred"]) == (frozen, centred)


@pytest.mark.parametrize("model", ["yolox-nano", "saf-yolox-nano"])
@pytest.mark.parametrize("frozen", [False, True])
def test_our_own_checkpoint_passes_on_what_it_had_frozen(model, frozen, data, tmp_path):
    checkpoint.save(random_yolox(2, frozen=frozen), path := tmp_path / "own.safetensors")
    assert started(data, model, path).options["frozen"] == frozen


def test_an_rcnn_that_was_not_centred_stays_so_when_trained_further():
    with torch.device("meta"):
        saved = create_model("faster-rcnn-vgg16", 2)
    settings = Settings("faster-rcnn-vgg16", weights="saved.safetensors")
    assert _starting_options(settings, saved, saved.state_dict())["centred"] is False


def test_the_attention_rcnn_starts_as_its_baseline_and_its_pyramid_can_learn(data, tmp_path):
    options, images = small_options("rcnn"), torch.rand(1, 3, 67, 93)
    baseline = create_model("faster-rcnn-r50", 2, **options).eval()
    baseline.class_names = ["cargo", "boat"]
    checkpoint.save(baseline, path := tmp_path / "baseline.safetensors")
    options["anchor_sizes"] = baseline.options["anchor_sizes"]
    model = started(data, "attention-faster-rcnn", path, options=options)
    with torch.no_grad():
        torch.testing.assert_close(model.eval().candidates(images), baseline.candidates(images))
    sum(model.train()(images, [target((0, 4, 6, 50, 30))]).values()).backward()
    assert model.backbone.fpn.structured.convs["O2"][2].weight.grad.any()
