"""Marginal MAP by local search over the targets, with the rest summed out (Park and Darwiche).

Write Z(x) for the sum with the targets at x. If each of their other states loses a large score L, then to first order
p(target i = k) / p(target i = x[i]) = exp(-L) Z(x with k at i) / Z(x). So one run of marginals, by any method, rates
every single change of x.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fgc.base.arrays import Integers, Reals, offsets, owners, runs
from fgc.base.errors import ImpossibleError, LimitError, OptionError
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Result, Want
from fgc.runtime.core.joints import Joints
from fgc.runtime.core.refusals import none_found
from fgc.runtime.core.report import Report

Solve = Callable[[Problem, str, Want], Result]  # by the name of a query, within the budget

_TABLE_BITS = 16  # of the targets' joint table, whose mode is then a start
_START_SHARE, _STEP_SHARE = 0.2, 0.15  # of the time that is left
_LOSS = 12.0  # L, beside the log of the number of changes
_MOST_STEPS, _LEAST_GAIN, _MOST_STARTS = 100, 1e-4, 32


class MarginalMapSearch:
    def __init__(self, problem: Problem, targets: Integers, solve: Solve, budget: Budget) -> None:
        self._problem, self._targets, self._solve, self._budget = problem, targets, solve, budget
        card = problem.graph.card[targets]
        self._card, self._own, self._begin = card, runs(problem.graph.first[targets], card), offsets(card)
        self._sums: dict[bytes, Result] = {}
        self._marginals: Reals | None = None
        self._random = np.random.default_rng(budget.options.seed)

    def best(self) -> Result:
        """`states` are the targets', and the value is log Z there."""
        starts, reports = zip(*self._starts(), strict=True)
        ends = [self._climbed(x) for x in sorted(starts, key=lambda x: -self._sum(x).value)]
        while self._has_time() and len(ends) < _MOST_STARTS and not self._found_twice(ends):
            ends.append(self._climbed(self._draw()))
        x = max(ends, key=lambda x: self._sum(x).value)
        if (summed := self._sum(x)).value == -math.inf:
            raise none_found(reports[0].method)
        # The search rests on the marginals and on the sums, so a doubt of either is a doubt of its answer.
        report = min(reports[0], summed.report, key=lambda report: (report.converged, report.exact))
        reason = f"; a local search over the targets, with sums by {summed.report.method}"
        method = "icm" if report.exact else report.method
        report = replace(report, method=method, exact=False, width=None, proved=False, gap=None, reason=reason)
        if report.converged and not self._found_twice(ends):
            report = report.doubting("a better state may exist, since no second search found this one")
        return Result(report, summed.values, states=x, stderr=summed.stderr)

    def _found_twice(self, ends: list[Integers]) -> bool:
        """Whether the two best climbs ended at one height, as far as their sums can tell."""
        if len(ends) < 2:
            return False
        *_, second, best = sorted(map(self._sum, ends), key=lambda summed: summed.value)
        return best.value - second.value <= _LEAST_GAIN + 2 * math.hypot(best.stderr or 0, second.stderr or 0)

    def _has_time(self) -> bool:
        return self._budget.left > 0 and not self._budget.team.late()

    def _ask(self, share: float, problem: Problem, query: str, want: Want) -> Result:
        with self._budget.share(share):
            return self._solve(problem, query, want)

    def _starts(self) -> list[tuple[Integers, Report]]:
        """The mode of the targets' joint table or of each one's marginal, and their part of a MAP state."""
        problem, targets = self._problem, self._targets
        if np.log2(self._card).sum() <= _TABLE_BITS:
            table = Joints(problem.graph, np.array([0, len(targets)]), targets, self._budget.options.memory)
            found = self._ask(2 * _START_SHARE, problem, "joint", Want("mean", table))
            starts = [(np.array(np.unravel_index(found.values.argmax(), self._card)), found.report)]
        else:
            found = self._ask(_START_SHARE, problem, "marginals", Want("marginals", targets=targets))
            self._marginals = found.mu[self._own]
            starts = [(self._modes(self._marginals), found.report)]
        with suppress(OptionError, LimitError):  # not every method gives one
            found = self._ask(_START_SHARE, problem, "map", Want("map"))
            starts.append((found.states[targets].astype(np.int64), found.report))
        return starts

    def _draw(self) -> Integers:
        """Another start, with each target drawn by itself from its marginal (Gumbel's trick)."""
        if self._marginals is None:
            want = Want("marginals", targets=self._targets)
            self._marginals = self._ask(_START_SHARE, self._problem, "marginals", want).mu[self._own]
        return self._modes(np.log(np.maximum(self._marginals, 1e-300)) + self._random.gumbel(size=len(self._own)))

    def _modes(self, values: Reals) -> Integers:
        """Each target's state with the highest value."""
        modes: Integers = np.lexsort((-values, owners(self._begin)))[self._begin[:-1]] - self._begin[:-1]
        return modes

    def _sum(self, x: Integers) -> Result:
        if (key := x.tobytes()) not in self._sums:
            evidence = np.full(self._problem.graph.variables, -1)
            evidence[self._targets] = x
            try:
                self._sums[key] = self._ask(_STEP_SHARE, self._problem.condition(evidence), "logz", Want("log_z"))
            except (ImpossibleError, LimitError):
                self._sums[key] = Result(Report("exact", True), np.array([-math.inf]))
        return self._sums[key]

    def _gains(self, x: Integers) -> Reals:
        """log Z(x with one change) - log Z(x), for each state of each target."""
        loss = np.full(len(self._own), _LOSS + math.log(len(self._own)))
        loss[self._begin[:-1] + x] = 0.0
        theta = self._problem.theta.copy()
        theta[self._own] -= loss
        want = Want("marginals", targets=self._targets)
        beliefs = self._ask(_STEP_SHARE, replace(self._problem, theta=theta), "marginals", want).mu[self._own]
        logs = np.log(np.maximum(beliefs, 1e-300)) + loss
        gains: Reals = logs - logs[self._begin[:-1] + x].repeat(self._card)
        return gains

    def _climbed(self, x: Integers) -> Integers:
        """All the changes that gain are tried together; then the better half of them, and so on."""
        for _ in range(_MOST_STEPS):
            if not self._has_time() or self._sum(x).value == -math.inf:
                break
            gains, here = self._gains(x), self._sum(x)
            wanted = self._modes(gains)
            gain = gains[self._begin[:-1] + wanted]
            changes = np.argsort(-gain, kind="stable")[: np.count_nonzero(gain > _LEAST_GAIN)]
            while len(changes):
                tried = x.copy()
                tried[changes] = wanted[changes]
                there = self._sum(tried)
                if there.value > here.value + math.hypot(here.stderr or 0, there.stderr or 0):
                    break
                changes = changes[: len(changes) // 2]
            if not len(changes):
                break
            x = tried
        return x
