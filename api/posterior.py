"""A model given data and evidence, and the questions that it answers."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from fgc import results
from fgc.base import files
from fgc.base.arrays import Array, offsets
from fgc.base.errors import DataError, ImpossibleError, LimitError, OptionError, amount, nearest
from fgc.base.team import Team
from fgc.compiler.batch import Batch
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding import data_gaps, instances
from fgc.compiler.grounding.ground import Ground, clamped
from fgc.compiler.grounding.layout import Run
from fgc.compiler.problem import Problem
from fgc.compiler.schema import Axis, Label, Schema
from fgc.results.labelled import Example
from fgc.runtime import data
from fgc.runtime.core import factor_tables
from fgc.runtime.core.options import Options, whole
from fgc.runtime.core.reading import keywords
from fgc.runtime.core.refusals import possible
from fgc.runtime.core.report import Report
from fgc.runtime.exact.batches import BatchEngine, ByName, Declined
from fgc.runtime.queries import inference
from fgc.runtime.queries.interventions import Intervention, intervened
from fgc.state import ModelState, axis_named
from fgc.variables import Variables, require_variable

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.figure import Figure

    from fgc.compiler.emit.query import OnlyInPieces, Query
    from fgc.compiler.grounding.calls import Weights
    from fgc.compiler.plan import Plan
    from fgc.runtime.core.engine import Result
    from fgc.runtime.learning.prediction import Answers
    from fgc.runtime.queries.forecasts import Gaps
    from fgc.runtime.queries.plan_cache import Shape

_EMITTED: Mapping[str, Query] = {
    "marginals": "marginals",
    "filter": "filter",
    "logz": "log_z",
    "map": "map",
    "sample": "draws",
}
_IN_PIECES: Mapping[str, Query] = {"entropy": "entropy", "maxmarginals": "max_marginals"}
_MOST_DRAWN = 80  # variables of a ground graph that can still be read


class Posterior:
    """Made by `Model.given`. Every query takes the options in the manual."""

    def __init__(
        self,
        model: ModelState,
        sources: Sequence[Any],
        reading: Mapping[str, Any] = {},
        batch: Batch | None = None,
        of: Callable[[ModelState, Sequence[Any], Mapping[str, Any]], Posterior] | None = None,
    ) -> None:
        self._of = of or Posterior  # makes one with more evidence
        self.model, self._program, self._parameters = model, model._program, model._parameters
        self._sources, self._reading = sources, reading
        plain = not reading and all(type(source) is dict for source in sources)
        if plain and batch is None:
            batch = model._binder.read({name: v for each in sources for name, v in each.items()})
        if batch is None:
            self._sources = [_readable(self._program.schema, s, reading.get("encoding")) for s in sources]
            known: dict[str, Any] = {"domains": self._parameters.domains, "sizes": self._parameters.sizes}
            read = partial(data.example, self._program.schema, **known, **reading)
            batch = intervened(self._program, self._sources, read)
        self._batch = batch
        self._example = Example.of(self._program.schema, self._batch)

    def __repr__(self) -> str:
        names, columns = self.model._predictor.variables, self._batch.columns
        seen = sum(np.count_nonzero(columns[name].values >= 0) for name in names if name in columns)
        return (
            f"<Posterior: {sum(math.prod(self._example.shape(name)) for name in names):,} variables, {seen:,} observed>"
        )

    def given(self, /, *sources: Any, **values: Any) -> Posterior:
        """With more data or evidence."""
        values, reading = keywords(self._program.schema, values)
        return self._of(self.model, (*self._sources, *sources, values), {**self._reading, **reading})

    def do(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> Posterior:
        """With those variables or entries set from outside: their own `~` no longer counts."""
        return self._of(self.model, (*self._sources, Intervention({**(values or {}), **more})), self._reading)

    def table(self, target: str) -> results.Table:
        """The conditional table of one variable or entry: its parents' axes, then its own."""
        from fgc.runtime.queries.conditional_tables import conditional_table

        run = self._variables.targets([target])[target]
        if run.shape:
            raise DataError(f"`{target}` has several entries, each with a table of its own", hint="name one of them")
        family, table = conditional_table(self._ground, self._shape.weights, run.first, target)
        axes = {name: self._example.labels(name) for name in self._variables.names(family)}
        return results.Table(table, axes, Report("exact", exact=True))

    def labels(self, name: str) -> list[Label]:
        return list(self._example.along(axis_named(self._program, name)))

    def marginals(self, *targets: str, **options: Any) -> results.Marginals:
        """p(label) for each entry of the targets, which are names or entries such as `"y[3]"`; by default, of all."""
        settings, wanted = Options.of(**options), self._named(targets)
        if direct := self._possible(self.model._predictor.beliefs(self._batch, settings, wanted.values())):
            return results.Marginals(self._picked(direct.values, wanted, labelled=True), self._example, direct.report)
        chosen = self._grounding(settings).targets(targets)
        found = self._answer("marginals", settings, chosen.values() if targets else ())
        return results.Marginals(self._variables.by_state(found.mu, chosen, 0.0), self._example, found.report)

    def filter(self, *targets: str, along: str | None = None, **options: Any) -> results.Marginals:
        """As `marginals`, but each position of the axis of time has only the evidence and the factors up to it.

        That axis is the one that factors cross, or else the one that `along` names.
        """
        from fgc.compiler.schedule.proofs import is_causal
        from fgc.runtime.exact import filtering
        from fgc.runtime.exact.scheduled import Scheduled

        settings, fields = Options.of(**options), self._program.schema.fields
        if settings.method not in ("auto", "exact") or settings.device != "cpu":
            raise OptionError("`filter` is exact, and runs on the CPU", hint="leave out `method` and `device`")
        wanted = self._named(targets)
        time = filtering.axis_of_time(
            self.model._compiled, [fields[name] for name in wanted.values()], along, bool(targets)
        )
        wanted = {target: name for target, name in wanted.items() if time in fields[name].axes}

        def ask(engine: BatchEngine, weights: Weights, team: Team) -> tuple[ByName, Array]:
            if not (isinstance(engine, Scheduled) and is_causal(engine.schedule, time)):
                raise Declined
            return engine.marginals(weights, team, "filter")

        if direct := self._possible(self.model._predictor.directly(self._batch, settings, wanted.values(), ask)):
            return results.Marginals(self._picked(direct.values, wanted, labelled=True), self._example, direct.report)
        chosen = self._grounding(settings).targets(list(wanted))
        self._problem(settings)  # for its checks
        found = filtering.marginals(self._ground, self._shape.weights, time, self._variables.numbers(chosen), settings)
        return results.Marginals(self._variables.by_state(found.mu, chosen, 0.0), self._example, found.report)

    def max_marginals(self, *targets: str, **options: Any) -> results.MaxMarginals:
        """The best score among the assignments with each label."""
        settings, wanted = Options.of(**options), self._named(targets)
        if direct := self._in_pieces("max_marginals", settings):
            return results.MaxMarginals(
                self._picked(direct.values, wanted, labelled=True), self._example, direct.report
            )
        chosen = self._grounding(settings).targets(targets)
        found = inference.max_marginals(self._problem(settings), settings)
        return results.MaxMarginals(self._variables.by_state(found.mu, chosen, -np.inf), self._example, found.report)

    def joint(self, *targets: str, **options: Any) -> results.Table:
        """A table with an axis for each entry of the targets."""
        settings, variables = self._settings(options), self._variables.numbers(self._variables.targets(targets))
        layout, states = self._ground.layout, self._variables.states[variables]
        if len(variables) > 32 or 8 * np.prod(layout.card[variables], dtype=float) > settings.memory:
            raise LimitError(
                f"the joint table of {len(variables):,} variables is too large", hint="ask for fewer, or raise `memory`"
            )
        found = inference.joint(self._problem(settings), variables, settings)
        table = np.zeros(layout.card[variables])
        table[tuple(slice(None) if state < 0 else slice(state, state + 1) for state in states)] = found.values
        axes = {name: self._example.labels(name) for name in self._variables.names(variables)}
        return results.Table(table, axes, found.report)

    def factor_marginals(self, name: str, **options: Any) -> results.Table:
        """For each instance of a named factor, the joint table of its variables in the order that it reads them."""
        named = [factor for factor in self._program.factors if factor.name == name]
        if len(named) != 1:
            hint = nearest(name, [factor.name for factor in self._program.factors if factor.name])
            raise OptionError(f"{len(named) or 'no'} factors are named `{name}`", hint=hint)
        settings = self._settings(options)
        views, axes = instances.own_tables(self._ground, named[0])
        free, shape = self._free(settings), tuple(map(len, axes.values()))
        graph = free.graph.extended(offsets(views.arity), views.var, views.stride, views.base)
        problem = clamped(
            Problem(graph, np.append(free.theta, np.zeros(shape)), free.circuit),
            self._variables.states,
            self._variables.ruled_out,
        )
        added = np.arange(free.graph.factors, graph.factors)
        found = inference.factor_marginals(problem, added, settings)
        _, addresses = factor_tables.entries(problem.graph.with_factors(added))
        table = np.bincount(addresses - len(free.theta), found.values, math.prod(shape)).astype(np.float64)
        return results.Table(table.reshape(shape), axes, found.report)

    def map(self, *targets: str, **options: Any) -> results.Assignment:
        """The best assignment; or of just the targets, the most probable one with the rest summed out."""
        settings, wanted = Options.of(**options), self._named(targets)
        whole = all(target == name for target, name in wanted.items())
        if direct := self._possible(self.model._predictor.best(self._batch, settings, wanted) if whole else None):
            labels = {
                name: self._example.labelled(name, states)
                for name, states in self._picked(direct.values, wanted).items()
            }
            return results.Assignment(labels, self._example, direct.report, float(direct.scores[0]))
        chosen = self._grounding(settings).targets(targets)
        if not targets:
            return self._assignment(self._answer("map", settings))
        variables, states = self._variables.numbers(chosen), np.zeros(len(self._variables.states), np.int64)
        found = inference.marginal_map(self._problem(settings), variables, settings)
        states[variables] = found.states
        return results.Assignment(self._variables.by_label(states, chosen), self._example, found.report, found.value)

    def top(self, k: int, **options: Any) -> list[results.Assignment]:
        """The `k` best assignments, from the best down; fewer, if fewer are allowed."""
        settings = self._settings(options)
        return results.Ranking(
            map(self._assignment, inference.top(self._problem(settings), whole(1)("count", k), settings))
        )

    def sample(self, n: int = 1, **options: Any) -> results.Samples:
        """Draws of every variable. The gaps of one that is `real` or `int` are drawn from its `~`."""
        settings, count, names = Options.of(**options), whole(1)("count", n), list(self._named(()))

        def ask(engine: BatchEngine, weights: Weights, team: Team) -> tuple[ByName, Array]:
            from fgc.runtime.exact.scheduled import Scheduled

            if not isinstance(engine, Scheduled):
                raise Declined
            inference.reserve_draws(count, sum(math.prod(self._example.shape(name)) for name in names), settings)
            return engine.draws(weights, count, settings.seed, team)

        if direct := self._possible(self.model._predictor.directly(self._batch, settings, names, ask)):
            report, rows = replace(direct.report, seed=settings.seed), direct.values
            draws = {
                name: self._example.labelled(name, rows[name].reshape(count, *self._example.shape(name)))
                for name in names
            }
            if self._program.densities:  # forecasts take positions among the states that the evidence leaves
                known = self._grounding(settings).states
                states = np.hstack(
                    [*map(rows.__getitem__, names), np.zeros((count, len(known) - self._variables.count), int)]
                )
                draws |= self._gaps.sample(states - np.maximum(known, 0), settings)
            return results.Samples(draws, self._example, report)
        self._grounding(settings)
        found = inference.sample(self._problem(settings), count, settings)
        draws = self._variables.by_label(found.states, self._variables.targets())
        if self._program.densities:
            draws |= self._gaps.sample(found.states, settings)
        return results.Samples(draws, self._example, found.report)

    def log_z(self, **options: Any) -> results.Estimate:
        """The log of the sum of exp(score) over the assignments that fit the evidence."""
        settings = Options.of(**options)
        direct = self.model._predictor.directly(
            self._batch, settings, (), lambda engine, *given: ({}, engine.log_z(*given))
        )
        if direct := self._possible(direct):
            return results.Estimate(value := float(direct.scores[0]), value, value, None, direct.report)
        self._grounding(settings)
        return _estimate(self._answer("logz", settings))

    def entropy(self, **options: Any) -> results.Estimate:
        self._named(())  # all variables are asked about
        if direct := self._in_pieces("entropy", settings := Options.of(**options)):
            return results.Estimate(value := max(float(direct.scores[0]), 0.0), value, value, None, direct.report)
        self._grounding(settings)
        return _estimate(inference.entropy(self._problem(settings), settings))

    def expect(self, expression: str, **options: Any) -> results.Estimate:
        """The mean of an expression in the model's language, such as `"count(rain[d] for d)"`."""
        if not isinstance(expression, str):
            raise OptionError(f"an expression is a string in the model's language, not {type(expression).__name__}")
        self._grounding(settings := Options.of(**options))
        data_gaps.refuse_gaps(wanted := self._program.quantity(expression), self._ground.inputs)
        averaged = self._gaps.averaged(wanted) if self._program.densities else wanted
        if averaged is None:
            return _estimate(self._gaps.simulated(wanted, self._problem(settings), settings))
        ground = Ground(
            Compiled(self._program, [averaged]), self._batch, self._ground.keys, constants=self._shape.weights
        )
        quantity = ground.problem({}, Team(settings.threads))
        if quantity.circuit is None and not quantity.graph.factors:  # a sum over single variables needs only marginals
            names = [name for name in ground.layout.fields if quantity.theta[ground.layout.own_scores(name)].any()]
            if names and (direct := self._possible(self.model._predictor.beliefs(self._batch, settings, names))):
                mu = np.zeros(len(quantity.theta))
                mu[quantity.graph.first] = 1.0  # which is right for the variable of one state that holds constants
                for name in names:
                    mu[ground.layout.own_scores(name)] = direct.values[name].ravel()
                value = float(mu[mu > 0] @ quantity.theta[mu > 0])
                return results.Estimate(value, value, value, None, direct.report)
        return _estimate(
            inference.expect(self._problem(settings), quantity.condition(self._variables.states), settings)
        )

    def score(self, assignment: Mapping[str, Any]) -> float:
        """Its entries default to the evidence. It is -inf where the model forbids it."""
        return float(sum(self.scores(assignment).values()))

    def scores(self, assignment: Mapping[str, Any]) -> dict[str, float]:
        """The score by factor, under its name or its line."""
        states = self._variables.read(assignment)[0]
        states = np.where(states < 0, self._variables.states, states)
        for name in self._variables.names(np.flatnonzero(states < 0)[:1]):
            raise DataError(f"the assignment gives no label to `{name}`", hint="`log_prob` takes a part of one")
        if self._program.network:
            free = self._free(Options())
            return {f"factor {f}": value for f, value in enumerate(free.theta[free.graph.addresses(states)].tolist())}
        totals: dict[str, float] = {}
        for factor in self._program.factors:
            score = instances.score(self._ground, factor, self._shape.weights, states)
            totals[factor.title] = totals.get(factor.title, 0.0) + score
        return totals

    def log_prob(self, assignment: Mapping[str, Any], **options: Any) -> results.Estimate:
        """The log probability, given the evidence, of labels or sets of labels for some or all of the variables."""
        settings, (states, ruled_out), seen = (
            self._settings(options),
            self._variables.read(assignment),
            self._variables.states,
        )
        total = self._answer("logz", settings)
        contradicted = (self._ground.layout.first + states)[(states >= 0) & (seen >= 0) & (states != seen)]
        ruled_out = np.concatenate([ruled_out, self._variables.ruled_out, contradicted])
        try:
            part = self._shape.answer(
                "logz", self._free(settings), np.where(states < 0, seen, states), ruled_out, settings
            )
        except ImpossibleError:
            return results.Estimate(-np.inf, -np.inf, -np.inf, None, total.report)
        stderr = float(np.hypot(part.stderr or 0, total.stderr or 0)) or None
        report = min(total.report, part.report, key=lambda report: (report.converged, report.exact))
        lower, upper = _finite(part.lower - total.upper), _finite(part.upper - total.lower)
        return results.Estimate(min(part.value - total.value, 0.0), lower, upper, stderr, report)

    def plan(self, query: str = "marginals", **options: Any) -> Plan:
        """The method that the query would use, with each method's cost and the reason for the choice."""
        from fgc.compiler.schedule.placing import Unscheduled

        settings, predictor = Options.of(**options), self.model._predictor
        emitted = _EMITTED.get(title := str(query).replace("_", "")) or _IN_PIECES.get(title)
        try:
            engine = emitted and predictor.router.scheduled(
                self._batch, settings, predictor.variables * (emitted != "log_z")
            )
        except Unscheduled as obstacle:
            engine, why = (
                None,
                f"it is answered on the ground graph, since {obstacle}" * (settings.method in ("auto", "exact")),
            )
        if emitted and engine and (title in _EMITTED or engine.schedule.split):
            return engine.plan(title, emitted, settings)
        self._grounding(settings)
        found = inference.plan(
            self._problem(settings, warn=False), "marginals" if emitted == "filter" else query, settings
        )
        return replace(found, schedule=why) if title in _EMITTED else found

    def graph(self) -> nx.Graph[Any]:
        """The ground factor graph."""
        from fgc.compiler.analysis.templates import ground_graph

        return ground_graph(self._ground, self._variables.names(), self._variables.states)

    def draw(self, path: files.PathLike | None = None) -> Figure | None:
        """The ground factor graph or, if that is large, the graph of templates: as a picture or a .dot file."""
        from fgc import plots
        from fgc.compiler.analysis.templates import templates

        small = self._ground.graph.variables <= _MOST_DRAWN and self._ground.graph.factors <= 4 * _MOST_DRAWN
        return plots.draw(self.graph() if small else templates(self.model._compiled), path)

    def code(self, query: str = "marginals", **options: Any) -> str:
        """The function that would run the query; or if the model is no plate or scan, the kernels of its tables."""
        return self.plan(query, **options).code or self.model._compiled.source

    def _named(self, targets: Sequence[str]) -> dict[str, str]:
        """The variable of each target; by default, all. A list of targets stands for its items."""
        variables, found = self.model._predictor.router.variables, {}
        for target in chain.from_iterable(t if isinstance(t, list | tuple) else [t] for t in targets or variables):
            found[target] = name = (
                target if isinstance(target, str) and target in variables else self._example.entry(target)[0]
            )
            require_variable(self._program.schema, name)
            if (gaps := self._batch.gaps.get(name)) and gaps.values[self._example.entry(target)[1]].any():
                raise data_gaps.unanswerable(target)
        return found

    def _picked(self, values: ByName, targets: Mapping[str, str], *, labelled: bool = False) -> dict[str, Array]:
        """Each target's part of its variable's flat array, in its shape."""
        found = {}
        for target, name in targets.items():
            shape = self._example.shape(name, labelled=labelled)
            if target == name:
                found[target] = values[name].reshape(shape)
            else:
                _, cells, own = self._example.entry(target)
                found[target] = values[name].reshape(-1, shape[-1])[cells].reshape(*own, shape[-1])
        return found

    def _in_pieces(self, query: OnlyInPieces, settings: Options) -> Answers | None:
        def ask(engine: BatchEngine, weights: Weights, team: Team) -> tuple[ByName, Array]:
            from fgc.runtime.exact.scheduled import Scheduled

            if not (isinstance(engine, Scheduled) and engine.schedule.split):
                raise Declined
            return (engine.entropy if query == "entropy" else engine.max_marginals)(weights, team)

        predictor = self.model._predictor
        return self._possible(predictor.directly(self._batch, settings, predictor.variables, ask))

    def _possible(self, found: Answers | None) -> Answers | None:
        if found:
            self.model._warn_of_unset_weights()
            possible(found.scores)
        return found

    def _settings(self, options: Mapping[str, Any]) -> Options:
        """For a query on the ground graph that concerns all its variables."""
        self._named(())
        self._grounding(settings := Options.of(**options))
        return settings

    def _grounding(self, settings: Options) -> Variables:
        """The first query that needs the ground graph builds it, and so its options bound that."""
        if "_grounded" not in vars(self):
            self._grounded = self.model._shapes.of(self._batch, settings)
        return self._variables

    @cached_property
    def _grounded(self) -> tuple[Shape, Ground]:
        return self.model._shapes.of(self._batch)

    @property
    def _shape(self) -> Shape:
        return self._grounded[0]

    @property
    def _ground(self) -> Ground:
        return self._grounded[1]

    @cached_property
    def _gaps(self) -> Gaps:
        from fgc.runtime.queries.forecasts import Gaps

        return Gaps(self._ground, self._shape.weights)

    @cached_property
    def _variables(self) -> Variables:
        return Variables(self._ground.layout, self._example)

    def _free(self, settings: Options) -> Problem:
        """Without the evidence."""
        if (needed := 8 * self._ground.size) > max(settings.memory, 2**24):
            raise LimitError(f"the model's own tables take {amount(needed)}", hint="raise `memory`")
        if "_filled" not in vars(self):
            self._filled = self._shape.free(self._ground, settings.threads)
        return self._filled

    def _problem(self, settings: Options, *, warn: bool = True) -> Problem:
        if warn:
            self.model._warn_of_unset_weights()
        return clamped(self._free(settings), self._variables.states, self._variables.ruled_out)

    def _answer(self, query: str, settings: Options, targets: Collection[Run] = ()) -> Result:
        self.model._warn_of_unset_weights()
        return self._shape.answer(
            query, self._free(settings), self._variables.states, self._variables.ruled_out, settings, targets
        )

    def _assignment(self, found: Result) -> results.Assignment:
        return results.Assignment(
            self._variables.by_label(found.states, self._variables.targets()), self._example, found.report, found.value
        )


