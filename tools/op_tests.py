"""Runs the op tests in a process of their own, for the checks that need a special build."""

import os
import subprocess
import sys
from pathlib import Path

from tools.native import ROOT


def run_op_tests(
    backends: str, *arguments: str, folder: Path = ROOT, quiet: bool = False, **environment: str
) -> subprocess.CompletedProcess[str]:
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"--backends={backends}",
        "-m",
        "not heavy",
        *arguments,
    ]
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"} | environment
    return subprocess.run(command, cwd=folder, env=environment, capture_output=quiet, text=True)
