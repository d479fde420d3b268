"""Belief propagation on a GPU, in log space. All messages are updated at once, with a thread for each entry."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from fgc.base.arrays import Array, offsets, owners
from fgc.base.team import Team
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import most_likely, plain
from fgc.runtime.cuda import device, graphs
from fgc.runtime.cuda.device import DeviceArray, Each, download, function, upload, zeros
from fgc.runtime.cuda.graphs import DeviceGraph, Structure, accumulate, add_beliefs, logarithm, row, rows, sum_of_exps
from fgc.runtime.variational.factor_messages import FLOOR, bethe
from fgc.runtime.variational.schedule import Progress, iterate

DAMPING = 0.5


class GPUMessages(NamedTuple):
    """Unary factors have none: they are part of the own scores."""

    at: DeviceArray  # [slots + 1]: where each slot's entries begin
    slot: DeviceArray  # [entries]
    message: DeviceArray
    cavity: DeviceArray
    fresh: DeviceArray
    total: DeviceArray  # [cells]


class GPUBeliefPropagation:
    def __init__(self, graph: Graph, maximum: bool = False, damping: float = DAMPING, memory: float = math.inf) -> None:
        arity = np.diff(graph.start)
        self._joint = np.repeat(arity > 1, arity)  # of each slot
        at, cells = offsets(graph.card[graph.var] * self._joint), int(graph.card.sum(dtype=np.int64))
        own = 28.0 * at[-1] + 16.0 * cells + 8.0 * (len(at) + graph.variables + graph.factors)
        device.reserve("belief propagation", graphs.bytes_needed(graph) + own, memory)
        self.graph, self.damping, self._maximum, self._model = graph, damping, maximum, DeviceGraph(graph)
        self._state = GPUMessages(upload(at), upload(owners(at)), *map(zeros, (at[-1], at[-1], at[-1], cells)))
        self._entries, self._change, self._zeros = int(at[-1]), zeros(1), np.zeros(0, np.int64)

    def run(self, theta: Any, iterations: int, tol: float, team: Team) -> Progress:
        model, state, forbidden = self._model, self._state, np.flatnonzero(device.if_forbidding(theta) == -np.inf)
        model.load(theta)
        if not np.array_equal(forbidden, self._zeros):  # what other zeros ruled out may be allowed now
            _allow(self._entries, state.message)
        self._zeros = forbidden
        _add_up(model.cells, model.structure, model.own, state)

        def step() -> float:
            device.clear(1, self._change)
            _send(self._entries, model.structure, model.theta, state, self._maximum)
            _damp(self._entries, state, float(self.damping), self._change)
            _add_up(model.cells, model.structure, model.own, state)
            return float(download(self._change)[0])

        return iterate(step, iterations, tol, team)

    def marginals(self) -> Array:
        return download(self._variable_beliefs()[0])

    def log_z(self) -> Array:
        degree = np.bincount(self.graph.var[self._joint], minlength=self.graph.variables)
        return bethe(self.graph, degree, download(self._variable_beliefs()[1]), download(self._factor_sums()))

    def add_mu(self, mu: Any, weights: Array) -> None:
        model, state, each = self._model, self._state, upload(plain(weights))
        with device.updating(mu) as total:
            model.add_marginals(total, self._variable_beliefs()[0], each)
            arguments = (model.structure, model.theta, state.cavity, state.at, self._factor_sums(), each, total)
            add_beliefs(self.graph.factors, *arguments)

    def decode(self) -> Array:
        """Each variable's best state by itself. Where beliefs tie, the states may not fit together."""
        return most_likely(self.graph.card, self.marginals())

    def _variable_beliefs(self) -> tuple[DeviceArray, DeviceArray]:
        marginals, log_z = zeros(self._model.cells), zeros(self.graph.variables)
        _normalise(self.graph.variables, self._model.structure, self._state.total, marginals, log_z)
        return marginals, log_z

    def _factor_sums(self) -> DeviceArray:
        log_z = zeros(self.graph.factors)
        _sum_factor(self.graph.factors, self._model.structure, self._model.theta, self._state, log_z)
        return log_z


@Each
def _allow(entry: int, message: DeviceArray) -> None:
    if message[entry] == -math.inf:
        message[entry] = 0


@Each
def _add_up(cell: int, graph: Structure, own: DeviceArray, state: GPUMessages) -> None:
    """Sets a cell's total and its cavities. A state that is ruled out has -inf in all of them."""
    v, total = graph.variable[cell], own[cell]
    k = cell - graph.place[v]
    for e in range(graph.joint_start[v], graph.joint_start[v + 1]):
        total += state.message[state.at[graph.joint[e]] + k]
    state.total[cell] = total
    for e in range(graph.joint_start[v], graph.joint_start[v + 1]):
        entry = state.at[graph.joint[e]] + k
        state.cavity[entry] = total - state.message[entry] if total > -math.inf else total


@function
def _reduce(graph: Structure, theta: DeviceArray, state: GPUMessages, slot: int, k: int, maximum: bool) -> float:
    """The max or log-sum-exp of a table plus its other slots' cavities, at the state k of one slot."""
    along, count = rows(graph, slot)
    scale, peak, total = graph.scale[graph.factor[slot]], -math.inf, 0.0
    for number in range(count):
        address, rest = row(graph, slot, k, along, number, state.cavity, state.at)
        for j in range(graph.card[graph.var[along]]):
            value = rest + state.cavity[state.at[along] + j] + scale * theta[address + j * graph.stride[along]]
            peak, total = (max(peak, value), 1.0) if maximum else accumulate(peak, total, value)
    return logarithm(peak, total)


@Each
def _send(entry: int, graph: Structure, theta: DeviceArray, state: GPUMessages, maximum: bool) -> None:
    slot = state.slot[entry]
    state.fresh[entry] = _reduce(graph, theta, state, slot, entry - state.at[slot], maximum)


@Each
def _damp(entry: int, state: GPUMessages, damping: float, change: DeviceArray) -> None:
    slot, old, new, top = state.slot[entry], state.message[entry], state.fresh[entry], -math.inf
    for other in range(state.at[slot], state.at[slot + 1]):
        top = max(top, state.fresh[other])
    if old > -math.inf:
        moved = 1.0
        if new > -math.inf:
            new = max(new - top, FLOOR)
            moved, new = abs(new - old) / (1 - new), new + damping * (old - new)
        state.message[entry] = new
        if moved > change[0]:
            cuda.atomic.max(change, 0, moved)


@Each
def _normalise(v: int, graph: Structure, total: DeviceArray, marginals: DeviceArray, log_z: DeviceArray) -> None:
    peak, mass = sum_of_exps(total, graph.place[v], graph.card[v])
    log_z[v] = logarithm(peak, mass)
    for cell in range(graph.place[v], graph.place[v + 1] if mass > 0 else 0):
        marginals[cell] = math.exp(total[cell] - peak) / mass


@Each
def _sum_factor(f: int, graph: Structure, theta: DeviceArray, state: GPUMessages, log_z: DeviceArray) -> None:
    slot, peak, total = graph.start[f], -math.inf, 0.0
    if graph.start[f + 1] > slot + 1:
        for k in range(graph.card[graph.var[slot]]):
            value = state.cavity[state.at[slot] + k] + _reduce(graph, theta, state, slot, k, False)
            peak, total = accumulate(peak, total, value)
        log_z[f] = logarithm(peak, total)
