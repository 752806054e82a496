"""Calls of each kernel, with results from float64 PyTorch or from the original assigners."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.scenes import as_aligned, make_scene
from fracconv import reference
from fracconv.assign_options import rule_options
from tools.native import ROOT

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
LAYOUTS = (torch.contiguous_format, torch.channels_last)


class Result(NamedTuple):
    like: Tensor  # The kernel gets a tensor of this type and layout.
    expected: Tensor | None = None  # None for what it only keeps for its backward pass.


class Case(NamedTuple):
    op: str
    name: str
    arguments: dict[str, Any]
    results: dict[str, Result]


def differentiated(function: Any, grad: Tensor, **inputs: Tensor) -> dict[str, Result]:
    leaves = [tensor.double().requires_grad_() for tensor in map(Tensor.detach, inputs.values())]
    output = function(*leaves)
    grads = torch.autograd.grad(output, leaves, grad.double())
    return {"output": Result(grad, output.detach())} | {
        f"grad_{name}": Result(tensor, found)
        for (name, tensor), found in zip(inputs.items(), grads, strict=True)
    }


def draw(shape: tuple[int, ...], dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    return torch.randn(shape).to(dtype).contiguous(memory_format=layout)


def convolution(
    name: str,
    x: Tensor,
    weight: Tensor,
    grad: Tensor,
    field: tuple[float, float],
    stride: int = 1,
) -> Case:
    groups, bias = x.shape[1] // weight.shape[1], torch.randn(len(weight)).to(x.dtype)
    inputs = {"input": x, "weight": weight, "field": torch.tensor(field, dtype=torch.float64)}

    def function(x: Tensor, weight: Tensor, field: Tensor) -> Tensor:
        return reference.frac_conv2d(
            x, weight, bias.double(), field=field, stride=stride, groups=groups
        )

    results = differentiated(function, grad, **inputs)
    # The field's gradient is a sum that cancels, so its relative error means little in other types.
    if x.dtype != torch.float64:
        del results["grad_field"]
    options = {"bias": bias, "grad_output": grad, "stride": stride, "groups": groups}
    return Case("conv", name, inputs | options, results)


def convolutions() -> Iterator[Case]:
    layers = {  # Channels in and out, groups, field, stride.
        "Winograd on both axes": (20, 26, 1, (2.6, 2.4), 1),
        "Winograd and interpolation": (52, 9, 1, (2.4, 10.75), 1),
        "dilated": (16, 16, 1, (5, 5), 1),
        "strided": (13, 16, 1, (6.3, 12.4), 2),
        "outer taps off the map": (8, 8, 1, (1e30, 2.5), 1),
        "three groups": (36, 24, 3, (2.6, 4.4), 1),
        "narrow groups": (18, 18, 9, (2.6, 4.4), 1),
        "depthwise": (21, 21, 21, (2.4, 10.75), 1),
        "depthwise and strided": (8, 8, 8, (3, 3), 2),
    }
    for name, dtype, layout in itertools.product(layers, DTYPES, LAYOUTS):
        inputs, outputs, groups, field, stride = layers[name]
        x = draw((2, inputs, 18, 22), dtype, layout)
        weight = draw((outputs, inputs // groups, 3, 3), dtype, layout)
        grad = draw((2, outputs, 18 // stride, 22 // stride), dtype, layout)
        yield convolution(f"{name}, {dtype}, {layout}", x, weight, grad, field, stride)

    x, grad = torch.randn(2, 2, 16, 20, 20)
    x[:, :, 9] *= 1e5
    grad[:, :, 8:11] = 0
    yield convolution("a bright row", x, torch.randn(16, 16, 3, 3), grad, (2.6, 2.4))


def simams() -> Iterator[Case]:
    shapes = (2, 5, 3, 3), (2, 19, 13, 17), (1, 3, 150, 170)
    for shape, dtype, layout in itertools.product(shapes, DTYPES, LAYOUTS):
        x, grad = draw(shape, dtype, layout) + 3, draw(shape, dtype, layout)
        results = differentiated(lambda x: reference.simam(x, 1e-4), grad, input=x)
        real = torch.promote_types(dtype, torch.float32)
        results["stats"] = Result(torch.empty(*shape[:2], 2, dtype=real))
        arguments = {"input": x, "grad_output": grad, "e_lambda": 1e-4}
        yield Case("simam", f"{shape}, {dtype}, {layout}", arguments, results)


def norms() -> Iterator[Case]:
    def function(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.silu(F.batch_norm(x, None, None, weight, bias, training=True, eps=1e-3))

    for dtype in DTYPES:
        x, grad = (draw((3, 19, 13, 17), dtype, torch.channels_last) for _ in range(2))
        weight, bias = torch.randn(2, 19, dtype=torch.promote_types(dtype, torch.float32))
        inputs = {"input": x, "weight": weight, "bias": bias}
        results = differentiated(function, grad, **inputs)
        variance, mean = torch.var_mean(x.double(), (0, 2, 3), correction=0)
        results |= {"mean": Result(bias, mean), "variance": Result(bias, variance)}
        yield Case("norm", str(dtype), inputs | {"grad_output": grad, "eps": 1e-3}, results)


def assigned(gt_index: Tensor, values: Tensor, dtype: torch.dtype) -> dict[str, Result]:
    return {"gt_index": Result(gt_index, gt_index), "values": Result(values.to(dtype), values)}


def assignments() -> Iterator[Case]:
    saved: dict[str, dict[str, Any]] = {}
    with np.load(ROOT / "tests/assign/originals.npz") as archive:
        for key in archive:
            name, argument = key.rsplit(".", 1)
            saved.setdefault(name, {})[argument] = torch.tensor(archive[key])
    for name, tensors in saved.items():
        results = assigned(tensors.pop("gt_index"), tensors.pop("iou"), torch.float32)
        top_m = int(tensors.pop("top_m")) if "top_m" in tensors else None
        options = rule_options(name.split(".")[0], top_m, keep_fraction=1)
        if options.soft_labels:
            tensors.pop("obj_logits", None)
        yield Case("dynamic_k", name, tensors | options._asdict(), results)

    settings: dict[str, Any] = {"top_k": 13, "alpha": 1, "beta": 6, "min_side": 16, "eps": 1e-9}
    for rotated, dtype in itertools.product((False, True), DTYPES[:2]):
        scene = as_aligned(make_scene(2, 9, 5, size=(160, 192), dtype=dtype), rotated)
        in_float64 = [tensor.double() if tensor.is_floating_point() else tensor for tensor in scene]
        results = assigned(*reference.task_aligned_assign(*in_float64, **settings), dtype)
        yield Case("task_aligned", f"{rotated=}, {dtype}", scene._asdict() | settings, results)


def all_cases() -> Iterator[Case]:
    torch.manual_seed(0)
    return itertools.chain(convolutions(), simams(), norms(), assignments())
