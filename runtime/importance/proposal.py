"""Importance sampling, accept-reject and beam search, guided by mini-buckets (see `smc`)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fgc.base import rng
from fgc.base.arrays import Integers, Integers32, owners
from fgc.base.jit import kernel
from fgc.base.team import Team
from fgc.runtime.importance import smc
from fgc.runtime.variational.minibuckets import MiniBuckets

# For each particle:
_STEP_SECONDS = 2e-8  # to resample and merge it
_STATE_SECONDS = 3e-10  # to read one of its states
_ENTRY_SECONDS = 2.5e-9  # to read one entry of a table
_FOLLOW_SECONDS = 1e-8  # to draw one of its variables


@dataclass(frozen=True)
class Population:
    """What one population found. It is an estimate of log Z, or of the best score; from a beam, a lower bound."""

    value: float
    upper: float  # a bound, which is -inf if it is proved that no state is allowed
    states: Integers32  # [draws, variables]; no rows if it died out
    seconds: float  # by the count of its work


class MiniBucketProposal:
    """Reads the tables that the mini-buckets' last iteration left. It treats all examples as one."""

    def __init__(self, buckets: MiniBuckets) -> None:
        self._buckets, self._tree, self.bound = buckets, buckets.tree, float(buckets.log_z().sum())
        parts = buckets.parts
        count, variable = len(parts.order), owners(parts.bucket)[owners(parts.start)].astype(np.int64)
        by_scope = np.argsort(parts.scope, kind="stable")
        parent, root, size = np.full((3, count), -1)
        _elimination_tree(parts.scope[by_scope], variable[by_scope], np.diff(parts.bucket), parent, root, size)
        largest_first, position = np.argsort(-size, kind="stable")[: np.count_nonzero(size)], np.full(count, -1)
        _depth_first(largest_first, parent, size, position, root)
        self._route = largest_first[np.argsort(position[largest_first])]
        self._rest = np.flatnonzero(size == 0)[::-1].copy()
        self._last = np.full(count, -1)
        np.maximum.at(self._last, parts.scope, position[variable])
        self._keys = rng.streams(0, count).view(np.int64)
        self._states = int(parts.card.max(initial=1))
        steps = len(self._route)
        live = np.arange(1, steps + 1) - np.cumsum(np.bincount(self._last[self._route], minlength=steps))
        reading = (
            _STATE_SECONDS * np.diff(parts.start[parts.bucket]) + _ENTRY_SECONDS * np.diff(parts.bucket) * parts.card
        )
        self._effort = (
            _STEP_SECONDS + 3 * _STATE_SECONDS * live + (reading + 2 * _ENTRY_SECONDS * parts.card)[self._route]
        )
        self._proposing = float((_FOLLOW_SECONDS + reading).sum()) + _FOLLOW_SECONDS
        self._drawing = self._proposing - float(reading[self._route].sum())

    def particles(self, seconds: float, memory: float) -> int:
        """About how many particles one population can have."""
        steps, variables = len(self._route), len(self._keys)
        by_time = seconds / (float(self._effort.sum()) + self._drawing)
        by_memory = memory / (12 * steps + 20 * variables + 16 * self._states + 64)
        return max(int(min(by_time, by_memory, 2**30 / self._states)), 1)

    def sample(self, particles: int, seed: int, key: int, team: Team) -> Population:
        """Each draw is unbiased for the model once it is weighted by exp(value)."""
        return self._run(self._people(particles, len(self._route), seed, key), particles, team, beam=False)

    def search(self, particles: int, team: Team) -> Population:
        """A population with one assignment, which under mini-buckets of maxima is the best that it found."""
        return self._run(self._people(particles, len(self._route), 0, 0), 1, team, beam=True)

    def propose(self, particles: int, seed: int, key: int, team: Team) -> Population:
        """The accepted ones of `particles` proposals: independent draws, each kept with chance Z / exp(bound)."""
        people, everything = self._people(particles, 0, seed, key), np.arange(len(self._keys))[::-1].copy()
        smc.follow(self._tree, self._buckets.tables, everything, people, particles, False, team.stop)
        return accepted(self._assignments(people, particles), particles, self.bound, particles * self._proposing)

    def _run(self, people: smc.Particles, draws: int, team: Team, *, beam: bool) -> Population:
        tree, tables, best = self._tree, self._buckets.tables, self._buckets.maximum
        weight, dropped, work = smc.grow(
            tree, tables, self._route, self._last, self._keys, self._effort, people, beam, best, team.stop
        )
        value = self.bound + weight
        upper = min(self.bound + (max(weight, dropped) if best else float(np.logaddexp(weight, dropped))), self.bound)
        draws = draws if value > -math.inf else 0
        if draws:
            smc.trace(self._route, people, draws, best)
            smc.follow(tree, tables, self._rest, people, draws, best, team.stop)
        seconds = work + draws * self._drawing
        return Population(value, value if dropped == -math.inf else upper, self._assignments(people, draws), seconds)

    def _assignments(self, people: smc.Particles, draws: int) -> Integers32:
        states: Integers32 = people.states[self._buckets.parts.rank, :draws].T
        kept = people.weights[:draws] > -np.inf
        return states if kept.all() else states[kept]

    def _people(self, particles: int, steps: int, seed: int, key: int) -> smc.Particles:
        return smc.Particles(
            states=np.empty((len(self._keys), particles), np.int32),
            weights=np.empty(particles),
            children=np.empty(self._states * particles),
            shares=np.empty(self._states * particles),
            counts=np.empty(steps + 1, np.int64),
            ancestors=np.empty((steps, particles), np.int32),
            heads=np.empty((steps, particles), np.int32),
            parts=np.empty((steps, particles), np.float32),
            spare=np.empty((4, particles), np.int32),
            hashes=np.empty(particles, np.int64),
            slots=np.empty(4 << particles.bit_length(), np.int32),
            live=np.empty(len(self._keys), np.int64),
            stream=rng.streams(seed, 1, key),
        )


def accepted(states: Integers32, proposals: int, bound: float, seconds: float) -> Population:
    value = bound + math.log(len(states) / proposals) if len(states) else -math.inf
    return Population(value, bound, states, seconds)


@kernel
def _elimination_tree(
    later: Integers, earlier: Integers, members: Integers, parent: Integers, root: Integers, size: Integers
) -> None:
    """Liu's algorithm, on pairs sorted by the later variable.

    `size[v]` counts the variables of v's subtree that have a split bucket at or below them.
    """
    for pair in range(len(later)):
        variable = earlier[pair]
        while 0 <= variable < later[pair]:
            above, root[variable] = root[variable], later[pair]
            if above < 0:
                parent[variable] = later[pair]
            variable = above
    for variable in range(len(size)):
        size[variable] = 0
    for variable in range(len(size)):
        size[variable] += size[variable] > 0 or members[variable] > 1
        if parent[variable] >= 0:
            size[parent[variable]] += size[variable]


@kernel
def _depth_first(largest_first: Integers, parent: Integers, size: Integers, position: Integers, end: Integers) -> None:
    """Each variable's place in a depth-first walk that leaves the largest subtree for last."""
    roots_end = len(largest_first)
    for variable in largest_first:
        if parent[variable] < 0:
            end[variable] = roots_end
            roots_end -= size[variable]
        else:
            end[variable] = end[parent[variable]]
            end[parent[variable]] -= size[variable]
        position[variable] = end[variable] - size[variable]
