"""Moves that improve an assignment of a graph, in float64: iterated conditional modes, and partition crossover."""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import AnyIntegers, Bytes, Flags, Integers, Integers32, Reals
from fgc.base.jit import inline, kernel
from fgc.base.simd import stopped
from fgc.base.team import Team
from fgc.compiler.analysis.incidence import Incidence, incidence
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import Factors, contiguous, factors_of

_TIE = 1e-10  # of two scores, relative to their size


def icm(graph: Graph, theta: Reals, states: AnyIntegers, iterations: int, team: Team) -> tuple[Integers32, int, bool]:
    """(the improved states, the sweeps made, whether no one variable can improve them further)."""
    states, stale, score = np.array(states, np.int32), graph.card > 1, np.empty(graph.card.max(initial=1))
    model = (factors_of(graph), incidence(graph), contiguous(theta), states, iterations, stale, score, team.stop)
    (sweeps,) = team.map(lambda _: _improve(*model), [0], 1e-7 * len(graph.var))
    return states, sweeps, not stale.any()


def seconds_to_improve(graph: Graph) -> float:
    """About what `icm` takes from a good state: a sweep over all the variables, and then over few."""
    return 1e-4 + 2e-9 * float((graph.degree + 1) @ (graph.card + 10))


def margins(graph: Graph, theta: Reals, states: AnyIntegers, chosen: Integers) -> Reals:
    """For each chosen variable, the least by which a change of it alone moves the score, ties apart; or else inf."""
    found, score = np.full(len(chosen), np.inf), np.empty(graph.card.max(initial=1))
    _find_margins(
        factors_of(graph), incidence(graph), contiguous(theta), contiguous(states, np.int32), chosen, score, found
    )
    return found


def crossed(graph: Graph, theta: Reals, states: AnyIntegers, others: AnyIntegers, rounds: int) -> Integers32:
    """`states`, with whatever the rows of `others` do better.

    Where two assignments differ, the variables fall into groups that no factor joins, and each group is taken from the
    one that scores it higher (Whitley's partition crossover).
    """
    model, best = (factors_of(graph), incidence(graph), contiguous(theta)), np.array(states, np.int32)
    queue = np.empty(graph.variables, np.int32)
    for row in [*others] * rounds:
        _cross(
            *model,
            best,
            contiguous(row, np.int32),
            np.zeros(graph.variables, bool),
            np.zeros(graph.factors, bool),
            queue,
        )
    return best


@inline
def _address(model: Factors, f: int, states: Integers32) -> int:
    at: int = model.base[f]
    for s in range(model.start[f], model.start[f + 1]):
        at += model.stride[s] * states[model.var[s]]
    return at


@inline
def _conditional(model: Factors, around: Incidence, theta: Reals, states: Integers32, v: int, score: Reals) -> None:
    """Sets score[k] to that of v's factors with v at k."""
    for k in range(model.card[v]):
        score[k] = theta[model.first[v] + k]
    for e in range(around.start[v], around.start[v + 1]):
        f, step = around.factor[e], model.stride[around.slot[e]]
        at = _address(model, f, states) - step * states[v]
        for k in range(model.card[v]):
            score[k] += model.scale[f] * theta[at + k * step]


@kernel
def _find_margins(
    model: Factors, around: Incidence, theta: Reals, states: Integers32, chosen: Integers, score: Reals, found: Reals
) -> None:
    for i in range(len(chosen)):
        _conditional(model, around, theta, states, chosen[i], score)
        here = score[states[chosen[i]]]
        for k in range(model.card[chosen[i]]):
            if _TIE * abs(here) < abs(score[k] - here) < found[i]:
                found[i] = abs(score[k] - here)


@kernel
def _improve(
    model: Factors,
    around: Incidence,
    theta: Reals,
    states: Integers32,
    iterations: int,
    stale: Flags,
    score: Reals,
    stop: Bytes,
) -> int:
    """Moves each `stale` variable to its best state, which makes its neighbours stale. Returns the sweeps made."""
    for sweep in range(iterations):
        moved = False
        for v in range(len(states)):
            if not stale[v]:
                continue
            _conditional(model, around, theta, states, v, score)
            before = states[v]
            for k in range(model.card[v]):
                if score[k] > score[states[v]]:
                    states[v] = k
            for e in range(around.start[v], around.start[v + 1] if states[v] != before else 0):
                for s in range(model.start[around.factor[e]], model.start[around.factor[e] + 1]):
                    stale[model.var[s]] = moved = True
            stale[v] = False
        if not moved or stopped(stop):
            return sweep + 1
    return iterations


@kernel
def _cross(
    model: Factors,
    around: Incidence,
    theta: Reals,
    best: Integers32,
    other: Integers32,
    reached: Flags,
    counted: Flags,
    queue: Integers32,
) -> None:
    """Takes into `best` each connected group of differing variables that `other` scores higher."""
    for root in range(len(best)):
        if reached[root] or best[root] == other[root]:
            continue
        queue[0], reached[root], head, tail, gain = root, True, 0, 1, 0.0
        while head < tail:
            v = queue[head]
            head += 1
            gain += theta[model.first[v] + other[v]] - theta[model.first[v] + best[v]]
            for e in range(around.start[v], around.start[v + 1]):
                f = around.factor[e]
                if not counted[f]:
                    counted[f] = True
                    gain += model.scale[f] * (theta[_address(model, f, other)] - theta[_address(model, f, best)])
                    for s in range(model.start[f], model.start[f + 1]):
                        u = model.var[s]
                        if not reached[u] and best[u] != other[u]:
                            queue[tail], reached[u] = u, True
                            tail += 1
        for i in range(tail if gain > 0 else 0):
            best[queue[i]] = other[queue[i]]
