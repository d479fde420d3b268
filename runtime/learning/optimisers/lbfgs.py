"""L-BFGS for many weights, in preconditioned coordinates, with an L1 penalty by orthants and bounds by projection."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fgc.base.arrays import Reals
from fgc.runtime.learning.objective import Smooth, Step, Task, dot
from fgc.runtime.learning.optimisers import line_search
from fgc.runtime.learning.optimisers.curvature import Curvature
from fgc.runtime.learning.optimisers.line_search import OVERFLOW, Box, Objective, Point
from fgc.runtime.learning.optimisers.preconditioner import Preconditioned

_WINDOW = 10  # iterations over which the decrease is measured
_SMALL = 10_000  # free weights, up to which more digits cost little
_NEAR = 1e-9  # of the objective: all that may be left where rounding stops the line search
_KRYLOV = 20  # products with the Hessian, in the search for negative curvature


def lbfgs(task: Task, loss: Smooth, start: Reals) -> Iterator[Step]:
    """The steps of L-BFGS.

    It has converged when ten iterations gain less than `tol` of the objective, and the gradient promises no more.
    """
    coordinates = Preconditioned(task, start)
    return coordinates.steps(_steps(task, coordinates, loss))


def _steps(task: Task, coordinates: Preconditioned, loss: Smooth) -> Iterator[Step]:
    penalty, counts, tol = coordinates.penalty, coordinates.counts(task), task.options.tol
    tol = (1e-10 if len(counts) <= _SMALL else 3e-5) if tol is None else tol
    at, gain_of = line_search.penalised(coordinates.function(loss), penalty), coordinates.gain(task)
    # A frequent feature has more curvature than a rare one, whose curvature is mostly the penalty's.
    history = Curvature((2 + 0.05 * counts) ** -0.15, task.team)
    point, values = at(coordinates.start), deque[float](maxlen=_WINDOW + 1)
    trail = deque[Reals](maxlen=_WINDOW if task.penalty.absent.any() else 1)
    for iteration in itertools.count():
        values.append(point.value)
        trail.append(point.x)
        slope = penalty.slope(point.x, point.gradient)
        step = Step(iteration, point.x, point.value, math.sqrt(dot(slope, slope)), gain=gain_of(slope))
        if not step.gradient_norm + point.size < math.inf:
            yield replace(step, doubt=OVERFLOW)
            return
        yield step
        box, following = line_search.box_around(point.x, slope, penalty), None
        settled = len(values) > _WINDOW and max(values[0] - point.value, step.gain) < tol * point.size
        if step.gradient_norm and not settled:
            following = line_search.search(at, point, slope, history.direction(slope), box)
            if following is None and history.order:
                history.order.clear()
                following = line_search.search(at, point, slope, history.direction(slope), box)
        if following is not None:
            s, y = following.x - point.x, following.gradient - point.gradient
            if dot(s, y) > 0:
                history.add(s, y if box is None else y * (s != 0))
            del s, y
        elif task.convex or (following := _below_saddle(at, loss, point, coordinates, box)) is None:
            break
        else:
            values.clear()
            history.order.clear()
        point = following
    if (runaway := line_search.runaway_along(at, point, trail[0], penalty)) is not None:
        yield replace(step, runaway=runaway)
    elif step.gain > max(tol, _NEAR) * point.size:
        yield replace(step, doubt=line_search.stalled(step.gain))
    else:
        yield replace(step, converged=True, idle=None if task.convex else point.gradient == 0)


def _below_saddle(
    at: Objective, loss: Smooth, point: Point, coordinates: Preconditioned, box: Box | None
) -> Point | None:
    """A lower point, if Lanczos' method finds negative curvature among the weights that are free to move."""
    vectors, products, moving = list[Reals](), list[Reals](), box is None or box[0] < box[1]
    times_hessian = coordinates.hessian(loss, point.x)
    vector = np.random.default_rng(0).normal(size=len(point.x)) * moving
    while len(vectors) < _KRYLOV and (norm := math.sqrt(dot(vector, vector))) > 1e-9:
        vectors.append(vector / norm)
        vector = times_hessian(vectors[-1]) * moving
        products.append(np.array([dot(vector, earlier) for earlier in vectors]))
        for earlier in vectors:
            vector -= dot(vector, earlier) * earlier
    projected = np.zeros((len(vectors), len(vectors)))
    for row, product in zip(projected, products, strict=True):
        row[: len(product)] = product
    if not (vectors and np.isfinite(projected).all()):
        return None
    curvatures, mixes = np.linalg.eigh(projected)
    if not curvatures[0] < -1e-5 * abs(curvatures).max():
        return None
    direction = sum((mix * vector for mix, vector in zip(mixes[:, 0], vectors, strict=True)), np.zeros(len(point.x)))
    reach = abs(direction).max()
    return line_search.leave_saddle(at, point, direction / reach, curvatures[0] / reach**2, coordinates.penalty)
