"""Global factors on the ground: an arithmetic circuit whose leaves are small tables over the variables.

    score(y) += sum over the terms t of value[factor[t]] * (theta[value[address[t]]] if address[t] >= 0 else 1)
    score(y) = -inf unless value[r] != 0 for every r in `required`

So a circuit is linear in `theta`, as a graph is, and its beliefs add to the same `mu`. Truth values are 0 and 1.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum, unique
from functools import cached_property

import numpy as np

from fgc.base.arrays import Integers, Integers8, Integers32, Reals, offsets
from fgc.base.errors import Span
from fgc.compiler.graph import Graph


@unique
class Gate(IntEnum):
    """What a node computes from its children a, b, c, ... Arithmetic is float64, with Python's `//` and `%`."""

    LEAF = 0  # values[the address that factor number `constant` of `leaves` reads]
    CONSTANT = 1
    SUM = 2  # these four take one child or more; `all` and `any` are comparisons of a sum with 0
    MIN = 3  # also `and`
    MAX = 4  # also `or`
    CLASHES = 5  # the number of children less the number of distinct values: `alldiff` is EQUAL(CLASHES, 0)
    MULTIPLY = 6
    DIVIDE = 7
    FLOOR_DIVIDE = 8
    MODULO = 9
    POWER = 10
    EQUAL = 11
    LESS = 12
    LESS_EQUAL = 13
    NOT = 14
    NEGATE = 15
    ABS = 16
    EXP = 17
    LOG = 18
    SQRT = 19
    IF = 20  # b if a else c; a NaN in the other branch is harmless
    LOOKUP = 21  # values[a], or NaN if a is NaN
    LOG1P = 22
    EXPM1 = 23
    COS = 24
    SIN = 25
    TANH = 26
    PHI = 27
    LGAMMA = 28
    SPANNING_TREE = 29  # the last three take one child or more, in order, and are 1 if `tree_rules` finds a tree
    PROJECTIVE_TREE = 30
    BRACKETING = 31


@dataclass(frozen=True, eq=False)
class Circuit:
    """Children come before their parents, and may have several. No node joins two examples.

    A term is -inf where it forbids a state. One that is NaN or +inf in a state that nothing forbids, or whose address
    is NaN (a subscript out of range), is a `ModelError` at `origins[term_origin[t]]`, the span of its factor.
    """

    leaves: Graph  # over the model's variables; only its factors count, as views of `values`
    values: Reals
    gate: Integers8  # [nodes]
    constant: Reals  # [nodes]
    start: Integers  # [nodes + 1]: the children of n are child[start[n]:start[n + 1]]
    child: Integers32
    example: Integers32  # [nodes]
    factor: Integers32  # [terms]: a node
    address: Integers32  # [terms]: a node, or -1
    required: Integers32  # nodes
    term_origin: Integers32  # [terms]
    origins: tuple[Span, ...] = ()

    @cached_property
    def has_trees(self) -> bool:
        return bool(self.gate.max(initial=0) >= Gate.SPANNING_TREE)

    @property
    def is_only_trees(self) -> bool:
        """Whether it has no terms, and requires nothing but trees."""
        return not len(self.factor) and bool((self.gate[self.required] >= Gate.SPANNING_TREE).all())

    def condition(self, states: Integers) -> Circuit:
        """The counterpart of `Graph.condition`."""
        return replace(self, leaves=self.leaves.condition(states))

    def of_example(self, example: int) -> Circuit:
        """The counterpart of `Graph.of_example`."""
        kept = self.example == example
        node = np.append(np.cumsum(kept, dtype=np.int32), np.int32(0)) - 1  # an address of -1 stays so
        leaf = np.cumsum(self.leaves.factor_example == example) - 1
        gate, constant, arity, terms = self.gate[kept], self.constant[kept], np.diff(self.start), kept[self.factor]
        constant[gate == Gate.LEAF] = leaf[constant[gate == Gate.LEAF].astype(np.int64)]
        nodes = (
            gate,
            constant,
            offsets(arity[kept]),
            node[self.child[kept.repeat(arity)]],
            np.zeros(len(gate), np.int32),
        )
        roots = (node[self.factor[terms]], node[self.address[terms]], node[self.required[kept[self.required]]])
        return Circuit(
            self.leaves.of_example(example), self.values, *nodes, *roots, self.term_origin[terms], self.origins
        )
