"""What marginals and log Z both do about a narrow mode, which all the runs of a sampler may miss while they agree.

A factor such as a noisy parity check says nothing of any one or two of its variables. So a state that suits many of
them has no slope around it for a chain or mean field to follow, and may yet hold nearly all the mass. Where a model has
room for such a state, the search for a MAP state looks for it, and an answer is in doubt if that search's is.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers
from fgc.base.errors import LimitError
from fgc.compiler.problem import Problem
from fgc.runtime.core import factor_tables
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Result
from fgc.runtime.core.report import Report

_SEARCH_SHARE = 0.3  # of the time
_SAMPLE, _MOST_ENTRIES = 200, 2**14  # the factors that stand for all, and the size of one
_HIDDEN = "its factors leave room for a narrow mode that no sampler would meet, and no search could rule one out"

MapSearch = Callable[[Problem, Budget], Result]  # the planner's


class Searched(NamedTuple):
    states: AnyIntegers  # [0 or 1, variables]: the best that was found
    doubt: str | None = None

    def judged(self, report: Report) -> Report:
        return report if report.exact else report.doubting(report.doubt or self.doubt)


def search(problem: Problem, budget: Budget, best_state: MapSearch) -> Searched:
    """Looks for a hidden mode, if the problem has room for one and the planner has chosen the method."""
    none = np.zeros((0, problem.graph.variables), np.int32)
    if budget.options.method != "auto" or not _has_room(problem):
        return Searched(none)
    counts = dict.fromkeys(("chains", "sweeps", "iterations", "tol", "client"))
    with budget.share(_SEARCH_SHARE), budget.using(**counts, device="cpu"), suppress(LimitError):
        best = best_state(problem, budget)
        return Searched(best.states[None], None if best.report.converged else _HIDDEN)
    return Searched(none, _HIDDEN)


def _has_room(problem: Problem) -> bool:
    """Whether the factors that are like parity checks can gain more than the entropy of their variables.

    Such a factor has most of its variance in Fourier terms over three variables or more.
    """
    graph = problem.graph
    wide = np.flatnonzero((np.diff(graph.start) > 2) & (factor_tables.sizes(graph) <= _MOST_ENTRIES))
    if not len(wide):
        return False
    sample = graph.with_factors(np.random.default_rng(0).permutation(wide)[:_SAMPLE])
    start, values = factor_tables.values(sample, problem.theta)
    degree, gain = graph.with_factors(wide).degree, 0.0
    entropy = 0.0  # each variable's is divided among its wide factors
    for f in range(sample.factors):
        scope, table = sample.var[sample.start[f] : sample.start[f + 1]], values[start[f] : start[f + 1]]
        if table.min() > -np.inf and (spread := np.ptp(table)):
            power = abs(np.fft.fftn(((table - table.mean()) / spread).reshape(graph.card[scope]))) ** 2
            if power[np.count_nonzero(np.indices(power.shape), axis=0) > 2].sum() > power.sum() / 2:
                gain += table.max() - table.mean()
                entropy += (np.log(graph.card[scope]) / degree[scope]).sum()
    return gain > entropy
