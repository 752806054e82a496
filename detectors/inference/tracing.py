"""ONNX by tracing, which takes under a tenth of the time of torch's current exporter."""

import io
from typing import Any

import torch
from torch import Tensor, nn

from detectors.data.geometry import as_images
from detectors.data.photographs import without_warnings
from detectors.models.autocast import without_autocast
from detectors.models.detector import Detector


class Candidates(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.model.candidates(images)


class _Detections(Candidates):
    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        (found,) = self.model.detect(as_images(images, images.device))
        return found["boxes"], found["scores"], found["labels"]


def trace(network: Candidates, example: Tensor, **options: Any) -> bytes:
    traced = io.BytesIO()
    # The first also keeps a second thread out of the exporter.
    with without_warnings(), without_autocast(example):
        torch.onnx.export(
            network.eval(),
            (example,),
            traced,  # type: ignore[arg-type]
            input_names=["images"],
            opset_version=17,
            dynamo=False,
            **options,
        )
    return traced.getvalue()


def open_session(model: Detector) -> Any:
    """On one thread: from (1, H, W, 3) bytes to boxes, scores and labels."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    example = torch.zeros(1, 64, 64, 3, dtype=torch.uint8, device="cpu")
    axes = {"images": {1: "height", 2: "width"}}
    graph = trace(_Detections(model), example, dynamic_axes=axes)
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
