"""Where the chains start.

Hidden variables give a posterior many poor local modes, which NUTS would never leave. So the starts of a fit climb the
density first, and the chains share out those that end near the highest. Modes that matter then still show in R-hat.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.optimize import minimize

from fgc.base.arrays import Flags, Integers, Reals
from fgc.runtime.learning.objective import Task
from fgc.runtime.learning.posterior.density import Density
from fgc.runtime.learning.posterior.relabelling import Symmetry
from fgc.runtime.learning.posterior.transforms import Transform
from fgc.runtime.learning.starts.restarts import Starts

_CLIMBS, _STEPS = 10, 200
_NEGLIGIBLE = 7.0  # nats below the highest mode


def scattered(task: Task, data: Starts, density: Density, number: int) -> Reals:
    """The weights at which a fit would make that start, inside their bounds."""
    w = density.layout.vector(task.space.parameters(data.start(number, None, dispersed=True)).values)
    transform = Transform(density.layout, w)
    transform.declared(transform.free(w), w)
    return w


def starts(task: Task, data: Starts, density: Density, symmetries: list[Symmetry], chains: int) -> list[Reals]:
    if task.counts.complete:
        points = [scattered(task, data, density, number) for number in range(chains)]
        return [w if math.isfinite(_height(density, w)) else points[0] for w in points]
    hyper = hyperparameters(task, density)
    swaps = [swap for each in symmetries if not each.of_prior for swap in each.swaps(density.layout)]
    modes = []
    for number in range(max(_CLIMBS, chains)):
        w = climbed(density, scattered(task, data, density, number), hyper)
        modes.append(climbed(density, _best_order(density, w, swaps), hyper) if swaps else w)
    heights = np.array([_height(density, w) for w in modes])
    kept = [modes[k] for k in np.argsort(-heights, kind="stable") if heights[k] >= heights.max() - _NEGLIGIBLE]
    return [kept[k] for k in np.linspace(0, len(kept) - 1, chains).round().astype(int)]


def hyperparameters(task: Task, density: Density) -> Flags:
    """bool, like w. A climb holds these: a hierarchical density grows without bound as a scale goes to 0."""
    held = {name for prior in task.program.priors for name in prior.hyperparameters}
    return density.layout.vector({name: name in held for name in task.program.weights})


def _height(density: Density, w: Reals) -> float:
    transform = Transform(density.layout, w)
    return density(transform, transform.free(w))[0]


def climbed(density: Density, w: Reals, held: Flags) -> Reals:
    """The weights near a mode of the density, by L-BFGS from w. The entries that are `held` stay as they are."""
    transform = Transform(density.layout, w)
    u, moving = transform.free(w), ~held[transform.entries]

    def loss(part: Reals) -> tuple[float, Reals]:
        u[moving] = part
        value, slopes = density(transform, u)
        return -value, -slopes[moving]

    if moving.any():
        u[moving] = minimize(loss, u[moving], jac=True, method="L-BFGS-B", options={"maxiter": _STEPS, "ftol": 1e-7}).x
    found = np.empty_like(w)
    transform.declared(u, found)
    return found


def _best_order(density: Density, w: Reals, swaps: list[Integers]) -> Reals:
    """The weights, with the states in the order that the prior prefers, as far as exchanges of two find it."""
    while True:
        best = max([w, *(w[swap] for swap in swaps)], key=lambda w: round(density.terms(w)[0], 9))
        if best is w:
            return w
        w = best
