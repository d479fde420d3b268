"""Sums and maxima over the ways to give n variables different values, of m >= n, for a matrix w of scores.

Z is the permanent of exp(w). The values are dealt out in order. With f[k, S] the log weight of giving the variables in
S the first |S| + k values but for k of them,

    f[k, S] = logsumexp(f[k - 1, S], f[k, S - {i}] + w[i, |S| + k - 1] for i in S),    log Z = f[m - n, all].

Marginals are the reverse pass, a sample is a walk back, and covariances are both passes in the expectation semiring.
Maxima take polynomial time, at any size.
"""

from __future__ import annotations

import math

import numpy as np

from fgc.base.arrays import Bytes, Integers, Reals, Unsigned64
from fgc.base.jit import inline, kernel
from fgc.base.rng import uniform
from fgc.base.simd import stopped


@inline
def _column(n: int, entry: int) -> int:
    """The last value dealt out at entry = k * 2**n + S."""
    column, members = (entry >> n) - 1, entry & ((1 << n) - 1)
    while members:
        column, members = column + 1, members & (members - 1)
    return column


@inline
def _before(n: int, entry: int, i: int) -> int:
    """The entry from which variable i, or for i = n nobody, takes the last value; negative if there is none."""
    return entry - (1 << i) if i == n or entry >> i & 1 else -1


@inline
def _arrival(w: Reals, f: Reals, entry: int, column: int, i: int) -> float:
    before = _before(len(w), entry, i)
    return -math.inf if before < 0 else float(f[before] + (w[i, column] if i < len(w) else 0.0))


@kernel
def forward(w: Reals, f: Reals, stop: Bytes) -> None:
    n, f[0] = len(w), 0.0
    for entry in range(1, len(f)):
        if entry % 4096 == 0 and stopped(stop):
            return
        column, top, total = _column(n, entry), -math.inf, 0.0
        for i in range(n + 1):
            top = max(top, _arrival(w, f, entry, column, i))
        for i in range(n + 1):
            arrival = _arrival(w, f, entry, column, i)
            if arrival > -math.inf:
                total += math.exp(arrival - top)
        f[entry] = top + math.log(total)


@kernel
def backward(w: Reals, f: Reals, flow: Reals, marginals: Reals, stop: Bytes) -> None:
    """flow[entry] becomes the probability of passing through it."""
    n, flow[-1] = len(w), 1.0
    for entry in range(len(f) - 1, 0, -1):
        if entry % 4096 == 0 and stopped(stop):
            return
        column = _column(n, entry)
        for i in range(n + 1 if flow[entry] else 0):
            arrival = _arrival(w, f, entry, column, i)
            if arrival > -math.inf:
                share = flow[entry] * math.exp(arrival - f[entry])
                flow[_before(n, entry, i)] += share
                if i < n:
                    marginals[i, column] += share


@kernel
def covariances(w: Reals, v: Reals, f: Reals, flow: Reals, zeros: Reals, changes: Reals, stop: Bytes) -> float:
    """Adds the marginals' derivative along v to `changes`, given the `flow` of `backward`. Returns the mean of v."""
    n, mean, moved = len(w), zeros[0], zeros[1]
    for entry in range(1, len(f)):
        if entry % 4096 == 0 and stopped(stop):
            return 0.0
        column = _column(n, entry)
        for i in range(n + 1 if flow[entry] else 0):
            arrival = _arrival(w, f, entry, column, i)
            if arrival > -math.inf:
                mean[entry] += math.exp(arrival - f[entry]) * _arrival(v, mean, entry, column, i)
    for entry in range(len(f) - 1, 0, -1):
        if entry % 4096 == 0 and stopped(stop):
            return 0.0
        column = _column(n, entry)
        for i in range(n + 1 if flow[entry] else 0):
            arrival = _arrival(w, f, entry, column, i)
            if arrival > -math.inf:
                gap = _arrival(v, mean, entry, column, i) - mean[entry]
                change = math.exp(arrival - f[entry]) * (moved[entry] + flow[entry] * gap)
                moved[_before(n, entry, i)] += change
                if i < n:
                    changes[i, column] += change
    return float(mean[-1])


@kernel
def walk(w: Reals, f: Reals, random: Unsigned64, columns: Integers) -> None:
    """columns[draw, variable]."""
    n = len(w)
    for draw in range(len(columns)):
        entry = len(f) - 1
        while entry:
            column, left, chosen = _column(n, entry), uniform(random, 0), 0
            for i in range(n + 1):
                share = math.exp(_arrival(w, f, entry, column, i) - f[entry])
                if share > 0 and left > 0:
                    chosen, left = i, left - share
            if chosen < n:
                columns[draw, chosen] = column
            entry = _before(n, entry, chosen)


def regrets(w: Reals, best: Integers) -> Reals:
    """[n, m]: what the best assignment loses if a variable must take a value, given its values `best` [n].

    That is the cheapest cycle through the move, in which each variable takes the value that the next one leaves. Node
    n stands for the unused values.
    """
    n = len(w)
    move, holder = w[np.arange(n), best][:, None] - w, np.full(w.shape[1], n)
    holder[best] = np.arange(n)
    cost = np.zeros((n + 1, n + 1))
    cost[:n, :n], cost[:n, n] = move[:, best], move[:, holder == n].min(axis=1, initial=np.inf)
    # Johnson's potentials make every cost positive, so that rounding leaves Floyd and Warshall no negative cycle.
    potential = np.zeros(n + 1)
    for _ in range(n):
        potential, before = (potential[:, None] + cost).min(axis=0), potential
        if np.array_equal(potential, before):
            break
    shift = potential[:, None] - potential
    distance = np.maximum(cost + shift, 0)
    for via in range(n + 1):
        np.minimum(distance, distance[:, via, None] + distance[via], out=distance)
    lost: Reals = move + (distance - shift)[holder, :n].T
    return lost
