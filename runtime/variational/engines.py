"""The variational engines: mean field, loopy belief propagation and weighted mini-buckets, under one driver."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from dataclasses import replace
from typing import Generic, Protocol, TypeVar

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers32, Reals
from fgc.base.errors import LimitError, OptionError
from fgc.base.simd import LANES
from fgc.base.team import Team
from fgc.compiler.graph import Graph
from fgc.compiler.plan import Cost
from fgc.compiler.problem import Problem, TabularForm
from fgc.runtime.core import factor_tables
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Result, Statistic, Want
from fgc.runtime.core.factors import constrained, like_theta, most_likely
from fgc.runtime.core.refusals import none_found, possible
from fgc.runtime.core.report import Report
from fgc.runtime.core.scoring import scores
from fgc.runtime.exact.tabular_forms import tabular_form
from fgc.runtime.global_factors.parity import Code, code_of
from fgc.runtime.mcmc.annealing import climb
from fgc.runtime.mcmc.kernels import seconds_per_sweep
from fgc.runtime.mcmc.starts import allowed_states
from fgc.runtime.variational import belief_propagation, decoding, mean_field, minibuckets, structured
from fgc.runtime.variational.fixed_points import FixedPoint, Mixture, Relax, from_decoded_states
from fgc.runtime.variational.global_mean_field import GlobalMeanField, least_seconds
from fgc.runtime.variational.schedule import TOLERANCE, USEFUL_ITERATIONS, Progress, within_budget

_DRAWN_STATES = 2**22
_BUCKET_SECONDS, _BUCKET_SWEEPS = 0.03, 10  # by which a learner's mini-buckets are sized: the longer counts
_NEW_TREES = 20  # the learner's step at which the weights have grown enough to say which factors are strong
_RESTART_ITERATIONS, _RESTART_SECONDS = 100, 0.5  # for the starts from decoded states: the longer, in iterations of BP
_READING_ITERATIONS, _CALL_SECONDS = 12, 1e-3  # to load the scores and read the beliefs
_CLAMP, _CLAMPED_ITERATIONS = 30.0, 3


class Beliefs(Protocol):
    def marginals(self) -> Reals: ...
    def log_z(self) -> Reals: ...
    def add_mu(self, mu: Reals, weights: Reals) -> None: ...


class Decodable(Beliefs, Protocol):
    def decode(self) -> Integers32: ...


class Iteration(Beliefs, Protocol):
    """An iteration on one graph. Each `run` continues from the last, and the other methods read its result."""

    def run(self, theta: Reals, iterations: int, tol: float, team: Team) -> Progress: ...


class Messages(Iteration, Decodable, Protocol): ...


class Product(Messages, Protocol):
    """Mean field of any kind, which can start from an assignment."""

    def run(
        self, theta: Reals, iterations: int, tol: float, team: Team, states: AnyIntegers | None = None
    ) -> Progress: ...


M = TypeVar("M", bound=Messages)


class Variational(Algorithm):
    """Answers every goal from the beliefs at which an iteration settles."""

    step_iterations: int  # in each step of a learner but the first
    _form: TabularForm | None = None
    _warm: Iteration | None = None
    _steps = 0

    @abstractmethod
    def build(self, problem: Problem, budget: Budget) -> Iteration:
        """The iteration, on the problem in its `form`, before any run."""

    @abstractmethod
    def settle(self, problem: Problem, want: Want, budget: Budget) -> tuple[Beliefs, Report]:
        """The iteration on the problem in its `form`, run for as long as the budget allows."""

    def form(self, budget: Budget) -> TabularForm:
        self._form = self._form or tabular_form(self.problem, budget)
        return self._form

    def lifted(self, theta: Reals, budget: Budget) -> Problem:
        return self.form(budget).problem(theta)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        if want.goal == "gradient":
            return self._step(theta, want, budget)
        if want.statistic:
            return self.average(theta, want.statistic, budget)
        lifted = self.lifted(theta, budget)
        beliefs, report = self.settle(lifted, want, budget)
        if want.goal == "log_z":
            return self.bounded(Result(report, beliefs.log_z()))
        if want.goal == "marginals":
            return Result(report, mu=like_theta(self.problem, beliefs.marginals()))
        mu = _mu(beliefs, lifted)
        reached = (mu != 0) & (lifted.theta > -np.inf)
        return Result(report, np.array([max(beliefs.log_z().sum() - mu[reached] @ lifted.theta[reached], 0.0)]))

    def bounded(self, log_z: Result) -> Result:
        """The result, with its log Z as whichever bounds this method gives."""
        return log_z

    def average(self, theta: Reals, statistic: Statistic, budget: Budget) -> Result:
        posed = statistic.pose(self.lifted(theta, budget))
        beliefs, report = self.settle(posed, Want("mean"), budget)
        return Result(report, statistic.read(_mu(beliefs, posed)))

    def _step(self, theta: Reals, want: Want, budget: Budget) -> Result:
        """Weights move little in a learner's step, so a few iterations keep up with them."""
        lifted, iterations = self.lifted(theta, budget), self.step_iterations
        if self._warm is None or (self._steps == _NEW_TREES and budget.options.blocks == "trees"):
            self._warm, iterations = self.build(lifted, budget), USEFUL_ITERATIONS
        self._steps += 1
        self._warm.run(lifted.theta, iterations, TOLERANCE, budget.team)
        found = self.bounded(Result(Report(self.method.name, False), self._warm.log_z()))
        if lifted.theta is theta:
            self._warm.add_mu(want.mu, want.weights)
        else:
            np.add(want.mu, self.form(budget).mu(_mu(self._warm, lifted, want.weights)), out=want.mu)
        return found

    def confirm_possible(self, lifted: Problem, beliefs: Beliefs, states: Integers32, budget: Budget) -> None:
        """Raises unless some state is allowed: local beliefs can agree where no whole assignment does."""
        if (
            lifted.theta.min(initial=0) == -np.inf
            and possible(beliefs.log_z()).size
            and constrained(lifted.graph, lifted.theta)
        ):
            options, problem = budget.options, self.at(lifted.theta[: len(self.problem.theta)])
            if lifted.graph is not self.problem.graph and problem.circuit is None:  # a statistic was posed on it
                problem = self.problem
            allowed_states(problem, states[None, : problem.graph.variables], options.seed, budget.team, options.memory)


