"""What the end of a descent is: a maximum that the data hold, or something that only looks like one.

| the end | shows as |
| --- | --- |
| a maximum | a parabola along every axis of the Hessian, or a ridge of weights that fit alike |
| a maximum on a strict bound | a logarithm without curvature, which its slope sends towards the bound |
| a runaway | flat axes, along which the objective rises behind the weights and not ahead of them |
| a drift | a curved valley: weights that keep growing while the objective has all but stopped falling |
| a plateau | a weight that is flat by itself, or a flat direction that ends at an edge |
| a collapse | a logarithm that has gone far and keeps its slope: a density narrows onto some of the data |
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Reals
from fgc.runtime.learning.information import Information, Product, confirmed, resolved
from fgc.runtime.learning.objective import Function, Step, Task, dot
from fgc.runtime.learning.optimisers import line_search
from fgc.runtime.learning.optimisers.line_search import ROUNDING, Objective, Point
from fgc.runtime.learning.transforms import ABOVE, BELOW, BETWEEN, SIMPLEX, Coordinates

SHRUNK = 7.0  # a change of a logarithm that a collapse exceeds
_VANISHED = 60.0  # and one that only a collapse makes
_FLAT = 1e-5  # of the total loss: the curvature of a logarithm at its bound
_LITTLE, _CRAWL = 1e-4, 5e-2  # of the total loss: the gain of a drift that has ended, and of one that goes on
_LATE = 1e-7  # of the objective: by the time that only this is left, all but a runaway has converged
_GROWTH = 0.3  # of a drifting weight's logarithm
_ALIKE = 1e3  # a ratio of sizes


class Curvature(NamedTuple):
    """The Hessian at the end of a descent."""

    point: Point
    matrix: Reals
    product: Product
    information: Information
    resting: Flags  # like x: on a bound that is not strict, or at 0 under L1
    firm: bool  # whether the descent has shown that no axis is loose


def granularity(x: Reals, size: Reals) -> float:
    """What rounding each weight to a float may add to a loss whose Hessian has `size**2` on its diagonal."""
    return dot(spacing := np.spacing(x) * size, spacing)


def on_strict_bounds(coordinates: Coordinates, loss: Function, x: Reals, diagonal: Reals, nat: float) -> Flags:
    """bool, like x: the weights that have all but reached a strict bound. `nat` is one unit of the total loss."""
    places, found = coordinates.logarithmic, np.zeros(len(x), bool)
    if len(places := places[abs(diagonal[places]) < _FLAT * nat]):
        value, gradient = loss(x)
        for place in places:
            between, move = coordinates.kind[place] == BETWEEN, (np.arange(len(x)) == place) * SHRUNK
            if between or gradient[place] > 0:  # a weight that has run away has such a slope too, half of the time
                found[place] = abs(x[place]) > SHRUNK if between else loss(x - move)[0] < value + _LITTLE * nat
    return found


@np.errstate(all="ignore")
def verdict(task: Task, at: Objective, step: Step, end: Curvature, trail: Sequence[Point]) -> Step:
    """The last step of a descent that has nothing more to gain."""
    point, nat, coordinates, found = end.point, 1 / task.counts.total, task.space.coordinates, end.information
    if granularity(point.x, found.size) > 0.1 * nat and _travelled(task, trail).max(initial=0) > SHRUNK:
        return replace(step, collapsed=True)
    resolution = max(nat, 1e-6 * point.size)  # a descent over many examples stops short of the bound

    def loss(x: Reals) -> tuple[float, Reals]:
        """The loss, with the curvature that the matrix has along the radius of each row of a simplex."""
        there, change = at(x), x - point.x
        radial = coordinates.radial(point.x, change[None])[0] if len(coordinates.simplex) else 0 * change
        return there.value + dot(radial, change) / 2, there.gradient + radial

    bounded = on_strict_bounds(coordinates, loss, point.x, end.matrix.diagonal(), resolution)
    if (held := end.resting | bounded).any():
        found = resolved(end.matrix, end.product, ~held)
    nulls, step = found.flat, replace(step, bounded=bounded)
    if task.penalty.l2.all():
        return replace(step, converged=True)
    found = found if end.firm else confirmed(found, loss, point.x, point.value, point.gradient, nat)
    if not found.flat.size:
        return replace(step, converged=True)
    if nulls.size and task.program.is_linear and task.penalty.smooth:
        least = at(step.x - _part_along(nulls, step.x - trail[0].x, found.scale))
        step = replace(step, x=least.x) if least.value <= point.value + 100 * ROUNDING * point.size else step
    if end.firm:
        return replace(step, converged=True)
    # A logarithm has no origin but where it began.
    origin = np.where(coordinates.kind != 0, trail[0].x, 0.0) * (len(trail) > SHRUNK)
    offset = (step.x - origin) * task.penalty.absent * (coordinates.kind != SIMPLEX)
    scaled = found.flat / found.scale[:, None]
    idle = (np.linalg.qr(scaled / np.linalg.norm(scaled, axis=0))[0] ** 2).sum(axis=1) > 0.99
    idle &= coordinates.kind != SIMPLEX
    rays = _rays(task, at, step.x, offset, found, ~held, idle.copy())
    if task.convex:  # where weights cancel, the flat axes have too few digits; but the last steps went along the ray
        late = (point.x - _since(trail, _LATE * max(point.size, nat)).x) * (offset != 0) * ~held
        rays = chain(rays, [(at, late, offset)])
    for along, travel, whole in rays:
        if line_search.runs_away(along, replace(point, x=step.x), travel, 0.5, task.penalty):
            speeds = abs(travel) / (abs(whole) + 1e-9 * found.scale)
            if not task.is_curve or dot(point.gradient, travel) < 0:
                return replace(step, runaway=speeds)
            idle |= speeds > 0.1 * speeds.max()
    if task.is_curve and (drift := _drift(task, trail, _LITTLE) & ~bounded & _moved(trail, found, nat)).any():
        return replace(step, drifting=drift)
    for direction in found.flat.T if task.is_curve and not task.hidden else ():
        if (reach := abs(direction[coordinates.logarithmic]).max(initial=0)) and _has_an_edge(
            at, point, direction / reach, nat
        ):
            idle |= abs(direction) / found.scale > 0.1 * abs(direction / found.scale).max()
    for place in np.flatnonzero(idle) if task.has_kinks else ():  # kinks may hold a weight that has no curvature
        move = (np.arange(len(idle)) == place) * (abs(point.x[place]) + 1)
        idle[place] = any(at(point.x + side * move).value < point.value + _LITTLE * nat for side in (-1, 1))
    return replace(step, converged=True, idle=idle)


def _rays(
    task: Task, at: Objective, x: Reals, offset: Reals, found: Information, free: Flags, idle: Flags
) -> Iterator[tuple[Objective, Reals, Reals]]:
    """Ways in which the weights may have run away: (the objective, the travel, the offset that it is part of)."""
    every = np.hstack([found.flat, found.axes])[free] / found.scale[free, None]
    norms, logs = np.linalg.norm(every, axis=0), np.isin(task.space.coordinates.kind, (ABOVE, BELOW)) & free

    def flat_part(whole: Reals, lower: Reals) -> Reals:
        """The part of a move that lies along flat directions.

        It is cut short where undoing it would cross a bound, since a ridge may end there.
        """
        amounts = np.linalg.lstsq(every / norms, (whole / found.scale)[free])[0] / norms
        travel = found.flat @ amounts[: found.flat.shape[1]] * (whole != 0)
        room = (x - np.where(travel > 0, lower, task.penalty.upper)) / travel
        return np.asarray(travel * room[travel != 0].min(initial=1))

    def straightened(there: Reals) -> Point:
        """So that a line is one in the weights as they were declared, and not in their logarithms."""
        return at(np.where(logs, x + np.log(np.maximum(1 + there - x, 1e-12)), there))

    yield at, flat_part(offset, task.penalty.lower), offset
    yield at, offset * idle, offset
    if logs.any():
        whole = np.where(logs, 1.0, offset)
        yield straightened, flat_part(whole, np.where(logs, x - 0.9, task.penalty.lower)), whole
    for place in np.flatnonzero(idle) if idle.sum() > 1 else ():
        yield at, offset * (np.arange(len(x)) == place), offset


def _has_an_edge(at: Objective, point: Point, direction: Reals, nat: float) -> bool:
    """Whether the objective is level one way and not the other. Along a ridge it is level both ways, or neither."""
    level = [abs(at(point.x + length * direction).value - point.value) < _LITTLE * nat for length in (-20, 20)]
    return level[0] != level[1]


def broken_off(task: Task, step: Step, trail: Sequence[Point], doubt: str) -> Step:
    """The last step of a descent that cannot go on, for that reason unless its path shows a better one."""
    if _collapses(task, trail, SHRUNK):
        return replace(step, collapsed=True)
    drift = _drift(task, trail, _CRAWL)
    return replace(step, drifting=drift) if task.is_curve and drift.any() else replace(step, doubt=doubt)


def hopeless(task: Task, step: Step, trail: Sequence[Point]) -> Step | None:
    """The last step of a long descent, if its path shows that it leads to no maximum."""
    if _collapses(task, trail, _VANISHED):
        return replace(step, collapsed=True)
    late = trail[len(trail) // 2 :]
    crawls = task.is_curve and len(late) > 50 and (late[0].value - late[-1].value) * task.counts.total < _CRAWL
    return replace(step, drifting=drift) if crawls and (drift := _drift(task, late, _CRAWL)).any() else None


def _travelled(task: Task, trail: Sequence[Point]) -> Reals:
    """How far each logarithmic coordinate has moved along the trail."""
    return np.asarray(abs(trail[-1].x - trail[0].x)[task.space.coordinates.logarithmic])


def _collapses(task: Task, trail: Sequence[Point], far: float) -> bool:
    """Each value that a density narrows onto adds about 1 to the slope of the total loss."""
    places = task.space.coordinates.logarithmic
    slopes = np.median([abs(point.gradient[places]) for point in trail[len(trail) // 2 :]], axis=0) * task.counts.total
    return bool(((_travelled(task, trail) > far) & ~(slopes < 0.1)).any())


def _since(trail: Sequence[Point], gain: float) -> Point:
    """The first point that is within that much of the last one's objective."""
    return next((point for point in trail if point.value - trail[-1].value <= gain), trail[-1])


