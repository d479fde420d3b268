"""Adaptive Gauss-Hermite quadrature: where the nodes of each hidden real lie, and how many there are.

    integral of f(h) dh  ~  sum over q of  spread * W[q] * h'(t[q]) * f(h(t[q])),    t[q] = centre + spread * z[q]

h maps the line onto the variable's range. The centre and the spread are the posterior mean and standard deviation of t,
found by iterating the rule itself (Naylor and Smith, 1982). The count of nodes then grows until two in turn agree.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import Reals
from fgc.compiler.batch import Batch
from fgc.compiler.grounding.hidden_reals import HiddenReals
from fgc.compiler.ir import hidden_reals as names
from fgc.compiler.ir.program import Program

COUNTS = (9, 15, 25, 41, 67, 109, 177, 287)
_TOLERANCE = 5e-7  # of a log likelihood, times the root of the number of examples
_KEPT = 10.0  # tolerances, within which nodes stay where they are
_CENTRED, _DRIFTED = 0.1, 0.3  # spreads by which a mean is off, or the log of a ratio of spreads
_FAR = 1.0  # and beyond which the nodes have yet to find the posterior
_SEARCH, _REFINEMENT = 80, 3  # passes with the fewest nodes; with each later count, or from nearer than that
_NARROWER, _WIDER, _AT_THE_ENDS = 0.2, 4.0, 0.3
_ENTRIES, _JOINT = 2**26, 2**19  # of all tables over nodes; of one
_STRETCH = 3.0  # spreads, beyond which the nodes of an even rule thin out


class Rule(NamedTuple):
    """A rule for an integral over the whole line, of a function that is about as wide as a standard normal density."""

    z: Reals
    log_weights: Reals


@cache
def hermite(count: int) -> Rule:
    from scipy.special import roots_hermitenorm

    z, weights = roots_hermitenorm(count)
    return Rule(z, np.log(weights) + z * z / 2)


def even(count: int, reach: float = 25.0) -> Rule:
    """The trapezoid rule after a sinh. Its nodes are dense, so it serves for draws and for functions with jumps."""
    end = _STRETCH * math.asinh(reach / _STRETCH)
    u, step = np.linspace(-end, end, count, retstep=True)
    return Rule(_STRETCH * np.sinh(u / _STRETCH), np.log(step * np.cosh(u / _STRETCH)))


def onto(t: Reals, low: float, high: float) -> tuple[Reals, Any]:
    """(h, log dh/dt), for an interval that is the line, a half-line above `low`, or finite."""
    if low == -math.inf:
        return t, 0.0
    if high == math.inf:
        return low + np.exp(t.clip(-300, 300)), np.where(abs(t) < 300, t, -np.inf)
    inside = np.clip(low + (high - low) / (1 + np.exp(-t.clip(-300, 300))), *np.nextafter([low, high], [high, low]))
    return np.maximum(inside, low + 1e-150), math.log(high - low) - np.logaddexp(0, t) - np.logaddexp(0, -t)


Moments = Mapping[str, tuple[Reals, Reals]]  # for each hidden entry of a variable, a centre and a spread of t


@dataclass(frozen=True, eq=False)
class Grid:
    """The nodes of every hidden entry."""

    reals: HiddenReals
    rule: Rule
    moments: Moments

    @property
    def count(self) -> int:
        return len(self.rule.z)

    @cached_property
    def weights(self) -> dict[str, Reals]:
        """The weights that the rewritten program adds."""
        found = {}
        for name, (centre, spread) in self.moments.items():
            t = centre[:, None] + spread[:, None] * self.rule.z
            found[names.at(name)], log_slope = onto(t, *self.reals.supports[name])
            found[names.mass(name)] = np.log(spread * self.count)[:, None] + self.rule.log_weights + log_slope
        return found

    def posterior(self, beliefs: Mapping[str, Reals]) -> Moments:
        """Where the nodes should lie. Beliefs that pile up on one node, or at an end, only tell which way to go."""
        found, z = {}, self.rule.z
        for name, (centre, spread) in self.moments.items():
            with np.errstate(all="ignore"):
                p = beliefs[name] / beliefs[name].sum(axis=1, keepdims=True)
                mean = np.einsum("iq,q", p, z)
                sd = np.sqrt(np.maximum(np.einsum("iq,q", p, z * z) - mean * mean, _NARROWER**2))
            sd, known = np.where(p[:, 0] + p[:, -1] > _AT_THE_ENDS, _WIDER, sd), np.isfinite(mean)
            moved = np.where(known, centre + spread * mean, centre)
            found[name] = moved, np.where(known, spread * sd, spread).clip(1e-150 + 1e-14 * abs(moved), 1e150)
        return found


class Measurement(NamedTuple):
    """One pass of inference on a grid."""

    log_z: Reals  # of each example, or their total
    beliefs: Mapping[str, Reals]  # [hidden entries, nodes], each row in proportion to its posterior
    extra: Any = None  # whatever else the caller wants of that pass


Measure = Callable[[Grid], Measurement]


@dataclass(frozen=True, eq=False)
class Quadrature:
    """A grid, with what was known when it was last checked."""

    grid: Grid
    tolerance: float
    checked: Moments | None = None  # the posterior then
    error: float = math.inf  # by how much the log likelihood moved with more nodes

    @staticmethod
    def of(reals: HiddenReals, weights: Reals | None = None) -> Quadrature:
        """The quadrature before any pass. `weights` are those of the examples in a total."""
        moments = {name: (np.zeros(marks.sum()), np.ones(marks.sum())) for name, marks in reals.marks.items()}
        scale = math.sqrt(reals.batch.count) if weights is None else math.sqrt(np.square(weights).sum())
        return Quadrature(Grid(reals, hermite(COUNTS[0]), moments), _TOLERANCE * scale)

    @property
    def doubt(self) -> str | None:
        if self.error <= _KEPT * self.tolerance:
            return None
        hidden = ", ".join(f"`{name}`" for name in self.grid.moments)
        return (
            f"the integral over {hidden} has not settled: with up to {self.grid.count} nodes, the log likelihood "
            f"still moves by {self.error:.2g}"
        )

    def settled(self, measure: Measure) -> tuple[Quadrature, Measurement]:
        """One that suits the present weights, and its pass.

        Nodes stay where they are while they serve, so that near a minimum a loss is one smooth function.
        """
        old = measure(self.grid)
        posterior = self.grid.posterior(old.beliefs)
        if self.checked and _distance(posterior, self.checked) < _DRIFTED:
            return self, old
        fewest, *more = _counts(self.grid.reals)
        grid, found, posterior = _centred(replace(self.grid, rule=hermite(fewest), moments=posterior), measure, _SEARCH)
        for count in more:
            finer, best, posterior = _centred(Grid(grid.reals, hermite(count), posterior), measure, _REFINEMENT)
            if (error := _difference(best, found)) <= self.tolerance:
                break
            grid, found = finer, best
        own = _difference(best, old)
        if self.checked and self.grid.count <= finer.count and own <= _KEPT * self.tolerance:
            return replace(self, checked=self.grid.posterior(old.beliefs), error=max(own, error)), old
        return Quadrature(grid, self.tolerance, grid.posterior(found.beliefs), error), found


def _counts(reals: HiddenReals) -> list[int]:
    """The numbers of nodes whose tables fit in memory, and at least two."""
    cells = sum(map(len, reals.marks.values()))
    return [*COUNTS[:2], *(count for count in COUNTS[2:] if count**reals.linked <= min(_JOINT, _ENTRIES / cells))]


def _centred(grid: Grid, measure: Measure, passes: int) -> tuple[Grid, Measurement, Moments]:
    """(the grid moved onto the posterior, its pass, the posterior's moments)."""
    near = 0
    while True:
        posterior = grid.posterior((found := measure(grid)).beliefs)
        distance = _distance(posterior, grid.moments)
        passes, near = passes - 1, near + (distance < _FAR)
        if not passes or distance < _CENTRED or near == _REFINEMENT:
            return grid, found, posterior
        grid = replace(grid, moments=posterior)


def _distance(a: Moments, b: Moments) -> float:
    pairs = ((*a[name], *b[name]) for name in a)
    return max(float(np.maximum(abs(m - n) / t, abs(np.log(s / t))).max()) for m, s, n, t in pairs)


def _difference(a: Measurement, b: Measurement) -> float:
    """Beyond rounding. Examples that both find impossible agree."""
    differ = a.log_z != b.log_z
    gaps = abs(a.log_z[differ] - b.log_z[differ])
    return float(np.sqrt(np.square(gaps[gaps > 1e-12 * np.minimum(abs(a.log_z), abs(b.log_z))[differ]]).sum()))


def completed(program: Program, batch: Batch) -> Batch:
    """The batch with an arbitrary value within its range for each hidden real, for work that needs any."""
    if (reals := HiddenReals.of(program, batch)) is None:
        return batch
    draw = np.random.default_rng(0).standard_normal
    return reals.filled({name: onto(draw(int(m.sum())), *reals.supports[name])[0] for name, m in reals.marks.items()})
