"""The CUDA kernel for depthwise 3 x 3: every packing, tiling and width of field."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fracconv import frac_conv2d, reference
from tests.conv.cases import check
from tests.emulator import DEVICES
from tests.support import (
    DENSE,
    assert_within_tolerance,
    in_float64,
    laid_out,
    value_and_gradients,
)

pytestmark = pytest.mark.backends("emulated", "cuda")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def check_depthwise(device, shape, field, **options):
    check(device, shape, shape[1], field, groups=shape[1], **options)


def convolve(x, weight, field, function=frac_conv2d):
    return function(x, weight, field=field, groups=x.shape[1])


@pytest.mark.small
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 18, 10, 14), (2, 9, 11, 13)], ids=["even", "odd"])
def test_each_packing(device, shape, dtype, layout):
    check_depthwise(device, shape, (6.3, 4.4), dtype=dtype, layout=layout, learned=True)


@pytest.mark.parametrize("learned", [False, True], ids=["fixed", "learned"])
@pytest.mark.parametrize(
    "field",
    [(1.0, 1.0), (2.375, 10.75), (12.4, 3.0), (24.5, 29.5), (70.3, 2.6), (5.0, 91.7), (77.7, 55.5)],
    ids=str,
)
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((1, 18, 45, 83), torch.bfloat16, "channels_last"),
        ((1, 8, 42, 50), torch.float32, "channels_last"),
        ((1, 9, 43, 50), torch.float32, "contiguous"),
        ((1, 1, 41, 646), torch.float16, "contiguous"),
    ],
    ids=["pairs-of-channels", "channels", "planes", "pairs-of-pixels"],
)
def test_fields_from_one_walk_to_many(device, shape, dtype, layout, field, learned):
    check_depthwise(device, shape, field, dtype=dtype, layout=layout, learned=learned)


FIELDS = st.one_of(
    st.sampled_from([1.0, 3.0, 5.0, 9.0, 17.0, 1e6]),
    st.integers(8, 160).map(lambda n: n / 8),
    st.integers(160, 1200).map(lambda n: n / 8),
)


@given(
    shape=st.one_of(
        st.tuples(st.integers(1, 2), st.integers(1, 40), st.integers(1, 12), st.integers(1, 24)),
        st.tuples(st.just(1), st.integers(1, 18), st.integers(1, 40), st.integers(1, 70)),
        st.tuples(st.just(1), st.integers(1, 3), st.integers(1, 9), st.integers(100, 700)),
    ),
    field=st.tuples(FIELDS, FIELDS),
    dtype=st.sampled_from(DTYPES),
    layouts=st.tuples(*[st.sampled_from(DENSE)] * 2),
    learned=st.booleans(),
)
def test_any_shape_and_field(device, shape, field, dtype, layouts, learned):
    torch.manual_seed(0)
    options = {"layout": layouts[0], "grad_layout": layouts[1], "learned": learned}
    check_depthwise(device, shape, field, dtype=dtype, **options)


@pytest.mark.parametrize("field", [(2.6, 2.4), (9.5, 1.5), (2500.5, 1.5)], ids=str)
def test_a_map_taller_than_any_tile(device, field):
    check_depthwise(device, (1, 8, 2100, 2), field, learned=True)


@pytest.mark.parametrize("layout", DENSE)
def test_any_subset_of_the_gradients(device, layout):
    x, grad = (laid_out(torch.randn(2, 6, 9, 10, device=device), layout) for _ in range(2))
    inputs = [x, torch.randn(6, 1, 3, 3, device=device), torch.tensor([4.6, 2.4], device=device)]
    *inputs64, grad64 = in_float64([*inputs, grad])
    expected = value_and_gradients(
        lambda *tensors: convolve(*tensors, reference.frac_conv2d), inputs64, grad64
    )[1:]
    for needed in list(itertools.product([False, True], repeat=3))[1:]:
        leaves = [
            one.detach().requires_grad_(need) for one, need in zip(inputs, needed, strict=True)
        ]
        convolve(*leaves).backward(grad)
        for leaf, wanted in itertools.compress(zip(leaves, expected, strict=True), needed):
            assert_within_tolerance(leaf.grad, wanted)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_stays_in_its_plane_and_near_its_pixel(device, dtype, layout):
    x = torch.randn(2, 4, 12, 12)
    x[0, 1, 11, 11] = x[1, 2, 0, 0] = math.nan
    # The outer taps lie 1.5 pixels from the centre, so they read the pixels 1 and 2 away.
    expected = torch.zeros(x.shape, dtype=torch.bool)
    expected[0, 1, 9:, 9:] = expected[1, 2, :3, :3] = True
    weight = torch.ones(4, 1, 3, 3, device=device, dtype=dtype)
    output = convolve(laid_out(x.to(device, dtype), layout), weight, 4.0)
    assert torch.equal(output.isnan().cpu(), expected)


def test_a_non_finite_field_gives_nan(device):
    x, weight = torch.randn(1, 4, 5, 6, device=device), torch.randn(4, 1, 3, 3, device=device)
    for field in ([math.inf, 2.5], [1e6, math.nan]):
        assert convolve(x, weight, torch.tensor(field, device=device)).isnan().all()


def test_a_field_under_one_gets_no_gradient(device):
    x, weight = torch.randn(1, 4, 5, 6, device=device), torch.randn(4, 1, 3, 3, device=device)
    field = torch.tensor([0.5, 2.5], device=device)
    output, *_, grad = value_and_gradients(convolve, [x, weight, field], x)
    assert torch.equal(output, convolve(x, weight, (1, 2.5)))
    assert grad[0] == 0 != grad[1]


@pytest.mark.parametrize("layout", DENSE)
def test_a_pass_is_one_launch_and_the_sums_one_more(emulated, layout):
    x = laid_out(torch.randn(2, 16, 20, 20).bfloat16(), layout)
    inputs = [x, torch.randn(16, 1, 3, 3).bfloat16(), torch.tensor([2.375, 10.75])]
    for result in value_and_gradients(convolve, inputs, x)[:2]:
        assert result.stride() == x.stride()
    assert emulated.launches() == 3


@pytest.mark.backends("emulated-reversed")
def test_the_order_of_blocks_and_warps_changes_no_bit(emulated):
    x = laid_out(torch.randn(3, 24, 20, 50), "channels_last")
    inputs = [x, torch.randn(24, 1, 3, 3), torch.tensor([6.3, 12.4])]
    first = value_and_gradients(convolve, inputs, x)
    emulated.attach(DEVICES["emulated-reversed"]._replace(reversed=False))
    assert all(map(torch.equal, value_and_gradients(convolve, inputs, x), first))


@pytest.mark.parametrize("layouts", list(itertools.product(DENSE, DENSE)), ids="-".join)
@pytest.mark.parametrize(
    "options", [{"taps": (5, 3)}, {"stride": (2, 2)}, {"dtype": torch.float64}], ids=str
)
def test_other_taps_strides_and_float64_take_the_general_kernel(device, options, layouts):
    options = options | {"layout": layouts[0], "grad_layout": layouts[1], "learned": True}
    check_depthwise(device, (2, 8, 9, 11), (4.2, 6.7), **options)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("channels", [8, 5])
def test_the_general_kernel_with_and_without_whole_packs(device, channels, dtype):
    check_depthwise(device, (2, channels, 7, 9), (2.4, 6.7), stride=(1, 2), dtype=dtype)
