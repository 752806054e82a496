"""python -m benchmarks.cores DATA: how the zoo's training speeds up with more cores. Linux only.

Separate one-core runs, one on each core at once, show the most that the machine allows.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks import records
from detectors.data.sources import open_dataset
from detectors.support import hardware
from detectors.training.settings import Settings
from detectors.training.start import starting_model
from detectors.training.team import Team
from detectors.training.trainer import Trainer

BATCH, SIDE, STEPS_IN_A_TURN = 8, 320, 4
# These are passed over. A run's first batches decode many pictures, which later ones find cached.
_CACHING_BATCHES = 120


@contextlib.contextmanager
def training(data: Path, model: str) -> Iterator[Iterator[None]]:
    """Each item is one step as `train` takes it, the loading of its batch included."""
    hardware.reuse_freed_memory()
    device, dataset = torch.device("cpu"), open_dataset(data)
    settings = Settings(model, SIDE, epochs=1, batch_size=BATCH, lr=1e-3, seed=0)
    network, workers = starting_model(settings, dataset, None), hardware.default_workers(device)
    trainer = Trainer(network, dataset, settings, Team(device), workers, time.monotonic())
    with trainer.batches.stream(0, lambda _: True) as batches:

        def steps() -> Iterator[None]:
            for step, batch in enumerate(itertools.islice(batches, _CACHING_BATCHES, None)):
                trainer.stepper.add_gradients(batch, step, progress=0.5)
                trainer.stepper.update(trainer.lr, step)
                yield

        yield steps()


def _serve(data: Path, model: str, cores: Sequence[int], orders: Connection) -> None:
    """Answers each order with a turn's images per second."""
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    with training(data, model) as steps:
        while orders.recv():
            began = time.perf_counter()
            for _ in range(STEPS_IN_A_TURN):
                next(steps)
            orders.send(STEPS_IN_A_TURN * BATCH / (time.perf_counter() - began))


def measure(data: Path, model: str, cores: Sequence[int], turns: int) -> dict[str, list[float]]:
    """The images per second of each turn. A first one warms up, and is left out."""
    context, runs = multiprocessing.get_context("spawn"), []
    for own in [cores, *([core] for core in cores)]:
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(data, model, own, theirs)).start()
        theirs.close()
        runs.append(ours)

    def together(some: Sequence[Connection]) -> float:
        for run in some:
            run.send(True)
        return sum(float(run.recv()) for run in some)

    teams = {"separate runs": runs[1:], "one core": runs[1:2], "all cores": runs[:1]}
    rates = [[together(team) for team in teams.values()] for _ in range(1 + turns)]
    for run in runs:
        run.send(False)
    return {name: [turn[index] for turn in rates[1:]] for index, name in enumerate(teams)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="saf-yolox-tiny")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--keep", action="store_true", help="save it under benchmarks/results")
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if not 2 <= arguments.cores <= len(cores) or arguments.turns < 1:
        parser.error(f"--cores must be from 2 to {len(cores)}, and --turns at least 1")
    turns = measure(arguments.data, arguments.model, cores[: arguments.cores], arguments.turns)
    medians = {name: statistics.median(rates) for name, rates in turns.items()}
    for name, rate in medians.items():
        print(f"{name:14} {rate:6.1f} images/s  {rate / medians['one core']:.2f}x")
    if arguments.keep:
        setup = {"model": arguments.model, "cores": arguments.cores, "batch": BATCH, "side": SIDE}
        figures = {"setup": setup, "images_per_second": medians, "turns": turns}
        records.keep("cores", figures, seed=0)


if __name__ == "__main__":
    main()
