"""Runs a stage's steps within its time, and keeps the report and the archive up to date."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import tarfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tools.gpu_check import targets
from tools.native import ROOT

# The share of a stage's time that its untimed steps may take, if timed ones follow.
UNTIMED_SHARE = 0.45
PASSED = "passed"


@dataclass
class Step:
    name: str
    command: Sequence[str]  # {folder} stands for a folder of the step's own, which is archived.
    needs: Sequence[str] = ()  # Python modules.
    environment: Mapping[str, str] = field(default_factory=dict)
    timed: bool = False  # It must have the GPU to itself.
    peers: Sequence[str] = ()  # Modules without which it compares less.


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    note: str
    log: str


def _absent(modules: Sequence[str]) -> list[str]:
    return [name for name in modules if importlib.util.find_spec(name) is None]


class Runner:
    def __init__(
        self, folder: Path, archive: Path, environment: Mapping[str, str], title: str = ""
    ) -> None:
        self.title = title
        self.folder, self.archive, self.environment = folder, archive, dict(environment)
        self.outcomes: list[Outcome] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        self.saving = threading.Lock()

    def run_stage(
        self, stage: str, steps: Sequence[Step], seconds: float, at_once: int = 1
    ) -> None:
        """Untimed steps run side by side. Timed ones follow, and share the time that is left."""
        deadline = time.monotonic() + seconds
        timed = [step for step in steps if step.timed]
        untimed = [step for step in steps if not step.timed]
        first_deadline = time.monotonic() + UNTIMED_SHARE * seconds if timed else deadline
        with ThreadPoolExecutor(at_once) as pool:
            try:
                list(pool.map(lambda step: self._run(stage, step, first_deadline), untimed))
                for place, step in enumerate(timed):
                    share = (deadline - time.monotonic()) / (len(timed) - place)
                    # Half as much again, since most steps leave some of their share.
                    self._run(stage, step, min(time.monotonic() + 1.5 * share, deadline))
            except KeyboardInterrupt:  # The steps have sessions of their own, and did not get it.
                pool.shutdown(wait=False, cancel_futures=True)
                for process in self.processes:
                    _stop(process)
                raise

    def _run(self, stage: str, step: Step, deadline: float) -> None:
        began, folder = time.monotonic(), self.folder / stage / step.name
        folder.mkdir(parents=True)
        (log := folder / "log.txt").touch()
        lacking = _absent(step.needs)
        lacking += [] if shutil.which(step.command[0]) else [Path(step.command[0]).name]
        if lacking:
            verdict = f"NOT RUN: needs {', '.join(lacking)}"
        else:
            verdict = self._verdict(step, log, deadline)
        peers = _absent(step.peers)
        outcome = Outcome(
            f"{stage}/{step.name}",
            verdict,
            time.monotonic() - began,
            f"not compared with {', '.join(peers)}: not installed" if peers else "",
            log.read_text("utf-8", "replace"),
        )
        print(f"{outcome.name}: {verdict} ({outcome.seconds:.0f} s) {outcome.note}", flush=True)
        with self.saving:
            self.outcomes.append(outcome)
            self._save()

    def _verdict(self, step: Step, log: Path, deadline: float) -> str:
        if time.monotonic() >= deadline:
            return "NOT RUN: out of time"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [word.replace("{folder}", str(log.parent)) for word in step.command],
                cwd=ROOT,
                env=self.environment | dict(step.environment),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.processes.append(process)
        try:
            code = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            _stop(process)
            return "STOPPED: out of time"
        return f"FAILED with exit code {code}" if code else PASSED

    def report(self) -> str:
        lines = [
            f"# {self.title}",
            "",
            "| Step | Result | Seconds | Note |",
            "| --- | --- | --- | --- |",
        ]
        for name, verdict, seconds, note, _ in self.outcomes:
            lines.append(f"| {name} | {verdict} | {seconds:.0f} | {note} |")
        finished = [self.folder / outcome.name for outcome in self.outcomes]
        return "\n".join([*lines, "", *targets.table(finished)])

    def _save(self) -> None:
        lines = [self.report()]
        for step in self.outcomes:
            if step.log and (step.verdict != PASSED or step.name.endswith("versions")):
                lines += ["", f"## {step.name}", "", "```", *step.log.splitlines()[-60:], "```"]
        (self.folder / "report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
        draft = self.archive.with_name(f"{self.archive.name}.part")
        with tarfile.open(draft, "w:gz", compresslevel=1) as archive:
            for name in ("report.md", *(step.name for step in self.outcomes)):
                archive.add(self.folder / name, f"gpu-check/{name}")
        draft.replace(self.archive)


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
