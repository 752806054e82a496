"""Training batches, and boxes following their pixels. Rectangles are drawn in pure red."""

import dataclasses
import itertools
import multiprocessing
import os
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detectors.data import augment, batches
from detectors.data.batches import Batches
from detectors.data.images import Rendering
from detectors.data.picture_cache import PictureCache
from detectors.data.record import Kind
from detectors.errors import UserError
from detectors.recipes import Augmentation
from tests.zoo.support import coloured_box, sample

with_processes = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere workers are threads")


def red_rectangle(width, height, box):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2], 0] = 255
    return augment.Picture(pixels, np.array([box], np.float32), np.array([7]))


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
    # Red is left on the canvases, as from an earlier batch.
    canvases, random = np.tile(np.uint8([255, 0, 0]), (2, 96, 96, 1)), np.random.default_rng(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(augment, "MIN_VISIBLE", 0)
        squares = augment.augment([picture] * 2, [picture] * mosaic, canvases, settings, random)
    for square, canvas in zip(squares, canvases, strict=True):
        red = canvas[..., 0].astype(int) - canvas[..., 1] > 45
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
    tilted = augment.tilt(picture, settings, np.random.default_rng(seed))
    assert tilted.boxes[0] == pytest.approx(coloured_box(tilted.pixels, 0), abs=1)


@given(seed=st.integers(0, 2**31), count=st.integers(1, 25))
def test_cells_tile_the_square_in_proportion(seed, count):
    random = np.random.default_rng(seed)
    areas, covered = sorted(random.uniform(1, 4, count))[::-1], np.zeros((400, 400))
    for area, (x1, y1, x2, y2) in zip(
        areas, augment.divide((0, 0, 400, 400), areas, random), strict=True
    ):
        covered[y1:y2, x1:x2] += 1
        assert (x2 - x1) * (y2 - y1) / 400**2 == pytest.approx(area / sum(areas), rel=0.05)
    assert (covered == 1).all()


def test_a_mosaic_holds_many_small_objects_or_a_few_large_ones():
    def count(box):
        pictures = itertools.repeat(red_rectangle(200, 200, box))
        canvas, random = np.empty((200, 200, 3), np.uint8), np.random.default_rng(0)
        return len(augment.mosaic(pictures, canvas, Augmentation(), random).boxes)

    assert count((90, 90, 100, 100)) >= 12
    assert 1 <= count((40, 40, 160, 160)) <= 4


def test_a_sliver_of_a_box_is_no_longer_a_target():
    corners = np.array([[[-8, 0], [2, 10]], [[-6, 0], [4, 10]]])
    clipped, kept = augment.clip_boxes(corners, np.array([20, 20]))
    assert clipped[kept].tolist() == [[[0, 0], [4, 10]]]


def take(source, count, first_epoch=0, mosaic=False):
    with source.stream(first_epoch, lambda _: mosaic) as stream:
        return list(itertools.islice(stream, count))


def test_batches_follow_a_large_rotated_jpeg_and_leave_out_crowds(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = red_rectangle(1600, 1200, (400, 200, 1200, 600)).pixels
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    boxes, kinds = [[600, 400, 1000, 1200], [0, 0, 500, 500]], [Kind.DIFFICULT, Kind.CROWD]
    one = sample(tmp_path / "a.jpg", (1200, 1600), boxes, [0, 1], kinds)
    (batch,) = take(Batches([one], 128, 1, Augmentation(), seed=0), 1)
    assert (batch.labels.tolist(), batch.counts) == ([0], [1])
    pixels = batch.pixels[0].numpy()
    assert batch.boxes[0].tolist() == pytest.approx(coloured_box(pixels, 0), abs=1)
    assert (pixels[:, -1] == 114).all()


def test_batches_follow_the_rendering(tmp_path):
    Image.new("RGB", (64, 64), (0, 0, 200)).save(path := tmp_path / "a.png")
    one, plain = sample(path, (64, 64), [[2, 2, 9, 9]], [0], [0]), Augmentation(colour=0)
    (batch,) = take(Batches([one], 64, 1, plain, 0, rendering=Rendering(bands=(3, 2, 1))), 1)
    assert batch.pixels[0, 0, 0].tolist() == [200, 0, 0]


@pytest.fixture
def twelve(tmp_path):
    """Pictures of noise in three batches, each with one box whose label is its number."""
    samples, random = [], np.random.default_rng(0)
    for index in range(12):
        size = 64, 50 + index
        noise = random.integers(256, size=(*size[::-1], 3), dtype=np.uint8)
        Image.fromarray(noise).save(path := tmp_path / f"{index}.png")
        samples.append(sample(path, size, [[20, 20, 40, 40]], [index], [Kind.ORDINARY]))
    return Batches(samples, 64, 4, Augmentation(), seed=0)


def test_processes_share_each_epoch(twelve):
    ranks = [dataclasses.replace(twelve, rank=rank, processes=3) for rank in range(3)]
    labels = torch.cat([batch.labels for rank in ranks for batch in take(rank, 3)])
    assert sorted(labels.tolist()) == list(range(12))


PICTURE_BYTES = 64 * 61 * 3


@pytest.mark.parametrize("pool", [1024, 3])
@pytest.mark.parametrize(("workers", "room"), [(0, 12), (1, 0), (2, 4), (3, 11), (3, 12)])
def test_workers_the_cache_and_a_later_start_change_nothing(
    twelve, workers, room, pool, monkeypatch
):
    monkeypatch.setattr(batches, "_POOL", pool)
    plain = dataclasses.replace(twelve, batch_size=1)
    other = dataclasses.replace(plain, workers=workers, cache_bytes=room * PICTURE_BYTES)
    expected = take(plain, 48, mosaic=True)
    torch.testing.assert_close(take(other, 36, 1, mosaic=True), expected[12:], rtol=0, atol=0)
    assert not torch.equal(expected[0].pixels, expected[12].pixels)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(("pool", "room", "most"), [(1024, 12, 12), (6, 6, 3 * 12 + 2)])
def test_a_file_is_decoded_once_or_in_a_large_set_once_an_epoch(
    twelve, pool, room, most, monkeypatch
):
    read, paths = batches.read_picture, []
    monkeypatch.setattr(batches, "read_picture", lambda *a: paths.append(a[0]) or read(*a))
    monkeypatch.setattr(batches, "_POOL", pool)
    take(dataclasses.replace(twelve, cache_bytes=room * PICTURE_BYTES), 3 * 3, mosaic=True)
    assert len(set(paths)) == 12
    assert len(paths) <= most


def test_the_cache_keeps_to_its_size():
    cache, pixels = PictureCache(slots=2, slot_bytes=12), np.arange(12).reshape(2, 2, 3)
    for slot, offered in enumerate((pixels[:1], pixels.repeat(2, 0), pixels)):
        cache.offer(slot, 7, offered)
    assert cache.get(0, 7).tolist() == pixels[:1].tolist()
    assert cache.get(0, 0) is cache.get(1, 7) is cache.get(2, 7) is None


def test_batches_are_pinned_if_asked(twelve, monkeypatch):
    empty, asked = torch.empty, []
    monkeypatch.setattr(
        torch, "empty", lambda *a, pin_memory, **k: asked.append(pin_memory) or empty(*a, **k)
    )
    take(dataclasses.replace(twelve, pinned=True), 1)
    assert asked == [True] * 3


@with_processes
def test_workers_use_nothing_in_dev_shm(twelve):
    def shared_files():
        with open("/proc/self/maps") as maps:
            return {line for line in maps if "/dev/shm" in line}

    before = shared_files()
    with dataclasses.replace(twelve, workers=2, cache_bytes=10**6).stream(0, bool) as stream:
        assert next(stream).pixels.shape == (4, 64, 64, 3)
        assert len(multiprocessing.active_children()) == 2
        assert shared_files() <= before


@with_processes
def test_a_workers_error_or_death_is_explained(twelve, monkeypatch):
    twelve.samples[5].path.unlink()
    with pytest.raises(UserError, match=r"5\.png"):
        take(dataclasses.replace(twelve, workers=2), 3)
    monkeypatch.setattr(batches, "read_picture", lambda *_: os._exit(1))
    with pytest.raises(UserError, match="worker process has died"):
        take(dataclasses.replace(twelve, workers=2), 1)
