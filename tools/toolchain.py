"""Finds the compilers and the headers that the native modules are built with."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# Every GPU from sm_75 to sm_12x runs the machine code of one of these.
DEFAULT_ARCHITECTURES = ("75", "80", "86", "89", "90", "100", "110", "120")
OLDEST_ARCHITECTURE = 75


class Missing(Exception):
    """Why a compiler cannot be used. The install goes on without what it would build."""


def find_cxx() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "c++"))
    if sys.platform == "win32":
        raise Missing("the kernels need GCC's or Clang's vector types, which MSVC lacks")
    if not (command and shutil.which(command[0])):
        raise Missing("no C++ compiler found")
    probe = [*command, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    if subprocess.run(probe, input=b"#include <span>", capture_output=True).returncode:
        raise Missing(f"{command[0]} cannot compile C++20")
    return command


def is_gcc(cxx: list[str]) -> bool:
    version = subprocess.run([*cxx, "--version"], capture_output=True, text=True, check=True)
    return "Free Software Foundation" in version.stdout


def find_ninja() -> str:
    # Beside the interpreter first: a virtual environment need not be activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return shutil.which("ninja", path=path) or "ninja"


def package_folder(name: str) -> Path:
    """Locates a package without importing it, which for torch takes seconds."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"building fracconv needs the package {name}")
    return Path(spec.origin).parent


@dataclass(frozen=True)
class Cuda:
    nvcc: str

    def ask(self, *arguments: str) -> str:
        result = subprocess.run([self.nvcc, *arguments], capture_output=True, text=True, check=True)
        return result.stdout + result.stderr

    def library_flags(self) -> list[str]:
        """Where the CUDA runtime is, by nvcc's own account: the nvcc on PATH may be a wrapper."""
        settings = self.ask("--dryrun", "-c", "-x", "cu", os.devnull)
        lines = re.findall(r"^#\$ LIBRARIES=(.*)$", settings, re.MULTILINE)
        return [flag for line in lines for flag in shlex.split(line)]

    def architectures(self) -> list[str]:
        """Such as ["sm_80", "sm_90", "compute_90"], where compute_ means PTX."""
        known = re.findall(r"sm_(\d+)", self.ask("--list-gpu-code"))
        requested = re.split(r"[;,\s]+", os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip())
        if requested == [""]:
            numbers = [number for number in DEFAULT_ARCHITECTURES if number in known]
            return [*(f"sm_{number}" for number in numbers), f"compute_{numbers[-1]}"]
        names = []
        for entry in filter(None, requested):
            match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
            if match is None:
                raise ValueError(
                    f"TORCH_CUDA_ARCH_LIST must look like '8.6;9.0+PTX', got {entry!r}"
                )
            number = match[1] + match[2]
            # Container images list every GPU that their torch was built for.
            if number in known and int(number) >= OLDEST_ARCHITECTURE:
                names += [f"sm_{number}", *([f"compute_{number}"] if match[3] else [])]
        if not names:
            raise ValueError(
                f"TORCH_CUDA_ARCH_LIST has no GPU from 7.5 on that this nvcc knows: {requested}"
            )
        return list(dict.fromkeys(names))


def find_cuda() -> Cuda:
    if os.environ.get("FRACCONV_BUILD_CUDA") == "0":
        raise Missing("FRACCONV_BUILD_CUDA is 0")
    home = os.environ.get("CUDA_HOME")
    for candidate in (home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"):
        if candidate and (nvcc := shutil.which(candidate)):
            if "c++20" not in Cuda(nvcc).ask("--help"):
                raise Missing(f"{nvcc} is older than CUDA 12")
            return Cuda(nvcc)
    raise Missing("no nvcc found")
