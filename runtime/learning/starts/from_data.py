"""Starts for the weights of `~` factors: M-steps from made-up beliefs about a sample of the examples.

Even beliefs give the *pooled* fit, in which all hidden states are alike. To tell them apart, the means are put at
single observations and the tables are shaken. Every second start also clusters, by k-means++ (Arthur and Vassilvitskii)
with the log density for a distance, and favours the diagonal of a table whose parent has the child's labels.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from fgc.base.arrays import Array
from fgc.base.team import Team
from fgc.compiler.batch import Batch
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.emit.recipe import Recipe
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.tables import UndefinedScore
from fgc.runtime.learning import sufficient
from fgc.runtime.learning.feature_counts import reach
from fgc.runtime.learning.objective import Parts, Step, Task
from fgc.runtime.learning.parameter_vector import Binding, add_slopes
from fgc.runtime.learning.shard import Part
from fgc.runtime.learning.sufficient import Statistics, Sums

_ENTRIES, _EXAMPLES = 2**17, 200  # of theta in the sample, unless that is fewer examples
_POOLED = 0.05  # the share of the pooled fit in a mean or a table, which keeps it off its bounds
_LLOYD, _EVEN = 3, 0.01  # rounds of k-means; the share of even beliefs in its clusters
_COLLAPSED, _SHRUNK = 1e-12, 1e-4  # a scale, over the size of its data; and over their spread, if the optimiser stalls


def _sampled(part: Part, _: Team, *, share: float) -> tuple[Batch, Array]:
    chosen = np.flatnonzero(np.random.default_rng(part.batch.count).random(part.batch.count) < share)
    return part.batch.take(chosen), part.weights[chosen]


def entries(part: Part, _: Team) -> int:
    """Of its theta."""
    return part.completed.ground.size


class DataStarts:
    def __init__(self, task: Task) -> None:
        self._task, self._statistics, self._team = task, Statistics(task.program, task.space), Team(1)
        self.places = self._statistics.mean | self._statistics.scale | self._statistics.share  # that it can start

    def start(self, x: Array, chosen: Array, number: int) -> Array:
        """x, with new values at the chosen ones of `places`."""
        task, statistics = self._task, self._statistics
        if not chosen.any():
            return x
        random, w = np.random.default_rng([task.options.seed, number, 1]), statistics.declared(x)
        try:
            w = np.where(chosen, self._pooled, w)
            if task.hidden or number:
                w = self._apart(w, chosen, random, informed=number % 2 == 0)
        except UndefinedScore:  # the learner says where
            return x
        return np.where(chosen, statistics.free(w), x)

    def collapse(self, step: Step) -> str | None:
        """Why the step is no solution, if a scale has shrunk to nothing."""
        statistics = self._statistics
        if not statistics.scale.any():
            return None
        floor = np.maximum(
            _COLLAPSED * self._size, _SHRUNK * self._pooled * bool(step.doubt or step.runaway is not None)
        )
        for place in np.flatnonzero(statistics.scale & (statistics.declared(step.x) <= floor))[:1]:
            (entry,) = self._task.space.entries(self._task.program, place[None])
            return (
                f"`{entry.title}` shrinks to 0 about a single value, where the likelihood has no maximum; "
                "give it a lower bound with `>=`, or use fewer states"
            )
        return None

    @cached_property
    def _compiled(self) -> Compiled:
        corpus = self._task.corpus
        return corpus.parts[0].compiled if isinstance(corpus, Parts) else Compiled(self._task.program)

    @cached_property
    def _parts(self) -> Sequence[Part]:
        corpus = self._task.corpus
        share = max(_ENTRIES / max(sum(corpus.map(entries)), 1), _EXAMPLES / self._task.census.examples)
        if share >= 0.5 and isinstance(corpus, Parts):
            return [part.completed for part in corpus.parts]
        return [Part(self._compiled, *some).completed for some in corpus.map(partial(_sampled, share=share)) if some[0].count]

    @cached_property
    def _even(self) -> list[Array]:
        """For each part, the beliefs that know only the labels."""
        evidence = [(part, *part.ground.layout.observed()) for part in self._parts]
        return [reach(p.ground.graph.condition(known), p.ground.size, out, p.totals) for p, known, out in evidence]

    @cached_property
    def _bindings(self) -> list[Binding]:
        return [self._statistics.space.bind(part.ground.keys) for part in self._parts]

    def _sums(self, w: Array, beliefs: Sequence[Array]) -> Sums:
        def function(twice: Array) -> tuple[float, Array]:
            total = np.zeros(len(twice))
            for part, binding, mu in zip(self._parts, self._bindings, beliefs, strict=True):
                tally = partial(_tally, part, mu)
                add_slopes(total, binding.places, binding.differentiate(tally, twice)[1])
            return 0.0, total

        return self._statistics.summed(function, w)[1]

    def _fitted(self, w: Array, beliefs: Sequence[Array], places: Array) -> Array:
        return np.where(places, self._statistics.maximum(w, self._sums(w, beliefs)), w)

    @cached_property
    def _size(self) -> Array:
        """At each scale, the root mean square of its data."""
        statistics, w = self._statistics, self._statistics.declared(self._task.space.start)
        return self._fitted(statistics.inside(w * ~statistics.mean, w, 0.5), self._even, statistics.scale)

    @cached_property
    def _pooled(self) -> Array:
        statistics, first = self._statistics, self._statistics.declared(self._task.space.start)
        w = self._fitted(first, self._even, statistics.mean | statistics.share)
        even = statistics.normalised((first > 0) * 1.0)
        w = np.where(statistics.share, (1 - _POOLED) * w + _POOLED * even, statistics.inside(w, first, 1e-12))
        spread = self._fitted(w, self._even, statistics.scale)  # 0, where the sample has one value
        return np.where(statistics.scale & (spread <= _COLLAPSED * self._size), np.maximum(self._size, w), spread)

    def _apart(self, w: Array, chosen: Array, random: np.random.Generator, *, informed: bool) -> Array:
        statistics = self._statistics
        means, scales, pooled = chosen & statistics.mean, chosen & statistics.scale, w
        if means.any() and informed and self._clustered:
            for name in self._clustered:
                w = self._k_means(w, name, means, scales, random)
        elif means.any():
            spikes = [mu * random.exponential(size=len(mu)).clip(1e-9) ** -10 for mu in self._even]
            w = (1 - _POOLED) * self._fitted(w, spikes, means) + _POOLED * w
        shaking = random.gamma(10.0 if informed else 1.0, size=len(w)) * (self._diagonals if informed else 1.0)
        w = np.where(scales, w * np.exp(random.normal(0, 0.1 if informed else 0.5, len(w))), w)
        w = np.where(chosen & statistics.share, w * shaking, w)
        return statistics.normalised(np.where(statistics.share, w, statistics.inside(w, pooled, 1e-3)))

    @cached_property
    def _diagonals(self) -> Array:
        """1, but more where an entry of a table has one label on its last axis and on an earlier one."""
        space, favour = self._task.space, np.ones(len(self._task.space))
        for name, weight in self._task.program.weights.items():
            alike = [number for number, axis in enumerate(weight.axes[:-1]) if axis == weight.axes[-1]]
            if weight.simplex and alike:
                labels = np.indices(shape := space.places[name].row)
                favour[space.spans[name]] += 2 * shape[-1] * (labels[alike[-1]] == labels[-1]).ravel()
        return favour

    @cached_property
    def _clustered(self) -> list[str]:
        """The hidden variables that are the only parent of a `~` with a mean, and so have it in their own scores."""
        fields = [recipe.slots[0].detail for recipe in self._compiled.recipes if _is_about_a_parent(recipe)]
        shaped = (field.name for field in fields if field.type.sizes <= self._task.space.sizes.keys())
        return [name for name in dict.fromkeys(shaped) if name not in self._task.census.observed]

    def _k_means(self, w: Array, name: str, means: Array, scales: Array, random: np.random.Generator) -> Array:
        """Each round tries as many seeds as there are states, and keeps the one that raises the densities most."""
        blocks = [part.ground.layout.own_scores(name) for part in self._parts]
        ends = np.cumsum([block.stop - block.start for block in blocks])
        layout = self._parts[0].ground.layout
        count = int(layout.cards[list(layout.fields).index(name), 0])
        weights = np.concatenate([mu[block] for mu, block in zip(self._even, blocks, strict=True)])[::count]
        if len(weights) < count or count < 2:
            return w

        def beliefs(points: Array, states: Array, amounts: Array | float, even: float = 0.0) -> list[Array]:
            own = np.zeros((len(weights), count))
            own[points, states] = amounts
            found = [even * mu for mu in self._even]
            for mu, block, values in zip(found, blocks, np.split(own.ravel(), ends[:-1]), strict=True):
                mu[block] += values
            return found

        def scores(at: Array) -> Array:
            thetas = zip(self._filled(at), blocks, strict=True)
            return np.concatenate([theta[block] for theta, block in thetas]).reshape(-1, count).clip(-1e150)

        def seeded(points: Array) -> Array:
            return (1 - _POOLED) * self._fitted(w, beliefs(points, np.arange(count), 1.0), means) + _POOLED * w

        seeds, best, odds = list[int](), np.full(len(weights), -np.inf), weights
        offset = (pooled := scores(w)).mean(axis=0) - pooled.mean()  # of each state, from any other factor
        for _ in range(count):
            tried = random.choice(len(odds), count, p=odds / odds.sum())
            each = np.maximum(scores(seeded(tried)) - offset, best[:, None])
            winner = int((weights @ each).argmax()) if seeds else 0
            seeds.append(tried[winner])
            best = each[:, winner]
            odds = weights * (best.max() - best + 1e-300)
        found, everyone = seeded(np.array(seeds)), np.arange(len(weights))
        for _ in range(_LLOYD):
            clusters = beliefs(everyone, scores(found).argmax(axis=1), weights, _EVEN)
            found = self._fitted(found, clusters, means)
        return self._fitted(found, clusters, scales)

    def _filled(self, w: Array) -> list[Array]:
        thetas = []

        def fill(part: Part, weights: Weights, _: Weights) -> float:
            thetas.append(part.ground.problem(weights, self._team).theta)
            return 0.0

        for part, binding in zip(self._parts, self._bindings, strict=True):
            binding.differentiate(partial(fill, part), np.concatenate([w, w]))
        return thetas


def _is_about_a_parent(recipe: Recipe) -> bool:
    conditional = recipe.term.factor.conditional
    has_mean = any(statistic.kind == "mean" for statistic in recipe.statistics)
    return recipe.own and has_mean and conditional is not None and conditional.child.role == "observed"


def _tally(part: Part, mu: Array, weights: Weights, zeros: Weights) -> float:
    sufficient.tally(part.ground, mu, weights, zeros)
    return 0.0
