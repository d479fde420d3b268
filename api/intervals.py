"""What a summary says of several quantities at once: intervals along a table, and the covariance of the weights."""

from __future__ import annotations

import importlib
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fgc.base.arrays import Array, Reals
from fgc.base.errors import DataError, ModelError, OptionError, Source, Span, listing, nearest
from fgc.compiler import ir
from fgc.compiler.batch import Batch
from fgc.compiler.grounding.evaluate import Evaluator
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.ir import Node
from fgc.compiler.schema import BOOL, Axis, Field, Schema, spelling
from fgc.results import display
from fgc.results.labelled import Displayed
from fgc.runtime import data
from fgc.runtime.core.parameters import Entry
from fgc.runtime.core.report import Report
from fgc.runtime.learning.parameter_vector import Space
from fgc.runtime.learning.uncertainty.quantities import Quantity
from fgc.state import ModelState
from fgc.weights import UnknownName

if TYPE_CHECKING:
    from fgc.plots.canvas import Panel

Written = str | tuple[str, int]  # an expression; or a weight, and the address of one stored entry
_SHOWN, _SHOWN_SIDE, _MOST_CURVES, _PLOTTED = 20, 8, 10, 60


def cut_off(level: float) -> float:
    """The standard errors on each side of an interval."""
    return -NormalDist().inv_cdf((1 - level) / 2)


def percent(level: float) -> str:
    return f"{100 * level:.10g}%"


class Interval(NamedTuple):
    """An estimate, its standard error, and the ends of its interval."""

    value: float
    stderr: float
    lower: float
    upper: float


def columns_of(table: Any) -> dict[str, Array]:
    """The columns of a mapping or a frame. A single value stands for every row."""
    if not isinstance(table, Mapping) and not hasattr(table, "columns"):
        hint = 'as in `of("a + b * dose", {"dose": [1, 2]})`'
        raise OptionError(f"a table is a mapping of columns or a data frame, not {type(table).__name__}", hint=hint)
    names = table if isinstance(table, Mapping) else getattr(table, "column_names", table.columns)
    found = {str(name): np.asarray(table[name]) for name in names}
    counts = {name: len(each) for name, each in found.items() if each.ndim}
    if len(lengths := set(counts.values()) or {1}) > 1 or 0 in lengths:
        given = listing(f"{count:,} of `{name}`" for name, count in counts.items())
        raise DataError(f"the table's columns must have one length, above 0, but it has {given}")
    return {name: each if each.ndim else each.repeat(max(lengths)) for name, each in found.items()}


def quantity_of(
    model: ModelState, space: Space, written: Written, table: Mapping[str, Array] | None = None
) -> Quantity:
    """The table's columns stand for the names that the expression reads, other than those of weights and constants."""
    program, columns = model._program, table or {}
    if not isinstance(written, str):
        entry = ir.with_constant_weights(Node("weight", ir.REAL, (ir.const(written[1]),), written[0]))
        return Quantity(entry, Span(Source("", ""), 0, 0), space, constants(space), {"example": np.arange(1)})
    fields = _fields(model, written, columns)
    factor = program.quantity(written, fields)
    parts, fields = list(factor.body.walk()), {**program.schema.fields, **fields}
    read = {part.detail for part in parts if part.op in ("data", "start")}
    if any(part.op == "state" for part in parts) or (table is None and _reads_examples(factor.body, space)):
        hint = 'a table gives values to the other names, as in `of("a + b * dose", {"dose": [1, 2]})`'
        raise ModelError("this takes an expression of weights and constants, which reads no example", factor.span, hint)
    rows = _rows({name: fields[name] for name in fields if name in read}, columns, space)
    sizes = {**dict.fromkeys(program.schema.sizes, 1), **space.sizes}  # each row is a sequence of one step
    rows = replace(rows, sizes={name: np.full(rows.count, size) for name, size in sizes.items()})
    return Quantity(factor.body, factor.span, space, rows, {"example": np.arange(rows.count)})


def derived(model: ModelState, space: Space, most: int) -> Iterator[tuple[list[str], Quantity]]:
    """For each `let` that reads no data: the titles of the entries that pass its guard, and those entries."""
    for let in model._program.lets.values():
        if any(_reads_examples(node, space) for node in (let.value, *map(ir.count, let.axes))):
            continue
        evaluator = Evaluator(Inputs(table := constants(space), space.keys), let.span)
        loops = [ir.loop(index, ir.ZERO, ir.count(index.detail[2])) for index in let.indices]
        frame = evaluator.through(evaluator.examples(), [*loops, let.guard])
        rows = {key: frame.full(frame.columns[key])[:most] for key in ("example", *let.indices)}
        labels = [
            (axis.labels_for(space.sizes, space.domains), rows[i])
            for axis, i in zip(let.axes, let.indices, strict=True)
        ]
        entries = (Entry(let.name, tuple(each[at[k]] for each, at in labels), k) for k in range(len(rows["example"])))
        body = ir.with_constant_weights(ir.real(let.value))
        yield [entry.title for entry in entries], Quantity(body, let.span, space, table, rows)


