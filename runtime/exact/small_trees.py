"""Both passes over a small contraction tree in one call, since Python between its kernels would cost more than they."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals
from fgc.base.jit import inline, kernel
from fgc.compiler.analysis.arc_consistency import Domains
from fgc.compiler.analysis.schedule import HEADER, SPLIT_WORK, UNIT_PLACE, Places, Schedule
from fgc.compiler.analysis.trees import Leaves, Tree
from fgc.runtime.exact import passes
from fgc.runtime.exact.contraction import LEVEL, SUM, Scratch, scratch
from fgc.runtime.exact.shuffle import WIDTH
from fgc.runtime.exact.workspace import aligned

_ENTRIES = 2**15  # of a workspace, which is kept


class _Workspace(NamedTuple):
    work: Reals
    beliefs: Reals
    address: Integers
    weights: Reals  # beside the steps


class SmallTree:
    """Elimination in one kernel, for a schedule that `fits`. `example` is that of each component."""

    def __init__(self, schedule: Schedule, domains: Domains, example: Integers32, semirings: Integers) -> None:
        (self._part,), self._most_states = schedule.parts, schedule.most_states
        self._structure = schedule.tree, schedule.leaves, domains, schedule.places
        self._order = self._part.leaves, self._part.steps, schedule.bounds, example, semirings
        self._spare: list[tuple[_Workspace, Scratch]] = []

    @staticmethod
    def fits(schedule: Schedule) -> bool:
        if len(schedule.parts) != 1:
            return False
        (part,) = schedule.parts
        return part.slices == 1 and len(part.segments) == 2 and part.entries <= _ENTRIES and part.products < SPLIT_WORK

    def gradient(self, theta: Reals, mu: Reals, weights: Reals, wanted: int) -> Reals | None:
        """Adds the weighted beliefs to mu, and returns log Z.

        If an example is impossible or would underflow, it adds nothing.
        """
        try:
            rooms = self._spare.pop()
        except IndexError:
            part = self._part
            arrays = np.empty(part.leaf_end + WIDTH), np.empty(part.largest_leaf, np.int64), np.empty(len(part.steps))
            rooms = _Workspace(aligned(int(part.entries)), *arrays), scratch(self._most_states)
        log_z = np.zeros(len(weights))
        fixed = self._structure + self._order
        done = _gradient(*fixed, *rooms, theta, weights, wanted, mu, log_z)
        self._spare.append(rooms)
        return log_z if done else None


@inline
def _make_one(work: Reals, at: int) -> None:
    for k in range(-HEADER, 1):
        work[at + k] = k != LEVEL


@kernel
def _gradient(
    tree: Tree, views: Leaves, domains: Domains, places: Places, leaves: Integers, steps: Integers, bounds: Integers,
    example: Integers32, semirings: Integers, own: _Workspace, room: Scratch, theta: Reals, weights: Reals,
    wanted: int, mu: Reals, log_z: Reals,
) -> bool:  # fmt: skip
    _make_one(own.work, UNIT_PLACE)
    passes.load_leaves(tree, views, domains, leaves, places.value, theta, own.work, own.address, SUM)
    if not passes.upward(tree, places, own.work, room, None, steps, semirings):
        return False
    for component in range(len(example)):
        root = places.value[steps[bounds[component + 1] - 1]]
        if not own.work[root] > 0:
            return False
        log_z[example[component]] += np.log(own.work[root]) + own.work[root + LEVEL]
        own.weights[bounds[component] : bounds[component + 1]] = weights[example[component]]
        _make_one(own.work, root)
    own.beliefs[:] = 0.0
    if not passes.downward(tree, places, own.work, room, None, steps, own.weights, wanted, own.beliefs, SUM):
        return False
    passes.unload_beliefs(tree, views, domains, leaves, places.value, own.beliefs, wanted, mu, own.address, SUM)
    return True
