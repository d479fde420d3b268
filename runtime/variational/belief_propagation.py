"""Damped loopy belief propagation, sum-product and max-product. It is exact on trees, and an estimate elsewhere."""

from __future__ import annotations

import math

from fgc.base.arrays import Array
from fgc.base.team import Team
from fgc.compiler.graph import Graph
from fgc.runtime.variational.factor_messages import FactorMessages, factor_seconds
from fgc.runtime.variational.factors import add_own, plain
from fgc.runtime.variational.schedule import Progress, iterate

DAMPING = 0.3


def seconds_per_iteration(graph: Graph) -> float:
    return 2e-5 + float(factor_seconds(graph).sum())


class BeliefPropagation:
    """Each `run` continues from the last one's messages, whatever its theta; the other methods read its result.

    A message keeps the share `damping` of its old value. With `maximum`, sums become maxima, for `decode`.
    """

    def __init__(self, graph: Graph, maximum: bool = False, damping: float = DAMPING, memory: float = math.inf) -> None:
        self.graph, self.damping = graph, damping
        self._messages = FactorMessages(graph, maximum, memory)
        self._steps = 0

    def run(self, theta: Array, iterations: int, tol: float, team: Team) -> Progress:
        self._messages.load(plain(theta))

        def step() -> float:
            self._steps += 1  # the first two, one in each direction, have nothing worth keeping
            return self._messages.step(self.damping if self._steps > 2 else 0.0, team)

        return iterate(step, iterations, tol, team)

    def marginals(self) -> Array:
        """Zeros for a variable whose every state is ruled out."""
        return self._messages.marginals()

    def log_z(self) -> Array:
        """[examples]: the Bethe estimate, which is no bound. It is -inf only where no assignment is allowed."""
        return self._messages.log_z()

    def add_mu(self, mu: Array, weights: Array) -> None:
        """Adds the beliefs, which at a fixed point are the gradient of `weights @ log_z()`."""
        add_own(self.graph, mu, self.marginals(), weights)
        self._messages.add_tables(mu, plain(weights))

    def decode(self) -> Array:
        """One variable after another, each given those before it. That avoids zeros where it can, and breaks ties."""
        return self._messages.decode()
