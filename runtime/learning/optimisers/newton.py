"""Newton's method for few weights, in a basis that whitens the features, so that no linear change of them matters.

The Hessian comes from differences of the exact gradient, which costs a gradient for each weight. So BFGS keeps it up
to date until as many steps have passed; or only a few, for a regression, which has a closed form. Negative curvature
counts as positive, and no curvature as less than a tenth of the gradient, which bounds a step (Dauphin and others;
Polyak).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array
from fgc.runtime.learning.objective import Function, Step, Task, dot
from fgc.runtime.learning.optimisers import line_search
from fgc.runtime.learning.optimisers.line_search import OVERFLOW, ROUNDING, Box, Objective, Point
from fgc.runtime.learning.optimisers.preconditioner import Whitening, whitening

_TOL, _POLISH = 1e-13, 12
_LIFETIME = 2  # the fewest steps by BFGS between two Hessians in closed form
_CENTRING = 1e3  # beyond it, the closed form has too few digits
_NEAR = 1e-5  # of the total log likelihood: all that may be left where rounding stops the line search
# Curvatures, as shares of that at weights of 0: the least that is resolved; one that may be a runaway's or a saddle's;
# and one that is plainly neither.
_FLOOR, _FLAT, _FIRM = 1e-9, 1e-5, 1e-3


def hessian(loss: Function, x: Array, gradient: Array, white: Whitening) -> Array:
    """In the whitened basis, by forward differences. They are longer where centring has cost the gradient digits."""
    basis = white.basis
    length = 1e-6 * math.sqrt(white.centring)
    changes = np.array([loss(x + length * column)[1] - gradient for column in basis.T]).reshape(basis.shape)
    found = changes @ basis
    return np.asarray((found + found.T) / (2 * length))


class _Axes(NamedTuple):
    """Of the curvature among the weights that may move."""

    curvature: Array  # ascending
    vectors: Array  # in the whitened basis
    directions: Array  # the same, as changes in x


def _axes(curvature: Array, basis: Array, resting: Array) -> _Axes:
    if not resting.any():
        values, vectors = np.linalg.eigh(curvature)
        return _Axes(values, vectors, basis @ vectors)
    allowed = np.linalg.qr(basis[resting].T, "complete")[0][:, np.count_nonzero(resting) :]
    values, vectors = np.linalg.eigh(allowed.T @ curvature @ allowed)
    return _Axes(values, allowed @ vectors, basis @ allowed @ vectors * ~resting[:, None])


def _step(axes: _Axes, x: Array, slope: Array, box: Box | None, floor: float) -> tuple[Array, float]:
    """(the step to the least of the quadratic model, what that would gain). A weight that meets the box stays there."""
    along = slope @ axes.directions
    roots = np.sqrt(np.maximum(abs(axes.curvature), max(math.sqrt(along @ along) / 10, floor)))
    directions, along = axes.directions / roots, along / roots
    step, gain = np.zeros(len(x)), 0.0
    while True:
        rest, room = -directions @ along, np.full(len(x), np.inf)
        if box is not None:
            np.divide(np.where(rest > 0, box[1], box[0]) - x - step, rest, out=room, where=rest != 0)
        share = min(max(room.min(initial=1), 0), 1)
        step, gain = step + share * rest, gain + (share - share**2 / 2) * float(along @ along)
        if not share < 1:
            return step, gain
        along = along * (1 - share)
        for place in np.flatnonzero(room <= share):
            step[place] *= 1 + 1e-12  # the line search clips it to the box exactly
            normal = directions[place] / max(np.linalg.norm(directions[place]), 1e-300)
            directions, along = directions - np.outer(directions @ normal, normal), along - (along @ normal) * normal
            directions[place] = 0.0


def newton(task: Task, loss: Function) -> Iterator[Step]:
    """It has converged when the Newton decrement promises less than `tol` of the objective, and it is at no saddle."""
    penalty, white, (_, scale, rows) = task.penalty, whitening(task), task.moments.probes
    tol, basis = _TOL if task.options.tol is None else task.options.tol, white.basis
    at, inverse = line_search.penalised(loss, penalty), np.linalg.inv(basis * white.size[:, None]) * white.size
    curvature = (rows @ basis).T @ (rows @ basis) + basis.T * penalty.l2 @ basis
    point, age, cold = at(task.space.start), 1, task.convex and not task.space.start.any()
    untouched = task.moments.indicators & (task.space.counts == 0) & task.convex

    closed = task.convex and white.centring < _CENTRING and task.moments.hessian_cost
    lifetime = max(_LIFETIME, int(closed)) if closed else len(point.x)

    def measured(point: Point) -> Array:
        if closed and (total := task.hessian(point.x)) is not None:
            return np.asarray(basis.T @ (total / task.census.total + np.diag(penalty.l2)) @ basis)
        return hessian(lambda x: (0.0, at(x).gradient), point.x, point.gradient, white)

    for iteration in itertools.count():
        slope = penalty.slope(point.x, point.gradient)
        step = Step(iteration, point.x, point.value, math.sqrt(dot(slope, slope)))
        if not step.gradient_norm + point.size < math.inf:
            yield replace(step, doubt=OVERFLOW)
            return
        box = line_search.box_around(point.x, slope, penalty)
        idle = untouched & (point.x == 0) & (slope == 0)  # such as an entry that only forbidden states have
        resting = idle if box is None else idle | (box[0] == box[1])
        while True:  # once more, with a true Hessian, if an estimate leads nowhere
            if age > lifetime:
                curvature, age = measured(point), 0
            if not np.isfinite(curvature).all():
                yield replace(step, doubt=OVERFLOW)
                return
            axes = _axes(curvature, basis, resting)
            direction, gain = _step(axes, point.x, slope, box, _FLOOR * scale)
            yield (step := replace(step, gain=gain))
            near = gain <= tol * point.size
            following = None if near else line_search.search(at, point, slope, direction, box)
            firm = near and cold and np.count_nonzero(axes.curvature < _FIRM * scale) <= _spare(white, resting)
            if following or not age or firm:
                break
            age = lifetime + 1
        if following is None and not task.convex and axes.curvature.min(initial=0) < -_FLAT * scale:
            following = line_search.leave_saddle(at, point, axes.directions[:, 0], penalty)
        if following is None:
            break
        change = (inverse @ (following.x - point.x), (following.gradient - point.gradient) @ basis)
        curvature, point, age = _updated(curvature, *change, indefinite=not age), following, age + 1

    runaway = None if firm else _runaway(task, at, point, _axes(curvature, basis, resting | ~penalty.absent), white)
    if runaway is not None:
        yield replace(step, runaway=runaway / task.moments.units(penalty.l2))
    elif not near and gain > max(_NEAR / task.census.total, 1e3 * ROUNDING * point.size):
        yield replace(step, doubt=line_search.stalled(gain))
    else:
        value = point.value
        for _ in range(_POLISH):  # these steps gain less than the line search can see, and still add digits
            last = at(point.x + direction if box is None else (point.x + direction).clip(*box))
            if not last.value <= value + ROUNDING * point.size:
                break
            change = (inverse @ (last.x - point.x), (last.gradient - point.gradient) @ basis)
            curvature, slope = _updated(curvature, *change, indefinite=False), penalty.slope(last.x, last.gradient)
            direction, left = _step(_axes(curvature, basis, resting), last.x, slope, box, _FLOOR * scale)
            if left < gain:
                step = Step(iteration, last.x, min(last.value, value), math.sqrt(dot(slope, slope)))
            if not 1e-5 * tol * point.size < left < gain:
                break
            point, gain = last, left
        yield replace(step, converged=True)


def _spare(white: Whitening, resting: Array) -> int:
    """The number of null directions that leave the resting weights still."""
    moved = np.linalg.matrix_rank(white.null[resting], 1e-7) if white.null[resting].size else 0
    return int(white.null.shape[1] - moved)


def _updated(curvature: Array, s: Array, y: Array, *, indefinite: bool) -> Array:
    """By BFGS, which needs a curvature that is nowhere negative."""
    if indefinite:
        values, vectors = np.linalg.eigh(curvature)
        curvature = vectors * abs(values) @ vectors.T
    expected = curvature @ s
    if s @ y > 1e-6 * (s @ expected) > 0:
        curvature = curvature + np.outer(y, y / (s @ y)) - np.outer(expected, expected / (s @ expected))
    return curvature


def _runaway(task: Task, at: Objective, point: Point, axes: _Axes, white: Whitening) -> Array | None:
    """The part of x that lies where the curvature has vanished, if the objective has no minimum that way."""
    flat = abs(axes.curvature) < _FLAT * task.moments.probes.variables
    z = np.linalg.solve(white.basis * white.size[:, None], point.x * white.size)
    travel = axes.directions[:, flat] @ ((z - white.null @ (z @ white.null)) @ axes.vectors[:, flat])
    return travel if line_search.runs_away(at, point, travel, 0.5, task.penalty) else None
