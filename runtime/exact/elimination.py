"""Exact inference on any graph: a schedule's parts, and the slices of those that are conditioned, put together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from fgc.base import rng
from fgc.base.arrays import Integers, Integers32, Reals, binned
from fgc.base.team import Team, progress
from fgc.compiler.analysis.arc_consistency import Domains
from fgc.compiler.analysis.elimination import Analysis, Elimination
from fgc.compiler.analysis.schedule import SPLIT_WORK, Subtree
from fgc.runtime.exact.contraction import LOG_SUM, MAX, SUM
from fgc.runtime.exact.covariance import LANES, Directions
from fgc.runtime.exact.small_trees import SmallTree
from fgc.runtime.exact.workspace import Underflow, Workspace, unload, unload_covariances

R = TypeVar("R")

_WAVE = 64  # parts whose results are held at once
_MOST_TANGENTS = 2**27  # bytes for one part, unless it takes the fewest directions at a time
WITH_TANGENTS = 1 + LANES  # the least memory of a covariance, in times that of a gradient
_BRIEF_PART = 0.5  # seconds: a longer one runs on the calling thread, which hears Ctrl-C between its kernels


class VariableElimination:
    def __init__(self, analysis: Analysis) -> None:
        plan = analysis.plan
        if not isinstance(plan, Elimination):
            raise analysis.refusal()
        self.graph, self.memory, self.plan, self.schedule = analysis.graph, analysis.memory, plan, plan.schedule
        self.example = np.empty(len(analysis.costs), np.int32)  # of each component
        self.example[analysis.component] = self.graph.example
        card, begin, self.states = plan.domains
        self.begin = begin[plan.order]
        # A leaf's base already holds the state of a variable that has only one.
        self.domains = Domains(card[plan.order], np.where(card[plan.order] > 1, self.begin, 0), self.states)
        tree = self.schedule.tree
        self.semirings = {s: np.full(len(tree.size), s, np.int64) for s in (SUM, LOG_SUM, MAX)}
        if plan.last is not None:
            steps = self.schedule.steps
            bucket = plan.order[tree.scope[tree.start[tree.operands[steps].min(1)]]]
            self.semirings[MAX][steps] = np.where(plan.last[bucket], MAX, LOG_SUM)
        fits = SmallTree.fits(self.schedule)
        self._small = SmallTree(self.schedule, self.domains, self.example, self.semirings[SUM]) if fits else None

    def log_z(self, theta: Reals, team: Team) -> Reals:
        def solve(part: Subtree, team: Team) -> Reals:
            values: Reals = np.logaddexp.reduce(self._slice_values(part, theta, SUM, team))
            return values

        return self._by_example([values for _, values in self._each_part(solve, team)])

    def gradient(self, theta: Reals, mu: Reals, weights: Reals, team: Team, tables: bool) -> Reals:
        wanted = len(self.schedule.leaves.base) if tables else self.graph.variables
        if self._small and (found := self._small.gradient(theta, mu, weights, wanted)) is not None:
            return found
        beliefs = np.zeros(len(mu))
        log_z = self._believe(theta, beliefs, weights[self.example], wanted, SUM, team)
        if (weights[log_z == -np.inf] != 0).any():  # the other components of an impossible example must add nothing
            beliefs[:] = 0
            self._believe(theta, beliefs, np.where(log_z > -np.inf, weights, 0)[self.example], wanted, SUM, team)
        mu += beliefs
        return log_z

    def covariance(
        self, theta: Reals, varying: Integers | slice, directions: Reals, weights: Reals, team: Team
    ) -> tuple[Reals, Reals]:
        """The Hessian of log Z times directions.

        These are [count, the `varying` entries of theta], and 0 at the others. Returns ([count, examples]: the means of
        their scores; like `directions`: the covariances, summed by `weights`). Without any weights, only the means are
        worked out.
        """
        (count, rows), largest = directions.shape, max((part.bytes for part in self.schedule.parts), default=1)
        row = np.full(len(theta), rows)
        row[varying] = np.arange(rows)
        means, products = np.empty((count, self.graph.examples)), np.empty((count, rows))
        most = LANES * max(int(min(_MOST_TANGENTS, self.memory - largest) / largest / LANES), 1)
        for first in range(0, count, most):
            some = directions[first : first + most]
            along, into = np.zeros((2, rows + 1, len(some) + -len(some) % LANES))
            along[:rows, : len(some)] = some.T
            found = self._covary(theta, Directions(row, along), Directions(row, into), weights, team)
            means[first : first + most], products[first : first + most] = found.T[: len(some)], into.T[: len(some), :-1]
        return means, products

    def _covary(self, theta: Reals, directions: Directions, products: Directions, weights: Reals, team: Team) -> Reals:
        """Adds to `products`, in the parts' order, and returns the means."""

        def add(part: Subtree, number: int, covariances: Reals) -> None:
            unload_covariances(self.schedule, part, self._slice(part, number), covariances, products)

        def solve(part: Subtree, team: Team) -> tuple[Reals, Reals | None]:
            def run(number: int, then: Callable[[Workspace], R]) -> R:
                return self._run(part, number, theta, SUM, team, then, directions)

            weight = weights[self.example[part.components]] if len(weights) else weights
            if part.slices == 1:
                return run(0, lambda space: (space.means(), space.covariances(weight) if len(weight) else None))
            slices = [run(number, lambda space: (space.values, space.means())) for number in range(part.slices)]
            values, means = map(np.concatenate, zip(*slices, strict=True))
            shares = np.exp(values - np.logaddexp.reduce(values)) if values.max() > -np.inf else np.zeros(len(values))
            mean = shares @ means
            for number in np.flatnonzero(shares).tolist() if len(weight) else ():
                down = partial(Workspace.covariances, weights=weight * shares[number], excess=means[number] - mean)
                add(part, number, run(number, down))
            return mean[None], None

        width = directions.along.shape[1]
        means = np.zeros((self.graph.examples, width))
        for part, (found, covariances) in self._each_part(solve, team, 1 + width):
            np.add.at(means, self.example[part.components], found)
            if covariances is not None:
                add(part, 0, covariances)
        return means

    def max_marginals(self, theta: Reals, team: Team) -> tuple[Reals, Reals]:
        """(like theta: the loss against the best score that each state forces, the best scores)."""
        losses = np.full(len(theta), -np.inf)
        return losses, self._believe(theta, losses, np.zeros(len(self.example)), self.graph.variables, MAX, team)

    def map(self, theta: Reals, team: Team) -> tuple[Integers32, Reals]:
        states = np.zeros((self.graph.variables, 1), np.int32)

        def decode(space: Workspace) -> Reals:
            space.trace(states, np.zeros(1, np.uint64), MAX)
            return space.values

        def solve(part: Subtree, team: Team) -> Reals:
            best = int(self._slice_values(part, theta, MAX, team).argmax()) if part.slices > 1 else 0
            states[part.cut, 0] = self._cut_states(part, best)
            return self._run(part, best, theta, MAX, team, decode)

        scores = self._by_example([values for _, values in self._each_part(solve, team)])
        decoded = self._by_variable(states)[0]
        return decoded if self.plan.last is None else np.where(self.plan.last, decoded, -1), scores

    def sample(self, theta: Reals, count: int, seed: int, team: Team) -> tuple[Integers32, Reals]:
        states = np.zeros((self.graph.variables, count), np.int32)

        def draw(part: Subtree, number: int, into: Integers32, team: Team) -> Reals:
            def traced(space: Workspace) -> Reals:
                space.trace(into, rng.streams(seed, 1, part.components.start, number), space.semiring)
                return space.values

            return self._run(part, number, theta, SUM, team, traced)

        def solve(part: Subtree, team: Team) -> Reals:
            if part.slices == 1:
                return draw(part, 0, states, team)
            values = self._slice_values(part, theta, SUM, team)
            log_z: Reals = np.logaddexp.reduce(values)
            if log_z[0] > -np.inf:
                shares = np.exp(values[:, 0] - log_z)
                chosen = np.random.default_rng([seed, part.components.start]).choice(
                    part.slices, count, p=shares / shares.sum()
                )
                for number in np.unique(chosen).tolist():
                    drawn = np.zeros((len(states), np.count_nonzero(chosen == number)), np.int32)
                    drawn[part.cut] = self._cut_states(part, number)[:, None]
                    draw(part, number, drawn, team)
                    states[:, chosen == number] += drawn
            return log_z

        log_z = self._by_example([values for _, values in self._each_part(solve, team)])
        return self._by_variable(states), log_z

    def _believe(self, theta: Reals, mu: Reals, weights: Reals, wanted: int, semiring: int, team: Team) -> Reals:
        """Adds the beliefs of the leaves before `wanted`, times their components' weights, in the parts' order."""

        def of_slice(part: Subtree, number: int, weights: Reals, team: Team) -> tuple[Reals, Reals]:
            return self._run(part, number, theta, semiring, team, lambda s: (s.values, s.beliefs(weights, wanted)))

        def add(part: Subtree, number: int, beliefs: Reals) -> None:
            unload(self.schedule, part, self._slice(part, number), beliefs, wanted, mu, semiring)

        def solve(part: Subtree, team: Team) -> tuple[Reals, Reals | None]:
            weight = weights[part.components]
            if part.slices == 1:
                return of_slice(part, 0, weight, team)
            values = self._slice_values(part, theta, semiring, team)
            total = values.max(0) if semiring == MAX else np.logaddexp.reduce(values)
            for number in np.flatnonzero(values > -np.inf).tolist():
                loss = values[number] - total
                add(part, number, of_slice(part, number, loss if semiring == MAX else weight * np.exp(loss), team)[1])
            return total, None

        totals = []
        for part, (values, beliefs) in self._each_part(solve, team):
            totals.append(values)
            if beliefs is not None:
                add(part, 0, beliefs)
        return self._by_example(totals)

    def _each_part(
        self, solve: Callable[[Subtree, Team], R], team: Team, times: int = 1
    ) -> Iterator[tuple[Subtree, R]]:
        """Small parts run side by side, as many as fit in memory `times` over; a large one has the whole team."""

        def small(part: Subtree) -> bool:
            brief = part.slices == 1 and part.seconds < _BRIEF_PART
            return brief and self.schedule.tree.work[part.steps].max() < SPLIT_WORK

        waiting = self.schedule.parts[::-1]
        with progress("exact inference", sum(part.seconds for part in waiting)) as advance:
            while waiting:
                wave = [waiting.pop()]
                if waiting and small(wave[0]):
                    room = self.memory / times - wave[0].bytes
                    while waiting and len(wave) < _WAVE and small(waiting[-1]) and waiting[-1].bytes <= room:
                        wave.append(waiting.pop())
                        room -= wave[-1].bytes
                seconds = sum(part.seconds for part in wave)
                results = team.map(lambda part: solve(part, team), wave, seconds if len(wave) > 1 else 0)
                yield from zip(wave, results, strict=True)
                advance(seconds)

    def _run(
        self, part: Subtree, number: int, theta: Reals, semiring: int, team: Team, then: Callable[[Workspace], R],
        directions: Directions | None = None,
    ) -> R:  # fmt: skip
        """`then` of one slice's workspace, in logarithms if scaled products would underflow."""
        arguments = (self.schedule, part, self._slice(part, number), theta)
        try:
            return then(Workspace(*arguments, semiring, self.semirings[semiring], team, directions))
        except Underflow:
            pass  # leaving the handler frees the first workspace
        return then(Workspace(*arguments, LOG_SUM, self.semirings[LOG_SUM], team, directions))

    def _slice_values(self, part: Subtree, theta: Reals, semiring: int, team: Team) -> Reals:
        """[slices, components]."""
        return np.array(
            [self._run(part, n, theta, semiring, team, lambda space: space.values) for n in range(part.slices)]
        )

    def _cut_states(self, part: Subtree, number: int) -> Integers:
        return np.array(np.unravel_index(number, (1, *self.domains.card[part.cut]))[1:], np.int64)

    def _slice(self, part: Subtree, number: int) -> Domains:
        if part.slices == 1:
            return self.domains
        begin = self.domains.begin.copy()
        begin[part.cut] += self._cut_states(part, number)
        return self.domains._replace(begin=begin)

    def _by_example(self, values: list[Reals]) -> Reals:
        return binned(self.example, np.concatenate([[], *values]), self.graph.examples)

    def _by_variable(self, states: Integers32) -> Integers32:
        """[draws, variables] in the graph's states, from [ranks, draws] in those that pruning left."""
        result = np.empty(states.shape[::-1], np.int32)
        pruned = np.flatnonzero(self.begin)
        states[pruned] = self.states[self.begin[pruned, None] + states[pruned]]
        result[:, self.plan.order] = states.T
        return result
