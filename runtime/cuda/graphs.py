"""A ground graph on the device, and the steps that every engine there shares.

A cell is one state of one variable: cell `place[v] + k`. Most kernels give a thread to each cell, so that neighbouring
threads read neighbouring numbers. theta is read where it lies, through the graph's strides, and all sums are float64.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from fgc.base.arrays import Array, offsets, owners
from fgc.compiler.analysis.forests import colours
from fgc.compiler.analysis.incidence import incidence
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import factors_of
from fgc.runtime.cuda.device import DeviceArray, Each, function, resident, upload, zeros


class Structure(NamedTuple):
    card: DeviceArray  # the arrays of `Graph` that have these names
    first: DeviceArray
    start: DeviceArray
    var: DeviceArray
    stride: DeviceArray
    base: DeviceArray
    scale: DeviceArray
    example: DeviceArray
    place: DeviceArray  # [variables + 1]
    variable: DeviceArray  # [cells]
    factor: DeviceArray  # [slots]
    unary_start: DeviceArray  # [variables + 1]: each variable's slots in factors over it alone
    unary: DeviceArray
    joint_start: DeviceArray  # [variables + 1]: its slots in the others
    joint: DeviceArray


def bytes_needed(graph: Graph) -> float:
    """For a `DeviceGraph`."""
    return 12.0 * int(graph.card.sum()) + 48.0 * graph.variables + 20.0 * len(graph.var) + 24.0 * graph.factors


def by_colour(graph: Graph) -> list[Array]:
    """The variables that have a choice, in groups of which no two members share a factor."""
    colour = np.where(graph.card > 1, colours(graph, incidence(graph)), -1)
    order = np.argsort(colour, kind="stable").astype(np.int32)[np.count_nonzero(colour < 0) :]
    return [group for group in np.split(order, np.flatnonzero(np.diff(colour[order])) + 1) if len(group)]


class DeviceGraph:
    """`load` sets `theta`, and `own`: each cell's own score with its unary factors'."""

    def __init__(self, graph: Graph) -> None:
        self.place, several = offsets(graph.card), np.diff(graph.start) > 1
        self.cells, unary, joint = int(self.place[-1]), incidence(graph, ~several), incidence(graph, several)
        numbering = (graph.example, self.place, owners(self.place), owners(graph.start))
        arrays = (*factors_of(graph), *numbering, unary.start, unary.slot, joint.start, joint.slot)
        self.structure, self.own = Structure(*map(upload, arrays)), zeros(self.cells)

    def load(self, theta: Any) -> None:
        self.theta = resident(theta)
        _gather_own(self.cells, self.structure, self.theta, self.own)

    def add_marginals(self, mu: DeviceArray, marginals: DeviceArray, weights: DeviceArray, tables: bool = True) -> None:
        """To the variables' own entries, and with `tables` to their unary factors'."""
        _scatter_own(self.cells, self.structure, marginals, weights, tables, mu)


@Each
def _gather_own(cell: int, graph: Structure, theta: DeviceArray, own: DeviceArray) -> None:
    v = graph.variable[cell]
    k = cell - graph.place[v]
    score = theta[graph.first[v] + k]
    for e in range(graph.unary_start[v], graph.unary_start[v + 1]):
        f = graph.factor[graph.unary[e]]
        score += graph.scale[f] * theta[graph.base[f] + k * graph.stride[graph.unary[e]]]
    own[cell] = score


@Each
def _scatter_own(
    cell: int, graph: Structure, marginals: DeviceArray, weights: DeviceArray, tables: bool, mu: DeviceArray
) -> None:
    v = graph.variable[cell]
    k, mass = cell - graph.place[v], weights[graph.example[v]] * marginals[cell]
    mu[graph.first[v] + k] += mass
    for e in range(graph.unary_start[v], graph.unary_start[v + 1] if tables else 0):
        f = graph.factor[graph.unary[e]]
        cuda.atomic.add(mu, graph.base[f] + k * graph.stride[graph.unary[e]], graph.scale[f] * mass)


@function
def sum_of_exps(values: DeviceArray, at: int, count: int) -> tuple[float, float]:
    """Of `values[at:at + count]`, as `accumulate` holds it."""
    peak, total = -math.inf, 0.0
    for k in range(at, at + count):
        peak, total = accumulate(peak, total, values[k])
    return peak, total


@function
def accumulate(peak: float, total: float, value: float) -> tuple[float, float]:
    """Adds exp(value) to a sum that is held as exp(peak) * total."""
    if value > peak:
        return value, total * math.exp(peak - value) + 1.0
    return peak, (total + math.exp(value - peak) if value > -math.inf else total)


@function
def logarithm(peak: float, total: float) -> float:
    return peak + math.log(total) if total > 0 else -math.inf


@function
def rows(graph: Structure, slot: int) -> tuple[int, int]:
    """A table at one state of `slot` is rows along another slot. Returns that slot, and the number of rows."""
    f, count = graph.factor[slot], 1
    along = slot + 1 if slot + 1 < graph.start[f + 1] else graph.start[f]
    for other in range(graph.start[f], graph.start[f + 1]):
        if other != slot and other != along:
            count *= graph.card[graph.var[other]]
    return along, count


@function
def row(graph: Structure, slot: int, k: int, along: int, number: int, logs: DeviceArray, at: DeviceArray) -> Any:
    """(where a row begins in theta, the sum of `logs[at[s] + state]` over the slots s that its number fixes)."""
    f, total = graph.factor[slot], 0.0
    address = graph.base[f] + k * graph.stride[slot]
    for other in range(graph.start[f], graph.start[f + 1]):
        if other != slot and other != along:
            card = graph.card[graph.var[other]]
            address += number % card * graph.stride[other]
            total += logs[at[other] + number % card]
            number //= card
    return address, total


@Each
def add_beliefs(
    f: int,
    graph: Structure,
    theta: DeviceArray,
    logs: DeviceArray,
    at: DeviceArray,
    log_z: DeviceArray,
    weights: DeviceArray,
    mu: DeviceArray,
) -> None:
    """Adds to mu a factor's belief: exp of its slots' summed `logs`, times exp(table - log_z) if that is given."""
    slot = graph.start[f]
    if graph.start[f + 1] == slot + 1 or (len(log_z) and log_z[f] == -math.inf):
        return
    weight = graph.scale[f] * weights[graph.example[graph.var[slot]]]
    along, count = rows(graph, slot)
    for k in range(graph.card[graph.var[slot]]):
        for number in range(count):
            address, rest = row(graph, slot, k, along, number, logs, at)
            for j in range(graph.card[graph.var[along]]):
                entry, value = address + j * graph.stride[along], rest + logs[at[slot] + k] + logs[at[along] + j]
                if len(log_z):
                    value += graph.scale[f] * theta[entry] - log_z[f]
                cuda.atomic.add(mu, entry, weight * math.exp(value))
