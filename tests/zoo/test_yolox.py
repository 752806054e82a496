import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from detectors import create_model
from detectors.errors import UserError
from detectors.models.clustering import evolve, fitness, k_means
from detectors.models.yolox import model as yolox
from detectors.models.yolox.enhancement import Enhancement
from detectors.models.yolox.fields import DEFAULT_FIELDS, fit_fields, share_branches
from tests.zoo.parts import PARTS_OFF
from tests.zoo.support import parameter_count, target


@pytest.mark.parametrize(
    ("size", "parameters", "entries", "side", "gigaflops"),
    [
        ("s", 8_968_255, 462, 640, 26.69),
        ("tiny", 5_055_855, 462, 416, 6.41),
        ("nano", 912_159, 642, 416, 1.05),
    ],
)
def test_the_published_sizes(size, parameters, entries, side, gigaflops):
    model = create_model(f"yolox-{size}", 80).eval()
    assert (parameter_count(model), len(model.state_dict())) == (parameters, entries)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.levels(torch.zeros(1, 3, side, side))
    assert counter.get_total_flops() / 1e9 == pytest.approx(gigaflops, abs=0.005)


@pytest.mark.parametrize(("classes", "parameters"), [(80, 9_613_931), (6, 9_537_563)])
def test_the_size_of_saf_yolox(classes, parameters):
    assert parameter_count(create_model("saf-yolox-s", classes)) == parameters


def test_every_branch_and_cell_predicts_on_its_own():
    boxes, scores = create_model("saf-yolox-nano", 2).eval().candidates(torch.rand(1, 3, 640, 640))
    assert (boxes.shape, scores.shape) == ((1, 17_600, 4), (1, 17_600, 2))


def test_summed_branches_give_one_box_a_cell_which_starts_at_their_mean_field():
    fields = [[(2, 4), (8, 16)], [(3, 3)], [(1, 9), (9, 9), (3, 9)]]
    model = create_model("saf-yolox-nano", 2, fields=fields, summed=True).eval()
    for name, parameter in model.head.named_parameters():
        if name.endswith("_pred.weight"):
            torch.nn.init.zeros_(parameter)
    boxes, scores = model.candidates(torch.rand(1, 3, 64, 64))
    sizes = boxes[0, :, 2:] - boxes[0, :, :2]
    # Geometric means of (width, height), in cells of 8, 16 and 32 pixels.
    expected = [[8 * 8, 4 * 8]] * 64 + [[3 * 16, 3 * 16]] * 16 + [[9 * 32, 3 * 32]] * 4
    torch.testing.assert_close(sizes, torch.tensor(expected, dtype=torch.float32))
    torch.testing.assert_close(scores, torch.full((1, 84, 2), 0.01**2))


def test_decoding_by_hand():
    terms = torch.zeros(1, 1, 2, 3, 4)
    terms[0, 0, 1, 2] = torch.tensor([0.5, -0.25, math.log(2), 0])
    # Centre (2.5, 0.75) cells of 16 pixels; size 32 x 16.
    box = create_model("yolox-nano", 1).decode(terms, level=1)[0, 0, 1, 2]
    assert box.tolist() == pytest.approx([24, 4, 56, 20])


