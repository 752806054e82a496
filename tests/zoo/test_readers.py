import json
import shutil

import numpy as np
import pytest

from detectors.data.record import Kind
from detectors.data.sources import open_dataset
from detectors.data.splits import twins
from detectors.errors import UserError
from detectors.inference.predictor import Detections
from detectors.scoring.precision import score
from tests.zoo.support import (
    CLASSES,
    SCENES,
    SHARED_DATA,
    WRITERS,
    coco_json,
    contents,
    edit_json,
    save_image,
    voc_xml,
    write,
    write_coco,
    write_voc,
    write_yolo,
    yolo_rows,
)

each_format = pytest.mark.parametrize("kind", WRITERS)
TRAIN_JSON = "annotations/instances_train2017.json"


@each_format
def test_each_format_gives_the_boxes_that_were_written(tmp_path, kind):
    dataset = open_dataset(WRITERS[kind](tmp_path))
    assert (dataset.format.lower(), dataset.classes) == (kind, CLASSES)
    assert contents(dataset) == SCENES
    assert dataset.report.lines() == []


@each_format
def test_files_as_windows_and_macos_leave_them(tmp_path, kind):
    root = WRITERS[kind](tmp_path / "船 [data] é")
    for path in [path for path in root.rglob("*") if path.is_file()]:
        if path.suffix == ".jpg":
            path.rename(path.with_suffix(".JPG"))
        else:
            text = path.read_text().replace("\n", "\r\n\r\n").rstrip()
            write(path, "\ufeff" + (text.replace(" ", "\t") if path.suffix == ".txt" else text))
        write(path.with_name(f"._{path.name}"), b"\0\5\x16\7")
        write(path.with_name(".DS_Store"), b"\0")
    assert contents(open_dataset(root)) == SCENES


@each_format
def test_boxes_are_clipped_ordered_or_dropped_and_counted(tmp_path, kind):
    boxes = [("ship", -5, 10, 105, 20), ("ship", 40, 30, 20, 10), ("ship", 7, 7, 7, 30)]
    dataset = open_dataset(WRITERS[kind](tmp_path, SCENES | {"val": {"d": boxes}}))
    assert contents(dataset)["val"]["d"] == [("ship", 0, 10, 100, 20), ("ship", 20, 10, 40, 30)]
    assert sorted((+dataset.report.repairs).values()) == [1, 1, 1]


@each_format
@pytest.mark.parametrize("damage", ["missing", "truncated", "empty"])
def test_a_bad_image_is_named(tmp_path, kind, damage):
    image = next(WRITERS[kind](tmp_path).rglob("b.jpg"))
    image.write_bytes(image.read_bytes()[: 2000 if damage == "truncated" else 0])
    if damage == "missing":
        image.unlink()
    cause = {"missing": "missing", "truncated": "truncated", "empty": "not an image"}[damage]
    with pytest.raises(UserError, match=rf"\bb\b.*{cause}"):
        open_dataset(tmp_path)


@each_format
def test_a_split_without_boxes_is_an_error(tmp_path, kind):
    with pytest.raises(UserError, match="val split has no boxes"):
        open_dataset(WRITERS[kind](tmp_path, SCENES | {"val": {"d": []}}))


@pytest.mark.parametrize(("kind", "labels"), [("voc", "c.xml"), ("yolo", "c.txt")])
def test_an_image_without_a_label_file_is_background(tmp_path, kind, labels):
    next(WRITERS[kind](tmp_path).rglob(labels)).unlink()
    dataset = open_dataset(tmp_path)
    assert contents(dataset) == SCENES
    assert "1 images without a label file" in dataset.report.lines()[0]


