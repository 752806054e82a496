import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st

from benchmarks.scenes import make_scene
from fracconv import backend, dynamic_k_assign, reference
from tests.assign import oracle
from tests.support import DTYPES

RULES = ["yolox", "mmdet", "rtmdet"]
# Synthetic scenes, and what the unmodified originals made of them in float32 on a CPU: YOLOX's
# get_assignments at commit 6ddff48, and MMDetection 3.3.0's SimOTAAssigner and
# DynamicSoftLabelAssigner. Keys are rule.case.argument. No case has a near-tie.
VECTORS = Path(__file__).with_name("originals.npz")
VECTOR_CASES = [
    "one_class",
    "many_classes",
    "crowded",
    "tiny",
    "off_image",
    "on_boundary",
    "branches",
]


def check(scene, **options):
    rounding = 1e-12 if scene.pred_boxes.dtype == torch.float64 else 1e-6
    expected_index, expected_iou = oracle.dynamic_k(*scene, **options, rounding=rounding)
    gt_index, iou = dynamic_k_assign(*scene, **options)
    assert torch.equal(gt_index.cpu(), expected_index)
    assert iou.dtype == torch.promote_types(scene.pred_boxes.dtype, torch.float32)
    torch.testing.assert_close(iou.cpu().double(), expected_iou, rtol=0, atol=1e-6)
    if backend(iou.device) == "reference":  # That was the fallback, which must be the definition.
        torch.testing.assert_close(reference.dynamic_k_assign(*scene, **options), (gt_index, iou))
    return gt_index


def row_of_cells(device, boxes, logits, truth, **options):
    """One class, and a prediction at x = 4, 12, 20, ... with y = 4 and stride 8."""
    points = [[4 + 8 * cell, 4] for cell in range(len(boxes))]
    tensors = [boxes], [[[logit] for logit in logits]], points, [8] * len(boxes), [truth]
    boxes, logits, points, strides, truth = (
        torch.tensor(t, dtype=torch.float32, device=device) for t in tensors
    )
    labels = torch.zeros(truth.shape[:2], dtype=torch.int64, device=device)
    gt_index, iou = dynamic_k_assign(boxes, logits, None, points, strides, truth, labels, **options)
    return gt_index[0].tolist(), iou[0].tolist()


def test_a_case_worked_by_hand(device):
    # Cells 0 to 2 are within 12 of the centre, 12. Their IoUs sum to 2.25, so the best two win.
    boxes = [[0, 0, 12, 8], [0, 0, 24, 8], [6, 0, 24, 8], [0, 0, 24, 8]]
    assert row_of_cells(device, boxes, [0] * 4, [[0, 0, 24, 8]]) == (
        [-1, 0, 0, -1],
        [0, 1, 0.75, 0],
    )


@pytest.mark.parametrize("rule", RULES)
def test_ties_go_to_the_lower_index_and_the_lower_row(device, rule):
    # The two cells are equally far from the centre of two equal boxes.
    gt_index, _ = row_of_cells(device, [[0, 0, 8, 8]] * 2, [0, 0], [[0, 0, 16, 8]] * 2, rule=rule)
    assert gt_index == [0, -1]


@pytest.mark.parametrize("keep_fraction", [1.0, 0.5])
@pytest.mark.parametrize("rule", RULES)
def test_copies_of_one_prediction_tie_by_index(device, backend_name, rule, keep_fraction):
    # Each image has its own prediction, repeated so that the copies fill some vectors and leave
    # one part full. Where those took different code, about one image in ten went wrong.
    images = 4 if "emulated" in backend_name else 60
    for copies, classes in [(20, 3), (37, 21)]:
        truth = torch.tensor([0.0, 0, 32, 32]).expand(images, 1, 4)
        boxes = (truth + 4 * torch.randn(images, 1, 4)).repeat(1, copies, 1)
        logits = torch.randn(images, 1, 1 + classes).repeat(1, copies, 1)
        grid = torch.full((copies, 2), 15.0), torch.full((copies,), 8.0)
        scene = boxes, logits[..., 1:], logits[..., 0], *grid, truth, torch.full((images, 1), 1)
        scene = [tensor.to(device) for tensor in scene]
        taken = dynamic_k_assign(*scene, rule=rule, keep_fraction=keep_fraction).gt_index >= 0
        assert taken[:, 0].all()
        assert (taken[:, :-1] >= taken[:, 1:]).all()


