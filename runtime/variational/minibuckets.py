"""Weighted mini-buckets (Liu and Ihler, 2011): upper bounds on log Z and on the best score.

The mini-buckets r of a variable v have tables t_r, and weights w_r > 0 that sum to 1. By Hölder's inequality,

    log sum_v exp(sum_r t_r)  <=  sum_r m_r,    where m_r = w_r log sum_v exp(t_r / w_r)

and with every weight 0, m_r is a maximum and bounds the maximum. The bound holds for any weights, and for any shifts
of the tables that sum to zero, so both are tuned: the shifts until the mini-buckets' beliefs about the variables that
they share agree, and the weights until their conditional entropies do.

What a pass leaves is the same model in another form, from which `importance.smc` draws and searches:

    score(y) = bound + sum_r (t_r - m_r)(y)
"""

from __future__ import annotations

import math

import numpy as np

from fgc.base.arrays import Integers, Reals, binned, offsets, owners, runs
from fgc.base.team import Team
from fgc.compiler.analysis.components import components
from fgc.compiler.analysis.treewidth import Effort, best_order
from fgc.compiler.graph import Graph, layout
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.factor_tables import sizes
from fgc.runtime.core.refusals import reserve
from fgc.runtime.core.report import Report
from fgc.runtime.variational import bucket_passes as passes
from fgc.runtime.variational.minibucket_tree import BucketPartition, partition
from fgc.runtime.variational.schedule import Progress, iterate

_ENTRY_SECONDS = 9e-9  # of one iteration, for each entry of a table
_INPUT_SECONDS = 2e-9  # and for each function that is added to it
_VIEW_SECONDS = 3e-7
_BUILD_SECONDS = 1e-6  # for each slot of a scope
_ENTRY_BYTES = 20  # a table's entry, and its share of the messages, the shifts and their beliefs
_LARGEST = 2**24  # entries of one table: Ctrl-C waits for it
_LEAST_WEIGHT = 1e-3
_LEAST_STEP = 0.05
_SLOT_SECONDS = 1e-5  # to order, partition and tighten the smallest mini-buckets, several times over
_MODEL_ENTRY_SECONDS = 1e-7
_TIGHTENINGS = 8  # iterations that the tables are sized for
_TOLERANCE = 1e-2  # nats
_ORDERING_SHARE = 0.3


def least_seconds(graph: Graph) -> float:
    """The time of a useful run with the smallest tables."""
    return _SLOT_SECONDS * (graph.variables + len(graph.var)) + _MODEL_ENTRY_SECONDS * float(sizes(graph).sum())


def fitting(graph: Graph, budget: Budget, *, maximum: bool = False) -> MiniBuckets:
    """Mini-buckets with the largest tables that can be tightened within the budget.

    The order is the best that a short search finds; where that gives up, the variables with fewest factors come first.
    """
    found = best_order(graph, components(graph), None, Effort(_ORDERING_SHARE, budget.left))
    budget.spend(found.seconds + _ORDERING_SHARE / 4 * budget.left)
    by_degree = np.argsort(graph.degree, kind="stable")
    order = np.concatenate([found.variables, by_degree[~np.isin(by_degree, found.variables)]])
    parts = within(graph, order, max(budget.left, 1e-3) / _TIGHTENINGS, budget.options.memory / 2)
    budget.spend(seconds_to_build(parts))
    return MiniBuckets(parts, maximum=maximum, memory=budget.options.memory)


def tightened(problem: Problem, budget: Budget, *, maximum: bool = False) -> tuple[MiniBuckets, Report]:
    """`fitting`, and run. The bound holds after any iteration, so there is no doubt about it."""
    buckets, options = fitting(problem.graph, budget, maximum=maximum), budget.options
    iterations = options.iterations or min(max(int(budget.left / buckets.seconds), 1), 4 * _TIGHTENINGS)
    done = buckets.run(problem.theta, iterations, _TOLERANCE if options.tol is None else options.tol, budget.team)
    budget.spend(done.iterations * buckets.seconds)
    return buckets, Report("minibucket", buckets.parts.exact, width=buckets.parts.width, iterations=done.iterations)


