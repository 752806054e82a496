import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fracconv import SimAM, reference, simam
from tests.simam.cases import check, formula
from tests.support import (
    DENSE,
    DTYPES,
    LAYOUTS,
    assert_within_tolerance,
    in_float64,
    laid_out,
    value_and_gradients,
)


def test_a_plane_worked_by_hand(device):
    # Mean 1 and variance 12 / 3 = 4, so the peak's gate is sigmoid(9 / (4 * 4.5) + 1/2).
    x = torch.tensor([[[[0.0, 0.0], [0.0, 4.0]]]], device=device)
    assert SimAM(1, 0.5)(x).flatten().tolist() == pytest.approx([0, 0, 0, 4 / (1 + math.exp(-1))])


def test_a_single_pixel_is_scaled_by_the_sigmoid_of_a_half(device):
    x = torch.tensor([3.0, -2.0], device=device).view(1, 2, 1, 1)
    gate = 1 / (1 + math.exp(-0.5))
    output, grad = value_and_gradients(simam, [x], torch.ones_like(x))
    assert output.flatten().tolist() == pytest.approx([3 * gate, -2 * gate])
    assert grad.flatten().tolist() == pytest.approx([gate, gate])


@given(
    shape=st.tuples(
        st.integers(1, 3),
        st.sampled_from([1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 72]),
        st.integers(1, 20),
        st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 33]),
    ),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(LAYOUTS),
    grad_layout=st.sampled_from(LAYOUTS),
    e_lambda=st.sampled_from([1e-4, 0.1]),
    seed=st.integers(0, 999),
)
def test_any_shape_layout_and_dtype(device, shape, dtype, layout, grad_layout, e_lambda, seed):
    torch.manual_seed(seed)
    check(torch.randn(shape) * 2 + 1, device, dtype, layout, e_lambda, grad_layout)


@pytest.mark.small
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [(3, 24, 13, 13), (2, 5, 26, 26), (1, 16, 52, 52), (1, 2, 251, 249), (1, 2, 701, 699)],
    ids=["shared-block", "one-warp-and-more", "whole-block", "large", "split"],
)
def test_planes_of_every_size_class(device, shape, dtype, layout):
    # The ramp gives the pieces of a split plane different means.
    check(torch.randn(shape) + torch.linspace(-2, 2, shape[2])[:, None], device, dtype, layout)


@pytest.mark.parametrize("layout", DENSE)
def test_float16_whose_sum_of_squares_overflows(device, layout):
    check(torch.randn(1, 8, 80, 80) * 4, device, torch.float16, layout)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("side", [13, 80, 300])
def test_a_mean_of_1000_costs_no_precision(device, layout, side):
    check(torch.randn(1, 4, side, side) + 1000, device, torch.float32, layout)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("side", [13, 180, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_outlier_in_the_first_pixel(device, layout, side, dtype):
    x = torch.randn(1, 4, side, side)
    x[:, :, 0, 0] = 300
    check(x, device, dtype, layout)


@pytest.mark.parametrize("layout", DENSE)
def test_nan_stays_in_its_plane(device, layout):
    x = torch.randn(2, 9, 5, 7)
    x[0, 3, 4, 6] = x[1, 5, 0, 0] = math.nan
    x = laid_out(x.to(device), layout)
    for result in value_and_gradients(simam, [x], torch.ones_like(x)):
        assert torch.equal(result.isnan(), x.isnan().any(2, True).any(3, True).expand_as(x))


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4), (2, 3, 0, 4)])
def test_empty_tensors(device, shape):
    x = torch.empty(shape, device=device)
    assert [result.shape for result in value_and_gradients(simam, [x], x)] == [shape, shape]


@pytest.mark.parametrize("layout", DENSE)
def test_the_output_keeps_the_layout(device, layout):
    x = laid_out(torch.randn(2, 3, 4, 5, device=device), layout)
    assert simam(x).stride() == x.stride()


def test_an_expanded_gradient(device):
    x = torch.randn(2, 3, 4, 5, device=device, requires_grad=True)
    simam(x).sum().backward()
    assert_within_tolerance(x.grad, torch.func.grad(lambda x: formula(x).sum())(*in_float64([x])))


@pytest.mark.parametrize("layout", DENSE)
def test_gradcheck_and_gradgradcheck(device, layout):
    x = laid_out(
        torch.randn(2, 2, 2, 3, dtype=torch.float64, device=device), layout
    ).requires_grad_()
    assert torch.autograd.gradcheck(simam, [x], check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(simam, [x])


@pytest.mark.backends("cpu", "emulated", "cuda")
def test_backward_keeps_the_input_and_two_numbers_a_plane(device):
    x = torch.randn(2, 3, 8, 8, device=device, requires_grad=True)
    output = simam(x)
    input, stats = output.grad_fn.saved_tensors
    assert input.data_ptr() == x.data_ptr()
    assert stats.numel() == 2 * 6


@pytest.mark.backends("emulated", "cuda")
@pytest.mark.small
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_wide_slabs_of_channels(device, dtype):
    check(torch.randn(2, 72, 52, 52) + torch.randn(72, 1, 1), device, dtype, "channels_last")


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(
    "shape", [(1, 3, 301, 203), (3, 21, 67, 59), (1, 70, 41, 37), (3, 100, 3, 5)]
)
def test_pixels_that_share_a_row_and_planes_that_share_a_vector(device, shape, layout):
    ramp = torch.linspace(-2, 2, shape[2])[:, None] + torch.arange(shape[1])[:, None, None]
    check(torch.randn(shape) + ramp, device, torch.float32, layout)


def test_the_reference_is_public():
    x = torch.randn(1, 2, 3, 3, dtype=torch.float64)
    torch.testing.assert_close(reference.simam(x, 0.1), formula(x, 0.1))
