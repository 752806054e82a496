"""Fractional convolution at the shapes of detector heads."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.conv_peers import Axis, Convolution, deformable, pytorch_route
from benchmarks.harness import BEST, OURS, Case, Contender, close_to, passes
from fracconv import frac_conv2d

LAST, CONTIGUOUS = torch.channels_last, torch.contiguous_format
# Batch on the CPU and on a GPU, channels, side, field, layout. --quick takes the first two.
SHAPES = [
    (2, 32, 128, 40, (2.375, 10.75), LAST),
    (8, 64, 128, 20, (2.6, 2.4), LAST),
    (8, 32, 128, 80, (2.6, 2.4), LAST),
    (8, 32, 128, 80, (2.375, 10.75), LAST),
    (4, 16, 128, 80, (6.3, 12.4), LAST),
    (1, 16, 96, 80, (1.5, 5.625), LAST),
    (4, 32, 256, 40, (1.5, 5.625), LAST),
    (1, 64, 256, 20, (2.375, 10.75), LAST),
    (1, 32, 192, 40, (6.3, 12.4), LAST),
    (1, 16, 256, 40, (2.6, 2.4), CONTIGUOUS),
    (4, 32, 96, 80, (2.375, 10.75), CONTIGUOUS),
    (8, 64, 192, 20, (6.3, 12.4), CONTIGUOUS),
]


def cases(device: torch.device, dtype: torch.dtype, quick: bool) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    for cpu_batch, gpu_batch, channels, side, field, layout in SHAPES[:2] if quick else SHAPES:
        shape = (gpu_batch if on_gpu else cpu_batch, channels, side, side)
        x, grad, weight = (
            torch.randn(size, device=device, dtype=dtype).to(memory_format=layout)
            for size in (shape, shape, (channels, channels, 3, 3))
        )
        axes = Axis(field[0]), Axis(field[1])
        routes: dict[str, tuple[Convolution, str]] = {
            OURS: (partial(frac_conv2d, field=field), OURS),
            "fold": (pytorch_route(axes, "", x), BEST),
        }
        # Every field here is wider than tall or narrow both ways, and a GPU run has to stay short.
        for names in ("x", "yx") if on_gpu else ("x", "y", "yx"):
            routes[f"interpolate {names}"] = pytorch_route(axes, names, x), BEST
        routes["deform_conv2d"] = deformable(axes, x), "deform_conv2d"
        label = (
            f"{' x '.join(map(str, shape))}, field {field}, {'NHWC' if layout == LAST else 'NCHW'}"
        )
        for mode, products, upstream in (("forward", 1, None), ("forward + backward", 3, grad)):
            contenders = [
                Contender(name, passes(route, [x, weight], upstream), against)
                for name, (route, against) in routes.items()
            ]
            plain = passes(partial(F.conv2d, padding=1), [x, weight], upstream)
            contenders.append(Contender("plain 3 x 3", plain, yardstick=True))
            # TF32, which cuDNN uses by default, rounds about as float16 does.
            agree = close_to(2e-2 if dtype.itemsize == 2 else 2e-3 if on_gpu else 1e-4)
            yield Case(
                "conv",
                label,
                mode,
                contenders,
                agree,
                products * 18 * channels * x.numel() / 1e12,
                "TFLOP/s",
            )
