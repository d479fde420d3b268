"""The table of transforms from free coordinates x to weights w that have bounds. Fits, NUTS and PyTorch share it.

| kind | w | dw/dx |
| --- | --- | --- |
| `ABOVE` a bound | lower + exp(x) | w - lower |
| `BELOW` one | upper - exp(x) | w - upper |
| `BETWEEN` two | lower + (upper - lower) * sigmoid(x) | (w - lower) (upper - w) / (upper - lower) |
| `SIMPLEX` | x**2 / sum(x**2) over a row's free entries, times what its fixed ones leave | |
| `COVARIANCE` | U D U', as in `covariances.py`; a diagonal place counts as `ABOVE`, any other as `IDENTITY` | |
| `ORDERED` | for each entry one of the first three, with the entry before it as `lower` | |

An optimiser reaches a bound that is not strict by clipping, so it transforms only the strict ones. Squares make the
Fisher information of a simplex the same in every direction, and a probability of 0 an ordinary minimum at x = 0. A
sampler needs a density and never reaches a bound, so it transforms every bound, and takes a softmax for a simplex.

The functions of the table take numbers in numba, arrays or tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import Integers, Reals, offsets
from fgc.compiler.ir.program import ROUNDING, Weight
from fgc.runtime.learning.covariances import Covariances

IDENTITY, ABOVE, BELOW, BETWEEN, SIMPLEX, COVARIANCE, ORDERED = range(7)
_NEGLIGIBLE = 1e-12  # a fitted probability below it is 0
_REVIVED = 1e-4  # the start of a probability that is 0


def kind_of(weight: Weight) -> int:
    """The row of the table that an optimiser takes for that weight."""
    if weight.simplex or weight.covariance or weight.ordered:
        return SIMPLEX if weight.simplex else COVARIANCE if weight.covariance else ORDERED
    return ABOVE * math.isfinite(weight.lower) + BELOW * math.isfinite(weight.upper) if any(weight.strict) else IDENTITY


def is_mapped(weight: Weight) -> bool:
    """Whether an optimiser moves the weight in coordinates other than its own."""
    return weight.is_transformed


def constrained(kind: int, x: Any, lower: Any, upper: Any, exp: Callable[[Any], Any]) -> Any:
    """The weight w at the free coordinate x."""
    if kind == BETWEEN:
        return lower + (upper - lower) / (1 + exp(-x))
    return lower + exp(x) if kind == ABOVE else upper - exp(x)


def slope(kind: int, w: Any, lower: Any, upper: Any) -> Any:
    """dw/dx."""
    if kind == BETWEEN:
        return (w - lower) * (upper - w) / (upper - lower)
    return w - lower if kind == ABOVE else w - upper


def log_slope_rate(kind: int, w: Any, lower: Any, upper: Any) -> Any:
    """The derivative in x of the log Jacobian, log |dw/dx|."""
    return (lower + upper - 2 * w) / (upper - lower) if kind == BETWEEN else 1.0


def unconstrained(kind: int, w: Reals, lower: Any, upper: Any) -> Reals:
    """The free coordinate x at the weight w."""
    if kind == SIMPLEX:
        return np.asarray(np.sqrt(w))
    log_gap = np.log(np.maximum(upper - w if kind == BELOW else w - lower, 1e-300))
    return np.asarray(log_gap - np.log(np.maximum(upper - w, 1e-300)) if kind == BETWEEN else log_gap)


class Ranges(NamedTuple):
    """Free entries in order, each with its bounds. Where `previous` is a place, the weight there is the lower bound."""

    places: Integers
    lower: Reals
    upper: Reals
    previous: Integers  # -1 for none
    depth: Integers  # how many entries lead to it in that way

    @property
    def kinds(self) -> Integers:
        """The rows of the table, if every bound is transformed."""
        return np.asarray(ABOVE * (np.isfinite(self.lower) | (self.previous >= 0)) + BELOW * np.isfinite(self.upper))


class Freedom(NamedTuple):
    """How one weight may vary. The arrays have its shape."""

    weight: Weight
    places: Integers  # -1 for an entry that is fixed, or that fails the guard
    fixed: Reals  # NaN for an entry that is not

    def ranges(self) -> Ranges:
        """A free entry of an ordered row lies above the entry before it, and below the next one that is fixed."""
        weight, places, free = self.weight, self.places, self.places >= 0
        lower, upper = np.full(places.shape, weight.lower), np.full(places.shape, weight.upper)
        previous, depth = np.full(places.shape, -1), np.zeros(places.shape, np.int64)
        if weight.ordered:
            lower = np.fmax(np.fmax.accumulate(self.fixed, axis=-1), lower)
            upper = np.fmin(np.fmin.accumulate(self.fixed[..., ::-1], axis=-1)[..., ::-1], upper)
            for k in range(1, places.shape[-1]):
                linked = np.isnan(self.fixed[..., k - 1])
                previous[..., k] = np.where(
                    free[..., k - 1], places[..., k - 1], np.where(linked, previous[..., k - 1], -1)
                )
                depth[..., k] = (depth[..., k - 1] + free[..., k - 1]) * linked
        return Ranges(places[free], lower[free], upper[free], previous[free], depth[free])

    def rows(self) -> tuple[Integers, Reals]:
        """Of each row of a simplex that has free entries: (their count, what the fixed ones leave them)."""
        lengths = (self.places >= 0).sum(axis=-1).ravel()
        return lengths[lengths > 0], (1 - np.nansum(self.fixed, axis=-1)).ravel()[lengths > 0]


class Stage(NamedTuple):
    """Places of one kind, whose lower bounds are numbers or else the weights at the places of earlier stages."""

    kind: int
    places: Integers
    bound: Reals
    upper: Reals
    previous: Integers | None

    def lower(self, w: Reals) -> Reals:
        return self.bound if self.previous is None else w[self.previous]

    def carry(self, w: Reals) -> Any:
        """dw/dlower."""
        return (self.upper - w[self.places]) / (self.upper - self.lower(w)) if self.kind == BETWEEN else 1.0


def _stages(ranges: Sequence[Ranges]) -> Iterator[Stage]:
    if not ranges:
        return
    every = Ranges(*map(np.concatenate, zip(*ranges, strict=True)))
    keys = every.depth * SIMPLEX + every.kinds
    for key in np.unique(keys[keys > 0]).tolist():
        places, lower, upper, previous, _ = (each[keys == key] for each in every)
        yield Stage(key % SIMPLEX, places, lower, upper, previous if key > SIMPLEX else None)


class Coordinates:
    """An optimiser's map from x to w, which are vectors of one length. Gradients and directions may be stacked."""

    def __init__(self, size: int, mapped: Iterable[Freedom]) -> None:
        given, none = list(mapped), [np.zeros(0, np.int64)]
        self.is_identity = not given
        self.kind = np.zeros(size, np.int8) if given else np.broadcast_to(np.int8(IDENTITY), size)
        tables = [each for each in given if each.weight.simplex]
        self.simplex = np.concatenate(none + [each.places[each.places >= 0] for each in tables])
        self._lengths, totals = map(np.concatenate, zip(none * 2, *(each.rows() for each in tables), strict=True))
        self._firsts, self.totals = offsets(self._lengths)[:-1], totals.repeat(self._lengths)  # beside `simplex`
        self.stages = list(
            _stages([each.ranges() for each in given if kind_of(each.weight) not in (SIMPLEX, COVARIANCE)])
        )
        self._ordered = [each.places for each in given if each.weight.ordered]
        matrices = (each.places[(each.places >= 0).all(axis=(-1, -2))] for each in given if each.weight.covariance)
        self.covariances = [Covariances.of(places) for places in matrices if places.size]
        self.variances = np.concatenate(none + [each.diagonal.ravel() for each in self.covariances])
        if given:
            self.kind[self.simplex], self.kind[self.variances] = SIMPLEX, ABOVE
        for stage in self.stages:
            self.kind[stage.places] = stage.kind
        self.logarithmic = np.concatenate([self.variances, *(each.places for each in self.stages)])  # without units

    @property
    def rows(self) -> list[Integers]:
        """The places of each row of a simplex."""
        return np.split(self.simplex, self._firsts)[1:]

    def row_sums(self, entries: Reals) -> Reals:
        """For numbers [..., simplex places]: at each, the sum of its row."""
        if not len(self._firsts):
            return entries
        return np.add.reduceat(entries, self._firsts, axis=-1).repeat(self._lengths, axis=-1)

    def normalised(self, w: Reals) -> Reals:
        """The weights with each row of a simplex scaled to its total, in place."""
        w[self.simplex] /= self.row_sums(w[self.simplex]) / self.totals
        return w

    def repaired(self, w: Reals) -> Reals:
        """The weights with simplex rows at their totals, and ordered ones sorted and without ties, in place."""
        if (abs((sums := self.row_sums(w[self.simplex])) - self.totals) > ROUNDING).any():
            w[self.simplex] += sums == 0
            self.normalised(w)
        for places in (each for each in self._ordered if (each >= 0).any()):
            free = places >= 0
            rising = np.sort(np.where(free, w[places], np.inf), axis=-1)
            w[places[free]] = rising[np.sort(free, axis=-1)[..., ::-1]]
        for stage in self.stages if self._ordered else ():
            own, lower = w[stage.places], stage.lower(w)
            inside = constrained(stage.kind, 0.0, lower, stage.upper, np.exp)
            w[stage.places] = np.where((lower < own) & (own < stage.upper), own, inside)
        return w

    def declared(self, x: Reals) -> Reals:
        """The weights w at the free coordinates x."""
        if self.is_identity:
            return x
        w = x.copy()
        with np.errstate(over="ignore", invalid="ignore"):
            for stage in self.stages:
                lower, upper = stage.lower(w), stage.upper
                own = constrained(stage.kind, x[stage.places], lower, upper, np.exp)
                w[stage.places] = np.minimum(np.maximum(own, np.nextafter(lower, upper)), np.nextafter(upper, lower))
            if len(self.simplex):
                w[self.simplex] = (squares := x[self.simplex] ** 2) / self.row_sums(squares) * self.totals
            for each in self.covariances:
                each.declared(x, w)
        return w

    def fitted(self, x: Reals) -> Reals:
        """`declared`, with the probabilities that are negligible made 0."""
        w = self.declared(x)
        if not len(self.simplex):
            return w
        w[self.simplex] *= w[self.simplex] >= _NEGLIGIBLE
        return self.normalised(w)

    def free(self, w: Reals) -> Reals:
        """The free coordinates x at the weights w."""
        if self.is_identity:
            return w
        x = w.copy()
        x[self.simplex] = unconstrained(SIMPLEX, w[self.simplex] / self.totals, 0.0, 1.0)
        for stage in self.stages:
            x[stage.places] = unconstrained(stage.kind, w[stage.places], stage.lower(w), stage.upper)
        for each in self.covariances:
            each.free(w, x)
        return x

    def start(self, w: Reals) -> Reals:
        """`free`, with each probability of 0 moved to where it has a slope."""
        return self.free(w if self.is_identity else np.where((self.kind == SIMPLEX) & (w == 0), _REVIVED, w))

    def push(self, x: Reals, w: Reals, directions: Reals) -> Reals:
        """The changes in w along those directions in x."""
        found = directions.copy()
        for stage in self.stages:
            found[..., stage.places] *= slope(stage.kind, w[stage.places], stage.lower(w), stage.upper)
            if stage.previous is not None:
                found[..., stage.places] += found[..., stage.previous] * stage.carry(w)
        if len(self.simplex):
            own = x[self.simplex]
            found[..., self.simplex] = self._tangential(own, found[..., self.simplex]) * self._stretch(own)
        for each in self.covariances:
            each.push(x, directions, found)
        return found

    def pull(self, x: Reals, w: Reals, gradients: Reals) -> Reals:
        """Turns gradients in w into ones in x, in place. It is the transpose of `push`."""
        if self.is_identity:
            return gradients
        with np.errstate(all="ignore"):
            for stage in self.stages[::-1]:
                if stage.previous is not None:
                    gradients[..., stage.previous] += gradients[..., stage.places] * stage.carry(w)
                gradients[..., stage.places] *= slope(stage.kind, w[stage.places], stage.lower(w), stage.upper)
            if len(self.simplex):
                own, each = x[self.simplex], gradients[..., self.simplex]
                centred = each - self.row_sums(each * (w[self.simplex] / self.totals))
                gradients[..., self.simplex] = centred * self._stretch(own)
            for matrices in self.covariances:
                matrices.pull(x, gradients, gradients)
        return gradients

    def curve(self, x: Reals, w: Reals, gradient: Reals, directions: Reals) -> Reals:
        """What the map's own curvature adds to a Hessian times directions, given the gradient in x.

        For a simplex it is that on the sphere through x: a move along the radius changes nothing.
        """
        found = np.zeros_like(directions)
        for stage in self.stages:
            rate = log_slope_rate(stage.kind, w[stage.places], stage.lower(w), stage.upper)
            found[..., stage.places] = directions[..., stage.places] * (gradient[stage.places] * rate)
        if self._ordered:
            found += self._across(w, gradient, directions)
        if len(self.simplex):
            own = x[self.simplex]
            ratio = np.divide(gradient[self.simplex], own, out=np.zeros(len(own)), where=own != 0)
            along = self._tangential(own, directions[..., self.simplex])
            found[..., self.simplex] = self._tangential(own, ratio * along)
        for each in self.covariances:
            each.curve(x, gradient, directions, found)
        return found

    def radial(self, x: Reals, directions: Reals) -> Reals:
        """The parts of the directions that only rescale a row of a simplex."""
        found, along = np.zeros_like(directions), directions[..., self.simplex]
        found[..., self.simplex] = along - self._tangential(x[self.simplex], along)
        return found

    def _across(self, w: Reals, gradient: Reals, directions: Reals) -> Reals:
        """The curvature between entries j < k of an ordered row that has an upper bound. The room `upper - w[k]` is a
        product over j <= k, so that is `gradient[k]` times the derivative of `log(upper - w[j])` in x[j].
        """
        rate, (before, after) = np.zeros(len(w)), np.zeros((2, *directions.shape))
        for stage in (stage for stage in self.stages if stage.kind != ABOVE):
            rate[stage.places] = stage.carry(w) - (stage.kind == BETWEEN)
        links = [(stage.previous, stage.places) for stage in self.stages if stage.previous is not None]
        for j, k in links:
            before[..., k] = before[..., j] + rate[j] * directions[..., j]
        for j, k in links[::-1]:
            after[..., j] = after[..., k] + gradient[k] * directions[..., k]
        return np.asarray(gradient * before + rate * after)

    def _stretch(self, own: Reals) -> Reals:
        return np.asarray(2 * own * self.totals / self.row_sums(own * own))

    def _tangential(self, own: Reals, along: Reals) -> Reals:
        return np.asarray(along - own * self.row_sums(along * own) / self.row_sums(own * own))
