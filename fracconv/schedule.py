"""Moves the assignment's `top_m` with the validation score."""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from fracconv.assign_options import MAX_TOP_M
from fracconv.checks import positive_integer, real_number


class ConvergenceSchedule:
    """Gives boxes more positives while training improves quickly, and fewer as it settles.

    After each validation, with d the change in AP50, `m` moves by -2 if d < 0, by -1 if
    0 <= d <= threshold, and by +2 otherwise, staying within [low, high] (Luo et al., 2024).
    """

    def __init__(
        self, initial: int = 10, low: int = 10, high: int = 40, threshold: float = 0.005
    ) -> None:
        self.m = positive_integer("initial", initial)
        self.low, self.high = positive_integer("low", low), positive_integer("high", high)
        if not low <= initial <= high <= MAX_TOP_M:
            raise ValueError(
                f"low <= initial <= high <= {MAX_TOP_M} must hold, "
                f"got low={low}, initial={initial}, high={high}"
            )
        self.threshold = real_number("threshold", threshold)
        if not 0 <= self.threshold <= 1:
            raise ValueError(f"threshold must be from 0 to 1, got {threshold}")
        self.previous: float | None = None

    def step(self, ap50: SupportsFloat | None) -> int:
        """Returns the new `m`. The first score only sets the mark; None or NaN changes nothing."""
        score = math.nan if ap50 is None else float(ap50)
        if math.isnan(score):
            return self.m
        if not 0 <= score <= 1:
            raise ValueError(f"ap50 must be a fraction from 0 to 1, got {score}")
        if self.previous is not None:
            # Rounded, or 0.305 - 0.3 would count as more than 0.005.
            change = round(score - self.previous, 7)
            move = -2 if change < 0 else -1 if change <= self.threshold else 2
            self.m = min(max(self.m + move, self.low), self.high)
        self.previous = score
        return self.m

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("m", "low", "high", "threshold", "previous")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        loaded = ConvergenceSchedule(state["m"], state["low"], state["high"], state["threshold"])
        loaded.step(state["previous"])
        vars(self).update(loaded.state_dict())