class Restarted(Variational, Generic[M]):
    """An iteration that may have several fixed points. Unless `tol` is 0, it also starts from decoded states."""

    adds: bool  # whether distinct fixed points add up their Z; if not, the best one counts
    gain = 1  # how many times sooner than on one core its iterations run; reading their result is no sooner

    @abstractmethod
    def build(self, problem: Problem, budget: Budget) -> M: ...

    @abstractmethod
    def seconds_per_iteration(self, iteration: M, problem: Problem) -> float: ...

    @abstractmethod
    def run(self, iteration: M, problem: Problem, start: AnyIntegers | None, budget: Budget) -> Report:
        """Iterates for as long as the budget allows, from that assignment or else from where the iteration is."""

    def settle(self, problem: Problem, want: Want, budget: Budget) -> tuple[Decodable, Report]:
        tables, points = want.goal in ("mean", "entropy"), []
        if budget.options.tol != 0 and problem.graph.variables:
            seconds = _RESTART_ITERATIONS * belief_propagation.seconds_per_iteration(problem.graph)
            with budget.at_most(min(max(seconds, _RESTART_SECONDS), budget.left / 2)):
                points = from_decoded_states(problem, self.relaxer(problem, budget, tables), budget)
            points = [point for point in points if point.report.converged or not self.adds]
        iteration = self.build(problem, budget)
        report = self.run(iteration, problem, want.start, budget)
        if not points:
            return iteration, report
        own = [self._read(iteration, problem, report, tables)] if report.converged or not self.adds else []
        mixture = Mixture(problem.graph, own + points, add=self.adds)
        return mixture, mixture.report

    def relaxer(self, problem: Problem, budget: Budget, tables: bool = False) -> Relax:
        """A function that finds a fixed point from a start, in a share of the budget.

        Only its first call can take the method's own start.
        """
        built = functools.cache(lambda: self.build(problem, budget))

        def relax(start: AnyIntegers | None, share: float) -> FixedPoint:
            budget.spend(_READING_ITERATIONS * self.seconds_per_iteration(built(), problem) + _CALL_SECONDS)
            with budget.share(share):
                return self._read(built(), problem, self.run(built(), problem, start, budget), tables)

        return relax

    def _read(self, iteration: M, problem: Problem, report: Report, tables: bool) -> FixedPoint:
        marginals, mu = iteration.marginals(), _mu(iteration, problem) if tables else np.zeros(0)
        states = most_likely(problem.graph.card, marginals) if self.adds else iteration.decode()
        return FixedPoint(
            marginals, iteration.log_z(), report, states, mu, float(-marginals @ np.log(marginals + 1e-300))
        )


