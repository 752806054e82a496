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


def build():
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
    library.add_cxx([HERE / "scheduler.cpp"], includes)
    library.add_cxx(
        [*native.cuda_kernels(csrc), HERE / "misbehaviour.cu"],
        [*includes, "-fno-strict-aliasing", "-fsanitize=alignment"],
    )
    return library.link(folder / f"_emulator{native.SUFFIX}")


if __name__ == "__main__":
    build()
