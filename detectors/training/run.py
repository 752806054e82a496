"""`detectors.train`: a run from its arguments to its results, new or resumed."""

import contextlib
import dataclasses
import multiprocessing
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import torch

from detectors import checkpoint
from detectors.data.record import Dataset
from detectors.data.sources import open_dataset
from detectors.data.splits import for_training, held_out_by_hash, held_out_by_seed
from detectors.data.windows import describe_windows
from detectors.errors import UserError, first_line, integer_in
from detectors.models.detector import Detector
from detectors.models.rcnn.two_stage import TwoStageDetector
from detectors.recipes import Recipe
from detectors.support.console import noting, say
from detectors.support.files import locked
from detectors.support.hardware import default_workers, pick_device
from detectors.training.run_folder import Row, RunFolder
from detectors.training.settings import Settings
from detectors.training.start import starting_checkpoint, starting_model
from detectors.training.team import Team
from detectors.training.trainer import Trainer

Data = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Run:
    best: Path  # The weights with the best validation AP,
    ap: float  # and that AP.
    last: Path
    settings: Settings  # With the defaults filled in.
    history: list[Row] = dataclasses.field(repr=False)  # The rows of metrics.csv.
    notes: list[str]  # What was repaired, skipped, dropped or decided.


def train(
    data: Data,
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    device: str | torch.device | None = None,
    workers: int | None = None,
    verbose: bool = False,
    started: float | None = None,
    **settings: Any,
) -> Run:
    """Trains a detector on `data`, validating as it goes, and leaves the run in the folder `out`.

    Args:
        verbose: Prints the notes and each epoch's figures, as the command does.
        started: The `time.monotonic()` from which `minutes` count. By default, now.
        settings: The command's other flags: model, epochs or minutes, image_size, tile, weights,
            batch_size, lr, field_rate, seed, recipe, stretch, bands, and a dict of `options`.
    """
    started, asked = started or time.monotonic(), Settings.named(settings)
    team, folder = Team(pick_device(device)), RunFolder(Path(out))
    if workers is None:  # A pool's process may not have children.
        workers = 0 if multiprocessing.current_process().daemon else default_workers(team.device)
    workers = integer_in("--workers", workers, 0)
    with noting(verbose) as notes, _own_globals(team.device), contextlib.ExitStack() as stack:
        team.from_first(lambda: stack.enter_context(locked(folder.path)))
        if (state := team.from_first(lambda: folder.earlier_state(resume))) is None:
            chosen, dataset, model = _new_run(data, asked, team)
        else:
            chosen, dataset, model = _resumed_run(data, asked, team, state, folder.path)
            if state["pace"]["progress"] == 1:
                say(f"The run in {out} has already finished; nothing was changed.")
                return _results(folder, chosen, state["log"], notes)
            say(f"Resuming after epoch {len(state['log'])}.")
        model.trained_on |= {one.digest for one in dataset.split("train")}
        recipe = _recipe(chosen, model, state)
        identity = {
            "data": dataset.fingerprint(),
            "holds_out_by_seed": _holds_out_by_seed(state),
            "update_rule": recipe.optimizer,
            "processes": team.num_processes,
            "settings": dataclasses.asdict(chosen),
            "description": checkpoint.describe(model),
        }
        renumbered = dataset.with_classes(model.class_names)
        trainer = Trainer(model, renumbered, chosen, team, workers, started, recipe)
        if chosen.tile:
            say(describe_windows(dataset.split("train"), chosen.tile))
        length = f"{chosen.minutes:g} minutes" if chosen.minutes else f"{chosen.epochs} epochs"
        say(
            f"Training {model.name} on {len(trainer.batches.samples)} "
            f"{'windows' if chosen.tile else 'images'} at {model.image_size} pixels for {length}: "
            f"batch {chosen.batch_size}, rate {chosen.lr:.2g}, {team.device}, "
            f"mixed precision: {team.precision}."
        )
        if state is not None:
            trainer.load_state_dict(state)
            state.clear()
        elif team.process_index == 0:
            facts = {"settings": identity["settings"], "notes": notes}
            folder.save_record(data, dataset, asked, model, team, **facts)
        trainer.run(folder, identity)
        return _results(folder, chosen, trainer.log, notes)


