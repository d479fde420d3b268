"""The M-step: the weights that maximise an expected log probability, from the sums of their `Statistic`s."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array, offsets
from fgc.compiler import ir
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.ir.program import Program
from fgc.runtime.learning import coordinates
from fgc.runtime.learning.parameter_vector import Space

_LEAST = 1e-30  # of a probability that is not 0, which can then still grow


class Sums(NamedTuple):
    """Each is like x."""

    above: Array
    below: Array


def kinds(program: Program) -> tuple[dict[str, str], bool]:
    """(the kind of each weight that has statistics, whether those give the whole M-step)."""
    if program.network:
        return dict.fromkeys(program.weights, "share"), True
    found, closed = defaultdict[str, set[str]](set), True
    for factor in program.factors:
        statistics = factor.conditional.statistics if factor.conditional else ()
        for statistic in statistics:
            found[statistic.weight.detail].add(statistic.kind)
        closed &= {each.weight.detail for each in statistics if each.closed} >= set(ir.weights_in(factor.body))
    usable = {}
    for name, (kind, *others) in found.items():
        weight = program.weights[name]
        if not (others or weight.text_axes or weight.sparse or weight.simplex != (kind == "share")):
            usable[name] = kind
    return usable, closed and len(usable) == len(found)


def tally(ground: Ground, mu: Array, weights: Weights, zeros: Weights) -> None:
    """Adds the sums under those beliefs to arrays over `Statistics.space`."""
    ground.tally(mu, weights, zeros, denominators(zeros))


def denominators(zeros: Weights) -> Weights:
    """Of arrays over `Statistics.space`, those that take the sums `below`, by weight."""
    return {name: zeros.get(_below(name), own) for name, own in zeros.items()}


def _below(name: str) -> str:
    return f"/{name}"


class Statistics:
    """Its vectors w are like x, but with every weight on its declared scale.

    The sums travel as a gradient does, over a `space` that has each weight twice: for `above` and for `below`.
    """

    def __init__(self, program: Program, space: Space) -> None:
        self.program, self._given = program, space
        self.kinds, self.closed = kinds(program)
        self.mean, self.scale, self.share = (
            space.by_name({name: self.kinds.get(name) == kind for name in space.spans}) > 0
            for kind in ("mean", "scale", "share")
        )
        self.lower = space.by_name({name: weight.lower for name, weight in program.weights.items()})
        self.upper = space.by_name({name: weight.upper for name, weight in program.weights.items()})
        self._strict = [weight for weight in space.mapped if not weight.simplex]
        self._simplex = np.flatnonzero(space.on_simplex)
        shapes = [space.places[weight.name].row for weight in space.mapped if weight.simplex]
        lengths = np.array([shape[-1] for shape in shapes], np.int64)
        self._lengths = lengths.repeat(np.array([np.prod(shape[:-1]) * bool(shape[-1]) for shape in shapes], np.int64))
        self._rows = offsets(self._lengths)[:-1]

    @cached_property
    def space(self) -> Space:
        given, size = self._given, len(self._given)
        twice = {name: given.places[name] for name, kind in self.kinds.items() if kind != "share"}
        places = {_below(name): replace(free, values=free.values + size) for name, free in twice.items()}
        return replace(given, places={**given.places, **places}, start=np.zeros(2 * size), mapped=(), _spare=[])

    def summed(self, function: Callable[[Array], tuple[float, Array]], w: Array) -> tuple[float, Sums]:
        """What a function over `space` gives at w."""
        value, both = function(np.concatenate([w, w]))
        return value, Sums(both[: len(w)], both[len(w) :])

    def declared(self, x: Array) -> Array:
        w = x.copy()
        w[self._simplex] **= 2
        for weight in self._strict:
            w[self._given.spans[weight.name]] = coordinates.declared(weight, x[self._given.spans[weight.name]])
        return self.normalised(w)

    def free(self, w: Array) -> Array:
        """The inverse of `declared`."""
        x = w.copy()
        x[self._simplex] = np.sqrt(w[self._simplex])
        for weight in self._strict:
            x[self._given.spans[weight.name]] = coordinates.free(weight, w[self._given.spans[weight.name]])
        return x

    def row_sums(self, values: Array) -> Array:
        """At each entry of a simplex, the sum of its row; elsewhere 1."""
        sums = np.ones(len(values))
        if len(self._rows):
            sums[self._simplex] = np.add.reduceat(values[self._simplex], self._rows).repeat(self._lengths)
        return sums

    def normalised(self, w: Array) -> Array:
        return np.asarray(w / self.row_sums(w))

    def maximum(self, w: Array, sums: Sums) -> Array:
        """An entry that has no statistic, or that nothing was summed for, keeps its value."""
        below = np.where(self.share, self.row_sums(sums.above), sums.below)
        counted = (below > 0) & (self.mean | self.scale | self.share)
        best = np.divide(sums.above, below, out=w.copy(), where=counted)
        np.sqrt(best, out=best, where=counted & self.scale)
        return self.inside(best, w, _LEAST)

    def inside(self, wanted: Array, w: Array, margin: float) -> Array:
        """Within the bounds; short of a strict one, and of a probability of 0, by that share of the way from w."""
        inside: Array = wanted.clip(self.lower, self.upper)
        for weight in self._strict:
            span = self._given.spans[weight.name]
            low, high = (
                np.nextafter(bound + margin * (w[span] - bound), w[span]) if np.isfinite(bound) else bound
                for bound in (weight.lower, weight.upper)
            )
            inside[span] = inside[span].clip(low, high)
        positive = self._simplex[w[self._simplex] > 0]
        inside[positive] = np.maximum(inside[positive], np.maximum(margin * w[positive], _LEAST))
        return inside

    def information(self, w: Array, sums: Sums) -> Array:
        """About the curvature of the expected log probability in each entry, near its maximum w."""
        with np.errstate(all="ignore"):
            found = np.where(self.share, self.row_sums(sums.above) / w, np.where(self.scale, 2 / w**2, 1) * sums.below)
        return np.where(np.isfinite(found) & (self.mean | self.scale | self.share), found, 0.0)
