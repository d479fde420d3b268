"""The planner: it presolves, costs the methods and has one chosen. Queries, learners and PyTorch all come here."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fgc.base.arrays import Flags, Reals
from fgc.base.errors import LimitError, OptionError, listing
from fgc.compiler.plan import Goal, Method, Plan, choose, duration
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import INSTANCE_SECONDS, Budget
from fgc.runtime.core.engine import Algorithm, Engine, Result, Want
from fgc.runtime.core.methods import BP_SEARCH, METHODS
from fgc.runtime.core.options import Options
from fgc.runtime.core.refusals import no_gpu_form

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
    solve: Callable[[Reals, Want, Budget], Result]


def plan(
    problem: Problem, query: Query, want: Want, budget: Budget, *, full: bool = False, exact: Algorithm | None = None
) -> Planned:
    """Chooses the method for a query.

    It costs only the methods that bear on the choice, unless the plan is to be shown in `full`. `exact` is the exact
    engine, if the caller has costed it already.
    """
    options = budget.options
    decodes = want.goal == "map" and options.method == "auto" and options.device == "cpu" and not (full or exact)
    if decodes and problem.circuit is not None and (planned := _decoding_first(problem, query, want, budget)):
        return planned
    return _costed(problem, query, want, budget, full, exact)


def _decoding_first(problem: Problem, query: Query, want: Want, budget: Budget) -> Planned | None:
    """A plan for the MAP state of a wide code. It is decoded in less time than the other methods take to be costed.

    So they are costed only if belief propagation does not settle.
    """
    from fgc.runtime.queries.portfolios.map import judged
    from fgc.runtime.variational import decoding
    from fgc.runtime.variational.engines import LoopyBP

    decoder, graph = LoopyBP(BP_SEARCH, problem, want), problem.graph
    if not (code := decoder.code) or not decoding.is_too_wide(code, budget.left):
        return None
    cost, free = decoder.cost(budget), int(np.count_nonzero(graph.card > 1))
    reason, seconds = f"exact inference is out of reach, and {cost.favoured}", {"exact": math.inf, "bp": cost.seconds}

    def solve(theta: Reals, want: Want, budget: Budget) -> Result:
        if theta is problem.theta and (found := decoding.decoded(problem, code, budget, reprocess=False)).settled:
            return judged(decoder, theta, found, found.upper, [], budget)
        found = _costed(problem, query, want, budget, False, None).solve(theta, want, budget)
        return replace(found, report=replace(found.report, reason=f"; it did not settle{found.report.reason}"))

    found = Plan(query.name, ("bp",), reason, free, graph.factors, budget.options.time, seconds, None)
    return Planned(found, [BP_SEARCH], solve)


def _costed(problem: Problem, query: Query, want: Want, budget: Budget, full: bool, exact: Algorithm | None) -> Planned:
    whole, options = problem.graph, budget.options
    from fgc.runtime.exact.select import ExactInference
    from fgc.runtime.queries.presolve import Presolved, reductions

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
    names, seconds = tuple(row.name for row in methods), {row.name: cost.seconds for row, cost in costs.items()}
    width, free = costs[rows[0]].width if costs else None, int(np.count_nonzero(whole.card > 1))
    found = Plan(query.name, names, reason, free, whole.factors, options.time, seconds, width)

    def solve(theta: Reals, want: Want, budget: Budget) -> Result:
        engine = exact if methods[0].kind == "exact" else combined(methods, problem, want, exact, easy, chosen=chosen)
        return (Presolved(steps, engine) if steps else engine).solve(theta, want, budget)

    return Planned(found, methods, solve)


def combined(
    rows: Sequence[Method], problem: Problem, want: Want, exact: Algorithm, easy: Flags | None, *, chosen: bool
) -> Engine:
    """The approximate methods of a plan as one engine. The planner has `chosen` them, or was told.

    The exact engine takes the variables that `easy` marks, if there is such a mask.
    """
    from fgc.runtime.queries.portfolios import attempt, checked, components, log_z, race
    from fgc.runtime.queries.portfolios.map import Relay

    hard, normalises = problem if easy is None else problem.restricted(~easy), want.goal in ("log_z", "entropy")
    counters = [row for row in rows[1:] if row.kind == "counter"]
    engines = [algorithm(row, hard, want) for row in rows if row not in counters]
    engine: Engine = engines[0]
    if want.goal == "map":  # each starts from the best state so far
        engine = Relay(engines)
    elif rows[0].kind == "sampler" and not normalises:  # pilot runs choose among them
        engine = race.Race(engines, _best_state)
    elif normalises and engines[1:]:  # an estimate, between bounds
        engine = log_z.Bracket(engines, _best_state)
    if chosen and rows[0].kind == "variational" and want.goal != "map":  # against a short run of Gibbs
        engine = checked.Checked(hard, engine)
    if easy is not None:
        engine = components.ByComponent(easy, exact, engine)
    for row in counters:  # side by side, and the exact one wins if it ends
        engine = attempt.Attempt(algorithm(row, problem, want), engine)
    return engine


def _best_state(problem: Problem, budget: Budget) -> Result:
    planned = plan(problem, Query("map", "a MAP state", "map"), Want("map"), budget)
    return planned.solve(problem.theta, Want("map"), budget)


def engine(problem: Problem, want: Want, options: Options, name: str) -> Algorithm:
    """The engine of one method, by name."""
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
    if problem.circuit and problem.circuit.has_trees:  # no sampler's moves reach every tree
        if options.method not in ("auto", "exact"):
            raise OptionError(f"the method `{options.method}` cannot take a tree", hint='set `method` to "exact"')
        rows = rows[:1]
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
