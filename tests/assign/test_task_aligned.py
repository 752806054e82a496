import math

import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st

from benchmarks.scenes import as_aligned, make_scene
from fracconv import backend, reference, task_aligned_assign
from tests.assign import oracle
from tests.support import DTYPES
from tests.test_memory import peak

both_shapes = pytest.mark.parametrize("rotated", [False, True], ids=["upright", "rotated"])


def check(scene, **options):
    rounding = 1e-8 if scene.pred_boxes.dtype == torch.float64 else 1e-6
    expected_index, expected = oracle.task_aligned(*scene, **options, rounding=rounding)
    gt_index, target = task_aligned_assign(*scene, **options)
    assert torch.equal(gt_index.cpu(), expected_index)
    assert target.dtype == torch.promote_types(scene.pred_boxes.dtype, torch.float32)
    # A power of 6 makes six times the overlap's rounding, and a target is a ratio of two such.
    torch.testing.assert_close(target.cpu().double(), expected, rtol=0, atol=10 * rounding)
    if (
        backend(target.device) == "reference"
    ):  # That was the fallback, which must be the definition.
        definition = reference.task_aligned_assign(*scene, **options)
        torch.testing.assert_close(definition, (gt_index, target))
    return gt_index


def row_of_cells(device, boxes, scores, truth, **options):
    """One class, and a prediction at x = 4, 12, 20, ... with y = 4."""
    points = [[4 + 8 * cell, 4] for cell in range(len(boxes))]
    tensors = [boxes], [[[score] for score in scores]], points, [truth]
    tensors = [torch.tensor(t, dtype=torch.float32, device=device) for t in tensors]
    labels = torch.zeros(1, len(truth), dtype=torch.int64, device=device)
    gt_index, target = task_aligned_assign(*tensors, labels, **options)
    return gt_index[0].tolist(), pytest.approx(target[0].tolist(), abs=1e-6)


def test_a_case_worked_by_hand(device):
    # Boxes of one centre and shape have CIoU = IoU: here 1/4, 1 and 9/16. With scores 0.8, 0.1 and
    # 0.8 the metrics are 0.2, 0.1 and 0.45. The best two win, scaled so that 0.45 gives 9/16.
    boxes = [[6, 2, 18, 6], [0, 0, 24, 8], [3, 1, 21, 7], [0, 0, 24, 8]]
    found = row_of_cells(device, boxes, [0.8, 0.1, 0.8, 1], [[0, 0, 24, 8]], top_k=2, beta=1)
    assert found == ([0, -1, 0, -1], [0.25, 0, 0.5625, 0])


def test_a_rotated_case_worked_by_hand(device):
    # A quarter turn swaps the sides, so only the centres differ: by 6 along a variance of 48. The
    # Bhattacharyya distance is 36 / (8 x 48), and a box's only positive has its overlap as target.
    truth, box = [4, 4, 12, 24, math.pi / 2], [10, 4, 24, 12, 0]
    overlap = 1 - math.sqrt(1 - math.exp(-36 / 384))
    assert row_of_cells(device, [box], [0.5], [truth]) == ([0], [overlap])


def test_a_contested_point_goes_to_the_best_overlap_even_without_its_claim(device):
    # The first two boxes claim cell 0. The third, which cell 0 predicts exactly, prefers cell 1.
    truth = [[0, 0, 12, 8], [0, 0, 11, 8], [0, 0, 16, 8]]
    options = {"top_k": 1, "min_side": 0}
    assert row_of_cells(device, [truth[2]] * 2, [0.5, 1], truth, **options)[0] == [2, 2]
    assert row_of_cells(device, [truth[2]] * 2, [0.5, 1], truth[:2], **options)[0] == [0, -1]


def test_a_small_box_is_widened_only_to_find_its_points(device):
    # It lies between cells 0 and 1. Had the widened box been compared, the overlap would not be 1.
    small = [7, 3, 9, 5]
    assert row_of_cells(device, [small] * 3, [1] * 3, [small]) == ([0, 0, -1], [1, 1, 0])
    assert row_of_cells(device, [small] * 3, [1] * 3, [small], min_side=0)[0] == [-1] * 3


@pytest.mark.parametrize(
    ("box", "rows"), [([4, -4, 20, 12], [-1, 0, -1]), ([12, 4, 16, 16, 0], [0, 0, 0])]
)
def test_the_edge_belongs_to_a_rotated_box_only(device, box, rows):
    assert row_of_cells(device, [box] * 3, [1] * 3, [box])[0] == rows


