"""Inference for a learner: an engine that is planned once for a problem, and run on theta after theta."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Protocol

from fgc.base.arrays import AnyIntegers, Reals
from fgc.base.errors import LimitError
from fgc.base.simd import LANES
from fgc.base.team import Team
from fgc.compiler.plan import Goal
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Want
from fgc.runtime.core.options import Options
from fgc.runtime.queries import planner

_SOON = 0.01  # seconds of exact inference that a step can afford on any problem
_EASY_SWEEPS = 10
# Exact inference needs a tenth as many gradients, and has no noise. It is kept if a part's gradient is within either.
_EXACT_SECONDS, EXACT_SWEEPS = 2.0, 100


class Gradient(Protocol):
    def gradient(self, theta: Reals, mu: Reals, weights: Reals, team: Team) -> Reals:
        """Adds `weights[example]` times the beliefs to mu, and returns each example's log Z."""


class Inference:
    """One method's engine. Later thetas must forbid all that the problem's does."""

    def __init__(self, problem: Problem, method: str, options: Options, goal: Goal = "gradient") -> None:
        self.engine, self.options = planner.engine(problem, Want(goal), options, method), options

    def gradient(self, theta: Reals, mu: Reals, weights: Reals, team: Team) -> Reals:
        """Adds `weights[example]` times the beliefs to mu, and returns each example's log Z: from a sampler, NaN."""
        return self.engine.solve(theta, Want("gradient", mu=mu, weights=weights), Budget(self.options, team)).values

    def log_z(self, theta: Reals, team: Team) -> Reals:
        return self.engine.solve(theta, Want("log_z"), Budget(self.options, team)).values

    def covariance(self, theta: Reals, direction: Reals | None, weights: Reals, team: Team) -> tuple[Reals, Reals]:
        """(each example's mean of the direction, the weighted Hessian of log Z times it). Without one, of the score."""
        found = self.engine.solve(
            theta, Want("covariance", direction=direction, weights=weights), Budget(self.options, team)
        )
        return found.values, found.mu

    def map(self, theta: Reals, team: Team) -> AnyIntegers:
        return self.engine.solve(theta, Want("map"), Budget(self.options, team)).states


def exact(
    problem: Problem,
    team: Team,
    *,
    options: Options,
    seconds: float = math.inf,
    sweeps: int = 0,
    goal: Goal = "gradient",
) -> Inference:
    """Raises a LimitError if it is out of reach, or costs more than both those seconds and those MCMC sweeps."""
    found = Inference(problem, "exact", options, goal)
    seconds = math.inf if problem.circuit and problem.circuit.has_trees else seconds  # which have no other method
    method = "exact" if seconds == math.inf else "auto"
    needed = found.engine.affordable(Budget(replace(options, method=method, time=seconds), team))
    if needed > seconds and not (sweeps and needed <= sweeps * seconds_per_sweep(problem, options.memory)):
        each = " for each gradient" * (goal == "gradient")
        raise LimitError(
            f"exact inference needs about {needed:,.1f} s{each}", hint=None if each else "raise the `time` option"
        )
    return found


@dataclass(frozen=True)
class Exactly:
    """Exact inference for a likelihood, as `exact` gives it. Unlike any other, it can do without a ground graph."""

    options: Options
    seconds: float = math.inf
    sweeps: int = 0

    def __call__(self, problem: Problem, team: Team) -> Inference:
        return exact(problem, team, options=self.options, seconds=self.seconds, sweeps=self.sweeps)

    @property
    def limits(self) -> Options:
        """The options, with the time that one example may take."""
        return replace(
            self.options, method="exact" if self.seconds == math.inf else "auto", time=min(self.seconds, 1e9)
        )


def for_likelihood(options: Options) -> Exactly:
    """The settings of exact inference for the likelihood.

    Unless the method "exact" was asked for, a LimitError says that sampling would be quicker.
    """
    return Exactly(options, _EXACT_SECONDS if options.method == "auto" else math.inf, EXACT_SWEEPS)


def easily(problem: Problem, team: Team, options: Options) -> Inference | None:
    """Exact inference, if it costs no more than a step of an approximate method."""
    try:
        return exact(problem, team, options=options, seconds=_SOON, sweeps=_EASY_SWEEPS)
    except LimitError:
        return None


def approximate(problem: Problem, team: Team, *, method: str, options: Options) -> Inference:
    """Inference by an approximate method.

    Unless the method was asked for, a problem that is easy is still solved exactly.
    """
    easy = options.method == "auto" and options.device == "cpu" and easily(problem, team, options)
    return easy or Inference(problem, method, options)


def seconds_per_sweep(problem: Problem, memory: int) -> float:
    """The time of one sweep of 16 chains."""
    from fgc.runtime.mcmc import kernels

    return kernels.seconds_per_sweep(problem, memory, LANES)
