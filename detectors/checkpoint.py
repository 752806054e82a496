"""The weights file: safetensors, with all that it takes to rebuild the model as metadata."""

import base64
import json
import os
import warnings
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch

from detectors.data.images import Rendering
from detectors.errors import UserError, first_line, integer_in
from detectors.models.detector import Detector, State
from detectors.models.yolox import official
from detectors.models.yolox.model import BASE_WIDTHS
from detectors.registry import all_options, coco_weights, create_model
from detectors.support.files import write_file
from detectors.weights_kinds import kind_of

FORMAT_VERSION = 1
MAX_IMAGE_SIZE = 8192
_OPTIONAL = ("tile", "stretch", "bands")
Weights = str | os.PathLike[str] | Detector


def tile_size(value: int | None, most: float = MAX_IMAGE_SIZE) -> int | None:
    """Checks --tile: None leaves the choice to us, and 0 keeps pictures whole."""
    return value and integer_in("--tile, unless 0,", value, 32, most)


def describe(model: Detector) -> dict[str, str]:
    digests = np.array(sorted(model.trained_on), ">u8").tobytes()
    return {
        "format_version": str(FORMAT_VERSION),
        "model": model.name,
        "options": json.dumps(model.options),
        "class_names": json.dumps(model.class_names, ensure_ascii=False),
        "image_size": str(model.image_size),
        "tile": json.dumps(model.tile),
        "stretch": json.dumps(model.rendering.stretch),
        "bands": json.dumps(model.rendering.bands),
        "trained_on": base64.b64encode(digests).decode(),
    }


def save(model: Detector, path: str | os.PathLike[str]) -> None:
    state = {key: tensor.cpu().contiguous() for key, tensor in model.state_dict().items()}
    write_file(Path(path), safetensors.torch.save(state, describe(model)))


def rebuild(path: Path, metadata: dict[str, str], state: State) -> Detector:
    """The model that `describe` gave `metadata` for, with these tensors."""
    try:
        name, names = metadata["model"], json.loads(metadata["class_names"])
        if not (isinstance(names, list) and all(isinstance(one, str) for one in names)):
            raise ValueError("class_names must be a list of names")
        # Each class has an output of its own. Without this, a long list could take all memory.
        if len(names) > max((len(one) for one in state.values() if one.dim()), default=0):
            raise ValueError(f"its tensors are not those of {len(names)} classes")
        options = all_options(name, dict(json.loads(metadata["options"])))
        with torch.random.fork_rng(devices=[]):
            model = create_model(name, len(names), **options)
        optional = {key: json.loads(metadata.get(key, "null")) for key in _OPTIONAL}
        digests = np.frombuffer(base64.b64decode(metadata.get("trained_on", "")), ">u8")
        model.image_size = integer_in("image_size", int(metadata["image_size"]), 1, MAX_IMAGE_SIZE)
        model.tile = tile_size(optional.pop("tile"))
        model.class_names, model.rendering = names, Rendering(**optional)
        model.trained_on = frozenset(digests.tolist())
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{path} has damaged metadata: {first_line(error):.200}") from None
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    if shapes != {key: tensor.shape for key, tensor in state.items()}:
        raise UserError(f"{path}: its tensors are not those of {name}")
    refuse_non_finite(path, state)
    model.load_state_dict(state)
    return model.eval()


def refuse_non_finite(path: Path, state: State) -> None:
    for key, tensor in state.items():
        if not tensor.float().isfinite().all():
            raise UserError(f"{path}: {key} holds NaN or infinity, so these weights are of no use")


def _load_yolox(path: Path) -> Detector:
    """Megvii's format has no metadata, so the tensors' shapes must tell."""
    state, sizes = official.read_state(path), {base: size for size, base in BASE_WIDTHS.items()}
    try:
        size = sizes[len(state["backbone.backbone.stem.conv.conv.weight"])]
        count = len(state["head.cls_preds.0.bias"])
    except (KeyError, TypeError):
        raise UserError(
            f"{path} holds another model's PyTorch weights, of none of YOLOX's sizes "
            + ", ".join(BASE_WIDTHS)
        ) from None
    as_coco = count == len(official.CLASS_NAMES)
    metadata = {
        "model": f"yolox-{size}",
        "options": "{}",
        "class_names": json.dumps(official.CLASS_NAMES if as_coco else [*map(str, range(count))]),
        "image_size": str(official.IMAGE_SIZES[size]),
    }
    model = rebuild(path, metadata, state)
    if path != official.cached(size):
        warnings.warn(
            f"{path} records no classes or image size; taking "
            + ("COCO's classes" if as_coco else "numbers from 0")
            + f" and {model.image_size} pixels.",
            stacklevel=2,
        )
    return model


def load(path: str | os.PathLike[str]) -> Detector:
    """The model that a weights file holds, on the CPU and in evaluation mode."""
    path = Path(path)
    if kind_of(path, ("safetensors", "torch")) == "torch":
        return _load_yolox(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is not a whole safetensors file: {first_line(error)}") from None
    if (version := metadata.get("format_version")) is None:
        raise UserError(
            f"{path} is another model's safetensors file, not one that train wrote; "
            f"it holds {len(names)} tensors, such as {min(names, default='none')!r:.80}"
        )
    if version != str(FORMAT_VERSION):
        raise UserError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; "
            "upgrade fracconv"
        )
    return rebuild(path, metadata, safetensors.torch.load_file(path))


def open_model(weights: Weights, model: str | None = None) -> Detector:
    """From a file, or "coco" with a `model`'s name. A loaded model is given back as it is."""
    if not isinstance(weights, Detector) and os.fspath(weights) == "coco":
        if model and model.startswith("saf-"):
            raise UserError(f"only YOLOX was trained on COCO; take --model {model[4:]}")
        return load(coco_weights(model or "yolox-s"))
    if model:
        raise UserError("--model only goes with 'coco'; other weights say which model they hold")
    return weights if isinstance(weights, Detector) else load(weights)