def _results(folder: RunFolder, settings: Settings, log: list[Row], notes: list[str]) -> Run:
    ap, epoch = max((row["ap"], row["epoch"]) for row in log if "ap" in row)
    best, last = (folder.path / f"{name}.safetensors" for name in ("best", "last"))
    say(f"Best AP {ap:.3f}, at epoch {epoch}: {best}")
    return Run(best, ap, last, settings, log, notes)


@contextlib.contextmanager
def _own_globals(device: torch.device) -> Iterator[None]:
    """Sets up the process for training, and leaves it as the caller had it."""
    on_gpu = device.type == "cuda"
    # Seeding reaches every GPU, even from a run on the CPU.
    gpus = range(torch.cuda.device_count()) if on_gpu or torch.cuda.is_initialized() else []
    with contextlib.ExitStack() as stack:
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())  # The batches turn them off.
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = True
        stack.enter_context(torch.cuda.device(device if on_gpu else -1))
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.inference_mode(False))  # This turns gradients on too.
        yield


def _holds_out_by_seed(state: dict[str, Any] | None) -> bool:
    """A run of release 0.1.0 keeps the validation images that it began with."""
    return state is not None and bool(state.get("holds_out_by_seed", True))


def _recipe(settings: Settings, model: Detector, state: dict[str, Any] | None) -> Recipe:
    """A run keeps the optimiser that it began with. In release 0.1.0 no R-CNN had Muon."""
    recipe = settings.chosen_recipe()
    if state is None:
        return recipe
    was_adam = isinstance(model, TwoStageDetector) and recipe.optimizer == "muon"
    released = "adam" if was_adam else recipe.optimizer
    return dataclasses.replace(recipe, optimizer=state.get("update_rule", released))


def _training_data(
    data: Data, settings: Settings, team: Team, state: dict[str, Any] | None = None
) -> Dataset:
    hold_out = held_out_by_seed if _holds_out_by_seed(state) else held_out_by_hash
    dataset = for_training(open_dataset(data, settings.rendering()), hold_out)
    say(*dataset.report.lines())
    if not team.alone and len({*team.gather([dataset.fingerprint()])}) > 1:
        raise UserError(f"{data} differs between the machines of this run")
    return dataset


def _new_run(data: Data, asked: Settings, team: Team) -> tuple[Settings, Dataset, Detector]:
    asked.chosen_recipe()
    if saved := team.from_first(lambda: starting_checkpoint(asked)):
        rendering = asked.rendering().over(saved.rendering)
        if rendering != asked.rendering():
            say(f"As for {asked.weights}: stretch {rendering.stretch}, bands {rendering.bands}.")
        asked = dataclasses.replace(asked, stretch=rendering.stretch, bands=rendering.bands)
    dataset = _training_data(data, asked, team)
    settings = asked.completed(dataset, team.num_processes, team.device.type == "cuda")
    return settings, dataset, starting_model(settings, dataset, saved)


def _resumed_run(
    data: Data, asked: Settings, team: Team, state: dict[str, Any], out: Path
) -> tuple[Settings, Dataset, Detector]:
    try:
        settings = Settings(**state["settings"])
    except TypeError as error:
        raise UserError(f"{out / 'resume.pt'} is damaged: {first_line(error)}") from None
    model = checkpoint.rebuild(out / "resume.pt", state["description"], state["model"])
    dataset, changes = _training_data(data, settings, team, state), asked.differences_from(settings)
    if dataset.fingerprint() != state["data"]:
        read_otherwise = "holds_out_by_seed" not in state and dataset.report.changed_since_release()
        if read_otherwise and {*dataset.classes} <= {*model.class_names}:
            say("The run began before these repairs were made, so its data cannot be compared.")
        else:
            changes.append("the data has other images, boxes or classes")
    if team.num_processes != state["processes"]:
        changes.append(f"there are {team.num_processes} processes, not {state['processes']}")
    if changes:
        raise UserError(f"cannot resume {out}: {'; '.join(changes)}")
    return settings, dataset, model
