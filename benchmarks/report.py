"""Tables, JSON and a plot of the races."""

import dataclasses
import json
import platform
import re
import statistics
from collections import defaultdict
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.harness import OURS, Race
from fracconv import backend, extensions


def hardware(device: torch.device) -> dict[str, str]:
    facts = {"torch": str(torch.__version__), "backend": backend(device)}
    if device.type == "cuda":
        return {
            "device": torch.cuda.get_device_name(device),
            **facts,
            "cudnn": str(torch.backends.cudnn.version()),
        }
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    facts = {
        "device": names[0] if names else platform.machine(),
        "threads": str(torch.get_num_threads()),
        **facts,
    }
    module = extensions.load("cpu").module
    return {**facts, "instruction set": module.instruction_set()} if module else facts


def _grouped(races: list[Race]) -> dict[str, list[Race]]:
    groups = defaultdict(list)
    for race in races:
        groups[
            f"{race.op}, {race.dtype}, {race.mode}{', CUDA graphs' if race.graphs else ''}"
        ].append(race)
    return groups


def _peers(group: list[Race]) -> dict[str, list[float]]:
    """Each alternative, with our speed-up in the races that it ran."""
    peers = defaultdict(list)
    for race in group:
        for peer, ratio in race.speedups().items():
            peers[peer].append(ratio)
    return peers


def print_tables(races: list[Race], console: Console) -> None:
    for title, group in _grouped(races).items():
        speedups = [race.speedups() for race in group]
        peers, unit = _peers(group), group[0].unit
        table = Table(
            "shape",
            title=f"{title}: speed-up over each alternative",
            title_justify="left",
            box=box.SIMPLE_HEAD,
        )
        for heading in ("ms", "spread", unit, "peak MB", *peers):
            table.add_column(heading, justify="right")
        for race, ratios in zip(group, speedups, strict=True):
            ours = race.timings[OURS]
            table.add_row(
                race.shape,
                f"{ours.median_ms:.3f}",
                f"{(ours.quartiles_ms[1] - ours.quartiles_ms[0]) / ours.median_ms:.0%}",
                f"{race.work / ours.median_ms * 1e3:.4g}" if unit else "",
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


def save_json(races: list[Race], facts: dict[str, str], path: Path) -> None:
    rows = [dataclasses.asdict(race) | {"speedups": race.speedups()} for race in races]
    path.write_text(json.dumps({"hardware": facts, "races": rows}, indent=1), encoding="utf-8")


def ratios_by_row(races: list[Race]) -> dict[str, list[float]]:
    return {
        f"{title} / {peer}": ratios
        for title, group in _grouped(races).items()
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
