"""Exact inference on a GPU for batches of chains: a team of threads for each chain, which share out its states.

    alpha[v](k) = own[v](k) + reduce over j of (alpha[v - 1](j) + step(j, k)) - shift[v]
    beta[v](j)  = reduce over k of (step(j, k) + own[v + 1](k) + beta[v + 1](k)) - shift[v + 1]

where `reduce` is log-sum-exp or max, and the shift is the largest of alpha[v - 1]. The last beta is that which makes
exp(alpha + beta) a marginal. A log-sum-exp is a product with exp(step), but for a sum that is so small that it may have
lost terms, which is taken again in logarithms.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from fgc.base.arrays import Integers32, Reals, binned, offsets
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import Analysis
from fgc.compiler.analysis.linear_chains import shared_table
from fgc.runtime.core.refusals import no_gpu_form
from fgc.runtime.cuda import device, graphs
from fgc.runtime.cuda.device import DeviceArray, download, empty, upload
from fgc.runtime.cuda.graphs import OwnScores, accumulate, add_own, logarithm, own_score
from fgc.runtime.cuda.kernels import MOST_BLOCKS, MOST_TEAM, THREADS, Each, Fixed, function, power_of_two

_FAINT = 1e-200


class ChainBatch(NamedTuple):
    """The chains, longest first. State k of a chain's step t is at `place + t * states + k` of the long arrays."""

    team: int  # threads for each chain
    chains: DeviceArray  # [chains, 4]: the first variable, the length, the states and the place
    alpha: DeviceArray  # going back, it is replaced by own + beta
    scaled: DeviceArray  # exp of `alpha`, less its largest
    shift: DeviceArray  # [variables]: the first of each chain holds the reduction over its last alpha
    total: DeviceArray  # [chains]: log Z, or the best score


class Step(NamedTuple):
    """The transition table in one direction. It is [from, to] when read, so neighbouring threads read neighbours."""

    logs: DeviceArray
    exps: DeviceArray  # of the logs less `peak`
    peak: DeviceArray  # [to]


