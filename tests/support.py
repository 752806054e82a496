"""Tolerances, memory layouts and gradients, as every op's tests use them."""

import os
import subprocess
import sys

import torch

from tools.native import ROOT

# Relative L2 error against float64 on the same inputs, as docs/operators.md promises.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DENSE = ["contiguous", "channels_last"]
LAYOUTS = [*DENSE, "misaligned", "misaligned_channels_last", "sliced", "transposed"]


def laid_out(tensor, layout):
    """The same values in other strides."""
    _, c, h, w = tensor.shape
    buffer = torch.full(
        (2 * tensor.numel() + 1,), torch.nan, dtype=tensor.dtype, device=tensor.device
    )
    strides, offset = {
        "contiguous": ((c * h * w, h * w, w, 1), 0),
        "channels_last": ((c * h * w, 1, w * c, c), 0),
        "misaligned": ((c * h * w, h * w, w, 1), 1),
        "misaligned_channels_last": ((c * h * w, 1, w * c, c), 1),
        "sliced": ((2 * c * h * w, 1, 2 * w * c, 2 * c), 0),
        "transposed": ((c * h * w, h * w, 1, h), 0),
    }[layout]
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


def assert_within_tolerance(actual, expected, dtype=None, size=None):
    """`size` replaces the norm of `expected`, for a sum that cancels."""
    assert actual.shape == expected.shape
    error = (actual.detach().cpu().double() - expected.detach().cpu()).norm().item()
    size = max(expected.norm().item(), size or 0)
    assert error <= TOLERANCE[dtype or actual.dtype] * size, f"error {error:.3g} of {size:.3g}"


def value_and_gradients(function, inputs, grad_output):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad_output)]


def in_float64(tensors):
    return [tensor.detach().cpu().double() for tensor in tensors]


def run_python(code, cwd=ROOT, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
