"""Large scenes: tiles and their merge, windows to train on, overviews, and places on the Earth."""

import itertools
import json
import math
import tracemalloc

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine

from detectors.data import scenes, windows
from detectors.data.batches import Batches
from detectors.data.images import open_scene
from detectors.data.scenes import tiles_of
from detectors.data.windows import choose_tile, describe_windows, training_windows
from detectors.errors import UserError
from detectors.inference.finder import Finder, tiling_for
from detectors.inference.geojson import features
from detectors.inference.predictor import Detections, Predictor
from detectors.inference.tiling import merge_tiles
from detectors.models.detector import Detector
from detectors.recipes import Augmentation
from tests.zoo.support import coloured_box, sample
from tests.zoo.test_pictures import by_window, write_raster

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
UTM = {"crs": "EPSG:32633", "transform": Affine(10, 0, 499_700, 0, -10, 200)}


class SeesRed(Detector):
    def detect(self, images):
        masks = (images[:, 0] - images[:, 1] > 0.5).byte().numpy()
        stats = [torch.tensor(cv2.connectedComponentsWithStats(red)[2][1:, :4]) for red in masks]
        return [
            {
                "boxes": torch.cat([one[:, :2], one[:, :2] + one[:, 2:]], 1).float(),
                "scores": torch.full((len(one),), 0.9),
                "labels": torch.zeros(len(one), dtype=torch.long),
            }
            for one in stats
        ]


def red_boxes(width, height, *boxes):
    pixels = np.zeros((height, width, 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2, 0] = 255
    return pixels


def finder(tile, size=128):
    return Finder(Predictor(SeesRed(1), torch.device("cpu"), size), 0.25, tile)


def find(scene, tile, size=128):
    ((_, found, _),) = finder(tile, size).run([(scene, None)])
    return sorted(found.boxes.tolist())


def detections(*rows):
    """From rows of (x1, y1, x2, y2, score, label)."""
    table = np.array(rows, float).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))


def test_tiles_give_each_object_once_even_one_longer_than_a_tile():
    boxes = [[5, 5, 15, 12], [30, 200, 400, 220], [85, 80, 140, 135], [490, 290, 500, 300]]
    assert find(open_scene(red_boxes(500, 300, *boxes)), 128) == boxes


@given(seed=st.integers(0, 10_000), width=st.integers(200, 700), side=st.integers(64, 300))
def test_perfect_tiles_merge_into_the_scenes_boxes(seed, width, side):
    random = np.random.default_rng(seed)
    cells = [(x, y) for x in range(0, width - 99, 100) for y in range(0, 400, 100)]
    truth = np.tile(cells, 2) + random.integers([0, 0, 55, 55], [45, 45, 99, 99], (len(cells), 4))
    tiles, per_tile = tiles_of(width, 400, side), []
    for x1, y1, x2, y2 in tiles:
        seen = truth.clip([x1, y1] * 2, [x2, y2] * 2) - [x1, y1] * 2
        seen = seen[(seen[:, 2:] > seen[:, :2]).all(1)]
        scores = random.uniform(0.25, 1, len(seen))
        per_tile.append(Detections(seen, scores, np.zeros(len(seen), int)))
    assert sorted(merge_tiles(tiles, per_tile).boxes.tolist()) == sorted(truth.tolist())


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        pytest.param(
            [(320, 10, 360, 30, 0.75, 0)],
            [(24, 10, 64, 30, 0.25, 0)],
            [(321, 10, 361, 30, 0.75, 0)],
            id="two views are averaged by score",
        ),
        pytest.param(
            [(320, 10, 360, 30, 0.9, 0)],
            [(20, 10, 60, 30, 0.9, 0), (22, 12, 32, 28, 0.5, 0), (20, 10, 60, 30, 0.4, 1)],
            [(320, 10, 360, 30, 0.9, 0), (320, 10, 360, 30, 0.4, 1)],
            id="a part goes, and another class stays",
        ),
        pytest.param(
            [(320, 10, 360, 50, 0.9, 0), (325, 15, 365, 55, 0.8, 0)],
            [],
            [(320, 10, 360, 50, 0.9, 0), (325, 15, 365, 55, 0.8, 0)],
            id="what one tile tells apart stays apart",
        ),
        pytest.param([(380, 10, 400, 30, 0.9, 0)], [], [], id="a better view saw nothing"),
        pytest.param(
            [(200, 10, 400, 30, 0.9, 0)],
            [(0, 10, 150, 30, 0.8, 0), (0, 0, 390, 60, 0.01, 0)],
            [(200, 10, 450, 30, 0.9, 0)],
            id="pieces join, but a faint one adds nothing",
        ),
    ],
)
def test_the_rules_of_the_merge(left, right, expected):
    tiles = [(0, 0, 400, 400), (300, 0, 700, 400)]
    merged = merge_tiles(tiles, [detections(*left), detections(*right)])
    np.testing.assert_allclose(np.column_stack(merged), np.reshape(expected, (-1, 6)))


