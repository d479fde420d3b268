"""One part of a schedule, run on one theta: the tables in memory, and the passes over them.

Runs of small steps go to a kernel whole. A large step is cut into pieces for the team's threads.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals, Unsigned64
from fgc.base.team import Team
from fgc.compiler.analysis.arc_consistency import Domains
from fgc.compiler.analysis.schedule import (
    HEADER,
    MOST_PARTIALS,
    SECONDS_PER_PRODUCT,
    SMALL_RESULT,
    SPLIT_WORK,
    UNIT_PLACE,
    Schedule,
    Subtree,
)
from fgc.runtime.exact import passes
from fgc.runtime.exact.contraction import LEVEL, LOG_SUM, MAX, SUM, contract, scratch
from fgc.runtime.exact.covariance import Directions, differentiate, tangents
from fgc.runtime.exact.shuffle import WIDTH

_RUN_WORK = 2**27  # products in one call of a kernel, so that Ctrl-C is heard
_WITH_HEADER = np.arange(-HEADER, 1)


class Underflow(Exception):
    """Scaled products would lose a state that may matter later; logarithms lose none."""


def aligned(entries: int) -> Reals:
    """Room in which the entries after a header start a cache line, and a vector may be read from any entry."""
    room = np.empty(entries + 3 * WIDTH)
    return room[-(room.ctypes.data // 8 + HEADER) % WIDTH :]


class Workspace:
    """Building it makes the pass up to the roots; `values` then holds each component's log Z or best score.

    `domains` is by rank. `semirings` gives each step's, and `semiring` is that of the leaves and of the way down.
    With `directions`, both passes carry tangents.
    """

    def __init__(
        self,
        schedule: Schedule,
        part: Subtree,
        domains: Domains,
        theta: Reals,
        semiring: int,
        semirings: Integers,
        team: Team,
        directions: Directions | None = None,
    ) -> None:
        self.schedule, self.part, self.domains, self.team = schedule, part, domains, team
        self.semiring, self.semirings = semiring, semirings
        self.tree, self.places = tree, places = schedule.tree, schedule.places
        self.work, self.room = aligned(int(part.entries)), scratch(schedule.most_states)
        self.bounds = schedule.bounds[part.components.start : part.components.stop + 1]
        self.roots = places.value[schedule.steps[self.bounds[1:] - 1]]
        self._one = 0.0, float(semiring == SUM), 1.0, float(semiring == SUM)  # a header and a single entry
        self.work[UNIT_PLACE - HEADER : UNIT_PLACE + 1] = self._one
        views = (tree, schedule.leaves, domains, part.leaves, places.value)
        passes.load_leaves(*views, theta, self.work, self._address_room(), semiring)
        self.tangents = directions and tangents(part, schedule.most_states, directions.along.shape[1])
        if directions:
            self._rows[UNIT_PLACE] = 0.0
            passes.load_tangents(*views, directions, self.work, self._rows, self._address_room(), semiring)
        self._upward(part.steps)
        with np.errstate(divide="ignore"):
            entries = np.log(self.work[self.roots]) if semiring == SUM else self.work[self.roots]
        self.values: Reals = entries + self.work[self.roots + LEVEL]

    @property
    def _rows(self) -> Reals:
        assert self.tangents
        return self.tangents.rows.reshape(-1, self.tangents.width)

    def means(self) -> Reals:
        """[components, directions]: the tangents of `values`, or 0 where it is -inf."""
        rows, sizes = self._rows[self.roots], self.work[self.roots, None] if self.semiring == SUM else 1.0
        means: Reals = np.divide(rows, sizes, out=np.zeros_like(rows), where=self.values[:, None] > -np.inf)
        return means

    def covariances(self, weights: Reals, excess: Reals | None = None) -> Reals:
        """The tangents of `beliefs`. `excess` is by how much the means of a slice exceed those of the whole."""
        assert self.tangents
        self._rows[self.roots] = 0.0
        beliefs = self.beliefs(weights, len(self.schedule.leaves.base))
        found = self.tangents.covariances.reshape(-1, self.tangents.width)
        return found if excess is None else found + beliefs[: len(found), None] * excess

    def beliefs(self, weights: Reals, wanted: int) -> Reals:
        """The beliefs of the leaves before `wanted`, each times its component's weight. It uses the tables up."""
        tree, places = self.tree, self.places
        weights = np.where(self.values > -np.inf, weights, np.nan).repeat(self.bounds[1:] - self.bounds[:-1])
        beliefs = np.full(self.part.leaf_end + WIDTH, -np.inf if self.semiring == MAX else 0.0)
        self.work[self.roots[:, None] + _WITH_HEADER] = self._one
        for run, large in self._runs_from_the_root():
            steps = self.part.steps[run]
            if not large:
                arguments = (self.work, self.room, self.tangents, steps, weights[run], wanted, beliefs, self.semiring)
                _check(passes.downward(tree, places, *arguments))
            elif not np.isnan(weights[run.start]):
                self._large_step_down(int(steps[0]), float(weights[run.start]), wanted, beliefs)
        return beliefs

    def trace(self, states: Integers32, stream: Unsigned64, semiring: int) -> None:
        """Fills this part's rows of `states[rank, draw]`."""
        steps = self.part.steps
        lists = np.empty((3, states.shape[1]), np.int64)
        terms = np.empty(int((self.tree.work[steps] / self.tree.size[steps]).max()))
        for run, _ in self._runs_from_the_root(64 * states.shape[1]):
            arguments = (self.room.axes, steps[run], states, lists, terms, stream, semiring)
            passes.trace(self.tree, self.places.value, self.work, *arguments)

    def _address_room(self) -> Integers:
        return np.empty(self.part.largest_leaf, np.int64)

    def _runs(self, steps: Integers, overhead: int = 256) -> list[tuple[slice, bool]]:
        """Cuts steps into runs of small ones, and large ones alone."""
        if self.part.products + overhead * len(steps) < SPLIT_WORK:
            return [(slice(0, len(steps)), False)]
        work = self.tree.work[steps]
        large = work >= SPLIT_WORK
        cuts = large | np.roll(large, 1) | (np.diff(np.cumsum(work + overhead) // _RUN_WORK, prepend=-1) > 0)
        return [(slice(*run), large[run[0]]) for run in itertools.pairwise([*np.flatnonzero(cuts), len(steps)])]

    def _runs_from_the_root(self, overhead: int = 256) -> Iterator[tuple[slice, bool]]:
        """Runs of the part's steps, last first, each when the tables that it reads are in place."""
        for low, high in reversed(list(itertools.pairwise(self.part.segments))):
            steps = self.part.steps[low:high]
            if high < len(self.part.steps):
                self._upward(steps[self.places.segment[steps] >= 0])
            for run, large in reversed(self._runs(steps, overhead)):
                yield slice(low + run.start, low + run.stop), large

    def _upward(self, steps: Integers) -> None:
        for run, large in self._runs(steps):
            if large:
                t = int(steps[run.start])
                a, b = self.tree.operands[t].tolist()
                self._contract((t, a, b), self.places.value[[t, a, b]], int(self.semirings[t]), self.tree.work[t])
            else:
                arguments = (self.work, self.room, self.tangents, steps[run], self.semirings)
                _check(passes.upward(self.tree, self.places, *arguments))

    def _large_step_down(self, t: int, weight: float, wanted: int, beliefs: Reals) -> None:
        value, adjoint, _ = self.places
        for a, b in itertools.permutations(self.tree.operands[t].tolist()):
            leaf = self.tree.operands[a, 0] < 0
            if not leaf or a < wanted:
                self._contract(
                    (a, t, b), np.array([adjoint[a], adjoint[t], value[b]]), self.semiring, self.tree.work[t]
                )
            if leaf and a < wanted:
                arguments = (value[a], adjoint[a], int(self.tree.size[a]), weight, beliefs, self.semiring)
                _check(passes.believe(self.work, self.tangents, *arguments))

    def _contract(self, tables: tuple[int, int, int], places: Integers, semiring: int, products: float) -> None:
        """One step, in pieces whose number depends only on its size."""
        (at, at_a, at_b), size = places.tolist(), int(self.tree.size[tables[0]])
        partial = size <= SMALL_RESULT
        pieces = int(max(min(products / SPLIT_WORK * 4, 16), products / _RUN_WORK))
        pieces = min(pieces, MOST_PARTIALS) if partial else pieces
        partials = self.work[self.part.partials :][: pieces * size * partial]
        partials[:] = 0.0 if semiring == SUM else -np.inf

        def piece(number: int) -> tuple[float, float, float]:
            where = (self.part.partials + number * size if partial else at, at_a, at_b)
            room = scratch(self.schedule.most_states)
            return contract(self.tree, self.work, room, tables, where, semiring, (number, pieces, partial))

        levels, peaks, floors = zip(
            *self.team.map(piece, range(pieces), products * SECONDS_PER_PRODUCT / 3), strict=True
        )
        _check(min(floors) > 0)
        peak = max(peaks)
        if partial:
            plus = {SUM: np.add, LOG_SUM: np.logaddexp, MAX: np.maximum}[semiring]
            peak = plus.reduce(partials.reshape(pieces, size), out=self.work[at : at + size]).max()
        self.work[at - HEADER : at] = levels[0], peak, min(floors)
        if self.tangents:
            for number in range(pieces):
                arguments = (tables, (at, at_a, at_b), semiring, (number, pieces, partial))
                differentiate(self.tree, self.work, self.room, self.tangents, *arguments)


def unload(
    schedule: Schedule, part: Subtree, domains: Domains, beliefs: Reals, wanted: int, mu: Reals, semiring: int
) -> None:
    """Adds to mu what `Workspace.beliefs` returned."""
    views = (schedule.tree, schedule.leaves, domains, part.leaves, schedule.places.value)
    passes.unload_beliefs(*views, beliefs, wanted, mu, np.empty(part.largest_leaf, np.int64), semiring)


def unload_covariances(schedule: Schedule, part: Subtree, domains: Domains, found: Reals, products: Directions) -> None:
    """Adds to `products` what `Workspace.covariances` returned."""
    views = (schedule.tree, schedule.leaves, domains, part.leaves, schedule.places.value)
    passes.unload_covariances(*views, found, products, np.empty(part.largest_leaf, np.int64))


def _check(safe: bool) -> None:
    if not safe:
        raise Underflow
