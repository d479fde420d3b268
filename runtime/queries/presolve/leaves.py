"""Barren variables (Shachter): leaves that sum to the same constant whatever their neighbours' states, dropped in turn.

A leaf is in one factor with others at most. If sum over k of exp(unary(k) + table(row, k)) is the same for every row,
the leaf and that factor leave just a constant, and a neighbour may become a leaf. In a Bayesian network that drops
every variable without an observed descendant. Drawing them in the reverse order is ancestral sampling.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fgc.base import rng
from fgc.base.arrays import Flags, Integers, Integers32, Reals, Unsigned64, runs
from fgc.base.jit import inline, kernel
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Result, Want
from fgc.runtime.core.factors import Factors, contiguous, factors_of

# Files give probabilities to six digits or so. This is how far apart the logarithms of the rows' sums may be, for each
# state of one leaf; and in all leaves together, which bounds the error of log Z.
_ROUNDING, _TOTAL_ROUNDING = 2e-6, 2e-3
_KEY = 7  # of the random streams
_DRAWS_TOGETHER = 256


class _Leaves(NamedTuple):
    degree: Integers  # [variables]: the number of its factors that have other variables and are still there
    shared: Integers  # [variables]: the sum of those factors' numbers, which for a leaf is its factor
    unary: Integers  # [variables]: a factor over it alone, or -1
    next_unary: Integers  # [factors]: another over the same variable, or -1
    order: Integers  # [variables]: a queue; in the end, the dropped ones come first


@dataclass(frozen=True, eq=False)
class Pruned:
    problem: Problem
    count: int
    whole: Problem
    leaves: _Leaves

    def restore(self, found: Result, want: Want, budget: Budget) -> Result:
        if want.goal != "draws":
            return found
        states, graph = np.array(found.states, np.int32, order="C"), self.whole.graph
        views = (factors_of(graph), contiguous(self.whole.theta), self.leaves, self.count)

        def draw(first: int) -> None:
            stream, room = rng.streams(budget.options.seed, 1, _KEY, first), np.empty((2, graph.card.max()))
            _draw(*views, states[first : first + _DRAWS_TOGETHER], stream, room)

        budget.team.map(draw, range(0, len(states), _DRAWS_TOGETHER), 5e-8 * self.count * len(states))
        return replace(found, states=states)


def pruned(problem: Problem, pinned: Flags) -> Pruned | None:
    """None if there is nothing to drop. The variables that `pinned` marks stay."""
    graph, count = problem.graph, problem.graph.variables
    degree, shared = np.zeros((2, count), np.int64)
    leaves = _Leaves(degree, shared, np.full(count, -1), np.full(graph.factors, -1), np.arange(count))
    constant, kept, room = np.zeros(count), np.ones(graph.factors, bool), np.empty((2, graph.card.max()))
    dropped = _drop(factors_of(graph), contiguous(problem.theta), pinned, leaves, constant, kept, room)
    if not dropped:
        return None
    gone, theta, one_state = leaves.order[:dropped], problem.theta.copy(), np.full(count, -1)
    theta[runs(graph.first[gone], graph.card[gone])] = constant[gone].repeat(graph.card[gone])
    one_state[gone] = 0
    smaller = Problem(graph.with_factors(np.flatnonzero(kept)), theta, problem.circuit).condition(one_state)
    return Pruned(smaller, dropped, problem, leaves)


@inline
def _unary(factors: Factors, theta: Reals, leaves: _Leaves, v: int, scores: Reals) -> None:
    for k in range(factors.card[v]):
        scores[k] = theta[factors.first[v] + k]
    f = leaves.unary[v]
    while f >= 0:
        for k in range(factors.card[v]):
            scores[k] += factors.scale[f] * theta[factors.base[f] + k * factors.stride[factors.start[f]]]
        f = leaves.next_unary[f]


@inline
def _row(factors: Factors, theta: Reals, f: int, at: int, step: int, card: int, room: Reals) -> float:
    """The log sum of a leaf's row of f, or of its unary scores `room[0]` alone. `room[1]` gets the running sums."""
    peak, total = -np.inf, 0.0
    for k in range(card):
        room[1, k] = room[0, k] + (factors.scale[f] * theta[at + k * step] if f >= 0 else 0.0)
        peak = max(peak, room[1, k])
    for k in range(card):
        total += np.exp(room[1, k] - peak)
        room[1, k] = total
    return peak + np.log(total) if peak > -np.inf else -np.inf


@kernel
def _drop(
    factors: Factors, theta: Reals, pinned: Flags, leaves: _Leaves, constant: Reals, kept: Flags, room: Reals
) -> int:
    """Returns how many it dropped. Each gets its `constant`, and `kept` loses its factors."""
    card, _, start, var, stride, base, _ = factors
    degree, shared, unary, next_unary, queue = leaves
    for f in range(len(base)):
        if start[f + 1] == start[f] + 1:
            next_unary[f], unary[var[start[f]]] = unary[var[start[f]]], f
        else:
            for s in range(start[f], start[f + 1]):
                degree[var[s]], shared[var[s]] = degree[var[s]] + 1, shared[var[s]] + f
    head, tail, dropped, slack = 0, 0, 0, _TOTAL_ROUNDING
    for v in range(len(card)):
        if degree[v] <= 1 and card[v] > 1 and not pinned[v]:
            queue[tail], tail = v, tail + 1
    while head < tail:
        v, head = queue[head], head + 1
        f, rows, low, high, total = shared[v] if degree[v] else -1, 1, np.inf, -np.inf, 0.0
        first, end = (start[f], start[f + 1]) if f >= 0 else (0, 0)
        for s in range(first, end):
            rows *= card[var[s]] if var[s] != v else 1
        _unary(factors, theta, leaves, v, room[0])
        for row in range(rows):
            at, step, rest = base[f] if f >= 0 else 0, 0, row
            for s in range(first, end):
                if var[s] == v:
                    step = stride[s]
                else:
                    at, rest = at + rest % card[var[s]] * stride[s], rest // card[var[s]]
            value = _row(factors, theta, f, at, step, card[v], room)
            low, high, total = min(low, value), max(high, value), total + value
            if not high - low <= min(_ROUNDING * card[v], slack):
                break
        else:
            queue[dropped], dropped, constant[v], slack = v, dropped + 1, total / rows, slack - (high - low)
            g = unary[v]
            while g >= 0:
                kept[g], g = False, next_unary[g]
            for s in range(first, end):
                u, kept[f] = var[s], False
                if u != v:
                    degree[u], shared[u] = degree[u] - 1, shared[u] - f
                    if degree[u] == 1 and not pinned[u]:
                        queue[tail], tail = u, tail + 1
    return dropped


@kernel
def _draw(
    factors: Factors, theta: Reals, leaves: _Leaves, dropped: int, states: Integers32, stream: Unsigned64, room: Reals
) -> None:
    card, _, start, var, stride, base, _ = factors
    for place in range(dropped - 1, -1, -1):
        v = leaves.order[place]
        f = leaves.shared[v] if leaves.degree[v] else -1
        first, end = (start[f], start[f + 1]) if f >= 0 else (0, 0)
        _unary(factors, theta, leaves, v, room[0])
        for draw in range(len(states)):
            at, step = base[f] if f >= 0 else 0, 0
            for s in range(first, end):
                if var[s] == v:
                    step = stride[s]
                else:
                    at += states[draw, var[s]] * stride[s]
            _row(factors, theta, f, at, step, card[v], room)
            target, k = rng.uniform(stream, 0) * room[1, card[v] - 1], 0
            while room[1, k] < target:
                k += 1
            states[draw, v] = k
