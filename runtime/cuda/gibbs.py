"""Gibbs sampling on a GPU: a thread for each chain at each variable of one colour.

A draw's random number is a function of the seed, the sweep, the variable and the chain (Threefry-2x32; Salmon, Moraes,
Dror and Shaw, 2011), so no generator has state and no result depends on the grid. The sums behind the marginals and the
diagnostics stay on the device until a batch ends.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from fgc.base.arrays import Array
from fgc.base.simd import LANES
from fgc.base.team import Team
from fgc.compiler.problem import Problem
from fgc.runtime.core.factors import plain
from fgc.runtime.cuda import device, graphs
from fgc.runtime.cuda.device import DeviceArray, Each, download, function, upload, zeros
from fgc.runtime.cuda.graphs import DeviceGraph, Structure, accumulate, by_colour
from fgc.runtime.mcmc import gibbs as cpu
from fgc.runtime.mcmc import starts
from fgc.runtime.mcmc.kernel import Group, Kernel, Stretch, Visit

_FEWEST_CHAINS = 4  # those beyond the number asked for are witnesses in R-hat
_PARTS = 256  # of each chain's score, so that few threads add to one number
_WORD = 0xFFFFFFFF
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


class GPUStates(NamedTuple):
    chains: int
    states: DeviceArray  # [variables * chains], a variable's side by side
    score: DeviceArray  # [parts * chains]


class GPUGibbs(Kernel):
    """All chains are one group, whose states stay on the device. It has one temperature, the model's."""

    rungs, group_bytes = 1, 0

    def __init__(self, problem: Problem, seed: int, memory: float = math.inf, chains: int | None = None) -> None:
        super().__init__(problem, seed, memory)
        graph, self.chains = problem.graph, chains or cpu.Gibbs.chains
        self.lanes = max(self.chains, _FEWEST_CHAINS)
        self.seconds = cpu.seconds_per_sweep(graph) * -(-self.chains // LANES)  # `time` buys as much as on the CPU
        self._dtype, indicators = np.min_scalar_type(graph.card.max(initial=1) - 1), self.indicators
        each = self._dtype.itemsize * graph.variables + 8.0 * (_PARTS + 2 + indicators.count)
        own = self.lanes * each + 16.0 * graph.card.sum(dtype=np.int64) + 4.0 * graph.variables
        device.reserve("Gibbs sampling", graphs.bytes_needed(graph) + own, memory)
        self._model, self._colours = DeviceGraph(graph), [upload(group) for group in by_colour(graph)]
        moduli = np.maximum(np.diff(indicators.start), 2)[indicators.owner]
        self._watched = [upload(a) for a in (indicators.variables[indicators.owner], indicators.state, moduli)]
        self._model.load(problem.theta)

    def start(self, chains: int, team: Team, states: Array | None = None) -> list[Group]:
        rng, self._made = np.random.default_rng(self.seed), 0
        self._key = tuple(rng.integers(_WORD + 1, size=2).tolist())
        rows = np.stack([rng.integers(self.graph.card).astype(self._dtype) for _ in range(self.lanes)])
        if states is not None:
            rows[: len(states)] = states
        forbidding = device.if_forbidding(self.problem.theta)
        rows = self._place(rows, forbidding, team)
        alike = (rows == rows[0]).all() and bool(self._colours)
        self.dispersed = not alike or bool(
            len(forbidding) and starts.dispersed(Problem(self.graph, plain(forbidding)), rows, team, self.memory)
        )
        return [Group(np.zeros((1, 0)), np.zeros(0), self.lanes, chains)]

    def retarget(self, theta: Any, groups: list[Group], team: Team) -> None:
        if len(forbidding := device.if_forbidding(theta)):
            self._place(self._rows(), forbidding, team)
        self._model.load(theta)

    def move(self, group: Group, temperatures: Array, sweeps: int, team: Team, sums: Any) -> Iterator[Stretch]:
        for _ in range(sweeps):
            self._sweep(zeros(0) if sums is None else sums)
        return iter(())

    def new_sums(self) -> Any:
        return zeros(self._model.cells)

    def total(self, sums: list[Any]) -> Array:
        return download(sums[0])

    def trace(
        self, group: Group, temperatures: Array, sweeps: int, team: Team, sums: Any, visit: Visit | None
    ) -> tuple[Array, Array]:
        traced = zeros(self.lanes * (2 + self.indicators.count))
        self._measure()
        for _ in range(sweeps):
            self._sweep(sums)
            _trace(traced.size, self._population, *self._watched, traced)
            if visit:
                visit(lambda: self._rows()[None, : group.live], 1)
        squares, *each = download(traced).reshape(-1, self.lanes)
        return np.transpose(each), np.sum([squares, *each[1:]], axis=1)

    def add_mu(
        self, groups: list[Group], temperatures: Array, sweeps: int, team: Team, mu: Any, weights: Array
    ) -> None:
        model, sums, each = self._model, zeros(self._model.cells), upload(plain(weights))
        with device.updating(mu) as total:
            for _ in range(sweeps):
                self._sweep(sums)
                _tally(self.graph.factors * self.lanes, model.structure, self._population, each, 1 / sweeps, total)
            _normalise(self.graph.variables, model.structure, sums)
            model.add_marginals(total, sums, each)

    def _rows(self) -> Array:
        return download(self._population.states).reshape(self.graph.variables, self.lanes).T

    def _place(self, rows: Array, forbidding: Array, team: Team) -> Array:
        """Puts the chains in those states or, if anything is forbidden, in allowed ones nearby."""
        if len(forbidding):
            rows, found = starts.allowed_states(Problem(self.graph, plain(forbidding)), rows, 0, team, self.memory)
            self.independent = bool(found.mean() >= 0.5)
        parts = min(_PARTS, self.graph.variables) or 1
        self._population = GPUStates(self.lanes, upload(rows.T.astype(self._dtype).ravel()), zeros(parts * self.lanes))
        return rows

    def _measure(self) -> None:
        model, population = self._model, self._population
        device.clear(population.score.size, population.score)
        _add_scores(self.graph.variables * self.lanes, model.structure, model.theta, model.own, population)

    def _sweep(self, sums: DeviceArray) -> None:
        model, self._made = self._model, self._made + 1
        key = (self._key[0] ^ self._made & _WORD, self._key[1] ^ self._made >> 32)
        for group in self._colours:
            _draw(group.size * self.lanes, group, model.structure, model.theta, model.own, self._population, *key, sums)
        cuda.synchronize()  # launches do not wait, and the clock and Ctrl-C should see the work that is done


@function
def threefry(key0: int, key1: int, left: Any, right: Any) -> tuple[int, int]:
    """Two random 32-bit words, from two of key and two of counter."""
    key2 = 0x1BD11BDA ^ key0 ^ key1
    left, right = (left + key0) & _WORD, (right + key1) & _WORD
    for group in range(5):
        for turn in range(4):
            bits = _ROTATIONS[4 * (group & 1) + turn]
            left = (left + right) & _WORD
            right = ((right << bits | right >> (32 - bits)) & _WORD) ^ left
        key0, key1, key2 = key1, key2, key0
        left, right = (left + key0) & _WORD, (right + key1 + group + 1) & _WORD
    return left, right


@function
def _address(graph: Structure, population: GPUStates, f: int, chain: int, omitted: int) -> int:
    """The entry that a factor reads in one chain, with the slot `omitted` at state 0."""
    address = graph.base[f]
    for slot in range(graph.start[f], graph.start[f + 1]):
        if slot != omitted:
            state = population.states[np.int64(graph.var[slot]) * population.chains + chain]
            address += np.int64(state) * graph.stride[slot]
    return int(address)


@function
def _conditional(
    graph: Structure, theta: DeviceArray, own: DeviceArray, population: GPUStates, v: int, chain: int, k: int
) -> float:
    score = own[graph.place[v] + k]
    for e in range(graph.joint_start[v], graph.joint_start[v + 1]):
        slot, f = graph.joint[e], graph.factor[graph.joint[e]]
        score += graph.scale[f] * theta[_address(graph, population, f, chain, slot) + k * graph.stride[slot]]
    return float(score)


@Each
def _draw(
    i: int,
    group: DeviceArray,
    graph: Structure,
    theta: DeviceArray,
    own: DeviceArray,
    population: GPUStates,
    key0: int,
    key1: int,
    sums: DeviceArray,
) -> None:
    """It also adds the conditional to `sums`, if there are any, and the change of score to the chain's."""
    v, chain = int(group[i // population.chains]), i % population.chains
    site, peak, total = np.int64(v) * population.chains + chain, -math.inf, 0.0
    for k in range(graph.card[v]):
        peak, total = accumulate(peak, total, _conditional(graph, theta, own, population, v, chain, k))
    high, low = threefry(key0, key1, np.int64(v), chain)
    left, old, new, before, after = ((high << 20 | low >> 12) + 0.5) * 2.0**-52, population.states[site], 0, 0.0, 0.0
    for k in range(graph.card[v]):
        score = _conditional(graph, theta, own, population, v, chain, k)
        p, before = math.exp(score - peak) / total, score if k == old else before
        if p > 0 and left > 0:  # so that rounding cannot run past the last allowed state
            new, after, left = k, score, left - p
        if len(sums):
            cuda.atomic.add(sums, graph.place[v] + k, p)
    if new != old:
        population.states[site] = new
        cuda.atomic.add(population.score, site % len(population.score), after - before)


@Each
def _add_scores(site: int, graph: Structure, theta: DeviceArray, own: DeviceArray, population: GPUStates) -> None:
    """A variable's own score, and those of the factors whose first slot it has."""
    v, chain = site // population.chains, site % population.chains
    score = own[graph.place[v] + population.states[site]]
    for e in range(graph.joint_start[v], graph.joint_start[v + 1]):
        f = graph.factor[graph.joint[e]]
        if graph.joint[e] == graph.start[f]:
            score += graph.scale[f] * theta[_address(graph, population, f, chain, -1)]
    cuda.atomic.add(population.score, site % len(population.score), score)


@Each
def _trace(
    i: int,
    population: GPUStates,
    variables: DeviceArray,
    classes: DeviceArray,
    moduli: DeviceArray,
    traced: DeviceArray,
) -> None:
    """`traced` is [quantities, chains]: the score's square, the score, and the indicators."""
    quantity, chain = i // population.chains, i % population.chains
    if quantity < 2:
        score = 0.0
        for part in range(chain, len(population.score), population.chains):
            score += population.score[part]
        traced[i] += score if quantity else score * score
    else:
        state = np.int64(population.states[np.int64(variables[quantity - 2]) * population.chains + chain])
        traced[i] += state % moduli[quantity - 2] == classes[quantity - 2]


@Each
def _tally(
    i: int, graph: Structure, population: GPUStates, weights: DeviceArray, share: float, mu: DeviceArray
) -> None:
    f, chain = i // population.chains, i % population.chains
    if graph.start[f + 1] > graph.start[f] + 1:
        weight = graph.scale[f] * weights[graph.example[graph.var[graph.start[f]]]] * share / population.chains
        cuda.atomic.add(mu, _address(graph, population, f, chain, -1), weight)


@Each
def _normalise(v: int, graph: Structure, sums: DeviceArray) -> None:
    total = 0.0
    for cell in range(graph.place[v], graph.place[v + 1]):
        total += sums[cell]
    for cell in range(graph.place[v], graph.place[v + 1]):
        sums[cell] = sums[cell] / total if total > 0 else 1 / graph.card[v]
