"""Spanning trees with one root, by the matrix-tree theorem, in O(n**3).

Z is a determinant of the Laplacian (Koo et al.). Plain elimination subtracts, and loses every digit where a cycle
outweighs its ways out. That of Grassmann, Taksar and Heyman takes each pivot as the sum of its row, so it is a chart.
With W[i, c] the weight of the paths from word i up to c through earlier words alone, where c = n is the root,

    W[i, c] = arc(c -> i) (+) (+) over k < min(i, c) of W[i, k] U[k, c]
    d[k]    = (+) over k < c < n of W[k, c],        U[k, c] = W[k, c] / d[k]
    Z       = d[0] ... d[n - 3] (W[a, n] W[b, a] (+) W[b, n] W[a, b])        for the last two words, a and b

Leaving the root out of d keeps just the trees in which it has one child. Every word needs a good path to the last one,
so the root of the best tree is put last.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from fgc.base.arrays import Bytes, Integers, Integers32, Reals, Unsigned64
from fgc.base.jit import kernel
from fgc.runtime.exact.structures.arborescence import best_tree
from fgc.runtime.exact.structures.charts import KEPT, LOGS, Chart, pick, term_of
from fgc.runtime.exact.structures.structure import Charted, Work

_SECONDS_PER_ARC = 1e-8  # for the best tree


class SpanningTrees(Charted):
    """w[word, parent], where parent 0 is the root and p is word p - 1."""

    def __init__(self, n: int) -> None:
        super().__init__(n, n + 1, products=n**3 / 3, steps=n**2, items=3 * n**2)

    @property
    def chart(self) -> Chart:
        return _elimination(self.rows)

    def cost(self, work: Work) -> tuple[float, float]:
        (seconds, size), n = self._cost, self.rows
        return (_SECONDS_PER_ARC * n**2, 12.0 * n**2) if work == "best" else (seconds * n ** (work != "sums"), size)

    def best(self, w: Reals, stop: Bytes) -> Integers32 | None:
        return best_tree(w)

    def log_z(self, w: Reals, stop: Bytes) -> float:
        return -math.inf if (root := _root(w)) is None else super().log_z(_swapped(w, root), stop)

    def marginals(self, w: Reals, stop: Bytes) -> tuple[float, Reals] | None:
        if (root := _root(w)) is None or (found := super().marginals(_swapped(w, root), stop)) is None:
            return None
        return found[0], _swapped(found[1], root).clip(0, 1)  # the derivative of a quotient does subtract

    def covariances(self, w: Reals, direction: Reals, stop: Bytes) -> tuple[float, Reals, Reals] | None:
        if (root := _root(w)) is None:
            return None
        found = super().covariances(_swapped(w, root), _swapped(direction, root), stop)
        return found and (found[0], _swapped(found[1], root), _swapped(found[2], root))

    def max_marginals(self, w: Reals, stop: Bytes) -> Reals | None:
        """The max-marginals of the arcs, in O(n**4).

        Only the arcs of the last two words feed no quotient, so each word takes its turn there.
        """
        if (root := _root(w)) is None:
            return None
        w, result, late = _swapped(w, root), np.empty(w.shape), max(self.rows - 2, 0)
        for word in range(late + 1):
            if (found := super().max_marginals(_swapped(w, word, late), stop)) is None:
                return None
            result[[word, -1]] = _swapped(found, word, late)[[word, -1]]
        return _swapped(result, root)

    def draws(self, w: Reals, count: int, random: Unsigned64, stop: Bytes) -> tuple[float, Integers32] | None:
        if (root := _root(w)) is None or (found := self._inside(_swapped(w, root), LOGS, stop)) is None:
            return None
        n, chart, parents = self.rows, self.chart, np.zeros((count, self.rows), np.int32)
        if n > 1:
            paths = _paths(Chart(chart.inputs, n), n)
            room = np.empty((3, n + 1), np.int64)
            _restore(chart.steps, chart.writer, paths, found.value, chart.room(), random, room, parents)
        order = np.arange(-1, n)
        order[[root + 1, n]] = n - 1, root
        return found.total, (order + 1).astype(np.int32)[parents[:, order[1:]]]


def _root(w: Reals) -> int | None:
    """The word that is the root of the best tree."""
    parents = best_tree(w)
    return None if parents is None else int(parents.argmin())


def _swapped(w: Reals, word: int, place: int | None = None) -> Reals:
    """The weights with that word and the one at `place`, by default the last, in each other's places."""
    _swap(w := w.copy(), word, len(w) - 1 if place is None else place)
    return w


