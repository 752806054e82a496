"""The pictures that the commands write. Legends stand beside what they explain, never on it."""

import contextlib
import math
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager, style, ticker
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from detectors.data.geometry import resize_long_side
from detectors.data.scenes import Scene
from detectors.support.console import printable
from detectors.support.files import replacing

_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC")
_BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
_BRIGHT = ("lime", "cyan", "yellow", "red", "magenta", "dodgerblue", "orange", "silver")
# The most classes that a picture names, and the most boxes in a panel that get a caption.
_MAX_CURVES, _MAX_CLASSES, _MAX_CAPTIONS = 10, 40, 30
_DRAWING = threading.Lock()  # Threads share matplotlib's settings.
_MAX_SIDE = 8192  # Of a close-up, in the scene's pixels.


class Panel(NamedTuple):
    pixels: np.ndarray
    title: str
    boxes: np.ndarray
    groups: Sequence[int] | np.ndarray  # For each box, its entry in the sheet's legend.


@contextlib.contextmanager
def _figure(path: Path, width: float, height: float, fitted: bool = True) -> Iterator[Figure]:
    """`fitted` makes room for any text, which takes a second pass."""
    installed = font_manager.get_font_names()
    fonts = ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)]
    own = {"text.parse_math": False, "font.family": fonts, "legend.frameon": False}
    with _DRAWING, style.context(["default", own, {"axes.grid": True}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield (figure := Figure(figsize=(width, height)))
        with replacing(path) as temporary:
            figure.savefig(temporary, dpi=100, bbox_inches="tight" if fitted else None)


def paths(out: Path, first: str, *others: str) -> list[Path]:
    """In the folder `out`. If that names a picture, it is the first, with the others beside it."""
    if out.suffix.lower() in (".png", ".jpg", ".svg", ".pdf"):
        return [out, *(out.with_stem(f"{out.stem}-{name}") for name in others)]
    return [out / f"{name}.png" for name in (first, *others)]


def short(text: str, most: int = 30) -> str:
    """Long names tend to differ at one end or the other."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) + 1 :]}"


def numbered(classes: Sequence[str]) -> list[str]:
    """The number tells classes apart where their names are cut, or the fonts lack their script."""
    return [f"#{label} {short(name)}" for label, name in enumerate(classes)]


def learning_curves(log: Sequence[Mapping[str, float]], path: Path) -> None:
    with _figure(path, 13, 4.5, fitted=False) as figure:
        panels = figure.subplots(1, 2, gridspec_kw={"left": 0.05, "right": 0.91, "wspace": 0.6})
        for axes, prefix, title in zip(
            panels, ("loss", "ap"), ("Training", "Validation"), strict=True
        ):
            for name in (key for key in log[-1] if key.startswith(prefix)):
                points = [(row["epoch"], row[name]) for row in log if name in row]
                axes.plot(*zip(*points, strict=True), marker=".", label=name)
            axes.set(title=title, xlabel="epoch", ylim=(0, None))
            axes.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True, min_n_ticks=1))
            axes.legend(**_BESIDE)


def fields(layers: Mapping[str, Sequence[float]], path: Path) -> None:
    """A row for each layer, with its field's height and width."""
    height = 1 + 0.15 * max(len(layers), 6)
    with _figure(path, 8, height, fitted=False) as figure:
        axes = figure.add_axes((0.33, 0.6 / height, 0.47, 1 - 0.75 / height))
        rows, (heights, widths) = range(len(layers)), zip(*layers.values(), strict=True)
        axes.axvline(3, color="grey", label="plain 3 x 3")
        axes.plot(heights, rows, "s", markersize=5, label="height")
        axes.plot(widths, rows, "o", markersize=4, label="width")
        axes.set_yticks(rows, [name.removesuffix(".conv") for name in layers], fontsize=7)
        axes.set(xlabel="learned field, in cells of the layer's map", ylim=(len(layers), -1))
        axes.legend(**_BESIDE)


def precision_recall(curves: Mapping[int, np.ndarray], classes: Sequence[str], path: Path) -> None:
    weakest, names = sorted(curves, key=lambda label: curves[label].mean()), numbered(classes)
    with _figure(path, 6, 4.5) as figure:
        axes, recalls = figure.subplots(), np.linspace(0, 1, 101)
        for label in weakest[:_MAX_CURVES]:
            axes.plot(recalls, curves[label], label=f"{curves[label].mean():.3f}   {names[label]}")
        for label in weakest[_MAX_CURVES:]:
            axes.plot(recalls, curves[label], color="silver", linewidth=0.6, zorder=1)
        axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))
        title = "AP50" + f" of the {_MAX_CURVES} weakest classes" * (len(curves) > _MAX_CURVES)
        axes.legend(title=title, alignment="left", **_BESIDE)


