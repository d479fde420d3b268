"""Whether given terms make a tree: the one definition of `spanning_tree`, `projective_tree` and `bracketing`."""

from __future__ import annotations

import math

from fgc.base.arrays import Reals
from fgc.base.jit import inline, kernel
from fgc.compiler.circuit import Gate


@inline
def _spans_all(parent: Reals) -> bool:
    """Parents are counted from 1. Exactly one is 0, and every word leads up to it."""
    n, roots = len(parent), 0
    for i in range(n):
        if not 0 <= parent[i] <= n:
            return False
        roots += parent[i] == 0
    for i in range(n):
        above, climbed = int(parent[i]), 0
        while above:
            above, climbed = int(parent[above - 1]), climbed + 1
            if climbed >= n:
                return False
    return roots == 1


@inline
def _crosses(parent: Reals) -> bool:
    """Whether a word under an arc has its parent outside that arc. The root stands before the first word."""
    for i in range(len(parent)):
        low, high = min(i + 1, int(parent[i])), max(i + 1, int(parent[i]))
        for word in range(low + 1, high):
            if not low <= parent[word - 1] <= high:
                return True
    return False


@inline
def _brackets(on: Reals) -> bool:
    """The whole is on, each span that is on splits into two that are, and no more are on than those 2n - 1."""
    n, count = int(math.sqrt(2 * len(on))), 0
    for i in range(n):
        last = -1  # the end of the longest span so far from i
        for j in range(i, n):
            if on[_span(n, i, j)]:
                if j > i and (last < 0 or not on[_span(n, last + 1, j)]):
                    return False
                last, count = j, count + 1
    return bool(on[n - 1]) and count == 2 * n - 1


@inline
def _span(n: int, i: int, j: int) -> int:
    return i * (2 * n - i - 1) // 2 + j


@kernel
def is_tree(gate: int, terms: Reals) -> bool:
    """Whether the terms, of which there is at least one, form a tree of that kind."""
    if gate == Gate.BRACKETING:
        return _brackets(terms)
    return _spans_all(terms) and not (gate == Gate.PROJECTIVE_TREE and _crosses(terms))
