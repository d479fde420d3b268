"""Exact inference on a GPU for batches of chains, in log space: a block for each chain, and a thread for each state.

    ahead[v](k) = reduce over j of (ahead[v - 1](j) + own[v - 1](j) + step(j, k)) - shift[v]

where `reduce` is log-sum-exp or max, and the shift keeps the numbers small. Going back, the marginal of the link into
v is p[v](k) times j's share of that sum.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from fgc.base.arrays import Array
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import Analysis
from fgc.compiler.analysis.linear_chains import shared_table
from fgc.runtime.core.refusals import no_gpu_form
from fgc.runtime.cuda import device, graphs
from fgc.runtime.cuda.device import DeviceArray, Each, GPUKernel, download, function, upload, zeros
from fgc.runtime.cuda.graphs import DeviceGraph, accumulate, logarithm

_WARP = 32
_COUNTED_ENTRIES = 2**24  # of all blocks' tables of link marginals


class ChainBatch(NamedTuple):
    bounds: DeviceArray  # [chains + 1]
    place: DeviceArray  # [variables + 1]
    own: DeviceArray  # [cells]
    step: DeviceArray  # [states * states]: from state, to state
    ahead: DeviceArray  # [cells]
    shift: DeviceArray  # [variables]
    last: DeviceArray  # [chains]: the reduction over the last variable
    total: DeviceArray  # [chains]: log Z, or the best score


class GPUChains:
    """Its workspace is on the device, so it serves one thread at a time."""

    def __init__(self, analysis: Analysis) -> None:
        plan = shared_table(analysis.graph)
        if plan is None:
            raise no_gpu_form("exact inference on anything but chains that share one transition table")
        self.analysis, self.graph = analysis, analysis.graph
        graph, chains, self._square = self.graph, len(plan.bounds) - 1, plan.states**2
        self._blocks = max(min(chains, device.MOST_BLOCKS, _COUNTED_ENTRIES // self._square), 1)
        self._grid = (max(self._blocks, device.FEWEST_BLOCKS), min(-(-plan.states // _WARP) * _WARP, device.THREADS))
        own = 16.0 * graph.card.sum(dtype=np.int64) + 12.0 * graph.variables + 32.0 * chains
        tables = 8.0 * self._square * (1 + self._blocks + len(plan.scales))
        device.reserve("exact inference", graphs.bytes_needed(graph) + own + tables, analysis.memory)
        self._model = model = DeviceGraph(graph)
        self._views = upload(plan.addresses.ravel()), upload(plan.scales)
        workspace = map(zeros, (self._square, model.cells, graph.variables, chains, chains))
        self._batch = ChainBatch(upload(plan.bounds), model.structure.place, model.own, *workspace)
        self._example = graph.example[plan.bounds[:-1]]

    def log_z(self, theta: Any, team: Team) -> Array:
        return self._forward(theta, maximum=False)

    def gradient(self, theta: Any, mu: Any, weights: Array, team: Team, tables: bool = True) -> Array:
        log_z = self.log_z(theta, team)
        weights = np.where(log_z > -np.inf, weights, 0.0)
        marginals, counts = zeros(self._model.cells), zeros(self._blocks * self._square * tables)
        _backward.launch(*self._grid, self._batch, self._blocks, upload(weights[self._example]), marginals, counts)
        with device.updating(mu) as total:
            self._model.add_marginals(total, marginals, upload(weights), tables)
            _add_counts(self._square * tables, *self._views, self._blocks, counts, total)
        return log_z

    def map(self, theta: Any, team: Team) -> tuple[Array, Array]:
        scores, states = self._forward(theta, maximum=True), zeros(self.graph.variables, np.int32)
        _trace_back(len(self._example), self._batch, states)
        return download(states), scores

    def _forward(self, theta: Any, maximum: bool) -> Array:
        self._model.load(theta)
        _fill_step(self._square, *self._views, self._model.theta, self._batch.step)
        _forward.launch(*self._grid, self._batch, maximum)
        return np.bincount(self._example, download(self._batch.total), self.graph.examples).astype(np.float64)


@Each
def _fill_step(entry: int, addresses: DeviceArray, scales: DeviceArray, theta: DeviceArray, step: DeviceArray) -> None:
    step[entry] = 0
    for view in range(len(scales)):
        step[entry] += scales[view] * theta[addresses[view * len(step) + entry]]


@Each
def _add_counts(
    entry: int, addresses: DeviceArray, scales: DeviceArray, blocks: int, counts: DeviceArray, mu: DeviceArray
) -> None:
    square, total = len(counts) // blocks, 0.0
    for block in range(blocks):
        total += counts[block * square + entry]
    for view in range(len(scales)):
        cuda.atomic.add(mu, addresses[view * square + entry], scales[view] * total)


@function
def _reduce(batch: ChainBatch, v: int, k: int, maximum: bool) -> tuple[float, float, int]:
    """Over the states of v, on the way to the next variable's state k, or to the end if k is negative.

    Returns the result, the largest score of v before that step, and the state that gives most.
    """
    at, states = batch.place[v], batch.place[v + 1] - batch.place[v]
    peak, total, top, best = -math.inf, 0.0, -math.inf, 0
    for j in range(states):
        value = batch.ahead[at + j] + batch.own[at + j]
        top = max(top, value)
        value += batch.step[j * states + k] if k >= 0 else 0.0
        best = j if value > peak else best
        peak, total = (max(peak, value), 1.0) if maximum else accumulate(peak, total, value)
    return logarithm(peak, total), top, best


@GPUKernel
def _forward(batch: ChainBatch, maximum: bool) -> None:
    """`ahead` stays 0 at a chain's first variable."""
    for chain in range(cuda.blockIdx.x, len(batch.total), cuda.gridDim.x):
        begin, end, shifts = batch.bounds[chain], batch.bounds[chain + 1], 0.0
        for v in range(begin + 1, end):
            for k in range(cuda.threadIdx.x, batch.place[v + 1] - batch.place[v], cuda.blockDim.x):
                value, top, _ = _reduce(batch, v - 1, k, maximum)
                batch.ahead[batch.place[v] + k] = value - top if value > -math.inf else value
                if k == 0:
                    batch.shift[v], shifts = top, shifts + top
            cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            batch.last[chain] = _reduce(batch, end - 1, -1, maximum)[0]
            batch.total[chain] = shifts + batch.last[chain]


