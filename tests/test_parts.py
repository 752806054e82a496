"""SimAM, the fused norm and the assignments keep many threads busy, with the same results."""

from functools import partial

import pytest
import torch

from benchmarks.scenes import as_aligned, make_scene
from fracconv import batch_norm_silu, dynamic_k_assign, extensions, simam, task_aligned_assign

pytestmark = pytest.mark.backends("cpu")
MAPS = [(1, 16, 160, 160), (1, 24, 80, 80), (1, 256, 40, 40), (1, 1024, 13, 13), (3, 96, 20, 20)]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


def on_64_threads(function):
    """Its results, and into how many even parts each of its shared loops was cut."""
    results = []
    parts = extensions.load("cpu").module.count_parts(64, lambda: results.extend(function()))
    return results, parts


def both_passes(function, shape, layout, dtype=torch.float32):
    x, grad = (torch.randn(shape).to(dtype, memory_format=layout) for _ in range(2))
    x.requires_grad_()
    return lambda: [y := function(x), *torch.autograd.grad(y, x, grad)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [*MAPS, (1, 3, 320, 320), (4, 512, 5, 5), (65, 32, 48, 48)])
def test_simam(device, shape, layout, dtype):
    run = both_passes(simam, shape, LAYOUTS[layout], dtype)
    results, parts = on_64_threads(run)
    if shape != (4, 512, 5, 5) or layout == "contiguous":  # Too little for two sweeps of threads.
        assert len(parts) >= 2
        assert min(parts) >= 32
    torch.testing.assert_close(results, run())


@pytest.mark.parametrize("shape", [*MAPS, (1, 384, 10, 10), (8, 48, 80, 80)])
def test_norm(device, shape):
    norm = partial(batch_norm_silu, norm=torch.nn.BatchNorm2d(shape[1]))
    run = both_passes(norm, shape, torch.channels_last)
    results, parts = on_64_threads(run)
    assert len(parts) == 4
    assert min(parts) >= 32
    assert all(map(torch.equal, results, run()))


@pytest.mark.parametrize(("images", "boxes"), [(1, 40), (4, 24), (16, 7), (67, 20)])
@pytest.mark.parametrize("rule", ["yolox", "mmdet", "rtmdet", "filtered", "task-aligned"])
def test_assignments(device, images, boxes, rule):
    scene = make_scene(images, boxes, 20, (640, 640) if images < 64 else (320, 320))
    if rule == "task-aligned":
        run = partial(task_aligned_assign, *as_aligned(scene))
    else:
        options = {"keep_fraction": 0.3} if rule == "filtered" else {"rule": rule}
        run = partial(dynamic_k_assign, *scene, **options)
    results, parts = on_64_threads(run)
    # The short steps that list an image's pool and its matches have a part for each image.
    finer = [count for count in parts if count != images % 64]
    assert finer
    assert min(finer) >= 32
    assert all(map(torch.equal, results, run()))
