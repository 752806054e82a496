"""The stages, in the order in which they run."""

import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass

from tools.gpu_check import zoo
from tools.gpu_check.runner import Step

PYTHON = [sys.executable, "-u", "-m"]
FOR_TESTS = ("pytest", "hypothesis", "torchvision")
FOR_BENCHMARKS = ("torchvision", "matplotlib", "rich")
FOR_ZOO = (*FOR_BENCHMARKS, "cv2", "lxml", "psutil", "safetensors", "timm", "typer")
# With these a newer GPU runs the code that older ones run.
NO_CLUSTERS, MMA = {"FRACCONV_CLUSTERS": "0"}, {"FRACCONV_CONV_ROUTE": "mma"}
# A kernel that fails its self-check must fail the step, and not be replaced by a slower route.
NO_STEPPING_ASIDE = {"PYTHONWARNINGS": "error:fracconv:RuntimeWarning"}
DEPTHWISE = ["tests/conv", "-k", "depthwise"]
DENSE = ["tests/conv", "tests/test_self_checks.py", "-k", "not depthwise"]


@dataclass
class Stages:
    """Each public method is a stage."""

    capability: tuple[int, int]
    rehearse: bool = False
    data: str | None = None

    def simam(self) -> list[Step]:
        steps = [*self._checks("tests/simam"), self._benchmark("simam")]
        if self.capability >= (9, 0):
            steps.append(self._tests("tests-no-clusters", ["tests/simam"], NO_CLUSTERS))
            steps.append(self._benchmark("simam", "-no-clusters", NO_CLUSTERS))
        return steps

    def assign(self) -> list[Step]:
        return [
            *self._checks("tests/assign"),
            self._benchmark("assign", peer="yolox"),
            self._benchmark("task-aligned", peer="ultralytics"),
        ]

    def depthwise(self) -> list[Step]:
        return [*self._checks(*DEPTHWISE), self._benchmark("depthwise")]

    def zoo(self) -> list[Step]:
        return [self._zoo(name, OMP_NUM_THREADS="2") for name in zoo.CHECKS if name != "speed"]

    def zoo_speed(self) -> list[Step]:
        return [self._zoo("speed")]

    def dense(self) -> list[Step]:
        steps = self._checks(*DENSE)
        if self.capability[0] == 9:
            steps.append(
                self._tests(
                    "tests-mma", ["tests/conv/test_values.py", "tests/conv/test_gradients.py"], MMA
                )
            )
        return steps

    def dense_speed(self) -> list[Step]:
        forced = [self._benchmark("conv", "-mma", MMA)] if self.capability[0] == 9 else []
        return [self._benchmark("conv"), *forced]

    def library(self) -> list[Step]:
        """Streams, graphs, torch.compile, large tensors and bad arguments."""
        ignored = [
            f"--ignore=tests/{op}" for op in ("simam", "assign", "conv", "test_self_checks.py")
        ]
        return [self._tests("tests", ["tests", *ignored])]

    def _zoo(self, name: str, **environment: str) -> Step:
        options = ["--out={folder}", *["--rehearse"] * self.rehearse]
        options += [f"--data={self.data}"] if self.data else []
        command = [*PYTHON, zoo.__name__, name, *options]
        return Step(name, command, FOR_ZOO, NO_STEPPING_ASIDE | environment)

    def _pytest(self, selection: list[str]) -> list[str]:
        backend = ["--backends=emulated", "--first=2"] if self.rehearse else ["--backends=cuda"]
        return [*PYTHON, "pytest", "-q", "--tb=short", "-pno:cacheprovider", *backend, *selection]

    def _tests(self, name: str, selection: list[str], forced: dict[str, str] | None = None) -> Step:
        workers = min((os.cpu_count() or 1) // 4, 4) if importlib.util.find_spec("xdist") else 0
        spread = ["-n", str(workers), "--dist=loadgroup"] if workers > 1 else []
        environment = {"OMP_NUM_THREADS": "2"} | (forced or {})
        return Step(name, [*self._pytest(selection), *spread], FOR_TESTS, environment)

    def _checks(self, *selection: str) -> list[Step]:
        """The tests, and the small ones among them under compute-sanitizer."""
        program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        sanitizer = [program, "--error-exitcode=1", "--kernel-name=kns=fracconv"]

        def sanitized(tool: str, *options: str, **environment: str) -> Step:
            command = [] if self.rehearse else [*sanitizer, f"--tool={tool}"]
            command += self._pytest([*selection, "-m", "small", *options])
            return Step(tool, command, FOR_TESTS, {"OMP_NUM_THREADS": "2"} | environment)

        return [
            self._tests("tests", list(selection)),
            # Without torch's cache each tensor is an allocation of its own, so overruns show.
            sanitized("memcheck", PYTORCH_NO_CUDA_MEMORY_CACHING="1"),
            # Some of cuDNN's own kernels crash under racecheck, with or without this library.
            sanitized("racecheck", "--no-cudnn"),
        ]

    def _benchmark(
        self, suite: str, tag: str = "", forced: dict[str, str] | None = None, peer: str = ""
    ) -> Step:
        device = ["--device=cpu", "--quick"] if self.rehearse else ["--device=cuda"]
        command = [*PYTHON, "benchmarks", suite, "--out={folder}", *device]
        environment, peers = NO_STEPPING_ASIDE | (forced or {}), [peer] if peer else []
        return Step(f"time-{suite}{tag}", command, FOR_BENCHMARKS, environment, True, peers)


NAMES = [
    name.replace("_", "-")
    for name, member in vars(Stages).items()
    if callable(member) and not name.startswith("_")
]
