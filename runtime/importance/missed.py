"""A search for mass that an importance sampler never reached, which its weights cannot show.

Under hard constraints, a proposal may lead away from a whole region. So the labels that the sampler never drew are
fixed one at a time, and a short run with a proposal of its own weighs the states that have that label.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from fgc.base.arrays import Reals, offsets
from fgc.base.errors import ImpossibleError, LimitError
from fgc.compiler.analysis.arc_consistency import possible_states
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget

_PROBE_SHARE, _MOST_PROBES = 0.05, 64


def missed_log_z(
    problem: Problem, beliefs: Reals, log_z: Callable[[Problem], float], enough: float, budget: Budget
) -> float:
    """The log of some of the mass that `beliefs` [sum of card] leave out. It stops once that is above `enough`."""
    graph, seconds, best = problem.graph, _PROBE_SHARE * budget.left, -math.inf
    begin, random = offsets(graph.card), np.random.default_rng(budget.options.seed)
    unseen = np.flatnonzero((beliefs == 0) & possible_states(graph, problem.theta))
    for cell in random.permutation(unseen)[:_MOST_PROBES]:
        if best > enough or budget.left <= 0 or budget.team.late():
            break
        evidence, v = np.full(graph.variables, -1), np.searchsorted(begin, cell, "right") - 1
        evidence[v] = cell - begin[v]
        with suppress(LimitError, ImpossibleError), budget.at_most(seconds):
            best = max(best, log_z(problem.condition(evidence)))
    return best