def seconds_per_iteration(parts: BucketPartition) -> float:
    inputs = np.bincount(parts.home[parts.home >= 0], minlength=len(parts.sizes))
    return 1e-4 + float(parts.sizes @ (_ENTRY_SECONDS + _INPUT_SECONDS * inputs)) + _VIEW_SECONDS * len(parts.home)


def seconds_to_build(parts: BucketPartition) -> float:
    """The time to build them, with the search for the partition."""
    return 1e-3 + _BUILD_SECONDS * (len(parts.scope) + len(parts.graph.var))


def bytes_needed(parts: BucketPartition) -> float:
    return _ENTRY_BYTES * float(parts.sizes.sum()) + 32.0 * len(parts.scope) + 100.0 * len(parts.home)


def within(graph: Graph, order: Integers, seconds: float, memory: float) -> BucketPartition:
    """The partition with the largest tables whose iteration fits, or else the one with the smallest."""
    entries = min(seconds / _ENTRY_SECONDS, memory / _ENTRY_BYTES)
    limit = min(max(4 * entries / max(graph.variables, 1), 1), _LARGEST)
    parts = partition(graph, order, limit)

    def excess(parts: BucketPartition) -> float:
        return max(seconds_per_iteration(parts) / seconds, bytes_needed(parts) / memory)

    while excess(parts) > 1 and limit > 1:
        limit /= max(excess(parts), 2)
        parts = partition(graph, order, limit)
    while excess(parts) < 0.6 and limit < _LARGEST and not parts.exact:
        limit *= 2
        if excess(larger := partition(graph, order, limit)) > 1:
            break
        parts = larger
    return parts


