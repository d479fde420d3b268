"""The exact engine: the one place that chooses a dynamic program for a problem."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np

from fgc.base.arrays import Flags, Integers, Integers32, Reals, binned
from fgc.base.errors import LimitError, amount
from fgc.base.team import Team
from fgc.compiler.analysis.components import components
from fgc.compiler.analysis.elimination import Analysis, analyse, eliminate
from fgc.compiler.circuit import Circuit
from fgc.compiler.plan import Cost, Goal
from fgc.compiler.problem import Problem, TabularForm
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Result, Statistic, Want
from fgc.runtime.core.refusals import possible
from fgc.runtime.core.report import Report
from fgc.runtime.exact import queries
from fgc.runtime.exact.dynamic_program import DynamicProgram, Exact
from fgc.runtime.exact.elimination import WITH_TANGENTS, VariableElimination

if TYPE_CHECKING:
    from fgc.runtime.exact.structures.program import Structured
    from fgc.runtime.exact.structures.structure import Work
    from fgc.runtime.exact.trellis import Trellises

_FORWARD = 1 / 3  # the cost of one pass, as a share of that of all marginals
_PASSES: dict[Goal, float] = {"log_z": _FORWARD, "map": _FORWARD, "marginal_map": _FORWARD, "draws": 2 * _FORWARD}
_DECODING = ("map", "marginal_map", "top")
_RANK_PASSES = 2 + _FORWARD  # to find one more of the best assignments
_RANK_SECONDS = 5e-4  # beside its passes
_SOON = 0.1  # seconds, within which it is not worth looking for a sparse program
_EASY_SHARE = 0.3  # of the time, for the components that are solved exactly beside approximate ones


@dataclass(frozen=True, eq=False)
class Selection:
    """A dynamic program, the form of the problem that it reads, and its cost. Nothing large is allocated yet."""

    form: TabularForm
    seconds: float  # inf if it is out of reach, and then `build` raises the reason
    build: Callable[[], DynamicProgram]
    analysis: Analysis | None = None

    @cached_property
    def program(self) -> DynamicProgram:
        return self.build()

    @cached_property
    def _elimination(self) -> VariableElimination | None:
        return VariableElimination(self.analysis) if self.analysis else None

    def covariance(
        self, theta: Reals, varying: Integers | slice, directions: Reals, weights: Reals, team: Team
    ) -> tuple[Reals, Reals]:
        """The means and the covariance products that `VariableElimination.covariance` gives.

        A tree, an assignment or a trellis takes one direction at a time.
        """
        if self._elimination:
            return self._elimination.covariance(theta, varying, directions, weights, team)
        program, along, found = cast("Structured | Trellises", self.program), np.zeros(len(theta)), []
        for direction in directions:
            along[varying] = direction
            found.append(program.covariance(theta, along, weights, team))
        return np.array([means for means, _ in found]), np.array([product[varying] for _, product in found])


class ExactInference(Algorithm):
    """Variable elimination, forward-backward, a chart, a permanent or a trellis: whichever costs least."""

    _selection: Selection | None = None

    def selection(self, budget: Budget) -> Selection:
        self._selection = self._selection or self.select(budget)
        return self._selection

    def cost(self, budget: Budget) -> Cost:
        """One example may not take the time of others, so where it is too dear, all count as if they were."""
        chosen = self.selection(budget)
        worst = self._by_example(chosen.analysis).max(initial=0) if chosen.analysis and budget.examples > 1 else 0
        seconds = max(chosen.seconds, worst * budget.examples) if worst > budget.options.time else chosen.seconds
        return Cost(seconds, chosen.analysis.width if chosen.analysis else None)

    def _by_example(self, analysis: Analysis) -> Reals:
        """[components]: the seconds for the whole example of each."""
        example = np.zeros(len(analysis.costs), np.int64)
        example[analysis.component] = analysis.graph.example
        return _PASSES.get(self.want.goal, 1.0) * binned(example, analysis.costs)[example]

    def select(self, budget: Budget) -> Selection:
        problem, goal, memory = self.problem, self.want.goal, budget.options.memory
        if problem.circuit is None:
            return self._elimination(budget)
        from fgc.runtime.exact.trellis import trellises

        special, at_once = self._structured(problem.circuit, memory)
        if special and at_once:
            return special
        dense, as_it_is, passes = self._elimination(budget), TabularForm(problem.graph), _PASSES.get(goal, 1.0)
        if special and special.seconds <= dense.seconds:
            return special
        if goal in ("mean", "marginal_map"):
            return dense
        # A trellis has no beliefs about the circuit's own terms, which the entropy needs.
        if dense.analysis and dense.seconds > _SOON and goal != "entropy":
            sparse = trellises(problem, memory)
            if sparse and passes * sparse.seconds < dense.seconds:
                return Selection(as_it_is, passes * sparse.seconds, lambda: sparse)
        return dense

    def _structured(self, circuit: Circuit, memory: int) -> tuple[Selection | None, bool]:
        """(the program of trees and assignments, if it applies; whether elimination is not worth a look)."""
        from fgc.runtime.exact.structures.recognition import structured

        problem, goal, statistic = self.problem, self.want.goal, self.want.statistic
        if goal == "marginal_map" or (statistic and statistic.has_counters):
            return None, False
        form = _Posed(Problem(problem.graph, problem.theta), statistic) if statistic else TabularForm(problem.graph)
        program = structured(form.graph, circuit, memory)
        if program is None:
            return None, False
        work: Work = "best" if goal == "map" else "max_marginals" if goal in ("top", "max_marginals") else "sums"
        seconds, size = program.cost(work)
        if size > memory:
            refusal = LimitError(f"the chart of a tree needs {amount(size)}", hint="raise the `memory` option")
            return (refused(form, refusal), True) if program.is_charted else (None, False)
        seconds *= _PASSES.get(goal, 1.0) if work == "sums" else 1.0
        return Selection(form, seconds, lambda: program), program.listing.seconds <= _SOON

    def _elimination(self, budget: Budget) -> Selection:
        problem, want, passes = self.problem, self.want, _PASSES.get(self.want.goal, 1.0)
        form = TabularForm(problem.graph)
        try:
            if problem.circuit is not None:
                from fgc.runtime.exact.tabular_forms import tabular_form

                form = tabular_form(problem, budget)
            form = _Posed(form.problem(problem.theta), want.statistic) if want.statistic else form
        except LimitError as error:
            return refused(form, error)
        seconds = math.inf if budget.options.method == "exact" else budget.left / passes
        marginal = want.goal == "marginal_map" and want.targets is not None
        last = np.isin(np.arange(form.graph.variables), np.asarray(want.targets)) if marginal else None
        plan, copies = (eliminate, WITH_TANGENTS) if want.goal == "covariance" else (analyse, 1)
        memory = budget.options.memory / copies
        analysis = plan(form.graph, form.theta(problem.theta), seconds=seconds, memory=memory, last=last)
        analysis = replace(analysis, bytes=copies * analysis.bytes, memory=budget.options.memory)
        if not analysis.fits:
            return refused(form, analysis.refusal(), analysis)
        return Selection(form, passes * analysis.seconds, lambda: Exact(analysis), analysis)

    def cheap_components(self, budget: Budget) -> Flags | None:
        """[variables]: the examples that fit their time and other cheap components, unless that is all or none."""
        analysis, graph = self.selection(budget).analysis, self.problem.graph
        if analysis is None or analysis.graph is not graph:
            return None
        each = budget.left / budget.examples
        fits = self._by_example(analysis) <= (budget.options.time if budget.examples > 1 else 0)
        cheapest = np.flatnonzero(~fits)[np.argsort(analysis.costs[~fits], kind="stable")]
        fits[cheapest] = np.cumsum(analysis.costs[cheapest]) <= _EASY_SHARE * each
        if not fits.any():
            return None
        whole = components(graph)  # the analysis also cuts at variables that the constraints leave one state
        easy: Flags = np.bincount(whole, ~fits[analysis.component])[whole] == 0
        return easy if (graph.card[easy] > 1).any() and not easy.all() else None

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        chosen, team, graph = self.selection(budget), budget.team, self.problem.graph
        program, form, decodes = chosen.program, chosen.form, want.goal in _DECODING
        width, lifted = chosen.analysis.width if chosen.analysis else None, form.theta(theta)
        report = Report("exact", True, width=width, proved=decodes or None, gap=0.0 if decodes else None)
        match want.goal:
            case "log_z":
                return Result(report, program.log_z(lifted, team))
            case "gradient" if lifted is theta:
                return Result(report, program.gradient(theta, want.mu, want.weights, team))
            case "gradient":
                beliefs = np.zeros(len(lifted))
                log_z = program.gradient(lifted, beliefs, want.weights, team)
                np.add(want.mu, form.mu(beliefs), out=want.mu)
                return Result(report, log_z)
            case "marginals" | "mean":
                mu = np.zeros(len(lifted))
                log_z = program.gradient(lifted, mu, np.ones(graph.examples), team, want.goal == "mean")
                if want.statistic:
                    possible(log_z)
                return Result(report, want.statistic.read(mu) if want.statistic else log_z, mu[: len(theta)])
            case "covariance":
                along = lifted if want.direction is None else form.tangent(want.direction)
                means, products = chosen.covariance(lifted, slice(None), along[None], want.weights, team)
                return Result(report, means[0], form.mu(products[0]))
            case "entropy":
                return Result(report, queries.entropy(program, lifted, team))
            case "draws":
                states, log_z = program.sample(lifted, want.count, budget.options.seed, team)
                return Result(replace(report, seed=budget.options.seed), log_z, states=states[:, : graph.variables])
            case "map" | "marginal_map":
                states, best = program.map(lifted, team)
                return Result(report, best, states=states[: graph.variables])
            case "max_marginals":
                return Result(report, mu=program.max_marginals(lifted, team)[: len(theta)])
            case "top":
                states, scores = self._ranked(lifted, want.count, budget)
                return Result(report, scores, states=states[:, : graph.variables])

    def _ranked(self, theta: Reals, count: int, budget: Budget) -> tuple[Integers32, Reals]:
        """The best `count` states, as in `queries.top`, within `time` and `memory`.

        Under constraints only the search tells that few exist.
        """
        chosen, options = self.selection(budget), budget.options
        graph = chosen.form.graph
        seconds, size = _RANK_PASSES * chosen.seconds + _RANK_SECONDS, 20 * graph.variables + 3 * int(graph.card.sum())
        by_time = math.inf if options.method == "exact" else budget.left / seconds
        by_memory = options.memory / max(size, 1)
        most = 1 + int(min(by_time, by_memory))
        need, hint = (
            (f"about {count * seconds:,.0f} s", 'raise the `time` option, or set `method` to "exact"')
            if by_time < by_memory
            else (amount(count * size), "raise the `memory` option")
        )
        refusal = LimitError(f"the best {count:,} assignments need {need}; {most:,} would fit", hint=hint)
        if count > most and self.problem.circuit is None and theta.min(initial=0) > -np.inf:
            assignments = np.bincount(graph.example, np.log(graph.card)).max(initial=0)  # in logarithms
            if assignments > math.log(most + 0.5):
                raise refusal
        states, scores = queries.top(chosen.program, theta, min(count, most + 1), budget.team)
        if len(states) > most:
            raise refusal
        return states, scores


def refused(form: TabularForm, refusal: Exception, analysis: Analysis | None = None) -> Selection:
    def build() -> DynamicProgram:
        raise refusal

    return Selection(form, math.inf, build, analysis)


class _Posed(TabularForm):
    """A tabular form with the tables whose beliefs a statistic reads. It holds for one theta only."""

    def __init__(self, plain: Problem, statistic: Statistic) -> None:
        self._posed = statistic.pose(plain)
        super().__init__(self._posed.graph)

    def theta(self, theta: Reals) -> Reals:
        return self._posed.theta
