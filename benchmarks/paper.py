"""python -m benchmarks paper NAME DATA [--seeds 3] [flags of `fracconv-detect train`]

Trains a paper's baseline, each of its parts alone and all together, and scores the last weights.
"""

import argparse
import csv
import json
import os
import queue
import re
import shlex
import statistics
import subprocess
import sys
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import records
from benchmarks.tables import RESULTS, ROOT
from detectors.data.sources import open_dataset
from detectors.data.splits import for_training
from detectors.errors import UserError
from detectors.support.console import print_table, say
from detectors.support.files import write_file
from detectors.support.hardware import pick_device


class Row(NamedTuple):
    flags: list[str]
    reported: str = ""  # The paper's AP50 in percent, or its gain, on the paper's own data.


class Part(NamedTuple):
    off: str  # Options, with spaces between them.
    gain: str = ""  # In the paper.
    on: str = ""  # Only where the model's defaults leave it off.


def _ablation(baseline: str, together: str, everywhere: str = "", **parts: Part) -> dict[str, Row]:
    def flags(*kept: str) -> list[str]:
        options = [part.on if name in kept else part.off for name, part in parts.items()]
        return [f"--set={option}" for option in " ".join([*options, everywhere]).split()]

    alone = {name: Row(flags(name), part.gain) for name, part in parts.items()}
    return {"baseline": Row(flags(), baseline), **alone, "all": Row(flags(*parts), together)}


def _saf_yolox() -> dict[str, Row]:
    """Our default recipe leaves out the paper's assignment, and adds learned fields."""
    rows = _ablation(
        "88.6",
        "93.21",
        everywhere="learn_fields=False",
        enhancement=Part("enhance=False", "+0.61"),
        head=Part("fields=None", "+2.77"),
        assignment=Part("prefilter=None m=10", "+2.81", on="prefilter=1/3 m='dynamic'"),
    )
    return rows | {"default": Row([])}


PAPERS = {
    **{f"saf-yolox-{size}": _saf_yolox() for size in ("nano", "tiny", "s")},
    "ms-yolov3": _ablation(
        "72.34",
        "+7.9",
        scale=Part("scales=3"),
        bilinear=Part("upsample='nearest'"),
        dca=Part("fusion='concat'"),
        giou=Part("box_loss='mse'"),
    ),
    "yolov3-spp-simam": _ablation(
        "85.8",
        "90.10",
        simam=Part("simam=None", "+2.7"),
        dilation=Part("dilate=None", "+1.0"),
        anchors=Part("generations=0", "+0.5"),
    ),
    "attention-faster-rcnn": _ablation(
        "",
        "+4.96",
        attention=Part("gc_stages=[]"),
        pyramid=Part("neck='fpn'"),
        loss=Part("loc_loss='smooth_l1'"),
    ),
    # Its fusion joins two of Swin's stages, so it has no row alone.
    "st-faster-rcnn": {
        "baseline": Row(["--set=backbone='vgg16'"], "91.68"),
        "swin": Row(["--set=fuse=False"], "94.44"),
        "all": Row([], "96.18"),
    },
}


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks paper",
        description="Train a paper's baseline, each part alone and all together. Other flags, such "
        "as --epochs, --minutes, --image-size, --weights, --recipe and --set, go to every run. "
        "Repeat the command to carry on where it was stopped.",
        allow_abbrev=False,
    )
    parser.add_argument("name", choices=list(PAPERS))
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--split", choices=("val", "test"), help="default: test, if there is one")
    parser.add_argument("--only", help="these of the paper's rows, such as baseline,all")
    parser.add_argument(
        "--row",
        action="append",
        default=[],
        metavar="'LABEL: [ROW] FLAGS'",
        help="one more row: the baseline, or another ROW, with these flags",
    )
    parser.add_argument("--device", help="default: every GPU, or else the CPU")
    parser.add_argument("--jobs", type=int, help="runs at once; default: one to a GPU or core")
    parser.add_argument("--threads", type=int, help="of each run; default: its share of the cores")
    parser.add_argument("--out", type=Path, default=Path("results/paper"))
    parser.add_argument("--keep", metavar="NAME", help="also save benchmarks/results/NAME.json")
    arguments, flags = parser.parse_known_args(words)
    for name in ("seeds", "jobs", "threads"):
        if (count := getattr(arguments, name)) is not None and count < 1:
            parser.error(f"--{name} must be at least 1, got {count}")
    if any(flag.partition("=")[0] == "--seed" for flag in flags):
        parser.error("the seeds count from 0; --seeds says how many")

    paper = PAPERS[arguments.name]
    labels = arguments.only.split(",") if arguments.only else list(paper)
    if unknown := set(labels) - paper.keys():
        parser.error(f"there is no row {min(unknown)!r}; there are {', '.join(paper)}")
    arguments.flags, arguments.rows = flags, {label: paper[label] for label in labels}
    for text in arguments.row:
        label, _, rest = text.partition(":")
        if not (own := shlex.split(rest)) or label in arguments.rows:
            parser.error(f"--row takes a new label, a colon and flags; got {text!r}")
        base = own.pop(0) if own[0] in paper else "baseline"
        arguments.rows[label] = Row(paper[base].flags + own)
    return arguments


