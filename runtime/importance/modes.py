"""The `modes` method: chains in each mode that mean field finds, weighed by each mode's own log Z."""

from __future__ import annotations

import math
from copy import copy
from dataclasses import replace

import numpy as np

from fgc.base.arrays import Reals
from fgc.base.errors import LimitError, OptionError
from fgc.base.simd import LANES
from fgc.compiler.plan import Cost
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Result, Want
from fgc.runtime.core.factors import forbids
from fgc.runtime.core.refusals import none_found
from fgc.runtime.core.report import Report, too_rough
from fgc.runtime.importance.mode_weights import ModeWeights
from fgc.runtime.mcmc import kernels
from fgc.runtime.mcmc.diagnostics import AMPLE, ESS
from fgc.runtime.mcmc.driver import MarkovChains
from fgc.runtime.mcmc.estimator import ChainRun, cost_of_chains
from fgc.runtime.variational.engines import MeanFieldInference
from fgc.runtime.variational.fixed_points import NEGLIGIBLE
from fgc.runtime.variational.modes import MOST_MODES, ModeSearch

_USEFUL_SWEEPS = 600  # so that it is never chosen where plain chains do not fit
_SEARCH_SHARE, _FIRST_SHARE, _WEIGHING_SHARE = 0.25, 0.1, 0.5  # of the time left
_SMALL = 0.01  # a mode with a smaller share does not put the answer in doubt
_UNFOUND = "there may be more modes than mean field has found"


class WeighedModes(Algorithm):
    pauses = True
    _strata: _Strata | None = None

    def cost(self, budget: Budget) -> Cost:
        if budget.options.sweeps or budget.options.client is not None or forbids(self.problem):
            return Cost(math.inf)
        search = MeanFieldInference(self.method, self.problem, self.want).cost(budget).seconds / _SEARCH_SHARE
        groups = LANES if self.want.goal in ("log_z", "entropy") else budget.options.chains
        return Cost(search + cost_of_chains(self.method, self.problem, budget, _USEFUL_SWEEPS, groups).seconds)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        problem, before = self.at(theta), budget.left
        if forbids(problem):
            raise OptionError("the method `modes` cannot take hard constraints", hint='use `method="tempering"`')
        if self._strata is None or self._strata.problem.theta is not theta:
            with budget.share(_SEARCH_SHARE):
                search = ModeSearch(self.method, problem, budget, want.start)
                complete = search.complete()
            if search.rugged and want.pilot is not None and want.goal != "log_z":
                raise LimitError(_UNFOUND)
            self._strata = _Strata(problem, [mode.marginals for mode in search.heavy()], complete, want, budget)
            self._strata.weigh(_FIRST_SHARE * budget.left if want.pilot is None else want.pilot / 3, budget)
        strata = self._strata
        with budget.at_most(math.inf if want.pilot is None else 2 / 3 * want.pilot):
            if want.goal == "log_z":
                strata.weigh(budget.left, budget, forward_only=want.pilot is not None)
                return strata.log_z(budget)
            if len(strata.contenders()) > 1:
                strata.weigh(_WEIGHING_SHARE * budget.left, budget)
            return replace(strata.averages(want, budget), seconds=before - budget.left)


