"""The routes through cuDNN. Small tensors never make sampling worth a launch, so it is forced."""

import itertools

import pytest
import torch

from fracconv.ops.cuda_conv import choice, routes
from fracconv.ops.cuda_conv import plan as conv_plan
from tests.conv.cases import check
from tests.support import DENSE

OPS = torch.ops.fracconv


@pytest.fixture
def force(monkeypatch):
    def only(sampled):
        def plans(*call):
            every = conv_plan.plans_for(*call)
            return [plan for plan in every if (plan.y.sampled, plan.x.sampled) == sampled]

        monkeypatch.setattr(choice, "plans_for", plans)
        monkeypatch.setattr(choice, "MAX_GROWTH", float("inf"))
        routes.forget()

    yield only
    routes.forget()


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
    device, monkeypatch, force, sampled, layout, column_bytes, field, taps, stride, groups
):
    force(sampled)
    monkeypatch.setattr(conv_plan, "MAX_COLUMN_BYTES", column_bytes)
    check(device, (3, 8, 11, 9), 12, field, taps=taps, stride=stride, groups=groups, layout=layout)


@pytest.mark.backends("emulated", "cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [8, 3])
def test_a_learned_field_in_bands(device, monkeypatch, dtype, channels):
    monkeypatch.setattr(conv_plan, "MAX_COLUMN_BYTES", 4_000)
    check(device, (3, channels, 11, 9), 12, (6.3, 2.4), stride=(2, 1), dtype=dtype, learned=True)


@pytest.mark.backends("emulated", "cuda")
def test_the_steps_refuse_bad_arguments(device):
    x, weight = torch.ones(1, 4, 5, 6, device=device), torch.ones(4, 4, 3, 3, device=device)
    last = x.contiguous(memory_format=torch.channels_last)
    field = None, 2.5, 2.5
    sampling = *field, 3, 3, 1, 1, 1, 0
    columns = OPS._sample_taps(x, *sampling, 5)
    for name, call in {
        "rows": lambda: OPS._sample_taps(x, *sampling, -1),
        "first_row": lambda: OPS._sample_taps(x, *sampling[:-1], 2**40, 5),
        "grad_columns": lambda: OPS._spread_taps(last, x, x, *sampling, False, False),
        "grad_input": lambda: OPS._spread_taps(x, columns, x, *sampling, False, False),
        "radius": lambda: OPS._fold_weight(weight, 2.5, 2.5, -3, 1, False, False, True),
        "grad_folded": lambda: OPS._unfold_weight(weight, weight, 2.5, 4.5, 1, 2, False, False),
        "target": lambda: OPS._copy_layout(last[:, :, :4], x, True),
        "groups": lambda: OPS._depthwise(x, weight, None, *field, 1, 1, 1),
        "channels": lambda: OPS._fused_conv(x, weight, None, *field, False, False, True),
        "grad_output": lambda: OPS._fused_gradients(columns, x, weight, *field, True, False),
    }.items():
        with pytest.raises(ValueError, match=name):
            call()
