"""fracconv-detect train"""

import dataclasses
import os
from pathlib import Path
from typing import Any

import cv2
import torch
from accelerate import Accelerator

from detectors import checkpoint
from detectors.data.record import Dataset
from detectors.data.sources import open_dataset
from detectors.errors import UserError
from detectors.support.console import say
from detectors.support.hardware import default_workers, pick_device, training_precision
from detectors.training.run_folder import RunFolder
from detectors.training.settings import Settings
from detectors.training.start import starting_model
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
    state = folder.earlier_state(resume)
    if state is None:
        asked.chosen_recipe()
    dataset = _training_data(data)
    cv2.setNumThreads(0)  # The workers are parallel already.
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        if device.index is not None and "LOCAL_RANK" not in os.environ:
            torch.cuda.set_device(device)
            os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision=training_precision(device))
    # Every process must have seen the folder before the first writes to it.
    accelerator.wait_for_everyone()
    identity: dict[str, Any] = {
        "data": dataset.fingerprint(),
        "processes": accelerator.num_processes,
    }
    if state is None:
        settings = asked.completed(dataset, accelerator.num_processes, device.type == "cuda")
        model = starting_model(settings, dataset)
    else:
        settings = Settings(**state["settings"])
        _refuse_changes(asked.differences_from(settings), identity, state, out)
        if state["pace"]["progress"] == 1:
            say(f"The run in {out} has already finished; nothing was changed.")
            return None
        model = checkpoint.untrained(checkpoint.parse(state["description"], {}))
        say(f"Resuming after epoch {len(state['log'])}.")
    identity |= {
        "settings": dataclasses.asdict(settings),
        "description": checkpoint.describe(model),
    }

    dataset = dataset.with_classes(model.class_names)
    workers = default_workers(device) if workers is None else workers
    trainer = Trainer(model, dataset, settings, accelerator, workers, started)
    if state is not None:
        trainer.load_state_dict(state)
        state.clear()
    length = f"{settings.minutes:g} minutes" if settings.minutes else f"{settings.epochs} epochs"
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


def _training_data(data: str) -> Dataset:
    dataset = open_dataset(data)
    if len(dataset.splits) == 1:
        dataset = dataset.holding_out(*dataset.splits)
    if dataset.splits.keys() == {"train"}:
        raise UserError(f"{data}: training needs two images with boxes, one of them to validate on")
    for name in ("train", "val"):
        dataset.split(name)
    for line in dataset.summary():
        say(line)
    return dataset


def _refuse_changes(
    differences: list[str], identity: dict[str, Any], state: dict[str, Any], out: Path
) -> None:
    if identity["data"] != state["data"]:
        differences.append("the data has other images, boxes or classes")
    if identity["processes"] != state["processes"]:
        differences.append(f"there are {identity['processes']} processes, not {state['processes']}")
    if differences:
        raise UserError(f"cannot resume {out}: {'; '.join(differences)}")