class _Strata:
    """The modes of one query: their log Z and their chains."""

    def __init__(self, problem: Problem, marginals: list[Reals], complete: bool, want: Want, budget: Budget) -> None:
        self.problem, self._complete, self._want = problem, complete, want
        self._kernel, count = kernels.kernel_for(problem, budget.options), min(len(marginals), MOST_MODES)
        self._weights = ModeWeights(self._kernel, marginals[:count], budget.team)
        self._values, self._errors = np.zeros(count), np.full(count, np.inf)
        self._spreads: list[float | None] = [None] * count
        self._doubts: list[str | None] = [None] * count
        self._runs = dict[int, ChainRun]()

    def contenders(self) -> list[int]:
        """The modes that may have a share of the mass, for all that their errors tell."""
        least = np.max(self._values - 3 * self._errors) - NEGLIGIBLE
        found: list[int] = np.flatnonzero(self._values + 3 * np.minimum(self._errors, 1e300) >= least).tolist()
        return found

    def weigh(self, seconds: float, budget: Budget, *, forward_only: bool = False) -> None:
        """Each contender has an equal part of half of the time, and its share of the other half."""
        modes = self.contenders()
        parts = (1 / len(modes) + self._shares()[modes]) / 2
        for mode, part in zip(modes, parts, strict=True):
            weights = self._weights.weigh(mode, part * seconds, self._spreads[mode], forward_only)
            self._values[mode], error, self._doubts[mode] = weights.estimate()
            self._spreads[mode] = weights.spread
            # Collapsed weights fall short by up to half of the variance of log w.
            lag = weights.spread / weights.sweeps / 6 if self._doubts[mode] and not forward_only else 0.0
            self._errors[mode] = max(error, lag * (not len(weights.reverse))) if weights.ess else 0.0
        budget.spend(seconds)
        if self._values.max() == -np.inf:
            raise none_found("annealing from mean field")

    def log_z(self, budget: Budget) -> Result:
        shares, value = self._shares(), np.logaddexp.reduce(self._values)
        stderr = float(np.linalg.norm(shares * self._errors))
        doubt = self._doubt(np.flatnonzero(shares > _SMALL).tolist()) or too_rough(stderr)
        report = Report("modes", False, modes=int((shares > _SMALL).sum()), seed=budget.options.seed)
        return Result(report.doubting(doubt), np.array([value]), stderr=stderr)

    def averages(self, want: Want, budget: Budget) -> Result:
        """The chains of each mode, mixed by the modes' shares. The shares' errors count too."""
        all_shares, random = self._shares(), np.random.default_rng(budget.options.seed)
        modes = np.flatnonzero(all_shares > math.exp(-NEGLIGIBLE)).tolist()
        shares, errors = all_shares[modes] / all_shares[modes].sum(), self._errors[modes]
        chosen, found = random.choice(len(modes), want.count, p=shares), list[Result]()
        parts = np.sqrt(shares) + _SMALL
        for k, mode in enumerate(modes):
            with budget.share(parts[k] / parts[k:].sum()):
                run, count = self._run(mode, budget), int((chosen == k).sum()) if want.pilot is None else 0
                run.advance(budget.left / (2 if count else 1), AMPLE if want.pilot or count else budget.enough)
                found.append(run.result(run.draws(count) if count else None))
        states = np.zeros((want.count * (want.pilot is None), self.problem.graph.variables), np.int32)
        for k, own in enumerate(found):
            if len(own.states):
                states[chosen == k] = own.states
        mu, values = (shares @ np.array([getattr(own, name) for own in found]) for name in ("mu", "values"))
        stderr = None
        if found[0].stderr is not None:
            each = [
                math.hypot(own.stderr or 0, e * (own.value - values.sum()))
                for own, e in zip(found, errors, strict=True)
            ]
            stderr = float(np.linalg.norm(shares * each))
        return Result(self._report(modes, shares, [own.report for own in found]), values, mu, states, stderr)

    def _report(self, modes: list[int], shares: Reals, reports: list[Report]) -> Report:
        # The variance of a share s is s**2 * ((1 - s)**2 * its own error**2 + the others' (share * error)**2).
        squares = (shares * self._errors[modes]) ** 2
        variance = shares**2 * (squares.sum() - squares) + (1 - shares) ** 2 * squares
        of_shares = (variance / np.maximum(shares * (1 - shares), _SMALL)).max()
        ess = 1 / (of_shares + sum(s**2 / max(own.ess or 0, 1) for s, own in zip(shares, reports, strict=True)))
        heavy = [own for share, own in zip(shares, reports, strict=True) if share > _SMALL]
        contested = [mode for mode in self.contenders() if self._values[mode] + 3 * self._errors[mode] > self._least()]
        doubt = self._doubt(contested if len(contested) > 1 else []) or next((r.doubt for r in heavy if r.doubt), None)
        doubt = doubt or (f"its effective sample size is {ess:.0f}" if ess < ESS else None)
        rhat, chains = max(own.rhat or 0 for own in heavy), sum(own.chains or 0 for own in reports)
        report = replace(reports[0], method="modes", modes=len(heavy), chains=chains, rhat=rhat, ess=float(ess))
        return report.doubting(doubt)

    def _least(self) -> float:
        return float(np.max(self._values - 3 * self._errors)) + math.log(_SMALL)

    def _doubt(self, modes: list[int]) -> str | None:
        doubts = [f"in weighing its modes, {self._doubts[mode]}" for mode in modes if self._doubts[mode]]
        return _UNFOUND if not self._complete else next(iter(doubts), None)

    def _shares(self) -> Reals:
        shares: Reals = np.exp(self._values - np.logaddexp.reduce(self._values))
        return shares

    def _run(self, mode: int, budget: Budget) -> ChainRun:
        if mode not in self._runs:
            kernel, chains = copy(self._kernel), budget.options.chains or min(self._kernel.chains, LANES)
            kernel.seed += 1 + mode
            rows = np.resize(self._weights.ends[mode], (max(chains, LANES), kernel.graph.variables))
            ensemble = MarkovChains(kernel, budget.team, chains=chains, states=rows)
            kernel.dispersed = True  # chains that never leave a mode of one state are right not to
            self._runs[mode] = ChainRun(ensemble, self.problem, self._want, budget)
        return self._runs[mode]
