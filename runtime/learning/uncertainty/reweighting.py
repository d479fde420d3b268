"""Log Z near one theta, from draws that are made there once and then reweighted (Geyer and Thompson).

    log Z(theta) = log Z(theta0) + log of the mean over draws y of exp(score(y; theta) - score(y; theta0))

That is smooth in theta, and its Hessian at theta0 is the covariance of the draws' statistics.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fgc.base.arrays import AnyIntegers, Reals
from fgc.base.team import Team
from fgc.compiler.problem import Problem
from fgc.runtime.core import scoring
from fgc.runtime.core.options import Options
from fgc.runtime.core.report import Report
from fgc.runtime.queries import inference

_ENOUGH, _FEW, _LEAST = 8192, 1024, 16  # draws: over all examples, the most and the least; the least for each
_SECONDS_PER_SLOT = 3e-8  # of scoring a draw and tallying it


class Reweighted:
    """An `Inference`, whose theta0 is the first that it is given. It will be called about `calls` times."""

    def __init__(self, problem: Problem, options: Options, calls: int) -> None:
        graph, circuit = problem.graph, problem.circuit
        slots = graph.variables + len(graph.var) + (len(circuit.gate) + len(circuit.leaves.var) if circuit else 0)
        affordable = options.time / (calls * slots * _SECONDS_PER_SLOT)
        least, most = (max(count, 4 * calls) / graph.examples for count in (_FEW, _ENOUGH))
        self.count = int(max(min(affordable, most), least, _LEAST))
        self._problem, self._options = problem, options
        self._states: AnyIntegers | None = None
        self.report: Report  # of the draws, or of log Z if only that is in doubt
        self.stderr = 0.0  # of the weighted sum of log Z; NaN if the method gives none

    def _draw(self, problem: Problem, weights: Reals) -> AnyIntegers:
        drawn = inference.sample(problem, self.count, self._options)
        estimate = inference.log_z if problem.graph.examples == 1 else inference.log_z_each
        found = estimate(problem, replace(self._options, method="auto", chains=None, sweeps=None))
        self._log_z, self._scores = found.values, scoring.scores(problem, drawn.states)
        self.report = drawn.report.doubting(drawn.report.doubt or found.report.doubt)
        if not found.report.exact:
            self.stderr = math.nan if found.stderr is None else found.stderr * float(weights.sum())
        return drawn.states

    def gradient(self, theta: Reals, mu: Reals, weights: Reals, team: Team) -> Reals:
        """Adds `weights[example]` times the beliefs to mu, and returns each example's log Z."""
        problem = Problem(self._problem.graph, theta, self._problem.circuit)
        if self._states is None:
            self._states = self._draw(problem, weights)
        bessel = self.count / (self.count - 1)  # which makes the covariance unbiased
        change = bessel * (scoring.scores(problem, self._states) - self._scores)
        odds = np.exp(change - (highest := change.max(axis=0)))
        scoring.tally(problem, mu, self._states, odds * (weights / odds.sum(axis=0)))
        return np.asarray(self._log_z + (highest + np.log(odds.mean(axis=0))) / bessel)
