"""Mean field on a GPU: coordinate ascent, all the variables of one colour at once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import cuda

from fgc.base.arrays import Array, runs
from fgc.base.team import Team
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import by_example, most_likely, plain
from fgc.runtime.cuda import device, graphs
from fgc.runtime.cuda.device import DeviceArray, Each, download, function, upload, zeros
from fgc.runtime.cuda.graphs import DeviceGraph, Structure, add_beliefs, by_colour, logarithm, row, rows, sum_of_exps
from fgc.runtime.variational.schedule import Progress, iterate
from fgc.runtime.variational.starts import Start


class GPUMeanField:
    def __init__(self, graph: Graph, memory: float = math.inf) -> None:
        own = 32.0 * graph.card.sum(dtype=np.int64) + 8.0 * (len(graph.var) + graph.variables + graph.factors)
        device.reserve("mean field", graphs.bytes_needed(graph) + own, memory)
        self.graph, self._model, self._start = graph, DeviceGraph(graph), Start(graph, graph, memory)
        place = self._model.place
        self._colours = [upload(runs(place[group], graph.card[group])) for group in by_colour(graph)]
        self._at, self._field, self._change = upload(place[graph.var]), zeros(place[-1]), zeros(1)

    def run(self, theta: Any, iterations: int, tol: float, team: Team, states: Array | None = None) -> Progress:
        self._model.load(theta)
        q = np.empty(self._model.cells)
        if self._start.prepare(q, plain(device.if_forbidding(theta)), team, states):
            self._q, self._log_q = upload(q), upload(np.log(q, out=np.full(len(q), -np.inf), where=q > 0))

        def step() -> float:
            device.clear(1, self._change)
            for cells in self._colours:
                _gather(cells.size, cells, *self._beliefs(), self._model.own, self._field)
                _normalise(cells.size, cells, self._model.structure, self._field, self._q, self._log_q, self._change)
            return float(download(self._change)[0])

        return iterate(step, iterations, tol, team)

    def marginals(self) -> Array:
        return download(self._q)

    def log_z(self) -> Array:
        graph, model = self.graph, self._model
        of_variables, of_factors = zeros(graph.variables), zeros(graph.factors)
        _variable_terms(graph.variables, model.structure, model.own, self._q, self._log_q, of_variables)
        _factor_terms(graph.factors, *self._beliefs(), of_factors)
        return by_example(graph, download(of_variables), download(of_factors))

    def add_mu(self, mu: Any, weights: Array) -> None:
        model, each = self._model, upload(plain(weights))
        with device.updating(mu) as total:
            model.add_marginals(total, self._q, each)
            add_beliefs(self.graph.factors, model.structure, model.theta, self._log_q, self._at, zeros(0), each, total)

    def decode(self) -> Array:
        return most_likely(self.graph.card, self.marginals())

    def _beliefs(self) -> tuple[Any, ...]:
        return self._model.structure, self._model.theta, self._q, self._log_q, self._at


@function
def _average(
    graph: Structure, theta: DeviceArray, q: DeviceArray, log_q: DeviceArray, at: DeviceArray, slot: int, k: int
) -> float:
    """A factor's expected score, given the state k of one slot. It is -inf if any entry with mass is."""
    along, count = rows(graph, slot)
    total = 0.0
    for number in range(count):
        address, log_mass = row(graph, slot, k, along, number, log_q, at)
        mass = math.exp(log_mass)
        for j in range(graph.card[graph.var[along]] if log_mass > -math.inf else 0):
            if q[at[along] + j] > 0:
                entry = theta[address + j * graph.stride[along]]
                if entry == -math.inf:
                    return -math.inf
                total += mass * q[at[along] + j] * entry
    return float(graph.scale[graph.factor[slot]] * total)


@Each
def _gather(
    i: int,
    cells: DeviceArray,
    graph: Structure,
    theta: DeviceArray,
    q: DeviceArray,
    log_q: DeviceArray,
    at: DeviceArray,
    own: DeviceArray,
    field: DeviceArray,
) -> None:
    v, total = graph.variable[cells[i]], own[cells[i]]
    for e in range(graph.joint_start[v], graph.joint_start[v + 1]):
        total += _average(graph, theta, q, log_q, at, graph.joint[e], cells[i] - graph.place[v])
    field[cells[i]] = total


@Each
def _normalise(
    i: int,
    cells: DeviceArray,
    graph: Structure,
    field: DeviceArray,
    q: DeviceArray,
    log_q: DeviceArray,
    change: DeviceArray,
) -> None:
    """A variable that has no allowed state is left as it is."""
    cell, v = cells[i], graph.variable[cells[i]]
    peak, total = sum_of_exps(field, graph.place[v], graph.card[v])
    if total > 0:
        fresh = math.exp(field[cell] - peak) / total
        if fresh - q[cell] > change[0]:
            cuda.atomic.max(change, 0, fresh - q[cell])
        q[cell], log_q[cell] = fresh, logarithm(0.0, fresh)


@Each
def _variable_terms(
    v: int, graph: Structure, own: DeviceArray, q: DeviceArray, log_q: DeviceArray, out: DeviceArray
) -> None:
    for cell in range(graph.place[v], graph.place[v + 1]):
        if q[cell] > 0:
            out[v] += q[cell] * (own[cell] - log_q[cell])


@Each
def _factor_terms(
    f: int, graph: Structure, theta: DeviceArray, q: DeviceArray, log_q: DeviceArray, at: DeviceArray, out: DeviceArray
) -> None:
    slot = graph.start[f]
    for k in range(graph.card[graph.var[slot]] if graph.start[f + 1] > slot + 1 else 0):
        if q[at[slot] + k] > 0:
            out[f] += q[at[slot] + k] * _average(graph, theta, q, log_q, at, slot, k)
