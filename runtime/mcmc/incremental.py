"""The score of one assignment, kept up to date as a few variables change at a time.

Only the nodes above the changed variables are computed again, children first. A sum, an extreme or a number of clashes
is corrected for the children that changed, without reading the rest. Every write is logged, so that a trial can be
taken back. Forbidden states have a score too, from their finite parts, and a graded `violation`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Integers, Integers32, Reals
from fgc.base.jit import inline, kernel
from fgc.compiler.circuit import Gate
from fgc.runtime.core.gates import accumulate, compute, summed
from fgc.runtime.global_factors.constraints import REQUIRE, TERM

# The totals of an example: the finite part of its score, how far it is from being allowed, how many parts forbid it,
# and how many terms are NaN or +inf.
SCORE, VIOLATION, BROKEN, FAULTS = range(4)
Totals = tuple[float, float, float, float]


class StateViews(NamedTuple):
    """A graph's factors, and the slots of each variable: slot[begin[v]:begin[v + 1]], in the factors `factor[...]`."""

    start: Integers
    var: Integers32
    stride: Integers
    base: Integers
    begin: Integers
    factor: Integers32
    slot: Integers32


class Wiring(NamedTuple):
    """A problem's structure, with the circuit's roots as nodes. Integers are int64, but for those of the views."""

    first: Integers
    example: Integers
    factors: StateViews
    scale: Reals
    leaves: StateViews
    leaf: Integers  # the node of each factor of `leaves`
    values: Reals
    gate: Integers
    constant: Reals  # for a requirement: the inverse of the distance that counts as one violation
    start: Integers  # the node's operands are cells[start[n]:start[n + 1]]
    up: Integers  # its readers are k in up[n]..up[n + 1] - 1: node `reader[k]`, through cell `operand[k]`
    reader: Integers
    operand: Integers
    node_example: Integers


class ScoreWorkspace(NamedTuple):
    cells: Reals  # for each node its value, and the high and low parts of the value that it is about to take; operands
    totals: Reals  # [examples, 4]
    queued: Flags  # [nodes]
    heap: Integers  # [nodes]
    logged: Integers  # [cells]: the cells that a trial wrote
    former: Reals  # [cells]: what they held
    moved: Integers  # [variables]: those that a trial changes
    target: Integers  # [variables]: their new states, and during the trial their old ones
    witness: Integers  # [variables]: an allowed state with a fault, or -1


def workspace(wiring: Wiring, examples: int) -> ScoreWorkspace:
    cells, nodes, variables = wiring.start[-1], len(wiring.gate), len(wiring.first)
    queue = (np.zeros(nodes, bool), np.empty(nodes, np.int64))
    log = (np.empty(cells, np.int64), np.empty(cells))
    move = (np.empty(variables, np.int64), np.empty(variables, np.int64))
    return ScoreWorkspace(np.empty(cells), np.empty((examples, 4)), *queue, *log, *move, np.full(variables, -1))


@inline
def address(views: StateViews, y: Integers, f: int) -> int:
    at: int = views.base[f]
    for s in range(views.start[f], views.start[f + 1]):
        at += views.stride[s] * y[views.var[s]]
    return at


@inline
def _with_score(totals: Totals, score: float, sign: float) -> Totals:
    if math.isfinite(score):
        return totals[SCORE] + sign * score, totals[VIOLATION], totals[BROKEN], totals[FAULTS]
    if score < 0:
        return totals[SCORE], totals[VIOLATION] + sign, totals[BROKEN] + sign, totals[FAULTS]
    return totals[SCORE], totals[VIOLATION], totals[BROKEN], totals[FAULTS] + sign


@inline
def _with_root(totals: Totals, gate: int, value: float, sign: float) -> Totals:
    if gate == TERM:
        return _with_score(totals, value, sign)
    return totals[SCORE], totals[VIOLATION] + sign * value, totals[BROKEN] + sign * (value > 0), totals[FAULTS]