def confusion(counts: np.ndarray, classes: Sequence[str], threshold: float, path: Path) -> None:
    """Rows are the labels and columns what was found, each with the background last."""
    totals = (counts.sum(0) + counts.sum(1))[:-1]
    used, errors = np.flatnonzero(totals), totals - 2 * counts.diagonal()[:-1]
    shown = np.sort(used[np.argsort(-errors[used], kind="stable")[:_MAX_CLASSES]]).tolist()
    every, cells = numbered(classes), np.ix_(*[[*shown, -1]] * 2)
    names, side = [*(every[label] for label in shown), "background"], 3.5 + 0.33 * len(shown)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    shares[-1] = counts[-1] / counts.sum(0).clip(1)  # False alarms, of a class's detections.
    title = f"At IoU 0.5 and scores from {threshold:.3f}"
    if len(shown) < len(used):
        title += f": the {len(shown)} of {len(used)} classes with the most errors"
    with _figure(path, side, side) as figure:
        axes, shades = figure.subplots(), np.sqrt(shares[cells])
        axes.pcolormesh(*[range(len(names))] * 2, shades, cmap="Blues", vmin=0, vmax=1, ec="white")
        for (row, column), count in np.ndenumerate(counts[cells]):
            ink, size = "white" if shades[row, column] > 0.6 else "black", 10 if count < 1e3 else 7
            if count:
                axes.text(column, row, str(count), ha="center", va="center", color=ink, size=size)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="found as", ylabel="labelled as", title=title, aspect=1)
        axes.invert_yaxis()
        axes.grid(False)


def box_shapes(sizes: np.ndarray, marks: Mapping[str, np.ndarray], title: str, path: Path) -> None:
    """`sizes` and each of `marks` are (n, 2) widths and heights."""
    with _figure(path, 6, 4.5) as figure:
        axes, shown = figure.subplots(), sizes[:: len(sizes) // 20_000 + 1]
        axes.plot(*shown.T, ".", ms=4, mew=0, alpha=0.4, color="grey", zorder=1, label="boxes")
        for (name, points), marker in zip(marks.items(), "os^x", strict=False):
            axes.scatter(*points.T, marker=marker, label=name)
        axes.set(xscale="log", yscale="log", xlabel="width", ylabel="height", title=title)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(ticker.LogLocator(2))
            axis.set_major_formatter(ticker.ScalarFormatter())
        axes.minorticks_off()
        axes.legend(**_BESIDE)


def close_up(
    scene: Scene, box: Any, side: float, lines: Sequence[str], boxes: np.ndarray, groups: np.ndarray
) -> Panel:
    """The square around `box`, or as much of it as the scene has."""
    size = np.array([scene.width, scene.height])
    sides = np.minimum(min(side, _MAX_SIDE), size).astype(int)
    start = np.clip(np.reshape(box, (2, 2)).mean(0) - sides / 2, 0, size - sides).astype(int)
    (left, top), (right, bottom) = start.tolist(), (start + sides).tolist()
    scale, boxes = min(640 / sides.max(), 1), boxes - np.tile(start, 2)
    pixels = resize_long_side(scene.window((left, top, right, bottom)), round(scale * sides.max()))
    inside = ((boxes[:, :2] < sides) & (boxes[:, 2:] > 0)).all(1)
    return Panel(pixels, "\n".join(lines), boxes[inside] * scale, groups[inside])


def sheet(panels: Sequence[Panel], legend: Sequence[str], path: Path) -> None:
    """Pictures with their boxes, four to a row. Where colours repeat, boxes get numbers."""
    groups = sorted({int(group) for panel in panels for group in panel.groups})
    ambiguous = len({group % len(_BRIGHT) for group in groups}) < len(groups)
    keys = [Patch(color=_BRIGHT[k % len(_BRIGHT)], label=legend[k]) for k in groups]
    rows, below = math.ceil(len(panels) / 4) or 1, 0.3 + 0.22 * math.ceil(len(keys) / 4)
    # In inches: the tallest picture, and a row with its titles.
    tall = 3.2 * min(max((len(p.pixels) / p.pixels.shape[1] for p in panels), default=0), 1)
    pitch = tall + 0.35 + 0.16 * max((panel.title.count("\n") for panel in panels), default=0)
    height = pitch * rows + below
    with _figure(path, 13.2, height, fitted=False) as figure:
        for index, (pixels, title, boxes, own) in enumerate(panels):
            bottom = (below + pitch * (rows - 1 - index // 4)) / height
            axes = figure.add_axes((index % 4 / 4 + 0.004, bottom, 0.242, tall / height))
            axes.imshow(pixels, extent=(0, pixels.shape[1], len(pixels), 0))
            axes.set_axis_off()
            axes.set_title(title, size=8.5, y=1)
            for (x1, y1, x2, y2), group in zip(boxes.tolist(), own, strict=True):
                colour = _BRIGHT[group % len(_BRIGHT)]
                axes.add_artist(Rectangle((x1, y1), x2 - x1, y2 - y1, fc="none", ec=colour, lw=1.5))
                if ambiguous and len(boxes) <= _MAX_CAPTIONS:
                    tag = {"facecolor": colour, "pad": 0.5, "linewidth": 0}
                    axes.text(x1, y1, str(group), size=7, va="bottom", bbox=tag)
        figure.suptitle("" if panels else "Nothing to show")
        figure.legend(handles=keys, loc="lower center", ncols=4, fontsize=9)
