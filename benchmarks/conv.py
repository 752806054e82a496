"""Fractional convolution at the shapes of detector heads, dense and depthwise."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.conv_peers import Axis, deformable, gradients_agree, pytorch_route
from benchmarks.draws import LAYOUTS
from benchmarks.harness import BEST, OURS, Case, Contender, copy_of, passes
from fracconv import frac_conv2d


class Shape(NamedTuple):
    cpu_batch: int
    gpu_batch: int
    channels: int
    side: int
    field: tuple[float, float]
    layout: str = "NHWC"
    learned: bool = False


# --quick takes the first two of each list.
DENSE = [
    Shape(2, 32, 128, 40, (2.375, 10.75)),
    Shape(8, 64, 128, 20, (2.6, 2.4)),
    Shape(8, 32, 128, 80, (2.6, 2.4)),
    Shape(8, 32, 128, 80, (2.375, 10.75)),
    Shape(4, 16, 128, 80, (6.3, 12.4)),
    Shape(1, 16, 96, 80, (1.5, 5.625)),
    Shape(4, 32, 256, 40, (1.5, 5.625)),
    Shape(1, 64, 256, 20, (2.375, 10.75)),
    Shape(1, 32, 192, 40, (6.3, 12.4)),
    Shape(1, 16, 256, 40, (2.6, 2.4), "NCHW"),
    Shape(4, 32, 96, 80, (2.375, 10.75), "NCHW"),
    Shape(8, 64, 192, 20, (6.3, 12.4), "NCHW"),
    Shape(2, 32, 128, 40, (2.6, 2.4), learned=True),
    Shape(2, 16, 128, 80, (2.375, 10.75), learned=True),
    Shape(1, 16, 64, 160, (6.3, 12.4), learned=True),
    Shape(2, 64, 256, 20, (1.5, 5.625), "NCHW", learned=True),
]
DEPTHWISE = [
    Shape(2, 32, 256, 40, (2.375, 10.75)),
    Shape(2, 64, 512, 20, (2.6, 2.4), "NCHW", learned=True),
    Shape(4, 64, 512, 20, (6.3, 12.4)),
    Shape(4, 32, 128, 80, (2.6, 2.4)),
    Shape(2, 16, 64, 160, (1.5, 5.625)),
    Shape(2, 32, 128, 80, (2.375, 10.75), learned=True),
    Shape(4, 32, 256, 40, (1.5, 5.625), "NCHW"),
    Shape(4, 32, 128, 80, (6.3, 12.4), "NCHW"),
    Shape(2, 16, 64, 160, (2.375, 10.75), "NCHW"),
]


def cases(device: torch.device, dtype: torch.dtype, quick: bool) -> Iterator[Case]:
    for shape in DENSE[: 2 if quick else None]:
        yield from _cases(shape, device, dtype, depthwise=False)


def depthwise_cases(device: torch.device, dtype: torch.dtype, quick: bool) -> Iterator[Case]:
    for shape in DEPTHWISE[: 2 if quick else None]:
        yield from _cases(shape, device, dtype, depthwise=True)


def _cases(
    shape: Shape, device: torch.device, dtype: torch.dtype, depthwise: bool
) -> Iterator[Case]:
    on_gpu, channels = device.type == "cuda", shape.channels
    groups = channels if depthwise else 1
    size = (shape.gpu_batch if on_gpu else shape.cpu_batch, channels, shape.side, shape.side)
    x, grad, weight = (
        torch.randn(sides, device=device, dtype=dtype).to(memory_format=LAYOUTS[shape.layout])
        for sides in (size, size, (channels, channels // groups, 3, 3))
    )
    inputs = [x, weight, *([torch.tensor(shape.field, device=device)] if shape.learned else [])]
    y_axis, x_axis = (Axis(side, learned=shape.learned) for side in shape.field)
    axes = y_axis, x_axis

    def ours(x: torch.Tensor, weight: torch.Tensor, *learned: torch.Tensor) -> torch.Tensor:
        return frac_conv2d(x, weight, field=learned[0] if learned else shape.field, groups=groups)

    # Every field here is wider than tall or narrow both ways, and a GPU run has to stay short.
    routes = {
        f"interpolate {names}" if names else "fold": pytorch_route(axes, names, x, groups)
        for names in (("", "x", "yx") if on_gpu else ("", "x", "y", "yx"))
    }
    deform = None if depthwise else deformable(axes, x)
    label = f"{' x '.join(map(str, size))}, {'learned ' * shape.learned}field {shape.field}"
    label += f", {shape.layout}"
    # TF32, which cuDNN uses by default, rounds about as float16 does.
    agree = partial(gradients_agree, 2e-2 if dtype.itemsize == 2 else 2e-3 if on_gpu else 1e-4)
    for mode, upstream in (("forward", None), ("forward + backward", grad)):
        contenders = [Contender(OURS, passes(ours, inputs, upstream))]
        contenders += [
            Contender(name, passes(route, inputs, upstream), BEST) for name, route in routes.items()
        ]
        if deform:
            # Before mid-2026 it launched on the default stream, so a graph would hold part of it.
            run = passes(deform, inputs, upstream)
            contenders.append(Contender("deform_conv2d", run, capturable=False))
        plain = passes(partial(F.conv2d, padding=1, groups=groups), [x, weight], upstream)
        contenders.append(Contender("plain 3 x 3", plain, yardstick=True))
        if depthwise:
            copy, gigabytes = copy_of(x, upstream)
            yield Case("depthwise", label, mode, [*contenders, copy], agree, gigabytes, "GB/s")
        else:
            work = (1 if upstream is None else 3) * 18 * channels * x.numel() / 1e12
            yield Case("conv", label, mode, contenders, agree, work, "TFLOP/s")
