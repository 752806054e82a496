"""The charts that the commands write."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from detectors.support.files import replacing

_CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC")
_MAX_LEGEND = 20


@contextlib.contextmanager
def _chart(path: Path, panels: int, height: float = 4.5) -> Iterator[list[Axes]]:
    installed = font_manager.get_font_names()
    fonts = ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)]
    with (
        matplotlib.rc_context({"text.parse_math": False, "font.family": fonts, "axes.grid": True}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(6 * panels, height))
        yield [figure.add_subplot(1, panels, index + 1) for index in range(panels)]
        with replacing(path) as temporary:
            figure.savefig(temporary, dpi=100)


def learning_curves(log: Sequence[Mapping[str, float]], path: Path) -> None:
    with _chart(path, 2) as panels:
        for axes, prefix, title in zip(
            panels, ("loss", "ap"), ("Training", "Validation"), strict=True
        ):
            for name in (key for key in log[-1] if key.startswith(prefix)):
                points = [(row["epoch"], row[name]) for row in log if name in row]
                axes.plot(*zip(*points, strict=True), marker=".", label=name)
            axes.set(title=title, xlabel="epoch", ylim=(0, None))
            axes.legend()


def fields(layers: Mapping[str, Sequence[float]], path: Path) -> None:
    """A row for each layer, with its field's height and width."""
    height = 1.2 + 0.15 * len(layers)
    with _chart(path, 1, height) as (axes,):
        rows, (heights, widths) = range(len(layers)), zip(*layers.values(), strict=True)
        axes.axvline(3, color="grey", label="plain 3 x 3")
        axes.plot(heights, rows, "s", markersize=5, label="height")
        axes.plot(widths, rows, "o", markersize=4, label="width")
        axes.set_yticks(rows, [name.removesuffix(".conv") for name in layers], fontsize=7)
        axes.set(xlabel="learned field, in cells of the layer's map", ylim=(len(layers), -1))
        axes.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, fontsize=8)
        axes.set_position((0.42, 0.6 / height, 0.55, 1 - 1 / height))


def precision_recall(curves: Mapping[str, np.ndarray], path: Path) -> None:
    with _chart(path, 1) as (axes,):
        lines = [axes.plot(np.linspace(0, 1, len(curve)), curve)[0] for curve in curves.values()]
        if len(lines) <= _MAX_LEGEND:
            labels = [f"{name} {curve.mean():.3f}" for name, curve in curves.items()]
            axes.legend(lines, labels, loc="lower left", title="AP50")
        axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))


def box_shapes(sizes: np.ndarray, marks: Mapping[str, np.ndarray], title: str, path: Path) -> None:
    """`sizes` and each of `marks` are (n, 2) widths and heights."""
    with _chart(path, 1) as (axes,):
        shown = sizes[:: len(sizes) // 20_000 + 1]
        axes.scatter(
            shown[:, 0], shown[:, 1], s=4, alpha=0.3, color="grey", linewidths=0, label="boxes"
        )
        for (name, points), marker in zip(marks.items(), "os^x", strict=False):
            axes.scatter(*points.T, marker=marker, label=name)
        axes.set(xscale="log", yscale="log", xlabel="width", ylabel="height", title=title)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(matplotlib.ticker.LogLocator(2))
            axis.set_major_formatter(ScalarFormatter())
        axes.minorticks_off()
        axes.legend()