def _reads_examples(body: Node, space: Space) -> bool:
    return any(
        n.op in ("state", "data", "start") or (n.op == "size" and n.detail not in space.sizes) for n in body.walk()
    )


def constants(space: Space, count: int = 1) -> Batch:
    """Examples that hold nothing but the sizes and labels of the weights."""
    return Batch(count, {name: np.full(count, size) for name, size in space.sizes.items()}, {}, domains=space.domains)


def _fields(model: ModelState, expression: str, columns: Mapping[str, Array]) -> dict[str, Field]:
    """The columns that it names without a subscript, as data with one value a row."""
    program, found = model._program, {}
    for name in set(re.findall(r"\b(\w+)\b(?!\s*[\[(\"'])", expression)) & columns.keys():
        if (field := program.schema.fields.get(name)) is None:
            found[name] = Field(name, "data", (), _type_of(model, name, columns[name]))
        elif field.axes or field.role != "data":
            found[name] = Field(name, "data", (), field.type, field.column if not field.axes else None)
    return found


def _type_of(model: ModelState, name: str, values: Array) -> Any:
    """Words are labels of the first axis of a weight that has them all."""
    if values.dtype.kind in "fiu":
        return "real" if values.dtype.kind == "f" else "int"
    words, known = set(map(spelling, values.ravel().tolist())), model._parameters
    axes = (axis for weight in model._program.weights.values() for axis in weight.label_axes if not axis.is_range)
    fitting = (axis for axis in (BOOL, *axes) if words <= set(map(spelling, axis.labels_for({}, known.domains))))
    return next(fitting, "text")


