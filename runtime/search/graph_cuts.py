"""Decoding by minimum cuts, for models whose factors are over at most two variables.

Offer each variable two states, x = 0 and x = 1, and write a pair's costs (negated scores) as A, B, C, D for
x = 00, 01, 10, 11. For any t,

    cost = A + (D - A - t) x[u] + t x[v] + (B - A - t) [x = 01] + (C - D + t) [x = 10]

If the pair is submodular, D - C <= B - A, a t between those makes the last two terms capacities, and the best choice
is a minimum cut. With two labels that is the best assignment. With more, an expansion move (Boykov, Veksler and Zabih,
2001) offers each variable its present label and one other, and metric costs make every such move submodular. Pushing
flow only changes t, so a move starts from the t with which the last move to its label ended.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Integers8, Integers32, Reals, Reals32, Unsigned32, runs
from fgc.base.errors import OptionError
from fgc.base.jit import inline, kernel
from fgc.base.team import Team
from fgc.compiler.analysis.edges import Edges
from fgc.compiler.analysis.incidence import Incidence, incidence
from fgc.compiler.graph import Graph
from fgc.compiler.plan import Cost
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Result, Want
from fgc.runtime.core.factors import Factors, breadth_first, contiguous, factors_of, most_likely
from fgc.runtime.core.links import links_of
from fgc.runtime.core.refusals import reserve
from fgc.runtime.core.report import Report
from fgc.runtime.core.scoring import scores
from fgc.runtime.search.maxflow import FlowNetwork, sink_side

_ROUNDING = 1e-13  # of a sum of four costs, relative to their sizes


@dataclass(frozen=True)
class Cut:
    states: Integers32  # [variables]
    exact: bool  # proved best; then a score of -inf proves that no assignment is allowed
    moves: int
    converged: bool  # no expansion move can raise the score


def _seconds_per_move(graph: Graph) -> float:
    return 1e-4 + 1e-7 * (graph.variables + len(graph.var))


class GraphCuts(Algorithm):
    @cached_property
    def cuts(self) -> Cuts:
        return Cuts(self.problem.graph)

    def cost(self, budget: Budget) -> Cost:
        graph = self.problem.graph
        if self.obstacle(self.problem.theta):
            return Cost(math.inf)
        if (labels := int(graph.card.max(initial=1))) <= 2:
            return Cost(2 * _seconds_per_move(graph), favoured="one minimum cut gives the best state")
        return Cost(2 * labels * _seconds_per_move(graph), least=labels * _seconds_per_move(graph))

    def obstacle(self, theta: Reals) -> str | None:
        return "the model has a global factor" if self.problem.circuit else self.cuts.obstacle(theta)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        if self.problem.circuit is not None:
            raise _inapplicable(self.obstacle(theta))
        self.cuts.memory = budget.options.memory
        graph, seconds = self.problem.graph, _seconds_per_move(self.problem.graph)
        moves = max(budget.left / seconds, graph.card.max(initial=1) if want.start is None else 1)
        cut = self.cuts.run(theta, budget.team, want.start, moves)
        budget.spend(cut.moves * seconds)
        doubt = None if cut.converged else "a move to some label may still raise the score"
        report, values = Report("graphcut", cut.exact, iterations=cut.moves), scores(self.at(theta), cut.states)
        found = Result(report.doubting(doubt), values, states=cut.states, upper=values.sum() if cut.exact else math.inf)
        return replace(found, finds=cut.states[None]) if want.start is None else found


def _inapplicable(obstacle: str | None) -> OptionError:
    return OptionError(f"graph cuts do not apply: {obstacle}", hint="leave the method to the planner")


class Cuts:
    """Built from structure once, and then run on any theta that has no `obstacle`."""

    def __init__(self, graph: Graph, memory: float = math.inf) -> None:
        self.graph, self._factors, self.memory = graph, factors_of(graph), memory
        self._labels, self._arity = int(graph.card.max(initial=1)), np.diff(graph.start)
        self._around = incidence(graph, self._arity == 2)

    def obstacle(self, theta: Reals) -> str | None:
        """Why cuts do not apply, if they do not."""
        verdict = self._examine(contiguous(theta))
        return verdict if isinstance(verdict, str) else None

    def run(self, theta: Reals, team: Team, states: AnyIntegers | None = None, most: float = math.inf) -> Cut:
        """Makes at `most` so many expansion moves, from `states` or else from each variable's best label."""
        theta = contiguous(theta)
        flipped = self._examine(theta)
        if isinstance(flipped, str):
            raise _inapplicable(flipped)
        graph, links = self.graph, len(self._around.other)
        needed = 32.0 * links + 60.0 * graph.variables + 4.0 * graph.factors
        reserve("a graph cut", needed, self.memory)
        _, start, reverse, arcs = links_of(graph, self._around, np.ones(graph.variables, np.int32), np.uint32)
        network = FlowNetwork(
            start, self._around.other.view(np.uint32), reverse, np.empty(links), np.empty(graph.variables)
        )
        if self._labels > 2:
            # Each label keeps its own flow, if there is room.
            flows = self._labels if needed + 4.0 * graph.factors * self._labels <= self.memory else 1
            return self._expand(theta, network, arcs, np.zeros((flows, graph.factors), np.float32), team, states, most)
        choices = np.stack([flipped, (1 - flipped) * (graph.card - 1)], axis=1).astype(np.int32)
        _connect(self._factors, theta, choices, arcs, np.zeros(graph.factors, np.float32), network)
        taken = None if np.isnan(network.excess).any() else sink_side(network, team)
        return Cut(flipped if taken is None else np.where(taken, choices[:, 1], flipped), True, 1, True)

    def _expand(
        self,
        theta: Reals,
        network: FlowNetwork,
        arcs: Unsigned32,
        flows: Reals32,
        team: Team,
        states: AnyIntegers | None,
        most: float,
    ) -> Cut:
        graph, factors, moves, idle = self.graph, self._factors, 0, 0
        states = self._greedy(theta) if states is None else states
        choices = np.stack([states, states], axis=1).astype(np.int32)
        while idle < self._labels and moves < most and not team.late():
            label, flow = moves % self._labels, flows[moves % len(flows)]
            choices[:, 1] = np.where(label < graph.card, label, choices[:, 0])
            if len(flows) == 1:
                flow[:] = 0
            _connect(factors, theta, choices, arcs, flow, network)
            np.nan_to_num(network.excess, copy=False, posinf=np.inf, neginf=-np.inf)  # neither label is allowed
            capacity, excess = network.capacity.copy(), network.excess.copy()
            taken = sink_side(network, team)
            assert taken is not None  # the arcs are finite
            gained = _settle(factors, arcs, network, capacity, excess, taken, flow)
            if gained:
                choices[taken, 0] = label
            moves, idle = moves + 1, 1 if gained else idle + 1
        return Cut(choices[:, 0].copy(), False, moves, idle == self._labels)

    def _greedy(self, theta: Reals) -> Integers32:
        return most_likely(self.graph.card, theta[runs(self.graph.first, self.graph.card)])

    def _examine(self, theta: Reals) -> str | Integers32:
        """The obstacle; or [variables], 1 where two labels must change places to make every pair submodular."""
        graph, flipped = self.graph, np.zeros(self.graph.variables, np.int32)
        if self._arity.max(initial=0) > 2:
            return f"a factor is over {self._arity.max()} variables, and cuts take at most two"
        if self._labels > 2:
            edges, pairs = Edges(graph), self._arity == 2
            for sign in (1.0, -1.0):
                views = np.flatnonzero(np.bincount(edges.view[pairs & (sign * graph.scale > 0)]))
                for part in np.array_split(edges.shown[views], 1 + len(views) * self._labels**3 // 2**26):
                    if not _metric(self._factors, theta, part, sign):
                        return "the costs of a pair of variables are not a finite metric on their labels"
            return flipped
        tendency = np.zeros(graph.factors, np.int8)
        _find_tendencies(self._factors, theta, tendency)
        if tendency.min(initial=0) < 0:
            around = incidence(graph, tendency != 0)
            if not _flip(around, tendency, breadth_first(around), np.zeros(graph.variables, np.bool_), flipped):
                return "a cycle has an odd number of repulsive pairs, so no order of the labels makes it submodular"
        return flipped


@inline
def _costs(factors: Factors, theta: Reals, f: int, u0: int, u1: int, v0: int, v1: int) -> tuple[float, ...]:
    """(A, B, C, D, force on u, force on v). A row or column that is all forbidden becomes an infinite force."""
    slot, scale = factors.start[f], -factors.scale[f]
    row0, row1 = factors.base[f] + u0 * factors.stride[slot], factors.base[f] + u1 * factors.stride[slot]
    column0, column1 = v0 * factors.stride[slot + 1], v1 * factors.stride[slot + 1]
    a, b = scale * theta[row0 + column0], scale * theta[row0 + column1]
    c, d = scale * theta[row1 + column0], scale * theta[row1 + column1]
    on_u = on_v = 0.0
    if a + b + c + d == math.inf:
        if min(a, b, c, d) == math.inf:
            return 0.0, 0.0, 0.0, 0.0, math.nan, 0.0
        if min(a, b) == math.inf:
            a, b, on_u = c, d, -math.inf
        elif min(c, d) == math.inf:
            c, d, on_u = a, b, math.inf
        if min(a, c) == math.inf:
            a, c, on_v = b, d, -math.inf
        elif min(b, d) == math.inf:
            b, d, on_v = a, c, math.inf
    return a, b, c, d, on_u, on_v


@inline
def _tendency(a: float, b: float, c: float, d: float) -> int:
    """1 if the pair is strictly submodular, -1 if it is the opposite, and 0 if it is a sum of unary costs."""
    slack = _ROUNDING * (abs(a) + abs(b) + abs(c) + abs(d)) if a + b + c + d < math.inf else 0.0
    return int(a + d + slack < b + c) - int(b + c + slack < a + d)


@kernel
def _find_tendencies(factors: Factors, theta: Reals, tendency: Integers8) -> None:
    for f in range(len(tendency)):
        if factors.start[f + 1] - factors.start[f] == 2:
            a, b, c, d, _, _ = _costs(factors, theta, f, 0, 1, 0, 1)
            tendency[f] = _tendency(a, b, c, d)


@kernel
def _flip(around: Incidence, tendency: Integers8, order: Integers32, done: Flags, flipped: Integers32) -> bool:
    for v in order:
        for e in range(around.start[v], around.start[v + 1]):
            if done[around.other[e]]:
                wanted = flipped[around.other[e]] ^ (tendency[around.factor[e]] < 0)
                if done[v] and flipped[v] != wanted:
                    return False
                flipped[v], done[v] = wanted, True
        done[v] = True
    return True


@kernel
def _metric(factors: Factors, theta: Reals, chosen: Integers32, sign: float) -> bool:
    """Whether cost(j, k) + cost(m, m) <= cost(j, m) + cost(m, k) throughout, which is all that expansion needs."""
    for f in chosen:
        slot, at = factors.start[f], factors.base[f]
        card, down, along = factors.card[factors.var[slot]], factors.stride[slot], factors.stride[slot + 1]
        if factors.card[factors.var[slot + 1]] != card:
            return False
        for m in range(card):
            for j in range(card):
                b, d = -sign * theta[at + j * down + m * along], -sign * theta[at + m * (down + along)]
                for k in range(card):
                    a, c = -sign * theta[at + j * down + k * along], -sign * theta[at + m * down + k * along]
                    if a == math.inf or _tendency(a, b, c, d) < 0:
                        return False
    return True


@kernel
def _connect(
    factors: Factors, theta: Reals, choices: Integers32, arcs: Unsigned32, flow: Reals32, network: FlowNetwork
) -> None:
    """Sets the capacities for the choice between two states of each variable, with each t as near `flow` as it can be.

    The excess is NaN where neither state is allowed.
    """
    excess = network.excess
    for v in range(len(excess)):
        excess[v] = theta[factors.first[v] + choices[v, 0]] - theta[factors.first[v] + choices[v, 1]]
    for f in range(len(flow)):
        slot = factors.start[f]
        u = factors.var[slot]
        if factors.start[f + 1] == slot + 1:
            at, stride = factors.base[f], factors.stride[slot]
            excess[u] += factors.scale[f] * (theta[at + choices[u, 0] * stride] - theta[at + choices[u, 1] * stride])
            continue
        v = factors.var[slot + 1]
        a, b, c, d, on_u, on_v = _costs(factors, theta, f, choices[u, 0], choices[u, 1], choices[v, 0], choices[v, 1])
        t = min(max(float(flow[f]), d - c), b - a)
        flow[f], network.capacity[arcs[slot]], network.capacity[arcs[slot + 1]] = t, b - a - t, max(t - (d - c), 0.0)
        excess[u] += d - a - t + on_u
        excess[v] += t + on_v


@kernel
def _settle(
    factors: Factors,
    arcs: Unsigned32,
    network: FlowNetwork,
    capacity: Reals,
    excess: Reals,
    taken: Flags,
    flow: Reals32,
) -> bool:
    """Adds what was pushed to `flow`. Returns whether the cut beats taking nothing, by more than rounding."""
    gain, size = 0.0, 0.0
    for v in range(len(taken)):
        if taken[v]:
            gain, size = gain - excess[v], size + abs(excess[v])
            for e in range(network.start[v], network.start[v + 1]):
                gain -= 0.0 if taken[network.head[e]] else capacity[network.reverse[e]]
    for f in range(len(flow)):
        if factors.start[f + 1] - factors.start[f] == 2:
            e = arcs[factors.start[f]]
            flow[f] += capacity[e] - network.capacity[e]
    return gain == math.inf or gain > 1e-10 * (1 + size)
