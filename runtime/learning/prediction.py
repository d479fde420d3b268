"""Queries on many examples at once: by an engine for the whole batch, or else on its ground, a chunk at a time."""

from __future__ import annotations

import copy
import math
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array, Flags, Integers, Reals, offsets, runs
from fgc.base.errors import ConvergenceWarning, ImpossibleError, caller_level
from fgc.base.records import changed
from fgc.base.team import Team, progress
from fgc.compiler.batch import MISSING, Batch
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.calls import Weights, prepared
from fgc.compiler.grounding.families import integrated
from fgc.compiler.grounding.ground import Ground, clamped
from fgc.compiler.grounding.hidden_reals import HiddenReals
from fgc.compiler.ir import hidden_reals
from fgc.compiler.problem import Problem
from fgc.compiler.schema import Axis
from fgc.runtime.core import scoring
from fgc.runtime.core.options import Options
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.core.report import Report
from fgc.runtime.exact.batches import BatchEngine, ByName, Declined, reason_for
from fgc.runtime.exact.quadrature import Grid, Measurement, Quadrature
from fgc.runtime.exact.routes import Router
from fgc.runtime.learning import examples
from fgc.runtime.learning.inference import exact
from fgc.runtime.queries import inference

NO_ANSWER = -1  # the state of an entry that was summed out, or of an impossible example
_CHUNK_STATES = 2**19
_EXACT, _PROVED = Report("exact", True), Report("exact", True, proved=True, gap=0.0)

Hidden = Mapping[str, Flags]  # for each target, bool over the cells of its column


class Answers(NamedTuple):
    """The answers for consecutive examples.

    An impossible one has the score -inf, and NO_ANSWER or NaN for its values.
    """

    batch: Batch
    values: ByName  # each cell's state, or the probability of each of its labels
    scores: Reals  # of the states; of marginals, anything but -inf for a possible example
    report: Report

    @property
    def all_possible(self) -> bool:
        return not len(self.scores) or self.scores.item(self.scores.argmin()) > -math.inf


def hiding(batch: Batch, hidden: Hidden) -> Batch:
    columns = dict(batch.columns)
    for name in (name for name in hidden if name in columns):
        if hidden[name].all():
            del columns[name]
        else:
            gap = np.nan if columns[name].values.dtype == np.float64 else MISSING
            columns[name] = replace(columns[name], values=np.where(hidden[name], gap, columns[name].values))
    return replace(batch, columns=columns)


