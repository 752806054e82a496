"""Pixels that are far brighter than the rest, or not numbers, must spoil nothing they do not reach.

The CPU kernels take Winograd's route at these sizes, whose tiles mix such pixels with others.
"""

import math

import pytest
import torch
import torch.nn.functional as F

from fracconv import frac_conv2d, reference
from tests.support import assert_within_tolerance, in_float64, value_and_gradients

pytestmark = pytest.mark.backends("reference", "cpu")

CHANNELS, SIDE = 32, 20
DIM = 2**-6  # So that a million times as much still fits float16.
BRIGHTNESS = [
    (torch.bfloat16, 1e2),
    (torch.bfloat16, 1e6),
    (torch.float16, 1e6),
    (torch.float32, 1e3),
    (torch.float32, 1e6),
]
# A bright place, and the pixels that a field of up to 3 pairs it with.
PLACES = {
    "row": ((9, slice(None)), (slice(8, 11), slice(None))),
    "column": ((slice(None), 9), (slice(None), slice(8, 11))),
    "pixel": ((9, 10), (slice(8, 11), slice(9, 12))),
}


def draw():
    """An input, a weight and an incoming gradient."""
    x, grad = (torch.randn(2, CHANNELS, SIDE, SIDE) * DIM for _ in range(2))
    return x, torch.randn(CHANNELS, CHANNELS, 3, 3) / 16, grad


def ours_and_conv2d(x, weight, grad, dtype):
    """For each of the two, the output and the gradients of the input and the weight."""
    x, weight, grad = x.to(dtype), weight.to(dtype), grad.to(dtype)
    *inputs64, grad64 = in_float64([x, weight, grad])
    return (
        value_and_gradients(lambda *both: frac_conv2d(*both, field=3), [x, weight], grad),
        value_and_gradients(lambda *both: F.conv2d(*both, padding=1), inputs64, grad64),
    )


@pytest.mark.parametrize(("dtype", "brightness"), BRIGHTNESS, ids=str)
def test_the_weights_gradient_where_a_bright_place_meets_zeros(device, dtype, brightness):
    for bright, around in PLACES.values():
        for in_the_input in (True, False):
            x, weight, grad = draw()
            lit, silent = (x, grad) if in_the_input else (grad, x)
            lit[(..., *bright)] *= brightness
            silent[(..., *around)] = 0
            actual, expected = ours_and_conv2d(x, weight, grad, dtype)
            assert_within_tolerance(actual[2], expected[2])


@pytest.mark.parametrize(("dtype", "brightness"), BRIGHTNESS, ids=str)
@pytest.mark.parametrize("axis", [2, 3], ids=["row", "column"])
def test_a_bright_edge_that_the_weight_looks_away_from(device, dtype, brightness, axis):
    # With only its last taps, the weight never reads the first pixel or reaches the last output.
    x, weight, grad = draw()
    weight.narrow(axis, 0, 2).zero_()
    x.select(axis, 0).mul_(brightness)
    grad.select(axis, -1).mul_(brightness)
    actual, expected = ours_and_conv2d(x, weight, grad, dtype)
    assert_within_tolerance(actual[0], expected[0])
    assert_within_tolerance(actual[1], expected[1])


@pytest.mark.parametrize(("dtype", "brightness"), BRIGHTNESS, ids=str)
@pytest.mark.parametrize(
    ("place", "field"), [("row", (2.6, 8.6)), ("column", (8.6, 2.6)), ("pixel", (2.6, 2.4))]
)
def test_the_fields_gradient_where_a_bright_place_meets_zeros(
    device, dtype, brightness, place, field
):
    x, weight, grad = (tensor.to(dtype) for tensor in draw())
    bright, around = PLACES[place]
    grad[(..., *around)] = 0
    size_of_terms = DIM * weight.double().norm() * grad.double().norm() / math.sqrt(CHANNELS)

    def gradient(function, x, weight, grad):
        sides = torch.tensor(field, dtype=torch.promote_types(x.dtype, torch.float32))
        return value_and_gradients(lambda sides: function(x, weight, field=sides), [sides], grad)[1]

    expected = gradient(reference.frac_conv2d, *in_float64([x, weight, grad]))
    x[(..., *bright)] = (x[(..., *bright)].float() * brightness).to(dtype)
    actual = gradient(frac_conv2d, x, weight, grad)
    assert_within_tolerance(actual, expected, dtype, size_of_terms.item())


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("field", "offsets"),
    [(3, [-1, 0, 1]), (2.5, [-1, 0, 1]), (7, [-3, 0, 3]), (6, [-3, -2, 0, 2, 3])],
)
def test_a_non_finite_pixel_spoils_only_what_it_reaches(device, dtype, value, field, offsets):
    x, weight, grad = (tensor.to(dtype) for tensor in draw())
    x[0, 5, 9, 10] = grad[0, 7, 9, 10] = value
    reached = torch.zeros_like(x, dtype=torch.bool)
    for down in offsets:
        for across in offsets:
            reached[0, :, 9 + down, 10 + across] = True
    found = value_and_gradients(lambda x: frac_conv2d(x, weight, field=field), [x], grad)
    for tensor in found:
        assert torch.equal(~tensor.isfinite(), reached)
