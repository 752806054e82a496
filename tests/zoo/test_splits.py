"""Which images are held out, and which `eval` scores."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detectors.data.record import Dataset, Report
from detectors.data.sources import open_dataset
from detectors.data.splits import for_scoring, for_training, held_out_by_hash
from tests.zoo.support import (
    WRITERS,
    coco_json,
    contents,
    run,
    sample,
    save_image,
    write,
    write_yolo,
)

SHIP = [("ship", 10, 10, 40, 30)]


def samples(digests):
    return [
        sample(Path(f"{i}"), (9, 9), [1, 1, 5, 5], [0], digest=d) for i, d in enumerate(digests)
    ]


def test_the_lowest_tenth_of_the_hashes_is_held_out():
    assert held_out_by_hash(samples(int(share * 2**64) for share in (0.5, 0.09, 0.11, 0))) == [
        0,
        1,
        0,
        1,
    ]


@given(st.lists(st.integers(0, 2**64 - 1), min_size=2), st.lists(st.integers(0, 2**64 - 1)))
def test_both_sides_get_an_image_and_adding_images_moves_no_others(digests, added):
    assert set(held_out_by_hash(samples(digests))) == {False, True}
    settled = [0, 2**64 - 1, *digests]
    assert held_out_by_hash(samples(settled + added))[: len(settled)] == held_out_by_hash(
        samples(settled)
    )


def test_every_format_holds_out_the_same_images(tmp_path):
    images = {f"{index:02}": SHIP for index in range(30)}
    first, *others = (
        contents(for_training(open_dataset(write(tmp_path / kind, {"train": images}))))
        for kind, write in WRITERS.items()
    )
    assert others == [first, first]
    assert first["train"] | first["val"] == images
    assert 1 <= len(first["val"]) <= 8


@pytest.mark.parametrize(
    ("splits", "asked", "trained_on", "scored", "note"),
    [
        ({"all": range(10)}, None, [99], range(10), None),
        ({"all": range(10)}, "val", [99], range(10), None),
        ({"all": range(10)}, None, [], range(10), "do not record"),
        ({"val": range(10)}, None, range(8), [8, 9], "Left out the 8 images"),
        ({"val": range(10)}, None, [3], range(10), "trained on 1 of these 10"),
        ({"all": range(10)}, None, range(10), range(10), "trained on 10 of these 10"),
        ({"train": range(10), "test": [20]}, None, range(7), [7, 8, 9], "Left out the 7"),
        ({"train": range(10), "test": [20]}, "Testing", range(7), [20], None),
        (
            {"train": range(10), "val": [0, 20]},
            "valid",
            range(10),
            [0, 20],
            "trained on 1 of these 2",
        ),
        # NumPy's RandomState(0).permutation(10) starts with 2.
        ({"train": range(10)}, None, [], [2], "do not record"),
    ],
)
def test_what_eval_scores(splits, asked, trained_on, scored, note):
    dataset = Dataset("COCO", ["a"], {name: samples(d) for name, d in splits.items()}, Report())
    chosen = for_scoring(dataset, asked, frozenset(trained_on))
    assert [[one.digest for one in split] for split in chosen.splits.values()] == [list(scored)]
    assert note in chosen.report.notes[-1] if note else not chosen.report.notes


def test_a_checkpoint_knows_its_training_images_wherever_they_are(tmp_path, capsys):
    def lone_file(name, stems):
        for stem in stems:
            save_image(tmp_path / "images" / f"{stem}.jpg")
        write(tmp_path / name, json.dumps(coco_json(dict.fromkeys(stems, SHIP))))
        return tmp_path / name

    def evaluated(data):
        assert run("eval", tmp_path / "run/last.safetensors", data, "--json") is None
        facts = json.loads(capsys.readouterr().out)
        return facts["images"], facts["trained_on"]

    data = lone_file("instances_val.json", "abcdefgh")
    flags = "--model=yolov3", "--set=width=0.03125", "--epochs=1", "--image-size=64", "--workers=0"
    assert run("train", data, "--out", tmp_path / "run", *flags) is None
    parts = for_training(open_dataset(data)).splits
    assert evaluated(data) == (len(parts["val"]), 0)
    holdout = lone_file("holdout.json", "uvwxyz")
    assert evaluated(holdout) == (6, 0)
    shutil.copy(parts["train"][0].path, tmp_path / "images/z.jpg")
    assert evaluated(holdout) == (6, 1)


def test_identical_images_in_different_splits_are_named(tmp_path, capsys):
    shutil.copy(write_yolo(tmp_path) / "images/train/b.jpg", tmp_path / "images/val/d.jpg")
    assert run("inspect", tmp_path) is None
    assert "b.jpg (train) = d.jpg (val)" in capsys.readouterr().out
    assert "b.jpg (train) = d.jpg (val)" in for_training(open_dataset(tmp_path)).report.notes[1]