@inline
def _add(rows: Reals, example: int, totals: Totals) -> None:
    for k in range(4):
        rows[example, k] += totals[k]


@inline
def _fresh(wiring: Wiring, theta: Reals, cells: Reals, node: int) -> float:
    """A node's value from all of its operands. A requirement's is 0 where it holds, and its violation elsewhere."""
    gate, begin, end = wiring.gate[node], wiring.start[node], wiring.start[node + 1]
    first: float = cells[begin]
    if gate == TERM:
        if end - begin == 1:
            return first
        return first * float(theta[int(cells[begin + 1])]) if 0 <= cells[begin + 1] < len(theta) else math.nan
    if gate == REQUIRE:
        if first != 0:
            return 0.0
        distance = abs(cells[begin + 1] - cells[end - 1]) * wiring.constant[node] if end - begin == 3 else 1.0
        return max(distance, (1 + distance) / 2) if distance < 1e9 else 1e9
    if gate == Gate.SUM:
        value, cells[3 * node + 2] = summed(cells, begin, end)
    else:
        value = compute(gate, cells, begin, end, wiring.values)
    cells[3 * node + 1] = value
    return value


@kernel
def load(wiring: Wiring, theta: Reals, work: ScoreWorkspace, y: Integers) -> None:
    """Computes everything for the assignment y."""
    cells, factors, none = work.cells, wiring.factors, (0.0, 0.0, 0.0, 0.0)
    for example in range(len(work.totals)):
        for k in range(4):
            work.totals[example, k] = 0.0
    for v in range(len(y)):
        _add(work.totals, wiring.example[v], _with_score(none, theta[wiring.first[v] + y[v]], 1.0))
    for f in range(len(factors.base)):
        score = wiring.scale[f] * theta[address(factors, y, f)]
        _add(work.totals, wiring.example[factors.var[factors.start[f]]], _with_score(none, score, 1.0))
    for f in range(len(wiring.leaf)):
        cells[3 * wiring.leaf[f]] = wiring.values[address(wiring.leaves, y, f)]
    for node in range(len(wiring.gate)):
        gate = wiring.gate[node]
        if gate != Gate.LEAF:
            cells[3 * node] = wiring.constant[node] if gate == Gate.CONSTANT else _fresh(wiring, theta, cells, node)
        if gate < 0:
            _add(work.totals, wiring.node_example[node], _with_root(none, gate, cells[3 * node], 1.0))
        for k in range(wiring.up[node], wiring.up[node + 1]):
            cells[wiring.operand[k]] = cells[3 * node]


@inline
def _log(work: ScoreWorkspace, cell: int, writes: int) -> int:
    work.logged[writes], work.former[writes] = cell, work.cells[cell]
    return writes + 1


@inline
def _push(heap: Integers, size: int, node: int) -> int:
    at = size
    while at and heap[(at - 1) >> 1] > node:
        heap[at] = heap[(at - 1) >> 1]
        at = (at - 1) >> 1
    heap[at] = node
    return size + 1


@inline
def _pop(heap: Integers, size: int) -> int:
    """Removes heap[0]."""
    size -= 1
    at, below = 0, 1
    while below < size:
        below += below + 1 < size and heap[below + 1] < heap[below]
        if heap[below] > heap[size]:
            break
        heap[at] = heap[below]
        at, below = below, 2 * below + 1
    heap[at] = heap[size]
    return size


@inline
def _correct(wiring: Wiring, cells: Reals, node: int, old: float, new: float) -> None:
    """Corrects the coming value for an operand that goes from old to new. One that is not finite is computed afresh."""
    gate, high = wiring.gate[node], cells[3 * node + 1]
    if gate == Gate.SUM:
        high, low = accumulate(high, cells[3 * node + 2], -old)  # type: ignore[arg-type]
        high, cells[3 * node + 2] = accumulate(high, low, new)  # type: ignore[arg-type]
    elif gate == Gate.CLASHES:
        operands, olds, news = cells[wiring.start[node] : wiring.start[node + 1]], 0, 0
        for k in range(len(operands)):
            olds, news = olds + (operands[k] == old), news + (operands[k] == new)
        high += (news > 0) - (olds > 1)
    elif gate == Gate.MAX or gate == Gate.MIN:
        if new >= high if gate == Gate.MAX else new <= high:
            high = new
        elif old == high or new != new:
            high = math.nan
    else:
        high = math.nan
    cells[3 * node + 1] = high


