"""A graph whose variables fall into small independent groups, with the joint states of each group listed.

The factors and the terms of the constraints join variables into groups, such as a word's parent and the label of its
arc. An array called `listed` has an entry for each joint state of each group.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals, offsets, owners, runs
from fgc.base.jit import inline, kernel
from fgc.compiler.analysis.components import labelled
from fgc.compiler.circuit import Circuit, Gate
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import Factors, contiguous, factors_of

_BYTES_PER_STATE, _SECONDS_PER_READ = 64, 1e-8
_MOST_STATES = 2**20  # of a group of several variables


class Groups(NamedTuple):
    """Listed state `begin[g] + s` gives each variable v of group g the state `s // place[v] % card[v]`."""

    of_variable: Integers
    place: Integers
    begin: Integers


def listing(graph: Graph, circuit: Circuit, terms: Integers32, memory: float) -> Listing | None:
    """The listing of the circuit's nodes `terms`.

    It is None if one is no leaf or constant, two share a group, or a group is large. A term that is a constant, or
    whose variable is observed, gets a new group of no variables.
    """
    gate = circuit.gate[terms]
    if (gate > Gate.CONSTANT).any():
        return None
    leaves = circuit.leaves.with_factors(circuit.constant[terms[gate == Gate.LEAF]].astype(np.int64))
    both = graph.extended(leaves.start, leaves.var, leaves.stride, leaves.base)
    of_variable, first = labelled(graph.variables, both.start, both.var).astype(np.int64), leaves.var[leaves.start[:-1]]
    count, of_term = int(of_variable.max(initial=-1)) + 1, np.full(len(terms), -1)
    of_term[gate == Gate.LEAF] = np.where(graph.card[first] > 1, of_variable[first], -1)
    fixed = np.flatnonzero(of_term < 0)
    of_term[fixed] = count + np.arange(len(fixed))
    bits = np.bincount(of_variable, np.log2(graph.card))[np.bincount(of_variable) > 1]
    if np.bincount(of_term).max(initial=0) > 1 or bits.max(initial=0) > math.log2(_MOST_STATES):
        return None
    place, size = np.empty(graph.variables, np.int64), np.ones(count + len(fixed), np.int64)
    _place(of_variable, contiguous(graph.card, np.int32), place, size)
    if _BYTES_PER_STATE * size[np.unique(of_variable[place > 1])].sum() > memory:
        return None
    return Listing(graph, Groups(of_variable, place, offsets(size)), of_term)


class Listing:
    """`of_term` is the group of each term, and the others are `lone`."""

    def __init__(self, graph: Graph, groups: Groups, of_term: Integers) -> None:
        self.graph, self.groups, self.of_term = graph, groups, of_term
        self.sizes, variables = np.diff(groups.begin), np.arange(graph.variables)
        self.lone = np.flatnonzero(np.bincount(of_term, minlength=len(self.sizes)) == 0)
        self.example = np.zeros(len(self.sizes), np.int64)  # of each group that has variables
        self.example[groups.of_variable] = graph.example
        scopes = np.arange(graph.variables + 1), variables, np.ones_like(variables)
        own = graph.with_factors(variables[:0]).extended(*scopes, graph.first)  # the own scores, as the first factors
        self._reads = factors_of(own.extended(graph.start, graph.var, graph.stride, graph.base, graph.scale))
        self._longest = int(self.sizes.max(initial=1))
        self.seconds = _SECONDS_PER_READ * float(self.sizes[groups.of_variable[self._reads.var]].sum())

    def values(self, circuit: Circuit, terms: Integers32) -> tuple[Integers32, Reals]:
        """The term's number and its value, for each listed state of each term, in their order."""
        is_leaf, begin = circuit.gate[terms] == Gate.LEAF, self.groups.begin
        leaves = circuit.leaves.with_factors(circuit.constant[terms[is_leaf]].astype(np.int64))
        free, sizes = leaves.card[leaves.var[leaves.start[:-1]]] > 1, self.sizes[self.of_term]
        listed = self._read(factors_of(leaves.with_factors(np.flatnonzero(free))), circuit.values)
        listed[begin[self.of_term[~is_leaf]]] = circuit.constant[terms[~is_leaf]]
        listed[begin[self.of_term[is_leaf][~free]]] = circuit.values[leaves.base[~free]]
        return owners(offsets(sizes)), listed[runs(begin[self.of_term], sizes)]

    def _read(self, factors: Factors, table: Reals) -> Reals:
        _read(factors, self.groups, table, np.empty(self._longest, np.int64), listed := np.zeros(self.groups.begin[-1]))
        return listed

    def scores(self, theta: Reals) -> Reals:
        """The scores of the listed states."""
        return self._read(self._reads, theta)

    def spread(self, listed: Reals, mu: Reals, *, tables: bool = True) -> None:
        """Adds to mu the transpose of `scores`; without `tables`, only at the variables' own entries."""
        count = len(self._reads.base) if tables else self.graph.variables
        _spread(self._reads, count, self.groups, listed, False, np.empty(self._longest, np.int64), mu)

    def greatest(self, listed: Reals, size: int) -> Reals:
        """The greatest of the listed numbers with each state of each variable, laid out like theta."""
        result, room = np.full(size, -np.inf), np.empty(self._longest, np.int64)
        _spread(self._reads, self.graph.variables, self.groups, listed, True, room, result)
        return result

    def states(self, joint: Integers32) -> Integers32:
        """[rows, variables], from the groups' states [rows, groups]."""
        states: Integers32 = joint[:, self.groups.of_variable] // self.groups.place.astype(np.int32) % self.graph.card
        return states


@kernel
def _place(of_variable: Integers, card: Integers32, place: Integers, size: Integers) -> None:
    for v in range(len(card)):
        place[v] = size[of_variable[v]]
        size[of_variable[v]] *= card[v]


@inline
def _addresses(factors: Factors, f: int, groups: Groups, room: Integers) -> tuple[int, int]:
    """Writes the entry that a factor reads in each state of its group, and returns (the first state, their count)."""
    group = groups.of_variable[factors.var[factors.start[f]]]
    begin, count = groups.begin[group], groups.begin[group + 1] - groups.begin[group]
    room[:count] = factors.base[f]
    for slot in range(factors.start[f], factors.start[f + 1]):
        v, stride = factors.var[slot], factors.stride[slot]
        place, card, within, state = groups.place[v], factors.card[v], 0, 0
        for s in range(count):
            room[s] += stride * state
            within += 1
            if within == place:
                within, state = 0, state + 1 if state + 1 < card else 0
    return begin, count


@kernel
def _read(factors: Factors, groups: Groups, table: Reals, room: Integers, listed: Reals) -> None:
    for f in range(len(factors.base)):
        begin, count = _addresses(factors, f, groups, room)
        for s in range(count):
            listed[np.uint64(begin + s)] += factors.scale[f] * table[np.uint64(room[s])]


@kernel
def _spread(
    factors: Factors, stop: int, groups: Groups, listed: Reals, best: bool, room: Integers, table: Reals
) -> None:
    for f in range(stop):
        begin, count = _addresses(factors, f, groups, room)
        for s in range(count):
            at, amount = np.uint64(room[s]), factors.scale[f] * listed[np.uint64(begin + s)]
            table[at] = max(table[at], amount) if best else table[at] + amount