@pytest.mark.parametrize("size", ["nano", "tiny"])
@pytest.mark.parametrize("finishing", [False, True])
def test_with_its_parts_off_it_computes_what_the_yolox_package_does(size, finishing):
    peer = pytest.importorskip("yolox.models")
    torch.manual_seed(0)
    shape = {"width": {"nano": 0.25, "tiny": 0.375}[size], "depthwise": size == "nano"}
    theirs = peer.YoloxModule(peer.YoloPafpn(0.33, **shape), peer.YoloxHead(3, **shape))
    for norm in (m for m in theirs.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.eps, norm.momentum = 1e-3, 0.03
    ours = create_model(name := f"saf-yolox-{size}", 3, **PARTS_OFF[name])
    ours.load_state_dict(theirs.state_dict(), strict=True)
    ours.set_phase(warming_up=False, finishing=finishing)
    theirs.head.use_l1 = finishing

    images = torch.rand(3, 3, 128, 160)
    targets = [
        target((0, 10, 20, 70, 50), (2, 60, 40, 150, 120)),
        target(),
        target((1, 5, 90, 25, 105)),
    ]
    rows = torch.zeros(3, 2, 5)
    for row, one in zip(rows, targets, strict=True):
        low, high = one["boxes"].chunk(2, 1)
        row[: len(low)] = torch.cat([one["labels"][:, None], (low + high) / 2, high - low], 1)
    expected, losses = theirs(images.flip(1) * 255, rows), ours(images, targets)
    names = {"box": "iou_loss", "objectness": "conf_loss", "class": "cls_loss", "l1": "l1_loss"}
    assert len(losses) == 3 + finishing
    for name, loss in losses.items():
        assert loss.item() == pytest.approx(expected[names[name]].item(), rel=1e-4)
    expected["total_loss"].backward()
    sum(losses.values()).backward()
    for name, parameter in theirs.named_parameters():
        error = (ours.get_parameter(name).grad - parameter.grad).norm()
        assert error <= 5e-3 * parameter.grad.norm() + 1e-6, name

    with torch.no_grad():
        output = theirs.eval()(images.flip(1) * 255)
        boxes, scores = ours.eval().candidates(images)
    centres, sizes = output[..., :2], output[..., 2:4]
    torch.testing.assert_close(
        boxes, torch.cat([centres - sizes / 2, centres + sizes / 2], 2), atol=1e-3, rtol=1e-5
    )
    torch.testing.assert_close(scores, output[..., 4:5] * output[..., 5:])


def test_enhancement_by_hand():
    # Half of sigmoid(0) plus half of a softmax over four equal values.
    pyramid = torch.randn(1, 3, 2, 2)
    literal = Enhancement(per_channel=True)
    torch.testing.assert_close(literal(torch.zeros(1, 3, 2, 2), pyramid), 0.375 * pyramid)
    # The channel means are 0 and ln 3, so the map is (1/2, 3/2). mean + max is 3 ln 3 and 0.
    steering = torch.tensor([[[[0, 2 * math.log(3)]], [[0, 0]]]])
    expected = torch.tensor([[27 / 28], [1 / 2]]) / 2 + torch.tensor([0.25, 0.75])
    torch.testing.assert_close(Enhancement()(steering, torch.ones(1, 2, 1, 2))[0, :, 0], expected)


def test_the_filter_waits_for_warm_up_and_m_follows_the_score(monkeypatch):
    calls, assign = [], yolox.dynamic_k_assign
    monkeypatch.setattr(
        yolox, "dynamic_k_assign", lambda *a, **k: calls.append(k) or assign(*a, **k)
    )
    model = create_model("saf-yolox-nano", 1, rule="mmdet")
    for warming_up, ap50 in ((True, 0.1), (False, 0.2)):
        model.set_phase(warming_up, finishing=False)
        model.after_validation(ap50)
        model(torch.rand(2, 3, 64, 64), [target((0, 5, 5, 40, 30))] * 2)
    assert calls == [
        {"rule": "mmdet", "top_m": 10, "keep_fraction": 1},
        {"rule": "mmdet", "top_m": 12, "keep_fraction": 1 / 3},
    ]


@pytest.mark.parametrize("rule", ["yolox", "mmdet", "rtmdet"])
def test_the_loss_has_room_for_every_positive(rule, monkeypatch):
    # Every prediction is the true box, so it claims all of its m = 7.
    model, seen = create_model("yolox-nano", 1, m=7, rule=rule), []
    box = torch.tensor([8.0, 8, 56, 56])
    monkeypatch.setattr(model, "decode", lambda terms, level: box + 0 * terms)
    monkeypatch.setattr(yolox, "yolox_losses", lambda *arguments: seen.extend(arguments))
    model(torch.rand(2, 3, 64, 64), [target((0, *box)), target()])
    match, most_positives = seen[3:5]
    assert (match.gt_index >= 0).sum() == most_positives == 7


def test_the_papers_small_boxes_give_the_papers_fields():
    small, medium = [(45, 12), (86, 19)], [(64, 48), (160, 40)]
    large = [(128, 96), (640, 24), (320, 64), (320, 160)]
    assert fit_fields(np.array((small + medium + large) * 5, float), 640, min_field=1) == [
        [(1.5, 5.625), (2.375, 10.75)],
        [(3, 4), (2.5, 10)],
        [(3, 4), (1, 20), (2, 10), (5, 10)],
    ]


def test_by_default_no_field_is_narrower_than_its_taps():
    sizes = np.array([(8.0, 8), (40, 12), (64, 48), (160, 40), (128, 96), (640, 24)])
    assert fit_fields(sizes, 640, (2, 2, 2)) == [
        [(3, 3), (3, 5)],
        [(3, 4), (3, 10)],
        [(3, 4), (3, 20)],
    ]


def test_a_level_with_too_few_boxes_keeps_its_default_fields():
    with pytest.warns(UserWarning, match="Stride (16|32) keeps its default"):
        fields = fit_fields(np.array([(16.0, 8), (40, 16), (300, 300)]), 640, min_field=1)
    assert fields == [[(1, 2), (2, 5)], list(DEFAULT_FIELDS[1]), list(DEFAULT_FIELDS[2])]


@pytest.mark.parametrize(
    ("boxes", "branches"), [((2, 2, 4), [2, 2, 4]), ((9, 9, 9), [3, 3, 2]), ((7, 0, 0), [6, 1, 1])]
)
def test_branches_are_shared_by_largest_remainder(boxes, branches):
    assert share_branches(boxes) == branches


@given(seed=st.integers(0, 1000))
def test_planted_clusters_are_recovered_and_mutation_never_hurts(seed):
    planted = np.array([(8.0, 6), (20, 60), (200, 90)])
    sizes = np.repeat(planted, 40, 0) * np.random.default_rng(seed).uniform(0.98, 1.02, (120, 2))
    centres = k_means(sizes, 3, seed)
    np.testing.assert_allclose(centres, planted, rtol=0.01)
    np.testing.assert_array_equal(centres, k_means(sizes[::-1], 3, seed))
    assert fitness(sizes, evolve(sizes, centres, 20, seed)) >= fitness(sizes, centres)
    assert fitness(sizes, evolve(sizes, centres * 1.3, 50, seed)) > fitness(sizes, centres * 1.3)


def test_too_few_distinct_boxes_cannot_be_clustered():
    with pytest.raises(UserError, match="2 distinct box sizes; there are 1"):
        k_means(np.array([(9.0, 9), (9, 9), (2, 50)]), 2)
