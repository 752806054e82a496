"""The kernels and the fake kernels each pick an output's layout. They must pick the same."""

import itertools

import pytest
import torch

from fracconv import frac_conv2d, simam
from fracconv.layout import empty_map

pytestmark = [pytest.mark.backends("cpu", "cuda"), pytest.mark.once_per_kind]


def test_for_every_order_of_strides_and_every_axis_of_size_one(device):
    for shape in itertools.product([1, 2], [1, 3], [1, 4], [1, 5]):
        weight = torch.ones(2, shape[1], 3, 3, device=device)
        orders = itertools.permutations(range(4))
        maps = [torch.empty_permuted(shape, order, device=device).zero_() for order in orders]
        for x in [*maps, torch.zeros((), device=device).expand(shape)]:
            for output in (simam(x), frac_conv2d(x, weight, field=2.5)):
                expected = empty_map(x, output.shape)
                for axis in (axis for axis in range(4) if output.shape[axis] > 1):
                    assert output.stride(axis) == expected.stride(axis), (shape, x.stride())