class MeanFieldInference(Restarted[Product]):
    """Structured over trees, if the `blocks` option says so. It takes soft global factors as they are."""

    step_iterations, adds = 3, False

    def cost(self, budget: Budget) -> Cost:
        graph, theta, circuit = self.problem.graph, self.problem.theta, self.problem.circuit
        if circuit is not None:
            try:
                return Cost(math.inf if len(circuit.required) else least_seconds(graph, self.form(budget).graph))
            except LimitError:
                return Cost(math.inf)
        if self.want.goal != "log_z" and constrained(graph, theta):  # it would keep to the neighbourhood of one state
            return Cost(math.inf)
        return Cost(USEFUL_ITERATIONS * mean_field.seconds_per_iteration(graph, theta))

    def lifted(self, theta: Reals, budget: Budget) -> Problem:
        return self.at(theta)

    def build(self, problem: Problem, budget: Budget) -> Product:
        trees, memory = budget.options.blocks == "trees", budget.options.memory
        if problem.circuit is None:
            graph = problem.graph
            return (
                structured.StructuredMeanField(graph, problem.theta, memory)
                if trees
                else mean_field.MeanField(graph, memory)
            )
        if trees:
            raise OptionError("structured mean field cannot take a global factor", hint='leave `blocks` at "auto"')
        return GlobalMeanField(problem, memory)

    def seconds_per_iteration(self, iteration: Product, problem: Problem) -> float:
        if isinstance(iteration, GlobalMeanField):
            return iteration.seconds
        if isinstance(iteration, structured.StructuredMeanField):
            return structured.seconds_per_iteration(problem.graph)
        return mean_field.seconds_per_iteration(problem.graph, problem.theta)

    def run(self, iteration: Product, problem: Problem, start: AnyIntegers | None, budget: Budget) -> Report:
        run = functools.partial(iteration.run, problem.theta, team=budget.team, states=start)
        return within_budget("meanfield", run, self.seconds_per_iteration(iteration, problem) / self.gain, budget)

    def settle(self, problem: Problem, want: Want, budget: Budget) -> tuple[Decodable, Report]:
        product, report = super().settle(problem, want, budget)
        if want.goal != "map" and (problem.circuit is not None or problem.theta.min(initial=0) == -np.inf):
            self.bounded(Result(report, product.log_z()))
        return product, report

    def bounded(self, log_z: Result) -> Result:
        if log_z.values.min(initial=0) == -np.inf:
            raise none_found("mean field")
        return replace(log_z, lower=log_z.value)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        problem = self.at(theta)
        if want.goal == "map":
            product, report = self.settle(problem, want, budget)
            return _decoded(problem, product.decode(), report, budget)
        if want.goal == "draws":
            # Every assignment with mass in the plain product is allowed, which is not so for the structured one.
            with budget.using(blocks="single"):
                product, report = self.settle(problem, want, budget)
            random = np.random.default_rng(budget.options.seed)
            states = mean_field.independent_draws(problem.graph.card, product.marginals(), want.count, random)
            return Result(replace(report, seed=budget.options.seed), states=states)
        if want.goal == "entropy" and problem.circuit is not None:
            found = self.solve(theta, Want("marginals"), budget)
            p = found.mu[found.mu > 0]
            return Result(found.report, np.array([-p @ np.log(p)]))
        return super().solve(theta, want, budget)

    def average(self, theta: Reals, statistic: Statistic, budget: Budget) -> Result:
        if self.problem.circuit is None and not statistic.has_counters:
            return super().average(theta, statistic, budget)
        # A counter is a function of other variables, so a product of distributions over both would be stuck.
        drawn = self.solve(theta, Want("draws", count=1 + _DRAWN_STATES // (self.problem.graph.variables + 1)), budget)
        return Result(drawn.report, statistic.mean(drawn.states))


class LoopyBP(Restarted[Messages]):
    """Sum-product, whose log Z is Bethe's estimate; for a MAP state, max-product. A code has the tanh rule."""

    step_iterations, adds = 10, True

    @functools.cached_property
    def code(self) -> Code | None:
        return self._code_at(self.problem.theta)

    def _code_at(self, theta: Reals) -> Code | None:
        """The problem as a code with loops, if it is one and the goal needs no beliefs of factors."""
        if self.want.goal not in ("map", "marginals") or self.method.place == "cuda":
            return None
        code = code_of(self.at(theta))
        return code if code and decoding.has_loops(code) else None

    def cost(self, budget: Budget) -> Cost:
        if self.code:
            favoured = self.want.goal == "map" or decoding.is_too_wide(self.code, budget.left)  # for any sampler too
            reason = "the factors are parity checks, which belief propagation decodes" * favoured
            return Cost(USEFUL_ITERATIONS * decoding.seconds_per_iteration(self.code), favoured=reason)
        try:
            lifted = self.lifted(self.problem.theta, budget)
        except LimitError:
            return Cost(math.inf)
        return Cost(USEFUL_ITERATIONS * belief_propagation.seconds_per_iteration(lifted.graph, lifted.theta))

    def build(self, problem: Problem, budget: Budget, maximum: bool = False) -> Messages:
        return belief_propagation.BeliefPropagation(problem.graph, maximum, memory=budget.options.memory)

    def seconds_per_iteration(self, iteration: Messages, problem: Problem) -> float:
        return belief_propagation.seconds_per_iteration(problem.graph, problem.theta)

    def run(self, iteration: Messages, problem: Problem, start: AnyIntegers | None, budget: Budget) -> Report:
        """Messages start from an assignment by passing a few times under a field that all but clamps it."""
        graph, seconds = problem.graph, self.seconds_per_iteration(iteration, problem) / self.gain
        if start is not None:
            clamped = problem.theta.copy()
            clamped[graph.first + start] += _CLAMP
            iteration.run(clamped, _CLAMPED_ITERATIONS, 0.0, budget.team)
            budget.spend(_CLAMPED_ITERATIONS * seconds)
        return within_budget("bp", functools.partial(iteration.run, problem.theta, team=budget.team), seconds, budget)

    def settle(self, problem: Problem, want: Want, budget: Budget) -> tuple[Decodable, Report]:
        messages, report = super().settle(problem, want, budget)
        if problem.theta.min(initial=0) == -np.inf:
            self.confirm_possible(problem, messages, messages.decode(), budget)
        return messages, report

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        code = self.code if theta is self.problem.theta else self._code_at(theta)
        if code and want.goal == "marginals" and (beliefs := decoding.marginals(self.at(theta), code, budget)):
            return Result(beliefs[1], mu=like_theta(self.problem, beliefs[0]), settled=True)
        if want.goal != "map":
            return super().solve(theta, want, budget)
        if code and len((found := decoding.decoded(self.at(theta), code, budget)).states):
            return found
        lifted = self.lifted(theta, budget)
        messages = self.build(lifted, budget, maximum=True)
        report = self.run(messages, lifted, None, budget)
        problem, states = self.at(theta), messages.decode()[: self.problem.graph.variables]
        if want.start is not None and scores(problem, states).min() == -np.inf:  # a repair may take long
            return Result(report)
        found = _decoded(problem, states, report, budget)
        return replace(found, finds=found.states[None])

    def average(self, theta: Reals, statistic: Statistic, budget: Budget) -> Result:
        model = self.lifted(theta, budget)
        posed = statistic.pose(model)
        # Two factors over one scope would each take the other for independent evidence, so they are made one.
        graph, merged, address, target = factor_tables.merged(posed.graph, posed.theta)
        if _joined(graph) > _joined(factor_tables.merged(model.graph, model.theta)[0]):
            raise OptionError(
                "belief propagation has beliefs only about single variables, and about the variables of one factor",
                hint='use a sampler, such as `method="gibbs"`',
            )
        messages, report = self.settle(Problem(graph, merged), Want("mean"), budget)
        mu, size = _mu(messages, Problem(graph, merged)), len(posed.theta)
        scale = np.repeat(posed.graph.scale, factor_tables.sizes(posed.graph).astype(np.int64))
        return Result(report, statistic.read(mu[:size] + np.bincount(address, scale * mu[target], size)))


class MiniBucketElimination(Variational):
    """Mini-bucket elimination, whose log Z and max-marginals are upper bounds."""

    step_iterations = 1

    def cost(self, budget: Budget) -> Cost:
        try:
            return Cost(minibuckets.least_seconds(self.form(budget).graph))
        except LimitError:
            return Cost(math.inf)

    def build(self, problem: Problem, budget: Budget) -> Iteration:
        sweep = seconds_per_sweep(self.problem, budget.options.memory, LANES)
        sizing = Budget(replace(budget.options, time=max(_BUCKET_SECONDS, _BUCKET_SWEEPS * sweep)), budget.team)
        return minibuckets.fitting(problem.graph, sizing)

    def settle(self, problem: Problem, want: Want, budget: Budget) -> tuple[Beliefs, Report]:
        buckets, report = minibuckets.tightened(problem, budget, maximum=want.goal == "max_marginals")
        if want.goal != "max_marginals":
            if report.exact:
                possible(buckets.log_z())
            else:
                self.confirm_possible(problem, buckets, np.zeros(problem.graph.variables, np.int32), budget)
        return buckets, report

    def bounded(self, log_z: Result) -> Result:
        return replace(log_z, upper=log_z.value)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        if want.goal != "max_marginals":
            return super().solve(theta, want, budget)
        buckets, report = self.settle(self.lifted(theta, budget), want, budget)
        return Result(report, mu=like_theta(self.problem, buckets.marginals() + possible(buckets.log_z()).sum()))


def _decoded(problem: Problem, states: Integers32, report: Report, budget: Budget) -> Result:
    """What the beliefs favour; if that is forbidden, an allowed state near it."""
    if (values := scores(problem, states)).min() > -np.inf:
        return Result(report, values, states=states)
    return replace(climb(problem, states, budget), report=report)


def _mu(beliefs: Beliefs, problem: Problem, weights: Reals | None = None) -> Reals:
    mu = np.zeros(len(problem.theta))
    beliefs.add_mu(mu, np.ones(problem.graph.examples) if weights is None else weights)
    return mu


def _joined(graph: Graph) -> int:
    return int(np.count_nonzero(np.diff(graph.start) > 1))
