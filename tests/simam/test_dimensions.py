"""SimAM on signals and volumes."""

import pytest
import torch

from fracconv import reference, simam
from tests.support import value_and_gradients

pytestmark = pytest.mark.once_per_kind


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 11), (2, 3, 2, 4, 5)])
def test_all_of_a_channels_values_count_and_the_layout_stays(device, shape, channels_last):
    x, grad = torch.randn(2, *shape, dtype=torch.float64, device=device)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x

    def formula(x):
        variance, mean = torch.var_mean(x, tuple(range(2, x.dim())), keepdim=True)
        return x * torch.sigmoid((x - mean) ** 2 / (4 * (variance + 1e-4)) + 0.5)

    for function in (simam, reference.simam):
        found = value_and_gradients(function, [x], grad)
        torch.testing.assert_close(found, value_and_gradients(formula, [x], grad))
        assert found[0].stride() == x.stride()
    assert torch.autograd.gradcheck(simam, x.requires_grad_(), fast_mode=True)