@GPUKernel
def _backward(
    batch: ChainBatch, blocks: int, weights: DeviceArray, marginals: DeviceArray, counts: DeviceArray
) -> None:
    """Each of the first `blocks` adds its links' weighted marginals to a table of its own, if there are `counts`."""
    for chain in range(cuda.blockIdx.x, len(batch.total) if cuda.blockIdx.x < blocks else 0, blocks):
        begin, end = batch.bounds[chain], batch.bounds[chain + 1]
        states = batch.place[begin + 1] - batch.place[begin]
        for v in range(end - 1, begin - 1 if batch.total[chain] > -math.inf else end, -1):
            at, after = batch.place[v], batch.place[v + 1]
            for j in range(cuda.threadIdx.x, states, cuda.blockDim.x):
                score = batch.ahead[at + j] + batch.own[at + j]
                mass = math.exp(score - batch.last[chain]) if v == end - 1 else 0.0
                for k in range(0 if v == end - 1 else states):
                    if marginals[after + k] > 0:
                        share = score - batch.shift[v + 1] + batch.step[j * states + k] - batch.ahead[after + k]
                        link = marginals[after + k] * math.exp(share)
                        mass += link
                        if len(counts):
                            counts[(cuda.blockIdx.x * states + j) * states + k] += weights[chain] * link
                marginals[at + j] = mass
            cuda.syncthreads()


@Each
def _trace_back(chain: int, batch: ChainBatch, states: DeviceArray) -> None:
    state = -1
    for v in range(batch.bounds[chain + 1] - 1, batch.bounds[chain] - 1, -1):
        state = _reduce(batch, v, state, True)[2]
        states[v] = state
