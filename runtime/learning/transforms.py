"""The table of transforms from free coordinates x to weights w that have bounds. Fits, NUTS and PyTorch share it.

| kind | w | dw/dx |
| --- | --- | --- |
| `ABOVE` a bound | lower + exp(x) | w - lower |
| `BELOW` one | upper - exp(x) | w - upper |
| `BETWEEN` two | lower + (upper - lower) * sigmoid(x) | (w - lower) (upper - w) / (upper - lower) |
| `SIMPLEX` | x**2 / sum(x**2), over a row | |
| `COVARIANCE` | U D U', as in `covariances.py`; a diagonal place counts as `ABOVE`, any other as `IDENTITY` | |

An optimiser reaches a bound that is not strict by clipping, so it transforms only the strict ones. Squares make the
Fisher information of a simplex the same in every direction, and a probability of 0 an ordinary minimum at x = 0. A
sampler needs a density and never reaches a bound, so it transforms every bound, and takes a softmax for a simplex.

The functions of the table take numbers in numba, arrays or tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import Array, offsets
from fgc.compiler.ir.program import Weight
from fgc.runtime.learning.covariances import Covariances

IDENTITY, ABOVE, BELOW, BETWEEN, SIMPLEX, COVARIANCE = range(6)
_NEGLIGIBLE = 1e-12  # a fitted probability below it is 0
_REVIVED = 1e-4  # the start of a probability that is 0


def kind_of(weight: Weight, *, sampled: bool = False) -> int:
    """The row of the table that an optimiser takes for that weight, or that a sampler does."""
    if weight.simplex or weight.covariance:
        return SIMPLEX if weight.simplex else COVARIANCE
    return (
        ABOVE * math.isfinite(weight.lower) + BELOW * math.isfinite(weight.upper)
        if sampled or any(weight.strict)
        else IDENTITY
    )


def is_mapped(weight: Weight) -> bool:
    """Whether an optimiser moves the weight in coordinates other than its own."""
    return kind_of(weight) != IDENTITY


def constrained(kind: int, x: Any, lower: Any, upper: Any, exp: Callable[[Any], Any]) -> Any:
    """w at x."""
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


def unconstrained(kind: int, w: Array, lower: Any, upper: Any) -> Array:
    """x at w."""
    if kind == SIMPLEX:
        return np.asarray(np.sqrt(w))
    log_gap = np.log(np.maximum(upper - w if kind == BELOW else w - lower, 1e-300))
    return np.asarray(log_gap - np.log(np.maximum(upper - w, 1e-300)) if kind == BETWEEN else log_gap)


class _Bounded(NamedTuple):
    """The places of one kind, each with its bounds and the nearest numbers within them."""

    kind: int
    places: Array
    lower: Array
    upper: Array
    least: Array
    most: Array


class Coordinates:
    """An optimiser's map from x to w, which are vectors of one length. Gradients and directions may be stacked.

    Each weight comes with its places and, if it is a simplex, the lengths of the rows that those fill in turn. The
    places of a covariance are in its own shape.
    """

    def __init__(self, size: int, mapped: Iterable[tuple[Weight, Array, Array]]) -> None:
        given, none = list(mapped), [np.zeros(0, np.int64)]
        self.is_identity = not given
        self.kind = np.zeros(size, np.int8) if given else np.broadcast_to(np.int8(IDENTITY), size)
        for weight, places, _ in given:
            self.kind[places] = kind_of(weight)
        self.simplex = np.concatenate(none + [places for weight, places, _ in given if weight.simplex])
        self._lengths = np.concatenate(none + [rows[rows > 0] for weight, _, rows in given if weight.simplex])
        self._firsts, self._bounded = offsets(self._lengths)[:-1], list[_Bounded]()
        for kind in (ABOVE, BELOW, BETWEEN):
            if alike := [(weight, places) for weight, places, _ in given if kind_of(weight) == kind]:
                places = np.concatenate([places for _, places in alike])
                lower, upper = np.repeat([[w.lower, w.upper] for w, _ in alike], [len(p) for _, p in alike], axis=0).T
                inner = np.nextafter(lower, upper), np.nextafter(upper, lower)
                self._bounded.append(_Bounded(kind, places, lower, upper, *inner))
        self.covariances = [Covariances.of(places) for weight, places, _ in given if weight.covariance and places.size]
        for each in self.covariances:
            self.kind[each.places], self.kind[each.diagonal] = IDENTITY, ABOVE
        self.variances = np.concatenate(none + [each.diagonal.ravel() for each in self.covariances])
        self.logarithmic = np.concatenate([self.variances, *(each.places for each in self._bounded)])  # without units

    @property
    def rows(self) -> list[Array]:
        """The places of each row of a simplex."""
        return np.split(self.simplex, self._firsts)[1:]

    def row_sums(self, entries: Array) -> Array:
        """For numbers [..., simplex places]: at each, the sum of its row."""
        if not len(self._firsts):
            return entries
        return np.add.reduceat(entries, self._firsts, axis=-1).repeat(self._lengths, axis=-1)

    def normalised(self, w: Array) -> Array:
        """With each row of a simplex divided by its sum, in place."""
        w[self.simplex] /= self.row_sums(w[self.simplex])
        return w

    def declared(self, x: Array) -> Array:
        """w at x."""
        if self.is_identity:
            return x
        w = x.copy()
        with np.errstate(over="ignore", invalid="ignore"):
            for kind, places, lower, upper, least, most in self._bounded:
                w[places] = np.minimum(np.maximum(constrained(kind, x[places], lower, upper, np.exp), least), most)
            if len(self.simplex):
                w[self.simplex] = (squares := x[self.simplex] ** 2) / self.row_sums(squares)
            for each in self.covariances:
                each.declared(x, w)
        return w

    def fitted(self, x: Array) -> Array:
        """`declared`, with the probabilities that are negligible made 0."""
        w = self.declared(x)
        if not len(self.simplex):
            return w
        w[self.simplex] *= w[self.simplex] >= _NEGLIGIBLE
        return self.normalised(w)

    def free(self, w: Array) -> Array:
        """x at w."""
        if self.is_identity:
            return w
        x = w.copy()
        x[self.simplex] = unconstrained(SIMPLEX, w[self.simplex], 0.0, 1.0)
        for kind, places, lower, upper, _, _ in self._bounded:
            x[places] = unconstrained(kind, w[places], lower, upper)
        for each in self.covariances:
            each.free(w, x)
        return x

    def start(self, w: Array) -> Array:
        """`free`, with each probability of 0 moved to where it has a slope."""
        return self.free(w if self.is_identity else np.where((self.kind == SIMPLEX) & (w == 0), _REVIVED, w))

    def push(self, x: Array, w: Array, directions: Array) -> Array:
        """The changes in w along those directions in x."""
        found = directions.copy()
        for kind, places, lower, upper, _, _ in self._bounded:
            found[..., places] *= slope(kind, w[places], lower, upper)
        if len(self.simplex):
            own = x[self.simplex]
            found[..., self.simplex] = self._tangential(own, found[..., self.simplex]) * own * 2 / self.row_sums(own**2)
        for each in self.covariances:
            each.push(x, directions, found)
        return found

    def pull(self, x: Array, w: Array, gradients: Array) -> Array:
        """Turns gradients in w into ones in x, in place. It is the transpose of `push`."""
        if self.is_identity:
            return gradients
        with np.errstate(all="ignore"):
            for kind, places, lower, upper, _, _ in self._bounded:
                gradients[..., places] *= slope(kind, w[places], lower, upper)
            if len(self.simplex):
                own, each = x[self.simplex], gradients[..., self.simplex]
                centred = each - self.row_sums(each * w[self.simplex])
                gradients[..., self.simplex] = centred * (2 * own / self.row_sums(own * own))
            for matrices in self.covariances:
                matrices.pull(x, gradients, gradients)
        return gradients

    def curve(self, x: Array, w: Array, gradient: Array, directions: Array) -> Array:
        """What the map's own curvature adds to a Hessian times directions, given the gradient in x.

        For a simplex it is that on the sphere through x: a move along the radius changes nothing.
        """
        found = np.zeros_like(directions)
        for kind, places, lower, upper, _, _ in self._bounded:
            rate = log_slope_rate(kind, w[places], lower, upper)
            found[..., places] = directions[..., places] * (gradient[places] * rate)
        if len(self.simplex):
            own = x[self.simplex]
            ratio = np.divide(gradient[self.simplex], own, out=np.zeros(len(own)), where=own != 0)
            along = self._tangential(own, directions[..., self.simplex])
            found[..., self.simplex] = self._tangential(own, ratio * along)
        for each in self.covariances:
            each.curve(x, gradient, directions, found)
        return found

    def radial(self, x: Array, directions: Array) -> Array:
        """The parts of the directions that only rescale a row of a simplex."""
        found, along = np.zeros_like(directions), directions[..., self.simplex]
        found[..., self.simplex] = along - self._tangential(x[self.simplex], along)
        return found

    def _tangential(self, own: Array, along: Array) -> Array:
        return np.asarray(along - own * self.row_sums(along * own) / self.row_sums(own * own))
