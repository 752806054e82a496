"""Every detector against its baseline: inference, and a training step without the optimiser.

`python -m benchmarks.zoo DATA` times the loader instead, in mosaics a second.
"""

import argparse
import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from benchmarks import records
from benchmarks.harness import OURS, Case, Contender, Results, close_to
from benchmarks.scenes import make_scene
from fracconv import dynamic_k_assign, use_reference

if TYPE_CHECKING:
    from detectors.data.record import Sample
    from detectors.models.one_stage import OneStageDetector

# Each model, and what it is compared with: names in the zoo, with options.
RIVALS: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {
    **{f"saf-yolox-{s}": {"baseline": (f"yolox-{s}", {})} for s in ("nano", "tiny", "s")},
    "ms-yolov3": {"baseline": ("yolov3", {}), "no DCA": ("ms-yolov3", {"fusion": "concat"})},
    "yolov3-spp-simam": {"baseline": ("yolov3-spp", {})},
    "faster-rcnn-r50": {},
    "attention-faster-rcnn": {"baseline": ("faster-rcnn-r50", {})},
    "st-faster-rcnn": {"baseline": ("faster-rcnn-vgg16", {})},
}
CLASSES, BOXES = 6, 5
# At inference this many predictions an image go into NMS, and the best few are compared.
CANDIDATES, COMPARED = 300, 10


def cases(device: torch.device, dtype: torch.dtype, quick: bool) -> Iterator[Case]:
    for name in list(RIVALS)[: 1 if quick else None]:
        for training in (False, True):
            yield _case(name, training, device, dtype)
    if not quick:
        yield from _heads(device, dtype)


def _heads(device: torch.device, dtype: torch.dtype) -> Iterator[Case]:
    """SAF-YOLOX-s's head with the paper's fields, against YOLOX's own on torch's convolutions."""
    from detectors.inference.predictor import for_inference
    from detectors.registry import create_model

    batch = 16 if device.type == "cuda" else 2
    maps = [
        torch.randn(batch, 80 >> level, 80 >> level, 128 << level, device=device).permute(
            0, 3, 1, 2
        )
        for level in range(3)
    ]

    def runner(name: str, training: bool) -> Callable[[], Results]:
        model = create_model(name, CLASSES)
        head = (model if training else for_inference(model)).get_submodule("head")
        head.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        inputs = [level.detach().requires_grad_(training) for level in maps]

        def run() -> Results:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                total = torch.stack([level.square().sum() for level in head(inputs)]).sum()
            return torch.autograd.grad(total, [*inputs, *head.parameters()]) if training else []

        return run

    for training, mode in ((False, "inference"), (True, "training step")):
        contenders = [
            Contender(label, runner(name, training), yardstick=True, capturable=False)
            for label, name in ((OURS, "saf-yolox-s"), ("plain torch", "yolox-s"))
        ]
        yield Case("zoo", f"saf-yolox-s's head, {batch} x 640²", mode, contenders, close_to(0))


