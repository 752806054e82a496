"""predict in Python, and the labels that it writes."""

import copy
import json
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image

import detectors
from detectors.data import scenes
from detectors.data.sources import open_dataset
from detectors.inference import predictor
from detectors.inference.predictor import Predictor, is_stock
from tests.zoo.support import write
from tests.zoo.test_predict import BOX, NAME, contents, find, model, save, save_video, scene

__all__ = ["model"]


def test_paths_arrays_and_pil_images_give_boxes_in_their_own_pixels(model, capfd):
    pixels, box = scene(512, 200, (100, 40, 300, 120)), [100, 40, 300, 120]
    save("in/a.png", pixels)
    sources = ["in/a.png", Path("in"), pixels, Image.fromarray(pixels), pixels[::-1][::-1]]
    results = detectors.predict(model, sources)
    assert [one.image for one in results[:3]] == ["a.png", "a.png", "picture-2.png"]
    assert len(results) == 5
    for one in results:
        assert (one.boxes.tolist(), one.names, one.width, one.height) == ([box], [NAME], 512, 200)
        drawing = np.asarray(one.draw())
        assert drawing[80, 100, 2] > 200 > drawing[80, 110, 2]
    assert results[0].entries() == [{"image": "a.png", "label": NAME, "score": 0.9, "box": box}]
    assert not pixels[..., 2].any()
    assert (capfd.readouterr(), os.listdir(), model.min_score) == (("", ""), ["in"], 0.01)


def test_a_bad_file_is_skipped_in_a_folder_and_raises_when_named(model, capfd):
    save("in/deep.png", np.arange(64 * 64, dtype=np.uint16).reshape(64, 64))
    for name in ("bad.png", "bad.mp4", "scene.ntf"):
        write(Path("in", name), "text")
    results = detectors.predict(model, "in")
    assert [(one.image, one.notes) for one in results] == [("deep.png", ("stretched to 8 bits",))]
    assert [cause.split(":")[0] for cause in results.skipped] == ["in/bad.mp4", "in/bad.png"]
    assert results.notes == [
        "Passed over the files that end in .ntf.",
        "1 picture: stretched to 8 bits.",
    ]
    for name in ("in/bad.png", "in/bad.mp4"):
        with pytest.raises(ValueError, match=f"^{name}: not a"):
            detectors.predict(model, ["in/deep.png", name])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (torch.zeros(3, 64, 64), {}, "a path, a NumPy array or a PIL image"),
        (iter([scene(64, 64)]), {}, "or a list of them"),  # It may be a camera's, without end.
        (np.zeros((3, 64, 64), np.uint8), {}, "picture-0.png: "),
        (np.zeros((2, 64, 64, 3), np.uint8), {}, "picture-0.png: "),
        ("", {}, "no such file"),
        (scene(64, 64), {"min_score": 25}, "min_score must be"),
        (scene(64, 64), {"labels": "coco"}, "labels need a folder"),
        (scene(64, 64), {"labels": "voc", "out": "out"}, "labels must be one of"),
        (scene(64, 64), {"heatmap": True}, "needs a one-stage model"),
    ],
)
def test_bad_calls_are_explained(model, source, options, message):
    with pytest.raises(ValueError, match=message):
        detectors.predict(model, source, **options)


def test_a_videos_results_hold_no_frames_and_still_draw_their_own(model):
    boxes = [[8 * i, 16, 8 * i + 32, 48] for i in range(40)]
    save_video("a.mkv", [scene(512, 512, box) for box in boxes])
    tracemalloc.start()
    results = detectors.predict(model, "a.mkv")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 3 * 512 * 512 * 3
    assert [(one.frame, *one.boxes.tolist()) for one in results] == [*enumerate(boxes)]
    assert np.asarray(results[30].draw())[32, [100, 256]].tolist() == [[0, 0, 0], [255, 0, 0]]


def test_a_stream_that_is_left_early_frees_its_folder_and_leaves_no_part(model):
    save_video("a.mkv", [scene(64, 64)] * 40)
    for _ in detectors.Pipeline(model).stream("a.mkv", "out", labels="coco"):
        break
    assert not os.path.exists("out")


