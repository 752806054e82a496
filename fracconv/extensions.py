"""Loads the compiled modules, and says why when one cannot be used."""

import functools
import importlib
import importlib.util
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

FOLDER = Path(__file__).resolve().parent
_REINSTALL = "reinstall fracconv with `pip install --force-reinstall --no-deps --no-cache-dir`"


class Extension(NamedTuple):
    module: ModuleType | None
    problem: str | None = None


@functools.cache
def load(device_type: str) -> Extension:
    """Importing a module registers its kernels. `device_type` is "cpu" or "cuda"."""
    name = f"fracconv._{device_type}"
    if importlib.util.find_spec(name) is None:
        return Extension(None, _why_missing(device_type))
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        return Extension(None, f"{name} is built but will not load ({error}); {_REINSTALL}")
    if device_type == "cpu" and (wanted := os.environ.get("FRACCONV_CPU_ISA")):
        if wanted not in module.instruction_sets():
            raise ValueError(
                f"FRACCONV_CPU_ISA must be one of {module.instruction_sets()} on this processor, "
                f"got {wanted!r}"
            )
        module.set_instruction_set(wanted)
    return Extension(module)


def _why_missing(device_type: str) -> str:
    for entry in sys.path:
        other = Path(entry, "fracconv")
        if any((other / f"_{device_type}{suffix}").is_file() for suffix in EXTENSION_SUFFIXES):
            return (
                f"the source folder {FOLDER} hides the installed copy in {other}; run from "
                "another folder, or build in place with `pip install -e .`"
            )
    compiler = (
        "a C++ compiler (GCC or Clang)"
        if device_type == "cpu"
        else "the CUDA toolkit (nvcc 12 or newer)"
    )
    return (
        f"the {device_type.upper()} kernels were not built; install {compiler}, then {_REINSTALL}"
    )


@functools.cache
def problem(device_type: str, index: int | None) -> str | None:
    """Why the kernels cannot run on this device, with the cure; None if they can."""
    module, reason = load(device_type)
    if module is None or device_type == "cpu":
        return reason
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    index = torch.cuda.current_device() if index is None else index
    error = module.device_error(index)
    if error is None:
        return None
    major, minor = torch.cuda.get_device_capability(index)
    return (
        f"the kernels, built for {module.architectures}, cannot run on this GPU ({error}); set "
        f"TORCH_CUDA_ARCH_LIST={major}.{minor}, use an nvcc no newer than the driver, "
        f"and {_REINSTALL}"
    )
