"""Roots of a circuit that read few variables, as ordinary tables.

A root's variables are numbered as its nodes first read them, and the first changes fastest. So a node's values repeat
with the period of the variables up to its last, and only one period is computed: a sum of n bits costs 2 * 2 ** n.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Integers, Integers32, Reals, distinct, offsets
from fgc.base.jit import inline, kernel
from fgc.compiler.circuit import Circuit, Gate
from fgc.runtime.core.circuits import Wiring, wiring_of
from fgc.runtime.core.factors import Factors, factors_of
from fgc.runtime.core.gates import accumulate, compute
from fgc.runtime.global_factors.templates import groups

_SLOTS, _NODES, _WORK = 20, 2**12, 2**24  # of one root: its variables, its nodes and edges, and all their values
_MANY, _FEW_ENTRIES = 64, 2**10  # so many small roots are tabulated sooner than their counters are analysed
_PIECE = 2**22  # values computed in one call


class _Walk(NamedTuple):
    """The nodes under one root."""

    seen: Integers  # [all nodes]: the last root that reached each
    period: Integers  # [all nodes]
    at: Integers  # [all nodes]: where its values lie
    order: Integers  # children first
    path: Integers
    edge: Integers  # for each node of the path, the next of its edges
    var: Integers
    stride: Integers


class ShortRoots:
    """The terms of a circuit and then its requirements, with `entries` for the table of each: inf if it is too long."""

    def __init__(self, circuit: Circuit) -> None:
        self._circuit, self._arguments = circuit, (wiring_of(circuit), factors_of(circuit.leaves))
        value, address = np.append(circuit.factor, circuit.required), np.full(len(circuit.required), -1)
        self._roots = np.stack([value, np.append(circuit.address, address)], axis=1, dtype=np.int64)
        self.entries, self._work = np.full(len(value), np.inf), np.zeros(len(value), np.int64)
        self._var, self._uneven = np.full((len(value), _SLOTS), -1, np.int32), np.zeros(len(value), np.bool_)
        _survey(*self._arguments, self._roots, self._walk(), self.entries, self._work, self._var, self._uneven)

    def _walk(self) -> _Walk:
        every, own = np.full((3, len(self._circuit.gate)), -1), np.zeros((3, _NODES + 2), np.int64)
        return _Walk(*every, *own, *np.zeros((2, _SLOTS), np.int64))

    def preferred(self) -> Flags:
        """[roots]: those that a table serves better than counters.

        They hold a sum with so many values that its counter would be no smaller, or are many small terms that share no
        variable. Counts that cross, as those of a grid's rows and columns do, are far narrower with counters.
        """
        readers = np.append(np.bincount(self._var[self._var >= 0], minlength=self._circuit.leaves.variables), 0)
        small = (self.entries <= _FEW_ENTRIES) & (readers[self._var].max(axis=1) == 1)
        small[len(self._circuit.factor) :] = False
        chosen: Flags = self._uneven | (small & (np.count_nonzero(small) >= _MANY))
        return chosen

    def without(self, chosen: Flags) -> Circuit:
        """The circuit without the roots that the mask holds."""
        circuit, (terms, required) = self._circuit, np.split(~chosen, [len(self._circuit.factor)])
        kept = {name: getattr(circuit, name)[terms] for name in ("factor", "address", "term_origin")}
        return replace(circuit, required=circuit.required[required], **kept)

    def tables(self, chosen: Flags) -> Iterator[tuple[Integers32, Integers, Reals, int]]:
        """For each group of roots: (variables [roots, slots], their strides, the tables end to end, the origin).

        An entry is (coefficient, address), where -1 is no address. A requirement's coefficient is 0 or -inf.
        """
        circuit, roots, walk = self._circuit, np.flatnonzero(chosen), self._walk()
        origin, arity = np.append(circuit.term_origin, np.full(len(circuit.required), -1)), (self._var >= 0).sum(axis=1)
        for own in (roots[group] for group in groups(distinct([origin[roots] + 1, arity[roots]])[1])):
            var, start = self._var[own, : arity[own[0]]], offsets(self.entries[own].astype(np.int64))
            card, table = circuit.leaves.card[var].astype(np.int64), np.empty((start[-1], 2))
            room = (np.empty(self._work[own].max()), np.empty(_NODES), np.empty(_NODES, np.int64))
            for piece in groups(np.cumsum(self._work[own]) // _PIECE):
                arguments = *self._arguments, self._roots, own[piece], walk, *room
                _tabulate(*arguments, table[start[piece[0]] :])
            if origin[own[0]] < 0:
                table[:, 0] = np.where(table[:, 0] == 0, -np.inf, 0.0)
            yield var, np.cumprod(card, axis=1) // card, table, max(int(origin[own[0]]), 0)


@inline
def _descend(wiring: Wiring, leaves: Factors, roots: Integers, r: int, walk: _Walk) -> tuple[int, int, int, int]:
    """Lists the nodes and variables of a root. Returns the numbers of (nodes, variables, entries, values).

    There are no variables if it is too long. One that has a single state is listed only for want of any other.
    """
    size, slots, entries, work, steps, fixed = 0, 0, 1, 0, 0, -1
    for top in roots[r]:
        if top < 0 or walk.seen[top] == r:
            continue
        depth, walk.path[0], walk.edge[0], walk.seen[top] = 0, top, wiring.start[top], r
        while depth >= 0:
            node, edge, steps = walk.path[depth], walk.edge[depth], steps + 1
            if steps > _NODES or work > _WORK:
                return 0, 0, 0, 0
            if edge < wiring.start[node + 1]:
                child, walk.edge[depth] = wiring.child[edge], edge + 1
                if walk.seen[child] != r:
                    depth += 1
                    walk.path[depth], walk.edge[depth], walk.seen[child] = child, wiring.start[child], r
                continue
            period = 1
            for edge in range(wiring.start[node], wiring.start[node + 1]):
                period = max(period, walk.period[wiring.child[edge]])
            if wiring.gate[node] == Gate.LEAF:
                f = int(wiring.constant[node])
                for slot in range(leaves.start[f], leaves.start[f + 1]):
                    v, k = leaves.var[slot], 0
                    if leaves.card[v] == 1:
                        fixed = v
                        continue
                    while k < slots and walk.var[k] != v:
                        k += 1
                    if k == slots:
                        if entries * leaves.card[v] > 2**_SLOTS:
                            return 0, 0, 0, 0
                        walk.var[k], walk.stride[k], slots, entries = v, entries, slots + 1, entries * leaves.card[v]
                    period = max(period, walk.stride[k] * leaves.card[v])
            walk.order[size], walk.period[node], walk.at[node] = node, period, work
            size, work, depth = size + 1, work + period, depth - 1
    if slots == 0 and fixed >= 0:
        walk.var[0], slots = fixed, 1
    return size, slots, entries, work


@inline
def _is_uneven(wiring: Wiring, leaves: Factors, node: int, entries: int) -> bool:
    """Whether the terms of a sum differ in their spread, and are not integers so small that a counter gains."""
    total, last, differ, whole = 0.0, 0.0, False, True
    for edge in range(wiring.start[node], wiring.start[node + 1]):
        child = wiring.child[edge]
        if wiring.gate[child] == Gate.LEAF:
            f = int(wiring.constant[child])
            first, corner, spread = wiring.values[leaves.base[f]], leaves.base[f], 0.0
            for slot in range(leaves.start[f], leaves.start[f + 1]):  # along each edge of its table, and across
                corner += (leaves.card[leaves.var[slot]] - 1) * leaves.stride[slot]
                for k in range(leaves.card[leaves.var[slot]]):
                    spread = max(spread, abs(wiring.values[leaves.base[f] + k * leaves.stride[slot]] - first))
            spread = max(spread, abs(wiring.values[corner] - first))
            if spread > 0:
                differ, whole = differ or (last > 0 and spread != last), whole and spread % 1 == 0
                total, last = total + spread, spread
    return differ and (not whole or (wiring.start[node + 1] - wiring.start[node]) * total**2 > entries)


@kernel
def _survey(
    wiring: Wiring,
    leaves: Factors,
    roots: Integers,
    walk: _Walk,
    entries: Reals,
    work: Integers,
    var: Integers32,
    uneven: Flags,
) -> None:
    for r in range(len(roots)):
        size, slots, count, values = _descend(wiring, leaves, roots, r, walk)
        if slots:
            entries[r], work[r] = count, values + count
            for k in range(slots):
                var[r, k] = walk.var[k]
            for node in walk.order[:size]:
                uneven[r] |= wiring.gate[node] == Gate.SUM and _is_uneven(wiring, leaves, node, count)


@inline
def _read_leaf(wiring: Wiring, leaves: Factors, f: int, walk: _Walk, out: Reals) -> None:
    out[:] = leaves.base[f]  # the addresses, and then what they hold
    for slot in range(leaves.start[f], leaves.start[f + 1]):
        card, k = leaves.card[leaves.var[slot]], 0
        while card > 1 and walk.var[k] != leaves.var[slot]:
            k += 1
        for run in range(len(out) // walk.stride[k] if card > 1 else 0):
            step = run % card * leaves.stride[slot]
            for e in range(run * walk.stride[k], (run + 1) * walk.stride[k]):
                out[e] += step
    for e in range(len(out)):
        out[e] = wiring.values[int(out[e])]


@inline
def _add_up(wiring: Wiring, node: int, walk: _Walk, values: Reals, high: Reals, low: Reals) -> None:
    """The sum as the gate has it, in two floats, with each partial sum over its own period."""
    high[0], low[0], filled = 0.0, 0.0, 1
    for edge in range(wiring.start[node], wiring.start[node + 1]):
        at, period = walk.at[wiring.child[edge]], walk.period[wiring.child[edge]]
        for e in range(filled, period):
            high[e], low[e] = high[e - filled], low[e - filled]
        filled, k = max(filled, period), 0
        for e in range(filled):
            rounded, rest = accumulate(high[e], low[e], values[at + k])
            high[e], low[e] = (rounded, rest) if math.isfinite(rounded) else (high[e] + values[at + k], 0.0)
            k = k + 1 if k + 1 < period else 0


@kernel
def _tabulate(
    wiring: Wiring,
    leaves: Factors,
    roots: Integers,
    chosen: Integers,
    walk: _Walk,
    values: Reals,
    operands: Reals,
    phase: Integers,
    table: Reals,
) -> None:
    begin = 0
    for r in chosen:
        size, _, entries, work = _descend(wiring, leaves, roots, r, walk)
        for node in walk.order[:size]:
            gate, out = int(wiring.gate[node]), values[walk.at[node] : walk.at[node] + walk.period[node]]
            if gate == Gate.CONSTANT:
                out[0] = wiring.constant[node]
            elif gate == Gate.LEAF:
                _read_leaf(wiring, leaves, int(wiring.constant[node]), walk, out)
            elif gate == Gate.SUM:
                _add_up(wiring, node, walk, values, out, values[work:])
            else:
                children = wiring.child[wiring.start[node] : wiring.start[node + 1]]
                phase[: len(children)] = 0
                for e in range(len(out)):
                    for k, child in enumerate(children):
                        operands[k] = values[walk.at[child] + phase[k]]
                        phase[k] = phase[k] + 1 if phase[k] + 1 < walk.period[child] else 0
                    out[e] = compute(gate, operands, 0, len(children), wiring.values)
        for column in range(2):
            node, k = roots[r, column], 0
            for e in range(begin, begin + entries):
                table[e, column] = values[walk.at[node] + k] if node >= 0 else -1.0
                k = k + 1 if k + 1 < walk.period[node] else 0
        begin += entries