def test_a_metric_of_zero_is_never_claimed(device):
    box, apart = [0, 0, 24, 8], [90, 0, 99, 8]
    assert row_of_cells(device, [box, box, apart], [1, 0, 1], [box])[0] == [0, -1, -1]
    assert row_of_cells(device, [box, box, apart], [1, 0, 1], [box], alpha=0)[0] == [0, 0, -1]


@both_shapes
def test_copies_tie_by_index_and_by_row(device, backend_name, rotated):
    images = 3 if "emulated" in backend_name else 60
    truth = torch.tensor([16.0, 16, 30, 20, 1] if rotated else [0.0, 0, 32, 32])
    boxes = (truth + torch.randn(images, 1, len(truth))).repeat(1, 37, 1)
    scores, points = torch.rand(images, 1, 1).repeat(1, 37, 1), torch.full((37, 2), 15.0)
    scene = boxes, scores, points, truth.repeat(images, 21, 1), torch.full((images, 21), 0)
    for keep_k, kept in [(None, 18), (5, 5)]:
        found = task_aligned_assign(*(t.to(device) for t in scene), top_k=18, keep_k=keep_k)
        assert found.gt_index.tolist() == [[0] * kept + [-1] * (37 - kept)] * images


@given(
    batch=st.integers(1, 3),
    boxes=st.sampled_from([1, 2, 7, 8, 9, 17, 33]),
    classes=st.sampled_from([1, 2, 17]),
    size=st.tuples(st.integers(32, 130), st.integers(32, 200)),
    dtype=st.sampled_from(DTYPES),
    rotated=st.booleans(),
    options=st.fixed_dictionaries(
        {},
        optional={
            "top_k": st.sampled_from([1, 7, 64]),
            "keep_k": st.sampled_from([1, 3, 64]),
            "alpha": st.sampled_from([0, 0.5]),
            "beta": st.sampled_from([1, 2.5]),
            "min_side": st.sampled_from([0, 40]),
            "eps": st.sampled_from([1e-12, 1e-3]),
        },
    ),
    quirks=st.sets(st.sampled_from(["padding", "shuffled", "class-major", "broken"])),
    seed=st.integers(0, 999),
)
def test_any_scene(device, batch, boxes, classes, size, dtype, rotated, options, quirks, seed):
    torch.manual_seed(seed)
    scene = make_scene(batch, boxes, classes, size, seed=seed, device=device, dtype=dtype)
    scene = as_aligned(scene, rotated, seed)
    if "broken" in quirks:
        scene.cls_scores[:, ::5, seed % classes] = math.nan
        scene.pred_boxes[:, 2::9, seed % (4 + rotated)] = math.inf
    if "padding" in quirks:
        padding = (torch.rand(batch, boxes) < 0.4).to(device)
        scene.gt_labels[padding], scene.gt_boxes[padding] = -7, math.nan if seed % 2 else 20
    if "shuffled" in quirks:
        order = torch.randperm(len(scene.points))
        scene = type(scene)(*(t[:, order] for t in scene[:2]), scene.points[order], *scene[3:])
    if "class-major" in quirks:
        scene = type(scene)(*(tensor.mT.contiguous().mT for tensor in scene))
    try:
        check(scene, **options)
    except oracle.NearTie:
        reject()


@pytest.mark.small
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("keep_k", [None, 2])
@both_shapes
def test_large_boxes_in_a_crowd(device, rotated, keep_k, dtype):
    scene = make_scene(1, 30, 5, (256, 320), seed=1, device=device, dtype=dtype, longest_side=400)
    assert (check(as_aligned(scene, rotated), keep_k=keep_k) >= 0).sum() > 40


def test_more_boxes_than_a_block_has_threads(device):
    check(as_aligned(make_scene(1, 300, 3, (192, 192), seed=2, device=device)))


@both_shapes
def test_off_image_zero_area_and_inverted_boxes(device, rotated):
    scene = make_scene(1, 6, 3, (96, 96), seed=3, device=device)
    odd = [[-300, -300, -200, -250], [40, 40, 40, 40], [70, 70, 50, 50]]
    scene.gt_boxes[0, :3] = torch.tensor(odd)
    scene.pred_boxes[0, ::3] = scene.pred_boxes[0, ::3].roll(2, 1)
    scene.pred_boxes[0, 1::7, 2:] = scene.pred_boxes[0, 1::7, :2]
    scene.pred_boxes[0, 2::7] *= 1e30
    check(as_aligned(scene, rotated))


