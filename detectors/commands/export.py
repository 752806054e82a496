"""fracconv-detect export"""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from detectors import checkpoint
from detectors.console import say
from detectors.errors import UserError
from detectors.files import write_file
from detectors.models.detector import Detector
from detectors.models.one_stage import OneStageDetector
from detectors.predictor import for_inference


class _Candidates(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.candidates(images)


def export(weights: Path, out: Path) -> None:
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out must be a file ending in .onnx; got {out}")
    model = checkpoint.load(weights)
    size, one_stage = model.image_size, isinstance(model, OneStageDetector)
    inputs = {0: "batch", 2: "height", 3: "width"} if one_stage else {}
    outputs = {0: "batch", 1: "candidates"} if one_stage else {1: "candidates"}
    traced = io.BytesIO()
    with warnings.catch_warnings():
        # The tracing exporter is the one that takes Faster R-CNN. The check below vouches for it.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Candidates(for_inference(model)).eval(),
            (_test_images(1, size, size),),
            traced,  # type: ignore[arg-type]
            input_names=["images"],
            output_names=["boxes", "scores"],
            dynamic_axes={"images": inputs, "boxes": outputs, "scores": outputs},
            opset_version=17,
            dynamo=False,
        )
    graph = onnx.load_from_string(traced.getvalue())
    onnx.helper.set_model_props(graph, checkpoint.describe(model))
    content = graph.SerializeToString()
    shapes = [(1, size, size), *([(2, size // 2 + 5, size + 33)] if one_stage else [])]
    _check(content, model, [_test_images(*shape) for shape in shapes])
    write_file(out, content)
    say(f"Wrote {out}. ONNX Runtime gives the same boxes and scores as PyTorch.")


def _test_images(batch: int, height: int, width: int) -> Tensor:
    noise = torch.rand(batch, 3, 24, 24, generator=torch.Generator().manual_seed(height))
    return nn.functional.interpolate(noise, (height, width), mode="bilinear")


@torch.no_grad()
def _check(content: bytes, model: Detector, batches: list[Tensor]) -> None:
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for images in batches:
        theirs = [torch.from_numpy(part) for part in session.run(None, {"images": images.numpy()})]
        agree = _same_in_order if isinstance(model, OneStageDetector) else _nearly_the_same_set
        if not agree(model.candidates(images), theirs):
            raise UserError("ONNX Runtime's results differ from PyTorch's, so nothing was written")


def _same_in_order(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    sides = (ours[0][..., 2:] - ours[0][..., :2]).tile(2)
    return (
        all(a.shape == b.shape for a, b in zip(ours, theirs, strict=True))
        and bool(((ours[0] - theirs[0]).abs() <= 0.05 + 2e-3 * sides).all())
        and torch.allclose(ours[1], theirs[1], atol=1e-3)
    )


def _nearly_the_same_set(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Proposals are ranked and thinned, so rounding may swap two, or trade one for another."""
    a, b = (torch.cat([boxes[0] / 0.5, scores[0] / 2e-3], 1) for boxes, scores in (ours, theirs))
    close = torch.cdist(a, b, p=torch.inf) <= 1
    return all(close.any(axis).float().mean() >= 0.95 for axis in (0, 1))
