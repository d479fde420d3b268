"""The log Z of each mode, by annealed importance sampling from its mean field q:

    p[t](y) = q(y) ** (1 - t) * exp(t * score(y)),    log w = sum of dt * (score(y) - log q(y))

No barrier lies on that path. A state belongs to the mode whose q gives it most, and a chain that ends in another mode's
state has weight 0. So the modes' Z add up to the model's, even if chains pass between them.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fgc.base.arrays import Integers32, Reals, offsets
from fgc.base.simd import LANES
from fgc.base.team import Team
from fgc.runtime.mcmc.ais import COLLAPSE, FEWEST_CHAINS, MOST_CHAINS, SETTLING, Weights
from fgc.runtime.mcmc.kernel import AnnealingKernel
from fgc.runtime.variational.mean_field import independent_draws

_DEFENCE = 0.05  # the mass that q spreads over all states, so that none that is allowed has none
_CALL_SECONDS = 1.2e-4  # of a step of one group, beside its sweeps
_MEASURING = 0.8  # the cost of tilting the scores and reading them, in sweeps
_FEWEST_STEPS, _FINE = 4, 0.25  # the variance of log w at which more chains gain as much as more steps
_MOST_SWEEPS = 8


class ModeWeights:
    """`ends[mode]` is int32 [rows, variables]: where those of its last chains ended that stayed in it."""

    def __init__(self, kernel: AnnealingKernel, marginals: Sequence[Reals], team: Team) -> None:
        self._kernel, self._team, self._groups = kernel, team, 0
        card, q = kernel.graph.card, np.array(marginals)
        self._cell = offsets(card)[:-1]
        q += _DEFENCE / q.shape[1]
        self._log_q = np.log(q / np.repeat(np.add.reduceat(q, self._cell, axis=1), card, axis=1))
        overhead = _CALL_SECONDS * (1 if kernel.lanes > 1 else 3)
        self._sweeps = int(np.clip(overhead / kernel.seconds, 1, _MOST_SWEEPS))  # in a step
        self._seconds = overhead + (self._sweeps + _MEASURING) * kernel.seconds
        self.ends = dict[int, Integers32]()

    def weigh(self, mode: int, seconds: float, spread: float | None, forward_only: bool) -> Weights:
        """Weighs a mode in about so many seconds. Without the `spread` of an earlier run, it is a short one."""
        lanes, affordable = self._kernel.lanes, seconds / self._seconds  # steps of one group
        collapses = spread is not None and spread * FEWEST_CHAINS / lanes > COLLAPSE * affordable
        chains, both_ways = LANES, collapses and not forward_only
        if spread is not None and not collapses:
            fitting = lanes * affordable / max(spread / _FINE, 4 * _FEWEST_STEPS)
            chains = int(np.clip(fitting, FEWEST_CHAINS, 4 * MOST_CHAINS))
        groups = chains // lanes
        steps = max(int(affordable / groups / (2 + 1 / SETTLING if both_ways else 1)), _FEWEST_STEPS)
        numbers, self._groups = range(self._groups, self._groups + groups), self._groups + groups
        # Steps are short and go through Python, so threads gain only where the sweeps are long.
        busy = groups * steps * self._seconds * (self._kernel.seconds > _CALL_SECONDS)
        parts = self._team.map(lambda number: self._anneal(mode, number, steps, both_ways), numbers, busy)
        forward, reverse, ends = map(np.concatenate, zip(*parts, strict=True))
        self.ends[mode] = ends[:FEWEST_CHAINS]
        return Weights(forward, reverse, steps)

    def _anneal(self, mode: int, number: int, steps: int, both_ways: bool) -> tuple[Reals, Reals, Integers32]:
        """(log w forward; that of the chains that stayed in the mode, in reverse; some of their states)."""
        kernel, log_q, team = self._kernel, self._log_q[mode], self._team
        group, ratio = kernel.scatter(number), kernel.tilted(-log_q)
        random = np.random.default_rng([kernel.seed, number])
        group.rows()[:] = independent_draws(kernel.graph.card, np.exp(log_q), kernel.lanes, random)

        def walk(path: Reals) -> Reals:
            """Once the clock strikes, it goes to the end in one step."""
            total = np.zeros(kernel.lanes)
            for before, t in pairwise(path):
                if team.late():
                    total += abs(path[-1] - before) * ratio.score(group)
                    break
                total += abs(t - before) * ratio.score(group)
                if t > 0:
                    tilted = kernel.tilted(log_q * ((1 - t) / t))
                    tilted.burn(group, kernel.temperatures(np.full((1, 1), t)), self._sweeps, team)
            return total

        path = np.linspace(0, 1, steps + 1)
        forward, ends = walk(path) + kernel.constant, group.rows().astype(np.int32)
        stayed = np.array([self._log_q[:, self._cell + row].sum(axis=1).argmax() == mode for row in ends])
        stayed &= forward > -np.inf
        forward, reverse = np.where(stayed, forward, -np.inf), np.zeros(0)
        if both_ways and not team.late():
            kernel.burn(group, kernel.temperatures(np.ones((1, 1))), steps * self._sweeps // SETTLING, team)
            reverse = walk(path[::-1])[stayed] + kernel.constant
        return forward, reverse, ends[stayed]
