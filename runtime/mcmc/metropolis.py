"""The Metropolis kernel, for problems with global factors. `metropolis_moves` describes its moves."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from fgc.base.arrays import AnyIntegers, Reals, offsets
from fgc.base.team import Team
from fgc.compiler.problem import Problem
from fgc.runtime.core.factors import like_theta
from fgc.runtime.core.scoring import scores, tally
from fgc.runtime.mcmc import starts
from fgc.runtime.mcmc.incremental import BROKEN, SCORE, VIOLATION
from fgc.runtime.mcmc.kernel import AnnealingKernel, Group, Stretch
from fgc.runtime.mcmc.metropolis_moves import Chain, Temperatures
from fgc.runtime.mcmc.metropolis_wiring import TUNING, Neighbourhood

_KEY, _PILOT_KEY = 2, 4  # of the random streams
_PILOT_SWEEPS = 16
_HOT, _COLD = 0.3, 30.0  # beta, over the size of one variable's effect on the score


class Metropolis(AnnealingKernel):
    """A group is one chain. Tempering leaves the constraints hard, so no chain rests in a forbidden state."""

    lanes, chains, rungs = 1, 8, 6

    def __init__(self, problem: Problem, seed: int, memory: float) -> None:
        super().__init__(problem, seed, memory)
        self.neighbourhood = Neighbourhood(problem, memory)
        self.seconds, self.group_bytes = self.neighbourhood.seconds, 16 * (self.graph.variables + 1)

    def start(self, chains: int, team: Team, states: AnyIntegers | None = None) -> list[Group]:
        preferred = self.neighbourhood.uniform(chains, self.seed)
        if states is not None:
            preferred[: len(states)] = states[:chains]
        rows, found = starts.allowed_states(self.problem, preferred, self.seed, team, self.memory, self.neighbourhood)
        self.dispersed = chains > 1 and starts.dispersed(self.problem, rows, team, self.memory)
        self.independent = bool(found.mean() > 0.5)
        self.constant = float(scores(self.problem, rows[0]).sum())  # so that it does not drown the score's variance
        return [self._group(chain) for chain in self.neighbourhood.chains(rows, self.seed, _KEY)]

    def scatter(self, number: int) -> Group:
        state = np.random.default_rng([self.seed, number]).integers(self.graph.card)
        return self._group(self.neighbourhood.chains(state[None], self.seed, _PILOT_KEY + number)[0])

    @property
    def log_states(self) -> float:
        return float(np.log(self.graph.card.astype(np.float64)).sum())

    def score(self, group: Group) -> Reals:
        score: Reals = scores(self.problem, group.rows()).sum(axis=1) - self.constant
        return score

    def tilted(self, field: Reals) -> Self:
        other = copy(self)
        other.problem = replace(self.problem, theta=self.problem.theta + like_theta(self.problem, field))
        return other

    def retarget(self, theta: Reals, groups: list[Group], team: Team) -> None:
        before, self.problem = self.problem.theta, replace(self.problem, theta=theta.copy())
        if not np.array_equal(theta == -np.inf, before == -np.inf):
            now = np.array([group.states[0] for group in groups])
            rows, _ = starts.allowed_states(self.problem, now, self.seed, team, self.memory, self.neighbourhood)
            for group, row in zip(groups, rows, strict=True):
                group.states[:] = row

    def move(
        self, group: Group, temperatures: Reals, sweeps: int, team: Team, sums: Reals | None, tuning: float = 0.0
    ) -> Iterator[Stretch]:
        beta, penalty = np.broadcast_to(temperatures, (sweeps, *temperatures.shape[1:])).transpose(2, 0, 1)
        tuning = (
            TUNING if len(temperatures) > 1 and beta.max() > 1 else tuning
        )  # a search for the mode needs no balance
        chain, first = Chain(group.states, group.tuning, group.refused, group.random), offsets(self.graph.card)[:-1]
        schedule = Temperatures(beta, penalty[:, 0], False, tuning)
        for states, totals in self.neighbourhood.sweeps(self.problem.theta, chain, schedule, team):
            group.offers += len(states) * self.graph.examples
            if sums is not None:
                sums += np.bincount((states + first).ravel(), minlength=len(sums))
            violation = np.where(totals[..., BROKEN] > 0, totals[..., VIOLATION], 0.0).sum(axis=1, keepdims=True)
            yield Stretch(states, totals[..., SCORE].sum(axis=1, keepdims=True) - self.constant, violation)

    def burn(self, group: Group, temperatures: Reals, sweeps: int, team: Team) -> None:
        for _ in self.move(group, temperatures, sweeps, team, None, TUNING):
            pass

    def add_mu(
        self, groups: list[Group], temperatures: Reals, sweeps: int, team: Team, mu: Reals, weights: Reals
    ) -> None:
        def gather(group: Group) -> Reals:
            beliefs = np.zeros(len(mu))
            # A learner moves the scores without another burn-in, so the tuning goes on, too slowly to bias anything.
            for stretch in self.move(group, temperatures, sweeps, team, None, TUNING / 20):
                tally(self.problem, beliefs, stretch.states, weights / (sweeps * len(groups)))
            return beliefs

        mu += sum(team.map(gather, groups, sweeps * self.seconds * len(groups)))

    def path_to_model(self, sweeps: int, pilot: int, team: Team) -> Reals:
        """The constraints harden first, and then the score comes in."""
        spread, forbids = self._wander(pilot, team)
        hardening = sweeps // 2 if forbids or len(self.neighbourhood.circuit.required) else 1
        steep, top = np.log(2 + spread), 4 + 2 * np.log(2 + self.neighbourhood.moves.tries.sum())
        rising = np.expm1(np.linspace(0, steep, sweeps - hardening, endpoint=False)) / np.expm1(steep)
        penalty = np.append(top * np.linspace(0, 1, hardening) ** 2, np.full(sweeps - hardening, np.inf))
        return np.stack([np.append(np.zeros(hardening), rising), penalty], axis=-1)

    def path_to_mode(self, sweeps: int, pilot: int, team: Team) -> Reals:
        """A stiff global factor and the local scores may be of very different sizes, and the path spans both."""
        finite = Problem(self.graph, np.where(self.problem.theta > -np.inf, self.problem.theta, 0))
        local = scores(finite, self.neighbourhood.uniform(_PILOT_SWEEPS, self.seed)).sum(axis=1).std()
        spreads = np.array([self._wander(pilot, team)[0], local])
        free = len(self.neighbourhood.moves.free)
        effects = spreads[spreads > 1e-9] / np.sqrt(free) if spreads.max() > 1e-9 else np.ones(1)
        return self.temperatures(np.geomspace(_HOT / effects.max(), _COLD / effects.min(), sweeps))

    def _wander(self, number: int, team: Team) -> tuple[float, bool]:
        """Over nearly uniform states: (the deviation of the finite part of the score, whether any was forbidden)."""

        def wander(group: Group) -> Reals:
            moved = self.move(group, np.zeros((1, 1, 2)), _PILOT_SWEEPS, team, None)
            return np.concatenate([np.hstack([stretch.score, stretch.violation]) for stretch in moved]).T

        score, violation = team.map(wander, [self.scatter(number)], _PILOT_SWEEPS * self.seconds)[0]
        return float(score.clip(-1e100, 1e100).std()), bool(violation.any())

    @staticmethod
    def _group(chain: Chain) -> Group:
        return Group(chain.ladder, chain.random, 1, 1, refused=chain.refused, tuning=chain.penalties)
