"""A graph's factors as tables of their own, the last slot changing fastest."""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import Array, offsets, owners
from fgc.compiler.graph import Graph


def sizes(graph: Graph) -> Array:
    """[factors]: the number of entries that each reads, as floats, which cannot overflow."""
    if not graph.factors:
        return np.zeros(0)
    product: Array = np.multiply.reduceat(graph.card[graph.var].astype(np.float64), graph.start[:-1])
    return product


def entries(graph: Graph) -> tuple[Array, Array]:
    """(start, address): the table of f is `scale[f] * theta[address[start[f]:start[f + 1]]]`."""
    start = offsets(sizes(graph).astype(np.int64))
    factor = owners(start)
    address = graph.base[factor]
    entry = np.arange(len(factor))
    rest, slot = entry - start[factor], graph.start[1:][factor] - 1
    while len(entry):
        rest, state = np.divmod(rest, graph.card[graph.var[slot]])
        address[entry] += state * graph.stride[slot]
        more = rest > 0
        entry, rest, slot = entry[more], rest[more], slot[more] - 1
    return start, address


def values(graph: Graph, theta: Array) -> tuple[Array, Array]:
    """(start, scores): the table of f is `scores[start[f]:start[f + 1]]`."""
    start, address = entries(graph)
    return start, theta[address] * np.repeat(graph.scale, np.diff(start))


def own_factors(graph: Graph) -> Graph:
    """With each variable's own scores as one more factor. It reads them twice, so it serves only to list tables."""
    count = graph.variables
    return graph.extended(np.arange(count + 1), np.arange(count), np.ones(count, np.int64), graph.first)
