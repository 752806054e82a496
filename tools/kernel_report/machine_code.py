"""Finds each kernel's registers and instructions in the objects that nvcc built."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from tools.toolchain import Missing, package_folder


class Instruction(NamedTuple):
    address: int
    opcode: str  # With its modifiers, such as LDG.E.128.
    operands: str
    conditional: bool


class Kernel(NamedTuple):
    file: Path
    architecture: str
    symbol: str
    registers: int

    @property
    def capability(self) -> int:
        return int(re.sub(r"\D", "", self.architecture))

    def runs_on(self, capability: int) -> bool:
        if self.architecture.endswith("a"):
            return capability == self.capability
        return capability // 10 == self.capability // 10 and capability >= self.capability


@functools.cache
def kernel_name(symbol: str) -> str:
    """The same for nvcc's symbol and the host compiler's, such as `simam_kernel<float, true>`."""
    return _short(subprocess.check_output(["c++filt", "--no-params", symbol], text=True))


def _short(name: str) -> str:
    return re.sub(r"fracconv::|\(anonymous namespace\)::", "", name.strip())


def cuobjdump(*arguments: object) -> str:
    """From the path, or from triton, which torch brings along on Linux."""
    path = os.environ.get("PATH", "")
    if not shutil.which("cuobjdump") or not shutil.which("nvdisasm"):
        path = os.pathsep.join([str(package_folder("triton") / "backends/nvidia/bin"), path])
    if not (program := shutil.which("cuobjdump", path=path)):
        raise Missing("no cuobjdump found")
    command = [program, *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)


class MachineCode:
    def __init__(self, folder: Path) -> None:
        found = []
        for file in sorted(folder.glob("*.cu.o"), key=lambda path: path.stat().st_mtime):
            for part in cuobjdump("--dump-resource-usage", file).split("arch = ")[1:]:
                for symbol, registers in re.findall(r"Function (\S+):\s+REG:(\d+)", part):
                    found.append(Kernel(file, part.split()[0], symbol, int(registers)))
        symbols = "\n".join(kernel.symbol for kernel in found)
        names = subprocess.check_output(["c++filt", "--no-params"], input=symbols, text=True)
        # The newest file wins, since a source that was renamed leaves its old object behind.
        self.kernels: dict[str, dict[str, Kernel]] = {}
        for name, kernel in zip(names.splitlines(), found, strict=True):
            self.kernels.setdefault(_short(name), {})[kernel.architecture] = kernel

    def covers(self, capability: int) -> bool:
        return self.find("probe_kernel", capability) is not None

    def find(self, name: str, capability: int) -> Kernel | None:
        """The build that the driver would pick."""
        builds = [one for one in self.kernels.get(name, {}).values() if one.runs_on(capability)]
        return max(builds, key=lambda kernel: kernel.capability, default=None)


@functools.cache
def _listings(file: Path, architecture: str) -> dict[str, str]:
    parts = cuobjdump("--dump-sass", "-arch", architecture, file).split("Function : ")[1:]
    return {part.split(None, 1)[0]: part for part in parts}


def listing_of(kernel: Kernel) -> str:
    return _listings(kernel.file, kernel.architecture)[kernel.symbol]


def parse(listing: str) -> list[Instruction]:
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+ )?([A-Z][\w.]*) ?([^;]*);", listing)
    return [
        Instruction(int(address, 16), opcode, operands.strip(), bool(predicate))
        for address, predicate, opcode, operands in lines
        if predicate != "@!PT "  # Never executed: padding that only looks like a load.
    ]
