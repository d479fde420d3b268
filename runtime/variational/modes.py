"""The modes of a model, as mean field sees them: where chains should start, and what the `modes` method weighs."""

from __future__ import annotations

import itertools
from contextlib import suppress

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers32
from fgc.base.errors import LimitError, OptionError
from fgc.compiler.plan import Method
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Want
from fgc.runtime.core.factors import forbids
from fgc.runtime.variational.engines import MeanFieldInference
from fgc.runtime.variational.fixed_points import (
    NEGLIGIBLE,
    FixedPoint,
    alike,
    decoded_states,
    distinct,
    from_decoded_states,
)
from fgc.runtime.variational.mean_field import independent_draws

MOST_MODES, MOST_STARTS = 40, 4
_LOOSENESS = 0.25  # mean field's bound is taken to be within this share of its entropy of the mode's log Z
_RANDOM_STARTS, _FEWEST_STARTS, _STRAYS = 12, 3, 0.25
_CROSSED = 2  # the next heaviest modes, which are crossed with the heaviest
_CUTS = (1 / 2, 1 / 4, 3 / 4)


def starting_states(method: Method, problem: Problem, budget: Budget) -> Integers32:
    """[rows, variables]: an allowed state in each heavy mode. Under hard constraints, the best decoded state."""
    engine = MeanFieldInference(method, problem, Want("log_z"))
    if not forbids(problem) and engine.cost(budget).seconds <= budget.left:
        with suppress(LimitError, OptionError):
            return np.array([point.states for point in ModeSearch(method, problem, budget).heavy()])
    return decoded_states(problem, budget)[0][:1]


class ModeSearch:
    """Fixed points of mean field from its own start, from decoded states and from the first rows of `starts`.

    It spends what it needs of the budget.
    """

    rugged = False  # whether more starts kept finding more modes

    def __init__(self, method: Method, problem: Problem, budget: Budget, starts: AnyIntegers | None = None) -> None:
        self._graph, self._budget = problem.graph, budget
        self._relaxer = MeanFieldInference(method, problem, Want("log_z")).relaxer(problem, budget)
        self._random = np.random.default_rng(budget.options.seed)
        points = [self._relax(None, 0.25)]
        points += [self._relax(states, 0.25) for states in (() if starts is None else starts[:MOST_STARTS])]
        points += from_decoded_states(problem, self._relax, budget)
        self._points = [point for point, kept in zip(points, distinct(self._graph, points), strict=True) if kept.any()]

    def heavy(self) -> list[FixedPoint]:
        """The fixed points that may hold a share of the mass, heaviest first."""
        return [self._points[number] for number in self._ranked(heavy=True)]

    def complete(self) -> bool:
        """Tries more starts, and says whether they suggest that no heavy mode is left."""
        with self._budget.share(0.6):
            repeats = self._random_starts_repeat()
        return repeats and self._crossings_close() and len(self.heavy()) <= MOST_MODES

    def _random_starts_repeat(self) -> bool:
        """The share of starts that alone found their mode estimates the chance of yet another (Good and Turing)."""
        known, reached, strays = len(self._points), list[int](), 0
        while len(reached) < _RANDOM_STARTS and strays <= _STRAYS * _RANDOM_STARTS and self._has_time():
            reached.append(self._probe(self._random.integers(self._graph.card, dtype=np.int32)))
            strays = sum(number >= known and reached.count(number) == 1 for number in reached)
        self.rugged = strays > max(_STRAYS * len(reached), 1)
        return len(reached) >= _FEWEST_STARTS and strays <= _STRAYS * len(reached)

    def _crossings_close(self) -> bool:
        """Starts from the first variables of one mode and the last of another, since loosely tied parts multiply.

        If that finds a new heavy mode, all pairs of heavy ones must be crossed.
        """
        ranked, known, tried = self._ranked(heavy=False), len(self._points), set[tuple[float, int, int]]()
        pairs, order = (
            [(ranked[0], other) for other in {*ranked[1 : 1 + _CROSSED], 0}],
            np.arange(self._graph.variables),
        )
        while True:
            both_ways = ((cut, *ends) for cut in _CUTS for a, b in pairs if a != b for ends in ((a, b), (b, a)))
            crossing = next((each for each in both_ways if each not in tried), None)
            if crossing is None or not self._has_time() or len(self._ranked(heavy=True)) > MOST_MODES:
                return crossing is None or (len(tried) >= 2 and max(self._ranked(heavy=True)) < known)
            tried.add(crossing)
            first, last = (self._draw(number) for number in crossing[1:])
            reached = self._probe(np.where(order < crossing[0] * len(order), first, last))
            if reached >= known and reached in (heavy := self._ranked(heavy=True)):
                pairs = list(itertools.combinations({*heavy, 0}, 2))

    def _ranked(self, *, heavy: bool) -> list[int]:
        log_z = np.array([point.log_z.sum() for point in self._points])
        entropy = np.array([point.entropy for point in self._points])
        kept = log_z + _LOOSENESS * entropy >= (log_z.max() - NEGLIGIBLE if heavy else -np.inf)
        return [number for number in np.argsort(-log_z, kind="stable").tolist() if kept[number]]

    def _has_time(self) -> bool:
        return self._budget.left > 0 and not self._budget.team.late()

    def _draw(self, number: int) -> Integers32:
        states: Integers32 = independent_draws(self._graph.card, self._points[number].marginals, 1, self._random)[0]
        return states

    def _relax(self, start: AnyIntegers | None, share: float) -> FixedPoint:
        with self._budget.using(blocks="single", iterations=None, tol=None):
            return self._relaxer(start, share)

    def _probe(self, start: Integers32) -> int:
        """The number of the point that it leads to, which may be new."""
        found = self._relax(start, 0.25)
        for number, point in enumerate(self._points):
            if alike(self._graph, point.marginals, found.marginals).all():
                return number
        self._points.append(found)
        return len(self._points) - 1
