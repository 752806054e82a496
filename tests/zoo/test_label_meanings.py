"""Whatever changes a box's meaning is applied and counted. The ship is at 40, 36, 60, 44."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detectors import read_image
from detectors.data.labels.annotations import Annotation
from detectors.data.record import Kind
from detectors.data.sources import open_dataset
from detectors.errors import UserError
from tests.zoo.support import (
    WRITERS,
    coloured_box,
    contents,
    edit_json,
    run,
    voc_xml,
    write,
    write_coco,
    write_voc,
    write_yolo,
)

SHIP, UPRIGHT_SHIP = [40, 36, 60, 44], [46, 30, 54, 50]
ONE_SHIP = {"train": {"a": [("ship", *SHIP)]}}
BNDBOX = "<bndbox><xmin>40</xmin><ymin>36</ymin><xmax>60</xmax><ymax>44</ymax></bndbox>"
JSON = "annotations/instances_train2017.json"


def assert_read(root, box, repair, kind=Kind.ORDINARY):
    dataset = open_dataset(root)
    (one,) = dataset.splits["train"]
    assert (one.boxes.tolist()[0], one.kinds[0]) == (box, kind)
    counted = list(dataset.report.counts())
    assert [repair in what for what in counted] == ([True] if repair else []), counted


@pytest.mark.parametrize(
    ("row", "config", "repair"),
    [
        ("0 .5 .5 .2 .1 .42 .5 2 .58 .5 0", "kpt_shape: [2, 3]", "keypoints"),
        ("0 .5 .5 .2 .1 .42 .5 .58 .5", "kpt_shape: [2, 2]", "keypoints"),
        ("0 .5 .5 .2 .1 .42 .5 .9 .58 .5 .8 .7", "kpt_shape: [2, 3]", "keypoints"),
        ("0 .5 .5 .2 .1 .42 .5 2 .58 .5 1", "", "keypoints"),
        ("0 .5 .5 .2 .1 .42 .5 1.0", "", "keypoints"),
        ("0 .5 .5 .2 .1 .9", "", "scores"),
        ("0 .5 .5 .2 .1 .9 1", "", "scores"),
        ("0 .5 .5 .2 .1 .9 417", "", "scores"),
        ("0 .5 .5 .2 .1 1 .9", "", "scores"),
        ("0 .5 .5 .2 .1 2\n0 .1 .1 .1 .1 0\n0 .2 .2 .1 .1 1\n0 .3 .3 .1 .1", "", "track ids"),
        ("0 .4 .5 .5 .45 .6 .5 .5 .55", "", "oriented"),
        ("0 .4 .45 .6 .45 .5 .55", "", "polygons"),
        ("0 .5 .5 .2 .1\n0 0.50 0.50 0.20 0.10", "", "repeated"),
        ("0 0,5 0,5 0,2 0,1", "", None),
        ("0;0,5;0,5;0,2;1,0E-1", "", None),
        ("0,0.5,0.5,0.2,0.1", "", None),
        ("0, 0.5, 0.5, 0.2, 0.1,", "", None),
    ],
)
def test_yolo_rows(tmp_path, row, config, repair):
    write(write_yolo(tmp_path, ONE_SHIP) / "labels/train/a.txt", row)
    write(tmp_path / "data.yaml", f"train: images/train\nnames: [ship]\n{config}")
    assert_read(tmp_path, SHIP, repair)


def test_a_polygon_with_a_corner_on_the_edge_is_no_tracked_box(tmp_path):
    rows = "1 .4 .45 .6 .45 .5 1\n1 .1 .1 .2 .1 .2 .2"
    write(write_yolo(tmp_path, ONE_SHIP) / "labels/train/a.txt", rows)
    assert contents(open_dataset(tmp_path))["train"]["a"][0] == ("ship", 40, 36, 60, 80)


def test_a_row_that_disagrees_with_kpt_shape_is_refused(tmp_path):
    write(write_yolo(tmp_path, ONE_SHIP) / "labels/train/a.txt", "0 .5 .5 .2 .1 .4 .5 .6 .5")
    write(tmp_path / "data.yaml", "train: images/train\nnames: [ship]\nkpt_shape: [17, 3]")
    with pytest.raises(UserError, match="51 for the keypoints, found 8"):
        open_dataset(tmp_path)


def test_nc_without_names_numbers_the_classes(tmp_path):
    write(write_yolo(tmp_path, ONE_SHIP) / "data.yaml", "train: images/train\nnc: 3")
    dataset = open_dataset(tmp_path)
    assert (dataset.classes, dataset.splits["train"][0].labels.tolist()) == (["0", "1", "2"], [1])
    assert "go by their numbers" in dataset.report.notes[0]


@pytest.mark.parametrize(
    ("change", "box", "repair", "kind"),
    [
        ({"attributes": {"rotation": 90.0}}, UPRIGHT_SHIP, "rotated", Kind.ORDINARY),
        ({"rotation": "-270"}, UPRIGHT_SHIP, "rotated", Kind.ORDINARY),
        (
            {"attributes": {"rotation": 0, "occluded": False}, "ignore": 0},
            SHIP,
            None,
            Kind.ORDINARY,
        ),
        ({"ignore": True}, SHIP, "ignore", Kind.CROWD),
        ({"attributes": {"Ignore": "true"}}, SHIP, "ignore", Kind.CROWD),
        ({"score": 0.4}, SHIP, "scores", Kind.ORDINARY),
        ({"theta": 0.4}, SHIP, "theta", Kind.ORDINARY),
        (
            {"bbox": [], "segmentation": [[40, 40, 50, 36, 50, 44], [55, 40, 60, 40, 60, 41]]},
            SHIP,
            "polygons",
            Kind.ORDINARY,
        ),
    ],
)
def test_coco_attributes(tmp_path, change, box, repair, kind):
    write_coco(tmp_path, {"train": {"a": [("ship", *SHIP), ("boat", 1, 1, 9, 9)]}})
    edit_json(tmp_path / JSON, lambda content: content["annotations"][0].update(change))
    assert_read(tmp_path, box, repair, kind)


@pytest.mark.parametrize(
    ("item", "box", "repair"),
    [
        (f"<objects><object><name>s</name>{BNDBOX}</object></objects>", SHIP, "wrapper"),
        (f"<Object><Name>s</Name>{BNDBOX.upper()}</Object><!-- note -->", SHIP, "capitals"),
        (f"<object><name>s</name>{BNDBOX.replace('0<', '0,0<')}</object>", SHIP, None),
        (f"<object><name>s</name>{BNDBOX}</object>" * 2, SHIP, "repeated"),
        (
            f"<object><deleted>1</deleted></object><object><name>s</name>{BNDBOX}</object>",
            SHIP,
            "deleted",
        ),
        (
            f"<object><name>s</name>{BNDBOX}<attributes>a=b, rotation=90.0</attributes></object>",
            UPRIGHT_SHIP,
            "rotated",
        ),
        (
            "<object><name>s</name><segm><point-1>40,36</point-1><point-2>60,44</point-2></segm></object>",
            SHIP,
            "polygons",
        ),
        (
            f"<object><name>s</name><part>{BNDBOX.replace('4', '1')}</part>{BNDBOX}</object>",
            SHIP,
            "parts",
        ),
        (
            f"<object><name>s</name>{BNDBOX}<attributes><attribute><name>rotation</name>"
            "<value>90.0</value></attribute></attributes></object>",
            UPRIGHT_SHIP,
            "rotated",
        ),
        (
            "<object><name>s</name><robndbox><cx>50</cx><cy>40</cy><w>20</w><h>8</h>"
            "<angle>1.570796</angle></robndbox></object>",
            UPRIGHT_SHIP,
            "rotated",
        ),
        (
            "<object><name>s</name><angle>20</angle><robndbox><x_left_top>40</x_left_top><y_left_top>44"
            "</y_left_top><x_right_top>60</x_right_top><y_right_top>36</y_right_top></robndbox></object>",
            SHIP,
            "oriented",
        ),
        (
            "<object><possibleresult><name>s</name></possibleresult><points><point>40.0,40.0"
            "</point><point>60,36</point><point>50,44</point></points></object>",
            SHIP,
            "oriented",
        ),
    ],
)
def test_voc_objects(tmp_path, item, box, repair):
    write(write_voc(tmp_path, ONE_SHIP) / "Annotations/a.xml", f"<annotation>{item}</annotation>")
    assert_read(tmp_path, box, repair)


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("GB2312", "货船"),
        ("GBK", "貨船"),
        ("Shift_JIS", "貨物船"),
        ("UTF-16", "船"),
        ("ISO-8859-1", "é"),
    ],
)
def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path, encoding, name):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc_xml([(name, *SHIP)])
    write(write_voc(tmp_path, ONE_SHIP) / "Annotations/a.xml", text.encode(encoding))
    assert open_dataset(tmp_path).classes == [name]


@given(st.floats(-7, 7), st.floats(1, 50), st.floats(1, 50))
def test_the_box_around_a_rotated_one_touches_its_corners(angle, width, height):
    turned = np.exp(1j * angle) * np.array(
        [complex(x, y) for x in (-width, width) for y in (-height, height)]
    )
    expected = [turned.real.min(), turned.imag.min(), turned.real.max(), turned.imag.max()]
    found = Annotation(None, None).around_rotated((-width, -height, width, height), angle)
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["voc", "coco"])
def test_fractions_in_a_format_of_pixels_are_refused(tmp_path, kind):
    with pytest.raises(UserError, match="in pixels, but these are fractions"):
        open_dataset(WRITERS[kind](tmp_path, {"train": {"a": [("ship", 0.4, 0.4, 0.6, 0.6)]}}))


def add_turned(root, name, orientation, stored_box, labelled, declared, suffix=".png"):
    """A stored picture of 100 x 80 with a red box, and a label on the "stored" or "upright" one."""
    pixels, exif = np.zeros((80, 100, 3), np.uint8), Image.Exif()
    pixels[stored_box[1] : stored_box[3], stored_box[0] : stored_box[2], 0] = 255
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(path := root / f"{name}{suffix}", exif=exif)
    box = stored_box if labelled == "stored" else coloured_box(read_image(path), 0)
    write(root / f"{name}.xml", voc_xml([("ship", *box)], declared))


def boxes_lie_on_red(root):
    dataset = open_dataset(root)
    for one in dataset.splits["all"]:
        assert one.boxes.tolist() == [coloured_box(read_image(one.path), 0)]
    return " ".join(dataset.report.lines())


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_where_boxes_fit_either_way_the_declared_size_decides_and_is_named(
    tmp_path, orientation, suffix
):
    add_turned(tmp_path, "a", orientation, (24, 8, 64, 24), "stored", (100, 80), suffix)
    add_turned(tmp_path, "b", orientation, (24, 8, 64, 24), "upright", (80, 100), suffix)
    assert "1 EXIF-turned images whose boxes fit either way" in boxes_lie_on_red(tmp_path)


@pytest.mark.parametrize("declared", [(100, 80), (0, 0)])
@pytest.mark.parametrize("labelled", ["stored", "upright"])
def test_boxes_that_fit_one_way_decide_for_the_whole_data_set(tmp_path, labelled, declared):
    add_turned(tmp_path, "telling", 6, (70, 8, 96, 24), labelled, declared)
    for orientation in range(2, 9):
        sizes = declared if orientation > 4 else (100, 80)
        add_turned(tmp_path, f"silent{orientation}", orientation, (24, 8, 64, 24), labelled, sizes)
    assert "either way" not in boxes_lie_on_red(tmp_path)


def test_a_box_that_overshoots_a_declared_upright_picture_is_not_turned(tmp_path):
    add_turned(tmp_path, "a", 6, (0, 0, 9, 9), "upright", (80, 100))
    write(tmp_path / "a.xml", voc_xml([("ship", 60, 10, 88, 20)], (80, 100)))
    assert open_dataset(tmp_path).splits["all"][0].boxes.tolist() == [[60, 10, 80, 20]]


def test_the_coco_export_holds_what_was_read_and_reads_back(tmp_path):
    root, out = write_voc(tmp_path / "voc"), tmp_path / "coco"
    write(root / "Annotations/b.xml", voc_xml([("ship", *SHIP)], extra="<difficult>1</difficult>"))
    for _ in range(2):
        assert run("inspect", root, "--coco", out) is None
    content = json.loads((out / "train.json").read_text())
    assert content["categories"] == [{"id": 1, "name": "boat"}, {"id": 2, "name": "ship"}]
    assert content["images"][1] == {
        "id": 2,
        "file_name": "../voc/JPEGImages/b.jpg",
        "width": 100,
        "height": 80,
    }
    last = content["annotations"][-1]
    assert [last[key] for key in ("image_id", "bbox", "area", "iscrowd")] == [
        2,
        [40, 36, 20, 8],
        160,
        1,
    ]
    assert open_dataset(out).fingerprint() == open_dataset(root).fingerprint()
    write(out / "val.json", "{}")
    assert "val.json exists and is not from inspect" in run("inspect", root, "--coco", out)
    assert (out / "val.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("item", "changed"),
    [
        ("<object><deleted>1</deleted></object>", True),
        (f"<object><name>s</name>{BNDBOX}</object>", True),
        (f"<object><name>s</name>{BNDBOX.replace('60', '600')}</object>", False),
    ],
    ids=["deleted", "repeated", "clipped"],
)
def test_the_report_knows_which_repairs_the_release_did_not_make(tmp_path, item, changed):
    xml = f"<annotation><object><name>s</name>{BNDBOX}</object>{item}</annotation>"
    write(write_voc(tmp_path, ONE_SHIP) / "Annotations/a.xml", xml)
    report = open_dataset(tmp_path).report
    assert (len(report.counts()), report.changed_since_release()) == (1, changed)


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        (r"(?s)<object>.*</object>", r"<objects>\g<0></objects>", True),
        ("object>", "Object>", True),
        ("</name>", "</name><Difficult>1</Difficult>", True),
        ("</name>", "</name><difficult>yes</difficult>", True),
        ("</name>", "</name><difficult>1</difficult>", False),
        ('"bbox"', '"difficult": 1, "bbox"', True),
        ('"bbox"', '"attributes": {"iscrowd": true}, "bbox"', True),
        ('"bbox"', '"iscrowd": 1, "bbox"', False),
    ],
)
def test_so_it_does_for_objects_and_marks_that_the_release_passed_over(tmp_path, old, new, changed):
    write_, file = (write_coco, "*/*train*.json") if '"' in old else (write_voc, "*/b.xml")
    (path,) = write_(tmp_path).glob(file)
    path.write_text(re.sub(old, new, path.read_text(), count=1 if '"' in old else 0))
    assert open_dataset(tmp_path).report.changed_since_release() == changed
