import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detectors.data.record import Kind
from detectors.inference.predictor import Detections
from detectors.scoring.precision import score
from tests.zoo.support import sample

A, B, FAR = [0, 0, 10, 10], [20, 0, 60, 40], [80, 80, 90, 90]


def scored(boxes, detections, kinds=None, classes=("a",), areas=None):
    truth = sample(Path(), (100, 100), boxes, [0] * len(boxes), kinds, areas)
    confidence = np.linspace(0.9, 0.5, len(detections))
    found = Detections(np.reshape(detections, (-1, 4)), confidence, np.zeros(len(detections), int))
    return score([truth], [found], classes)


@pytest.mark.parametrize("count", [1, 300])
def test_the_truth_scores_one_however_many_boxes(count):
    boxes = [[12 * i, 0, 12 * i + 10, 10] for i in range(count)]
    overall = scored(boxes, boxes).overall
    assert [overall[key] for key in ("ap", "ap50", "ar", "f1")] == [1, 1, 1, 1]


def test_a_ranking_worked_by_hand():
    # Hit, miss, hit: precision is 1 at 51 of the 101 recalls, and 2/3 at the others.
    overall = scored([A, B], [A, FAR, B]).overall
    assert overall["ap"] == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert [overall[key] for key in ("precision", "recall", "f1")] == [2 / 3, 1, 0.8]
    assert (overall["score_threshold"], overall["ap_large"]) == (0.5, None)


def test_an_iou_of_072_passes_half_the_thresholds():
    overall = scored([A], [[0, 0, 10, 7.2]]).overall
    assert (overall["ap"], overall["ap50"], overall["ap75"]) == (0.5, 1, 0)


def test_no_detections_score_zero_and_a_class_without_boxes_is_left_out():
    assert scored([A], []).overall["ap"] == scored([A], []).overall["f1"] == 0
    scores = scored([A], [A], classes=("a", "unused"))
    assert (scores.overall["ap"], scores.classes["unused"]["ap"]) == (1, None)


@pytest.mark.parametrize("kind", [Kind.DIFFICULT, Kind.CROWD])
def test_an_ignored_box_is_neither_missed_nor_wrongly_found(kind):
    assert scored([A, B], [A], [0, kind]).overall["ap"] == 1
    assert scored([A, B], [B, A], [0, kind]).overall["ap"] == 1


def test_only_a_crowd_excuses_small_boxes_inside_it():
    inside = [22, 2, 30, 10]
    assert scored([A, B], [inside, A], [0, Kind.CROWD]).overall["ap"] == 1
    assert scored([A, B], [inside, A], [0, Kind.DIFFICULT]).overall["ap"] == 0.5


def test_size_classes_go_by_the_annotations_area():
    # A thin ship across a 40 x 40 box is small, although its box is medium.
    overall = scored([B], [B], areas=[200]).overall
    assert (overall["ap_small"], overall["ap_medium"]) == (1, None)


def random_scenes(random, images, classes, detections):
    """On a coarse grid, so that scores, overlaps and thresholds tie."""
    samples, found = [], []
    for _ in range(images):
        count = random.integers(1, 9)
        boxes = np.cumsum(random.integers(1, 15, (count, 2, 2)) * [[2], [8]], 1).reshape(-1, 4)
        labels, areas = random.integers(classes, size=count), random.integers(1, 110, count) ** 2
        kinds = random.choice([Kind.ORDINARY, Kind.CROWD], count, p=[0.8, 0.2])
        samples.append(sample(Path(), (200, 200), boxes, labels, kinds, areas))
        near = random.integers(count, size=random.integers(detections))
        moved = boxes[near] + 2 * random.integers(-2, 2, (len(near), 4))
        wrong = random.integers(classes, size=len(near))
        guessed = np.where(random.random(len(near)) < 0.7, labels[near], wrong)
        found.append(Detections(moved, random.integers(1, 30, len(near)) / 30, guessed))
    return samples, found


@given(seed=st.integers(0, 10_000), classes=st.integers(1, 3), most=st.sampled_from([3, 20, 200]))
def test_the_figures_are_those_of_pycocotools(seed, classes, most):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    samples, found = random_scenes(np.random.default_rng(seed), 3, classes, most)

    def index(rows):
        made = coco.COCO()
        made.dataset = {
            "images": [{"id": image} for image in range(len(samples))],
            "categories": [{"id": label} for label in range(classes)],
            "annotations": [
                {
                    "id": number,
                    "image_id": image,
                    "category_id": label,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                }
                | more
                for number, (image, (x1, y1, x2, y2), label, more) in enumerate(rows, 1)
            ],
        }
        made.createIndex()
        return made

    truth = index(
        (image, box, label, {"area": area, "iscrowd": int(kind == Kind.CROWD)})
        for image, one in enumerate(samples)
        for box, label, area, kind in zip(
            one.boxes.tolist(), one.labels, one.areas, one.kinds, strict=True
        )
    )
    detections = index(
        (image, box.tolist(), label, {"score": confidence})
        for image, one in enumerate(found)
        for box, confidence, label in zip(*one, strict=True)
    )
    theirs = cocoeval.COCOeval(truth, detections, "bbox")
    for step in (theirs.evaluate, theirs.accumulate, theirs.summarize):
        step()
    ours = score(samples, found, list("abc"[:classes])).overall
    keys = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "ar")
    figures = [-1 if ours[key] is None else ours[key] for key in keys]
    assert figures == pytest.approx([*theirs.stats[:6], theirs.stats[8]], abs=1e-9)


def test_memory_grows_with_the_boxes_and_not_with_images_times_classes():
    samples, found = random_scenes(np.random.default_rng(0), 300, 1000, 10)
    tracemalloc.start()
    score(samples, found, list(map(str, range(1000))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6  # An empty list for each image and class would take 17 MB.
