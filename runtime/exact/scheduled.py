"""Runs the emitted queries of a schedule on a batch: it supplies their arguments, their workspace and their threads."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fgc.base import jit, rng
from fgc.base.arrays import Array, offsets, owners
from fgc.base.simd import aligned
from fgc.base.team import Team
from fgc.compiler import ir
from fgc.compiler.batch import AMONG, MISSING, Column
from fgc.compiler.emit.arguments import FIRST_SOFT
from fgc.compiler.emit.loops import Status
from fgc.compiler.emit.query import EmittedQuery, Query, Variant, emit_query
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.evaluate import Evaluator
from fgc.compiler.grounding.inputs import Inputs, read_only
from fgc.compiler.ir import Node
from fgc.compiler.plan import Plan
from fgc.compiler.schedule.plates import Schedule
from fgc.compiler.schema import Axis, Field
from fgc.runtime.core.options import Options
from fgc.runtime.exact.batches import ByName, Declined, reason_for

_PER_CALL = ("weights", "direction", "shares", "gradient", "above", "below", "marginals", "states", "streams", "draws")
_OF_THE_BATCH = ("sizes", "starts", "cells", "evidence", "likelihoods", "given", "items", "amounts")
_PIECE_SECONDS, _MOST_PIECES = 1e-3, 32
_KEPT_ENTRIES = 2**20  # of a workspace that a thread keeps from one batch to the next
_NO_LABELS, _NO_LIKELIHOODS, _ORIGIN = (read_only(np.zeros(1), kind) for kind in (np.int64, np.float64, np.int64))
_threads = threading.local()


class Function(NamedTuple):
    """An emitted query, with the arguments that are the same for every batch filled in."""

    emitted: EmittedQuery
    call: Callable[..., int]
    fixed: list[Any]
    of_batch: list[tuple[int, Node]]
    per_call: list[tuple[int, str, Any]]  # (a place, the kind of array, its name)


class Functions:
    """Those of one schedule, for one model's labels, keys and shared sizes."""

    def __init__(self, schedule: Schedule, literals: Mapping[Node, int]) -> None:
        self.schedule, self._literals = schedule, tuple(literals.items())
        self._made: dict[tuple[Query, bool, bool], Function] = {}

    def emitted(self, query: Query, tabulate: bool, logarithms: bool = False) -> EmittedQuery:
        return emit_query(self.schedule, Variant(query, self._literals, tabulate, logarithms))

    def of(self, query: Query, tabulate: bool, logarithms: bool, inputs: Inputs) -> Function:
        if (found := self._made.get((query, tabulate, logarithms))) is None:
            emitted = self.emitted(query, tabulate, logarithms)
            nodes = list(enumerate(emitted.arguments))
            per_call = [(at, node.op, node.detail) for at, node in nodes if node.op in _PER_CALL]
            # Where the kernel compares texts of the data, every code must be that of the batch's own lexicon.
            texts = any(node.type == ir.TEXT and _of_the_batch(node) for _, node in nodes)
            varying = [(at, node) for at, node in nodes if _of_the_batch(node) or (texts and _has_text(node))]
            taken = {at for at, *_ in (*per_call, *varying)}
            fixed = [None if at in taken else _supplied(node, node in emitted.arrays, inputs) for at, node in nodes]
            found = Function(emitted, getattr(jit.load(emitted.source), query), fixed, varying, per_call)
            self._made[query, tabulate, logarithms] = found
        return found


def _of_the_batch(node: Node) -> bool:
    return node.reads_data or any(part.op in _OF_THE_BATCH for part in node.walk())


def _has_text(node: Node) -> bool:
    return any(part.type == ir.TEXT or part.op == "positions" for part in node.walk())


def _supplied(node: Node, is_array: bool, inputs: Inputs) -> Any:
    if is_array:
        return inputs.array(node).view(np.uint8) if node.type == ir.BOOL else inputs.array(node)
    evaluator = Evaluator(inputs)
    return np.ravel(evaluator.value(node, evaluator.examples()))[0].item()


