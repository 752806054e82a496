"""Runs the CUDA kernels on CPU tensors, for tests only."""

import contextlib
import functools
import importlib.util
import warnings

from tools.native import ROOT

# name: (reversed order, shared bytes a block, multiprocessors, clusters). The first is an H100.
# The second is small and old, so that small tensors reach the routes that large ones take there.
DEVICES = {
    "emulated": (False, 227 * 1024, 132, True),
    "emulated-reversed": (True, 64 * 1024, 1, False),
}


@functools.cache
def module():
    from filelock import FileLock

    from tests.emulator.build import build

    (ROOT / "build").mkdir(exist_ok=True)
    with FileLock(ROOT / "build" / "emulator.lock"):
        spec = importlib.util.spec_from_file_location("_emulator", build())
        emulator = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(emulator)
    return emulator


@contextlib.contextmanager
def attached(name):
    import torch

    from fracconv.ops.cuda_conv import routes

    emulator = module()
    with torch.library._scoped_library("fracconv", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("frac_conv2d", routes.forward, "CPU")
            library.impl("frac_conv2d_backward", routes.backward, "CPU")
            emulator.attach(*DEVICES[name])
        try:
            yield emulator
        finally:
            emulator.detach()
