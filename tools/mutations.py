"""`make mutations`: plants faults in a copy of the CUDA sources, and shows what catches each."""

import re
import shutil
import sys
from typing import NamedTuple

from tools.native import CSRC, ROOT
from tools.op_tests import run_op_tests


class Mutation(NamedTuple):
    op: str
    fault: str
    file: str
    pattern: str  # Its first match is replaced.
    replacement: str


BARRIER = r"__syncthreads\(\);"
MUTATIONS = [
    Mutation("simam", "removed barrier", "common/cuda/reduce.cuh", BARRIER, ""),
    Mutation(
        "simam",
        "off-by-one bound",
        "simam/cuda/share.cuh",
        r"i < end\(step\)\) address",
        "i <= end(step)) address",
    ),
    Mutation(
        "simam",
        "wrong reduction",
        "simam/cuda/simam.cu",
        r"second\[0\] \+= gap \* gap",
        "second[0] += gap",
    ),
    Mutation(
        "assign",
        "removed barrier",
        "assign/cuda/assign.cu",
        BARRIER + r"(?=\s+count_ = smaller)",
        "",
    ),
    Mutation("assign", "off-by-one bound", "assign/cuda/pool.cuh", r"g < count", "g < count - 1"),
    Mutation(
        "assign",
        "wrong reduction",
        "assign/cuda/pool.cuh",
        r"butterfly_sum\(sum, 1,",
        "butterfly_sum(sum, 2,",
    ),
    Mutation("conv", "removed barrier", "conv/cuda/layout.cu", BARRIER, ""),
    Mutation(
        "conv",
        "off-by-one bound",
        "conv/cuda/gather.cuh",
        r"\(pixel\) < unsigned",
        "(pixel) <= unsigned",
    ),
    Mutation(
        "conv",
        "wrong reduction",
        "conv/cuda/gather.cu",
        r"field_sum, \{kThreads, 1\}",
        "field_sum, {kThreads / 2, 1}",
    ),
    Mutation("conv", "removed barrier", "conv/cuda/fused.cu", BARRIER, ""),
]


def main() -> None:
    sources = ROOT / "build" / "mutations" / "csrc"
    shutil.copytree(CSRC, sources, dirs_exist_ok=True)
    survivors = 0
    for mutation in MUTATIONS:
        original = (CSRC / mutation.file).read_text()
        mutated, count = re.subn(mutation.pattern, mutation.replacement, original, count=1)
        if not count:
            sys.exit(f"{mutation.file} no longer holds {mutation.pattern!r}")
        (sources / mutation.file).write_text(mutated)
        result = run_op_tests(
            "emulated",
            "-x",
            "-v",
            "-v",
            f"tests/{mutation.op}",
            quiet=True,
            FRACCONV_EMULATOR_SOURCES=str(sources),
        )
        (sources / mutation.file).write_text(original)
        # The last test to start, whether it failed or the fault crashed the process.
        started = re.findall(r"^tests/\S+::\S+", result.stdout, re.MULTILINE)
        caught = bool(started) and (result.returncode < 0 or " FAILED" in result.stdout)
        survivors += not caught
        print(
            f"{mutation.op}, {mutation.fault} in {mutation.file}:",
            started[-1] if caught else "NOT CAUGHT",
            flush=True,
        )
    sys.exit(bool(survivors))


if __name__ == "__main__":
    main()
