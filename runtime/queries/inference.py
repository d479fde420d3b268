"""Every query on a problem: plan it, run the plan's engine, and say how far the answer can be trusted.

A problem is one example, unless a function says otherwise.
"""

from __future__ import annotations

import math
import time
import warnings
from dataclasses import replace

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Integers, runs
from fgc.base.errors import (
    ConvergenceWarning,
    ImpossibleError,
    LimitError,
    ModelWarning,
    OptionError,
    amount,
    caller_level,
    listing,
)
from fgc.base.records import changed
from fgc.compiler.plan import Plan
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Result, Want
from fgc.runtime.core.methods import METHODS
from fgc.runtime.core.options import Options
from fgc.runtime.core.refusals import possible
from fgc.runtime.core.report import Report
from fgc.runtime.queries import planner
from fgc.runtime.queries.planner import Planned, Query

QUERIES = {
    query.name: query
    for query in [
        Query("marginals", "marginals", "marginals"),
        Query("joint", "a joint table", "mean"),
        Query("expect", "an expectation", "mean"),
        Query("entropy", "the entropy", "entropy", otherwise="log_z"),
        Query("logz", "log Z", "log_z"),
        Query("sample", "samples", "draws"),
        Query("map", "a MAP state", "map"),
        Query("marginal_map", "a marginal MAP state", "marginal_map", otherwise="mean"),
        Query("max_marginals", "max-marginals", "max_marginals"),
        Query("top", "the best few states", "top"),
    ]
}
_COUNTS = ("chains", "sweeps", "burn", "thin", "iterations", "tol")  # the options that not every method has a use for
_QUERY_SECONDS = 5e-3  # to plan one of the many that a search makes
_DRAWN_BYTES = 24  # for each variable of a draw: its state, its label, and the copies between them


def plan(problem: Problem, query: str, options: Options) -> Plan:
    """`query` is spelt as in the language or in Python: `logz` or `log_z`, `factor` or `factor_marginals`."""
    known = {name.replace("_", ""): row for name, row in QUERIES.items()}
    known["factor"] = known["factormarginals"] = known["joint"]
    if (row := known.get(str(query).replace("_", ""))) is None:
        raise OptionError(f"unknown query `{query}`", hint=f"the queries are {listing(QUERIES, len(QUERIES))}")
    return planner.plan(problem, row, Want(row.goal), Budget(options), full=True).plan


def marginals(problem: Problem, options: Options) -> Result:
    """The marginals of any number of examples."""
    return _answer(problem, "marginals", Want("marginals"), options)


def answer(
    problem: Problem, query: str, options: Options, planned: Planned | None = None, targets: Integers | None = None
) -> Result:
    """The marginals, at any `targets` or of all, log Z or a MAP state; by a plan for the graph, if there is one."""
    want = Want(QUERIES[query].goal, targets=targets)
    if planned is None:
        return _answer(problem, query, want, options)
    budget = Budget(options)
    found = planned.solve(problem.theta, want, budget)
    possible(found.values)
    return _finished(found, planned, budget)


def joint(problem: Problem, variables: Integers, options: Options) -> Result:
    """One table, with an axis for each of the variables."""
    variables = _distinct(variables)
    found = _answer(problem, "joint", _tables(problem, np.array([0, len(variables)]), variables, options), options)
    return replace(found, values=found.values.reshape(problem.graph.card[variables]))


def factor_marginals(problem: Problem, factors: Integers, options: Options) -> Result:
    """The tables of those factors of the graph, flat and one after another, as `tables.entries` lists them."""
    chosen = problem.graph.with_factors(np.asarray(factors, np.int64))
    return _answer(problem, "joint", _tables(problem, chosen.start, chosen.var, options), options)


def expect(problem: Problem, quantity: Problem, options: Options) -> Result:
    """The mean of a second score over the same variables, conditioned on the same evidence."""
    from fgc.runtime.global_factors.expectation import Expected

    return _answer(problem, "expect", Want("mean", Expected(quantity, options.memory)), options)


def log_z(problem: Problem, options: Options) -> Result:
    return _answer(problem, "logz", Want("log_z"), options)


