"""Queries on many examples at once. They are grounded a chunk at a time, and each chunk is one problem."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fgc.base.arrays import Array, runs
from fgc.base.errors import ConvergenceWarning, ImpossibleError
from fgc.base.team import Team, progress
from fgc.compiler.batch import MISSING, Batch
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.families import integrated
from fgc.compiler.grounding.ground import Ground, clamped
from fgc.compiler.problem import Problem
from fgc.runtime.core import scoring
from fgc.runtime.core.options import Options
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.core.report import Report
from fgc.runtime.learning import examples
from fgc.runtime.learning.inference import exact
from fgc.runtime.queries import inference

_CHUNK_STATES = 2**19

Hidden = Mapping[str, Array]  # for each target, bool over the cells of its column


def hiding(batch: Batch, hidden: Hidden) -> Batch:
    columns = dict(batch.columns)
    for name in (name for name in hidden if name in columns):
        if hidden[name].all():
            del columns[name]
        else:
            gap = np.nan if columns[name].values.dtype == np.float64 else MISSING
            columns[name] = replace(columns[name], values=np.where(hidden[name], gap, columns[name].values))
    return replace(batch, columns=columns)


@dataclass(frozen=True, eq=False)
class Chunk:
    """States that come out of it are positions among all of a variable's labels."""

    numbers: Array  # of its examples
    ground: Ground
    free: Problem
    options: Options

    @cached_property
    def _evidence(self) -> tuple[Array, Array]:
        return self.ground.layout.observed()

    @cached_property
    def _problem(self) -> Problem:
        return clamped(self.free, *self._evidence)

    def map(self) -> tuple[Array, Array, Report]:
        """(states, each example's score, the report)."""
        try:
            found = inference.map(self._problem, self.options)
        except ImpossibleError as error:
            raise self._named(error) from None
        return found.states + np.maximum(self._evidence[0], 0), found.values, found.report

    def top(self, count: int) -> tuple[Array, Array, Report]:
        """(states [found, variables], scores [found, examples], which are -inf past an example's last; the report)."""
        found = inference.top_each(self._problem, count, self.options)
        self._refuse_impossible(found.values[0])
        return found.states + np.maximum(self._evidence[0], 0), found.values, found.report

    def marginals(self) -> tuple[Array, Report]:
        """(the probability of each state, at its own entry of theta; the report)."""
        try:
            found = inference.marginals(self._problem, self.options)
        except ImpossibleError as error:
            raise self._named(error) from None
        layout, states = self.ground.layout, self._evidence[0]
        mu, seen = found.mu[: layout.size], np.flatnonzero(states >= 0)
        mu[runs(layout.first[seen], layout.card[seen])] = 0.0
        mu[layout.first[seen] + states[seen]] = 1.0
        return mu, found.report

    def log_z(self, labels: Batch | None = None, *, seconds: float = math.inf) -> Array:
        """Of each example, given its evidence or those labels. Exact inference takes `seconds` for each, or raises."""
        states, ruled_out = self.ground.layout.observed(labels)
        if states.min(initial=0) >= 0:
            return scoring.scores(self.free, states)
        problem, team = clamped(self.free, states, ruled_out), Team(self.options.threads)
        if self.options.method != "exact":
            found = inference.log_z_each(problem, self.options)
            if not found.report.exact:
                warnings.warn(f"this NLL is an estimate by {found.report.method}", ConvergenceWarning, stacklevel=6)
            return found.values
        seconds *= len(self.numbers)
        return exact(problem, team, options=self.options, seconds=seconds, goal="log_z").log_z(problem.theta, team)

    def _named(self, error: ImpossibleError) -> ImpossibleError:
        """The error, unless a second look finds the example to blame."""
        if len(self.numbers) > 1:
            self._refuse_impossible(inference.log_z_each(self._problem, self.options).values)
        return ImpossibleError(f"{self.ground.batch.place(0)}: {error.message}") if len(self.numbers) == 1 else error

    def _refuse_impossible(self, totals: Array) -> None:
        for example in np.flatnonzero(totals == -np.inf)[:1].tolist():
            place = self.ground.batch.place(example)
            raise ImpossibleError(f"{place}: no state fits the constraints and the evidence") from None


def chunks(compiled: Compiled, parameters: Parameters, batch: Batch, options: Options) -> Iterator[Chunk]:
    program = compiled.program
    keys, pieces = parameters.all_keys(program), examples.pieces(examples.states(program.schema, batch), _CHUNK_STATES)
    with progress("examples", batch.count) as advance:
        for numbers in pieces:
            ground = Ground(compiled, batch if len(pieces) == 1 else batch.take(numbers), keys)
            free = ground.problem(parameters.arrays(program, ground.shapes), Team(options.threads))
            yield Chunk(numbers, ground, free, options)
            advance(len(numbers))


def losses(
    compiled: Compiled,
    parameters: Parameters,
    batch: Batch,
    given: Batch | None,
    options: Options,
    seconds: float = math.inf,
) -> Array:
    """Each example's `log Z(given) - log Z(batch)`; inf if its labels are forbidden. Equal inputs share a log Z.

    If `given` is None, nothing is given that the model has a distribution for.
    """
    program = compiled.program
    if given is None and program.is_directed:
        joint = np.zeros(batch.count)
        for chunk in chunks(compiled, parameters, batch, options):
            joint[chunk.numbers] = chunk.ground.directed_log_z() - chunk.log_z(seconds=seconds)
        return joint
    if given is None:
        given = integrated(program, batch)
    firsts, group = examples.equal(given)
    free, labelled, rest = np.zeros(len(firsts)), np.zeros(batch.count), np.arange(batch.count)
    same_scores = not any(field.role == "observed" for field in program.schema.fields.values())
    same_scores &= not batch.has_soft_evidence(program.schema)
    for chunk in chunks(compiled, parameters, given.take(firsts), options):
        free[chunk.numbers] = chunk.log_z(seconds=seconds)
        if same_scores:
            labelled[firsts[chunk.numbers]] = chunk.log_z(batch.take(firsts[chunk.numbers]), seconds=seconds)
    rest = rest[firsts[group] != rest] if same_scores else rest
    for chunk in chunks(compiled, parameters, batch.take(rest), options):
        labelled[rest[chunk.numbers]] = chunk.log_z(seconds=seconds)
    found: Array = np.subtract(free[group], labelled, out=np.full(batch.count, np.inf), where=labelled > -np.inf)
    return found