def test_voc_as_annotation_tools_write_it(tmp_path):
    write_voc(tmp_path / "VOCdevkit/VOC2007")
    save_image(tmp_path / "VOCdevkit/VOC2007/SegmentationClass/d.png")
    write(tmp_path / "VOCdevkit/VOC2007/ImageSets/Main/boat_train.txt", "a 1\nb -1\n")
    write(
        tmp_path / "VOCdevkit/VOC2007/Annotations/a.xml",
        """<?xml version="1.0"?><annotation><filename>b.jpg</filename><path>C:\\b.jpg</path>
        <object><part><name>mast</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax>
        <ymax>2</ymax></bndbox></part><bndbox><ymax>40.0</ymax><xmax> 50 </xmax><ymin>2e1</ymin>
        <xmin>10</xmin></bndbox><name> boat\n</name></object>
        <object><name>ship</name><difficult>1</difficult><bndbox><xmin>60</xmin><ymin>10</ymin>
        <xmax>90</xmax><ymax>70</ymax></bndbox></object>
        <size><width>0</width><height/></size></annotation>""",
    )
    dataset = open_dataset(tmp_path)
    assert contents(dataset) == SCENES
    assert dataset.splits["train"][0].kinds.tolist() == [Kind.ORDINARY, Kind.DIFFICULT]


def test_voc_beside_the_images_in_split_folders(tmp_path):
    for split, folder in (("train", "train"), ("val", "valid")):
        for stem, boxes in SCENES[split].items():
            save_image(tmp_path / folder / f"{stem}.jpg")
            write(tmp_path / folder / f"{stem}.xml", voc_xml(boxes))
    assert contents(open_dataset(tmp_path)) == SCENES


def test_voc_trainval_without_train_leaves_validation_out(tmp_path):
    (write_voc(tmp_path) / "ImageSets/Main/train.txt").unlink()
    write(tmp_path / "ImageSets/Main/trainval.txt", "a\nb.jpg\nc\nd\n")
    assert contents(open_dataset(tmp_path)) == SCENES


@pytest.mark.parametrize(
    "config",
    [
        "train: ../images/train\nvalid: images\\val\ntest: ../test/images\nnames: [boat, ship]",
        "path: /gone/elsewhere\ntrain: images/train\nval: images/valid\nnames: {1: ship, 0: boat}",
        "train: C:\\data\\images\\train\nval: [images/val]\ntest:\nnames: labels/train/classes.txt",
        "train: lists/train.txt\nval: images/val\nnames:\n  - boat\n  - ' ship '",
    ],
)
def test_yolo_configs_as_exporters_write_them(tmp_path, config):
    root = write_yolo(tmp_path / "data")
    write(root / "data.yaml", config)
    write(root / "labels/train/classes.txt", "boat\nship\n")
    write(
        root / "lists/train.txt",
        "./images/train/a.jpg\n..\\images\\train\\b.jpg\n/x/images/train/c.jpg",
    )
    write(root / "labels/train/b.txt", "1.0 0 0 0.25 0.05 0.1 0.2\n")
    assert contents(open_dataset(root / "data.yaml")) == SCENES


def test_yolo_names_stay_text(tmp_path):
    write(
        write_yolo(tmp_path) / "data.yaml", "train: images/train\nval: images/val\nnames: [no, 010]"
    )
    assert open_dataset(tmp_path).classes == ["no", "010"]


def test_coco_as_exporters_write_it(tmp_path):
    for split, folder, classes in (("train", "train", CLASSES), ("val", "valid", CLASSES[::-1])):
        content = coco_json(SCENES[split], classes)
        for category in content["categories"]:
            category["supercategory"] = "vessels"
        content["categories"].insert(0, {"id": 0, "name": "vessels", "supercategory": "none"})
        for image in content["images"]:
            save_image(tmp_path / folder / image["file_name"])
            image.update(id=str(image["id"]), file_name=f"C:\\export\\{image['file_name']}")
        write(tmp_path / folder / "_annotations.coco.json", json.dumps(content))
    dataset = open_dataset(tmp_path)
    assert (dataset.classes, contents(dataset)) == (CLASSES, SCENES)


def test_coco_never_takes_another_splits_picture_of_the_same_name(tmp_path):
    write_coco(tmp_path, SCENES | {"val": {"a": SCENES["val"]["d"], "e": []}})
    assert open_dataset(tmp_path).splits["val"][0].path == tmp_path / "val2017/a.jpg"
    (tmp_path / "val2017/a.jpg").unlink()
    with pytest.raises(UserError, match=r"a\.jpg is missing"):
        open_dataset(tmp_path)


