"""`make arm-check`: compiles the CPU module for 64-bit Arm, and runs its kernels under qemu.

On Debian it needs g++-aarch64-linux-gnu and qemu-user. It has no torch for Arm, so the bindings are
only compiled, and driver.cpp calls the kernels in their place.
"""

import argparse
import collections
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from fracconv.layout import is_channels_last
from tests.support import TOLERANCE
from tools import native
from tools.arm_check.cases import Case, all_cases

QEMU = "qemu-aarch64"


def build(cxx: list[str]) -> Path:
    """Compiles every source with an install's flags, and links those that need no torch."""
    folder = native.ROOT / "build" / "arm"
    library = native.cpu_library(cxx, folder, native.STRICT, {"baseline": []})
    library.add_cxx([Path(__file__).with_name("driver.cpp")], ["-O1"])
    library.folder.mkdir(parents=True, exist_ok=True)
    objects = []
    for name, (source, command) in library.commands.items():
        print(source.relative_to(native.ROOT), flush=True)
        subprocess.run(shlex.split(command), cwd=library.folder, check=True)
        if source.name != "binding.cpp" and source.parts[-3] != "common":
            objects.append(name)
    link = [*cxx, "-static", "-pthread", *objects, "-o", "driver"]
    subprocess.run(link, cwd=library.folder, check=True)
    return library.folder / "driver"


def store(tensor: Tensor, path: Path) -> tuple[Tensor, str]:
    """A copy that lives in the file, and its description for the driver."""
    channels_last = tensor.dim() == 4 and is_channels_last(tensor)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    strides = torch.empty(tensor.shape, memory_format=layout).stride()
    memory = torch.from_file(str(path), shared=True, size=tensor.numel(), dtype=tensor.dtype)
    words = [str(tensor.dtype).removeprefix("torch."), int(channels_last), *tensor.shape]
    return memory.as_strided(tensor.shape, strides).copy_(tensor), " ".join(map(str, words))


def faults(driver: Path, case: Case, folder: Path) -> list[str]:
    command, found = [QEMU, str(driver), case.op], {}
    for name, value in case.arguments.items():
        text = store(value, folder / name)[1] if isinstance(value, Tensor) else float(value)
        command.append(f"{name}={text}")
    for name, result in case.results.items():
        unwritten = torch.nan if result.like.is_floating_point() else -2
        found[name], text = store(torch.full_like(result.like, unwritten), folder / name)
        command.append(f"{name}={text}")
    if code := subprocess.run(command, cwd=folder).returncode:
        return [f"the driver ended with code {code}"]

    wrong = []
    for name, (like, expected) in case.results.items():
        if expected is not None:
            error = (found[name].double() - expected).norm()
            if not error <= TOLERANCE.get(like.dtype, 0) * expected.double().norm():
                wrong.append(f"{name} is off by {error:.2g} of {expected.double().norm():.2g}")
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(description="Check the CPU kernels on emulated 64-bit Arm.")
    parser.add_argument(
        "--cxx",
        type=shlex.split,
        default="aarch64-linux-gnu-g++",
        help="or, say, 'clang++ --target=aarch64-linux-gnu'",
    )
    cxx = parser.parse_args().cxx
    for program in (cxx[0], QEMU):
        if not shutil.which(program):
            sys.exit(f"{program} not found. On Debian: apt install g++-aarch64-linux-gnu qemu-user")
    try:
        driver = build(cxx)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)

    right, failed = collections.Counter[str](), 0
    for case in all_cases():
        with tempfile.TemporaryDirectory() as folder:
            wrong = faults(driver, case, Path(folder))
        if wrong:
            print(f"{case.op}, {case.name}: {'; '.join(wrong)}")
        right[case.op] += not wrong
        failed += bool(wrong)
    print(f"Right: {', '.join(f'{op} {count}' for op, count in right.items())}. Wrong: {failed}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
