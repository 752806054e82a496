from pathlib import Path

import numpy as np
import pytest

from detectors.data.record import Kind, Sample
from detectors.inference.predictor import Detections
from detectors.scoring.precision import score

A, B, FAR = [0, 0, 10, 10], [20, 0, 60, 40], [80, 80, 90, 90]


def scored(boxes, detections, kinds=None, classes=("a",)):
    labels = np.zeros(len(boxes), int)
    kinds = labels if kinds is None else np.array(kinds)
    sample = Sample(Path(), 100, 100, np.array(boxes, np.float32), labels, kinds)
    confidence = np.linspace(0.9, 0.5, len(detections))
    found = Detections(np.reshape(detections, (-1, 4)), confidence, np.zeros(len(detections), int))
    return score([sample], [found], classes)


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
