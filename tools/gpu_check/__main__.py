"""Checks and times the CUDA kernels on this GPU, with no network. A stage takes under 7 minutes."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from tools.gpu_check.runner import PASSED, Runner, Step
from tools.gpu_check.stages import NAMES, PYTHON, Stages
from tools.native import ROOT


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"default: all of {', '.join(NAMES)}")
    parser.add_argument("--out", type=Path, default=ROOT / "results", help="the archive's folder")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to use for this run only")
    parser.add_argument("--minutes", type=float, default=6.9, help="the limit for each stage")
    parser.add_argument("--data", help="a data set to time training on; default: synthetic scenes")
    parser.add_argument(
        "--rehearse", action="store_true", help="without a GPU: a little of each step, on the CPU"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.stages if name not in NAMES]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(NAMES)}")
    if not arguments.minutes > 0:
        parser.error(f"--minutes must be positive, got {arguments.minutes}")
    if arguments.wheels and not any(arguments.wheels.glob("*.whl")):
        parser.error(f"--wheels: {arguments.wheels} holds no .whl file")
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse tries each step without one")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    capability = (9, 0) if arguments.rehearse else torch.cuda.get_device_capability()
    data = arguments.data and os.path.abspath(arguments.data)
    stages = Stages(capability, arguments.rehearse, data)
    # A step gets two cores and 8 GB.
    memory = 0 if arguments.rehearse else torch.cuda.get_device_properties(0).total_memory
    limits = arguments.minutes * 60, max(min((os.cpu_count() or 1) // 2, memory // 2**33), 1)
    arguments.out.mkdir(parents=True, exist_ok=True)
    title = "A rehearsal, timed on the CPU" if arguments.rehearse else torch.cuda.get_device_name()
    kind = "rehearsal" if arguments.rehearse else "check"
    archive = arguments.out / time.strftime(f"gpu-{kind}-%Y%m%d-%H%M%S.tar.gz")

    with tempfile.TemporaryDirectory() as scratch:
        site = os.path.join(scratch, "site")
        if arguments.wheels:
            install = ["install", "--quiet", "--no-index", "--no-deps", f"--target={site}"]
            subprocess.run([*PYTHON, "pip", *install, *arguments.wheels.glob("*.whl")], check=True)
            sys.path.insert(0, site)
        environment = {
            "TORCH_CUDA_ARCH_LIST": "{}.{}".format(*capability),
            "FRACCONV_BACKEND": "native",
            "PYTHONPATH": os.pathsep.join([site, str(ROOT), os.environ.get("PYTHONPATH", "")]),
            "PATH": os.pathsep.join([os.path.join(site, "bin"), *os.get_exec_path()]),
        }
        runner = Runner(Path(scratch), archive, os.environ | environment, title)
        runner.run_stage("setup", [Step("build", [*PYTHON, "tools.native"], ["pybind11"])], *limits)
        # The build passes over a missing nvcc, and this does not.
        device = "cpu" if arguments.rehearse else "cuda"
        trial = f"import torch, fracconv; fracconv.simam(torch.ones(1, 1, 2, 2, device='{device}'))"
        first = Step("first-call", [sys.executable, "-c", trial])
        runner.run_stage("setup", [Step("versions", [*PYTHON, "fracconv"]), first], *limits)
        if broken := [step for step in runner.outcomes if step.verdict != PASSED]:
            print(*(step.log[-3000:] for step in [runner.outcomes[0], *broken]), sep="\n")
        else:
            for name in dict.fromkeys(arguments.stages or NAMES):
                runner.run_stage(name, getattr(stages, name.replace("-", "_"))(), *limits)
        print(f"\n{runner.report()}\n\nSaved {archive}")
    sys.exit(any(step.verdict != PASSED for step in runner.outcomes))


if __name__ == "__main__":
    main()