def test_control_characters_in_a_name_are_no_part_of_it(tmp_path):
    name = "\x1b[32mboat\x1b[0m\0"
    edit_json(write_coco(tmp_path) / TRAIN_JSON, lambda c: c["categories"][0].update(name=name))
    assert open_dataset(tmp_path).classes == CLASSES


def test_a_coco_crowd_is_marked(tmp_path):
    edit_json(write_coco(tmp_path) / TRAIN_JSON, lambda c: c["annotations"][1].update(iscrowd=1))
    assert open_dataset(tmp_path).splits["train"][0].kinds.tolist() == [Kind.ORDINARY, Kind.CROWD]


@pytest.mark.parametrize(
    ("kind", "file", "content", "message"),
    [
        ("yolo", "labels/val/d.txt", "\n0 50 45 40 30", r"d\.txt, line 2: 50 looks like pixels"),
        ("yolo", "labels/val/d.txt", "2 .5 .5 .1 .1", r"d\.txt, line 1: class 2 is not among"),
        ("yolo", "labels/val/d.txt", "0 .5 .5 .1", "line 1: expected a class and then 4"),
        ("yolo", "labels/val/d.txt", "0 nan .5 .1 .1", "line 1: expected a number, found 'nan'"),
        ("yolo", "labels/val/d.txt", b"\n\xff\xfe0", "line 2: not UTF-8"),
        ("yolo", "data.yaml", "train: x\nnames: [a", r"data\.yaml, line 2: broken YAML"),
        ("yolo", "data.yaml", "train: nowhere\nnames: [a]", "nowhere, does not exist"),
        ("voc", "Annotations/d.xml", "<annotation>\n<object>", r"d\.xml: broken XML.*line 2"),
        ("voc", "Annotations/d.xml", b"<annotation>\xe9</annotation>", r"d\.xml: broken XML"),
        ("voc", "Annotations/d.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "Entities"),
        ("voc", "Annotations/d.xml", voc_xml([], (200, 160)), "declares 200 x 160.* 100 x 80"),
        ("voc", "Annotations/d.xml", voc_xml([("a", "x", 1, 2, 3)]), "object 1, <xmin>"),
        (
            "voc",
            "Annotations/d.xml",
            voc_xml([(" ", 0, 1, 2, 3)]),
            "object 1: the class has no name",
        ),
        ("voc", "ImageSets/Main/train.txt", "", "train split lists no images"),
        ("voc", "ImageSets/Main/val.txt", "d\ngone", r"val\.txt: the image gone is missing"),
        ("coco", TRAIN_JSON, '{"images":\n[', r"2017\.json, line 2: broken JSON"),
        ("coco", TRAIN_JSON, "[" * 100_000, r"2017\.json: nested too deeply"),
        ("yolo", "data.yaml", "train:\n" + "- " * 100_000, r"data\.yaml: nested too deeply"),
        ("yolo", "data.yaml", "train: images/train\nnc: 1e12", "nc must be a number from 1"),
        ("voc", "Annotations/d.xml", "<a>" * 100_000, r"d\.xml: broken XML"),
        ("voc", "Annotations/d.xml", voc_xml([("a", "1,250", 1, 2, 3)]), "found '1,250'"),
        ("voc", "Annotations/d.xml", "<annotation><a><bndbox/></a></annotation>", "no <object>"),
        ("voc", "Annotations/d.xml", voc_xml(SCENES["val"]["d"], extra="<bndbox/>"), "several"),
        ("voc", "Annotations/d.xml", "<notes/>", "expected <annotation>, found <notes>"),
        ("yolo", "labels/val/d.txt", "0 .5 .5 .1 .1 30", "30, is no score"),
        ("coco", TRAIN_JSON, b'{"a": "\xe9"}', "line 1: not UTF-8"),
        ("coco", TRAIN_JSON, '{"images": [{"id": 1}]}', "has no 'file_name'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_names_the_file_and_the_cause(tmp_path, kind, file, content, message):
    write(WRITERS[kind](tmp_path) / file, content)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["images"][1].update(id=0), "two images have the id 0"),
        (lambda c: c["annotations"][2].update(category_id=9), "annotation 3: no category has"),
        (lambda c: c["annotations"][0].update(image_id=9), "annotation 1: no image has"),
        (lambda c: c["annotations"][0].update(bbox=[]), "annotation 1: bbox must be"),
        (lambda c: c["annotations"][0].update(bbox_mode=0), "with bbox_mode 0"),
    ],
)
def test_coco_references_are_checked(tmp_path, change, message):
    edit_json(write_coco(tmp_path) / TRAIN_JSON, change)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)


