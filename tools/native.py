"""Builds the native modules with ninja. `python -m tools.native` builds them in the checkout.

setup.py and the tests' emulator use the same description of the sources.
"""

import argparse
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tools.toolchain import Cuda, Missing, find_cuda, find_cxx, find_ninja, is_gcc, package_folder

ROOT = Path(__file__).resolve().parent.parent
CSRC = ROOT / "csrc"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
OPS = ("conv", "simam", "assign")
CPU_ONLY_OPS = ("norm",)

# Lowest first, which is also the link order. Our own code is kept apart by namespace, but each
# build emits its own copies of standard templates, and the linker keeps the first that it meets.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        *(f"-mavx512{part}" for part in ("f", "vl", "bw", "dq")),
        "-mavx512bf16",  # Only used behind a check of its own.
    ]

SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DFRACCONV_SANITIZE"]
STRICT = [
    "-Wall",
    "-Werror",
    "-Wno-missing-braces",
    "-Wno-maybe-uninitialized",
    "-Wno-unknown-warning-option",
]
# Lets GCC interleave SimAM's long chains of dependent operations, as Clang does anyway.
GCC_INTERLEAVE = ["-fschedule-insns", "-fsched-pressure"]
HOST = ["-fPIC", "-fvisibility=hidden"]


@dataclass
class Library:
    """One shared library, as a ninja file in its own folder."""

    folder: Path
    cxx: list[str]
    flags: list[str] = field(default_factory=list)
    csrc: Path = CSRC
    commands: dict[str, tuple[Path, str]] = field(default_factory=dict)

    def add(self, source: Path, compiler: Sequence[str], tag: str = "") -> None:
        name = f"{'_'.join(source.parts[-3:])}{tag}.o"
        command = shlex.join([*compiler, "-std=c++20", f"-I{self.csrc}", "-c", str(source)])
        self.commands[name] = (source, f"{command} -MD -MF {name}.d -o {name}")

    def add_cxx(self, sources: Iterable[Path], flags: Sequence[str], tag: str = "") -> None:
        for source in sources:
            self.add(source, [*self.cxx, *HOST, *flags, *self.flags, "-x", "c++"], tag)

    def add_bindings(self, sources: Iterable[Path], flags: Sequence[str] = ()) -> None:
        # pybind11 first: the copy inside some releases of torch refuses the stable ABI.
        folders = [package_folder(name) / "include" for name in ("pybind11", "torch")]
        includes = [f"-isystem{folder}" for folder in (*folders, sysconfig.get_path("include"))]
        # LibTorch's stable ABI as of 2.10: one build loads in that release and in every later one.
        self.add_cxx(
            sources, ["-O2", "-DTORCH_TARGET_VERSION=0x020a000000000000", *includes, *flags]
        )

    def link(self, target: Path, flags: Sequence[str] = ()) -> Path:
        torch = [f"-L{package_folder('torch') / 'lib'}", "-ltorch_cpu"]
        if sys.platform == "darwin":
            torch += ["-undefined", "dynamic_lookup"]
        link = [
            *self.cxx,
            "-shared",
            *self.flags,
            *self.commands,
            *torch,
            *flags,
            "-o",
            str(target),
        ]
        lines = ["rule run", "  command = $command_line", "  description = $out"]
        for name, (source, command) in self.commands.items():
            lines += [f"build {name}: run {_path(source)}", f"  depfile = {name}.d", "  deps = gcc"]
            lines += [f"  command_line = {command.replace('$', '$$')}"]
        lines += [f"build {_path(target)}: run {' '.join(self.commands)}"]
        lines += [f"  command_line = {shlex.join(link).replace('$', '$$')}"]
        self.folder.mkdir(parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        (self.folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        subprocess.run([find_ninja(), "-k0", "-C", str(self.folder), *jobs], check=True)
        return target


def _path(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def bindings(csrc: Path = CSRC, *, cuda: bool) -> list[Path]:
    shared = [csrc / folder / "binding.cpp" for folder in ("common", *OPS)]
    if cuda:
        return [*shared, csrc / "conv/cuda/binding.cpp"]
    return [*shared, *(csrc / op / "binding.cpp" for op in CPU_ONLY_OPS)]


def cuda_kernels(csrc: Path = CSRC) -> list[Path]:
    return [source for op in OPS for source in sorted((csrc / op / "cuda").glob("*.cu"))]


def build_cpu(cxx: list[str], folder: Path, package: Path, flags: Sequence[str] = ()) -> Path:
    library = Library(folder / "cpu", cxx, list(flags))
    common = [CSRC / "common/cpu/runtime.cpp", CSRC / "common/cpu/module.cpp"]
    library.add_bindings([*bindings(cuda=False), *common])
    library.add_cxx([CSRC / "conv/cpu/plan.cpp"], ["-O2"])
    for name, enable in INSTRUCTION_SETS.items():
        # Neither flag reorders arithmetic: they allow fused multiply-adds and vector square roots.
        maths = ["-O3", "-ffp-contract=fast", "-fno-math-errno"]
        for op in (*OPS, *CPU_ONLY_OPS):
            tuning = GCC_INTERLEAVE if op in ("simam", "norm") and is_gcc(cxx) else []
            library.add_cxx(
                [CSRC / op / "cpu" / f"{op}.cpp"],
                [*maths, *tuning, f"-DFRACCONV_ISA={name}", *enable],
                f".{name}",
            )
    return library.link(package / f"_cpu{SUFFIX}")


def build_cuda(
    cxx: list[str], cuda: Cuda, folder: Path, package: Path, strict: bool = False
) -> Path:
    architectures = cuda.architectures()
    library = Library(folder / "cuda", cxx, STRICT if strict else [])
    library.add_bindings(
        [*bindings(cuda=True), CSRC / "common/cuda/module.cpp"],
        ["-DFRACCONV_CUDA", f'-DFRACCONV_CUDA_ARCHITECTURES="{" ".join(architectures)}"'],
    )
    nvcc = [cuda.nvcc, "-O3", f"-Xcompiler={','.join(HOST)}", "-Xfatbin=-compress-all"]
    if strict:
        nvcc += ["-Werror=all-warnings", "-Xptxas=--warn-on-spills,--warning-as-error"]
    for source in [*cuda_kernels(), CSRC / "common/cuda/probe.cu"]:
        # The fused convolution uses instructions that only Hopper has, and is only called there.
        names = ["sm_90a"] if source.name == "fused.cu" else architectures
        library.add(
            source,
            [*nvcc, *(f"-gencode=arch=compute_{name.split('_')[1]},code={name}" for name in names)],
        )
    # A private, static runtime: torch's own may be of another major version.
    runtime = ["-lcudart_static", "-ldl", "-lrt", "-pthread", "-Wl,--exclude-libs,ALL"]
    return library.link(package / f"_cuda{SUFFIX}", [*cuda.library_flags(), *runtime])


def build(folder: Path, package: Path, strict: bool = False) -> list[Path]:
    """Builds what this machine has compilers for. A compile error is raised, never skipped."""
    built: list[Path] = []
    try:
        cxx = find_cxx()
        built.append(build_cpu(cxx, folder, package, STRICT if strict else []))
        built.append(build_cuda(cxx, find_cuda(), folder, package, strict))
    except Missing as reason:
        what = "CUDA tensors" if built else "the ops"
        print(f"fracconv: {reason}; {what} will run in plain PyTorch", file=sys.stderr)
    return built


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the native modules in the checkout.")
    parser.add_argument(
        "--strict", action="store_true", help="fail on warnings and register spills"
    )
    # A strict build stays strict, or `make demo` after `make test` would compile everything again.
    was_strict = ROOT / "build" / "strict"
    strict = parser.parse_args().strict or was_strict.exists()
    try:
        built = build(ROOT / "build", ROOT / "fracconv", strict)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    if strict and built:
        was_strict.touch()


if __name__ == "__main__":
    main()
