"""What one pass of one call costs on one card."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from fracconv.ops.clusters import allow_clusters
from tests import emulator
from tests.emulator.cards import CARDS, Card
from tools.kernel_report.instructions import KINDS, Executed, Program
from tools.kernel_report.launches import SECTOR_BYTES, Launch, bytes_of, recorded
from tools.kernel_report.machine_code import Kernel, MachineCode, listing_of, parse
from tools.kernel_report.workloads import Workload

WARP = 32
# A kernel is hot if it moves this share of what its call must move, or does move if that is less.
HOT_SHARE = 0.25


class Cost(NamedTuple):
    """None is what cannot be told: the kernel is not ours, or is not built for this card."""

    launches: int
    registers: int | None
    shared_kb: float | None
    warps: int | None
    block_bytes: float
    warp_bytes: float
    bank_passes: float | None
    store_pieces: float | None
    instructions: float | None
    in_loops: float | None
    float64: float | None


class Pass(NamedTuple):
    name: str  # "forward" or "backward".
    cost: Cost
    parts: list[tuple[Launch, Cost]]


def resident_warps(card: Card, registers: int, threads: int, shared_bytes: int) -> int:
    """By the rules of the toolkit's cuda_occupancy.h."""

    def rounded_up(count: int, unit: int) -> int:
        return -(-count // unit) * unit

    warps = rounded_up(threads, WARP) // WARP
    # Each quarter of a multiprocessor has 16,384 registers, and gives them out in 256s.
    by_registers = 4 * (16384 // rounded_up(registers * WARP, 256)) // warps
    shared = rounded_up(shared_bytes + card.reserved_bytes, 256 if card.capability < 80 else 128)
    by_shared = (card.shared_bytes + card.reserved_bytes) // max(shared, 1)
    return warps * min(by_registers, by_shared, card.resident_warps // warps, card.resident_blocks)


def passes(workload: Workload, card: str, code: MachineCode, accesses: int) -> Iterator[Pass]:
    def summed_up(name: str, launches: list[Launch], least_bytes: int) -> Pass:
        least, outputs = least_bytes / SECTOR_BYTES, workload.outputs
        parts = [(one, _launch_cost(one, CARDS[card], code, least, outputs)) for one in launches]
        return Pass(name, _total(parts), parts)

    def recording(direction: str) -> AbstractContextManager[list[Launch]]:
        if workload.follows_data:
            return recorded(module, 2**62)
        return recorded(module, accesses, f"{direction} {workload[:4]} {accesses}")

    inputs = workload.inputs
    with emulator.attached(CARDS[card], traced=True) as module:
        allow_clusters(torch.empty(0), True)  # As once they have passed their self-check.
        with recording("forward") as launches:
            output = workload.function(*inputs)
        yield summed_up("forward", launches, bytes_of(inputs, output))
        if isinstance(output, Tensor) and output.requires_grad:
            grad = torch.empty_like(output)
            with recording("backward") as launches:
                grads = torch.autograd.grad(output, inputs, grad)
            yield summed_up("backward", launches, bytes_of(inputs, grad, grads))


@functools.cache
def _program(kernel: Kernel) -> Program:
    return Program(parse(listing_of(kernel)))


@functools.cache
def _executed(kernel: Kernel, work: tuple[float, ...]) -> Executed:
    return _program(kernel).executed(dict(zip(KINDS, work, strict=True)))


def _launch_cost(launch: Launch, card: Card, code: MachineCode, least: float, outputs: int) -> Cost:
    counts = launch.counts
    cost = Cost(
        launches=1,
        registers=None,
        shared_kb=launch.shared_bytes / 1024 if launch.blocks else None,
        warps=None,
        block_bytes=counts["block_sectors"] / least,
        warp_bytes=counts["warp_sectors"] / least,
        bank_passes=_bank_passes([launch]),
        store_pieces=None,
        instructions=None,
        in_loops=None,
        float64=None,
    )
    if (kernel := code.find(launch.name, card.capability)) is None:
        return cost
    warps = launch.blocks * -(-launch.threads // WARP)
    executed = _executed(kernel, tuple(counts[kind] / warps for kind in KINDS))
    total, in_loops, float64, _ = (count * warps * WARP / outputs for count in executed)
    requests = counts["store_requests"]
    return cost._replace(
        registers=kernel.registers,
        warps=resident_warps(card, kernel.registers, launch.threads, launch.shared_bytes),
        store_pieces=executed.stores * warps / requests if requests else None,
        instructions=total,
        in_loops=in_loops,
        float64=float64,
    )


def _bank_passes(launches: list[Launch]) -> float | None:
    fewest = sum(launch.counts["fewest_passes"] for launch in launches)
    return sum(launch.counts["passes"] for launch in launches) / fewest if fewest else None


def _total(parts: list[tuple[Launch, Cost]]) -> Cost:
    ours = [cost for launch, cost in parts if launch.blocks]
    moved = sum(cost.block_bytes for _, cost in parts)
    by_kernel: defaultdict[str, float] = defaultdict(float)
    for launch, cost in parts:
        by_kernel[launch.name] += cost.block_bytes
    enough = HOT_SHARE * min(moved, 1)
    hot = [cost for launch, cost in parts if launch.blocks and by_kernel[launch.name] >= enough]
    tightest = min(hot, key=lambda cost: cost.warps or 0, default=None)

    def summed(name: str) -> float | None:
        values = [getattr(cost, name) for cost in ours]
        return None if None in values or not values else sum(values)

    return Cost(
        launches=len(parts),
        registers=tightest.registers if tightest else None,
        shared_kb=tightest.shared_kb if tightest else None,
        warps=tightest.warps if tightest else None,
        block_bytes=moved,
        warp_bytes=sum(cost.warp_bytes for _, cost in parts),
        bank_passes=_bank_passes([launch for launch, _ in parts]),
        store_pieces=max((cost.store_pieces for cost in hot if cost.store_pieces), default=None),
        instructions=summed("instructions"),
        in_loops=summed("in_loops"),
        float64=summed("float64"),
    )
