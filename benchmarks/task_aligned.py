"""Task-aligned assignment against Ultralytics' classes, if that package is installed."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any

import torch

from benchmarks.draws import HALVES, log_uniform
from benchmarks.harness import FALLBACK, OURS, Case, Contender, Results
from benchmarks.offline import import_ultralytics
from benchmarks.scenes import AlignedScene, as_aligned, make_scene
from fracconv import task_aligned_assign, use_reference

HAS_ULTRALYTICS = importlib.util.find_spec("ultralytics") is not None
PEER = "Ultralytics"
# Images, their side, boxes, classes, the boxes' longest side. --quick takes the first.
SHAPES = [(16, 640, 30, 80, 144), (16, 640, 30, 80, 640), (8, 1280, 500, 15, 144)]
# What Ultralytics' losses ask for, as (top_k, keep_k).
ONE_TO_MANY, ONE_TO_ONE = (10, None), (7, 1)


def cases(device: torch.device, dtype: torch.dtype, quick: bool) -> Iterator[Case]:
    for batch, side, boxes, classes, longest in SHAPES[:1] if quick else SHAPES:
        scene = make_scene(
            batch, boxes, classes, (side, side), device=device, dtype=dtype, longest_side=longest
        )
        for rotated in (False, True):
            yield from _cases(as_aligned(scene, rotated), longest, ONE_TO_MANY, task_aligned_assign)


def draw_cases(
    random: Random, device: torch.device, through: str
) -> tuple[torch.dtype, list[Case]]:
    """Upright or rotated, 1 to 2,000 boxes and 1 to 1,203 classes, as the peer's memory allows."""
    while True:
        batch, classes = log_uniform(random, 1, 32), log_uniform(random, 1, 1203)
        boxes, side = log_uniform(random, 1, 2000), 32 * random.randint(10, 40)
        if batch * (boxes + classes) * 21 * (side // 32) ** 2 <= 2e7:
            break
    dtype, longest = random.choice([torch.float32, *HALVES]), log_uniform(random, 24, side)
    seed = random.getrandbits(31)
    scene = make_scene(
        batch, boxes, classes, (side, side), seed=seed, device=device, longest_side=longest
    )
    aligned = as_aligned(scene, random.random() < 1 / 3, seed)
    aligned = aligned._replace(cls_scores=aligned.cls_scores.to(dtype))  # As under autocast.
    torch.compiler.reset()
    ours = torch.compile(task_aligned_assign) if through == "compiled" else task_aligned_assign
    counts = random.choice([ONE_TO_MANY, ONE_TO_MANY, ONE_TO_ONE])
    return dtype, list(_cases(aligned, longest, counts, ours, with_fallback=True))


def peer_arguments(scene: AlignedScene) -> list[torch.Tensor]:
    """In Ultralytics' order and types: labels and their mask are floats."""
    labels, boxes = scene.gt_labels[..., None].float(), scene.pred_boxes.to(scene.gt_boxes.dtype)
    truth = labels.clamp(min=0), scene.gt_boxes, (labels >= 0).float()
    return [scene.cls_scores, boxes, scene.points, *truth]


def _cases(
    scene: AlignedScene,
    longest: int,
    counts: tuple[int, int | None],
    ours: Callable[..., Results],
    with_fallback: bool = not HAS_ULTRALYTICS,
) -> Iterator[Case]:
    """The op, whose results are one number a prediction, and the class, which spreads them out."""
    (batch, count, classes), (top_k, keep_k) = scene.cls_scores.shape, counts
    rotated = scene.gt_boxes.shape[2] == 5
    options: dict[str, Any] = {"top_k": top_k, "keep_k": keep_k, "alpha": 0.5}
    label = (
        f"{batch} images, {count} predictions, {scene.gt_boxes.shape[1]} "
        f"{'rotated ' * rotated}boxes up to {longest} pixels, {classes} classes"
        f"{', one-to-one' if keep_k else ''}"
    )
    contenders = [Contender(OURS, partial(ours, *scene, **options))]
    if with_fallback:
        fallback = use_reference()(partial(task_aligned_assign, *scene, **options))
        contenders.append(Contender(FALLBACK, fallback, capturable=False))
    if not HAS_ULTRALYTICS:
        yield Case("task-aligned", label, "forward", contenders, _agree)
        return

    import_ultralytics()
    from ultralytics.utils import tal

    from fracconv.integrations import ultralytics as adapter

    def call_of(module: Any) -> Callable[[], Results]:
        kind = module.RotatedTaskAlignedAssigner if rotated else module.TaskAlignedAssigner
        return partial(kind(top_k, classes, alpha=0.5, topk2=keep_k), *peer_arguments(scene))

    peer = Contender(PEER, call_of(tal), capturable=False)
    yield Case("task-aligned", label, "forward", [*contenders, peer], _agree, tags=("op",))
    contenders = [Contender(OURS, call_of(adapter)), peer]
    yield Case("task-aligned", label, "dense targets", contenders, _agree, tags=("class",))


def _agree(ours: Results, theirs: Results) -> bool:
    (rows, target), (their_rows, their_target) = (
        found if len(found) == 2 else (found[4].where(found[3], -1), found[2].sum(2))
        for found in (ours, theirs)
    )
    # Half-precision scores make ties, which Ultralytics breaks in no set way. It also takes a few
    # predictions whose metric is 0, and which therefore have no weight in its losses.
    wrong = ((rows != their_rows) & (target + their_target > 1e-6)) | (
        (target - their_target).abs() > 0.01
    )
    return bool(wrong.sum() <= 0.01 * (rows >= 0).sum() + 2)
