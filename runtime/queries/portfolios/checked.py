"""A variational answer that the planner chose is in doubt until something independent confirms it.

A fixed point may be far from the truth, however well it converged. A run of Gibbs that is too short to give any one
marginal well can still measure the mean error of all: each variable that it follows is one more sample of that.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Reals, runs
from fgc.base.errors import LimitError
from fgc.compiler.analysis.components import components
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Engine, Result, Want
from fgc.runtime.core.report import too_rough
from fgc.runtime.mcmc import kernels
from fgc.runtime.mcmc.driver import MarkovChains
from fgc.runtime.mcmc.estimator import ChainRun
from fgc.runtime.variational.mean_field import independent_draws

_SHARE = 0.5  # of the time, for the variational method
_CHAINS, _FEWEST_SWEEPS = 16, 24
_NEAR, _FAR = 0.02, 0.15  # the error of a probability: in root mean square, and at most
_MIXED = 1.15  # the variables' mean R-hat


class Comparison(NamedTuple):
    """A comparison of beliefs with chains, over the states that those follow."""

    mixed: bool
    bias: float  # the beliefs' mean squared error, less the chains'
    noise: float  # the chains' mean squared error
    confirmed: bool


class Checked(Engine):
    def __init__(self, problem: Problem, engine: Engine) -> None:
        self._problem, self._engine = problem, engine

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        problem = replace(self._problem, theta=theta)
        sweep = kernels.seconds_per_sweep(problem, budget.options.memory, _CHAINS)
        samples = want.goal == "marginals" and _FEWEST_SWEEPS * sweep <= (1 - _SHARE) * budget.left
        with budget.share(_SHARE if samples else 1):
            found = self._engine.solve(theta, want, budget)
        report = found.report
        on_a_tree = report.method == "bp" and problem.circuit is None and _is_forest(problem.graph)
        if report.exact or on_a_tree or not too_rough((found.upper - found.lower) / 2):
            return found
        doubt = report.doubt or "nothing independent confirms it, and on a graph with loops it may be far off"
        found = replace(found, report=report.doubting(doubt))
        if samples and not found.settled and not budget.team.late():
            with suppress(LimitError):
                return _sampled(problem, found, budget)
        return found


def _sampled(problem: Problem, found: Result, budget: Budget) -> Result:
    """Confirmed, or the sampler's answer if that is nearer the truth. A quarter of the chains begin in the beliefs."""
    graph, options = problem.graph, budget.options
    beliefs = found.mu[runs(graph.first, graph.card)]
    states = independent_draws(graph.card, beliefs, _CHAINS // 4, np.random.default_rng(options.seed))
    chains = MarkovChains(kernels.kernel_for(problem, options), budget.team, chains=_CHAINS, states=states)
    run = ChainRun(chains, problem, Want("marginals"), budget)
    for share in (0.3, 1.0):
        run.advance(share * budget.left, budget.enough)
        mixed, bias, noise, confirmed = _compare(chains, beliefs)
        if confirmed and bias < noise:
            break
    if mixed and bias > noise:
        sampled, error = run.result(), f"{found.report.method} off by {math.sqrt(bias):.2g}"
        return replace(sampled, report=replace(sampled.report, reason=f"; but a short run of gibbs showed {error}"))
    if confirmed:
        return replace(found, report=replace(found.report, reason="; a short run of gibbs agrees").doubting(None))
    return found


def _compare(chains: MarkovChains, beliefs: Reals) -> Comparison:
    """Compares beliefs with chains.

    For independent chains, (their mean - belief)**2 less the variance of their mean is unbiased for bias**2.
    """
    summary = chains.summary
    if not (summary.independent and summary.sweeps and chains.kernel.indicators.count):
        return Comparison(False, math.inf, math.inf, False)
    means = np.sum(summary.traces.sums, axis=0)[:, 1:] / summary.sweeps  # [chains, indicators]
    noise = means.var(axis=0, ddof=1) / len(means)
    apart = abs(means.mean(axis=0) - chains.kernel.indicators.means(beliefs))
    bias, moments = apart**2 - noise, summary.traces.moments()
    mixed = bool(moments.varied.any() or summary.dispersed) and np.minimum(moments.rhat[1:], 3).mean() < _MIXED
    near = bias.mean() + 2 * bias.std() / math.sqrt(len(bias)) < _NEAR**2 and (apart < _FAR + 5 * np.sqrt(noise)).all()
    return Comparison(mixed, bias.mean(), noise.mean(), bool(mixed and near))


def _is_forest(graph: Graph) -> bool:
    return bool(len(graph.var) - graph.factors == graph.variables - 1 - components(graph).max(initial=-1))
