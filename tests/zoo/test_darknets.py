import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import generalized_box_iou

from detectors import create_model
from detectors.errors import UserError
from detectors.models import one_stage
from detectors.models.boxes import paired_giou, to_corners
from detectors.models.yolov3.dca import DcaFusion, cell_labels
from detectors.models.yolov3.losses import darknet_losses, pair_with_anchors, ultralytics_losses
from detectors.training.average import WeightAverage
from fracconv import FracConv2d, SimAM
from tests.zoo.parts import PARTS_OFF
from tests.zoo.support import parameter_count, target

LN2 = math.log(2)


def on_meta(name, **options):
    with torch.device("meta"):
        return create_model(name, 80, **options)


@pytest.mark.parametrize(
    ("name", "options", "parameters"),
    [
        ("yolov3", {}, 61_949_149),
        ("yolov3-spp", {}, 62_998_749),
        ("yolov3-spp-simam", {}, 62_998_749),
        ("ms-yolov3", PARTS_OFF["ms-yolov3"], 61_949_149),
        ("ms-yolov3", {"fusion": "concat"}, 62_241_372),
        ("ms-yolov3", {}, 62_242_716),
    ],
)
def test_the_published_parameter_counts(name, options, parameters):
    model = on_meta(name, **options)
    assert (parameter_count(model), parameter_count(model.backbone)) == (parameters, 40_584_928)


@pytest.mark.parametrize(("name", "gigaflops"), [("ms-yolov3", 65.86), ("yolov3-spp-simam", 66.22)])
def test_with_its_parts_off_it_has_the_layers_and_the_cost_of_darknets_model(name, gigaflops):
    model = on_meta(name, **PARTS_OFF[name])
    assert not any(isinstance(m, FracConv2d | SimAM | DcaFusion) for m in model.modules())
    assert model.upsample[0].mode == "nearest"
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.eval().levels(torch.zeros(1, 3, 416, 416, device="meta"))
    assert counter.get_total_flops() / 1e9 == pytest.approx(gigaflops, abs=0.005)


@pytest.mark.parametrize(
    ("options", "places"),
    [
        ({"dilate": "stem"}, ["backbone.stem.conv", "backbone.stages.0.1.1.conv"]),
        ({"dilate": "spp"}, ["neck.0.entry.1.conv"]),
        ({"dilate": "heads"}, [f"neck.{level}.head.conv" for level in range(3)]),
        ({"simam": "spp"}, ["neck.0.spp.attention"]),
        ({"simam": "upsample"}, ["upsample.1"]),
        ({"simam": "heads"}, [f"neck.{level}.attention" for level in range(3)]),
    ],
)
def test_each_placement(options, places):
    model = on_meta("yolov3-spp", dilation_rate=1.5, **options)
    added = {n: m for n, m in model.named_modules() if isinstance(m, FracConv2d | SimAM)}
    assert list(added) == places
    assert all(isinstance(layer, SimAM) or layer.field == (4, 4) for layer in added.values())
    assert model.state_dict().keys() == on_meta("yolov3-spp").state_dict().keys()


@pytest.mark.parametrize(
    ("size", "last_key"),
    [
        (162_482_580, "backbone.stages.4.4.1.conv.weight"),
        (248_007_048, "neck.2.output.weight"),
        (252_209_544, "neck.2.output.weight"),
    ],
)
def test_a_weights_file_is_told_by_its_size_and_read_in_darknets_order(tmp_path, size, last_key):
    with (path := tmp_path / "a.weights").open("wb") as file:
        file.write(
            np.array([0, 2, 0, 0, 0], "<i4").tobytes() + np.arange(200, dtype="<f4").tobytes()
        )
        file.seek(size - 4)
        file.write(np.float32(7).tobytes())
    model = on_meta("yolov3")
    state = model.read_foreign_weights(path)
    parts = ("bn.bias", "bn.weight", "bn.running_mean", "bn.running_var", "conv.weight")
    assert [state[f"backbone.stem.{part}"].flatten()[0] for part in parts] == [0, 32, 64, 96, 128]
    assert state[last_key].flatten()[-1] == 7
    path.write_bytes(b"short")
    with pytest.raises(UserError, match="5 bytes, the size of none of"):
        model.read_foreign_weights(path)


