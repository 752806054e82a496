"""Finds the compilers and the headers that the native modules are built with."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

# Every GPU from sm_75 to sm_12x runs the machine code of one of these.
DEFAULT_ARCHITECTURES = ("75", "80", "86", "89", "90", "100", "110", "120")
OLDEST_ARCHITECTURE = 75
# The names that torch accepts in TORCH_CUDA_ARCH_LIST, as far as our kernels go back.
FAMILIES = {
    "Turing": ["7.5+PTX"],
    "Ampere": ["8.0", "8.6+PTX"],
    "Ampere+Tegra": ["8.7"],
    "Ada": ["8.9+PTX"],
    "Hopper": ["9.0+PTX"],
    "Blackwell": ["10.0", "10.3", "12.0", "12.1+PTX"],
    "Blackwell+Tegra": ["11.0"],
}
SYSTEM_NVCC = "/usr/local/cuda/bin/nvcc"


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
        # NVIDIA's wheels keep it in lib, while their nvcc looks in lib64.
        beside = Path(self.nvcc).parent.parent / "lib"
        in_wheel = [f"-L{beside}"] if (beside / "libcudart_static.a").exists() else []
        return [*(flag for line in lines for flag in shlex.split(line)), *in_wheel]

    def problem(self) -> str | None:
        """Why it cannot compile even an empty file, such as a host compiler that is too new."""
        if "c++20" not in self.ask("--help"):
            return f"{self.nvcc} is older than CUDA 12"
        probe = [self.nvcc, "-std=c++20", "--ptx", "-x", "cu", os.devnull, "-o", "empty.ptx"]
        with tempfile.TemporaryDirectory() as folder:
            result = subprocess.run(probe, cwd=folder, capture_output=True, text=True)
        if not result.returncode:
            return None
        lines = (result.stderr + result.stdout).strip().splitlines() or ["no message"]
        return f"{self.nvcc} fails here ({next((x for x in lines if 'error' in x), lines[0])})"

    def architectures(self) -> list[str]:
        """Such as ["sm_80", "sm_90", "compute_90"], where compute_ means PTX."""
        known = re.findall(r"sm_(\d+)", self.ask("--list-gpu-code"))
        requested = re.split(r"[;,\s]+", os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip())
        if requested == [""]:
            numbers = [number for number in DEFAULT_ARCHITECTURES if number in known]
            return [*(f"sm_{number}" for number in numbers), f"compute_{numbers[-1]}"]
        names, skipped = [], []
        for entry in (one for name in requested if name for one in FAMILIES.get(name, [name])):
            match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
            number = match[1] + match[2] if match else ""
            # Container images list every GPU that their torch was built for.
            if match and number in known and int(number) >= OLDEST_ARCHITECTURE:
                names += [f"sm_{number}", *([f"compute_{number}"] if match[3] else [])]
            else:
                skipped.append(entry)
        if not names:
            raise Missing(
                f"TORCH_CUDA_ARCH_LIST holds {skipped}, but the kernels need a GPU from 7.5 on "
                "that this nvcc knows, written like '8.6;9.0+PTX'"
            )
        if skipped:
            print(f"fracconv: cannot build for {skipped} of TORCH_CUDA_ARCH_LIST", file=sys.stderr)
        return list(dict.fromkeys(names))


def find_cuda() -> Cuda:
    """The first that works: a toolkit's, which CUDA_HOME can name, or that of NVIDIA's wheels."""
    home = os.environ.get("CUDA_HOME")
    wheels = [nvcc for entry in sys.path for nvcc in Path(entry).glob("nvidia/cu*/bin/nvcc")]
    candidates = [f"{home}/bin/nvcc", "nvcc", *wheels] if home else ["nvcc", SYSTEM_NVCC, *wheels]
    problems: list[str] = []
    for nvcc in dict.fromkeys(filter(None, (shutil.which(str(one)) for one in candidates))):
        cuda = Cuda(os.path.abspath(nvcc))
        if problem := cuda.problem():
            problems.append(problem)
            continue
        if problems:
            print(f"fracconv: {'; '.join(problems)}; using {nvcc}", file=sys.stderr)
        return cuda
    raise Missing("; ".join(problems) or "no nvcc found")
