"""What exact inference would cost on a graph, and the plan for it, found before any table is allocated.

graph -> prune states -> components -> order -> contraction tree -> annealing -> places in memory
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fgc.base.arrays import Flags, Integers, Integers32, Reals
from fgc.base.errors import LimitError, amount
from fgc.compiler.analysis.arc_consistency import Domains, domains
from fgc.compiler.analysis.components import components
from fgc.compiler.analysis.linear_chains import Chains, chains
from fgc.compiler.analysis.schedule import MOST_ENTRIES, SECONDS_PER_PRODUCT, SECONDS_PER_STEP, Schedule
from fgc.compiler.analysis.tree_optimizer import annealed
from fgc.compiler.analysis.trees import bucket_tree, in_order_of_use, post_order
from fgc.compiler.analysis.treewidth import SECONDS_PER_ORDERED_ENTRY, Effort, best_order
from fgc.compiler.graph import Graph

DEFAULT_MEMORY = 4 << 30
_ORDER_SHARE, _TREE_SHARE = 0.01, 0.25  # of the time that inference would take, spent on finding a better plan
_ORDER_REACH = 30.0  # seconds; on a dearer plan, annealing gains far more than further restarts
_VARIABLE_SECONDS, _ENTRY_SECONDS = 1.5e-6, 2e-9  # the least that elimination takes for each; for a factor's entry
_WORTH_A_CHAIN, _WORTH_AN_ORDER = 5e-5, 1e-3  # its seconds, below which no function is compiled for chains; of order 2+


@dataclass(frozen=True, eq=False)
class Elimination:
    """A plan for any graph."""

    domains: Domains
    order: Integers  # the variable of each rank
    schedule: Schedule
    last: Flags | None


@dataclass(frozen=True, eq=False)
class Analysis:
    """Where an order was given up, `width` and `entries` tell how far it had come, and `bytes` is 0."""

    graph: Graph
    component: Integers32  # [variables]
    costs: Reals  # [components]: estimated seconds for all marginals on one core; inf if out of reach
    width: int
    entries: float  # of the tables of one pass
    bytes: float
    memory: float
    plan: Chains | Elimination | None

    @property
    def seconds(self) -> float:
        """The time of all marginals on one core. log Z or a MAP state alone takes about a third."""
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
            f"exact inference needs {amount(self.bytes)} of memory (width {self.width}), "
            f"and the limit is {amount(self.memory)}",
            hint="raise the `memory` option, or use an approximate `method`",
        )


def analyse(
    graph: Graph,
    theta: Reals | None = None,
    *,
    seconds: float = math.inf,
    memory: float = DEFAULT_MEMORY,
    last: Flags | None = None,
) -> Analysis:
    """Plans exact inference on a graph.

    With `theta`, the plan leaves out states that its zeros rule out, and holds only for scores with those zeros.
    `seconds` is the time that inference may take; it bounds the search for an order. `last` marks the variables that
    marginal MAP maximises over, which are eliminated after the others.
    """
    general = partial(eliminate, graph, theta, seconds=seconds, memory=memory, last=last)
    most = graph.variables * (_VARIABLE_SECONDS + _ENTRY_SECONDS * float(graph.card.max(initial=0)) ** 2)
    found = chains(graph) if last is None and most > _WORTH_A_CHAIN else None
    if found is None or found.entries > MOST_ENTRIES or found.bytes > memory:
        return general()
    sizes = np.multiply.reduceat(graph.card[graph.var], graph.start[:-1], dtype=float) if graph.factors else np.zeros(0)
    least = _VARIABLE_SECONDS * graph.variables + _ENTRY_SECONDS * sizes.sum()
    if found.order > 1 and least < _WORTH_AN_ORDER:
        return general()
    swept = Analysis(graph, found.chain, found.costs(), found.order, found.entries, found.bytes, memory, found)
    if swept.seconds < least:
        return swept
    ordered = general()
    return ordered if ordered.fits and ordered.seconds < swept.seconds else swept


def eliminate(
    graph: Graph,
    theta: Reals | None = None,
    *,
    seconds: float = math.inf,
    memory: float = DEFAULT_MEMORY,
    last: Flags | None = None,
) -> Analysis:
    """`analyse` by the general method, whatever the graph's shape."""
    kept = domains(graph, theta)
    only = np.where((kept.card == 1) & (graph.card > 1), kept.states[kept.begin], -1)
    shape = replace(graph.condition(only), card=kept.card).trimmed()
    component = components(shape)
    reach = min(seconds, MOST_ENTRIES * SECONDS_PER_PRODUCT)
    order = best_order(shape, component, last, Effort(_ORDER_SHARE, min(reach, _ORDER_REACH)))
    width, ranked = int(order.width.max(initial=0)), order.variables
    if len(ranked) < graph.variables:
        costs = order.entries * SECONDS_PER_ORDERED_ENTRY + np.bincount(component) * 3 * SECONDS_PER_STEP
        costs[order.entries > MOST_ENTRIES] = np.inf
        return Analysis(graph, component, costs, width, float(order.entries.sum()), 0.0, memory, None)

    tree, leaves, roots = bucket_tree(shape, ranked, component)
    steps, bounds = post_order(tree, roots)
    better = tree if last is not None else annealed(tree, steps, bounds, Effort(_TREE_SHARE, reach))
    if better is not tree:
        steps, bounds = post_order(better, roots)
    tree, leaves, old_rank = in_order_of_use(better, leaves, steps)
    ranked, steps = ranked[old_rank], np.arange(len(tree.size) - len(steps), len(tree.size))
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
