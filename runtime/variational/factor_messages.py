"""Belief propagation over any factors, in log space.

With m[f, v] the message from factor f to variable v, and `reduce` either log-sum-exp or max:

    total[v]     = theta[v] + sum over f of m[f, v]
    cavity[f, v] = total[v] - m[f, v]
    m[f, v](k)   = reduce over y with y[v] = k of (theta[f](y) + sum over u of cavity[f, u](y[u])) - cavity[f, v](k)

Factors are updated in place, forwards and backwards in turn. A state whose total is -inf is in no allowed assignment,
so its cavity is taken as -inf too. The Bethe estimate is

    log Z = sum over f of log Z[f] + sum over v of (1 - degree[v]) log Z[v]

where Z[f] and Z[v] normalise the beliefs of a factor and of a variable.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals, offsets
from fgc.base.jit import inline, kernel
from fgc.base.team import Team
from fgc.compiler.analysis.incidence import Incidence, incidence
from fgc.compiler.graph import Graph
from fgc.runtime.core.factor_tables import sizes
from fgc.runtime.core.factors import Factors, breadth_first, by_example, factors_of
from fgc.runtime.core.refusals import reserve
from fgc.runtime.variational.schedule import UpdateOrder

FLOOR = -1e9  # of a finite message: around a loop of hard constraints, messages can grow without end
_VIOLATION = -1e15  # what decoding charges for a zero, so that where none can be avoided it meets the fewest
_REACH = 600.0  # how far below 0 exp keeps its precision, with room to spare


class State(NamedTuple):
    place: Integers  # [variables + 1]: where each variable is in `total`
    total: Reals
    at: Integers  # [slots + 1]: where each slot is in `message`
    message: Reals


class MessageScratch(NamedTuple):
    value: Reals  # [largest table]: a factor's log belief, its first slot changing fastest
    address: Integers  # the same entries' places in theta
    weight: Reals
    cavity: Reals  # [most states of one factor's slots together], in the layout of its messages
    fresh: Reals


def factor_seconds(graph: Graph) -> Reals:
    """[factors]: the estimated cost of an update."""
    arity = np.diff(graph.start)
    seconds: Reals = 1e-9 * (sizes(graph) * (5 + 2 * arity) + 45 * arity)
    return seconds


def bethe(graph: Graph, degree: Integers, of_variables: Reals, of_factors: Reals) -> Reals:
    """[examples], from each log Z[v] and log Z[f]."""
    return by_example(graph, of_variables * np.where(of_variables > -np.inf, 1 - degree, 1), of_factors)


class FactorMessages:
    def __init__(self, graph: Graph, maximum: bool, memory: float) -> None:
        self._graph, self._factors, self._maximum = graph, factors_of(graph), maximum
        place, at = offsets(graph.card), offsets(graph.card[graph.var])
        self._largest = sizes(graph).max(initial=1)
        self._widest = int(np.diff(at[graph.start]).max(initial=1))
        reserve("belief propagation", 8 * (2 * place[-1] + at[-1] + len(at) + 3 * self._largest), memory)
        self._state = State(place, np.zeros(place[-1]), at, np.zeros(at[-1]))
        self._schedule = UpdateOrder(
            np.arange(graph.factors, dtype=np.int32), factor_seconds(graph), graph.start, graph.var
        )
        self._theta, self._zeros, self._backwards = np.zeros(0), np.zeros(0, np.uint8), False

    def load(self, theta: Reals) -> None:
        zeros = np.packbits(theta == -np.inf)
        if not np.array_equal(zeros, self._zeros):  # what other zeros ruled out may be allowed now
            self._state.message[self._state.message == -np.inf] = 0
        self._theta, self._zeros = theta, zeros
        _add_up(self._factors, theta, self._state)

    def step(self, damping: float, team: Team) -> float:
        rule = (self._maximum, damping, self._backwards)

        def update(low: int, high: int) -> float:
            return _send(self._factors, self._theta, self._state, self._scratch(), low, high, *rule)

        change = self._schedule.sweep(team, update, backwards=self._backwards)
        self._backwards = not self._backwards
        _add_up(self._factors, self._theta, self._state)  # afresh, so that rounding errors do not gather
        return change

    def marginals(self) -> Reals:
        return self._variable_beliefs()[0]

    def log_z(self) -> Reals:
        degree = np.bincount(self._graph.var, minlength=self._graph.variables)
        return bethe(self._graph, degree, self._variable_beliefs()[1], self._factor_beliefs(np.zeros(0), np.zeros(0)))

    def add_tables(self, mu: Reals, weights: Reals) -> None:
        self._factor_beliefs(mu, weights[self._graph.factor_example])

    def decode(self) -> Integers32:
        graph, around = self._graph, incidence(self._graph)
        states, field = np.full(graph.variables, -1, np.int32), np.zeros(int(graph.card.max(initial=1)))
        arguments = (self._factors, self._theta, self._state, self._scratch(), around, field, states)
        for part in np.array_split(breadth_first(around), 1 + int(10 * factor_seconds(graph).sum())):
            _decide(*arguments, part)
        return states

    def _scratch(self) -> MessageScratch:
        size = int(self._largest)
        return MessageScratch(np.empty(size), np.empty(size, np.int64), np.empty(size), *np.empty((2, self._widest)))

    def _variable_beliefs(self) -> tuple[Reals, Reals]:
        """(marginals, log Z[v])."""
        place, total = self._state.place, self._state.total
        marginals, log_z = np.zeros(len(total)), np.zeros(self._graph.variables)
        _normalise(place, total, marginals, log_z)
        return marginals, log_z

    def _factor_beliefs(self, mu: Reals, weights: Reals) -> Reals:
        """log Z[f]. Unless there are no weights, it adds each factor's weighted belief to mu."""
        log_z, arguments = np.zeros(self._graph.factors), (self._factors, self._theta, self._state, self._scratch())
        self._schedule.each(lambda low, high: _believe(*arguments, low, high, log_z, mu, weights))
        return log_z


