"""`python -m fracconv`: what was built, what loaded, and why anything did not."""

import platform

import torch

import fracconv
from fracconv import extensions


def _status(device: torch.device) -> str:
    problem = extensions.problem(device.type, device.index)
    return fracconv.backend(device) + (f": {problem}" if problem else "")


def describe() -> dict[str, str]:
    lines = {
        "fracconv": f"{fracconv.__version__} ({extensions.FOLDER})",
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "cpu": _status(torch.device("cpu")),
    }
    if cpu := extensions.load("cpu").module:
        available = ", ".join(cpu.instruction_sets())
        lines["instruction set"] = f"{cpu.instruction_set()} (this processor runs {available})"
        lines["compiler"] = cpu.compiler
    cuda = extensions.load("cuda")
    if cuda.module is None:
        lines["cuda module"] = str(cuda.problem)
    else:
        major, minor = divmod(cuda.module.toolkit // 10, 100)
        lines["cuda module"] = f"CUDA {major}.{minor}, for {cuda.module.architectures}"
    for index in range(torch.cuda.device_count()):
        name = torch.cuda.get_device_name(index)
        lines[f"cuda:{index}"] = f"{_status(torch.device('cuda', index))} ({name})"
    if not torch.cuda.device_count():
        lines["cuda"] = "torch sees no GPU"
    return lines


if __name__ == "__main__":
    for label, text in describe().items():
        print(f"{label:<16} {text}")
