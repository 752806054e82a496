"""The weights file: safetensors, with all that it takes to rebuild the model as metadata."""

import base64
import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch

from detectors.data.images import Rendering
from detectors.errors import UserError, first_line, integer_in
from detectors.models.detector import Detector, State
from detectors.models.yolox import official
from detectors.models.yolox.model import BASE_WIDTHS
from detectors.registry import all_options, create_model
from detectors.support.files import write_file

FORMAT_VERSION = 1
MAX_IMAGE_SIZE = 8192


class Checkpoint(NamedTuple):
    model: str
    options: dict[str, Any]
    class_names: list[str]
    image_size: int
    rendering: Rendering
    trained_on: frozenset[int]
    state: State


def describe(model: Detector) -> dict[str, str]:
    return {
        "format_version": str(FORMAT_VERSION),
        "model": model.name,
        "options": json.dumps(model.options),
        "class_names": json.dumps(model.class_names, ensure_ascii=False),
        "image_size": str(model.image_size),
        "stretch": json.dumps(model.rendering.stretch),
        "bands": json.dumps(model.rendering.bands),
        "trained_on": base64.b64encode(
            np.array(sorted(model.trained_on), ">u8").tobytes()
        ).decode(),
    }


def save(model: Detector, path: str | os.PathLike[str]) -> None:
    state = {key: tensor.cpu().contiguous() for key, tensor in model.state_dict().items()}
    write_file(Path(path), safetensors.torch.save(state, describe(model)))


def parse(path: Path, metadata: dict[str, str], state: State) -> Checkpoint:
    try:
        names = json.loads(metadata["class_names"])
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise ValueError("class_names must be a list of names")
        digests = np.frombuffer(base64.b64decode(metadata.get("trained_on", "")), ">u8")
        saved = Checkpoint(
            metadata["model"],
            all_options(metadata["model"], dict(json.loads(metadata["options"]))),
            names,
            integer_in("image_size", int(metadata["image_size"]), 1, MAX_IMAGE_SIZE),
            Rendering(*(json.loads(metadata.get(key, "null")) for key in ("stretch", "bands"))),
            frozenset(digests.tolist()),
            state,
        )
        # Without memory, so that absurd options cost nothing.
        with torch.device("meta"):
            shapes = {key: one.shape for key, one in untrained(saved).state_dict().items()}
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{path} has damaged metadata: {first_line(error):.200}") from None
    if shapes != {key: tensor.shape for key, tensor in state.items()}:
        raise UserError(f"{path}: its tensors are not those of {saved.model}")
    refuse_non_finite(path, state)
    return saved


def refuse_non_finite(path: Path, state: State) -> None:
    for key, tensor in state.items():
        if not tensor.float().isfinite().all():
            raise UserError(f"{path}: {key} holds NaN or infinity, so these weights are of no use")


def _read_yolox(path: Path) -> Checkpoint:
    """Megvii's format has no metadata, so the tensors' shapes must tell."""
    state, sizes = official.read_state(path), {base: size for size, base in BASE_WIDTHS.items()}
    try:
        size = sizes[len(state["backbone.backbone.stem.conv.conv.weight"])]
        count = len(state["head.cls_preds.0.bias"])
    except (KeyError, TypeError):
        raise UserError(f"{path} holds none of YOLOX's sizes {', '.join(BASE_WIDTHS)}") from None
    as_coco = count == len(official.CLASS_NAMES)
    metadata = {
        "model": f"yolox-{size}",
        "options": "{}",
        "class_names": json.dumps(official.CLASS_NAMES if as_coco else [*map(str, range(count))]),
        "image_size": str(official.IMAGE_SIZES[size]),
    }
    saved = parse(path, metadata, state)
    if path != official.cached(size):
        warnings.warn(
            f"{path} records no classes or image size; taking "
            + ("COCO's classes" if as_coco else "numbers from 0")
            + f" and {saved.image_size} pixels.",
            stacklevel=2,
        )
    return saved


def read(path: Path) -> Checkpoint:
    if not path.is_file():
        raise UserError(f"{path}: no such weights file")
    if path.suffix.lower() == ".pth":
        return _read_yolox(path)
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
    return parse(path, metadata, state)


def untrained(saved: Checkpoint) -> Detector:
    with torch.random.fork_rng(devices=[]):
        model = create_model(saved.model, len(saved.class_names), **saved.options)
    model.class_names, model.image_size = saved.class_names, saved.image_size
    model.rendering, model.trained_on = saved.rendering, saved.trained_on
    return model


def load(path: str | os.PathLike[str]) -> Detector:
    """The model that a weights file holds, on the CPU and in evaluation mode."""
    saved = read(Path(path))
    model = untrained(saved)
    model.load_state_dict(saved.state)
    return model.eval()
