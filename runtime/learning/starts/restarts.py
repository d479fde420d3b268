"""Where fits start, and how often. A loss with hidden variables, or that of a curve, has local minima.

A start draws the weights through the model's expressions, and keeps the best of several candidates. If a hidden
variable chooses a density, it is then given labels, and the weights are fitted briefly to those. Once the starts have
ended, the best fit is tried with one change at a time: two states merged and one split, or a threshold moved.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Reals
from fgc.base.errors import ImpossibleError, OptionError
from fgc.base.team import Team
from fgc.compiler.batch import Batch
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.grounding.tables import UndefinedScore
from fgc.compiler.schema import Axis, spelling
from fgc.runtime.data.joining import join
from fgc.runtime.exact.quadrature import completed
from fgc.runtime.learning import examples, sufficient
from fgc.runtime.learning.objective import Function, Parts, Step, Task
from fgc.runtime.learning.shard import Part
from fgc.runtime.learning.starts.expressions import Drawer
from fgc.runtime.learning.starts.subsets import Subsets, chooses_weights, densities

Descend = Callable[[Task, Reals], Iterator[Step]]  # the steps of a task's learner from a start

_STARTS, _STARTS_OF_MANY, _MANY = 10, 3, 1000  # by default; fewer, above that many weights
_MOST_STARTS, _CONFIRMED, _CHEAP = 50, 3, 3 * 10**7  # the last in numbers read, over all iterations so far
_SAMPLE, _EXAMPLES = 2**16, 200  # numbers in the sample, unless that is fewer examples
_CANDIDATES, _CANDIDATES_IF_HIDDEN, _RETRIES = 24, 2, 50
_BRIEF, _SETTLED = 12, 0.1  # of a fit to labels: its iterations, and the gain in its total loss that ends it
_REACH = 8.0  # how far that fit may move a logarithm
_EVEN = 0.1  # the share of even odds in a table that it gives
_THRESHOLDS, _GRID = 20, 25  # entries that are scanned, and the values in each ever finer grid


def count(task: Task, *, exact: bool, comparable: bool) -> int:
    """The number of starts. Unless it is asked for, only a cold start of an exact fit in memory is repeated."""
    options, space = task.options, task.space
    if options.restarts is None:
        unset = [
            name for name in space.unset if sufficient.kinds(task.program)[0].get(name) not in ("scale", "covariance")
        ]
        several = task.hidden or (task.is_curve and task.is_small and bool(unset))
        several = several and exact and not options.batch_size and not space.warm
        return (_STARTS if len(space) <= _MANY else _STARTS_OF_MANY) if several else 1
    if options.restarts > 1 and not comparable:
        message = "`restarts` keeps the start that ends lowest, and sampled gradients give no objective to compare"
        raise OptionError(message, hint='give `validation`, or set `method` to "bp"')
    return options.restarts


def _numbers(part: Part, _: Team) -> float:
    """The states and the data in a part."""
    states = examples.states(part.compiled.program.schema, part.batch).sum()
    return float(states + sum(len(column.values) for column in part.batch.columns.values()))


def _sampled(part: Part, _: Team, *, share: float) -> tuple[Batch, Reals]:
    if share >= 1:
        return part.batch, part.weights
    chosen = np.flatnonzero(np.random.default_rng(part.batch.count).random(part.batch.count) < share)
    return part.batch.take(chosen), part.weights[chosen]


class Starts:
    """`descend` fits labelled subsets; without it there are none. A `loss`, the task's, chooses among candidates."""

    def __init__(self, task: Task, descend: Descend | None) -> None:
        self._task, self._descend = task, descend
        program, space = task.program, task.space
        self._hidden = [name for name in examples.variable_names(program.schema) if name not in task.counts.observed]
        self._closed = program.is_directed and sufficient.kinds(program)[1] and not program.priors
        self._binding = space.bind(space.keys)

    def more(self, made: int, reached: int, steps: int) -> int:
        """How many further starts to make. If few have reached the best, a better is likely, and small fits go on."""
        if self._task.options.restarts is not None or not _STARTS <= made < _MOST_STARTS or reached >= _CONFIRMED:
            return 0
        return _STARTS if steps * self._size <= _CHEAP and not self._task.thresholds.any() else 0

    def start(self, number: int, loss: Function | None, *, dispersed: bool = False) -> Reals:
        """The first keeps the values that weights have or were declared with. A sampler's starts are `dispersed`."""
        task, space = self._task, self._task.space
        bold = bool(number) or dispersed or task.hidden or task.is_curve
        names = [name for name in space.spans if number or name in space.unset]
        if not bold:
            names = [name for name in names if task.program.weights[name].nonlinear and not self._closed]
        if not names:
            return space.start
        random = np.random.default_rng([task.options.seed, number])
        labelled = bool(self._subsets) and any(not task.program.weights[name].simplex for name in names)
        x = (
            self._first
            if labelled and number and self._closed
            else self._drawn(names, random, loss, bold=bold, effort=1 if number or task.hidden else 4)
        )
        if labelled:
            x = self._fitted(x, {each: each.labels(number, random) for each in self._subsets}, space.among(names))
        shaken = space.among(names) & space.on_simplex & bold
        if shaken.any():  # noise tells the states apart
            sticky = number % 2 == 0
            odds = random.gamma(10.0 if sticky or labelled else 1.0, size=len(x)) * (self._diagonals if sticky else 1.0)
            x = np.where(shaken, x * np.sqrt(odds), x)
        return x

    def moves(self, x: Reals, loss: Function, *, several: bool) -> Iterator[Reals]:
        """Starts near a fit. Those that rearrange states are made only if there have been `several` starts."""
        if not (several or self._task.has_kinks):
            return
        task, random = self._task, np.random.default_rng([self._task.options.seed, 1, 0])
        if task.has_kinks and task.is_small and (moved := self._scanned(x, loss, random)) is not x:
            yield moved
        for each in self._subsets if several else ():
            if each.states > 2 and (scores := each.scores(self._stored(x))) is not None:
                for labels in islice(each.moves(scores, random), each.states):
                    yield self._fitted(x, {each: labels}, np.ones(len(x), bool))

    def thin(self, x: Reals) -> str | None:
        """A state whose density has narrowed onto an observation or two, as in "`z` = 1"."""
        task = self._task
        if not (self._hidden and self._share >= 1) or ((x <= task.penalty.lower) | (x >= task.penalty.upper)).any():
            return None
        for each in filter(self._has_own_spread, self._subsets):
            if (scores := each.scores(self._stored(x))) is not None and (state := each.thin(scores)) is not None:
                axis = each.field.type
                assert isinstance(axis, Axis)
                return f"`{each.field.name}` = {spelling(axis.labels_for(task.space.sizes, task.space.domains)[state])}"
        return None

    def unread(self, idle: Flags, loss: Function) -> Flags:
        """bool, like x: those of the idle weights that have no slope at random values either."""
        random = np.random.default_rng(0)
        for x in self._candidates(list(self._task.space.spans), 4, random):
            value, gradient = loss(x)
            idle = idle & (gradient == 0) if math.isfinite(value) else idle
        return idle

    # Draws

    @cached_property
    def _size(self) -> float:
        return sum(self._task.corpus.map(_numbers))

    @cached_property
    def _share(self) -> float:
        return max(_SAMPLE / self._size, _EXAMPLES / self._task.counts.examples)

    @cached_property
    def _sample(self) -> tuple[Inputs, Reals]:
        """(some of the examples, their weights)."""
        task = self._task
        batches, amounts = zip(*task.corpus.map(partial(_sampled, share=self._share)), strict=True)
        batch = batches[0] if len(batches) == 1 else join(task.program.schema, batches)
        return Inputs(batch.with_gaps(task.program.schema), task.space.keys), np.concatenate(amounts)

    @cached_property
    def _completed(self) -> Inputs:
        """The sample, with arbitrary numbers for any hidden reals."""
        inputs = self._sample[0]
        return Inputs(completed(self._task.program, inputs.batch), inputs.keys)

    def _stored(self, x: Reals) -> dict[str, Reals]:
        """Each weight as [1, its stored entries]."""
        weights = self._binding.weights(self._task.space.coordinates.declared(x))
        return {name: each.reshape(1, -1) for name, each in weights.items()}

    @cached_property
    def _drawer(self) -> Drawer:
        space = self._task.space
        free = {name: each.at for name, each in space.places.items()}
        return Drawer(self._task.program, self._completed, self._stored(space.start), free, self._hidden)

    def _candidates(self, names: list[str], count: int, random: np.random.Generator | None) -> Iterator[Reals]:
        task, space = self._task, self._task.space
        if not (names := [name for name in names if not task.program.weights[name].simplex]):
            yield space.start
            return
        drawn, chosen = self._drawer.draw(names, count, random, sharp=task.is_curve).weights, space.among(names)
        for number in range(count):
            w = space.initial.copy()
            for name, free in ((name, space.places[name]) for name in names):
                w[free.values] = drawn[name][number, free.at]
            yield np.where(chosen, space.coordinates.free(space.coordinates.repaired(w)), space.start)

    def _drawn(
        self, names: list[str], random: np.random.Generator, loss: Function | None, *, bold: bool, effort: int
    ) -> Reals:
        """The best of several candidates. If the loss has no value at any, the learner will say why."""
        task = self._task
        count = (
            (_CANDIDATES_IF_HIDDEN if task.hidden else _CANDIDATES * effort) if task.is_curve and task.is_small else 1
        )
        candidates = list(self._candidates(names, count if loss else 1, random if bold else None))
        if loss is None or self._closed or task.program.is_linear:
            return candidates[0]

        def value(x: Reals) -> float:
            with suppress(UndefinedScore, ImpossibleError), np.errstate(all="ignore"):
                found, gradient = loss(x)
                return found + task.penalty(x) if math.isfinite(found + gradient.sum()) else math.inf
            return math.inf

        if min(values := list(map(value, candidates))) < math.inf:
            return candidates[int(np.argmin(values))]
        others = (task.space.start, *self._candidates(names, _RETRIES if task.is_small else 1, random))
        return next((x for x in others if value(x) < math.inf), task.space.start)

    @cached_property
    def _first(self) -> Reals:
        """One draw serves every start where an M-step forgets it."""
        return next(self._candidates(list(self._task.space.spans), 1, np.random.default_rng(self._task.options.seed)))

    @cached_property
    def _diagonals(self) -> Reals:
        """1, but more where an entry of a table has one label on its last axis and on an earlier one."""
        space, favour = self._task.space, np.ones(len(self._task.space))
        for name, weight in self._task.program.weights.items():
            alike = [number for number, axis in enumerate(weight.axes[:-1]) if axis == weight.axes[-1]]
            if weight.simplex and alike:
                labels = np.indices(shape := space.places[name].row)
                diagonal = (labels[alike[-1]] == labels[-1]).ravel()[space.places[name].at]
                favour[space.spans[name]] += 2 * shape[-1] * diagonal
        return favour

    # Subsets

    @cached_property
    def _subsets(self) -> list[Subsets]:
        task, found = self._task, []
        for name in self._hidden if self._descend else ():
            field = task.program.schema.fields[name]
            assert isinstance(field.type, Axis)
            if field.type.sizes <= task.space.sizes.keys() and densities(task.program, name):
                found.append(Subsets(task.program, field, self._completed, self._sample[1]))
        return [each for each in found if each.is_usable]

    def _has_own_spread(self, subsets: Subsets) -> bool:
        """Whether each state has its own weights, beyond one location, in the density of a `real`."""
        program, name = self._task.program, subsets.field.name
        real = [f for f in densities(program, name) if f.conditional and f.conditional.child.type == "real"]
        own = {p.detail for f in real for p in f.body.walk() if p.op == "weight" and chooses_weights(p, name)}
        own = {each for each in own if len(self._task.space.places[each].at)}
        return len(own) > 1 or any(any(program.weights[w].strict) or program.weights[w].covariance for w in own)

    def _fitted(self, x: Reals, labels: dict[Subsets, AnyIntegers], chosen: Flags) -> Reals:
        """x, with the chosen places fitted briefly to the sample under those labels, and kept off their bounds."""
        assert self._descend
        task, coordinates, (inputs, amounts) = self._task, self._task.space.coordinates, self._sample
        columns = {each.field.name: each.column(own) for each, own in labels.items()}
        batch = replace(inputs.batch, columns={**inputs.batch.columns, **columns})
        complete = bool(examples.complete(task.program.schema, batch).all()) and self._completed.batch is inputs.batch
        counts = replace(
            task.counts, total=float(amounts.sum()), observed=task.counts.observed | set(columns), complete=complete
        )
        team, found = Team(1), x
        with suppress(UndefinedScore, ImpossibleError):  # constraints may forbid the labels
            corpus = Parts([Part(task.compiled, batch, amounts)], team)
            for step in self._descend(replace(task, corpus=corpus, counts=counts, team=team), x):
                found = step.x
                if step.is_last or step.iteration >= _BRIEF or step.gain * counts.total < _SETTLED:
                    break
        w = coordinates.declared(found).copy()
        w[coordinates.simplex] += _EVEN / coordinates.row_sums(np.ones(len(coordinates.simplex)))
        found, logs = coordinates.free(coordinates.normalised(w)), coordinates.logarithmic
        found[logs] = found[logs].clip(x[logs] - _REACH, x[logs] + _REACH)
        return np.where(chosen, found, x)

    # Thresholds

    def _scanned(self, x: Reals, loss: Function, random: np.random.Generator) -> Reals:
        """The point x, with each weight at which a score bends or jumps moved to the best of its column's values.

        A weight stays where it is if none of them is better.
        """
        task, space, best = self._task, self._task.space, (loss(x)[0] + self._task.penalty(x), x)
        names = [name for name, weight in task.program.weights.items() if not weight.simplex]
        kinks = self._drawer.draw(names, 1, random, sharp=False).kinks
        each = ((name, at) for name in kinks for at in np.intersect1d(kinks[name][0], space.places[name].at))
        for name, entry in islice(each, _THRESHOLDS):
            place = space.places[name].values[np.searchsorted(space.places[name].at, entry)]
            values = np.unique(kinks[name][1][kinks[name][0] == entry])
            values = values[task.program.weights[name].allows(values)]
            low, high = 0.5, len(values) - 1.5  # ranks, so that a threshold falls between two values
            while high - low > len(values) / self._size:
                tried = []
                for rank in (ranks := np.linspace(low, high, _GRID)):
                    w = space.coordinates.declared(best[1]).copy()
                    w[place] = np.interp(rank, np.arange(len(values)), values)
                    tried.append((loss(moved := space.coordinates.free(w))[0] + task.penalty(moved), moved))
                objectives = np.nan_to_num([objective for objective, _ in tried], nan=np.inf)
                least = np.flatnonzero(objectives == objectives.min())
                at = int(least[len(least) // 2])
                best = tried[at] if tried[at][0] < best[0] - 1e-6 / task.counts.total else best
                low, high = ranks[max(at - 3, 0)], ranks[min(at + 3, _GRID - 1)]
                if np.ptp(objectives) * task.counts.total < 1e-2:
                    break
        return best[1]
