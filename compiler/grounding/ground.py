"""A program on a batch: its graph, and the map from weights to `theta` with the transpose of its derivative.

theta = [variables' own scores | a network's tables | terms' tables | copies of the weights that the circuit reads]
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from fgc.base.arrays import Integers, Reals
from fgc.base.errors import ModelError
from fgc.base.records import changed
from fgc.base.team import Team
from fgc.compiler.batch import Batch
from fgc.compiler.circuit import Circuit
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.calls import Call, Calls, Prepared, Weights, prepared, writable
from fgc.compiler.grounding.checks import check_labels, check_terms, weight_shape
from fgc.compiler.grounding.derived import Stage
from fgc.compiler.grounding.evaluate import Evaluator, Frame, failure
from fgc.compiler.grounding.families import Families, unless_set
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.grounding.layout import Layout
from fgc.compiler.grounding.network_tables import NetworkTables
from fgc.compiler.grounding.tables import Tables, UndefinedScore, bad_score, graph_of, lay
from fgc.compiler.grounding.wiring import wire
from fgc.compiler.problem import Problem

if TYPE_CHECKING:
    from fgc.compiler.grounding.keys import Keys

_TILE = 1 << 16  # own scores that stay in cache while every term adds to them
_SECONDS_PER_ENTRY = 1e-9


class Ground:
    """`keys` has an entry for each weight with `text` axes. With `grow` they take in the batch's, as `self.keys`.

    `constants` are the weights, for an expression that reads them as constants. No factor line may have more
    than `most` instances.
    """

    def __init__(
        self,
        compiled: Compiled,
        batch: Batch,
        keys: Mapping[str, Keys],
        *,
        grow: bool = False,
        constants: Weights | None = None,
        most: float = math.inf,
    ) -> None:
        batch = batch.with_gaps(compiled.program.schema)
        self.compiled, self.batch = compiled, batch
        self.layout = Layout(compiled.program.schema, batch)
        self.inputs = Inputs(batch, keys, constants, grow=grow)
        self.keys, self.inputs.most = self.inputs.keys, most
        self.size = self.layout.size  # of theta
        self.check()
        tabulated = compiled.is_model and compiled.program.network
        self._network = NetworkTables(compiled.program, self.size) if tabulated else None
        views = [self._network.views(self.layout)] if self._network else []
        self.size = self._network.place.stop if self._network else self.size
        self.tables: list[Tables] = []
        ends = np.cumsum((self.layout.cells * self.layout.cards).sum(axis=0))
        cuts = sorted(set(np.searchsorted(ends, np.arange(0, self.size, _TILE)[1:]).tolist()))
        tiles: list[Integers] = []  # for each term, where its rows are cut; only own scores are cut by example
        for number, recipe in enumerate(compiled.recipes):
            evaluator, frame = self.instances(number)
            tables, factors = lay(recipe, evaluator, frame, self.layout, self.size)
            count = len(tables.at)
            inner = np.searchsorted(frame.full(frame.columns["example"]), cuts) if recipe.own and len(cuts) else None
            tiles.append(np.linspace(0, count, len(cuts) + 2).astype(int) if inner is None else np.r_[0, inner, count])
            if compiled.is_model:
                tables.frame = None
            self.tables.append(tables)
            self.size += tables.size
            views += [factors] if factors else []
        self._calls = Calls(compiled, [rows.tolist() for rows in tiles])
        self.stage = Stage(compiled.derivations, self.inputs)
        self.graph = graph_of(self.layout, views)
        self.copies: dict[str, slice] = {}  # the places in theta of the weights that the circuit reads
        self.circuit: Circuit | None = None
        if compiled.global_terms:
            circuit = wire(compiled.global_terms, self.inputs, self.layout, self._copy_of)
            self.circuit = circuit if len(circuit.gate) else None
        scored = {recipe.slots[0].detail.name for recipe in compiled.recipes if recipe.own}
        self._unscored = [name for name in self.layout.fields if name not in scored]
        self._written = self._apart_from(self._unscored)  # the spans of theta that `fill` may make NaN or +inf
        self.inputs.grow, self.inputs.most = False, math.inf
        self.shapes = {name: weight_shape(compiled.program, name, self.inputs) for name in compiled.program.weights}

    def of_same_sizes(self, batch: Batch) -> Ground:
        """The ground of another batch with the same sizes and no soft evidence, if `only_kernels_read_data`."""
        found = changed(self, batch=batch, layout=changed(self.layout, batch=batch))
        if not batch.columns.keys() <= self.layout.fields.keys():
            found.inputs = Inputs(batch, self.keys)
            found.check()
            found.tables = [tables.reading(found.inputs) for tables in self.tables]
        return found

    def _apart_from(self, names: Sequence[str]) -> list[slice]:
        """All of theta, but for the own scores of those declarations where they are many."""
        gaps = map(self.layout.own_scores, names) if self.size > _TILE else ()
        ends = [0, *(end for gap in gaps if gap.stop - gap.start > _TILE for end in (gap.start, gap.stop)), self.size]
        return list(map(slice, ends[::2], ends[1::2]))

    def instances(self, number: int) -> tuple[Evaluator, Frame]:
        """The instances of one term."""
        recipe = self.compiled.recipes[number]
        evaluator = Evaluator(self.inputs, recipe.term.factor.span)
        guard = unless_set(recipe.term.factor, self.batch)
        return evaluator, evaluator.through(evaluator.examples(), [*recipe.outer, *guard])

    def families(self) -> Families:
        return Families(self.compiled.program.schema, self.compiled.factors, self.inputs)

    def directed_log_z(self) -> Reals:
        """[examples]: log Z without evidence, if every factor is a `~`. An entry that has none is uniform."""
        if self._network:
            return np.zeros(self.batch.count)
        return np.asarray((self.families().orphans() * np.log(np.maximum(self.layout.cards[:-1], 1))).sum(axis=0))

    def check(self) -> None:
        """What the checker had to leave until there was data."""
        check_labels(self.compiled, self.batch.domains)
        check_terms(self.compiled, self.inputs)
        if any(factor.conditional for factor in self.compiled.factors):
            self.families().check()
        fields = self.compiled.program.schema.fields.values()
        if self.compiled.is_model and any(field.role == "observed" for field in fields):
            self.families().check_gaps(self.compiled.factors)

    def _copy_of(self, name: str) -> int:
        if name not in self.copies:
            self.copies[name] = slice(
                self.size, self.size + math.prod(weight_shape(self.compiled.program, name, self.inputs))
            )
            self.size = self.copies[name].stop + 1  # an empty weight still has an address
        return int(self.copies[name].start)

    def fill(self, weights: Weights, team: Team, theta: Reals | None = None, *, linear_only: bool = False) -> Reals:
        """theta for these weights, written into the one given. It is not searched for NaN: `problem` does that."""
        if theta is None:
            theta = np.zeros(self.size)
        else:
            theta.fill(0.0)
        if self._network:
            self._network.fill(theta, None if linear_only else weights)
        for name, place in self.copies.items():
            theta[place] = weights[name].ravel()
        if not self.compiled.is_model:
            for tables in self.tables:
                tables.evaluate(theta)
            return theta
        for at, logs in self.layout.soft_evidence():
            theta[at] = logs
        tiles = self._calls.fill_linear if linear_only else self._calls.fill
        arrays = (prepared(weights) if linear_only else self.stage.weights(weights)).forms
        team.map(partial(self._run, theta, arrays), tiles, self.size * _SECONDS_PER_ENTRY)
        return theta

    def pull(self, mu: Reals, gradient: Weights, team: Team, weights: Weights | None = None) -> None:
        """Adds to each weight's array the derivative of `mu @ theta`. Each is summed by one thread, in one order.

        It is taken at `weights`, which only a linear model can do without.
        """
        self.pull_linear(mu, gradient, team)
        if self._network and weights:
            self._network.pull(mu, gradient, weights)
        if calls := self._calls.nonlinear["pull"]:
            assert weights is not None
            with self.stage.pulling(weights, gradient) as (every, slopes):
                self._run(mu, {**every.forms, "g": writable(slopes)}, calls)

    def pull_linear(self, mu: Reals, gradient: Weights, team: Team) -> None:
        """`pull` for just the terms that are linear in the weights."""
        if calls := self._calls.pull_linear:
            team.map(partial(self._run, mu, {"g": writable(gradient)}), calls, self.size * _SECONDS_PER_ENTRY)
        for name, place in self.copies.items():
            gradient[name].reshape(-1)[:] += mu[place]

    @cached_property
    def varying(self) -> Integers:
        """The entries of theta that weights may bear on: all but the own scores to which no term adds."""
        held = np.ones(self.size, bool)
        for name in self._unscored:
            held[self.layout.own_scores(name)] = False
        return np.flatnonzero(held)

    def push(self, weights: Weights, direction: Weights, change: Reals) -> None:
        """Adds the derivative of theta along that direction of the weights. It is the transpose of `pull`."""
        along, calls = self.stage.direction(weights, direction).forms["w"], self._calls.second
        self._run(change, {"w": along}, calls["fill"])
        self._run(change, {**self.stage.weights(weights).forms, "v": along}, calls["push"])
        for name, place in self.copies.items():
            change[place] += direction[name].ravel()
        if self._network:
            self._network.push(weights, direction, change)

    def curve(self, mu: Reals, weights: Weights, direction: Weights, product: Weights) -> None:
        """Adds the derivative of `pull` along that direction: the Hessian of `mu @ theta` times it."""

        def pull(every: Prepared, zeros: Weights) -> None:
            self._run(mu, {**every.forms, "g": writable(zeros)}, self._calls.nonlinear["pull"])

        with self.stage.curving(weights, direction, product, self.stage.slopes(weights, pull)) as (every, along, sums):
            self._run(mu, {**every.forms, "v": along.forms["w"], "g": writable(sums)}, self._calls.second["curve"])
        if self._network:
            self._network.curve(mu, weights, direction, product)

    def tally(self, mu: Reals, weights: Weights, above: Weights, below: Weights) -> None:
        """Adds the expected sums of each `Statistic`, under those beliefs, at the entries of its weight."""
        arrays = {**self.stage.weights(weights).forms, "above": writable(above), "below": writable(below)}
        self._run(mu, arrays, self._calls.nonlinear["tally"])
        if self._network:
            self._network.tally(mu, above)

    def _run(self, table: Reals, arrays: Mapping[str, Weights], calls: Sequence[Call]) -> None:
        for term, first, last, emitted, function in calls:
            if first == last:
                continue
            tables, taken = self.tables[term], [arrays[stem][name] for stem, name in emitted.arrays]
            check, row = function(first, last, tables.at, table, *taken, *tables.inputs)
            if check >= 0:
                failed = emitted.checks[check]
                if tables.recipe.weights and failed.args[0].weighted:
                    raise failure(failed, None, UndefinedScore)
                anywhere = "in some state of the variables" if tables.recipe.slots else None
                raise failure(failed, self._place(term, row) or anywhere, ModelError)

    def _place(self, number: int, row: int) -> str | None:
        evaluator, frame = self.instances(number)
        tables, _ = lay(self.compiled.recipes[number], evaluator, frame, self.layout, 0)
        return evaluator.place(tables.frame, row) if tables.frame else None

    def problem(self, weights: Weights, team: Team, *, linear_only: bool = False) -> Problem:
        """The problem at those weights, without the batch's evidence."""
        theta = self.fill(weights, team, linear_only=linear_only)
        if not all(theta[span].max(initial=0.0) < np.inf for span in self._written):
            raise self._culprit(weights, linear_only)
        return Problem(self.graph, theta, self.circuit)

    def clamped(self, problem: Problem, states: Integers, ruled_out: Integers) -> Problem:
        """The problem given that evidence. Its beliefs are valid only as `pull` and `tally` read them.

        Where a declaration is all observed and has no scores of its own, their zeros are read from adjacent entries.
        """
        found = clamped(problem, states, ruled_out)
        first = found.graph.first.copy()
        for span in map(self.layout.span, self._unscored):
            if span.stop > span.start and states[span].min() >= 0:
                first[span] = self.layout.first[span.start] + np.arange(span.stop - span.start)
        return replace(found, graph=replace(found.graph, first=first))

    def _culprit(self, weights: Weights, linear_only: bool) -> ModelError:
        for number, tables in enumerate(self.tables):
            if linear_only and tables.recipe.weights:
                continue
            theta = np.zeros(self.size)
            if self.compiled.is_model:
                self._run(theta, self.stage.weights(weights).forms, self._calls.of(number, "fill"))
            else:
                tables.evaluate(theta)
            if len(bad := np.flatnonzero(~(theta < np.inf))):
                row = int(np.where(tables.at <= bad[0], tables.at, -1).argmax())
                return bad_score(tables.recipe.term.factor, self._place(number, row))
        return UndefinedScore("the scores add up to more than a real number can hold")


def clamped(problem: Problem, states: Integers, ruled_out: Integers) -> Problem:
    """The problem with the evidence that `Layout.observed` gives."""
    if len(ruled_out):
        problem = Problem(problem.graph, problem.theta.copy(), problem.circuit)
        problem.theta[ruled_out] = -np.inf
    return problem.condition(states)
