"""Where mean field starts: from uniform distributions or, under hard constraints, from one allowed assignment."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from fgc.base.arrays import AnyIntegers, AnyReals, Integers, Integers32, Reals, offsets
from fgc.base.errors import ImpossibleError, LimitError
from fgc.base.team import Team
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.core.factors import constrained
from fgc.runtime.mcmc.starts import allowed_states
from fgc.runtime.variational.belief_propagation import BeliefPropagation

_GUIDING_ITERATIONS = 10


class Start:
    """`averaged` is the graph with only the factors that are not treated exactly."""

    def __init__(self, graph: Graph, averaged: Graph, memory: float) -> None:
        self._graph, self._averaged, self._memory = graph, averaged, memory
        self._zeros: Integers | None = None

    def prepare(self, q: AnyReals, theta: Reals, team: Team, states: AnyIntegers | None) -> bool:
        """Sets the distributions q, unless the last run's can be continued. If theta has no zero, it may be empty."""
        graph, zeros, last = self._graph, np.flatnonzero(theta == -np.inf), self._zeros
        self._zeros = zeros
        if states is None and last is not None and np.array_equal(zeros, last):
            return False
        if states is None and len(zeros) and constrained(self._averaged, theta):
            states = self._allowed(theta, team)
        if states is None and graph.variables and graph.card.min() == graph.card.max():
            q[: graph.card.sum()] = 1 / graph.card[0]
        elif states is None:
            uniform = np.repeat((1 / graph.card).astype(q.dtype), graph.card)
            q[: len(uniform)] = uniform
        else:
            q[:] = 0
            q[offsets(graph.card)[:-1] + states] = 1
        return True

    def _allowed(self, theta: Reals, team: Team) -> Integers32:
        """A likely assignment by belief propagation, repaired by search if need be. Failing that, a forbidden one."""
        graph, guide = self._graph, BeliefPropagation(self._graph, memory=self._memory)
        guide.run(theta, _GUIDING_ITERATIONS, 1e-3, team)
        states = guide.decode()
        with suppress(ImpossibleError, LimitError):
            [states], _ = allowed_states(Problem(graph, theta), states[None], 0, team, self._memory)
        return states
