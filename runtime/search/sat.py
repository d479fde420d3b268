"""A graph's hard constraints as a formula in conjunctive normal form, and allowed states from a SAT solver (CaDiCaL).

The encoding is the direct one: a variable with two states is one Boolean, any other has a Boolean for each state, of
which exactly one is true, and each entry of -inf is a clause. So its solutions and the allowed states are one to one.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from fgc.base.arrays import Array, offsets, owners, runs
from fgc.base.errors import LimitError
from fgc.base.team import Team
from fgc.compiler.graph import Graph, layout
from fgc.runtime.core import factor_tables
from fgc.runtime.core.refusals import impossible

_MOST_ENTRIES, _MOST_LITERALS = 2**24, 2**23  # of the tables that forbid something; of the clauses
_CONFLICTS = 2000  # in one call of the solver, during which Python hears nothing
_CALLS, _CALLS_AGAIN = 100, 5  # for the first state, and for each other


class Formula:
    """`clauses` are in DIMACS's numbering, over `booleans` of them. Raises a LimitError if there would be too many."""

    def __init__(self, graph: Graph, theta: Array) -> None:
        self._card, self._cell = graph.card, offsets(graph.card)
        first = offsets(np.where(graph.card == 2, 1, graph.card)) + 1
        state, two = runs(np.zeros(graph.variables, np.int64), graph.card), (graph.card == 2).repeat(graph.card)
        own = first[:-1].repeat(graph.card)
        self.literals = np.where(two, own * (2 * state - 1), own + state)  # [states]: true if the variable has it
        self.booleans, self.clauses = int(first[-1]) - 1, self._forbidden(factor_tables.own_factors(graph), theta)
        for v in np.flatnonzero(graph.card != 2).tolist():
            self._exactly_one(self.literals[self._cell[v] : self._cell[v + 1]].tolist())

    def _forbidden(self, graph: Graph, theta: Array) -> list[list[int]]:
        hard = graph.with_factors(np.flatnonzero(factor_tables.forbidding(graph, theta)))
        if factor_tables.sizes(hard).sum() > _MOST_ENTRIES:
            raise LimitError(f"the constraints' tables have more than {_MOST_ENTRIES:,} entries")
        start, address = factor_tables.entries(hard)
        entry = np.flatnonzero(theta[address] == -np.inf)
        factor = np.searchsorted(start, entry, "right") - 1
        if (arity := np.diff(hard.start)[factor]).sum() > _MOST_LITERALS:
            raise LimitError(f"the constraints' clauses have more than {_MOST_LITERALS:,} literals")
        slot, stride = runs(hard.start[factor], arity), layout(hard.card, hard.start, hard.var)[0]
        state = (entry - start[factor]).repeat(arity) // stride[slot] % hard.card[hard.var[slot]]
        flat = (-self.literals[self._cell[hard.var[slot]] + state]).tolist()
        return [flat[a:b] for a, b in pairwise(offsets(arity).tolist())]

    def _exactly_one(self, literals: list[int]) -> None:
        """By a ladder: each new Boolean is true just if one of the literals so far is."""
        self.clauses.append(literals)
        earlier = literals[0]
        for literal in literals[1:]:
            self.booleans = either = self.booleans + 1
            self.clauses += [[-earlier, -literal], [-earlier, either], [-literal, either], [-either, earlier, literal]]
            earlier = either

    def phases(self, states: Array) -> list[int]:
        """The literals that say those states."""
        chosen = np.zeros(len(self.literals), bool)
        chosen[self._cell[:-1] + states] = True
        return list(dict.fromkeys(np.where(chosen, self.literals, -self.literals).tolist()))

    def states(self, solution: list[int]) -> Array:
        """A Boolean that no clause has is false."""
        truth = np.zeros(self.booleans + 1, bool)
        truth[[literal for literal in solution if literal > 0]] = True
        held = np.flatnonzero(truth[abs(self.literals)] == (self.literals > 0))
        states: Array = held - self._cell[owners(self._cell)[held]]
        return states


def search(graph: Graph, theta: Array, preferred: Array, team: Team) -> tuple[Array, Array]:
    """As `backtracking.search`. `preferred` may leave out the last variables, and then the states do too."""
    from pysat.solvers import Cadical195

    states, found = np.array(preferred, np.int32, order="C"), np.zeros(len(preferred), bool)
    formula, rest = Formula(graph, theta), np.zeros(graph.variables - states.shape[1], np.int32)

    def solve(_: None) -> None:
        with Cadical195(bootstrap_with=formula.clauses) as solver:
            solver.configure({"lucky": 0})  # it would try all true and all false before the phases
            for row in range(len(states)):
                solver.set_phases(formula.phases(np.append(states[row], rest)))
                outcome, calls = None, _CALLS_AGAIN if row else _CALLS
                while outcome is None and calls and not team.stop[0] and not (row and team.late()):
                    solver.conf_budget(_CONFLICTS)
                    outcome, calls = solver.solve_limited(), 0 if team.late() else calls - 1
                if outcome is None:
                    return
                if not outcome:
                    raise impossible()
                states[row], found[row] = formula.states(solver.get_model())[: states.shape[1]], True

    team.map(solve, [None])  # off the main thread, where the library would take Ctrl-C for itself
    return states, found
