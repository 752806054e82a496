"""The definition, against torchvision. The kernels and the fallback are tested against it."""

import pytest
import torch

from fracconv import reference
from tests.conv.test_values import through_deform_conv2d
from tests.support import value_and_gradients


@pytest.mark.parametrize(
    ("taps", "field", "stride", "groups"),
    [
        ((3, 3), (2.6, 6.4), (1, 1), 1),
        ((3, 3), (3, 1), (2, 1), 2),
        ((2, 5), (4.5, 40), (1, 3), 4),
        ((1, 4), (7, 4), (2, 2), 1),
    ],
)
def test_it_is_deform_conv2d_with_constant_offsets(taps, field, stride, groups):
    torch.manual_seed(0)
    shapes = (2, 4, 7, 9), (4, 4 // groups, *taps), (4,)
    tensors = [*(torch.randn(shape).double() for shape in shapes), torch.tensor(field).double()]
    grad = torch.randn(2, 4, -(-7 // stride[0]), -(-9 // stride[1])).double()

    def results(function):
        return value_and_gradients(
            lambda *t: function(*t[:3], field=t[3], stride=stride, groups=groups), tensors, grad
        )

    torch.testing.assert_close(results(reference.frac_conv2d), results(through_deform_conv2d))
