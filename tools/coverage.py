"""`make coverage`: the emulated tests must reach every line of the CUDA sources. Needs GCC."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tools.native import CSRC, ROOT
from tools.op_tests import run_op_tests

FOLDER = ROOT / "build" / "emulator-coverage"


def main() -> None:
    for stale in FOLDER.glob("*.gcda"):
        stale.unlink()
    result = run_op_tests("emulated", "-n", "auto", FRACCONV_EMULATOR="coverage")

    lines: Counter[tuple[str, int]] = Counter()
    kernels: Counter[str] = Counter()
    for counts in FOLDER.glob("*.cu.gcda"):
        report = subprocess.check_output(
            ["gcov", "--json-format", "--stdout", counts.name], cwd=FOLDER
        )
        for file in json.loads(report)["files"]:
            path = Path(file["file"])
            if path.is_relative_to(CSRC) and path.suffix in (".cu", ".cuh"):
                for line in file["lines"]:
                    lines[str(path.relative_to(ROOT)), line["line_number"]] += line["count"]
                for function in file["functions"]:
                    if "_kernel" in (name := function["demangled_name"]) and "lambda" not in name:
                        kernels[name] += function["execution_count"]

    missed = [f"{path}:{line}" for (path, line), count in sorted(lines.items()) if not count]
    idle = [name for name, count in kernels.items() if not count]
    print(*(f"not reached: {place}\n" for place in missed + idle), sep="", end="")
    print(f"Reached {len(lines) - len(missed)} of {len(lines)} lines")
    print(f"and {len(kernels) - len(idle)} of {len(kernels)} kernel instantiations.")
    sys.exit(bool(result.returncode or missed or idle or not kernels))


if __name__ == "__main__":
    main()
