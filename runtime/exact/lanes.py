"""Exact inference on one graph under many examples' evidence, with the examples in the vector lanes."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from fgc.base.arrays import Flags, Integers, Integers32, Reals, binned
from fgc.base.simd import LANES
from fgc.base.team import Team
from fgc.compiler.analysis.tape import MOST_PRODUCTS, Contraction, Tape
from fgc.compiler.graph import Graph
from fgc.runtime.exact import tape_passes
from fgc.runtime.exact.contraction import LOG_SUM, MAX
from fgc.runtime.exact.tape_passes import FLOOR, Inputs

R = TypeVar("R")

# For both passes over a block, on one core.
_SECONDS_PER_PRODUCT, _SECONDS_PER_ENTRY, _SECONDS_PER_GATHER, _SECONDS_PER_STEP = 3e-9, 3e-9, 1.5e-8, 8e-9
_CACHED_BYTES, _OUT_OF_CACHE = 2**22, 2.5  # how much slower a larger workspace is
_SECONDS_TO_WRITE = 6e-8  # a product, once
_PIECE_SECONDS, _PIECE_BLOCKS, _MOST_PIECES = 1e-3, 8, 64  # a piece pays for its own workspace
_MOMENT_ENTRIES, _MOMENT_PIECES = 2**21, 4


class Evidence(NamedTuple):
    """What some examples know of the variables of one graph."""

    variables: Integers  # those that any may know of
    codes: Integers32  # [those variables, examples]: a state, MISSING, or -2 - k
    soft: Reals  # from k on, the log likelihood of each state of that variable; the greatest is 0
    level: Reals | float  # [examples]: what was taken from those logarithms


class _Scores:
    """The leaves' tables for one theta, each less its peak. `level` is the sum of the peaks."""

    def __init__(self, logs: Reals, bounds: Integers, evidence: Evidence, row: Integers, least_soft: float) -> None:
        peaks = np.maximum.reduceat(logs, bounds[:-1])
        peaks[peaks == -np.inf] = 0.0
        logs -= peaks.repeat(np.diff(bounds))
        self._codes, self._logs, self.level = (evidence.codes, row), (logs, evidence.soft), peaks.sum() + evidence.level
        safe = _least(logs) + least_soft > math.log(FLOOR)
        self._linear = (np.exp(logs), np.exp(evidence.soft)) if safe else None

    def run(
        self, kernel: Callable[[Inputs, Integers, int | None], int], examples: slice, logs: int | None = None
    ) -> None:
        """Calls a kernel on the blocks of those examples, and again in logarithms on any that it refuses."""
        blocks = np.arange(examples.start, examples.stop, LANES) // LANES
        if logs is None and self._linear:
            blocks = blocks[: kernel(Inputs(*self._codes, *self._linear), blocks, None)]
        if len(blocks):
            kernel(Inputs(*self._codes, *self._logs), blocks, LOG_SUM if logs is None else logs)


def _least(logs: Reals) -> float:
    return float(logs.min(initial=0.0, where=logs > -np.inf))


