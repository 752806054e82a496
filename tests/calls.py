"""One ordinary call of each op, for the tests that treat them alike."""

import torch

from benchmarks.scenes import as_aligned, make_scene
from fracconv import dynamic_k_assign, frac_conv2d, simam, task_aligned_assign
from tests.support import laid_out, value_and_gradients

DIFFERENTIABLE = ["conv", "conv-learned", "depthwise-learned", "simam"]
CALLS = [*DIFFERENTIABLE, "assign", "assign-filtered", "assign-aligned"]


def make_call(name, device, size=(2, 12, 20), layout="channels_last", dtype=torch.float32):
    """Returns a function of tensors, and fresh random arguments for it."""
    batch, height, width = size
    if name.startswith("assign"):
        keep_fraction = 1 / 3 if name == "assign-filtered" else 1.0
        seed = int(torch.randint(999, ()))
        scene = make_scene(
            batch, width // 2, 3, (8 * height, 8 * width), seed=seed, device=device, dtype=dtype
        )
        if name == "assign-aligned":
            scene = as_aligned(scene, rotated=True)
            return lambda *tensors: tuple(task_aligned_assign(*tensors, keep_k=3)), list(scene)
        return lambda *tensors: tuple(
            dynamic_k_assign(*tensors, keep_fraction=keep_fraction)
        ), list(scene)
    x = laid_out(torch.randn(batch, 8, height, width).to(device, dtype), layout).clone()
    if name == "simam":
        return lambda x: simam(x, 0.1), [x]
    groups = 8 if name.startswith("depthwise") else 1
    tensors = [x, torch.randn(8, 8 // groups, 3, 3).to(x), torch.randn(8).to(x)]
    if name.endswith("learned"):
        tensors.append(torch.tensor([2.1, 6.1], device=device) + torch.rand(2).to(device) / 2)
    return lambda x, weight, bias, field=(2.6, 6.4): frac_conv2d(
        x, weight, bias, field=field, groups=groups
    ), tensors


def results_of(name, function, tensors):
    """The outputs, and the gradients if there are any."""
    if name not in DIFFERENTIABLE:
        return list(function(*tensors))
    return value_and_gradients(function, tensors, tensors[0].detach().cos())
