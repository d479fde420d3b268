"""Labels for a hidden variable that chooses the weights of a density: each state gets a subset of the observations.

The subsets come from k-means++ (Arthur and Vassilvitskii, 2007) on the observations or on their ranks, or at random.
Those of a fitted model may have two states merged and a third split (Ueda and others, 2000).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from fgc.base.arrays import AnyIntegers, AnyReals, Array, Integers, Reals, offsets
from fgc.compiler import ir
from fgc.compiler.batch import Column
from fgc.compiler.grounding.evaluate import Frame
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.grounding.values import Values
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Factor, Program
from fgc.compiler.schema import Axis, Field

_LLOYD, _ROUNDS = 3, 10  # of k-means; of EM on the shares of the states
_FEATURES = 2**24  # cells times features
_BLOCK = 2**16  # scores or points that are worked on at once
_THIN = 2.5  # observations
_RUN = 8  # the mean length of a run of one random label


def chooses_weights(node: Node, name: str) -> bool:
    """Whether that variable's label decides which weights the expression reads."""
    choices = (part for part in node.walk() if part.op in ("weight", "if") and part.weighted)
    return any(state.detail.name == name for part in choices for state in part.args[0].states)


def densities(program: Program, name: str) -> list[Factor]:
    """The factors in which the variable chooses the weights of a `real` or `int` variable, or those of real data."""

    def chooses(factor: Factor) -> bool:  # a density's own branches, as for a count of 0, choose nothing
        parts = factor.conditional.arguments if factor.conditional else (factor.body,)
        return any(chooses_weights(part, name) for part in parts)

    chosen = [f for f in program.factors if not f.hard and chooses(f) and _observations(program, f)]
    return [factor for factor in chosen if factor.conditional and factor.conditional.child.role == "observed"] or chosen


def _observations(program: Program, factor: Factor) -> list[Node]:
    """What a factor reads of the data, outside its reductions. The child of a `~` stands alone."""
    if (conditional := factor.conditional) and conditional.child.role == "observed":
        address = ir.apply("+", Node("start", ir.INT, (), conditional.child.name), conditional.cell)
        return [ir.load(Node("data", ir.REAL, (), conditional.child.name), address)]
    if conditional and conditional.child.role == "var":
        return []
    loads = (part for part in factor.body.walk() if part.op == "load" and part.args[0].op == "data")
    return list(dict.fromkeys(x for x in loads if x.type == ir.REAL and x.is_static and x.indices <= _loops(factor)))


def _present(factor: Factor) -> list[Node]:
    """The guard for the entries of a row that are not missing."""
    if not (factor.conditional and factor.conditional.row):
        return []
    address = ir.apply("+", Node("start", ir.INT, (), factor.conditional.child.name), factor.conditional.cell)
    return [ir.load(Node("scored", ir.BOOL, (), factor.conditional.child.name), address)]


def _loops(factor: Factor) -> frozenset[Node]:
    return frozenset(step.detail for step in factor.steps if step.op == "loop")


