"""A model given data and evidence, and the questions that it answers."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from fgc import results
from fgc.base import files
from fgc.base.arrays import Array, Reals
from fgc.base.errors import DataError, ImpossibleError, OptionError, nearest
from fgc.base.team import Team
from fgc.compiler.batch import Batch
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding import data_gaps
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.schema import Axis, Label, Schema
from fgc.results.labelled import Example
from fgc.runtime.core.options import Options, whole
from fgc.runtime.core.reading import keywords
from fgc.runtime.core.refusals import possible
from fgc.runtime.core.report import Report
from fgc.runtime.exact.batches import BatchEngine, ByName, Declined
from fgc.runtime.queries import inference
from fgc.runtime.queries.interventions import Intervention, intervened
from fgc.state import ModelState, axis_named
from fgc.variables import require_variable

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.figure import Figure

    from fgc.compiler.emit.query import OnlyInPieces, Query
    from fgc.compiler.grounding.calls import Weights
    from fgc.compiler.plan import Plan
    from fgc.grounded import Grounded
    from fgc.runtime.core.engine import Result
    from fgc.runtime.learning.prediction import Answers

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

    _ground: Grounded | None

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
        if batch is None:
            self._sources = [_readable(self._program.schema, s, reading.get("encoding")) for s in sources]
            batch = intervened(self._program, self._sources, partial(model._binder.example, **reading))
        self._batch = batch
        self._example, self._ground = Example.shared(model._examples, self._program.schema, batch), None

    def __repr__(self) -> str:
        names, columns = self.model._predictor.variables, self._batch.columns
        seen = sum(np.count_nonzero(columns[name].values >= 0) for name in names if name in columns)
        return (
            f"<Posterior: {sum(math.prod(self._example.shape(name)) for name in names):,} variables, {seen:,} observed>"
        )

    def given(self, /, *sources: Any, **values: Any) -> Posterior:
        """The posterior given more data or evidence."""
        values, reading = keywords(self._program.schema, values)
        return self._of(self.model, (*self._sources, *sources, values), {**self._reading, **reading})

    def do(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> Posterior:
        """The posterior with those variables or entries set from outside: their own `~` no longer counts."""
        return self._of(self.model, (*self._sources, Intervention({**(values or {}), **more})), self._reading)

    def table(self, target: str) -> results.Table:
        """The conditional table of one variable or entry: its parents' axes, then its own."""
        from fgc.runtime.queries.conditional_tables import conditional_table

        on = self._grounded()
        run = on.variables.targets([target])[target]
        if run.shape:
            raise DataError(f"`{target}` has several entries, each with a table of its own", hint="name one of them")
        family, table = conditional_table(on.ground, on.weights, run.first, target)
        return results.Table(table, on.variables.axes(family), Report("exact", exact=True))

    def labels(self, name: str) -> list[Label]:
        return list(self._example.along(axis_named(self._program, name)))

    def marginals(self, *targets: str, **options: Any) -> results.Marginals:
        """p(label) for each entry of the targets, which are names or entries such as `"y[3]"`; by default, of all."""
        settings, wanted = Options.of(**options), self._named(targets)
        if direct := self._possible(self.model._predictor.beliefs(self._batch, settings, wanted.values())):
            return results.Marginals(self._picked(direct.values, wanted, labelled=True), self._example, direct.report)
        on = self._grounded(settings)
        chosen = on.variables.targets(targets)
        found = on.answer("marginals", settings, chosen.values() if targets else ())
        return results.Marginals(on.variables.by_state(found.mu, chosen, 0.0), self._example, found.report)

    def filter(self, *targets: str, along: str | None = None, **options: Any) -> results.Marginals:
        """Filtered marginals: each position of the axis of time has only the evidence and the factors up to it.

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

        def ask(engine: BatchEngine, weights: Weights, team: Team) -> tuple[ByName, Reals]:
            if not (isinstance(engine, Scheduled) and is_causal(engine.schedule, time)):
                raise Declined
            return engine.marginals(weights, team, "filter")

        if direct := self._possible(self.model._predictor.directly(self._batch, settings, wanted.values(), ask)):
            return results.Marginals(self._picked(direct.values, wanted, labelled=True), self._example, direct.report)
        on = self._grounded(settings)
        chosen = on.variables.targets(list(wanted))
        on.problem(settings)  # for its checks
        found = filtering.marginals(on.ground, on.weights, time, on.variables.numbers(chosen), settings)
        return results.Marginals(on.variables.by_state(found.mu, chosen, 0.0), self._example, found.report)

    def max_marginals(self, *targets: str, **options: Any) -> results.MaxMarginals:
        """The best score among the assignments with each label."""
        settings, wanted = Options.of(**options), self._named(targets)
        if direct := self._in_pieces("max_marginals", settings):
            return results.MaxMarginals(
                self._picked(direct.values, wanted, labelled=True), self._example, direct.report
            )
        on = self._grounded(settings)
        chosen = on.variables.targets(targets)
        found = inference.max_marginals(on.problem(settings), settings)
        return results.MaxMarginals(on.variables.by_state(found.mu, chosen, -np.inf), self._example, found.report)

    def joint(self, *targets: str, **options: Any) -> results.Table:
        """A table with an axis for each entry of the targets."""
        on, settings = self._whole_ground(options)
        return on.joint(on.variables.numbers(on.variables.targets(targets)), settings)

    def factor_marginals(self, name: str, **options: Any) -> results.Table:
        """For each instance of a named factor, the joint table of its variables in the order that it reads them."""
        named = [factor for factor in self._program.factors if factor.name == name]
        if len(named) != 1:
            hint = nearest(name, [factor.name for factor in self._program.factors if factor.name])
            raise OptionError(f"{len(named) or 'no'} factors are named `{name}`", hint=hint)
        on, settings = self._whole_ground(options)
        return on.factor_marginals(named[0], settings)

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
        on = self._grounded(settings)
        chosen = on.variables.targets(targets)
        if not targets:
            return self._assignment(on.answer("map", settings))
        variables, states = on.variables.numbers(chosen), np.zeros(len(on.variables.states), np.int64)
        found = inference.marginal_map(on.problem(settings), variables, settings)
        states[variables] = found.states
        return results.Assignment(on.variables.by_label(states, chosen), self._example, found.report, found.value)

    def top(self, k: int, **options: Any) -> list[results.Assignment]:
        """The `k` best assignments, from the best down; fewer, if fewer are allowed."""
        on, settings = self._whole_ground(options)
        return results.Ranking(
            map(self._assignment, inference.top(on.problem(settings), whole(1)("count", k), settings))
        )

    def sample(self, n: int = 1, **options: Any) -> results.Samples:
        """Draws of every variable. The gaps of one that is `real` or `int` are drawn from its `~`."""
        settings, count, names = Options.of(**options), whole(1)("count", n), list(self._named(()))

        def ask(engine: BatchEngine, weights: Weights, team: Team) -> tuple[ByName, Reals]:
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
                known = (on := self._grounded(settings)).variables.states
                states = np.hstack(
                    [*map(rows.__getitem__, names), np.zeros((count, len(known) - on.variables.count), int)]
                )
                draws |= on.gaps.sample(states - np.maximum(known, 0), settings)
            return results.Samples(draws, self._example, report)
        on = self._grounded(settings)
        found = inference.sample(on.problem(settings), count, settings)
        draws = on.variables.by_label(found.states, on.variables.targets())
        if self._program.densities:
            draws |= on.gaps.sample(found.states, settings)
        return results.Samples(draws, self._example, found.report)

    def log_z(self, **options: Any) -> results.Estimate:
        """The log of the sum of exp(score) over the assignments that fit the evidence."""
        settings = Options.of(**options)
        direct = self.model._predictor.directly(
            self._batch, settings, (), lambda engine, *given: ({}, engine.log_z(*given))
        )
        if direct := self._possible(direct):
            return results.Estimate(value := float(direct.scores[0]), value, value, None, direct.report)
        return _estimate(self._grounded(settings).answer("logz", settings))

    def entropy(self, **options: Any) -> results.Estimate:
        self._named(())  # all variables are asked about
        if direct := self._in_pieces("entropy", settings := Options.of(**options)):
            return results.Estimate(value := max(float(direct.scores[0]), 0.0), value, value, None, direct.report)
        return _estimate(inference.entropy(self._grounded(settings).problem(settings), settings))

    def expect(self, expression: str, **options: Any) -> results.Estimate:
        """The mean of an expression in the model's language, such as `"count(rain[d] for d)"`."""
        if not isinstance(expression, str):
            raise OptionError(f"an expression is a string in the model's language, not {type(expression).__name__}")
        on = self._grounded(settings := Options.of(**options))
        data_gaps.refuse_gaps(wanted := self._program.quantity(expression), on.ground.inputs)
        averaged = on.gaps.averaged(wanted) if self._program.densities else wanted
        if averaged is None:
            return _estimate(on.gaps.simulated(wanted, on.problem(settings), settings))
        ground = Ground(Compiled(self._program, [averaged]), self._batch, on.ground.keys, constants=on.weights)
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
        return _estimate(inference.expect(on.problem(settings), quantity.condition(on.variables.states), settings))

    def score(self, assignment: Mapping[str, Any]) -> float:
        """The total score of an assignment, or -inf if the model forbids it. Its entries default to the evidence."""
        return float(sum(self.scores(assignment).values()))

    def scores(self, assignment: Mapping[str, Any]) -> dict[str, float]:
        """The score by factor, under its name or its line."""
        on = self._grounded()
        states = on.variables.read(assignment)[0]
        states = np.where(states < 0, on.variables.states, states)
        for name in on.variables.names(np.flatnonzero(states < 0)[:1]):
            raise DataError(f"the assignment gives no label to `{name}`", hint="`log_prob` takes a part of one")
        return on.scores(states)

    def log_prob(self, assignment: Mapping[str, Any], **options: Any) -> results.Estimate:
        """The log probability, given the evidence, of labels or sets of labels for some or all of the variables."""
        on, settings = self._whole_ground(options)
        evidence, total = on.variables.read(assignment), on.answer("logz", settings)
        try:
            part = on.log_z_with(*evidence, settings)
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
        on = self._grounded(settings)
        found = inference.plan(
            on.problem(settings, warn=False), "marginals" if emitted == "filter" else query, settings
        )
        return replace(found, schedule=why) if title in _EMITTED else found

    def graph(self) -> nx.Graph[Any]:
        """The ground factor graph."""
        from fgc.compiler.analysis.templates import ground_graph

        on = self._grounded()
        return ground_graph(on.ground, on.variables.names(), on.variables.states)

    def draw(self, path: files.PathLike | None = None) -> Figure | None:
        """The ground factor graph or, if that is large, the graph of templates: as a picture or a .dot file."""
        from fgc import plots
        from fgc.compiler.analysis.templates import templates

        graph = self._grounded().ground.graph
        small = graph.variables <= _MOST_DRAWN and graph.factors <= 4 * _MOST_DRAWN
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
        def ask(engine: BatchEngine, weights: Weights, team: Team) -> tuple[ByName, Reals]:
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

    def _grounded(self, settings: Options | None = None) -> Grounded:
        """The first query that needs the ground graph builds it, and so its options bound that."""
        if self._ground is None:
            from fgc.grounded import Grounded

            self._ground = Grounded(self.model, self._batch, self._example, settings)
        return self._ground

    def _whole_ground(self, options: Mapping[str, Any]) -> tuple[Grounded, Options]:
        """The ground graph and the options for a query that concerns all the variables."""
        self._named(())
        return self._grounded(settings := Options.of(**options)), settings

    def _assignment(self, found: Result) -> results.Assignment:
        variables = self._grounded().variables
        labels = variables.by_label(found.states, variables.targets())
        return results.Assignment(labels, self._example, found.report, found.value)


def _estimate(found: Result) -> results.Estimate:
    return results.Estimate(found.value, _finite(found.lower), _finite(found.upper), found.stderr, found.report)


def _finite(bound: float) -> float | None:
    return float(bound) if math.isfinite(bound) else None


def _readable(schema: Schema, source: Any, encoding: str | None) -> Any:
    """A row of a pandas frame as a frame, and a UAI evidence file, which numbers variables and states, as a mapping."""
    if type(source) is dict:
        return source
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
