"""The size of each feature, and the features' covariance, under states that are drawn uniformly at random.

A probe is the difference of two random states' statistics, summed over the corpus. It needs no inference, and its
covariance is the Hessian of the likelihood at weights of 0. Probes are kept as rows, and never squared into that
matrix, so a column whose spread is a billionth of its mean is still told from the intercept. A regression that has
no such column needs no probes: the root of its Hessian serves.

A score that is not linear has its slopes at the start for features. It may read no variable, as in a regression, so
there a probe also adds all entries of theta with random signs, whose covariance is the outer product of the gradients.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array
from fgc.base.records import changed
from fgc.base.team import Team
from fgc.compiler import ir
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.tables import UndefinedScore
from fgc.compiler.ir.program import Program
from fgc.runtime.core import scoring
from fgc.runtime.learning import regression, sufficient
from fgc.runtime.learning.coordinates import is_mapped
from fgc.runtime.learning.examples import variable_names
from fgc.runtime.learning.parameter_vector import Space, add_slopes
from fgc.runtime.learning.shard import Part

FEW = 200  # free weights, up to which their whole covariance is measured, and Newton's method is used
_BLOCK = 2048  # of more weights, those whose correlations are measured
_PROBES = 16
_TINY = 1e-9  # a share of the noise
_DRAWS, _LEAST_STATES = 16, 256  # a probe of a tiny graph sums up to that many draws, so as to reach every entry
_DENSE, _RARE = 0.05, 0.01  # the least variance of an indicator: for each variable, and in a whole corpus


class Probes(NamedTuple):
    variance: Array  # of each weight's statistic, in one example
    variables: float  # in one example
    rows: Array  # [probes, block]: `rows.T @ rows` estimates the covariance in one example


@dataclass(frozen=True, eq=False)
class FeatureMoments:
    """The corpus is probed at the first use. `summed` adds up a function of its parts."""

    compiled: Compiled
    space: Space
    summed: Callable[[Callable[[Part, Team], Array]], Array]
    total: float  # of the examples' weights
    few: int = FEW

    @property
    def program(self) -> Program:
        return self.compiled.program

    @property
    def whole(self) -> bool:
        """Whether `block` is every weight, with enough probes to span them."""
        return len(self.space) <= self.few and (self.program.is_linear or bool(self.curved.any()))

    @cached_property
    def hessian_cost(self) -> float | None:
        """In gradients, if the Hessian has a closed form that is much cheaper than differences."""
        if not self.compiled.is_regression:
            return None
        hessian, gradient = self.summed(regression.seconds).tolist()
        return hessian / gradient if hessian < gradient * (len(self.space) / 3 + 4) else None

    @cached_property
    def curved(self) -> Array:
        """bool, like x: whether a score is not linear in the weight, and its coordinate has the weight's own units."""
        weights = self.program.weights
        return self.space.by_name({name: w.nonlinear and not is_mapped(w) for name, w in weights.items()}) > 0

    def calmed(self) -> Space:
        """The space, with the noise in the start of each `curved` weight scaled down to a small change of the scores.

        Otherwise the weight of a column of years would begin where a sigmoid is flat, and stay there.
        """
        space, weights = self.space, self.program.weights
        unset = {
            name: weights[name] for name in space.unset if weights[name].nonlinear and not is_mapped(weights[name])
        }
        if not unset.keys() - sufficient.kinds(self.program)[0].keys():  # those start from the data
            return space
        noisy = space.by_name({name: name in unset for name in weights})
        level = space.by_name({name: float(unset[name].first_value(())) if name in unset else 0 for name in weights})
        noise, share = (space.start - level) * noisy, np.full(len(space), _TINY)
        with suppress(UndefinedScore):  # the learner says where
            for _ in range(2):  # a product of two weights shows its size only in the second round
                tried = replace(space, start=space.start - (1 - share) * noise)
                variance, variables, _ = replace(self, space=tried, few=0).probes
                share = np.sqrt(variables / np.maximum(variance, variables))
            return replace(space, start=space.start - (1 - share) * noise)
        return space

    @cached_property
    def indicators(self) -> Array:
        """bool, like x: whether the feature only counts, and so has no units."""
        measured = set[str]()
        for term in self.compiled.terms:
            curved = (node.detail for node in term.coefficient.walk() if node.op == "weight")
            measured |= {name for name in curved if not self.program.weights[name].nonlinear}
            if term.weight and not _is_indicator(term.coefficient):
                measured.add(term.weight.detail)
        return (self.space.by_name({name: name not in measured for name in self.space.spans}) > 0) & ~self.curved

    @cached_property
    def _keyed(self) -> Array:
        return self.space.by_name({name: bool(weight.text_axes) for name, weight in self.program.weights.items()}) > 0

    @cached_property
    def block(self) -> Array:
        """The places whose covariance is measured: those of small tables first, and then the most frequent keys."""
        if self.whole:
            return np.arange(len(self.space))
        if self.indicators.all():
            return np.arange(0)
        table = self.space.by_name({name: span.stop - span.start for name, span in self.space.spans.items()})
        return np.sort(np.lexsort([-self.space.counts, np.where(self._keyed, np.inf, table)])[:_BLOCK])

    @cached_property
    def probes(self) -> Probes:
        if self.whole and self.hessian_cost is not None:
            covariance = self.summed(partial(regression.hessian, space=self.space, x=None)) / self.total
            if found := regression.spectrum(covariance, self.sampled):
                rows = (found.vectors * np.sqrt(found.values)).T * found.size
                return Probes(covariance.diagonal(), float(self.summed(_variables)) / self.total, rows)
        size, spare = len(self.space), _PROBES // 2 if self.curved.any() else 2 * _PROBES  # slopes are probed often
        count = 2 * size + spare if self.whole else _PROBES
        sums = self.summed(
            partial(_probe, space=self.space, block=self.block, count=count, curved=bool(self.curved.any()))
        )
        rows = sums[size + 1 :].reshape(count, len(self.block)) / np.sqrt(count * self.total)
        with np.errstate(over="ignore"):
            variance = sums[:size] / (count * self.total)
            variance[self.block] = (rows**2).sum(axis=0)
        if not np.isfinite(variance).all():  # the optimiser reports the overflow
            variance, rows = np.ones(size), np.zeros_like(rows)
        return Probes(variance, max(float(sums[size]) / self.total, 1e-9), rows)

    def sampled(self) -> Array:
        """[probes, x]: a few, of all weights."""
        size = len(self.space)
        sums = self.summed(partial(_probe, space=self.space, block=np.arange(size), count=_PROBES, curved=False))
        return sums[size + 1 :].reshape(_PROBES, size)

    def damped(self, more: Array) -> FeatureMoments:
        """With that much more variance in each feature, of a `whole` space."""
        variance, variables, rows = self.probes
        return changed(self, probes=Probes(variance + more, variables, np.vstack([rows, np.diag(more**0.5)[more > 0]])))

    def units(self, l2: Array) -> Array:
        """A moderate change in each weight: about 1 over the size of its feature where that is not 0.

        Each is a power of 2, so that bounds survive a change of units exactly.
        """
        variance, variables, _ = self.probes
        missed = (self.space.counts / self.total) ** 2 * self.total * self._keyed  # a rare key that no probe drew
        variance = np.where(variance > 0, variance, missed) + l2
        least = np.where(self._keyed, _RARE / self.total, _DENSE * variables) * ~self.indicators
        ratio = np.divide(variance.clip(least, variables), variance, out=np.ones(len(l2)), where=variance > 0)
        units: Array = 2.0 ** np.round(np.log2(ratio) / 2)
        return units


