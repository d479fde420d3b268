"""What an engine is given: a score for each assignment of a graph's variables."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fgc.base.arrays import Flags, Integers, Reals
from fgc.compiler.circuit import Circuit
from fgc.compiler.graph import Graph


@dataclass(frozen=True, eq=False)
class Problem:
    """The graph's score plus the circuit's. Engines never write to `theta`."""

    graph: Graph
    theta: Reals
    circuit: Circuit | None = None

    def restricted(self, keep: Flags) -> Problem:
        """The whole components that the mask `keep` holds, of a problem without global factors."""
        return Problem(self.graph.restricted(keep), self.theta)

    def condition(self, states: Integers) -> Problem:
        """The problem in which each variable whose state is not negative has only that state."""
        return Problem(self.graph.condition(states), self.theta, self.circuit and self.circuit.condition(states))

    def of_example(self, example: int) -> Problem:
        """The problem with the variables of that example alone, in their order, over the same theta."""
        if self.graph.examples == 1:
            return self
        circuit = self.circuit and self.circuit.of_example(example)
        return Problem(self.graph.of_example(example), self.theta, circuit if circuit and len(circuit.gate) else None)


class TabularForm:
    """A problem as a graph without global factors, for any theta. This base class is that of one that has none.

    The problem's variables, factors and entries of theta keep their places, and any new ones come after them.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def theta(self, theta: Reals) -> Reals:
        """The graph's theta, from the problem's."""
        return theta

    def tangent(self, direction: Reals) -> Reals:
        """The change in the graph's theta for this change in the problem's; 0 where the graph forbids a state."""
        origin = self.theta(np.zeros_like(direction))
        change: Reals = np.subtract(self.theta(direction), origin, out=np.zeros_like(origin), where=origin > -np.inf)
        return change

    def mu(self, beliefs: Reals) -> Reals:
        """The problem's beliefs, from the graph's: the transpose of `theta`."""
        return beliefs

    def problem(self, theta: Reals) -> Problem:
        return Problem(self.graph, self.theta(theta))
