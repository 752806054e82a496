"""The fused kernel for Hopper GPUs, which small tensors reach only when told to."""

import math

import pytest
import torch

from fracconv import frac_conv2d
from fracconv.ops.cuda_conv import fused as route
from fracconv.ops.cuda_conv import plan
from tests import emulator, support
from tests.conv.cases import check
from tests.support import DENSE

pytestmark = pytest.mark.backends("emulated", "cuda")


@pytest.fixture
def fused_calls(device, backend_name, monkeypatch):
    if backend_name == "cuda" and not route._hopper_multiprocessors(device):
        pytest.skip("needs a Hopper GPU")
    if backend_name != "cuda":  # A Hopper GPU's shared memory, in either order.
        emulator.module().set_shared_bytes(227 * 1024)
    calls, op = [], route._fused_conv
    monkeypatch.setattr(route, "_hopper_multiprocessors", lambda device: 132)
    monkeypatch.setattr(plan, "fused_kernel_wins", lambda *arguments: True)
    monkeypatch.setattr(route, "_fused_conv", lambda *arguments: calls.append(1) or op(*arguments))
    return calls


@pytest.fixture
def tf32(monkeypatch):
    # TF32 has the significand of float16.
    monkeypatch.setitem(support.TOLERANCE, torch.float32, support.TOLERANCE[torch.float16])
    with torch.backends.cudnn.flags(
        enabled=torch.backends.cudnn.enabled, deterministic=True, allow_tf32=True
    ):
        yield


@pytest.mark.small
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("outputs", [32, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_dtype_layout_and_tile_width(device, fused_calls, tf32, dtype, layout, outputs):
    check(device, (2, 32, 9, 16), outputs, (2.6, 10.75), dtype=dtype, layout=layout)
    assert len(fused_calls) == 2


@pytest.mark.parametrize("learned", [False, True], ids=["fixed", "learned"])
@pytest.mark.parametrize(
    ("shape", "outputs", "field"),
    [
        ((3, 64, 13, 13), 104, (6.3, 12.4)),
        ((1, 32, 3, 256), 8, (3.0, 301.5)),
        ((2, 32, 50, 3), 32, (41.2, 1.0)),
        ((70, 32, 1, 1), 32, (1.5, 2.5)),
        ((2, 32, 7, 22), 136, (1e9, 9.0)),
        ((2, 32, 7, 22), 32, (13.5, 1e9)),
    ],
)
def test_odd_maps_and_far_taps(device, fused_calls, shape, outputs, field, learned):
    check(
        device, shape, outputs, field, dtype=torch.float16, learned=learned, layout=DENSE[learned]
    )
    assert fused_calls


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_blocks_that_take_several_tiles(device, fused_calls, tf32, dtype):
    check(device, (12, 32, 40, 40), 256, (6.3, 12.4), dtype=dtype)
    assert len(fused_calls) == 2


def test_nan_reaches_neither_other_images_nor_the_far_end_of_a_row(device, fused_calls):
    x, weight = torch.randn(3, 32, 6, 12).half(), torch.randn(8, 32, 3, 3).half()
    x[1, :, :, 0] = math.nan
    expected = torch.zeros(3, 8, 6, 12, dtype=torch.bool)
    expected[1, :, :, [0, 2, 3]] = True
    assert torch.equal(
        frac_conv2d(x.to(device), weight.to(device), field=(2.5, 5.5)).isnan().cpu(), expected
    )
    assert (
        frac_conv2d(
            x[:1].to(device), weight.to(device), field=torch.tensor([1e9, math.inf], device=device)
        )
        .isnan()
        .all()
    )
    assert len(fused_calls) == 2


def test_float32_without_tf32_keeps_its_precision(device, fused_calls):
    check(device, (1, 32, 5, 8), 32, (2.6, 10.75))
    assert not fused_calls
