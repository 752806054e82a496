"""Offsets past 2^31 elements, and grids past 65,535 blocks.

Only the last image of each tensor is filled in and checked. The emulator runs just the blocks at
the ends of each grid, so the rest of that memory is never touched.
"""

import pytest
import torch

from benchmarks.scenes import make_scene
from fracconv import dynamic_k_assign, force_gpu_route, frac_conv2d, reference, simam
from tests import emulator
from tests.support import DENSE, assert_within_tolerance, in_float64, value_and_gradients

pytestmark = [
    pytest.mark.backends("emulated", "cuda"),
    pytest.mark.heavy,
    pytest.mark.xdist_group("large"),
]
IMAGE = (16, 16, 16)
BATCH = 2**31 // 16**3 + 2


@pytest.fixture(autouse=True)
def sparse(device):
    torch.use_deterministic_algorithms(False)  # It would fill every new tensor.
    if device.type == "cpu":
        emulator.module().run_only_outer_blocks(160)
    elif torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GB of GPU memory")
    yield
    if device.type == "cpu":
        assert emulator.module().largest_grid() > 65535
    else:
        torch.cuda.empty_cache()


def huge(device, layout, shape=(BATCH, *IMAGE)):
    memory_format = torch.channels_last if layout == "channels_last" else torch.contiguous_format
    tensor = torch.empty(shape, device=device, dtype=torch.bfloat16, memory_format=memory_format)
    tensor[-1] = torch.randn(shape[1:])
    return tensor


def check_last_image(function, oracle, x, grad):
    expected = value_and_gradients(oracle, in_float64([x[-1:]]), grad[-1:].cpu().double())
    for found, wanted in zip(value_and_gradients(function, [x], grad), expected, strict=True):
        assert_within_tolerance(found[-1:], wanted)


@pytest.mark.parametrize("layout", DENSE)
def test_simam(device, layout):
    check_last_image(simam, reference.simam, huge(device, layout), huge(device, layout))


@pytest.mark.parametrize("layout", DENSE)
def test_depthwise_convolution(device, layout):
    weight = torch.randn(16, 1, 3, 3).bfloat16()
    check_last_image(
        lambda x: frac_conv2d(x, weight.to(x), field=(2.6, 6.4), groups=16),
        lambda x: reference.frac_conv2d(x, weight.to(x), field=(2.6, 6.4), groups=16),
        huge(device, layout),
        huge(device, layout),
    )


@pytest.mark.once_per_kind
def test_fused_convolution(device):
    weight = torch.randn(16, 16, 3, 3).bfloat16()
    with force_gpu_route("mma"):
        check_last_image(
            lambda x: frac_conv2d(x, weight.to(x), field=(2.6, 6.4)),
            lambda x: reference.frac_conv2d(x, weight.to(x), field=(2.6, 6.4)),
            huge(device, "channels_last"),
            huge(device, "channels_last"),
        )


def test_columns(device):
    # At field (1, 3) the middle one of three taps is the pixel itself.
    x = huge(device, "channels_last", (BATCH // 3 + 2, *IMAGE))
    sampling = None, 1.0, 3.0, 1, 3, 1, 1, 1, 0
    columns = torch.ops.fracconv._sample_taps(x, *sampling, 16)
    assert columns.numel() > 2**31
    assert torch.equal(columns[-1, 16:32], x[-1])
    spread = torch.empty_like(x)
    torch.ops.fracconv._spread_taps(spread, columns, x, *sampling, False, False)
    assert_within_tolerance(spread[-1, :, :, 1:-1], 3 * x[-1, :, :, 1:-1].cpu().double())


@pytest.mark.backends("cuda")
def test_dense_convolution_in_chunks(device):
    weight, field = torch.randn(16, 16, 3, 3).bfloat16(), torch.tensor([2.6, 6.4])
    check_last_image(
        lambda x: frac_conv2d(x, weight.to(x), field=field.to(x.device)),
        lambda x: reference.frac_conv2d(x, weight.to(x), field=field),
        huge(device, "channels_last"),
        huge(device, "channels_last"),
    )


def test_assignment(device):
    batch, scene = 70_000, make_scene(1, 2, 3, (64, 64), device=device, dtype=torch.bfloat16)
    images = [
        tensor
        if tensor.dim() < 2 or tensor is scene.points
        else tensor.expand(batch, *tensor.shape[1:])
        for tensor in scene
    ]
    # Logits whose images lie 2^15 elements apart.
    images[1] = scene.cls_logits.new_empty(batch * 2**15).as_strided(images[1].shape, (2**15, 3, 1))
    images[1][-200:] = images[1][:200] = scene.cls_logits
    expected = reference.dynamic_k_assign(*scene, keep_fraction=0.5)
    found = dynamic_k_assign(*images, keep_fraction=0.5)
    assert (expected.gt_index >= 0).any()
    torch.testing.assert_close([result[-1:] for result in found], list(expected))