class MiniBuckets:
    """`run` continues from the last shifts and weights, so a learner pays few iterations for each new theta."""

    def __init__(self, parts: BucketPartition, *, maximum: bool = False, memory: float = math.inf) -> None:
        reserve("mini-bucket elimination", bytes_needed(parts), memory)
        self.parts, self.maximum, self.seconds = parts, maximum, seconds_per_iteration(parts)
        self.tree, self._function = _tree(parts)
        self._variable = owners(parts.bucket)  # the rank that each mini-bucket eliminates
        self._example = parts.graph.example[parts.order][self._variable]
        self._roots = np.flatnonzero(parts.home[parts.graph.factors :] < 0)
        self._weights = np.zeros(len(self._variable)) if maximum else 1 / np.diff(parts.bucket)[self._variable]
        self._entropies = np.zeros(len(self._variable))
        self._values = self._beliefs = np.zeros(0)
        self._step, self._bound = 1.0, np.full(parts.graph.examples, np.inf)
        self.tables = np.empty(self.tree.table[-1])  # t_r - m_r
        largest = int(parts.sizes.max(initial=1))
        inner = min(largest, passes.BLOCK * int(parts.card.max(initial=1)))
        a, b, c = (np.zeros(length, np.int64) for length in (len(parts.order), inner, largest // passes.BLOCK + 1))
        self._scratch = passes.BucketScratch(a, b, c, np.empty(largest))

    def run(self, theta: Reals, iterations: int, tol: float, team: Team) -> Progress:
        """`tol` is on the fall of the bound in one iteration, in nats."""
        own = int(self.tree.shift[-1])
        if not len(self._values):
            self._values, self._beliefs = np.zeros((2, own + len(theta)))
        elif not np.array_equal(self._values[own:], theta):
            self._bound[:] = np.inf
            if (theta[self._values[own:] == -np.inf] > -np.inf).any():  # the zeros that were passed on no longer hold
                self._values[:] = self._beliefs[:] = 0
        self._values[own:] = theta
        return iterate(lambda: self._iterate(team), 1 if self.parts.exact else iterations, tol, team)

    def log_z(self) -> Reals:
        """[examples]: the bound; with `maximum`, that on the best score. -inf proves that no state is allowed."""
        return self._bound.copy()

    def marginals(self) -> Reals:
        """Variable v's beliefs are at `offsets(card)[v]`; with `maximum`, they are logs whose largest is 0."""
        graph = self.parts.graph
        beliefs: Reals = self._beliefs[self.tree.shift[-1] + runs(graph.first, graph.card)]
        return beliefs

    def add_mu(self, mu: Reals, weights: Reals) -> None:
        """Adds the gradient of `weights @ log_z()`, at the present shifts."""
        self._backward(Team(1), 0, weights)
        mu += self._beliefs[self.tree.shift[-1] :]
        self._backward(Team(1), self.parts.graph.factors - self.parts.graph.variables)

    def _iterate(self, team: Team) -> float:
        if not self.maximum:
            self._reweigh()
        scales = np.append(self.parts.graph.scale, 1.0)[np.minimum(self._function, self.parts.graph.factors)]
        arrays = (scales, self._weights, self._step, self._values, self._beliefs, self.tables, team.stop)
        team.map(lambda _: passes.forward(self.tree, self._scratch, *arrays), [0], self.seconds)
        self._backward(team, self.parts.graph.factors - self.parts.graph.variables)
        before, constants = self._bound, self._values[self.tree.message[self._roots]]
        self._bound = binned(self._example[self._roots], constants, len(before))
        possible = self._bound > -np.inf
        fall = float((before[possible] - self._bound[possible]).sum())
        self._step = max(self._step / 2, _LEAST_STEP) if fall < 0 else min(self._step * 1.2, 1.0)
        return 0.0 if self.parts.exact else abs(fall)

    def _reweigh(self) -> None:
        """A step of exponentiated gradient descent: the bound's derivative in a weight is that entropy."""
        weights, variable = self._weights, self._variable
        excess = self._entropies - np.bincount(variable, weights * self._entropies)[variable]
        weights = np.maximum(weights * np.exp(-self._step * weights * excess), _LEAST_WEIGHT)
        self._weights = weights / np.bincount(variable, weights)[variable]

    def _backward(self, team: Team, first_factor: int, weights: Reals | None = None) -> None:
        """Gives beliefs to the messages, and to the factors from that one on."""
        graph = self.parts.graph
        scales = np.concatenate([graph.scale, np.ones(len(self._variable)), [0.0]])
        scales[:first_factor] = 0
        if weights is not None:
            scales[: graph.factors] *= weights[graph.factor_example]
        self._beliefs[:] = -np.inf if self.maximum else 0.0
        self._beliefs[self.tree.message[self._roots]] = 0.0 if self.maximum else 1.0
        arrays = (scales[self._function], self._weights, self._beliefs, self.tables, self._entropies, team.stop)
        team.map(lambda _: passes.backward(self.tree, self._scratch, *arrays), [0], self.seconds)


def _tree(parts: BucketPartition) -> tuple[passes.BucketTree, Integers]:
    """The tree, with the function that each view shows; a shift has the number after the last function's."""
    graph, card, count = parts.graph, parts.card, len(parts.sizes)
    variable, owner = owners(parts.bucket), owners(parts.start)
    members = np.diff(parts.bucket)[variable]
    pairs = variable[owner].astype(np.int64) * len(card) + parts.scope
    _, pair, holders = np.unique(pairs, return_inverse=True, return_counts=True)
    shared = (holders[pair] == members[owner]) & (members[owner] > 1)
    kept = parts.scope != variable[owner]

    message_start, shift_start = offsets(kept)[parts.start], offsets(shared)[parts.start]
    message_stride, message_size = layout(card, message_start, parts.scope[kept])
    shift_stride, shift_size = layout(card, shift_start, parts.scope[shared])
    message = offsets(message_size)
    shift = offsets(shift_size * (members > 1)) + message[-1]

    home = np.concatenate([parts.home, np.where(members > 1, np.arange(count), -1)])
    arity = np.concatenate([np.diff(graph.start), np.diff(message_start), np.diff(shift_start)])
    var = np.concatenate([parts.rank[graph.var], parts.scope[kept], parts.scope[shared]])
    stride = np.concatenate([graph.stride, message_stride, shift_stride])
    base = np.concatenate([graph.base + shift[-1], message[:-1], shift[:-1]])
    views = np.argsort(home, kind="stable")[np.count_nonzero(home < 0) :]
    slots = runs(offsets(arity)[views], arity[views])
    inputs = offsets(np.bincount(home[views], minlength=count))
    tables = (parts.start, parts.scope, offsets(parts.sizes), message, shift, inputs)
    tree = passes.BucketTree(card, parts.bucket, *tables, offsets(arity[views]), var[slots], stride[slots], base[views])
    return tree, np.minimum(views, len(parts.home))