def lively(name, **options):
    """Untrained, but with boxes that depend on the picture, and learned fields between pixels."""
    torch.manual_seed(0)
    network = detectors.create_model(name, 3, **options)
    network.image_size = 96
    for key, parameter in network.named_parameters():
        if key.endswith(".field"):
            torch.nn.init.uniform_(parameter, 1.5, 7)
        elif "_pred" in key and "reg" not in key:
            torch.nn.init.normal_(parameter, std=0.3)
    for norm in network.modules():
        norm.momentum = 0.5
    network.train().candidates(torch.rand(4, 3, 96, 96))
    return network


def noise(*sizes):
    random = np.random.default_rng(0)
    return [random.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]


def test_onnx_runtime_gives_torchs_boxes_from_several_threads():
    network = lively("saf-yolox-nano", summed=True, learn_fields=True)
    pictures = noise(*[(90, 160), (200, 70), (20, 160)] * 3)
    expected = detectors.predict(network, pictures)
    pipeline = detectors.Pipeline(network)
    assert pipeline._finder.predictor._session
    with ThreadPoolExecutor(4) as pool:
        results = [found for (found,) in pool.map(pipeline, pictures)]
    assert sum(len(one.boxes) for one in expected) > 10
    for found, own in zip(results, expected, strict=True):
        np.testing.assert_allclose(np.sort(found.boxes, 0), np.sort(own.boxes, 0), atol=0.02)
        np.testing.assert_allclose(found.scores, own.scores, atol=1e-4)

    halfway = Predictor(network, torch.device("cpu"), onnx_after=4)
    halfway.batch_size = 2
    assert [index for index, _ in halfway.stream(range(9), pictures.__getitem__)] == [*range(9)]
    assert halfway._session


@pytest.fixture(scope="module")
def nano():
    return lively("yolox-nano")


def test_a_failure_to_trace_costs_only_time(nano, monkeypatch):
    monkeypatch.setattr(predictor, "open_session", lambda _: 1 / 0)
    pictures = noise(*[(90, 160)] * 4)
    halfway = Predictor(nano, torch.device("cpu"), onnx_after=1)
    with pytest.warns(UserWarning, match="Staying in PyTorch.*division by zero"):
        assert [index for index, _ in halfway.stream(range(4), pictures.__getitem__)] == [
            0,
            1,
            2,
            3,
        ]


def test_the_callers_autocast_and_precision_change_no_box(nano):
    (expected,) = detectors.predict(nano, pictures := noise((90, 160)))
    with torch.autocast("cpu"):
        (found,) = detectors.predict(copy.deepcopy(nano).double(), pictures)
    assert len(expected.boxes)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)


@pytest.mark.parametrize("change", ["hook on the model", "hook on a norm", "subclass", "patch"])
def test_a_users_own_code_runs_for_every_picture(nano, change):
    class Recorder:
        calls = 0

        def hook(self, *_):
            self.calls += 1

    class Counting(type(nano)):
        def forward(self, images):
            recorder.hook()
            return super().forward(images)

    network, recorder = copy.deepcopy(nano), Recorder()
    if change == "hook on the model":
        network.register_forward_pre_hook(recorder.hook)
    elif change == "hook on a norm":
        network.head.stems[0].bn.register_forward_hook(recorder.hook)
    elif change == "subclass":
        network.__class__ = Counting
    else:
        network.detect = lambda images: recorder.hook() or nano.eval().detect(images)
    pipeline = detectors.Pipeline(network)
    recorder.calls = 0
    for picture in noise((64, 64), (64, 64)):
        pipeline(picture)
    assert recorder.calls == 2


def test_our_own_models_keep_the_fast_route():
    for name in detectors.list_models():
        if not name.endswith(("-tiny", "-s")):
            with torch.device("meta"):
                assert is_stock(detectors.create_model(name, 1)), name


@pytest.mark.parametrize("tile", [32, 10_000])
def test_tiles_may_be_as_small_and_as_large_as_in_the_release(model, tile):
    (result,) = detectors.predict(model, scene(128, 64, BOX), tile=tile)
    assert result.boxes.tolist() == [BOX]


@pytest.mark.parametrize(
    ("size", "padded"), [((360, 640), (192, 320)), ((1000, 10), (320, 32)), ((9, 9), (320, 320))]
)
def test_a_one_stage_model_sees_a_picture_padded_to_its_stride(size, padded):
    fitter = Predictor(detectors.create_model("yolox-nano", 1), torch.device("cpu"), 320)
    assert fitter._fit(np.zeros((*size, 3), np.uint8)).pixels.shape[:2] == padded


