"""A problem as a binary linear code: parity checks over bits that are otherwise independent.

A check is known by its values, not by its spelling. It is a table, or a root of the circuit, that forbids one parity of
some bits and gives one score to the other. A root is evaluated at each value of the counts that it reads.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Bytes, Integers, Integers32, Reals
from fgc.base.jit import inline, kernel
from fgc.compiler.circuit import Gate
from fgc.compiler.problem import Problem
from fgc.runtime.core.circuits import Wiring, wiring_of
from fgc.runtime.core.factors import Factors, contiguous, factors_of
from fgc.runtime.core.gates import compute

_NODES, _CASES = 64, 2**16  # of one root above its counts: its nodes, and the joint values of the counts
_CLUSTERS, _RADIUS = 128, 16  # of the minor that bounds the treewidth


class Code(NamedTuple):
    """Check c says that the bits `var[start[c]:start[c + 1]]` add up to `odd[c]`, modulo 2."""

    start: Integers  # [checks + 1]
    var: Integers  # [edges]
    odd: Integers  # [checks]
    llr: Reals  # [variables]: the log odds of state 0, apart from the checks; +inf for a variable with one state


def code_of(problem: Problem) -> Code | None:
    """None unless every variable is binary, and every factor over several is a parity check."""
    graph, circuit = problem.graph, problem.circuit
    if graph.card.max(initial=0) != 2 or (circuit is not None and (circuit.address >= 0).any()):
        return None
    checks = graph.factors + (len(circuit.required) + len(circuit.factor) if circuit else 0)
    edges = len(graph.var) + (2 * len(circuit.child) if circuit else 0)
    start, var, odd = (np.zeros(size, np.int64) for size in (checks + 1, edges, checks))
    code = Code(start, var, odd, np.empty(graph.variables))
    count = _read_tables(factors_of(graph), contiguous(problem.theta), code)
    if count >= 0 and circuit is not None:
        roots = np.concatenate([circuit.required, circuit.factor])
        scratch = _Scratch._make(
            [
                np.empty(len(circuit.gate)),
                np.empty(_NODES),
                *np.zeros((4, _NODES), np.int64),
                np.zeros_like(graph.first),
            ]
        )
        count = _read_roots(
            wiring_of(circuit), factors_of(circuit.leaves), roots, len(circuit.required), scratch, code, count
        )
    if count <= 0 or np.isnan(code.llr).any():
        return None
    return Code(code.start[: count + 1], code.var[: code.start[count]], code.odd[:count], code.llr)


@inline
def _close(code: Code, count: int, end: int, even: float, odd: float) -> int:
    """Ends a factor over the bits up to `end`, with those scores. Returns the number of checks; -1 if it is none."""
    if even == odd and math.isfinite(even):
        return count
    if end == code.start[count] or min(even, odd) > -math.inf or not math.isfinite(max(even, odd)):
        return -1
    code.start[count + 1], code.odd[count] = end, odd > even
    return count + 1


@kernel
def _read_tables(factors: Factors, theta: Reals, code: Code) -> int:
    """Sets the log odds, and lists the tables as checks. Returns their number, or -1 if one is no check."""
    for v in range(len(factors.card)):
        code.llr[v] = theta[factors.first[v]] - (theta[factors.first[v] + 1] if factors.card[v] > 1 else -math.inf)
    count = 0
    for f in range(len(factors.base)):
        low, at = factors.start[f], factors.base[f]
        arity, v = factors.start[f + 1] - low, factors.var[low]
        even = theta[at]
        odd = theta[at + factors.stride[low]] if factors.card[v] > 1 else even
        if arity == 1:
            code.llr[v] += factors.scale[f] * (even - odd)
            continue
        for step in range(1, 1 << arity):  # in the order of a Gray code, so that the parity alternates
            slot = 0
            while not step >> slot & 1:
                slot += 1
            at += factors.stride[low + slot] * (-1 if step >> slot & 2 else 1)
            if theta[at] != (odd if step & 1 else even):
                return -1
        for slot in range(arity):
            code.var[code.start[count] + slot] = factors.var[low + slot]
        count = _close(code, count, code.start[count] + arity, even, odd)
        if count < 0:
            break
    return count


class _Scratch(NamedTuple):
    value: Reals  # [nodes]
    operands: Reals
    nodes: Integers  # those of one root, down to its counts
    least: Integers  # by place in `nodes`: a count takes the values least + step * (0 .. steps)
    step: Integers
    steps: Integers
    member: Integers  # [variables]: 1 while it is in the present check


@inline
def _is_count(wiring: Wiring, node: int) -> bool:
    """Whether it is a leaf, or a sum of leaves and constants."""
    plain = wiring.gate[node] == Gate.LEAF or wiring.gate[node] == Gate.SUM
    for edge in range(wiring.start[node], wiring.start[node + 1]):
        plain = plain and wiring.gate[wiring.child[edge]] <= Gate.CONSTANT
    return bool(plain)


@inline
def _term(wiring: Wiring, leaves: Factors, node: int) -> tuple[int, float, float]:
    """A leaf or a constant as (its bit, its value at 0, its rise from 0 to 1). The rise is NaN if it reads several."""
    if wiring.gate[node] == Gate.CONSTANT:
        return 0, wiring.constant[node], 0.0
    f = int(wiring.constant[node])
    slot, at = leaves.start[f], leaves.base[f]
    v = int(leaves.var[slot])
    rise = wiring.values[at + leaves.stride[slot] * (leaves.card[v] - 1)] - wiring.values[at]
    return v, wiring.values[at], rise if leaves.start[f + 1] == slot + 1 else math.nan


@inline
def _read_count(wiring: Wiring, leaves: Factors, scratch: _Scratch, k: int, var: Integers, end: int) -> tuple[int, int]:
    """Finds the range of the count at place k, and lists from `var[end]` the bits that move it by odd steps.

    Returns (the list's end, or -1 if a term is no integer of one bit; the steps up from the least when all bits are 0).
    """
    node, step, least, fall, spread = scratch.nodes[k], 0, 0, 0, 0
    low, terms = wiring.start[node], wiring.start[node + 1] - wiring.start[node]
    for t in range(max(terms, 1)):
        _, value, rise = _term(wiring, leaves, wiring.child[low + t] if terms else node)
        if not (abs(value) + abs(rise) < 2**31 and value == int(value) and rise == int(rise)):
            return -1, 0
        step, spread = math.gcd(step, int(rise)), spread + abs(int(rise))
        least, fall = least + int(value), fall - min(int(rise), 0)
    step = max(step, 1)
    scratch.least[k], scratch.step[k], scratch.steps[k] = least - fall, step, spread // step
    if end + max(terms, 1) > len(var):
        return -1, 0
    for t in range(max(terms, 1)):
        v, _, rise = _term(wiring, leaves, wiring.child[low + t] if terms else node)
        if int(rise) // step & 1:
            var[end], end = v, end + 1
    return end, fall // step


@inline
def _gather(wiring: Wiring, root: int, nodes: Integers) -> int:
    """Lists the root's nodes down to its counts, parents first. Returns their number, or -1 if they are too many."""
    nodes[0], size, k = root, 1, 0
    while k < size:
        if not _is_count(wiring, nodes[k]):
            if wiring.start[nodes[k] + 1] - wiring.start[nodes[k]] > _NODES:
                return -1
            for edge in range(wiring.start[nodes[k]], wiring.start[nodes[k] + 1]):
                node, at = wiring.child[edge], k + 1
                while at < size and nodes[at] > node:
                    at += 1
                if at == size or nodes[at] != node:
                    if size == _NODES:
                        return -1
                    for later in range(size, at, -1):
                        nodes[later] = nodes[later - 1]
                    nodes[at], size = node, size + 1
        k += 1
    return size


@kernel
def _read_roots(
    wiring: Wiring, leaves: Factors, roots: Integers32, required: int, scratch: _Scratch, code: Code, count: int
) -> int:
    """Lists the roots as checks after the first `count`. Returns the number of all, or -1 if a root is no check."""
    nodes, value, operands = scratch.nodes, scratch.value, scratch.operands
    for r in range(len(roots)):
        size, end, cases, origin = _gather(wiring, roots[r], nodes), code.start[count], 1, 0
        for k in range(size):
            scratch.steps[k], value[nodes[k]] = -1, wiring.constant[nodes[k]]
            if _is_count(wiring, nodes[k]):
                end, steps = _read_count(wiring, leaves, scratch, k, code.var, end)
                cases, origin = cases * (scratch.steps[k] + 1), origin + steps
                if end < 0 or cases > _CASES:
                    return -1
        if size < 0:
            return -1
        even = odd = math.nan
        for case in range(cases):
            parity, rest = origin, case
            for k in range(size - 1, -1, -1):
                node = nodes[k]
                if scratch.steps[k] >= 0:
                    rest, steps = divmod(rest, scratch.steps[k] + 1)
                    value[node], parity = scratch.least[k] + scratch.step[k] * steps, parity + steps
                elif wiring.gate[node] != Gate.CONSTANT:
                    low, arity = wiring.start[node], wiring.start[node + 1] - wiring.start[node]
                    for a in range(arity):
                        operands[a] = value[wiring.child[low + a]]
                    value[node] = compute(int(wiring.gate[node]), operands, 0, arity, wiring.values)
            score = value[roots[r]] if r >= required else -math.inf if value[roots[r]] == 0 else 0.0
            known = odd if parity & 1 else even
            if math.isnan(score) or (score != known and not math.isnan(known)):
                return -1
            even, odd = (even, score) if parity & 1 else (score, odd)
        kept = code.start[count]  # a bit that is listed twice cancels
        for e in range(kept, end):
            scratch.member[code.var[e]] ^= 1
        for e in range(kept, end):
            if scratch.member[code.var[e]]:
                scratch.member[code.var[e]], code.var[kept], kept = 0, code.var[e], kept + 1
        count = _close(code, count, kept, even, odd if cases > 1 else even)
        if count < 0:
            break
    return count


def least_width(code: Code) -> int:
    """A lower bound on the treewidth of the Tanner graph: the least degree of one of its minors.

    Clusters grow around some of the checks. Then the cluster of least degree is merged, again and again, with the
    neighbour with which it shares the fewest (Bodlaender and Koster's MMD+, by least-c).
    """
    checks, clusters = len(code.odd), min(len(code.odd), _CLUSTERS)
    of_check, joined = np.full(checks, -1), np.zeros((clusters, clusters), np.uint8)
    of_check[np.arange(clusters) * checks // clusters] = np.arange(clusters)
    _cluster(code, of_check, np.full(len(code.llr), -1), joined)
    return _contract(joined, joined.sum(axis=1, dtype=np.int64))


@kernel
def _cluster(code: Code, of_check: Integers, of_bit: Integers, joined: Bytes) -> None:
    for _ in range(_RADIUS):
        grown = False
        for c in range(len(of_check)):
            for e in range(code.start[c], code.start[c + 1] if of_check[c] >= 0 else 0):
                if of_bit[code.var[e]] < 0:
                    of_bit[code.var[e]] = of_check[c]
                elif of_bit[code.var[e]] != of_check[c]:
                    joined[of_check[c], of_bit[code.var[e]]] = joined[of_bit[code.var[e]], of_check[c]] = 1
        for c in range(len(of_check)):
            for e in range(code.start[c], code.start[c + 1] if of_check[c] < 0 else 0):
                if of_bit[code.var[e]] >= 0:
                    of_check[c], grown = of_bit[code.var[e]], True
        if not grown:
            break


@kernel
def _contract(joined: Bytes, degree: Integers) -> int:
    size, width = len(degree), 0
    while True:
        v, into, fewest = -1, -1, size
        for u in range(size):
            if degree[u] > 0 and (v < 0 or degree[u] < degree[v]):
                v = u
        if v < 0:
            return width
        width = max(width, degree[v])
        for u in range(size):
            if joined[v, u]:
                shared = 0
                for w in range(size):
                    shared += joined[v, w] & joined[u, w]
                if shared < fewest:
                    into, fewest = u, shared
        for u in range(size):
            if joined[v, u]:
                joined[v, u], joined[u, v], degree[u] = 0, 0, degree[u] - 1
                if u != into and not joined[into, u]:
                    joined[into, u], joined[u, into], degree[u], degree[into] = 1, 1, degree[u] + 1, degree[into] + 1
        degree[v] = 0
