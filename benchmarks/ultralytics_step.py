"""python -m benchmarks.ultralytics_step MODEL: a YOLO's step with our assigner and its own."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from benchmarks import harness, records, report
from benchmarks.harness import OURS, Case, Contender, Results
from benchmarks.offline import import_ultralytics
from benchmarks.task_aligned import PEER

MODELS = ("yolo11n", "yolo26n")
# Images, their side, boxes in each, classes.
SCENES = {"ordinary": (4, 640, 30, 80), "crowded": (2, 1024, 1000, 15)}


def make_network(name: str, classes: int) -> Any:
    """Untrained, and ready to give a loss."""
    import_ultralytics()
    from ultralytics.cfg import get_cfg
    from ultralytics.nn import tasks

    torch.manual_seed(0)
    kind = tasks.OBBModel if "obb" in name else tasks.DetectionModel
    network = kind(f"{name}.yaml", nc=classes, verbose=False)
    network.args = get_cfg()
    return network.train()


def make_batch(
    images: int, side: int, boxes: int, classes: int, rotated: bool = False
) -> dict[str, Tensor]:
    """Noise, with boxes of 12 to 144 pixels, as Ultralytics' data loader would give them."""
    count = images * boxes
    shapes = [torch.rand(count, 2), 12 * 12 ** torch.rand(count, 2) / side]
    return {
        "img": torch.rand(images, 3, side, side),
        "batch_idx": torch.arange(images).repeat_interleave(boxes).float(),
        "cls": torch.randint(classes, (count, 1)).float(),
        "bboxes": torch.cat([*shapes, torch.rand(count, int(rotated))], 1),
    }


def _step(network: Any, criterion: Any, batch: dict[str, Tensor]) -> Results:
    losses = criterion(network(batch["img"]), batch)[0]
    losses.sum().backward()
    network.zero_grad()
    return [losses.detach()]


def cases(name: str, device: torch.device) -> Iterator[Case]:
    for kind, (images, side, boxes, classes) in SCENES.items():
        network = make_network(name, classes).to(device)
        from fracconv.integrations.ultralytics import fast_assigners

        batch = {
            key: one.to(device) for key, one in make_batch(images, side, boxes, classes).items()
        }
        theirs = network.init_criterion()
        with fast_assigners():
            ours = network.init_criterion()
        contenders = [
            Contender(who, partial(_step, network, criterion, batch))
            for who, criterion in ((OURS, ours), (PEER, theirs))
        ]
        shape = f"{kind}: {images} images of {side} pixels, {boxes} boxes each, {classes} classes"
        yield Case(name, shape, "forward and backward", contenders, harness.close_to(1e-4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--keep", action="store_true", help="save it under benchmarks/results")
    arguments = parser.parse_args()
    device, results = torch.device(arguments.device), []
    for case in cases(arguments.model, device):
        harness.check(case)
        results.append(harness.compare(case, device, torch.float32, seconds=1))
    report.print_tables(results, Console(width=160))
    if arguments.keep:
        figures = {"cases": report.as_rows(results)}
        records.keep(f"step-{arguments.model}", figures, seed=0, device=arguments.device)


if __name__ == "__main__":
    main()
