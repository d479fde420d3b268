"""Queries on an example that has hidden reals. Each is asked of the model in which their nodes are labels."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fgc import results
from fgc.base.errors import ConvergenceWarning, caller_level
from fgc.compiler.grounding.hidden_reals import HiddenReals
from fgc.compiler.ir import hidden_reals as names
from fgc.posterior import Posterior
from fgc.runtime.core.options import Options
from fgc.runtime.core.report import Report
from fgc.runtime.exact.quadrature import Grid, Quadrature, Rule, even, onto
from fgc.state import ModelState

if TYPE_CHECKING:
    from fgc.compiler.plan import Plan

R = TypeVar("R", results.Marginals, results.Table, results.Assignment, results.Estimate, results.Samples)

_ENTRIES = 2**23  # of the tables over an even rule
_FEWEST, _MOST, _DRAWN = 41, 2**16, 1000  # nodes of an even rule; the most for draws
_SETTLED, _FILTERED = 1e-8, 1e-6  # of a mean, or of 1; of a probability
_FAR = 1e4  # spreads


def posterior_of(model: ModelState, sources: Sequence[Any], reading: Mapping[str, Any] = {}) -> Posterior:
    """The posterior given the sources, with any hidden reals integrated out."""
    plain = Posterior(model, sources, reading, of=posterior_of)
    reals = HiddenReals.of(plain._program, plain._batch)
    return plain if reals is None else IntegratedPosterior(plain, reals)


class IntegratedPosterior(Posterior):
    """A query that it leaves to `Posterior`, such as `top`, needs the values of the hidden reals, and says so."""

    def __init__(self, plain: Posterior, reals: HiddenReals) -> None:
        vars(self).update(vars(plain))
        self._reals, self._quadrature = reals, list[Quadrature]()

    def marginals(self, *targets: str, **options: Any) -> results.Marginals:
        wanted = self._named(targets)
        found = self._asked(lambda on: on.marginals(*wanted, **options), options)
        return results.Marginals({target: found[target] for target in wanted}, self._example, found.report)

    def filter(self, *targets: str, along: str | None = None, **options: Any) -> results.Marginals:
        """Filters on ever denser nodes that reach far, since part of the evidence gives a wider posterior."""
        wanted, before, moved = self._named(targets), None, math.inf
        for count in self._counts:
            found = self._asked(lambda on: on.filter(*targets, along=along, **options), options, even(count, _FAR))
            now = {target: found[target] for target in found if target in wanted}
            if before is not None:
                moved = max((np.max(abs(now[each] - before[each]), initial=0) for each in now), default=0)
            if moved <= _FILTERED:
                return results.Marginals(now, self._example, found.report)
            before = now
        doubt = f"the integral has not settled: with up to {count} nodes, a probability still moves by {moved:.2g}"
        return results.Marginals(now, self._example, _doubted(found.report, doubt))

    def joint(self, *targets: str, **options: Any) -> results.Table:
        return self._asked(lambda on: on.joint(*self._named(targets), **options), options)

    def map(self, *targets: str, **options: Any) -> results.Assignment:
        """The most probable labels of the targets, with the hidden reals integrated out."""
        if not (wanted := self._named(targets)):
            return super().map(**options)
        return replace(self._asked(lambda on: on.map(*wanted, **options), options), example=self._example)

    def log_z(self, **options: Any) -> results.Estimate:
        return replace(self._asked(lambda on: on.log_z(**options), options), lower=None, upper=None)

    def log_prob(self, assignment: Mapping[str, Any], **options: Any) -> results.Estimate:
        return replace(self._asked(lambda on: on.log_prob(assignment, **options), options), lower=None, upper=None)

    def plan(self, query: str = "marginals", **options: Any) -> Plan:
        return self._on(self._settled(options).grid).plan(query, **options)

    def expect(self, expression: str, **options: Any) -> results.Estimate:
        """The mean on ever denser nodes, since the expression may jump. Its last change is the standard error."""
        means = list[float]()
        for count in self._counts:
            found = self._asked(lambda on: on.expect(expression, **options), options, even(count))
            if found.stderr:  # from draws, whose error is the larger
                return found
            means.append(found.value)
            if len(means) > 2 and np.ptp(means[-3:]) <= _SETTLED * max(abs(found.value), 1.0):
                return replace(found, lower=None, upper=None)
        report = replace(found.report, exact=False)
        return results.Estimate(found.value, None, None, float(np.ptp(means[-3:])), report)

    def sample(self, n: int = 1, **options: Any) -> results.Samples:
        """A hidden real is drawn among dense nodes, and then evenly between the midpoints beside its node."""
        count, random = min(self._most, _DRAWN), np.random.default_rng([Options.of(**options).seed, 2])
        found, z = self._asked(lambda on: on.sample(n, **options), options, even(count)), even(count).z
        draws = {name: found[name] for name in found if name in self._program.schema.fields}
        for name, (centre, spread) in self._settled(options).grid.moments.items():
            marks, values = self._reals.marks[name], np.array(draws[name]).reshape(n, -1)
            places = np.reshape(found[names.node(name)], (n, -1))[:, marks] + random.uniform(
                -0.5, 0.5, (n, len(centre))
            )
            t = centre + spread * np.interp(places, np.arange(count), z)
            values[:, marks] = onto(t, *self._reals.supports[name])[0]
            draws[name] = values.reshape(draws[name].shape)
        return results.Samples(draws, self._example, found.report)

    @property
    def _most(self) -> int:
        """The count of nodes of the densest even rule."""
        cells = sum(math.prod(self._example.shape(name)) for name in self._program.random_variables)
        return int(np.clip((_ENTRIES / cells) ** (1 / self._reals.linked), _FEWEST, _MOST))

    @property
    def _counts(self) -> list[int]:
        """The numbers of nodes of ever denser even rules."""
        return [int(count) for count in np.geomspace(min(_FEWEST, self._most / 2), self._most, 6)]

    def _settled(self, options: Mapping[str, Any]) -> Quadrature:
        if not self._quadrature:
            self.model._warn_of_unset_weights()
            self._quadrature.append(self.model._predictor.quadrature(self._reals, Options.of(**options)))
        return self._quadrature[0]

    def _on(self, grid: Grid) -> Posterior:
        model = ModelState(self._reals.compiled, self.model._predictor.with_nodes(grid))
        return Posterior(model, (), batch=self._reals.with_nodes(grid.count))

    def _asked(self, query: Callable[[Posterior], R], options: Mapping[str, Any], rule: Rule | None = None) -> R:
        """The query's answer on the Gauss-Hermite nodes, or on those of another rule."""
        began, quadrature = time.perf_counter(), self._settled(options)
        grid = replace(quadrature.grid, rule=rule) if rule else quadrature.grid
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "these weights were never fitted")
            found = query(self._on(grid))
        report = replace(found.report, nodes=grid.count, seconds=time.perf_counter() - began)
        return replace(found, report=_doubted(report, quadrature.doubt) if quadrature.doubt else report)


def _doubted(report: Report, doubt: str) -> Report:
    warnings.warn(doubt, ConvergenceWarning, caller_level())
    return replace(report, exact=False).doubting(doubt)