def _detect(words: Sequence[str], log: Path, threads: int) -> tuple[str, float]:
    """Runs a command of the zoo. Returns its output and its seconds of CPU time."""
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": paths}
    command = [sys.executable, "-m", "detectors", *words]
    with (
        log.open("a") as messages,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=messages, env=environment) as run,
    ):
        assert run.stdout
        output = run.stdout.read().decode()
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        last_line = log.read_text("utf-8").strip().rpartition("\n")[2]
        raise UserError(f"{log} ends: {last_line}")
    return output, usage.ru_utime + usage.ru_stime


def train_and_score(
    data: str, flags: Sequence[str], folder: Path, split: str, device: str, threads: int
) -> dict[str, Any]:
    """Does whatever `folder` does not hold yet."""
    folder.mkdir(parents=True, exist_ok=True)
    log, saved = folder / "log.txt", folder / "scores.json"
    scores: dict[str, Any] = json.loads(saved.read_text("utf-8")) if saved.exists() else {}
    if not scores:
        resumed, commit = (folder / "resume.pt").exists(), records.commit()
        place = [f"--out={folder}", f"--device={device}", f"--workers={threads - 1}"]
        _, cpu_seconds = _detect(["train", data, "--resume", *place, *flags], log, threads)
        *_, last = csv.DictReader((folder / "metrics.csv").read_text("utf-8").splitlines())
        scores = {
            "val": {key: float(last[key]) for key in ("ap", "ap50")},
            "epochs": int(last["epoch"]),
            "seconds": float(last["seconds"]),
            "cpu_seconds": None if resumed else cpu_seconds,
            "commit": commit,
        }
    if split not in scores:
        weights = str(folder / "last.safetensors")
        words = ["eval", weights, data, f"--split={split}", f"--device={device}", "--json"]
        found = json.loads(_detect(words, log, threads)[0])
        scores[split] = {key: found[key] for key in ("ap", "ap50")}
    write_file(saved, json.dumps(scores).encode())
    return scores


def summary(label: str, row: Row, runs: Sequence[dict[str, Any]], split: str) -> dict[str, Any]:
    """The spread is the sample standard deviation, which one seed does not have."""
    figures = {}
    for key in ("ap", "ap50"):
        values = [run[split][key] for run in runs]
        spread = statistics.stdev(values) if len(values) > 1 else None
        figures[key] = {"mean": statistics.fmean(values), "spread": spread}
    return {"label": label, **row._asdict(), **figures, "runs": runs}


