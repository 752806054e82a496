"""The command line: flags for the Python API, which is imported late to keep --help quick."""

import ast
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import detectors
from detectors.errors import UserError, first_line
from detectors.support.console import printable, say

app = typer.Typer(
    help="Train and run detectors for ships and other small objects.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Data = Annotated[
    str, Argument(help="A VOC folder, a YOLO data.yaml, COCO JSON, their folder, or 'demo'.")
]
Weights = Annotated[Path, Argument(help="A .safetensors from train, YOLOX's .pth, or 'coco'.")]
CocoModel = Annotated[
    str | None, Option("--model", help="With 'coco': yolox-nano, yolox-tiny or yolox-s (default).")
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, to stdout.")]
Stretch = Annotated[
    str | None,
    Option(
        metavar="LOW:HIGH", help="The values that become black and white. Default: percentiles."
    ),
]
Bands = Annotated[
    str | None, Option(metavar="R,G,B", help="Which bands to read, from 1. Default: the colours.")
]
OtherSize = Annotated[int | None, Option(min=32, max=8192, help="Default: as in training.")]
Tile = Annotated[
    int | None,
    Option(help="Work on windows this wide, or 0 not to. Default: where objects need it."),
]


@app.command()
def inspect(
    data: Data,
    as_json: AsJson = False,
    out: Annotated[Path | None, Option(help="A folder for pictures of boxes and labels.")] = None,
    coco: Annotated[Path | None, Option(help="A folder for the labels as COCO JSON.")] = None,
    image_size: OtherSize = None,
    stretch: Stretch = None,
    bands: Bands = None,
) -> None:
    """Check a data set, and show its format, classes and repairs."""
    flags = _parsed(locals())
    from detectors.cli.inspect import inspect

    inspect(**flags)


@app.command()
def train(
    context: typer.Context,
    data: Data,
    out: Annotated[Path, Option(help="The folder for weights, metrics and curves.")],
    model: Annotated[str | None, Option(help="A name from the models command.")] = None,
    image_size: Annotated[int | None, Option(help="Default: the images' own, up to 640.")] = None,
    tile: Tile = None,
    epochs: Annotated[int | None, Option(help="Default: 50; 12 for an R-CNN.")] = None,
    minutes: Annotated[float | None, Option(help="Fit the whole run into this time.")] = None,
    batch_size: Annotated[int | None, Option(help="Over all processes.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    field_rate: Annotated[
        float | None, Option(help="Learned fields' rate, as a multiple of --lr. Default: 8.")
    ] = None,
    device: Device = None,
    workers: Annotated[int | None, Option(min=0, help="Processes that prepare batches.")] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    weights: Annotated[
        str | None,
        Option(help="A file to start from, 'coco' for YOLOX's, or 'none' for no hub backbone."),
    ] = None,
    recipe: Annotated[str | None, Option(help="'paper' for the paper's settings.")] = None,
    resume: Annotated[bool, Option("--resume", help="Carry on the run in --out.")] = False,
    options: Annotated[
        list[str] | None, Option("--set", metavar="OPTION=VALUE", help="A model option.")
    ] = None,
    stretch: Stretch = None,
    bands: Bands = None,
) -> None:
    """Train a detector, and validate it as it goes."""
    flags = _parsed(locals())
    from detectors.support.hardware import reuse_freed_memory

    reuse_freed_memory()  # It cannot be undone, so it is only for a process of our own.
    detectors.train(started=flags.pop("context").obj, verbose=True, **flags)


@app.command("eval")
def evaluate(
    weights: Annotated[
        Path, Argument(help="A .safetensors, YOLOX's .pth, 'coco', or a COCO results .json.")
    ],
    data: Data,
    split: Annotated[str | None, Option(help="train, val or test. Default: val.")] = None,
    as_json: AsJson = False,
    out: Annotated[Path | None, Option(help="A folder for pictures of what went wrong.")] = None,
    image_size: OtherSize = None,
    tile: Tile = None,
    device: Device = None,
    stretch: Stretch = None,
    bands: Bands = None,
    model: CocoModel = None,
) -> None:
    """Score weights on a data set, by COCO's rules."""
    del (flags := _parsed(locals()))["as_json"]
    from detectors.cli.evaluate import print_scores

    print_scores(detectors.evaluate(verbose=True, **flags), as_json)


@app.command()
def predict(
    weights: Weights,
    source: Annotated[str, Argument(help="An image, a folder, a video, or 'demo'.")],
    out: Annotated[Path, Option(help="The folder for pictures and predictions.json.")],
    min_score: Annotated[float, Option(min=0, max=1, help="Keep detections from here up.")] = 0.25,
    tile: Tile = None,
    heatmap: Annotated[bool, Option("--heatmap", help="Overlay the score map.")] = False,
    labels: Annotated[
        str | None, Option(metavar="coco|yolo", help="Also write a data set to correct.")
    ] = None,
    draw: Annotated[bool, Option(help="Whether to write drawings.")] = True,
    image_size: OtherSize = None,
    device: Device = None,
    stretch: Stretch = None,
    bands: Bands = None,
    model: CocoModel = None,
) -> None:
    """Find objects, and draw them."""
    flags = _parsed(locals())
    from detectors.cli.predict import predict

    predict(**flags)


@app.command()
def export(
    weights: Weights, out: Annotated[Path, Option(help="The .onnx file.")], model: CocoModel = None
) -> None:
    """Write an ONNX model, checked against ONNX Runtime."""
    from detectors.cli.export import export

    export(weights, out, model)


@app.command()
def models() -> None:
    """List the models."""
    from detectors.cli.models import models

    models()


def _parsed(flags: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments as the Python API takes them."""
    from detectors.data.rendering import Rendering

    flags = flags | vars(Rendering.parse(flags["stretch"], flags["bands"]))
    if "options" in flags:
        flags["options"] = dict(map(_parse_option, flags["options"] or []))
    return flags


def _parse_option(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise UserError(f"--set takes option=value; got {text}")
    try:
        return name, _value(ast.parse(value, mode="eval").body)
    except (ArithmeticError, RecursionError, SyntaxError, TypeError, ValueError):
        return name, value


def _value(node: ast.expr) -> Any:
    """A Python literal, a fraction, or a word whose quotes the shell has taken."""
    match node:
        case ast.Name(word):
            return {"true": True, "false": False, "none": None, "null": None}.get(
                word.lower(), word
            )
        case ast.List(items) | ast.Tuple(items):
            return [*map(_value, items)]
        case ast.BinOp(above, ast.Div(), below):
            return _value(above) / _value(below)
    value = ast.literal_eval(node)
    return value if isinstance(value, str | float | int | None) else ast.unparse(node)


def run(arguments: Sequence[str], started: float) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(*str(message).splitlines())
        try:
            app(list(arguments) or ["--help"], "fracconv-detect", obj=started)
        except Exception as error:
            if (cause := _cause(error)) is None:
                raise
            sys.exit(f"error: {printable(cause)}")


def _cause(error: Exception) -> str | None:
    """One line for what the user can put right. Anything else keeps its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror or first_line(error)}"
    torch = sys.modules.get("torch")
    # torch has a type for a GPU's lack of memory, but only this allocator's name for a CPU's.
    if isinstance(error, (MemoryError, torch.OutOfMemoryError) if torch else MemoryError) or (
        type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    ):
        return "out of memory; lower --batch-size or --image-size"
    return None
