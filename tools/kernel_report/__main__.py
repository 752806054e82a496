"""Counts what the CUDA kernels cost, without a GPU. docs/kernel-report.md explains the columns."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import records
from benchmarks.draws import LAYOUTS
from tests.emulator.cards import CARDS
from tools.kernel_report import budgets, costs, workloads
from tools.kernel_report.costs import Cost, Pass
from tools.kernel_report.machine_code import MachineCode
from tools.native import ROOT

HEADINGS = [name.replace("_", " ") for name in Cost._fields]
# Of each launch, blocks run until they have made this many accesses.
SAMPLE = 15_000
# By op and pass, then by case, then by card.
Report = dict[tuple[str, str], dict[str, dict[str, Pass]]]


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.kernel_report", description=__doc__)
    for name, choices in {
        "ops": workloads.OPS,
        "cards": list(CARDS),
        "dtypes": workloads.DTYPES,
        "layouts": list(LAYOUTS),
        "maps": list(workloads.CHANNELS),
    }.items():
        kind = int if name == "maps" else str
        parser.add_argument(f"--{name}", nargs="+", type=kind, choices=choices, default=choices)
    parser.add_argument("--field", nargs=2, type=float, default=workloads.FIELD)
    parser.add_argument(
        "--show",
        choices=("summary", "calls", "launches"),
        default="calls",
        help="a row for each op and pass, for each call, or for each launch on each card",
    )
    parser.add_argument(
        "--sample", type=int, default=SAMPLE, help="accesses to trace in each launch, at least"
    )
    parser.add_argument(
        "--objects", type=Path, default=ROOT / "build/cuda", help="the folder of nvcc's objects"
    )
    parser.add_argument("--keep", metavar="NAME", help="save benchmarks/results/NAME.json")
    return parser.parse_args(words)


def count(arguments: argparse.Namespace, code: MachineCode) -> Report:
    report: Report = defaultdict(lambda: defaultdict(dict))
    chosen = arguments.dtypes, arguments.layouts, arguments.maps, tuple(arguments.field)
    for op in arguments.ops:
        for workload in workloads.workloads(op, *chosen):
            for card in arguments.cards:
                for one in costs.passes(workload, card, code, arguments.sample):
                    report[op, one.name][f"{workload.dtype} {workload.shape}"][card] = one
    return report


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 10 else f"{round(value, 2):g}"


def _by_card(values: Iterable[float | None]) -> str:
    texts = [_number(value) for value in values]
    return texts[0] if len(set(texts)) == 1 else "/".join(texts)


def ranges(cases: dict[str, dict[str, Pass]]) -> dict[str, str]:
    """Each count's least and greatest value, over all the cases and cards."""
    columns = zip(*(one.cost for cards in cases.values() for one in cards.values()), strict=True)
    known = ([value for value in column if value is not None] for column in columns)
    ends = (
        map(_number, (min(values, default=None), max(values, default=None))) for values in known
    )
    return dict(zip(Cost._fields, (" to ".join(dict.fromkeys(pair)) for pair in ends), strict=True))


def _print_table(title: str, rows: list[list[str]]) -> None:
    print(tabulate(rows, [title, *HEADINGS], disable_numparse=True), end="\n\n")


def _calls(cases: dict[str, dict[str, Pass]]) -> list[list[str]]:
    return [
        [case, *map(_by_card, zip(*(one.cost for one in cards.values()), strict=True))]
        for case, cards in cases.items()
    ]


def _launches(cases: dict[str, dict[str, Pass]]) -> list[list[str]]:
    rows = []
    for case, cards in cases.items():
        for card, one in cards.items():
            rows.append([f"{case} on {card}", *map(_number, one.cost)])
            for launch, cost in one.parts:
                grid = f", {launch.blocks} x {launch.threads}" if launch.blocks else ""
                grid += f" in clusters of {launch.cluster}" if launch.cluster > 1 else ""
                rows.append([f"· {launch.name}{grid}", "", *map(_number, cost[1:])])
    return rows


def main(words: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(words)
    torch.set_num_threads(1)
    code = MachineCode(arguments.objects)
    report = count(arguments, code)

    print("Counts, not speeds. Bytes are multiples of the least, and instructions are per output.")
    print(f"Values that differ by card are for {' / '.join(arguments.cards)}.\n")
    if arguments.show != "summary":
        for key, cases in report.items():
            _print_table(" ".join(key), (_calls if arguments.show == "calls" else _launches)(cases))
    summary = {" ".join(key): ranges(cases) for key, cases in report.items()}
    _print_table("summary", [[title, *row.values()] for title, row in summary.items()])
    if arguments.keep:
        records.keep(arguments.keep, {"ranges": summary}, seed=0, command="make kernel-report")

    problems = []
    for key, cases in report.items():
        for case, cards in cases.items():
            for card, one in cards.items():
                found = list(budgets.breaches(*key, one.cost))
                if code.covers(CARDS[card].capability):
                    ours = ((launch, cost) for launch, cost in one.parts if launch.blocks)
                    found += [f"{x.name} is not built" for x, cost in ours if not cost.registers]
                problems += [f"{' '.join(key)}, {case}, {card}: {text}" for text in found]
    if unbuilt := [card for card in arguments.cards if not code.covers(CARDS[card].capability)]:
        print(f"Nothing is built for {', '.join(unbuilt)}: no registers, warps or instructions.")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
