"""The M-step: the weights that maximise an expected log probability, from the sums of their sufficient statistics."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Reals
from fgc.compiler import ir
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.ir.program import Program
from fgc.runtime.learning.objective import Task
from fgc.runtime.learning.parameter_vector import Space

_LEAST = 1e-30  # of a probability, which can then still grow; and of the way to a strict bound that a step leaves
_UNVISITED = 1e-12  # the count of a row of a table


class Maximum(NamedTuple):
    """An M-step. Each is like x."""

    w: Reals
    information: Reals  # about the curvature of the expected log probability in each entry
    unclipped: Reals  # w, if there were no bounds


@lru_cache(64)
def kinds(program: Program) -> tuple[dict[str, str], bool]:
    """(the kind of each weight that has statistics, whether those give the whole M-step of the likelihood)."""
    if program.network:
        return dict.fromkeys(program.weights, "share"), True
    found, closed = defaultdict[str, set[str]](set), True
    for factor in program.factors:
        statistics = factor.conditional.statistics if factor.conditional else ()
        for statistic in statistics:
            found[statistic.weight.detail].add(statistic.kind)
        closed &= {each.weight.detail for each in statistics if each.closed} >= set(ir.weights_in(factor.body))
    for weight in (program.weights[name] for name in _rows_of_means(program)):
        readers = sum(weight.name in ir.weights_in(factor.body) for factor in program.factors)
        closed &= readers == 1 and not weight.symmetric and (weight.lower, weight.upper) == (-np.inf, np.inf)
    usable = {}
    for name, (kind, *others) in found.items():
        weight = program.weights[name]
        if not (
            others or weight.text_axes or weight.sparse or weight.ordered or weight.simplex != (kind == "share")
        ) and weight.covariance == (kind == "covariance"):
            usable[name] = kind
    return usable, closed and len(usable) == len(found)


def _rows_of_means(program: Program) -> set[str]:
    """The means of a `multi_normal`. Their entries are correlated, so averages are best only if nothing holds any."""
    return {s.weight.detail for each in program.conditionals if each.row for s in each.statistics if s.kind == "mean"}


def tally(ground: Ground, mu: Reals, weights: Weights, zeros: Weights) -> None:
    """Adds the sums under those beliefs to arrays over `Statistics.space`."""
    ground.tally(mu, weights, zeros, denominators(zeros))


def denominators(zeros: Weights) -> Weights:
    """The arrays that take the sums `below`, by weight, among arrays over `Statistics.space`."""
    return {name: zeros.get(_below(name), own) for name, own in zeros.items()}


def _below(name: str) -> str:
    return f"/{name}"


class Statistics:
    """EM's sufficient statistics. Their vectors w are like x, but with every weight on its declared scale.

    The sums travel as a gradient does, over a `space` that has each weight twice: for `above` and for `below`.
    """

    def __init__(self, task: Task) -> None:
        program, space = task.program, task.space
        self._given, self._coordinates = space, space.coordinates
        self.kinds, closed = kinds(program)
        self.mean, self.scale, self.share = (
            space.among([name for name in self.kinds if self.kinds[name] == kind])
            for kind in ("mean", "scale", "share")
        )
        self._least = np.where(self.share, _UNVISITED, np.where(space.among(self.kinds), 0.0, np.inf))
        self.scale[self._coordinates.variances] = "covariance" in self.kinds.values()
        self._strict = self._coordinates.logarithmic
        self._scales = np.setdiff1d(np.flatnonzero(self.scale), self._coordinates.variances)  # those that are roots
        self._lower, self._upper = (
            space.by_name({name: getattr(weight, end) for name, weight in program.weights.items()})
            for end in ("lower", "upper")
        )
        self._lower[self._coordinates.variances] = 0.0
        self._floor = np.where(space.on_simplex, _LEAST, self._lower)
        # A Dirichlet prior adds `concentration - 1` to a count, which is w times the slope of its log density.
        self._prior_counts = np.zeros(len(space))
        conjugate = all(
            p.child.detail in self.kinds and p.family == "dirichlet" and not p.hyperparameters for p in program.priors
        )
        if program.priors and conjugate:
            even = self._coordinates.normalised(np.where(space.on_simplex, 1.0, space.initial))
            self._prior_counts = np.round(-task.prior(even)[1] * even, 12)
        self.applies = program.is_directed and bool(self.kinds) and conjugate and bool((self._prior_counts >= 0).all())
        closed &= all(len(space.places[name].at) in (0, space.places[name].width) for name in _rows_of_means(program))
        self.closed = self.applies and closed and bool(task.penalty.absent.all())

    @cached_property
    def space(self) -> Space:
        given, size = self._given, len(self._given)
        twice = {name: given.places[name] for name, kind in self.kinds.items() if kind != "share"}
        places = {_below(name): replace(free, values=free.values + size) for name, free in twice.items()}
        return replace(given, places={**given.places, **places}, initial=np.zeros(2 * size), _spare=[])

    @np.errstate(all="ignore")
    def maximum(self, w: Reals, sums: Reals) -> Maximum:
        """The M-step's weights, from [above, below].

        An entry that nothing was summed for keeps the value that the fit was given.
        """
        above, below, simplex = sums[: len(w)] + self._prior_counts, sums[len(w) :], self._coordinates.simplex
        below[simplex] = self._coordinates.row_sums(above[simplex])
        counted, ratio = below > self._least, above / below
        ratio[simplex] *= self._coordinates.totals
        ratio[self._scales] = np.sqrt(ratio[self._scales])
        best = np.where(counted, ratio, self._given.initial if self.closed else w)
        inside = self.inside(best, w, _LEAST)
        information, larger = below * counted, np.maximum(w, inside)
        information[simplex] /= larger[simplex]
        information[self._scales] *= 2 / larger[self._scales] ** 2
        for each in self._coordinates.covariances:
            variances = larger[each.diagonal]
            information[each.places] /= variances[:, :, None] * variances[:, None] * (1 + np.eye(variances.shape[1]))
        return Maximum(inside, information, best)

    def inside(self, wanted: Reals, w: Reals, margin: float) -> Reals:
        """Within the bounds; short of a strict one, and of a probability of 0, by that share of the way from w."""
        inside: Reals = np.minimum(np.maximum(wanted, self._floor), self._upper)
        places = self._strict if margin <= _LEAST else np.concatenate([self._strict, self._coordinates.simplex])
        if len(places):
            lower, upper, now = self._lower[places], self._upper[places], w[places]
            low, high = (np.nextafter((1 - margin) * bound + margin * now, now) for bound in (lower, upper))
            inside[places] = np.minimum(np.maximum(inside[places], low), high)
        return inside

    def on_bounds(self, found: Maximum) -> Flags:
        """Which entries of x are means that the M-step would put on a bound or beyond it."""
        return np.asarray(self.mean & ((found.unclipped <= self._lower) | (found.unclipped >= self._upper)))
