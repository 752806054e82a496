"""Small tensors never make sampling worth a launch, so these tests force each route in turn."""

import itertools

import pytest
import torch

from fracconv.ops.cuda_conv import columns
from fracconv.ops.cuda_conv import plan as conv_plan
from fracconv.ops.cuda_conv.plan import KEPT, SAMPLED, plan_for
from tests.conv.cases import check
from tests.support import DENSE


def force(monkeypatch, sampled):
    def forced(input_shape, weight_shape, field, stride, groups):
        choices = [
            list(conv_plan._choices(weight_shape[2 + axis], field and field[axis], stride[axis]))
            for axis in (0, 1)
        ]
        return conv_plan.Plan(
            *(options[-1 if flag else 0] for options, flag in zip(choices, sampled, strict=True))
        )

    monkeypatch.setattr(columns, "plan_for", forced)


@pytest.mark.backends("emulated", "cuda")
@pytest.mark.parametrize("sampled", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(
    "column_bytes", [2**29, 30_000, 6_000, 1], ids=["whole", "images", "bands", "rows"]
)
@pytest.mark.parametrize(
    ("field", "taps", "stride", "groups"),
    [
        ((2.6, 6.4), (3, 3), (1, 1), 1),
        ((5.0, 4.5), (3, 4), (2, 2), 2),
        ((6.3, 3.0), (2, 3), (3, 1), 1),
    ],
)
def test_every_route_in_chunks_of_every_kind(
    device, monkeypatch, sampled, layout, column_bytes, field, taps, stride, groups
):
    force(monkeypatch, sampled)
    monkeypatch.setattr(conv_plan, "MAX_COLUMN_BYTES", column_bytes)
    check(device, (3, 8, 11, 9), 12, field, taps=taps, stride=stride, groups=groups, layout=layout)


@pytest.mark.backends("emulated", "cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [8, 3])
def test_a_learned_field_in_bands(device, monkeypatch, dtype, channels):
    monkeypatch.setattr(conv_plan, "MAX_COLUMN_BYTES", 4_000)
    check(device, (3, channels, 11, 9), 12, (6.3, 2.4), stride=(2, 1), dtype=dtype, learned=True)


@pytest.mark.parametrize(
    ("field", "radii"),
    [
        ((2.6, 2.4), (1, 1)),
        ((3.0, 9.0), (KEPT, KEPT)),
        ((2.375, 10.75), (1, SAMPLED)),
        ((1e9, 1e9), (SAMPLED, SAMPLED)),
        (None, (SAMPLED, SAMPLED)),
    ],
)
def test_narrow_axes_fold_and_wide_ones_are_sampled(field, radii):
    plan = plan_for((32, 128, 80, 80), (128, 128, 3, 3), field, (1, 1), 1)
    assert (plan.y.radius, plan.x.radius) == radii
