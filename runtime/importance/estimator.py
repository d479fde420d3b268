"""Averages and log Z from independent particle populations of an importance sampler, or from accept-reject.

Population g has an unbiased estimate Z_g of Z, and a mean m_g. With w_g = Z_g / sum of Z, the answer is sum of w_g m_g,
its variance is estimated by sum of w_g**2 (m_g - answer)**2, and the effective sample size of a probability p is
p (1 - p) over that. All of it rests on there being several populations of weight: 1 / sum of w_g**2 counts them.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from fgc.base.arrays import Integers32, Reals, offsets, runs
from fgc.base.errors import LimitError
from fgc.base.team import progress
from fgc.compiler.plan import Cost
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Result, Statistic, Want
from fgc.runtime.core.factors import constrained, forbids, like_theta
from fgc.runtime.core.refusals import impossible, none_found, possible
from fgc.runtime.core.report import Report, too_rough
from fgc.runtime.exact.tabular_forms import tabular_form
from fgc.runtime.importance.missed import missed_log_z
from fgc.runtime.importance.product import ProductProposal
from fgc.runtime.importance.proposal import MiniBucketProposal, Population
from fgc.runtime.mcmc.diagnostics import AMPLE, APART, ESS
from fgc.runtime.mcmc.driver import MarkovChains
from fgc.runtime.mcmc.kernels import kernel_for
from fgc.runtime.variational import minibuckets
from fgc.runtime.variational.engines import MeanFieldInference
from fgc.runtime.variational.fixed_points import decoded_states

_USEFUL_PARTICLES = 8000  # in all populations together
_PARTICLE_SECONDS = 4e-9  # for each variable and each slot
_BEAM_SHARE, _DECODING_SHARE = 0.05, 0.05
_PROBING_SHARE = 0.4  # under hard constraints, to look for missed mass
_GUIDE_SHARE = 0.15  # of the budget, to build the proposal
_POPULATIONS = 32  # that the budget is cut into, unless they would be larger than this:
_MOST_PARTICLES = 8192
_TOGETHER = 4  # populations between two looks at the budget
_CALL_SECONDS = 3e-4
_COUNT_SECONDS = 4e-9  # to count one state of one draw
_FEWEST, _COLLAPSED = 5.0, 1.5  # effective populations
_SCOUTING_SWEEPS = 128
_RARE = 0.02  # a probability below this has too few hits for its variance to be known


class ImportanceSampling(Algorithm):
    """Sequential importance sampling or accept-reject. For log Z, a beam search adds a bound on either side."""

    pauses = True
    _populations: _Populations | None = None
    _beam: Population
    _decoded: float | None = None  # the best score of a decoded state

    def cost(self, budget: Budget) -> Cost:
        problem, options = self.problem, budget.options
        try:
            graph = tabular_form(problem, budget).graph
        except LimitError:
            return Cost(math.inf)
        if options.sweeps or options.chains or options.blocks != "auto":  # which ask for Markov chains
            return Cost(math.inf)
        size = graph.variables + len(graph.var)
        seconds = minibuckets.least_seconds(graph) + _USEFUL_PARTICLES * _PARTICLE_SECONDS * size
        trapping = seconds <= budget.left and problem.circuit is None and constrained(graph, problem.theta)
        return Cost(seconds, favoured="hard constraints can trap a chain" * trapping)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        problem = self.at(theta)
        if self._populations is None or self._populations.problem.theta is not theta:
            proposal = self._proposal(problem, budget)
            self._beam, self._decoded = _beam(proposal, self.method.name, want, budget), None
            self._populations = _Populations(problem, self.method.name, proposal, budget, want.statistic, want.count)
        populations, beam = self._populations, self._beam
        bounded = Result(Report("minibucket", True), np.array([beam.value]), lower=beam.value, upper=beam.upper)
        if beam.value == beam.upper:
            return bounded
        enough = budget.enough if want.goal == "log_z" or not (want.pilot or want.count) else AMPLE
        enough, probing = max(enough, want.count * (not want.pilot)), _PROBING_SHARE * forbids(problem)
        populations.advance((1 - _DECODING_SHARE - probing) * budget.left if want.pilot is None else want.pilot, enough)
        if want.pilot is None and not populations.report().converged:
            populations.advance((1 - _DECODING_SHARE) * budget.left, enough)
        states = populations.draws() if want.goal == "draws" and want.pilot is None else beam.states[:1].ravel()
        found = Result(
            populations.report(), states=states, collapsed=populations.collapsed, seconds=populations.seconds
        )
        if want.goal == "draws" and want.pilot is None and populations.method != "rejection" and found.report.ess:
            # Draws are resampled from the particles, and so repeat: the variances of the two steps add.
            found = replace(found, report=replace(found.report, ess=1 / (1 / found.report.ess + 1 / want.count)))
        value, stderr = populations.log_z()
        if found.report.converged:
            value, doubt = self._checked(problem, populations, budget, pilot=want.pilot is not None)
            found = replace(found, report=found.report.doubting(doubt))
        if want.goal == "log_z":  # runs that disagree on the marginals have missed weight that no error bar shows
            report = found.report.doubting(too_rough(stderr) or found.report.doubt)
            states = states[: problem.graph.variables]
            return replace(
                bounded,
                report=report,
                values=np.array([value]),
                states=states,
                stderr=stderr,
                collapsed=found.collapsed,
            )
        if want.pilot is not None and not populations.found:
            return found
        found = replace(found, mu=like_theta(problem, populations.marginals()))
        if want.statistic is None:
            return found
        mean, stderr_of_each = populations.average()
        return replace(found, values=mean, stderr=float(stderr_of_each[0]) if len(mean) else 0.0)

    def _checked(
        self, problem: Problem, populations: _Populations, budget: Budget, *, pilot: bool
    ) -> tuple[float, str | None]:
        """(log Z with any mass that the populations prove to have missed, the doubt if that is much)."""

        def log_z(part: Problem) -> float:
            with budget.using(blocks="auto"):
                second = _Populations(part, "importance", self._proposal(part, budget), budget, None, 0)
            second.advance(0.0)
            return second.log_z()[0]

        value, stderr = populations.log_z()
        if self._decoded is None:
            with budget.at_most(_DECODING_SHARE * budget.options.time):
                self._decoded = float(decoded_states(problem, budget)[1].max(initial=-math.inf))
        if self._decoded > value + 3 * stderr + _RARE:
            return value, "a state that decoding found outweighs all that it reached"
        if pilot or not forbids(problem):
            return value, None
        with budget.at_most(_PROBING_SHARE * budget.options.time):
            missed = missed_log_z(problem, populations.marginals(), log_z, value + math.log(_RARE), budget)
        share = math.exp(missed - (value := float(np.logaddexp(value, missed))))
        doubt = f"its first runs missed some allowed states, which hold {share:.0%} of the probability or more"
        return value, doubt if share > _RARE else None

    def _proposal(self, problem: Problem, budget: Budget) -> MiniBucketProposal | ProductProposal:
        with budget.share(_GUIDE_SHARE):
            if budget.options.blocks != "single":
                buckets, _ = minibuckets.tightened(tabular_form(problem, budget).problem(problem.theta), budget)
                possible(buckets.log_z())
                return MiniBucketProposal(buckets)
            q = MeanFieldInference(self.method, problem, self.want).solve(problem.theta, Want("marginals"), budget).mu
        product = ProductProposal(problem, q[runs(problem.graph.first, problem.graph.card)])
        if self.method.name == "rejection":
            with budget.share(_GUIDE_SHARE):
                ratio = tabular_form(problem, budget).problem(product.ratio.theta)
                product.bound = float(minibuckets.tightened(ratio, budget, maximum=True)[0].log_z().sum())
        return product


def _beam(proposal: MiniBucketProposal | ProductProposal, method: str, want: Want, budget: Budget) -> Population:
    """The states that a beam keeps sum to a lower bound; with the bounds on those that it drops, to an upper one."""
    if want.goal != "log_z" or method == "rejection" or not isinstance(proposal, MiniBucketProposal):
        return Population(-math.inf, proposal.bound, np.zeros((0, 0), np.int32), 0.0)
    width = proposal.particles(_BEAM_SHARE * budget.left, budget.options.memory / 2)
    (beam,) = budget.team.map(lambda _: proposal.search(width, budget.team), [0])
    budget.spend(beam.seconds)
    if beam.upper == -math.inf:
        raise impossible()
    return beam


class _Populations:
    """`advance` may be called again and again. It keeps `keep` draws, and the mean of a statistic."""

    def __init__(
        self,
        problem: Problem,
        method: str,
        proposal: MiniBucketProposal | ProductProposal,
        budget: Budget,
        statistic: Statistic | None,
        keep: int,
    ) -> None:
        self.problem, self.method, self.proposal, self._graph = problem, method, proposal, problem.graph
        self._budget, self._statistic = budget, statistic
        self._particles = min(
            self.proposal.particles(budget.left / _POPULATIONS, budget.options.memory / 2 / _TOGETHER), _MOST_PARTICLES
        )
        self._values: list[float] = []
        self._sums, self.seconds = _Sums(), 0.0
        self._reading = _COUNT_SECONDS * problem.graph.variables + (statistic.seconds if statistic else 0.0)
        self._random = np.random.default_rng(budget.options.seed)
        self._kept, self._filled = np.empty((keep, problem.graph.variables), np.int32), 0

    def advance(self, seconds: float, enough: float = math.inf) -> None:
        """Draws for so many seconds, and stops early at an effective sample size of `enough`."""
        end = self._budget.left - seconds
        with progress("sampling", seconds) as advance:
            while not self._values or (self._budget.left > max(end, 0) and not self._budget.team.late()):
                before = self._budget.left
                self._more()
                advance(before - max(self._budget.left, end))
                report = self.report()
                if report.converged and (report.ess or 0) >= enough:
                    break

    def _more(self) -> None:
        keys = range(len(self._values), len(self._values) + _TOGETHER)
        for population, means in self._budget.team.map(self._run, keys):
            if population.upper == -math.inf:
                raise impossible()
            seconds = population.seconds + _CALL_SECONDS + len(population.states) * self._reading
            self._budget.spend(seconds)
            self.seconds += seconds
            self._values.append(population.value)
            if means is not None:
                self._keep(population.states, self._sums.add(population.value, means))

    def _run(self, key: int) -> tuple[Population, Reals | None]:
        draw = self.proposal.propose if self.method == "rejection" else self.proposal.sample
        population = draw(self._particles, self._budget.options.seed, key, self._budget.team)
        states = population.states[:, : self._graph.variables]
        if not len(states):
            return population, None
        cell = offsets(self._graph.card)
        marginals = np.bincount((states + cell[:-1]).ravel("K"), minlength=cell[-1]) / len(states)
        return population, np.append(marginals, self._statistic.mean(states) if self._statistic else [])

    def _keep(self, states: Integers32, share: float) -> None:
        """Accepted draws are all kept. A population takes over each place with its share of the weight so far."""
        if self.method == "rejection":
            places = np.arange(self._filled, min(self._filled + len(states), len(self._kept)))
        else:
            places = np.flatnonzero(self._random.random(len(self._kept)) < share)
        rows = self._random.choice(len(states), len(places), replace=len(places) > len(states))
        self._kept[places], self._filled = states[rows, : self._graph.variables], self._filled + len(places)

    @property
    def found(self) -> bool:
        return self._sums.weight > 0

    @property
    def collapsed(self) -> bool:
        """Whether one population outweighs all the others, which more of them seldom mend."""
        return self._sums.effective() < _COLLAPSED

    def draws(self) -> Integers32:
        while self._filled < len(self._kept) and self._budget.left > 0 and not self._budget.team.late():
            self._more()
        if self._filled < len(self._kept):
            raise LimitError(
                f"{self.method} found only {self._filled:,} of {len(self._kept):,} draws",
                hint="raise the `time` option, or try another `method`",
            )
        return self._kept

    def marginals(self) -> Reals:
        if not self.found:
            raise none_found(self.method)
        return self._sums.mean()[: self._graph.card.sum()]

    def average(self) -> tuple[Reals, Reals]:
        """The statistic's mean and standard error."""
        own = len(self.marginals())
        return self._sums.mean()[own:], np.sqrt(self._sums.variance()[own:])

    def log_z(self) -> tuple[float, float]:
        """The estimate, and its standard error."""
        if not self.found:
            return -math.inf, math.inf
        value = float(np.logaddexp.reduce(self._values)) - math.log(len(self._values))
        return value, float(np.exp(np.array(self._values) - value).std(ddof=1)) / math.sqrt(len(self._values))

    def report(self) -> Report:
        count, effective, ess, acceptance = len(self._values), self._sums.effective(), 0.0, None
        if self.method == "rejection":
            acceptance = math.exp(self.log_z()[0] - self.proposal.bound)
            ess, effective = acceptance * count * self._particles, math.inf
        elif effective < _FEWEST:
            ess = effective
        else:
            p = self.marginals()
            variance = self._sums.variance()[: len(p)]
            common = (np.minimum(p, 1 - p) > _RARE) & (variance > 0)
            ess = float(((p * (1 - p))[common] / variance[common]).min(initial=effective * self._particles))
        doubt = None
        if effective < _FEWEST:
            doubt = f"only about {effective:.0f} of its {count} independent runs carry weight"
        elif ess < ESS:
            doubt = f"its effective sample size is {ess:.0f}"
        elif self.method == "importance" and isinstance(self.proposal, ProductProposal) and self._has_modes:
            doubt = "mean field proposes one mode, and chains from scattered starts stay in several"
        seed = self._budget.options.seed
        return Report(self.method, False, ess=ess, acceptance=acceptance, seed=seed).doubting(doubt)

    @cached_property
    def _has_modes(self) -> bool:
        """Weights cannot tell of a mode that is never proposed."""
        chains = MarkovChains(kernel_for(self.problem, self._budget.options), self._budget.team)
        chains.burn(_SCOUTING_SWEEPS, self._budget.team)
        chains.run(_SCOUTING_SWEEPS, self._budget.team)
        self._budget.spend(2 * _SCOUTING_SWEEPS * chains.seconds_per_sweep())
        return bool(chains.summary.diagnosis().rhat > APART)


