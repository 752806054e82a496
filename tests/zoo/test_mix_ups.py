"""Untidy folders, in which a label could end up on the wrong picture or on none."""

import json
import shutil
from pathlib import Path

import pytest

from detectors.data.labels import finding
from detectors.data.record import Report
from detectors.data.sources import open_dataset
from detectors.data.splits import for_inspection
from detectors.errors import UserError
from tests.zoo.support import (
    SCENES,
    coco_json,
    contents,
    save_image,
    voc_xml,
    write,
    write_coco,
    write_yolo,
    yolo_rows,
)
from tests.zoo.test_layouts import LABELS, lay_out

SHIP = [("ship", 10, 10, 40, 30)]
ROBOFLOW = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [boat, ship]"


@pytest.mark.parametrize("kind", LABELS)
def test_a_mask_never_stands_in_for_a_missing_image(tmp_path, kind):
    lay_out(tmp_path, "images/{name}.jpg", "masks/{name}.png", LABELS[kind])
    (tmp_path / "images/b.jpg").unlink()
    with pytest.raises(UserError, match=r"missing from its folder.*masks/b\.png"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("folders", [("01_02", "02_01"), ("cam1", "cam1_night"), ("a_b", "a-b")])
def test_folders_with_like_names_keep_their_own_images(tmp_path, folders):
    for folder in folders:
        lay_out(tmp_path, f"images/{folder}/{{name}}.jpg", f"labels/{folder}/{{name}}.txt")
    write(tmp_path / "data.yaml", "train: images\nnc: 2")
    assert sum(len(one.boxes) for one in open_dataset(tmp_path).splits["train"]) == 8
    (tmp_path / f"images/{folders[0]}/b.jpg").unlink()
    with pytest.raises(UserError, match="missing from its folder"):
        open_dataset(tmp_path)


def test_a_stray_file_does_not_oust_a_folder_of_labels(tmp_path):
    lay_out(tmp_path, "images/{name}.jpg", "truth/{name}.xml", files={"images/a.xml": voc_xml([])})
    with pytest.raises(UserError, match=r"only the first has b\.xml"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("usual", "odd", "text"),
    [("xml", "txt", yolo_rows(SHIP)), ("txt", "json", '{"shapes": [{"points": []}]}')],
)
def test_an_image_labelled_in_another_format_is_no_background(tmp_path, usual, odd, text):
    lay_out(tmp_path, "{name}.jpg", f"{{name}}.{usual}", files={f"b.{odd}": text})
    (tmp_path / f"b.{usual}").unlink()
    with pytest.raises(UserError, match=rf"b\.{odd} is in another format"):
        open_dataset(tmp_path)


def test_saved_predictions_are_not_taken_for_labels(tmp_path):
    (write_yolo(tmp_path) / "labels/train/c.txt").unlink()
    write(tmp_path / "runs/detect/predict/labels/c.txt", yolo_rows(SHIP))
    assert contents(open_dataset(tmp_path)) == SCENES


def test_a_list_may_name_backgrounds_that_repeat_names(tmp_path):
    files = {"ImageSets/Main/train.txt": "ships/a\nsea/b"}
    lay_out(
        tmp_path,
        "images/ships/{name}.jpg",
        "images/sea/{name}.jpg",
        "labels/ships/{name}.xml",
        files=files,
    )
    assert contents(open_dataset(tmp_path)) == {"train": {"a": SCENES["train"]["a"], "b": []}}


def test_a_roboflow_export_inside_another_keeps_to_its_own_folders(tmp_path):
    for split in ("train", "valid", "test"):
        save_image(tmp_path / split / "images/other.jpg")
    patterns = "{split}/images/{name}.jpg", "{split}/labels/{name}.txt"
    lay_out(tmp_path / "v2", *patterns, files={"data.yaml": ROBOFLOW}, val="valid")
    assert contents(open_dataset(tmp_path / "v2")) == SCENES


def test_roboflows_client_writes_two_kinds_of_path(tmp_path):
    config = ROBOFLOW.replace("../train", "S-1/train").replace("../valid", "S-1/valid")
    patterns = "{split}/images/{name}.jpg", "{split}/labels/{name}.txt"
    root = lay_out(tmp_path / "S-1", *patterns, files={"data.yaml": config}, val="valid")
    shutil.copytree(root / "valid", root / "test")
    assert contents(open_dataset(root)) == SCENES | {"test": SCENES["val"]}


@pytest.mark.parametrize("file", ["train.json", "annotations/train.json"])
def test_coco_takes_no_images_from_the_data_set_next_door(tmp_path, file):
    write_coco(tmp_path / "north")
    write(tmp_path / "south" / file, json.dumps(coco_json({"a": SHIP})))
    with pytest.raises(UserError, match="south, which holds no images"):
        open_dataset(tmp_path / "south" / file)


def test_a_missing_coco_folder_does_not_become_another_splits(tmp_path):
    shutil.rmtree(write_coco(tmp_path, SCENES | {"val": {"a": SHIP}}) / "val2017")
    with pytest.raises(UserError, match=r"a\.jpg has other boxes in"):
        open_dataset(tmp_path)


def test_copies_within_a_split_are_counted(tmp_path):
    shutil.copy(write_yolo(tmp_path) / "images/train/a.jpg", tmp_path / "images/train/b.jpg")
    assert "1 images of the train split" in for_inspection(open_dataset(tmp_path)).report.notes[0]


@pytest.mark.parametrize(
    ("image", "source", "name"),
    [
        ("images/clip{}", "labels/clip{}/x.txt", "a"),
        ("clip{}/frames", "clip{}/truth/x.txt", "a"),
        ("pictures/clip{}/left", "train.json", "/old/clip{}/left/a.jpg"),
    ],
)
def test_namesakes_are_not_compared_one_by_one(monkeypatch, image, source, name):
    root, fits, fit = Path("/set"), [], finding.Fit
    monkeypatch.setattr(finding, "Fit", lambda **fields: fits.append(0) or fit(**fields))
    images = [root / image.format(clip) / "a.jpg" for clip in range(300)]
    wanted = [finding.Wanted(root / source.format(clip), name.format(clip)) for clip in range(300)]
    assert finding.ImageIndex(root, images).find_all(wanted, Report()) == images
    assert len(fits) == 300
    with pytest.raises(UserError, match="have one name"):
        finding.ImageIndex(root, images).find_all([finding.Wanted(root / "a.txt", "a")], Report())


def test_masks_in_split_folders_are_not_the_images_that_coco_names(tmp_path):
    lay_out(tmp_path, "images/{name}.jpg", "masks/{split}/{name}.png", "{split}.json")
    splits = open_dataset(tmp_path).splits.values()
    assert {one.path.parent.name for split in splits for one in split} == {"images"}
    (tmp_path / "images/b.jpg").unlink()
    with pytest.raises(UserError, match=r"b\.jpg is missing from its folder"):
        open_dataset(tmp_path)


def test_a_listed_image_that_is_missing_does_not_become_its_mask(tmp_path):
    patterns = "images/{name}.jpg", "labels/{name}.txt", "masks/{name}.png", "{split}.txt"
    config = {"data.yaml": "train: train.txt\nval: val.txt\nnc: 2"}
    lay_out(tmp_path, *patterns, files=config, line="./images/{name}.jpg")
    (tmp_path / "images/b.jpg").unlink()
    with pytest.raises(UserError, match=r"b\.jpg is missing from its folder"):
        open_dataset(tmp_path)


def test_labels_whose_whole_folder_of_images_is_missing_are_counted(tmp_path):
    shutil.rmtree(
        lay_out(tmp_path, "{split}/images/{name}.jpg", "{split}/labels/{name}.txt") / "val/images"
    )
    assert "Left out 1 label files that have no image." in open_dataset(tmp_path).report.notes


@pytest.mark.parametrize(
    "labels", ["labels/{split}/{name}.txt", "labels/{split}/{name}.xml", "{split}.json"]
)
@pytest.mark.parametrize(
    ("images", "copies"),
    [
        ("images", "masks/{split}"),
        ("JPEGImages", "{split}_thermal"),
        ("photos", "{split}/SegmentationClass"),
        ("images_{split}_small", "vis/{split}"),
        ("rgb/{split}", "."),
    ],
)
def test_a_splits_name_does_not_put_copies_before_the_images(tmp_path, labels, images, copies):
    lay_out(tmp_path, f"{images}/{{name}}.jpg", f"{copies}/{{name}}.jpg", labels)
    write(tmp_path / "classes.txt", "boat\nship")
    dataset = open_dataset(tmp_path)
    assert contents(dataset) == SCENES
    for split, samples in dataset.splits.items():
        assert {one.path.parent for one in samples} == {tmp_path / images.format(split=split)}


def test_many_folders_of_masks_do_not_hide_the_images():
    root, clips = Path("/set"), range(30)
    images = [root / f"images/{clip}.jpg" for clip in clips]
    masks = [root / f"masks/clip{clip}/{clip}.png" for clip in clips]
    wanted = [finding.Wanted(root / f"labels/clip{clip}/x.txt", str(clip)) for clip in clips]
    assert finding.ImageIndex(root, images + masks).find_all(wanted, Report()) == images


def test_masks_do_not_stand_in_for_a_whole_folder_but_a_class_may_be_called_mask(tmp_path):
    lay_out(tmp_path, "images/{split}/{name}.jpg", "masks/{split}/{name}.png", "labels/{name}.xml")
    (tmp_path / "images/val").rename(tmp_path / "images/mask")
    assert [one.path.parent.name for one in open_dataset(tmp_path).splits["train"]].count("mask")
    shutil.rmtree(tmp_path / "images/mask")
    with pytest.raises(UserError, match=r"missing from its folder.*masks/val/d\.png"):
        open_dataset(tmp_path)
