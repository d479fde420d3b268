"""Which panels show a result: bars for a few variables, a heat map along a chain, an image for a grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product

import numpy as np

from fgc.base.arrays import Array, Integers, Reals
from fgc.compiler.schema import Axis, Domains, Schema, spelling
from fgc.plots.canvas import Panel, Scale, bars, curves, heat_map, histograms
from fgc.results.labelled import ByVariable
from fgc.state import ModelState
from fgc.weights import View, ranked

_MOST_BARS = 40


def _flat(scales: Sequence[Scale]) -> Scale:
    """Several axes as one."""
    if len(scales) == 1:
        return scales[0]
    count = math.prod(len(labels) for _, labels in scales)
    cells = product(*(labels for _, labels in scales))
    return ", ".join(title for title, _ in scales), [
        ", ".join(map(spelling, c)) for c in cells
    ] if count < 10_000 else range(count)


def table(values: Reals, scales: list[Scale], title: str, unit: str) -> Panel:
    if values.ndim < 2 and values.size <= _MOST_BARS:
        along, labels = _flat(scales)
        return bars(title, dict(zip(map(spelling, labels), values.ravel().tolist(), strict=True)), unit, along)
    return heat_map(title, values.reshape(-1, values.shape[-1]), _flat(scales[:-1]), scales[-1], unit)


def _by_shape(result: ByVariable) -> tuple[list[str], dict[str, list[Scale]]]:
    """(the single variables, the axes of each other one that is not empty)."""
    scales = {name: list(result.example.axes(name).items()) for name in result if np.size(result[name])}
    return [name for name in scales if not scales[name]], {name: found for name, found in scales.items() if found}


def marginals(result: ByVariable, unit: str) -> Iterator[Panel]:
    singles, arrays = _by_shape(result)
    note = "" if result.report.exact else f" (approximate: {result.report.method})"
    each = (
        (f"{name} = {spelling(label)}", p)
        for name in singles
        for label, p in zip(result.labels(name), result[name].tolist(), strict=True)
        if p > -math.inf
    )
    if values := dict(islice(each, _MOST_BARS)):
        yield bars("marginals" + note + ", the first few" * any(each), values, unit)
    for name, scales in arrays.items():
        labels, values_ = result.labels(name), result[name]
        if len(scales) == 1:
            yield heat_map(name + note, values_.T, (result.example.type(name).name, labels), scales[0], unit)
            continue
        grid, rows = values_.reshape(-1, *values_.shape[-2:]), _flat(scales[:-1])
        if len(labels) == 2 and unit == "p":
            yield heat_map(
                f"p({name} = {spelling(labels[1])}){note}", grid[..., 1], rows, scales[-1], unit, square=True
            )
        else:
            yield heat_map(
                f"the likeliest label of {name}{note}", grid.argmax(axis=-1), rows, scales[-1], labels, square=True
            )


def _labelled(result: ByVariable, rows: Scale, stacked: dict[str, Integers]) -> Iterator[Panel]:
    """Each variable's positions, with a first axis over `rows`."""
    singles, arrays = _by_shape(result)
    singles, arrays = [n for n in singles if n in stacked], {n: v for n, v in arrays.items() if n in stacked}
    if singles:
        words = np.array(
            [list(map(spelling, np.array(result.labels(n), object)[stacked[n]])) for n in singles[:_MOST_BARS]]
        )
        labels, positions = np.unique(words, return_inverse=True)
        yield heat_map(
            "single variables", positions.reshape(words.shape).T, rows, ("", singles[:_MOST_BARS]), labels.tolist()
        )
    for name, scales in arrays.items():
        if len(scales) == 1:
            yield heat_map(name, stacked[name], rows, scales[0], result.labels(name))
        for row, grid in zip(rows[1][:3], stacked[name], strict=False) if len(scales) > 1 else ():
            title = f"{name}, {rows[0]} {row}"
            yield heat_map(
                title,
                grid.reshape(-1, grid.shape[-1]),
                _flat(scales[:-1]),
                scales[-1],
                result.labels(name),
                square=True,
            )


def assignments(results: Sequence[ByVariable], scores: Sequence[float]) -> Iterator[Panel]:
    stacked = {name: np.stack([result.positions(name) for result in results]) for name in results[0]}
    return _labelled(results[0], ("score", [f"{score:.6g}" for score in scores]), stacked)


def samples(result: ByVariable, by_chain: Callable[[Array], Array]) -> Iterator[Panel]:
    stacked = {name: result.positions(name) for name in result.discrete}
    for name in (name for name in result if name not in stacked):
        paths = result[name].reshape(len(result[name]), -1)
        paths, along = (paths[:8].T, "entry") if result[name].ndim > 1 else (paths, "draw")
        yield curves(f"draws of {name}", range(len(paths)), paths, along, name)
    count, chains = len(next(iter(stacked.values()), ())), result.report.chains or 1
    yield from _labelled(result, ("draw", range(1, count + 1)), stacked)
    for name in list(stacked)[:2] if chains > 1 and count >= 2 * chains else ():
        share = (by_chain(stacked[name]) == 0).reshape(chains, count // chains, -1).mean(axis=2)
        title = f"traces of {min(chains, 8)} of the {chains} chains"
        yield curves(
            title,
            range(1, len(share.T) + 1),
            share[:8].T,
            "draw",
            f"share of {name} = {spelling(result.labels(name)[0])}",
        )


def simulated(
    schema: Schema, domains: Domains, given: Mapping[str, Reals], drawn: Mapping[str, Reals]
) -> Iterator[Panel]:
    """The distribution of each variable's draws, beside that of the values which they replace."""
    for name, cells in drawn.items():
        axis, both = schema.fields[name].type, {"simulated": cells} | ({"given": given[name]} if name in given else {})
        has_labels = isinstance(axis, Axis)
        both = {title: each[each >= 0] if has_labels else each[~np.isnan(each)] for title, each in both.items()}
        labels = axis.labels_for({}, domains) if isinstance(axis, Axis) and not axis.sizes else None
        if both["simulated"].size:
            yield histograms(name, both, labels)


def weights(model: ModelState) -> Iterator[Panel]:
    fitted, arrays = model._parameters, View(model._program, model._parameters)
    if model.training and len(history := model.training.history) > 1:
        known = np.isfinite(history).any()  # sampled gradients have no objective
        line, unit = (history, "objective") if known else (model.training.gradient_norms, "gradient norm")
        yield curves("training", range(len(line)), np.array(line), "iteration", unit)
    if singles := {name: float(values) for name, values in arrays.items() if not values.ndim}:
        yield bars("weights", dict(islice(singles.items(), _MOST_BARS)), "weight")
    for name, weight in model._program.weights.items():
        if weight.text_axes and (highest := ranked(model._program, fitted, name, 15)):
            yield bars(
                f"{name}, the highest entries",
                {", ".join(map(spelling, key)): value for key, value in highest},
                "weight",
            )
        elif weight.axes and not weight.text_axes and arrays[name].size:
            scales: list[Scale] = [
                (axis.name, axis.labels_for(fitted.sizes, fitted.domains)) for axis in weight.label_axes
            ]
            yield table(arrays[name], scales, name, "weight")
