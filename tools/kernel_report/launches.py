"""Runs a call on the traced emulator, and lists the launches that a GPU would see."""

import contextlib
import functools
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tools.kernel_report.machine_code import kernel_name

SECTOR_BYTES = 32
# Torch's own ops on more elements than this are counted without being computed.
LARGEST_COMPUTED = 2**16


class Launch(NamedTuple):
    name: str
    counts: Counter[str]  # As in tests/emulator/trace.cpp, scaled up to the whole grid.
    blocks: int = 0  # 0 for a launch of torch's or cuDNN's, whose inside we cannot see.
    threads: int = 0
    shared_bytes: int = 0
    cluster: int = 1


def bytes_of(*values: object) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, Tensor))


@contextlib.contextmanager
def recorded(emulator: ModuleType, accesses: int, name: str = "") -> Iterator[list[Launch]]:
    """Of each launch, blocks run until they have made `accesses`. Results are then meaningless.

    Calls of one `name` share the counts of launches that are the same on several cards.
    """
    launches: list[Launch] = []
    emulator.start_counting(accesses, name)
    try:
        with _TorchLaunches(launches):
            yield launches
    finally:
        counted = emulator.stop_counting()
    for counts in counted:
        symbol = _symbols(emulator.__file__)[counts.pop("symbol")]
        grid = {key: counts.pop(key) for key in ("blocks", "threads", "shared_bytes", "cluster")}
        sampled = counts.pop("sampled_blocks")
        scaled = {key: round(count * grid["blocks"] / sampled) for key, count in counts.items()}
        launches.append(Launch(kernel_name(symbol), Counter(scaled), **grid))


@functools.cache
def _symbols(library: str) -> dict[int, str]:
    lines = subprocess.check_output(["nm", "--defined-only", library], text=True).splitlines()
    return {int(address, 16): name for address, _, name in map(str.split, lines)}


class _TorchLaunches(TorchDispatchMode):
    """Counts each of torch's ops as one launch that moves each of its tensors once."""

    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(
        self, op: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options, name = options or {}, op.overloadpacket.__name__
        with self:  # The ops that these call must come here too.
            if op.namespace == "fracconv":
                keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
                return op.redispatch(keys, *arguments, **options)
            if (result := op.decompose(*arguments, **options)) is not NotImplemented:
                return result
        if op.is_view or "empty" in name or name in ("_local_scalar_dense", "_unsafe_view"):
            return op(*arguments, **options)

        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        in_place = name.endswith("_")
        if "convolution" not in name and all(one.numel() <= LARGEST_COMPUTED for one in tensors):
            result = op(*arguments, **options)
        else:
            result = arguments[0] if in_place else _uncomputed(op, arguments, options)
        read = tensors[1:] if in_place or name.startswith("new_") or "_like" in name else tensors
        if sectors := -(-bytes_of(read, result) // SECTOR_BYTES):
            counts = Counter(warp_sectors=sectors, block_sectors=sectors)
            self.launches.append(Launch(f"torch's {name}", counts))
        return result


def _uncomputed(op: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    def like(tensor: Tensor, device: str) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    options = options | ({"device": "meta"} if "device" in options else {})
    result = op(*tree_map_only(Tensor, lambda x: like(x, "meta"), arguments), **options)
    maps = [one for one in arguments if isinstance(one, Tensor) and one.dim() == 4]
    if "convolution" in op.__name__ and any(one.stride(1) == 1 < one.shape[1] for one in maps):
        # As cuDNN would answer.
        result = tree_map_only(
            Tensor, lambda x: x.to(memory_format=torch.channels_last) if x.dim() == 4 else x, result
        )
    return tree_map_only(Tensor, lambda x: like(x, "cpu"), result)
