"""The limits of some common GPUs, as far as a launch or a kernel's occupancy depends on them."""

from typing import NamedTuple

KB, MB = 2**10, 2**20


class Card(NamedTuple):
    capability: int  # 86 is sm_86.
    multiprocessors: int
    shared_bytes: int  # The most that a block can have.
    reserved_bytes: int  # The driver adds these to each block. The sum is a multiprocessor's all.
    resident_warps: int  # The most that a multiprocessor holds.
    resident_blocks: int
    l2_bytes: int
    largest_cluster: int
    reversed: bool = False  # The emulator runs blocks, warps and lanes from last to first.


CARDS = {
    "T4": Card(75, 40, 64 * KB, 0, 32, 16, 4 * MB, 1),
    "A100": Card(80, 108, 163 * KB, KB, 64, 32, 40 * MB, 1),
    "RTX 3090": Card(86, 82, 99 * KB, KB, 48, 16, 6 * MB, 1),
    "RTX 4090": Card(89, 128, 99 * KB, KB, 48, 24, 72 * MB, 1),
    "H100": Card(90, 132, 227 * KB, KB, 64, 32, 50 * MB, 8),
    "RTX 5090": Card(120, 170, 99 * KB, KB, 48, 24, 96 * MB, 8),
}
