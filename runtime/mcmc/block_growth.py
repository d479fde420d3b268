"""Random partitions of the variables into blocks of low width, which keep strongly coupled variables together.

Variables are ranked as Prim's algorithm reaches them, along the strongest factors from a random root. The first few
thousand are eliminated by min-fill; whenever the smallest table would be too large, one of its variables, of late
rank and high degree, is left out (a w-cutset). Those eliminated are a block, and the rest wait for the next.
"""

from __future__ import annotations

import heapq

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fgc.base.arrays import AnyIntegers, Integers, Integers32, Reals, Unsigned64
from fgc.base.jit import allocating_kernel, inline, kernel
from fgc.compiler.analysis.incidence import incidence
from fgc.compiler.graph import Graph

_WINDOW = 4096  # candidates for one block: their adjacency is a bit matrix, and a key has 12 bits for their rank
_PAIR_ENTRIES = 2**17  # and the sum of their card squared, since a tree's tables may be that large at any width
_WIDEST_PAIR = 17  # log2 of that
_TOO_WIDE, _GONE = 1 << 17, 2**31 - 1
_NOISE = 0.5  # the deviation of the log of the factor by which a strength is perturbed


class Partitioner:
    def __init__(self, graph: Graph, strength: Reals, width: int) -> None:
        """A table of a block has at most `2**width` entries, or two variables. `strength` is [factors]."""
        self.graph, self.strength, self.width = graph, strength, width
        self.around = incidence(graph, np.diff(graph.start) > 1)

    def draw(self, random: np.random.Generator) -> tuple[Integers, Integers]:
        """(the variables that have a choice, in order of elimination; where each block begins, and the last ends)."""
        graph, free = self.graph, np.flatnonzero(self.graph.card > 1)
        scopes = (graph.start, graph.var, self.around.start, self.around.factor)
        strength = self.strength * random.lognormal(0, _NOISE, graph.factors)
        ranked = _prim(scopes, strength, random.permutation(free))
        bits, pairs = np.log2(graph.card), graph.card.astype(np.int64) ** 2
        local, order, bounds = np.full(graph.variables, -1), np.empty(len(free), np.int64), [0]
        while bounds[-1] < len(free):
            waiting = ranked[bounds[-1] :][:_WINDOW]
            window = waiting[: max(1, int(np.searchsorted(np.cumsum(pairs[waiting]), _PAIR_ENTRIES, side="right")))]
            count = len(window)
            local[window] = np.arange(count)
            adjacent = np.zeros((count, -(-count // 64)), np.uint64)
            _connect(scopes, window, local, adjacent)
            local[window] = -1
            keys, lists = np.empty(count, np.int32), np.empty((3, count), np.int64)
            size = _eliminate(adjacent, bits[window], float(self.width), np.empty(count), keys, lists)
            order[bounds[-1] : bounds[-1] + size] = window[lists[0, :size]]
            window[size:] = np.delete(window, lists[0, :size])
            bounds.append(bounds[-1] + size)
        return order, np.array(bounds)


@allocating_kernel
def _prim(scopes: tuple[AnyIntegers, ...], strength: Reals, roots: Integers) -> Integers:
    start, var, edges, factor = scopes
    reached, met = np.zeros(len(edges), np.bool_), np.zeros(len(strength), np.bool_)
    ranked, count = np.empty_like(roots), 0
    for root in roots:
        frontier = [(0.0, root)]
        while frontier:
            v = heapq.heappop(frontier)[1]
            if not reached[v]:
                reached[v], ranked[count] = True, v
                count += 1
                for f in factor[edges[v] : edges[v + 1]]:
                    for s in range(start[f], start[f] if met[f] else start[f + 1]):
                        if not reached[var[s]]:
                            heapq.heappush(frontier, (-strength[f], np.int64(var[s])))
                    met[f] = True
    return ranked


@inline
def _bit(v: int) -> np.uint64:
    return np.uint64(1) << np.uint64(v & 63)


@kernel
def _connect(scopes: tuple[AnyIntegers, ...], window: Integers, local: Integers, adjacent: Unsigned64) -> None:
    start, var, edges, factor = scopes
    for i, v in enumerate(window):
        for f in factor[edges[v] : edges[v + 1]]:
            for s in range(start[f], start[f + 1]):
                j = local[var[s]]
                if j >= 0 and j != i:
                    adjacent[i, j >> 6] |= _bit(j)


@inline
def _neighbours(adjacent: Unsigned64, v: int, out: Integers) -> int:
    count = 0
    for w in range(adjacent.shape[1]):
        word = adjacent[v, w]
        while word:
            out[count] = 64 * w + np.int64(trailing_zeros(word))
            word &= word - np.uint64(1)
            count += 1
    return count


@inline
def _too_wide(size: float, v: int) -> int:
    return (_TOO_WIDE + min(int(4 * size), _TOO_WIDE)) * _WINDOW + v


@kernel
def _key(adjacent: Unsigned64, bits: Reals, sizes: Reals, width: float, v: int, near: Integers) -> int:
    """Orders by fill and then by size; a variable whose table is too large comes after all others."""
    count, fill, sizes[v] = _neighbours(adjacent, v, near), 0, bits[v]
    for i in range(count):
        sizes[v] += bits[near[i]]
    if sizes[v] > width + 1e-9 and count > 1:
        return _too_wide(sizes[v], v)
    for i in range(count):
        for j in range(i):
            fill += not adjacent[near[i], near[j] >> 6] & _bit(near[j])
    return (64 * fill + int(sizes[v])) * _WINDOW + v


@kernel
def _eliminate(adjacent: Unsigned64, bits: Reals, width: float, sizes: Reals, keys: Integers32, lists: Integers) -> int:
    """Puts the variables that are eliminated in `lists[0]`, and returns their number. A size is log2 of a table's."""
    taken, around, near, eliminated = lists[0], lists[1], lists[2], 0
    for v in range(len(keys)):
        keys[v] = _key(adjacent, bits, sizes, width, v, near)
    for _ in range(len(keys)):
        least = np.int32(_GONE)
        for i in range(len(keys)):
            least = min(least, keys[i])
        v, fits = int(least) % _WINDOW, least < _TOO_WIDE * _WINDOW
        count = _neighbours(adjacent, v, around)
        if fits:
            taken[eliminated] = v
            eliminated += 1
        else:
            for u in around[:count]:
                if (u + 1) * sizes[u] > (v + 1) * sizes[v]:
                    v = u
            count = _neighbours(adjacent, v, around)
        keys[v] = _GONE
        for u in around[:count]:
            for w in range(adjacent.shape[1] if fits else 0):
                adjacent[u, w] |= adjacent[v, w]
            adjacent[u, u >> 6] &= ~_bit(u)
            adjacent[u, v >> 6] &= ~_bit(v)
            sizes[u] -= bits[v]
        for u in around[:count]:
            hopeless = not fits and sizes[u] > width + _WIDEST_PAIR
            keys[u] = _too_wide(sizes[u], u) if hopeless else _key(adjacent, bits, sizes, width, u, near)
    return eliminated
