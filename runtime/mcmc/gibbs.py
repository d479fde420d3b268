"""The Gibbs kernel, over single variables or blocks, with 16 chains in the lanes of a SIMD vector."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from typing import Self

import numpy as np

from fgc.base import rng
from fgc.base.arrays import AnyIntegers, Bytes, Integers, Integers32, Reals, Reals32, Unsigned32, offsets
from fgc.base.jit import kernel
from fgc.base.simd import LANES, aligned, convert, select, store
from fgc.base.team import Team
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.core.factors import add_own, add_unary
from fgc.runtime.core.refusals import impossible
from fgc.runtime.mcmc import starts, tempering
from fgc.runtime.mcmc.blocks import plan_blocks
from fgc.runtime.mcmc.gibbs_sweep import Moves, sweeps_of
from fgc.runtime.mcmc.kernel import AnnealingKernel, Group, Stretch, log_density
from fgc.runtime.mcmc.lane_tables import LaneLayout, measure
from fgc.runtime.mcmc.site_sweep import SPARE
from fgc.runtime.mcmc.summary import count_entries, normalised

_HEEDLESS = 1e-24  # a beta at which only the constraints count
_LOOSEN_SECONDS = 0.03
_HOTTEST = 1e-30  # stands for a beta of 0, so that beta * -inf is -inf
_LEAST_PENALTY = 8.0
_LARGE, _SCORE_PERIOD = 10_000, 8  # past so many variables, the score is read once in so many sweeps
_MODEL_PILOT, _MODE_PILOT = 512, 96  # sweeps
_MODE_PENALTY = 2.0  # for a forbidden entry at first, in units of a typical variable's range of scores


def _site_seconds(card: Integers32, potts: Reals | AnyIntegers, tabled: Reals | AnyIntegers) -> float:
    """The cost model of one group's sweep, given how many edges of each kind each variable has."""
    spin = (card == 2) & (tabled == 0)
    each = np.where(spin, 8.0, 12.0 + 4.0 * card)[card > 1].sum()
    return 1e-9 * float(60 + 2 * len(card) + each + 0.8 * (card @ potts) + (10 + 1.5 * card) @ tabled)


def seconds_per_sweep(graph: Graph) -> float:
    """The time of a sweep of 16 chains of single-variable Gibbs on one core.

    It is estimated from structure alone: pairs of one table count as Potts.
    """
    potts, tabled = np.zeros((2, graph.variables))
    _count_edges(graph.card, graph.start, graph.var, graph.base, potts, tabled)
    return _site_seconds(graph.card, potts, tabled)


def score_period(graph: Graph) -> int:
    """The sweeps between readings of the score, for chains that stay at one temperature."""
    return _SCORE_PERIOD if graph.variables > _LARGE else 1


@kernel
def _count_edges(
    card: Integers32, start: Integers, var: Integers32, base: Integers, potts: Reals, tabled: Reals
) -> None:
    for f in range(len(base)):
        first, arity, shared = start[f], start[f + 1] - start[f], base[min(f + 1, len(base) - 1)] == base[f]
        counts = potts if arity == 2 and (shared or card[var[first]] == card[var[first + 1]] == 2) else tabled
        for s in range(first, first + arity if arity > 1 else 0):
            counts[var[s]] += 1


