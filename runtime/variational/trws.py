"""An upper bound on the best score of a pairwise model, by TRW-S (Kolmogorov, 2006), and the assignments it suggests.

Passes run forwards and backwards over the variables in turn. With d[v] the larger of the numbers of v's neighbours
before and after it, v sends to each neighbour u that is still to come

    belief[v]  = own[v] + sum over u of m[u, v]
    m[v, u](j) = max over k of (belief[v](k) / d[v] - m[u, v](k) + table(k, j))

That rewrites the score as a sum of terms, in which no pair's is above 0 and v's is the part of its belief that it has
not sent. The sum of their maxima bounds every assignment's score, and no pass raises it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import OptionError
from fgc.base.jit import inline, kernel
from fgc.base.simd import lane_max, maximum, select, store, store_first
from fgc.base.team import Team
from fgc.compiler.analysis.edges import PAIR, Edges
from fgc.compiler.analysis.incidence import Incidence, incidence
from fgc.compiler.graph import Graph
from fgc.compiler.plan import Cost
from fgc.runtime.core import factors
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Result, Want
from fgc.runtime.core.factor_tables import sizes
from fgc.runtime.core.factors import factors_of, plain
from fgc.runtime.core.links import LANES, Links, aligned, links_of, load, load_first, pair_tables, splat
from fgc.runtime.core.refusals import possible, reserve
from fgc.runtime.mcmc.annealing import climb
from fgc.runtime.variational.schedule import USEFUL_ITERATIONS, Progress, iterate, within_budget

_TOL = 1e-3  # the share of the gap that an iteration must close
_ROUNDING = 1e-11  # of a bound, relative to its size


class _Scores(NamedTuple):
    own: Array  # [states]
    table: Array  # int64 [links, 2]: places in `entries`, with this end's states along a row, and with the other's
    scale: Array  # [links]
    entries: Array


def applies(graph: Graph) -> bool:
    return bool(np.diff(graph.start).max(initial=0) <= 2)


def seconds_per_iteration(graph: Graph) -> float:
    return float(1e-4 + 1e-9 * (0.5 * sizes(graph).sum() + 100 * graph.factors + 60 * graph.variables))


class TRWS(Algorithm):
    """Decodes the dual's messages, improves the state by ICM, and gives the dual's bound."""

    def cost(self, budget: Budget) -> Cost:
        pairwise = self.problem.circuit is None and applies(self.problem.graph)
        return Cost(USEFUL_ITERATIONS * seconds_per_iteration(self.problem.graph) if pairwise else math.inf)

    def solve(self, theta: Array, want: Want, budget: Budget) -> Result:
        if self.cost(budget).seconds == math.inf:
            raise OptionError(
                "TRW-S takes only factors over at most two variables", hint="leave the method to the planner"
            )
        dual, seconds = DualAscent(self.problem.graph, budget.options.memory), seconds_per_iteration(self.problem.graph)
        report = within_budget(
            "trws", lambda count, tol: dual.run(theta, count, tol, budget.team), seconds, budget, _TOL
        )
        upper = float(possible(dual.bound()).sum())  # which holds after any iteration
        return replace(climb(self.at(theta), dual.decode(), budget), report=report.doubting(None), upper=upper)


class DualAscent:
    """For a graph that it `applies` to. Each `run` starts afresh; an iteration is a pass in each direction."""

    def __init__(self, graph: Graph, memory: float = math.inf) -> None:
        self.graph, self._edges, self._around = graph, Edges(graph), incidence(graph, np.diff(graph.start) == 2)
        entries = np.diff(self._around.start) @ graph.card + 2 * sizes(graph)[self._edges.shown].sum()
        reserve("the bound on the best score", 8.0 * (entries + self._edges.first[-1] + 6 * len(graph.var)), memory)
        self._links = links_of(graph, self._around, graph.card)

    def run(self, theta: Array, iterations: int, tol: float, team: Team) -> Progress:
        """The change is the share of the gap that an iteration took off the bound, or 0 once there is no gap."""
        graph, theta = self.graph, plain(theta)
        scores, message = self._scores(theta), aligned(self._links.inbox[-1], np.float64)
        states, scratch = np.zeros(graph.variables, np.int32), np.empty((3, graph.card.max(initial=1) + LANES))
        self._bound, self._best = np.full(graph.examples, np.inf), np.full(graph.examples, -np.inf)
        self._states = states.copy()
        parts = np.array_split(np.arange(graph.variables), 1 + int(10 * seconds_per_iteration(graph)))

        def step() -> float:
            before = self._bound
            for sign in (1, -1):
                bound = np.zeros(graph.examples)
                for part in parts[::sign]:
                    arguments = (self._around, self._links, scores, message, scratch, graph.example, bound, states)
                    _pass(*arguments, part[::sign].copy(), sign)
                self._bound = np.minimum(self._bound, bound)
            found = factors.scores(graph, theta, states)
            self._states = np.where((found >= self._best)[graph.example], states, self._states)
            self._best = np.maximum(self._best, found)
            unproved = ~self.proved()
            fall = before[unproved] - self._bound[unproved]
            gap = np.where(self._best > -np.inf, self._best, self._bound - 1)[unproved] - self._bound[unproved]
            return float(np.minimum(fall / -gap, 1).max(initial=0))

        return iterate(step, iterations, tol, team)

    def bound(self) -> Array:
        """[examples]: no assignment scores more."""
        bound: Array = np.maximum(self._bound, self._best)
        return bound

    def proved(self) -> Array:
        """bool [examples]: whether the decoded score reaches the bound, up to rounding."""
        proved: Array = self._best >= self._bound - _ROUNDING * (1 + np.abs(self._bound))
        return proved

    def decode(self) -> Array:
        """The best assignment met."""
        return self._states

    def _scores(self, theta: Array) -> _Scores:
        graph, edges, (_, factor, slot, _) = self.graph, self._edges, self._around
        split = edges.split(theta, potts=False)
        paired = split.kind[edges.shown] == PAIR
        places, entries = pair_tables(factors_of(graph), theta, edges.shown[paired])
        number = 2 * (np.cumsum(paired) - 1)[edges.view[factor]] + slot - graph.start[factor]
        table = places[np.stack([number, number ^ 1], axis=1)]
        return _Scores(split.own, table, graph.scale[factor], entries)


@kernel
def _pass(
    around: Incidence,
    links: Links,
    scores: _Scores,
    message: Array,
    scratch: Array,
    example: Array,
    bound: Array,
    states: Array,
    order: Array,
    sign: int,
) -> None:
    """Each variable also takes its best state, given the states before it and the messages from those to come."""
    belief, choice, cavity = scratch[0], scratch[1], scratch[2]
    for v in order:
        card, begin, end, peak = (
            links.place[v + 1] - links.place[v],
            around.start[v],
            around.start[v + 1],
            splat(-math.inf),
        )
        for chunk in range(0, card, LANES):
            total = given = load_first(scores.own, links.place[v] + chunk, card - chunk, -math.inf)
            for e in range(begin, end):
                term = load_first(message, links.inbox[v] + (e - begin) * card + chunk, card - chunk, 0)
                total += term
                if (around.other[e] - v) * sign < 0:
                    row = scores.table[e, 0] + states[around.other[e]] * card
                    term = load_first(scores.entries, row + chunk, card - chunk, 0) * scores.scale[e]
                given += term
            store(belief, chunk, total)
            store(choice, chunk, given)
            peak = maximum(peak, total)
        best, later = 0, 0
        for k in range(card):
            best = k if choice[k] > choice[best] else best
        for e in range(begin, end):
            later += (around.other[e] - v) * sign > 0
        states[v], shares = best, max(later, end - begin - later, 1)
        if later < shares or lane_max(peak) == -math.inf:
            bound[example[v]] += lane_max(peak) * max(shares - later, 1) / shares
        for e in range(begin, end):
            if (around.other[e] - v) * sign > 0:
                for chunk in range(0, card, LANES):
                    share = load(belief, chunk) * (1 / shares)
                    back = load_first(message, links.inbox[v] + (e - begin) * card + chunk, card - chunk, 0)
                    store(cavity, chunk, select(share > -math.inf, share - back, share))
                theirs = links.place[around.other[e] + 1] - links.place[around.other[e]]
                _send(scores, e, cavity, card, theirs, message[links.target[e] :])


@inline
def _send(scores: _Scores, e: int, cavity: Array, rows: int, columns: int, out: Array) -> None:
    for chunk in range(0, columns, LANES):
        best, row = splat(-math.inf), scores.table[e, 1] + chunk
        for k in range(rows):
            best = maximum(best, load_first(scores.entries, row, columns - chunk, 0) * scores.scale[e] + cavity[k])
            row += columns
        store_first(out, chunk, columns - chunk, best)
