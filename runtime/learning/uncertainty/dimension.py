"""The number of parameters for AIC and BIC: the free weights, less the directions that the model's form leaves flat.

The Hessian at the estimate cannot tell it, since it also loses the weights that end on a bound, run away, or belong
to an empty state. It is the rank of the complete data's score at weights in general position (Catchpole and Morgan),
so hidden variables count as if they were seen. A probe is one random vector in the span of those scores:

| factors | probe |
| --- | --- |
| `~`, whose tables are normalised | the gradient of a random combination of the tables' entries |
| any other | that of the difference between the beliefs under two random sets of scores, which obey the constraints |

Some probes are made twice, from inputs that differ in their last digits. That measures the rounding error in each
weight's slope, and the rank counts what stands clear of it, in any units.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from fgc.base.arrays import Flags, Reals
from fgc.base.team import Team
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.families import integrated
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.grounding.tables import UndefinedScore
from fgc.runtime.learning.losses.likelihood import InferenceOf
from fgc.runtime.learning.objective import Task
from fgc.runtime.learning.parameter_vector import Binding, Space, add_slopes
from fgc.runtime.learning.shard import Part

_SPARE, _REPEATS = 8, 12  # probes beyond the number of weights; those that are made twice
_JITTER = 2e-15  # about ten units in the last place
_CLEAR = 20.0  # times the singular values that rounding alone gives
_MOVES = (0.1, 1e-3, 1e-6)  # of a weight's size; the next is tried where a score has no value

Combination = Callable[[np.random.Generator, float], Reals]  # (random, jitter) -> coefficients, like theta


def dimension(task: Task, x: Reals, scale: Reals, inference: InferenceOf) -> int | None:
    """Near x, where `scale` is a small change of each weight. None if the slopes there are not finite."""
    free = task.penalty.lower < task.penalty.upper
    count = max(int(free.sum()) + _SPARE, _REPEATS)
    for move in _MOVES:
        with suppress(UndefinedScore), np.errstate(all="ignore"):
            near = np.where(free, _moved(task, x, scale, move), x)
            rows = task.corpus.sum(partial(_probes, space=task.space, x=near, count=count, inference=inference))
            if np.isfinite(rows).all():
                return _rank(rows[:count, free], rows[count:, free])
    return None


def _moved(task: Task, x: Reals, scale: Reals, move: float) -> Reals:
    """Weights in general position: near x, off every bound, and with no two alike."""
    lower, upper = task.penalty.lower, task.penalty.upper
    size = np.minimum(np.minimum(scale, np.where(x == 0, 1.0, abs(x))), upper - lower)
    step = move * np.where(task.space.on_simplex, 1.0, size) * np.random.default_rng(0).uniform(0.5, 1, len(x))
    return np.where(x + step < upper, x + step, x - step)


def _rank(probes: Reals, repeats: Reals) -> int:
    error = np.maximum(abs(probes[: len(repeats)] - repeats).max(axis=0), _JITTER * abs(probes).max(axis=0))
    whitened = probes[:, error > 0] / error[error > 0]
    return int((np.linalg.svd(whitened, compute_uv=False) > _CLEAR * np.sqrt(len(probes))).sum())


def _probes(part: Part, team: Team, *, space: Space, x: Reals, count: int, inference: InferenceOf) -> Reals:
    """[count + repeats, x]: one part's share of the probes, and of the first few again."""
    part = part.completed
    rows, binding = np.zeros((count + _REPEATS, len(x))), space.bind(part.ground.keys)
    seed = [zlib.crc32(column.values.tobytes()) for column in part.batch.columns.values()]  # parts must not draw alike
    for kind, (ground, combination) in enumerate(
        _sources(part, team, inference, binding, space.coordinates.declared(x))
    ):
        for number, row in enumerate(rows):
            random, jitter = np.random.default_rng([kind, number % count, *seed]), _JITTER * (number >= count)
            at = x * (1 + jitter * np.random.default_rng(number).normal(size=len(x)))
            pull = partial(_pull, ground, combination(random, jitter), team)
            slopes, w = np.zeros(len(x)), space.coordinates.declared(at)
            add_slopes(slopes, binding.places, binding.differentiate(pull, w)[1])
            row += space.coordinates.pull(at, w, slopes)
    return rows


def _pull(ground: Ground, mu: Reals, team: Team, weights: Weights, gradient: Weights) -> float:
    ground.pull(mu, gradient, team, weights)
    return 0.0


def _sources(
    part: Part, team: Team, inference: InferenceOf, binding: Binding, w: Reals
) -> Iterator[tuple[Ground, Combination]]:
    """The grounds whose gradients make up a probe. Z leaves out the densities of numbers, so they get their own."""
    program, ground = part.compiled.program, part.ground

    def allowed(ground: Ground) -> Flags:
        """bool, like theta: the entries that no constraint rules out."""
        found: list[Flags] = []

        def note(weights: Weights, _: Weights) -> float:
            found.append(ground.problem(weights, team).theta > -np.inf)
            return 0.0

        binding.differentiate(note, w)
        return found[0]

    if program.is_directed:
        yield ground, partial(_of_entries, ground, allowed(ground))
        return
    if program.densities:
        factors = tuple(f for f in program.factors if f.conditional and f.conditional.child.role == "observed")
        densities = Ground(Compiled(replace(program, factors=factors)), ground.batch, ground.keys)
        yield densities, partial(_of_entries, densities, allowed(densities))
    if program.densities or part.batch.has_soft_evidence(program.schema):
        ground = Ground(part.compiled, integrated(program, ground.batch), ground.keys)
    engine, possible, spread = inference(part.problem(team, ground), team), allowed(ground), _spread(ground)

    def beliefs(random: np.random.Generator, jitter: float) -> Reals:
        theta, mu = random.normal(size=ground.size) * spread * (1 + jitter), np.zeros(ground.size)
        engine.gradient(np.where(possible, theta, -np.inf), mu, part.totals, team)
        return mu

    first = beliefs(np.random.default_rng(0), 0.0)
    yield ground, lambda random, jitter: beliefs(random, jitter) - first


def _of_entries(ground: Ground, allowed: Flags, random: np.random.Generator, jitter: float) -> Reals:
    mu, varying = np.zeros(ground.size), ground.varying
    mu[varying] = random.normal(size=len(varying)) * allowed[varying] * (1 + jitter)
    return mu


def _spread(ground: Ground) -> Reals:
    """The size of a random score for each entry of theta. It is small in a table that some factor scales up."""
    bases, table = np.unique(ground.graph.base, return_inverse=True)
    largest = np.ones(len(bases) + 1)
    np.maximum.at(largest, table + 1, abs(ground.graph.scale))
    return np.asarray(1 / largest[np.searchsorted(bases, np.arange(ground.size), "right")])
