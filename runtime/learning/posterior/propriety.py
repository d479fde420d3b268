"""Finding that a posterior is improper, before NUTS spends its deepest trees on it.

Built-in priors are proper, so only one that is a def needs this. The density is followed along rays in unconstrained
coordinates, at distances t that double. The mass between t and 2t is about t * density(t). If that never begins to
fall, the ray has no finite integral. The rays are those of single entries, those in which a climb runs away, and those
in which the top of the climb is flat.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from functools import partial

import numpy as np

from fgc.base.arrays import Reals
from fgc.base.errors import ModelError, listing
from fgc.runtime.core.options import Options
from fgc.runtime.learning import inference
from fgc.runtime.learning.information import confirmed, resolved
from fgc.runtime.learning.losses.likelihood import Likelihood
from fgc.runtime.learning.objective import Task
from fgc.runtime.learning.posterior.density import Density
from fgc.runtime.learning.posterior.starts import climbed, hyperparameters
from fgc.runtime.learning.posterior.transforms import Transform

_DOUBLINGS, _DOUBLINGS_OF_MEASURED = 60, 12  # a direction that was measured has too few digits to be followed far
_FALLEN = 10.0  # nats below the most mass so far
_REACH = 32.0  # of the logarithm or the logit of a bounded weight; further on it rounds to its bound


def refuse_improper(task: Task, density: Density, w: Reals) -> None:
    """Raises a ModelError that names the weights, if it finds such a ray. `w` is a point in general position."""
    priors = {prior.child.detail: prior for prior in task.program.priors if prior.family == "def"}
    if not priors:
        return
    transform, weights = Transform(density.layout, w), task.program.weights
    names = np.repeat(list(weights), [entries.size for entries in density.layout.entries.values()])[transform.entries]
    suspect = np.isin(names, list(priors))
    bounded = np.isin(
        names, [name for name, each in weights.items() if each.lower > -math.inf or each.upper < math.inf]
    )

    def rays() -> Iterator[tuple[Reals, Reals, int]]:
        start, held = transform.free(w), hyperparameters(task, density)
        for place in np.flatnonzero(suspect):
            yield start, 1.0 * (np.arange(len(start)) == place), _DOUBLINGS
        top = transform.free(peak := climbed(density, w, held))
        yield top, top * suspect, _DOUBLINGS
        moving = set(names[suspect & ~held[transform.entries]].tolist())
        for flat in _flat_directions(task, density, transform, peak, moving):
            yield top, flat, _DOUBLINGS_OF_MEASURED

    for base, direction, doublings in rays():
        if pace := abs(direction[bounded]).max(initial=0):
            direction, doublings = direction / pace, round(math.log2(_REACH))
        if direction.any() and any(
            _diverges(density, transform, base, side * direction, doublings) for side in (1, -1)
        ):
            moved = list(dict.fromkeys(names[abs(direction) > 1e-6 * abs(direction).max()].tolist()))
            message = (
                f"the posterior is improper: the examples and the prior leave {listing(f'`{name}`' for name in moved)} "
                "free to run off, so there is nothing to draw from"
            )
            raise ModelError(message, priors[moved[0]].span, "give a proper prior, such as `normal(0, 10)`")


def _flat_directions(
    task: Task, density: Density, transform: Transform, w: Reals, names: Collection[str]
) -> Iterator[Reals]:
    """Flat directions, in the sampler's coordinates.

    They are those that move several of the named entries, by a standard error at most.
    """
    space, layout, exact = (
        task.space,
        density.layout,
        inference.Exactly(Options(memory=task.options.memory)),
    )
    loss, binding, own = task.mean(partial(Likelihood, inference=exact)), space.bind({}), np.empty(len(space))
    own[binding.places] = w[binding.at]
    value, gradient = loss(x := space.coordinates.free(own))
    product, nat = partial(loss.hessian, x, gradient), 1 / task.counts.total
    if not np.isfinite(matrix := product(np.eye(len(x)))).all():
        return
    found = confirmed(resolved((matrix + matrix.T) / 2, product, space.among(names)), loss, x, value, gradient, nat)
    ones = np.isin(np.arange(layout.size), transform.entries).astype(np.float64)
    slopes = transform.chained(w, ones) - transform.chained(w, np.zeros(layout.size))  # of each entry in its coordinate
    for flat in (flat for flat in found.flat.T if np.count_nonzero(flat) > 1):
        change = space.coordinates.push(x, own, flat * math.sqrt(nat) / abs(flat / found.scale).max())
        yield (
            layout.vector({name: each[0] for name, each in binding.stacked(change[None]).items()})[transform.entries]
            / slopes
        )


def _diverges(density: Density, transform: Transform, base: Reals, direction: Reals, doublings: int) -> bool:
    masses: list[float] = []
    for k in range(doublings + 1):
        masses.append(density(transform, base + 2.0**k * direction)[0] + k * math.log(2))
        if not masses[-1] > max(masses) - _FALLEN:
            return False
    return masses[-1] > masses[-2] - 1e-6
