"""A graph's hard constraints as a formula in conjunctive normal form, and allowed states from clingo's SAT solver.

The encoding is the direct one: a variable with two states is one Boolean, any other has a Boolean for each state, of
which exactly one is true, and each entry of -inf is a clause. So its solutions and the allowed states are one to one.
"""

from __future__ import annotations

from itertools import pairwise
from typing import cast

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Integers, Integers32, Reals, offsets, owners, runs
from fgc.base.errors import LimitError
from fgc.base.team import Team
from fgc.compiler.graph import Graph, layout
from fgc.runtime.core import factor_tables
from fgc.runtime.core.refusals import impossible

_MOST_ENTRIES, _MOST_LITERALS = 2**24, 2**23  # of the tables that forbid something; of the clauses
_CONFLICTS, _CONFLICTS_AGAIN = 200_000, 10_000  # for the first state, and for each other
_CLAUSES, _GLANCE = 10_000, 0.02  # between looks at the clock: clauses handed over; seconds of search


class Formula:
    """A graph's hard constraints as `clauses` over so many `booleans`, in DIMACS's numbering.

    Raises a LimitError if there would be too many.
    """

    def __init__(self, graph: Graph, theta: Reals) -> None:
        self._card, self._cell = graph.card, offsets(graph.card)
        first = offsets(np.where(graph.card == 2, 1, graph.card)) + 1
        state, two = runs(np.zeros(graph.variables, np.int64), graph.card), (graph.card == 2).repeat(graph.card)
        own = first[:-1].repeat(graph.card)
        # [states]: each is true if its variable has that state.
        self.literals: Integers = np.where(two, own * (2 * state - 1), own + state)
        self.booleans, self.clauses = int(first[-1]) - 1, self._forbidden(factor_tables.own_factors(graph), theta)
        for v in np.flatnonzero(graph.card != 2).tolist():
            self._exactly_one(self.literals[self._cell[v] : self._cell[v + 1]].tolist())

    def _forbidden(self, graph: Graph, theta: Reals) -> list[list[int]]:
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
        """Requires exactly one of the literals.

        It builds a ladder: each new Boolean is true just if one of the literals so far is.
        """
        self.clauses.append(literals)
        earlier = literals[0]
        for literal in literals[1:]:
            self.booleans = either = self.booleans + 1
            self.clauses += [[-earlier, -literal], [-earlier, either], [-literal, either], [-either, earlier, literal]]
            earlier = either

    def phases(self, states: Integers32) -> list[int]:
        """The literals that say those states, the ladders' included."""
        chosen = np.zeros(len(self.literals), bool)
        chosen[self._cell[:-1] + states] = True
        rungs = np.where(self._card == 2, 0, self._card - 1)
        reached = runs(np.ones(len(rungs), np.int64), rungs) >= states.repeat(rungs)
        ladders = np.arange(self.booleans - len(reached), self.booleans) + 1
        literals = np.append(np.where(chosen, self.literals, -self.literals), np.where(reached, ladders, -ladders))
        return list(dict.fromkeys(literals.tolist()))

    def states(self, solution: list[int]) -> Integers:
        """The states that a solution says. It lists the Booleans that are true."""
        truth = np.zeros(self.booleans + 1, bool)
        truth[solution] = True
        held = np.flatnonzero(truth[abs(self.literals)] == (self.literals > 0))
        states: Integers = held - self._cell[owners(self._cell)[held]]
        return states


def search(graph: Graph, theta: Reals, preferred: AnyIntegers, team: Team) -> tuple[Integers32, Flags]:
    """Allowed states like the rows of `preferred`, and which were found, as `backtracking.search` gives them.

    `preferred` may leave out the last variables, and then the states do too.
    """
    import clingo

    states, found = np.array(preferred, np.int32, order="C"), np.zeros(len(preferred), bool)
    formula, rest = Formula(graph, theta), np.zeros(graph.variables - states.shape[1], np.int32)
    solver = clingo.Control(["--heuristic=Domain"])  # which obeys `add_heuristic`
    limits = cast(clingo.Configuration, solver.configuration.solve)

    def stopped() -> bool:
        return bool(team.stop[0]) or team.late()

    # As a logic program: any set of the Booleans may be true, but not all of a clause's literals false.
    with solver.backend() as program:
        booleans = [program.add_atom() for _ in range(formula.booleans)]  # numbered from 1
        program.add_rule(booleans, choice=True)
        for number, clause in enumerate(formula.clauses):
            if number % _CLAUSES == 0 and stopped():
                return states, found
            program.add_rule([], [-literal for literal in clause])
    for row in range(len(states)):
        with solver.backend() as program:
            for literal in formula.phases(np.append(states[row], rest)):  # a later row has a higher priority
                program.add_heuristic(abs(literal), clingo.HeuristicType.Sign, 1 if literal > 0 else -1, row, [])
        limits.solve_limit = str(_CONFLICTS_AGAIN if row else _CONFLICTS)
        with solver.solve(yield_=True, async_=True) as handle:
            while not handle.wait(_GLANCE):
                if stopped():
                    return states, found
            if (model := handle.model()) is None:
                if handle.get().unsatisfiable:
                    raise impossible()
                break
            solution = formula.states([boolean for boolean in booleans if model.is_true(boolean)])
        states[row], found[row] = solution[: states.shape[1]], True
        if stopped():
            break
    return states, found