def _is_indicator(node: ir.Node) -> bool:
    if node.op == "const":
        return abs(node.detail) in (0, 1)
    passes_on = node.op in ("*", "neg", "real", "int", "if")
    return node.type == ir.BOOL or (passes_on and all(map(_is_indicator, node.args)))


def _variables(part: Part, _: Team) -> Array:
    part = part.completed
    return np.asarray(part.totals[part.ground.graph.example].sum())


def _probe(part: Part, team: Team, *, space: Space, block: Array, count: int, curved: bool) -> Array:
    """End to end: each weight's sum of squared probes, the weighted count of variables, and the block's probes."""
    part = part.completed
    problem, binding, graph = part.problem(team), space.bind(part.ground.keys), part.ground.graph
    columns = map(part.batch.columns.get, variable_names(part.compiled.program.schema))
    labels = [zlib.crc32(column.values.astype(np.int64).tobytes()) for column in columns if column]
    random = np.random.default_rng([0, *labels])  # parts of one shape must not draw alike
    draws = min(max(_LEAST_STATES // max(graph.variables, 1), 1), _DRAWS)
    shares = np.repeat([[1], [-1]], draws, axis=0) * np.sqrt(part.totals / (2 * draws))
    mu, size = np.empty(part.ground.size), np.sqrt(part.totals.mean())
    allowed: Array | None = None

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
        add_slopes(probe, binding.places, binding.differentiate(difference, space.start)[1])
        row[:] = probe[block]
        with np.errstate(over="ignore"):
            squares += probe**2
    return np.concatenate([squares, [_variables(part, team)], rows.ravel()])