class Scheduled:
    """The `BatchEngine` of a schedule. `labels` counts those of each variable, and `wanted` are those to answer for."""

    def __init__(
        self,
        functions: Functions,
        inputs: Inputs,
        labels: Mapping[str, int],
        shapes: Mapping[str, tuple[int, ...]],
        wanted: Collection[str],
        *,
        tabulate: bool,
        seconds: float,
        longest: int,
        orphans: Array | float,
    ) -> None:
        self._functions, self._inputs, self._labels, self._wanted = functions, inputs, labels, wanted
        self.schedule, self.batch, self.seconds, self.width = (
            functions.schedule,
            inputs.batch,
            seconds,
            functions.schedule.width,
        )
        self.shapes, self._tabulate, self._longest, self._orphans = shapes, tabulate, longest, orphans
        self._bound: dict[tuple[Query, bool], tuple[Function, list[Any]]] = {}
        self._spare: list[Array] = []  # large workspaces

    def code(self, query: Query) -> str:
        return self._functions.emitted(query, self._tabulate).source

    def plan(self, title: str, query: Query, options: Options) -> Plan:
        columns = self.batch.columns
        known = (np.count_nonzero(columns[f.name].values >= 0) for f in self.schedule.hidden if f.name in columns)
        variables, costs = sum(map(self._cells, self.schedule.hidden)) - int(sum(known)), {"exact": self.seconds}
        facts = variables, None, options.time, costs, self.width, str(self.schedule), self.code(query)
        return Plan(title, ("exact",), reason_for(self, options), *facts)

    def directed_log_z(self) -> Array:
        return np.zeros(self.batch.count) + self._orphans

    def log_z(self, weights: Weights, team: Team) -> Array:
        return self._run("log_z", {"weights": weights}, team)

    def gradient(self, weights: Weights, gradient: Weights, shares: Array, team: Team) -> Array:
        return self._run("gradient", {"weights": weights, "gradient": gradient, "shares": {None: shares}}, team)

    def counts(self, weights: Weights, above: Weights, below: Weights, shares: Array, team: Team) -> Array:
        return self._run("counts", {"weights": weights, "above": above, "below": below, "shares": {None: shares}}, team)

    def curvature(self, weights: Weights, directions: Weights, products: Weights, shares: Array, team: Team) -> Array:
        totals = np.zeros(self.batch.count)
        for number in range(min(map(len, directions.values()), default=0)):
            direction, product = ({n: each[number, ...] for n, each in some.items()} for some in (directions, products))
            arrays = {"weights": weights, "direction": direction, "gradient": product, "shares": {None: shares}}
            totals = self._run("curvature", arrays, team)
        return totals

    def marginals(self, weights: Weights, team: Team, query: Query = "marginals") -> tuple[ByName, Array]:
        found = {field.name: np.zeros(self._cells(field) * self._labels[field.name]) for field in self.schedule.hidden}
        totals = self._run(query, {"weights": weights, "marginals": found}, team)
        for name in self._wanted:
            if name not in found:
                found[name] = np.zeros(len(self.batch.columns[name].values) * self._labels[name])
            if column := self.batch.columns.get(name):  # exactly 1, which a sum of beliefs need not be
                known = np.flatnonzero(column.values >= 0)
                found[name][known * self._labels[name] + column.values[known]] = 1.0
        return found, totals

    def map(self, weights: Weights, team: Team) -> tuple[ByName, Array]:
        found = {field.name: np.zeros(self._cells(field), np.int64) for field in self.schedule.hidden}
        totals = self._run("map", {"weights": weights, "states": found}, team)
        return {
            name: found[name] if name in found else self.batch.columns[name].values for name in self._wanted
        }, totals

    def draws(self, weights: Weights, count: int, seed: int, team: Team) -> tuple[ByName, Array]:
        """With that many independent states [draws, cells]."""
        found = {field.name: np.zeros((count, self._cells(field)), np.int64) for field in self.schedule.hidden}
        arrays = {"states": found, "draws": {None: count}, "streams": {None: rng.streams(seed, self.batch.count)}}
        totals = self._run("draws", {"weights": weights, **arrays}, team, count)
        known = {
            name: np.tile(self.batch.columns[name].values, (count, 1)) for name in self._wanted if name not in found
        }
        return found | known, totals

    def _run(self, query: Query, given: Mapping[str, Mapping[Any, Any]], team: Team, passes: int = 1) -> Array:
        count = self.batch.count
        totals, finished = np.zeros(count), np.zeros(count if self.schedule.rows is not None else 1, np.int64)
        for logarithms in (False, True):
            function, arguments = self._bound.get((query, logarithms)) or self._bind(query, logarithms)
            arguments = arguments.copy()
            for place, kind, name in function.per_call:
                arguments[place] = _AS_TAKEN[kind](given[kind][name])

            def piece(span: tuple[int, int], function: Function = function, arguments: list[Any] = arguments) -> int:
                work = self._spare.pop() if self._spare and "shares" in given else getattr(_threads, "work", _EMPTY)
                while (
                    status := function.call(*span, self._longest, team.stop, work, totals, finished, *arguments)
                ) < 0:
                    work = aligned(-status, make=np.empty)
                if len(work) <= _KEPT_ENTRIES:
                    _threads.work = work
                elif "shares" in given:
                    self._spare.append(work)
                return status

            # Sums over examples are taken by one thread, so that their order is fixed.
            spans = [(0, count)] if "shares" in given or self.seconds < 2 * _PIECE_SECONDS else self._spans
            statuses = team.map(piece, spans, self.seconds * passes)
            if Status.UNDEFINED in statuses or Status.OUT_OF_RANGE in statuses:
                raise Declined
            if Status.UNDERFLOW not in statuses:
                break
            if query == "filter":  # which writes as it goes
                for array in (*given["marginals"].values(), finished):
                    array.fill(0)
        return totals

    @cached_property
    def _spans(self) -> list[tuple[int, int]]:
        pieces = int(min(self.seconds / _PIECE_SECONDS, _MOST_PIECES, self.batch.count))
        cuts = np.linspace(0, self.batch.count, pieces + 1).astype(int).tolist()
        return list(zip(cuts, cuts[1:], strict=False))

    def _bind(self, query: Query, logarithms: bool) -> tuple[Function, list[Any]]:
        function = self._functions.of(query, self._tabulate, logarithms, self._inputs)
        arguments, columns = function.fixed.copy(), self.batch.columns
        for place, node in function.of_batch:
            match node.op:
                case "sizes":
                    arguments[place] = read_only(self.batch.sizes[node.detail], np.int64)
                case "starts":
                    arguments[place] = self._starts(self.schedule.program.schema.fields[node.detail])
                case "cells":
                    arguments[place] = self._cells(self.schedule.program.schema.fields[node.detail])
                case "given":
                    arguments[place] = node.detail in columns
                case "evidence" | "likelihoods":
                    found = _mask(columns.get(node.detail), self._labels[node.detail])
                    arguments[place] = found[node.op == "likelihoods"]
                case _:
                    arguments[place] = _supplied(node, node in function.emitted.arrays, self._inputs)
        self._bound[query, logarithms] = function, arguments
        return function, arguments

    def _starts(self, field: Field) -> Array:
        if self.batch.count == 1:
            return _ORIGIN
        column = self.batch.columns.get(field.name)
        return read_only(column.start if column else offsets(self.batch.cells(field.axes).astype(np.int64)), np.int64)

    def _cells(self, field: Field) -> int:
        if self.batch.count == 1:
            return math.prod([_length(axis, self._inputs) for axis in field.axes])
        return int(self.batch.cells(field.axes).sum())


