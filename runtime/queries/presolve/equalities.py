"""Variables that hard constraints make equal, or opposite, merged into one.

Opposite means y = K - 1 - x, which for two labels is `not`. Both are substitutions in a strided view of theta: a slot
of y becomes one of x, for an opposite with its stride negated, and two slots of one variable add their strides.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fgc.base.arrays import Bytes, Flags, Integers, Reals, distinct, offsets, owners, runs
from fgc.base.jit import kernel
from fgc.compiler.analysis.components import labelled
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Result, Want
from fgc.runtime.core.factors import Factors, contiguous, factors_of

# What a factor allows of its variables x and y, the lower number first: x < y, x > y, x + y < K - 1, x + y > K - 1.
_BELOW, _ABOVE, _SHORT, _LONG, _ANYTHING = 1, 2, 4, 8, 15


@dataclass(frozen=True, eq=False)
class Merged:
    problem: Problem
    count: int
    gone: Integers  # the variables that were merged away
    root: Integers  # for each, the one that stands for it
    opposite: Flags
    own: Integers  # their entries of theta, and for each entry the root's that stands for it:
    source: Integers

    def restore(self, found: Result, want: Want, budget: Budget) -> Result:
        states, mu = found.states, found.mu
        if states.size:
            states, last = states.copy(), self.problem.graph.card[self.root] - 1
            states[..., self.gone] = np.where(self.opposite, last - states[..., self.root], states[..., self.root])
        if len(mu):
            mu[self.own] = mu[self.source]
        return replace(found, states=states)


def merged(problem: Problem, pinned: Flags) -> Merged | None:
    """None if there is nothing to merge. The variables that `pinned` marks stay as they are."""
    graph = problem.graph
    if problem.theta.min(initial=0) > -np.inf:
        return None
    root, flipped = _classes(graph, contiguous(problem.theta), pinned)
    if not len(gone := np.flatnonzero(root != np.arange(graph.variables))):
        return None
    card, opposite = graph.card[gone], flipped[gone]
    own, state = runs(graph.first[gone], card), runs(np.zeros(len(gone), np.int64), card)
    source = graph.first[root[gone]].repeat(card) + np.where(
        opposite.repeat(card), card.repeat(card) - 1 - state, state
    )
    theta = problem.theta.copy()
    np.add.at(theta, source, theta[own])
    theta[own] = 0.0
    one_state = np.where(root != np.arange(graph.variables), 0, -1)
    smaller = Problem(_substituted(graph, root, flipped), theta, problem.circuit).condition(one_state)
    return Merged(smaller, len(gone), gone, root[gone], opposite, own, source)


def _classes(graph: Graph, theta: Reals, pinned: Flags) -> tuple[Integers, Flags]:
    """(the first variable of each one's class, whether it is opposite to that). Several factors may make one tie."""
    allows = np.full(graph.factors, _ANYTHING, np.uint8)
    _allowed_regions(factors_of(graph), theta, pinned, allows)
    slots = graph.start[:-1][allows != _ANYTHING]
    x, y = np.sort([graph.var[slots], graph.var[slots + 1]], axis=0).astype(np.int64)
    first, pair = distinct([x, y])
    together = np.full(len(first), _ANYTHING, np.uint8)
    np.bitwise_and.at(together, pair, allows[allows != _ANYTHING])
    equal, opposite = (first[together & regions == 0] for regions in (_BELOW | _ABOVE, _SHORT | _LONG))
    # Node 2v is v, and node 2v + 1 its opposite.
    ties = np.concatenate([np.c_[2 * x[equal], 2 * y[equal]], np.c_[2 * x[opposite], 2 * y[opposite] + 1]])
    ends = np.concatenate([ties, ties ^ 1]).ravel().astype(np.int32)
    label = labelled(2 * graph.variables, np.arange(0, len(ends) + 1, 2), ends).reshape(-1, 2)
    firsts, number = distinct([label.min(axis=1)])
    root = firsts[number]
    return root, label[:, 0] != label[root, 0]


def _substituted(graph: Graph, root: Integers, flipped: Flags) -> Graph:
    factor, turned, var = owners(graph.start), flipped[graph.var], root[graph.var]
    base = graph.base + np.add.reduceat(turned * graph.stride * (graph.card[graph.var] - 1), graph.start[:-1])
    slots, slot = distinct([factor, var])
    stride = np.zeros(len(slots), np.int64)
    np.add.at(stride, slot, np.where(turned, -graph.stride, graph.stride))
    start = offsets(np.bincount(factor[slots], minlength=graph.factors))
    return replace(graph, start=start, var=var[slots].astype(np.int32), stride=stride, base=base)


@kernel
def _allowed_regions(factors: Factors, theta: Reals, pinned: Flags, allows: Bytes) -> None:
    """Finds the regions that each factor allows, among those over two variables with as many states."""
    card, _, start, var, stride, base, _ = factors
    for f in range(len(base)):
        s = start[f]
        if start[f + 1] != s + 2 or card[var[s]] != card[var[s + 1]] or pinned[var[s]] or pinned[var[s + 1]]:
            continue
        low, last, found = s + (var[s] > var[s + 1]), card[var[s]] - 1, 0
        for x in range(last + 1):
            for y in range(last + 1 if found != _ANYTHING else 0):
                if theta[base[f] + x * stride[low] + y * stride[2 * s + 1 - low]] > -np.inf:
                    found |= _BELOW * (x < y) + _ABOVE * (x > y) + _SHORT * (x + y < last) + _LONG * (x + y > last)
        allows[f] = found