def _print(rows: Sequence[dict[str, Any]], split: str) -> None:
    def cells(row: dict[str, Any]) -> list[object]:
        scores = [
            f"{one['mean']:.3f}" + ("" if one["spread"] is None else f" +- {one['spread']:.3f}")
            for one in (row["ap"], row["ap50"])
        ]
        seconds = statistics.fmean(run["seconds"] for run in row["runs"])
        return [row["label"], len(row["runs"]), *scores, f"{seconds:.0f}", row["reported"]]

    header = ("", "seeds", f"{split} AP", "AP50", "seconds", "the paper's AP50, %, on its data")
    print_table(header, map(cells, rows))


def _slots(arguments: argparse.Namespace, runs: int) -> tuple[list[str], int]:
    """A device for each of the runs that go on at once, and the threads of each."""
    cores, devices = len(os.sched_getaffinity(0)), [str(pick_device(arguments.device))]
    if devices == ["cuda"]:
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    room = max(cores // (arguments.threads or 1), 1) if devices == ["cpu"] else len(devices)
    jobs = min(arguments.jobs or room, runs)
    threads = arguments.threads or min(max(cores // jobs, 1), 16)
    return (devices * jobs)[:jobs], threads


def run_table(arguments: argparse.Namespace) -> None:
    dataset = for_training(open_dataset(arguments.data))
    split = arguments.split or ("test" if "test" in dataset.splits else "val")
    dataset.split(split)  # Fails now, not after the training.
    runs = [(label, seed) for seed in range(arguments.seeds) for label in arguments.rows]
    devices, threads = _slots(arguments, len(runs))
    torch.set_num_threads(threads)
    about = records.about(torch.device(devices[0]), list(range(arguments.seeds)))
    fingerprint = dataset.fingerprint(), [one.digest for one in dataset.splits.get("test", [])]
    free = queue.SimpleQueue[str]()
    for device in devices:
        free.put(device)

    def work(label: str, seed: int) -> dict[str, Any]:
        flags = [f"--model={arguments.name}", *arguments.flags, *arguments.rows[label].flags]
        # Other flags or data get another folder, so a table never takes a run for what it is not.
        timed = any(flag.startswith("--minutes") for flag in flags)
        identity = json.dumps([flags, fingerprint, timed and about["hardware"]])
        name = re.sub(r"\W+", "-", f"{label}-{seed}-{zlib.crc32(identity.encode()):08x}")
        folder, device = arguments.out / arguments.name / name, free.get()
        try:
            flags.append(f"--seed={seed}")
            scores = train_and_score(arguments.data, flags, folder, split, device, threads)
        finally:
            free.put(device)
        return {"seed": seed, **scores}

    say(f"{len(runs)} runs in {arguments.out}, {len(devices)} at a time, of {threads} threads.")
    done: dict[str, list[dict[str, Any]]] = {label: [] for label in arguments.rows}
    pool = ThreadPoolExecutor(len(devices))
    try:
        for future in as_completed(futures := {pool.submit(work, *run): run for run in runs}):
            label, seed = futures[future]
            try:
                done[label].append(scores := future.result())
                say(f"{label}, seed {seed}: {split} AP {scores[split]['ap']:.3f}")
            except UserError as error:
                say(f"{label}, seed {seed} failed. {error}")
    finally:
        pool.shutdown(cancel_futures=True)
    rows = [
        summary(label, arguments.rows[label], sorted(own, key=lambda run: run["seed"]), split)
        for label, own in done.items()
        if own
    ]
    _print(rows, split)
    if failures := len(runs) - sum(map(len, done.values())):
        raise UserError(f"{failures} of the {len(runs)} runs failed; see above")
    record = {"about": about, "split": split, "rows": rows}
    records.save(arguments.out / f"{arguments.name}.json", record)
    if arguments.keep:
        records.save(RESULTS / f"{arguments.keep}.json", record)


def main(words: Sequence[str]) -> None:
    try:
        run_table(parse_arguments(words))
    except UserError as error:
        sys.exit(f"error: {error}")
