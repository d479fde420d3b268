"""What exact inference would cost on a graph, and the plan for it, found before any table is allocated.

graph -> prune states -> components -> order -> contraction tree -> places in memory
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from fgc.base.arrays import Array, offsets, owners
from fgc.base.errors import LimitError
from fgc.compiler.analysis import ordering
from fgc.compiler.analysis.chains import Chains, chains
from fgc.compiler.analysis.components import Incidence, Scopes, components
from fgc.compiler.analysis.pruning import Domains, domains
from fgc.compiler.analysis.schedule import MOST_ENTRIES, SECONDS_PER_STEP, Schedule
from fgc.compiler.analysis.trees import bucket_tree, post_order
from fgc.compiler.graph import Graph

DEFAULT_MEMORY = 4 << 30
_SECONDS_PER_ENTRY = 2e-9  # of an order's tables, before the tree tells more
_SEARCH_SHARE = 0.1  # of the time that inference would take, spent on looking for a better order


@dataclass(frozen=True, eq=False)
class Elimination:
    """A plan for any graph."""

    domains: Domains
    order: Array  # the variable of each rank
    schedule: Schedule
    last: Array | None


@dataclass(frozen=True, eq=False)
class Analysis:
    """Where an order was given up, `width`, `entries` and `bytes` are lower bounds on what that order needs."""

    graph: Graph
    component: Array  # int32 [variables]
    costs: Array  # float64 [components]: estimated seconds for all marginals on one core; inf if out of reach
    width: int
    entries: float  # of the tables of one pass
    bytes: float
    memory: float
    plan: Chains | Elimination | None

    @property
    def seconds(self) -> float:
        """For all marginals on one core. log Z or a MAP state alone takes about a third."""
        return float(self.costs.sum())

    @property
    def fits(self) -> bool:
        return self.plan is not None

    def refusal(self) -> LimitError:
        if self.entries > MOST_ENTRIES:
            return LimitError(
                f"exact inference needs at least {self.entries:.1e} table entries of work (width {self.width} or "
                f"more), and the limit is {MOST_ENTRIES:.0e}",
                hint='use an approximate `method`, or "auto" to have one chosen',
            )
        return LimitError(
            f"exact inference needs {_amount(self.bytes)} of memory (width {self.width}), "
            f"and the limit is {_amount(self.memory)}",
            hint="raise the `memory` option, or use an approximate `method`",
        )


def _amount(count: float) -> str:
    power = min(int(math.log(max(count, 1), 1024)), 4)
    return f"{count / 1024**power:.4g} {('bytes', 'KB', 'MB', 'GB', 'TB')[power]}"


def analyse(
    graph: Graph,
    theta: Array | None = None,
    *,
    seconds: float = math.inf,
    memory: float = DEFAULT_MEMORY,
    last: Array | None = None,
) -> Analysis:
    """With `theta`, the plan leaves out states that its zeros rule out, and holds only for scores with those zeros.

    `seconds` is the time that inference may take; it bounds the search for an order. `last` marks the variables that
    marginal MAP maximises over, which are eliminated after the others.
    """
    found = chains(graph) if last is None else None
    if found is not None:
        needed = 16.0 * found.history().max(initial=0) + 64.0 * found.states**2
        links = graph.variables - len(found.lengths)
        entries = float(links * found.states**2 + len(found.members) * found.states + len(found.lengths))
        if needed <= memory and entries <= MOST_ENTRIES:
            return Analysis(graph, owners(found.bounds), found.costs(), min(links, 1), entries, needed, memory, found)
    return eliminate(graph, theta, seconds=seconds, memory=memory, last=last)


def eliminate(
    graph: Graph,
    theta: Array | None = None,
    *,
    seconds: float = math.inf,
    memory: float = DEFAULT_MEMORY,
    last: Array | None = None,
) -> Analysis:
    """`analyse` by the general method, whatever the graph's shape."""
    kept = domains(graph, theta)
    only = np.where((kept.card == 1) & (graph.card > 1), kept.states[kept.begin], -1)
    shape = replace(graph.condition(only), card=kept.card).trimmed()
    component = components(shape)
    most_entries = min(MOST_ENTRIES, seconds / _SECONDS_PER_ENTRY)
    order = _order(Scopes(shape.card, shape.start, shape.var), component, last, most_entries)
    width, entries = int(order.width.max(initial=0)), float(order.entries.sum())
    if order.entries.max(initial=0) > MOST_ENTRIES:
        costs = order.entries * _SECONDS_PER_ENTRY + np.bincount(component) * 3 * SECONDS_PER_STEP
        costs[order.entries > MOST_ENTRIES] = np.inf
        return Analysis(graph, component, costs, width, entries, 8 * entries, memory, None)

    ranked = order.variables
    tree, leaves = bucket_tree(shape, ranked)
    made = np.flatnonzero(tree.start[1:] == tree.start[:-1])[1:]  # the tables over no variable, but for the unit
    final = ranked[tree.scope[tree.start[tree.operands[made].min(1)]]]
    steps, bounds = post_order(tree, made[np.argsort(component[final])])
    free = np.ones(len(ranked), np.bool_) if last is None else last[ranked]
    schedule = Schedule(tree, leaves, steps, bounds, kept.begin[ranked], free, memory)
    entries = sum(map(schedule.entries, schedule.parts))
    needed = max((part.bytes for part in schedule.parts), default=0.0)
    for part in schedule.parts:
        if part.bytes > memory or schedule.entries(part) > MOST_ENTRIES:
            schedule.costs[part.components] = np.inf
    fits = needed <= memory and entries <= MOST_ENTRIES
    plan = Elimination(kept, ranked, schedule, last) if fits else None
    return Analysis(graph, component, schedule.costs, width, entries, needed, memory, plan)