def log_z_each(problem: Problem, options: Options) -> Result:
    """The log Z of each of any number of examples; -inf for one that is proved impossible.

    An approximate method takes them one at a time, and the report is that of one in doubt, if any is.
    """
    budget, query, graph = Budget(options, examples=problem.graph.examples), QUERIES["logz"], problem.graph
    planned = planner.plan(problem, query, Want("log_z"), budget)
    if planned.plan.method == "exact":
        return _finished(planned.solve(problem.theta, Want("log_z"), budget), planned, budget)
    values, reports = np.zeros(graph.examples), [Report(planned.plan.method, exact=True)]
    for example in range(graph.examples):
        with budget.alone():
            try:
                found = _solve(problem.of_example(example), query, Want("log_z"), budget)[0]
            except ImpossibleError:
                values[example] = -math.inf
            else:
                values[example] = found.value
                reports.append(found.report)
    return _finished(Result(min(reports[::-1], key=lambda r: (r.converged, r.exact)), values), planned, budget)


def entropy(problem: Problem, options: Options) -> Result:
    """The entropy in nats: log Z less the mean score."""
    budget = Budget(options)
    planned = planner.plan(problem, QUERIES["entropy"], Want("entropy"), budget)
    if "entropy" in planned.methods[0].goals:
        found = planned.solve(problem.theta, Want("entropy"), budget)
        return _finished(replace(found, values=possible(found.values)), planned, budget)
    from fgc.runtime.global_factors.expectation import Expected

    with budget.share(0.5):
        whole = planned.solve(problem.theta, Want("log_z"), budget)
    with budget.using(method="gibbs" if options.method == "ais" else options.method):
        mean, averaged = _solve(problem, QUERIES["expect"], Want("mean", Expected(problem, options.memory)), budget)
    report = mean.report if whole.report.converged else whole.report
    value, stderr = max(whole.value - mean.value, 0.0), math.hypot(whole.stderr or 0.0, mean.stderr or 0.0)
    planned = replace(planned, methods=[*planned.methods, *averaged.methods])
    return _finished(Result(report, np.array([value]), stderr=stderr), planned, budget)


def map(problem: Problem, options: Options) -> Result:
    """The MAP states of any number of examples."""
    return _answer(problem, "map", Want("map"), options)


def marginal_map(problem: Problem, variables: Integers, options: Options) -> Result:
    """The likeliest states of those variables. The value is the log of exp(score) summed over the others."""
    budget, variables = Budget(options), _distinct(variables)
    want = Want("marginal_map", targets=variables)
    planned = planner.plan(problem, QUERIES["marginal_map"], want, budget)
    if planned.plan.method == "exact":
        found = planned.solve(problem.theta, want, budget)
        return _finished(replace(found, values=possible(found.values), states=found.states[variables]), planned, budget)
    from fgc.runtime.search.marginal_map import MarginalMapSearch

    used = list(planned.methods)

    def solve(part: Problem, query: str, want: Want) -> Result:
        found, own = _solve(part, QUERIES[query], want, budget)
        used.extend(own.methods)
        budget.spend(_QUERY_SECONDS + (own.plan.costs.get("exact", 0.0) if own.plan.method == "exact" else 0.0))
        return found

    return _finished(
        MarginalMapSearch(problem, variables, solve, budget).best(), replace(planned, methods=used), budget
    )


def marginal_map_each(problem: Problem, options: Options, *, asked: Flags) -> Result:
    """The marginal MAP states of any number of examples.

    `asked` is bool [variables], and `states` has them all, of which those hold.
    """
    budget, graph = Budget(options, examples=problem.graph.examples), problem.graph
    want = Want("marginal_map", targets=np.flatnonzero(asked))
    planned = planner.plan(problem, QUERIES["marginal_map"], want, budget)
    if planned.plan.method == "exact":
        found = planned.solve(problem.theta, want, budget)
        return _finished(replace(found, values=possible(found.values)), planned, budget)
    states, each = np.zeros(graph.variables, np.int64), []
    for example in range(graph.examples):
        own = np.flatnonzero(graph.example == example)
        each.append(marginal_map(problem.of_example(example), np.flatnonzero(asked[own]), options))
        states[own[asked[own]]] = each[-1].states
    report = min((found.report for found in each), key=lambda report: (report.converged, report.exact))
    return Result(report, np.array([found.value for found in each]), states=states)


def max_marginals(problem: Problem, options: Options) -> Result:
    """For each state of each variable, the best score with it; from mini-buckets, a bound on that."""
    found = _answer(problem, "max_marginals", Want("max_marginals"), options)
    own = found.mu[runs(problem.graph.first, problem.graph.card)]
    possible(own.max(initial=-math.inf if len(own) else 0.0, keepdims=True))
    return found


