"""Approximate log Z: an estimate, between bounds that always hold.

An estimator's runs may all miss a narrow mode, and agree. Long Markov chains, which answer for the marginals, can fall
into one. So they run here too, as does the search of `missed_modes`, and the best states of both raise the lower bound
and begin modes that are weighed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fgc.base.arrays import AnyIntegers, Reals
from fgc.base.errors import LimitError, OptionError
from fgc.compiler.analysis.forests import strengths
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Engine, Result, Want
from fgc.runtime.core.factors import forbids
from fgc.runtime.core.refusals import none_found
from fgc.runtime.core.report import too_rough
from fgc.runtime.core.scoring import scores
from fgc.runtime.mcmc import kernels
from fgc.runtime.mcmc.driver import MarkovChains
from fgc.runtime.mcmc.estimator import ChainRun
from fgc.runtime.queries.portfolios import missed_modes
from fgc.runtime.variational import structured
from fgc.runtime.variational.engines import MeanFieldInference
from fgc.runtime.variational.fixed_points import decoded_states
from fgc.runtime.variational.modes import MOST_STARTS

_LOWER_SHARE, _UPPER_SHARE = 0.05, 0.25  # of the time left
_CHAIN_SHARE, _FEWEST_SWEEPS = 0.2, 600
_TREE_ITERATIONS = 5
_STRONG = 0.9
_PILOT_SHARE, _RIVAL_SHARE = 0.15, 0.1
_PROMISING = 0.05  # the standard error with which a pilot needs no rival, but for the weighing of modes
_ERRORS = 3  # standard errors by which an estimate may miss
_ROUNDING, _RELATIVE_ROUNDING = 1e-3, 1e-7  # of chains' float32 scores


class Bracket(Engine):
    """Some engines give bounds. Of the others, the one with the best pilot run estimates, or else the first."""

    def __init__(self, engines: Sequence[Algorithm], best_state: missed_modes.MapSearch) -> None:
        self._best_state = best_state
        self._first, self._others = engines[0], engines[1:]

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        first, pilots = self._first, dict[Algorithm, Result]()
        if first.pauses and "sweeps" not in first.method.options:  # it goes on from there, and brings bounds
            pilots[first] = first.solve(theta, replace(want, pilot=_PILOT_SHARE * budget.left), budget)
            if pilots[first].report.exact:
                return pilots[first]
        searched = missed_modes.search(first.at(theta), budget, self._best_state)
        reached = self._reached(theta, searched.states, budget)
        lower, upper = self._bounds(theta, want, pilots.get(first), reached, budget)
        want = replace(want, start=reached)
        best = self._race(theta, want, pilots, budget)
        found = best.solve(theta, want, budget)
        if best is not first:
            reason = f"; but {best.method.name} did better in pilot runs"
            found = replace(found, report=replace(found.report, reason=reason))
        for other in pilots.values():
            if (
                _least(other) > found.value + _ERRORS * (found.stderr or 0) + _ROUNDING
                and other.report.method != found.report.method
            ):
                doubt = f"{found.report.method} gave {found.value:.6g}, which is too low to agree with it"
                found = replace(other, report=other.report.doubting(other.report.doubt or doubt))
        lower = max([lower, found.lower, *(pilot.lower for pilot in pilots.values())])
        if found.value == lower == -math.inf:
            raise none_found(first.method.name)
        if too_rough(upper - lower):
            found = replace(found, report=searched.judged(found.report))
        return _within(found, min(lower, upper), upper)  # they can cross only by rounding

    def _reached(self, theta: Reals, rows: AnyIntegers, budget: Budget) -> AnyIntegers | None:
        """Those rows and the best state in which Gibbs chains end, or if they disagree the best few; best first.

        Hard constraints can trap chains. Under those, importance sampling probes for missed mass in every query.
        """
        options, problem, count = budget.options, self._first.at(theta), len(rows)
        with budget.share(_CHAIN_SHARE), budget.using(burn=None, thin=None), suppress(LimitError):
            fits = _FEWEST_SWEEPS * kernels.seconds_per_sweep(problem, options.memory) <= budget.left
            if fits and options.method == "auto" and not options.sweeps and not forbids(problem):
                chains = MarkovChains(kernels.kernel_for(problem, options), budget.team)
                run = ChainRun(chains, problem, Want("marginals"), budget)
                run.advance(budget.left, budget.enough)
                count += 1 if chains.summary.diagnosis().converged else MOST_STARTS
                rows = np.vstack([rows, run.draws(chains.chains)])
        return rows[np.argsort(-scores(problem, rows).sum(axis=1), kind="stable")[:count]] if count else None

    def _bounds(
        self, theta: Reals, want: Want, pilot: Result | None, reached: AnyIntegers | None, budget: Budget
    ) -> tuple[float, float]:
        lower, upper = (pilot.lower, pilot.upper) if pilot else (-math.inf, math.inf)
        if reached is not None:
            lower = max(lower, scores(self._first.at(theta), reached[0]).sum())
        for engine in self._others:
            with suppress(LimitError, OptionError):
                if isinstance(engine, MeanFieldInference):
                    start = pilot.states if pilot and len(pilot.states) else None
                    lower = max(lower, _lower_bound(engine, theta, start, budget))
                    if reached is not None:
                        with budget.share(_LOWER_SHARE):
                            lower = max(lower, engine.relaxer(engine.at(theta), budget)(reached[0], 1).log_z.sum())
                elif engine.method.bound and upper == math.inf:
                    with budget.share(_UPPER_SHARE):
                        upper = engine.solve(theta, want, budget).upper
        if lower == -math.inf:
            with budget.share(_LOWER_SHARE):
                lower = decoded_states(self._first.at(theta), budget)[1].max(initial=lower)
        return lower, upper

    def _race(self, theta: Reals, want: Want, pilots: dict[Algorithm, Result], budget: Budget) -> Algorithm:
        """An unbiased estimate of Z is seldom far too high. So the pilot that vouches for the highest is the best."""
        samplers = [engine for engine in (self._first, *self._others) if engine.pauses]
        seconds = _RIVAL_SHARE * budget.left
        for engine in samplers if len(samplers) > 1 else ():
            promising = any(pilot.report.converged and (pilot.stderr or 0) < _PROMISING for pilot in pilots.values())
            if engine not in pilots and (engine.method.name == "modes" or not promising):
                with suppress(LimitError):
                    pilots[engine] = engine.solve(theta, replace(want, pilot=seconds), budget)
        if not pilots:
            return self._first
        floor = max(map(_least, pilots.values()))
        return max(pilots, key=lambda engine: _merit(pilots[engine], floor))


def _least(found: Result) -> float:
    return found.value - _ERRORS * (found.stderr or 0.0)


def _merit(pilot: Result, floor: float) -> tuple[bool, float]:
    """One that converged goes first, unless another shows that it missed some of the mass."""
    return pilot.report.converged and pilot.value + _ERRORS * (pilot.stderr or 0.0) + _ROUNDING >= floor, _least(pilot)


def _within(found: Result, lower: float, upper: float) -> Result:
    """An estimate outside the bounds moves onto one. If its error does not explain that, it is in doubt."""
    value, report, stderr = min(max(found.value, lower), upper), found.report, found.stderr
    moved = abs(value - found.value)
    if moved > _ERRORS * (stderr or 0.0) + _ROUNDING + _RELATIVE_ROUNDING * abs(value):
        stderr = None if stderr is None else min(moved, upper - lower)
        if too_rough(upper - lower):
            report = report.doubting(
                f"its estimate of log Z, {found.value:.6g}, is beyond the proved bound {value:.6g}"
            )
    return replace(found, report=report, values=np.array([value]), stderr=stderr, lower=lower, upper=upper)


def _lower_bound(engine: MeanFieldInference, theta: Reals, start: AnyIntegers | None, budget: Budget) -> float:
    """A lower bound on log Z.

    It is that of mean field from the assignment, if one is given, and then over trees, if they are worth it.
    """
    problem = engine.at(theta)
    with budget.share(_LOWER_SHARE):
        product, _ = engine.settle(problem, Want("log_z", start=start), budget)
        lower = float(product.log_z().sum())
        if problem.circuit is None and budget.options.blocks == "auto" and _has_strong_trees(problem, budget):
            with budget.using(blocks="trees"), suppress(LimitError):
                lower = max(lower, engine.solve(theta, Want("log_z", start=product.decode()), budget).lower)
    return lower


def _has_strong_trees(problem: Problem, budget: Budget) -> bool:
    """Whether as few factors as a forest has hold nearly all the coupling, and some iterations over it fit."""
    if _TREE_ITERATIONS * structured.seconds_per_iteration(problem.graph) > budget.left:
        return False
    squares = np.sort(strengths(problem.graph, problem.theta) ** 2)[::-1]
    return bool(squares[: problem.graph.variables].sum() > _STRONG * squares.sum())
