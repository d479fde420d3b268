"""The axes of a Hessian, and which of them the loss truly follows: the observed information.

The matrix is scaled by its diagonal, so no unit matters. Forming it leaves few digits along directions in which the
weights nearly cancel, as an intercept does with the slope of a column of years. The Hessian is therefore multiplied by
those directions themselves, twice and with different rounding. Only what the two agree on counts as curvature.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fgc.base.arrays import Flags, Integers, Reals
from fgc.runtime.learning.objective import Function

Product = Callable[[Reals], Reals]  # [directions, x] -> the Hessian times each

_WEAK = 1e-6  # of the largest eigenvalue of the scaled matrix
_NULL, _SIGNIFICANT = 1e-22, 30.0  # a curvature is above the first, and that many times its own error
_SPARE = 4  # mixtures of weak directions beyond their number, so that rounding cannot agree by chance
_LOST = 1e4  # a row of the scaled matrix that is mostly larger has only rounding on its diagonal
_STEP = 3e-3  # standard errors
_PARABOLA = 0.2  # how far the curvature over that step may be from the Hessian's
_KINK = 10.0  # likewise as a ratio, over a whole standard error


@dataclass(frozen=True, eq=False)
class Information:
    """`axes.T @ hessian @ axes` is the diagonal matrix of `signs`. At a minimum, `axes @ axes.T` is the covariance."""

    axes: Reals  # [x, rank]
    signs: Reals  # 1, or -1 where the loss curves down
    flat: Reals  # [x, the other directions]
    size: Reals  # the root of each diagonal entry's magnitude

    @cached_property
    def scale(self) -> Reals:
        """Each weight's standard error if all the others were known; 1 where it has no curvature."""
        return np.asarray(1 / np.where(self.size > 0, self.size, 1.0))

    def without(self, chosen: Flags) -> Information:
        """The information with the chosen axes taken as flat."""
        flat = np.hstack([self.flat, self.axes[:, chosen]])
        return replace(self, axes=self.axes[:, ~chosen], signs=self.signs[~chosen], flat=flat)


def resolved(matrix: Reals, product: Product, free: Flags, nulls: int = 0) -> Information:
    """The information in that Hessian, among the places that are `free`.

    It is known to have `nulls` flat directions at least.
    """
    size = _sizes(matrix)
    moving = free & matrix.any(axis=1)
    scale = 1 / np.where(size > 0, size, 1.0)[moving]
    values, vectors = np.linalg.eigh(
        (matrix if moving.all() else matrix[np.ix_(moving, moving)]) * scale * scale[:, None]
    )
    directions, idle = np.zeros((len(size), len(values))), np.eye(len(size))[:, free & ~moving]
    directions[moving] = vectors * scale[:, None]
    firm = abs(values) > _WEAK * abs(values).max(initial=0)
    axes, signs, weak = directions[:, firm] / np.sqrt(abs(values[firm])), np.sign(values[firm]), directions[:, ~firm]
    while weak.shape[1] + idle.shape[1] > nulls and weak.shape[1]:
        weak, values, errors = _measured(product, axes, signs, weak)
        if not (firm := abs(values) > np.maximum(_SIGNIFICANT * errors, _NULL)).any():
            break
        axes = np.hstack([axes, weak[:, firm] / np.sqrt(abs(values[firm]))])
        signs, weak = np.append(signs, np.sign(values[firm])), weak[:, ~firm]
    return Information(axes, signs, np.hstack([weak, idle]), size)


def _sizes(matrix: Reals) -> Reals:
    """The root of each diagonal entry. At a saddle one may vanish beside its row, which then gives the size."""
    size = np.sqrt(abs(matrix.diagonal()))
    known = np.flatnonzero(size)
    scaled = abs(matrix[known][:, known]) / size[known] / size[known, None]
    if scaled.max(initial=0) > _LOST:
        typical = np.nanmedian(np.where(scaled > 0, scaled, np.nan), axis=1)
        size[known] *= np.where(typical > _LOST, typical, 1.0)
    return np.asarray(size)


def _measured(product: Product, axes: Reals, signs: Reals, weak: Reals) -> tuple[Reals, Reals, Reals]:
    """(the weak directions, made conjugate to the axes and to each other; their curvatures; the errors of those)."""
    count = weak.shape[1]
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(count + _SPARE, count)))[0].T
    nudged = weak @ turn + 1e-9 * axes[:, :1].sum(axis=1, keepdims=True)
    both = product(np.hstack([weak, nudged]).T.copy())
    blocks = []
    for directions, products in ((weak, both[:count]), (nudged, both[count:])):
        cross = products @ axes
        blocks.append(products @ directions - cross * signs @ cross.T)  # the Schur complement
    first, gaps = blocks[0], blocks[1] - turn.T @ blocks[0] @ turn
    if not np.isfinite(gaps).all():
        return weak, np.zeros(count), np.zeros(count)
    values, vectors = np.linalg.eigh((first + first.T) / 2)
    errors = np.linalg.norm(gaps @ turn.T @ vectors, axis=0) + 1e-15 * abs(values).max()
    return (weak - axes @ (both[:count] @ axes * signs).T) @ vectors, values, errors


def confirmed(found: Information, loss: Function, x: Reals, value: float, gradient: Reals, nat: float) -> Information:
    """The information, flat along each axis where the loss is no parabola even over 1/300 of a standard error.

    Such an axis runs along a curved ridge, or to a weight that has run away. `nat` is one unit of the total loss.
    """
    up, unit = found.signs > 0, math.sqrt(nat)
    axes = found.axes.copy()
    if up.any():  # triangular, so that no axis mixes a direction that is held with one that is not
        axes[:, up] = axes[:, up] @ np.linalg.qr(axes[:, up].T)[0]

    @np.errstate(all="ignore")
    def follows(chosen: Integers) -> bool:
        more, slopes = loss(x + _STEP * unit * axes[:, chosen].sum(axis=1))
        measured = (slopes - gradient) @ axes[:, chosen] / (_STEP * unit)
        return math.isfinite(more) and bool((abs(measured - found.signs[chosen]) <= _PARABOLA).all())

    def has_kink(number: int) -> bool:
        rises = (2 * (loss(x + side * unit * axes[:, number])[0] - value) / nat for side in (1, -1))
        return all(1 / _KINK < rise < _KINK for rise in rises)

    def loose(chosen: Integers) -> list[int]:
        if not len(chosen) or follows(chosen):
            return []
        if len(chosen) == 1:
            return [] if has_kink(chosen[0]) else [chosen[0]]
        return loose(chosen[: len(chosen) // 2]) + loose(chosen[len(chosen) // 2 :])

    every = np.arange(len(up))
    return replace(found, axes=axes).without(np.isin(every, loose(every)))
