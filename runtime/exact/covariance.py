"""The Hessian of log Z times a direction: the covariance of each entry of theta with the statistic s(y) that the
direction gives as a score. This is the expectation semiring (Li and Eisner), on a contraction tree.

A step makes table t from a and b. A term's share of its entry of t is r = exp(value[a] + value[b] - value[t]).

    up      mean[t]        = sum of r * (mean[a] + mean[b])        the mean of the subtree's part of s, given the entry
    down    belief[a]     += r * belief[t]
            covariance[a] += r * (covariance[t] + belief[t] * (mean[a] + mean[b] - mean[t]))

Values are logarithms, and no belief is divided by, so a state of probability 1e-100 may have a direction of 1e100, as
the gradient of a log marginal does. Differences of beliefs would lose that to rounding.
"""

from __future__ import annotations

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
_PEAK, _TOTAL, _DOWN = range(3)  # the visits to a step's terms


class _Tables(NamedTuple):
    """Each is theta, for the leaves; then the unit, and the steps' tables."""

    value: Array
    mean: Array
    belief: Array
    covariance: Array


def covariance(analysis: Analysis, theta: Array, direction: Array, weights: Array) -> tuple[Array, Array]:
    """(each example's mean of s; like theta, the sum of the covariances times `weights[example]`, if there are any)."""
    engine = VariableElimination(analysis)
    schedule, size = engine.schedule, len(theta)
    tree, unit = schedule.tree, len(schedule.leaves.base)
    entries, largest = size + tree.size[unit:].sum(), tree.size.max()
    reserve("a derivative of marginals", 32.0 * entries + 24.0 * largest, analysis.memory)
    place = np.concatenate([np.zeros(unit, np.int64), size + offsets(tree.size[unit:].astype(np.int64))[:-1]])
    tables = _Tables(*np.zeros((4, int(entries))))
    tables.value[:size], tables.mean[:size] = theta, np.where(theta > -np.inf, direction, 0.0)
    room = scratch(0).axes, np.empty((2, int(largest)), np.int64), np.empty(int(largest))
    work = np.cumsum(tree.work[schedule.steps]) // _RUN_WORK
    runs = np.split(schedule.steps, np.flatnonzero(np.diff(work)) + 1)
    for steps in runs:
        _pass(tree, schedule.leaves, engine.domains, place, tables, *room, steps, _PEAK, _DOWN)
    roots = place[schedule.steps[schedule.bounds[1:] - 1]]
    if len(weights):
        tables.belief[roots] = weights[engine.example]
        for steps in runs[::-1]:
            _pass(tree, schedule.leaves, engine.domains, place, tables, *room, steps[::-1].copy(), _DOWN, _DOWN + 1)
    return np.bincount(engine.example, tables.mean[roots], engine.graph.examples), tables.covariance[:size].copy()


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
    value, mean, belief, covariance = tables
    for t in steps:
        a, b, at, size = tree.operands[t, 0], tree.operands[t, 1], place[t], int(tree.size[t])
        scale_a = _locate(tree, leaves, domains, place, a, address[0])
        scale_b = _locate(tree, leaves, domains, place, b, address[1])
        count = merge_axes(tree, t, a, b, axes)
        for n in range(count):
            axes[n, DIGIT] = 0
        for k in range(size if first == _PEAK else 0):
            value[at + k], total[k] = -np.inf, 0.0
        for visit in range(first, last):
            k = i = j = 0  # the term's entries of t, a and b
            for _ in range(int(tree.work[t])):
                x, y, z = address[0, i], address[1, j], at + k
                score = scale_a * value[x] + scale_b * value[y]
                if visit == _PEAK:
                    value[z] = max(value[z], score)
                elif score > -np.inf:
                    share, term = np.exp(score - value[z]), scale_a * mean[x] + scale_b * mean[y]
                    if visit == _TOTAL:
                        total[k] += share
                        mean[z] += share * term
                    else:
                        mass, moment = share * belief[z], share * (covariance[z] + belief[z] * (term - mean[z]))
                        belief[x] += mass
                        belief[y] += mass
                        covariance[x] += scale_a * moment
                        covariance[y] += scale_b * moment
                for n in range(count):
                    turn = 1 if axes[n, DIGIT] + 1 < axes[n, CARD] else -axes[n, DIGIT]
                    axes[n, DIGIT] += turn
                    k, i, j = k + turn * axes[n, OUT], i + turn * axes[n, A], j + turn * axes[n, B]
                    if turn == 1:
                        break
        for k in range(size if first == _PEAK else 0):
            if total[k] > 0:
                value[at + k] += np.log(total[k])
                mean[at + k] /= total[k]
