"""Whether a problem's global factors are all structures, each with factors on its single terms alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from fgc.base.arrays import distinct, offsets, owners
from fgc.compiler.circuit import Circuit, Gate
from fgc.compiler.graph import Graph
from fgc.runtime.exact.structures.assignments import Assignments
from fgc.runtime.exact.structures.bracketings import Bracketings
from fgc.runtime.exact.structures.cells import Cells
from fgc.runtime.exact.structures.listing import listing
from fgc.runtime.exact.structures.program import Structured
from fgc.runtime.exact.structures.projective import ProjectiveTrees
from fgc.runtime.exact.structures.spanning import SpanningTrees
from fgc.runtime.exact.structures.structure import Structure
from fgc.runtime.global_factors.constraints import alldiffs, children

_TREES: dict[int, Callable[[int], Structure]] = {
    Gate.SPANNING_TREE: SpanningTrees,
    Gate.PROJECTIVE_TREE: ProjectiveTrees,
    Gate.BRACKETING: Bracketings,
}


def structured(graph: Graph, circuit: Circuit, memory: float) -> Structured | None:
    """The dynamic program, if the problem has this shape and its listing fits."""
    required = circuit.required
    holds = (circuit.gate[required] == Gate.CONSTANT) & (circuit.constant[required] != 0)  # as a tree of no terms does
    nodes = np.unique(np.where(circuit.gate[required] >= Gate.SPANNING_TREE, required, alldiffs(circuit))[~holds])
    if len(circuit.factor) or not len(nodes) or nodes[0] < 0:
        return None
    terms, first_row = children(circuit, nodes), offsets(np.diff(circuit.start)[nodes])
    if (states := listing(graph, circuit, terms, memory)) is None:
        return None
    term, value = states.values(circuit, terms)
    gate, owner = circuit.gate[nodes], owners(first_row)[term]
    ranked, rows = (gate == Gate.CLASHES)[owner], np.diff(first_row)
    if np.isnan(value[ranked]).any():
        return None

    # A tree's columns are its terms' values, and an alldiff's are their ranks.
    columns = np.where(gate == Gate.BRACKETING, 2, rows + 1)
    column = np.where((value >= 0) & (value <= columns[owner] - 1), value, -1).astype(np.int64)
    first, number = distinct([owner[ranked], value[ranked]])
    counts = np.bincount(owner[ranked][first], minlength=len(nodes))
    column[ranked], columns = number - offsets(counts)[owner[ranked]], np.where(counts, counts, columns)
    first_cell = offsets(rows * columns)
    cell = np.where(column < 0, -1, first_cell[owner] + (term - first_row[owner]) * columns[owner] + column)

    sizes = states.sizes[states.of_term]
    fixed = np.where(sizes == 1, column[offsets(sizes)[:-1]], -1)
    shapes, made = np.stack([gate, first_row[:-1], first_row[1:], columns], axis=1).tolist(), cache(_structure)
    structures = [made(kind, fixed[begin:end].tobytes(), width) for kind, begin, end, width in shapes]
    return Structured(Cells(states, cell, int(first_cell[-1])), structures, circuit.example[nodes])


def _structure(gate: int, fixed: bytes, columns: int) -> Structure:
    """`fixed` has, for each row, the column that evidence leaves it, or -1."""
    rows = np.frombuffer(fixed, np.int64)
    return Assignments(rows, columns) if gate == Gate.CLASHES else _TREES[gate](len(rows))
