"""Exact inference on a ground graph of chains: its tables become the weights of one generic model, which is emitted."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import NoReturn

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals, binned
from fgc.base.errors import ModelError, Source
from fgc.base.jit import inline, kernel
from fgc.base.team import Team
from fgc.compiler.analysis.linear_chains import Chains, Views
from fgc.compiler.batch import Batch, Column
from fgc.compiler.checker.statements import check
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.derived import Stage
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.schedule.plates import Schedule, schedule
from fgc.runtime.exact.batches import Declined
from fgc.runtime.exact.bindings import Functions
from fgc.runtime.exact.scheduled import Scheduled

_MODEL = """
size n, K, rows, kinds
data row[n]: rows
data kind[n]: kinds
var y[n]: K
weight own[rows, K]
factor for i: own[row[i], y[i]]
"""


@cache
def _schedule(order: int, keyed: bool) -> Schedule:
    def no_file(*_: object) -> NoReturn:
        raise AssertionError

    states = ", ".join(["kind[i]"] * keyed + [f"y[i - {lag}]" for lag in range(order, 0, -1)] + ["y[i]"])
    links = f"weight link[{'kinds, ' * keyed}{', '.join('K' * (order + 1))}]\nfactor for i: link[{states}]\n"
    compiled = Compiled(check(Source("a chain", _MODEL + links * bool(order)), {}, no_file, no_file))
    return schedule(compiled.program, compiled.terms, frozenset(), None)


@contextmanager
def _finite() -> Iterator[None]:
    """No entry of theta is NaN or +inf, so only a sum of them can be."""
    try:
        yield
    except Declined:
        raise ModelError("the scores of some factors add up to +inf", hint="scale the weights down") from None


class LinearChains:
    """Each chain is an example of the generic model."""

    def __init__(self, chains: Chains) -> None:
        self.chains, self.graph, count = chains, chains.graph, len(chains.lengths)
        self._own, self._unary = chains.own()
        self._example = np.empty(count, np.int64)
        self._example[chains.chain] = self.graph.example
        rows, labels, links = int(chains.bounds[-1]), chains.labels, chains.tables if chains.order else None
        self._links = links and links[0]
        self._shapes = {"own": (rows, labels), **({"link": (chains.kinds, chains.clique)} if links else {})}
        shared = {"K": labels, "rows": rows, "kinds": max(chains.kinds, 1)}
        sizes = {"n": chains.lengths, **{name: np.full(count, size) for name, size in shared.items()}}
        columns = {"row": np.arange(rows), "kind": links[1] if links else np.zeros(rows, np.int64)}
        inputs = Inputs(Batch(count, sizes, {name: Column(each, chains.bounds) for name, each in columns.items()}), {})
        functions = Functions(_schedule(chains.order, chains.kinds > 1), {}, {"y": labels}, self._shapes)
        seconds, longest = float(chains.costs().sum()), int(chains.lengths.max())
        self._engine = Scheduled(functions, inputs, ["y"], chains.repeats, seconds, longest, 0.0, Stage((), inputs), "")

    @_finite()
    def log_z(self, theta: Reals, team: Team) -> Reals:
        return self._by_example(self._engine.log_z(self._weights(theta), team))

    @_finite()
    def gradient(self, theta: Reals, mu: Reals, weights: Reals, team: Team, tables: bool) -> Reals:
        scores, shares = self._weights(theta), weights[self._example]
        if not tables:
            found, totals = self._engine.marginals(scores, team)
            log_z = self._by_example(totals)
            scale = np.where(log_z > -np.inf, weights, 0.0)[self.graph.example]
            self._add(self._own._replace(scale=scale), found["y"], mu)
            return log_z
        beliefs = {name: np.zeros(shape) for name, shape in self._shapes.items()}
        log_z = self._by_example(totals := self._engine.gradient(scores, beliefs, shares, team))
        if shares[(totals > -np.inf) & (log_z[self._example] == -np.inf)].any():
            # The other chains of an impossible example must add nothing.
            return self.gradient(theta, mu, np.where(log_z > -np.inf, weights, 0.0), team, tables)
        for name, views in self._views:
            self._add(views, beliefs[name], mu)
        return log_z

    @_finite()
    def max_marginals(self, theta: Reals, team: Team) -> tuple[Reals, Reals]:
        """(like theta: the loss against the best score that each state forces, the best scores)."""
        (found, best), losses = self._engine.losses(self._weights(theta), team), np.zeros(len(theta))
        self._add(self._own, found["y"], losses)
        return losses, self._by_example(best)

    @_finite()
    def map(self, theta: Reals, team: Team) -> tuple[Integers32, Reals]:
        found, best = self._engine.map(self._weights(theta), team)
        return found["y"][self.chains.row].astype(np.int32), self._by_example(best)

    @_finite()
    def sample(self, theta: Reals, count: int, seed: int, team: Team) -> tuple[Integers32, Reals]:
        found, log_z = self._engine.draws(self._weights(theta), count, seed, team)
        return found["y"].astype(np.int32).take(self.chains.row, axis=1), self._by_example(log_z)

    @cached_property
    def _views(self) -> list[tuple[str, Views]]:
        return [("own", self._own), ("own", self._unary), *([("link", self._links)] if self._links else [])]

    @cached_property
    def _lacking(self) -> Integers:
        """The entries of `own` whose labels the row's variable does not have."""
        card = np.ones(self.chains.bounds[-1], np.int32)
        card[self.chains.row] = self.graph.card
        short = np.flatnonzero(card < self.chains.labels)
        row, label = np.nonzero(card[short, None] <= np.arange(self.chains.labels))
        found: Integers = short[row] * self.chains.labels + label
        return found

    def _weights(self, theta: Reals) -> dict[str, Reals]:
        found = {name: np.zeros(shape) for name, shape in self._shapes.items()}
        found["own"].reshape(-1)[self._lacking] = -np.inf
        for name, views in self._views:
            _gather(views, self.chains.labels, theta, found[name].reshape(-1))
        return found

    def _add(self, views: Views, beliefs: Reals, mu: Reals) -> None:
        _scatter(views, self.chains.labels, mu, beliefs.reshape(-1))

    def _by_example(self, totals: Reals) -> Reals:
        return binned(self._example, totals, self.graph.examples)


