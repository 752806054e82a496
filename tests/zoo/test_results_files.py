"""eval on the COCO results of other tools."""

import json

import numpy as np
import pytest

from detectors import UserError, evaluate
from tests.zoo.support import coco_json, run, save_image, write, write_yolo

BOAT, SHIP = ("boat", 10, 20, 50, 40), ("ship", 60, 10, 90, 70)
# In the order of their names, so that ids from 1 and numeric stems both fit, and disagree.
IMAGES = {"002": [BOAT], "01": [("boat", 0, 50, 30, 75)], "3": [SHIP]}


def perfect(ids, boat, ship, more=lambda stem, name: {}):
    return [
        {"image_id": image, "category_id": {"boat": boat, "ship": ship}[name], "score": 0.9}
        | {"bbox": [x1, y1, x2 - x1, y2 - y1], **more(stem, name)}
        for image, (stem, boxes) in zip(ids, IMAGES.items(), strict=True)
        for name, x1, y1, x2, y2 in boxes
    ]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_yolo(tmp_path_factory.mktemp("data"), {"train": {"a": [SHIP]}, "val": IMAGES})


def scored(content, data, folder, **flags):
    write(folder / "results.json", json.dumps(content))
    return evaluate(folder / "results.json", data, **flags)


WRITERS = {
    "Ultralytics": perfect([2, 1, 3], 1, 2, lambda stem, _: {"file_name": f"{stem}.jpg"}),
    "an older Ultralytics": perfect(IMAGES, 0, 1),
    "stems as text": perfect(IMAGES, "1", 2.0),
    "Windows paths": perfect([rf"C:\val\{stem}.jpg" for stem in IMAGES], 1, 2),
    "SAHI": perfect(IMAGES, 8, 5, lambda _, name: {"category_name": name}),
    "predict": [
        {"image": f"{stem}.jpg", "label": name, "score": 0.5, "box": box}
        for stem, ((name, *box),) in IMAGES.items()
    ],
    "a whole file": coco_json(IMAGES, ["ship", "boat"]) | {"annotations": perfect(range(3), 2, 1)},
}


@pytest.mark.parametrize("writer", WRITERS)
def test_ids_are_read_as_their_writer_meant_them(data, tmp_path, writer):
    assert scored(WRITERS[writer], data, tmp_path).overall["ap"] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (perfect([2, 1, 3], 1, 2), 'as file names, or as the ids of inspect.*"file_name"'),
        (perfect(IMAGES, 0, 1)[2:], 'from 1, which is boat, or as counted from 0.*"category_name"'),
        (perfect(["val/01.jpg", "train/01.jpg", "3.jpg"], 1, 2), "'val/01.jpg' is not exactly"),
    ],
)
def test_ids_that_could_mean_two_things_are_refused(data, tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        scored(content, data, tmp_path)


def test_the_ids_of_inspect_count_where_no_name_fits(tmp_path):
    data = write_yolo(tmp_path / "data", {"val": dict(zip("abc", IMAGES.values(), strict=True))})
    result = scored(perfect([1, 2, 3], 1, 2)[1:], data, tmp_path)
    assert result.per_class["ship"]["ap"] == 1
    assert result.notes[-1] == "It has no detections for 1 of the 3 images."


def test_coco_datas_own_ids_count_though_another_reading_would_score_higher(tmp_path):
    images = {"1": [BOAT], "0": [SHIP]}  # Their ids are 0 and 1.
    for stem in images:
        save_image(tmp_path / f"data/{stem}.jpg")
    write(tmp_path / "data/labels.json", json.dumps(coco_json(images)))
    by_stem = perfect([1, 9, 0], 1, 2)[::2]
    assert scored(by_stem, tmp_path / "data", tmp_path).overall["ap"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_the_scores_are_those_of_pycocotools(tmp_path, seed):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    random, results = np.random.default_rng(seed), []
    truth = {"categories": [{"id": 7, "name": "a"}, {"id": 2, "name": "b"}], "annotations": []}
    truth["images"] = [{"id": 12 - k, "file_name": f"{k}.jpg"} for k in range(6)]
    for image in truth["images"]:
        save_image(tmp_path / "data" / image["file_name"])
        for box in random.integers(8, 40, (4, 4)):
            ids = {"image_id": image["id"], "category_id": int(random.choice([7, 2]))}
            facts = {"id": len(results) + 1, "iscrowd": int(random.random() < 0.1)}
            truth["annotations"].append(
                ids | facts | {"bbox": box.tolist(), "area": int(box[2:].prod())}
            )
            for moved in box + random.uniform(-4, 4, (3, 4)):  # Few scores, so that many tie.
                results.append(ids | {"bbox": moved.tolist(), "score": round(random.random(), 1)})
    write(labels := tmp_path / "data/labels.json", json.dumps(truth))
    ours = scored(results, labels, tmp_path).overall
    index = coco.COCO(labels)
    theirs = cocoeval.COCOeval(index, index.loadRes(results), "bbox")
    for step in (theirs.evaluate, theirs.accumulate, theirs.summarize):
        step()
    figures = [ours[key] for key in ("ap", "ap50", "ap75", "ap_small", "ar")]
    assert figures == pytest.approx(theirs.stats[[0, 1, 2, 3, 8]], abs=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": "a"}, "image 'a' is not exactly one of the 3 images.*--split"),
        ({"category_id": 3}, "category '3' is not exactly one of the 2 classes"),
        ({"bbox": [1, 2, 3]}, "detection 1: bbox must be"),
        ({"bbox": [9, 9, -3, 4]}, "detection 1: bbox must be"),
        ({"bbox": [0.1, 0.1, 0.5, 0.5]}, "these are fractions"),
        ({"score": float("nan")}, "detection 1: expected a number"),
    ],
)
def test_a_bad_detection_is_named(data, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        scored([WRITERS["stems as text"][2] | change], data, tmp_path)


def test_labels_are_no_results_and_no_detections_score_zero(data, tmp_path):
    with pytest.raises(UserError, match="there is no 'score'"):
        scored(coco_json(IMAGES), data, tmp_path)
    assert scored([], data, tmp_path).overall["ap"] == 0
    assert run("eval", tmp_path / "results.json", data, "--out", tmp_path / "plots") is None
    names = {path.name for path in (tmp_path / "plots").iterdir()}
    assert names == {"precision-recall.png", "confusion.png", "mistakes.png"}
    assert "need weights" in run("eval", tmp_path / "results.json", data, "--tile=64")
