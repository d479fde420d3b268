"""What scales a first-order method: the size of each feature, and the features' covariance, under random states.

A probe is the difference of two random states' statistics, summed over the corpus. It needs no inference, and its
covariance is the Hessian of the likelihood at weights of 0. Probes are kept as rows, and never squared into that
matrix, so a column whose spread is a billionth of its mean is still told from the intercept.

A score that is not linear has its slopes at the start for features. It may read no variable, as in a regression, so
there a probe also adds all entries of theta with random signs, whose covariance is the outer product of the gradients.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Integers, Reals
from fgc.base.team import Team
from fgc.compiler import ir
from fgc.compiler.grounding.calls import Weights
from fgc.runtime.core import scoring
from fgc.runtime.learning.examples import variable_names
from fgc.runtime.learning.objective import Task
from fgc.runtime.learning.parameter_vector import Space, add_slopes
from fgc.runtime.learning.shard import Part
from fgc.runtime.learning.transforms import IDENTITY

_FEW = 200  # free weights, up to which their whole covariance is measured
_BLOCK = 2048  # of more weights, those whose correlations are measured
_PROBES = 16
_DRAWS, _LEAST_STATES = 16, 256  # a probe of a tiny graph sums up to that many draws, so as to reach every entry
_DENSE, _RARE = 0.05, 0.01  # the least variance of an indicator: for each variable, and in a whole corpus


class Probes(NamedTuple):
    variance: Reals  # of each weight's statistic, in one example
    variables: float  # in one example
    rows: Reals  # [probes, block]: `rows.T @ rows` estimates the covariance in one example


@dataclass(frozen=True, eq=False)
class FeatureMoments:
    """The features' moments at the point `start`. The corpus is probed at the first use."""

    task: Task
    start: Reals

    @property
    def space(self) -> Space:
        return self.task.space

    @property
    def total(self) -> float:
        return self.task.counts.total

    @property
    def whole(self) -> bool:
        """Whether `block` is every weight, with enough probes to span them."""
        return len(self.space) <= _FEW and (self.task.program.is_linear or bool(self.curved.any()))

    @cached_property
    def curved(self) -> Flags:
        """Which entries of x some score is not linear in, among those whose coordinate has the weight's own units."""
        nonlinear = self.space.among([w.name for w in self.task.program.weights.values() if w.nonlinear])
        return np.asarray(nonlinear & (self.space.coordinates.kind == IDENTITY))

    @cached_property
    def indicators(self) -> Flags:
        """Which entries of x have features that only count, and so have no units."""
        measured, weights = set[str](), self.task.program.weights
        for term in self.task.compiled.terms:
            curved = (node.detail for node in term.coefficient.walk() if node.op == "weight")
            measured |= {name for name in curved if name in weights and not weights[name].nonlinear}
            if term.weight and not _is_indicator(term.coefficient):
                measured.add(term.weight.detail)
        return (self.space.by_name({name: name not in measured for name in self.space.spans}) > 0) & ~self.curved

    @cached_property
    def _keyed(self) -> Flags:
        return (
            self.space.by_name({name: bool(weight.text_axes) for name, weight in self.task.program.weights.items()}) > 0
        )

    @cached_property
    def block(self) -> Integers:
        """The places whose covariance is measured: those of small tables first, and then the most frequent keys."""
        if self.whole:
            return np.arange(len(self.space))
        if self.indicators.all():
            return np.arange(0)
        table = self.space.by_name({name: span.stop - span.start for name, span in self.space.spans.items()})
        return np.sort(np.lexsort([-self.space.counts, np.where(self._keyed, np.inf, table)])[:_BLOCK])

    @cached_property
    def probes(self) -> Probes:
        size, curved = len(self.space), bool(self.curved.any())
        count = 2 * size + 2 * _PROBES if self.whole else _PROBES
        probe = partial(_probe, space=self.space, x=self.start, block=self.block, count=count, curved=curved)
        sums = self.task.corpus.sum(probe)
        rows = sums[size + 1 :].reshape(count, len(self.block)) / np.sqrt(count * self.total)
        with np.errstate(over="ignore"):
            variance = sums[:size] / (count * self.total)
            variance[self.block] = (rows**2).sum(axis=0)
        if not np.isfinite(variance).all():  # the optimiser reports the overflow
            variance, rows = np.ones(size), np.zeros_like(rows)
        return Probes(variance, max(float(sums[size]) / self.total, 1e-9), rows)

    def units(self, l2: Reals) -> Reals:
        """A moderate change in each weight: about 1 over the size of its feature where that is not 0.

        Each is a power of 2, so that bounds survive a change of units exactly.
        """
        variance, variables, _ = self.probes
        missed = (self.space.counts / self.total) ** 2 * self.total * self._keyed  # a rare key that no probe drew
        variance = np.where(variance > 0, variance, missed) + l2
        least = np.where(self._keyed, _RARE / self.total, _DENSE * variables) * ~self.indicators
        ratio = np.divide(variance.clip(least, variables), variance, out=np.ones(len(l2)), where=variance > 0)
        units: Reals = 2.0 ** np.round(np.log2(ratio) / 2)
        return units


def _is_indicator(node: ir.Node) -> bool:
    if node.op == "const":
        return abs(node.detail) in (0, 1)
    passes_on = node.op in ("*", "neg", "real", "int", "if")
    return node.type == ir.BOOL or (passes_on and all(map(_is_indicator, node.args)))


def _probe(part: Part, team: Team, *, space: Space, x: Reals, block: Integers, count: int, curved: bool) -> Reals:
    """End to end: each weight's sum of squared probes, the weighted count of variables, and the block's probes."""
    part = part.completed
    problem, binding, graph = part.problem(team), space.bind(part.ground.keys), part.ground.graph
    columns = map(part.batch.columns.get, variable_names(part.compiled.program.schema))
    labels = [zlib.crc32(column.values.astype(np.int64).tobytes()) for column in columns if column]
    random = np.random.default_rng([0, *labels])  # parts of one shape must not draw alike
    draws = min(max(_LEAST_STATES // max(graph.variables, 1), 1), _DRAWS)
    shares = np.repeat([[1], [-1]], draws, axis=0) * np.sqrt(part.totals / (2 * draws))
    mu, size = np.empty(part.ground.size), np.sqrt(part.totals.mean())
    allowed: Flags | None = None
    w = space.coordinates.declared(x)

    def difference(weights: Weights, gradient: Weights) -> float:
        nonlocal allowed
        mu.fill(0.0)
        states = (random.random((2 * draws, graph.variables)) * graph.card).astype(np.int64)
        scoring.tally(problem, mu, states, shares)
        if curved:
            allowed = part.ground.fill(weights, team) > -np.inf if allowed is None else allowed
            np.multiply(mu + np.copysign(size, random.random(len(mu)) - 0.5), allowed, out=mu)
        part.ground.pull(mu, gradient, team, weights)
        return 0.0

    squares, rows, probe = np.zeros(len(space)), np.zeros((count, len(block))), np.empty(len(space))
    for row in rows:
        probe.fill(0.0)
        add_slopes(probe, binding.places, binding.differentiate(difference, w)[1])
        space.coordinates.pull(x, w, probe)
        row[:] = probe[block]
        with np.errstate(over="ignore"):
            squares += probe**2
    return np.concatenate([squares, [part.totals[graph.example].sum()], rows.ravel()])
