"""`make install-check`: installs the committed tree by every route, each in a new environment."""

import argparse
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tools.native import ROOT
from tools.toolchain import Missing

UV = [sys.executable, "-m", "uv"]
PROBE = Path(__file__).with_name("install_probe.py")
# Stands in for the GPU and for the runtime's answer, so that it needs neither.
WRONG_GPU = """
import torch
from fracconv import extensions
torch.cuda.is_available, torch.cuda.get_device_capability = lambda: True, lambda _: (8, 6)
extensions.load("cuda").module.device_error = lambda _: "no kernel image is available"
print(extensions.problem("cuda", 0))
"""


class Failed(Exception):
    pass


def run(
    *command: object, cwd: Path, fails: bool = False, **variables: str
) -> subprocess.CompletedProcess[str]:
    # One architecture builds several times faster, and takes the same route.
    environment = {"TORCH_CUDA_ARCH_LIST": "9.0"} | os.environ | {"PYTHONPATH": ""} | variables
    words = [str(word) for word in command]
    result = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    if bool(result.returncode) != fails:
        raise Failed(f"{shlex.join(words)}\n{(result.stdout + result.stderr)[-3000:]}")
    return result


def expect(text: str, *parts: str) -> None:
    if wrong := [part for part in parts if text.count(part) != 1]:
        raise Failed(f"expected {wrong} once, in: {text}")


class Environment:
    """Starts with torch, as a user's does. uv links it from its cache, which takes seconds."""

    def __init__(self, folder: Path, torch: str = "torch", python: str = sys.executable) -> None:
        self.folder, self.python = folder, folder / "venv/bin/python"
        folder.mkdir()
        self.run(*UV, "venv", "--seed", "--python", python, "venv")
        self.uv_install(*shlex.split(torch))

    def run(self, *command: object, **options: object) -> subprocess.CompletedProcess[str]:
        return run(*command, cwd=self.folder, **options)  # type: ignore[arg-type]

    def uv_install(self, *arguments: object, **variables: str) -> None:
        self.run(*UV, "pip", "install", "--python", self.python, *arguments, **variables)

    def pip_install(self, what: object, **variables: str) -> str:
        result = self.run(self.python, "-m", "pip", "install", "--verbose", what, **variables)
        return result.stdout + result.stderr

    def clone(self) -> Path:
        self.run("git", "clone", ROOT, "clone")
        return self.folder / "clone"

    def module(self, name: str) -> Path | None:
        return next(self.folder.glob(f"venv/lib/*/site-packages/fracconv/{name}.*so"), None)

    def probe(self, backend: str, *warning: str, cuda: bool | None = None) -> str:
        result = self.run(self.python, "-W", "always", "-c", PROBE.read_text("utf-8"))
        expect(result.stdout, backend)
        expect(result.stderr, *warning)
        if not warning and "fracconv" in result.stderr:
            raise Failed(f"an unexpected warning: {result.stderr}")
        if cuda is not None and cuda != bool(self.module("_cuda")):
            raise Failed(f"the CUDA module is {'missing' if cuda else 'there'}")
        return result.stdout.strip()


