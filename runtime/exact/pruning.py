"""Coarse-to-fine pruning (Charniak and Johnson; Mueller, Schmid and Schuetze), for many labels under wide factors.

The coarse model lacks the factors over three variables or more. Each variable keeps the labels that are likeliest in
it, and the whole model is solved exactly on those. What that changes there is taken to hold for the rest:

    log Z = log Z_coarse + log Z(kept) - log Z_coarse(kept)

A query doubles the number of labels until its answer settles. A learner would exploit what is never kept, so it keeps
label k at random, with a chance c(k), and weighs it by 1 / c(k). With a state that is always kept, and is drawn again
from each lattice, that is a Markov chain with the model's own distribution (Neal's embedded hidden Markov models).
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals, offsets, runs
from fgc.base.errors import LimitError, OptionError
from fgc.base.jit import kernel
from fgc.compiler.analysis.elimination import Analysis, analyse, eliminate
from fgc.compiler.graph import Graph
from fgc.compiler.plan import Cost
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Result, Want
from fgc.runtime.core.refusals import none_found, possible
from fgc.runtime.core.report import Report
from fgc.runtime.exact.dynamic_program import Exact

_FIRST = 8  # labels that each variable keeps, at first and for a learner
_UNLIKELY = 1e-3  # of the likeliest label: one below this is not kept among the first. The power doubles with them
_SETTLED = 0.05  # the most that a doubling may move a probability; twice that for a score or log Z
_FLOOR = 1e-4
_PLANNING_SECONDS = 5e-6  # for each variable


class Pruning(Algorithm):
    _program: Exact | None = None  # of the coarse model
    _random: np.random.Generator | None = None  # for a learner, with the state of its chain
    _states: Integers32 | None = None

    @cached_property
    def _coarse(self) -> Graph:
        graph = self.problem.graph
        return graph.with_factors(np.flatnonzero(np.diff(graph.start) <= 2))

    @cached_property
    def _own(self) -> Integers:
        return runs(self.problem.graph.first, self.problem.graph.card)

    def cost(self, budget: Budget) -> Cost:
        graph, theta, memory = self.problem.graph, self.problem.theta, budget.options.memory
        if self.problem.circuit or graph.card.max(initial=1) <= 4 * _FIRST or self._coarse.factors == graph.factors:
            return Cost(math.inf)
        coarse = analyse(self._coarse, theta, seconds=budget.left, memory=memory)
        if not coarse.fits:
            return Cost(math.inf)
        kept = self._pruned(theta, np.ones(len(self._own)), 2 * _FIRST)
        fine = eliminate(graph, kept, seconds=budget.left, memory=memory)
        return Cost(coarse.seconds + 2 * self._seconds(fine) if fine.fits else math.inf)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        graph, team = self.problem.graph, budget.team
        if self.problem.circuit:
            raise OptionError("pruning cannot take a global factor", hint="leave the method to the planner")
        if self._program is None:
            self._program = self._built(analyse(self._coarse, self.problem.theta, memory=budget.options.memory))
        if want.goal == "gradient":
            return self._gradient(self._program, theta, want, budget)
        coarse, ones = np.zeros(len(theta)), np.ones(graph.examples)
        log_z = possible(self._program.gradient(theta, coarse, ones, team, False))
        budget.spend(self._program.analysis.seconds)
        count, found, change = _FIRST, None, math.inf
        while change > _SETTLED and (
            found is None or (count <= max(graph.card.max() / 4, 2 * _FIRST) and not team.late())
        ):
            kept = self._pruned(theta, coarse[self._own], count)
            analysis = eliminate(graph, kept, seconds=budget.left, memory=budget.options.memory)
            if found and not (analysis.fits and self._seconds(analysis) <= budget.left):
                break
            budget.spend(self._seconds(analysis))
            before, found = found, self._answer(self._built(analysis), kept, coarse, log_z, want, budget)
            if before and before.values.min() > -np.inf:
                moved = abs(found.mu - before.mu) if len(found.mu) else abs(found.values - before.values) / 2
                change = float(moved.max())
            count *= 2
        assert found is not None
        if found.values.min() == -np.inf:
            raise none_found("pruning")
        doubt = "the labels that it dropped may matter; raise `time`" if change > _SETTLED else None
        return replace(found, report=found.report.doubting(doubt))

    def _answer(self, fine: Exact, kept: Reals, coarse: Reals, log_z: Reals, want: Want, budget: Budget) -> Result:
        """`coarse` and `log_z` are the coarse model's, with all labels. A dropped label keeps its belief there."""
        graph, team, report = self.problem.graph, budget.team, Report("pruning", False)
        if want.goal == "map":
            states, scores = fine.map(kept, team)
            return Result(report, scores, states=states)
        if want.goal == "log_z":
            lower = fine.log_z(kept, team)
            rough = self._built(eliminate(self._coarse, kept, memory=budget.options.memory)).log_z(kept, team)
            added = np.subtract(lower, rough, out=lower.copy(), where=lower > -np.inf)
            return Result(report, log_z + added, lower=float(lower.sum()))
        mu, own = np.zeros(len(kept)), self._own
        values = fine.gradient(kept, mu, np.ones(graph.examples), team, False)
        dropped = coarse[own] * (kept[own] == -np.inf)
        mu[own] = dropped + mu[own] * (1 - np.add.reduceat(dropped, offsets(graph.card)[:-1])).repeat(graph.card)
        return Result(report, values, mu)

    def _gradient(self, coarse: Exact, theta: Reals, want: Want, budget: Budget) -> Result:
        graph, team, own, mu = self.problem.graph, budget.team, self._own, np.zeros(len(theta))
        random = self._random = self._random or np.random.default_rng(budget.options.seed)
        coarse.gradient(theta, mu, np.ones(graph.examples), team, False)
        if self._states is None:
            self._states = coarse.sample(theta, 1, int(random.integers(2**31)), team)[0][0]
        root = np.sqrt(mu[own]) + _FLOOR  # flatter than the beliefs, which lack the wide factors
        chance = np.minimum(_FIRST * root / np.add.reduceat(root, offsets(graph.card)[:-1]).repeat(graph.card), 1)
        dropped = random.random(len(own)) >= chance
        dropped[offsets(graph.card)[:-1] + self._states] = False
        kept = theta.copy()
        kept[own] = np.where(dropped, -np.inf, theta[own] - np.log(chance))
        fine = self._built(eliminate(graph, kept, memory=budget.options.memory))
        fine.gradient(kept, want.mu, want.weights, team)
        states, log_z = fine.sample(kept, 1, int(random.integers(2**31)), team)
        self._states = states[0] if log_z.min() > -np.inf else None  # a wide factor forbade the whole lattice
        return Result(Report("pruning", False), np.full(graph.examples, np.nan))

    def _pruned(self, theta: Reals, beliefs: Reals, count: int) -> Reals:
        """Theta with all but each variable's `count` likeliest labels forbidden, and the unlikely ones among those."""
        graph, kept = self.problem.graph, theta.copy()
        _prune(offsets(graph.card), graph.first, beliefs, _UNLIKELY ** (count / _FIRST), np.empty(count), kept)
        return kept

    def _seconds(self, analysis: Analysis) -> float:
        return analysis.seconds + _PLANNING_SECONDS * self.problem.graph.variables

    @staticmethod
    def _built(analysis: Analysis) -> Exact:
        if not analysis.fits:
            raise LimitError(f"even with its labels pruned, {analysis.refusal().message}", hint="use another `method`")
        return Exact(analysis)


@kernel
def _prune(begin: Integers, first: Integers, beliefs: Reals, share: float, best: Reals, theta: Reals) -> None:
    for v in range(len(first)):
        own = beliefs[begin[v] : begin[v + 1]]
        best[:] = 0.0  # the highest so far, in falling order
        for belief in own:
            at = len(best)
            while at and best[at - 1] < belief:
                at -= 1
                if at + 1 < len(best):
                    best[at + 1] = best[at]
            if at < len(best):
                best[at] = belief
        ties = 0  # the places for those that equal the last
        for belief in best:
            ties += belief == best[-1]
        for k, belief in enumerate(own):
            ties -= belief == best[-1]
            if belief < max(best[-1], share * best[0]) or (belief == best[-1] and (ties < 0 or belief == 0 < best[0])):
                theta[first[v] + k] = -np.inf
