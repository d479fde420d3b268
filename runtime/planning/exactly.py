"""The exact way to an answer: what it would cost, and its engine."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import LimitError, amount
from fgc.compiler.analysis.elimination import Analysis, analyse
from fgc.compiler.problem import Problem
from fgc.runtime.planning.job import Job
from fgc.runtime.refusals import impossible

if TYPE_CHECKING:
    from fgc.runtime.exact.engine import Exact

Posing = Callable[[Problem], Problem]  # adds to a plain problem the tables whose beliefs a query reads

_FORWARD = 1 / 3  # the cost of one pass, as a share of that of all marginals
_PASSES = {"logz": _FORWARD, "map": _FORWARD, "marginal_map": _FORWARD, "sample": 2 * _FORWARD}
_OF_CIRCUITS = ("marginals", "logz", "map", "sample", "top", "max_marginals", "entropy")
_RANK_PASSES = 2 + _FORWARD  # to find one more of the best assignments
_RANK_SECONDS = 5e-4  # beside its passes
_SOON = 0.1  # seconds, within which it is not worth looking for a sparse engine


@dataclass(frozen=True, eq=False)
class Survey:
    """`problem` is what the engine reads: its first variables, and the first entries of its theta, are the model's."""

    job: Job
    problem: Problem
    seconds: float  # inf if it is out of reach
    refusal: LimitError | None = None
    analysis: Analysis | None = None
    special: Any = None  # an engine with the methods of `Exact`, for one shape of global factor

    @property
    def width(self) -> int | None:
        return self.analysis.width if self.analysis else None

    def engine(self) -> Exact:
        from fgc.runtime.exact.engine import Exact

        if self.refusal:
            raise self.refusal
        engine: Exact = self.special or self.job.engine("exact", Exact)(self.analysis)
        return engine


def plain(problem: Problem, job: Job) -> Problem:
    """With global factors as chains of counters, whose variables come after the model's."""
    if problem.circuit is None:
        return problem
    from fgc.runtime.circuits import facade

    if problem not in job.expansions:
        try:
            job.expansions[problem] = facade.expanded(problem, job.options.memory, job.team)
        except LimitError as refusal:
            job.expansions[problem] = refusal
    expanded = job.expansions[problem]
    if isinstance(expanded, LimitError):
        raise expanded
    return expanded


def survey(problem: Problem, query: str, job: Job, pose: Posing | None = None, last: Array | None = None) -> Survey:
    """`last` lists the variables of a marginal MAP. Nothing large is allocated."""
    memory, passes = job.options.memory, _PASSES.get(query, 1.0)
    if problem.circuit is None or query not in _OF_CIRCUITS:
        return _elimination(problem, passes, job, pose, last)
    from fgc.runtime.circuits import facade

    if matching := facade.matching(problem):
        if query in ("map", "top", "max_marginals"):
            return Survey(job, problem, 0.0, special=matching)
        if matching.bytes <= memory:
            return Survey(job, problem, passes * matching.seconds, special=matching)
    dense = _elimination(problem, passes, job)
    # A trellis has no beliefs about the circuit's own terms, which the entropy needs.
    if dense.analysis and dense.seconds > _SOON and query != "entropy":
        trellis = facade.sparse(problem, memory)
        if trellis and passes * trellis.seconds < dense.seconds:
            return Survey(job, problem, passes * trellis.seconds, special=trellis)
    return dense


def _elimination(
    problem: Problem, passes: float, job: Job, pose: Posing | None = None, last: Array | None = None
) -> Survey:
    try:
        posed = pose(plain(problem, job)) if pose else plain(problem, job)
    except LimitError as refusal:
        return Survey(job, problem, math.inf, refusal)
    seconds = math.inf if job.options.method == "exact" else job.left / passes
    marked = None if last is None else np.isin(np.arange(posed.graph.variables), last)
    analysis = analyse(posed.graph, posed.theta, seconds=seconds, memory=job.options.memory, last=marked)
    if not analysis.fits:
        return Survey(job, posed, math.inf, analysis.refusal(), analysis)
    return Survey(job, posed, passes * analysis.seconds, None, analysis)


def ranked(surveyed: Survey, count: int) -> tuple[Array, Array]:
    """As `queries.top`, within `time` and `memory`. Under constraints only the search can tell that few are allowed."""
    from fgc.runtime.exact import queries

    job, problem = surveyed.job, surveyed.problem
    graph, engine = problem.graph, surveyed.engine()
    seconds, size = _RANK_PASSES * surveyed.seconds + _RANK_SECONDS, 20 * graph.variables + 3 * int(graph.card.sum())
    by_time = math.inf if job.options.method == "exact" else job.left / seconds
    by_memory = job.options.memory / max(size, 1)
    most = 1 + int(min(by_time, by_memory))
    need, hint = (
        (f"about {count * seconds:,.0f} s", 'raise the `time` option, or set `method` to "exact"')
        if by_time < by_memory
        else (amount(count * size), "raise the `memory` option")
    )
    refusal = LimitError(f"the best {count:,} assignments need {need}; {most:,} would fit", hint=hint)
    if count > most and problem.circuit is None and problem.theta.min(initial=0) > -np.inf:
        assignments = np.bincount(graph.example, np.log(graph.card)).max(initial=0)  # in logarithms
        if assignments > math.log(most + 0.5):
            raise refusal
    states, scores = queries.top(engine, problem.theta, min(count, most + 1), job.team)
    if len(states) > most:
        raise refusal
    return states, scores


def possible(values: Array) -> Array:
    """Each example's log Z or best score, none of which may be -inf."""
    if values.min(initial=0) == -np.inf:
        raise impossible(int(values.argmin()) if len(values) > 1 else None)
    return values
