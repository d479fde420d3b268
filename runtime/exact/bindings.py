"""The arguments of an emitted query: those that a model fixes, those of a batch, and those of each call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fgc.base import jit
from fgc.base.arrays import Integers, Reals, offsets, owners
from fgc.compiler import ir
from fgc.compiler.batch import AMONG, MISSING, Column
from fgc.compiler.emit.arguments import FIRST_SOFT
from fgc.compiler.emit.query import EmittedQuery, Query, Variant, emit_query
from fgc.compiler.emit.stages import AHEAD
from fgc.compiler.grounding.evaluate import Evaluator
from fgc.compiler.grounding.inputs import Inputs, read_only
from fgc.compiler.grounding.keys import KeyColumns
from fgc.compiler.ir import Node
from fgc.compiler.schedule.plates import Schedule
from fgc.compiler.schema import Field

_AS_GIVEN = ("weights", "direction", "shares", "draws", "columns")  # the arrays among these are flat and read-only
_PER_CALL = (*_AS_GIVEN, "gradient", "hessian", "above", "below", "marginals", "states", "streams")
_OF_THE_BATCH = ("sizes", "starts", "cells", "evidence", "likelihoods", "given", "items", "amounts")
_NO_LABELS, _NO_LIKELIHOODS, _ORIGIN = (read_only(np.zeros(1), kind) for kind in (np.int64, np.float64, np.int64))


class Functions:
    """The queries of one schedule, for one model's labels, keys and shared sizes.

    `labels` counts those of each variable, and `shapes` are those of the weights.
    """

    def __init__(
        self,
        schedule: Schedule,
        literals: Mapping[Node, int],
        labels: Mapping[str, int],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        self.schedule, self.labels, self.shapes, self.literals = schedule, labels, shapes, literals
        self._made: dict[tuple[Query, bool, bool], Function] = {}
        self._key_columns: dict[tuple[Node, ...], _KeyRows] = {}

    def emitted(self, query: Query, tabulate: bool, logarithms: bool = False) -> EmittedQuery:
        return emit_query(self.schedule, Variant(query, tuple(self.literals.items()), tabulate, logarithms))

    def of(self, query: Query, tabulate: bool, logarithms: bool, inputs: Inputs) -> Function:
        if (found := self._made.get((query, tabulate, logarithms))) is None:
            found = Function(self, query, self.emitted(query, tabulate, logarithms), inputs)
            self._made[query, tabulate, logarithms] = found
        return found

    def key_rows(self, nodes: tuple[Node, ...], inputs: Inputs) -> _KeyRows:
        """Their hash tables are large, so the queries share them."""
        if nodes not in self._key_columns:
            self._key_columns[nodes] = _KeyRows(nodes, inputs)
        return self._key_columns[nodes]


class Function:
    """An emitted query, with the arguments that are the same for every batch filled in."""

    def __init__(self, functions: Functions, query: Query, emitted: EmittedQuery, inputs: Inputs) -> None:
        self.call: Callable[..., int] = getattr(jit.load(emitted.source), query)
        self._fixed: list[Any] = [None] * len(emitted.arguments)
        self._per_call: list[tuple[int, str, Any]] = []
        self._of_batch: list[tuple[int, Callable[[Inputs], Any]]] = []
        keyed: dict[object, dict[int, Node]] = {}  # by the cells that they lie along
        # Where the kernel compares texts of the data, every code must be that of the batch's own lexicon.
        texts = any(node.type == ir.TEXT and _is_of_the_batch(node) for node in emitted.arguments)
        for place, node in enumerate(emitted.arguments):
            if node.op in _PER_CALL:
                self._per_call.append((place, node.op, node.detail))
            elif along := _cells_of_keys(node, functions.schedule):
                keyed.setdefault(along, {})[place] = node
            elif _is_of_the_batch(node) or (
                texts and any(p.type == ir.TEXT or p.op == "positions" for p in node.walk())
            ):
                self._of_batch.append((place, _supplier(node, node in emitted.arrays, functions)))
            else:
                self._fixed[place] = _supplier(node, node in emitted.arrays, functions)(inputs)
        self._keyed = [(list(some), functions.key_rows(tuple(some.values()), inputs)) for some in keyed.values()]

    def bound(self, inputs: Inputs) -> list[Any]:
        """The arguments, with those of a batch too."""
        arguments = self._fixed.copy()
        for place, supply in self._of_batch:
            arguments[place] = supply(inputs)
        for places, keys in self._keyed:
            rows = keys.rows(inputs)
            for number, place in enumerate(places):
                arguments[place] = rows[number]
        return arguments

    def completed(self, bound: list[Any], given: Mapping[str, Mapping[Any, Any]]) -> list[Any]:
        """The bound arguments and those of one call, which are given by their kind and their name."""
        arguments = bound.copy()
        for place, kind, name in self._per_call:
            arguments[place] = given[kind][name] if kind in _AS_GIVEN else given[kind][name].reshape(-1)
        return arguments


def cells(field: Field, inputs: Inputs) -> int:
    """How many it has in all examples."""
    if inputs.batch.count > 1:
        return int(inputs.batch.cells(field.axes).sum())
    count = 1
    for axis in field.axes:
        count *= int(axis.extent(inputs.sizes, inputs.batch.domains))
    return count


def _is_of_the_batch(node: Node) -> bool:
    return node.reads_data or any(part.op in _OF_THE_BATCH for part in node.walk())


def _supplier(node: Node, is_array: bool, functions: Functions) -> Callable[[Inputs], Any]:
    name, fields = node.detail, functions.schedule.program.schema.fields
    match node.op:
        case "sizes":
            return lambda inputs: read_only(inputs.batch.sizes[name], np.int64)
        case "starts":
            return partial(_starts, fields[name])
        case "cells":
            return partial(cells, fields[name])
        case "given":
            return lambda inputs: name in inputs.batch.columns
        case "evidence":
            return lambda inputs: _evidence(inputs.batch.columns.get(name))
        case "likelihoods":
            return lambda inputs: _likelihoods(inputs.batch.columns.get(name), functions.labels[name])
        case "rows":
            return lambda inputs: np.append(inputs.array(node), np.zeros(AHEAD, np.int64))
    if not is_array:
        return lambda inputs: np.ravel((evaluator := Evaluator(inputs)).value(node, evaluator.examples()))[0].item()
    return lambda inputs: inputs.array(node).view(np.uint8) if node.type == ir.BOOL else inputs.array(node)


def _starts(field: Field, inputs: Inputs) -> Integers:
    if inputs.batch.count == 1:
        return _ORIGIN
    column = inputs.batch.columns.get(field.name)
    return read_only(column.start if column else offsets(inputs.batch.cells(field.axes).astype(np.int64)), np.int64)


def _evidence(column: Column | None) -> Integers:
    if column is None or column.item_start is None:
        return read_only(column.values, np.int64) if column else _NO_LABELS
    among = column.values == AMONG
    return read_only(np.where(among, FIRST_SOFT + 1 - np.cumsum(among), np.maximum(column.values, MISSING)), np.int64)


def _likelihoods(column: Column | None, labels: int) -> Reals:
    """Log likelihoods of the labels, with a row for each cell that has a set of labels or soft evidence."""
    if column is None or column.item_start is None or column.items is None:
        return _NO_LIKELIHOODS
    among, cell = column.values == AMONG, owners(column.item_start)
    found, named = np.full((int(among.sum()), labels), -np.inf), among[cell]
    with np.errstate(divide="ignore"):
        logs = 0.0 if column.amounts is None else np.log(column.amounts[named])
    found[(np.cumsum(among) - 1)[cell[named]], column.items[named]] = logs
    return read_only(found, np.float64)


def _cells_of_keys(node: Node, schedule: Schedule) -> object:
    """What a node's cells lie along, if it is the rows of keys whose every part is an array of the data."""
    if node.op != "rows" or not all(map(_is_of_the_batch, node.args)):
        return None
    read = next(part for part in node.walk() if part.op in ("data", "items"))
    return (read,) if read.op == "items" else ("data", schedule.program.schema.fields[read.detail].axes)


class _KeyRows:
    """Several `rows` nodes whose arrays have the same cells."""

    def __init__(self, nodes: Sequence[Node], inputs: Inputs) -> None:
        numbers: dict[Node, int] = {}

        def part(node: Node) -> tuple[int, int]:
            array, offset = (node.args[0], node.detail[0]) if node.op == "window" else (node, 0)
            return numbers.setdefault(array, len(numbers)), offset

        self._columns = KeyColumns([(inputs.keys[node.detail], list(map(part, node.args))) for node in nodes], AHEAD)
        self._arrays = list(numbers)

    def rows(self, inputs: Inputs) -> Integers:
        arrays = list(map(inputs.array, self._arrays))  # first, since a function of text adds to the lexicon
        return self._columns.rows(inputs.lexicon.words, arrays)