def _drift(task: Task, trail: Sequence[Point], gain: float) -> Flags:
    """bool, like x: the weights that have grown since only that much of the total loss was left to gain."""
    coordinates, first = task.space.coordinates, _since(trail, gain / task.counts.total)
    late = trail[next(number for number, point in enumerate(trail) if point is first) :]
    before, between, after = (coordinates.declared(late[at].x) for at in (0, len(late) // 2, -1))
    steady = (before * after > 0) & (abs(before) <= abs(between)) & (abs(between) <= abs(after))
    grown = steady & (abs(after) > math.exp(_GROWTH) * abs(before))
    return np.asarray(grown & np.isin(coordinates.kind, (BETWEEN, SIMPLEX), invert=True))


def _moved(trail: Sequence[Point], found: Information, nat: float) -> Flags:
    """bool, like x: whether that growth is more than the weight's own standard error."""
    return np.asarray(abs(trail[-1].x - _since(trail, _LITTLE * nat).x) * found.size > math.sqrt(nat))


def _part_along(nulls: Reals, change: Reals, scale: Reals) -> Reals:
    """The part of a change that lies along the null directions. Weights in like units are compared as they stand."""
    basis = np.linalg.qr(nulls / scale[:, None])[0]
    linked = (abs(basis @ basis.T) > 1e-7) | np.eye(len(scale), dtype=bool)
    relative = scale / np.exp(linked @ np.log(scale) / linked.sum(axis=1))
    relative = np.where(linked @ (abs(np.log(relative)) > np.log(_ALIKE) / 2), 1.0, relative)
    return np.asarray(basis @ np.linalg.lstsq(basis * relative[:, None], change / scale * relative)[0] * scale)
