"""How near the CPU convolution's kernels come to the machine: `python -m benchmarks.conv_limits`.

The limits are a loop of independent multiply-adds, compiled here, and a copy. It needs AVX-512.
"""

import argparse
import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.harness import OURS, Case, Contender, Results, close_to, compare, passes
from benchmarks.records import keep
from fracconv import frac_conv2d

STEPS, SUMS, LANES = 5_000_000, 16, 16
INSTRUCTIONS = {torch.float32: "vfmadd231ps", torch.bfloat16: "vdpbf16ps"}


class Layer(NamedTuple):
    route: str
    shape: tuple[int, int, int, int]
    outputs: int
    field: tuple[float, float]
    # For each output and pair of channels. Backward makes twice as many, or a first layer as given.
    multiplications: float
    dtype: torch.dtype = torch.float32
    stride: int = 1
    groups: int = 1
    backward_multiplications: float | None = None


HEAD = 4, 128, 40, 40
LAYERS = [
    Layer("Interpolation on both axes", HEAD, 128, (5.4, 5.6), 9),
    Layer("The same in bfloat16", HEAD, 128, (5.4, 5.6), 9, torch.bfloat16),
    Layer("F(4, 5) on one axis", HEAD, 128, (4.4, 5.6), 6),
    Layer("F(4, 5) on both", HEAD, 128, (3.6, 4.4), 4),
    Layer("F(4, 3) on one axis", HEAD, 128, (2.4, 10.75), 4.5),
    Layer("F(4, 3) on both", HEAD, 128, (2.6, 2.4), 2.25),
    Layer("Thin", (4, 3, 224, 224), 32, (4.4, 5.6), 9, stride=2, backward_multiplications=25),
    Layer("Depthwise", (4, 144, 56, 56), 144, (3.6, 4.4), 25, groups=144),
]


def multiply_adds(dtype: torch.dtype) -> Callable[[], Results]:
    """Each of torch's threads runs STEPS x SUMS vector instructions that wait for nothing."""
    step = "".join(f"{INSTRUCTIONS[dtype]} %%zmm30, %%zmm31, %%zmm{i};" for i in range(SUMS))
    clear = "".join(f"vpxord %%zmm{i}, %%zmm{i}, %%zmm{i};" for i in (*range(SUMS), 30, 31))
    loop = f'for (int i = 0; i < {STEPS}; ++i) asm volatile("{step}" ::);'
    source = f'extern "C" void run() {{ asm volatile("{clear}" ::); {loop} asm("vzeroupper"); }}'
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "loop.so")
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        command = [*compiler, "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        library = ctypes.CDLL(path)
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads)

    def run() -> Results:
        list(pool.map(lambda _: library.run(), range(threads)))
        return []

    return run


def milliseconds(runs: dict[str, Callable[[], Results]]) -> dict[str, float]:
    case = Case("limits", "", "", [Contender(*item) for item in runs.items()], close_to(0))
    timings = compare(case, torch.device("cpu"), torch.float32, 0.2, memory=False).timings
    return {name: timing.median_ms for name, timing in timings.items()}


def peak_gflops(dtype: torch.dtype) -> float:
    operations = 2 * STEPS * SUMS * LANES * (4 // dtype.itemsize) * torch.get_num_threads()
    return operations / milliseconds({OURS: multiply_adds(dtype)})[OURS] / 1e6


def measure(layer: Layer, peak: float) -> dict[str, object]:
    inputs = layer.shape[1] // layer.groups
    x, weight = (
        torch.randn(shape).to(layer.dtype, memory_format=torch.channels_last)
        for shape in (layer.shape, (layer.outputs, inputs, 3, 3))
    )
    field = torch.tensor(layer.field)
    plain = partial(F.conv2d, stride=layer.stride, padding=1, groups=layer.groups)
    forward = partial(frac_conv2d, x, weight, field=field, stride=layer.stride, groups=layer.groups)
    grad = torch.randn_like(forward())
    needs_input = layer.backward_multiplications is None
    settings = field, 1, 1, layer.stride, layer.stride, layer.groups
    backward = torch.ops.fracconv.frac_conv2d_backward
    times = milliseconds(
        {
            "forward": lambda: [forward()],
            "backward": lambda: backward(grad, x, weight, *settings, needs_input, True, True),
            "conv2d": passes(plain, [x, weight], None),
            "copy": lambda: [x.clone()],
        }
    )
    counts = {
        "forward": layer.multiplications,
        "backward": layer.backward_multiplications or 2 * layer.multiplications,
        "conv2d": 9,
    }
    shares = {
        name: 2 * count * grad.numel() * inputs / times[name] / 1e6 / peak
        for name, count in counts.items()
    }
    return layer._asdict() | {"dtype": str(layer.dtype), "ms": times, "share_of_peak": shares}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", metavar="NAME", help="save to benchmarks/results/NAME.json")
    name = parser.parse_args().keep
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists() or "avx512_bf16" not in cpuinfo.read_text():
        parser.exit(1, "This needs Linux, and AVX-512 with its bfloat16 instructions.\n")
    torch.manual_seed(0)
    peaks = {dtype: peak_gflops(dtype) for dtype in INSTRUCTIONS}
    print(", ".join(f"{dtype}: {peak:.0f} GFLOP/s" for dtype, peak in peaks.items()))
    rows = [measure(layer, peaks[layer.dtype]) for layer in LAYERS]
    for row in rows:
        print(row["route"], row["share_of_peak"], row["ms"])
    if name:
        keep(
            name, {"peaks": {str(key): peak for key, peak in peaks.items()}, "layers": rows}, seed=0
        )


if __name__ == "__main__":
    main()
