"""From what the sources gave to a validated batch: domains, shapes, then each name's cells by its declared type."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array, Integers, distinct, offsets, owners, runs
from fgc.base.errors import LimitError, ModelWarning, caller_level, listing, nearest
from fgc.compiler.batch import MISSING, Batch, Column, Position, Repeated
from fgc.compiler.schema import Axis, Domains, Field, Schema, composed, spelling
from fgc.runtime.core.reading import ReadOptions
from fgc.runtime.data import cleaning, labels, scalars
from fgc.runtime.data.bags import bags
from fgc.runtime.data.cells import CellFault, Cells, Given, Place, Tiled, chained, shown
from fgc.runtime.data.labels import Context
from fgc.runtime.data.parts import SourcePart, names_key
from fgc.runtime.data.sizes import check_shape, solve
from fgc.runtime.data.tables import titles

_NEEDED = (
    "data may be missing only where just the `~` of missing entries reads it; "
    "the option `drop_incomplete` leaves other such examples out"
)


def assemble(
    schema: Schema,
    fields: Mapping[str, Field],
    part: SourcePart,
    domains: Domains,
    grow: bool,
    sizes: Mapping[str, int],
    options: ReadOptions,
) -> Batch:
    """The batch of a part's examples. Labels that an open domain lacks are added to it, or else counted."""
    check_complete(schema, part)
    relabel(schema, part, options)
    domains = _grown(fields, part, domains, options) if grow else domains
    context = prepare(schema, fields, part, domains, sizes)
    context.allow_unseen = True
    return convert(schema, part, context, drop=options.drop_incomplete)


def relabel(schema: Schema, part: SourcePart, options: ReadOptions) -> None:
    if not (options.missing or options.label_names or options.sets is not None):
        return
    cleaning.check_names(schema.fields, options)
    for name in [name for name in part.values if name in schema.fields]:
        part.values[name] = cleaning.relabelled(schema.fields[name], part.values[name], options)


def check_complete(schema: Schema, part: SourcePart, promised: Mapping[str, object] = {}) -> None:
    for name, field in schema.fields.items():
        if field.role == "data" and name not in part.values and name not in promised:
            column = f"it is read from column {listing(map(shown, titles(field)))}" if field.column else None
            hint = nearest(str(titles(field)[0]), part.unused) or column
            if not (hint or part.values or part.place(0).file):
                hint = f"give it as `--data {name}=FILE`, in a `load` line, or as `model.given({name}=...)`"
            raise Place(part.place(0).file).error(f"the data `{name}` is not given", hint)
    if part.unused:
        absent = (field for name, field in schema.fields.items() if name not in part.values and name not in promised)
        _warn_of_misspelling(part, [str(title) for field in absent for title in titles(field)][:1000])


def _warn_of_misspelling(part: SourcePart, columns: list[str]) -> None:
    """A variable that no source gives is hidden, so a slip in its column's name would change answers in silence."""
    for column in part.unused[:100] if columns else ():
        if hint := nearest(column[:100], columns):
            where = f" of {file}" if (file := part.place(0).file) else ""
            warnings.warn(f"the column {shown(column)}{where} is ignored; {hint}", ModelWarning, caller_level())
            return


def _grown(fields: Mapping[str, Field], part: SourcePart, domains: Domains, options: ReadOptions) -> Domains:
    """The domains, with the labels that the part adds. One warning names all those that look like a slip."""
    found: dict[str, set[str]] = {}
    doubts: list[str] = []
    for name, given in part.values.items():
        axis = fields[name].type
        if isinstance(axis, Axis) and axis.open is not None:
            spellings = found.setdefault(axis.open, set(map(spelling, domains.get(axis.open, ()))))
            known = set(map(composed, spellings))
            try:
                given.cells = given.cells.shared()
                new = set(labels.spellings_in(fields[name], axis, given.cells, domains)) - known
            except CellFault as fault:
                raise given.error(fault) from None
            doubts += [f"in `{name}`, {doubt}" for doubt in cleaning.suspects(fields[name], given, new, known, options)]
            spellings.update(new)
    if doubts:
        Place(part.place(0).file).warn(
            "some labels may not be meant as classes of their own", "\n   = ".join(doubts[:12])
        )
    return {**domains, **{name: labels.sorted_labels(spellings) for name, spellings in found.items()}}


def prepare(
    schema: Schema, fields: Mapping[str, Field], part: SourcePart, domains: Domains, sizes: Mapping[str, int]
) -> Context:
    """Settles the sizes and the names of positions, and leaves every value of the part with its declared shape."""
    context = Context(solve(schema, fields, part, sizes), domains)
    for name, given in part.values.items():
        if fields[name].axes:
            check_shape(fields[name], given, context.sizes, domains)
            if given.shapes.min() < 0:
                part.values[name] = filled(fields[name], given, context)
    for size in schema.sizes:
        if (names := part.values.get(names_key(size))) is not None:
            context.names[size] = column = _column(fields[names_key(size)], names, context)
            for cell in np.flatnonzero(context.gaps.get(names_key(size), ()))[:1].tolist():
                raise names.error(CellFault(cell, f"the name of a position of `{size}` is missing"))
            first, code = distinct([labels.named_positions(column, len(context.vocabulary))])
            if len(first) < len(code):
                again = int(np.argmax(first[code] != np.arange(len(code))))
                raise names.error(CellFault(again, f"{shown(names.cells[again])} names two positions of `{size}`"))
    return context


