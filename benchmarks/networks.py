"""Whole networks, with every eligible layer converted, against the same networks untouched."""

import copy
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

import timm
import torch
import torchvision
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import fracconv
from benchmarks import harness, report
from benchmarks.draws import LAYOUTS
from benchmarks.harness import OURS, Case, Comparison, Contender, Results
from benchmarks.offline import import_ultralytics

# The smaller members of the common convolutional families.
TORCHVISION = (
    "resnet18 resnet34 resnet50 resnext50_32x4d vgg11_bn densenet121 googlenet squeezenet1_1 "
    "mobilenet_v2 mobilenet_v3_large mnasnet1_0 shufflenet_v2_x1_0 efficientnet_b0 "
    "regnet_x_800mf regnet_y_400mf convnext_tiny"
)
TIMM = (
    "resnet18d resnet26d seresnet18 res2net50_26w_4s dla34 darknet17 cspresnet50 hrnet_w18_small "
    "ese_vovnet19b_dw gernet_s selecsls42b efficientnet_lite0 efficientnetv2_rw_t rexnet_100 "
    "mobilenetv4_conv_small convnext_atto"
)
YOLO = "yolo11n"
COUNT = 9
FIELDS = 2.5, 6
LEARNED, ON_PIXELS, STOCK = OURS, "on pixels", "untouched"
# Images in a batch, and their side.
SIZES = {"inference": (2, 224), "training": (4, 224)}
YOLO_SIZES = {"inference": (1, 640), "training": (4, 320)}


def names(seed: int, count: int, compiled: bool) -> list[str]:
    """One from each library in turn, after YOLO11n unless it would have to be compiled."""
    random = Random(f"networks {seed}")
    pools = (
        [f"{library}/{name}" for name in pool.split()]
        for library, pool in (("torchvision", TORCHVISION), ("timm", TIMM))
    )
    drawn = zip(*(random.sample(pool, len(pool)) for pool in pools), strict=True)
    return [YOLO, *itertools.chain(*drawn)][compiled:][:count]


def build(name: str) -> nn.Module:
    library, _, short = name.partition("/")
    model: nn.Module
    if library == "torchvision":
        options = {"init_weights": False, "aux_logits": False} if short == "googlenet" else {}
        model = torchvision.models.get_model(short, **options)
    elif library == "timm":
        model = timm.create_model(short)
    else:
        model = import_ultralytics().YOLO(f"{name}.yaml").model
    return model


@torch.no_grad()
def settle_norms(model: nn.Module, images: Tensor) -> None:
    """Gives each BatchNorm statistics and keeps them. Without, a random network fades to zeros."""
    norms = [layer for layer in model.eval().modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1
    model(images)
    for norm in norms:
        norm.momentum = 0


def versions(name: str, seed: int) -> dict[str, nn.Module]:
    random = Random(f"fields {seed} {name}")
    torch.manual_seed(seed)
    stock = build(name)
    learned, on_pixels = copy.deepcopy(stock), copy.deepcopy(stock)
    fracconv.convert(on_pixels)
    fracconv.convert(learned, learn_field=True)
    for layer in learned.modules():
        if isinstance(layer, fracconv.FracConv):
            layer.set_field([random.uniform(*FIELDS) for _ in range(layer.dims)])
    images = torch.randn(2, 3, 224, 224)
    for model in (learned, on_pixels, stock):
        settle_norms(model, images)
    return {LEARNED: learned, ON_PIXELS: on_pixels, STOCK: stock}


def step(
    model: nn.Module, call: Callable[[Tensor], Any], images: Tensor, dtype: torch.dtype
) -> Callable[[], Results]:
    """Inference, or in training mode the forward pass, the backward pass and an update."""
    # A rate of 0 does the update's work, and keeps the fields where they were drawn.
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9, foreach=True)

    def outputs() -> list[Tensor]:
        with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
            return [leaf for leaf in tree_leaves(call(images)) if isinstance(leaf, Tensor)]

    def train() -> Results:
        optimizer.zero_grad()
        found = outputs()
        torch.stack([output.float().square().mean() for output in found]).sum().backward()
        optimizer.step()
        return found

    return train if model.training else torch.no_grad()(outputs)


