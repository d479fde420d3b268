"""Examples that differ only in their labels, such as the rows of a network or the sites of a phylogeny.

One of them is grounded without evidence, and stands for all. `Lanes` plans its graph once.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from fgc.base.arrays import Array, Integers, Integers32, Reals, owners
from fgc.base.errors import ModelError
from fgc.base.jit import kernel
from fgc.base.simd import LANES
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import analyse
from fgc.compiler.analysis.tape import MOST_PRODUCTS
from fgc.compiler.batch import AMONG, MISSING, Batch, Column, Repeated
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.calls import Weights, prepared
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.grounding.inputs import read_only
from fgc.compiler.grounding.keys import Keys
from fgc.compiler.grounding.layout import Layout
from fgc.compiler.schema import Schema
from fgc.runtime.exact.batches import Declined
from fgc.runtime.exact.lanes import Evidence, Lanes

_CHANGES = 2**22  # entries of theta, for all the directions that are taken together
_SAMPLE = 4000  # variables of the examples that are conditioned one by one, to learn what that costs
_SECONDS_PER_BATCH, _SECONDS_PER_NODE = 1e-3, 5e-8  # to ground it; for each variable and factor of each example


class SharedGraph:
    """A `BatchEngine`, which answers for the `wanted` variables. `ground` is the first example's, without labels."""

    def __init__(self, ground: Ground, batch: Batch, wanted: Collection[str]) -> None:
        blank = np.zeros(ground.graph.variables, bool)
        for name in ground._unscored:
            blank[ground.layout.span(name)] = True
        self.ground, self._wanted, self.lanes = (
            ground,
            wanted,
            Lanes(ground.graph, _evidence(ground.layout, batch), blank),
        )
        self.shapes: Mapping[str, tuple[int, ...]] = ground.shapes
        self.width, self.seconds = self.lanes.width, self.lanes.seconds

    @cached_property
    def _decoder(self) -> Lanes:
        return Lanes(self.lanes.graph, self.lanes.evidence)

    def directed_log_z(self) -> Reals:
        return self.ground.directed_log_z().repeat(self.lanes.count)

    def log_z(self, weights: Weights, team: Team) -> Reals:
        return self.lanes.log_z(self._theta(weights, team), team)

    def gradient(self, weights: Weights, gradient: Weights, shares: Reals, team: Team) -> Reals:
        mu = np.zeros(self.ground.size)
        log_z = self.lanes.gradient(self._theta(weights, team), mu, shares, team)
        self.ground.pull(mu, gradient, team, weights)
        return log_z

    def counts(self, weights: Weights, above: Weights, below: Weights, shares: Reals, team: Team) -> Reals:
        mu = np.zeros(self.ground.size)
        log_z = self.lanes.gradient(self._theta(weights, team), mu, shares, team)
        self.ground.tally(mu, weights, above, below)
        return log_z

    def curvature(self, weights: Weights, directions: Weights, products: Weights, shares: Reals, team: Team) -> Reals:
        """H v = pull(covariance(push v)) + curve(mu, v)."""
        ground, weights, mu = self.ground, prepared(weights), np.zeros(self.ground.size)
        theta, count = self._theta(weights, team), len(next(iter(directions.values()), ()))
        log_z, together = self.lanes.gradient(theta, mu, shares, team), max(_CHANGES // ground.size, LANES)
        for first in range(0, count, together):
            some = range(first, min(first + together, count))
            along = [prepared({name: each[k, ...] for name, each in directions.items()}) for k in some]
            changes = np.zeros((len(some), ground.size))
            for direction, change in zip(along, changes, strict=True):
                ground.push(weights, direction, change)
            changes[:, theta == -np.inf] = 0.0
            for k, direction, found in zip(
                some, along, self.lanes.covariance(theta, changes, shares, team), strict=True
            ):
                product = {name: each[k, ...] for name, each in products.items()}
                ground.pull(found, product, team, weights)
                ground.curve(mu, weights, direction, product)
        return log_z

    def marginals(self, weights: Weights, team: Team) -> tuple[dict[str, Reals], Reals]:
        layout, (found, log_z) = self.ground.layout, self._decoder.marginals(self._theta(weights, team), team)
        return {name: found[:, layout.own_scores(name)].ravel() for name in self._wanted}, log_z

    def map(self, weights: Weights, team: Team) -> tuple[dict[str, Integers], Reals]:
        layout, (states, scores) = self.ground.layout, self._decoder.map(self._theta(weights, team), team)
        return {name: states[:, layout.span(name)].ravel() for name in self._wanted}, scores

    def _theta(self, weights: Weights, team: Team) -> Reals:
        try:
            return self.ground.problem(weights, team).theta
        except ModelError:
            raise Declined from None


def shared_graph(
    compiled: Compiled, batch: Batch, keys: Mapping[str, Keys], wanted: Collection[str], memory: float
) -> SharedGraph | None:
    """The engine for that batch, if its examples share a graph and conditioning each of them would cost more."""
    schema = compiled.program.schema
    if compiled.global_terms or not alike(schema, batch):
        return None
    labelled = [name for name, field in schema.fields.items() if field.role == "var"]
    ground = Ground(compiled, batch.without(labelled).take(np.zeros(1, np.int64)), keys)
    if ground.size > MOST_PRODUCTS:
        return None
    engine = SharedGraph(ground, batch, wanted)
    if engine.lanes.seconds == np.inf or engine.lanes.bytes > memory:
        return None
    grounding = _SECONDS_PER_BATCH + _SECONDS_PER_NODE * batch.count * (ground.graph.variables + ground.graph.factors)
    sample = min(max(_SAMPLE // ground.graph.variables, 4), batch.count)
    if (rest := (engine.lanes.seconds - grounding) * sample / batch.count) <= 0:
        return engine
    some = Ground(compiled, batch.take(np.linspace(0, batch.count - 1, sample).astype(np.int64)), keys)
    conditioned = some.graph.condition(some.layout.observed()[0])
    return engine if rest < analyse(conditioned, seconds=rest, memory=memory).seconds else None


def alike(schema: Schema, batch: Batch) -> bool:
    """Whether all examples have the same sizes and data, and so differ only in the labels of discrete variables."""
    data = [c for name, c in batch.columns.items() if name not in schema.fields or schema.fields[name].role != "var"]
    if not all(_repeats(size, batch.count) for size in batch.sizes.values()):
        return False
    for column in (each for each in (*data, *batch.names.values()) if not isinstance(each, Repeated)):
        counts = None if column.item_start is None else np.diff(column.item_start)
        parts = (column.values, counts, column.items, column.amounts)
        if not all(part is None or _repeats(part, batch.count) for part in parts):
            return False
    return True


def _repeats(values: Array, count: int) -> bool:
    """Whether they are `count` copies of one run. NaN equals itself."""
    run, rest = divmod(len(values), count)
    bits = values.view(np.int64) if values.dtype == np.float64 else values
    return (
        not rest
        and np.array_equal(bits[:run], bits[run : 2 * run])
        and np.array_equal(bits[run:], bits[: len(bits) - run])
    )


@kernel
def _transpose(values: Integers, codes: Integers32) -> None:
    """Transposes a column's values to [cells, examples], a cache line at a time.

    Whatever is not a state becomes MISSING.
    """
    cells, count = codes.shape
    for first in range(0, count, LANES):
        for cell in range(cells):
            for example in range(first, min(first + LANES, count)):
                codes[cell, np.uint64(example)] = max(values[np.uint64(example * cells + cell)], MISSING)


def _evidence(layout: Layout, batch: Batch) -> Evidence:
    """`layout` is that of one example."""
    spans = {name: layout.span(name) for name in layout.fields if name in batch.columns}
    variables = np.array([v for span in spans.values() for v in range(span.start, span.stop)], np.int64)
    codes, soft, level = np.empty((len(variables), batch.count), np.int32), np.zeros(0), np.zeros(())
    for name, span in spans.items():
        column, own = batch.columns[name], codes[slice(*np.searchsorted(variables, [span.start, span.stop]))]
        _transpose(read_only(column.values, np.int64), own)
        if column.item_start is not None and len(among := np.flatnonzero(column.values == AMONG)):
            logs = _likelihoods(column, among, int(layout.card[span.start]))
            peaks, (example, cell) = logs.max(axis=1), np.divmod(among, len(own))
            own[cell, example] = -2 - len(soft) - logs.shape[1] * np.arange(len(among))
            soft, level = np.append(soft, logs - peaks[:, None]), level + np.bincount(example, peaks, batch.count)
    return Evidence(variables, codes, soft, level)


def _likelihoods(column: Column, among: Integers, labels: int) -> Reals:
    """[those cells, labels], in logarithms."""
    assert column.item_start is not None and column.items is not None
    cell, found = owners(column.item_start), np.zeros((len(among), labels))
    kept = column.values[cell] == AMONG
    found[np.searchsorted(among, cell[kept]), column.items[kept]] = (
        1 if column.amounts is None else column.amounts[kept]
    )
    with np.errstate(divide="ignore"):
        return np.log(found)
