"""Tables, summaries and a plot of the comparisons."""

import dataclasses
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.harness import OURS, Comparison, Timing


def _grouped(results: list[Comparison]) -> dict[str, list[Comparison]]:
    groups = defaultdict(list)
    for result in results:
        groups[
            f"{result.op}, {result.dtype}, {result.mode}{', CUDA graphs' if result.graphs else ''}"
        ].append(result)
    return groups


def _peers(group: list[Comparison]) -> dict[str, list[float]]:
    """Each alternative, with our speed-up in the results that it ran."""
    peers = defaultdict(list)
    for result in group:
        for peer, ratio in result.speedups().items():
            peers[peer].append(ratio)
    return peers


def print_tables(results: list[Comparison], console: Console) -> None:
    for title, group in _grouped(results).items():
        speedups = [result.speedups() for result in group]
        peers, unit = _peers(group), group[0].unit
        table = Table(
            "shape",
            title=f"{title}: speed-up over each alternative",
            title_justify="left",
            box=box.SIMPLE_HEAD,
        )
        for heading in ("ms", "spread", unit, "peak MB", *peers):
            table.add_column(heading, justify="right")
        for result, ratios in zip(group, speedups, strict=True):
            ours = result.timings[OURS]
            table.add_row(
                result.shape,
                f"{ours.median_ms:.3f}",
                f"{(ours.quartiles_ms[1] - ours.quartiles_ms[0]) / ours.median_ms:.0%}",
                f"{result.work / ours.median_ms * 1e3:.4g}" if unit else "",
                "" if ours.peak_mb is None else f"{ours.peak_mb:.1f}",
                *(f"{ratios[peer]:.2f}x" if peer in ratios else "" for peer in peers),
            )
        for label, summary in (("geometric mean", statistics.geometric_mean), ("lowest", min)):
            table.add_row(
                label,
                *[""] * 4,
                *(f"{summary(ratios):.2f}x" for ratios in peers.values()),
                style="bold",
            )
        console.print(table)


def summary_of(ratios: list[float]) -> dict[str, float]:
    return {"cases": len(ratios), "mean": statistics.geometric_mean(ratios), "lowest": min(ratios)}


def summaries(results: list[Comparison]) -> dict[str, dict[str, float]]:
    return {title: summary_of(ratios) for title, ratios in ratios_by_row(results).items()}


def as_rows(results: list[Comparison]) -> list[dict[str, object]]:
    return [dataclasses.asdict(result) | {"speedups": result.speedups()} for result in results]


def from_row(row: dict[str, Any]) -> Comparison:
    fields = {field.name: row[field.name] for field in dataclasses.fields(Comparison)}
    fields["timings"] = {name: Timing(**timing) for name, timing in row["timings"].items()}
    return Comparison(**fields)


def ratios_by_row(results: list[Comparison]) -> dict[str, list[float]]:
    return {
        f"{title} / {peer}": ratios
        for title, group in _grouped(results).items()
        for peer, ratios in _peers(group).items()
    }


def save_plot(rows: dict[str, list[float]], facts: dict[str, str], path: Path) -> None:
    """A row for each comparison, with a dot for each shape and a bar to their geometric mean."""
    figure = Figure(figsize=(10, 1.2 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    means = [statistics.geometric_mean(ratios) for ratios in rows.values()]
    axes.barh(list(rows), [mean - 1 for mean in means], left=1, color="#9ecae1")
    for row, ratios in enumerate(rows.values()):
        axes.plot(ratios, [row] * len(ratios), ".", color="#08519c")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlabel="fracconv's speed-up (dots: shapes; bar: geometric mean)",
        title=facts["device"],
        ylim=(len(rows) - 0.5, -0.5),
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    figure.savefig(path, dpi=110)
