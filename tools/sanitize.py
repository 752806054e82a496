"""`make sanitize`: the CPU and emulated op tests under ASan and UBSan. Needs GCC."""

import shutil
import subprocess
import sys

from tools import native
from tools.op_tests import run_op_tests
from tools.toolchain import find_cxx


def main() -> None:
    cxx = find_cxx()
    # A copy of the tree, so that the ordinary build stays in place.
    tree = native.ROOT / "build" / "sanitize"
    for name in ("fracconv", "csrc", "tests", "tools", "benchmarks", "examples", "docs"):
        shutil.rmtree(tree / name, ignore_errors=True)
        shutil.copytree(native.ROOT / name, tree / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy2(native.ROOT / name, tree)
    native.build_cpu(cxx, tree / "build", tree / "fracconv", ["-O1", "-g1", *native.SANITIZE])

    # Python itself is not instrumented, so these must be loaded ahead of it.
    runtimes = [
        subprocess.check_output([*cxx, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    result = run_op_tests(
        "cpu,emulated",
        "-n",
        "auto",
        "--capture=sys",
        "--ignore=tests/emulator",  # Those kernels misbehave on purpose.
        *sys.argv[1:],
        folder=tree,
        FRACCONV_EMULATOR="sanitize",
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
    )
    sys.exit(result.returncode)


if __name__ == "__main__":
    main()