@pytest.mark.parametrize("rule", RULES)
def test_copies_of_one_box_tie_by_row(device, backend_name, rule):
    scene = make_scene(2 if "emulated" in backend_name else 30, 1, 3, (64, 64), device=device)
    copies = scene.gt_boxes.repeat(1, 37, 1), scene.gt_labels.repeat(1, 37)
    assert dynamic_k_assign(*scene[:5], *copies, rule=rule).gt_index.max() == 0


def test_the_prefilter_keeps_the_confident_and_rescues_a_box_that_loses_all(device):
    # Of ten cells, 1 and 2 stay (the tie with 3 goes to the lower index). The second box has only
    # cells 7 to 9, so they come back. Perfect boxes make k the number of a box's members.
    first, second = [8, 0, 32, 8], [56, 0, 80, 8]
    logits = [0, 5, 3, 3, 0, 0, 0, 0, 0, 0]
    gt_index, _ = row_of_cells(
        device, [first] * 5 + [second] * 5, logits, [first, second], keep_fraction=0.2
    )
    assert gt_index == [-1, 0, 0, -1, -1, -1, -1, 1, 1, 1]


@pytest.mark.parametrize("case", VECTOR_CASES)
@pytest.mark.parametrize("rule", RULES)
def test_the_original_implementations_exactly(device, rule, case):
    with np.load(VECTORS) as archive:
        prefix = f"{rule}.{case}."
        saved = {
            key.removeprefix(prefix): torch.tensor(archive[key], device=device)
            for key in archive
            if key.startswith(prefix)
        }
    expected_index, expected_iou = saved.pop("gt_index"), saved.pop("iou")
    top_m = int(saved.pop("top_m")) if "top_m" in saved else None
    gt_index, iou = dynamic_k_assign(**{"obj_logits": None, **saved}, rule=rule, top_m=top_m)
    assert torch.equal(gt_index, expected_index)
    torch.testing.assert_close(iou, expected_iou, rtol=0, atol=1e-6)


@given(
    batch=st.integers(1, 3),
    boxes=st.sampled_from([1, 2, 7, 8, 9, 17, 33]),
    classes=st.sampled_from([1, 2, 7, 8, 9, 17, 33, 80]),
    size=st.tuples(st.integers(32, 130), st.integers(32, 200)),
    levels=st.sampled_from([(8, 16, 32), (8, 8, 16), (32,)]),
    dtype=st.sampled_from(DTYPES),
    rule=st.sampled_from(RULES),
    top_m=st.sampled_from([None, 1, 5, 40, 64]),
    keep_fraction=st.sampled_from([1.0, 1.0, 1 / 3, 0.01, 0.999]),
    quirks=st.sets(
        st.sampled_from(["no objectness", "padding", "shuffled", "class-major", "broken"])
    ),
    seed=st.integers(0, 999),
)
def test_any_scene(
    device, batch, boxes, classes, size, levels, dtype, rule, top_m, keep_fraction, quirks, seed
):
    torch.manual_seed(seed)
    scene = make_scene(batch, boxes, classes, size, levels, seed, device, dtype)
    if "broken" in quirks:
        scene.cls_logits[:, ::5, seed % classes] = scene.obj_logits[:, 1::7] = math.nan
        scene.pred_boxes[:, 2::9, seed % 4] = math.inf
    if "padding" in quirks:
        padding = (torch.rand(batch, boxes) < 0.4).to(device)
        scene.gt_labels[padding], scene.gt_boxes[padding] = -7, math.nan if seed % 2 else 20
    if "shuffled" in quirks:
        order = torch.randperm(len(scene.points))
        scene = scene._replace(points=scene.points[order], strides=scene.strides[order])
    if "class-major" in quirks:
        scene = scene._replace(cls_logits=scene.cls_logits.mT.contiguous().mT)
    if "no objectness" in quirks:
        scene = scene._replace(obj_logits=None)
    try:
        check(scene, rule=rule, top_m=top_m, keep_fraction=keep_fraction)
    except oracle.NearTie:
        reject()


@pytest.mark.small
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("keep_fraction", [1.0, 1 / 3])
@pytest.mark.parametrize("rule", RULES)
def test_a_crowded_scene(device, rule, keep_fraction, dtype):
    scene = make_scene(1, 40, 20, (256, 320), seed=1, device=device, dtype=dtype)
    assert (check(scene, rule=rule, keep_fraction=keep_fraction, top_m=40) >= 0).sum() > 100


def test_more_boxes_than_a_block_has_threads(device):
    check(make_scene(1, 300, 3, (192, 192), seed=2, device=device))


@pytest.mark.parametrize("rule", RULES)
def test_the_prefilter_among_equal_confidences(device, rule):
    scene = make_scene(2, 9, 2, (160, 192), device=device)
    scene.cls_logits[:], scene.obj_logits[:] = -2, -1
    check(scene, rule=rule, keep_fraction=0.6)


