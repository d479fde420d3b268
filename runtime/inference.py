"""Every query on a problem: plan, run the chosen engine, and say how far the answer can be trusted.

A problem is one example, unless a function says otherwise. Engines are imported only when a plan names them.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import replace

import numpy as np

from fgc.base.arrays import Array, put_runs, runs
from fgc.base.errors import LimitError, ModelWarning, OptionError, amount, listing
from fgc.compiler.analysis.components import restricted
from fgc.compiler.problem import Problem
from fgc.runtime.answers import Decoded, Draws, Estimate, Marginals, Tables, Values
from fgc.runtime.options import Options
from fgc.runtime.planning import statistics
from fgc.runtime.planning.exactly import possible, ranked, survey
from fgc.runtime.planning.job import Job, caller_level
from fgc.runtime.planning.plan import VARIATIONAL, Plan, choose, query_named
from fgc.runtime.report import Report

_TABLE_BITS = 16
_DRAWN_BYTES = 24  # for each variable of a draw: its state, its label, and the copies between them


def plan(problem: Problem, query: str, options: Options) -> Plan:
    """The query is one of marginals, joint, expect, entropy, logz, sample, map, marginal_map, max_marginals and top."""
    return choose(problem, query_named(query), Job(options), full=True)


def marginals(problem: Problem, options: Options) -> Marginals:
    """Of any number of examples."""
    job = Job(options)
    chosen = choose(problem, "marginals", job)
    if chosen.method == "exact":
        return Marginals(_beliefs(chosen, job, tables=False)[: len(problem.theta)], _finish(chosen, job))
    easy, hard = _split(problem, chosen, job)
    mu = _beliefs(easy, job, tables=False) if easy else np.zeros(len(problem.theta))
    mean, _, report = _approximately(hard, statistics.Marginals(hard.graph), chosen, job)
    put_runs(mu, hard.graph.first, hard.graph.card, mean)
    return Marginals(mu, _finish(chosen, job, report))


def joint(problem: Problem, variables: Array, options: Options) -> Tables:
    """One table, with an axis for each of the variables."""
    variables = _distinct(variables)
    found = _tables(problem, np.array([0, len(variables)]), variables, Job(options))
    return replace(found, values=found.values.reshape(problem.graph.card[variables]))


def factor_marginals(problem: Problem, factors: Array, options: Options) -> Tables:
    """The tables of those factors of the graph, flat and one after another, as `tables.entries` lists them."""
    chosen = problem.graph.with_factors(np.asarray(factors, np.int64))
    return _tables(problem, chosen.start, chosen.var, Job(options))


def expect(problem: Problem, quantity: Problem, options: Options) -> Estimate:
    """The mean of a second score over the same variables, conditioned on the same evidence."""
    job = Job(options)
    mean, stderr, report = _average(problem, statistics.Mean(quantity, options.memory), "expect", job)
    return _number(float(mean[0]), None if stderr is None else float(stderr[0]), report)


def log_z(problem: Problem, options: Options) -> Estimate:
    job = Job(options)
    chosen = choose(problem, "logz", job)
    found = _log_z(problem, chosen, job)
    return replace(found, report=_finish(chosen, job, found.report))


def log_z_each(problem: Problem, options: Options) -> Values:
    """Of each of any number of examples; -inf for one that is proved impossible."""
    job, graph = Job(options), problem.graph
    chosen = choose(problem, "logz", job)
    if chosen.method == "exact":
        return Values(chosen.exact.engine().log_z(chosen.exact.problem.theta, job.team), _finish(chosen, job))
    from fgc.runtime.planning import normalising

    easy, hard = _split(problem, chosen, job)
    values = easy.exact.engine().log_z(problem.theta, job.team) if easy else np.zeros(graph.examples)
    more, report = normalising.each(hard, chosen, job)
    return Values(values + more, _finish(chosen, job, report))


def entropy(problem: Problem, options: Options) -> Estimate:
    """In nats: log Z less the mean score."""
    job = Job(options)
    chosen = choose(problem, "entropy", job)
    if chosen.method == "exact":
        from fgc.runtime.exact import queries

        value = possible(queries.entropy(chosen.exact.engine(), chosen.exact.problem.theta, job.team))[0]
        return _number(float(value), None, _finish(chosen, job))
    if chosen.method in VARIATIONAL:
        from fgc.runtime.planning import fixed_points

        value, solved = fixed_points.entropy(problem, chosen.method, job)
        return _number(max(value, 0.0), None, _finish(chosen, job, solved.report))
    with job.share(0.5):
        whole = _log_z(problem, chosen, job)
    averaging = replace(chosen, methods=tuple("gibbs" if method == "ais" else method for method in chosen.methods))
    mean, stderr, report = _approximately(problem, statistics.Mean(problem, options.memory), averaging, job)
    error = math.hypot(whole.stderr or 0.0, 0.0 if stderr is None else stderr[0])
    report = _finish(chosen, job, report if whole.report.converged else whole.report)
    return _number(max(whole.value - float(mean[0]), 0.0), error, report)


def map(problem: Problem, options: Options) -> Decoded:
    """Of any number of examples, whose scores are summed."""
    job = Job(options)
    chosen = choose(problem, "map", job)
    found = _map(problem, chosen, job)
    return replace(found, report=_finish(chosen, job, found.report))


def marginal_map(problem: Problem, variables: Array, options: Options) -> Decoded:
    """The likeliest states of those variables. The score is the log of exp(score) summed over the others."""
    job, variables = Job(options), _distinct(variables)
    chosen = choose(problem, "marginal_map", job, last=variables)
    if chosen.method == "exact":
        states, best = _best(chosen, job)
        return Decoded(states[variables], best, _finish(chosen, job))
    evidence = np.full(problem.graph.variables, -1)
    with job.share(0.5):
        evidence[variables], report = _likeliest(problem, variables, chosen, job)
    given = problem.condition(evidence)
    summed = _log_z(given, choose(given, "logz", job), job)
    report = replace(report if summed.report.converged else summed.report, exact=False, proved=False)
    return Decoded(evidence[variables], summed.value, _finish(chosen, job, report))


def max_marginals(problem: Problem, options: Options) -> Marginals:
    """For each state of each variable, the best score with it; from mini-buckets, a bound on that."""
    job, graph = Job(options), problem.graph
    chosen = choose(problem, "max_marginals", job)
    own = runs(graph.first, graph.card)
    if chosen.method == "exact":
        mu = chosen.exact.engine().max_marginals(chosen.exact.problem.theta, job.team)[: len(problem.theta)]
        possible(np.array([mu[own].max(initial=-math.inf if len(own) else 0.0)]))
        return Marginals(mu, _finish(chosen, job))
    from fgc.runtime.planning import fixed_points

    solved, mu = fixed_points.solve(problem, "minibucket", job, maximum=True), np.zeros(len(problem.theta))
    mu[own] = solved.engine.marginals()[: len(own)] + fixed_points.log_z(solved).sum()
    return Marginals(mu, _finish(chosen, job, solved.report))


def top(problem: Problem, count: int, options: Options) -> list[Decoded]:
    """The best `count` assignments, best first; fewer if fewer are allowed."""
    states, scores, report = top_each(problem, count, options)
    possible(scores[0])
    return [Decoded(row, float(value), report) for row, value in zip(states, scores[:, 0], strict=True)]


def top_each(problem: Problem, count: int, options: Options) -> tuple[Array, Array, Report]:
    """(states [found, variables], scores [found, examples], which are -inf past an example's last; the report)."""
    job = Job(options)
    chosen = choose(problem, "top", job)
    states, scores = ranked(chosen.exact, count)
    return states[:, : problem.graph.variables], scores, _finish(chosen, job)


def sample(problem: Problem, count: int, options: Options) -> Draws:
    job, graph = Job(options), problem.graph
    if (needed := _DRAWN_BYTES * count * max(graph.variables, 1)) > options.memory:
        raise LimitError(f"{count:,} draws need {amount(needed)}", hint="raise the `memory` option")
    chosen = choose(problem, "sample", job)
    if chosen.method == "exact":
        states = _drawn(chosen, count, job)[:, : graph.variables]
        return Draws(states, replace(_finish(chosen, job), seed=options.seed))
    from fgc.runtime.planning import fixed_points, pilots

    easy, hard = _split(problem, chosen, job)
    known = _drawn(easy, count, job) if easy else None
    if chosen.method == "meanfield":
        states, (_, report) = fixed_points.sample(hard, count, job)
    else:
        sampler, report = pilots.run(hard, chosen.methods, job, keep=max(count, 1))
        states = sampler.draws()[:count]
    return Draws(_joined(chosen, known, states), _finish(chosen, job, report))


def score(problem: Problem, states: Array) -> float:
    """-inf for a forbidden assignment."""
    return statistics.score(problem, np.asarray(states))


def factor_scores(problem: Problem, states: Array) -> Array:
    """[the graph's factors]. The variables' own scores and the circuit's terms make up the rest of `score`."""
    scores: Array = problem.graph.scale * problem.theta[problem.graph.addresses(np.asarray(states))]
    return scores


def _finish(chosen: Plan, job: Job, report: Report | None = None) -> Report:
    """Without a report, that of exact inference. A report's own reason goes on from the plan's."""
    report = report or _exact(chosen)
    if unused := chosen.unused(job.options):
        message = f"{listing(f'`{name}`' for name in unused)} had no effect on this answer, by {chosen.method}"
        warnings.warn(message, ModelWarning, caller_level())
    return job.finish(replace(report, reason=chosen.reason + report.reason))


def _exact(chosen: Plan) -> Report:
    decoded = chosen.query in ("map", "marginal_map", "top")
    return Report("exact", exact=True, width=chosen.width, proved=decoded or None, gap=0.0 if decoded else None)


def _number(value: float, stderr: float | None, report: Report) -> Estimate:
    bound = value if report.exact else None
    return Estimate(value, bound, bound, stderr, report)


def _distinct(variables: Array) -> Array:
    variables = np.asarray(variables, np.int64)
    if not len(variables) or len(np.unique(variables)) < len(variables):
        raise OptionError("name at least one variable, and none twice")
    return variables


def _split(problem: Problem, chosen: Plan, job: Job) -> tuple[Plan | None, Problem]:
    """An exact plan for the components that are cheap, if there are any, and the problem of the others."""
    if chosen.easy is None:
        return None, problem
    easy, hard = (Problem(restricted(problem.graph, keep), problem.theta) for keep in (chosen.easy, ~chosen.easy))
    surveyed = survey(easy, chosen.query, job)
    job.spend(surveyed.seconds)
    return replace(chosen, methods=("exact",), survey=surveyed, easy=None), hard


def _joined(chosen: Plan, easy: Array | None, hard: Array) -> Array:
    if easy is None or chosen.easy is None:
        return hard
    states = np.empty((*hard.shape[:-1], len(chosen.easy)), np.int32)
    states[..., chosen.easy], states[..., ~chosen.easy] = easy, hard
    return states


def _beliefs(chosen: Plan, job: Job, *, tables: bool) -> Array:
    problem = chosen.exact.problem
    mu = np.zeros(len(problem.theta))
    possible(chosen.exact.engine().gradient(problem.theta, mu, np.ones(problem.graph.examples), job.team, tables))
    return mu


def _best(chosen: Plan, job: Job) -> tuple[Array, float]:
    states, scores = chosen.exact.engine().map(chosen.exact.problem.theta, job.team)
    return states, float(possible(scores).sum())


def _drawn(chosen: Plan, count: int, job: Job) -> Array:
    states, values = chosen.exact.engine().sample(chosen.exact.problem.theta, count, job.options.seed, job.team)
    possible(values)
    return states


def _map(problem: Problem, chosen: Plan, job: Job) -> Decoded:
    if chosen.method == "exact":
        states, best = _best(chosen, job)
        return Decoded(states[: problem.graph.variables], best, _exact(chosen))
    from fgc.runtime.planning import decoding

    easy, hard = _split(problem, chosen, job)
    known, best = _best(easy, job) if easy else (None, 0.0)
    found = decoding.decode(hard, chosen.methods, job)
    return Decoded(_joined(chosen, known, found.states), best + found.score, found.report)


def _log_z(problem: Problem, chosen: Plan, job: Job) -> Estimate:
    if chosen.method == "exact":
        value = possible(chosen.exact.engine().log_z(chosen.exact.problem.theta, job.team)).sum()
        return _number(float(value), None, _exact(chosen))
    from fgc.runtime.planning import normalising

    easy, hard = _split(problem, chosen, job)
    known = _log_z(problem, easy, job).value if easy else 0.0
    found = normalising.estimate(hard, chosen, job)
    lower, upper = (None if bound is None else known + bound for bound in (found.lower, found.upper))
    return replace(found, value=known + found.value, lower=lower, upper=upper)


def _tables(problem: Problem, start: Array, var: Array, job: Job) -> Tables:
    mean, _, report = _average(problem, statistics.Joints(problem.graph, start, var, job.options.memory), "joint", job)
    return Tables(mean, report)


def _average(
    problem: Problem, wanted: statistics.Statistic, query: str, job: Job
) -> tuple[Array, Array | None, Report]:
    """The mean, its standard error if it is sampled, and the finished report."""
    chosen = choose(problem, query, job, wanted.pose)
    if chosen.method == "exact":
        return wanted.read(_beliefs(chosen, job, tables=True)), None, _finish(chosen, job)
    mean, stderr, report = _approximately(problem, wanted, chosen, job)
    return mean, stderr, _finish(chosen, job, report)


def _likeliest(problem: Problem, variables: Array, chosen: Plan, job: Job) -> tuple[Array, Report]:
    """The mode of their approximate joint table; or if that is too large to estimate, their part of a MAP state."""
    card = problem.graph.card[variables]
    if np.log2(card).sum() > _TABLE_BITS and job.options.method == "auto":
        found = _map(problem, choose(problem, "map", job), job)
        return found.states[variables], replace(found.report, gap=None, reason="; it is part of a MAP state")
    wanted = statistics.Joints(problem.graph, np.array([0, len(variables)]), variables, job.options.memory)
    table, _, report = _approximately(problem, wanted, chosen, job)
    return table.argmax() // wanted.strides % card, report


def _approximately(
    problem: Problem, wanted: statistics.Statistic, chosen: Plan, job: Job
) -> tuple[Array, Array | None, Report]:
    if chosen.method in VARIATIONAL:
        from fgc.runtime.planning import fixed_points

        mean, solved = fixed_points.average(problem, wanted, chosen.method, job)
        return mean, None, solved.report
    from fgc.runtime.planning import pilots

    sampler, report = pilots.run(problem, chosen.methods, job, wanted)
    return *sampler.average(), report
