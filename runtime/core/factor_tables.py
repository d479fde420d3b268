"""A graph's factors as tables of their own, the last slot changing fastest."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fgc.base import limits
from fgc.base.arrays import AnyIntegers, Flags, Integers, Reals, binned, distinct, offsets, owners, runs
from fgc.base.errors import LimitError
from fgc.compiler.graph import Graph, layout


def sizes(graph: Graph) -> Reals:
    """[factors]: the number of entries that each reads, as floats, which cannot overflow."""
    if not graph.factors:
        return np.zeros(0)
    product: Reals = np.multiply.reduceat(graph.card[graph.var].astype(np.float64), graph.start[:-1])
    return product


def forbidding(graph: Graph, theta: Reals) -> Flags:
    """[factors]: whether -inf lies between the first and the last entry that each reads."""
    reach = graph.stride * (graph.card[graph.var] - 1)
    low, high = (graph.base + np.add.reduceat(end(reach, 0), graph.start[:-1]) for end in (np.minimum, np.maximum))
    before = offsets(theta == -np.inf)
    found: Flags = before[high + 1] > before[low]
    return found


def entries(graph: Graph) -> tuple[Integers, Integers]:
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


def values(graph: Graph, theta: Reals) -> tuple[Integers, Reals]:
    """(start, scores): the table of f is `scores[start[f]:start[f + 1]]`."""
    start, address = entries(graph)
    return start, theta[address] * np.repeat(graph.scale, np.diff(start))


def own_factors(graph: Graph) -> Graph:
    """The graph with each variable's own scores as one more factor.

    It reads them twice, so it serves only to list tables.
    """
    count = graph.variables
    return graph.extended(np.arange(count + 1), np.arange(count), np.ones(count, np.int64), graph.first)


def blank(graph: Graph, start: Integers, var: AnyIntegers) -> tuple[Graph, Integers]:
    """(the graph with just those scopes for factors, where each one's table starts): dense tables, from address 0."""
    scopes = replace(graph, start=start, var=var.astype(np.int32), base=start[:-1])
    if (count := sizes(scopes).sum()) > limits.INSTANCES:
        raise LimitError(f"the tables would have {count:,.0f} entries, and the limit is {limits.INSTANCES:,}")
    stride, size = layout(graph.card, start, var)
    table = offsets(size)
    return replace(scopes, stride=stride, base=table[:-1], scale=np.ones(len(size))), table


def merged(graph: Graph, theta: Reals) -> tuple[Graph, Reals, Integers, Integers]:
    """The same scores with one table for each distinct scope: (graph, theta, address, target).

    Own scores keep their places. Entry `address[i]` of the old theta is a term of entry `target[i]` of the new one.
    """
    arity = np.diff(graph.start)
    by_variable = np.lexsort((graph.var, owners(graph.start)))
    graph = replace(graph, var=graph.var[by_variable], stride=graph.stride[by_variable])
    places = range(int(arity.max(initial=1)))
    first, scope = distinct([graph.var[graph.start[:-1] + np.minimum(place, arity - 1)] for place in places])
    kept = graph.with_factors(first)
    kept, table = blank(graph, kept.start, kept.var)
    start, address = entries(graph)
    table = table + len(theta)
    target = runs(table[scope], np.diff(start))
    total = binned(target, theta[address] * np.repeat(graph.scale, np.diff(start)), table[-1])
    total[: len(theta)] = theta
    return replace(kept, base=table[:-1]), total, address, target