class Predictor:
    """A model's answers under its present weights."""

    def __init__(self, compiled: Compiled, parameters: Parameters) -> None:
        self._compiled, self._program, self._parameters = compiled, compiled.program, parameters
        self._keys = parameters.all_keys(self._program)
        self.router = Router(compiled, self._keys)
        self._last: tuple[object, Weights] = None, {}
        self.variables = list(self.router.variables)

    def at(self, parameters: Parameters) -> Predictor:
        """A predictor under other values of the same weights, with the routes that this one has found."""
        other = copy.copy(self)
        other._parameters, other._last = parameters, (None, {})
        return other

    def weights(self, engine: BatchEngine) -> Weights:
        """The weights for an engine. They are cached for the last shapes, with the forms in which kernels take them."""
        shapes, weights = self._last
        if shapes is not engine.shapes:
            shapes, weights = self._last = (
                engine.shapes,
                prepared(self._parameters.arrays(self._program, engine.shapes)),
            )
        return weights

    def with_nodes(self, grid: Grid) -> Parameters:
        """The parameters of the program in which hidden reals have labels."""
        return replace(self._parameters, values={**self._parameters.values, **grid.weights})

    def quadrature(self, reals: HiddenReals, options: Options) -> Quadrature:
        """Nodes that suit the evidence of a batch."""
        exactly, nodes = replace(options, method="exact"), {name: hidden_reals.node(name) for name in reals.marks}

        def measure(grid: Grid) -> Measurement:
            inner, batch = Predictor(reals.compiled, self.with_nodes(grid)), reals.with_nodes(grid.count)
            direct = inner.beliefs(batch, exactly, nodes.values())
            answers = [inner._blanked(direct)] if direct else inner.marginals(batch, exactly)
            flat = {name: np.concatenate([each.values[node] for each in answers]) for name, node in nodes.items()}
            beliefs = {name: flat[name].reshape(-1, grid.count)[marks] for name, marks in reals.marks.items()}
            return Measurement(direct.scores if direct else inner.log_z(batch, exactly, math.inf), beliefs)

        return Quadrature.of(reals).settled(measure)[0]

    def _integrating(self, batch: Batch, options: Options) -> tuple[Predictor, Batch] | None:
        """If the batch has hidden reals: the model in which they have labels, and the batch as that reads it."""
        if (reals := HiddenReals.of(self._program, batch)) is None:
            return None
        if (found := self.quadrature(reals, options)).doubt:
            warnings.warn(found.doubt, ConvergenceWarning, caller_level())
        return Predictor(reals.compiled, self.with_nodes(found.grid)), reals.with_nodes(found.grid.count)

    def _without_nodes(self, answers: list[Answers]) -> list[Answers]:
        return [
            each._replace(
                values={name: values for name, values in each.values.items() if name in self.variables},
                report=replace(each.report, nodes=int(each.batch.sizes[hidden_reals.NODES][0])),
            )
            for each in answers
        ]

    def directly(
        self,
        batch: Batch,
        options: Options,
        wanted: Collection[str],
        ask: Callable[..., tuple[ByName, Reals]],
        decoding: bool = False,
    ) -> Answers | None:
        """What `ask(engine, weights, team)` gives, unless the batch has no engine, or a fault to explain."""
        began = time.perf_counter()
        engine = (
            None if inference.has_counts(options) else self.router.engine(batch, options, wanted, decoding=decoding)
        )
        if engine is None:
            return None
        try:
            values, scores = ask(engine, self.weights(engine), Team(options.threads))
        except Declined:
            return None
        seconds, reason = time.perf_counter() - began, reason_for(engine, options)
        report = changed(_PROVED if decoding else _EXACT, seconds=seconds, reason=reason, width=engine.width)
        return Answers(batch, values, scores, report)

    def best(self, batch: Batch, options: Options, targets: Collection[str]) -> Answers | None:
        """`directly`, the likeliest labels of those whole variables."""
        return self.directly(batch, options, targets, lambda engine, *given: engine.map(*given), decoding=True)

    def beliefs(self, batch: Batch, options: Options, targets: Collection[str]) -> Answers | None:
        """`directly`, their marginals."""
        return self.directly(batch, options, targets, lambda engine, *given: engine.marginals(*given))

    def map(self, batch: Batch, options: Options, targets: Collection[str], cells: Hidden | None) -> list[Answers]:
        """The likeliest labels of the targets, with the rest summed out. `cells` marks them, if they are not whole."""
        if inner := self._integrating(batch, options):
            return self._without_nodes(inner[0].map(inner[1], options, targets, cells))
        if found := cells is None and self.best(batch, options, targets):
            return [self._blanked(found)]
        starts = {name: offsets(batch.cells(self.router.variables[name].axes).astype(np.int64)) for name in cells or ()}

        def ask(chunk: Chunk) -> Answers:
            spans = {name: (start[chunk.numbers], np.diff(start)[chunk.numbers]) for name, start in starts.items()}
            return chunk.map({name: cells[name][runs(*spans[name])] if cells else None for name in targets})

        return [self._where_possible(chunk, ask) for chunk in self.chunks(batch, options)]

    def marginals(self, batch: Batch, options: Options) -> list[Answers]:
        if inner := self._integrating(batch, options):
            return self._without_nodes(inner[0].marginals(inner[1], options))
        if found := self.beliefs(batch, options, self.variables):
            return [self._blanked(found)]
        return [self._where_possible(chunk, Chunk.marginals) for chunk in self.chunks(batch, options)]

    def log_z(self, batch: Batch, options: Options, seconds: float, *, directed: bool = False) -> Reals:
        """Each example's, given its evidence; if `directed`, less that without. An exact one may take `seconds`."""
        if inner := self._integrating(batch, options):
            return inner[0].log_z(inner[1], options, seconds, directed=directed)

        def ask(engine: BatchEngine, weights: Weights, team: Team) -> tuple[ByName, Reals]:
            return {}, engine.log_z(weights, team) - (engine.directed_log_z() if directed else 0.0)

        limited = options if seconds == math.inf else replace(options, method="auto", time=seconds)
        if found := self.directly(batch, limited, (), ask):
            return found.scores
        each = (
            c.log_z(seconds) - (c.ground.directed_log_z() if directed else 0.0) for c in self.chunks(batch, options)
        )
        return np.concatenate([np.zeros(0), *each])

    def losses(self, batch: Batch, given: Batch | None, options: Options, seconds: float = math.inf) -> Reals:
        """Each example's `log Z(given) - log Z(batch)`; inf if its labels are forbidden. Equal inputs share a log Z.

        If `given` is None, nothing is given that the model has a distribution for.
        """
        if given is None and self._program.is_directed:
            return -self.log_z(batch, options, seconds, directed=True)
        given = integrated(self._program, batch) if given is None else given
        firsts, group = examples.equal(given)
        free = self.log_z(given if len(firsts) == given.count else given.take(firsts), options, seconds)
        labelled = self.log_z(batch, options, seconds)
        found: Reals = np.subtract(free[group], labelled, out=np.full(batch.count, np.inf), where=labelled > -np.inf)
        return found

    def chunks(self, batch: Batch, options: Options) -> Iterator[Chunk]:
        pieces = examples.pieces(examples.states(self._program.schema, batch), _CHUNK_STATES)
        with progress("examples", batch.count) as advance:
            for numbers in pieces:
                yield self._chunk(batch if len(pieces) == 1 else batch.take(numbers), numbers, options)
                advance(len(numbers))

    def _chunk(self, batch: Batch, numbers: Integers, options: Options) -> Chunk:
        ground = Ground(self._compiled, batch, self._keys)
        free = ground.problem(self._parameters.arrays(self._program, ground.shapes), Team(options.threads))
        return Chunk(numbers, ground, free, options)

    def _where_possible(self, chunk: Chunk, ask: Callable[[Chunk], Answers]) -> Answers:
        """A chunk's answers. If an example is impossible, the others are asked again without it."""
        batch = chunk.ground.batch
        try:
            return ask(chunk)
        except ImpossibleError:
            possible = chunk.possible() if batch.count > 1 else np.zeros(1, bool)
            if possible.all():
                raise
        kept, scores = np.flatnonzero(possible), np.full(batch.count, -np.inf)
        if not len(kept):
            values = {name: np.zeros(0, float if ask is Chunk.marginals else np.int64) for name in self.variables}
            found = Answers(batch, values, np.zeros(0), _EXACT)
        else:
            found = ask(self._chunk(batch.take(kept), chunk.numbers[kept], chunk.options))
        scores[kept], values = found.scores, {}
        for name, some in found.values.items():
            start = self._starts(batch, name, some)
            values[name] = np.zeros(start[-1], some.dtype)
            values[name][runs(start[kept], np.diff(start)[kept])] = some
        return self._blanked(Answers(batch, values, scores, found.report))

    def _blanked(self, found: Answers) -> Answers:
        """The answers, with no answer for an impossible example."""
        if found.all_possible:
            return found
        impossible, values = np.flatnonzero(found.scores == -np.inf), {}
        for name, some in found.values.items():
            start, values[name] = self._starts(found.batch, name, some), some.copy()
            values[name][runs(start[impossible], np.diff(start)[impossible])] = (
                np.nan if some.dtype.kind == "f" else NO_ANSWER
            )
        return found._replace(values=values)

    def _starts(self, batch: Batch, name: str, values: Array) -> Integers:
        """Where each example begins among a variable's states, or its probabilities."""
        field = self.router.variables[name]
        assert isinstance(field.type, Axis)
        return offsets(batch.cells([*field.axes, *[field.type] * (values.dtype.kind == "f")]).astype(np.int64))