def filled(field: Field, given: Given, context: Context) -> Given:
    """A field's given values, with missing cells in the examples that gave none."""
    shapes = np.empty_like(given.shapes)
    for k, axis in enumerate(field.axes):
        shapes[:, k] = axis.extent(context.sizes, context.domains)
    if shapes.prod(axis=1, dtype=np.float64).sum() > limits.CELLS:
        raise LimitError(f"`{field.name}` would have more than {limits.CELLS} cells")
    start, held = offsets(shapes.prod(axis=1)), np.diff(given.start)
    if start[-1] == len(given.cells):
        return Given(given.cells, shapes, given.where)
    source = np.full(start[-1], len(given.cells))
    source[runs(start[:-1], held)] = np.arange(len(given.cells))
    return Given(chained([given.cells, Cells([None])]).take(source), shapes, given.where)


def convert(schema: Schema, part: SourcePart, context: Context, *, drop: bool = False) -> Batch:
    fields = schema.fields
    starts: dict[tuple[Axis, ...], Integers] = {}  # columns of one shape share theirs
    columns = {}
    for name, given in ((name, given) for name, given in part.values.items() if name in fields):
        if (axes := fields[name].axes) not in starts:
            starts[axes] = given.start
        columns[name] = _column(fields[name], given, context, starts[axes])
    words, place = list(context.vocabulary), partial(_described, part.place)
    domains, gaps = dict(context.domains), {n: Column(marks, columns[n].start) for n, marks in context.gaps.items()}
    batch = Batch(part.count, context.sizes, columns, words, domains, context.names, context.unseen, place, gaps)
    return _despite_gaps(schema, part, batch, drop) if gaps else batch


def _despite_gaps(schema: Schema, part: SourcePart, batch: Batch, drop: bool) -> Batch:
    """Refuses a gap in the data that the likelihood needs, or else leaves its example out."""
    from fgc.compiler.grounding import data_gaps

    needed = {name: marks.values for name, marks in batch.gaps.items()}
    if schema.factors is not None:
        needed, unknown = data_gaps.traced(schema, schema.factors, batch)
        batch = replace(batch, gaps={**batch.gaps, **unknown})
    incomplete = np.zeros(batch.count, bool)
    for name, marks in needed.items():
        for cell in np.flatnonzero(marks)[: 0 if drop else 1].tolist():
            value = part.values[name].cells[cell]
            what = "NaN" if isinstance(value, float | np.floating) or value in ("nan", "NaN") else "missing"
            raise part.values[name].error(CellFault(cell, f"the data `{name}` is {what}", _NEEDED))
        incomplete[owners(batch.gaps[name].start)[marks]] = True
    children = {factor.conditional.child.name for factor in schema.factors or () if factor.conditional}
    random = (field for name, field in schema.fields.items() if field.role == "var" or name in children)
    cells = {field.name: batch.cells(field.axes).astype(np.int64) for field in random}
    return data_gaps.without_labels(batch, incomplete, cells) if incomplete.any() else batch


def _described(place: Callable[..., Place], example: int, *at: Position) -> str:
    return str(place(example, *at))


def _column(field: Field, given: Given, context: Context, start: Integers | None = None) -> Column:
    cells, start = given.cells, given.start if start is None else start
    if isinstance(cells, Tiled) and field.role == "data" and field.type != "bag" and context.is_uniform:
        one = _column(field, Given(cells.one, given.shapes[:1], given.where), context.of_first_example())
        if field.name in context.gaps:
            context.gaps[field.name] = np.tile(context.gaps[field.name], cells.copies)
        return Repeated(one.values, cells.copies)
    try:
        if isinstance(field.type, Axis):
            column = labels.positions(field, field.type, cells, start, context)
            if field.role != "data" or column.values.min(initial=0) >= 0:
                return column
            context.gaps[field.name] = column.values == MISSING
            return Column(np.maximum(column.values, 0), start)
        if field.type == "bag":
            return bags(cells, start, field.name, context.vocabulary)
        if field.role == "observed":
            return Column(scalars.with_gaps(cells, field.name, whole=field.type == "int"), start)
        return Column(_data(field, cells, context), start)
    except CellFault as fault:
        raise given.error(fault) from None


def _data(field: Field, cells: Cells, context: Context) -> Array:
    """Numbers or text. The first value stands in any gaps, since it is one that the model's factors can take."""
    read = scalars.reals if field.type == "real" else scalars.integers
    read = partial(scalars.words, vocabulary=context.vocabulary) if field.type == "text" else read
    with suppress(CellFault):
        return read(cells, field.name)
    cells, gaps = scalars.apart_from_gaps(cells, numeric=field.type != "text")
    values, context.gaps[field.name] = read(cells, field.name), gaps
    return np.where(gaps, values[gaps.argmin()], values)
