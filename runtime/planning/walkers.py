"""The engines that walk from state to state. Each has a form for plain graphs and one for global factors."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from fgc.base.arrays import Array
from fgc.compiler.problem import Problem
from fgc.runtime.planning.job import Job
from fgc.runtime.variational.factors import constrained

if TYPE_CHECKING:
    from fgc.runtime.circuits.metropolis import Metropolis
    from fgc.runtime.cluster.runs import Ensemble
    from fgc.runtime.decoding.search import Found
    from fgc.runtime.sampling.annealed import Annealed
    from fgc.runtime.sampling.gibbs import Gibbs

_BLOCK_WIDTH = 10  # log2 of the entries of a block's tables


def chains(problem: Problem, job: Job, *, tempered: bool) -> Gibbs | Metropolis | Ensemble:
    if job.options.client is not None:
        from fgc.runtime.cluster import runs

        return runs.Ensemble(partial(chains, tempered=tempered), problem, job)
    seed, given = job.options.seed, _settings(problem, job, "chains")
    if problem.circuit is not None:
        from fgc.runtime.circuits.metropolis import Metropolis

        return Metropolis(problem, seed, job.team, tempered=tempered, **given)
    from fgc.runtime.sampling.gibbs import Gibbs

    engine: Gibbs = job.engine("gibbs", Gibbs)(problem.graph, problem.theta, seed, job.team, tempered=tempered, **given)
    return engine


def annealed(problem: Problem, job: Job) -> Annealed:
    """It spends what is left of the job, as `anneal` does."""
    if job.options.client is not None:
        from fgc.runtime.cluster import runs

        return runs.annealed(annealed, problem, job)
    seed, given = job.options.seed, _settings(problem, job, "chains", "sweeps")
    if problem.circuit is not None:
        from fgc.runtime.circuits import annealing

        return annealing.log_z(problem, seed, job.team, seconds=job.take(), **given)
    from fgc.runtime.sampling.annealed import log_z

    return log_z(problem.graph, problem.theta, seed, job.team, seconds=job.take(), **given)


def anneal(problem: Problem, job: Job, states: Array | None) -> Found:
    if job.options.client is not None:
        from fgc.runtime.cluster import runs

        return runs.anneal(partial(anneal, states=states), problem, job)
    seed, given = job.options.seed, _settings(problem, job, "chains", "sweeps")
    if problem.circuit is not None:
        from fgc.runtime.circuits import annealing

        return annealing.anneal(problem, seed, job.team, seconds=job.take(), states=states, **given)
    from fgc.runtime.decoding import search

    return search.anneal(problem.graph, problem.theta, seed, job.team, seconds=job.take(), states=states, **given)


def icm(problem: Problem, job: Job, states: Array | None) -> Found:
    from fgc.runtime.decoding import search

    given = (job.team, states, job.options.iterations or search.ITERATIONS)
    if problem.circuit is not None:
        from fgc.runtime.circuits import annealing

        return annealing.icm(problem, job.options.seed, *given, memory=job.options.memory)
    return search.icm(problem.graph, problem.theta, *given)


def _settings(problem: Problem, job: Job, *names: str) -> dict[str, Any]:
    """Unless told otherwise it takes blocks where there are zeros, which can bar every move of one variable."""
    options = job.options
    given = {name: getattr(options, name) for name in (*names, "memory") if getattr(options, name) is not None}
    if problem.circuit is None:
        free = options.blocks == "auto" and options.device == "cpu"
        blocked = options.blocks == "trees" or (free and constrained(problem.graph, problem.theta))
        given["width"] = _BLOCK_WIDTH if blocked else 0
    return given
