"""SimAM as its paper writes it, and the comparison with that."""

import torch

from fracconv import simam
from tests.support import assert_within_tolerance, in_float64, laid_out, value_and_gradients


def formula(x, e_lambda=1e-4):
    """The paper's formula, as it is usually written. Good in float64."""
    squares = (x - x.mean((2, 3), keepdim=True)) ** 2
    variance = squares.sum((2, 3), keepdim=True) / max(x.shape[2] * x.shape[3] - 1, 1)
    return x * torch.sigmoid(squares / (4 * (variance + e_lambda)) + 0.5)


def check(x, device, dtype, layout, e_lambda=1e-4, grad_layout=None):
    x = laid_out(x.to(device, dtype), layout)
    grad = laid_out(torch.randn(x.shape).to(device, dtype), grad_layout or layout)
    x64, grad64 = in_float64([x, grad])
    actual = value_and_gradients(lambda x: simam(x, e_lambda), [x], grad)
    expected = value_and_gradients(lambda x: formula(x, e_lambda), [x64], grad64)
    for found, wanted in zip(actual, expected, strict=True):
        assert found.dtype == dtype
        assert_within_tolerance(found, wanted)
    assert torch.equal(x.cpu().double(), x64)
    assert torch.equal(grad.cpu().double(), grad64)
