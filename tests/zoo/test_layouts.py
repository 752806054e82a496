"""Folders as labelling tools export them, and as the public data sets are laid out."""

import json
import re

import pytest

from detectors.data.sources import open_dataset
from detectors.errors import UserError
from tests.zoo.support import (
    CLASSES,
    SCENES,
    SHARED_DATA,
    coco_json,
    contents,
    run,
    save_image,
    voc_xml,
    write,
    write_yolo,
    yolo_rows,
)

EVERY_IMAGE = SCENES["train"] | SCENES["val"]
NAMES = "boat\nship\n"
CASES = SHARED_DATA.parent / "cases/labels"


def lay_out(root, *patterns, files=None, line="{name}", val="val"):
    """Each pattern names a file for every image or every split. Its suffix gives its content."""
    for split, images in SCENES.items():
        split = val if split == "val" else split
        for pattern in patterns:
            for name, boxes in images.items():
                path = root / pattern.format(split=split, Split=split.title(), name=name)
                if path.suffix in (".jpg", ".png"):
                    save_image(path)
                elif path.suffix == ".json":
                    write(path, json.dumps(coco_json(images)))
                elif path.suffix == ".xml":
                    write(path, voc_xml(boxes))
                elif "{name}" in pattern:
                    write(path, yolo_rows(boxes))
                else:
                    write(path, "\n".join(line.format(split=split, name=name) for name in images))
    for name, text in (files or {}).items():
        write(root / name, text)
    return root


def joined(images):
    return json.dumps(coco_json(images))


