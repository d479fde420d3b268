"""What a circuit's requirements say, read off its structure."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fgc.base.arrays import Array, offsets, runs
from fgc.compiler.circuit import Circuit, Gate

_PAIR_BYTES = 512  # while an inequality is expanded


def children(circuit: Circuit, nodes: Array) -> Array:
    """Those of all the nodes, one after another."""
    return circuit.child[runs(circuit.start[nodes], circuit.start[nodes + 1] - circuit.start[nodes])]


def _zero_of(circuit: Circuit, nodes: Array, gate: Gate) -> Array:
    """For each node, the x of that gate if the node is EQUAL(x, 0), or else -1."""
    found = np.full(len(nodes), -1)
    equal = np.flatnonzero(circuit.gate[nodes] == Gate.EQUAL)
    x, zero = children(circuit, nodes[equal]).reshape(-1, 2).T
    fits = (circuit.gate[x] == gate) & (circuit.gate[zero] == Gate.CONSTANT) & (circuit.constant[zero] == 0)
    found[equal[fits]] = x[fits]
    return found


def alldiffs(circuit: Circuit) -> Array:
    """For each required node, its CLASHES node if it is an `alldiff`, or else -1."""
    return _zero_of(circuit, circuit.required, Gate.CLASHES)


def pairwise(circuit: Circuit, memory: int) -> Circuit | None:
    """With an inequality for each pair in place of each required `alldiff`; None if there is none, or no room."""
    found = alldiffs(circuit)
    nodes = found[found >= 0]
    arity = np.diff(circuit.start)[nodes]
    pairs = int((arity * (arity - 1) // 2).sum())
    if not len(nodes) or pairs * _PAIR_BYTES > memory:
        return None
    edge = runs(circuit.start[nodes], arity)
    later = np.repeat(circuit.start[nodes + 1], arity) - edge - 1
    a, b = circuit.child[np.repeat(edge, later)], circuit.child[runs(edge + 1, later)]
    equal = len(circuit.gate) + np.arange(pairs)
    return replace(
        circuit,
        gate=np.concatenate([circuit.gate, np.repeat([Gate.EQUAL, Gate.NOT], pairs)], dtype=np.int8),
        constant=np.append(circuit.constant, np.zeros(2 * pairs)),
        start=offsets(np.append(np.diff(circuit.start), np.repeat([2, 1], pairs))),
        child=np.concatenate([circuit.child, np.stack([a, b], axis=1).ravel(), equal], dtype=np.int32),
        example=np.append(circuit.example, np.tile(circuit.example[a], 2)),
        required=np.concatenate([circuit.required[found < 0], equal + pairs], dtype=np.int32),
    )
