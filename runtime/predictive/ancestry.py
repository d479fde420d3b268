"""Orders of the entries of a directed model in which parents come before their children."""

from __future__ import annotations

import networkx as nx
import numpy as np

from fgc.base.arrays import Integers, offsets
from fgc.base.jit import kernel
from fgc.compiler.grounding.families import names_read
from fgc.compiler.ir.program import Program

UNREACHED = -1


def family_graph(program: Program) -> nx.DiGraph[str]:
    """The random variables, with an arc to each from those that its `~` reads."""
    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(program.random_variables)
    for each in program.conditionals:
        parents = names_read(program.schema, *each.arguments, *each.steps)
        graph.add_edges_from((name, each.child.name) for name in program.random_variables if name in parents)
    return graph


def ancestral_order(arcs: Integers, count: int, roots: Integers) -> tuple[Integers, Integers]:
    """Takes the roots in turn, each after those of its ancestors that are not yet taken. The arcs have no cycle.

    Returns (each entry's place in that order, the length of its longest line of ancestors); UNREACHED for the rest.
    """
    parents = arcs[0][np.argsort(arcs[1], kind="stable")].astype(np.int64)
    start = offsets(np.bincount(arcs[1], minlength=count))
    rank, depth = np.full(count, UNREACHED), np.full(count, UNREACHED)
    _search(start, parents, roots.astype(np.int64), rank, depth, start[:-1].copy(), np.empty(count, np.int64))
    return rank, depth


@kernel
def _search(
    start: Integers,
    parents: Integers,
    roots: Integers,
    rank: Integers,
    depth: Integers,
    cursor: Integers,
    path: Integers,
) -> None:
    """Depth first. An entry has a depth from its first visit, and a rank once all its parents have."""
    taken = 0
    for root in roots:
        length = 0
        if depth[root] == UNREACHED:
            path[0], depth[root], length = root, 0, 1
        while length:
            entry = path[length - 1]
            if cursor[entry] == start[entry + 1]:
                rank[entry], taken, length = taken, taken + 1, length - 1
                continue
            parent = parents[cursor[entry]]
            if depth[parent] == UNREACHED:
                path[length], depth[parent], length = parent, 0, length + 1
            else:
                depth[entry] = max(depth[entry], depth[parent] + 1)
                cursor[entry] += 1
