"""A thin zoo of detectors for ships and small objects, built on fracconv."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detectors.checkpoint import load as load
    from detectors.data.images import read_image as read_image
    from detectors.errors import UserError as UserError
    from detectors.inference.pipeline import Pipeline as Pipeline
    from detectors.inference.pipeline import predict as predict
    from detectors.registry import create_model as create_model
    from detectors.registry import list_models as list_models
    from detectors.scoring.evaluation import evaluate as evaluate
    from detectors.training.run import train as train

_HOMES = {
    "Pipeline": "inference.pipeline",
    "UserError": "errors",
    "create_model": "registry",
    "evaluate": "scoring.evaluation",
    "list_models": "registry",
    "load": "checkpoint",
    "predict": "inference.pipeline",
    "read_image": "data.images",
    "train": "training.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help need not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'detectors' has no attribute {name!r}")
    return getattr(importlib.import_module(f"detectors.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
