"""Graphs that are nothing but chains with one transition table: taggers, hidden Markov models, batches of sequences.

They need no order and no tree, and one pass over the factors finds them. Every pair factor joins a variable to the
next, and every link carries the same views of theta; single-variable factors and one-state variables may be anywhere.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fgc.base.arrays import Array
from fgc.base.jit import kernel
from fgc.base.simd import LANES
from fgc.compiler.graph import Graph

_MOST_VIEWS = 8  # a bit of a byte for each
_SHORT = 256  # a chain up to this length may share a tile with any shorter one


@dataclass(frozen=True, eq=False)
class Chains:
    """A tile is up to LANES chains of like length, longest first, that are solved side by side."""

    states: int
    bounds: Array  # int64 [components + 1]: component c is the variables bounds[c]..bounds[c + 1] - 1
    members: Array  # int64: the components that have a choice, tile after tile
    tiles: Array  # int64: bounds within `members`
    addresses: Array  # int64 [views, states, states]: the entries of theta that a link reads, from state and to state
    scales: Array  # float64 [views]
    unary: Array  # the factors over one variable

    @property
    def lengths(self) -> Array:
        return self.bounds[1:] - self.bounds[:-1]

    @property
    def position_seconds(self) -> float:
        """For the marginals at one position of a tile."""
        return 6e-8 + 3e-8 * self.states + 1.5e-9 * self.states**2

    def history(self) -> Array:
        """[tiles]: the entries of a table over a tile's positions, states and chains."""
        entries: Array = self.lengths[self.members[self.tiles[:-1]]] * (self.tiles[1:] - self.tiles[:-1]) * self.states
        return entries

    def costs(self) -> Array:
        """[components]: each one's share of the seconds for all marginals."""
        costs, counts = np.full(len(self.bounds) - 1, 2e-8), self.tiles[1:] - self.tiles[:-1]
        costs[self.members] = self.lengths[self.members] * self.position_seconds / np.repeat(counts, counts)
        return costs


@kernel
def _link(graph: tuple[Array, ...], scale: Array, states: int, links: Array, views: Array, scales: Array) -> int:
    """Sets bit i of `links[v]` if view i joins v to the variable before it. Returns the number of views, or -1."""
    card, start, var, stride, base = graph
    for length in card:
        if length != states and length != 1:
            return -1
    count = 0
    for f in range(len(base)):
        s = np.uint64(start[f])
        if start[f + 1] - start[f] == 1:
            continue
        after = s + np.uint64(1)
        if start[f + 1] - start[f] > 2 or abs(var[s] - var[after]) != 1:
            return -1
        before, after = (s, after) if var[s] < var[after] else (after, s)
        i = 0
        while i < count and not (
            views[i, 0] == base[f]
            and views[i, 1] == stride[before]
            and views[i, 2] == stride[after]
            and scales[i] == scale[f]
        ):
            i += 1
        if i == _MOST_VIEWS or links[var[after]] >> i & 1:
            return -1
        if i == count:
            views[i, 0], views[i, 1], views[i, 2], scales[i] = base[f], stride[before], stride[after], scale[f]
            count += 1
        links[var[after]] |= 1 << i
    return count


def chains(graph: Graph) -> Chains | None:
    states = int(graph.card.max(initial=2))
    links, views, scales = (
        np.zeros(graph.variables + 1, np.uint8),
        np.empty((_MOST_VIEWS, 3), np.int64),
        np.empty(_MOST_VIEWS),
    )
    count = _link(
        (graph.card, graph.start, graph.var, graph.stride, graph.base), graph.scale, states, links, views, scales
    )
    if count < 0:
        return None
    bounds = np.flatnonzero(links == 0)
    linked = len(links) - len(bounds)
    if count and np.count_nonzero(links == 2**count - 1) < linked:
        return None
    lengths = bounds[1:] - bounds[:-1]
    members = np.flatnonzero(graph.card[bounds[:-1]] > 1)
    members = members[np.argsort(-lengths[members], kind="stable")]
    kind = -np.frexp(np.maximum(lengths[members], _SHORT))[1]
    place = np.arange(len(members)) - np.searchsorted(kind, kind)
    tiles = np.append(np.flatnonzero(place % LANES == 0), len(members))
    if states**2 > 2**26 or (states > _SHORT and not count):  # the transition table itself would be the cost
        return None
    base, before, after = views[:count].T[:, :, None, None]
    addresses = base + before * np.arange(states)[:, None] + after * np.arange(states)
    unary = np.flatnonzero(np.diff(graph.start) == 1) if linked * count < graph.factors else np.zeros(0, np.int64)
    return Chains(states, bounds, members, tiles, addresses, scales[:count], unary)
