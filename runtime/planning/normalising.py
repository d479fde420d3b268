"""Approximate log Z: an estimate, between bounds that always hold.

Mini-buckets bound it from above and mean field from below. A beam search tightens both: the states that it keeps sum
to a lower bound, and with the mini-buckets' bounds on those that it drops, to an upper one.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import ImpossibleError, LimitError, OptionError
from fgc.compiler.analysis.components import restricted
from fgc.compiler.problem import Problem
from fgc.runtime.answers import Estimate
from fgc.runtime.planning import fixed_points, walkers
from fgc.runtime.planning.job import Job
from fgc.runtime.planning.plan import VARIATIONAL, Plan
from fgc.runtime.planning.populations import Populations
from fgc.runtime.refusals import impossible, none_found
from fgc.runtime.report import Report
from fgc.runtime.sampling.importance import Guide

_BOUND_SHARE = 0.05  # of the time left, for each of the beam and mean field
_UPPER_SHARE = 0.25
_TREE_ITERATIONS = 5
_STRONG = 0.9
_PILOT_SHARE = 0.15
_PROMISING = 0.05  # the standard error with which a pilot needs no rival
_DOUBTFUL = 0.1  # nats of standard error: about what 100 effective draws of uneven weight leave


def estimate(problem: Problem, plan: Plan, job: Job) -> Estimate:
    """Of all the problem's examples together."""
    if plan.method in ("meanfield", "minibucket"):
        solved = fixed_points.believe(problem, plan.method, job)
        value = float(fixed_points.log_z(solved).sum())
        lower = value if plan.method == "meanfield" or solved.report.exact else -math.inf
        upper = value if plan.method == "minibucket" else math.inf
        return _between(Estimate(value, None, None, None, solved.report), lower, upper)
    if plan.method not in ("importance", "rejection"):
        lower = _mean_field(problem, job) if "meanfield" in plan.methods else -math.inf
        upper = _minibuckets(problem, job) if "minibucket" in plan.methods else math.inf
        return _between((_bethe if plan.method == "bp" else _annealed)(problem, job), lower, upper)
    populations = Populations(problem, plan.method, job)
    lower, upper, states = _beam(populations, job)
    if lower == upper:
        return Estimate(lower, lower, upper, None, Report("minibucket", exact=True))
    lower = max(lower, _mean_field(problem, job, states))
    found = _sampled(populations, problem, "ais" in plan.methods, job)
    if found.value == lower == -math.inf:
        raise none_found(plan.method)
    return _between(found, lower, upper)


def each(problem: Problem, plan: Plan, job: Job) -> tuple[Array, Report]:
    """[examples]. A sampler takes them one at a time, and the report is that of one in doubt, if any is."""
    graph = problem.graph
    if plan.method in VARIATIONAL:
        solved = fixed_points.solve(problem, plan.method, job)
        return (fixed_points.log_z(solved) if plan.method == "meanfield" else solved.engine.log_z()), solved.report
    if problem.circuit is not None and graph.examples > 1:
        raise LimitError(
            "a sampler finds log Z of a model with a global factor for only one example at a time",
            hint='use `method="bp"` or "meanfield", or give the examples one by one',
        )
    values, reports, present = np.zeros(graph.examples), [], np.unique(graph.example)
    for number, example in enumerate(present):
        own = replace(restricted(graph, graph.example == example), examples=1)
        with job.share(1 / (len(present) - number)):
            try:
                found = estimate(replace(problem, graph=replace(own, example=np.zeros_like(own.example))), plan, job)
            except ImpossibleError:
                values[example] = -math.inf
            else:
                values[example] = found.value
                reports.append(found.report)
    return values, min(reports, key=lambda r: (r.converged, r.exact), default=Report(plan.method, exact=True))


def _between(found: Estimate, lower: float, upper: float) -> Estimate:
    lower = min(lower, upper)  # they can cross only by rounding
    low, high = (bound if math.isfinite(bound) else None for bound in (lower, upper))
    return replace(found, value=min(max(found.value, lower), upper), lower=low, upper=high)


