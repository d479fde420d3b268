"""Mean field, belief propagation and mini-buckets, each run for as long as a job allows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import OptionError
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime import tables
from fgc.runtime.planning import walkers
from fgc.runtime.planning.exactly import plain, possible
from fgc.runtime.planning.job import Job
from fgc.runtime.planning.statistics import Marginals, Statistic, score
from fgc.runtime.refusals import none_found
from fgc.runtime.report import Report
from fgc.runtime.sampling.product import independent
from fgc.runtime.variational.factors import constrained

_ITERATIONS = 1000
_TOLERANCE = 1e-4  # on a probability
_TIGHTENINGS = 8  # iterations that mini-buckets are sized for
_BOUND_TOLERANCE = 1e-2  # nats
_DRAWN_STATES = 2**22
_ORDERING_SHARE = 0.3


class Solved(NamedTuple):
    engine: Any  # with `marginals()`, `log_z()` and `add_mu(mu, weights)`
    report: Report


def solve(problem: Problem, method: str, job: Job, *, maximum: bool = False) -> Solved:
    """Only mean field takes a problem with global factors as it is; the others' variables go on with its counters."""
    if method == "meanfield":
        return mean_field(problem, job)
    return (propagation if method == "bp" else minibuckets)(plain(problem, job), job, maximum=maximum)


def mean_field(problem: Problem, job: Job, states: Array | None = None, *, trees: bool | None = None) -> Solved:
    """Structured if `trees` or, by default, the `blocks` option says so."""
    trees = job.options.blocks == "trees" if trees is None else trees
    graph, memory = problem.graph, job.options.memory
    engine: Any
    if problem.circuit is not None:
        from fgc.runtime.circuits.mean_field import GlobalMeanField

        if trees:
            raise OptionError("structured mean field cannot take a global factor", hint='leave `blocks` at "auto"')
        engine = GlobalMeanField(problem, memory)
        seconds = engine.seconds
    elif trees:
        from fgc.runtime.variational import structured

        engine = structured.StructuredMeanField(graph, problem.theta, memory)
        seconds = structured.seconds_per_iteration(graph)
    else:
        from fgc.runtime.variational import mean_field

        engine = job.engine("meanfield", mean_field.MeanField)(graph, memory)
        seconds = mean_field.seconds_per_iteration(graph, problem.theta)
    return iterate("meanfield", engine, problem.theta, seconds, job, states)


def propagation(problem: Problem, job: Job, *, maximum: bool = False) -> Solved:
    from fgc.runtime.variational.belief_propagation import BeliefPropagation, seconds_per_iteration

    engine = job.engine("bp", BeliefPropagation)(problem.graph, maximum, memory=job.options.memory)
    return iterate("bp", engine, problem.theta, seconds_per_iteration(problem.graph, problem.theta), job)


def iterate(
    method: str, engine: Any, theta: Array, seconds: float, job: Job, *start: Array | None, tol: float = _TOLERANCE
) -> Solved:
    iterations = job.options.iterations or min(max(int(job.left / seconds), 2), _ITERATIONS)
    tol = tol if job.options.tol is None else job.options.tol
    progress = engine.run(theta, iterations, tol, job.team, *start)
    job.spend(progress.iterations * seconds)
    doubt = f"a probability still moved by {progress.change:.2g} in iteration {progress.iterations}"
    converged = progress.converged
    return Solved(
        engine, Report(method, False, converged, iterations=progress.iterations, doubt=None if converged else doubt)
    )


def minibuckets(problem: Problem, job: Job, *, maximum: bool = False) -> Solved:
    """With the largest tables that can be tightened within the job. The bound holds after any iteration."""
    from fgc.runtime.variational import minibuckets

    graph, options = problem.graph, job.options
    order = _order(graph, job)
    parts = minibuckets.within(graph, order, max(job.left, 1e-3) / _TIGHTENINGS, options.memory / 2)
    engine = minibuckets.MiniBuckets(parts, maximum=maximum, memory=options.memory)
    job.spend(minibuckets.seconds_to_build(parts))
    iterations = options.iterations or min(max(int(job.left / engine.seconds), 1), 4 * _TIGHTENINGS)
    progress = engine.run(problem.theta, iterations, _BOUND_TOLERANCE if options.tol is None else options.tol, job.team)
    job.spend(progress.iterations * engine.seconds)
    return Solved(engine, Report("minibucket", parts.exact, width=parts.width, iterations=progress.iterations))


