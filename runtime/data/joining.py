"""One batch from several that were read apart, each with its own words and its own open domains."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from fgc.base.arrays import Integers, offsets
from fgc.base.errors import DataError
from fgc.compiler.batch import MISSING, Batch, Column
from fgc.compiler.schema import Axis, Domains, Field, Schema, spelling
from fgc.runtime.data.cells import Numbering
from fgc.runtime.data.labels import sorted_labels
from fgc.runtime.data.parts import in_turn


def united(domains: Sequence[Domains]) -> Domains:
    """Each open domain with the labels that any of them has for it."""
    result = {}
    for name in dict.fromkeys(name for each in domains for name in each):
        found = {tuple(map(spelling, each[name])): each[name] for each in domains if name in each}
        labels = (label for spellings in found for label in spellings)
        result[name] = sorted_labels(labels) if len(found) > 1 else found.popitem()[1]
    return result


def join(schema: Schema, batches: Sequence[Batch], *more: Domains) -> Batch:
    """The examples of all the batches in order, over the union of their domains and of any that follow."""
    domains, vocabulary = united([*(batch.domains for batch in batches), *more]), Numbering()
    codes = [vocabulary.codes(batch.words) for batch in batches]
    columns = {
        name: _chained([_recoded(field, batch, own, domains) for batch, own in zip(batches, codes, strict=True)])
        for name, field in schema.fields.items()
        if any(name in batch.columns for batch in batches)
    }
    if len({frozenset(batch.names) for batch in batches}) > 1:
        raise DataError("some of the examples name their positions, and others do not")
    names = {
        size: _chained(
            [replace(b.names[size], values=own[b.names[size].values]) for b, own in zip(batches, codes, strict=True)]
        )
        for size in batches[0].names
    }
    unseen: dict[str, Counter[str]] = {}
    for batch in batches:
        for name, counts in batch.unseen.items():
            unseen.setdefault(name, Counter()).update(counts)
    starts = [0, *accumulate(batch.count for batch in batches)]
    sizes = {name: np.concatenate([batch.sizes[name] for batch in batches]) for name in schema.sizes}
    place = partial(in_turn, starts, [batch.place for batch in batches])
    gaps = {
        name: _chained([batch.gaps.get(name) or _no_gaps(schema.fields[name], batch) for batch in batches])
        for name in dict.fromkeys(name for batch in batches for name in batch.gaps)
    }
    left_out = ~np.concatenate([batch.kept for batch in batches]) if gaps else None
    return Batch(starts[-1], sizes, columns, list(vocabulary), domains, names, unseen, place, gaps, left_out)


def _no_gaps(field: Field, batch: Batch) -> Column:
    start = offsets(batch.cells(field.axes).astype(np.int64))
    return Column(np.zeros(start[-1], bool), start)


def _recoded(field: Field, batch: Batch, codes: Integers, domains: Domains) -> Column:
    """A batch's column in the joined vocabulary and domains."""
    if (column := batch.columns.get(field.name)) is None:
        lengths = np.ones(batch.count, np.int64)
        for axis in field.axes:
            lengths *= axis.extent(batch.sizes, domains)
        return Column(np.full(lengths.sum(), MISSING), offsets(lengths))
    for axis in field.axes:
        if axis.open is not None and batch.domains.get(axis.open) != domains.get(axis.open):
            raise DataError(f"`{field.name}` lies along `{axis.name}`, whose labels differ between the sources")
    if field.type == "text":
        return Column(codes[column.values], column.start)
    if field.type == "bag":
        return replace(column, items=codes[column.items])
    if isinstance(field.type, Axis) and field.type.open is not None:
        positions = Numbering(map(spelling, domains.get(field.type.open, ())))
        moved = np.append(positions.codes(map(spelling, batch.domains.get(field.type.open, ()))), [-3, -2, -1])
        # The three at the end send each negative code to itself.
        items = None if column.items is None else moved[column.items]
        return Column(moved[column.values], column.start, column.item_start, items, column.amounts)
    return column


def _chained(columns: Sequence[Column]) -> Column:
    values = np.concatenate([column.values for column in columns])
    start = offsets(np.concatenate([np.diff(column.start) for column in columns]))
    items = [column.items for column in columns if column.items is not None]
    if not items:
        return Column(values, start)
    counts = [np.zeros(len(c.values), np.int64) if c.item_start is None else np.diff(c.item_start) for c in columns]
    amounts = [column.amounts for column in columns if column.amounts is not None]
    item_start = offsets(np.concatenate(counts))
    return Column(values, start, item_start, np.concatenate(items), np.concatenate(amounts) if amounts else None)
