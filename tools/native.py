"""Builds the native modules with ninja. `python -m tools.native` builds them in the checkout.

setup.py and the tests' emulator use the same rules. A source's folder says how it is built:

    csrc/OP/*.cpp       Bindings. They go into the CPU module, and if OP has a cuda folder, into the
                        CUDA module too.
    csrc/OP/cpu/*.cpp   The CPU module. A file that names FRACCONV_ISA is built for each instruction
                        set, and any other once.
    csrc/OP/cuda/*.cpp  Bindings of the CUDA module alone.
    csrc/OP/cuda/*.cu   Kernels, built for every architecture. A line such as
                        `// Architectures: sm_90a` in the file replaces that list, and
                        `// Architectures: from sm_80` leaves out the older ones.

A cuda folder may have subfolders.
"""

import argparse
import os
import platform
import re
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
# Formulas that serve both bools and vector masks use & on purpose.
CLANG_QUIET = ["-Wno-bitwise-instead-of-logical"]
# Lets GCC interleave SimAM's long chains of dependent operations, as Clang does anyway.
GCC_INTERLEAVE = ["-fschedule-insns", "-fsched-pressure"]
# The assignment ranks equal inputs by index, so every inlined copy of a formula must round alike.
NO_FUSED_MULTIPLY_ADD = ("assign",)
# These GPUs get the same machine code from an older one's PTX, which nvcc then makes only once.
SHARED_PTX = {"sm_86": "80", "sm_89": "80", "sm_110": "100"}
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
            self.add(source, [*self.cxx, *HOST, *self.flags, *flags, "-x", "c++"], tag)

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
        target.parent.mkdir(parents=True, exist_ok=True)
        self.compile(
            f"build {_path(target)}: run {' '.join(self.commands)}",
            f"  command_line = {shlex.join(link).replace('$', '$$')}",
        )
        return target

    def compile(self, *more_lines: str) -> None:
        lines = ["rule run", "  command = $command_line", "  description = $out"]
        for name, (source, command) in self.commands.items():
            lines += [f"build {name}: run {_path(source)}", f"  depfile = {name}.d", "  deps = gcc"]
            lines += [f"  command_line = {command.replace('$', '$$')}"]
        lines += more_lines
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        subprocess.run([find_ninja(), "-k0", "-C", str(self.folder), *jobs], check=True)


