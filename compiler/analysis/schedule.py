"""Where a contraction tree's tables lie in memory, and what is done when they do not all fit.

Components are grouped into parts, each with a workspace of its own. Within a part:

- leaves that are the same view of theta share one table;
- an operand's adjoint takes the operand's place if it is the larger of the two, since the other's is computed first;
- steps are cut into segments. Only tables that cross a cut are kept; the others share one area, and the pass from the
  root computes each segment again (checkpointing);
- if that is still too much, some variables are fixed to each of their states in turn (conditioning).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Integers, Reals, offsets, runs
from fgc.base.jit import inline, kernel
from fgc.compiler.analysis.trees import Leaves, Tree

MOST_ENTRIES = 1e12
HEADER = 3  # numbers before each table in a workspace
UNIT_PLACE = HEADER
SPLIT_WORK = 2**22  # a step with this many products is shared among threads
SMALL_RESULT, MOST_PARTIALS = 2**13, 64  # if its result is small, each piece of it makes a whole partial result

SECONDS_PER_PRODUCT, SECONDS_PER_ENTRY, SECONDS_PER_STEP = 0.7e-9, 4e-9, 6e-7  # both passes, on one core
_PART_SECONDS = 2e-3
_SECONDS_PER_LEAF_ENTRY = 1e-8  # to read it from theta and add its belief to mu
_SECONDS_PER_FRESH_ENTRY = 7e-9  # the system clears each page of a workspace when it is first touched
_CHEAP_ENTRIES = 2**22  # storing so many costs less than computing them again


class Places(NamedTuple):
    """Offsets into the workspace of a table's part."""

    value: Integers  # [tables]
    adjoint: Integers  # [tables]
    segment: Integers  # [tables]: of the step that makes it; -1 if it is kept from one pass to the other


@dataclass(frozen=True)
class Subtree:
    """A run of components that are solved together."""

    components: slice
    steps: Integers  # their tables, in the order of making
    segments: Integers  # bounds within `steps`
    leaves: Integers  # one for each shared table
    leaf_end: int  # the leaves lie before this offset
    largest_leaf: int
    partials: int  # the offset of the room for partial results
    entries: float  # of the workspace
    cut: Integers  # ranks of the variables that are conditioned on; the part then has one component
    slices: int
    seconds: float
    products: float  # of one pass over one slice

    @property
    def bytes(self) -> float:
        return 8.0 * (self.entries + self.leaf_end + self.largest_leaf)  # with the leaves' beliefs and addresses


@inline
def _room(size: float) -> float:
    """Whole cache lines, so that vectors are aligned."""
    return float(np.ceil((size + HEADER) / 8) * 8)


@kernel
def _place_leaves(
    tree: Tree, views: Leaves, begin: Integers, steps: Integers, value: Integers, recent: Integers, distinct: Integers
) -> tuple[int, float, float]:
    """Returns the number of distinct leaves, where they end, and the room that the largest takes."""
    card, start, scope, operands, size, _ = tree
    base, scale, stride = views
    count, end, largest = 0, _room(1.0), 0.0
    value[len(base)] = UNIT_PLACE
    for i in range(2 * len(steps)):
        t = operands[steps[i >> 1], i & 1]
        if t >= len(base):
            continue
        key = (base[t] * 31 + stride[start[t]]) % len(recent)
        twin = recent[key]
        same = twin >= 0 and base[twin] == base[t] and scale[twin] == scale[t]
        same = same and start[twin + 1] - start[twin] == start[t + 1] - start[t]
        for s in range(start[t], start[t + 1] if same else 0):
            r = s - start[t] + start[twin]
            x, y = scope[s], scope[r]
            same = same and stride[s] == stride[r] and card[x] == card[y] and card[x] > 1 and begin[x] == begin[y]
        if same:
            value[t] = value[twin]
        else:
            value[t], recent[key], distinct[count] = min(end, 2.0**60) + HEADER, t, t
            count, end, largest = count + 1, end + _room(size[t]), max(largest, _room(size[t]))
    return count, end, largest


@kernel
def _place_steps(
    tree: Tree, steps: Integers, capacity: float, scratch: float, end: float, places: Places, bounds: Integers
) -> tuple[int, float]:
    """Cuts segments of about `capacity` entries. Returns their number and where the last table ends.

    The adjoint of every leaf goes to the offset `scratch`, and other tables from `end` on.
    """
    operands, size = tree.operands, tree.size
    value, adjoint, segment = places
    count, filled = 0, np.inf
    for i in range(len(steps)):
        if filled > capacity:
            bounds[count], count, filled = i, count + 1, 0.0
        t = steps[i]
        segment[t], adjoint[t] = count, 0
        filled += _room(size[t])
        for side in range(2):
            a = operands[t, side]
            if operands[a, 0] < 0:
                adjoint[a] = min(scratch, 2.0**60) + HEADER
            else:
                segment[a], adjoint[a] = count if segment[a] == count else -1, 1 - side  # for now: needs own room
        if tree.start[t] == tree.start[t + 1]:
            segment[t] = -1
    bounds[count] = len(steps)
    for shared in (False, True):
        current, begin, at = -1, end, end
        for t in steps:
            if (segment[t] >= 0) == shared:
                if segment[t] != current:
                    current, at = segment[t], begin
                value[t] = min(at, 2.0**60) + HEADER
                at += _room(size[t]) * adjoint[t]
                adjoint[t] = min(at, 2.0**60) + HEADER
                at += _room(size[t])
                end = max(end, at)
    return count, end