@pytest.mark.parametrize("kind", ["voc", "yolo"])
def test_two_images_with_one_name_are_refused(tmp_path, kind):
    save_image(next(WRITERS[kind](tmp_path).rglob("b.jpg")).with_suffix(".png"))
    with pytest.raises(UserError, match=r"b\.jpg and .*b\.png have one"):
        open_dataset(tmp_path)


def test_a_folder_that_links_to_itself_is_read_once(tmp_path):
    (write_yolo(tmp_path) / "images/val/again").symlink_to(tmp_path / "images")
    assert contents(open_dataset(tmp_path)) == SCENES


@pytest.mark.skipif(not (SHARED_DATA / "ssdd").exists(), reason="needs SSDD")
def test_ssdd_gives_one_record_and_one_score_in_every_format(tmp_path):
    original = open_dataset(SHARED_DATA / "ssdd")
    assert [sum(len(one.boxes) for one in s) for s in original.splits.values()] == [2041, 546]
    shared = [one.path.stem for group in twins(original) for split, one in group if split == "val"]
    assert sorted(map(int, shared)) == [1, 11, 229, 389, 501, 631, 639, 641, 739, 1121]
    scenes = contents(original)
    sizes = {one.path.stem: (one.width, one.height) for s in original.splits.values() for one in s}
    write(tmp_path / "yolo/data.yaml", "train: train\nval: val\nnames: [ship]")
    for split, samples in original.splits.items():
        for kind in WRITERS:
            shutil.copytree(samples[0].path.parent, tmp_path / kind / split)
        write(
            tmp_path / f"coco/{split}.json", json.dumps(coco_json(scenes[split], ["ship"], sizes))
        )
        for stem, boxes in scenes[split].items():
            write(tmp_path / f"voc/{split}/{stem}.xml", voc_xml(boxes, sizes[stem]))
            write(tmp_path / f"yolo/{split}/{stem}.txt", yolo_rows(boxes, sizes[stem], ["ship"]))
    val = original.splits["val"]
    exact = [Detections(one.boxes, np.ones(len(one.boxes)), one.labels) for one in val]
    shifted = [found._replace(boxes=found.boxes + 2) for found in exact]
    expected = score(val, shifted, ["ship"]).overall
    assert 0.2 < expected["ap"] < 0.8
    for kind in WRITERS:
        dataset = open_dataset(tmp_path / kind)
        assert dataset.fingerprint() == original.fingerprint()
        assert score(dataset.splits["val"], shifted, ["ship"]).overall == expected
    published = open_dataset(SHARED_DATA / "ssdd/val.json").splits["val"]
    assert score(published, exact, ["ship"]).overall["ap"] == 1


@pytest.mark.skipif(not (SHARED_DATA / "bccd").exists(), reason="needs BCCD")
def test_bccd_has_its_published_counts():
    dataset = open_dataset(SHARED_DATA / "bccd")
    assert dataset.classes == ["Platelets", "RBC", "WBC"]
    assert [len(split) for split in dataset.splits.values()] == [205, 87, 72]
    dropped = [
        dataset.report.counts().get(f"{what} dropped", 0)
        for what in ("boxes without area", "repeated boxes")
    ]
    assert sum(len(one.boxes) for s in dataset.splits.values() for one in s) + sum(dropped) == 4888
