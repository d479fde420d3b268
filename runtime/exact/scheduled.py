"""Runs the emitted queries of a schedule on a batch: it supplies their arguments, their workspace and their threads."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fgc.base import rng
from fgc.base.arrays import Integers, Reals
from fgc.base.simd import aligned
from fgc.base.team import Team
from fgc.compiler.emit.hessian import TILE
from fgc.compiler.emit.loops import Status
from fgc.compiler.emit.query import Query
from fgc.compiler.grounding.calls import Prepared, Weights, prepared, unstacked
from fgc.compiler.grounding.derived import Stage
from fgc.compiler.grounding.inputs import Inputs, read_only
from fgc.compiler.plan import Plan
from fgc.compiler.schema import Field
from fgc.runtime.core.options import Options
from fgc.runtime.exact.batches import ByName, Declined, reason_for
from fgc.runtime.exact.bindings import Function, Functions, cells

_PIECE_SECONDS, _MOST_PIECES = 1e-3, 32
_KEPT_ENTRIES = 2**20  # of a workspace that a thread keeps from one batch to the next
_DESIGN_SECONDS, _PRODUCT_SECONDS, _CALL_SECONDS = 5e-10, 3e-11, 3e-5  # for an entry; times a column; of Python
_DESIGN_ROW = 2**18  # entries of a design matrix for the states of one position
_CANCELLED = 1e-8  # of the curvatures of a direction's entries: what is left has too few digits
_NO_WORKSPACE = np.zeros(0)
_threads = threading.local()
_shared: WeakValueDictionary[str, deque[Reals]] = WeakValueDictionary()

# For a caller that changes its weights in place: it adds the gradient and gives the value, or NaN where one pass of
# scaled products does not do, and the gradient then means nothing.
InPlace = Callable[[], float]


@dataclass(eq=False)
class Scheduled:
    """The `BatchEngine` of a schedule."""

    functions: Functions
    inputs: Inputs
    wanted: Collection[str]  # the variables to answer for
    tabulate: bool
    seconds: float
    longest: int  # of the scans
    free_log_z: Reals | float  # see `directed_log_z`
    stage: Stage
    form: str  # of the transition, in words
    _bound: dict[tuple[Query, bool], tuple[Function, list[Any]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.schedule, self.batch, self.shapes = self.functions.schedule, self.inputs.batch, self.functions.shapes
        self.width = self.schedule.width

    @cached_property
    def _spare(self) -> deque[Reals]:
        """Large workspaces, for the next gradient. Engines share them, and they go with the last of those."""
        return _shared.setdefault("workspaces", deque())

    def plan(self, title: str, query: Query, options: Options) -> Plan:
        columns, hidden = self.batch.columns, self.schedule.variables
        known = sum(np.count_nonzero(columns[each.name].values >= 0) for each in hidden if each.name in columns)
        facts = sum(map(self._cells, hidden)) - int(known), None, options.time, {"exact": self.seconds}, self.width
        code = self.functions.emitted(query, self.tabulate).source
        schedule = f"{self.schedule}\n{self.form}".strip()
        return Plan(title, ("exact",), reason_for(self, options), *facts, schedule, code)

    def directed_log_z(self) -> Reals:
        return np.zeros(self.batch.count) + self.free_log_z

    def log_z(self, weights: Weights, team: Team) -> Reals:
        return self._run("log_z", {"weights": self._flat(weights)}, team)

    def gradient(self, weights: Weights, gradient: Weights, shares: Reals, team: Team) -> Reals:
        with self.stage.pulling(weights, gradient) as (every, slopes):
            return self._gradient(every, slopes, shares, team)

    def _gradient(self, weights: Prepared, gradient: Weights, shares: Reals, team: Team) -> Reals:
        arrays: Any = {"weights": weights.forms["w"], "gradient": gradient, "shares": _shares(shares)}
        return self._run("gradient", arrays, team)

    def in_place(self, weights: Weights, gradient: Weights, shares: Reals, team: Team) -> InPlace | None:
        """`gradient` with its arguments bound, unless Python has to derive arrays from the weights on each call."""
        if (flat := prepared(weights)) is not self.stage.weights(flat):
            return None
        function, bound = self._function("gradient", False)
        given: Any = {"weights": flat.forms["w"], "gradient": gradient, "shares": _shares(shares)}
        (totals, finished), call = self._results(), function.call
        before, after = (0, len(totals), self.longest, team.stop), (totals, finished, *function.completed(bound, given))
        work = _NO_WORKSPACE

        def value() -> float:
            nonlocal work
            totals.fill(0.0)
            finished.fill(0)
            while (status := call(*before, work, *after)) < 0:
                work = aligned(-status, make=np.empty)
            return math.nan if status else float(shares.dot(totals))

        return value

    def counts(self, weights: Weights, above: Weights, below: Weights, shares: Reals, team: Team) -> Reals:
        return self._run(
            "counts", {"weights": self._flat(weights), "above": above, "below": below, "shares": _shares(shares)}, team
        )

    def curvature(self, weights: Weights, directions: Weights, products: Weights, shares: Reals, team: Team) -> Reals:
        if not self._has_cheap_hessian(len(next(iter(directions.values()), ())), shares):
            return self._along(weights, directions, products, shares, team)
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        flat = np.hstack([directions[name].reshape(len(directions[name]), size) for name, size in sizes.items()])
        totals, hessian = self._hessian(weights, sizes, abs(shares), team)
        found = flat @ hessian
        # Forming H squares the condition number, so a direction in which features nearly cancel has a pass of its own.
        weak = (found * flat).sum(axis=1) < _CANCELLED * (flat**2 @ hessian.diagonal())
        found[weak], sign = 0.0, -1.0 if shares.min() < 0 else 1.0
        for name, stop in zip(sizes, accumulate(sizes.values()), strict=True):
            products[name][...] += sign * found[:, stop - sizes[name] : stop].reshape(products[name].shape)
        for k in np.flatnonzero(weak):
            one = ({name: each[k : k + 1] for name, each in some.items()} for some in (directions, products))
            self._along(weights, next(one), next(one), shares, team)
        return totals

    def _has_cheap_hessian(self, directions: int, shares: Reals) -> bool:
        """Whether the query "hessian" applies, and costs less than a pass for each direction."""
        schedule, side = self.schedule, sum(map(math.prod, self.shapes.values()))
        if schedule.order or not (schedule.hidden and schedule.program.is_linear) or shares.min() < 0 < shares.max():
            return False
        labels = {slot: self.functions.labels[slot.field.name] for slot in schedule.frontier}
        linked = any(len(score.slots) > 1 for score in schedule.scores)
        states = math.prod(labels.values()) if linked else sum(labels.values())
        entries = max(map(self._cells, schedule.variables)) * states * side  # of the design matrix
        seconds = entries * (_DESIGN_SECONDS + _PRODUCT_SECONDS * side)
        fits = math.prod(labels.values()) > 1 and 0 < states * side <= _DESIGN_ROW
        return fits and seconds < directions * (self.seconds + _CALL_SECONDS)

    def _hessian(self, weights: Weights, sizes: Mapping[str, int], shares: Reals, team: Team) -> tuple[Reals, Reals]:
        """(the examples' totals, the Hessian in the weights end to end)."""
        *firsts, side = accumulate(sizes.values(), initial=0)
        matrix = np.zeros((side + -side % TILE,) * 2)
        columns = dict(zip([None, *sizes], [len(matrix), *firsts], strict=True))
        arrays: Any = {"hessian": {None: matrix}, "columns": columns, "shares": _shares(shares)}
        totals = self._run("hessian", {"weights": self._flat(weights), **arrays}, team, side)
        return totals, np.where(np.tri(side, dtype=bool), matrix.T[:side, :side], matrix[:side, :side])

    def _along(self, weights: Weights, directions: Weights, products: Weights, shares: Reals, team: Team) -> Reals:
        """`curvature`, by a pass for each direction."""
        totals = np.zeros(self.batch.count)
        slopes = self.stage.slopes(weights, partial(self._gradient, shares=shares, team=team))
        for direction, product in zip(unstacked(directions), unstacked(products), strict=True):
            with self.stage.curving(weights, direction, product, slopes) as (every, along, sums):
                arrays: Any = {"weights": every.forms["w"], "direction": along.forms["w"], "gradient": sums}
                totals = self._run("curvature", {**arrays, "shares": _shares(shares)}, team)
        return totals

    def marginals(self, weights: Weights, team: Team, query: Query = "marginals") -> tuple[ByName, Reals]:
        labels, columns = self.functions.labels, self.batch.columns
        found = {each.name: np.zeros(self._cells(each) * labels[each.name]) for each in self.schedule.variables}
        totals = self._run(query, {"weights": self._flat(weights), "marginals": found}, team)
        for name in (name for name in self.wanted if name in columns):
            if name not in found:
                found[name] = np.zeros(len(columns[name].values) * labels[name])
            known = np.flatnonzero(columns[name].values >= 0)  # exactly 1, which a sum of beliefs need not be
            found[name][known * labels[name] + columns[name].values[known]] = 1.0
        return {name: found[name] for name in self.wanted}, totals

    def max_marginals(self, weights: Weights, team: Team) -> tuple[ByName, Reals]:
        """The max-marginals of one example, laid out as the marginals are."""
        losses, totals = self.losses(weights, team)
        return {name: each + totals[0] for name, each in losses.items()}, totals

    def losses(self, weights: Weights, team: Team) -> tuple[ByName, Reals]:
        """For each label of each cell, the best score with it less the best of its example."""
        labels, columns, fields = self.functions.labels, self.batch.columns, self.schedule.program.schema.fields
        losses = {name: np.full(self._cells(fields[name]) * labels[name], -np.inf) for name in self.wanted}
        totals = self._run("max_marginals", {"weights": self._flat(weights), "marginals": losses}, team)
        for name in losses.keys() - {each.name for each in self.schedule.variables}:
            losses[name].reshape(-1, labels[name])[np.arange(len(known := columns[name].values)), known] = 0.0
        return losses, totals

    def entropy(self, weights: Weights, team: Team) -> tuple[ByName, Reals]:
        """Each example's entropy, in place of log Z."""
        return {}, self._run("entropy", {"weights": self._flat(weights)}, team)

    def map(self, weights: Weights, team: Team) -> tuple[ByName, Reals]:
        found = {each.name: np.zeros(self._cells(each), np.int64) for each in self.schedule.variables}
        totals = self._run("map", {"weights": self._flat(weights), "states": found}, team)
        return {name: found[name] if name in found else self.batch.columns[name].values for name in self.wanted}, totals

    def draws(self, weights: Weights, count: int, seed: int, team: Team) -> tuple[ByName, Reals]:
        """That many independent states [draws, cells], by name, and each example's total."""
        found: dict[str, Integers] = {
            f.name: np.zeros((count, self._cells(f)), np.int64) for f in self.schedule.variables
        }
        arrays: Any = {"states": found, "draws": {None: count}, "streams": {None: rng.streams(seed, self.batch.count)}}
        totals = self._run("draws", {"weights": self._flat(weights), **arrays}, team, count)
        known = (name for name in self.wanted if name not in found)
        return found | {name: np.tile(self.batch.columns[name].values, (count, 1)) for name in known}, totals

    def _flat(self, weights: Weights) -> Weights:
        return self.stage.weights(weights).forms["w"]

    def _cells(self, variable: Field) -> int:
        return cells(variable, self.inputs)

    def _results(self) -> tuple[Reals, Integers]:
        """Arrays for each example's total, and for its count of finished tracks.

        An example that is one row has no tracks.
        """
        if self.schedule.rows is None:
            return np.empty(self.batch.count), np.zeros(1, np.int64)
        return np.zeros(self.batch.count), np.zeros(self.batch.count, np.int64)

    def _function(self, query: Query, logarithms: bool) -> tuple[Function, list[Any]]:
        """A query's function, with the arguments that are the same in every call."""
        if (found := self._bound.get((query, logarithms))) is None:
            function = self.functions.of(query, self.tabulate, logarithms, self.inputs)
            found = self._bound[query, logarithms] = function, function.bound(self.inputs)
        return found

    def _run(self, query: Query, given: Mapping[str, Mapping[Any, Any]], team: Team, passes: int = 1) -> Reals:
        """The examples' totals. Those that scaled products leave unfinished are then taken in logarithms."""
        count, summing, (totals, finished) = self.batch.count, "shares" in given, self._results()
        for logarithms in (False, True):
            function, bound = self._function(query, logarithms)
            arguments = totals, finished, *function.completed(bound, given)
            piece = partial(self._piece, function.call, team, arguments, keep=summing)
            # A sum over examples is taken by one thread, so that its order is fixed.
            pieces = (
                1 if summing or count == 1 else max(int(min(self.seconds / _PIECE_SECONDS, _MOST_PIECES, count)), 1)
            )
            statuses = team.map(piece, _spans(count, pieces), self.seconds * passes)
            if not any(statuses):
                break
            if Status.UNDEFINED in statuses or Status.OUT_OF_RANGE in statuses:
                raise Declined
            if query == "filter":  # which writes as it goes
                for array in (*given["marginals"].values(), finished):
                    array.fill(0)
        return totals

    def _piece(self, call: Callable[..., int], team: Team, arguments: Any, span: tuple[int, int], *, keep: bool) -> int:
        work = getattr(_threads, "work", _NO_WORKSPACE)
        while (status := call(*span, self.longest, team.stop, work, *arguments)) < 0:
            work = _NO_WORKSPACE  # the one that was too small goes first
            if keep and -status > _KEPT_ENTRIES:
                with suppress(IndexError):
                    work = self._spare.pop()
            work = work if len(work) else aligned(-status, make=np.empty)
        if len(work) <= _KEPT_ENTRIES:
            _threads.work = work
        elif keep:
            self._spare.append(work)
        return status


@lru_cache(64)
def _spans(count: int, pieces: int) -> tuple[tuple[int, int], ...]:
    return tuple(pairwise(count * number // pieces for number in range(pieces + 1)))


def _shares(shares: Reals) -> dict[None, Reals]:
    return {None: read_only(shares, np.float64)}
