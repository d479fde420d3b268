"""Annealed importance sampling (Neal, 2001). Chains begin in a distribution whose Z is known, and cool to the model:

    log w = sum over t of log p[t + 1](y[t]) - log p[t](y[t]),    Z = Z[0] * E[w]

for the unnormalised p[t], where y[t] follows a sweep under p[t].

On a large model the chains lag behind the temperature, a few weights outweigh the rest, and the estimate is too low.
Chains that walk the path back from the model lag the other way, and their harmonic mean is too high by about as much
(bidirectional Monte Carlo: Grosse, Ghahramani and Adams, 2015). The answer is then halfway between the two.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Integers32, Reals
from fgc.base.errors import LimitError
from fgc.base.simd import LANES
from fgc.base.team import Team, progress
from fgc.compiler.plan import Cost
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Result, Want
from fgc.runtime.core.factors import forbids
from fgc.runtime.core.refusals import reserve
from fgc.runtime.core.report import Report, too_rough
from fgc.runtime.core.scoring import scores
from fgc.runtime.mcmc import estimator, kernels
from fgc.runtime.mcmc.kernel import AnnealingKernel, Group, log_density

FEWEST_CHAINS, MOST_CHAINS = 64, 1024
COLLAPSE = 8.0  # the variance of log w past which no affordable number of chains makes up for the lag
SETTLING = 8  # before they walk back, chains rest at the model for one sweep in so many
_LONG = 2**14  # sweeps, past which more time buys more chains
_USEFUL_SWEEPS, _CLUSTER_SWEEPS = 200, 5000  # of one group: cluster moves only pay where the steps are already fine
_TRIAL_SHARE, _TRIAL_SWEEPS = 0.05, 512
_MEASURING = 1.3  # the cost of a sweep after which the score is read, as a factor


class Weights(NamedTuple):
    """Each chain's estimate of log Z."""

    forward: Reals
    reverse: Reals  # empty unless the forward weights were expected to collapse
    sweeps: int
    best: float = -math.inf  # the highest score at which a chain ended

    @staticmethod
    def joined(parts: Sequence[Weights]) -> Weights:
        forward, reverse, sweeps, best = zip(*parts, strict=True)
        return Weights(np.concatenate(forward), np.concatenate(reverse), min(sweeps), max(best))

    @property
    def ess(self) -> float:
        w = np.exp(self.forward - self.forward.max(initial=-1e300))
        return float(w.sum() ** 2 / (w @ w)) if w.any() else 0.0

    @property
    def spread(self) -> float:
        """The variance of log w times the sweeps, which stays about the same when they are more."""
        finite = self.forward[self.forward > -np.inf]
        return float(finite.var()) * self.sweeps if len(finite) else 0.0

    def estimate(self) -> tuple[float, float, str | None]:
        """(log Z, its standard error, the doubt that the weights deserve)."""
        chains, ess = len(self.forward), self.ess
        low = float(np.logaddexp.reduce(self.forward)) - math.log(chains)
        stderr = math.sqrt(max(chains / ess - 1, 0) / (chains - 1)) if chains > 1 and ess else math.inf
        # With fewer effective chains, heavy weights that were never seen make the standard error too small.
        if ess >= max(16, chains / 5):
            return low, stderr, None
        if not len(self.reverse):
            return low, stderr, f"only about {ess:.0f} of its {chains} chains carry weight"
        high = math.log(len(self.reverse)) - float(np.logaddexp.reduce(-self.reverse))
        doubt = f"annealing to the model and back from it give values of log Z that are {abs(high - low):.3g} apart"
        return (low + high) / 2, math.hypot(stderr, (high - low) / 2), doubt