@dataclass(frozen=True, eq=False)
class Chunk:
    """Examples on the ground, as one problem."""

    numbers: Integers  # of its examples
    ground: Ground
    free: Problem
    options: Options

    @cached_property
    def _evidence(self) -> tuple[Integers, Integers]:
        return self.ground.layout.observed()

    @cached_property
    def _problem(self) -> Problem:
        return clamped(self.free, *self._evidence)

    def possible(self) -> Flags:
        """[examples]: whether some state fits each one's evidence."""
        found: Flags = inference.log_z_each(self._problem, self.options).values > -np.inf
        return found

    def map(self, targets: Mapping[str, Flags | None]) -> Answers:
        """The likeliest labels of the marked cells of those variables, or of all their cells."""
        layout, known = self.ground.layout, self._evidence[0]
        asked = known >= 0
        for name, cells in targets.items():
            asked[layout.span(name)] |= True if cells is None else cells
        ask = inference.map if asked.all() else partial(inference.marginal_map_each, asked=asked)
        found = ask(self._problem, self.options)
        states = np.where(asked, found.states + np.maximum(known, 0), NO_ANSWER)
        return Answers(
            self.ground.batch, {name: states[layout.span(name)] for name in targets}, found.values, found.report
        )

    def top(self, count: int) -> list[Answers]:
        """One for each rank. Past an example's last, its score is -inf."""
        found, layout = inference.top_each(self._problem, count, self.options), self.ground.layout
        ranks = zip(found.states + np.maximum(self._evidence[0], 0), found.values, strict=True)
        return [
            Answers(self.ground.batch, {n: row[layout.span(n)] for n in layout.fields}, s, found.report)
            for row, s in ranks
        ]

    def marginals(self) -> Answers:
        found, layout, states = inference.marginals(self._problem, self.options), self.ground.layout, self._evidence[0]
        mu, seen = found.mu[: layout.size], np.flatnonzero(states >= 0)
        mu[runs(layout.first[seen], layout.card[seen])] = 0.0
        mu[layout.first[seen] + states[seen]] = 1.0
        values = {name: mu[layout.own_scores(name)] for name in layout.fields}
        return Answers(self.ground.batch, values, np.zeros(len(self.numbers)), found.report)

    def log_z(self, seconds: float) -> Reals:
        """The log Z of each example, given its evidence. Exact inference takes `seconds` for each, or raises."""
        if (states := self._evidence[0]).min(initial=0) >= 0:
            return scoring.scores(self.free, states)
        problem, team = self._problem, Team(self.options.threads)
        if self.options.method != "exact":
            found = inference.log_z_each(problem, self.options)
            if not found.report.exact:
                warnings.warn(f"this NLL is an estimate by {found.report.method}", ConvergenceWarning, stacklevel=8)
            return found.values
        seconds *= len(self.numbers)
        return exact(problem, team, options=self.options, seconds=seconds, goal="log_z").log_z(problem.theta, team)
