"""Times random cases against their best alternatives, and lists the worst ratios first."""

import warnings
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import assign, conv_sweep, harness, report, simam, task_aligned
from benchmarks.harness import BEST, FALLBACK, OURS, Case, Comparison

DRAWS = {
    "conv": conv_sweep.draw_cases,
    "simam": simam.draw_cases,
    "assign": assign.draw_cases,
    "task-aligned": task_aligned.draw_cases,
}
COUNTS = {"conv": 80, "simam": 16, "assign": 24, "task-aligned": 16}
INTERFACES = ("function", "module", "autocast", "compiled")
# Quicker cases measure the cost of a call, as the tiny calls do, so they are never "the lowest".
LOWEST_FROM_MS = 0.05


class Summary(NamedTuple):
    title: str
    op: str
    against: str
    tag: str | None = None
    of: str = OURS

    @property
    def key(self) -> str:
        return f"{self.op}: {self.title} / {self.against}"

    def ratios(self, results: Sequence[Comparison]) -> list[tuple[float, Comparison]]:
        found = []
        for result in results:
            # The fallback is itself a plain-PyTorch route.
            ends = {BEST, FALLBACK} - {self.of} if self.against == BEST else {self.against}
            times = [one.median_ms for one in result.timings.values() if one.against in ends]
            if result.op == self.op and self.tag in (None, *result.tags) and times:
                found.append((min(times) / result.timings[self.of].median_ms, result))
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
    Summary("Task-aligned assignment", "task-aligned", "Ultralytics", "op"),
    Summary("with dense targets", "task-aligned", "Ultralytics", "class"),
    Summary("its fallback", "task-aligned", "Ultralytics", "op", FALLBACK),
]


def cases(
    op: str, seed: int, count: int, device: torch.device, through: str | None = None
) -> Iterator[tuple[torch.dtype, Case]]:
    for index in range(count):
        # A generator for each case, so that a shorter sweep holds the first cases of a longer one.
        random = Random(f"{op} {seed} {index}")
        torch.manual_seed(random.getrandbits(31))
        interface = random.choices(INTERFACES[:3], [2, 2, 1])[0]
        dtype, drawn = DRAWS[op](random, device, through or interface)
        yield from ((dtype, case) for case in drawn)
    if op == "conv":
        yield from ((torch.float32, case) for case in conv_sweep.tiny_calls(device))


def check(case: Case) -> None:
    # Random shapes find faults in torch too, so only the fallback has to agree.
    for message in harness.check(case, trusted=[FALLBACK]):
        warnings.warn(f"{message} with fracconv and its fallback", stacklevel=1)


def compare(case: Case, device: torch.device, dtype: torch.dtype) -> Comparison:
    seconds = 0.5 if case.op == "tiny" else 0.02 if device.type == "cuda" else 0.05
    case = harness.without_slow_routes(case, device)
    return harness.compare(case, device, dtype, seconds, memory=False)


def ratios_by_row(results: Sequence[Comparison]) -> dict[str, list[float]]:
    rows = {summary.key: summary.ratios(results) for summary in SUMMARIES}
    return {title: [ratio for ratio, _ in found] for title, found in rows.items() if found}


def summaries(results: Sequence[Comparison]) -> dict[str, dict[str, float]]:
    rows = {}
    for summary in SUMMARIES:
        if found := summary.ratios(results):
            slow = [ratio for ratio, one in found if one.timings[OURS].median_ms >= LOWEST_FROM_MS]
            rows[summary.key] = report.summary_of([ratio for ratio, _ in found])
            rows[summary.key]["lowest"] = min(slow, default=found[0][0])
    return rows


def print_tables(results: Sequence[Comparison], console: Console) -> None:
    totals = Table("", "against", "cases", "geometric mean", "lowest", box=box.SIMPLE_HEAD)
    rows = summaries(results)
    for summary in (summary for summary in SUMMARIES if summary.key in rows):
        cases, mean, lowest = rows[summary.key].values()
        totals.add_row(summary.title, summary.against, str(cases), f"{mean:.2f}x", f"{lowest:.2f}x")
        if summary.tag is None and summary.of == OURS:
            _print_worst(summary, summary.ratios(results)[:15], console)
    console.print(totals)
    for result in (result for result in results if result.op == "tiny"):
        ours, theirs = (timing.median_ms * 1e3 for timing in result.timings.values())
        console.print(
            f"A tiny call, {result.shape}, {result.mode}: {ours:.1f} us, "
            f"nn.Conv2d takes {theirs:.1f}",
            highlight=False,
        )


def _print_worst(summary: Summary, found: list[tuple[float, Comparison]], console: Console) -> None:
    title = f"{summary.title}: the lowest speed-ups over {summary.against}"
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for heading in ("speed-up", "ms", "case", "dtype", "pass"):
        table.add_column(heading)
    for ratio, result in found:
        ms = result.timings[OURS].median_ms
        table.add_row(f"{ratio:.2f}x", f"{ms:.3f}", result.shape, result.dtype, result.mode)
    console.print(table)