def test_a_large_raster_is_never_in_memory_and_its_empty_tiles_are_skipped(tmp_path, monkeypatch):
    boxes = [[10, 20, 30, 40], [390, 3450, 400, 3470]]
    values = red_boxes(512, 4096, *boxes).astype(np.uint16) * 8 + 100
    values[128:3000] = 0
    path = write_raster(tmp_path / "a.tif", values, nodata=0)
    monkeypatch.setattr("detectors.data.images.MOST_VALUES_SORTED", 2**14)
    tracemalloc.start()
    with by_window(10_000):
        assert find(scene := open_scene(path), 128) == boxes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 4
    # 5 columns and 43 rows. The first box is in one tile, and the second in two.
    assert (scene.tiles, scene.empty_tiles) == (3, 5 * 43 - 3)


def test_damage_at_the_end_of_a_large_raster_shows_when_it_is_opened(tmp_path):
    path = write_raster(tmp_path / "a.tif", red_boxes(100, 100) + 1)
    with by_window(5000):
        scene = open_scene(path)
        path.write_bytes(path.read_bytes()[:-500])
        for read in (lambda: open_scene(path), lambda: scene.window((0, 90, 100, 100))):
            with pytest.raises(UserError, match=r"a\.tif: cannot read"):
                read()


def test_a_huge_scene_has_an_overview_and_is_tiled_unless_that_is_refused(monkeypatch):
    for name, value in {
        "MOST_PIXELS_SHOWN": 1000,
        "OVERVIEW_SIDE": 200,
        "STRIP_PIXELS": 9999,
    }.items():
        monkeypatch.setattr(scenes, f"_{name}", value)
    large, small = [400, 200, 600, 300], [701, 31, 702, 32]
    scene = open_scene(red_boxes(800, 400, large, small))
    assert scene.overview().shape == (100, 200, 3)
    assert coloured_box(scene.overview(), 0) == [100, 50, 150, 75]
    assert (find(scene, 0), scene.notes) == ([large], ())
    assert find(scene, None) == [large, small]
    assert "cut into tiles of 128" in scene.notes[0]


def test_by_default_a_large_map_is_tiled_and_a_photograph_is_not(tmp_path):
    pixels = red_boxes(600, 100, box := [301, 31, 302, 32])
    photograph = open_scene(pixels)
    assert find(photograph, None) == []
    assert "shrunk over 4 times" in photograph.notes[0]
    path = write_raster(tmp_path / "a.tif", pixels, **UTM)
    assert find(open_scene(path), None) == [box]
    (found,) = finder(None).on_samples([sample(path, (600, 100), [box], [0])])
    assert not len(found.boxes)


def test_a_model_keeps_the_scale_of_its_windows(monkeypatch):
    model = SeesRed(1)
    model.image_size = 320
    assert [tiling_for(model, tile, None) for tile in (None, 512)] == [(None, 320), (512, 320)]
    model.tile = 640
    asked = [(None, None), (1280, None), (1280, 320), (0, None)]
    assert [tiling_for(model, *one) for one in asked] == [
        (640, 320),
        (1280, 640),
        (1280, 320),
        (0, 320),
    ]
    seen, detect = [], SeesRed.detect
    (small := finder(128)).predictor.model.tile = 128
    monkeypatch.setattr(SeesRed, "detect", lambda *a: seen.extend(a[1]) or detect(*a))
    list(small.run([(open_scene(red_boxes(64, 32, [0, 0, 10, 10])), None)]))
    assert (seen[0][0] == 1).sum() == 100


