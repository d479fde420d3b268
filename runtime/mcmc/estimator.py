"""The MCMC engine. Its chains find their own length: rounds double, and those before convergence count as burn-in."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers32, Reals
from fgc.base.simd import LANES
from fgc.compiler.plan import Cost, Method
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Result, Want
from fgc.runtime.core.factors import like_theta
from fgc.runtime.core.joints import Joints
from fgc.runtime.core.report import Report
from fgc.runtime.core.scoring import scores
from fgc.runtime.global_factors.expectation import Expected
from fgc.runtime.mcmc import kernels, swendsen_wang
from fgc.runtime.mcmc.annealing import climb
from fgc.runtime.mcmc.diagnostics import AMPLE, APART, ESS, RHAT
from fgc.runtime.mcmc.driver import Ensemble, MarkovChains
from fgc.runtime.mcmc.kernel import Kernel

_USEFUL_SWEEPS = 600  # with burn-in: enough for chains that mix well to show it
_RUNS = {"tempering": 10, "swendsenwang": 0.1}  # a ladder has about ten rungs, and a cluster move is worth ten sweeps
_FEWEST_SWEEPS, _FIRST_SWEEPS = 4, 64
_BURN = 0.25  # of given sweeps; and of its first run, what a ladder of temperatures has to adapt in
_DRAWN_STATES = 2**24  # that one round keeps, to count joint tables in
_OVERHEAD = 1.5  # of gathering marginals and diagnostics, as a factor on a sweep
_ROUND_SECONDS = 3e-3
_DRAWING_SHARE = 0.5
_CANDIDATES = 256  # draws, of which the best is improved to a MAP state

# For a learner:
_LEARNER_BURN = 100
_STEP_SECONDS, _MOST_STEP_SWEEPS = 1e-3, 200  # a step takes about that long even without any
_LEAST_STEP_SWEEPS, _LEAST_STEP_DRAWS = 2, 256  # draws are sweeps times chains times examples


def cost_of_chains(method: Method, problem: Problem, budget: Budget, sweeps: float, chains: int | None) -> Cost:
    """The cost of so many sweeps. Given the option `sweeps`, chains are run whatever they cost."""
    options, clusters = budget.options, method.name == "swendsenwang"
    if clusters and (options.sweeps or options.blocks != "auto" or not swendsen_wang.suits(problem)):
        return Cost(math.inf)
    seconds = sweeps * kernels.seconds_per_sweep(problem, options.memory, chains, clusters=clusters)
    return Cost(seconds, favoured="`sweeps` asks for chains" if options.sweeps else "")


class MCMC(Algorithm):
    """Gibbs sampling or Metropolis, with or without parallel tempering. Options that are given are obeyed."""

    pauses = True

    def __init__(self, method: Method, problem: Problem, want: Want) -> None:
        super().__init__(method, problem, want)
        self._run: ChainRun | None = None
        self._persistent: MarkovChains | None = None

    def cost(self, budget: Budget) -> Cost:
        if self.method.name == "tempering" and budget.options.sweeps:
            return Cost(math.inf)
        options, runs = budget.options, _RUNS.get(self.method.name, 1)
        cost = cost_of_chains(self.method, self.problem, budget, runs * _USEFUL_SWEEPS, options.chains)
        if runs < 1:  # it is only a rival of single moves
            single = _USEFUL_SWEEPS * kernels.seconds_per_sweep(self.problem, options.memory, options.chains)
            return Cost(max(cost.seconds, single))
        return cost

    def kernel(self, problem: Problem, budget: Budget) -> Kernel:
        return kernels.kernel_for(problem, budget.options, clusters=self.method.name == "swendsenwang")

    def chains(self, problem: Problem, budget: Budget, states: AnyIntegers | None = None) -> Ensemble:
        """A quarter of them begin at the rows of `states`, or up to half if those are more."""
        kernel, tempered = self.kernel(problem, budget), self.method.name == "tempering"
        chains = budget.options.chains or kernel.chains
        if states is not None and len(states):
            states = np.resize(states, (min(max(len(states), chains // 4), chains // 2), states.shape[1]))
        return MarkovChains(kernel, budget.team, chains=chains, tempered=tempered, states=states)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        problem = self.at(theta)
        if want.goal == "gradient":
            return self._step(problem, want, budget)
        if want.goal == "map":
            drawn = self.solve(theta, Want("draws", count=_CANDIDATES), budget)
            best = drawn.states[np.argmax(scores(problem, drawn.states).sum(axis=1))]
            return replace(climb(problem, best, budget), report=drawn.report)
        if self._run is None or self._run.problem.theta is not theta:
            self._run = ChainRun(self.chains(problem, budget, want.start), problem, want, budget)
        if want.pilot is not None:
            self._run.advance(want.pilot, AMPLE)
        elif want.goal == "draws":
            self._run.advance(_DRAWING_SHARE * budget.left, AMPLE)  # the draws come from the sweeps after these
            return self._named(self._run.result(self._run.draws(want.count)))
        else:
            self._run.advance(budget.left, budget.enough)
        return self._named(self._run.result())

    def _named(self, found: Result) -> Result:
        name = self.method.name
        return replace(found, report=replace(found.report, method=name)) if name == "swendsenwang" else found

    def _step(self, problem: Problem, want: Want, budget: Budget) -> Result:
        """Weights move little in a learner's step, so a few sweeps keep up with them (Younes; Tieleman)."""
        options, team, examples = budget.options, budget.team, problem.graph.examples
        if self._persistent is None:
            kernel = self.kernel(problem, budget)
            count = options.chains or min(kernel.chains, LANES if examples > 1 else kernel.chains)
            self._persistent = MarkovChains(kernel, team, chains=count)
            self._persistent.burn(_LEARNER_BURN, team)
        else:
            self._persistent.retarget(problem.theta, team)
        chains = self._persistent
        needed = max(_LEAST_STEP_DRAWS // (chains.chains * examples), _LEAST_STEP_SWEEPS)
        sweeps = min(max(int(_STEP_SECONDS / chains.seconds_per_sweep()), needed), _MOST_STEP_SWEEPS)
        chains.add_mu(want.mu, want.weights, options.sweeps or sweeps, team)
        return Result(Report("gibbs", False), np.full(examples, np.nan))


class ChainRun:
    """The chains of one query, and what they have gathered."""

    def __init__(self, chains: Ensemble, problem: Problem, want: Want, budget: Budget) -> None:
        self.chains, self.problem, self._budget = chains, problem, budget
        self._statistic, self._keep = want.statistic, want.count
        self._made = 0  # sweeps, burn-in included
        self._tables: Reals | float = 0.0
        self._drawn: Integers32 | None = None

    def advance(self, seconds: float, enough: float) -> None:
        """Runs for so long, or until the effective sample size is `enough`. With given `sweeps`, it runs only once."""
        chains, budget, options, end = self.chains, self._budget, self._budget.options, self._budget.left - seconds
        given = options.sweeps or (options.thin * self._each_chain(self._keep) if options.thin else 0)
        if not self._made:
            burn = math.ceil(_BURN * given) if given else min(_FIRST_SWEEPS, self._affordable(_BURN * seconds))
            if len(chains.ladder) > 1 and not given:
                burn = min(self._affordable(_BURN * seconds / 2), 16 * _FIRST_SWEEPS)
            self._spend(chains.burn(burn if options.burn is None else options.burn, budget.team))
        if given:
            self._drawn = self._sweep(given, self._keep) if self._drawn is None else self._drawn
            return
        while not chains.summary.sweeps or not (budget.left <= max(end, 0) or budget.team.late()):
            so_far, (rhat, ess) = chains.summary.sweeps, chains.summary.diagnosis()
            if rhat < RHAT and ess >= enough:
                break
            sweeps, most = max(self._made, _FIRST_SWEEPS), self._affordable(budget.left - end)
            sweeps = most if most < 2 * sweeps else sweeps
            if rhat >= RHAT and sweeps >= so_far > 0 and options.burn is None:
                chains.burn(0, budget.team)
                self._tables = 0.0
            self._sweep(max(sweeps, _FEWEST_SWEEPS), 0)

    def draws(self, count: int) -> Integers32:
        """Thinned until they are about independent, as far as the time allows."""
        if self._drawn is None:
            summary = self.chains.summary
            apart = 2 * summary.sweeps * self.chains.chains / max(summary.diagnosis().ess, 1)
            sweeps = min(math.ceil(apart) * self._each_chain(count), self._affordable(self._budget.left))
            self._drawn = self._sweep(sweeps, count)
        return self._drawn[:count]

    def result(self, states: Integers32 | None = None) -> Result:
        summary, values, stderr = self.chains.summary, np.ravel(self._tables) / self.chains.summary.sweeps, None
        if isinstance(self._statistic, Expected):
            moments = summary.values.moments()
            values, stderr = moments.mean, float(moments.stderr[0])
        rhat, ess = diagnosis = summary.diagnosis()
        figures = f"R-hat is {rhat:.3g} and the effective sample size {ess:.0f}, against {RHAT} and {ESS}"
        doubt = f"{figures if rhat < math.inf else 'its chains are stuck apart'}, after {summary.sweeps:,} sweeps"
        doubt = "it made too few sweeps to tell" if summary.sweeps < _FEWEST_SWEEPS else doubt
        seed = self._budget.options.seed
        report = Report("gibbs", False, sweeps=summary.sweeps, chains=self.chains.chains, rhat=rhat, ess=ess, seed=seed)
        mu, seconds = like_theta(self.problem, summary.marginals()), max(summary.sweeps, 1) * self._seconds_per_sweep()
        report = report.doubting(None if diagnosis.converged else doubt)
        found = Result(report, values, mu, stderr=stderr, collapsed=rhat > APART, seconds=seconds)
        return found if states is None else replace(found, states=states)

    def _seconds_per_sweep(self) -> float:
        return _OVERHEAD * self.chains.seconds_per_sweep()

    def _affordable(self, seconds: float) -> int:
        return max(math.ceil(seconds / self._seconds_per_sweep()), 1)

    def _spend(self, sweeps: int) -> None:
        self._made += sweeps
        self._budget.spend(sweeps * self._seconds_per_sweep() + _ROUND_SECONDS)

    def _each_chain(self, draws: int) -> int:
        return math.ceil(draws / self.chains.chains)

    def _sweep(self, sweeps: int, draws: int) -> Integers32:
        chains, statistic, before = self.chains, self._statistic, self.chains.summary.sweeps
        if isinstance(statistic, Joints):
            room = _DRAWN_STATES // (chains.chains * max(self.problem.graph.variables, 1))
            draws = chains.chains * min(sweeps, 1 + room)
        function = statistic.values if isinstance(statistic, Expected) else None
        states = chains.run(sweeps, self._budget.team, draws=draws, function=function)
        made = chains.summary.sweeps - before
        if isinstance(statistic, Joints):
            self._tables = self._tables + made * statistic.mean(states)
        self._budget.spend(statistic.seconds * (draws or made * chains.chains) if statistic else 0.0)
        self._spend(made)
        return states