def test_long_thin_rotated_boxes_keep_their_precision(device):
    # Through the entries of their covariance matrices, float32 is wrong in the second digit here.
    truth, box = [4, 4, 2000, 2, 0.8], [4, 4, 2000, 4, 0.8]
    overlap = 1 - math.sqrt(1 - math.sqrt(2 * 2 * 4 / (2**2 + 4**2)))
    assert row_of_cells(device, [box], [1], [truth]) == ([0], [overlap])


@both_shapes
@pytest.mark.parametrize(
    "kind", ["no boxes", "all padding", "all NaN", "far away", "no images", "no predictions"]
)
def test_nothing_to_match_gives_background(device, kind, rotated):
    batch, boxes = 2 * (kind != "no images"), 3 * (kind != "no boxes")
    scene = as_aligned(make_scene(batch, boxes, 2, (64, 64), device=device), rotated)
    if kind == "no predictions":
        scene = type(scene)(*(tensor[..., :0, :] for tensor in scene[:3]), *scene[3:])
    scene.gt_labels.sub_(5 * (kind == "all padding"))
    scene.gt_boxes[..., 0::2].add_(1e4 * (kind == "far away"))
    scene.cls_scores.add_(math.nan if kind == "all NaN" else 0)
    if kind == "far away" and rotated:
        scene.gt_boxes[..., 2] = 10
    gt_index, target = task_aligned_assign(*scene, keep_k=1)
    assert gt_index.shape == target.shape == scene.cls_scores.shape[:2]
    assert gt_index.eq(-1).all()
    assert target.eq(0).all()


def test_no_gradient_flows(device):
    boxes, scores, *rest = as_aligned(make_scene(1, 3, 2, (64, 64), device=device))
    found = task_aligned_assign(boxes.requires_grad_(), scores.requires_grad_(), *rest)
    assert not found.target.requires_grad


@pytest.mark.backends("reference", "cpu", "emulated")
@both_shapes
@pytest.mark.parametrize(
    ("name", "value"),
    [("gt_labels", 2), ("gt_boxes", math.inf), ("cls_scores", -0.1), ("cls_scores", 1.1)],
)
def test_bad_values_are_reported(device, backend_name, rotated, name, value):
    scene = as_aligned(make_scene(2, 3, 2, (64, 64)), rotated)
    getattr(scene, name)[1, ..., -1] = value
    with pytest.raises(
        RuntimeError if "emulated" in backend_name else ValueError, match=f"{name} must be"
    ):
        task_aligned_assign(*scene)


@pytest.mark.parametrize(("batch", "boxes"), [(1, 1), (4, 30)])
def test_the_number_of_launches_is_fixed(emulated, batch, boxes):
    task_aligned_assign(*as_aligned(make_scene(batch, boxes, 2, (64, 64))))
    assert emulated.launches() == 4


@pytest.mark.heavy
@pytest.mark.once_per_kind
@pytest.mark.backends("cpu", "cuda")
def test_nothing_of_size_boxes_by_predictions_is_held(device):
    # Their 672 million pairs would take 2,700 MB in float32.
    points = 8 * torch.cartesian_prod(torch.arange(320.0), torch.arange(420.0)).to(device)
    boxes = torch.cat([points - 40, points + 40], 1)[None]
    truth, scores = boxes[:, ::26][:, :5000], torch.rand(1, len(points), 1, device=device)
    labels = torch.zeros(1, 5000, dtype=torch.int64, device=device)
    assert peak(lambda: task_aligned_assign(boxes, scores, points, truth, labels), device) < 15


@pytest.mark.heavy
@pytest.mark.backends("cuda")
@both_shapes
def test_a_large_scene_matches_the_cpu(device, rotated):
    scene = as_aligned(make_scene(2, 500, 15, (1280, 1280), dtype=torch.float64), rotated)
    found = task_aligned_assign(*(tensor.to(device) for tensor in scene), keep_k=3)
    torch.testing.assert_close(found, task_aligned_assign(*scene, keep_k=3), check_device=False)
