"""An upper bound on the best score of a pairwise model, by TRW-S (Kolmogorov, 2006), and the assignments it suggests.

Passes run forwards and backwards over the variables in turn. With d[v] the larger of the numbers of v's neighbours
before and after it, v sends to each neighbour u that is still to come

    belief[v]  = own[v] + sum over u of m[u, v]
    m[v, u](j) = max over k of (belief[v](k) / d[v] - m[u, v](k) + table(k, j))

That rewrites the score as a sum of terms, in which no pair's is above 0 and v's is the part of its belief that it has
not sent. The sum of their maxima bounds every assignment's score, and no pass raises it. A pass reads only
one of a pair's two messages and replaces it by the other, so they share their memory.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Integers, Integers32, Reals, offsets
from fgc.base.errors import OptionError
from fgc.base.jit import kernel
from fgc.base.simd import lane_max, maximum, prefetch, select, store
from fgc.base.team import Team
from fgc.compiler.analysis.edges import Edges
from fgc.compiler.analysis.incidence import Incidence, incidence
from fgc.compiler.graph import Graph
from fgc.compiler.plan import Cost
from fgc.compiler.problem import Problem
from fgc.runtime.core import factors
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Result, Want, reaches
from fgc.runtime.core.factor_tables import sizes
from fgc.runtime.core.factors import contiguous
from fgc.runtime.core.links import LANES, aligned, load, load_first, splat
from fgc.runtime.core.refusals import possible, reserve
from fgc.runtime.core.report import Report
from fgc.runtime.mcmc.annealing import climb
from fgc.runtime.search import coarse, local
from fgc.runtime.variational.bands import Tables, send, share_read, tables_of
from fgc.runtime.variational.schedule import USEFUL_ITERATIONS, Progress, iterate, within_budget

_TOL = 1e-3  # the share of the gap that an iteration must close
_ROUNDING = 1e-11  # of a bound, relative to its size
_FEWEST_ITERATIONS = 4  # with time for fewer, a coarser graph gives a better state
_COARSE_SHARE = 0.5  # of the time
_WINDOW, _WINDOW_ITERATIONS = LANES, 6
_AHEAD = 2  # variables


def applies(graph: Graph) -> bool:
    return bool(np.diff(graph.start).max(initial=0) <= 2)


class _Work(NamedTuple):
    """What TRW-S needs on a graph."""

    setup: float  # seconds
    iteration: float
    memory: float  # bytes, but for the copies of the tables

    @staticmethod
    def of(graph: Graph, theta: Reals) -> _Work:
        size, pairs = sizes(graph), np.diff(graph.start) == 2
        messages, states = float(_message_lengths(graph).sum()), float(graph.card.sum())
        entries = share_read(graph, theta) * size[pairs].sum()
        iteration = 1e-4 + 1e-9 * (0.25 * entries + 3 * messages + 100 * np.count_nonzero(pairs) + 60 * graph.variables)
        setup = 1e-3 + 1e-9 * (3 * (messages + states) + size[~pairs].sum() + 80 * len(graph.var))
        return _Work(float(setup), float(iteration), 8 * (messages + states + 6 * len(graph.var)))

    def seconds(self, iterations: int) -> float:
        return self.setup + iterations * self.iteration


def _message_lengths(graph: Graph) -> Integers:
    """[factors]: the larger number of states of a pair's two variables, and 0 for any other factor."""
    ends = [graph.card[graph.var[slots]].astype(np.int64) for slots in (graph.start[:-1], graph.start[1:] - 1)]
    lengths: Integers = np.maximum(*ends) * (np.diff(graph.start) == 2)
    return lengths