@inline
def _lines(views: Views, v: int) -> int:
    """How many a view has along its last axis."""
    count = 1
    for axis in range(views.extent.shape[1] - 1):
        count *= views.extent[v, axis]
    return count


@inline
def _line(views: Views, labels: int, v: int, line: int) -> tuple[int, int]:
    """Where one begins: (in theta, in the tables)."""
    source, target, step = views.base[v], 0, labels
    for axis in range(views.extent.shape[1] - 2, -1, -1):
        line, state = line // views.extent[v, axis], line % views.extent[v, axis]
        source, target, step = source + state * views.stride[v, axis], target + state * step, step * labels
    return source, views.row[v] * step + target


@kernel
def _gather(views: Views, labels: int, theta: Reals, tables: Reals) -> None:
    for v in range(len(views.row)):
        scale, stride = views.scale[v], views.stride[v, -1]
        for line in range(_lines(views, v)):
            source, target = _line(views, labels, v, line)
            for k in range(views.extent[v, -1]):
                tables[np.uint64(target + k)] += scale * theta[np.uint64(source + k * stride)]


@kernel
def _scatter(views: Views, labels: int, mu: Reals, tables: Reals) -> None:
    """The transpose."""
    for v in range(len(views.row)):
        scale, stride = views.scale[v], views.stride[v, -1]
        for line in range(_lines(views, v)):
            source, target = _line(views, labels, v, line)
            for k in range(views.extent[v, -1]):
                mu[np.uint64(source + k * stride)] += scale * tables[np.uint64(target + k)]
