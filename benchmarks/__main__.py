"""python -m benchmarks [op] [--device D] [--quick]"""

import argparse
from pathlib import Path

import torch
from rich.console import Console

from benchmarks import assign, conv, harness, report, simam, zoo

OPS = {"conv": conv.cases, "simam": simam.cases, "assign": assign.cases}
SUITES = {**OPS, "zoo": zoo.cases}
DTYPES = ("float32", "bfloat16", "float16")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Race fracconv against the alternatives."
    )
    parser.add_argument("op", nargs="?", choices=list(SUITES), help="default: the three ops")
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
    arguments = parser.parse_args()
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


def main() -> None:
    arguments = parse_arguments()
    device = torch.device(arguments.device)
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device.index or 0)
        torch.backends.cudnn.benchmark = True
    dtypes = [
        getattr(torch, name)
        for name in ([arguments.dtype] if arguments.dtype else DTYPES[: 1 + on_gpu])
    ]
    seconds = 0.02 if on_gpu else 0.1 if arguments.quick else 0.4
    console, facts = Console(width=None if Console().is_terminal else 160), report.hardware(device)
    console.print(", ".join(f"{name}: {value}" for name, value in facts.items()), highlight=False)

    races: list[harness.Race] = []
    for op in [arguments.op] if arguments.op else OPS:
        first = len(races)
        with console.status(op, refresh_per_second=1) as status:
            for dtype in dtypes:
                torch.manual_seed(0)
                for case in SUITES[op](device, dtype, arguments.quick):
                    status.update(f"{op}: {case.shape}, {case.mode}")
                    harness.check(case)
                    modes = [False, True][: 1 + (on_gpu and op in OPS)]
                    for graphs in [] if arguments.check_only else modes:
                        races.append(harness.race(case, device, dtype, seconds, graphs))
        console.print(f"{op}: every alternative gave the same results as fracconv.")
        report.print_tables(races[first:], console)
    if races:
        arguments.out.mkdir(parents=True, exist_ok=True)
        stem = arguments.out / f"{arguments.op or 'all'}-{device.type}"
        report.save_json(races, facts, stem.with_suffix(".json"))
        report.save_plot(races, facts, stem.with_suffix(".png"))
        console.print(f"Saved {stem}.json and {stem}.png", markup=False, highlight=False)


if __name__ == "__main__":
    main()