def test_other_classes_keep_the_box_and_objectness_rows():
    old, new = (create_model("yolov3", classes, width=0.125) for classes in (4, 2))
    key = "neck.1.output.weight"
    rows = new.with_own_class_outputs(old.state_dict())[key]
    assert torch.equal(rows[7:12], old.state_dict()[key][9:14])
    assert torch.equal(rows[12:14], new.state_dict()[key][12:14])


def one_level(rows, min_iou):
    """A 2 x 2 grid of stride 32 whose logits are all zero, with anchors of 16, 32 and 128."""
    levels, anchors = [torch.zeros(1, 3, 2, 2, 7)], torch.tensor([[16.0, 16], [32, 32], [128, 128]])
    model = create_model("yolov3", 2, width=1 / 32, anchors=anchors.repeat(3, 1))
    truth = {key: value[None] for key, value in target(*rows).items()}
    pairs = pair_with_anchors(levels, [32], anchors, truth["boxes"], truth["labels"], min_iou)
    return levels, model.decode(levels[0][..., :4], level=2).flatten(1, 3), pairs


def test_darknets_loss_by_hand():
    # Both boxes want anchor 1 at row 0, column 1. The second is smaller, and fits it exactly.
    levels, decoded, pairs = one_level([(0, 30, 0, 66, 32), (1, 32, 0, 64, 32)], 1)
    assert pairs.index[pairs.positive].tolist() == [5, 5]
    losses = darknet_losses(levels, decoded, pairs, 64 * 64, "mse")
    expected = {"box": 2 * LN2 * (2 - 1 / 4), "objectness": 12 * LN2, "class": 2 * LN2}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected)
    # Another prediction that overlaps a box well is not taught as background.
    decoded[0, 0] = pairs.boxes[0, 0, 0]
    losses = darknet_losses(levels, decoded, pairs, 64 * 64, "giou")
    assert (losses["objectness"].item(), losses["box"].item()) == pytest.approx(
        (11 * LN2, 0), abs=1e-5
    )


def test_ultralytics_loss_by_hand():
    # Shape IoUs are 1/4, 1 and 1/16, so the first two anchors count, with GIoUs of 1/4 and 1.
    levels, decoded, pairs = one_level([(1, 0, 32, 32, 64)], 0.2)
    assert pairs.index[pairs.positive].tolist() == [2, 6]
    levels[0][..., 4] = 1
    losses = ultralytics_losses(levels, decoded, pairs, "giou")
    objectness = 64.3 * (math.log(1 + math.e) - 1.25 / 12)
    expected = {"box": 3.54 * 0.375, "objectness": objectness, "class": 37.4 * 2 / 80 * LN2}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected)


@given(seed=st.integers(0, 2**31))
def test_giou_is_torchvisions(seed):
    centres, sizes = 50 * torch.rand(2, 9, 2, generator=torch.Generator().manual_seed(seed))
    boxes = to_corners(centres, sizes + 1)
    found = paired_giou(boxes[:5, None], boxes[5:])
    torch.testing.assert_close(found, generalized_box_iou(boxes[:5], boxes[5:]))


@pytest.mark.parametrize(
    ("clear", "for_scoring", "kept"), [(1, True, 4), (6, True, 6), (1, False, 9)]
)
def test_scoring_limits_only_the_faint_detections(clear, for_scoring, kept, monkeypatch):
    # Ten boxes apart from each other, the last under the floor of 0.001.
    boxes = torch.arange(10.0)[:, None] * 3 + torch.tensor([0, 0, 2, 2])
    scores = torch.tensor([0.5] * clear + [0.005] * (9 - clear) + [0.0005]) - torch.arange(10) / 1e5
    model = on_meta("yolov3").eval()
    monkeypatch.setattr(one_stage, "FAINT_RANKS", 4)
    monkeypatch.setattr(model, "candidates", lambda _: (boxes[None], scores[None, :, None]))
    if for_scoring:
        model.prepare_for_scoring()
    else:
        model.min_score = 0.001
    assert torch.equal(model(torch.zeros(1, 3, 32, 32))[0]["boxes"], boxes[:kept])