def _case(name: str, training: bool, device: torch.device, dtype: torch.dtype) -> Case:
    # Imported here, since the operators' benchmarks run without the detectors extra.
    from detectors.inference.predictor import for_inference
    from detectors.models.one_stage import OneStageDetector
    from detectors.registry import create_model
    from detectors.support.hardware import reuse_freed_memory, use_own_convolutions

    reuse_freed_memory()
    on_gpu = device.type == "cuda"
    size, batch = 640 if on_gpu else 320, (8 if on_gpu else 1) * (1 if "rcnn" in name else 2)
    images = torch.rand(batch, size, size, 3, device=device).permute(0, 3, 1, 2)
    strides = (8, 8, 16, 16, 32, 32, 32, 32)
    scene = make_scene(batch, BOXES, CLASSES, (size, size), strides, device=device)
    targets = [
        {"boxes": boxes.clamp(0, size), "labels": labels}
        for boxes, labels in zip(scene.gt_boxes, scene.gt_labels, strict=True)
    ]

    def built(name: str, options: dict[str, Any], plain: bool = False) -> nn.Module:
        model = create_model(name, CLASSES, **options)
        if not training:
            if isinstance(model, OneStageDetector):
                _make_it_find_boxes(model.to(device), images)
            model = for_inference(model)
        if not plain:
            use_own_convolutions(model, device)
        return model

    def runner(model: nn.Module, truth: list[dict[str, Tensor]] = targets) -> Callable[[], Results]:
        model.to(device, memory_format=torch.channels_last).train(training)  # type: ignore[call-overload]

        def run() -> Results:
            with (
                torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
                torch.set_grad_enabled(training),
            ):
                output = model(images, truth if training else None)
            if not training:
                return [found["scores"][:COMPARED] for found in output]
            total = torch.stack(list(output.values())).sum()
            total.backward()
            model.zero_grad()
            return [total.detach()]

        return run

    def rival(label: str, run: Callable[[], Results]) -> Contender:
        return Contender(label, run, yardstick=True, capturable=False)

    ours = runner(built(name, {}))
    contenders = [Contender(OURS, ours, capturable=False)]
    contenders += [rival(label, runner(built(*other))) for label, other in RIVALS[name].items()]
    if "yolox" in name:

        def on_fallback() -> Results:
            with use_reference():
                return ours()

        plain = built(name.removeprefix("saf-"), {}, plain=True)
        contenders.append(rival("plain torch", runner(plain)))
        contenders.append(Contender("fallback", on_fallback, capturable=False))
        if training:
            contenders.append(
                rival("assignment", lambda: dynamic_k_assign(*scene, keep_fraction=1 / 3))
            )
    if name == "faster-rcnn-r50":
        backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)
        peer = FasterRCNN(backbone, CLASSES + 1, min_size=size, max_size=size)
        # The same weights give the same proposals, and so the same work.
        peer.load_state_dict((model := built(name, {})).state_dict())
        shifted = [one | {"labels": one["labels"] + 1} for one in targets]
        contenders = [Contender(OURS, runner(model), capturable=False)]
        contenders.append(rival("torchvision", runner(peer, shifted)))
    mode = "training step" if training else "inference"
    # An untrained network magnifies the rounding of half precision, and of a GPU's TF32.
    tolerance = 0.3 if not training and (on_gpu or dtype != torch.float32) else 0.05
    return Case("zoo", f"{name}, {batch} x {size}²", mode, contenders, close_to(tolerance))


@torch.no_grad()
def _make_it_find_boxes(model: "OneStageDetector", images: Tensor) -> None:
    """Untrained, its signal dies out and no score passes the threshold, which leaves NMS idle."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    scores = model.train().candidates(images)[1].amax(2).flatten()
    model.min_score = float(scores.topk(CANDIDATES * len(images)).values[-1])


def loader_speeds(
    samples: Sequence["Sample"], workers: int, image_size: int = 640, batch_size: int = 16
) -> dict[str, float]:
    """Mosaics a second, from the files to tensors, each over as many as there are files."""
    from detectors.data.batches import Batches
    from detectors.recipes import Augmentation
    from detectors.support.hardware import spare_memory

    small = Batches(samples, image_size, batch_size, Augmentation(whole_pictures=0), 0, workers)
    # Each file eight times over stands for a set that outgrows the cache. Its start is left out.
    large = dataclasses.replace(small, samples=list(samples) * 8)
    runs: list[tuple[Batches, int, list[str | None]]] = [
        (small, spare_memory(), ["first epoch", "later epoch"]),
        (large, spare_memory(), [None, "larger than the cache"]),
        (small, 0, ["no cache"]),
    ]
    speeds = {}
    for batches, cache_bytes, labels in runs:
        began = time.perf_counter()
        with dataclasses.replace(batches, cache_bytes=cache_bytes).stream(
            0, lambda _: True
        ) as stream:
            for label in labels:
                count = sum(len(batch.pixels) for batch in itertools.islice(stream, len(small)))
                if label:
                    speeds[label] = count / (time.perf_counter() - began)
                began = time.perf_counter()
    return speeds


def main() -> None:
    from detectors.data.sources import open_dataset
    from detectors.support.hardware import reuse_freed_memory

    parser = argparse.ArgumentParser(description="Time the loader on 1, 2, 4... cores, on Linux.")
    parser.add_argument("data", help="as for fracconv-detect train")
    parser.add_argument("--image-size", type=int, default=640)
    parser.add_argument("--keep", metavar="NAME", help="save as benchmarks/results/NAME.json")
    arguments = parser.parse_args()
    reuse_freed_memory()
    samples, cores = open_dataset(arguments.data).split("train"), sorted(os.sched_getaffinity(0))
    speeds = {}
    for count in (2**power for power in range(min(len(cores), 16).bit_length())):
        # This process keeps to the workers' cores too, so that its share of the work counts.
        os.sched_setaffinity(0, cores[:count])
        speeds[count] = loader_speeds(samples, count, arguments.image_size)
        print(f"cores {count}:", ", ".join(f"{k} {v:.0f}" for k, v in speeds[count].items()))
    if arguments.keep:
        figures = {"images": len(samples), "image_size": arguments.image_size, "by_cores": speeds}
        records.keep(arguments.keep, figures, seed=0)


if __name__ == "__main__":
    main()
