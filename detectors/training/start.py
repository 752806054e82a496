"""The model that a new run starts from."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from detectors import checkpoint
from detectors.data.record import Dataset, box_sizes
from detectors.data.windows import training_windows
from detectors.errors import UserError
from detectors.models.detector import Detector, State
from detectors.models.rcnn.single_map import SingleMapRcnn
from detectors.models.rcnn.two_stage import TwoStageDetector
from detectors.models.yolov3.model import Yolov3
from detectors.models.yolox.fields import DEFAULT_FIELDS
from detectors.models.yolox.model import Yolox
from detectors.registry import all_options, coco_weights, create_model, entry
from detectors.support.console import say
from detectors.training.settings import Settings
from detectors.weights_kinds import kind_of

_FOREIGN_KINDS: dict[type[Detector], str] = {Yolox: "torch", Yolov3: "darknet"}
_FITTED = ("fields", "anchors", "anchor_sizes")
# What a model takes over from weights of another model of its family.
_INHERITED = ("residual", "learn_fields", "frozen")


def starting_checkpoint(settings: Settings) -> Detector | None:
    """None without weights, or if they are in the format of the model's authors."""
    assert settings.model
    if settings.weights == "coco":
        return checkpoint.load(coco_weights(settings.model, settings.options))
    if not settings.has_weights():
        return None
    path, foreign = Path(settings.weights or ""), _FOREIGN_KINDS.get(entry(settings.model).network)
    ours = kind_of(path, ("safetensors", foreign or "safetensors")) == "safetensors"
    return checkpoint.load(path) if ours else None


def _starting_options(settings: Settings, saved: Detector | None, state: State) -> dict[str, Any]:
    """The recipe's, and those under which the model keeps what its starting weights know."""
    assert settings.model
    network, paper = entry(settings.model).network, settings.recipe == "paper"
    from_hub = settings.weights is None and issubclass(network, TwoStageDetector)
    has_parts = any(key.startswith(network.paper_parts) for key in state)
    kept: dict[str, Any] = {}
    if state and network is Yolox:
        # A file in the authors' format has no options, so its keys must tell.
        kept["learn_fields"] = any(key.endswith(".field") for key in state)
        if has_parts:
            kept["summed"] = any(".box_pred." in key for key in state)
    if saved and saved.name == settings.model:
        # Saved weights are tuned to their fields and anchors, so those are not fitted again.
        kept |= saved.options
    elif saved and type(saved) is network:
        kept |= {name: value for name, value in saved.options.items() if name in _INHERITED}
    if network.paper_parts and (state or from_hub) and not has_parts:
        kept["residual"] = not paper
    # What a large data set taught the first layers suits any pictures, and they cost the most.
    published = from_hub or settings.weights == "coco" or (state and not saved)
    if published and network in (Yolox, SingleMapRcnn):
        kept["frozen"] = not paper
    recipe = settings.chosen_recipe().options
    return kept | recipe if paper else recipe | kept


def _fitted(settings: Settings, options: dict[str, Any], sizes: np.ndarray) -> dict[str, Any]:
    """Fields and anchors suit the boxes where no option sets them, or where one says "fitted"."""
    assert settings.model
    assert settings.image_size
    asked = [name for name in _FITTED if options.get(name) == "fitted"]
    # Any fields will do to ask for branches, which a baseline has none of.
    given = all_options(settings.model, options | dict.fromkeys(asked, DEFAULT_FIELDS))
    fitted = entry(settings.model).network.fit_options(given, sizes, settings.image_size)
    return fitted | {name: value for name, value in options.items() if name not in asked}


def starting_model(settings: Settings, dataset: Dataset, saved: Detector | None) -> Detector:
    assert settings.model
    assert settings.image_size
    path = Path(settings.weights or "") if settings.has_weights() else None
    network = entry(settings.model).network
    state = saved.state_dict() if saved else network.read_foreign_weights(path) if path else {}
    options = _starting_options(settings, saved, state) | settings.options
    images = training_windows(dataset.split("train"), settings.tile)
    options = _fitted(settings, options, box_sizes(images, settings.image_size))
    torch.manual_seed(settings.seed)
    model = create_model(settings.model, len(dataset.classes), **options)
    if settings.field_rate and not model.learned_fields():
        raise UserError("--field-rate needs fields that learn: --set learn_fields=true")
    model.image_size, model.class_names = settings.image_size, dataset.classes
    model.rendering, model.tile = settings.rendering(), settings.tile
    model.trained_on = saved.trained_on if saved else frozenset()
    if path:
        adapted = model.with_own_class_outputs(state)
        if saved and sorted(saved.class_names) == sorted(dataset.classes):
            model.class_names = saved.class_names
        # Other formats name no classes, so there only their number can differ.
        elif saved or any(adapted[key].shape != tensor.shape for key, tensor in state.items()):
            state = adapted
            say(f"{path} was not trained on these classes, so the class outputs start afresh.")
        _load_what_fits(model, state, path)
    elif settings.weights is None and (source := model.load_hub_backbone()):
        say(f"The backbone starts from {source}.")
    elif settings.weights is None and network is Yolox and settings.recipe != "paper":
        say("Starting from scratch. With --weights coco, a short run usually scores far higher.")
    if options.get("frozen"):
        say("Its first layers keep their weights; --set frozen=false trains them too.")
    return model


def _load_what_fits(model: Detector, state: State, path: Path) -> None:
    own = model.state_dict()
    fitting = {
        key: state[key] for key in own if key in state and state[key].shape == own[key].shape
    }
    if sum(map(torch.numel, fitting.values())) < sum(map(torch.numel, own.values())) / 4:
        raise UserError(f"{path} does not fit {model.name}: it is from another model or size")
    checkpoint.refuse_non_finite(path, fitting)
    model.load_state_dict(fitting, strict=False)
    # A field that only now begins to learn starts where it was, so nothing is lost there.
    fresh = [key for key in own if key not in fitting and not key.endswith(".field")]
    unused, notes = [key for key in state if key not in own], [f"Loaded {path}."]
    for keys, fate in ((fresh, "start afresh"), (unused, "have no place")):
        if rest := [key for key in keys if not key.endswith("num_batches_tracked")]:
            parts = ", ".join(dict.fromkeys(".".join(key.split(".")[:2]) for key in rest))
            notes.append(f"{len(rest)} tensors {fate}, in {parts}.")
    say(" ".join(notes))
