"""Models and results as text to be read at a glance. What is long is shortened, and says so."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fgc.base.arrays import Array, Reals
from fgc.compiler.ir.program import Program
from fgc.compiler.schema import Axis, Label, spelling
from fgc.results.labelled import ByVariable
from fgc.state import ModelState
from fgc.weights import View, ranked

_ROWS, _COLUMNS, _WIDTH, _WEIGHTS = 32, 10, 100, 16


def summary(program: Program) -> str:
    def declared(name: str, axes: Sequence[Axis | None]) -> str:
        return name + (f"[{', '.join(axis.name if axis else 'text' for axis in axes)}]" if axes else "")

    fields = program.schema.fields.values()
    typed = {f.name: f"{declared(f.name, f.axes)}: {getattr(f.type, 'name', f.type)}" for f in fields}
    factors = len(program.network.start) - 1 if program.network else len(program.factors)
    parts = {
        "sizes": list(program.schema.sizes),
        "data": [typed[field.name] for field in fields if field.role == "data"],
        "variables": [field.name if program.network else typed[field.name] for field in fields if field.role != "data"],
        "weights": [declared(name, weight.axes) for name, weight in program.weights.items() if not program.network],
        "factors": [f"{factors:,} {'table' if program.network else 'line'}{'s' * (factors != 1)}"],
    }
    rows = [[title, _joined(items, ", ")] for title, items in parts.items() if items]
    return "\n".join([f"model {program.source.name}", *_indented(aligned(rows))])


def weights(model: ModelState) -> str:
    rows = []
    for name, values in View(model._program, model._parameters).items():
        if not values.ndim:
            rows.append([name, f"{values:.6f}"])
        elif values.size <= _WEIGHTS and not model._program.weights[name].text_axes:
            known = model._parameters
            axes = [axis.labels_for(known.sizes, known.domains) for axis in model._program.weights[name].label_axes]
            shown = np.flatnonzero(known.passing(model._program.weights[name], values.shape)).tolist()
            rows += [[name + _subscripts(axes, k), f"{values.flat[k]:.6f}"] for k in shown]
        else:
            highest = ranked(model._program, model._parameters, name, 3)
            top = [f"[{', '.join(map(_word, labels))}] {value:.3f}" for labels, value in highest]
            rows.append([name, f"{np.count_nonzero(values):,} not 0" + f"; highest: {', '.join(top)}" * bool(top)])
    return "\n".join(aligned(rows))


def table(labels: Mapping[str, Sequence[Label]], values: Reals) -> list[str]:
    axes, flat = list(labels.values()), values.ravel()
    rows = [[*map(_word, _labels_at(axes, k)), f"{flat[k]:.6f}"] for k in _some(len(flat))]
    return _with_gap(aligned([[*labels, "p"], *rows]), len(flat), "rows")


def distributions(result: ByVariable, digits: int) -> list[str]:
    return _by_variable(result, lambda name: _distribution(result, name, f"{{:.{digits}f}}"))


def draws(result: ByVariable) -> list[str]:
    return _by_variable(result, lambda name: _draws(result, name))


def assignment(result: ByVariable, score: float) -> list[str]:
    return [*_by_variable(result, lambda name: _labelled(name, np.asarray(result[name]))), f"score {score:.6f}"]


def ranking(count: int, lines_of: Callable[[int], list[str]]) -> list[str]:
    return _shortened(count, lambda k: [f"{k + 1}.", *_indented(lines_of(k))], "assignments", 10)


def _by_variable(result: ByVariable, lines_of: Callable[[str], list[str]]) -> list[str]:
    names = list(result)
    return _shortened(len(names), lambda k: lines_of(names[k]), "variables")


def _distribution(result: ByVariable, target: str, form: str) -> list[str]:
    labels = result.labels(target)
    axes, values = list(result.example.axes(target).values()), result[target]
    rows = values.reshape(math.prod(values.shape[:-1]), len(labels))

    def spelt(row: Reals) -> str:
        kept = range(len(row)) if len(row) <= _COLUMNS else np.argsort(-row, kind="stable")[:4]
        return "  ".join(f"{_word(labels[k])} {form.format(row[k])}" for k in kept) + "  ..." * (len(row) > _COLUMNS)

    if not axes:
        return [f"{target}: {spelt(rows[0])}"]
    wide = len(labels) > _COLUMNS
    header = [target, "the highest few"] if wide else [target, *map(_word, labels)]
    body = [
        [_subscripts(axes, k), *([spelt(rows[k])] if wide else map(form.format, rows[k]))] for k in _some(len(rows))
    ]
    return _with_gap(aligned([header, *body]), len(rows), "entries")


def _draws(result: ByVariable, target: str) -> list[str]:
    draws = result[target]
    if draws.ndim < 3:
        return _labelled(target, draws)
    return _shortened(len(draws), lambda k: _labelled(f"{target}, draw {k + 1}", draws[k]), "draws", 3)


def _labelled(title: str, labels: Array) -> list[str]:
    """Truth values in arrays are 0 and 1, which show a pattern better than words do."""
    if not labels.ndim:
        return [f"{title} = {_word(labels.item())}"]
    rows = labels.reshape(math.prod(labels.shape[:-1]), labels.shape[-1])

    def line(k: int) -> list[str]:
        return [
            _joined(
                [_word(int(x) if isinstance(x, bool) else x) for x in rows[k, :_WIDTH].tolist()], " ", rows.shape[1]
            )
        ]

    if labels.ndim == 1:
        return [f"{title} = {line(0)[0]}"]
    return [f"{title} ({' x '.join(map(str, labels.shape))}) =", *_indented(_shortened(len(rows), line, "rows"))]


def _word(label: Label | float) -> str:
    text = f"{label:.6g}" if isinstance(label, float) else spelling(label)
    return text if text.isprintable() and text.strip() else ascii(text)


def _labels_at(axes: Sequence[Sequence[Label]], cell: int) -> list[Label]:
    return [axis[int(at)] for axis, at in zip(axes, np.unravel_index(cell, list(map(len, axes))), strict=True)]


def _subscripts(axes: Sequence[Sequence[Label]], cell: int) -> str:
    return f"[{', '.join(map(_word, _labels_at(axes, cell)))}]"


def _some(count: int, most: int = _ROWS) -> range:
    return range(count if count <= most else min(most, 10))


def _with_gap(lines: list[str], count: int, nouns: str, most: int = _ROWS) -> list[str]:
    return lines + [f"... {count:,} {nouns} in all"] * (count > most)


def _shortened(count: int, lines_of: Callable[[int], list[str]], nouns: str, most: int = _ROWS) -> list[str]:
    return _with_gap([line for k in _some(count, most) for line in lines_of(k)], count, nouns, most)


def _joined(words: Sequence[str], gap: str, count: int | None = None) -> str:
    kept = max(1, int(np.searchsorted(np.cumsum([len(word) + len(gap) for word in words]), _WIDTH)))
    count = len(words) if count is None else count
    return gap.join(words[:kept]) + f" ... {count:,} in all" * (kept < count)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def in_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """The rows as lines, with the first column aligned to the left and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows]


def cell(value: Any) -> str:
    """One value of a table, which is empty for a gap and short for an array."""
    if isinstance(value, list | np.ndarray):
        return _joined([cell(each) for each in np.ravel(np.array(value, object))[:6].tolist()], " ", np.size(value))
    return "" if value is None or value != value else _word(value)


def figure(number: float) -> str:
    """A number to six digits, and empty for NaN."""
    return "" if number != number else f"{number:#.6g}"


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def for_json(value: Any) -> Any:
    """The value for JSON, which has no arrays and no infinity: that becomes null."""
    if isinstance(value, Mapping):
        return {name: for_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_json(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | float):
        array = np.asarray(value)
        finite = array.dtype.kind != "f" or np.isfinite(array).all()
        return (array if finite else np.where(np.isfinite(array), array, np.array(None))).tolist()
    return value
