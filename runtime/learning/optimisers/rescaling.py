"""L-BFGS for scores that are not linear in the weights, whose features are their slopes and so change on the way.

The slopes are measured at the start, and again where the steps end or have gone on for long. A fit has converged only
if the gradient promises nothing at the fresh scales too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fgc.base.arrays import Array
from fgc.runtime.learning.objective import Function, Step, Task, dot
from fgc.runtime.learning.optimisers.lbfgs import lbfgs
from fgc.runtime.learning.optimisers.line_search import OVERFLOW, ROUNDING, stalled

_STALE = 150  # iterations; more for many weights, and for each further round
_SETTLED = 1e-7  # of the objective: what the gradient may still promise
_IDLE = 1e-9  # of the objective: a round that gains less has gained nothing
_LIFT = 1e-3  # of a moderate step
_SHORTENINGS = 30


def rescaling_lbfgs(task: Task, loss: Function) -> Iterator[Step]:
    x = _spread(task, loss) if task.of_a_curve.any() else task.space.start
    done, idle, ended = 0, 0, None
    while True:
        here = _at(task, x)
        if here.moments.whole:
            here = replace(here, moments=here.moments.damped(here.moments.probes.variables / _bends(here, loss) ** 2))
        steps = lbfgs(here, loss)
        first = next(steps)
        if ended and first.gain <= max(task.options.tol or 0, _SETTLED) * max(abs(first.objective), 1e-3):
            yield replace(ended, iteration=done, converged=True, doubt=None)
            return
        if idle > 1:
            yield replace(first, iteration=done, doubt=stalled(first.gain))
            return
        for step in itertools.chain([first], steps):
            if step.runaway is not None or step.doubt == OVERFLOW:
                yield replace(step, iteration=done + step.iteration)
                return
            if step.converged or step.doubt or step.iteration > _STALE + done + len(x):
                break
            yield replace(step, iteration=done + step.iteration)
        ended = step if step.converged or step.doubt else None
        idle += not first.objective - step.objective > _IDLE * abs(step.objective)
        x, done = step.x, done + step.iteration


def _at(task: Task, x: Array) -> Task:
    """Starting there, and with the slopes there for features."""
    space = replace(task.space, start=x)
    return replace(task, space=space, moments=replace(task.moments, space=space))


def _spread(task: Task, loss: Function) -> Array:
    """The start of a curve, moved out to where it bends. A rate near 0 would send its amplitude far along a ridge."""
    x = task.space.start
    here = _at(task, x)
    # Under an amplitude near 0, rounding hides a bend. So bends are measured again with the others lifted.
    bends = _bends(here, loss)
    straight = task.of_a_curve & (bends == np.inf)
    lifted = (x + np.copysign(_LIFT * _suggested(here) * straight, x)).clip(task.penalty.lower, task.penalty.upper)
    if loss(lifted)[0] < math.inf:
        bends = np.where(straight, np.inf, np.minimum(bends, _bends(_at(task, lifted), loss)))
    moved: Array = x + np.copysign(np.where(task.of_a_curve & (bends < np.inf), bends, 0.0), x)
    moved = moved.clip(task.penalty.lower, task.penalty.upper)
    return moved if loss(moved)[0] < math.inf else x


def _suggested(task: Task) -> Array:
    """Like x: the step that would change the scores moderately, if they kept their slopes."""
    variance, variables, _ = task.moments.probes
    return np.asarray(np.sqrt(variables / np.where(variance > 0, variance, variables)))


def _bends(task: Task, loss: Function) -> Array:
    """Like x: a step over which the loss is still near a parabola; inf if the step that the slope suggests is one.

    A slope may say nothing of how far a weight can move: that of b in `a * exp(b)` vanishes with a.
    """
    x, penalty = task.space.start, task.penalty
    (value, gradient), found = loss(x), np.full(len(x), np.inf)
    steps = np.minimum(_suggested(task), np.minimum(x - penalty.lower, penalty.upper - x)) * ~task.space.on_simplex
    for place in np.flatnonzero(steps > 0):
        step = np.where(np.arange(len(x)) == place, steps, 0.0)
        for _ in range(_SHORTENINGS):
            ahead, behind, expected = loss(x + step)[0] - value, loss(x - step)[0] - value, 2 * dot(gradient, step)
            slack = (abs(expected) + abs(ahead + behind)) / 2 + 100 * ROUNDING * abs(value)
            if abs(ahead - behind - expected) <= slack < math.inf:
                break
            found[place] = step[place] = step[place] / 8
    return found
