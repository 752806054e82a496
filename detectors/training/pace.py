"""How far along a run is, by steps or by the clock."""

import time
from dataclasses import dataclass

# Against a deadline, validating and saving may take this share of the time.
_REPORTING_SHARE = 0.05
# Time to close the files and exit.
_MARGIN_SECONDS = 2.0


@dataclass
class Pace:
    """Everything but `origin` carries over to a resumed run."""

    total_steps: int | None
    total_seconds: float | None
    origin: float  # When the run would have begun, had it never been stopped.
    steps: int = 0
    progress: float = 0.0
    reporting_seconds: float = 0.0
    last_report_seconds: float = 0.0  # Before the first report, an estimate.

    def elapsed(self) -> float:
        return time.monotonic() - self.origin

    def advance(self, seconds: float) -> None:
        self.steps += 1
        if self.total_steps:
            self.progress = self.steps / self.total_steps
            return
        assert self.total_seconds
        reserve = 1.2 * self.last_report_seconds + _MARGIN_SECONDS
        left = self.total_seconds - self.elapsed() - reserve
        # The step's share of the time that was left covers that share of the schedule left.
        share = seconds / (seconds + left) if left > seconds else 1.0
        self.progress = 1.0 if share == 1 else self.progress + (1 - self.progress) * share

    def report_is_due(self) -> bool:
        if self.total_seconds is None or self.progress == 1:
            return True
        affordable = self.reporting_seconds <= _REPORTING_SHARE * self.elapsed()
        return affordable and self.total_seconds - self.elapsed() > 4 * self.last_report_seconds

    def add_report(self, seconds: float) -> None:
        self.reporting_seconds += seconds
        self.last_report_seconds = seconds
