"""What global factors add to the conditionals: the change of a circuit's score when one variable changes its state.

That change is linear in theta, so it is found once, as a sparse matrix. Examples are independent, so one evaluation of
the circuit changes a variable of each.
"""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import Integers, Reals, offsets, runs
from fgc.compiler.problem import Problem
from fgc.runtime.core import scoring
from fgc.runtime.core.circuits import node_values
from fgc.runtime.core.refusals import reserve
from fgc.runtime.learning.losses.conditionals import Conditionals

_ENTRIES = 2**20  # of the circuit's nodes, in the assignments that are evaluated together


class Flips:
    """The change in a circuit's score under each change of one variable, for a problem at weights of 0.

    Its scores have the layout of the conditionals' `extra`.
    """

    def __init__(self, problem: Problem, conditionals: Conditionals, memory: float) -> None:
        graph, circuit, assignments = problem.graph, problem.circuit, conditionals.assignments
        assert circuit is not None
        self._problem, self._circuit, size = problem, circuit, int(conditionals.extra_at[-1])
        reserve("pseudo-likelihood", 16.0 * size, memory)
        self._constant, found = np.zeros(size), list[tuple[Integers, Integers, Reals]]()

        # The k-th change of example g, for k below its count of states, gives one variable one state.
        order = np.argsort(graph.example, kind="stable")
        variable, state = order.repeat(graph.card[order]), runs(np.zeros(len(order), np.int64), graph.card[order])
        start = offsets(np.bincount(graph.example[variable], minlength=graph.examples))
        members, changes = np.diff(assignments.start), np.diff(start)
        step = max(1, _ENTRIES // (len(circuit.gate) + len(circuit.leaves.var) + graph.variables))
        total, held = int((members * changes).max()), 0
        for begin in range(0, total, step):
            member, change = np.divmod(np.arange(begin, min(begin + step, total))[:, None], changes)
            live, member = member < members, member % members  # [rows, examples]
            chosen, label = variable[start[:-1] + change], state[start[:-1] + change]
            states = assignments.states[assignments.at[:-1] + member[:, graph.example]].astype(np.int64)
            before = self._terms(states)
            live &= np.take_along_axis(states, chosen, 1) != label
            np.put_along_axis(states, chosen, label, 1)
            cell = conditionals.extra_at[chosen] + member * graph.card[chosen] + label
            found += self._differences(before, self._terms(states), np.where(live, cell, -1))
            held += len(found[-1][0]) + len(found[-2][0])
            reserve("pseudo-likelihood", 16.0 * size + 48.0 * held, memory)
        self._cell, self._address, self._coefficient = map(np.concatenate, zip(*found, strict=True))

    def scores(self, theta: Reals) -> Reals:
        return self._constant + np.bincount(self._cell, self._coefficient * theta[self._address], len(self._constant))

    def add_mu(self, mu: Reals, slopes: Reals) -> None:
        """The transpose of `scores`."""
        mu += np.bincount(self._address, self._coefficient * slopes[self._cell], len(mu))

    def _terms(self, states: Integers) -> tuple[Reals, Integers]:
        """[rows, terms and required nodes]: (the coefficient, or -inf; its entry of theta, or -1)."""
        circuit, nodes = self._circuit, node_values(self._circuit, states)
        value, address = nodes[:, circuit.factor], np.where(circuit.address >= 0, nodes[:, circuit.address], -1)
        faulty = ~(value < np.inf) | np.isnan(address) | ((value == -np.inf) & (address >= 0))
        if faulty.any():
            scoring.scores(self._problem, states)  # raises the error, unless those states are forbidden anyway
        value[faulty], address[faulty] = -np.inf, -1
        broken = np.where(nodes[:, circuit.required] == 0, -np.inf, 0.0)
        return np.hstack([value, broken]), np.hstack([address, np.full(broken.shape, -1)]).astype(np.int64)

    def _differences(
        self, before: tuple[Reals, Integers], after: tuple[Reals, Integers], cell: Integers
    ) -> list[tuple[Integers, Integers, Reals]]:
        """(cell, address, coefficient) to take away, and to add. What has no address joins the constant."""
        cell = cell[:, self._circuit.example[np.concatenate([self._circuit.factor, self._circuit.required])]]
        changed, entries = (cell >= 0) & ((before[0] != after[0]) | (before[1] != after[1])), []
        for sign, (values, addresses) in ((-1, before), (1, after)):
            at, value, address = cell[changed], sign * values[changed], addresses[changed]
            np.add.at(self._constant, at[address < 0], value[address < 0])
            kept = (address >= 0) & (value != 0)
            entries.append((at[kept], address[kept], value[kept]))
        return entries