def _estimate(found: Result) -> results.Estimate:
    return results.Estimate(found.value, _finite(found.lower), _finite(found.upper), found.stderr, found.report)


def _finite(bound: float) -> float | None:
    return float(bound) if math.isfinite(bound) else None


def _readable(schema: Schema, source: Any, encoding: str | None) -> Any:
    """A row of a pandas frame as a frame, and a UAI evidence file, which numbers variables and states, as a mapping."""
    if hasattr(type(source), "iloc") and source.ndim == 1:
        return source.to_frame().T
    if not (isinstance(source, str | os.PathLike) and files.suffix(source) == ".evid"):
        return source
    from fgc.runtime.formats import uai

    fields, evidence = list(schema.fields.values()), {}
    if any(field.axes or field.role == "data" for field in fields):
        raise DataError("is UAI evidence, which needs a model of single variables and no data", file=os.fspath(source))
    for variable, state in uai.read_evidence(source, encoding).items():
        axis = fields[variable].type if variable < len(fields) else None
        labels = axis.labels_for({}, {}) if isinstance(axis, Axis) and not axis.sizes else ()
        if state >= len(labels):
            raise DataError(f"the model has no variable {variable} with a state {state}", file=os.fspath(source))
        evidence[fields[variable].name] = labels[state]
    return evidence
