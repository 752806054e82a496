"""fracconv-detect export"""

import copy
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from detectors import checkpoint
from detectors.data.geometry import GREY
from detectors.data.photographs import without_warnings
from detectors.errors import UserError
from detectors.inference.predictor import for_inference, pad_multiple
from detectors.inference.tracing import Candidates, trace
from detectors.models.detector import Detector
from detectors.models.one_stage import OneStageDetector
from detectors.models.rcnn.two_stage import CLASSES_A_REGION
from detectors.support.console import say
from detectors.support.files import write_file

_OUTPUTS = ["boxes", "scores"]
_STEPS = {
    "resize": "Scale the long side to image_size, and round the other. Use OpenCV's INTER_AREA if "
    "the width shrinks to under half, and else INTER_LINEAR.",
    "preprocessing": "Upright RGB bytes. Resize, pad below and to the right with pad_value to "
    "multiples of pad_multiple, divide by 255, and order as (N, 3, H, W).",
    "postprocessing": "Boxes are x1, y1, x2, y2 in input pixels. Give each its best class alone, "
    "and keep scores from min_score up. Run NMS at nms_iou within each class, and keep the best "
    "max_detections, if set. Undo each axis's scale, clip to the picture, and drop empty boxes.",
}


def export(weights: Path, out: Path, model: str | None = None) -> None:
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out must be a file ending in .onnx; got {out}")
    detector = checkpoint.open_model(weights, model)
    size, one_stage = detector.image_size, isinstance(detector, OneStageDetector)
    network = Candidates(for_inference(detector)).eval()
    if one_stage:
        graph = _export(network)
    else:  # The current exporter cannot follow an R-CNN's choice of regions.
        axes = {name: {1: "candidates"} for name in _OUTPUTS}
        traced = trace(network, _noise(1, size, size), output_names=_OUTPUTS, dynamic_axes=axes)
        graph = onnx.load_from_string(traced)
    onnx.helper.set_model_props(graph, _metadata(detector))
    content = graph.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    errors = []
    for shape in [(1, size, size), *([(2, size // 2 + 5, size + 33)] if one_stage else [])]:
        outputs = session.run(None, {"images": (images := _noise(*shape)).numpy()})
        errors.append(_check(detector, images, [torch.from_numpy(part) for part in outputs]))
    write_file(out, content)
    differing = ~(torch.cat(errors) <= 1)
    say(
        f"Wrote {out}. On test pictures, {int(differing.sum())} of {len(differing)} candidate "
        "boxes differ between ONNX Runtime and PyTorch, as this network magnifies rounding."
        if differing.any()
        else f"Wrote {out}. ONNX Runtime gives the same boxes and scores as PyTorch."
    )
    if detector.tile:
        say(f"It was trained on tiles of {detector.tile} pixels, so give it one tile at a time.")


def _export(network: Candidates) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with without_warnings():  # They concern torch's own code, and the check vouches for the result.
        program = torch.onnx.export(
            network,
            (_noise(2, 100, 140),),
            input_names=["images"],
            output_names=_OUTPUTS,
            dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    graph: onnx.ModelProto = program.model_proto
    for node in graph.graph.node:
        node.ClearField("metadata_props")  # Stack traces, with this machine's paths.
    return graph


def _metadata(model: Detector) -> dict[str, str]:
    """The checkpoint's, and all that it takes to get predict's boxes from the graph."""
    heads = getattr(model, "roi_heads", None)
    figures = {
        "pad_value": GREY,
        "pad_multiple": pad_multiple(model, model.image_size),
        "min_score": 0.25,
        "nms_iou": heads.nms_thresh if heads else model.nms_iou,
        "max_detections": heads.detections_per_img if heads else None,
    }
    facts = {key: text for key, text in checkpoint.describe(model).items() if key != "trained_on"}
    return facts | {key: json.dumps(value) for key, value in figures.items()} | _STEPS


def _noise(batch: int, height: int, width: int) -> Tensor:
    noise = torch.rand(batch, 3, 24, 24, generator=torch.Generator().manual_seed(height))
    return nn.functional.interpolate(noise, (height, width), mode="bilinear")


@torch.no_grad()
def _check(model: Detector, images: Tensor, theirs: Sequence[Tensor]) -> Tensor:
    """Each candidate's error, where 1 is the most for the same box. Refuses more than rounding."""
    ours = model.candidates(images)
    if isinstance(model, OneStageDetector):
        exact = copy.deepcopy(model).double().candidates(images.double())
        errors = _errors(theirs, exact)
        # A barely trained network magnifies rounding, in PyTorch's own float32 as well.
        sound = errors.max() <= max(1, 20 * float(_errors(ours, exact).max()))
    else:
        # Regions are ranked and thinned, so rounding may swap two, or trade one for another.
        rows = min(model.num_classes, CLASSES_A_REGION)
        own, other = (boxes.reshape(-1, 4 * rows) for boxes in (ours[0], theirs[0]))
        nearest = torch.cdist(own, other, p=torch.inf).argmin(1)
        in_order = [part[0].unflatten(0, (len(other), -1))[nearest] for part in theirs]
        errors = _errors([part.flatten(0, 1)[None] for part in in_order], ours)
        errors = nn.functional.pad(errors, (0, max(theirs[0].shape[1] - len(errors), 0)), value=2)
        sound = (errors <= 1).float().mean() >= 0.95
    if not sound:
        raise UserError("ONNX Runtime's results differ from PyTorch's, so nothing was written")
    return errors


def _errors(found: Sequence[Tensor], exact: Sequence[Tensor]) -> Tensor:
    allowed = 0.05 + 2e-3 * (exact[0][..., 2:] - exact[0][..., :2]).tile(2)
    parts = (found[0] - exact[0]) / allowed, (found[1] - exact[1]) / 1e-3
    return torch.cat(parts, 2).abs().amax(2).flatten()
