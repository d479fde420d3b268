"""Where fits start. A loss with hidden variables has local minima, so it is minimised from several starts."""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import OptionError
from fgc.runtime.learning.objective import Task
from fgc.runtime.learning.optimisers.preconditioner import Preconditioned
from fgc.runtime.learning.starts.from_data import DataStarts, entries

_STARTS, _STARTS_OF_MANY, _MANY = 10, 3, 1000  # by default; fewer, above that many weights
_MOST_STARTS, _CONFIRMED, _CHEAP = 50, 3, 10**8  # the last in entries of theta, over all iterations so far
_SPREADS = (0.3, 1.0)  # of the noise, in moderate changes of a weight; the starts take them in turn


def count(task: Task, *, exact: bool, comparable: bool) -> int:
    """The number of starts. Unless it is asked for, only a cold start of an exact fit in memory is repeated."""
    options = task.options
    if options.restarts is None:
        several = (task.hidden or task.of_a_curve.any()) and exact and not options.batch_size and not task.space.warm
        return (_STARTS if len(task.space) <= _MANY else _STARTS_OF_MANY) if several else 1
    if options.restarts > 1 and not comparable:
        message = "`restarts` keeps the start that ends lowest, and sampled gradients give no objective to compare"
        raise OptionError(message, hint='give `validation`, or set `method` to "bp"')
    return options.restarts


def more(task: Task, made: int, reached: int, steps: int) -> int:
    """How many further starts to make. If few have reached the best, a better one is likely, and small fits go on."""
    if task.options.restarts is not None or not _STARTS <= made < _MOST_STARTS or reached >= _CONFIRMED:
        return 0
    return _STARTS if steps * sum(task.corpus.map(entries)) <= _CHEAP else 0


def start(task: Task, number: int, data: DataStarts | None, *, dispersed: bool = False) -> Array:
    """The first keeps the values that weights have or were declared with. Those of `~` factors come from the data.

    A sampler's chains must be `dispersed`, even those of a curve.
    """
    space, noisy = task.space, _near_the_centre if task.of_a_curve.any() and not dispersed else _shaken
    if data is None:
        return noisy(task, number, np.ones(len(space), bool))
    chosen = data.places & (space.by_name({name: bool(number) or name in space.unset for name in space.spans}) > 0)
    return data.start(noisy(task, number, ~chosen), chosen, number)


def _shaken(task: Task, number: int, places: Array) -> Array:
    """Noise tells hidden states apart."""
    space = task.space
    noisy = places & ((space.counts > 0) | ~task.moments.indicators)
    if not number:
        unset = {name for name in space.unset if not task.program.weights[name].nonlinear}  # which have their noise
        noisy &= space.by_name({name: task.hidden and name in unset for name in space.spans}) > 0
    if not noisy.any():
        return space.start
    coordinates, random = Preconditioned(task), np.random.default_rng([task.options.seed, number])
    noise = random.normal(0, _SPREADS[number % len(_SPREADS)], len(space)) * noisy
    x = coordinates.weights(coordinates.start + noise)
    x = np.where(space.on_simplex, space.start * np.exp(noise), x)
    return (x if number else np.where(noisy, x, space.start)).clip(task.penalty.lower, task.penalty.upper)


def _near_the_centre(task: Task, number: int, places: Array) -> Array:
    """For a curve. Its scales show only on the way, so the weights start with random signs, well short of any bend."""
    space, random = task.space, np.random.default_rng([task.options.seed, number])
    weights = task.program.weights.items()
    centre = space.by_name({name: 0.0 if weight.simplex else weight.interior(()) for name, weight in weights})
    noise = (space.start - centre) * random.normal(size=len(space)) * 10 ** random.uniform(-6, -2, len(space))
    return np.where(task.of_a_curve & places, centre + noise, space.start)