@pytest.mark.parametrize("kind", ["coco", "yolo"])
@pytest.mark.usefixtures("model")
def test_our_readers_open_the_labels_with_the_original_pictures(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    save("in/a.png")
    save("in/images/a.png", scene(64, 64))
    save("in/turned.png", scene(64, 32, (8, 4, 40, 16)), exif=exif)
    save_video("in/v.mkv", [scene(128, 64), scene(128, 64, BOX)])
    assert find("in", f"--labels={kind}", out="in/out") is None
    data = open_dataset("in/out/pre-annotated")
    (samples,) = data.splits.values()
    root = Path("in/out/pre-annotated/images").resolve()
    names = [one.path.resolve().relative_to(root).as_posix() for one in samples]
    assert dict(zip(names, (one.boxes.round(2).tolist() for one in samples), strict=True)) == {
        "a.png": [BOX],
        "images-a.png": [],
        "turned.png": [[16, 8, 28, 40]],
        "v.mkv-000000.jpg": [],
        "v.mkv-000001.jpg": [BOX],
    }
    assert {data.classes[label] for one in samples for label in one.labels} == {NAME}
    assert (root / "turned.png").read_bytes() == Path("in/turned.png").read_bytes()

    before = contents("in/out")  # Someone may have corrected them since.
    assert "would replace in/out/pre-annotated" in find("in", f"--labels={kind}", out="in/out")
    assert find("in", out="in/out") is None
    assert contents("in/out") == before


@pytest.mark.usefixtures("model")
def test_a_copied_raster_keeps_the_file_that_declares_its_missing_data():
    save("in/a.tif", np.arange(64 * 64, dtype=np.uint16).reshape(64, 64).clip(0, 3000))
    band = "<PAMRasterBand><NoDataValue>3000</NoDataValue></PAMRasterBand>"
    write(Path("in/a.tif.aux.xml"), f"<PAMDataset>{band}</PAMDataset>")
    assert find("in", "--labels=coco") is None
    assert not detectors.read_image("out/pre-annotated/images/a.tif")[-1].any()


@pytest.mark.usefixtures("model")
def test_two_images_cannot_share_a_label_file():
    save("in/a.png")
    save("in/a.bmp")
    assert "would share a.txt" in find("in", "--labels=yolo")


def test_a_huge_scene_is_drawn_as_an_overview_with_its_boxes_in_place(model, monkeypatch):
    monkeypatch.setattr(scenes, "_MOST_PIXELS_SHOWN", 10_000)
    monkeypatch.setattr(scenes, "_OVERVIEW_SIDE", 128)
    (result,) = detectors.predict(model, scene(512, 256, (200, 80, 280, 120)))
    assert result.boxes.tolist() == [[200, 80, 280, 120]]
    drawing = np.asarray(result.draw())
    rows, columns = np.nonzero(drawing[..., 2])  # A quarter of the size, and two pixels outside.
    assert drawing.shape == (64, 128, 3)
    assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == (48, 18, 72, 32)


@pytest.mark.usefixtures("model")
def test_no_draw_writes_only_the_list():
    save("in/a.png")
    save_video("in/b.mkv", [scene(128, 64, BOX)])
    assert find("in", "--no-draw") is None
    assert sorted(os.listdir("out")) == [".fracconv-written", "predictions.json"]
    assert len(json.loads(Path("out/predictions.json").read_text())) == 2


@pytest.mark.usefixtures("model")
def test_georeferenced_sources_get_a_map_that_later_runs_add_to():
    def on_map():
        content = json.loads(Path("out/predictions.geojson").read_text())
        assert content["type"] == "FeatureCollection"
        found = (one["properties"] for one in content["features"])
        return [(one["image"], one["longitude"], one["latitude"]) for one in found]

    for name, west in (("a.tif", 10), ("b.tif", 20)):
        grid = rasterio.Affine(1 / 16, 0, west, 0, -1 / 16, 50)
        with rasterio.open(name, "w", "GTiff", 128, 64, 3, "EPSG:4326", grid, "uint8") as file:
            file.write(scene(128, 64, BOX).transpose(2, 0, 1))
    save("c.png")
    for name in ("a.tif", "b.tif", "a.tif", "c.png"):
        assert find(name) is None
    assert on_map() == [("b.tif", 21, 49), ("a.tif", 11, 49)]  # The box's centre is pixel 16, 16.
