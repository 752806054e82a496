"""Decoding, and boxes following their pixels. Rectangles are drawn in pure red."""

import itertools
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detectors.data import augment
from detectors.data.batches import Batches
from detectors.data.geometry import letterbox
from detectors.data.images import check_image, read_image
from detectors.data.record import Kind, Sample
from detectors.errors import UserError
from detectors.recipes import Augmentation
from tests.zoo.support import coloured_box


def red_rectangle(width, height, box):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2], 0] = 255
    return augment.Picture(pixels, np.array([box], np.float32), np.array([7]))


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "CMYK", "1"])
def test_other_modes_become_rgb(tmp_path, mode):
    Image.fromarray(np.array([[0, 255]], np.uint8)).convert(mode).save(tmp_path / "a.tif")
    assert read_image(tmp_path / "a.tif").tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize(
    ("suffix", "values"),
    [
        (".png", np.array([1000, 1200, 2000], np.uint16)),
        (".tif", np.array([1000, 1200, 2000], np.uint16)),
        (".tif", np.array([-30, -24, 0], np.float32)),
        (".tif", np.array([0, 0.0002, 0.001], np.float32)),
    ],
)
def test_deep_images_are_stretched_over_their_own_range(tmp_path, suffix, values, bands):
    path = tmp_path / f"a{suffix}"
    cv2.imwrite(str(path), np.dstack([values[None]] * bands), [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    assert read_image(path).tolist() == [[[0] * 3, [51] * 3, [255] * 3]]
    assert check_image(path)[:2] == (3, 1)


def test_deep_colour_keeps_its_channel_order(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.array([[[0, 800, 4000]]], np.uint16))
    assert read_image(tmp_path / "a.png").tolist() == [[[255, 51, 0]]]


def test_missing_radar_data_does_not_set_the_range(tmp_path):
    values = np.array([[np.nan, -3.4028235e38, np.inf, 1, 3, 11]], np.float32)
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert read_image(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 0, 0, 0, 51, 255]


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "a.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 40_000, 40_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(UserError, match="40000 x 40000 is over the limit"):
        read_image(path)


def test_a_letterbox_keeps_the_aspect_and_pads_right_and_below():
    square, inner = letterbox(red_rectangle(400, 100, (100, 25, 300, 75)).pixels, 64)
    assert (inner, coloured_box(square, 0)) == ((64, 16), [16, 4, 48, 12])
    assert (square[16:] == 114).all()


@given(
    seed=st.integers(0, 2**31),
    width=st.integers(100, 400),
    height=st.integers(100, 400),
    mosaic=st.booleans(),
    turns=st.booleans(),
    mixup=st.booleans(),
)
def test_boxes_cover_their_pixels_and_nothing_else(seed, width, height, mosaic, turns, mixup):
    picture = red_rectangle(width, height, (width // 8, height // 2, width // 2, height * 7 // 8))
    settings = Augmentation(quarter_turns=turns, mixup=mixup, colour=0.1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(augment, "MIN_VISIBLE", 0)
        squares = augment.augmented(
            [picture] * 2, [picture] * mosaic, 96, settings, np.random.default_rng(seed)
        )
    for square in squares:
        red = square.pixels[..., 0].astype(int) - square.pixels[..., 1] > 45
        inner, outer = np.zeros((2, 96, 96), bool)
        for x1, y1, x2, y2 in square.boxes.round().astype(int):
            inner[y1 + 1 : max(y2 - 1, 0), x1 + 1 : max(x2 - 1, 0)] = True
            outer[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = True
        assert red[inner].all()
        assert not red[~outer].any()
        assert square.labels.tolist() == [7] * len(square.boxes)


@given(seed=st.integers(0, 2**31))
def test_a_tilted_box_is_the_box_around_its_pixels(seed):
    settings = Augmentation(rotation=10, shear=2)
    picture = red_rectangle(120, 100, (20, 55, 70, 80))
    tilted = augment.tilted(picture, settings, np.random.default_rng(seed))
    assert tilted.boxes[0] == pytest.approx(coloured_box(tilted.pixels, 0), abs=1)


@given(seed=st.integers(0, 2**31), count=st.integers(1, 25))
def test_cells_tile_the_square_in_proportion(seed, count):
    random = np.random.default_rng(seed)
    areas, covered = sorted(random.uniform(1, 4, count))[::-1], np.zeros((400, 400))
    for area, (x1, y1, x2, y2) in zip(
        areas, augment.divided((0, 0, 400, 400), areas, random), strict=True
    ):
        covered[y1:y2, x1:x2] += 1
        assert (x2 - x1) * (y2 - y1) / 400**2 == pytest.approx(area / sum(areas), rel=0.05)
    assert (covered == 1).all()


def test_a_mosaic_holds_many_small_objects_or_a_few_large_ones():
    def count(box):
        pictures = itertools.repeat(red_rectangle(200, 200, box))
        return len(augment.mosaic(pictures, 200, Augmentation(), np.random.default_rng(0)).boxes)

    assert count((90, 90, 100, 100)) >= 12
    assert 1 <= count((40, 40, 160, 160)) <= 4


def test_a_sliver_of_a_box_is_no_longer_a_target():
    boxes = np.array([[-8, 0, 2, 10], [-6, 0, 4, 10]], np.float32)
    kept = augment._visible(augment.Picture(np.zeros((20, 20, 3)), boxes, np.array([0, 1])))
    assert (kept.boxes.tolist(), kept.labels.tolist()) == ([[0, 0, 4, 10]], [1])


def test_batches_follow_a_large_rotated_jpeg_and_leave_out_crowds(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = red_rectangle(1600, 1200, (400, 200, 1200, 600)).pixels
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    boxes = np.array([[600, 400, 1000, 1200], [0, 0, 500, 500]], np.float32)
    kinds = np.array([Kind.DIFFICULT, Kind.CROWD])
    sample = Sample(tmp_path / "a.jpg", 1200, 1600, boxes, np.array([0, 1]), kinds)
    ((square,),) = Batches([sample], 128, 1, Augmentation(), seed=0).epoch(0, lambda _: False)
    assert square.labels.tolist() == [0]
    assert square.boxes[0] == pytest.approx(coloured_box(square.pixels, 0), abs=1)


def test_processes_share_each_epoch_and_workers_change_nothing(tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    box, kinds = np.array([[20, 20, 40, 40]], np.float32), np.zeros(1)
    samples = [Sample(tmp_path / "a.png", 64, 64, box, np.array([i]), kinds) for i in range(12)]

    def seen(rank, workers):
        batches = Batches(samples, 64, 4, Augmentation(), 0, workers, rank, processes=2)
        squares = [one for batch in batches.epoch(3, lambda _: False) for one in batch]
        return [(int(one.labels[0]), one.boxes.tolist()) for one in squares]

    assert sorted(label for rank in (0, 1) for label, _ in seen(rank, 0)) == list(range(12))
    assert seen(1, 3) == seen(1, 0)
