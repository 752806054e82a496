"""Runs the CUDA kernels on CPU tensors, for tests only."""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Iterator
from types import ModuleType
from unittest import mock

from tests.emulator.cards import CARDS, Card
from tools.native import ROOT

DEVICES = {
    "emulated": CARDS["H100"],
    # Small and old, so that small tensors reach the routes that large ones take there.
    "emulated-reversed": CARDS["T4"]._replace(multiprocessors=1, reversed=True),
    # Clusters, but little shared memory. It runs only the tests that name it in `backends`.
    "emulated-sm120": CARDS["RTX 5090"]._replace(reversed=True),
}


def module(traced: bool = False) -> ModuleType:
    """The `traced` build is slower, and can count memory accesses."""
    return _load(traced)


@functools.cache
def _load(traced: bool) -> ModuleType:
    from filelock import FileLock

    from tests.emulator.build import build

    (ROOT / "build").mkdir(exist_ok=True)
    with FileLock(ROOT / "build" / "emulator.lock"):
        # pybind11 hands back the module that it made before, if the name is the same.
        name = "traced._emulator" if traced else "_emulator"
        spec = importlib.util.spec_from_file_location(name, build(traced))
        assert spec
        assert spec.loader
        emulator = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(emulator)
    return emulator


@contextlib.contextmanager
def attached(card: str | Card, traced: bool = False) -> Iterator[ModuleType]:
    """The fused kernels count as checked. tests/test_self_checks.py runs the checks themselves."""
    import torch

    from fracconv.ops.cuda_conv import fused, routes

    emulator = module(traced)
    with contextlib.ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("fracconv", "IMPL"))
        stack.enter_context(mock.patch.object(fused, "generation_of"))
        for check in fused.SELF_CHECKS.values():
            stack.enter_context(mock.patch.dict(check.verdicts, {torch.device("cpu"): True}))
        with _overriding():
            library.impl("frac_conv2d", routes.forward, "CPU")
            library.impl("frac_conv2d_backward", routes.backward, "CPU")
        switch_to(DEVICES[card] if isinstance(card, str) else card, traced)
        try:
            yield emulator
        finally:
            emulator.detach()


def switch_to(card: Card, traced: bool = False) -> None:
    """Inside `attached`, goes on with another GPU."""
    from fracconv.ops.cuda_conv import fused, routes

    module(traced).detach()
    with _overriding():
        module(traced).attach(card)
    fused.generation_of = lambda device: card.capability // 10
    routes.forget()


@contextlib.contextmanager
def _overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield
