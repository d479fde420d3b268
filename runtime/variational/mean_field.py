"""Mean field: the product of distributions q[v] that is nearest to the model, by coordinate ascent.

    q[v](k) is proportional to exp(field[v](k))
    log Z >= E[score] + sum over v of entropy(q[v])

The bound holds for any q, and no update lowers it. The q are float32; the bound is that of their float64 normalisation.
Where tables hold zeros the bound is finite only if every assignment with mass is allowed. So the ascent then starts
from one allowed assignment, and a state gains mass only when it meets no zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from fgc.base import simd
from fgc.base.arrays import AnyIntegers, Integers, Integers32, Reals, Reals32, Unsigned32, offsets
from fgc.base.jit import inline, kernel
from fgc.base.simd import convert, exp, lane_max, lane_sum, log, maximum, select, store, store_first
from fgc.base.team import Team
from fgc.compiler.analysis.incidence import Incidence, sweep_order
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import constrained, contiguous, most_likely
from fgc.runtime.core.links import LANES, aligned, load_first, splat
from fgc.runtime.core.refusals import reserve
from fgc.runtime.variational import fields
from fgc.runtime.variational.fields import Fields, FieldTables, FieldTerms, gather_fields
from fgc.runtime.variational.schedule import Progress, UpdateOrder, iterate
from fgc.runtime.variational.starts import Start
from fgc.runtime.variational.stencils import Stencil, stencil, suits

_BATCH_STATES = 512


def seconds_per_iteration(graph: Graph, theta: Reals | None = None) -> float:
    """The estimated time of one iteration. Without theta, pair factors are taken to be free of zeros."""
    return 2e-5 + float(fields.variable_seconds(graph, theta is not None and constrained(graph, theta)).sum())


def independent_draws(card: Integers32, marginals: Reals, count: int, random: np.random.Generator) -> Integers32:
    """[count, variables], from a product of distributions. A state of no mass is never drawn."""
    cell, below = offsets(card), np.append(0.0, np.cumsum(marginals))
    low, high = below[cell[:-1]], below[cell[1:]]
    points = np.minimum(low + random.random((count, len(card))) * (high - low), np.nextafter(high, 0))
    states: Integers = np.searchsorted(below, points, side="right") - 1 - cell[:-1]
    return states.astype(np.int32)


class MeanField:
    """Each `run` continues from the last one's distributions, whatever its theta; the other methods read its result."""

    def __init__(self, graph: Graph, memory: float = math.inf) -> None:
        reserve("mean field", fields.bytes_needed(graph), memory)
        self.graph, self._fields, self._start = graph, Fields(graph), Start(graph, graph, memory)
        self._q = aligned(self._fields.place[-1], np.float32)

    def run(self, theta: Reals, iterations: int, tol: float, team: Team, states: AnyIntegers | None = None) -> Progress:
        """Iterates to a fixed point, from the assignment `states` if it is given."""
        model, theta = self._fields, contiguous(theta)
        model.load(theta)
        self._start.prepare(self._q, theta, team, states)
        if not suits(model.split, model.around) or self._stencil is None:
            return iterate(self._sweeper(team), iterations, tol, team)
        self._stencil.load(model.split, self._q)
        progress = iterate(partial(self._stencil.step, team), iterations, tol, team)
        self._stencil.read(self._q)
        return progress

    def marginals(self) -> Reals:
        return self._normalised(np.zeros(0))

    def log_z(self) -> Reals:
        """[examples]: the lower bound, which is -inf where no allowed assignment was found."""
        entropy = np.zeros(self.graph.examples)
        q = self._normalised(entropy)
        return np.add(entropy, self._fields.expected_score(q), out=entropy)

    def add_mu(self, mu: Reals, weights: Reals) -> None:
        """Adds the gradient of `weights @ log_z()` at the present distributions."""
        self._fields.add_mu(mu, self.marginals(), weights)

    def decode(self) -> Integers32:
        """Each variable's likeliest state. Together they are allowed if the bound is finite."""
        return most_likely(self.graph.card, self.marginals())

    @cached_property
    def _stencil(self) -> Stencil | None:
        return stencil(self.graph, self._fields.around, self._fields.place)

    @cached_property
    def _batches(self) -> tuple[Unsigned32, Integers32, UpdateOrder]:
        graph, around = self.graph, self._fields.around
        order = sweep_order(graph.card, around)
        ends = np.empty(len(order), np.int32)
        _find_batches(graph.card, around, order, np.zeros(graph.factors, np.int32), ends)
        return (
            order.view(np.uint32),
            ends,
            UpdateOrder(order, fields.variable_seconds(graph), around.start, around.factor),
        )

    def _sweeper(self, team: Team) -> Callable[[], float]:
        model, terms, (order, ends, schedule) = self._fields, self._fields.terms, self._batches

        def update(low: int, high: int) -> float:
            fresh = np.zeros(_BATCH_STATES + model.most_states + simd.LANES, np.float32)
            return _ascend(model.tables(), terms, self._q, fresh, order, ends, low, high)

        return partial(schedule.sweep, team, update)

    def _normalised(self, entropy: Reals) -> Reals:
        """The distributions in float64. It adds each example's entropy to `entropy`, unless that is empty."""
        q = np.empty(self._fields.place[-1])
        _normalise(self._fields.place, self.graph.example, self._q, q, entropy)
        return q


