"""The weights file: safetensors, with all that it takes to rebuild the model as metadata."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch

from detectors.errors import UserError, first_line, integer_in
from detectors.models.detector import Detector, State
from detectors.registry import create_model
from detectors.support.files import write_file

FORMAT_VERSION = 1


class Checkpoint(NamedTuple):
    model: str
    options: dict[str, Any]
    class_names: list[str]
    image_size: int
    state: State


def describe(model: Detector) -> dict[str, str]:
    return {
        "format_version": str(FORMAT_VERSION),
        "model": model.name,
        "options": json.dumps(model.options),
        "class_names": json.dumps(model.class_names, ensure_ascii=False),
        "image_size": str(model.image_size),
    }


def save(model: Detector, path: str | os.PathLike[str]) -> None:
    state = {key: tensor.cpu().contiguous() for key, tensor in model.state_dict().items()}
    write_file(Path(path), safetensors.torch.save(state, describe(model)))


def parse(metadata: dict[str, str], state: State) -> Checkpoint:
    return Checkpoint(
        metadata["model"],
        dict(json.loads(metadata["options"])),
        [str(name) for name in json.loads(metadata["class_names"])],
        integer_in("image_size", int(metadata["image_size"]), 1),
        state,
    )


def read(path: Path) -> Checkpoint:
    if not path.is_file():
        raise UserError(f"{path}: no such weights file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        state = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is not a whole safetensors file: {first_line(error)}") from None
    if (version := metadata.get("format_version")) is None:
        raise UserError(f"{path} is not a fracconv checkpoint: it has no format version")
    if version != str(FORMAT_VERSION):
        raise UserError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; "
            "upgrade fracconv"
        )
    try:
        return parse(metadata, state)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} has damaged metadata: {error}") from None


def untrained(saved: Checkpoint) -> Detector:
    with torch.random.fork_rng(devices=[]):
        model = create_model(saved.model, len(saved.class_names), **saved.options)
    model.class_names, model.image_size = saved.class_names, saved.image_size
    return model


def load(path: str | os.PathLike[str]) -> Detector:
    """The model that a weights file holds, on the CPU and in evaluation mode."""
    saved = read(Path(path))
    model = untrained(saved)
    try:
        model.load_state_dict(saved.state)
    except RuntimeError as error:
        raise UserError(f"{path}: its tensors are not those of {saved.model}") from error
    return model.eval()
