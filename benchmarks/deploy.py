"""What learned fields cost once deployed: `python -m benchmarks.deploy MODEL`.

The time of one image, against the stock network's, in ONNX Runtime and in torch.
"""

import argparse
import copy
import io
import warnings
from collections.abc import Callable
from typing import Any

import onnxruntime
import torch
import torchvision
from torch import Tensor, nn

import fracconv
from benchmarks.harness import OURS, Case, Contender, Results, check, close_to, compare
from benchmarks.offline import import_ultralytics
from benchmarks.records import keep

SIZES = {"yolo11n": 640, "resnet18": 224}
MOVES: dict[str, Callable[[], Tensor]] = {
    "random": lambda: 3 * torch.rand(2) - 1.5,
    "widest": lambda: torch.full((2,), 1.5),
}


def stock(name: str) -> nn.Module:
    """With random weights. YOLO is fused, as Ultralytics does before it exports."""
    model: Any = (
        torchvision.models.resnet18()
        if name == "resnet18"
        else import_ultralytics().YOLO("yolo11n.yaml").model
    )
    # Statistics of real activations, or these would fade to nothing and any result would agree.
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.rand(2, 3, SIZES[name], SIZES[name]))
    if name == "yolo11n":
        model.model[-1].export, model.model[-1].format = True, "onnx"
        model.eval().fuse(verbose=False)
    return nn.Sequential(model).eval()


def in_onnx_runtime(model: nn.Module, image: Tensor, dynamo: bool) -> Callable[[], Results]:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        target: Any = None if dynamo else file
        program = torch.onnx.export(
            model, (image,), target, input_names=["x"], dynamo=dynamo, verbose=False
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or one session's idle threads would slow the next one down.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    graph = program.model_proto.SerializeToString() if program else file.getvalue()
    session = onnxruntime.InferenceSession(graph, options)
    return lambda: [torch.from_numpy(session.run(None, {"x": image.numpy()})[0])]


def in_torch(model: nn.Module, image: Tensor) -> Callable[[], Results]:
    last: Any = torch.channels_last
    model, image = copy.deepcopy(model).to(memory_format=last), image.to(memory_format=last)
    return torch.no_grad()(lambda: [model(image)])


def measure(name: str, move: str, dynamo: bool) -> dict[str, float]:
    torch.manual_seed(0)
    plain, image = stock(name), torch.rand(1, 3, SIZES[name], SIZES[name])
    model = copy.deepcopy(plain)
    fracconv.convert(model, learn_field=True)
    for layer in model.modules():
        if isinstance(layer, fracconv.FracConv):
            layer.set_field(torch.tensor(layer.current_field()) + MOVES[move]())
    folded = fracconv.fold(copy.deepcopy(model))
    single = fracconv.fold(copy.deepcopy(model), single=True)
    contenders = [
        Contender(OURS, in_torch(model, image)),
        Contender("torch stock", in_torch(plain, image), yardstick=True),
        Contender("torch folded", in_torch(folded, image)),
        Contender("torch single", in_torch(single, image)),
        Contender("onnx stock", in_onnx_runtime(plain, image, dynamo), yardstick=True),
        Contender("onnx unfolded", in_onnx_runtime(model, image, dynamo)),
        Contender("onnx folded", in_onnx_runtime(folded, image, dynamo)),
        Contender("onnx single", in_onnx_runtime(single, image, dynamo)),
    ]
    case = Case("deploy", name, move, contenders, close_to(1e-4))
    check(case)
    timings = compare(case, image.device, image.dtype, seconds=0.6, memory=False).timings
    return {label: timing.median_ms for label, timing in timings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SIZES)
    parser.add_argument("--dynamo", action="store_true", help="use torch's newer ONNX exporter")
    parser.add_argument("--keep", metavar="NAME", help="save to benchmarks/results/NAME.json")
    options = parser.parse_args()
    results = {move: measure(options.model, move, options.dynamo) for move in MOVES}
    for move, times in results.items():
        for label, ms in times.items():
            base = times["onnx stock" if label.startswith("onnx") else "torch stock"]
            print(f"{move:8} {label:14} {ms:7.1f} ms {ms / base:5.2f}x")
    if options.keep:
        versions = {"onnxruntime": onnxruntime.__version__}
        keep(options.keep, {"milliseconds": results, **versions}, seed=0)


if __name__ == "__main__":
    main()
