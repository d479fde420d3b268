"""One example on its ground graph, which a posterior builds only for the queries that no emitted function answers."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fgc.base.arrays import Integers, binned, offsets
from fgc.base.errors import LimitError, amount
from fgc.compiler.batch import Batch
from fgc.compiler.grounding import instances
from fgc.compiler.grounding.ground import clamped
from fgc.compiler.grounding.layout import Run
from fgc.compiler.ir.program import Factor
from fgc.compiler.problem import Problem
from fgc.results import Table
from fgc.results.labelled import Example
from fgc.runtime.core import factor_tables
from fgc.runtime.core.engine import Result
from fgc.runtime.core.options import Options
from fgc.runtime.queries import inference
from fgc.state import ModelState
from fgc.variables import Variables

if TYPE_CHECKING:
    from fgc.runtime.queries.forecasts import Gaps


class Grounded:
    """Any `options` bound the size of the graph. Its tables are filled when they are first read."""

    def __init__(self, model: ModelState, batch: Batch, example: Example, options: Options | None) -> None:
        self._model, (self._shape, self.ground) = model, model._shapes.of(batch, options)
        self.weights, self.variables = self._shape.weights, Variables(self.ground.layout, example)
        self._filled: Problem | None = None

    @cached_property
    def gaps(self) -> Gaps:
        from fgc.runtime.queries.forecasts import Gaps

        return Gaps(self.ground, self.weights)

    def free(self, options: Options) -> Problem:
        """The problem without the evidence."""
        if (needed := 8 * self.ground.size) > max(options.memory, 2**24):
            raise LimitError(f"the model's own tables take {amount(needed)}", hint="raise `memory`")
        self._filled = self._filled or self._shape.free(self.ground, options.threads)
        return self._filled

    def problem(self, options: Options, *, warn: bool = True) -> Problem:
        """The problem with the evidence."""
        if warn:
            self._model._warn_of_unset_weights()
        return clamped(self.free(options), self.variables.states, self.variables.ruled_out)

    def answer(self, query: str, options: Options, targets: Collection[Run] = ()) -> Result:
        """The marginals, log Z or MAP state, by the plan that the model keeps if there is one."""
        self._model._warn_of_unset_weights()
        evidence = self.variables.states, self.variables.ruled_out
        return self._shape.answer(query, self.free(options), *evidence, options, targets)

    def log_z_with(self, states: Integers, ruled_out: Integers, options: Options) -> Result:
        """log Z given that evidence as well as its own."""
        seen = self.variables.states
        contradicted = (self.ground.layout.first + states)[(states >= 0) & (seen >= 0) & (states != seen)]
        ruled_out = np.concatenate([ruled_out, self.variables.ruled_out, contradicted])
        return self._shape.answer("logz", self.free(options), np.where(states < 0, seen, states), ruled_out, options)

    def joint(self, numbers: Integers, options: Options) -> Table:
        """The joint table of those variables, with all the labels of any that are observed."""
        card, states = self.ground.layout.card[numbers], self.variables.states[numbers]
        if len(numbers) > 32 or 8 * np.prod(card, dtype=float) > options.memory:
            raise LimitError(
                f"the joint table of {len(numbers):,} variables is too large", hint="ask for fewer, or raise `memory`"
            )
        found, table = inference.joint(self.problem(options), numbers, options), np.zeros(card)
        table[tuple(slice(None) if state < 0 else slice(state, state + 1) for state in states)] = found.values
        return Table(table, self.variables.axes(numbers), found.report)

    def factor_marginals(self, factor: Factor, options: Options) -> Table:
        """A factor's marginals, as the beliefs of added factors whose tables are zero."""
        views, axes = instances.own_tables(self.ground, factor)
        free, shape = self.free(options), tuple(map(len, axes.values()))
        graph = free.graph.extended(offsets(views.arity), views.var, views.stride, views.base)
        problem = Problem(graph, np.append(free.theta, np.zeros(shape)), free.circuit)
        problem = clamped(problem, self.variables.states, self.variables.ruled_out)
        added = np.arange(free.graph.factors, graph.factors)
        found = inference.factor_marginals(problem, added, options)
        _, addresses = factor_tables.entries(problem.graph.with_factors(added))
        table = binned(addresses - len(free.theta), found.values, math.prod(shape))
        return Table(table.reshape(shape), axes, found.report)

    def scores(self, states: Integers) -> dict[str, float]:
        """The score of a whole assignment, by factor."""
        program, totals = self._model._program, dict[str, float]()
        if program.network:
            free = self.free(Options())
            return {f"factor {f}": value for f, value in enumerate(free.theta[free.graph.addresses(states)].tolist())}
        for factor in program.factors:
            score = instances.score(self.ground, factor, self.weights, states)
            totals[factor.title] = totals.get(factor.title, 0.0) + score
        return totals