class GPUChains:
    """Exact inference on a GPU, for chains that share one transition table.

    Its workspace is on the device, so it serves one thread at a time.
    """

    def __init__(self, analysis: Analysis) -> None:
        plan = shared_table(analysis.graph)
        if plan is None:
            raise no_gpu_form("exact inference on anything but chains that share one transition table")
        self.analysis, self.graph, self._states = analysis, analysis.graph, plan.states
        graph, square, order = self.graph, plan.states**2, np.argsort(-np.diff(plan.bounds), kind="stable")
        first, length = plan.bounds[order], np.diff(plan.bounds)[order]
        place, self._example = offsets(length * graph.card[first]), graph.example[first]
        self._links, cells = offsets(length * (length > 1))[-1], int(place[-1])  # variables of chains that have links
        needed = graphs.own_bytes(graph) + 24.0 * cells + 8.0 * graph.variables + 32.0 * len(order)
        device.reserve("exact inference", needed + 8.0 * square * (5 + len(plan.scales)), analysis.memory, cells)
        self._own, self._views = graphs.own_scores(graph), (upload(plan.addresses.ravel()), upload(plan.scales))
        chains = upload(np.transpose([first, length, graph.card[first], place[:-1]]), np.int32)
        team = min(power_of_two(plan.states), MOST_TEAM)
        self._batch = ChainBatch(team, chains, *map(empty, (cells, cells, graph.variables, len(order))))
        self._ahead, self._back = (Step(empty(square), empty(square), empty(plan.states)) for _ in range(2))
        self._threads, self._shares = len(order) * team, empty(0)

    def log_z(self, theta: Any, team: Team) -> Reals:
        return self._forward(device.resident(theta), maximum=False)

    def gradient(self, theta: Any, mu: Any, weights: Reals, team: Team, tables: bool = True) -> Reals:
        theta, batch, square = device.resident(theta), self._batch, self._states**2
        log_z = self._forward(theta, maximum=False)
        weights, counts = upload(np.where(log_z > -np.inf, weights, 0.0), np.float64), device.zeros(square * tables)
        if tables and not self._shares.size:
            self._shares = empty(batch.alpha.size)
        with device.updating(mu) as total:
            _backward(self._threads, self._own, theta, batch, self._back, weights, self._shares, counts, total)
            parts = tables * min(int(self._links), max(MOST_BLOCKS * THREADS // square, 1))
            _count_links(parts * square, parts, int(self._links), batch.scaled, self._shares, self._back, counts)
            _add_counts(counts.size, *self._views, counts, total)
        return log_z

    def map(self, theta: Any, team: Team) -> tuple[Integers32, Reals]:
        scores, states = self._forward(device.resident(theta), maximum=True), empty(self.graph.variables, np.int32)
        _trace_back(len(self._example), self._batch, self._ahead, states)
        return download(states), scores

    def _forward(self, theta: DeviceArray, maximum: bool) -> Reals:
        _fill_steps(self._states, *self._views, theta, self._ahead, self._back)
        _forward(self._threads, self._own, theta, self._batch, self._ahead, maximum)
        return binned(self._example, download(self._batch.total), self.graph.examples)


@function
def _fill_column(addresses: Any, scales: Any, theta: DeviceArray, k: int, strides: tuple[int, int], step: Step) -> None:
    states, peak = len(step.peak), -math.inf
    for j in range(states):
        score = 0.0
        for view in range(len(scales)):
            score += scales[view] * theta[addresses[view * states * states + j * strides[0] + k * strides[1]]]
        step.logs[j * states + k], peak = score, max(peak, score)
    step.peak[k] = peak
    for j in range(states):
        step.exps[j * states + k] = math.exp(step.logs[j * states + k] - peak) if peak > -math.inf else 0.0


@Each
def _fill_steps(k: int, addresses: Any, scales: Any, theta: DeviceArray, ahead: Step, back: Step) -> None:
    _fill_column(addresses, scales, theta, k, (len(ahead.peak), 1), ahead)
    _fill_column(addresses, scales, theta, k, (1, len(ahead.peak)), back)


@function
def _team(batch: ChainBatch) -> Any:
    """The lanes of the warp that work on this thread's chain."""
    lanes = (np.uint64(1) << np.uint64(batch.team)) - np.uint64(1)
    return np.uint32(lanes << np.uint64(cuda.laneid - cuda.laneid % batch.team))


@function
def _scale(batch: ChainBatch, team: Any, at: int, states: int, mine: int, top: float) -> float:
    """Sets one step's `scaled`, given each thread's largest alpha. Returns the largest of all, or 0 if it is -inf."""
    apart = batch.team // 2
    while apart:
        top, apart = max(top, cuda.shfl_xor_sync(team, top, apart)), apart // 2
    top = top if top > -math.inf else 0.0
    for k in range(mine, states, batch.team):
        batch.scaled[at + k] = math.exp(batch.alpha[at + k] - top)
    if batch.team > 1:
        cuda.syncwarp(team)
    return top


@function
def _product(batch: ChainBatch, step: Step, at: int, states: int, k: int) -> float:
    total = 0.0
    for j in range(states):
        total += batch.scaled[at + j] * step.exps[j * states + k]
    return total


@function
def _reduce(batch: ChainBatch, step: Step, at: int, states: int, k: int, maximum: bool) -> tuple[float, int]:
    """(the reduction in logarithms, the state that gives most), on the way to state k, or to the end if it is -1."""
    peak, total, best = -math.inf, 0.0, 0
    for j in range(states):
        value = batch.alpha[at + j] + (step.logs[j * states + k] if k >= 0 else 0.0)
        best = j if value > peak else best
        peak, total = (max(peak, value), 1.0) if maximum else accumulate(peak, total, value)
    return logarithm(peak, total), best


@Fixed
def _forward(own: OwnScores, theta: DeviceArray, batch: ChainBatch, step: Step, maximum: bool) -> None:
    mine, team = cuda.grid(1) % batch.team, _team(batch)
    for chain in range(cuda.grid(1) // batch.team, len(batch.total), cuda.gridsize(1) // batch.team):
        row, top, shifts = batch.chains[chain], 0.0, 0.0
        first, length, states, at = row[0], row[1], row[2], row[3]
        for v in range(first, first + length):
            largest = -math.inf
            for k in range(mine, states, batch.team):
                score = own_score(own, theta, v, k)
                if v > first:
                    mass = 0.0 if maximum else _product(batch, step, at - states, states, k)
                    if mass > _FAINT:
                        score += math.log(mass) + step.peak[k]
                    elif score > -math.inf:
                        score += _reduce(batch, step, at - states, states, k, maximum)[0] - top
                batch.alpha[at + k], largest = score, max(largest, score)
            if mine == 0:
                batch.shift[v], shifts = top, shifts + top
            top, at = _scale(batch, team, at, states, mine, largest), at + states
        if mine == 0:
            batch.shift[first] = _reduce(batch, step, at - states, states, -1, maximum)[0]
            batch.total[chain] = shifts + batch.shift[first]


@Fixed
def _backward(
    own: OwnScores,
    theta: DeviceArray,
    batch: ChainBatch,
    step: Step,
    weights: DeviceArray,
    shares: DeviceArray,
    counts: DeviceArray,
    mu: DeviceArray,
) -> None:
    """The backward pass.

    If there are `counts`, a link's weighted marginal is `shares[t](j) * exps(k, j) * scaled[t + 1](k)`. That is left to
    `_count_links`, but where the sum was faint.
    """
    mine, team, tables = cuda.grid(1) % batch.team, _team(batch), len(counts) > 0
    for chain in range(cuda.grid(1) // batch.team, len(batch.total), cuda.gridsize(1) // batch.team):
        row, top = batch.chains[chain], 0.0
        first, last, states, at = row[0], row[0] + row[1] - 1, row[2], row[3] + (row[1] - 1) * row[2]
        weight = weights[own.example[first]]
        for v in range(last, first - 1, -1):
            shift, largest = batch.shift[v + 1 if v < last else first], -math.inf
            for j in range(mine, states, batch.team):
                alpha, score, marginal = batch.alpha[at + j], own_score(own, theta, v, j), 0.0
                mass, beta = _product(batch, step, at + states, states, j) if v < last else 0.0, -math.inf
                if weight != 0 and alpha > -math.inf:
                    if mass > _FAINT:
                        beta = math.log(mass) + step.peak[j] + top - shift
                    else:
                        beta = (_reduce(batch, step, at + states, states, j, False)[0] if v < last else 0.0) - shift
                    marginal = weight * math.exp(alpha + beta)
                    add_own(own, v, j, marginal, tables, mu)
                    for k in range(states if tables and v < last and mass <= _FAINT and marginal != 0 else 0):
                        link = alpha - shift + step.logs[k * states + j] + batch.alpha[at + states + k]
                        cuda.atomic.add(counts, j * states + k, weight * math.exp(link))
                batch.alpha[at + j], largest = score + beta, max(largest, score + beta)
                if tables:
                    shares[at + j] = marginal / mass if mass > _FAINT else 0.0
            top, at = _scale(batch, team, at, states, mine, largest), at - states


@Each
def _count_links(
    i: int, parts: int, links: int, scaled: DeviceArray, shares: DeviceArray, back: Step, counts: DeviceArray
) -> None:
    """One entry, over a part of the links. A chain's last variable has no share."""
    states, total = len(back.peak), 0.0
    j, k = i // states % states, i % states
    for v in range(i // len(counts), links - 1, parts):
        total += shares[v * states + j] * scaled[(v + 1) * states + k]
    cuda.atomic.add(counts, j * states + k, total * back.exps[k * states + j])


@Each
def _add_counts(entry: int, addresses: DeviceArray, scales: DeviceArray, counts: DeviceArray, mu: DeviceArray) -> None:
    for view in range(len(scales)):
        cuda.atomic.add(mu, addresses[view * len(counts) + entry], scales[view] * counts[entry])


@Each
def _trace_back(chain: int, batch: ChainBatch, step: Step, path: DeviceArray) -> None:
    row, state = batch.chains[chain], -1
    for t in range(row[1] - 1, -1, -1):
        state = _reduce(batch, step, row[3] + t * row[2], row[2], state, True)[1]
        path[row[0] + t] = state