WITH_SPLITS = {
    "CVAT YOLO 1.1": {
        "patterns": ["obj_{Split}_data/{name}.jpg", "obj_{Split}_data/{name}.txt", "{Split}.txt"],
        "files": {"obj.names": NAMES, "obj.data": "classes = 2"},
        "line": "data/obj_{split}_data/{name}.jpg",
        "val": "validation",
    },
    "CVAT Ultralytics": {
        "patterns": ["images/{split}/{name}.jpg", "labels/{split}/{name}.txt", "{split}.txt"],
        "files": {
            "data.yaml": "Train: train.txt\nValidation: val.txt\nnames: [boat, ship]\npath: ."
        },
        "line": "data/images/{split}/{name}.jpg",
    },
    "CVAT COCO": {"patterns": ["images/{Split}/{name}.jpg", "annotations/instances_{Split}.json"]},
    "FiftyOne COCO": {"patterns": ["{split}/data/{name}.jpg", "{split}/labels.json"]},
    "FiftyOne VOC": {"patterns": ["{split}/data/{name}.jpg", "{split}/labels/{name}.xml"]},
    "Roboflow Darknet": {
        "patterns": ["{split}/{name}.jpg", "{split}/{name}.txt"],
        "files": {
            "train/_darknet.labels": NAMES,
            "valid/_darknet.labels": NAMES,
            "README.txt": "2 x",
        },
        "val": "valid",
    },
    "Roboflow YOLO, unzipped into a folder": {
        "patterns": ["v1/{split}/images/{name}.jpg", "v1/{split}/labels/{name}.txt"],
        "files": {
            "v1/data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [boat, ship]"
        },
        "val": "valid",
    },
    "Roboflow's Python client, in a renamed folder": {
        "patterns": ["{split}/images/{name}.jpg", "{split}/labels/{name}.txt"],
        "files": {
            "data.yaml": "train: S-1/train/images\nval: S-1/valid/images\ntest: ../test/images\n"
            "names: [boat, ship]"
        },
        "val": "valid",
    },
    "VOC in split folders, with a list of one": {
        "patterns": ["{split}/{name}.jpg", "{split}/{name}.xml"],
        "files": {"train.txt": "train/a.jpg\ntrain/b.jpg\ntrain/c.jpg"},
    },
    "Darknet lists": {
        "patterns": ["data/{name}.jpg", "data/{name}.txt", "{split}.txt"],
        "files": {"classes.txt": NAMES},
        "line": "/content/darknet/data/{name}.jpg",
    },
    "YOLO with labels elsewhere": {
        "patterns": ["{split}/{name}.jpg", "annotations/{name}.txt"],
        "files": {"data.yaml": "train: train\nval: val\nnames: [boat, ship]"},
    },
    "VisDrone, converted beside its own labels": {
        "patterns": ["{split}/images/{name}.jpg", "{split}/labels/{name}.txt"],
        "files": {
            "data.yaml": "train: train/images\nval: val/images\nnames: [boat, ship]",
            "train/annotations/a.txt": "684,8,273,116,0,0,0,0",
        },
    },
    "SSDD VOC": {
        "patterns": [
            *(f"JPEGImages{part}/{{name}}.jpg" for part in ("", "_{split}", "_BBox_GT")),
            *(f"Annotations{part}/{{name}}.xml" for part in ("", "_{split}")),
            "ImageSets/Main/{split}.txt",
        ],
    },
    "SSDD COCO": {
        "patterns": [
            *(f"images/{{split}}{part}/{{name}}.jpg" for part in ("", "_inshore")),
            *(f"annotations/{{split}}{part}.json" for part in ("", "_inshore")),
        ],
    },
    "LS-SSDD": {
        "patterns": [
            "JPEGImages_sub_{split}/{name}.jpg",
            "Annotations_sub/{name}.xml",
            "ImageSets/Main/{split}.txt",
        ]
    },
    "HRSID": {
        "patterns": ["images/{name}.jpg", "annotations/{split}2017.json"],
        "files": {
            "annotations/train_val2017.json": joined(EVERY_IMAGE),
            "shore/inshore.json": joined(SCENES["val"]),
        },
    },
    "DIOR": {
        "patterns": [
            "JPEGImages-trainval/{name}.jpg",
            "Annotations/Horizontal Bounding Boxes/{name}.xml",
            "Main/{split}.txt",
        ],
        "files": {"Annotations/Oriented Bounding Boxes/a.xml": voc_xml([("ship", 1, 1, 5, 5)])},
    },
    "AI-TOD": {
        "patterns": [
            "images/{split}/{name}.jpg",
            "images/trainval/{name}.jpg",
            "annotations/aitod_{split}.json",
        ],
        "files": {"annotations/aitod_trainval.json": joined(EVERY_IMAGE)},
    },
    "PaddleDetection": {
        "patterns": ["images/{name}.png", "annotations/{name}.xml", "{split}.txt"],
        "line": "./images/{name}.png ./annotations/{name}.xml",
    },
    "COCO, converted to PNG since": {"patterns": ["pictures/{name}.png", "{split}.json"]},
}
WITHOUT_SPLITS = {
    "Label Studio YOLO": {
        "patterns": ["images/{name}.jpg", "labels/{name}.txt"],
        "files": {"classes.txt": NAMES, "notes.json": '{"categories": []}'},
    },
    "Label Studio COCO": {
        "patterns": ["images/{name}.jpg"],
        "files": {
            "result.json": joined(EVERY_IMAGE).replace(
                '"file_name": "', '"file_name": "/../media/upload/1/'
            )
        },
    },
    "CVAT VOC": {
        "patterns": ["JPEGImages/clip/{name}.jpg", "Annotations/clip/{name}.xml"],
        "files": {"ImageSets/Main/default.txt": "clip/a", "labelmap.txt": "# label"},
    },
    "FiftyOne YOLOv4": {
        "patterns": ["data/{name}.jpg", "data/{name}.txt"],
        "files": {"obj.names": NAMES, "images.txt": "data/a.jpg"},
    },
    "RSOD": {
        "patterns": [
            "{name}/JPEGImages/{name}.jpg",
            "{name}/Annotation/xml/{name}.xml",
            "{name}/Annotation/labels/{name}.txt",
        ]
    },
    "YOLO with a stray XML file": {
        "patterns": ["images/{name}.jpg", "labels/{name}.txt"],
        "files": {"classes.txt": NAMES, "old/a.xml": voc_xml([("ship", 1, 1, 5, 5)])},
    },
    "VOC with masks": {
        "patterns": [
            "JPEGImages/{name}.jpg",
            "SegmentationClass/{name}.png",
            "Annotations/{name}.xml",
        ]
    },
}


@pytest.mark.parametrize("name", WITH_SPLITS | WITHOUT_SPLITS)
def test_it_opens_as_downloaded(tmp_path, name):
    layout = dict((WITH_SPLITS | WITHOUT_SPLITS)[name])
    dataset = open_dataset(lay_out(tmp_path, *layout.pop("patterns"), **layout))
    assert dataset.classes == CLASSES
    assert contents(dataset) == (SCENES if name in WITH_SPLITS else {"all": EVERY_IMAGE})


def test_a_json_file_finds_the_images_beside_its_folder(tmp_path):
    lay_out(tmp_path, "VOC_Format/JPEGImages/{name}.jpg", "COCO_Format/ships_{split}_level_0.json")
    assert contents(open_dataset(tmp_path / "COCO_Format")) == SCENES


LABELS = {"voc": "labels/{name}.xml", "yolo": "labels/{name}.txt", "coco": "{split}.json"}