def _beam(populations: Populations, job: Job) -> tuple[float, float, Array | None]:
    """The bounds, and an allowed state if it found one."""
    guide = populations.proposal
    if not isinstance(guide, Guide) or job.options.method == "rejection":
        return -math.inf, guide.bound, None
    room = guide.room(_BOUND_SHARE * job.left, job.options.memory / 2)
    (beam,) = job.team.map(lambda _: guide.search(room, job.team), [0])
    job.spend(beam.seconds)
    if beam.upper == -math.inf:
        raise impossible()
    return beam.value, beam.upper, beam.states[0] if len(beam.states) else None


def _mean_field(problem: Problem, job: Job, states: Array | None = None) -> float:
    """The lower bound from that assignment, if one is given, and then from trees, if they are worth it."""
    lower = -math.inf
    with job.share(_BOUND_SHARE), suppress(LimitError, OptionError):
        engine = fixed_points.mean_field(
            problem, job, None if states is None else states[: problem.graph.variables]
        ).engine
        lower = float(engine.log_z().sum())
        if problem.circuit is None and job.options.blocks == "auto" and _has_strong_trees(problem, job):
            structured = fixed_points.mean_field(problem, job, engine.decode(), trees=True).engine
            lower = max(lower, float(structured.log_z().sum()))
    return lower


def _has_strong_trees(problem: Problem, job: Job) -> bool:
    """Whether as few factors as a forest has hold nearly all the coupling, and some iterations over it fit."""
    from fgc.compiler.analysis.forests import strengths
    from fgc.runtime.variational.structured import seconds_per_iteration

    if _TREE_ITERATIONS * seconds_per_iteration(problem.graph) > job.left:
        return False
    squares = np.sort(strengths(problem.graph, problem.theta) ** 2)[::-1]
    return bool(squares[: problem.graph.variables].sum() > _STRONG * squares.sum())


def _minibuckets(problem: Problem, job: Job) -> float:
    with job.share(_UPPER_SHARE), suppress(LimitError):
        return float(fixed_points.log_z(fixed_points.solve(problem, "minibucket", job)).sum())
    return math.inf


def _bethe(problem: Problem, job: Job) -> Estimate:
    solved = fixed_points.believe(problem, "bp", job)
    return Estimate(float(fixed_points.log_z(solved).sum()), None, None, None, solved.report)


def _sampled(populations: Populations, problem: Problem, may_anneal: bool, job: Job) -> Estimate:
    """Annealing has a turn if the populations' pilot is poor, and all the time that is left if they collapsed."""
    enough, rival = job.enough, None
    populations.advance(_PILOT_SHARE * job.left, enough)
    if may_anneal and not populations.log_z()[1] < _PROMISING:
        with job.share(1 if populations.collapsed else 0.5), suppress(LimitError):
            rival = _annealed(problem, job)
            rival = replace(rival, report=replace(rival.report, reason="; but ais did better"))
    if not (rival and rival.report.converged and (rival.stderr or 0) < populations.log_z()[1] / 2):
        populations.advance(job.left, enough)
    return max([_weighted(populations), *([rival] if rival else [])], key=_merit)


def _merit(found: Estimate) -> tuple[bool, float]:
    """An unbiased estimate of Z is seldom far too high, so of two in doubt the higher is better."""
    return found.report.converged, -(found.stderr or 0.0) if found.report.converged else found.value


def _too_rough(stderr: float) -> str | None:
    return None if stderr < _DOUBTFUL else f"the standard error of log Z is {stderr:.2g}"


def _weighted(populations: Populations) -> Estimate:
    value, stderr = populations.log_z()
    report = populations.report()  # runs that disagree on the marginals have missed weight that no error bar shows
    doubt = _too_rough(stderr) or report.doubt
    return Estimate(value, None, None, stderr, replace(report, converged=doubt is None, doubt=doubt))


def _annealed(problem: Problem, job: Job) -> Estimate:
    found = walkers.annealed(problem, job)
    collapse = f"only about {found.ess:.0f} of its {found.chains} chains carry weight"
    doubt = _too_rough(found.stderr) if found.converged else collapse
    counts: dict[str, Any] = {
        "sweeps": found.sweeps,
        "chains": found.chains,
        "ess": found.ess,
        "seed": job.options.seed,
    }
    return Estimate(found.value, None, None, found.stderr, Report("ais", False, doubt is None, doubt=doubt, **counts))