def top(problem: Problem, count: int, options: Options) -> list[Result]:
    """The best `count` assignments, best first; fewer if fewer are allowed."""
    found = top_each(problem, count, options)
    possible(found.values[0])
    return [Result(found.report, value, states=row) for row, value in zip(found.states, found.values, strict=True)]


def top_each(problem: Problem, count: int, options: Options) -> Result:
    """The best `count` assignments of any number of examples.

    It has `states` [found, variables], and `values` [found, examples], -inf past one's last.
    """
    budget, want = Budget(options, examples=problem.graph.examples), Want("top", count=count)
    planned = planner.plan(problem, QUERIES["top"], want, budget)
    return _finished(planned.solve(problem.theta, want, budget), planned, budget)


def sample(problem: Problem, count: int, options: Options) -> Result:
    reserve_draws(count, problem.graph.variables, options)
    return _answer(problem, "sample", Want("draws", count=count), options)


def reserve_draws(count: int, variables: int, options: Options) -> None:
    if (needed := _DRAWN_BYTES * count * max(variables, 1)) > options.memory:
        raise LimitError(f"{count:,} draws need {amount(needed)}", hint="raise the `memory` option")


def _answer(problem: Problem, query: str, want: Want, options: Options) -> Result:
    budget = Budget(options, examples=problem.graph.examples)
    return _finished(*_solve(problem, QUERIES[query], want, budget), budget)


def _solve(problem: Problem, query: Query, want: Want, budget: Budget) -> tuple[Result, Planned]:
    planned = planner.plan(problem, query, want, budget)
    found = planned.solve(problem.theta, want, budget)
    if want.goal != "mean":
        possible(found.values)
    return found, planned


def _finished(found: Result, planned: Planned, budget: Budget) -> Result:
    """The result, with its report completed.

    The report's own reason goes on from the plan's. It warns if the answer is in doubt.
    """
    options, report = budget.options, found.report
    if unused := _unused(planned, options):
        message = f"{listing(f'`{name}`' for name in unused)} had no effect on this answer, by {planned.plan.method}"
        warnings.warn(message, ModelWarning, caller_level())
    spreading = options.client and dict.fromkeys(row.name for row in METHODS["dask"] if row.place == "dask")
    if spreading and report.method not in spreading:
        message = f"this answer did not use the cluster: its method, {report.method}, runs in one process"
        warnings.warn(f"{message}; {listing(spreading)} spread", ModelWarning, caller_level())
    if not report.converged:
        warnings.warn(f"{report.method} did not converge: {report.doubt}", ConvergenceWarning, caller_level())
    report = changed(
        report,
        reason=planned.plan.reason + report.reason,
        seconds=time.perf_counter() - budget.began,
        timed_out=budget.team.struck and not report.exact,
        device=None if options.device == "cpu" else options.device,
    )
    if report.exact:  # a number is then its own bounds
        return changed(found, report=report, lower=(value := found.value), upper=value)
    return changed(found, report=report)


def has_counts(options: Options) -> bool:
    """Whether they hold one that an exact answer would have to report as having had no effect."""
    unused = options.method == "exact" and (options.blocks == "trees" or any(getattr(options, n) for n in _COUNTS))
    return bool(unused) or options.client is not None


def _unused(planned: Planned, options: Options) -> list[str]:
    """The options that were given and have no effect. An exact answer that the planner chose wants none."""
    if planned.plan.method == "exact" and options.method == "auto":
        return []
    used, draws = set[str]().union(*(row.options for row in planned.methods)), planned.plan.query == "sample"
    if options.sweeps or not (draws or planned.plan.query == "map"):
        used.discard("thin")
    if draws and planned.plan.method == "meanfield":
        used.discard("blocks")
    given = [name for name in _COUNTS if getattr(options, name) is not None]
    return [name for name in given + ["blocks"] * (options.blocks == "trees") if name not in used]


def _tables(problem: Problem, start: Integers, var: AnyIntegers, options: Options) -> Want:
    from fgc.runtime.core.joints import Joints

    return Want("mean", Joints(problem.graph, start, var, options.memory))


def _distinct(variables: Integers) -> Integers:
    variables = np.asarray(variables, np.int64)
    if not len(variables) or len(np.unique(variables)) < len(variables):
        raise OptionError("name at least one variable, and none twice")
    return variables
