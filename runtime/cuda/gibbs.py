"""Gibbs sampling on a GPU. The chains, and the sums behind their marginals and diagnostics, stay on the device."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numba import cuda

from fgc.base.arrays import AnyIntegers, Reals
from fgc.base.simd import LANES
from fgc.base.team import Team
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.core.refusals import impossible
from fgc.runtime.cuda import device, gibbs_sweep, graphs
from fgc.runtime.cuda.device import DeviceArray, download, upload, zeros
from fgc.runtime.cuda.gibbs_sweep import AT_ONCE, BITS, Conditionals, Gathered, Population
from fgc.runtime.cuda.graphs import JointTables, OwnScores, Scopes
from fgc.runtime.cuda.kernels import THREADS, power_of_two
from fgc.runtime.cuda.slices import Colouring, Slices
from fgc.runtime.mcmc import gibbs as cpu
from fgc.runtime.mcmc import starts
from fgc.runtime.mcmc.kernel import Group, Kernel, Stretch, Visit
from fgc.runtime.mcmc.lane_tables import LaneLayout, LaneTables

_NAME = "Gibbs sampling"
_PARTS = 64  # of each chain's score
_FLUSH = 256  # sweeps whose conditionals are summed in float32
_WORK_ENTRIES = 2**26
_GAIN, _COLOUR_SECONDS = 100, 1e-5  # the cost model, for a modest card: its speed over one core, and its wait


class GPUGibbs(Kernel):
    """All chains are one `Group`, at the model's temperature. As on the CPU, they run 16 at a time."""

    rungs, group_bytes = 1, 0

    def __init__(self, problem: Problem, seed: int, memory: float = math.inf, chains: int | None = None) -> None:
        super().__init__(problem, seed, memory)
        self.chains, self._colouring = chains or cpu.Gibbs.chains, Colouring(problem.graph)
        graph, self._groups = self._colouring.graph, -(-self.chains // LANES)
        self.lanes, self._width = LANES * self._groups, power_of_two(graph.card.max(initial=1))
        self.seconds = cpu.seconds_per_sweep(graph) * self._groups / _GAIN
        self.seconds += _COLOUR_SECONDS * len(self._colouring.bounds)
        self._period = cpu.score_period(graph)
        self._cells, self._dtype = Slices(graph.card), np.min_scalar_type(graph.card.max(initial=1) - 1)
        self._marginals = Slices(graph.card, rows=self._colouring.rank)  # the same cells, read in the model's order
        self._threads = self._groups * self._colouring.largest
        if self._width > BITS:
            self._threads = THREADS * max(min(self._threads, _WORK_ENTRIES // self._width // 2) // THREADS, 1)
        work = (2, self._width * (self._width > BITS), self._threads)
        words = self.lanes * min(self._width, BITS) // BITS
        self._bytes = 4.0 * (math.prod(work) + words * graph.variables + (self._groups + 3) * self._cells.size)
        self._bytes += self.lanes * (self._dtype.itemsize * graph.variables + 8.0 * (_PARTS + self.indicators.count))
        device.reserve(_NAME, self._bytes, memory, max(self._cells.size, self._groups * graph.variables))
        self._layout = LaneLayout(graph, self._on_host(problem.theta), potts=True, memory=memory)
        self._load()
        self._rank, states = upload(self._colouring.rank), cuda.device_array((words, graph.variables), np.uint32)
        self._population = Population(self._width, states, cuda.device_array(work, np.float32), zeros(1, np.int64))
        owner, classes = self.indicators.owner, np.maximum(np.diff(self.indicators.start), 2)
        watched = [self._colouring.rank[self.indicators.variables[owner]], classes[owner], self.indicators.state]
        partial = upload(np.zeros((self._groups, self._cells.size), np.float32))
        parts, nothing = upload(np.zeros((_PARTS, self.lanes))), cuda.device_array((0, self.lanes))
        self._summing = Gathered(partial, parts, nothing, upload(np.transpose(watched), np.int32))
        self._burning = self._summing._replace(sums=cuda.device_array((0, 1), np.float32))

    def start(self, chains: int, team: Team, states: AnyIntegers | None = None) -> list[Group]:
        rng, self._runs = np.random.default_rng(self.seed), 0
        self._key = tuple(rng.integers(2**32, size=2).tolist())
        rows = np.empty((self.lanes, self.graph.variables), self._dtype)
        for row in rows:
            row[:] = rng.random(len(row)) * self.graph.card
        if states is not None:
            rows[: len(states)] = states
        self.dispersed = starts.dispersed(self.problem, self._place(rows, team), team, self.memory)
        return [Group(np.zeros((1, 0)), np.zeros(0), self.lanes, chains)]

    def retarget(self, theta: Any, groups: list[Group], team: Team) -> None:
        self._layout.fill(self._on_host(theta))
        self._load()
        if self._forbids:
            self._place(self._rows(), team)

    def move(self, group: Group, temperatures: Reals, sweeps: int, team: Team, sums: Any) -> Iterator[Stretch]:
        self._sweep(sweeps, self._burning if sums is None else self._summing, sums)
        cuda.synchronize()  # launches do not wait, and the clock and Ctrl-C should see the work that is done
        return iter(())

    def new_sums(self) -> Any:
        return zeros(self._cells.size)

    def total(self, sums: list[Any]) -> Reals:
        return self._marginals.gather(sums[0])

    def trace(
        self, group: Group, temperatures: Reals, sweeps: int, team: Team, sums: Any, visit: Visit | None
    ) -> tuple[Reals, Reals]:
        traced = zeros((3 + self.indicators.count) * self.lanes).reshape(-1, self.lanes)
        for count in [1] * sweeps if visit else [sweeps]:
            self._sweep(count, self._summing._replace(traced=traced), sums)
            if visit:
                visit(lambda: self._rows()[None, : group.live], 1)
        found = download(traced)
        return found[2:].T, np.delete(found, (0, 2), axis=0).sum(axis=1)

    def add_mu(
        self, groups: list[Group], temperatures: Reals, sweeps: int, team: Team, mu: Any, weights: Reals
    ) -> None:
        (own, joint, scopes), sums = self._factors, self.new_sums()
        counts, shares = joint.new_counts(), upload(weights / (sweeps * self.lanes))
        for _ in range(sweeps):
            self._sweep(1, self._summing, sums)
            gibbs_sweep.tally(joint.graph.factors, scopes, self._population, self.lanes, shares, counts)
        with device.updating(mu) as total:
            joint.add_counts(counts, total)
            graphs.add_marginals(self.graph.variables, own, self._model.cells, sums, upload(weights, np.float64), total)

    @cached_property
    def _factors(self) -> tuple[OwnScores, JointTables, Scopes]:
        graph: Graph = self._colouring.graph
        joint = JointTables(graph)
        device.reserve(_NAME, graphs.own_bytes(graph) + joint.bytes, self.memory - self._bytes)
        return graphs.own_scores(graph), joint, joint.upload()

    def _on_host(self, theta: Any) -> Reals:
        self.problem = Problem(self.graph, device.on_host(theta))
        return self.problem.theta

    def _load(self) -> None:
        """Copies the layout's scores to the device."""
        layout = self._layout
        if layout.constant == -np.inf:
            raise impossible()
        card, first, own, couplings, tables = layout.scores
        self.constant, self._forbids = layout.constant, layout.forbids or own.min() == -np.inf
        degree, bits = np.diff(couplings.start).astype(np.int32), np.float32(1 / math.log(2))
        edges = Slices(degree, np.maximum(-(-degree // AT_ONCE), degree.any()) * AT_ONCE)
        needed = 8.0 * (edges.size + len(card)) + sum(array.nbytes for array in tables)
        device.reserve(_NAME, needed, self.memory - self._bytes, edges.size)
        integers = (self._colouring.bounds, card, self._cells.start, edges.start)
        colours, cards, cells, slices = (upload(array, np.int32) for array in integers)
        potts = (slices, edges.spread(couplings.other), edges.spread(bits * couplings.weight))
        scores = self._cells.spread(bits * own[: first[-1]], -np.inf)
        tables = tables._replace(scale=bits * tables.scale)
        self._model = Conditionals(colours, cards, cells, scores, *potts, LaneTables(*map(upload, tables)))
        self._sweeper = gibbs_sweep.sweeper(min(int(card.max(initial=2)), BITS + 1), edges.size > 0, len(tables.at) > 0)

    def _rows(self) -> AnyIntegers:
        """[lanes, variables]: the chains' states."""
        rows = cuda.device_array((self.lanes, self.graph.variables), self._dtype)
        gibbs_sweep.unpack(rows.size // LANES, rows, self._rank, self._population)
        return download(rows)

    def _place(self, rows: AnyIntegers, team: Team) -> AnyIntegers:
        """Puts the chains in those states or, if anything is forbidden, in allowed ones nearby."""
        if self._forbids:
            rows, found = starts.allowed_states(self.problem, rows, self.seed, team, self.memory)
            self.independent = bool(found.mean() >= 0.5)
        gibbs_sweep.pack(rows.size // LANES, upload(rows, self._dtype.type), self._rank, self._population)
        return rows

    def _sweep(self, sweeps: int, gathered: Gathered, sums: DeviceArray | None) -> None:
        for done in range(0, sweeps, _FLUSH):
            self._runs += 1
            numbers = (self._key, self._runs, min(_FLUSH, sweeps - done), self._period)
            self._sweeper(self._threads, self._model, self._population, gathered, *numbers)
            if sums is not None:
                gibbs_sweep.flush(sums.size, gathered.sums, sums)
