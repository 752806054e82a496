"""Sets what the benchmarks measured beside the speeds that the kernels are meant to reach."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

MOST_WAITING = 0.05  # The share of training for which the GPU may wait for data.


class Target(NamedTuple):
    """Speed-ups, so 0.75 against a copy is 75% of its bandwidth."""

    op: str
    against: str
    mean: float
    lowest: float = 0


TARGETS = [
    Target("simam", "copy", 0.8),
    Target("simam", "torch.compile", 1.5, lowest=1),
    Target("assign", "YOLOX", 100),
    Target("depthwise", "copy", 0.75),
    Target("depthwise", "best PyTorch", 3),
    Target("conv", "plain 3 x 3", 1 / 1.3, lowest=1 / 1.3),
    Target("conv", "best PyTorch", 2, lowest=1),
    Target("conv", "deform_conv2d", 10),
]


def table(folders: Sequence[Path]) -> list[str]:
    rows = [
        f"| {folder.parent.name}/{folder.name} | {' | '.join(cells)} |"
        for folder in folders
        for path in sorted(folder.glob("*.json"))
        for cells in _rows(json.loads(path.read_text("utf-8")))
    ]
    heading = ["| Step | Against | Timed | Geometric mean | Lowest | Target | Met |"]
    return [*heading, "| --- " * 7 + "|", *rows] if rows else []


def _rows(record: dict[str, Any]) -> Iterator[list[str]]:
    if (waiting := record.get("share_waiting_for_data")) is not None:
        speed = f"{record['images_per_second']:.0f} images a second"
        met = "yes" if waiting < MOST_WAITING else "NO"
        yield ["waiting for data", speed, f"{waiting:.1%}", "", f"under {MOST_WAITING:.0%}", met]
    for op, against, wanted_mean, wanted_lowest in TARGETS:
        for graphs in (False, True):
            ratios = [
                case["speedups"][against]
                for case in record.get("cases", [])
                if (case["op"], case["graphs"]) == (op, graphs) and against in case["speedups"]
            ]
            if ratios:
                mean, lowest = statistics.geometric_mean(ratios), min(ratios)
                floor = f", lowest {wanted_lowest:.3g}x" if wanted_lowest else ""
                yield [
                    against,
                    f"{len(ratios)} cases, {'in CUDA graphs' if graphs else 'with the Python'}",
                    f"{mean:.2f}x",
                    f"{lowest:.2f}x",
                    f"{wanted_mean:.3g}x{floor}",
                    "yes" if mean >= wanted_mean and lowest >= wanted_lowest else "NO",
                ]
