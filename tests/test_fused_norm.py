import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fracconv.ops.norm import batch_norm_silu

pytestmark = pytest.mark.backends("cpu")


def results(function, x, norm, grad):
    x = x.detach().requires_grad_()
    y = function(x, norm)
    gradients = torch.autograd.grad(y, [x, norm.weight, norm.bias], grad.to(y.dtype))
    return y, *gradients, norm.running_mean, norm.running_var, norm.num_batches_tracked


def unfused(x, norm):
    return torch.nn.functional.silu(norm(x))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 8e-3)])
@given(channels=st.sampled_from([2, 7, 24, 64, 101]), side=st.integers(2, 45), offset=st.booleans())
def test_it_is_batch_norm_then_silu(device, dtype, tolerance, channels, side, offset):
    x, grad = torch.randn(2, 3, side, side + 1, channels).movedim(-1, 2).to(dtype)
    x = x + 30 * offset
    norm = torch.nn.BatchNorm2d(channels)
    torch.nn.init.normal_(norm.weight)
    torch.nn.init.normal_(norm.bias)
    expected = results(unfused, x.double(), copy.deepcopy(norm).double(), grad)
    found = results(batch_norm_silu, x, norm, grad)
    assert "Fused" in found[0].grad_fn.name()
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def test_it_can_be_differentiated_twice(device):
    x = torch.randn(2, 3, 3, 4).movedim(-1, 1).requires_grad_()
    second = []
    for function in (batch_norm_silu, unfused):
        y = function(x, torch.nn.BatchNorm2d(4))
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        second += torch.autograd.grad(first.square().sum(), x)
    torch.testing.assert_close(*second, atol=1e-4, rtol=1e-4)