@pytest.mark.parametrize("rule", RULES)
def test_off_image_zero_area_and_inverted_boxes(device, rule):
    scene = make_scene(1, 6, 3, (96, 96), seed=3, device=device)
    odd = [[-300, -300, -200, -250], [40, 40, 40, 40], [70, 70, 50, 50]]
    scene.gt_boxes[0, :3] = torch.tensor(odd)
    scene.pred_boxes[0, ::3] = scene.pred_boxes[0, ::3].roll(2, 1)
    check(scene, rule=rule)


@pytest.mark.parametrize("logits", [(17, 18), (40, 41), (90, 90.01), (-60, -59)])
def test_extreme_logits_still_order_the_costs(device, logits):
    # The second cell is a little less sure of the wrong class, or a little more of the right one.
    scene = make_scene(1, 1, 2, (8, 16), (8,), device=device)
    scene.gt_boxes[:], scene.pred_boxes[:] = torch.tensor([0, 0, 16, 8]), torch.tensor([0, 0, 8, 8])
    scene.gt_labels[:], scene.cls_logits[:] = 0, 0
    scene.cls_logits[0, :, int(logits[0] > 0)] = torch.tensor(sorted(logits, reverse=logits[0] > 0))
    assert check(scene._replace(obj_logits=None)).tolist() == [[-1, 0]]


@pytest.mark.parametrize("rule", RULES)
def test_infinite_logits_are_clamped(device, rule):
    scene = make_scene(1, 3, 2, (64, 64), seed=4, device=device, dtype=torch.float64)
    scene.cls_logits[0, ::2, 0], scene.cls_logits[0, 1::3, 1] = math.inf, -math.inf
    scene.obj_logits[0, ::5], scene.obj_logits[0, 1::5] = math.inf, -math.inf
    check(scene, rule=rule)


def test_float16_boxes_whose_area_overflows(device):
    scene = make_scene(1, 1, 1, (256, 256), device=device, dtype=torch.float16)
    scene.gt_boxes[:] = scene.pred_boxes[:] = torch.tensor([10, 10, 210, 210])
    assert dynamic_k_assign(*scene).iou.max() == 1


@pytest.mark.parametrize("keep_fraction", [1.0, 0.5])
@pytest.mark.parametrize(
    "kind", ["no boxes", "all padding", "all NaN", "far away", "no images", "no predictions"]
)
def test_nothing_to_match_gives_background(device, kind, keep_fraction):
    scene = make_scene(
        2 * (kind != "no images"), 3 * (kind != "no boxes"), 2, (64, 64), device=device
    )
    if kind == "no predictions":
        scene = scene._replace(
            **{name: getattr(scene, name)[:, :0] for name in scene._fields[:3]},
            points=scene.points[:0],
            strides=scene.strides[:0],
        )
    scene.gt_labels.sub_(5 * (kind == "all padding"))
    scene.gt_boxes.add_(1000 * (kind == "far away"))
    scene.cls_logits.add_(math.nan if kind == "all NaN" else 0)
    gt_index, iou = dynamic_k_assign(*scene, keep_fraction=keep_fraction)
    assert gt_index.shape == iou.shape == scene.obj_logits.shape
    assert gt_index.eq(-1).all()
    assert iou.eq(0).all()


def test_no_gradient_flows(device):
    scene = make_scene(1, 3, 2, (64, 64), device=device)
    assert not dynamic_k_assign(scene.pred_boxes.requires_grad_(), *scene[1:]).iou.requires_grad


@pytest.mark.backends("reference", "cpu", "emulated")
@pytest.mark.parametrize(("name", "value"), [("gt_labels", 2), ("gt_boxes", math.inf)])
def test_bad_ground_truth_is_reported(device, backend_name, name, value):
    scene = make_scene(2, 3, 2, (64, 64))
    getattr(scene, name)[1, 2] = value
    with pytest.raises(
        RuntimeError if "emulated" in backend_name else ValueError, match=f"{name} must be"
    ):
        dynamic_k_assign(*scene)


@pytest.mark.parametrize(("keep_fraction", "launches"), [(1.0, 4), (0.5, 6)])
@pytest.mark.parametrize(("batch", "boxes"), [(1, 1), (4, 30)])
def test_the_number_of_launches_is_fixed(emulated, batch, boxes, keep_fraction, launches):
    dynamic_k_assign(*make_scene(batch, boxes, 2, (64, 64)), keep_fraction=keep_fraction)
    assert emulated.launches() == launches
