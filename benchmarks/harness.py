"""The one timing harness: check the results, warm up, take turns, and keep the spread."""

import ctypes
import functools
import platform
import re
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

OURS, BEST, FALLBACK = "fracconv", "best PyTorch", "fallback"
Results = Sequence[Tensor]

# Peak memory on the CPU is read from Linux, and needs glibc to hand back what is free. It only does
# so fully for its main arena, so all threads are held to that one.
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8
if _LIBC:
    _LIBC.mallopt(_M_ARENA_MAX, 1)


@dataclass
class Contender:
    """One way to do a case's work: ours, or an alternative."""

    name: str
    run: Callable[[], Results]
    # Of the contenders that share this name, only the fastest counts.
    against: str | None = None
    # A yardstick, such as a plain copy, does other work, so its results are not compared.
    yardstick: bool = False
    capturable: bool = True


@dataclass
class Case:
    op: str
    shape: str
    mode: str
    contenders: list[Contender]  # Ours first.
    agree: Callable[[Results, Results], bool]
    work: float = 0  # Divided by seconds, this gives `unit`.
    unit: str = ""
    tags: tuple[str, ...] = ()  # The sweep's summaries that it counts in.


@dataclass
class Timing:
    against: str
    median_ms: float
    quartiles_ms: tuple[float, float]
    runs: int
    peak_mb: float | None


@dataclass
class Comparison:
    """The times of every contender on one case."""

    op: str
    shape: str
    mode: str
    dtype: str
    graphs: bool
    work: float
    unit: str
    timings: dict[str, Timing] = field(default_factory=dict)
    tags: tuple[str, ...] = ()

    def speedups(self) -> dict[str, float]:
        fastest: dict[str, float] = {}
        for name, timing in self.timings.items():
            if name != OURS:
                fastest[timing.against] = min(
                    timing.median_ms, fastest.get(timing.against, timing.median_ms)
                )
        return {against: ms / self.timings[OURS].median_ms for against, ms in fastest.items()}


def close_to(tolerance: float) -> Callable[[Results, Results], bool]:
    def agree(ours: Results, theirs: Results) -> bool:
        pairs = (
            (a.detach().float(), b.detach().float()) for a, b in zip(ours, theirs, strict=True)
        )
        return all(bool((a - b).norm() <= tolerance * b.norm()) for a, b in pairs)

    return agree


def passes(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor | None
) -> Callable[[], Results]:
    """The forward pass alone, or with `grad` the backward pass too."""
    if grad is None:
        return torch.no_grad()(lambda: [function(*inputs)])

    def both() -> Results:
        leaves = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        output = function(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad)]

    return both


def copy_of(x: Tensor, grad: Tensor | None) -> tuple[Contender, float]:
    """The least that an op on `x` can move, and how many GB that is.

    Forward, x comes in and y goes out. Backward, x and dy come in and dx goes out.
    """
    run = (lambda: [x.clone()]) if grad is None else (lambda: [x.clone(), x + grad])
    return Contender("copy", run, yardstick=True), (2 if grad is None else 5) * x.nbytes / 1e9


def check(case: Case, trusted: Collection[str] | None = None) -> list[str]:
    """Raises if a contender's results differ from ours. One outside `trusted` is only returned."""
    ours, wrong = case.contenders[0].run(), []
    for contender in case.contenders[1:]:
        theirs = contender.run()
        if not contender.yardstick and not case.agree(ours, theirs):
            wrong.append(f"{case.op} {case.shape} {case.mode}: {contender.name} disagrees")
            if trusted is None or contender.name in trusted:
                raise AssertionError(wrong[-1])
    return wrong


def without_slow_routes(case: Case, device: torch.device) -> Case:
    """Drops each plain-PyTorch route that one trial shows to be far behind the fastest."""
    trial = {c.name: min(_clock(device)(c.run, 1)) for c in case.contenders if c.against == BEST}
    slow = {name for name, ms in trial.items() if ms > 2 * min(trial.values()) + 1}
    return replace(case, contenders=[c for c in case.contenders if c.name not in slow])


def compare(
    case: Case,
    device: torch.device,
    dtype: torch.dtype,
    seconds: float,
    graphs: bool = False,
    memory: bool = True,
) -> Comparison:
    """Gives each contender about `seconds`, over five turns."""
    turns, most = 5, 40 if device.type == "cuda" else 400
    # One that cannot be captured runs as it is: that is what its users get.
    clocks = [
        functools.partial(_cuda_ms, _captured(contender.run), from_idle=False)
        if graphs and contender.capturable
        else functools.partial(_clock(device), contender.run)
        for contender in case.contenders
    ]
    repeats = [max(1, min(int(seconds * 1e3 / turns / min(clock(2))), most)) for clock in clocks]
    samples: list[list[float]] = [[] for _ in clocks]
    for _ in range(turns):
        for clock, count, times in zip(clocks, repeats, samples, strict=True):
            # The first run after another contender's finds cold caches and is left out.
            times += clock(count + 1)[1:] if count > 1 else clock(1)

    result = Comparison(
        case.op,
        case.shape,
        case.mode,
        str(dtype).removeprefix("torch."),
        graphs,
        case.work,
        case.unit,
        tags=case.tags,
    )
    for contender, times in zip(case.contenders, samples, strict=True):
        low, median, high = statistics.quantiles(times, n=4, method="inclusive")
        peak = peak_mb(contender.run, device) if memory and not graphs else None
        result.timings[contender.name] = Timing(
            contender.against or contender.name, median, (low, high), len(times), peak
        )
    return result


def _clock(device: torch.device) -> Callable[[Callable[[], object], int], list[float]]:
    return _cuda_ms if device.type == "cuda" else _cpu_ms


def _cpu_ms(run: Callable[[], object], count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) * 1e3)
    return times


@functools.cache
def _larger_than_l2() -> Tensor:
    cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.empty(max(4 * cache, 2**26), dtype=torch.uint8, device="cuda")


def _cuda_ms(run: Callable[[], object], count: int, from_idle: bool = True) -> list[float]:
    """From an idle GPU, a time includes the Python that launches the work."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in events:
        _larger_than_l2().zero_()
        if from_idle:
            torch.cuda.synchronize()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def _captured(run: Callable[[], Results]) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def peak_mb(run: Callable[[], object], device: torch.device) -> float | None:
    """The most memory that one run holds, outputs included. None where that cannot be told."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if (libc := _LIBC) is None:
        return None

    def high_water_kib() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def measure() -> float:
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = high_water_kib()
        run()
        return (high_water_kib() - before) * 1024 / 1e6

    # On a new thread, which has no scratch memory left over from earlier runs.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measure).result()
