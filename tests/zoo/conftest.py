import onnx
import pytest
import torch

from detectors.cli import export
from detectors.inference.tracing import trace


@pytest.fixture(autouse=True)
def quick_export(request, monkeypatch):
    """torch's current exporter takes over ten seconds a model, so quick tests trace instead."""

    def by_tracing(network):
        names, axes = ["boxes", "scores"], {"images": {0: "batch", 2: "height", 3: "width"}}
        content = trace(network, torch.rand(1, 3, 64, 64), output_names=names, dynamic_axes=axes)
        return onnx.load_from_string(content)

    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(export, "_export", by_tracing)
