"""Dynamic programs, which are built once for a structure and then run on any number of thetas."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import numpy as np

from fgc.base.arrays import Integers32, Reals, runs
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import Analysis
from fgc.compiler.analysis.linear_chains import Chains
from fgc.compiler.graph import Graph
from fgc.runtime.exact.elimination import VariableElimination

if TYPE_CHECKING:
    from fgc.runtime.exact.linear_chain import LinearChains


class DynamicProgram(Protocol):
    """Every result has an entry for each example; an impossible example has -inf, and its states mean nothing."""

    graph: Graph

    def log_z(self, theta: Reals, team: Team) -> Reals: ...

    def gradient(self, theta: Reals, mu: Reals, weights: Reals, team: Team, tables: bool = True) -> Reals:
        """Adds `weights[example]` times the beliefs to mu, and returns log Z. Without `tables`, only the variables'."""

    def map(self, theta: Reals, team: Team) -> tuple[Integers32, Reals]:
        """(int32 [variables], scores)."""

    def sample(self, theta: Reals, count: int, seed: int, team: Team) -> tuple[Integers32, Reals]:
        """(int32 [count, variables], log Z): independent draws."""

    def max_marginals(self, theta: Reals, team: Team) -> Reals:
        """Each example's best score with each state of each variable, laid out like theta."""


class Exact:
    """The `DynamicProgram` of a graph's analysis. After one with `last`, `map` is marginal MAP, and gives others -1."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.graph = analysis, analysis.graph
        self._method: LinearChains | VariableElimination
        if isinstance(analysis.plan, Chains):
            from fgc.runtime.exact import linear_chain  # late, since it brings in the whole compiler

            self._method = linear_chain.LinearChains(analysis.plan)
        else:
            self._method = VariableElimination(analysis)

    def log_z(self, theta: Reals, team: Team) -> Reals:
        return self._method.log_z(theta, team)

    def gradient(self, theta: Reals, mu: Reals, weights: Reals, team: Team, tables: bool = True) -> Reals:
        return self._method.gradient(theta, mu, np.ascontiguousarray(weights, np.float64), team, tables)

    def map(self, theta: Reals, team: Team) -> tuple[Integers32, Reals]:
        return self._method.map(theta, team)

    def sample(self, theta: Reals, count: int, seed: int, team: Team) -> tuple[Integers32, Reals]:
        return self._method.sample(theta, count, seed, team)

    def max_marginals(self, theta: Reals, team: Team) -> Reals:
        result, best = self._method.max_marginals(theta, team)
        result[runs(self.graph.first, self.graph.card)] += np.repeat(best[self.graph.example], self.graph.card)
        return result