class TRWS(Algorithm):
    """Decodes the dual's messages, improves the state by ICM, and gives the dual's bound.

    Where a few iterations do not fit the time or the memory, it goes from coarse to fine, and has no bound.
    """

    def cost(self, budget: Budget) -> Cost:
        graph = self.problem.graph
        if self.problem.circuit is not None or not applies(graph):
            return Cost(math.inf)
        work = _Work.of(graph, self.problem.theta)
        least = work.seconds(2)
        if least > budget.left and coarse.merged(graph, self.problem.theta) is not None:
            least = min(least, local.seconds_to_improve(graph))
        return Cost(work.seconds(USEFUL_ITERATIONS), least=least)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        problem = self.at(theta)
        if problem.circuit is not None or not applies(problem.graph):
            raise OptionError(
                "TRW-S takes only factors over at most two variables", hint="leave the method to the planner"
            )
        budget.spend(local.seconds_to_improve(problem.graph))
        graph, number = _fitting(problem.graph, theta, budget)
        if graph is problem.graph:
            dual, report = _ascend(graph, theta, budget)
            upper = float(possible(dual.bound()).sum())  # which holds after any iteration
            found = replace(climb(problem, dual.decode(), budget), upper=upper)
            report = report.doubting(None)
        else:
            with budget.share(_COARSE_SHARE):
                dual, report = _ascend(graph, theta, budget)
            found = _refined(problem, climb(problem, dual.decode()[number], budget), budget)
            report = replace(report, reason=f"; from coarse to fine, starting with {graph.variables:,} variables")
            report = report.doubting(
                "a better state may exist, since it searched a coarser graph, which gives no bound"
            )
        return replace(found, report=report, finds=found.states[None])


def _fitting(graph: Graph, theta: Reals, budget: Budget) -> tuple[Graph, AnyIntegers]:
    """(the finest graph on which a few iterations fit the budget, each variable's number in it)."""
    number: AnyIntegers = np.arange(graph.variables)
    seconds = math.inf if budget.options.iterations else budget.left
    while (work := _Work.of(graph, theta)).memory > budget.options.memory or (
        work.seconds(_FEWEST_ITERATIONS) > seconds and _FEWEST_ITERATIONS * work.iteration > work.setup
    ):
        if (level := coarse.merged(graph, theta)) is None:
            break
        if graph.variables == len(number):
            seconds *= _COARSE_SHARE
        budget.spend(coarse.seconds_to_merge(graph))
        graph, number = level[0], level[1][number]
    return graph, number


def _ascend(graph: Graph, theta: Reals, budget: Budget) -> tuple[DualAscent, Report]:
    dual = DualAscent(graph, budget.options.memory)
    work = _Work.of(graph, theta)
    budget.spend(work.setup)
    return dual, within_budget(
        "trws", lambda count, tol: dual.run(theta, count, tol, budget.team), work.iteration, budget, _TOL
    )


def _refined(problem: Problem, found: Result, budget: Budget) -> Result:
    """Improved by TRW-S over the labels next to each variable's own, for as long as that gains and time is left."""
    while not budget.team.late():
        graph, low = coarse.windows(problem.graph, found.states, _WINDOW)
        work = _Work.of(graph, problem.theta)
        if work.seconds(2) > budget.left or work.memory > budget.options.memory / 2:
            break
        with budget.at_most(work.seconds(_WINDOW_ITERATIONS)):
            states = low + _ascend(graph, problem.theta, budget)[0].decode()
        budget.spend(local.seconds_to_improve(problem.graph))
        if reaches(found.value, (moved := climb(problem, states, budget)).value):
            break
        found = moved
    return found


class _Messages(NamedTuple):
    own: Reals  # [states]
    place: Integers  # [variables + 1]: where each variable's states lie in `own`
    where: Integers  # [links]: where the message of its pair lies in `values`
    values: Reals


