"""The tree of mini-buckets (Dechter and Rish): bucket elimination in which no table passes a limit.

A variable's bucket holds the factors and messages of which it is the first to be eliminated. Where their product
would be too large they are split into mini-buckets, each of which eliminates its own copy of the variable.

Here a variable is known by its rank in the order, and every scope is sorted by rank. A table's first variable changes
slowest, so a mini-bucket's table is one row, laid out as its message, for each state of the variable.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fgc.base.arrays import Integers, Reals, offsets, owners
from fgc.base.jit import inline, kernel
from fgc.compiler.graph import Graph
from fgc.runtime.core import factor_tables

_PATIENCE = 64  # functions that a mini-bucket turns down before it is closed, which keeps a hub's bucket linear


@dataclass(frozen=True, eq=False)
class BucketPartition:
    """Functions are numbered: the graph's factors, the variables' own scores, and each mini-bucket's message."""

    graph: Graph  # with its variables' own scores as factors
    order: Integers  # [variables]: the variable of each rank
    rank: Integers  # [variables]
    bucket: Integers  # [variables + 1]: the mini-buckets of rank v are bucket[v]..bucket[v + 1] - 1
    start: Integers  # [mini-buckets + 1]
    scope: Integers  # ranks
    home: Integers  # [functions]: the mini-bucket that each is in; -1 for a message over no variable

    @cached_property
    def card(self) -> Integers:
        """The variables' numbers of states, by rank."""
        return self.graph.card[self.order].astype(np.int64)

    @cached_property
    def sizes(self) -> Integers:
        """[mini-buckets]: the entries of each table."""
        return np.multiply.reduceat(self.card[self.scope], self.start[:-1]) if len(self.scope) else self.scope

    @property
    def exact(self) -> bool:
        return len(self.sizes) == len(self.order)

    @property
    def width(self) -> int:
        return int(np.diff(self.start).max(initial=1)) - 1


def partition(graph: Graph, order: Integers, limit: float) -> BucketPartition:
    """No table has more than `limit` entries, unless one factor does."""
    graph, order = factor_tables.own_factors(graph), order.astype(np.int64)
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    ranks, slots = rank[graph.var], len(graph.var)
    ranks = ranks[np.lexsort((ranks, owners(graph.start)))]
    card, bucket = graph.card[order].astype(np.float64), np.zeros(len(order) + 1, np.int64)
    functions = graph.factors + slots  # a mini-bucket stems from at least one slot of its variable
    low, high, home, links = np.zeros((4, functions), np.int64)
    low[: graph.factors], high[: graph.factors] = graph.start[:-1], graph.start[1:]
    room = 4 * slots
    while True:
        pool = np.concatenate([ranks, np.empty(room, np.int64)])
        heads, seen = np.full((2, len(order)), -1)
        if _split(card, float(limit), graph.factors, pool, low, high, home, bucket, heads, links, seen):
            break
        room *= 4
    count = int(bucket[-1])
    messages = slice(graph.factors, graph.factors + count)
    start = offsets(high[messages] - low[messages] + 1)
    return BucketPartition(
        graph, order, rank, bucket, start, pool[slots : slots + start[-1]].copy(), home[: messages.stop]
    )


@inline
def _file(function: int, pool: Integers, low: Integers, high: Integers, heads: Integers, links: Integers) -> None:
    """Into the list of its first variable, ahead of those with no more variables."""
    variable, arity = pool[low[function]], high[function] - low[function]
    before, after = -1, heads[variable]
    for _ in range(_PATIENCE):
        if after < 0 or high[after] - low[after] <= arity:
            break
        before, after = after, links[after]
    links[function] = after
    if before < 0:
        heads[variable] = function
    else:
        links[before] = function


@kernel
def _split(
    card: Reals,
    limit: float,
    factors: int,
    pool: Integers,
    low: Integers,
    high: Integers,
    home: Integers,
    bucket: Integers,
    heads: Integers,
    links: Integers,
    seen: Integers,
) -> bool:
    """First fit, widest function first. Function j is over `pool[low[j]:high[j]]`. False if the pool ran out."""
    for factor in range(factors):
        _file(factor, pool, low, high, heads, links)
    count, end = 0, high[factors - 1] if factors else 0
    for variable in range(len(card)):
        while heads[variable] >= 0:
            begin, size, refused = end, 1.0, 0
            before, function = -1, heads[variable]
            while function >= 0 and refused < _PATIENCE:
                grown = size
                for slot in range(low[function], high[function]):
                    grown *= 1.0 if seen[pool[slot]] == count else card[pool[slot]]
                if end > begin and grown > max(limit, size):
                    before, refused = function, refused + 1
                else:
                    if end + high[function] - low[function] > len(pool):
                        return False
                    for slot in range(low[function], high[function]):
                        if seen[pool[slot]] != count:
                            seen[pool[slot]], at = count, end
                            while at > begin and pool[at - 1] > pool[slot]:
                                pool[at] = pool[at - 1]
                                at -= 1
                            pool[at] = pool[slot]
                            end += 1
                    size, home[function] = grown, count
                    if before < 0:
                        heads[variable] = links[function]
                    else:
                        links[before] = links[function]
                function = links[function]
            message = factors + count
            low[message], high[message], home[message] = begin + 1, end, -1
            if end > begin + 1:
                _file(message, pool, low, high, heads, links)
            count += 1
        bucket[variable + 1] = count
    return True
