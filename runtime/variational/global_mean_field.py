"""Mean field for a problem whose global factors are soft.

    field[v](k) = E[the graph's score | y[v] = k] + sum over the terms of sum over s of mass[s] * value[following(s, k)]

where s runs over the states in which a term's diagram reads v. `value` is the mean of the term from a state on, under
the distributions of the later variables, and `mass` the probability of reaching a state, under those of the earlier
ones. Variables are updated in the diagrams' order, so one pass back and one forward make exact coordinate ascent, and
no update lowers the bound on log Z.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, Integers32, Reals, Reals32, Unsigned32, binned
from fgc.base.errors import OptionError
from fgc.base.jit import inline, kernel
from fgc.base.simd import LANES
from fgc.base.team import Team
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.core.factor_tables import sizes
from fgc.runtime.core.factors import most_likely
from fgc.runtime.core.refusals import reserve
from fgc.runtime.global_factors.diagrams import Diagrams, diagrams, in_variable_order
from fgc.runtime.global_factors.expansion import Expansion
from fgc.runtime.variational import fields
from fgc.runtime.variational.fields import Fields, FieldTables, FieldTerms, gather_fields
from fgc.runtime.variational.schedule import USEFUL_ITERATIONS, Progress, iterate
from fgc.runtime.variational.starts import Start


def least_seconds(graph: Graph, expanded: Graph) -> float:
    """The time to build it and make some iterations, given the graph with counters.

    Only a table's allowed entries are read.
    """
    counters = expanded.with_factors(np.arange(graph.factors, expanded.factors))
    entries = sizes(counters)
    moves = float((entries / counters.card[counters.var[counters.start[1:] - 1]]).sum())
    return 4e-9 * float(entries.sum()) + USEFUL_ITERATIONS * _seconds_per_iteration(graph, moves)


def _seconds_per_iteration(graph: Graph, moves: float) -> float:
    return 1e-5 + 3 * float(fields.variable_seconds(graph).sum()) + 5e-9 * moves


class GlobalMeanField:
    """Mean field under global factors, with the methods of `MeanField`. `seconds` is the cost of one iteration."""

    def __init__(self, problem: Problem, memory: int) -> None:
        assert problem.circuit is not None
        self.graph = graph = problem.graph
        reserve("mean field", fields.bytes_needed(graph), memory)
        if len(problem.circuit.required):
            raise _refusal()
        self._expansion = Expansion(replace(problem, circuit=in_variable_order(problem.circuit)), memory)
        theta = self._expansion.theta(problem.theta)
        self._diagrams = diagrams(graph, self._expansion, theta, memory)
        self._expansion.check(self._diagrams.address)
        if (theta[self._diagrams.address] == -np.inf).any():
            raise _refusal()
        self._fields, self._start = Fields(graph), Start(graph, graph, memory)
        self._q = np.zeros(self._fields.place[-1] + 2 * LANES, np.float32)  # vectors are read past the end
        self._value, self._mass = np.zeros((2, self._diagrams.ends.max(initial=0) + 1))
        self.seconds = _seconds_per_iteration(graph, len(self._diagrams.following))

    def run(self, theta: Reals, iterations: int, tol: float, team: Team, states: AnyIntegers | None = None) -> Progress:
        """Continues from the last run's distributions or, with `states`, starts from that assignment."""
        model = self._fields
        model.load(theta)
        self._start.prepare(self._q, theta, team, states)
        self._value[self._diagrams.ends] = self._expansion.theta(theta)[self._diagrams.address]
        variables = np.arange(self.graph.variables, dtype=np.uint32)
        scratch = (np.zeros(model.most_states + 2 * LANES, np.float32), np.zeros(model.most_states))

        def sweep(_: None) -> float:
            _backward(self._diagrams, model.place, self._q.astype(np.float64), self._value)
            self._restart()
            return _ascend(
                model.tables(), model.terms, self._diagrams, self._q, self._value, self._mass, variables, *scratch
            )

        return iterate(lambda: team.map(sweep, [None], self.seconds)[0], iterations, tol, team)

    def marginals(self) -> Reals:
        place = self._fields.place
        q = self._q[: place[-1]].astype(np.float64)
        q /= np.repeat(np.add.reduceat(q, place[:-1]), self.graph.card)
        return q

    def log_z(self) -> Reals:
        """[examples]: the lower bound, which is -inf where no allowed assignment was found."""
        graph, q, ends = self.graph, self.marginals(), self._diagrams.ends
        entropy = binned(np.repeat(graph.example, graph.card), -q * np.log(np.where(q > 0, q, 1)), graph.examples)
        terms = binned(self._diagrams.example, self._reached(q) * self._value[ends], graph.examples)
        bound: Reals = entropy + terms + self._fields.expected_score(q)
        return bound

    def add_mu(self, mu: Reals, weights: Reals) -> None:
        """Adds the gradient of `weights @ log_z()` at the present distributions."""
        q = self.marginals()
        self._fields.add_mu(mu, q, weights)
        beliefs = self._reached(q) * weights[self._diagrams.example]
        mu += self._expansion.mu(binned(self._diagrams.address, beliefs, self._expansion.size))

    def decode(self) -> Integers32:
        return most_likely(self.graph.card, self.marginals())

    def _restart(self) -> None:
        self._mass[:] = 0
        self._mass[self._diagrams.roots] = 1

    def _reached(self, q: Reals) -> Reals:
        """The probability of each last state."""
        self._restart()
        _forward(self._diagrams, self._fields.place, q, self._mass)
        reached: Reals = self._mass[self._diagrams.ends]
        return reached