class DualAscent:
    """Ascent of the dual bound, for a graph that it `applies` to.

    Each `run` starts afresh; an iteration is a pass in each direction.
    """

    def __init__(self, graph: Graph, memory: float = math.inf) -> None:
        self.graph, self._edges, self._around = graph, Edges(graph), incidence(graph, np.diff(graph.start) == 2)
        self._begin, shown = offsets(_message_lengths(graph)), graph.with_factors(self._edges.shown)
        self._entries = sizes(graph).sum()
        entries = self._begin[-1] + self._edges.first[-1] + 2 * sizes(shown)[np.diff(shown.start) == 2].sum()
        reserve("the bound on the best score", 8.0 * (entries + 6 * len(graph.var)), memory)

    def run(self, theta: Reals, iterations: int, tol: float, team: Team) -> Progress:
        """The change is the share of the gap that an iteration took off the bound, or 0 once there is no gap."""
        graph, theta, edges, around = self.graph, contiguous(theta), self._edges, self._around
        own, values = edges.split(theta, potts=False).own, aligned(self._begin[-1], np.float64)
        model = (
            around,
            tables_of(edges, around, theta),
            _Messages(own, edges.first, self._begin[around.factor], values),
        )
        room = LANES * (2 + int(graph.card.max(initial=1)) // LANES)
        states, scratch = np.zeros(graph.variables, np.int32), aligned(5 * room, np.float64)
        self._bound, self._best = np.full(graph.examples, np.inf), np.full(graph.examples, -np.inf)
        self._states = states.copy()
        parts = np.array_split(np.arange(graph.variables), 1 + int(self._entries / 2e8 + len(graph.var) / 1e6))

        def step() -> float:
            before = self._bound
            for sign in (1, -1):
                bound = np.zeros(graph.examples)
                for part in parts[::sign]:
                    _pass(*model, scratch, room, graph.example, bound, states, part[::sign].copy(), sign)
                self._bound = np.minimum(self._bound, bound)
            found = factors.scores(graph, theta, states)
            self._states = np.where((found >= self._best)[graph.example], states, self._states)
            self._best = np.maximum(self._best, found)
            unproved = ~self.proved()
            fall = before[unproved] - self._bound[unproved]
            gap = np.where(self._best > -np.inf, self._best, self._bound - 1)[unproved] - self._bound[unproved]
            return float(np.minimum(fall / -gap, 1).max(initial=0))

        return iterate(step, iterations, tol, team)

    def bound(self) -> Reals:
        """[examples]: no assignment scores more."""
        bound: Reals = np.maximum(self._bound, self._best)
        return bound

    def proved(self) -> Flags:
        """[examples]: whether the decoded score reaches the bound, up to rounding."""
        proved: Flags = self._best >= self._bound - _ROUNDING * (1 + np.abs(self._bound))
        return proved

    def decode(self) -> Integers32:
        """The best assignment met."""
        return self._states


@kernel
def _pass(
    around: Incidence,
    tables: Tables,
    messages: _Messages,
    scratch: Reals,
    room: int,
    example: Integers32,
    bound: Reals,
    states: Integers32,
    order: Integers,
    sign: int,
) -> None:
    """Going backwards, each variable also takes its best state, given those taken and the messages from the others.

    `scratch` has five parts of `room` entries: the belief, the scores of that choice, and the cavity between margins.
    """
    own, place, where, message = messages
    for v in order:
        card, begin, end = place[v + 1] - place[v], around.start[v], around.start[v + 1]
        if sign < 0 and v >= _AHEAD and card > LANES:  # the processor does not foresee runs that are met in reverse
            for chunk in range(0, card, LANES):
                prefetch(own, place[v - _AHEAD] + chunk)
                for e in range(around.start[v - _AHEAD], around.start[v - _AHEAD + 1]):
                    prefetch(message, where[e] + chunk)
        peak = top = splat(-math.inf)
        for chunk in range(0, card, LANES):
            total = load_first(own, place[v] + chunk, card - chunk, -math.inf)
            store(scratch, chunk, total)
            store(scratch, room + chunk, total)
        later = 0
        for e in range(begin, end):
            coming, at = (around.other[e] - v) * sign > 0, where[e]
            later += coming
            for chunk in range(0, card, LANES):
                store(scratch, chunk, load(scratch, chunk) + load_first(message, at + chunk, card - chunk, 0))
            if sign < 0:
                source, scale = (message, 1.0) if coming else (tables.entries, tables.scale[e])
                at = at if coming else tables.place[tables.number[e] ^ 1] + states[around.other[e]] * card
                for chunk in range(0, card, LANES):
                    term = load_first(source, at + chunk, card - chunk, 0) * scale
                    store(scratch, room + chunk, load(scratch, room + chunk) + term)
        for chunk in range(0, card, LANES):
            peak, top = maximum(peak, load(scratch, chunk)), maximum(top, load(scratch, room + chunk))
        if sign < 0:
            best, highest = 0, lane_max(top)
            while scratch[room + best] < highest:
                best += 1
            states[v] = best
        shares = max(later, end - begin - later, 1)
        if later < shares or lane_max(peak) == -math.inf:
            bound[example[v]] += lane_max(peak) * max(shares - later, 1) / shares
        for e in range(begin, end):
            if (around.other[e] - v) * sign > 0:
                top, at = splat(-math.inf), where[e]
                for chunk in range(0, card, LANES):
                    share = load(scratch, chunk) * (1 / shares)
                    cavity = select(share > -math.inf, share - load_first(message, at + chunk, card - chunk, 0), share)
                    store(scratch, 3 * room + chunk, cavity)
                    top = maximum(top, cavity)
                theirs = place[around.other[e] + 1] - place[around.other[e]]
                send(tables, e, scratch, 3 * room, lane_max(top), card, theirs, message, at)
