"""The fused tensor-core kernels, which small tensors reach only when forced to."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fracconv import force_gpu_route, frac_conv2d, reference
from fracconv.ops.cuda_conv import fused
from tests import emulator, support
from tests.conv.cases import check
from tests.emulator.cards import CARDS
from tests.support import DENSE, value_and_gradients

pytestmark = pytest.mark.backends("emulated", "cuda")
HALF = torch.float16
CARD_OF = {"mma": CARDS["RTX 3090"], "wgmma": CARDS["H100"]}


@pytest.fixture(params=CARD_OF)
def kernel(request, device, backend_name):
    """An emulated GPU gets so few multiprocessors that tiles are wide and blocks take several."""
    name = request.param
    if device.type == "cpu":
        backwards = emulator.DEVICES[backend_name].reversed
        card = CARD_OF[name]._replace(multiprocessors=1 if backwards else 3, reversed=backwards)
        emulator.switch_to(card)
    elif (generation := fused.generation_of(device)) < 8 or (name == "wgmma" and generation != 9):
        pytest.skip(f"this GPU has no {name}")
    else:
        assert all(
            fused.SELF_CHECKS[each].verdict(torch.empty(0).cuda().device) for each in {name, "mma"}
        )
    with force_gpu_route(name):
        yield name


@pytest.fixture
def calls(kernel, monkeypatch):
    """The names of the fused ops that have run."""
    names = []
    for name in ("_convolve", "_gradients"):
        op = getattr(fused, name)
        monkeypatch.setattr(
            fused, name, lambda *arguments, name=name, op=op: names.append(name) or op(*arguments)
        )
    return names


ALL_FUSED = ["_convolve", "_convolve", "_gradients"]


@pytest.fixture
def tf32(monkeypatch):
    # TF32 has the significand of float16.
    monkeypatch.setitem(support.TOLERANCE, torch.float32, support.TOLERANCE[torch.float16])
    with torch.backends.cudnn.flags(
        enabled=torch.backends.cudnn.enabled, deterministic=True, allow_tf32=True
    ):
        yield


@pytest.mark.small
@pytest.mark.parametrize(("layout", "outputs"), [(DENSE[0], 32), (DENSE[1], 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_dtype_layout_and_tile_width(device, calls, tf32, dtype, layout, outputs):
    layouts = {"layout": layout, "weight_layout": layout}
    check(device, (2, 32, 9, 16), outputs, (2.6, 10.75), dtype=dtype, learned=True, **layouts)
    assert calls == ALL_FUSED


@pytest.mark.parametrize(
    ("shape", "outputs", "field", "learned"),
    [
        ((3, 32, 13, 13), 96, (6.3, 12.4), False),
        ((1, 96, 5, 7), 160, (3.0, 5.0), True),
        ((1, 32, 3, 256), 32, (3.0, 301.5), True),
        ((2, 32, 50, 3), 32, (41.2, 1.0), False),
        ((70, 32, 1, 1), 32, (1.5, 2.5), True),
        ((2, 32, 7, 22), 32, (1e9, 9.0), False),
        ((2, 32, 7, 22), 32, (13.5, 1e9), True),
        ((1, 32, 6, 9), 32, (0.5, 4.5), True),
        ((1, 32, 2, 601), 32, (2.4, 20.5), False),
    ],
    ids=str,
)
def test_odd_maps_and_far_taps(device, calls, shape, outputs, field, learned):
    check(device, shape, outputs, field, dtype=HALF, learned=learned, layout=DENSE[learned])
    assert calls == ALL_FUSED


only_mma = pytest.mark.parametrize("kernel", ["mma"], indirect=True)


@only_mma
@pytest.mark.parametrize(
    ("dtype", "field"), [(HALF, 264.7), (torch.float32, 266.2), (HALF, 561.5)], ids=str
)
def test_mma_takes_any_width_and_field_in_99_kb(device, calls, tf32, dtype, field):
    # From field 265 on, the window leaves out the strips between the taps.
    check(device, (1, 16, 2, 301), 16, (2.4, field), dtype=dtype, learned=True)
    assert calls == ALL_FUSED


@only_mma
@pytest.mark.once_per_kind
@settings(max_examples=settings().max_examples // 5)
@given(
    shape=st.tuples(st.integers(1, 3), st.sampled_from([8, 24, 72]), *[st.integers(1, 21)] * 2),
    outputs=st.sampled_from([8, 40, 72]),
    field=st.tuples(*[st.floats(1, 30, width=32)] * 2),
    layouts=st.tuples(*[st.sampled_from(support.LAYOUTS)] * 3),
)
def test_mma_on_random_cases(device, calls, tf32, shape, outputs, field, layouts):
    calls.clear()
    layouts = dict(zip(("layout", "grad_layout", "weight_layout"), layouts, strict=True))
    check(device, shape, outputs, field, learned=True, **layouts)
    assert calls == ALL_FUSED


@only_mma
def test_the_fields_gradient_is_right_to_its_own_size(device, calls):
    # With the output as its own gradient the terms do not cancel, so nothing hides a wrong sum.
    x, weight = (
        torch.randn(2, 80, 9, 14).to(device, HALF),
        torch.randn(16, 80, 3, 3).to(device, HALF) / 32,
    )
    field = torch.tensor([5.4, 8.6], device=device)

    def gradient(function, x, weight, field):
        output = function(x, weight, field=field.requires_grad_())
        return torch.autograd.grad(output, field, output.detach())[0].cpu().double()

    expected = gradient(reference.frac_conv2d, *support.in_float64([x, weight, field]))
    found = gradient(frac_conv2d, x, weight, field)
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=0)
    assert calls == ["_convolve", "_gradients"]


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_call_that_fills_the_gpu_and_repeats_bit_for_bit(device, calls, tf32, dtype):
    check(device, (12, 64, 40, 40), 256, (6.3, 12.4), dtype=dtype, learned=True)
    assert calls == ALL_FUSED
    shapes = (12, 64, 40, 40), (64, 64, 3, 3)
    inputs = [torch.randn(shape).to(device, dtype) for shape in shapes]
    inputs.append(torch.tensor([6.3, 12.4], device=device))
    first, second = (
        value_and_gradients(lambda x, w, field: frac_conv2d(x, w, field=field), inputs, inputs[0])
        for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_nan_reaches_neither_other_images_nor_the_far_end_of_a_row(device, calls, tf32, dtype):
    x, weight = (
        torch.randn(3, 32, 6, 12).to(device, dtype),
        torch.randn(8, 32, 3, 3).to(device, dtype),
    )
    x[1, :, :, 0] = math.nan
    expected = torch.zeros(3, 8, 6, 12, dtype=torch.bool)
    expected[1, :, :, [0, 2, 3]] = True
    assert torch.equal(frac_conv2d(x, weight, field=(2.5, 5.5)).isnan().cpu(), expected)
    field = torch.tensor([1e9, math.inf], device=device)
    assert frac_conv2d(x[:1], weight, field=field).isnan().all()
    assert calls == ["_convolve"] * 2


@only_mma
def test_tf32_is_rounded_and_not_cut(device, calls, tf32):
    # 1 + 3 / 4096 is nearer to 1 + 1 / 1024 than to 1. Only the centre tap sees a 1 x 1 map.
    x, weight = (
        torch.full(shape, 1 + 3 / 4096, device=device) for shape in [(1, 8, 1, 1), (8, 8, 3, 3)]
    )
    assert frac_conv2d(x, weight, field=5).eq(8 * (1 + 1 / 1024) ** 2).all()
    assert calls == ["_convolve"]


def test_float32_without_tf32_keeps_its_precision(device, calls):
    check(device, (1, 32, 5, 8), 32, (2.6, 10.75))
    assert not calls
