"""Block-coordinate Frank-Wolfe (Lacoste-Julien, Jaggi, Schmidt and Pletscher), for a hinge loss and an L2 penalty.

The loss of a block of examples is a maximum of planes `offset + slope @ x`. The dual mixes each block's planes:

    dual(alpha) = sum of alpha * offset + min over x of (penalty(x) + x @ sum of alpha * slope)

and that minimum gives the weights, which always keep their bounds. A step moves mass from a block's lowest plane to
its highest (a pairwise step; Osokin and others). Decoding finds a new plane; between decodings, steps among the planes
that are known cost far less. No dual value is above the least objective, so the gap bounds what is left to gain.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Integers, Reals, Unsigned32, offsets
from fgc.base.jit import inline, kernel
from fgc.base.team import Team
from fgc.runtime.core.refusals import reserve
from fgc.runtime.learning.objective import Function, LossOf, PartLoss, Step, Task, dot
from fgc.runtime.learning.shard import Part

PASSES = 500
_BLOCKS = 128  # at most; smaller ones take fewer passes, but each has a cost of its own
_REVISITS = 10  # passes over the known planes, for each that decodes
_TOL = 0.01  # of the objective
_RECENCY = 3  # pass t counts t**3 in the average


class _Dual(NamedTuple):
    """`x` is the minimiser for `pull`, which is minus the sum of alpha * slope."""

    x: Reals
    pull: Reals
    l2: Reals
    l1: Reals
    lower: Reals
    upper: Reals
    scratch: Reals  # zeros


class _Planes(NamedTuple):
    """Plane p has the slope `values` at `places`, within start[p]..start[p + 1] - 1. No place is there twice."""

    alpha: Reals
    offset: Reals
    start: Integers
    places: Unsigned32
    values: Reals


class _Block:
    def __init__(self, term: PartLoss, total: float) -> None:
        self._term, self._total = term, total
        self._places, self._number = np.unique(term.binding.places, return_inverse=True)
        self.planes = _Planes(np.ones(1), np.zeros(1), np.zeros(2, np.int64), self._places[:0], np.zeros(0))  # no loss

    def decode(self, x: Reals, team: Team) -> None:
        """Adds the highest plane at x, and forgets those without mass."""
        value, slopes = self._term(x, team)
        slopes = np.bincount(self._number, slopes, len(self._places)) / self._total
        held, old = np.flatnonzero(slopes), self.planes
        places, values, kept, lengths = self._places[held], slopes[held], old.alpha > 0, np.diff(old.start)
        entries = kept.repeat(lengths)
        self.planes = _Planes(
            np.append(old.alpha[kept], 0.0),
            np.append(old.offset[kept], value / self._total - dot(values, x[places])),
            offsets(np.append(lengths[kept], len(held))),
            np.concatenate([old.places[entries], places]),
            np.concatenate([old.values[entries], values]),
        )


def frank_wolfe(task: Task, parts: Sequence[Part], loss: LossOf, mean: Function) -> Iterator[Step]:
    """An iteration decodes every example twice: block by block, and then for the objective of the averaged weights.

    A step's `gradient_norm` is the duality gap. It has converged when that is below `tol`, or 1% of the objective.
    """
    penalty, options, random = task.penalty, task.options, np.random.default_rng(task.options.seed)
    blocks, size = _blocks(task, parts, loss), len(task.space)
    x = np.zeros(size).clip(penalty.lower, penalty.upper)
    dual = _Dual(x, np.zeros(size), penalty.l2, penalty.l1, penalty.lower, penalty.upper, np.zeros(size))
    average = best = x.copy()
    least = math.inf
    for iteration in itertools.count():
        if (objective := mean(average)[0] + penalty(average)) < least:
            best, least = average, objective
        bound = sum(dot(block.planes.alpha, block.planes.offset) for block in blocks) + penalty(x) - dot(x, dual.pull)
        gap = max(least - bound, 0.0)
        yield Step(iteration, best, least, gap, gap <= (_TOL * least if options.tol is None else options.tol))
        for number in random.permutation(len(blocks)):
            blocks[number].decode(x, task.team)
            _step(blocks[number].planes, dual)
        reserve("the structured SVM", sum(12.0 * len(block.planes.values) for block in blocks), options.memory)
        for _ in range(_REVISITS):
            for number in random.permutation(len(blocks)):
                _step(blocks[number].planes, dual)
        average = average + (x - average) * ((_RECENCY + 1) / (iteration + 1 + _RECENCY))


def _blocks(task: Task, parts: Sequence[Part], loss: LossOf) -> list[_Block]:
    """Each has an index of its weights, and some planes, which together must leave most of the memory."""
    room = task.options.memory // (200 * max(len(task.space), 1))
    size, blocks = -(-task.counts.examples // min(max(room, 1), _BLOCKS)), []
    for part in parts:
        for numbers in np.array_split(np.arange(part.batch.count), -(-part.batch.count // size)):
            block = Part(part.compiled, part.batch.take(numbers), part.weights[numbers])
            blocks.append(_Block(PartLoss.of(block, task.team, task.space, loss), task.counts.total))
    return blocks


@inline
def _spread(planes: _Planes, p: int, sign: float, scratch: Reals) -> None:
    for k in range(planes.start[p], planes.start[p + 1]):
        scratch[planes.places[k]] += sign * planes.values[k]


@kernel
def _step(planes: _Planes, dual: _Dual) -> None:
    """The best step if no bound or L1 penalty holds a weight still; else a shorter one, which is safe."""
    high, low, highest, lowest, change = 0, 0, -np.inf, np.inf, dual.scratch
    for p in range(len(planes.alpha)):
        height = planes.offset[p]
        for k in range(planes.start[p], planes.start[p + 1]):
            height += planes.values[k] * dual.x[planes.places[k]]
        if height > highest:
            high, highest = p, height
        if height < lowest and planes.alpha[p] > 0:
            low, lowest = p, height
    if not highest > lowest:
        return
    _spread(planes, high, 1.0, change)
    _spread(planes, low, -1.0, change)
    curvature = 0.0
    for p, sign in ((high, 1.0), (low, -1.0)):
        for k in range(planes.start[p], planes.start[p + 1]):
            curvature += sign * planes.values[k] * change[planes.places[k]] / dual.l2[planes.places[k]]
    mass = min((highest - lowest) / max(curvature, 1e-300), planes.alpha[low])
    planes.alpha[high] += mass
    planes.alpha[low] -= mass
    for p in (high, low):
        for k in range(planes.start[p], planes.start[p + 1]):
            j = planes.places[k]
            pull = dual.pull[j] = dual.pull[j] - mass * change[j]
            shrunk = max(pull - dual.l1[j], 0.0) + min(pull + dual.l1[j], 0.0)
            dual.x[j], change[j] = min(max(shrunk / dual.l2[j], dual.lower[j]), dual.upper[j]), 0.0