@kernel
def _swap(w: Reals, a: int, b: int) -> None:
    for c in range(len(w) + 1):
        w[a, c], w[b, c] = w[b, c], w[a, c]
    for i in range(len(w)):
        w[i, a + 1], w[i, b + 1] = w[i, b + 1], w[i, a + 1]


def _paths(chart: Chart, n: int) -> Integers:
    """W, which is the first of the chart's items."""
    return chart.items(n, n + 1)


@lru_cache(KEPT)
def _elimination(n: int) -> Chart:
    chart, arc = Chart(n * (n + 1), n), np.roll(np.arange(n * (n + 1)).reshape(n, n + 1), -1, axis=1)
    paths, shares, a, b = _paths(chart, n), chart.items(n + 1, n), n - 2, n - 1  # U is kept at [c, k]
    under_a, *pivot, pair = chart.items(max(n, 2))
    for k in range(n):
        earlier = max(min(k, a), 0)
        chart.dot(paths[k, k + 1 :], paths[k, 0], shares[k + 1 :, 0], earlier, arc[k, k + 1 :])
        chart.dot(paths[k + 1 :, k], paths[k + 1 :, 0], shares[k, 0], earlier, arc[k + 1 :, k])
        if k < a:
            chart.dot(pivot[k], paths[k, k + 1], chart.one, n - k - 1)
            chart.over(shares[k + 1, k], paths[k, k + 1], pivot[k], n - k, n)
    if n == 1:
        chart.times(pair, paths[0, 1], chart.one)
    else:
        chart.times(under_a, paths[a, n], paths[b, a])
        chart.dot(pair, paths[b, n], paths[a, b], 1, under_a)
    return chart.finished(goals=len(pivot) + 1)


@kernel
def _restore(
    steps: Integers32,
    writer: Integers32,
    paths: Integers,
    value: Reals,
    room: Reals,
    random: Unsigned64,
    nodes: Integers,
    parents: Integers32,
) -> None:
    """Draws each row of `parents` in O(n**2), by putting the words back from the last to the first.

    Each path of the tree so far is drawn to be an arc, or to go `via` an earlier word k. When k comes back, those words
    become its children. Its own parent is drawn, in proportion to W[k], from the words that are not under it; or it is
    the root, if one of its children was the root's.
    """
    n = len(paths)
    parent, via, under = nodes[0], nodes[1], nodes[2]
    for row in range(len(parents)):
        rooted = n - 2 if term_of(steps, np.int64(writer[len(value) - 1]), value, False, room, random) < 0 else n - 1  # type: ignore[arg-type]
        for k in range(n - 1, -1, -1):
            if k >= n - 2:
                parent[k] = n if k == rooted else rooted
            else:
                parent[k], under[k], under[n] = -1, 1, 0
                for i in range(k + 1, n):
                    under[i] = -1
                    if via[i] == k:
                        parent[k] = n if parent[i] == n else parent[k]
                        parent[i], via[i] = k, term_of(steps, np.int64(writer[paths[i, k]]), value, False, room, random)  # type: ignore[arg-type]
                if parent[k] < 0:
                    _weigh_parents(k, parent, under, paths, value, room)
                    parent[k] = k + 1 + pick(room, n - k - 1, False, random)
            via[k] = term_of(steps, np.int64(writer[paths[k, parent[k]]]), value, False, room, random)  # type: ignore[arg-type]
        for k in range(n):
            parents[row, k] = (parent[k] + 1) % (n + 1)


@kernel
def _weigh_parents(k: int, parent: Integers, under: Integers, paths: Integers, value: Reals, room: Reals) -> None:
    """room[c - k - 1] is in proportion to W[k, c], or 0 if c is under k. `under` is -1 where that is not yet known."""
    n, peak = len(paths), -math.inf
    for c in range(k + 1, n):
        known = below = c
        while under[known] < 0:
            known = parent[known]
        while under[below] < 0:
            under[below], below = under[known], parent[below]
        room[c - k - 1] = -math.inf if under[c] else value[paths[k, c]]
        peak = max(peak, room[c - k - 1])
    for c in range(n - k - 1):
        room[c] = math.exp(room[c] - peak)
