"""The order of updates in one iteration, and the loop of iterations.

Items (variables or factors) are updated in place, one after another. They are cut into pieces by their cost alone, and
the pieces of one stage share nothing, so an iteration gives the same numbers on any number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals
from fgc.base.jit import kernel
from fgc.base.team import Team, progress
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.report import Report

TOLERANCE = 1e-4  # on a probability; a run that is given `tol=0` still counts as converged below it
USEFUL_ITERATIONS, _MOST_ITERATIONS = 30, 1000
_PIECE_SECONDS = 1e-3
_STAGES = 63  # as many as a word has bits for; a piece that fits none of them is a stage by itself


@dataclass(frozen=True)
class Progress:
    iterations: int
    converged: bool
    change: float  # the most that a probability moved in the last iteration


class UpdateOrder:
    """Item i takes about `seconds[i]` and touches `shared[start[i]:start[i + 1]]`; a piece is a range of `order`."""

    def __init__(self, order: Integers32, seconds: Reals, start: Integers, shared: Integers32) -> None:
        elapsed = np.concatenate([[0.0], np.cumsum(seconds[order])])
        marks = np.searchsorted(elapsed, np.arange(0, elapsed[-1], _PIECE_SECONDS))
        bounds = np.union1d(marks, [0, len(order)])
        stage, costs = np.zeros(len(bounds) - 1, np.int64), np.diff(elapsed[bounds])
        if len(stage) > 1:
            _first_fit(bounds, order, start, shared, np.zeros(shared.max(initial=0) + 1, np.int64), stage)
        self._pieces: list[tuple[int, int]] = list(pairwise(bounds.tolist()))
        members = (np.flatnonzero(stage == number) for number in np.unique(stage))
        self._stages = [([self._pieces[p] for p in chosen], float(costs[chosen].sum())) for chosen in members]

    def sweep(self, team: Team, update: Callable[[int, int], float], *, backwards: bool = False) -> float:
        """Calls `update(low, high)` on each piece, stage by stage, and returns the largest result."""
        largest = 0.0
        for pieces, seconds in self._stages[:: -1 if backwards else 1]:
            largest = max(largest, *team.map(lambda piece: update(*piece), pieces, seconds / 4))
        return largest

    def each(self, read: Callable[[int, int], object]) -> None:
        """Calls `read(low, high)` on each piece in turn, which lets Ctrl-C in between them."""
        for piece in self._pieces:
            read(*piece)


@kernel
def _first_fit(
    bounds: Integers, order: Integers32, start: Integers, shared: Integers32, used: Integers, stage: Integers
) -> None:
    """Gives each piece the first stage in which nothing that it touches is used."""
    for piece in range(len(stage)):
        taken, free = 0, 0
        for item in order[bounds[piece] : bounds[piece + 1]]:
            for e in range(start[item], start[item + 1]):
                taken |= used[shared[e]]
        while free < _STAGES and taken >> free & 1:
            free += 1
        stage[piece] = free if free < _STAGES else _STAGES + piece
        for item in order[bounds[piece] : bounds[piece + 1]]:
            for e in range(start[item], start[item + 1]):
                used[shared[e]] |= 1 << free


def iterate(step: Callable[[], float], iterations: int, tol: float, team: Team) -> Progress:
    """Repeats a step until the change that it returns is below `tol`, or the clock strikes. It runs at least once."""
    done, change = 0, math.inf
    with progress("iterating", iterations) as advance:
        while done < iterations and not change < tol and not (done and team.late()):
            change = step()
            done += 1
            advance(1)
    return Progress(done, change < (tol or TOLERANCE), change)


def within_budget(
    method: str, run: Callable[[int, float], Progress], seconds: float, budget: Budget, tol: float = TOLERANCE
) -> Report:
    """Calls `run(iterations, tol)` with as many iterations of those seconds as the budget allows, and reports on it."""
    options = budget.options
    iterations = options.iterations or min(max(int(budget.left / seconds), 2), _MOST_ITERATIONS)
    done = run(iterations, tol if options.tol is None else options.tol)
    budget.spend(done.iterations * seconds)
    doubt = f"a probability still moved by {done.change:.2g} in iteration {done.iterations}"
    return Report(method, False, iterations=done.iterations).doubting(None if done.converged else doubt)
