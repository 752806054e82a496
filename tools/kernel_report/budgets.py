"""The limits that `make test` holds the kernels to. Tighten one when a kernel improves."""

from collections.abc import Iterator

from tools.kernel_report.costs import Cost

# For every map, layout, dtype and card. `warps` is a least value, and the others are most values.
BUDGETS: dict[tuple[str, str], dict[str, float]] = {}


def breaches(op: str, direction: str, cost: Cost) -> Iterator[str]:
    for name, limit in BUDGETS.get((op, direction), {}).items():
        value = getattr(cost, name)
        if value is not None and (value < limit if name == "warps" else value > limit):
            yield f"{name} is {value:.3g}, against a budget of {limit:g}"