class _Sums:
    """Running sums of w, w m and w**2, and of w**2 d and (w d)**2 for d = m less the first m.

    The weights are on the scale of the largest so far.
    """

    def __init__(self) -> None:
        self._scale, self.weight, self._square = -math.inf, 0.0, 0.0
        self._moments = np.zeros((3, 1))

    def add(self, log_weight: float, mean: Reals) -> float:
        """Returns the new one's share of the weight."""
        scale = max(self._scale, log_weight)
        old, new, self._scale = math.exp(self._scale - scale), math.exp(log_weight - scale), scale
        if not self.weight:
            self._first = mean
        apart = new * (mean - self._first)
        self.weight, self._square = old * self.weight + new, old**2 * self._square + new**2
        terms = np.stack([new * mean, new * apart, apart**2])
        self._moments = self._moments * np.array([[old], [old**2], [old**2]]) + terms
        return new / self.weight

    def effective(self) -> float:
        return self.weight**2 / self._square if self.weight else 0.0

    def mean(self) -> Reals:
        mean: Reals = self._moments[0] / self.weight
        return mean

    def variance(self) -> Reals:
        """The variance of the mean. One population alone tells nothing of it."""
        shift, effective = self.mean() - self._first, self.effective()
        if effective < 1.01:
            return np.full(len(shift), np.inf)
        spread = np.maximum(self._moments[2] - 2 * shift * self._moments[1] + shift**2 * self._square, 0)
        variance: Reals = spread / self.weight**2 * effective / (effective - 1)
        return variance
