"""The dynamic program of a problem whose only global factors are constraints with a `Structure` each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers32, Reals, binned, offsets, owners
from fgc.base.rng import streams
from fgc.base.team import Team
from fgc.runtime.exact.structures.cells import Cells
from fgc.runtime.exact.structures.structure import Charted, Structure, Work

R = TypeVar("R")

_PIECE = 2e-3  # seconds of work that go to one thread
_BYTES_PER_CELL = 32


class Structured:
    """A `DynamicProgram`. The structures' matrices follow each other in the cells, and their rows are the terms."""

    def __init__(self, cells: Cells, structures: Sequence[Structure], example: Integers32) -> None:
        self._cells, self._structures, self._example = cells, structures, example
        self.listing, self.graph = cells.listing, cells.listing.graph
        self._first_row = offsets(np.array([each.rows for each in structures], np.int64))
        self._first_cell = offsets(np.array([each.rows * each.columns for each in structures], np.int64)).tolist()
        self._lone, self._lone_example = slice(cells.count, -1), self.listing.example[self.listing.lone]
        self._owner: AnyIntegers = np.append(example, self._lone_example)
        self.is_charted = all(isinstance(each, Charted) for each in structures)
        self._pieces: dict[Work, tuple[list[range], float]] = {}

    def cost(self, work: Work) -> tuple[float, float]:
        """(seconds, bytes)."""
        seconds, sizes = zip(*(each.cost(work) for each in self._structures), strict=True)
        return self.listing.seconds + sum(seconds), max(sizes) + _BYTES_PER_CELL * self._cells.size

    def _matrix(self, cells: Reals, k: int) -> Reals:
        return cells[self._first_cell[k] : self._first_cell[k + 1]].reshape(self._structures[k].rows, -1)

    def _each(self, work: Work, solve: Callable[[int, Any, Reals], R], w: Reals, team: Team) -> list[R]:
        """`solve(its number, the structure, its matrix)` of each."""

        def piece(numbers: range) -> list[R]:
            return [solve(k, self._structures[k], self._matrix(w, k)) for k in numbers]

        if work not in self._pieces:
            spent = np.cumsum([0.0, *(each.cost(work)[0] for each in self._structures)])
            cuts = [0, *(np.flatnonzero(np.diff(spent[:-1] // _PIECE)) + 1).tolist(), len(self._structures)]
            self._pieces[work] = list(map(range, cuts, cuts[1:])), float(spent[-1])
        return [found for some in team.map(piece, *self._pieces[work]) for found in some]

    def _by_example(self, of_structures: Sequence[float], of_cells: Reals) -> Reals:
        return binned(self._owner, np.concatenate((of_structures, of_cells[self._lone])), self.graph.examples)

    def _of_cells(self, of_examples: Reals) -> Reals:
        """Each cell's example's number; 0 for the last cell."""
        example: AnyIntegers = np.append(self._example[owners(np.array(self._first_cell))], self._lone_example)
        return np.append(of_examples[example], 0.0)

    def _chosen(self, columns: Sequence[AnyIntegers | None], count: int) -> Integers32:
        """[count, groups]: the cells, from each structure's columns [count, rows]; -1 where it has none."""
        cells = self._cells
        chosen = np.full((count, len(self.listing.sizes)), -1, np.int32)
        chosen[:, self.listing.lone] = np.arange(cells.count, cells.size - 1)
        for k, (each, found) in enumerate(zip(self._structures, columns, strict=True)):
            if found is not None:
                groups = self.listing.of_term[self._first_row[k] : self._first_row[k + 1]]
                chosen[:, groups] = self._first_cell[k] + each.columns * np.arange(each.rows) + found
        return chosen

    def log_z(self, theta: Reals, team: Team) -> Reals:
        w = self._cells.weights(self.listing.scores(theta))
        return self._by_example(self._each("sums", lambda _, each, matrix: each.log_z(matrix, team.stop), w, team), w)

    def gradient(self, theta: Reals, mu: Reals, weights: Reals, team: Team, tables: bool = True) -> Reals:
        cells, listed = self._cells, self.listing.scores(theta)
        w, belief = cells.weights(listed), np.ones(cells.size)

        def solve(k: int, each: Structure, matrix: Reals) -> float:
            log_z, self._matrix(belief, k)[:] = each.marginals(matrix, team.stop) or (-np.inf, 0.0)
            return log_z

        log_z = self._by_example(self._each("sums", solve, w, team), w)
        belief *= self._of_cells(np.where(log_z > -np.inf, weights, 0.0))
        self.listing.spread(belief[cells.cell] * cells.shares(listed, w), mu, tables=tables)
        return log_z

    def covariance(self, theta: Reals, direction: Reals, weights: Reals, team: Team) -> tuple[Reals, Reals]:
        """(each example's mean of the direction, the weighted Hessian of log Z times it)."""
        cells, listed = self._cells, self.listing.scores(theta)
        w, along = cells.weights(listed), self.listing.scores(np.where(theta > -np.inf, direction, 0.0))
        shares, belief, change = cells.shares(listed, w), np.ones(cells.size), np.zeros(cells.size)
        means, product = binned(cells.cell, shares * along, cells.size), np.zeros(len(theta))

        def solve(k: int, each: Structure, matrix: Reals) -> float:
            found = each.covariances(matrix, self._matrix(means, k), team.stop) or (0.0, 0.0, 0.0)
            mean, self._matrix(belief, k)[:], self._matrix(change, k)[:] = found
            return mean

        totals = self._by_example(self._each("sums", solve, w, team), means)
        if len(weights):
            moved = change[cells.cell] + belief[cells.cell] * (along - means[cells.cell])
            self.listing.spread(self._of_cells(weights)[cells.cell] * shares * moved, product)
        return totals, product

    def map(self, theta: Reals, team: Team) -> tuple[Integers32, Reals]:
        cells, listed = self._cells, self.listing.scores(theta)
        w = cells.weights(listed, best=True)
        columns = self._each("best", lambda _, each, matrix: each.best(matrix, team.stop), w, team)
        scores = [
            -np.inf if found is None else self._matrix(w, k)[np.arange(len(found)), found].sum()
            for k, found in enumerate(columns)
        ]
        states = cells.states(self._chosen(columns, 1), listed, np.zeros(1, np.uint64), best=True)[0]
        return states, self._by_example(scores, w)

    def max_marginals(self, theta: Reals, team: Team) -> Reals:
        cells, listed = self._cells, self.listing.scores(theta)
        w, lost = cells.weights(listed, best=True), np.append(np.zeros(cells.size - 1), np.inf)

        def solve(k: int, each: Structure, matrix: Reals) -> float:
            if (found := each.max_marginals(matrix, team.stop)) is None:
                return -np.inf
            self._matrix(lost, k)[:] = (best := float(found.max())) - found
            return best

        through = self._of_cells(self._by_example(self._each("max_marginals", solve, w, team), w)) - lost
        return self.listing.greatest((through - np.where(w > -np.inf, w, 0.0))[cells.cell] + listed, len(theta))

    def sample(self, theta: Reals, count: int, seed: int, team: Team) -> tuple[Integers32, Reals]:
        cells, listed = self._cells, self.listing.scores(theta)
        w, random = cells.weights(listed), streams(seed, len(self._structures) + 1)[:, None]
        found = self._each(
            "sums", lambda k, each, matrix: each.draws(matrix, count, random[k + 1].copy(), team.stop), w, team
        )
        chosen = self._chosen([each and each[1] for each in found], count)
        log_z = self._by_example([each[0] if each else -np.inf for each in found], w)
        return cells.states(chosen, cells.shares(listed, w), random[0], best=False), log_z
