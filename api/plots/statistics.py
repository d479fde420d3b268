"""The panels of what follows a fit: residuals, effects, profiles, criteria, and the components of a mixture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy import special

from fgc.base.arrays import Integers, Reals
from fgc.plots.canvas import BLUE, GREY, PALE, Panel

_MOST_POINTS = 4000
_BAND: Any = {"color": BLUE, "alpha": 0.15, "linewidth": 0}


def _colour(number: int) -> tuple[float, float, float, float]:
    return matplotlib.colormaps["tab10"](number % 10)


def quantiles(title: str, values: Reals) -> Panel:
    """A QQ plot against the standard normal, in the pointwise 95% band of its order statistics."""

    def paint(axes: Axes) -> None:
        count = len(values)
        reach = -special.ndtri(0.5 / count)  # of many, the points shown are evenly spaced, so that the tails are whole
        chosen = special.ndtr(np.linspace(-reach, reach, _MOST_POINTS)) * count
        ranks = np.arange(count) if count <= _MOST_POINTS else np.unique(chosen.astype(int).clip(0, count - 1))
        expected = special.ndtri((ranks + 0.5) / count)
        lower, upper = (special.ndtri(special.betaincinv(ranks + 1, count - ranks, p)) for p in (0.025, 0.975))
        axes.fill_between(expected, lower, upper, **_BAND)
        axes.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
        axes.scatter(expected, np.sort(values)[ranks], 9, BLUE, linewidths=0)
        axes.set(xlabel="standard normal quantile", ylabel="residual")

    return Panel(title, 3.0, paint)


def autocorrelation(title: str, values: Reals, pairs: Integers) -> Panel:
    """Autocorrelations at the lags from 1, with the 95% band of independent values. Each has that many pairs."""

    def paint(axes: Axes) -> None:
        lags, reach = np.arange(1, len(values) + 1), 1.96 / np.sqrt(pairs)
        edges = np.arange(len(values) + 1) + 0.5
        axes.stairs(reach, edges, baseline=-reach, fill=True, **_BAND)
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.vlines(lags, 0, values, color=BLUE, linewidth=2)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.use_sticky_edges = False
        axes.set(xlabel="lag", ylabel="autocorrelation", xlim=(0.5, len(values) + 0.5))

    return Panel(title, 1.6, paint)


def bands(title: str, curves: Mapping[str, Reals], across: str, up: str) -> Panel:
    """Each curve is [4, points]: x, the value, and the ends of its interval. One without a name has no legend."""

    def paint(axes: Axes) -> None:
        for number, (name, (x, value, lower, upper)) in enumerate(curves.items()):
            colour = _colour(number) if name else BLUE
            axes.fill_between(x, lower, upper, **{**_BAND, "color": colour})
            axes.plot(x, value, color=colour, label=name)
        if any(curves):
            axes.legend(frameon=False)
        axes.set(xlabel=across, ylabel=up)

    return Panel(title, 2.8, paint)


def profile(title: str, name: str, points: Reals, cut: float, ends: Sequence[float]) -> Panel:
    """A panel with a profile likelihood.

    `points` is [2, points]: values and log likelihoods. The interval's `ends` are where those cross the `cut`.
    """

    def paint(axes: Axes) -> None:
        axes.plot(*points, color=BLUE, marker="o", markersize=2.5)
        axes.axhline(cut, color=GREY, linewidth=0.8, linestyle="--")
        for end, side in zip(ends, ("left", "right"), strict=True):
            if points[0].min() <= end <= points[0].max():
                axes.axvline(end, color=GREY, linewidth=0.8)
                axes.text(end, 0.03, f" {end:.4g} ", transform=axes.get_xaxis_transform(), ha=side)
        axes.ticklabel_format(useOffset=False)
        axes.set(xlabel=name, ylabel="profile log likelihood")

    return Panel(title, 2.8, paint)


def criteria(title: str, names: Sequence[str], values: Mapping[str, Reals], across: str) -> Panel:
    """A line for each criterion, with a ring about its least value."""

    def paint(axes: Axes) -> None:
        for number, (name, each) in enumerate(values.items()):
            axes.plot(each, marker="o", markersize=4, color=_colour(number), label=name)
            if np.isfinite(each).any():
                axes.scatter(np.nanargmin(each), np.nanmin(each), 120, "none", edgecolors=[_colour(number)])
        axes.set_xticks(range(len(names)), [name[:30] for name in names])
        axes.legend(frameon=False)
        axes.set(xlabel=across, ylabel="criterion; the lowest is ringed")

    return Panel(title, 2.6, paint)


def mixture(title: str, values: Reals, edges: Reals, x: Reals, densities: Mapping[str, Reals], across: str) -> Panel:
    """A histogram under the densities of the components, each times its share, and their sum."""

    def paint(axes: Axes) -> None:
        heights = np.histogram(values, edges)[0] / (len(values) * np.diff(edges))
        axes.stairs(heights, edges, fill=True, color=PALE)
        for number, (name, density) in enumerate(densities.items()):
            axes.plot(x, density, color=_colour(number), label=name)
        total = np.sum(list(densities.values()), axis=0)
        axes.plot(x, total, color="black", linewidth=0.9, linestyle="--", label="all")
        axes.legend(frameon=False, ncols=1 + len(densities) // 8)
        axes.set(
            xlabel=across, ylabel="density", ylim=(0, 1.1 * np.clip(total.max(), heights.max(), 2 * heights.max()))
        )

    return Panel(title, 2.4, paint)


def decoded(title: str, values: Reals, states: Integers, names: Sequence[str], starts: Integers, up: str) -> Panel:
    """A series with each point in the colour of its state. A new example begins at each of `starts`."""

    def paint(axes: Axes) -> None:
        steps = np.arange(len(values))
        axes.plot(np.insert(steps, starts, starts), np.insert(values, starts, np.nan), color=GREY, linewidth=0.5)
        for start in starts if len(starts) <= 30 else ():
            axes.axvline(start - 0.5, color=GREY, linewidth=0.8, linestyle=":")
        for number, name in enumerate(names):
            own = states == number
            axes.scatter(steps[own], values[own], 9, [_colour(number)], linewidths=0, zorder=3, label=name)
        axes.legend(frameon=False, ncols=min(len(names), 5), loc="lower right", bbox_to_anchor=(1, 0.97), markerscale=2)
        axes.set(xlabel="row", ylabel=up)

    return Panel(title, 2.0, paint)