class Routes:
    """Each public method is a route, and returns what it found."""

    def __init__(self, scratch: Path, cpu_torch: str | None) -> None:
        self.scratch, self.cpu_torch = scratch, cpu_torch
        self.has_nvcc = sys.platform == "linux"  # If only from NVIDIA's wheels.

    def pip(self, folder: Path) -> str:
        home = Environment(folder)
        home.pip_install(f"{home.clone()}[detectors]")
        command = "train demo --model saf-yolox-nano --image-size 96 --epochs 1 --out run"
        home.run(folder / "venv/bin/fracconv-detect", *command.split())
        expect(" ".join(os.listdir(folder / "run")), "best.safetensors")
        return f"{home.probe('native', cuda=self.has_nvcc)}; the zoo trains"

    def uv(self, folder: Path) -> str:
        home = Environment(folder)
        home.uv_install(home.clone())
        refusal = home.run(folder / "venv/bin/fracconv-detect", "models", fails=True)
        expect(refusal.stderr, 'pip install ".[detectors]"')
        return f"{home.probe('native', cuda=self.has_nvcc)}; the command asks for the extra"

    def git(self, folder: Path) -> str:
        home = Environment(folder)
        home.pip_install(f"git+{ROOT.as_uri()}")
        return home.probe("native", cuda=self.has_nvcc)

    def wheel_from_sdist(self, folder: Path) -> str:
        return self._with_wheel(folder).probe("native", cuda=self.has_nvcc)

    def wheel_under_oldest_torch(self, folder: Path) -> str:
        return self._with_wheel(folder, "torch==2.10.*").probe("native")

    def wheel_under_cpu_torch(self, folder: Path) -> str:
        if self.cpu_torch is None:
            raise Missing("--cpu-torch was not given")
        home = self._with_wheel(folder, self.cpu_torch)
        expect(
            home.run(home.python, "-c", "import torch; print(torch.version.cuda)").stdout, "None"
        )
        return home.probe("native")

    def no_toolkit(self, folder: Path) -> str:
        if not self.has_nvcc:
            raise Missing("NVIDIA's wheels are used on Linux only")
        home = Environment(folder)
        log = home.pip_install(home.clone(), **_without_toolkit(folder / "programs"))
        if not re.search(r"building for .* with \S+/nvidia/cu\d+/bin/nvcc", log):
            raise Failed(f"the wheels' nvcc was not used: {re.findall('fracconv: .*', log)}")
        home.run(home.python, "-c", "import torch, fracconv._cuda")
        return f"{home.probe('native', cuda=True)}; NVIDIA's wheels built the CUDA module"

    def unusable_architectures(self, folder: Path) -> str:
        home = Environment(folder)
        home.uv_install(home.clone(), TORCH_CUDA_ARCH_LIST="7.0")
        return home.probe("native", cuda=False)

    def clang(self, folder: Path) -> str:
        return self._cpu_only(Environment(folder), CXX=_program("clang++"))

    def oldest_python(self, folder: Path) -> str:
        return self._cpu_only(Environment(folder, python=_program("python3.10")))

    def no_compiler(self, folder: Path) -> str:
        home = Environment(folder)
        home.uv_install(home.clone(), CXX="no-such-compiler")
        return home.probe("reference", "not built; install a C++ compiler", cuda=False)

    def broken_module(self, folder: Path) -> str:
        home = self._with_wheel(folder)
        module = home.module("_cpu")
        assert module
        module.unlink()  # It is a link into uv's cache.
        module.write_text("not a library")
        return home.probe("reference", "will not load", "reinstall fracconv")

    def wrong_gpu(self, folder: Path) -> str:
        if not self.has_nvcc:
            raise Missing("no nvcc found")
        home = self._with_wheel(folder)
        message = home.run(home.python, "-c", WRONG_GPU).stdout
        expect(message, "built for sm_", "cannot run on this GPU", "TORCH_CUDA_ARCH_LIST=8.6")
        return "names the cause and the cure, for a simulated GPU"

    def _cpu_only(self, home: Environment, **variables: str) -> str:
        home.uv_install(home.clone(), FRACCONV_BUILD_CUDA="0", **variables)
        return home.probe("native", cuda=False)

    def _with_wheel(self, folder: Path, torch: str = "torch") -> Environment:
        home = Environment(folder, torch)
        home.uv_install("--no-deps", self._wheel)
        return home

    @functools.cached_property
    def _wheel(self) -> Path:
        """uv builds the sdist, and the wheel from that."""
        run("git", "clone", ROOT, "source", cwd=self.scratch)
        source = self.scratch / "source"
        run(*UV, "build", "--python", sys.executable, cwd=source)
        with tarfile.open(next(source.glob("dist/*.tar.gz"))) as sdist:
            packed = {name.partition("/")[2] for name in sdist.getnames()}
        if missing := set(run("git", "ls-files", "csrc", cwd=source).stdout.split()) - packed:
            raise Failed(f"the sdist lacks {sorted(missing)}")
        return next(source.glob("dist/*.whl"))


def _without_toolkit(folder: Path) -> dict[str, str]:
    """Variables under which every program on the path is found, except nvcc."""
    path = os.get_exec_path()
    for place, entry in enumerate(path):
        if shutil.which("nvcc", path=entry):
            (copy := folder / str(place)).mkdir(parents=True)
            for program in Path(entry).absolute().iterdir():
                if program.name != "nvcc":
                    (copy / program.name).symlink_to(program)
            path[place] = str(copy)
    return {"PATH": os.pathsep.join(path), "CUDA_HOME": str(folder)}


def _program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise Missing(f"{name} is not on the path")


def main() -> None:
    names = [name for name in vars(Routes) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--cpu-torch", help="what `uv pip install` takes for a CPU-only torch")
    arguments = parser.parse_args()
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        routes = Routes(Path(scratch), arguments.cpu_torch)
        for name in arguments.only:
            route: Callable[[Path], str] = getattr(routes, name)
            began = time.monotonic()
            try:
                outcome = f"ok: {route(Path(scratch, name))}"
            except Missing as reason:
                outcome = f"NOT TRIED: {reason}"
            except Failed as failure:
                outcome, failures = f"FAILED: {failure}", failures + 1
            print(f"{name:<25} {time.monotonic() - began:4.0f} s  {outcome}", flush=True)
            shutil.rmtree(Path(scratch, name), ignore_errors=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
