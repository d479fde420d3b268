"""The Swendsen-Wang kernel: a cluster move before each sweep of single-variable Gibbs, which moves what is pinned."""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import Flags
from fgc.compiler.analysis.edges import POTTS, Edges
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.core.factors import constrained
from fgc.runtime.mcmc import cluster_sweep
from fgc.runtime.mcmc.gibbs import Gibbs

_BONDING = 0.8  # the least share of the factors over several variables that must be able to become bonds


def cluster_seconds(graph: Graph) -> float:
    """The cost model of one group's cluster move, in which a variable has a few bonds however many its edges."""
    each = 3.0 * graph.variables + 3.5 * graph.card.sum() + min(graph.factors, 3 * graph.variables)
    return 1e-9 * float(200 + 5 * graph.factors + Gibbs.lanes * each)


def suits(problem: Problem) -> bool:
    """Whether most factors are attractive Potts terms, or repulsive Ising terms, and none is a hard constraint.

    Terms of both signs frustrate each other, and then one cluster holds nearly all variables.
    """
    graph = problem.graph
    if problem.circuit is not None or constrained(graph, problem.theta):
        return False
    kind, weight, _, _ = Edges(graph).split(problem.theta)
    two_states: Flags = graph.card[graph.var[graph.start[:-1]]] == 2
    bonding = max(np.count_nonzero(weight > 0), np.count_nonzero(two_states & (weight < 0)))
    return bool(bonding > _BONDING * np.count_nonzero((kind > POTTS) | (weight != 0)))


class SwendsenWang(Gibbs):
    def _renew(self) -> None:
        super()._renew()
        graph, moves = self.graph, self.moves
        self.seconds += cluster_seconds(graph)
        self.moves = moves._replace(pinned=cluster_sweep.pinned(moves.scores), seconds=self.seconds)
        self.group_bytes += 10 * graph.factors + 12 * graph.variables + 8 * int(graph.card.sum())