class Subsets:
    """Starting labels of one hidden variable in a sample of the examples, whose weights are `amounts`."""

    def __init__(self, program: Program, field: Field, inputs: Inputs, amounts: Reals) -> None:
        assert isinstance(field.type, Axis)
        self._program, self.field, self._inputs = program, field, inputs
        self.states = int(field.type.extent(inputs.sizes, inputs.batch.domains))
        lengths = inputs.batch.cells(field.axes).astype(np.int64)
        self._start, self._amounts = offsets(lengths), _compact(amounts.repeat(lengths))
        self._dimensions = 1  # of the longest row that a density takes whole
        values, sources, width = Values(inputs, {}), [], 0
        for factor in densities(program, field.name):
            if (slot := self._slot(factor)) is None:
                continue
            row = factor.conditional.row if factor.conditional else ()
            frame = values.through(values.instances(factor), [*row, *_present(factor)])
            self._dimensions = max(
                [self._dimensions, *(int(np.max(values.value(k.args[1], frame), initial=1)) for k in row)]
            )
            # Observations that read other entries of a weight, in the same state, are other features.
            reads = (p.args[0] for p in factor.body.walk() if p.op == "weight" and slot in p.states)
            kind = next((a for a in reads if a.indices <= _loops(factor) and a.states == {slot}), ir.ZERO)
            kind = ir.substitute(row[0].detail if row else kind, {slot: ir.ZERO})
            kinds = np.unique(values.value(kind, frame)) if frame.count else np.zeros(0)
            for observation in _observations(program, factor):
                sources.append((frame, slot, observation, kind, kinds, width))
                width += len(kinds)
        self.is_usable = 1 < self.states <= len(self._amounts) and 0 < width * len(self._amounts) <= _FEATURES
        if not self.is_usable:
            return
        sums, counts = np.zeros((len(self._amounts), width)), np.zeros((len(self._amounts), width))
        for frame, slot, observation, kind, kinds, first in sources:
            for some in _frames(frame, _BLOCK):
                at = self._cells(slot, values, some) * width + first + np.searchsorted(kinds, values.value(kind, some))
                np.add.at(sums.reshape(-1), at, some.full(values.value(observation, some)))
                np.add.at(counts.reshape(-1), at, 1.0)
        self._counts = _compact(counts.max(axis=1) * np.maximum(self._amounts, 1))  # of each cell's observations
        means = sums.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
        self._features = _standard(np.where(counts > 0, sums / np.maximum(counts, 1), means))

    def _slot(self, factor: Factor) -> Node | None:
        """The entry of the variable that an instance belongs to."""
        own = [s for s in ir.slots(factor.body) if s.detail.name == self.field.name and s.indices <= _loops(factor)]
        cell = factor.conditional.cell if factor.conditional else None
        return next((slot for slot in own if slot.args[0] == cell), own[0] if own else None)

    def _cells(self, slot: Node, values: Values, frame: Frame) -> Integers:
        return frame.full(self._start[frame.columns["example"]] + values.value(slot.args[0], frame))

    def column(self, labels: AnyIntegers) -> Column:
        return Column(labels.astype(np.int64, copy=False), self._start)

    @cached_property
    def _ranks(self) -> AnyReals:
        """Tied values share a rank."""
        ranks = np.empty(self._features.shape, np.float32)
        for column, feature in zip(ranks.T, self._features.T, strict=True):
            column[:] = _by_blocks(np.sort(feature).searchsorted, feature, np.float32)
        return _standard(ranks)

    def labels(self, number: int, random: np.random.Generator) -> AnyIntegers:
        """The labels for the start of that number. The kinds take turns."""
        match number % 5:
            case 0 | 3:
                return _k_means(self._features, self._amounts, self.states, random, greedy=number % 5 == 0)
            case 1:
                return _k_means(self._ranks, self._amounts, self.states, random, greedy=True)
            case 2:  # shells about a point, for states that differ in their spread
                centre = self._ranks[random.integers(len(self._ranks))] / 3
                distances = _by_blocks(lambda some: ((some - centre) ** 2).sum(axis=1), self._ranks, np.float32)
                cuts = np.quantile(distances, np.cumsum(random.dirichlet(np.full(self.states, 4.0)))[:-1])
                return _by_blocks(cuts.searchsorted, distances, np.min_scalar_type(self.states))
        length = max(min(_RUN, len(self._features) / (4 * self.states)), 1)
        runs = _by_blocks(lambda some: random.random(len(some)) < 1 / length, self._features, np.int32)
        labels = random.permutation(int(np.cumsum(runs, out=runs)[-1]) + 1) % self.states
        return _by_blocks(labels.take, runs, np.min_scalar_type(self.states))

    def scores(self, weights: Mapping[str, Reals]) -> Reals | None:
        """[cells, states]: the sum of the factors that read just that cell. None if a density reads another too."""
        values, found = Values(self._inputs, weights), np.zeros((len(self._amounts), self.states))
        alone = [f for f in self._program.factors if not f.hard and f.body.states == {self._slot(f)}]
        if any(factor not in alone for factor in densities(self._program, self.field.name)):
            return None
        for factor in alone:
            (slot,), label = factor.body.states, ir.index("")
            body = ir.substitute(factor.body, {slot: label})
            for some in _frames(values.through(values.examples(), factor.steps[:1]), _BLOCK // self.states + 1):
                frame = values.through(some, [*factor.steps[1:], ir.loop(label, ir.ZERO, ir.const(self.states))])
                with np.errstate(all="ignore"):
                    at = self._cells(slot, values, frame) * self.states + frame.columns[label]
                    np.add.at(found.reshape(-1), at, frame.full(values.value(body, frame)))
        return np.nan_to_num(found, copy=False, nan=-1e300, neginf=-1e300)

    def thin(self, scores: Reals) -> int | None:
        """A state that accounts for only an observation or two, for each dimension. It uses up the scores."""
        least, shares, peaked = _THIN + 2 * (self._dimensions - 1), np.ones(self.states), np.zeros(self.states, bool)
        blocks = list(zip(_blocks(scores), _blocks(self._counts), strict=True))
        for odds, _ in blocks:
            peaked[odds.argmax(axis=1)] = True  # and not merely empty
            np.exp(odds - odds.max(axis=1, keepdims=True), out=odds)
        for _ in range(_ROUNDS):
            counts = sum((own / (odds @ shares)) @ odds for odds, own in blocks) * shares
            shares = counts + 1e-300
            if counts.min() > 10 * least:
                break
        return next(iter(np.flatnonzero((counts < least) & peaked).tolist()), None)

    def moves(self, scores: Reals, random: np.random.Generator) -> Iterator[Integers]:
        """Labels in which a state that the others can best stand in for is merged into them, and another is split."""
        order, rows = np.argsort(-scores, axis=1), np.arange(len(scores))
        best, second = order[:, 0], order[:, 1]
        losses = np.bincount(
            best, self._amounts * np.minimum(scores[rows, best] - scores[rows, second], 50), self.states
        )
        misfits = np.bincount(best, self._amounts * (scores[rows, best].max() - scores[rows, best]), self.states)
        merged, split = np.argsort(losses, kind="stable"), np.argsort(-misfits, kind="stable")
        pairs = sorted(np.ndindex(self.states, self.states), key=lambda ranks: (ranks[0] + 1) * (ranks[1] + 1))
        for freed, divided in ((merged[i], split[j]) for i, j in pairs if merged[i] != split[j]):
            labels = np.where(best == freed, second, best)
            if len(members := np.flatnonzero(labels == divided)) > 2 * _THIN:
                halves = _k_means(_standard(self._features[members]), self._amounts[members], 2, random, greedy=True)
                labels[members[halves == 1]] = freed
                yield labels


def _blocks(array: Array) -> list[Array]:
    return np.split(array, range(_BLOCK, len(array), _BLOCK))


def _by_blocks(function: Callable[[Array], Array], array: Array, dtype: DTypeLike) -> Array:
    """A number for each row. Several starts are made side by side, so none takes much room."""
    found = np.empty(len(array), dtype)
    for some, own in zip(_blocks(array), _blocks(found), strict=True):
        own[:] = function(some)
    return found


def _frames(frame: Frame, step: int) -> Iterator[Frame]:
    return (frame.take(np.arange(first, min(first + step, frame.count))) for first in range(0, frame.count, step))


def _compact(numbers: Reals) -> Reals:
    """If they are all equal, a view that takes no room."""
    equal = len(numbers) > _BLOCK and numbers.min() == numbers.max()
    return np.broadcast_to(numbers[0], numbers.shape) if equal else numbers


def _standard(features: AnyReals) -> AnyReals:
    """Them, scaled in place."""
    features -= features.mean(axis=0, dtype=np.float64)
    spread = np.sqrt((features**2).mean(axis=0, dtype=np.float64))
    features /= np.where(spread > 0, spread, 1.0)
    return features


def _k_means(points: AnyReals, amounts: Reals, count: int, random: np.random.Generator, *, greedy: bool) -> AnyIntegers:
    """Each point's cluster. A `greedy` seed is the best of several; otherwise seeds are any points, and stay there."""
    every = points
    if len(points) > _BLOCK:  # a sample places the centres as well
        chosen = random.integers(len(points), size=_BLOCK)
        points, amounts = points[chosen], amounts[chosen]

    def distances(centres: AnyReals, of: AnyReals = points) -> Reals:
        centres, of = np.asarray(centres, np.float64), np.asarray(of, np.float64)
        return np.asarray(np.maximum((of**2).sum(axis=1)[:, None] - 2 * of @ centres.T + (centres**2).sum(axis=1), 0))

    seeds, nearest, odds = [], np.full(len(points), np.inf), amounts
    for number in range(count):
        ends = np.cumsum(odds)
        tried = np.searchsorted(ends, random.random(2 + count // 2 if greedy and number else 1) * ends[-1])
        each = np.minimum(distances(points[tried]), nearest[:, None])
        seeds.append(tried[winner := (amounts @ each).argmin()])
        nearest = each[:, winner]
        odds = amounts * (nearest if greedy else nearest > 1e-24) + 1e-300
    centres = points[seeds]
    for _ in range(_LLOYD * greedy):
        members = (distances(centres).argmin(axis=1) == np.arange(count)[:, None]) * amounts
        mass = members.sum(axis=1, keepdims=True)
        centres = np.where(mass > 0, members @ points / np.maximum(mass, 1e-300), centres)
    return _by_blocks(lambda some: distances(centres, some).argmin(axis=1), every, np.min_scalar_type(count))
