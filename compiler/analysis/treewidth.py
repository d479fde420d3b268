"""The search for an order: cheap proof that there is no hope, one greedy pass, and more passes where they may pay."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Integers, Integers32, offsets
from fgc.compiler.analysis.components import Neighbourhoods
from fgc.compiler.analysis.ordering import HOPELESS_BITS, Order, greedy, sweep
from fgc.compiler.graph import Graph

SECONDS_PER_ORDERED_ENTRY = 3e-9  # for all marginals, before a tree tells more
_FIRST_BALL = 128


class Effort(NamedTuple):
    """How long to look for a better plan. Times are estimates from counts of work, so the outcome never varies."""

    share: float  # of the time that the best plan so far would take
    reach: float  # seconds; a plan that takes longer is of no use

    def allowed(self, seconds: float) -> float:
        """A plan out of reach gets a share of a few seconds, and less the farther out it is."""
        if seconds <= self.reach:
            return self.share * seconds
        return float(self.share * min(self.reach, 8.0) * (self.reach / seconds) ** (1 / 8))


def best_order(graph: Graph, component: Integers32, last: Flags | None, effort: Effort) -> Order:
    sizes, around = np.bincount(component), Neighbourhoods(graph)
    entries, width = np.zeros(len(sizes)), np.zeros(len(sizes), np.int64)
    large = np.flatnonzero(sizes >= 4 * _FIRST_BALL)
    for c, centre in zip(large, np.searchsorted(np.maximum.accumulate(component), large), strict=True):
        entries[c], width[c] = _probe(around, centre, sizes[c])
    hopeful = entries == 0
    rest = np.flatnonzero(hopeful[component])
    order = greedy(graph if hopeful.all() else around.induced(rest), component[rest], _at(last, rest))
    entries[: len(order.entries)] += order.entries
    width[: len(order.width)] += order.width
    worth = np.flatnonzero(hopeful & (width < sizes - 1) & (entries * SECONDS_PER_ORDERED_ENTRY > 1e-3 + 1e-6 * sizes))
    if not len(worth):  # in a clique, every order is as good
        return Order(rest[order.variables], entries, width, order.seconds)

    position = np.full(len(component), -1)
    position[rest[order.variables]] = np.arange(len(order.variables))
    members, begin = np.argsort(component, kind="stable"), offsets(sizes)
    for c in worth:
        own = members[begin[c] : begin[c + 1]]
        first = Order(np.argsort(position[own]), entries[[c]], width[[c]], order.seconds * sizes[c] / len(rest))
        best = _restart(around.induced(own), _at(last, own), first, effort._replace(reach=effort.reach / len(worth)))
        if best is not first:
            position[own[best.variables]] = np.arange(len(own))
            entries[c], width[c] = best.entries[0], best.width[0]
    variables = np.argsort(position, kind="stable")
    return Order(variables[position[variables] >= 0], entries, width, order.seconds)


def _at(mask: Flags | None, variables: Integers) -> Flags | None:
    return None if mask is None else mask[variables]


def _probe(around: Neighbourhoods, centre: int, count: int) -> tuple[float, int]:
    """The entries and width at which the order of some small part of a component is given up, or zeros."""
    size = _FIRST_BALL
    while 4 * size <= count:
        order = greedy(around.induced(around.ball(centre, size)))
        if len(order.variables) < size:
            return order.entries[0], order.width[0]
        size *= 8
    return 0.0, 0


def _restart(graph: Graph, last: Flags | None, best: Order, effort: Effort) -> Order:
    """The best order for one component, among `best`, sweeps and randomised min-fill."""
    rng, count = np.random.default_rng(0), graph.variables
    weights = (graph.card, np.ones(count), 1 + np.log2(graph.card).round())
    spent, attempt = 0.0, 0
    while not attempt or spent + best.seconds < effort.allowed(best.entries[0] * SECONDS_PER_ORDERED_ENTRY):
        limit = min(2 * best.entries[0], 2**HOPELESS_BITS)
        if attempt % 16 == 0:
            order = sweep(graph, last, limit=limit, begin=int(rng.integers(count)) if attempt else 0)
        else:
            noise = 1 + rng.random(count) * rng.choice([0.01, 0.3, 1.0])
            order = greedy(graph, None, last, limit=limit, weight=weights[attempt % 3], noise=noise)
        if len(order.variables) == count:
            narrower = min(best.width[0] - order.width[0], 3)  # is worth a few more entries, for the cache's sake
            best = order if order.entries[0] < best.entries[0] * 1.25**narrower else best
        spent, attempt = spent + order.seconds, attempt + 1
    return best