@kernel
def _add_up(factors: Factors, theta: Reals, state: State) -> None:
    for v in range(len(factors.card)):
        for k in range(factors.card[v]):
            state.total[state.place[v] + k] = theta[factors.first[v] + k]
    for slot in range(len(factors.var)):
        v = factors.var[slot]
        for k in range(factors.card[v]):
            state.total[state.place[v] + k] += state.message[state.at[slot] + k]


@inline
def _take_cavities(factors: Factors, state: State, cavity: Reals, f: int) -> None:
    origin = state.at[factors.start[f]]
    for slot in range(factors.start[f], factors.start[f + 1]):
        v, at = factors.var[slot], state.at[slot]
        for k in range(factors.card[v]):
            total = state.total[state.place[v] + k]
            cavity[at - origin + k] = total - state.message[at + k] if total > -math.inf else total


@inline
def _unfold(factors: Factors, theta: Reals, scratch: MessageScratch, f: int) -> tuple[int, float]:
    """Sets the scratch's values and addresses from its cavities, and returns their number and the largest value."""
    value, address = scratch.value, scratch.address
    value[0], address[0], size, at = 0.0, factors.base[f], 1, 0
    for slot in range(factors.start[f], factors.start[f + 1]):
        card = factors.card[factors.var[slot]]
        for k in range(card - 1, -1, -1):
            cavity, step = scratch.cavity[at + k], k * factors.stride[slot]
            for e in range(size):
                value[k * size + e] = value[e] + cavity
                address[k * size + e] = address[e] + step
        size, at = size * card, at + card
    peak = -math.inf
    for e in range(size):
        value[e] += factors.scale[f] * theta[address[e]]
        peak = max(peak, value[e])
    return size, peak


@inline
def _exponentiate(scratch: MessageScratch, size: int, peak: float) -> float:
    """Sets weight = exp(value - peak), and returns its sum."""
    total = 0.0
    for e in range(size):
        scratch.weight[e] = math.exp(scratch.value[e] - peak) if scratch.value[e] > peak - 700 else 0.0
        total += scratch.weight[e]
    return total


@inline
def _reduce(scratch: MessageScratch, begin: int, inner: int, leap: int, size: int, peak: float, maximum: bool) -> float:
    """The max or log-sum-exp of the values in the runs of length `inner` that start every `leap` from `begin`."""
    best, total = -math.inf, 0.0
    for run in range(begin, size, leap):
        for e in range(run, run + inner):
            best = max(best, scratch.value[e])
            total += scratch.weight[e]
    if maximum or best == -math.inf:
        return best
    if best > peak - _REACH:
        return peak + math.log(total)
    total = 0.0  # the weights have underflowed, and this state may yet come to dominate
    for run in range(begin, size, leap):
        for e in range(run, run + inner):
            total += math.exp(scratch.value[e] - best)
    return best + math.log(total)


