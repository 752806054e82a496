"""Builds for this machine's GPU, tests, sanitizes and benchmarks: `make gpu-check`.

It needs torch, torchvision, nvcc, ninja, pybind11, pytest, hypothesis, matplotlib and rich, and no
network. Every step runs whatever happened to the others, so that one run shows every failure.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from tools.native import ROOT

OPS = ("conv", "simam", "assign")
PYTHON = [sys.executable, "-u", "-m"]
TIME_LIMIT = 570


@dataclass
class Outcome:
    name: str
    verdict: str
    seconds: float
    log: str


@dataclass
class Runner:
    folder: Path
    deadline: float
    environment: dict[str, str]

    def run(self, name: str, command: list[str], limit: float, **environment: str) -> Outcome:
        path, start = self.folder / f"{name}.log", time.monotonic()
        with path.open("w", encoding="utf-8") as log:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=self.environment | environment,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                code = process.wait(max(min(limit, self.deadline - start), 1))
                verdict = "passed" if code == 0 else f"FAILED with exit code {code}"
            except FileNotFoundError:
                verdict = f"FAILED: {command[0]} was not found"
            except subprocess.TimeoutExpired:
                verdict = "FAILED: out of time"
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        outcome = Outcome(
            name, verdict, time.monotonic() - start, path.read_text("utf-8", "replace")
        )
        print(f"{name}: {verdict} ({outcome.seconds:.0f} s)", flush=True)
        return outcome


def write_report(outcomes: list[Outcome], path: Path) -> None:
    lines = ["# GPU check", "", "| Step | Result | Seconds |", "| --- | --- | --- |"]
    lines += [f"| {step.name} | {step.verdict} | {step.seconds:.0f} |" for step in outcomes]
    for step in outcomes:
        whole = step.verdict != "passed" or step.name.startswith(("versions", "benchmarks"))
        lines += [
            "",
            f"## {step.name}",
            "",
            "```",
            *step.log.splitlines()[-600 if whole else -3 :],
            "```",
        ]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description="Check and time the CUDA kernels on this GPU.")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "gpu-check")
    parser.add_argument(
        "--rehearse", action="store_true", help="without a GPU: emulate, and time the CPU briefly"
    )
    arguments = parser.parse_args()
    rehearse = arguments.rehearse
    if not rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse runs the steps that need none")
    capability = (9, 0) if rehearse else torch.cuda.get_device_capability()
    folder = arguments.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"TORCH_CUDA_ARCH_LIST": "{}.{}".format(*capability), "FRACCONV_BACKEND": "native"}
    runner = Runner(folder, time.monotonic() + TIME_LIMIT, os.environ | settings)

    outcomes = [
        runner.run("build", [*PYTHON, "tools.native"], 240),
        runner.run("versions", [*PYTHON, "fracconv"], 60),
    ]

    pytest = [
        *PYTHON,
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        f"--backends={'emulated' if rehearse else 'cuda'}",
    ]
    workers = min((os.cpu_count() or 1) // 2, 8)
    spread = ["-n", str(workers), "--dist=loadgroup"] if importlib.util.find_spec("xdist") else []
    sanitizer = [
        shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer",
        "--error-exitcode=1",
        "--kernel-name=kns=fracconv",
    ]
    benchmarks = [
        *PYTHON,
        "benchmarks",
        f"--out={folder}",
        *(["--device=cpu", "--quick"] if rehearse else ["--device=cuda"]),
    ]
    untimed = {"tests": [*pytest, *spread]}
    for tool in ("memcheck", "racecheck"):
        untimed[tool] = [
            *([] if rehearse else [*sanitizer, f"--tool={tool}"]),
            *pytest,
            "-m",
            "small",
        ]
    # Some of cuDNN's own kernels crash under racecheck, with or without this library.
    untimed["racecheck"].append("--no-cudnn")
    # This fills torch.compile's cache while nothing is being timed.
    for dtype in ("float32", "bfloat16"):
        untimed[f"compile-{dtype}"] = [*benchmarks, "simam", f"--dtype={dtype}", "--check-only"]

    def run_untimed(name: str) -> Outcome:
        # Without torch's cache each tensor is an allocation of its own, so memcheck sees overruns.
        extra = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
        return runner.run(name, untimed[name], 240, OMP_NUM_THREADS="2", **extra)

    with ThreadPoolExecutor(len(untimed)) as pool:
        outcomes += pool.map(run_untimed, untimed)
    outcomes += [runner.run(f"benchmarks-{op}", [*benchmarks, op], 240) for op in OPS]

    write_report(outcomes, folder / "report.md")
    print(f"Report: {folder / 'report.md'}")
    sys.exit(any(step.verdict != "passed" for step in outcomes))


if __name__ == "__main__":
    main()
