"""fracconv-detect export"""

import copy
import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from detectors import checkpoint
from detectors.errors import UserError
from detectors.inference.predictor import for_inference
from detectors.models.detector import Detector
from detectors.models.one_stage import OneStageDetector
from detectors.support.console import say
from detectors.support.files import write_file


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
    facts = {key: text for key, text in checkpoint.describe(model).items() if key != "trained_on"}
    onnx.helper.set_model_props(graph, facts)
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
        if not agree(model, images, theirs):
            raise UserError("ONNX Runtime's results differ from PyTorch's, so nothing was written")


def _same_in_order(model: Detector, images: Tensor, theirs: Sequence[Tensor]) -> bool:
    boxes, scores = copy.deepcopy(model).double().candidates(images.double())
    if (boxes.shape, scores.shape) != (theirs[0].shape, theirs[1].shape):
        return False

    def error(found: Sequence[Tensor]) -> float:
        allowed = 0.05 + 2e-3 * (boxes[..., 2:] - boxes[..., :2]).tile(2)
        worst = ((found[0] - boxes).abs() / allowed).max(), (found[1] - scores).abs().max() / 1e-3
        return float(torch.stack(worst).max())

    # A barely trained network magnifies rounding, in PyTorch's own float32 as well.
    return error(theirs) <= max(1, 20 * error(model.candidates(images)))


def _nearly_the_same_set(model: Detector, images: Tensor, theirs: Sequence[Tensor]) -> bool:
    """Proposals are ranked and thinned, so rounding may swap two, or trade one for another."""
    ours = model.candidates(images)
    a, b = (torch.cat([boxes[0] / 0.5, scores[0] / 2e-3], 1) for boxes, scores in (ours, theirs))
    close = torch.cdist(a, b, p=torch.inf) <= 1
    return all(close.any(axis).float().mean() >= 0.95 for axis in (0, 1))
