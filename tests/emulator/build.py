"""Compiles the CUDA sources for the CPU. `python -m tests.emulator.build` does so ahead of time."""

import os
from pathlib import Path

from tools import native
from tools.toolchain import find_cxx

HERE = Path(__file__).resolve().parent
VARIANTS = {
    "plain": ["-O2"],
    "sanitize": ["-O1", "-g1", *native.SANITIZE],
    "coverage": ["-O0", "--coverage"],
}
# Every load and store calls a hook in trace.cpp. Packs must stay whole, and accesses must not be
# duplicated, to match a GPU's.
TRACE = [
    "-O1",
    "-fsanitize=thread",
    "--param=tsan-instrument-func-entry-exit=0",
    "-DFRACCONV_TRACE",
]
TRACE += ["-fno-tree-sra", "-fno-thread-jumps", "-fno-tree-ch", "-Wno-attributes"]


def build(traced: bool = False) -> Path:
    """FRACCONV_EMULATOR names the variant, and FRACCONV_EMULATOR_SOURCES a copy of csrc/."""
    variant = os.environ.get("FRACCONV_EMULATOR", "plain")
    csrc = Path(os.environ.get("FRACCONV_EMULATOR_SOURCES", native.CSRC))
    folder = csrc.parent / "build" / f"emulator-{variant}"
    # Fortified longjmp refuses to change stacks.
    library = native.Library(folder, find_cxx(), [*VARIANTS[variant], "-U_FORTIFY_SOURCE"], csrc)
    library.add_bindings(
        [*native.bindings(csrc, cuda=True), HERE / "module.cpp"],
        ["-DFRACCONV_CUDA", "-include", str(HERE / "register.h")],
    )
    includes = [f"-I{HERE / 'include'}"]
    library.add_cxx([HERE / "scheduler.cpp", HERE / "trace.cpp"], includes)
    kernels = [*native.cuda_kernels(csrc), *sorted(HERE.glob("*.cu"))]
    checks, tag = (TRACE, ".traced") if traced else (["-fsanitize=alignment"], "")
    library.add_cxx(kernels, [*includes, "-fno-strict-aliasing", "-ffp-contract=off", *checks], tag)
    return library.link(folder / f"_emulator{tag}{native.SUFFIX}")


if __name__ == "__main__":
    build()
