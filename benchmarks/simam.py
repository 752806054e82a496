"""SimAM at the shapes of YOLO necks, and at random ones."""

import math
from collections.abc import Callable, Iterator
from random import Random

import torch
from torch import Tensor

from benchmarks.draws import HALVES, LAYOUTS, channel_count, log_uniform, map_size
from benchmarks.harness import BEST, FALLBACK, OURS, Case, Contender, close_to, copy_of, passes
from fracconv import SimAM, simam
from fracconv.fallback import simam as fallback

PLANES = [(512, 20), (256, 40), (128, 80), (64, 160), (1024, 13)]
Attention = Callable[[Tensor], Tensor]


def formula(x: Tensor) -> Tensor:
    squares = (x - x.mean((2, 3), keepdim=True)).square()
    variance = squares.sum((2, 3), keepdim=True) / max(x.shape[2] * x.shape[3] - 1, 1)
    return x * torch.sigmoid(squares / (4 * (variance + 1e-4)) + 0.5)


def cases(device: torch.device, dtype: torch.dtype, quick: bool) -> Iterator[Case]:
    batch = 32 if device.type == "cuda" else 8
    for channels, side in PLANES[:1] if quick else PLANES:
        for layout in LAYOUTS:
            # Compiling takes several seconds a shape.
            peers = {"eager": formula} | ({} if quick else {"torch.compile": _compiled(formula)})
            yield from _cases((batch, channels, side, side), layout, device, dtype, simam, peers)


def draw_cases(
    random: Random, device: torch.device, through: str
) -> tuple[torch.dtype, list[Case]]:
    """Planes of 1 x 1 to 1024 x 1024, in any layout and dtype."""
    while True:
        shape = log_uniform(random, 1, 32), channel_count(random), *map_size(random, 1024)
        if math.prod(shape) <= (2**27 if device.type == "cuda" else 2**24):
            break
    dtype = random.choice([torch.float32, torch.float32, torch.float64, *HALVES])
    peers = {"torch.compile": _compiled(formula)}
    ours = (
        torch.compile(simam, dynamic=False)
        if through == "compiled"
        else SimAM()
        if through == "module"
        else simam
    )
    # In half precision the formula is only right when widened, as the compiler does unasked.
    widened = (lambda x: formula(x.float()).to(dtype)) if dtype in HALVES else formula
    peers |= {BEST: widened, FALLBACK: fallback.simam}
    return dtype, list(_cases(shape, random.choice(list(LAYOUTS)), device, dtype, ours, peers))


def _compiled(function: Attention) -> Attention:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def _cases(
    shape: tuple[int, ...],
    layout: str,
    device: torch.device,
    dtype: torch.dtype,
    ours: Attention,
    peers: dict[str, Attention],
) -> Iterator[Case]:
    x, grad = (
        torch.randn(shape, device=device, dtype=dtype).to(memory_format=LAYOUTS[layout])
        for _ in range(2)
    )
    for mode, upstream in (("forward", None), ("forward + backward", grad)):
        copy, work = copy_of(x, upstream)
        contenders = [
            Contender(name, passes(function, [x], upstream))
            for name, function in ({OURS: ours} | peers).items()
        ]
        contenders.append(copy)
        agree = close_to(2e-2 if dtype in HALVES else 1e-5)
        label = f"{' x '.join(map(str, shape))}, {layout}"
        tags = ("large",) if upstream is None and x.nbytes > 4e6 else ()
        yield Case("simam", label, mode, contenders, agree, work, "GB/s", tags)
