"""The limits that `make test` holds the kernels to. Tighten one when a kernel improves."""

from collections.abc import Iterator

from tools.kernel_report.costs import Cost

# Each holds for the worst map, layout, dtype and card. `warps` is a least value, and the others are
# most values.
_COLUMNS = "launches warps block_bytes warp_bytes bank_passes instructions float64"
_LIMITS = {
    ("simam", "forward"): (16, 16, 1.75, 1.8, 1.02, 70, 0),
    ("simam", "backward"): (32, 16, 2.05, 3.3, 1.15, 90, 0),
    ("depthwise", "forward"): (1, 16, 1.15, 2.9, 1.02, 90, 0),
    ("depthwise", "backward"): (2, 12, 1.15, 1.75, 1.05, 150, 0.6),
    ("depthwise-learned", "forward"): (1, 8, 1.15, 2.9, 1.02, 90, 0),
    ("depthwise-learned", "backward"): (3, 7, 1.15, 1.75, 1.05, 150, 0.6),
    ("dense", "forward"): (5, 8, 13, 16, 1.02, 600, 1),
    ("dense", "backward"): (8, 8, 16, 20, 1.02, 1350, 5),
    ("dense-learned", "forward"): (8, 4, 16, 25, 1.02, 600, 1),
    ("dense-learned", "backward"): (16, 4, 21, 44, 1.02, 2500, 5),
    ("assign", "forward"): (4, 16, 0.35, 0.9, 1.05, 700, 9),
    ("task-aligned", "forward"): (4, 8, 0.4, 1.65, 1.05, 1600, 3),
}
BUDGETS: dict[tuple[str, str], dict[str, float]] = {
    key: dict(zip(_COLUMNS.split(), limits, strict=True)) for key, limits in _LIMITS.items()
}


def breaches(op: str, direction: str, cost: Cost) -> Iterator[str]:
    for name, limit in BUDGETS.get((op, direction), {}).items():
        value = getattr(cost, name)
        if value is not None and (value < limit if name == "warps" else value > limit):
            yield f"{name} is {value:.3g}, against a budget of {limit:g}"