class Gibbs(AnnealingKernel):
    """`width` is 0 for single-variable updates, or else log2 of the entries that a block's tables may have.

    The blocks are planned in about `planning` seconds at most.
    """

    lanes, chains, rungs = LANES, 32, 12

    def __init__(
        self, problem: Problem, seed: int, memory: float = np.inf, *, width: int = 0, planning: float = np.inf
    ) -> None:
        super().__init__(problem, seed, memory)
        self.layout = LaneLayout(self.graph, problem.theta, potts=not width, memory=memory)
        self._blocks = plan_blocks(self.layout, width, seed, memory, planning) if width else None
        self._dtype = np.uint8 if self.graph.card.max(initial=1) <= 256 else np.int32
        self._renew()

    def _renew(self) -> None:
        if self.layout.constant == -np.inf:
            raise impossible()
        self._penalty = max(self.layout.typical_range(0.9) if self.layout.forbids else 0.0, _LEAST_PENALTY)
        card, _, _, couplings, tables = scores = self.layout.scores
        seconds = _site_seconds(card, np.diff(couplings.start), np.diff(tables.start).astype(np.int64))
        work, blocks = int(card.max(initial=1)) + SPARE, self._blocks
        if blocks is None:
            self.moves = Moves(scores, self.layout.sites, None, work, seconds)
        else:
            self.moves = Moves(scores, None, blocks, work + blocks.work(), seconds / 4 + blocks.seconds(card))
        self.seconds, self.constant = self.moves.seconds, self.layout.constant
        self.group_bytes = LANES * (2 * len(card) * np.dtype(self._dtype).itemsize + 4 * self.moves.work)

    def temperatures(self, beta: Reals) -> Reals:
        """Constraints harden by degrees, so hot chains pass between allowed states that no allowed move joins.

        The penalty outweighs the finite scores, or chains would freeze in a forbidden state and all thaw into the same
        allowed one.
        """
        beta = np.maximum(beta, _HOTTEST)
        with np.errstate(divide="ignore"):
            return np.stack([beta, beta * self._penalty / np.maximum(1 - beta, 0)], axis=-1)

    def move(self, group: Group, temperatures: Reals, sweeps: int, team: Team, sums: Reals | None) -> Iterator[Stretch]:
        period = score_period(self.graph) if temperatures.size == 2 else 1
        return sweeps_of(self.moves, group, _heats(temperatures), sweeps, team.stop, sums, period)

    def burn(self, group: Group, temperatures: Reals, sweeps: int, team: Team) -> None:
        for _ in sweeps_of(
            self.moves, group, _heats(temperatures), sweeps, team.stop, None, int(len(group.states) > 1)
        ):
            pass

    def tilted(self, field: Reals) -> Self:
        other, (scores, sites) = copy(self), self.moves[:2]
        own = scores.own.copy()
        own[: len(field)] += field
        if sites is not None and len(sites.spins.var):
            bias = sites.spins.bias + np.diff(field)[scores.first[sites.spins.var]].astype(np.float32)
            sites = sites._replace(spins=sites.spins._replace(bias=bias))
        other.moves = self.moves._replace(scores=scores._replace(own=own), sites=sites)
        return other

    def score(self, group: Group) -> Reals:
        measured = np.empty(2 * LANES)
        measure(self.moves.scores, group.states[0], measured, 0)
        return np.where(measured[LANES:] > 0, -np.inf, measured[:LANES])

    def new_sums(self) -> Reals:
        return self.layout.new_sums()

    def total(self, sums: list[Reals]) -> Reals:
        return self.layout.unpacked(sums)

    def add_mu(
        self, groups: list[Group], temperatures: Reals, sweeps: int, team: Team, mu: Reals, weights: Reals
    ) -> None:
        graph, joint = self.graph, np.flatnonzero(np.diff(self.graph.start) > 1)
        share = (graph.scale * weights[graph.factor_example])[joint] / (sweeps * sum(group.live for group in groups))

        def gather(group: Group) -> tuple[Reals, Reals]:
            sums, counts = self.new_sums(), np.zeros(len(mu))
            for stretch in self.move(group, temperatures, sweeps, team, sums):
                count_entries(graph, joint, share, stretch.states, group.live, counts)
            return sums, counts

        parts = team.map(gather, groups, sweeps * self.seconds * len(groups))
        marginals = normalised(graph.card, self.total([sums for sums, _ in parts]))
        mu += sum(counts for _, counts in parts)
        add_own(graph, mu, marginals, weights)
        add_unary(graph, mu, marginals, weights)

    def scatter(self, number: int, live: int = LANES) -> Group:
        """Each variable is uniform over the states that its unary scores allow."""
        card, first, own, _, _ = self.moves.scores
        group = Group(aligned(len(card) * LANES, self._dtype)[None], rng.lane_stream(self.seed, number), LANES, live)
        _scatter(first, own, group.random, group.states[0])
        return group

    @property
    def log_states(self) -> float:
        _, first, own, _, _ = self.moves.scores
        return float(np.log(np.diff(offsets(own > -np.inf)[first])).sum())

    def start(self, chains: int, team: Team, states: AnyIntegers | None = None) -> list[Group]:
        given = np.empty((0, self.graph.variables), np.int32) if states is None else states[:chains]

        def begin(number: int) -> Group:
            group = self.scatter(number, min(LANES, chains - number * LANES))
            rows = given[number * LANES : (number + 1) * LANES]
            if self.layout.forbids and len(rows) < LANES:
                self._loosen(group, team)
            group.rows()[: len(rows)] = rows
            return group

        groups = team.map(begin, range(-(-chains // LANES)), 4 * chains / LANES * self.seconds)
        if self.layout.forbids or len(given):
            self._repair(groups, team)
        self.dispersed = starts.dispersed(self.problem, groups[0].rows(), team, self.memory)
        return groups

    def retarget(self, theta: Reals, groups: list[Group], team: Team) -> None:
        self.problem = Problem(self.graph, theta)
        self.layout.fill(theta)
        self._renew()
        if self.layout.forbids or self.moves.scores.own.min() == -np.inf:
            self._repair(groups, team)

    def path_to_model(self, sweeps: int, pilot: int, team: Team) -> Reals:
        """Spaced so that each step adds the same variance to an importance weight's log."""
        steps = int(np.clip(sweeps // 4, 4, _MODEL_PILOT))
        beta = (1 - np.cos(np.linspace(0, 1, steps + 1) ** 1.5 * np.pi)) / 2
        path = self.temperatures(beta[:-1])
        score, broken = self._pilot(path, pilot, team)
        # A stuck chain would add variance wherever the steps went, so only what changes within a few sweeps counts.
        earlier = np.maximum(np.arange(steps - 1) - 1 - steps // 32, 0)
        changes = score[:-1] - score[earlier], broken[:-1] - broken[earlier]
        lengths = (log_density(path[1:], *changes) - log_density(path[:-1], *changes)).std(axis=1)
        lengths = np.append(np.minimum(lengths, np.quantile(lengths, 0.9)), 0) + lengths.clip(max=1).mean() / 8
        return self.temperatures(np.minimum(tempering.respaced(beta, lengths, sweeps + 1)[:-1], 1 - 1e-6))

    def path_to_mode(self, sweeps: int, pilot: int, team: Team) -> Reals:
        """An annealing schedule that lingers at the temperatures at which the score moves most."""
        unit, steps = self.layout.typical_range(), int(np.clip(sweeps // 4, 8, _MODE_PILOT))

        def path(beta: Reals) -> Reals:
            return np.stack([beta, beta * _MODE_PENALTY * unit * np.maximum(1, beta * unit / 16)], axis=-1)

        beta = np.geomspace(0.1, 1e4, steps) / unit
        changes = log_density(path(beta[1:]), *np.diff(self._pilot(path(beta), pilot, team), axis=1)) / beta[1:, None]
        lengths = np.minimum(changes.std(axis=1) * np.diff(beta), np.sqrt(self.graph.variables))
        return path(np.exp(tempering.respaced(np.log(beta), lengths, sweeps)))

    def _pilot(self, path: Reals, number: int, team: Team) -> Reals:
        """[2, steps, LANES]: the score and the violation of a group that follows the path."""
        moved = self.move(self.scatter(number), path[:, None], len(path), team, None)
        return np.concatenate([np.stack([stretch.score, stretch.violation]) for stretch in moved], axis=1)

    def _loosen(self, group: Group, team: Team) -> None:
        """Sweeps under the constraints alone meet easy ones in all the chains at once, and spare the search."""
        slowly = min(int(_LOOSEN_SECONDS / self.seconds), 8 * self.graph.variables)
        for penalty in (np.full(3, 100.0), np.geomspace(1, 16, slowly)):
            self.burn(
                group, np.stack([np.full(len(penalty), _HEEDLESS), penalty], axis=-1)[:, None], len(penalty), team
            )
            if np.isfinite(self.score(group)).mean() >= 0.5:
                return

    def _repair(self, groups: list[Group], team: Team) -> None:
        """Moves each chain that is in a forbidden state to an allowed one nearby, on every rung."""
        if all(np.isfinite(self.score(group)).all() for group in groups):
            return
        preferred = np.concatenate([group.rows() for group in groups])
        states, found = starts.allowed_states(self.problem, preferred, self.seed, team, self.memory)
        self.independent = bool(found.mean() >= 0.5)
        for chain in np.flatnonzero((states != preferred).any(axis=1)).tolist():
            groups[chain // LANES].states[:, chain % LANES :: LANES] = states[chain]


def _heats(temperatures: Reals) -> Reals32:
    """The temperatures as `sweeps_of` takes them."""
    heats = temperatures.astype(np.float32)
    heats[..., 1] = -temperatures[..., 1] / temperatures[..., 0]
    return heats


@kernel
def _scatter(first: Unsigned32, own: Reals32, random: Unsigned32, states: Bytes) -> None:
    for v in range(len(first) - 1):
        choices = 0
        for k in range(first[v], first[v + 1]):
            choices += own[k] > -np.inf
        state = convert(rng.lane_uniform(random) * choices, np.int32)
        for k in range(first[v], first[v + 1] if choices < first[v + 1] - first[v] else 0):
            if own[k] == -np.inf:
                state = select(state >= k - first[v], state + 1, state)
        store(states, v * LANES, convert(state, states.dtype))