def cases(
    seed: int, count: int, device: torch.device, compiled: bool, dtype_name: str | None = None
) -> Iterator[tuple[torch.dtype, Case]]:
    dtypes = [getattr(torch, dtype_name)] if dtype_name else [torch.float32, torch.bfloat16]
    for name in names(seed, count, compiled):
        models = versions(name, seed)
        for layout, mode, dtype in itertools.product(LAYOUTS, SIZES, dtypes):
            batch, side = (YOLO_SIZES if name == YOLO else SIZES)[mode]
            images = torch.randn(batch, 3, side, side).to(device, memory_format=LAYOUTS[layout])
            if compiled:
                torch.compiler.reset()
            contenders = []
            for label, model in models.items():
                model.train(mode == "training").to(device, memory_format=LAYOUTS[layout])  # type: ignore[call-overload]
                call = torch.compile(model, dynamic=False) if compiled else model
                contenders.append(Contender(label, step(model, call, images, dtype)))
            tags = (
                mode,
                layout,
                str(dtype).removeprefix("torch."),
                "compiled" if compiled else "eager",
            )
            agree = harness.close_to(1e-3 if dtype == torch.float32 else 0.1)
            yield dtype, Case("networks", f"{name}, {layout}", mode, contenders, agree, tags=tags)


def check(case: Case) -> None:
    """On pixels the function is the untouched one. With other fields it need only be finite."""
    learned, on_pixels, stock = (contender.run() for contender in case.contenders)
    # In training, dropout differs from call to call.
    if case.mode == "inference" and not case.agree(on_pixels, stock):
        raise AssertionError(f"{case.shape}: converting changed the outputs")
    if not all(output.isfinite().all() for output in (*learned, *on_pixels)):
        raise AssertionError(f"{case.shape}: the outputs are not finite")


def compare(case: Case, device: torch.device, dtype: torch.dtype) -> Comparison:
    return harness.compare(case, device, dtype, seconds=0.1, memory=False)


def speedup(result: Comparison, version: str) -> float:
    return result.timings[STOCK].median_ms / result.timings[version].median_ms


def ratios_by_row(results: Sequence[Comparison]) -> dict[str, list[float]]:
    """Over all the results, and over those of each pass, layout, dtype and network."""
    rows: dict[str, list[float]] = {}
    for title, version in (("learned", LEARNED), ("on pixels", ON_PIXELS)):
        for result in results:
            network = result.shape.partition(",")[0]
            for part in ("all", *result.tags[:3], f"{result.dtype} {result.mode}", network):
                rows.setdefault(f"{title}: {part}", []).append(speedup(result, version))
    return rows


def summaries(results: Sequence[Comparison]) -> dict[str, dict[str, float]]:
    return {title: report.summary_of(ratios) for title, ratios in ratios_by_row(results).items()}


def print_tables(results: Sequence[Comparison], console: Console) -> None:
    headings = "network", "dtype", "pass", "untouched, ms", "learned fields", "on pixels"
    table = Table(*headings, title="Speed over the untouched network", box=box.SIMPLE_HEAD)
    for one in results:
        ratios = (f"{speedup(one, version):.2f}x" for version in (LEARNED, ON_PIXELS))
        table.add_row(
            one.shape, one.dtype, one.mode, f"{one.timings[STOCK].median_ms:.1f}", *ratios
        )
    for label, summary in (("geometric mean", statistics.geometric_mean), ("lowest", min)):
        ratios = (
            f"{summary([speedup(one, version) for one in results]):.2f}x"
            for version in (LEARNED, ON_PIXELS)
        )
        table.add_row(label, "", "", "", *ratios, style="bold")
    console.print(table)