@pytest.mark.parametrize(
    ("side", "box", "asked", "expected"),
    [
        (2560, 31, None, 640),
        (2560, 32, None, 0),
        (2560, 31, 0, 0),
        (2560, 99, 512, 512),
        (900, 4, None, None),
    ],
)
def test_tiling_is_the_default_under_8_pixels(capsys, side, box, asked, expected):
    one = sample(None, (side, 800), [[0, 0, box, box]], [0])
    assert choose_tile([one], 640, asked) == expected
    said = capsys.readouterr().err
    assert ("typical object 7.8 across" in said) == (expected == 640)
    assert ("7.8 pixels across; --tile 640" in said) == (asked == 0)


def test_a_model_that_was_trained_on_whole_pictures_shrinks_no_scene_without_a_word():
    (whole := finder(0)).predictor.model.tile = 0
    ((scene, _, _),) = whole.run([(open_scene(red_boxes(600, 100)), None)])
    assert "shrunk over 4 times" in scene.notes[0]


def test_scoring_keeps_no_whole_picture_waiting_for_its_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("detectors.inference.predictor.default_workers", lambda _: 1)
    Image.fromarray(red_boxes(1024, 1024, box := [256, 256, 512, 512])).save(tmp_path / "a.bmp")
    samples = [sample(tmp_path / "a.bmp", (1024, 1024), [box], [0])] * 40
    tracemalloc.start()
    found = list(finder(0, 32).on_samples(samples))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [one.boxes.tolist() for one in found] == [[box]] * 40
    assert peak < 20 * 3 * 1024**2


def test_windows_show_every_object_and_some_background():
    # Tiles start every 96 pixels. The third box lies in two, and no tile shows 30% of the fourth.
    boxes = [[10, 10, 20, 20], [250, 10, 260, 20], [400, 50, 410, 60], [1000, 0, 1500, 9]]
    one = sample(None, (2048, 100), boxes, [0, 1, 2, 3])
    chosen = training_windows([one], 128)
    assert [(w.frame[0], w.boxes.tolist(), w.labels.tolist()) for w in chosen if len(w.boxes)] == [
        (0, [[10, 10, 20, 20]], [0]),
        (192, [[58, 10, 68, 20]], [1]),
        (288, [[112, 50, 122, 60]], [2]),
        (384, [[16, 50, 26, 60]], [2]),
    ]
    text = describe_windows([one], 128)
    assert "6 windows of 128 pixels, 2 of them background" in text
    assert "1 boxes are too large" in text
    with pytest.raises(UserError, match="give a larger --tile"):
        training_windows([sample(None, (2048, 100), boxes[3:], [0])], 128)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_of_windows_are_at_full_resolution_and_decode_a_scene_once(
    tmp_path, monkeypatch, workers
):
    samples, opened = [], []
    for name, size, box in (
        ("a", (900, 700), [690, 610, 710, 620]),
        ("b", (50, 40), [5, 9, 25, 19]),
    ):
        Image.fromarray(red_boxes(*size, box)).save(path := tmp_path / f"{name}.png")
        samples.append(sample(path, size, [box], [0]))
    monkeypatch.setattr(windows, "open_scene", lambda *a: opened.append(a[0]) or open_scene(*a))
    chosen = [one for one in training_windows(samples, 128) if one.boxes.size]
    source = Batches(chosen, 128, 1, Augmentation(final_zoom=1, colour=0), 0, workers)
    with source.stream(0, lambda _: False) as stream:
        for one in samples:
            one.path.unlink()
        for batch in itertools.islice(stream, 2 * len(chosen)):
            (box,) = batch.boxes.tolist()
            assert (box[2] - box[0], box[3] - box[1]) == (20, 10)
            assert box == coloured_box(batch.pixels[0].numpy(), 0)
    assert opened == [one.path for one in samples]


def placed(path, box):
    (feature,) = json.loads(
        json.dumps(features(open_scene(path), detections((*box, 1, 0)), ["ship"]))
    )
    (ring,) = feature["geometry"]["coordinates"]
    x, y = (np.array(ring) - ring[0]).T
    assert ring[0] == ring[-1]
    assert x[:-1] @ y[1:] > y[:-1] @ x[1:], "the ring must run anticlockwise"
    facts = feature["properties"]
    return (facts["longitude"], facts["latitude"]), np.array(sorted(ring[:4]))


def raster(tmp_path, **place):
    return write_raster(tmp_path / "a.tif", red_boxes(100, 80), **place)


def controls(place, rows=(0, 40, 80), columns=(0, 50, 100)):
    points = [GroundControlPoint(y, x, *place(x, y)) for y in rows for x in columns]
    return {"crs": "EPSG:4326", "gcps": points}


