"""The model that a new run starts from."""

from pathlib import Path

import torch

from detectors import checkpoint
from detectors.checkpoint import Checkpoint
from detectors.data.record import Dataset, box_sizes
from detectors.errors import UserError
from detectors.models.detector import Detector, State
from detectors.registry import create_model, fitted_options
from detectors.support.console import say
from detectors.training.settings import Settings


def starting_checkpoint(settings: Settings) -> Checkpoint | None:
    path = settings.weights_file()
    return checkpoint.read(path) if path and path.suffix.lower() == ".safetensors" else None


def starting_model(settings: Settings, dataset: Dataset, saved: Checkpoint | None) -> Detector:
    assert settings.model
    assert settings.image_size
    path = settings.weights_file()
    # Saved weights are tuned to their fields and anchors, so those are not fitted again.
    inherited = saved.options if saved and saved.model == settings.model else {}
    options = inherited | settings.chosen_recipe().options | settings.options
    sizes = box_sizes(dataset.split("train"), settings.image_size)
    options = fitted_options(settings.model, options, sizes, settings.image_size)
    torch.manual_seed(settings.seed)
    model = create_model(settings.model, len(dataset.classes), **options)
    model.image_size, model.class_names = settings.image_size, dataset.classes
    model.rendering, model.trained_on = (
        settings.rendering(),
        saved.trained_on if saved else frozenset(),
    )
    if path:
        state = saved.state if saved else model.read_foreign_weights(path)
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
    fresh = [key for key in own if key not in fitting and not key.endswith("num_batches_tracked")]
    parts = ", ".join(dict.fromkeys(".".join(key.split(".")[:2]) for key in fresh))
    say(f"Loaded {path}." + (f" {len(fresh)} tensors start afresh, in {parts}." if fresh else ""))
