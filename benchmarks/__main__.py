"""python -m benchmarks [conv|simam|assign|zoo|sweep] [--device D] [--quick]"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch
from rich.console import Console

from benchmarks import assign, conv, harness, report, simam, sweep, zoo

OPS = {"conv": conv.cases, "simam": simam.cases, "assign": assign.cases}
SUITES = {**OPS, "zoo": zoo.cases}
DTYPES = ("float32", "bfloat16", "float16")
# Holds every library to AVX2. They read these as they load.
AVX2 = dict.fromkeys(("FRACCONV_CPU_ISA", "ATEN_CPU_CAPABILITY"), "avx2")
AVX2 |= dict.fromkeys(("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"), "AVX2")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Race fracconv against the alternatives."
    )
    parser.add_argument("op", nargs="?", choices=[*SUITES, "sweep"], help="default: the three ops")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="default: float32, and on a GPU bfloat16 too"
    )
    parser.add_argument("--quick", action="store_true", help="a few shapes, and no torch.compile")
    parser.add_argument(
        "--check-only", action="store_true", help="compare the results, and time nothing"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("results"), help="folder for the JSON and the plot"
    )
    parser.add_argument("--threads", type=int, help="default: torch's")
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    drawing = parser.add_argument_group("sweep")
    drawing.add_argument("--seed", type=int, default=0)
    drawing.add_argument("--only", choices=list(OPS), help="default: the three ops")
    drawing.add_argument("--cases", type=int, help=f"for each op; default: {sweep.COUNTS}")
    drawing.add_argument("--through", choices=sweep.INTERFACES, help="default: the first three")
    arguments = parser.parse_args()
    for name in ("threads", "cases"):
        if (count := getattr(arguments, name)) is not None and count < 1:
            parser.error(f"--{name} must be at least 1, got {count}")
    if arguments.op == "sweep" and arguments.dtype:
        parser.error("the sweep draws its own dtypes, so it takes no --dtype")
    kind, _, index = arguments.device.partition(":")
    if not (
        arguments.device == "cpu"
        or (kind == "cuda" and (index or "0") in map(str, range(torch.cuda.device_count())))
    ):
        parser.error(
            f"--device must be cpu or one of the {torch.cuda.device_count()} GPUs that torch "
            f"sees, got {arguments.device}"
        )
    return arguments


def race_suites(
    arguments: argparse.Namespace, device: torch.device, console: Console
) -> list[harness.Race]:
    on_gpu = device.type == "cuda"
    names = [arguments.dtype] if arguments.dtype else DTYPES[: 1 + on_gpu]
    seconds = 0.02 if on_gpu else 0.1 if arguments.quick else 0.4
    races: list[harness.Race] = []
    for op in [arguments.op] if arguments.op else OPS:
        first = len(races)
        with console.status(op, refresh_per_second=1) as status:
            for dtype in (getattr(torch, name) for name in names):
                torch.manual_seed(0)
                for case in SUITES[op](device, dtype, arguments.quick):
                    status.update(f"{op}: {case.shape}, {case.mode}")
                    harness.check(case)
                    modes = [False, True][: 1 + (on_gpu and op in OPS)]
                    for graphs in [] if arguments.check_only else modes:
                        races.append(harness.race(case, device, dtype, seconds, graphs))
        console.print(f"{op}: every alternative gave the same results as fracconv.")
        report.print_tables(races[first:], console)
    return races


def race_sweep(
    arguments: argparse.Namespace, device: torch.device, console: Console
) -> list[harness.Race]:
    races = []
    for op in [arguments.only] if arguments.only else OPS:
        count = arguments.cases or sweep.COUNTS[op] // (8 if arguments.quick else 1)
        timed = not arguments.check_only
        with console.status(op, refresh_per_second=1) as status:
            for race in sweep.races(op, arguments.seed, count, device, arguments.through, timed):
                status.update(f"{op}: {race.shape}")
                races.append(race)
        console.print(f"{op}: the kernels and the fallback gave the same results.")
    if races:
        sweep.print_tables(races, console)
    return races


def main() -> None:
    arguments = parse_arguments()
    if arguments.avx2 and not AVX2.items() <= os.environ.items():
        sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]], env=os.environ | AVX2))
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.backends.cudnn.benchmark = True
    console, facts = Console(width=None if Console().is_terminal else 160), report.hardware(device)
    console.print(", ".join(f"{name}: {value}" for name, value in facts.items()), highlight=False)

    sweeping = arguments.op == "sweep"
    if races := (race_sweep if sweeping else race_suites)(arguments, device, console):
        arguments.out.mkdir(parents=True, exist_ok=True)
        stem = arguments.out / f"{arguments.op or 'all'}-{device.type}"
        report.save_json(races, facts, stem.with_suffix(".json"))
        rows = (sweep if sweeping else report).ratios_by_row(races)
        report.save_plot(rows, facts, stem.with_suffix(".png"))
        console.print(f"Saved {stem}.json and {stem}.png", markup=False, highlight=False)


if __name__ == "__main__":
    main()