class Lanes:
    """`graph` is one example's, without evidence. Building this only plans: `seconds` and `bytes` tell its cost.

    `blank` marks variables whose own scores are always 0 and need no beliefs; `marginals` and `map` allow none. Every
    query returns each example's log Z, which is -inf if it is impossible. It then adds to no sum.
    """

    def __init__(self, graph: Graph, evidence: Evidence, blank: Flags | bool = False) -> None:
        self.graph, self.evidence, self.count = graph, evidence, evidence.codes.shape[1]
        self._row, self._observed = np.full(graph.variables, -1), np.zeros(graph.variables, bool)
        self._row[evidence.variables] = np.arange(len(evidence.codes))
        self._observed[evidence.variables], self._least_soft = evidence.codes.min(axis=1) >= 0, _least(evidence.soft)
        self._blank = np.zeros(graph.variables, bool) | blank
        self._plan = plan = Contraction(graph, self._observed, (self._observed | (self._row < 0)) & blank, self.count)
        workspace = 2 * 8 * LANES * plan.entries
        block = _SECONDS_PER_PRODUCT * plan.products + _SECONDS_PER_ENTRY * plan.entries
        block *= _OUT_OF_CACHE if workspace > _CACHED_BYTES else 1.0
        self._block_seconds = block + _SECONDS_PER_GATHER * plan.gathered_entries + _SECONDS_PER_STEP * plan.steps
        self.width, self.bytes = plan.width, workspace + 8 * plan.products + 40.0 * plan.bounds[-1]
        self.seconds = self._block_seconds * -(-self.count // LANES) + _SECONDS_TO_WRITE * (
            plan.products + plan.bounds[-1] if plan.products <= MOST_PRODUCTS else math.inf
        )

    @cached_property
    def _tape(self) -> Tape:
        return self._plan.tape()

    @cached_property
    def _reads(self) -> tuple[Integers, Reals]:
        return self._plan.reads()

    def log_z(self, theta: Reals, team: Team) -> Reals:
        return self._solve(theta, None, team)[0]

    def gradient(self, theta: Reals, mu: Reals, shares: Reals, team: Team) -> Reals:
        """Adds each example's beliefs, times its share, to mu."""
        log_z, sums = self._solve(theta, np.ascontiguousarray(shares, np.float64), team)
        mu += self._to_theta(sums, len(mu))
        return log_z

    def marginals(self, theta: Reals, team: Team) -> tuple[Reals, Reals]:
        """([examples, the variables' own entries of theta]: the probability of each state; log Z)."""
        graph, tape, seen = self.graph, self._tape, np.flatnonzero(self._observed)
        found = np.zeros((self.count, int((graph.first + graph.card).max())))
        hidden = self._reads[0][tape.masked - 1 : tape.gathered - 1]

        def take(examples: slice, beliefs: Reals) -> None:
            found[examples, hidden] = beliefs
            states = self.evidence.codes[self._row[seen], examples].T
            np.put_along_axis(found[examples], graph.first[seen] + states, 1.0, axis=1)

        log_z = self._solve(theta, np.ones(self.count), team, take)[0]
        found[log_z == -np.inf] = 0.0
        return found, log_z

    def map(self, theta: Reals, team: Team) -> tuple[Integers, Reals]:
        """([examples, variables]: the best states; their scores)."""
        states, (hidden, card) = np.empty((self.count, self.graph.variables), np.int64), self._tape.masks.T
        first = np.cumsum(card) - card
        state = np.arange(card.sum()) - first.repeat(card)

        def take(examples: slice, chosen: Reals) -> None:
            states[examples, self.evidence.variables] = self.evidence.codes[:, examples].T
            states[examples, hidden] = np.add.reduceat(chosen * state, first, axis=1)

        return states, self._solve(theta, np.ones(self.count), team, take, MAX)[0]

    def covariance(self, theta: Reals, directions: Reals, shares: Reals, team: Team) -> Reals:
        """The Hessian of `sum(shares * log Z)` in theta, times each row of `directions`."""
        from fgc.runtime.exact.tape_covariance import covary, moments

        tape, scores, (address, scale) = self._tape, self._scores(theta), self._reads
        shares, rows = np.ascontiguousarray(shares, np.float64), len(address) + 1
        width = max(_MOMENT_ENTRIES // (rows + tape.slots - tape.made) // LANES, 1) * LANES

        def solve(along: Reals, examples: slice) -> Reals:
            space, work = tape_passes.workspace(tape), moments(tape, along, self._blank)
            scores.run(lambda i, b, logs: covary(tape, i, space, b, logs, shares, work, team.stop), examples)
            found: Reals = work.covariance.reshape(-1, work.width)[:rows, : along.shape[1]].T
            return found

        def of_some(some: Reals) -> list[Reals]:
            along = np.pad(some[:, address] * scale, ((0, 0), (1, 0))).T
            sums = self._each(lambda examples: solve(along, examples), team, LANES * len(some), _MOMENT_PIECES)
            return [self._to_theta(row, len(theta)) for row in sum(sums[1:], sums[0])]

        products = [row for k in range(0, len(directions), width) for row in of_some(directions[k : k + width])]
        return np.reshape(products, directions.shape)

    def _solve(
        self,
        theta: Reals,
        shares: Reals | None,
        team: Team,
        take: Callable[[slice, Reals], None] | None = None,
        logs: int | None = None,
    ) -> tuple[Reals, Reals]:
        """(log Z, the scores' beliefs). `take` is given the beliefs of the masked slots, a piece at a time."""
        tape, scores, log_z = self._tape, self._scores(theta), np.empty(self.count)
        own = threading.local()

        def solve(examples: slice) -> Reals:
            space = own.space = getattr(own, "space", None) or tape_passes.workspace(tape)
            sums, count = np.zeros(self._plan.bounds[-1]), len(log_z[examples])
            blocks, masked = -(-count // LANES), tape.gathered - tape.masked
            beliefs = np.empty((blocks, masked, LANES)) if take else None
            results = log_z, shares, sums, beliefs, examples.start // LANES
            scores.run(
                lambda i, b, logs: tape_passes.solve(tape, i, space, b, logs, *results, team.stop), examples, logs
            )
            if take and beliefs is not None:
                take(examples, beliefs.mT.reshape(blocks * LANES, masked)[:count])
            return sums

        sums = self._each(solve, team)
        return log_z + scores.level, sum(sums[1:], sums[0])

    def _each(self, solve: Callable[[slice], R], team: Team, passes: int = 1, most: int = _MOST_PIECES) -> list[R]:
        """The result for each piece of the examples. The pieces do not depend on the threads."""
        blocks, seconds = -(-self.count // LANES), passes * self._block_seconds
        size = LANES * max(_PIECE_BLOCKS, int(_PIECE_SECONDS / seconds), -(-blocks // most))
        return team.map(
            solve, (slice(k, min(k + size, self.count)) for k in range(0, self.count, size)), blocks * seconds
        )

    def _scores(self, theta: Reals) -> _Scores:
        address, scale = self._reads
        logs = np.append(0.0, scale * theta[address])
        return _Scores(logs, self._plan.bounds, self.evidence, self._row, self._least_soft)

    def _to_theta(self, sums: Reals, size: int) -> Reals:
        address, scale = self._reads
        return binned(address, scale * sums[1:], size)
