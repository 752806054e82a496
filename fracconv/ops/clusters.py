"""Checks SimAM's CUDA kernels on each device, and only then lets them use clusters of blocks."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fracconv import reference
from fracconv.ops.library import define
from fracconv.ops.self_check import Comparison, SelfCheck, noise
from fracconv.torch_internals import constant_when_compiled

# For the device of `like`. Clusters are off until this is called.
allow_clusters = define("_allow_clusters(Tensor like, bool allowed) -> ()")

# In float32 and channels-last, this takes a cluster forward and backward wherever there are any.
_SHAPE = (1, 32, 48, 48)
_LAMBDA = 0.1
_TOLERANCE = 1e-4

_wanted = True
_prepared: dict[torch.device, bool] = {}


def _run_small_case(device: torch.device, clusters: bool) -> tuple[Tensor, Tensor]:
    x, grad = (
        tensor.to(torch.float32, memory_format=torch.channels_last)
        for tensor in noise(device, _SHAPE, _SHAPE)
    )
    allow_clusters(x, clusters)
    try:
        output, stats = torch.ops.fracconv.simam(x, _LAMBDA)
        return output, torch.ops.fracconv.simam_backward(grad, x, stats)
    finally:
        allow_clusters(x, False)


def _compare_gate(device: torch.device) -> Iterator[Comparison]:
    """The gate's exponential and reciprocal are inline PTX."""
    expected = reference.simam(noise(device, _SHAPE)[0], _LAMBDA)
    yield _run_small_case(device, False)[0], expected, _TOLERANCE


def _compare_clusters(device: torch.device) -> Iterator[Comparison]:
    both = _run_small_case(device, True), _run_small_case(device, False)
    for found, expected in zip(*both, strict=True):
        yield found, expected, _TOLERANCE


GATE_CHECK = SelfCheck("SimAM's kernel", "SimAM runs in plain PyTorch", _compare_gate)
CLUSTER_CHECK = SelfCheck("SimAM's clusters", "SimAM runs without them", _compare_clusters)


@constant_when_compiled
def simam_kernels_work(device: torch.device) -> bool:
    """Until the checks have had a chance to run, the kernels are used without clusters."""
    works = _prepared.get(device)
    if works is None:
        works = GATE_CHECK.verdict(device)
        if works is None:
            return True
        allowed = works and _wanted and CLUSTER_CHECK.verdict(device)
        if allowed is not None:
            allow_clusters(torch.empty(0, device=device), allowed)
            _prepared[device] = works
    return works


def want_clusters(wanted: bool) -> bool:
    """Returns the setting that it replaces."""
    global _wanted
    before, _wanted = _wanted, wanted
    # At once, because compiled models do not ask again.
    for device in list(_prepared) if wanted != before else ():
        del _prepared[device]
        allow_clusters(torch.empty(0, device=device), False)
        simam_kernels_work(device)
    return before
