"""Whole examples of a batch: which are equal, which are fully labelled, and where to cut a batch into pieces."""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Flags, Integers, Reals, distinct, offsets, runs
from fgc.compiler.batch import UNSEEN, Batch, Column, Repeated
from fgc.compiler.schema import Axis, Schema

_SAMPLE = 2048
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def variable_names(schema: Schema) -> list[str]:
    return [name for name, field in schema.fields.items() if field.role == "var"]


def equal(batch: Batch) -> tuple[Integers, Integers]:
    """(the first example of each group of equal ones, in order; each example's group).

    Hashes propose the groups, and a comparison with the group's first example confirms each member. Groups only
    save work, so among many examples none is looked for unless a sample has one.
    """
    if batch.count <= 1:
        return (each := np.arange(batch.count)), each
    if batch.count > 4 * _SAMPLE:
        sample = np.union1d(np.arange(_SAMPLE // 2), np.random.default_rng(0).integers(batch.count, size=_SAMPLE // 2))
        if len(equal(batch.take(sample))[0]) == len(sample):
            return (each := np.arange(batch.count)), each
    ragged = [array for c in batch.columns.values() if not isinstance(c, Repeated) for array in _ragged(c)]
    lengths, mixed = [*batch.sizes.values(), *(np.diff(start) for _, start in ragged)], np.zeros(batch.count, np.int64)
    for each in (*lengths, *(_hashes(*array) for array in ragged)):
        mixed = mixed * _MIXER.view(np.int64) + each
    every, (_, firsts, group) = np.arange(batch.count), np.unique(mixed, return_index=True, return_inverse=True)
    if len(firsts) == batch.count:
        return every, every
    first = firsts[group]
    for each in lengths:
        first = np.where(each == each[first], first, every)
    copies = np.flatnonzero(first != every)
    for values, start in ragged if len(copies) else ():
        length = np.diff(start)[copies]
        differs = values[runs(start[copies], length)] != values[runs(start[first[copies]], length)]
        collided = copies[_counts(differs, offsets(length)) > 0]
        first[collided] = collided
    return distinct([first])


def _ragged(column: Column) -> list[tuple[Array, Integers]]:
    """All that it holds, as (values, where each example's start)."""
    if column.item_start is None:
        return [(column.values, column.start)]
    items = [(held, column.item_start[column.start]) for held in (column.items, column.amounts) if held is not None]
    return [(column.values, column.start), (np.diff(column.item_start), column.start), *items]


def _hashes(values: Array, start: Integers) -> Integers:
    mixed = runs(np.ones(len(start) - 1, np.int64), np.diff(start)).view(np.uint64)
    mixed *= _MIXER
    mixed += values.view(np.uint64) if values.itemsize == 8 else values.astype(np.uint64)
    for _ in range(2):
        mixed ^= mixed >> np.uint64(29)
        mixed *= _MIXER
    return np.diff(offsets(mixed.view(np.int64))[start])


def _counts(flags: Flags, start: Integers) -> Integers:
    """The number of true flags in each run."""
    return np.diff(np.searchsorted(np.flatnonzero(flags), start))


def complete(schema: Schema, batch: Batch) -> Flags:
    """[examples]: whether every entry of every variable has one known label."""
    found = np.ones(batch.count, bool)
    for field in map(schema.fields.__getitem__, variable_names(schema)):
        assert isinstance(field.type, Axis)
        column = batch.columns.get(field.name)
        if column and column.values.min(initial=0) >= 0:
            continue
        gaps = batch.cells(field.axes) if column is None else _counts(column.values < 0, column.start)
        found &= (gaps == 0) | (field.type.extent(batch.sizes, batch.domains) == 1)
    return found


def with_unseen_labels(batch: Batch) -> Flags:
    """[examples]: whether each has a label that the model has not seen."""
    found = np.zeros(batch.count, bool)
    for column in (batch.columns[name] for name in batch.unseen):
        found |= _counts(column.values == UNSEEN, column.start) > 0
    return found


def cells(axes: tuple[Axis, ...], batch: Batch) -> Reals:
    """[examples]: the product of the axes' lengths."""
    return batch.cells(axes)


def states(schema: Schema, batch: Batch) -> Reals:
    """[examples]: the number of states of all variables, and 1. It stands for the room that an example takes."""
    total = np.ones(batch.count)
    for field in schema.fields.values():
        if field.role == "var" and isinstance(field.type, Axis):
            total += cells((*field.axes, field.type), batch)
    return total


def pieces(costs: Reals | AnyIntegers, most: float) -> list[Integers]:
    """Consecutive numbers, in pieces of like cost, each of about `most` or less. Threads share 2**k pieces evenly."""
    if not len(costs):
        return []
    ends = np.cumsum(costs)
    count = min(2 ** int(np.ceil(np.log2(max(ends[-1] / most, 1)))), len(costs))
    piece = np.floor((ends - costs / 2) * (count / ends[-1]))
    return np.split(np.arange(len(costs)), np.flatnonzero(np.diff(piece)) + 1)
