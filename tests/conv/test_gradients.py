import itertools

import pytest
import torch

from fracconv import frac_conv2d, reference
from tests.support import assert_within_tolerance, in_float64, value_and_gradients


def arguments(device, groups, field=(2.6, 4.4)):
    shapes = (1, 2, 3, 4), (2, 2 // groups, 3, 3), (2,)
    tensors = [
        *(torch.randn(shape, dtype=torch.float64) for shape in shapes),
        torch.tensor(field).double(),
    ]
    return [tensor.to(device).requires_grad_() for tensor in tensors]


def convolution(groups, stride=1, function=frac_conv2d):
    return lambda x, weight, bias, field=(2.6, 4.4): function(
        x, weight, bias, field=field, stride=stride, groups=groups
    )


@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (1, 2), (2, 1)])
@pytest.mark.parametrize("count", [3, 4], ids=["fixed", "learned"])
def test_gradcheck_and_gradgradcheck(device, groups, stride, count):
    inputs = arguments(device, groups)[:count]
    assert torch.autograd.gradcheck(convolution(groups, stride), inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(convolution(groups, stride), inputs, fast_mode=True)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("field", [(3.0, 3.0), (1.0, 5.0)])
def test_on_a_pixel_the_gradient_is_that_of_a_growing_field(device, groups, field):
    *tensors, field = arguments(device, groups, field)
    total = lambda sides: convolution(groups)(*tensors, sides).sum()  # noqa: E731
    steps = torch.eye(2, device=device, dtype=torch.float64) * 1e-7
    expected = torch.stack([(total(field + step) - total(field)) / 1e-7 for step in steps])
    assert expected.abs().min() > 1e-3
    torch.testing.assert_close(
        torch.autograd.grad(total(field), field)[0], expected, rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("groups", [1, 2])
def test_a_field_under_one_acts_as_one_with_no_gradient(device, groups):
    *tensors, field = arguments(device, groups, (0.25, 2.5))
    output = convolution(groups)(*tensors, field)
    torch.testing.assert_close(output, convolution(groups)(*tensors, (1, 2.5)))
    (grad,) = torch.autograd.grad(output.sum(), field)
    assert grad[0] == 0
    assert grad[1] != 0


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("learned", [False, True], ids=["fixed", "learned"])
def test_any_subset_of_the_gradients(device, groups, learned):
    inputs = arguments(device, groups)[: 3 + learned]
    grad = torch.randn(1, 2, 3, 4, dtype=torch.float64)
    expected = value_and_gradients(
        convolution(groups, function=reference.frac_conv2d), in_float64(inputs), grad
    )[1:]
    for needed in list(itertools.product([False, True], repeat=len(inputs)))[1:]:
        leaves = [
            tensor.detach().requires_grad_(need)
            for tensor, need in zip(inputs, needed, strict=True)
        ]
        convolution(groups)(*leaves).backward(grad.to(device))
        for leaf, wanted in itertools.compress(zip(leaves, expected, strict=True), needed):
            assert_within_tolerance(leaf.grad, wanted)


def test_second_derivatives_when_the_weight_comes_from_the_input(device):
    def loss(x):
        return frac_conv2d(x, x[:, :, :, :3] * 2, field=(2.6, 4.4)).square().sum()

    x = arguments(device, 1)[0]
    plain, differentiable = (
        torch.autograd.grad(loss(x), x, create_graph=flag)[0] for flag in (False, True)
    )
    torch.testing.assert_close(differentiable, plain)