@pytest.mark.parametrize("kind", LABELS)
def test_two_candidates_are_an_error(tmp_path, kind):
    lay_out(tmp_path, "north/{name}.jpg", "far/south/{name}.jpg", LABELS[kind])
    with pytest.raises(UserError, match=r"south/a\.jpg and .*north/a\.jpg have one name"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("kind", LABELS)
def test_a_file_that_is_there_is_not_called_missing(tmp_path, kind):
    (lay_out(tmp_path, "images/{name}.jpg", LABELS[kind]) / "images/b.jpg").rename(
        tmp_path / "images/b.heic"
    )
    with pytest.raises(UserError, match=r"b\.heic is no kind of image that we read"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("suffix", ["xml", "txt"])
def test_labels_never_take_another_surveys_picture_of_the_same_name(tmp_path, suffix):
    for survey in ("north", "south"):
        lay_out(tmp_path / survey, "images/{name}.jpg", f"labels/{{name}}.{suffix}")
    assert len(open_dataset(tmp_path).splits["all"]) == 8
    (tmp_path / "north/images/b.jpg").unlink()
    (tmp_path / f"south/labels/b.{suffix}").unlink()
    with pytest.raises(UserError, match=r"north/labels/b.*missing from its folder"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    "entries",
    [
        "val: images/val\ntest: ../other_survey/images",
        "val: other_survey/test",
        "val: ../other_survey/images/val",
        "val: /mnt/other_survey/images",
        "val: other_survey/val/images",
    ],
)
def test_a_missing_split_never_becomes_another_folder(tmp_path, entries):
    write(write_yolo(tmp_path / "data") / "data.yaml", f"train: images/train\n{entries}\nnc: 2")
    with pytest.raises(UserError, match=r"other_survey.*does not exist"):
        open_dataset(tmp_path / "data")


def test_a_data_set_that_moved_as_a_whole_is_found_and_that_is_said(tmp_path):
    entries = "train: ../old/images/train\nval: ../old/images/val\ntest: ../old/images/test"
    write(write_yolo(tmp_path) / "data.yaml", f"{entries}\nnames: [boat, ship]")
    dataset = open_dataset(tmp_path)
    assert contents(dataset) == SCENES
    assert all("does not exist" in note for note in dataset.report.notes)
    assert len(dataset.report.notes) == 3


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("DOTA", "labelTxt/a.txt", "imagesource:GoogleEarth\ngsd:0.1\n1 2 9 2 9 8 1 8 ship 0"),
        ("DOTA", "labelTxt/a.txt", "1.0 2.0 9.0 2.0 9.0 8.0 1.0 8.0 small-vehicle 0\r\n"),
        ("HRSC2016", "Annotations/a.xml", "<HRSC_Image><Img_ID>1</Img_ID></HRSC_Image>"),
        ("VisDrone", "annotations/a.txt", "684,8,273,116,1,4,0,0"),
        ("NWPU VHR-10", "ground truth/a.txt", "(563,478),(630,573),1"),
        ("LabelMe", "images/a.json", '{"shapes": [], "imagePath": "a.jpg"}'),
        ("CVAT XML", "annotations.xml", "<annotations>\n<version>1.1</version></annotations>"),
    ],
)
def test_a_format_that_we_do_not_read_is_named(tmp_path, name, file, content):
    lay_out(tmp_path, "images/{name}.jpg", files={file: content})
    with pytest.raises(UserError, match=f"in the {name} format, which we do not read"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "images", "labels", "row"),
    [
        ("DOTA", ["images"], ["labelTxt-v1.0", "labelTxt-v1.5"], "1 2 9 2 9 8 1 8 ship 0"),
        ("NWPU VHR-10", ["positive image set", "negative image set"], ["truth"], "(5,4),(6,5),1"),
    ],
)
def test_a_format_is_named_though_its_download_repeats_names(tmp_path, name, images, labels, row):
    files = {f"{folder}/a.txt": row for folder in labels}
    lay_out(tmp_path, *(f"{folder}/{{name}}.jpg" for folder in images), files=files)
    with pytest.raises(UserError, match=f"in the {name} format"):
        open_dataset(tmp_path)


def test_an_export_without_its_images_says_so(tmp_path):
    with pytest.raises(UserError, match=r"a\.txt: no image under .* is called a"):
        open_dataset(lay_out(tmp_path, "labels/{name}.txt"))


@pytest.mark.skipif(not CASES.exists(), reason="needs the shared cases")
def test_the_cases_from_real_tools(tmp_path):
    for name, expected in json.loads((CASES / "expected.json").read_text("utf-8")).items():
        if error := run("inspect", CASES / name, "--coco", tmp_path / name):
            assert re.search(expected["refusal"], error), name
            continue
        boxes = {
            path.stem: [
                [x, y, x + width, y + height]
                for one in json.loads(path.read_text())["annotations"]
                for x, y, width, height in [one["bbox"]] * (not one["iscrowd"])
            ]
            for path in (tmp_path / name).iterdir()
        }
        total = sum(map(len, boxes.values()))
        assert boxes == expected.get("boxes") or total == expected.get("total"), name
