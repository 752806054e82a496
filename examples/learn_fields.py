"""Adapts a pretrained ResNet-18 to stretched pictures by learning nothing but its fields.

    python examples/learn_fields.py PHOTOS

Pixels are not always square: radar and line scanners resolve one axis more finely than the other.
Here the pictures in PHOTOS are stretched to twice their width, and the network is tuned to give the
features that it gave before. One run tunes only its fields, and others its weights.
"""

import argparse
import copy
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import v2

import fracconv

SIZE, STRETCH, BATCH = 96, 2, 4
Batch = tuple[Tensor, Tensor]  # Stretched pictures, and the features of the originals.


def batches(paths: list[Path], original: nn.Module) -> Iterator[Batch]:
    normalize = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    prepare = v2.Compose(
        [v2.RandomResizedCrop(SIZE), v2.ToImage(), v2.ToDtype(torch.float32, True), normalize]
    )
    while True:
        chosen = (paths[index] for index in torch.randint(len(paths), (BATCH,)))
        images = torch.stack([prepare(Image.open(path).convert("RGB")) for path in chosen])
        with torch.no_grad():
            target = original(images)[0]
        yield F.interpolate(images, scale_factor=(1, STRETCH), mode="bilinear"), target


def error_on(model: nn.Module, batch: Batch) -> Tensor:
    """Squared, relative to the target's variance. Every other column lies over a target's."""
    images, target = batch
    features = model(images.contiguous(memory_format=torch.channels_last))[0][..., ::STRETCH]
    return F.mse_loss(features, target) / target.var()


def tune(
    model: nn.Module, optimizer: torch.optim.Optimizer, training: list[Batch], held_out: list[Batch]
) -> list[float]:
    """The held-out error before, and after each tenth of the run."""
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(training))

    @torch.no_grad()
    def score() -> float:
        return sum(error_on(model, batch).item() for batch in held_out) / len(held_out)

    errors = [score()]
    for step, batch in enumerate(training, 1):
        optimizer.zero_grad()
        error_on(model, batch).backward()
        optimizer.step()
        schedule.step()
        if step * 10 // len(training) >= len(errors):
            errors.append(score())
    return errors


def plot(errors: dict[str, list[float]], moves: dict[str, list[list[float]]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for label, values in errors.items():
        left.plot(torch.linspace(0, 100, len(values)), values, label=label)
    left.set(xlabel="share of the run, %", ylabel="error on other pictures", ylim=0)
    left.legend()
    for axis, label in enumerate(("height", "width")):
        ratios = [after[axis] / before[axis] for before, after in moves.values()]
        right.plot(ratios, list(moves), "o", label=label)
    right.axvline(1, color="black", linewidth=0.8)
    right.set(xlabel="learned field / original field")
    right.invert_yaxis()
    right.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("photos", type=Path, help="a folder of JPEG or PNG files")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("results/fields.png"))
    arguments = parser.parse_args()
    files = sorted(arguments.photos.rglob("[!.]*"))
    paths = [path for path in files if path.suffix.lower() in (".jpg", ".jpeg", ".png")]
    if len(paths) < 2 or arguments.steps < 1:
        sys.exit(f"this needs a step and two pictures; {arguments.photos} has {len(paths)}")

    torch.manual_seed(0)
    original = timm.create_model("resnet18.a1_in1k", True, features_only=True, out_indices=[3])
    original.eval().requires_grad_(False)
    training = list(itertools.islice(batches(paths[::2], original), arguments.steps))
    held_out = list(itertools.islice(batches(paths[1::2], original), 4))

    model = copy.deepcopy(original)
    print(fracconv.convert(model, learn_field=True))
    fields = {name: value for name, value in model.named_parameters() if value.requires_grad}
    before = {name: field.tolist() for name, field in fields.items()}
    optimizer = torch.optim.Adam(fracconv.parameter_groups(model, field_lr=0.15))
    errors = {f"{2 * len(fields)} field sides": tune(model, optimizer, training, held_out)}

    rival = copy.deepcopy(original).requires_grad_(True)
    label = f"{sum(weight.numel() for weight in rival.parameters()):,} weights"
    errors[label] = tune(rival, torch.optim.Adam(rival.parameters(), 3e-4), training, held_out)

    for label, values in errors.items():
        print(f"Tuning {label}: the error went from {values[0]:.3f} to {values[-1]:.3f}.")
    moves = {name.removesuffix(".field"): [before[name], fields[name].tolist()] for name in fields}
    plot(errors, moves, arguments.out)
    print(f"Saved {arguments.out}")


if __name__ == "__main__":
    main()