def _rows(fields: Mapping[str, Field], columns: Mapping[str, Array], space: Space) -> Batch:
    """One example for each row of the table."""
    count = max(map(len, columns.values()), default=1)
    if not fields:
        return constants(space, count)

    def of_a_row(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(axis for axis in axes if axis.sizes <= space.sizes.keys())

    fields = {name: replace(field, role="data", axes=of_a_row(field.axes)) for name, field in fields.items()}
    fields = {name: replace(field, column=None) if name in columns else field for name, field in fields.items()}
    schema = Schema(fields, dict.fromkeys(space.sizes))
    for name in (name for name, field in fields.items() if name not in columns and not (field.column or field.axes)):
        raise DataError(f"the table has no column `{name}`", hint=nearest(name, columns))
    source: Any = {name: columns[name] for name in fields if name in columns}
    if len(source) < len(fields):  # which come from columns of other names
        source = importlib.import_module("pyarrow").table({n: each for n, each in columns.items() if each.ndim == 1})
    batch = data.read(schema, source, domains=space.domains, sizes=space.sizes)
    for name, labels in batch.unseen.items():
        raise DataError(f"`{name}` has labels that training never saw: {listing(labels)}")
    return batch


@dataclass(frozen=True, eq=False, repr=False)
class Intervals(Displayed):
    """An expression's estimates and intervals over a table.

    `value`, `stderr`, `lower` and `upper` have an entry for each row of `table`.
    """

    expression: str
    table: Mapping[str, Array]
    value: Reals
    stderr: Reals
    lower: Reals
    upper: Reals
    level: float
    report: Report
    _read: Sequence[str]  # the columns that the expression may depend on

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        found = {name: getattr(self, name) for name in Interval._fields}
        titles = [f"{name} given" if name in found else name for name in self.table]
        columns = (each.tolist() for each in (*self.table.values(), *found.values()))
        return [*titles, *found], list(zip(*columns, strict=True))

    def as_dict(self) -> dict[str, Any]:
        """The intervals for JSON, in which NaN becomes `None`."""
        header, rows = self.rows()
        found = [dict(zip(header, row, strict=True)) for row in rows]
        return dict(display.for_json({"expression": self.expression, "level": self.level, "rows": found}))

    def _lines(self) -> list[str]:
        (header, rows), given = self.rows(), len(self.table)
        cells = [[*map(display.cell, row[:given]), *map(display.figure, row[given:])] for row in rows[:_SHOWN]]
        more = [f"... {len(rows):,} rows in all"] * (len(rows) > _SHOWN)
        return [*display.in_columns([list(map(display.cell, header)), *cells]), *more, self._note]

    @property
    def _note(self) -> str:
        return f"Of {display.cell(self.expression)}. Intervals hold {percent(self.level)}."

    def _caption(self) -> str:
        return f"{self._note} [{self.report}]"

    def _size(self) -> int:
        return len(self.value)

    def _panels(self) -> list[Panel]:
        """Curves along the number that varies most, one for each case of the other columns; or else a forest plot."""
        from fgc.plots import canvas, statistics

        flat = {name: self.table[name] for name in self._read if self.table[name].ndim == 1}
        counts = {name: len(set(each.tolist())) for name, each in flat.items()}
        varying = [name for name in flat if counts[name] > 1]
        across = max(
            (n for n in varying if flat[n].dtype.kind in "fiu" and counts[n] > 3), key=counts.__getitem__, default=None
        )

        def cases(names: list[str]) -> list[str]:
            each = zip(*([f"{name} = {display.cell(x)}" for x in flat[name].tolist()] for name in names), strict=True)
            return [", ".join(case) for case in each] or [""] * len(self.value)

        title, others = (
            f"estimate and {percent(self.level)} interval",
            np.array(cases([n for n in varying if n != across])),
        )
        if across and len(names := dict.fromkeys(others.tolist())) <= min(_MOST_CURVES, len(others) // 3):
            every = np.array([flat[across], self.value, self.lower, self.upper])[:, order := np.argsort(flat[across])]
            curves = {name: every[:, others[order] == name] for name in names}
            return [statistics.bands(textwrap.shorten(self.expression, 80), curves, across, title)]
        titles = [case or f"row {number + 1}" for number, case in enumerate(cases(varying)[:_PLOTTED])]
        rows = dict(zip(titles, zip(self.value, self.lower, self.upper, strict=True), strict=False))
        title += f", the first {_PLOTTED} of {len(self.value):,}" * (len(self.value) > _PLOTTED)
        return [canvas.intervals(title, rows, self.expression)]


@dataclass(frozen=True, eq=False, repr=False)
class Covariance(Displayed):
    """A covariance matrix.

    It acts as its array, `values`, and `covariance["a", "b[0]"]` is one entry. NaN marks one without an error.
    """

    labels: Sequence[str]
    values: Reals
    report: Report

    @property
    def correlation(self) -> Reals:
        with np.errstate(all="ignore"):
            errors = np.sqrt(self.values.diagonal())
            return np.asarray(self.values / errors / errors[:, None])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Reals:
        return self.values.astype(dtype or float)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, key: Any) -> Any:
        return self.values[tuple(map(self._place, key)) if isinstance(key, tuple) else self._place(key)]

    def _place(self, key: Any) -> Any:
        if not isinstance(key, str):
            return key
        for place, label in enumerate(self.labels):
            if label.replace(", ", ",") == key.replace(", ", ","):
                return place
        raise UnknownName(f"`{key}` is no free entry of a weight", hint=nearest(key, self.labels))

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        return ["weight", *self.labels], [(a, *row) for a, row in zip(self.labels, self.values.tolist(), strict=True)]

    def to_frame(self) -> Any:
        """A square pandas frame, with the labels on both axes."""
        frame = super().to_frame()
        frame.index = list(self.labels)
        return frame.iloc[:, 1:]

    def as_dict(self) -> dict[str, Any]:
        """The matrix for JSON, in which NaN becomes `None`."""
        return dict(display.for_json({"labels": list(self.labels), "values": self.values}))

    def _lines(self) -> list[str]:
        labels, corner = list(map(display.cell, self.labels[:_SHOWN_SIDE])), self.values[:_SHOWN_SIDE, :_SHOWN_SIDE]
        rows = [[label, *map(display.figure, row)] for label, row in zip(labels, corner.tolist(), strict=True)]
        return display.in_columns([["", *labels], *rows]) + [f"... {len(self):,} weights in all"] * (
            len(self) > len(rows)
        )

    def _size(self) -> int:
        return len(self)

    def _panels(self) -> list[Panel]:
        from fgc.plots.canvas import heat_map

        known = np.flatnonzero(self.values.diagonal() > 0)
        scale, values = ("", [self.labels[k] for k in known.tolist()]), self.correlation[np.ix_(known, known)]
        return [heat_map("correlation of the estimates", values, scale, scale, "correlation")] * bool(len(known))
