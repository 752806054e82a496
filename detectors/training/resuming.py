"""Carrying on an interrupted run: the same images, settings and state in every process."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from detectors.data.record import Dataset
from detectors.data.splits import for_training, held_out_by_hash, held_out_by_seed
from detectors.errors import UserError
from detectors.support.console import say

T = TypeVar("T")


def from_first_process(accelerator: Accelerator, work: Callable[[], T]) -> T:
    """Only the first process does `work`, as the others may not share its disk."""
    outcome: Any = None
    if accelerator.is_main_process:
        try:
            outcome = work()
        except (UserError, OSError) as error:
            outcome = error
    (outcome,) = broadcast_object_list([outcome])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome  # type: ignore[no-any-return]


def holds_out_by_seed(state: dict[str, Any] | None) -> bool:
    """A run of release 0.1.0 keeps the validation images that it began with."""
    return state is not None and bool(state.get("holds_out_by_seed", True))


def split_as_before(dataset: Dataset, state: dict[str, Any] | None) -> Dataset:
    return for_training(dataset, held_out_by_seed if holds_out_by_seed(state) else held_out_by_hash)


def refuse_changes(
    differences: list[str], dataset: Dataset, processes: int, state: dict[str, Any], out: Path
) -> None:
    if dataset.fingerprint() != state["data"]:
        if "holds_out_by_seed" not in state and dataset.report.changed_since_release():
            say("The run began before these repairs were made, so its data cannot be compared.")
        else:
            differences.append("the data has other images, boxes or classes")
    if processes != state["processes"]:
        differences.append(f"there are {processes} processes, not {state['processes']}")
    if differences:
        raise UserError(f"cannot resume {out}: {'; '.join(differences)}")
