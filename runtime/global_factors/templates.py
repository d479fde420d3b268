"""A circuit as a few small templates, each with the variables of all its instances.

The parity checks of a code, or the counts of a corpus, differ only in the variables that they read. Their connected
parts are grouped by a hash of their structure, so that each shape is analysed once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Integers, Integers32, Reals, Unsigned64, distinct, offsets, owners, runs
from fgc.compiler.circuit import Circuit, Gate
from fgc.compiler.graph import Graph
from fgc.runtime.global_factors.automata import row_classes
from fgc.runtime.global_factors.constraints import with_roots


@dataclass(frozen=True)
class Template:
    """Nodes as in a circuit, but a leaf's constant is the number of its table."""

    gate: Integers
    constant: Reals
    start: Integers
    child: Integers
    slots: Integers  # [instances, nodes]: where each leaf's variables start in `leaves.var`
    example: Integers32  # [instances]

    def children(self, node: int) -> Integers:
        return self.child[self.start[node] : self.start[node + 1]]


def groups(number: AnyIntegers) -> list[Integers]:
    """The positions of each distinct number, in the order of the numbers."""
    order = np.argsort(number, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(number[order])) + 1) if len(order) else []


def leaf_tables(leaves: Graph, values: Reals) -> tuple[list[Reals], Integers]:
    """(the distinct tables, with an axis for each slot; the number of each leaf's table)."""
    tables: list[Reals] = []
    number, arity = np.empty(leaves.factors, np.int64), np.diff(leaves.start)
    for alike in groups(arity):
        slots = leaves.start[alike, None] + np.arange(arity[alike[0]])
        card, stride = leaves.card[leaves.var[slots]], leaves.stride[slots]
        for rows in groups(distinct(list(card.T))[1]):
            shape, base = tuple(card[rows[0]]), leaves.base[alike[rows]]
            views, view = distinct([base, *stride[rows].T])
            entries = values[base[views, None] + stride[rows[views]] @ np.indices(shape).reshape(len(shape), -1)]
            first, content = row_classes(entries)
            number[alike[rows]] = len(tables) + content[view]
            tables.extend(entries[first].reshape(-1, *shape))
    return tables, number


def connected(count: int, a: Integers32, b: Integers32) -> Integers:
    """For each of `count` items, the least item that the links (a, b) join it to, by hooking and pointer jumping."""
    root = np.arange(count)
    while (root[a] != root[b]).any():
        np.minimum.at(root, np.maximum(root[a], root[b]), np.minimum(root[a], root[b]))
        while (root != root[root]).any():
            root = root[root]
    return root


def _hashed(*columns: Array) -> Unsigned64:
    """One well-mixed 64-bit word for each row (the finaliser of SplitMix64)."""
    word = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        word += column.view(np.uint64) if column.dtype.kind == "f" else column.astype(np.uint64)
        word += np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            word = (word ^ word >> np.uint64(shift)) * np.uint64(factor)
    return word


def templates(circuit: Circuit, table_number: Integers) -> Iterator[Template]:
    """Covers every term and requirement once, and leaves out the nodes that none of them reads."""
    gate, constant, start, child, example = with_roots(circuit, circuit.required[:, None])
    parent, used = owners(start), gate < 0
    while not used[child[used[parent]]].all():
        used[child[used[parent]]] = True
    inner = (gate != Gate.LEAF) & (gate != Gate.CONSTANT)
    read = used[parent]
    link = read & inner[child]
    part = connected(len(gate), parent[link], child[link])

    # A member is a node in a part. Leaves and constants join nothing, so they may be members of several parts.
    roots = np.flatnonzero(gate < 0)
    if not len(roots):
        return
    in_part, node = np.append(part[parent[read]], part[roots]), np.append(child[read], roots)
    first, member = distinct([in_part, node])
    member_of_edge = np.zeros(len(child), np.int64)
    member_of_edge[read] = member[: read.sum()]
    node, part = node[first], distinct([in_part[first]])[1]
    begin = offsets(np.bincount(part))
    rank, arity = np.arange(len(node)) - begin[part], np.diff(start)[node]
    gate, constant, start, child = (
        gate[node],
        constant[node],
        offsets(arity),
        rank[member_of_edge[runs(start[node], arity)]],
    )
    leaf, slots = gate == Gate.LEAF, np.zeros(len(node), np.int64)
    factor = constant[leaf].astype(np.int64)
    constant[leaf], slots[leaf] = table_number[factor], circuit.leaves.start[factor]

    words, parent = _hashed(rank, gate, constant), owners(start)
    np.add.at(words, parent, _hashed(rank[parent], np.arange(len(child)) - start[parent], child, child))
    for parts in groups(np.add.reduceat(words, begin[:-1])):
        low, high = begin[parts[0]], begin[parts[0] + 1]
        members = begin[parts, None] + np.arange(high - low)
        edges = (start[low : high + 1] - start[low], child[start[low] : start[high]])
        yield Template(gate[low:high], constant[low:high], *edges, slots[members], example[node[members[:, -1]]])
