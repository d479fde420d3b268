"""The two passes that turn a template into counters and tables.

A source is a leaf or a reduction. Forward, every other node is tabulated over the values of the sources under it,
never over the variables. Backward, the values of each reduction are merged wherever no reader tells them apart, and
its automaton is minimised for what is left.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fgc.base.arrays import Array, Integers, Reals, distinct
from fgc.compiler.circuit import Gate
from fgc.runtime.core.gates import apply
from fgc.runtime.global_factors.automata import MOST_VALUES, Automaton, CounterChain, automaton, row_classes, too_large
from fgc.runtime.global_factors.constraints import REQUIRE, TERM
from fgc.runtime.global_factors.templates import Template

Alphabet = tuple[Reals, Integers]  # of a table: its sorted distinct values, and the number of each entry's value


def alphabet(table: Reals) -> Alphabet:
    values, number = np.unique(table, return_inverse=True)
    return values, number.reshape(table.shape)


@dataclass(frozen=True)
class CounterTable:
    sources: tuple[int, ...]  # in rising order; those with only one value are left out
    values: Array  # an axis for each source; at a term, one more for (coefficient, address or -1)


class Tabulation:
    """`chains` has the reductions that something reads, children first, and `roots` the terms and requirements."""

    def __init__(self, template: Template, leaf_alphabet: Callable[[int], Alphabet], values: Reals) -> None:
        self._template, self._leaf_alphabet, self._values = template, leaf_alphabet, values
        self._tables: dict[int, CounterTable] = {}
        self._automata: dict[int, Automaton] = {}
        self._classes: dict[int, Integers] = {}
        self.roots: list[int] = np.flatnonzero(template.gate < 0).tolist()
        for node in np.flatnonzero(template.gate != Gate.LEAF).tolist():
            self._tables[node] = self._forward(node)
        for root in self.roots:
            self._separate(self._tables[root])
        chains = {node: self._backward(node) for node in reversed(self._automata) if node in self._classes}
        self.chains = dict(reversed(chains.items()))

    def table(self, node: int) -> CounterTable:
        if node in self._tables:
            return self._tables[node]
        return _source(node, self.letters(node))

    def letters(self, node: int) -> Reals:
        """The node's sorted distinct values."""
        if self._template.gate[node] == Gate.LEAF:
            return self._leaf_alphabet(int(self._template.constant[node]))[0]
        return np.unique(self._tables[node].values)

    def kinds(self, nodes: Integers) -> tuple[Integers, Integers]:
        """(one node of each kind, each node's kind). Leaves with one table are alike, and no other nodes are."""
        leaf = self._template.gate[nodes] == Gate.LEAF
        return distinct([np.where(leaf, -1 - self._template.constant[nodes], nodes).astype(np.int64)])

    def _forward(self, node: int) -> CounterTable:
        gate, children = self._template.gate[node], self._template.children(node)
        if gate == Gate.CONSTANT:
            return CounterTable((), np.array(self._template.constant[node]))
        if Gate.SUM <= gate <= Gate.CLASHES and not self._has_few_sources(children):
            first, kind = self.kinds(children)
            self._automata[node] = automaton(gate, kind, lambda k: self.letters(children[first[k]]))
            return _source(node, self._automata[node].values)
        tables = [self.table(child) for child in children.tolist()]
        sizes = _sizes(tables)
        if math.prod(sizes.values()) > MOST_VALUES:
            raise too_large(f"combines its parts in {math.prod(sizes.values()):,} ways")
        operands = [t.values.reshape([size if s in t.sources else 1 for s, size in sizes.items()]) for t in tables]
        if gate == REQUIRE:
            return CounterTable(tuple(sizes), np.where(operands[0] == 0, -np.inf, 0.0))
        if gate == TERM:
            return CounterTable(tuple(sizes), np.stack(np.broadcast_arrays(*[*operands, np.array(-1.0)][:2]), axis=-1))
        return CounterTable(tuple(sizes), apply(gate, operands, self._values))

    def _has_few_sources(self, children: Integers) -> bool:
        """Whether a table beats a counter, as it does for the difference of two counts."""
        return len(children) <= 8 and len(_sizes([self.table(child) for child in children.tolist()])) <= 2

    def _backward(self, node: int) -> CounterChain:
        chain = self._automata[node].minimised(self._classes[node])
        terms = self._template.children(node)[chain.terms]
        for step in np.flatnonzero(self._template.gate[terms] != Gate.LEAF):
            table = self._tables[terms[step]]
            effect = row_classes(chain.moves[chain.move[step]].T)[1]
            self._separate(CounterTable(table.sources, effect[alphabet(table.values)[1]]))
        return chain

    def _separate(self, table: CounterTable) -> None:
        """Keeps apart any two values of a reduction whose slices of the table differ."""
        for axis, source in enumerate(table.sources):
            if source in self._automata:
                slices = np.moveaxis(table.values + 0.0, axis, 0)  # adding turns -0.0 into 0.0
                classes = row_classes(slices.reshape(len(slices), -1))[1]
                self._classes[source] = distinct([self._classes.get(source, classes), classes])[1]


def _source(node: int, values: Reals) -> CounterTable:
    return CounterTable((node,), values) if len(values) > 1 else CounterTable((), values.reshape(()))


def _sizes(tables: list[CounterTable]) -> dict[int, int]:
    """The number of values of each source, in the sources' order."""
    return dict(sorted({pair for table in tables for pair in zip(table.sources, table.values.shape, strict=True)}))
