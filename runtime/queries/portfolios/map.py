"""Approximate MAP. Methods take turns until one's state meets a bound, and the best state is kept.

However well a search has settled, its state may be far from the best. So the state is in doubt unless it is proved,
or near a bound, or two searches that owe nothing to each other have found it, or it is the codeword at which belief
propagation settled.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fgc.base.arrays import AnyIntegers, Reals
from fgc.base.errors import LimitError
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Engine, Result, Want, reaches
from fgc.runtime.core.factors import by_example
from fgc.runtime.core.refusals import impossible, none_found
from fgc.runtime.core.scoring import scores
from fgc.runtime.search import local

_NEAR = 0.002  # a gap is small if a change of this share of the variables, each to its next best label, costs as much
_SAME = 0.01  # the share of the variables in which two finds of one state may differ
_UNLIKE = 0.1  # the share of the wide factors in which two states that tie may differ
_SAMPLE = 1000  # variables, whose margins stand for all


class Relay(Engine):
    """Each method starts from the best state so far."""

    def __init__(self, engines: Sequence[Algorithm]) -> None:
        self._engines = engines

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        best: Result | None = None
        finds = list[AnyIntegers]()
        upper, first, last = math.inf, self._engines[0], self._engines[-1]
        for number, engine in enumerate(self._engines):
            try:
                with budget.share(1 / (len(self._engines) - number)):
                    found = engine.solve(theta, replace(want, start=best.states if best else want.start), budget)
            except LimitError:
                if best is None and engine is last:
                    raise
                continue
            upper = min(upper, found.upper)
            finds += list(found.finds)
            if len(found.states) or not engine.problem.graph.variables:
                found = replace(found, values=scores(engine.at(theta), found.states))
                if not reaches(best.value if best else -math.inf, found.value):
                    best = found
            if upper == -math.inf:
                raise impossible()
            if best and (best.settled or reaches(best.value, upper) or budget.team.late()):
                break
        if best is None:
            raise none_found(last.method.name)
        return judged(first, theta, best, upper, finds, budget)


def judged(
    first: Algorithm, theta: Reals, best: Result, upper: float, finds: Sequence[AnyIntegers], budget: Budget
) -> Result:
    """The best state of a plan that began with `first`, with a report of what is proved and what is in doubt."""
    proved, method = reaches(best.value, upper), best.report.method
    gap = 0.0 if proved else upper - best.value if upper < math.inf else None
    reason = best.report.reason if method == first.method.name else f"; but {method} found a better state"
    report = replace(best.report, exact=proved, proved=proved, gap=gap, reason=reason)
    # A method that was asked for by name, and has no means to check its state, says only whether it has settled.
    # Pruning has compared searches over fewer and more labels itself.
    if (budget.options.method == "auto" and first.method.kind != "pruning") or gap is not None or len(finds) > 1:
        report = report.doubting(None if proved or best.settled else _doubt(first.at(theta), best, gap, finds))
    return replace(best, report=report, upper=upper)


def _doubt(problem: Problem, best: Result, gap: float | None, finds: Sequence[AnyIntegers]) -> str | None:
    if (gap is not None and gap <= _NEAR * _stiffness(problem, best.states)) or _found_twice(problem, best, finds):
        return None
    bound = "no bound was reached" if gap is None else f"its score is {gap:.4g} below the bound"
    return f"a better state may exist, since {bound} and no second search found this one; more `time` may help"


def _stiffness(problem: Problem, states: AnyIntegers) -> float:
    """The free variables times their median margin: a unit for gaps that no shift or scale of the scores changes."""
    free = np.flatnonzero(problem.graph.card > 1)
    margins = local.margins(problem.graph, problem.theta, states, free[:: 1 + len(free) // _SAMPLE].copy())
    return len(free) * float(np.median(margins[margins < np.inf])) if (margins < np.inf).any() else 0.0


def _found_twice(problem: Problem, best: Result, finds: Sequence[AnyIntegers]) -> bool:
    """Whether, in each example, two finds have nearly all of the best state's labels, or its score.

    Among the many local optima of factors over three variables or more, scores tie by chance. So a tie counts only if
    most of those factors have the same values too, as they do in the images of a state under a symmetry.
    """
    graph, times = problem.graph, np.zeros(problem.graph.examples, int)
    allowance = _SAME * by_example(graph, graph.card > 1)
    wide = graph.with_factors(np.flatnonzero(np.diff(graph.start) > 2))
    values, example = problem.theta[wide.addresses(best.states)], wide.factor_example
    for states in finds:
        unlike = np.bincount(example, (problem.theta[wide.addresses(states)] != values) - _UNLIKE, graph.examples) > 0
        tied = np.array(list(map(reaches, scores(problem, states), best.values))) & ~unlike
        times += tied | (by_example(graph, states != best.states) <= allowance)
    return bool(times.min() >= 2)