def test_degrees_come_as_longitude_then_latitude(tmp_path):
    path = raster(tmp_path, crs="EPSG:4326", transform=Affine(0.01, 0, 4, 0, -0.02, 52))
    centre, corners = placed(path, (10, 20, 30.5, 25))
    assert centre == (4.2025, 51.55)
    assert corners.tolist() == [[4.1, 51.5], [4.1, 51.6], [4.305, 51.5], [4.305, 51.6]]


def test_projected_metres_become_degrees(tmp_path):
    # Zone 33's central meridian, 15 E, meets the equator at 500,000, 0: pixel 30, 20. A degree
    # there is 111,319.49 m across and 110,574.27 m up, and the grid's scale is 0.9996.
    centre, corners = placed(raster(tmp_path, **UTM), (20, 10, 40, 30))
    across, up = 100 / 0.9996 / 111_319.49, 100 / 0.9996 / 110_574.27
    assert centre == pytest.approx((15, 0), abs=1e-8)
    np.testing.assert_allclose(np.abs(corners - centre), [[across, up]] * 4, atol=2e-8)
    # Web Mercator: x is R times the longitude, and y is R times asinh(tan(latitude)).
    x, y = 6_378_137 * math.radians(-70), 6_378_137 * math.asinh(math.tan(math.radians(-33)))
    path = raster(tmp_path, crs="EPSG:3857", transform=Affine(5, 0, x - 50, 0, -5, y + 50))
    assert placed(path, (0, 0, 20, 20))[0] == pytest.approx((-70, -33), abs=1e-8)


def test_ground_control_points_are_met_exactly_and_joined_smoothly(tmp_path):
    # A radar's view: askew, and mirrored.
    askew = controls(lambda x, y: (3 + x / 100 - y / 400, 50 + x / 1000 + y / 100))
    centre, corners = placed(raster(tmp_path, **askew), (10, 20, 30, 24))
    assert centre == pytest.approx((3.145, 50.24), abs=1e-7)
    np.testing.assert_allclose(corners[[0, 3]], [[3.04, 50.25], [3.25, 50.23]], atol=1e-7)
    askew["gcps"][4].x += 0.01  # As a mountain would move it.
    assert placed(raster(tmp_path, **askew), (49, 39, 51, 41))[0] == pytest.approx(
        (3.41, 50.45), abs=1e-7
    )


def test_a_scene_may_cross_the_180th_meridian(tmp_path):
    path = raster(tmp_path, **controls(lambda x, y: ((359.6 + x / 100) % 360 - 180, -y / 100)))
    centre, corners = placed(path, (38, 10, 46, 20))
    assert centre == pytest.approx((-179.98, -0.15), abs=1e-7)
    assert corners[:, 0] == pytest.approx([-180.02] * 2 + [-179.94] * 2, abs=1e-7)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_raster_keeps_its_place(tmp_path, orientation):
    # GeoTIFF's scale, tie point and keys: a pixel is a degree, and the corner is 0 E, 80 N.
    tags = {33550: (1.0, 1.0, 0.0), 33922: (0.0, 0.0, 0.0, 0.0, 80.0, 0.0), 274: orientation}
    tags[34735] = 1, 1, 0, 2, 1024, 0, 1, 2, 2048, 0, 1, 4326
    Image.fromarray(red_boxes(100, 80, (10, 20, 14, 22))).save(
        path := tmp_path / "a.tif", tiffinfo=tags
    )
    assert placed(path, coloured_box(open_scene(path).overview(), 0))[0] == (12, 59)


def test_no_place_is_made_up(tmp_path, capfd):
    found = detections((1, 1, 9, 9, 1, 0))
    local = 'LOCAL_CS["site",UNIT["metre",1]]'
    for place in ({}, {"crs": UTM["crs"]}, {"transform": UTM["transform"]}, UTM | {"crs": local}):
        assert features(open_scene(raster(tmp_path, **place)), found, ["ship"]) is None
    assert features(open_scene(raster(tmp_path, **UTM)), detections(), ["ship"]) == []
    for place in (UTM | {"crs": "EPSG:4326"}, controls(lambda x, y: (x, y), rows=[0])):
        with pytest.raises(UserError, match="coordinates are of no use"):
            features(open_scene(raster(tmp_path, **place)), found, ["ship"])
    assert not capfd.readouterr().err
