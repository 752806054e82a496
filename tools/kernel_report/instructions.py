"""How many machine instructions a warp executes.

The emulator knows how much a warp loads, stores, shuffles and multiplies, but runs no machine code.
So we look for the cheapest way through the machine code that does at least as much of each. That is
a linear program, with a variable for how often each branch is taken.
"""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

from tools.kernel_report.machine_code import Instruction

# What an opcode counts towards, by the names of tests/emulator/trace.h.
MOVES = {
    "LDG": ("loads",),
    "STG": ("stores",),
    **dict.fromkeys(("LDS", "LDSM"), ("shared_loads",)),
    **dict.fromkeys(("STS", "STSM"), ("shared_stores",)),
    **dict.fromkeys(("ATOMG", "RED", "REDG"), ("loads", "stores")),
    "ATOMS": ("shared_loads", "shared_stores"),
    # With no address space: here, the shared memory of another block of the cluster.
    "LD": ("shared_loads",),
    "ST": ("shared_stores",),
    "LDGSTS": ("copies",),
}
EVENTS = {"BAR": "barriers", "SHFL": "shuffles", "HMMA": "products", "HGMMA": "products"}
KINDS = sorted({*itertools.chain(*MOVES.values()), *EVENTS.values()})
# In instructions, for a byte or event that no path provides: the compiler may have removed it.
SHORTFALL_COST = 1e4


class Executed(NamedTuple):
    total: float
    in_loops: float
    float64: float
    stores: float  # To global memory.


@functools.cache
def _work(opcode: str) -> tuple[int, ...]:
    """How much it does of each of KINDS."""
    name, *modifiers = opcode.split(".")
    if name in EVENTS:
        return tuple(int(kind == EVENTS[name]) for kind in KINDS)
    bits = [part.lstrip("US") for part in modifiers if re.fullmatch(r"[US](8|16)|64|128", part)]
    width = 16 if name in ("LDSM", "STSM") else int(bits[0]) // 8 if bits else 4
    return tuple(width * (kind in MOVES.get(name, ())) for kind in KINDS)


class Program:
    """A kernel as straight runs of instructions, and the jumps between them."""

    def __init__(self, code: list[Instruction]) -> None:
        self.code = code
        self.index_at = {instruction.address: index for index, instruction in enumerate(code)}
        self.end = len(code)
        following = [self._following(index) for index in range(self.end)]
        starts = {0, self.end}
        for index, targets in enumerate(following):
            starts |= set() if targets == {index + 1} else {index + 1, *targets}
        runs = list(itertools.pairwise(sorted(starts)))
        number = {start: place for place, start in enumerate(sorted(starts))}
        edges = [(number[first], number[to]) for first, end in runs for to in following[end - 1]]
        self.sources, targets = np.array(edges).T

        def graph(rows: object, columns: object, width: int) -> sparse.csr_array:
            return sparse.csr_array((np.ones(len(edges)), (rows, columns)), (len(runs) + 1, width))

        each = np.arange(len(edges))
        # Leaving a run minus entering it: 1 at the start, -1 at the end, else 0.
        self.balance = graph(self.sources, each, len(edges)) - graph(targets, each, len(edges))
        jumps = graph(self.sources, targets, len(runs) + 1)
        _, loop = sparse.csgraph.connected_components(jumps, connection="strong")
        in_loop = np.isin(loop, loop[self.sources[loop[self.sources] == loop[targets]]])[:-1]

        bodies = [[one for i in range(*run) for one in self._with_callee(i)] for run in runs]
        self.work = np.array([np.sum([_work(one.opcode) for one in body], 0) for body in bodies]).T
        self.lengths = np.array([len(body) for body in bodies])

        def matching(pattern: str) -> list[int]:
            opcodes = re.compile(pattern)
            return [sum(bool(opcodes.match(one.opcode)) for one in body) for body in bodies]

        # A row for each field of `Executed`.
        looping = self.lengths * in_loop
        doubles, stores = matching(r"D(ADD|MUL|FMA|SETP)|.*F64"), matching("STG")
        self.tallies = np.array([self.lengths, looping, doubles, stores])

    def _target(self, index: int) -> int:
        address = int(self.code[index].operands.split()[-1], 16)
        return next(self.index_at[at] for at in itertools.count(address, 16) if at in self.index_at)

    def _callee(self, index: int) -> list[Instruction]:
        """Such as a 64-bit division. Empty for a CALL that never returns, which is only a jump."""
        if not self.code[index].opcode.startswith("CALL.REL"):
            return []
        first = self._target(index)
        for last in range(first, self.end):
            if self.code[last].opcode.startswith(("RET", "EXIT")):
                return self.code[first : last + 1] if self.code[last].opcode != "EXIT" else []
        return []

    def _with_callee(self, index: int) -> list[Instruction]:
        return [self.code[index], *self._callee(index)]

    def _following(self, index: int) -> set[int]:
        _, opcode, operands, conditional = self.code[index]
        name = opcode.split(".")[0]
        if name == "BRA" or (opcode.startswith("CALL.REL") and not self._callee(index)):
            targets = {self._target(index)}
            conditional = conditional or "," in operands or ".DIV" in opcode or ".CONV" in opcode
        elif name in ("BRX", "BRXU"):  # A jump table, whose cases each follow a jump.
            jumps = (i for i in range(index, self.end) if self.code[i].opcode.startswith("BR"))
            targets = {i + 1 for i in jumps}
        elif name in ("EXIT", "RET"):
            targets = {self.end}
        else:
            targets = {index + 1}
        return targets | {index + 1} if conditional else targets

    def executed(self, work: Mapping[str, float]) -> Executed:
        """For one warp that does `work`."""
        wanted = np.array([work.get(kind, 0) for kind in KINDS], dtype=float)
        if not self.work[KINDS.index("copies")].any():  # Before sm_80, a load and a store.
            wanted[[KINDS.index("loads"), KINDS.index("shared_stores")]] += work.get("copies", 0)
        ends = np.zeros(self.balance.shape[0])
        ends[[0, -1]] = 1, -1
        solution = optimize.linprog(
            np.concatenate([self.lengths[self.sources], np.full(len(KINDS), SHORTFALL_COST)]),
            A_ub=-np.hstack([self.work[:, self.sources], np.eye(len(KINDS))]),
            b_ub=-wanted,
            A_eq=sparse.hstack([self.balance, sparse.csr_array((len(ends), len(KINDS)))]),
            b_eq=ends,
        )
        times = np.bincount(self.sources, solution.x[: len(self.sources)], len(self.lengths))
        return Executed(*abs(self.tallies @ times))
