"""`make mutations`: plants faults in a copy of the CUDA sources, and shows what catches each.

Words on the command line keep only the faults whose file has one of them in its path.
"""

import re
import shutil
import sys
from typing import NamedTuple

from tools.native import CSRC, ROOT
from tools.op_tests import run_op_tests


class Mutation(NamedTuple):
    fault: str
    file: str
    pattern: str  # Its first match is replaced.
    replacement: str = ""


BARRIER = r"__syncthreads\(\);"
DEPTHWISE, POOL = "conv/cuda/depthwise/three_by_three.cu", "assign/cuda/dynamic_k_pool.cuh"
# By the tests that must catch them.
MUTATIONS = {
    "tests/simam": [
        Mutation("removed barrier", "common/cuda/reduce.cuh", BARRIER),
        Mutation("removed barrier", "simam/cuda/simam.cu", r"    sync_cluster\(\);"),
        Mutation("late copy", "simam/cuda/share.cuh", r"__pipeline_wait_prior\(0\);"),
        Mutation("off-by-one bound", "simam/cuda/share.cuh", r"i < loose_;", "i <= loose_;"),
        Mutation("lost round", "simam/cuda/share.cuh", r"<= steps_\)", "<= steps_ + 1)"),
        Mutation("wrong reduction", "simam/cuda/sums.cuh", r"gap \* \(gap \* weight\)", "0"),
        Mutation("wrong reduction", "simam/cuda/sums.cuh", r"gap \* \(gap \* count\(\)\)", "0"),
        Mutation("wrong batch", "simam/cuda/share.cuh", r"tiling.first_slab \+ team", "team"),
        Mutation("unasked cluster", "simam/cuda/simam.cu", r"can_launch_clusters\(.*\)", "true"),
    ],
    "tests/conv/test_depthwise_gpu.py": [
        Mutation("removed barrier", DEPTHWISE, BARRIER + r"(?=\s+const auto work)"),
        Mutation("removed barrier", DEPTHWISE, BARRIER + r"(?=\s+}\s+// The last outputs)"),
        Mutation("removed barrier", DEPTHWISE, BARRIER + r"(?=\s+if \(threadIdx.x == 0\))"),
        Mutation("removed barrier", "conv/cuda/depthwise/sums.cuh", BARRIER),
        Mutation("off-by-one bound", DEPTHWISE, r"< columns.end", "<= columns.end"),
        Mutation("lost gap", "conv/cuda/depthwise/schedule.cuh", r"\? 0 : gap", "? 0 : 0"),
        Mutation(
            "short delay", "conv/cuda/depthwise/rows.cuh", r"delay \* pitch", "delay / 2 * pitch"
        ),
        Mutation("wrong reduction", "conv/cuda/depthwise/sums.cuh", r"field, 1,", "field, 2,"),
    ],
    "tests/assign": [
        Mutation("removed barrier", "assign/cuda/claims.cuh", BARRIER + r"(?=\s+count_ = smaller)"),
        Mutation("off-by-one bound", POOL, r"g < count", "g < count - 1"),
        Mutation("wrong reduction", POOL, r"butterfly_sum\(sum, 1,", "butterfly_sum(sum, 2,"),
        Mutation("removed barrier", "assign/cuda/task_aligned.cu", BARRIER),
        Mutation(
            "wrong reduction", "assign/cuda/task_aligned.cu", r"distance = 1;", "distance = 2;"
        ),
    ],
    "tests/conv": [
        Mutation("removed barrier", "conv/cuda/layout.cu", BARRIER),
        Mutation(
            "off-by-one bound",
            "conv/cuda/gather.cuh",
            r"\(pixel\) < unsigned",
            "(pixel) <= unsigned",
        ),
        Mutation(
            "wrong reduction",
            "conv/cuda/gather.cu",
            r"(?<=team_sum\(field_sum, )(.*?)kThreads",
            r"\1kThreads / 2",
        ),
        Mutation("removed barrier", "conv/cuda/fused/fused.cuh", BARRIER + r"(?=\s+parity_)"),
        Mutation("removed barrier", "conv/cuda/fused/fused.cuh", BARRIER + r"(?=\s+move_to)"),
        Mutation("removed barrier", "conv/cuda/fused/mma_gradients.cuh", BARRIER),
        Mutation(
            "late copy", "conv/cuda/fused/mma_gradients.cuh", r"wait_prior\(1\)", "wait_prior(2)"
        ),
        Mutation(
            "off-by-one bound",
            "conv/cuda/fused/reach.cuh",
            r"offset < kLength",
            "offset <= kLength",
        ),
        Mutation(
            "wrong reduction", "conv/cuda/fused/mma_gradients.cu", r"part < parts", "part < 1"
        ),
        Mutation(
            "buffer reused too soon",
            "conv/cuda/fused/wgmma.cu",
            r"kWeightBuffers = 3",
            "kWeightBuffers = 2",
        ),
    ],
}


def mutated(mutation: Mutation) -> str:
    original = (CSRC / mutation.file).read_text()
    text, count = re.subn(mutation.pattern, mutation.replacement, original, count=1)
    if not count:
        sys.exit(f"{mutation.file} no longer holds {mutation.pattern!r}")
    return text


def main() -> None:
    # All of them first, so that a pattern which has gone stale shows at once.
    planted = [(tests, one, mutated(one)) for tests, some in MUTATIONS.items() for one in some]
    sources = ROOT / "build" / "mutations" / "csrc"
    shutil.rmtree(sources, ignore_errors=True)
    shutil.copytree(CSRC, sources, copy_function=shutil.copy)
    survivors = 0
    for tests, mutation, text in planted:
        if not any(word in mutation.file for word in sys.argv[1:] or [""]):
            continue
        (sources / mutation.file).write_text(text)
        result = run_op_tests(
            "emulated",
            "-x",
            "-vv",
            "--disable-warnings",
            tests,
            quiet=True,
            FRACCONV_EMULATOR_SOURCES=str(sources),
        )
        shutil.copy(CSRC / mutation.file, sources / mutation.file)
        # The last test to start, whether it failed or the fault crashed the process.
        started = re.findall(r"^tests/\S+::\w+(?:\[.*?\])?", result.stdout, re.MULTILINE)
        caught = bool(started) and (result.returncode < 0 or " FAILED" in result.stdout)
        if result.returncode and not caught:
            sys.exit(f"The tests did not run:\n{result.stdout[-4000:]}{result.stderr[-4000:]}")
        survivors += not caught
        print(
            f"{mutation.fault} in {mutation.file}:",
            started[-1] if caught else "NOT CAUGHT",
            flush=True,
        )
    sys.exit(bool(survivors))


if __name__ == "__main__":
    main()
