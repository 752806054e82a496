"""python -m benchmarks [SUITE|sweep|networks] [--device D] [--quick]"""

import argparse
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from benchmarks import (
    assign,
    conv,
    harness,
    networks,
    paper,
    records,
    report,
    simam,
    sweep,
    task_aligned,
    zoo,
)
from benchmarks.tables import RESULTS

OPS = {
    "conv": conv.cases,
    "simam": simam.cases,
    "assign": assign.cases,
    "task-aligned": task_aligned.cases,
}
SUITES = {**OPS, "depthwise": conv.depthwise_cases, "zoo": zoo.cases}
# These draw their cases by seed, and check, time and sum them up in ways of their own.
DRAWN: dict[str, Any] = {"sweep": sweep, "networks": networks}
DTYPES = ("float32", "bfloat16", "float16")
# Holds every library to AVX2. They read these as they load.
AVX2 = dict.fromkeys(("FRACCONV_CPU_ISA", "ATEN_CPU_CAPABILITY"), "avx2")
AVX2 |= dict.fromkeys(("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"), "AVX2")


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Time fracconv against the alternatives.",
        epilog="To train the table of a paper: python -m benchmarks paper --help",
    )
    parser.add_argument("op", nargs="?", choices=[*SUITES, *DRAWN], help="default: every op")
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
    parser.add_argument("--keep", metavar="NAME", help="also save benchmarks/results/NAME.json")
    parser.add_argument(
        "--resume", action="store_true", help="keep the cases already in --out, and time the rest"
    )
    parser.add_argument("--threads", type=int, help="default: torch's")
    parser.add_argument("--avx2", action="store_true", help="hold us and the alternatives to AVX2")
    parser.add_argument("--seed", type=int, default=0)
    drawing = parser.add_argument_group("sweep and networks")
    drawing.add_argument("--only", choices=list(OPS), help="default: every op")
    drawing.add_argument("--cases", type=int, help=f"for each op; default: {sweep.COUNTS}")
    drawing.add_argument("--through", choices=sweep.INTERFACES, help="default: the first three")
    arguments = parser.parse_args(words)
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


def chosen_cases(
    arguments: argparse.Namespace, device: torch.device
) -> Iterator[tuple[torch.dtype, harness.Case]]:
    if arguments.op == "sweep":
        for op in [arguments.only] if arguments.only else sweep.COUNTS:
            count = arguments.cases or sweep.COUNTS[op] // (8 if arguments.quick else 1)
            yield from sweep.cases(op, arguments.seed, count, device, arguments.through)
        return
    if arguments.op == "networks":
        count = arguments.cases or (1 if arguments.quick else networks.COUNT)
        compiled = arguments.through == "compiled"
        yield from networks.cases(arguments.seed, count, device, compiled, arguments.dtype)
        return
    names = [arguments.dtype] if arguments.dtype else DTYPES[: 1 + (device.type == "cuda")]
    for op in [arguments.op] if arguments.op else OPS:
        for dtype in (getattr(torch, name) for name in names):
            torch.manual_seed(arguments.seed)
            yield from ((dtype, case) for case in SUITES[op](device, dtype, arguments.quick))


def measure(
    case: harness.Case, device: torch.device, dtype: torch.dtype, arguments: argparse.Namespace
) -> list[harness.Comparison]:
    """Checks the results, then times the case. On a GPU, it does so under CUDA graphs as well."""
    DRAWN.get(arguments.op, harness).check(case)
    if arguments.check_only:
        return []
    if arguments.op in DRAWN:
        return [DRAWN[arguments.op].compare(case, device, dtype)]
    on_gpu = device.type == "cuda"
    seconds = 0.02 if on_gpu else 0.1 if arguments.quick else 0.4
    modes = [False, True] if on_gpu and case.contenders[0].capturable else [False]
    return [harness.compare(case, device, dtype, seconds, graphs) for graphs in modes]


def earlier_results(path: Path, about: dict[str, Any]) -> list[harness.Comparison]:
    if not path.exists():
        return []
    record = json.loads(path.read_text("utf-8"))
    for name in ("seed", "commit", "hardware"):
        if record["about"][name] != about[name]:
            sys.exit(f"{path} is from another {name}, {record['about'][name]}; leave out --resume")
    return [report.from_row(row) for row in record["cases"]]


def main(words: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if words is None else words
    if words and words[0] == "paper":
        return paper.main(words[1:])
    arguments = parse_arguments(words)
    if arguments.avx2 and not AVX2.items() <= os.environ.items():
        sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]], env=os.environ | AVX2))
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.backends.cudnn.benchmark = True
    console = Console(width=None if Console().is_terminal else 160, highlight=False, markup=False)
    about = records.about(device, arguments.seed)
    console.print(", ".join(f"{name}: {value}" for name, value in about["hardware"].items()))

    layout = DRAWN.get(arguments.op, report)
    path = arguments.out / f"{arguments.op or 'all'}-{device.type}.json"
    results = earlier_results(path, about) if arguments.resume else []
    done = {(result.shape, result.mode, f"torch.{result.dtype}") for result in results}

    def save(path: Path) -> None:
        figures = {"summaries": layout.summaries(results), "cases": report.as_rows(results)}
        records.save(path, {"about": about, **figures})

    failures = 0
    with console.status("", refresh_per_second=1) as status:
        for dtype, case in chosen_cases(arguments, device):
            if (case.shape, case.mode, str(dtype)) in done:
                continue
            status.update(f"{case.op}: {case.shape}, {case.mode}")
            try:
                results += measure(case, device, dtype, arguments)
            except (AssertionError, RuntimeError):  # Wrong results, or too little memory.
                failures += 1
                print(f"{case.op}: {case.shape}, {case.mode}, {dtype}", file=sys.stderr)
                traceback.print_exc()
            if results:
                save(path)
    if results:
        layout.print_tables(results, console)
        report.save_plot(layout.ratios_by_row(results), about["hardware"], path.with_suffix(".png"))
        console.print(f"Saved {path} and {path.with_suffix('.png')}")
    if failures:
        sys.exit(f"{failures} of the cases failed; see above.")
    console.print("Every result passed its check.")
    if arguments.keep and results:
        save(RESULTS / f"{arguments.keep}.json")


if __name__ == "__main__":
    main()