def _refusal() -> OptionError:
    return OptionError(
        "mean field cannot take a global factor that forbids states, since its variables are independent",
        hint="use method = exact, gibbs or bp, or replace the `require` by a penalty",
    )


@kernel
def _backward(diagrams: Diagrams, place: Integers, q: Reals, value: Reals) -> None:
    for layer in range(len(diagrams.variable) - 1, -1, -1):
        own, at = q[place[diagrams.variable[layer]] : place[diagrams.variable[layer] + 1]], diagrams.at[layer]
        for state in range(diagrams.low[layer], diagrams.high[layer]):
            mean = total = 0.0
            for p in own:
                mean, total, at = mean + p * value[diagrams.following[at]], total + p, at + 1
            value[state] = mean / total


@inline
def _pass_on(diagrams: Diagrams, layer: int, own: Reals, mass: Reals) -> None:
    at = diagrams.at[layer]
    for state in range(diagrams.low[layer], diagrams.high[layer]):
        for p in own:
            mass[diagrams.following[at]] += mass[state] * p
            at += 1


@kernel
def _forward(diagrams: Diagrams, place: Integers, q: Reals, mass: Reals) -> None:
    for layer, v in enumerate(diagrams.variable):
        _pass_on(diagrams, layer, q[place[v] : place[v + 1]], mass)


@kernel
def _ascend(
    tables: FieldTables,
    terms: FieldTerms,
    diagrams: Diagrams,
    q: Reals32,
    value: Reals,
    mass: Reals,
    variables: Unsigned32,
    local: Reals32,
    field: Reals,
) -> float:
    """Returns the largest change of a probability. A variable that has no allowed state is left as it is."""
    change, end = 0.0, 0
    for v in range(len(variables)):
        begin, own = end, q[tables.place[v] : tables.place[v + 1]]
        gather_fields(tables, terms, q, variables[v : v + 1], local)
        for k in range(len(own)):
            field[k] = local[k]
        while end < len(diagrams.variable) and diagrams.variable[end] == v:
            at = diagrams.at[end]
            for state in range(diagrams.low[end], diagrams.high[end]):
                for k in range(len(own)):
                    field[k] += mass[state] * value[diagrams.following[at + k]]
                at += len(own)
            end += 1
        top, total = -math.inf, 0.0
        for k in range(len(own)):
            top = max(top, field[k])
        for k in range(len(own)):
            field[k] = math.exp(field[k] - top) if top > -math.inf else own[k]
            total += field[k]
        for k in range(len(own)):
            field[k] /= total
            change, own[k] = max(change, abs(field[k] - own[k])), field[k]
        for layer in range(begin, end):
            _pass_on(diagrams, layer, field[: len(own)], mass)
    return change
