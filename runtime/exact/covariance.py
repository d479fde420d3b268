"""The Hessian of log Z times directions: the covariance of each entry of theta with the statistic s(y) that a
direction gives as a score. This is the expectation semiring (Li and Eisner), on a contraction tree.

A step makes table t from a and b. A term's share of its entry of t is r = exp(value[a] + value[b] - value[t]).

    up      mean[t]        = sum of r * (mean[a] + mean[b])        the mean of the subtree's part of s, given the entry
    down    belief[a]     += r * belief[t]
            covariance[a] += r * (covariance[t] + belief[t] * (mean[a] + mean[b] - mean[t]))

Values are logarithms, and no belief is divided by, so a state of probability 1e-100 may have a direction of 1e100, as
the gradient of a log marginal does. Differences of beliefs would lose that to rounding. The directions are the
innermost axis, so they share each r.
"""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array, offsets
from fgc.base.jit import inline, kernel
from fgc.compiler.analysis.arc_consistency import Domains
from fgc.compiler.analysis.elimination import Analysis
from fgc.compiler.analysis.trees import Leaves, Tree
from fgc.runtime.core.refusals import reserve
from fgc.runtime.exact.contraction import CARD, DIGIT, OUT, A, B, merge_axes, scratch
from fgc.runtime.exact.elimination import VariableElimination
from fgc.runtime.exact.passes import addresses

_RUN_WORK = 2**24  # products in one call of the kernel, so that Ctrl-C is heard
_CACHED = 2**11  # entries of the tables of components that are passed over together
_UNDERFLOW = -745.0  # the least score whose exponential is not 0
_PEAK, _TOTAL, _DOWN = range(3)  # the visits to a step's terms


class _Tables(NamedTuple):
    """An address is in theta, for the leaves; then come the unit, and the tables of some components' steps."""

    value: Array  # [addresses]
    belief: Array
    row: Array  # of `mean` and `covariance`, for each address
    mean: Array  # [rows, directions]
    covariance: Array


