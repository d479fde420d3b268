"""A circuit's roots, and what its requirements say, read off its structure."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Flags, Integers, Integers32, Reals, distinct, offsets, owners, runs
from fgc.compiler.circuit import Circuit, Gate

# Two more gates, for the roots. A term's children are its factor and its address, if any; its constant is its origin.
TERM, REQUIRE = -1, -2
_PAIR_BYTES = 512  # while an inequality is expanded


def with_roots(circuit: Circuit, required: AnyIntegers) -> tuple[Integers, Reals, Integers, AnyIntegers, Integers32]:
    """(gate, constant, start, child, example), with a node for each term, then one over each row of `required`."""
    pairs = np.stack([circuit.factor, circuit.address], axis=1)
    arity = np.concatenate([np.diff(circuit.start), (pairs >= 0).sum(axis=1), (required >= 0).sum(axis=1)])
    return (
        np.concatenate([circuit.gate, np.full(len(pairs), TERM), np.full(len(required), REQUIRE)]),
        np.concatenate([circuit.constant, circuit.term_origin, np.zeros(len(required))]),
        offsets(arity),
        np.concatenate([circuit.child, pairs[pairs >= 0], required[required >= 0]]),
        np.concatenate([circuit.example, circuit.example[circuit.factor], circuit.example[circuit.required]]),
    )


def children(circuit: Circuit, nodes: AnyIntegers) -> Integers32:
    """The children of all the nodes, one after another."""
    return circuit.child[runs(circuit.start[nodes], circuit.start[nodes + 1] - circuit.start[nodes])]


def _zero_of(circuit: Circuit, nodes: Integers32, gate: Gate) -> Integers:
    """For each node, the x of that gate if the node is EQUAL(x, 0), or else -1."""
    found = np.full(len(nodes), -1)
    equal = np.flatnonzero(circuit.gate[nodes] == Gate.EQUAL)
    x, zero = children(circuit, nodes[equal]).reshape(-1, 2).T
    fits = (circuit.gate[x] == gate) & (circuit.gate[zero] == Gate.CONSTANT) & (circuit.constant[zero] == 0)
    found[equal[fits]] = x[fits]
    return found


def alldiffs(circuit: Circuit) -> Integers:
    """For each required node, its CLASHES node if it is an `alldiff`, or else -1."""
    return _zero_of(circuit, circuit.required, Gate.CLASHES)


def each_state(card: Integers32) -> tuple[Integers32, Integers]:
    """For each state of some variables: (the variable's place among them, the state)."""
    return owners(offsets(card)), runs(np.zeros_like(card), card)


class Terms(NamedTuple):
    """A row for each state of each term of some `alldiff`s."""

    group: Integers  # the number of the alldiff
    var: Integers32
    state: Integers
    value: Reals


def one_to_one_terms(circuit: Circuit, nodes: Integers) -> tuple[Flags, Terms]:
    """(the `alldiff`s in which each term is a one-to-one function of a variable of its own, those terms)."""
    leaves, simple = circuit.leaves, nodes >= 0
    term, group = (
        children(circuit, nodes[simple]),
        np.repeat(np.flatnonzero(simple), np.diff(circuit.start)[nodes[simple]]),
    )
    is_leaf = circuit.gate[term] == Gate.LEAF
    simple[group[~is_leaf]] = False
    leaf, group = circuit.constant[term[is_leaf]].astype(np.int64), group[is_leaf]
    slot = leaves.start[leaf]
    var = leaves.var[slot]
    row, state = each_state(leaves.card[var])
    value = circuit.values[leaves.base[leaf][row] + leaves.stride[slot][row] * state]
    simple[group[(np.diff(leaves.start)[leaf] > 1) | _repeated([group, var])]] = False
    simple[group[row[np.isnan(value) | _repeated([row, value])]]] = False
    kept = simple[group[row]]
    return simple, Terms((np.cumsum(simple) - 1)[group[row[kept]]], var[row[kept]], state[kept], value[kept])


def _repeated(columns: list[Array]) -> Flags:
    number = distinct(columns)[1]
    repeated: Flags = np.bincount(number)[number] > 1
    return repeated


def overlap(terms: Terms) -> bool:
    """Whether a variable that has a choice is in several of the alldiffs."""
    return bool((np.bincount(terms.var[terms.state == 1]) > 1).any())


def pairwise(circuit: Circuit, memory: int) -> Circuit | None:
    """The circuit with inequalities of pairs for each required `alldiff`; None if it has none, or no room."""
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