@kernel
def _send(
    factors: Factors,
    theta: Reals,
    state: State,
    scratch: MessageScratch,
    low: int,
    high: int,
    maximum: bool,
    damping: float,
    backwards: bool,
) -> float:
    """Returns the largest change of a log message, relative to its size."""
    cavity, fresh, change = scratch.cavity, scratch.fresh, 0.0
    for turn in range(low, high):
        f = low + high - 1 - turn if backwards else turn
        _take_cavities(factors, state, cavity, f)
        size, peak = _unfold(factors, theta, scratch, f)
        if not maximum:
            _exponentiate(scratch, size, peak)
        inner, here = 1, 0
        for slot in range(factors.start[f], factors.start[f + 1]):
            v, at = factors.var[slot], state.at[slot]
            card, top = factors.card[v], -math.inf
            for k in range(card):
                belief = _reduce(scratch, k * inner, inner, inner * card, size, peak, maximum)
                fresh[k] = belief - cavity[here + k] if belief > -math.inf else belief
                top = max(top, fresh[k])
            for k in range(card):
                old, new = state.message[at + k], fresh[k]
                if new > -math.inf:
                    new = max(new - top, FLOOR)
                    change = max(change, abs(new - old) / (1 - new))
                    new += damping * (old - new)
                elif cavity[here + k] > -math.inf:
                    change = max(change, 1.0)
                state.message[at + k] = new
                state.total[state.place[v] + k] = cavity[here + k] + new
            inner, here = inner * card, here + card
    return change


@kernel
def _believe(
    factors: Factors,
    theta: Reals,
    state: State,
    scratch: MessageScratch,
    low: int,
    high: int,
    log_z: Reals,
    mu: Reals,
    weights: Reals,
) -> None:
    for f in range(low, high):
        _take_cavities(factors, state, scratch.cavity, f)
        size, peak = _unfold(factors, theta, scratch, f)
        total = _exponentiate(scratch, size, peak)
        log_z[f] = peak + math.log(total)
        if len(weights) and total > 0:
            weight = weights[f] * factors.scale[f] / total
            for e in range(size):
                mu[scratch.address[e]] += weight * scratch.weight[e]


@kernel
def _normalise(place: Integers, total: Reals, marginals: Reals, log_z: Reals) -> None:
    for v in range(len(log_z)):
        peak, mass = -math.inf, 0.0
        for k in range(place[v], place[v + 1]):
            peak = max(peak, total[k])
        if peak > -math.inf:
            for k in range(place[v], place[v + 1]):
                marginals[k] = math.exp(total[k] - peak)
                mass += marginals[k]
            for k in range(place[v], place[v + 1]):
                marginals[k] /= mass
        log_z[v] = peak + math.log(mass)


@kernel
def _decide(
    factors: Factors,
    theta: Reals,
    state: State,
    scratch: MessageScratch,
    around: Incidence,
    field: Reals,
    states: Integers32,
    order: Integers32,
) -> None:
    """Each variable takes its best state given those decided before it, with the cavities standing for the others."""
    for v in order:
        card = factors.card[v]
        for k in range(card):
            field[k] = theta[factors.first[v] + k]
        for e in range(around.start[v], around.start[v + 1]):
            f, here, inner = around.factor[e], 0, 1
            _take_cavities(factors, state, scratch.cavity, f)
            for slot in range(factors.start[f], factors.start[f + 1]):
                u = factors.var[slot]
                for k in range(factors.card[u] if u == v or states[u] >= 0 else 0):
                    scratch.cavity[here + k] = 0.0 if u == v or k == states[u] else -math.inf
                here += factors.card[u]
                inner *= factors.card[u] if slot < around.slot[e] else 1
            size, peak = _unfold(factors, theta, scratch, f)
            for k in range(card if peak > -math.inf else 0):  # a factor that is violated already has no say
                best = _reduce(scratch, k * inner, inner, inner * card, size, peak, True)
                field[k] += max(best - peak, FLOOR if best > -math.inf else _VIOLATION)
        states[v] = 0
        for k in range(card):
            if field[k] > field[states[v]]:
                states[v] = k
