"""fracconv-detect train"""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

import cv2
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from detectors import checkpoint
from detectors.data.images import Rendering
from detectors.data.record import Dataset
from detectors.data.sources import open_dataset
from detectors.errors import UserError, first_line
from detectors.models.detector import Detector
from detectors.support.console import say
from detectors.support.files import locked
from detectors.support.hardware import default_workers, pick_device, training_precision
from detectors.training.resuming import (
    from_first_process,
    holds_out_by_seed,
    refuse_changes,
    split_as_before,
)
from detectors.training.run_folder import RunFolder
from detectors.training.settings import Settings
from detectors.training.start import starting_checkpoint, starting_model
from detectors.training.trainer import Trainer


def train(
    data: str,
    out: Path,
    asked: Settings,
    resume: bool,
    device_name: str | None,
    workers: int | None,
    started: float,
) -> Trainer | None:
    device, folder = pick_device(device_name), RunFolder(out)
    accelerator = _accelerator(device)
    with contextlib.ExitStack() as stack:

        def enter_folder() -> dict[str, Any] | None:
            stack.enter_context(locked(out))
            return folder.earlier_state(resume)

        if (state := from_first_process(accelerator, enter_folder)) is None:
            settings, dataset, model = _new_run(data, asked, accelerator)
        else:
            settings, dataset, model = _resumed_run(data, asked, accelerator, state, out)
            if state["pace"]["progress"] == 1:
                say(f"The run in {out} has already finished; nothing was changed.")
                return None
            say(f"Resuming after epoch {len(state['log'])}.")
        model.trained_on |= {one.digest for one in dataset.split("train")}
        identity = {
            "data": dataset.fingerprint(),
            "holds_out_by_seed": holds_out_by_seed(state),
            "processes": accelerator.num_processes,
            "settings": dataclasses.asdict(settings),
            "description": checkpoint.describe(model),
        }
        workers = default_workers(device) if workers is None else workers
        dataset = dataset.with_classes(model.class_names)
        trainer = Trainer(model, dataset, settings, accelerator, workers, started)
        if state is not None:
            trainer.load_state_dict(state)
            state.clear()
        length = (
            f"{settings.minutes:g} minutes" if settings.minutes else f"{settings.epochs} epochs"
        )
        say(
            f"Training {model.name} on {len(trainer.batches.samples)} images at {model.image_size} "
            f"pixels for {length}: batch {settings.batch_size}, rate {settings.lr:.2g}, {device}, "
            f"mixed precision: {accelerator.mixed_precision}."
        )
        trainer.run(folder, identity)
    best = max(
        (row for row in trainer.log if "ap" in row), key=lambda row: (row["ap"], row["epoch"])
    )
    say(f"Best AP {best['ap']:.3f}, at epoch {best['epoch']}: {out / 'best.safetensors'}")
    accelerator.end_training()
    return trainer


def _accelerator(device: torch.device) -> Accelerator:
    cv2.setNumThreads(0)  # The workers are parallel already.
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        if device.index is not None and "LOCAL_RANK" not in os.environ:
            torch.cuda.set_device(device)
            os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    return Accelerator(cpu=device.type == "cpu", mixed_precision=training_precision(device))


def _training_data(
    data: str, rendering: Rendering, accelerator: Accelerator, state: dict[str, Any] | None = None
) -> Dataset:
    dataset = split_as_before(open_dataset(data, rendering), state)
    say(*dataset.report.lines())
    if accelerator.num_processes > 1 and len({*gather_object([dataset.fingerprint()])}) > 1:
        raise UserError(f"{data} differs between the machines of this run")
    return dataset


def _new_run(
    data: str, asked: Settings, accelerator: Accelerator
) -> tuple[Settings, Dataset, Detector]:
    asked.chosen_recipe()
    if saved := from_first_process(accelerator, lambda: starting_checkpoint(asked)):
        rendering = asked.rendering().over(saved.rendering)
        if rendering != asked.rendering():
            say(f"As for {asked.weights}: stretch {rendering.stretch}, bands {rendering.bands}.")
        asked = dataclasses.replace(asked, stretch=rendering.stretch, bands=rendering.bands)
    dataset = _training_data(data, asked.rendering(), accelerator)
    settings = asked.completed(
        dataset, accelerator.num_processes, accelerator.device.type == "cuda"
    )
    return settings, dataset, starting_model(settings, dataset, saved)


def _resumed_run(
    data: str, asked: Settings, accelerator: Accelerator, state: dict[str, Any], out: Path
) -> tuple[Settings, Dataset, Detector]:
    try:
        settings = Settings(**state["settings"])
    except TypeError as error:
        raise UserError(f"{out / 'resume.pt'} is damaged: {first_line(error)}") from None
    saved = checkpoint.parse(out / "resume.pt", state["description"], state["model"])
    dataset = _training_data(data, settings.rendering(), accelerator, state)
    refuse_changes(asked.differences_from(settings), dataset, accelerator.num_processes, state, out)
    return settings, dataset, checkpoint.untrained(saved)
