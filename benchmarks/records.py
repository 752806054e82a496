"""Saves measurements as JSON, together with what is needed to repeat them."""

import json
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.tables import RESULTS, ROOT
from fracconv import backend, extensions

PACKAGES = ("torchvision", "pixeltable-yolox", "dcls", "ultralytics")


def hardware(device: torch.device) -> dict[str, str]:
    facts = {"torch": str(torch.__version__), "backend": backend(device)}
    if device.type == "cuda":
        return {
            "device": torch.cuda.get_device_name(device),
            **facts,
            "cudnn": str(torch.backends.cudnn.version()),
        }
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    facts = {
        "device": names[0] if names else platform.machine(),
        "threads": str(torch.get_num_threads()),
        **facts,
    }
    module = extensions.load("cpu").module
    return {**facts, "instruction set": module.instruction_set()} if module else facts


def commit() -> str:
    def git(*arguments: str) -> str:
        return subprocess.check_output(
            ["git", *arguments], cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()

    try:
        changed = git("status", "--porcelain", "csrc", "fracconv", "detectors")
        return git("rev-parse", "--short", "HEAD") + (" with changes" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def about(device: torch.device, seed: object, command: str | None = None) -> dict[str, Any]:
    """`command` is how to repeat the measurement, if that is not this process's command line."""
    installed = {found.name.lower(): found.version for found in metadata.distributions()}
    words = [os.path.basename(word) if os.path.isabs(word) else word for word in sys.orig_argv[1:]]
    return {
        "command": command or shlex.join(["python", *words]),
        "seed": seed,
        "commit": commit(),
        "hardware": hardware(device),
        "versions": {"python": platform.python_version()}
        | {name: installed[name] for name in PACKAGES if name in installed},
    }


def save(path: Path, record: Mapping[str, Any]) -> None:
    """A line for each item of a list or table, and five digits for each number."""
    rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.5g}"))

    def in_lines(value: object) -> str:
        if isinstance(value, list):
            return "[" + ",".join(f"\n  {json.dumps(item)}" for item in value) + "\n ]"
        if isinstance(value, dict):
            items = (f"\n  {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
            return "{" + ",".join(items) + "\n }"
        return json.dumps(value)

    parts = (f" {json.dumps(key)}: {in_lines(value)}" for key, value in rounded.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    # A run that is stopped while it saves keeps what it had.
    draft = path.with_name(f"{path.name}.part")
    draft.write_text("{\n" + ",\n".join(parts) + "\n}\n", encoding="utf-8")
    draft.replace(path)


def keep(
    name: str,
    figures: Mapping[str, Any],
    *,
    seed: object,
    command: str | None = None,
    device: str = "cpu",
) -> Path:
    """Writes benchmarks/results/NAME.json, for the docs' tables to read."""
    path = RESULTS / f"{name}.json"
    save(path, {"about": about(torch.device(device), seed, command), **figures})
    return path