def _order(graph: Graph, job: Job) -> Array:
    """The best order that a short search finds; where it gives up, the variables with the fewest factors first."""
    from fgc.compiler.analysis.components import components
    from fgc.compiler.analysis.search import Effort, best_order

    effort = Effort(_ORDERING_SHARE, job.left)
    found = best_order(graph, components(graph), None, effort)
    job.spend(found.seconds + _ORDERING_SHARE / 4 * job.left)
    by_degree = np.argsort(graph.degree, kind="stable")
    return np.concatenate([found.variables, by_degree[~np.isin(by_degree, found.variables)]])


def believe(problem: Problem, method: str, job: Job) -> Solved:
    """`solve`, once it is known that some state is allowed: local beliefs can agree where no whole assignment does."""
    solved = solve(problem, method, job)
    if problem.circuit is not None or problem.theta.min(initial=0) == -np.inf:
        log_z(solved)
        required = problem.circuit is not None and len(problem.circuit.required)
        if (
            method != "meanfield"
            and not solved.report.exact
            and (required or constrained(problem.graph, problem.theta))
        ):
            states = solved.engine.decode()[: problem.graph.variables] if method == "bp" else None
            if states is None or score(problem, states) == -np.inf:
                walkers.icm(problem, job, states)
    return solved


def log_z(solved: Solved) -> Array:
    """[examples], none of them -inf."""
    values: Array = solved.engine.log_z()
    if solved.report.method == "meanfield" and values.min(initial=0) == -np.inf:
        raise none_found("mean field")
    return possible(values)


def average(problem: Problem, statistic: Statistic, method: str, job: Job) -> tuple[Array, Solved]:
    if isinstance(statistic, Marginals):
        solved = believe(problem, method, job)
        return solved.engine.marginals()[: problem.graph.card.sum()], solved
    if method == "meanfield" and (problem.circuit is not None or statistic.has_counters):
        # A counter is a function of other variables, so a product of distributions over both would be stuck.
        states, solved = sample(problem, 1 + _DRAWN_STATES // (problem.graph.variables + 1), job)
        return statistic.mean(states), solved
    model = plain(problem, job)
    posed = statistic.pose(model)
    if method != "bp":
        solved = believe(posed, method, job)
        return statistic.read(_beliefs(solved, posed.graph, len(posed.theta))), solved
    # Two factors over one scope would each take the other for independent evidence, so they are made one.
    graph, theta, address, target = tables.merged(posed.graph, posed.theta)
    if _joined(graph) > _joined(tables.merged(model.graph, model.theta)[0]):
        raise OptionError(
            "belief propagation has beliefs only about single variables, and about the variables of one factor",
            hint='use a sampler, such as `method="gibbs"`',
        )
    solved = believe(Problem(graph, theta), method, job)
    mu = _beliefs(solved, graph, len(theta))
    scale = np.repeat(posed.graph.scale, tables.sizes(posed.graph).astype(np.int64))
    return statistic.read(mu[: len(posed.theta)] + np.bincount(address, scale * mu[target], len(posed.theta))), solved


def entropy(problem: Problem, method: str, job: Job) -> tuple[float, Solved]:
    """That of the method's beliefs: its log Z less their expected score."""
    if method == "meanfield" and problem.circuit is not None:
        p, solved = average(problem, Marginals(problem.graph), method, job)
        return float(-p[p > 0] @ np.log(p[p > 0])), solved
    problem = plain(problem, job)
    solved = believe(problem, method, job)
    mu = _beliefs(solved, problem.graph, len(problem.theta))
    reached = (mu != 0) & (problem.theta > -np.inf)
    return float(log_z(solved).sum() - mu[reached] @ problem.theta[reached]), solved


def sample(problem: Problem, count: int, job: Job) -> tuple[Array, Solved]:
    """Draws from plain mean field's product, in which every assignment with mass is allowed.

    That does not hold for the product of structured mean field's marginals.
    """
    solved = mean_field(problem, job, trees=False)
    log_z(solved)
    marginals = solved.engine.marginals()[: problem.graph.card.sum()]
    states = independent(problem.graph.card, marginals, count, np.random.default_rng(job.options.seed))
    return states, Solved(solved.engine, replace(solved.report, seed=job.options.seed))


def _beliefs(solved: Solved, graph: Graph, size: int) -> Array:
    mu = np.zeros(size)
    solved.engine.add_mu(mu, np.ones(graph.examples))
    return mu


def _joined(graph: Graph) -> int:
    return int(np.count_nonzero(np.diff(graph.start) > 1))
