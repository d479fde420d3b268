"""The planner: it presolves, costs the methods and has one chosen. Queries, learners and PyTorch all come here."""

from __future__ import annotations

import importlib
import linecache
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import LimitError, OptionError, listing
from fgc.compiler.emit.query import emit_query
from fgc.compiler.plan import Goal, Method, Plan, choose, duration
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import INSTANCE_SECONDS, Budget
from fgc.runtime.core.engine import Algorithm, Result, Want
from fgc.runtime.core.methods import METHODS
from fgc.runtime.core.options import Options
from fgc.runtime.core.refusals import no_gpu_form
from fgc.runtime.exact.select import ExactInference
from fgc.runtime.queries.presolve import reductions

_SEPARABLE = ("marginals", "log_z", "draws", "map")  # the goals that components can answer apart
_SEARCH_SHARE = 0.1  # of the time: about what the search for an exact plan has taken when it fails


@dataclass(frozen=True)
class Query:
    """What a query is called, and its goal. A method that lacks that goal may answer it through `otherwise`."""

    name: str
    noun: str  # for messages
    goal: Goal
    otherwise: Goal | None = None


@dataclass(frozen=True, eq=False)
class Planned:
    plan: Plan
    methods: Sequence[Method]
    solve: Callable[[Array, Want, Budget], Result]  # the plan's emitted function


def plan(
    problem: Problem, query: Query, want: Want, budget: Budget, *, full: bool = False, exact: Algorithm | None = None
) -> Planned:
    """It costs only the methods that bear on the choice, unless the plan is to be shown in `full`.

    `exact` is the exact engine, if the caller has costed it already.
    """
    whole, options = problem.graph, budget.options
    presolves = not exact and options.method in ("auto", "exact", "ganak") and options.device == "cpu"
    steps = reductions(problem, want) if presolves else []
    problem = steps[-1].problem if steps else problem
    rows = _rows(query, options, problem)
    exact = exact or algorithm(rows[0], problem, want)
    assert isinstance(exact, ExactInference)
    costs = {rows[0]: exact.cost(budget)} if full or options.method in ("auto", "exact") else {}
    if full or (options.method == "auto" and costs[rows[0]].seconds > budget.left):
        unasked = [row for row in rows[1:] if row.unasked & {query.goal, query.otherwise}]
        costs |= {row: algorithm(row, problem, want).cost(budget) for row in unasked}
    methods, reason = choose(rows, costs, options.method, budget.left, query.goal, query.otherwise)
    if not methods:
        message = f"only exact inference gives {query.noun}, and it needs about {duration(exact.affordable(budget))}"
        raise LimitError(message, hint='raise the `time` option, or set `method` to "exact"')
    easy, chosen = None, options.method == "auto"
    if chosen and methods[0].kind != "exact":
        budget.spend(max(_SEARCH_SHARE * budget.left, INSTANCE_SECONDS * len(problem.graph.var)))
        if want.goal in _SEPARABLE and (easy := exact.cheap_components(budget)) is not None:
            reason += f"; {np.count_nonzero(easy & (problem.graph.card > 1)):,} variables in small components are exact"
    if steps:
        reason += f", once presolve has taken out {sum(step.count for step in steps):,} variables"
    code = emit_query(query.name, want.goal, methods, chosen=chosen, split=easy is not None, presolved=bool(steps))
    names, seconds = tuple(row.name for row in methods), {row.name: cost.seconds for row, cost in costs.items()}
    width, free = costs[rows[0]].width if costs else None, int(np.count_nonzero(whole.card > 1))
    given = {"problem": problem, "rows": methods, "exact": exact, "easy": easy, "reductions": steps}
    found = Plan(query.name, names, reason, free, whole.factors, options.time, seconds, width, code)
    return Planned(found, methods, partial(_function(query.name, code), **given))


@lru_cache(maxsize=256)
def _function(name: str, code: str) -> Callable[..., Result]:
    file, names = f"<the plan {abs(hash(code)):x}>", dict[str, Callable[..., Result]]()
    linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)  # for tracebacks
    exec(compile(code, file, "exec"), names)
    return names[name]


def engine(problem: Problem, want: Want, options: Options, name: str) -> Algorithm:
    """That of one method, by name."""
    rows = _rows(Query(want.goal, f"the {want.goal}", want.goal), replace(options, method=name), problem)
    return algorithm(next(row for row in rows if row.name == name), problem, want)


def algorithm(method: Method, problem: Problem, want: Want) -> Algorithm:
    module, _, name = method.engine.partition(":")
    kind: type[Algorithm] = getattr(importlib.import_module(f"fgc.runtime.{module}"), name)
    return kind(method, problem, want)


def _rows(query: Query, options: Options, problem: Problem) -> list[Method]:
    """Exact inference, and then the methods that can answer the query where the options say that it runs."""

    def answering(place: str) -> list[Method]:
        return [row for row in METHODS[place] if query.goal in row.goals or query.otherwise in row.goals]

    rows = answering("cpu" if options.client is None else "dask")
    if options.method != "auto" and options.method not in (names := dict.fromkeys(row.name for row in rows)):
        hint = f"the methods that can are {listing(names, 12)}"
        raise OptionError(f"the method `{options.method}` cannot give {query.noun}", hint=hint)
    if options.device == "cpu":
        return rows
    from fgc.runtime import cuda

    rows = answering("cuda")
    if not rows or problem.circuit is not None or options.blocks == "trees":
        raise no_gpu_form(query.noun if not rows else "a global factor" if problem.circuit else '`blocks="trees"`')
    if options.method not in ("auto", *(names := dict.fromkeys(row.name for row in rows))):
        raise no_gpu_form(f"for {query.noun}, the method `{options.method}`", f"use {listing(names)}, or ")
    cuda.require_gpu()
    return rows if rows[0].kind == "exact" else [METHODS["cuda"][0], *rows]