def test_a_cell_takes_the_smallest_box_over_it():
    boxes = torch.tensor([[[0.0, 0, 24, 16], [8, 0, 16, 8], [25, 17, 27, 19], [0, 0, 0, 0]]])
    found = cell_labels(boxes, torch.tensor([[0, 1, 2, -1]]), (3, 4), 8, background=3)
    assert found.tolist() == [[[0, 1, 0, 3], [0, 0, 0, 3], [3, 3, 3, 2]]]


def solved(x, y, labels, classes, strength=1.0):
    layer = DcaFusion(x.shape[1], y.shape[1], classes).double()
    layer(x, y, labels)
    layer.refresh()
    for side in (layer.x, layer.y):
        torch.nn.init.constant_(side.strength, strength)
    return layer.eval()


def labelled_maps(classes):
    torch.manual_seed(0)
    labels = torch.randint(classes + 1, (2, 9, 9))
    maps = [torch.randn(classes + 1, c)[labels] + torch.randn(2, 9, 9, c) for c in (6, 5)]
    return *(part.double().permute(0, 3, 1, 2) for part in maps), labels


def test_dca_by_hand():
    x = torch.tensor([[[[0.0, 2]]]], dtype=torch.float64)
    fused = solved(x, 2 * x, torch.tensor([[[1, 0]]]), 1)(x, 2 * x)
    assert fused.flatten().tolist() == pytest.approx([-2, 6, -1, 3])


@pytest.mark.parametrize("classes", [1, 3])
def test_dca_decorrelates_the_maps_and_diagonalises_the_scatter(classes):
    x, y, labels = labelled_maps(classes)
    layer, identity = solved(x, y, labels, classes), torch.eye(classes, dtype=torch.float64)
    xs, ys = (part.permute(0, 2, 3, 1).flatten(0, 2) for part in (x, y))
    x_star, y_star = ((m - one.mean) @ one.project.T for m, one in ((xs, layer.x), (ys, layer.y)))
    torch.testing.assert_close(x_star.T @ y_star / len(xs), identity)
    torch.testing.assert_close(layer.x.project @ layer.x.restore, identity)
    scatters = []
    for star in (x_star, y_star):
        means = torch.stack([star[labels.flatten() == k].mean(0) for k in labels.flatten()])
        scatters.append(means.T @ means / len(xs))
    torch.testing.assert_close(scatters[0], scatters[0] * identity)
    torch.testing.assert_close(*scatters)


def test_dca_ignores_the_numbering_of_labels_and_is_differentiable():
    x, y, labels = labelled_maps(3)
    layer = solved(x, y, labels, 3)
    torch.testing.assert_close(solved(x, y, (labels + 1) % 4, 3)(x, y), layer(x, y))
    again = DcaFusion(6, 5, 3).double().eval()
    again.load_state_dict(layer.state_dict())
    assert torch.equal(again(x, y), layer(x, y))
    assert torch.autograd.gradcheck(layer, [m[:1, :, :2, :2].requires_grad_() for m in (x, y)])


def test_dca_is_concatenation_without_strength_or_objects_and_survives_nan():
    x, y, labels = labelled_maps(2)
    for layer in (
        solved(x, y, labels, 2, 0),
        solved(x, y, labels * 0 + 2, 2),
        solved(x / 0, y, labels, 2),
    ):
        assert torch.equal(layer(x, y), torch.cat([y, x], 1))


def test_dca_is_solved_every_tenth_step_also_after_loading(monkeypatch):
    batch, solved_at = labelled_maps(2), []
    monkeypatch.setattr(DcaFusion, "refresh", lambda layer: solved_at.append(int(layer.steps)))
    first, second = (DcaFusion(6, 5, 2).double() for _ in range(2))
    for _ in range(13):
        first(*batch)
    second.load_state_dict(first.state_dict())
    for _ in range(18):
        second(*batch)
    assert solved_at == [10, 20, 30]


def test_the_weight_average_copies_dcas_buffers():
    model = create_model("ms-yolov3", 1, width=1 / 16)
    average = WeightAverage(model)
    with torch.no_grad():
        model.fusions[0].x.project.fill_(8)
        model.fusions[0].x.strength.fill_(8)
    average.update(memory=4)
    side = average.model.fusions[0].x
    assert (side.project[0, 0], side.strength[0]) == (8, 2)