def _order(scopes: Scopes, component: Array, last: Array | None, most_entries: float) -> ordering.Order:
    """One greedy pass over everything that is not plainly hopeless, then a search in each component that is worth it."""
    sizes = np.bincount(component)
    incidence = Incidence(scopes)
    hopeless = {}
    large = np.flatnonzero(sizes >= 512)
    for c, centre in zip(large, np.searchsorted(np.maximum.accumulate(component), large), strict=True):
        if failed := ordering.probe(incidence, centre, sizes[c]):
            hopeless[c] = failed
    if hopeless:
        rest = np.flatnonzero(~np.isin(component, list(hopeless)))
        found = ordering.greedy(incidence.induced(rest), component[rest], None if last is None else last[rest])
        missing = (0, len(sizes) - len(found.width))
        order = ordering.Order(rest[found.variables], np.pad(found.entries, missing), np.pad(found.width, missing), 0)
    else:
        order = ordering.greedy(scopes, component, last)
    share = _SEARCH_SHARE * _SECONDS_PER_ENTRY
    worth = np.flatnonzero(order.entries * share > 3e-4 + 2e-6 * sizes)
    for c, failed in hopeless.items():
        order.entries[c], order.width[c] = failed.entries[0], failed.width[0]
    if not len(worth):
        return order
    members, begin = np.argsort(component, kind="stable"), offsets(sizes)
    ordered = order.variables[np.argsort(component[order.variables], kind="stable")]
    pieces = np.split(ordered, np.searchsorted(component[ordered], np.stack([worth, worth + 1], 1).ravel()))
    for i, c in enumerate(worth):
        own, numbers = members[begin[c] : begin[c + 1]], slice(c, c + 1)
        each = order.seconds * len(own) / len(component)
        best = ordering.Order(
            np.searchsorted(own, pieces[2 * i + 1]), order.entries[numbers], order.width[numbers], each
        )
        best = ordering.search(incidence.induced(own), None if last is None else last[own], best, most_entries, share)
        pieces[2 * i + 1], order.entries[c], order.width[c] = own[best.variables], best.entries[0], best.width[0]
    return order._replace(variables=np.concatenate(pieces))
