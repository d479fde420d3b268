"""A ground graph's factors on the device: how engines read scores from theta, and add beliefs to mu."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from fgc.compiler.analysis.edges import Edges
from fgc.compiler.analysis.incidence import incidence
from fgc.compiler.graph import Graph, layout
from fgc.runtime.core import factor_tables
from fgc.runtime.cuda.device import DeviceArray, empty, upload, zeros
from fgc.runtime.cuda.kernels import MOST_BLOCKS, Each, function
from fgc.runtime.cuda.slices import WARP, locate

_COUNTED_ENTRIES = 2**22  # of all copies of the tables in which beliefs are counted


class OwnScores(NamedTuple):
    """Each variable's own entries of theta, and the factors over it alone: start[v]..start[v + 1] - 1."""

    card: DeviceArray
    first: DeviceArray
    example: DeviceArray
    start: DeviceArray
    base: DeviceArray
    stride: DeviceArray
    scale: DeviceArray


def own_scores(graph: Graph) -> OwnScores:
    start, factor, slot, _ = incidence(graph, np.diff(graph.start) == 1)
    integers = (graph.card, graph.first, graph.example, start, graph.base[factor], graph.stride[slot])
    return OwnScores._make([*(upload(array, np.int32) for array in integers), upload(graph.scale[factor], np.float64)])


def own_bytes(graph: Graph) -> float:
    return 16.0 * (graph.variables + int(np.count_nonzero(np.diff(graph.start) == 1)))


@function
def own_score(own: OwnScores, theta: DeviceArray, v: int, k: int) -> float:
    score = theta[own.first[v] + k]
    for e in range(own.start[v], own.start[v + 1]):
        score += own.scale[e] * theta[own.base[e] + k * own.stride[e]]
    return float(score)


@function
def add_own(own: OwnScores, v: int, k: int, mass: float, tables: bool, mu: DeviceArray) -> None:
    """Adds to a state's own entry of mu, and with `tables` to its unary factors' entries."""
    cuda.atomic.add(mu, own.first[v] + k, mass)
    for e in range(own.start[v], own.start[v + 1] if tables else 0):
        cuda.atomic.add(mu, own.base[e] + k * own.stride[e], own.scale[e] * mass)


@Each
def add_marginals(
    v: int, own: OwnScores, cells: DeviceArray, masses: DeviceArray, weights: DeviceArray, mu: DeviceArray
) -> None:
    """`masses` is sliced by `cells`, and in proportion to the marginals. A variable with no choice needs none."""
    cell, total, weight = locate(cells, v)[0], 0.0, weights[own.example[v]]
    for k in range(own.card[v]):
        total += masses[cell + WARP * k]
    for k in range(own.card[v]):
        share = masses[cell + WARP * k] / total if total > 0 else 1.0 if own.card[v] == 1 else 0.0
        add_own(own, v, k, weight * share, True, mu)


class Scopes(NamedTuple):
    """The factors over several variables. Factor f reads a dense table that begins at `base[f]`."""

    start: DeviceArray  # [factors + 1]
    base: DeviceArray
    scale: DeviceArray
    example: DeviceArray
    var: DeviceArray  # [slots]
    card: DeviceArray
    stride: DeviceArray


class JointTables:
    """The factors over several variables, which are those of `graph`, with one dense copy of each distinct table."""

    def __init__(self, whole: Graph) -> None:
        self.graph = graph = whole.with_factors(np.flatnonzero(np.diff(whole.start) > 1))
        edges = Edges(graph)
        start, self._address = factor_tables.entries(graph.with_factors(edges.shown))
        self.size, self.base = len(self._address), start[edges.view]
        self.stride = layout(graph.card, graph.start, graph.var)[0]  # [slots]
        self.exemplar = edges.shown[edges.view]  # [factors]: the first factor that has the same table
        self._copies = max(min(_COUNTED_ENTRIES // max(self.size, 1), MOST_BLOCKS, graph.factors), 1)
        self.bytes = 20.0 * graph.factors + 12.0 * len(graph.var) + (16.0 + 8.0 * self._copies) * self.size

    def upload(self) -> Scopes:
        graph, self._addresses = self.graph, upload(self._address, np.int32)
        slots = (graph.var, graph.card[graph.var], self.stride)
        factors = (upload(graph.start, np.int32), upload(self.base, np.int32), upload(graph.scale, np.float64))
        return Scopes(*factors, *(upload(array, np.int32) for array in (graph.factor_example, *slots)))

    def read(self, theta: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """(the tables, [1] the largest magnitude of a finite entry)."""
        tables, largest = empty(self.size), zeros(1)
        _read(self.size, self._addresses, theta, tables, largest)
        return tables, largest

    def new_counts(self) -> DeviceArray:
        """[copies, entries]: factors add their beliefs to different copies, so that few threads wait for one entry."""
        return zeros(self._copies * max(self.size, 1)).reshape(self._copies, max(self.size, 1))

    def add_counts(self, counts: DeviceArray, mu: DeviceArray) -> None:
        _add_counts(self.size * WARP, self._addresses, counts, mu)


@Each
def _read(i: int, address: DeviceArray, theta: DeviceArray, tables: DeviceArray, largest: DeviceArray) -> None:
    tables[i] = theta[address[i]]
    if largest[0] < abs(tables[i]) < math.inf:
        cuda.atomic.max(largest, 0, abs(tables[i]))


@Each
def _add_counts(i: int, address: DeviceArray, counts: DeviceArray, mu: DeviceArray) -> None:
    entry, total = i % len(address), 0.0
    for copy in range(i // len(address), len(counts), WARP):
        total += counts[copy, entry]
    if total != 0:
        cuda.atomic.add(mu, address[entry], total)


@function
def accumulate(peak: float, total: float, value: float) -> tuple[float, float]:
    """Adds exp(value) to a sum that is held as exp(peak) * total."""
    if value > peak:
        return value, total * math.exp(peak - value) + 1.0
    return peak, (total + math.exp(value - peak) if value > -math.inf else total)


@function
def logarithm(peak: float, total: float) -> float:
    return peak + math.log(total) if total > 0 else -math.inf
