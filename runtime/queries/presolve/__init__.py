"""Presolve: variables that can be taken out of a problem before any method sees it, and put back into its answer.

A variable that is taken out keeps its number, and is left one state. So theta keeps its layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from fgc.base.arrays import Reals
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Engine, Result, Want
from fgc.runtime.queries.presolve.equalities import merged
from fgc.runtime.queries.presolve.leaves import pruned


class Reduction(Protocol):
    @property
    def problem(self) -> Problem: ...

    @property
    def count(self) -> int:
        """The count of the variables that it took out."""

    def restore(self, found: Result, want: Want, budget: Budget) -> Result:
        """The answer on the problem that it was made from."""


def reductions(problem: Problem, want: Want) -> list[Reduction]:
    """The reductions that apply, each to the problem that the last leaves. A graph as sparse as a forest needs none."""
    graph = problem.graph
    if len(graph.var) - graph.factors < max(int(np.count_nonzero(graph.card > 1)), 1):
        return []
    pinned = np.zeros(graph.variables, bool)  # those that something beside the graph reads
    pinned[problem.circuit.leaves.var if problem.circuit else []] = True
    pinned[want.statistic.variables if want.statistic else []] = True
    asked = pinned.copy()
    asked[[] if want.targets is None else want.targets] = True
    found: list[Reduction] = []
    if merger := merged(problem, pinned if want.goal == "marginals" else asked):
        asked[merger.root[asked[merger.gone]]] = True
        found.append(merger)
    sums_out = want.goal in ("log_z", "draws") or want.statistic is not None or want.targets is not None
    if sums_out and (leaves := pruned(found[-1].problem if found else problem, asked)):
        found.append(leaves)
    return found


class Presolved(Engine):
    """An engine for the last of some reductions' problems. It holds only for the theta that they were made from."""

    def __init__(self, steps: Sequence[Reduction], engine: Engine) -> None:
        self._steps, self._engine = steps, engine

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        smaller = self._steps[-1].problem
        start = None if want.start is None else want.start * (smaller.graph.card > 1)
        found = self._engine.solve(smaller.theta, replace(want, start=start), budget)
        for step in reversed(self._steps):
            found = step.restore(found, want, budget)
        return found