class AnnealedImportanceSampling(Algorithm):
    """log Z of all the problem's examples together. It spends all of the budget, or of a pilot's time."""

    pauses = True
    _spread: float | None = None  # of the pilot

    def cost(self, budget: Budget) -> Cost:
        chains = budget.options.chains or LANES
        sweeps = _CLUSTER_SWEEPS if self.method.name == "swendsenwang" else _USEFUL_SWEEPS
        return estimator.cost_of_chains(self.method, self.problem, budget, _MEASURING * sweeps, chains)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        with budget.at_most(math.inf if want.pilot is None else want.pilot):
            weights = self.weights(theta, budget, want.pilot is not None)
        self._spread, (value, stderr, doubt) = weights.spread, weights.estimate()
        chains, seed = len(weights.forward), budget.options.seed
        name = "swendsenwang" if self.method.name == "swendsenwang" else "ais"
        report = Report(name, False, sweeps=weights.sweeps, chains=chains, ess=weights.ess, seed=seed)
        return Result(report.doubting(doubt or too_rough(stderr)), np.array([value]), stderr=stderr, lower=weights.best)

    def weights(self, theta: Reals, budget: Budget, pilot: bool = False) -> Weights:
        """A pilot only goes forward."""
        options, problem = budget.options, self.at(theta)
        kernel = kernels.kernel_for(problem, options, clusters=self.method.name == "swendsenwang")
        needed = min(budget.team.threads, MOST_CHAINS // kernel.lanes) * kernel.group_bytes
        reserve("running the sampler's chains", needed, options.memory, "lower `threads`")
        affordable = budget.take() / (_MEASURING * kernel.seconds)  # sweeps of one group
        fitting = 2 * kernel.lanes * (affordable / 2 // (options.sweeps or _LONG))
        chains = options.chains or int(np.clip(fitting, FEWEST_CHAINS, MOST_CHAINS))
        groups, few, both_ways = -(-chains // kernel.lanes), options.chains or LANES, False
        if pilot and affordable < groups * kernel.graph.variables / COLLAPSE:
            chains = few
        elif not (pilot or options.sweeps or forbids(problem)):
            if self._spread is None:
                trial = int(np.clip(_TRIAL_SHARE * affordable * kernel.lanes / LANES, 8, _TRIAL_SWEEPS))
                self._spread = anneal(kernel, LANES, trial, budget.team, MOST_CHAINS).spread
            if both_ways := self._spread * groups > COLLAPSE * affordable:
                chains = few
        legs = -(-chains // kernel.lanes) * (2 + 1 / SETTLING if both_ways else 1) + 0.25
        sweeps = options.sweeps or int(np.clip(affordable / legs, 8, 4 * _LONG))
        return anneal(kernel, chains, sweeps, budget.team, 2 * MOST_CHAINS * pilot, both_ways=both_ways)


def anneal(
    kernel: AnnealingKernel, chains: int, sweeps: int, team: Team, first: int = 0, *, both_ways: bool = False
) -> Weights:
    """Anneals from the uniform distribution, with groups numbered from `first`.

    At least one forward weight is finite.
    """
    groups = -(-chains // kernel.lanes)
    path = kernel.path_to_model(sweeps, first + groups, team)

    def walk(group: Group, path: Reals, score: Reals) -> tuple[Reals, Reals]:
        """(how much the sweeps raised the log density, each at its own temperature; the last score and violation)."""
        total, last = np.zeros(kernel.lanes), np.stack([score, np.zeros(kernel.lanes)])[:, None]
        for temperatures, stretch in kernel.cool(group, path, team):
            now = np.stack([stretch.score, stretch.violation])
            before = np.concatenate([last, now[:, :-1]], axis=1)
            with np.errstate(invalid="ignore"):  # NaN, where a chain was in a forbidden state as the constraints set
                total += (log_density(temperatures, *now) - log_density(temperatures, *before)).sum(axis=0)
            last = now[:, -1:]
            advance(len(temperatures))
        return total, last[:, 0]

    def weigh(number: int) -> tuple[Reals, Reals, Integers32]:
        group = kernel.scatter(first + number)
        heat, (score, violation) = walk(group, path, np.zeros(kernel.lanes))
        score = np.where((violation > 0) | np.isnan(heat), -np.inf, score)
        forward, rows = score - np.where(score > -np.inf, heat, 0), group.rows()[score.argmax()].astype(np.int32)
        if not both_ways:
            return forward, np.zeros(0), rows
        kernel.burn(group, kernel.temperatures(np.ones((1, 1))), 0 if team.late() else sweeps // SETTLING, team)
        score = kernel.score(group)
        reverse = score + walk(group, path[::-1], score)[0]
        return forward, reverse[np.isfinite(reverse)], rows

    with progress("annealing", (1 + both_ways) * groups * sweeps) as advance:
        forward, reverse, ends = zip(*team.map(weigh, range(groups), groups * sweeps * kernel.seconds), strict=True)
    log_w, offset = np.concatenate(forward)[:chains], kernel.constant + kernel.log_states
    if log_w.max() == -np.inf:
        kernel.start(1, team)  # which may prove that there is none
        raise LimitError("no annealed chain ended in an allowed state", hint="raise the `time` option")
    best = float(scores(kernel.problem, np.array(ends)).sum(axis=1).max())
    return Weights(log_w + offset, np.concatenate(reverse)[:chains] + offset, sweeps, best)