def run_seconds(tree: Tree, steps: Integers, starts: Integers) -> Reals:
    """The time of each run of `steps` that begins at one of `starts`."""
    seconds: Reals = SECONDS_PER_PRODUCT * tree.work[steps] + SECONDS_PER_ENTRY * tree.size[steps] + SECONDS_PER_STEP
    return np.add.reduceat(seconds, starts) if len(steps) else seconds


class Schedule:
    """The parts of a tree whose component c is made by `steps[bounds[c]:bounds[c + 1]]`.

    `begin` tells by rank which variables have the same states; only those that `free` marks may be conditioned on.
    Conditioning leaves a variable one state in `tree`, which is changed in place.
    """

    def __init__(
        self, tree: Tree, leaves: Leaves, steps: Integers, bounds: Integers, begin: Integers, free: Flags, memory: float
    ) -> None:
        self.tree, self.leaves, self.steps, self.bounds, self._begin = tree, leaves, steps, bounds, begin
        self.places = Places(*np.empty((3, len(tree.size)), np.int64))
        self.parts: list[Subtree] = []
        self.most_states = int(tree.card.max(initial=1))
        seconds = run_seconds(tree, steps, bounds[:-1])
        large = seconds > _PART_SECONDS
        group = offsets(np.minimum(seconds / _PART_SECONDS * 2**20, 2**20).astype(np.int64))[:-1] >> 20
        edges = np.flatnonzero(np.diff(group, prepend=-1) | large).tolist()
        waiting = list(zip(edges, [*edges[1:], len(seconds)], strict=False))[::-1]
        while waiting:
            low, high = waiting.pop()
            part = self._lay_out(slice(low, high), np.zeros(0, np.int64), 1, memory)
            if part.bytes > memory and high - low > 1:
                waiting += [((low + high) // 2, high), (low, (low + high) // 2)]
                continue
            self.parts.append(self._conditioned(part, free, memory) if part.bytes > memory else part)
            seconds[low:high] *= self.parts[-1].seconds / seconds[low:high].sum()
        self.costs = seconds

    def entries(self, part: Subtree) -> float:
        """The products of one pass."""
        return part.products * part.slices

    def _lay_out(self, components: slice, cut: Integers, slices: int, memory: float) -> Subtree:
        tree, places = self.tree, self.places
        steps = self.steps[self.bounds[components.start] : self.bounds[components.stop]]
        distinct, bounds = np.empty(2 * len(steps), np.int64), np.empty(len(steps) + 1, np.int64)
        recent = np.full(min(4 * len(steps), 4092) + 1, -1)
        count, leaf_end, largest = _place_leaves(tree, self.leaves, self._begin, steps, places.value, recent, distinct)
        spare = SMALL_RESULT * MOST_PARTIALS if tree.work[steps].max() >= SPLIT_WORK else 0

        def place(capacity: float) -> tuple[int, float]:
            return _place_steps(tree, steps, capacity, leaf_end, leaf_end + largest, places, bounds)

        segments, end = place(1e300)
        too_much = 8 * (end + spare + leaf_end + largest) > memory
        if too_much or end > max(_CHEAP_ENTRIES, 64 * len(steps)):
            capacities = (end * 0.6 ** np.arange(1, 2 + math.log(len(steps), 2.5))).tolist()
            least, capacity = min((place(capacity)[1], capacity) for capacity in capacities)
            segments, end = place(capacity if too_much or least < end * 0.6 else 1e300)
        # Slices are visited twice: for their shares of Z, and for the query.
        passes = 1 + (segments > 1) / 3 + (slices > 1) / 3
        each = float(run_seconds(tree, steps, bounds[:1])[0]) * passes + leaf_end * _SECONDS_PER_LEAF_ENTRY + 1e-4
        seconds = each * slices + end * _SECONDS_PER_FRESH_ENTRY
        shared = (distinct[:count].copy(), int(leaf_end), int(largest))
        return Subtree(
            components,
            steps,
            bounds[: segments + 1].copy(),
            *shared,
            int(end),
            end + spare,
            cut,
            slices,
            seconds,
            float(tree.work[steps].sum()),
        )

    def _conditioned(self, part: Subtree, free: Flags, memory: float) -> Subtree:
        """Fixes, one after another, the variable that is in most of the largest tables."""
        card, start, scope, operands, size, work = self.tree
        tables = np.append(operands[part.steps].ravel(), part.steps[-1])
        lengths = start[tables + 1] - start[tables]
        ranks, owner = scope[runs(start[tables], lengths)], np.repeat(tables, lengths)
        whole = part
        while part.bytes > memory and self.entries(part) <= MOST_ENTRIES:
            gain = np.bincount(ranks, size[owner] ** 2 * (free[ranks] & (card[ranks] > 1)))
            # Small tables do not shrink: their headers and their number are what takes the room.
            if gain.max() < 64**2 or part.slices * len(part.steps) > MOST_ENTRIES / 1e3:
                return whole
            rank = int(gain.argmax())
            holds = np.zeros(len(size), np.bool_)
            holds[owner[ranks == rank]] = True
            size[holds] /= card[rank]
            work[part.steps[holds[operands[part.steps]].any(1)]] /= card[rank]
            slices, card[rank] = part.slices * int(card[rank]), 1
            part = self._lay_out(part.components, np.append(part.cut, rank), slices, memory)
        return part
