"""Approximate MAP. Methods take turns until one's state meets a bound, and the best state is kept."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import LimitError, OptionError
from fgc.compiler.problem import Problem
from fgc.runtime.answers import Decoded
from fgc.runtime.planning import fixed_points, walkers
from fgc.runtime.planning.exactly import plain, possible
from fgc.runtime.planning.job import Job
from fgc.runtime.planning.statistics import score
from fgc.runtime.refusals import impossible, none_found
from fgc.runtime.report import Report

_ROUNDING = 1e-10  # of a score, relative to its size
_TIGHTENING_SHARE = 0.4  # of the mini-buckets' turn; the beams have the rest
_FIRST_ROOM = 16
_WIDENING = 8
_GAP_TOLERANCE = 1e-3  # the share of the gap that an iteration of TRW-S must close
_LEAVE_IT = "leave the method to the planner"
_DRAWS = 256  # of which Gibbs sampling keeps the best


@dataclass(frozen=True, eq=False)
class _Turn:
    states: Array | None
    report: Report
    upper: float = math.inf  # on the best score
    proved: bool = False  # whether the states' own score is such a bound


def decode(problem: Problem, methods: tuple[str, ...], job: Job) -> Decoded:
    best: Decoded | None = None
    upper = math.inf
    for number, method in enumerate(methods):
        try:
            with job.share(1 / (len(methods) - number)):
                turn = _TURNS[method](problem, job, best.states if best else None)
        except LimitError:
            if best is None and method == methods[-1]:
                raise
            continue
        upper = min(upper, turn.upper)
        if turn.states is not None:
            states = turn.states[: problem.graph.variables]
            found = Decoded(states, score(problem, states), turn.report)
            upper = found.score if turn.proved else upper
            if found.score > (best.score + _slack(best.score) if best else -math.inf):
                best = found
        if upper == -math.inf:
            raise impossible()
        if best and upper <= best.score + _slack(best.score):
            break
    if best is None:
        raise none_found(methods[-1])
    proved = upper <= best.score + _slack(best.score)
    gap = 0.0 if proved else upper - best.score if upper < math.inf else None
    reason = "" if best.report.method == methods[0] else f"; but {best.report.method} found a better state"
    report = replace(best.report, exact=proved, proved=proved, gap=gap, reason=reason)
    return replace(best, report=replace(report, converged=True, doubt=None) if proved else report)


def _slack(value: float) -> float:
    return _ROUNDING * (1 + abs(value))


def _cut(problem: Problem, job: Job, _: Array | None) -> _Turn:
    from fgc.runtime.decoding import cuts

    if problem.circuit is not None:
        raise OptionError("graph cuts do not apply: the model has a global factor", hint=_LEAVE_IT)
    cut = cuts.Cuts(problem.graph, job.options.memory).run(problem.theta, job.team)
    job.spend(cuts.seconds(problem.graph))
    doubt = None if cut.converged else "a move to some label may still raise the score"
    report = Report("graphcut", cut.exact, cut.converged, iterations=cut.moves, doubt=doubt)
    return _Turn(cut.states, report, proved=cut.exact)


def _beams(problem: Problem, job: Job, _: Array | None) -> _Turn:
    """Wider and wider, until one has dropped nothing that could beat what it found."""
    from fgc.runtime.sampling.importance import Guide

    with job.share(_TIGHTENING_SHARE):
        solved = fixed_points.minibuckets(plain(problem, job), job, maximum=True)
    possible(solved.engine.log_z())
    guide, room = Guide(solved.engine), _FIRST_ROOM
    states, value, upper = None, -math.inf, guide.bound
    while True:
        (beam,) = job.team.map(lambda room: guide.search(room, job.team), [room])
        job.spend(beam.seconds)
        upper = min(upper, beam.upper)
        if beam.value > value:
            states, value = beam.states[0], beam.value
        wider = min(_WIDENING * room, guide.room(job.left, job.options.memory / 2))
        if upper == -math.inf or upper <= value + _slack(upper) or wider < 2 * room or job.team.late():
            return _Turn(states, solved.report, upper)
        room = wider


def _dual(problem: Problem, job: Job, _: Array | None) -> _Turn:
    from fgc.runtime.variational import dual

    if problem.circuit is not None or not dual.applies(problem.graph):
        raise OptionError("TRW-S takes only factors over at most two variables", hint=_LEAVE_IT)
    engine, seconds = dual.DualAscent(problem.graph, job.options.memory), dual.seconds_per_iteration(problem.graph)
    report = fixed_points.iterate("trws", engine, problem.theta, seconds, job, tol=_GAP_TOLERANCE).report
    upper, states = float(possible(engine.bound()).sum()), engine.decode()
    report = replace(report, converged=True, doubt=None)  # its bound holds after any iteration
    return _Turn(_icm(problem, job, states).states, report, upper)


def _anneal(problem: Problem, job: Job, states: Array | None) -> _Turn:
    found = walkers.anneal(problem, job, states)
    return _Turn(found.states, Report("anneal", False, sweeps=found.sweeps, seed=job.options.seed))


def _icm(problem: Problem, job: Job, states: Array | None) -> _Turn:
    found = walkers.icm(problem, job, states)
    doubt = None if found.converged else "a change of one variable may still raise the score"
    report = Report("icm", False, found.converged, sweeps=found.sweeps, seed=job.options.seed, doubt=doubt)
    return _Turn(found.states, report)


def _beliefs(problem: Problem, job: Job, _: Array | None) -> _Turn:
    """What mean field or max-product believes; if that is forbidden, an allowed state near it."""
    solved = fixed_points.solve(problem, job.options.method, job, maximum=True)
    states = solved.engine.decode()[: problem.graph.variables]
    if score(problem, states) == -math.inf:
        fixed_points.log_z(solved)
        states = _icm(problem, job, states).states
    return _Turn(states, solved.report)


def _best_draw(problem: Problem, job: Job, _: Array | None) -> _Turn:
    from fgc.runtime.circuits.evaluation import scores
    from fgc.runtime.planning import pilots

    sampler, report = pilots.run(problem, ("gibbs",), job, keep=_DRAWS)
    draws = sampler.draws()
    return _Turn(_icm(problem, job, draws[np.argmax(scores(problem, draws).sum(axis=1))]).states, report)


_TURNS = {  # each is given the best state so far
    "graphcut": _cut,
    "minibucket": _beams,
    "trws": _dual,
    "anneal": _anneal,
    "icm": _icm,
    "meanfield": _beliefs,
    "bp": _beliefs,
    "gibbs": _best_draw,
}
