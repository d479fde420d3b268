"""Damped loopy belief propagation, sum-product and max-product. It is exact on trees, and an estimate elsewhere."""

from __future__ import annotations

import math

import numpy as np

from fgc.base.arrays import Integers32, Reals
from fgc.base.team import Team
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import add_own, constrained, contiguous
from fgc.runtime.variational.bands import share_read
from fgc.runtime.variational.factor_messages import FactorMessages, factor_seconds
from fgc.runtime.variational.pair_beliefs import PairBeliefs
from fgc.runtime.variational.pair_messages import PairMessages, seems_moderate, variable_seconds
from fgc.runtime.variational.schedule import Progress, iterate

DAMPING = 0.3
_HEAVY_DAMPING = 0.7
_SWING = 2.0  # a change this large is a confident message collapsing, which left alone swings ever wider
_MANY_LABELS = 32  # from which the form of the tables decides the cost
_SETTLING = 10  # iterations in which new scores may cause that


def seconds_per_iteration(graph: Graph, theta: Reals | None = None) -> float:
    """The estimated time of one iteration.

    Without theta, pair factors are taken to be free of zeros and of moderate strength.
    """
    in_lanes = _pairwise(graph) and (theta is None or not constrained(graph, theta))
    share = 1.0
    if in_lanes and theta is not None and graph.card.max() >= _MANY_LABELS:
        in_lanes, share = seems_moderate(graph, theta), share_read(graph, theta, maximise=False)
    return 2e-5 + float((variable_seconds(graph, share) if in_lanes else factor_seconds(graph)).sum())


def _pairwise(graph: Graph) -> bool:
    return bool(np.diff(graph.start).max(initial=0) == 2)


class BeliefPropagation:
    """Each `run` continues from the last one's messages, whatever its theta; the other methods read its result.

    A message keeps the share `damping` of its old value, and more once messages swing. With `maximum`, sums become
    maxima, for `decode`.
    """

    def __init__(self, graph: Graph, maximum: bool = False, damping: float = DAMPING, memory: float = math.inf) -> None:
        self.graph, self.damping, self._maximum, self._memory = graph, damping, maximum, memory
        self._messages: PairMessages | FactorMessages
        self._messages = (PairMessages if _pairwise(graph) else FactorMessages)(graph, maximum, memory)
        self._steps = 0

    def run(self, theta: Reals, iterations: int, tol: float, team: Team) -> Progress:
        theta = contiguous(theta)
        if isinstance(self._messages, PairMessages) and not self._messages.load(theta, tol):
            self._messages, self._steps = FactorMessages(self.graph, self._maximum, self._memory), 0
        if isinstance(self._messages, FactorMessages):
            self._messages.load(theta)

        began = self._steps

        def step() -> float:
            self._steps += 1  # the first two, one in each direction, have nothing worth keeping
            change = self._messages.step(self.damping if self._steps > 2 else 0.0, team)
            if change > _SWING and self._steps > began + _SETTLING:
                self.damping = max(self.damping, _HEAVY_DAMPING)
            return change

        return iterate(step, iterations, tol, team)

    def marginals(self) -> Reals:
        """Zeros for a variable whose every state is ruled out."""
        return self._beliefs().marginals()

    def log_z(self) -> Reals:
        """[examples]: the Bethe estimate, which is no bound. It is -inf only where no assignment is allowed."""
        return self._beliefs().log_z()

    def add_mu(self, mu: Reals, weights: Reals) -> None:
        """Adds the beliefs, which at a fixed point are the gradient of `weights @ log_z()`."""
        beliefs = self._beliefs()
        add_own(self.graph, mu, beliefs.marginals(), weights)
        beliefs.add_tables(mu, contiguous(weights))

    def decode(self) -> Integers32:
        """One variable after another, each given those before it. That avoids zeros where it can, and breaks ties."""
        return self._beliefs().decode()

    def _beliefs(self) -> PairBeliefs | FactorMessages:
        return self._messages.beliefs() if isinstance(self._messages, PairMessages) else self._messages
