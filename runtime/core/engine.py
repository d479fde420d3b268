"""The one interface between queries and inference algorithms."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, Integers32, Reals
from fgc.compiler.plan import Cost, Goal, Method
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.report import Report

_NONE, _NO_STATES = np.zeros(0), np.zeros(0, np.int32)
_ROUNDING = 1e-10  # of a score, relative to its size


def _none() -> Reals:
    return _NONE


def _no_states() -> Integers32:
    return _NO_STATES


class Statistic(Protocol):
    """What a query wants averaged, in the two forms that engines can give: from beliefs, and from draws."""

    seconds: float  # to read one draw, beyond counting its states
    variables: AnyIntegers  # those that it reads
    has_counters: bool  # whether `pose` adds variables

    def pose(self, plain: Problem) -> Problem:
        """The same distribution, with any tables that `read` needs as more factors."""

    def read(self, mu: Reals) -> Reals:
        """The mean, from the beliefs of the problem that `pose` last gave."""

    def mean(self, states: AnyIntegers) -> Reals:
        """The mean over the draws `states[draws, variables]`."""


@dataclass(frozen=True, eq=False)
class Want:
    """What an engine is asked for.

    | goal | reads | the result has |
    | --- | --- | --- |
    | marginals | any `targets` | `mu`, which holds at those |
    | mean | `statistic` | its mean as `values`, and from a sampler `stderr` |
    | log_z | | `values`, `lower`, `upper`, and from a sampler `stderr` |
    | entropy | | `values` |
    | draws | `count` | `states` [count, variables] |
    | map | `start` | `states`, their scores as `values`, `upper`, and any `finds` |
    | marginal_map | `targets` | `states`, which hold at the targets, and `values` |
    | max_marginals | | `mu` |
    | top | `count` | `states` [found, variables] and `values` [found, examples] |
    | gradient | `mu`, `weights` | log Z as `values`; `weights[example]` times the beliefs are added to the given `mu` |
    | covariance | `direction`, `weights` | its mean as `values`; the weighted Hessian of log Z times it as `mu` |

    For "gradient" an approximate engine makes only a few steps from where the last theta left it, as a learner needs.
    """

    goal: Goal
    statistic: Statistic | None = None
    count: int = 0
    start: AnyIntegers | None = None  # where to begin; for a sampler, [rows, variables] for its first chains
    targets: Integers | None = None  # variables
    mu: Reals = field(default_factory=_none)
    weights: Reals = field(default_factory=_none)
    direction: Reals | None = None  # laid out as theta; without one, the score itself
    pilot: float | None = None  # a sampler pauses after so many seconds and gives `mu`; the next `solve` goes on


@dataclass(frozen=True, eq=False)
class Result:
    """An engine's answer. States are positions among those that the problem's graph leaves."""

    report: Report
    values: Reals = field(default_factory=_none)  # [examples], and -inf for one that is proved impossible; see `Want`
    mu: Reals = field(default_factory=_none)  # laid out as theta, and valid at the variables' own entries
    states: AnyIntegers = field(default_factory=_no_states)
    stderr: float | None = None  # of `value`
    lower: float = -math.inf  # bounds on `value` that always hold; they are not a confidence interval
    upper: float = math.inf
    # [runs, variables]: where searches ended that owe nothing to `start`
    finds: AnyIntegers = field(default_factory=_no_states)
    settled: bool = False  # whether no search or sampler is likely to do better, though nothing is proved
    collapsed: bool = False  # whether a sampler's runs are so far apart that more time is unlikely to help
    seconds: float = 0.0  # that a sampler's estimate has cost, by the count of its work

    @property
    def value(self) -> float:
        return float(self.values.sum())


class Engine(ABC):
    """Inference on one structure. Each theta must forbid all that the problem's own does, and is never written to."""

    @abstractmethod
    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result: ...


class Algorithm(Engine):
    """The engine of a row in the table of methods. Making one does no work: `cost` and `solve` do, and keep it."""

    pauses = False  # whether it can make a pilot run, and go on from there

    def __init__(self, method: Method, problem: Problem, want: Want) -> None:
        self.method, self.problem, self.want = method, problem, want

    @abstractmethod
    def cost(self, budget: Budget) -> Cost:
        """Estimated from the structure, without allocating anything large."""

    def at(self, theta: Reals) -> Problem:
        return Problem(self.problem.graph, theta, self.problem.circuit)

    def affordable(self, budget: Budget) -> float:
        """The seconds of its `cost`. If it is out of reach, this raises a LimitError that says why."""
        if (seconds := self.cost(budget).seconds) == math.inf:
            self.solve(self.problem.theta, self.want, budget)
        return seconds


def reaches(score: float, bound: float) -> bool:
    """Whether the score is no lower than the bound, up to rounding."""
    return bound <= score or bound <= score + _ROUNDING * (1 + abs(score)) < math.inf