class Covariances:
    """For one graph. Directions have a row for each of the `varying` entries of theta, and are 0 at the others."""

    def __init__(self, analysis: Analysis, size: int, varying: Array) -> None:
        self._engine = engine = VariableElimination(analysis)
        schedule, self._size, self._varying = engine.schedule, size, len(varying)
        tree, steps, bounds = schedule.tree, schedule.steps, schedule.bounds
        ends = offsets(tree.size[steps].astype(np.int64))
        firsts = np.flatnonzero(np.diff(ends[bounds[:-1]] // _CACHED, prepend=-1))
        self._groups = list(pairwise([*firsts.tolist(), len(bounds) - 1]))  # of components
        cuts = bounds[np.append(firsts, len(bounds) - 1)]
        room = 1 + int(np.diff(ends[cuts]).max(initial=0))
        self._place = np.full(len(tree.size), size)
        self._place[steps] += 1 + ends[:-1] - ends[cuts[:-1]].repeat(np.diff(cuts))
        self.rows = len(varying) + 1 + room
        self.sharing = int(np.clip(analysis.memory // (64 * self.rows), 1, 8))  # directions, in a quarter of `memory`
        reserve("a derivative of marginals", 40.0 * (size + room) + 24.0 * tree.size.max(), analysis.memory)
        self._row = np.concatenate([np.full(size, len(varying)), np.arange(len(varying) + 1, self.rows)])
        self._row[varying] = np.arange(len(varying))

    def __call__(self, theta: Array, directions: Array, weights: Array) -> tuple[Array, Array]:
        """([examples, directions]: the means of s; like `directions`: the covariances, summed by `weights`).

        Without any weights, only the means are worked out.
        """
        engine, place, count = self._engine, self._place, directions.shape[1]
        schedule, tree = engine.schedule, engine.schedule.tree
        value, belief = np.zeros((2, len(self._row)))
        tables = _Tables(value, belief, self._row, np.zeros((self.rows, count)), np.zeros((self.rows, count)))
        value[: self._size], tables.mean[: self._varying] = theta, directions
        largest, means = int(tree.size.max()), np.zeros((engine.graph.examples, count))
        room = scratch(0).axes, np.empty((2, largest), np.int64), np.empty(largest)
        visit = partial(_pass, tree, schedule.leaves, engine.domains, place, tables, *room)
        for first, stop in self._groups:
            steps = schedule.steps[schedule.bounds[first] : schedule.bounds[stop]]
            runs = np.split(steps, np.flatnonzero(np.diff(np.cumsum(tree.work[steps]) * count // _RUN_WORK)) + 1)
            for run in runs:
                visit(run, _PEAK, _DOWN)
            roots = place[schedule.steps[schedule.bounds[first + 1 : stop + 1] - 1]]
            if len(weights):
                belief[roots] = weights[engine.example[first:stop]]
                for run in runs[::-1]:
                    visit(run[::-1].copy(), _DOWN, _DOWN + 1)
            _add_rows(means, engine.example[first:stop], tables.mean, self._row[roots])
        return means, tables.covariance[: self._varying]


def covariance(analysis: Analysis, theta: Array, direction: Array, weights: Array) -> tuple[Array, Array]:
    """`Covariances` for one direction, which is like theta."""
    means, products = Covariances(analysis, len(theta), np.arange(len(theta)))(theta, direction[:, None], weights)
    return means[:, 0], products[:, 0].copy()


@kernel
def _add_rows(target: Array, to: Array, source: Array, rows: Array) -> None:
    for k in range(len(rows)):
        for d in range(target.shape[1]):
            target[to[k], d] += source[rows[k], d]


@inline
def _locate(tree: Tree, leaves: Leaves, domains: Domains, place: Array, t: int, address: Array) -> float:
    """Lists where a table's entries lie, and returns the scale by which they are multiplied."""
    if t < len(leaves.base):
        addresses(tree, leaves, domains, t, address)
        return float(leaves.scale[t])
    for i in range(int(tree.size[t])):
        address[i] = place[t] + i
    return 1.0


@kernel
def _pass(
    tree: Tree, leaves: Leaves, domains: Domains, place: Array, tables: _Tables, axes: Array, address: Array,
    total: Array, steps: Array, first: int, last: int,
) -> None:  # fmt: skip
    """Makes the visits from `first` to before `last` to each step."""
    value, belief, row, mean, covariance = tables
    for t in steps:
        a, b, at, size = tree.operands[t, 0], tree.operands[t, 1], place[t], int(tree.size[t])
        scale_a = _locate(tree, leaves, domains, place, a, address[0])
        scale_b = _locate(tree, leaves, domains, place, b, address[1])
        count = merge_axes(tree, t, a, b, axes)
        for n in range(count):
            axes[n, DIGIT] = 0
        for k in range(size if first == _PEAK else 0):
            value[at + k], belief[at + k], total[k] = -np.inf, 0.0, 0.0
            for d in range(mean.shape[1]):
                mean[row[at + k], d] = covariance[row[at + k], d] = 0.0
        for visit in range(first, last):
            k = i = j = 0  # the term's entries of t, a and b
            for _ in range(int(tree.work[t])):
                x, y, z = address[0, i], address[1, j], at + k
                score = scale_a * value[x] + scale_b * value[y]
                if visit == _PEAK:
                    value[z] = max(value[z], score)
                elif score - value[z] > _UNDERFLOW:
                    share, of_a, of_b, own = np.exp(score - value[z]), mean[row[x]], mean[row[y]], mean[row[z]]
                    if visit == _TOTAL:  # a running mean, taken from its heavier side: a light one may be huge
                        so_far, total[k] = total[k], total[k] + share
                        light = min(share, so_far) / total[k]
                        for d in range(len(own)):
                            term = scale_a * of_a[d] + scale_b * of_b[d]
                            near, far = (own[d], term) if share < so_far else (term, own[d])
                            own[d] = near + light * (far - near)
                    else:
                        mass, above = share * belief[z], covariance[row[z]]
                        belief[x] += mass
                        belief[y] += mass
                        to_a, to_b = covariance[row[x]], covariance[row[y]]
                        for d in range(len(own)):
                            moment = share * above[d] + mass * (scale_a * of_a[d] + scale_b * of_b[d] - own[d])
                            to_a[d] += scale_a * moment
                            to_b[d] += scale_b * moment
                for n in range(count):
                    turn = 1 if axes[n, DIGIT] + 1 < axes[n, CARD] else -axes[n, DIGIT]
                    axes[n, DIGIT] += turn
                    k, i, j = k + turn * axes[n, OUT], i + turn * axes[n, A], j + turn * axes[n, B]
                    if turn == 1:
                        break
        for k in range(size if first == _PEAK else 0):
            if total[k] > 0:
                value[at + k] += np.log(total[k])
