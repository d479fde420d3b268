"""What an engine is given: a score for each assignment of a graph's variables."""

from __future__ import annotations

from dataclasses import dataclass

from fgc.base.arrays import Array
from fgc.compiler.circuit import Circuit
from fgc.compiler.graph import Graph


@dataclass(frozen=True, eq=False)
class Problem:
    """The graph's score plus the circuit's. Engines never write to `theta`."""

    graph: Graph
    theta: Array
    circuit: Circuit | None = None

    def condition(self, states: Array) -> Problem:
        """With each variable whose state is not negative left only that state, as in `Graph.condition`."""
        return Problem(self.graph.condition(states), self.theta, self.circuit and self.circuit.condition(states))
