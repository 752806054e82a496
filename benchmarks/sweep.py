"""Races freshly drawn cases against their best alternatives, and lists the worst ratios first."""

import statistics
import warnings
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import assign, conv_sweep, harness, simam
from benchmarks.harness import BEST, FALLBACK, OURS, Race

DRAWS = {"conv": conv_sweep.draw_cases, "simam": simam.draw_cases, "assign": assign.draw_cases}
COUNTS = {"conv": 80, "simam": 16, "assign": 24}
INTERFACES = ("function", "module", "autocast", "compiled")
# Quicker cases measure the cost of a call, which the tiny calls show. They count in no floor.
FLOOR_FROM_MS = 0.05


class Summary(NamedTuple):
    title: str
    op: str
    against: str
    tag: str | None = None
    of: str = OURS

    def ratios(self, races: Sequence[Race]) -> list[tuple[float, Race]]:
        found = []
        for race in races:
            # The fallback is itself a plain-PyTorch route.
            ends = {BEST, FALLBACK} - {self.of} if self.against == BEST else {self.against}
            times = [one.median_ms for one in race.timings.values() if one.against in ends]
            if race.op == self.op and self.tag in (None, *race.tags) and times:
                found.append((min(times) / race.timings[self.of].median_ms, race))
        return sorted(found, key=lambda pair: pair[0])


SUMMARIES = [
    Summary("Convolution", "conv", BEST),
    Summary("float32 detector heads", "conv", BEST, "head"),
    Summary("depthwise", "conv", BEST, "depthwise"),
    Summary("grouped", "conv", BEST, "grouped"),
    *(
        Summary("learned field", "conv", peer, "learned")
        for peer in (BEST, "deform_conv2d", "dcls")
    ),
    Summary("its fallback", "conv", BEST, of=FALLBACK),
    Summary("SimAM", "simam", "torch.compile"),
    Summary("forward, over 4 MB", "simam", "copy", "large"),
    Summary("its fallback", "simam", BEST, of=FALLBACK),
    Summary("Assignment", "assign", "YOLOX"),
    Summary("its fallback, on YOLOX's rule", "assign", "YOLOX", "yolox rule", FALLBACK),
]


def races(
    op: str, seed: int, count: int, device: torch.device, through: str | None, timed: bool
) -> Iterator[Race]:
    seconds = 0.02 if device.type == "cuda" else 0.05
    for index in range(count):
        # A generator for each case, so that a shorter sweep holds the first cases of a longer one.
        random = Random(f"{op} {seed} {index}")
        torch.manual_seed(random.getrandbits(31))
        interface = random.choices(INTERFACES[:3], [2, 2, 1])[0]
        dtype, cases = DRAWS[op](random, device, through or interface)
        for case in cases:
            # Random shapes find faults in torch too. The fallback, our definition, must agree.
            for message in harness.check(case, trusted=[FALLBACK]):
                warnings.warn(f"{message} with fracconv and its fallback", stacklevel=1)
            if timed:
                case = harness.without_slow_routes(case, device)
                yield harness.race(case, device, dtype, seconds, memory=False)
    for case in conv_sweep.tiny_calls(device) if op == "conv" and timed else ():
        yield harness.race(case, device, torch.float32, seconds=0.5, memory=False)


def ratios_by_row(races: Sequence[Race]) -> dict[str, list[float]]:
    rows = {
        f"{summary.op}: {summary.title} / {summary.against}": summary.ratios(races)
        for summary in SUMMARIES
    }
    return {title: [ratio for ratio, _ in found] for title, found in rows.items() if found}


def print_tables(races: Sequence[Race], console: Console) -> None:
    totals = Table("", "against", "races", "geometric mean", "floor", box=box.SIMPLE_HEAD)
    for summary in SUMMARIES:
        if not (found := summary.ratios(races)):
            continue
        mean = statistics.geometric_mean(ratio for ratio, _ in found)
        slow_enough = [r for r, race in found if race.timings[OURS].median_ms >= FLOOR_FROM_MS]
        floor = f"{slow_enough[0]:.2f}x" if slow_enough else ""
        totals.add_row(summary.title, summary.against, str(len(found)), f"{mean:.2f}x", floor)
        if summary.tag is None and summary.of == OURS:
            _print_worst(summary, found[:15], console)
    console.print(totals)
    for race in (race for race in races if race.op == "tiny"):
        ours, theirs = (timing.median_ms * 1e3 for timing in race.timings.values())
        console.print(
            f"A tiny call, {race.shape}, {race.mode}: {ours:.1f} us, "
            f"{ours - theirs:+.1f} on nn.Conv2d",
            highlight=False,
        )


def _print_worst(summary: Summary, found: list[tuple[float, Race]], console: Console) -> None:
    title = f"{summary.title}: the lowest speed-ups over {summary.against}"
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for heading in ("speed-up", "ms", "case", "dtype", "pass"):
        table.add_column(heading)
    for ratio, race in found:
        ms = race.timings[OURS].median_ms
        table.add_row(f"{ratio:.2f}x", f"{ms:.3f}", race.shape, race.dtype, race.mode)
    console.print(table)
