"""The few kinds of panel that all pictures are made of, and the figure that stacks them."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fgc.base import files
from fgc.base.arrays import Array, Reals
from fgc.compiler.schema import spelling

Scale = tuple[str, Sequence[Any]]  # an axis's title, and its labels

# Users' text stays text: no `$` starts mathematics.
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
}
_WIDTH, _MOST_PANELS = 7.0, 8
BLUE, GREY, PALE = "#2b6cb0", "#a0aec0", "#dbe2ea"


class Panel(NamedTuple):
    title: str
    height: float  # inches
    paint: Callable[[Axes], None]


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        return _rendered(self, "png")


def figure(panels: Sequence[Panel], path: files.PathLike | None) -> Figure:
    shown = panels[:_MOST_PANELS]
    with matplotlib.rc_context(_STYLE):
        result = _Figure(figsize=(_WIDTH, sum(panel.height + 0.7 for panel in shown)), dpi=110, layout="constrained")
        grid = result.subplots(len(shown), squeeze=False, height_ratios=[panel.height for panel in shown])
        for axes, panel in zip(grid[:, 0], shown, strict=True):
            axes.set_title(panel.title)
            panel.paint(axes)
        if len(panels) > len(shown):
            result.suptitle(f"the first {len(shown)} of {len(panels)} panels")
    if path is not None:
        files.write_bytes(path, _rendered(result, os.path.splitext(path)[1][1:].lower()))
    return result


def _rendered(picture: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        picture.savefig(buffer, format=kind)
    return buffer.getvalue()


def _ticks(axis: Any, scale: Scale, most: int) -> None:
    title, labels = scale
    round_places = MaxNLocator(10, integer=True).tick_values(0, len(labels) - 1)
    places = np.arange(len(labels)) if len(labels) <= most else np.array(round_places, int)
    places = places[(places >= 0) & (places < len(labels))]
    words = [spelling(labels[at])[:30] for at in places]
    axis.set_ticks(places, words, rotation=90 if axis.axis_name == "x" and sum(map(len, words)) > 70 else 0)
    axis.set_label_text(title)


def bars(title: str, values: Mapping[str, float], unit: str, along: str = "") -> Panel:
    def paint(axes: Axes) -> None:
        axes.bar_label(axes.barh(range(len(values)), list(values.values()), color=BLUE), fmt="%.3g", padding=3)
        _ticks(axes.yaxis, (along, list(values)), len(values))
        axes.use_sticky_edges = min(values.values()) >= 0  # or a short bar's number would lie on its name
        axes.margins(x=0.2)
        axes.set(xlabel=unit, ylim=(len(values) - 0.4, -0.6))

    return Panel(title, 0.22 * len(values) + 0.3, paint)


def intervals(title: str, rows: Mapping[str, tuple[float, float, float]], unit: str) -> Panel:
    """A forest plot. Each row is (a value, its lower end, its upper end), and one without ends gets a hollow mark."""

    def paint(axes: Axes) -> None:
        (values, lower, upper), places = np.array(list(rows.values())).T, np.arange(len(rows))
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.hlines(places, lower, upper, color=BLUE)
        axes.scatter(values, places, 18, np.where(np.isnan(lower), "white", BLUE), edgecolors=BLUE, zorder=3)
        _ticks(axes.yaxis, ("", list(rows)), len(rows))
        axes.set(xlabel=unit, ylim=(len(rows) - 0.4, -0.6))

    return Panel(title, 0.22 * len(rows) + 0.3, paint)


def heat_map(
    title: str, values: Array, rows: Scale, columns: Scale, legend: str | Sequence[Any], *, square: bool = False
) -> Panel:
    """A panel with a heat map.

    `legend` is "p", the name of another quantity, or the labels that the values are positions among.
    """

    def paint(axes: Axes) -> None:
        style: dict[str, Any] = {"cmap": "RdBu_r", "norm": CenteredNorm()} if legend == "weight" else {"cmap": "Blues"}
        if not isinstance(legend, str):
            ordered = len(legend) > 10 and not isinstance(legend[0], str)
            palette = matplotlib.colormaps["viridis" if ordered else "tab10" if len(legend) <= 10 else "turbo"]
            spread = np.arange(len(legend)) if len(legend) <= 10 else np.linspace(0, 1, len(legend))
            style = {
                "cmap": ListedColormap(["#edf2f7", BLUE] if len(legend) == 2 else palette(spread)),
                "vmin": -0.5,
                "vmax": len(legend) - 0.5,
            }
        elif legend == "correlation":
            style = {"cmap": "RdBu_r", "vmin": -1, "vmax": 1}
        elif legend == "p":
            style |= {"vmin": 0, "vmax": 1}
        image = axes.imshow(
            np.ma.masked_invalid(values), aspect="equal" if square else "auto", interpolation="nearest", **style
        )
        bar = axes.figure.colorbar(
            image,
            ax=axes,
            fraction=0.04,
            pad=0.02,
            aspect=max(6 * height, 6),
            label=legend if isinstance(legend, str) else "",
        )
        if not isinstance(legend, str):
            _ticks(bar.ax.yaxis, ("", legend), 24)
        _ticks(axes.yaxis, rows, 30)
        _ticks(axes.xaxis, columns, 30)
        for (row, column), value in (
            np.ndenumerate(values) if isinstance(legend, str) and values.shape[1] <= 12 and len(values) <= 16 else ()
        ):
            dark = np.isfinite(value) and sum(image.to_rgba(value)[:3]) < 1.5
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", color="white" if dark else "black")

    height = float(
        np.clip(5.5 * len(values) / values.shape[1], 1, 4.5) if square else np.clip(0.22 * len(values) + 0.4, 0.8, 4.5)
    )
    return Panel(title, height, paint)


def bin_edges(values: Reals) -> Reals:
    """The edges of a histogram's bins. Whole numbers lie at the centres of bins of a whole width."""
    count = int(np.clip(2 * len(values) ** (1 / 3) + 5, 10, 60))
    if (values != values.round()).any():
        return np.histogram_bin_edges(values, count)
    width = np.ceil((np.ptp(values) + 1) / (1.5 * count))
    return np.asarray(np.arange(values.min(), values.max() + width + 1, width) - 0.5)


def histograms(title: str, samples: Mapping[str, Reals], labels: Sequence[Any] | None) -> Panel:
    """The first sample in outline, over any other. With `labels`, the values are positions among those."""

    def paint(axes: Axes) -> None:
        every = np.concatenate(list(samples.values()))
        edges = bin_edges(every) if labels is None else np.arange(len(labels) + 1) - 0.5
        for number, (name, values) in reversed(list(enumerate(samples.items()))):
            shares = np.histogram(values, edges)[0] / max(len(values), 1)
            axes.stairs(shares, edges, fill=bool(number), color=PALE if number else BLUE, linewidth=1.5, label=name)
        if labels is not None:
            _ticks(axes.xaxis, ("", labels), 30)
        axes.legend(frameon=False)
        axes.set(ylabel="share")

    return Panel(title, 1.8, paint)


def curves(title: str, x: Sequence[float], lines: Reals, across: str, up: str) -> Panel:
    """A panel of curves. `lines` is [points] or [points, lines]."""

    def paint(axes: Axes) -> None:
        axes.plot(x, lines, linewidth=1.5 if lines.ndim == 1 else 0.8)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel=across, ylabel=up)

    return Panel(title, 1.8, paint)