def _length(axis: Axis, inputs: Inputs) -> int:
    return int(axis.extent(inputs.sizes, inputs.batch.domains))


def _mask(column: Column | None, labels: int) -> tuple[Array, Array]:
    """(the `evidence` of each cell, the rows of `likelihoods` that it names)."""
    if column is None or column.item_start is None or column.items is None:
        return read_only(column.values, np.int64) if column else _NO_LABELS, _NO_LIKELIHOODS
    among = column.values == AMONG
    row, cell = np.cumsum(among) - 1, owners(column.item_start)
    likelihoods, named = np.full((int(among.sum()), labels), -np.inf), among[cell]
    with np.errstate(divide="ignore"):
        likelihoods[row[cell[named]], column.items[named]] = (
            0.0 if column.amounts is None else np.log(column.amounts[named])
        )
    evidence = np.where(among, FIRST_SOFT - row, np.maximum(column.values, MISSING))
    return read_only(evidence, np.int64), read_only(likelihoods, np.float64)


def _read(array: Array) -> Array:
    return read_only(array, np.float64)


def _written(array: Array) -> Array:
    return array.reshape(-1)


_EMPTY = np.zeros(0)
_AS_TAKEN: Mapping[str, Callable[[Any], Any]] = {
    **dict.fromkeys(_PER_CALL, _written),
    **dict.fromkeys(("weights", "direction", "shares"), _read),
    "draws": int,
}
