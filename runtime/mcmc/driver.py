"""Markov chains under any kernel: burn-in, parallel tempering, thinning and diagnostics."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, Integers32, Reals
from fgc.base.team import Team, progress
from fgc.runtime.core.refusals import reserve
from fgc.runtime.mcmc import tempering
from fgc.runtime.mcmc.diagnostics import BATCHES, batch_lengths
from fgc.runtime.mcmc.kernel import Kernel
from fgc.runtime.mcmc.summary import ChainSummary

_ROUND_SECONDS = 0.5  # of all groups' work between looks at the clock
_STAGE_DRAWS = 256  # the fewest, over all chains, from which a ladder is adapted

Function = Callable[[AnyIntegers], Reals]  # from states [rows, variables] to values [rows] or [rows, quantities]


class Ensemble(Protocol):
    """Chains as a query uses them, in this process or on a cluster."""

    chains: int
    ladder: Reals

    @property
    def summary(self) -> ChainSummary: ...
    def seconds_per_sweep(self) -> float: ...
    def burn(self, sweeps: int, team: Team) -> int: ...
    def run(self, sweeps: int, team: Team, *, draws: int = 0, function: Function | None = None) -> Integers32: ...


class MarkovChains:
    """Chains that persist between calls. `summary` covers the sweeps since the last `burn` or `retarget`.

    `states` is [chains or fewer, variables], to start from; other chains start at random.
    """

    def __init__(
        self,
        kernel: Kernel,
        team: Team,
        *,
        chains: int | None = None,
        tempered: bool = False,
        states: AnyIntegers | None = None,
    ) -> None:
        self.kernel, self.graph, self.chains = kernel, kernel.graph, chains or kernel.chains
        groups = -(-self.chains // kernel.lanes)
        sums = 12 * int(self.graph.card.sum()) + 8 * kernel.lanes * (BATCHES + 4) * kernel.indicators.count
        needed = groups * (kernel.group_bytes + sums)
        reserve("running the sampler's chains", needed, kernel.memory, "lower `chains`")
        self._spare, self._groups = kernel.memory - needed, kernel.start(self.chains, team, states)
        self._most_rungs = int(min(tempering.MOST_RUNGS, 1 + self._spare / max(groups * kernel.group_bytes, 1)))
        self.ladder = np.ones(1)  # the beta of each rung
        self.refused = np.zeros(0)  # the share of exchanges that each pair of rungs refused when last measured
        if tempered and self._most_rungs > 1:
            self._restack(tempering.first_ladder(min(kernel.rungs, self._most_rungs)))
        self._forget()

    def seconds_per_sweep(self) -> float:
        """The time of a sweep of all chains on the present ladder, by the cost model."""
        return self.kernel.seconds * len(self.ladder) * len(self._groups)

    def retarget(self, theta: Reals, team: Team) -> None:
        """The chains go on from where they are, under other scores."""
        self.kernel.retarget(theta, self._groups, team)
        self._forget()

    def burn(self, sweeps: int, team: Team) -> int:
        """Returns how many sweeps were made. Tempered chains adapt their ladder, in stages that double in length."""
        shortest = max(_STAGE_DRAWS // self.kernel.chains, 1)
        stages, done = max(0, (sweeps // shortest).bit_length() - 1) if len(self.ladder) > 1 else 0, 0
        for end in [sweeps >> stage for stage in range(min(stages, 7), -1, -1)]:
            began = done
            for count in self._rounds(end - began, team):
                burn = partial(self.kernel.burn, temperatures=self._temperatures(), sweeps=count, team=team)
                team.map(burn, self._groups, count * self.seconds_per_sweep())
                done += count
            if len(self.ladder) > 1 and done - began > 1:
                self.refused = np.mean([group.refused[:-1] / max(group.offers, 1) for group in self._groups], axis=0)
                last = end == sweeps
                self._restack(self.ladder if last else tempering.adapted(self.ladder, self.refused, self._most_rungs))
        self._forget()
        return done

    def run(self, sweeps: int, team: Team, *, draws: int = 0, function: Function | None = None) -> Integers32:
        """Adds sweeps to `summary`, fewer if the clock strikes. Returns int32 [draws, variables], evenly thinned.

        `summary.values` follows `function`, which is called from several threads. A run for `draws` has sweeps enough
        for them, whatever the clock says.
        """
        kept = -(-draws // self.chains)
        reserve(f"keeping {draws:,} draws", 4 * kept * self.chains * self.graph.variables, self._spare)
        sweeps, done = max(sweeps, kept), 0
        out = np.empty((kept, self.chains, self.graph.variables), np.int32)
        when = (np.arange(1, kept + 1) * sweeps) // max(kept, 1) - 1
        with progress("sampling", sweeps) as advance:
            for length in batch_lengths(sweeps):
                rounds = []
                for count in self._rounds(length, team, hurry=done > 0 and not draws):
                    gather = partial(self._gather, count, when - done, out, function, team)
                    rounds.append((count, team.map(gather, range(len(self._groups)), count * self.seconds_per_sweep())))
                    done += count
                    advance(count)
                self._record(rounds)
        return out.reshape(kept * self.chains, self.graph.variables)[:draws]

    @property
    def summary(self) -> ChainSummary:
        if not len(self._summary.sums):
            self._summary.sums = self.kernel.total(self._sums)
        return self._summary

    def add_mu(self, mu: Reals, weights: Reals, sweeps: int, team: Team) -> None:
        """Makes some sweeps, outside `summary`, and adds to mu their estimate of weights[example] * beliefs."""
        self.kernel.add_mu(self._groups, self._temperatures(), sweeps, team, mu, weights)

    def states(self) -> Integers32:
        """[chains, variables]: where the chains of a kernel on the CPU are."""
        return np.concatenate([group.rows()[: group.live] for group in self._groups], dtype=np.int32)

    def _temperatures(self) -> Reals:
        return self.kernel.temperatures(self.ladder)[None]

    def _forget(self) -> None:
        kernel = self.kernel
        self._sums = [kernel.new_sums() for _ in self._groups]
        facts = (kernel.dispersed, kernel.independent, kernel.constant)
        self._summary = ChainSummary(self.graph.card, self.chains, np.zeros(0), *facts)

    def _restack(self, ladder: Reals) -> None:
        """Each new rung begins as a copy of the nearest old one that is no hotter."""
        for group in self._groups:
            group.restack(np.searchsorted(-self.ladder, -ladder, side="right") - 1)
        self.ladder = ladder

    def _rounds(self, sweeps: int, team: Team, *, hurry: bool = True) -> Iterator[int]:
        """Cuts sweeps into rounds that do not depend on the threads. In a `hurry`, the clock may end them."""
        rounds = -(-sweeps // max(1, int(_ROUND_SECONDS / self.seconds_per_sweep())))
        for k in range(rounds):
            if hurry and team.late():
                return
            yield (k + 1) * sweeps // rounds - k * sweeps // rounds

    def _gather(
        self, sweeps: int, when: Integers, out: Integers32, function: Function | None, team: Team, number: int
    ) -> list[tuple[Reals, Reals]]:
        """One round of one group: (sums, squares) for the traces, and for the function's values if there is one."""
        group, first, done, values = self._groups[number], number * self.kernel.lanes, 0, np.zeros((2, 1, 1))

        def visit(fetch: Callable[[], AnyIntegers], count: int) -> None:
            nonlocal done, values
            due, done = slice(*np.searchsorted(when, [done, done + count])), done + count
            if due.start == due.stop and function is None:
                return
            rows = fetch()
            out[due, first : first + group.live] = rows[when[due] - (done - count)]
            if function is not None:
                flat = rows.astype(np.int32, order="C").reshape(len(rows) * group.live, -1)
                value = np.asarray(function(flat), np.float64).reshape(len(rows), group.live, -1)
                values = values + np.stack([value.sum(axis=0), (value**2).sum(axis=0)])

        wanted = visit if function or len(when) else None
        traced = self.kernel.trace(group, self._temperatures(), sweeps, team, self._sums[number], wanted)
        return [traced, (values[0], values[1].sum(axis=0))] if function else [traced]

    def _record(self, rounds: list[tuple[int, list[list[tuple[Reals, Reals]]]]]) -> None:
        """Makes one batch of the rounds, so that its length does not depend on what a sweep costs."""
        summary, sweeps = self._summary, sum(count for count, _ in rounds)
        summary.sweeps, summary.sums = summary.sweeps + sweeps, np.zeros(0)  # added up again when they are asked for
        for k, traces in enumerate([summary.traces, summary.values][: len(rounds[0][1][0]) if rounds else 0]):
            sums = np.sum([np.concatenate([group[k][0] for group in groups]) for _, groups in rounds], axis=0)
            traces.add(sums, np.sum([group[k][1] for _, groups in rounds for group in groups], axis=0), sweeps)
