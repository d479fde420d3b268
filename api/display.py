"""Models and results as text to be read at a glance. What is long is shortened, and says so."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fgc.base.arrays import Array
from fgc.compiler.program import Program
from fgc.compiler.schema import Axis, Label, spelling
from fgc.results import Assignment, ByVariable, Estimate, Marginals, MaxMarginals, Result, Samples, Table

if TYPE_CHECKING:
    from fgc.model import Model

_ROWS, _COLUMNS, _WIDTH, _WEIGHTS = 32, 10, 100, 16


def shown(result: Result | list[Assignment]) -> str:
    """With the report last."""
    if isinstance(result, list):
        lines = _shortened(len(result), lambda k: [f"{k + 1}.", *_indented(_assignment(result[k]))], "assignments", 10)
        return "\n".join([*lines, f"[{result[0].report}]"])
    if isinstance(result, Estimate):
        lines = [_estimate(result)]
    elif isinstance(result, Table):
        lines = _table(result)
    elif isinstance(result, Assignment):
        lines = _assignment(result)
    else:
        assert isinstance(result, ByVariable)
        names, each = list(result), _draws if isinstance(result, Samples) else _distribution
        lines = _shortened(len(names), lambda k: each(result, names[k]), "variables")
    return "\n".join([*lines, f"[{result.report}]"])


def summary(program: Program) -> str:
    def declared(name: str, axes: Sequence[Axis | None]) -> str:
        return name + (f"[{', '.join(axis.name if axis else 'text' for axis in axes)}]" if axes else "")

    fields = program.schema.fields.values()
    typed = {f.name: f"{declared(f.name, f.axes)}: {getattr(f.type, 'name', f.type)}" for f in fields}
    factors = len(program.network.start) - 1 if program.network else len(program.factors)
    parts = {
        "sizes": list(program.schema.sizes),
        "data": [typed[field.name] for field in fields if field.role == "data"],
        "variables": [field.name if program.network else typed[field.name] for field in fields if field.role == "var"],
        "weights": [declared(name, weight.axes) for name, weight in program.weights.items()],
        "factors": [f"{factors:,} {'table' if program.network else 'line'}{'s' * (factors != 1)}"],
    }
    rows = [[title, _joined(items, ", ")] for title, items in parts.items() if items]
    return "\n".join([f"model {program.source.name}", *_indented(_aligned(rows))])


def weights(model: Model) -> str:
    rows = []
    for name, values in model.weights.items():
        if not values.ndim:
            rows.append([name, f"{values:.6f}"])
        elif values.size <= _WEIGHTS and not model._program.weights[name].text_axes:
            known = model._parameters
            axes = [axis.labels_for(known.sizes, known.domains) for axis in model._program.weights[name].label_axes]
            rows += [[name + _subscripts(axes, k), f"{value:.6f}"] for k, value in enumerate(values.ravel().tolist())]
        else:
            top = [f"[{', '.join(map(_word, labels))}] {value:.3f}" for labels, value in model.ranked(name, 3)]
            rows.append([name, f"{np.count_nonzero(values):,} not 0" + f"; highest: {', '.join(top)}" * bool(top)])
    return "\n".join(_aligned(rows))


def _estimate(result: Estimate) -> str:
    text = f"{result.value:.6f}" + (f" ± {result.stderr:.2g}" if result.stderr else "")
    bounds = {"at least": result.lower, "at most": result.upper}
    known = [f"{word} {bound:.6f}" for word, bound in bounds.items() if bound is not None and math.isfinite(bound)]
    return text if result.report.exact or not known else f"{text} ({', '.join(known)})"


def _table(result: Table) -> list[str]:
    axes, flat = list(result.axes.values()), result.table.ravel()
    rows = [[*map(_word, _labels_at(axes, k)), f"{flat[k]:.6f}"] for k in _some(len(flat))]
    return _with_gap(_aligned([[*result.axes, "p"], *rows]), len(flat), "rows")


def _distribution(result: Marginals | ByVariable, target: str) -> list[str]:
    form, labels = "{:.4f}" if isinstance(result, MaxMarginals) else "{:.6f}", result.labels(target)
    axes, values = list(result.example.axes(target).values()), result[target]
    rows = values.reshape(math.prod(values.shape[:-1]), len(labels))

    def spelt(row: Array) -> str:
        kept = range(len(row)) if len(row) <= _COLUMNS else np.argsort(-row, kind="stable")[:4]
        return "  ".join(f"{_word(labels[k])} {form.format(row[k])}" for k in kept) + "  ..." * (len(row) > _COLUMNS)

    if not axes:
        return [f"{target}: {spelt(rows[0])}"]
    wide = len(labels) > _COLUMNS
    header = [target, "the highest few"] if wide else [target, *map(_word, labels)]
    body = [
        [_subscripts(axes, k), *([spelt(rows[k])] if wide else map(form.format, rows[k]))] for k in _some(len(rows))
    ]
    return _with_gap(_aligned([header, *body]), len(rows), "entries")


def _assignment(result: Assignment) -> list[str]:
    names = list(result)
    lines = _shortened(len(names), lambda k: _labelled(names[k], np.asarray(result[names[k]])), "variables")
    return [*lines, f"score {result.score:.6f}"]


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


def _word(label: Label) -> str:
    text = spelling(label)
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


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def plain(value: Any) -> Any:
    """For JSON, which has no arrays and no infinity: that becomes null."""
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | float):
        array = np.asarray(value)
        finite = array.dtype.kind != "f" or np.isfinite(array).all()
        return (array if finite else np.where(np.isfinite(array), array, np.array(None))).tolist()
    return value
