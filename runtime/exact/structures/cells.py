"""Listed states as the cells of the structures' matrices, and the way back.

A cell stands for one value of one term. Its log weight is the log-sum-exp, or the maximum, of the listed states that
give the term that value.
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals, Unsigned64, offsets, runs
from fgc.base.jit import kernel
from fgc.runtime.exact.structures.charts import pick
from fgc.runtime.exact.structures.listing import Listing


class Cells:
    """`count` cells of terms; then one for each lone group; and a last one for states that no structure allows.

    `cells` has the cell, or -1, of each entry of the listing's `values`.
    """

    def __init__(self, listing: Listing, cells: Integers, count: int) -> None:
        self.listing, self.count, self.size = listing, count, count + len(listing.lone) + 1
        of_group, terms = np.zeros(len(listing.sizes), np.int64), listing.of_term
        of_group[listing.lone] = np.arange(count, self.size - 1)
        self.cell = of_group.repeat(listing.sizes)  # of each listed state
        self.cell[runs(listing.groups.begin[terms], listing.sizes[terms])] = cells % self.size

    def weights(self, listed: Reals, *, best: bool = False) -> Reals:
        """[size]: the log weight of each cell."""
        _total(self.cell, listed, best, np.empty(self.size), w := np.empty(self.size))
        return w

    def shares(self, listed: Reals, w: Reals) -> Reals:
        """The probability of each listed state, given its cell."""
        shares: Reals = np.exp(listed - np.where(w > -np.inf, w, 0.0)[self.cell])
        return shares

    def states(self, chosen: Integers32, listed: Reals, random: Unsigned64, *, best: bool) -> Integers32:
        """[rows, variables], within the cells chosen[rows, groups]: the best by `listed`, or drawn by it."""
        (order, start), joint = self._members, np.zeros(chosen.shape, np.int32)
        _choose(self.listing.groups.begin, order, start, listed[order], best, random, chosen, joint)
        return self.listing.states(joint)

    @cached_property
    def _members(self) -> tuple[Integers, Integers]:
        """(the listed states in the order of their cells, where each cell's begin)."""
        return np.argsort(self.cell, kind="stable"), offsets(np.bincount(self.cell, minlength=self.size))


@kernel
def _total(cell: Integers, listed: Reals, best: bool, sums: Reals, w: Reals) -> None:
    w[:], sums[:] = -math.inf, 0.0
    for s in range(len(cell)):
        c = np.uint64(cell[s])
        w[c] = max(w[c], listed[s])
    for s in range(0 if best else len(cell)):
        c = np.uint64(cell[s])
        sums[c] += 1.0 if listed[s] == w[c] else math.exp(listed[s] - w[c])
    for k in range(len(w)):
        if sums[k] > 1:
            w[k] += math.log(sums[k])


@kernel
def _choose(
    begin: Integers,
    order: Integers,
    start: Integers,
    odds: Reals,
    best: bool,
    random: Unsigned64,
    chosen: Integers32,
    joint: Integers32,
) -> None:
    for row in range(len(chosen)):
        for group in range(chosen.shape[1]):
            cell = chosen[row, group]
            if cell >= 0 and start[cell] < start[cell + 1]:
                k = pick(odds[start[cell] :], start[cell + 1] - start[cell], best, random)
                joint[row, group] = order[start[cell] + k] - begin[group]