def _path(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def bindings(csrc: Path = CSRC, *, cuda: bool) -> list[Path]:
    """For the CUDA module these are the ones that the emulator shares."""
    shared = sorted(csrc.glob("*/*.cpp"))
    if not cuda:
        return shared
    own = [source for source in sorted(csrc.glob("*/cuda/**/*.cpp")) if source.name != "module.cpp"]
    return [source for source in shared if (source.parent / "cuda").is_dir()] + own


def cuda_kernels(csrc: Path = CSRC) -> list[Path]:
    """The ops' kernels. Those in `common` ask the real GPU about itself."""
    sources = sorted(csrc.glob("*/cuda/**/*.cu"))
    return [source for source in sources if not source.is_relative_to(csrc / "common")]


def architectures_of(source: Path, wanted: list[str]) -> list[str]:
    line = re.search(r"^// Architectures: (.+)$", source.read_text("utf-8"), re.MULTILINE)
    if not line:
        return wanted
    if not line[1].startswith("from sm_"):
        return line[1].split()
    oldest = int(line[1].removeprefix("from sm_"))
    # The module must link even if it is built for older GPUs alone.
    return [name for name in wanted if int(name.split("_")[1]) >= oldest] or [f"compute_{oldest}"]


def cpu_library(
    cxx: list[str],
    folder: Path,
    flags: Sequence[str],
    instruction_sets: dict[str, list[str]],
    only_kernels: bool = False,
) -> Library:
    library = Library(folder / "cpu", cxx, [*flags, *([] if is_gcc(cxx) else CLANG_QUIET)])
    sources = sorted(CSRC.glob("*/cpu/*.cpp"))
    kernels = [source for source in sources if "FRACCONV_ISA" in source.read_text("utf-8")]
    if not only_kernels:
        others = [source for source in sources if source not in kernels]
        library.add_bindings([*bindings(cuda=False), *others])
    for name, enable in instruction_sets.items():
        for source in kernels:
            op = source.parts[-3]
            # Neither flag reorders arithmetic: they allow fused multiply-adds and vector roots.
            contract = "off" if op in NO_FUSED_MULTIPLY_ADD else "fast"
            maths = ["-O3", f"-ffp-contract={contract}", "-fno-math-errno"]
            tuning = GCC_INTERLEAVE if op in ("simam", "norm") and is_gcc(cxx) else []
            library.add_cxx(
                [source], [*maths, *tuning, f"-DFRACCONV_ISA={name}", *enable], f".{name}"
            )
    return library


def build_cpu(cxx: list[str], folder: Path, package: Path, flags: Sequence[str] = ()) -> Path:
    return cpu_library(cxx, folder, flags, INSTRUCTION_SETS).link(package / f"_cpu{SUFFIX}")


def build_cuda(
    cxx: list[str], cuda: Cuda, folder: Path, package: Path, strict: bool = False
) -> Path:
    architectures = cuda.architectures()
    print(f"fracconv: building for {' '.join(architectures)} with {cuda.nvcc}", flush=True)
    library = Library(folder / "cuda", cxx, STRICT if strict else [])
    library.add_bindings(
        [*bindings(cuda=True), CSRC / "common/cuda/module.cpp"],
        ["-DFRACCONV_CUDA", f'-DFRACCONV_CUDA_ARCHITECTURES="{" ".join(architectures)}"'],
    )
    nvcc = [cuda.nvcc, "-O3", f"-Xcompiler={','.join(HOST)}", "-Xfatbin=-compress-all"]
    if strict:
        nvcc += ["-Werror=all-warnings", "-Xptxas=--warn-on-spills,--warning-as-error"]
    for source in sorted(CSRC.glob("*/cuda/**/*.cu")):
        names = architectures_of(source, architectures)
        targets = [
            f"-gencode=arch=compute_{SHARED_PTX.get(name, name.split('_')[1])},code={name}"
            for name in names
        ]
        maths = (
            ["--fmad=false"] if source.relative_to(CSRC).parts[0] in NO_FUSED_MULTIPLY_ADD else []
        )
        library.add(source, [*nvcc, *maths, *targets])
    # A private, static runtime: torch's own may be of another major version.
    runtime = ["-lcudart_static", "-ldl", "-lrt", "-pthread", "-Wl,--exclude-libs,ALL"]
    return library.link(package / f"_cuda{SUFFIX}", [*cuda.library_flags(), *runtime])


def build(folder: Path, package: Path, strict: bool = False, partial: bool = True) -> list[Path]:
    """Builds what this machine has compilers for, or unless `partial`, raises `Missing`.

    A compile error is always raised. `strict` makes errors of warnings and register spills.
    """
    built: list[Path] = []
    try:
        cxx = find_cxx()
        built.append(build_cpu(cxx, folder, package, STRICT if strict else []))
        if os.environ.get("FRACCONV_BUILD_CUDA") != "0":
            built.append(build_cuda(cxx, find_cuda(), folder, package, strict))
    except Missing as reason:
        if not partial:
            raise
        what = "CUDA tensors" if built else "the ops"
        print(f"fracconv: {reason}; {what} will run in plain PyTorch", file=sys.stderr)
    return built


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the native modules in the checkout.")
    parser.add_argument(
        "--strict", action="store_true", help="fail on warnings, spills and missing compilers"
    )
    parser.add_argument(
        "--only-cpu-kernels", action="store_true", help="compile them ahead; that needs no torch"
    )
    arguments = parser.parse_args()
    asked = arguments.strict
    # A strict build stays strict, or `make demo` after `make test` would compile everything again.
    was_strict = ROOT / "build" / "strict"
    strict = asked or was_strict.exists()
    try:
        if arguments.only_cpu_kernels:
            flags = STRICT if strict else []
            cpu_library(
                find_cxx(), ROOT / "build", flags, INSTRUCTION_SETS, only_kernels=True
            ).compile()
        else:
            build(ROOT / "build", ROOT / "fracconv", strict, partial=not asked)
    except Missing as reason:
        sys.exit(
            f"fracconv: {reason}. A strict build needs every compiler; "
            "FRACCONV_BUILD_CUDA=0 leaves out the CUDA module."
        )
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    if asked:
        was_strict.touch()


if __name__ == "__main__":
    main()
