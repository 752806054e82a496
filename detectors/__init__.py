"""A thin zoo of detectors for ships and small objects, built on fracconv."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detectors.checkpoint import load
    from detectors.data.images import read_image
    from detectors.registry import create_model, list_models

__all__ = ["create_model", "list_models", "load", "read_image"]
_HOMES = {"load": "checkpoint", "read_image": "data.images"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help need not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'detectors' has no attribute {name!r}")
    return getattr(importlib.import_module(f"detectors.{_HOMES.get(name, 'registry')}"), name)
