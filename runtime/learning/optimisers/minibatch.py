"""Training on a corpus that is read again for each pass, a block at a time.

The optimiser is proximal SVRG with AdaGrad's step for each weight. With the mean gradient mu at an anchor a, a
minibatch B stands for the whole by `gradient_B(x) - gradient_B(a) + |B| mu`, whose noise vanishes at the optimum.
A step moves only the weights that its examples read. Each then takes its share of mu and of the penalty for all the
examples since it last moved, so a step's cost does not grow with the number of weights.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from fgc.base.arrays import Reals, binned
from fgc.base.errors import OptionError
from fgc.base.team import Team
from fgc.compiler.batch import Batch
from fgc.compiler.emit.compiled import Compiled
from fgc.runtime.learning import example_weights
from fgc.runtime.learning.example_weights import Given
from fgc.runtime.learning.feature_counts import FeatureCounts
from fgc.runtime.learning.objective import LossOf, PartLoss, Parts, Step, Task, Total, dot
from fgc.runtime.learning.optimisers import line_search
from fgc.runtime.learning.optimisers.line_search import Point
from fgc.runtime.learning.optimisers.preconditioner import Preconditioned
from fgc.runtime.learning.parameter_vector import Space, add_slopes
from fgc.runtime.learning.shard import Part, cut

R = TypeVar("R")

BLOCK = 32  # minibatches that are read, and shuffled, together
PASSES = 100
_RATE, _GROWTH, _WINDOW = 0.5, 1.25, 3
_TOL, _TOL_OF_FEW = 1e-3, 1e-5
_PATIENCE = 25  # passes between two looks for weights that grow without bound


@dataclass(frozen=True, eq=False)
class Stream:
    """A `Corpus` that keeps no example. `read` starts a pass, whose batches all have the same domains."""

    compiled: Compiled
    read: Callable[[], Iterable[Batch]]
    weights: Given
    team: Team

    def blocks(self) -> Iterator[tuple[Batch, Reals]]:
        done, given, some = 0, self.weights, False
        for batch in self.read():
            own = given[done : done + batch.count] if isinstance(given, np.ndarray) else given
            done += batch.count
            if isinstance(given, np.ndarray) and done > len(given):
                continue
            batch, weights = example_weights.split(self.compiled.program.schema, batch, own)
            if weights.any():
                some = True
                yield batch, weights
        if isinstance(given, np.ndarray):
            example_weights.matching(given, done)
        example_weights.require_some(some)

    def _corpora(self) -> Iterator[Parts]:
        return (Parts(cut(self.compiled, *block, self.team), self.team) for block in self.blocks())

    def map(self, function: Callable[[Part, Team], R]) -> list[R]:
        return [result for corpus in self._corpora() for result in corpus.map(function)]

    def sum(self, function: Callable[[Part, Team], Reals]) -> Reals:
        return sum((corpus.sum(function) for corpus in self._corpora()), np.zeros(()))

    def total(self, space: Space, loss: LossOf) -> Total:
        def summed(x: Reals) -> tuple[float, Reals]:
            value, gradient = 0.0, np.zeros(len(x))
            for more, slopes in (corpus.total(space, loss)(x) for corpus in self._corpora()):
                value, gradient = value + more, np.add(gradient, slopes, out=gradient)
            return value, gradient

        def hessian(w: Reals, directions: Reals) -> Reals:
            each = (corpus.total(space, loss).hessian(w, directions) for corpus in self._corpora())
            return sum(each, np.zeros(directions.shape))

        return Total(summed, hessian)

    def feature_counts(self) -> FeatureCounts:
        """The feature counts of the whole stream.

        Those that wait are merged once they outweigh the first, so the work and the room are linear.
        """
        waiting: list[FeatureCounts] = []
        for corpus in self._corpora():
            waiting += corpus.map(Part.feature_counts)
            entries = [1 + sum(len(counts.at) for counts in counted.counts.values()) for counted in waiting]
            if sum(entries) >= 2 * entries[0]:
                waiting = [FeatureCounts.merged(waiting)]
        return FeatureCounts.merged(waiting)

    def minibatches(self, size: int, random: np.random.Generator) -> Iterator[Part]:
        for batch, weights in self.blocks():
            order = random.permutation(np.flatnonzero(weights))
            for numbers in np.array_split(order, -(-len(order) // size)):
                yield Part(self.compiled, batch.take(numbers), weights[numbers])


def svrg(task: Task, stream: Stream, size: int, loss: LossOf, start: Reals) -> Iterator[Step]:
    """An iteration is a pass of steps, and one that sums the true objective.

    A pass that raises it is undone, and the rate halved; any other raises the rate. It has converged when three
    that are kept lower the objective by less than `tol` of it, and the gradient promises no more.
    """
    coordinates = Preconditioned(task, start)
    return coordinates.steps(_passes(task, coordinates, stream, size, loss))


def _passes(task: Task, coordinates: Preconditioned, stream: Stream, size: int, loss: LossOf) -> Iterator[Step]:
    if task.program.priors:
        raise OptionError("`batch_size` cannot fit a model with priors", hint="leave it out, or use `l2` for them")
    space, penalty, team, block = task.space, coordinates.penalty, task.team, coordinates.block
    at, gain_of = line_search.penalised(coordinates.function(task.mean(loss)), penalty), coordinates.gain(task)
    random, tol = np.random.default_rng(task.options.seed), task.options.tol
    tol = (_TOL_OF_FEW if coordinates.moments.whole else _TOL) if tol is None else tol
    unit = task.counts.total / task.counts.examples  # the weight of a typical example
    squares, scratch = np.ones(len(space)), np.zeros(len(space))

    def slopes_at(term: PartLoss, x: Reals) -> Reals:
        """A term's gradient in x, to be added at the term's places."""
        w, places = space.coordinates.declared(x), term.binding.places
        if space.coordinates.is_identity:
            return term(w, team)[1]
        gradient = space.coordinates.pull(x, w, binned(places, term(w, team)[1], len(x)))
        return np.asarray(gradient[places] / np.bincount(places)[places])

    def stepped(point: Point, rate: float, *, anchored: bool) -> Reals:
        z, anchor, moved, clock = point.x.copy(), coordinates.weights(point.x), np.zeros(len(space)), 0.0
        x, drift = anchor.copy(), (point.gradient - penalty.l2 * point.x) * anchored
        for part in stream.minibatches(size, random):
            term, share = PartLoss.of(part, team, space, loss), part.weights.sum() / unit
            slopes, clock = slopes_at(term, x) - (slopes_at(term, anchor) if anchored else 0.0), clock + share
            add_slopes(scratch, term.binding.places, slopes / unit)
            scratch[block] += share * (coordinates.shrinkage(x) - coordinates.shrinkage(anchor) * anchored)
            places = np.concatenate([term.binding.places, block])
            slope, elapsed = coordinates.slopes(scratch, places)[places], clock - moved[places]
            scratch[places], moved[places] = 0.0, clock
            squares[places] += slope**2
            step = rate / np.sqrt(squares[places])
            z[places] = penalty.proximal(z[places] - step * (slope + elapsed * drift[places]), step * elapsed, places)
            coordinates.update(x, z, places)
        unread = np.flatnonzero(moved == 0)  # only the penalty bears on them
        z[unread] = penalty.proximal(z[unread], 1e100, unread)
        return z

    kept, rate = deque([at(coordinates.start)], _WINDOW + 1), _RATE
    for iteration in itertools.count():
        best = kept[-1]
        slope = penalty.slope(best.x, best.gradient)
        step = Step(iteration, best.x, best.value, math.sqrt(dot(slope, slope)), gain=gain_of(slope))
        near, collapsed = step.gain <= tol * best.size, rate < _RATE / 2**10
        ended = collapsed or (near and len(kept) > _WINDOW and kept[0].value - best.value < tol * best.size)
        if ended or iteration % _PATIENCE == _PATIENCE - 1:
            step = replace(step, runaway=line_search.runaway_along(at, best, kept[0].x, penalty))
        if ended and step.runaway is None:
            step = replace(step, converged=near, doubt=None if near else line_search.stalled(step.gain))
        yield step
        # The start is too far from where the first steps go to be their anchor.
        trial = at(stepped(best, rate, anchored=len(kept) > 1 or rate < _RATE / 4))
        if trial.value < best.value:
            kept.append(trial)
            rate *= _GROWTH
        else:
            rate /= 2