@inline
def _publish(
    wiring: Wiring, work: ScoreWorkspace, node: int, value: float, writes: int, waiting: int
) -> tuple[int, int]:
    """Gives a node another value, and queues its readers."""
    cells, old = work.cells, work.cells[3 * node]
    writes = _log(work, 3 * node, writes)
    cells[3 * node] = value
    for k in range(wiring.up[node], wiring.up[node + 1]):
        reader = wiring.reader[k]
        if not work.queued[reader]:
            work.queued[reader], waiting = True, _push(work.heap, waiting, reader)
            writes = _log(work, 3 * reader + 2, _log(work, 3 * reader + 1, writes))
        _correct(wiring, cells, reader, old, value)
        writes = _log(work, wiring.operand[k], writes)
        cells[wiring.operand[k]] = value
    return writes, waiting


@inline
def _same(a: float, b: float) -> bool:
    return a == b or (a != a and b != b)


@inline
def trial(wiring: Wiring, theta: Reals, work: ScoreWorkspace, y: Integers, count: int) -> tuple[Totals, int]:
    """Sets the first `count` of the moved variables, which are of one example. Returns (the totals' change, writes)."""
    cells, factors, leaves = work.cells, wiring.factors, wiring.leaves
    change, writes, waiting = (0.0, 0.0, 0.0, 0.0), 0, 0
    for k in range(count):
        v, new = work.moved[k], work.target[k]
        old = y[v]
        change = _with_score(_with_score(change, theta[wiring.first[v] + old], -1.0), theta[wiring.first[v] + new], 1.0)
        for e in range(factors.begin[v], factors.begin[v + 1]):
            f = factors.factor[e]
            at, step = address(factors, y, f), (new - old) * factors.stride[factors.slot[e]]
            change = _with_score(change, wiring.scale[f] * theta[at], -1.0)
            change = _with_score(change, wiring.scale[f] * theta[at + step], 1.0)
        y[v], work.target[k] = new, old
    for k in range(count):
        for e in range(leaves.begin[work.moved[k]], leaves.begin[work.moved[k] + 1]):
            node, value = wiring.leaf[leaves.factor[e]], wiring.values[address(leaves, y, leaves.factor[e])]
            if not _same(value, cells[3 * node]):
                writes, waiting = _publish(wiring, work, node, value, writes, waiting)
    while waiting:
        node = work.heap[0]
        work.queued[node], waiting = False, _pop(work.heap, waiting)
        gate, value = wiring.gate[node], cells[3 * node + 1]
        if not math.isfinite(value):
            value = _fresh(wiring, theta, cells, node)
        if not _same(value, cells[3 * node]):
            if gate < 0:
                change = _with_root(_with_root(change, gate, cells[3 * node], -1.0), gate, value, 1.0)
            writes, waiting = _publish(wiring, work, node, value, writes, waiting)
    return change, writes


@inline
def settle(
    work: ScoreWorkspace, y: Integers, example: int, count: int, change: Totals, writes: int, keep: bool
) -> None:
    """Keeps a trial or takes it back. Either way, a fault that it met in an allowed state is put on record."""
    if work.totals[example, FAULTS] + change[FAULTS] and not work.totals[example, BROKEN] + change[BROKEN]:
        for v in range(len(y) if work.witness[0] < 0 else 0):
            work.witness[v] = y[v]
    if keep:
        _add(work.totals, example, change)
        return
    for k in range(writes):
        work.cells[work.logged[k]] = work.former[k]
    for k in range(count):
        y[work.moved[k]] = work.target[k]
