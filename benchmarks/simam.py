"""SimAM at the shapes of YOLO necks."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks.harness import OURS, Case, Contender, close_to, passes
from fracconv import simam

PLANES = [(512, 26), (256, 52), (1024, 13)]
LAYOUTS = {"NHWC": torch.channels_last, "NCHW": torch.contiguous_format}


def formula(x: Tensor) -> Tensor:
    squares = (x - x.mean((2, 3), keepdim=True)).square()
    variance = squares.sum((2, 3), keepdim=True) / (x.shape[2] * x.shape[3] - 1)
    return x * torch.sigmoid(squares / (4 * (variance + 1e-4)) + 0.5)


def cases(device: torch.device, dtype: torch.dtype, quick: bool) -> Iterator[Case]:
    batch = 64 if device.type == "cuda" else 8
    for channels, side in PLANES[:1] if quick else PLANES:
        for name, layout in LAYOUTS.items():
            shape = batch, channels, side, side
            x, grad = (
                torch.randn(shape, device=device, dtype=dtype).to(memory_format=layout)
                for _ in range(2)
            )
            functions: dict[str, Callable[[Tensor], Tensor]] = {OURS: simam, "eager": formula}
            if not quick:  # Compiling takes several seconds a shape.
                torch.compiler.reset()
                functions["torch.compile"] = torch.compile(formula, dynamic=False, fullgraph=True)
            # The least that each pass can move: x in and y out; then x and dy in, and dx out.
            limits = (
                ("forward", None, 2, lambda x=x: [x.clone()]),
                ("forward + backward", grad, 5, lambda x=x, grad=grad: [x.clone(), x + grad]),
            )
            for mode, upstream, tensors, copy in limits:
                contenders = [
                    Contender(label, passes(function, [x], upstream))
                    for label, function in functions.items()
                ]
                contenders.append(Contender("copy", copy, yardstick=True))
                agree = close_to(2e-2 if dtype.itemsize == 2 else 1e-5)
                label = f"{' x '.join(map(str, shape))}, {name}"
                yield Case(
                    "simam", label, mode, contenders, agree, tensors * x.nbytes / 1e9, "GB/s"
                )