@kernel
def _find_batches(
    card: Integers32, around: Incidence, order: Integers32, batch_of: Integers32, ends: Integers32
) -> None:
    """Cuts `order` into batches of variables that have as many states and share no factor; i's ends at ends[i]."""
    end = 0
    for i in range(len(order) - 1, -1, -1):
        v = order[i]
        cut = not end or card[v] != card[order[i + 1]] or (end - i - 1) * card[v] >= _BATCH_STATES
        for e in range(around.start[v], around.start[v + 1]):
            cut |= batch_of[around.factor[e]] == end
        ends[i] = end = i + 1 if cut else end
        for e in range(around.start[v], around.start[v + 1]):
            batch_of[around.factor[e]] = end


@kernel
def _ascend(
    tables: FieldTables,
    terms: FieldTerms,
    q: Reals32,
    fresh: Reals32,
    order: Unsigned32,
    ends: Integers32,
    low: int,
    high: int,
) -> float:
    """Returns the largest rise of a probability. A variable that has no allowed state is left as it is.

    A batch goes through each step together, since one variable's steps can only wait for each other.
    """
    change = splat(np.float32(0))
    while low < high:
        batch = order[low : min(ends[low], high)]
        card, low = tables.factors.card[batch[0]], low + len(batch)
        gather_fields(tables, terms, q, batch, fresh)
        for at in range(0, len(batch) * card, simd.LANES):
            store(fresh, at, exp(simd.load(fresh, at)))
        for i, v in enumerate(batch):
            at, place = i * card, terms.place[v]
            first = mass = load_first(fresh, at, card, 0)
            for chunk in range(LANES, card, LANES):
                mass += load_first(fresh, at + chunk, card - chunk, 0)
            total = lane_sum(mass)
            if total > 0:
                change = maximum(change, _replace(q, place, card, first / total))
                for chunk in range(LANES, card, LANES):
                    more = load_first(fresh, at + chunk, card - chunk, 0)
                    change = maximum(change, _replace(q, np.int64(place) + chunk, card - chunk, more / total))
    return float(lane_max(change))


@inline
def _replace(q: Reals32, at: Any, count: int, fresh: Any) -> Any:
    rise = fresh - load_first(q, at, count, 0)
    store_first(q, at, count, fresh)
    return rise


@kernel
def _normalise(place: Integers, example: Integers32, rough: Reals32, q: Reals, entropy: Reals) -> None:
    for v in range(len(example)):
        mass = splat(0.0)
        for at in range(place[v], place[v + 1], LANES):
            mass += convert(load_first(rough, at, place[v + 1] - at, 0), np.float64)
        for at in range(place[v], place[v + 1], LANES):
            p = convert(load_first(rough, at, place[v + 1] - at, 0), np.float64) / lane_sum(mass)
            store_first(q, at, place[v + 1] - at, p)
            if len(entropy):
                entropy[example[v]] -= lane_sum(select(p > 0, p * log(p), 0))
