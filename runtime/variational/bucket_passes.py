"""The two passes over a tree of mini-buckets. `minibuckets` has the mathematics.

One vector `values` holds theta, the messages and the shifts, and a mini-bucket's inputs are strided views of it, as a
graph's factors are of theta. `beliefs` has the same layout, and holds the derivative of the bound.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import Bytes, Integers, Reals
from fgc.base.jit import inline, kernel
from fgc.base.simd import LANES, exp, lane_max, lane_sum, load_first, log, maximum, select, splat, stopped, store_first

BLOCK = 256  # an index into a view is the sum of an inner one, of about this many values, and an outer one
_FLOOR = 1e-20  # the least belief that is matched: a smaller one may be lost to underflow, and is no proof of a zero


class BucketTree(NamedTuple):
    card: Integers  # [ranks]
    bucket: Integers  # [ranks + 1]: its mini-buckets
    start: Integers  # [mini-buckets + 1]: its part of `scope`
    scope: Integers
    table: Integers  # [mini-buckets + 1]: its part of `tables`
    message: Integers  # [mini-buckets + 1]: its part of `values`
    shift: Integers  # [mini-buckets + 1]: its part of `values`, which is empty if the bucket is not split
    inputs: Integers  # [mini-buckets + 1]: its views, of which the shift is the last
    slots: Integers  # [views + 1]: its part of `var` and `stride`
    var: Integers  # ranks
    stride: Integers
    base: Integers  # [views]


class BucketScratch(NamedTuple):
    stride_of: Integers  # [ranks], zero between uses
    inner: Integers
    outer: Integers
    joint: Reals  # as long as the largest table


@inline
def _part(array: Reals, offset: int, end: int, rest: float) -> Any:
    return load_first(array, offset, end - offset, rest)


@inline
def _spread(index: Integers, count: int, card: int, stride: int) -> int:
    """Puts a slower axis before those that `index[:count]` covers."""
    for state in range(1, card):
        for i in range(count):
            index[state * count + i] = index[i] + state * stride
    return count * card


@kernel
def _locate(tree: BucketTree, scratch: BucketScratch, r: int, view: int) -> tuple[int, int]:
    """Entry `o * inner + i` of the table of r meets the view at `outer[o] + inner[i]`. Returns their counts."""
    for slot in range(tree.slots[view], tree.slots[view + 1]):
        scratch.stride_of[tree.var[slot]] = tree.stride[slot]
    inner = outer = 1
    scratch.inner[0], scratch.outer[0] = 0, tree.base[view]
    for slot in range(tree.start[r + 1] - 1, tree.start[r] - 1, -1):
        variable = tree.scope[slot]
        if inner < BLOCK:
            inner = _spread(scratch.inner, inner, tree.card[variable], scratch.stride_of[variable])
        else:
            outer = _spread(scratch.outer, outer, tree.card[variable], scratch.stride_of[variable])
        scratch.stride_of[variable] = 0
    return outer, inner


@kernel
def _add(
    tree: BucketTree, scratch: BucketScratch, r: int, view: int, scale: float, values: Reals, tables: Reals
) -> None:
    outer, inner = _locate(tree, scratch, r, view)
    index = scratch.inner
    for o in range(outer):
        row, base = tables[tree.table[r] + o * inner :], scratch.outer[o]
        for i in range(inner):
            row[i] += scale * values[np.uint64(base + index[i])]


@kernel
def _project(
    tree: BucketTree, scratch: BucketScratch, r: int, view: int, scale: float, best: bool, beliefs: Reals
) -> None:
    """The transpose of `_add`, from `scratch.joint`; or, if `best`, with a maximum for the sum."""
    outer, inner = _locate(tree, scratch, r, view)
    index = scratch.inner
    for o in range(outer):
        row, base = scratch.joint[o * inner :], scratch.outer[o]
        if best:
            for i in range(inner):
                at = np.uint64(base + index[i])
                beliefs[at] = max(beliefs[at], row[i])
        else:
            for i in range(inner):
                beliefs[np.uint64(base + index[i])] += scale * row[i]


@kernel
def _believe(
    tree: BucketTree, scratch: BucketScratch, r: int, weight: float, values: Reals, beliefs: Reals, tables: Reals
) -> None:
    """The mini-bucket's belief about the shift's variables, in logs, from its new table and its old message."""
    joint, table, message = scratch.joint, tree.table[r], tree.message[r]
    size, row = tree.table[r + 1] - table, tree.message[r + 1] - message
    sharpness, tops = 1 / weight if weight else 1.0, splat(-np.inf)
    for begin in range(0, size, row):
        for i in range(0, row, LANES):
            outside = load_first(beliefs, message + i, row - i, -np.inf)
            inside = load_first(tables, table + begin + i, row - i, 0.0) - load_first(values, message + i, row - i, 0.0)
            belief = select(outside > -np.inf, inside * sharpness + outside, -np.inf)
            store_first(joint, begin + i, row - i, belief)
            tops = maximum(tops, belief)
    top = lane_max(tops) if lane_max(tops) > -np.inf else 0.0
    for i in range(0, size, LANES):
        belief = _part(joint, i, size, -np.inf) - top
        store_first(joint, i, size - i, exp(belief) if weight else belief)
    end = tree.shift[r + 1]
    for i in range(tree.shift[r], end):
        beliefs[i] = _FLOOR if weight else -np.inf
    _project(tree, scratch, r, tree.inputs[r + 1] - 1, 1.0, weight == 0, beliefs)
    if weight:
        for i in range(tree.shift[r], end, LANES):
            store_first(beliefs, i, end - i, log(_part(beliefs, i, end, 1.0)))


@kernel
def _match(tree: BucketTree, variable: int, step: float, weights: Reals, values: Reals, beliefs: Reals) -> None:
    """Moves the shifts toward equal beliefs, and leaves the moves in place of the beliefs. They sum to zero."""
    first, last = tree.bucket[variable], tree.bucket[variable + 1]
    for i in range(tree.shift[first + 1] - tree.shift[first]):
        mean = 0.0
        for r in range(first, last):
            mean += (weights[r] if weights[r] else 1 / (last - first)) * beliefs[tree.shift[r] + i]
        for r in range(first, last):
            at = tree.shift[r] + i
            move = step * (weights[r] if weights[r] else 1.0) * (mean - beliefs[at])
            beliefs[at] = move if mean > -np.inf else -np.inf
            values[at] += beliefs[at]


@kernel
def _eliminate(tree: BucketTree, r: int, weight: float, values: Reals, tables: Reals) -> None:
    """message = weight * log sum exp(table / weight), which is the maximum at weight 0; then table -= message."""
    row = tree.message[r + 1] - tree.message[r]
    for i in range(0, row, LANES):
        entries, left = range(tree.table[r] + i, tree.table[r + 1], row), row - i
        top = splat(-np.inf)
        for at in entries:
            top = maximum(top, load_first(tables, at, left, 0.0))
        possible = top > -np.inf
        top = select(possible, top, 0.0)
        if weight:
            total = splat(0.0)
            for at in entries:
                total += exp((load_first(tables, at, left, 0.0) - top) * (1 / weight))
            top = select(possible, top + weight * log(total), 0.0)
        store_first(values, tree.message[r] + i, left, select(possible, top, -np.inf))
        for at in entries:
            store_first(tables, at, left, load_first(tables, at, left, 0.0) - top)


@kernel
def forward(
    tree: BucketTree,
    scratch: BucketScratch,
    scales: Reals,
    weights: Reals,
    step: float,
    values: Reals,
    beliefs: Reals,
    tables: Reals,
    stop: Bytes,
) -> None:
    for variable in range(len(tree.card)):
        if stopped(stop):
            return
        members = range(tree.bucket[variable], tree.bucket[variable + 1])
        for r in members:
            for i in range(tree.table[r], tree.table[r + 1]):
                tables[np.uint64(i)] = 0.0
            for view in range(tree.inputs[r], tree.inputs[r + 1]):
                _add(tree, scratch, r, view, scales[view], values, tables)
        if len(members) > 1:
            for r in members:
                _believe(tree, scratch, r, weights[r], values, beliefs, tables)
            _match(tree, variable, step, weights, values, beliefs)
            for r in members:
                _add(tree, scratch, r, tree.inputs[r + 1] - 1, 1.0, beliefs, tables)
        for r in members:
            _eliminate(tree, r, weights[r], values, tables)


@kernel
def backward(
    tree: BucketTree,
    scratch: BucketScratch,
    scales: Reals,
    weights: Reals,
    beliefs: Reals,
    tables: Reals,
    entropies: Reals,
    stop: Bytes,
) -> None:
    """belief = (the parent's belief about the message) * exp(table / weight), passed to each view of nonzero scale.

    It leaves the messages' beliefs in logs, and the entropy of each mini-bucket's variable given the others.
    """
    for r in range(len(weights) - 1, -1, -1):
        if stopped(stop):
            return
        table, message, weight = tree.table[r], tree.message[r], weights[r]
        row, entropy = tree.message[r + 1] - message, splat(0.0)
        for i in range(0, row, LANES):
            outside = load_first(beliefs, message + i, row - i, 0.0)
            for at in range(i, tree.table[r + 1] - table, row):
                inside = load_first(tables, table + at, row - i, 0.0)
                if weight:
                    inside *= 1 / weight
                    belief = outside * exp(inside)
                    entropy -= belief * select(belief > 0, inside, 0.0)
                else:
                    belief = outside + inside
                store_first(scratch.joint, at, row - i, belief)
            if weight:
                store_first(beliefs, message + i, row - i, log(outside))
        entropies[r] = lane_sum(entropy)
        for view in range(tree.inputs[r], tree.inputs[r + 1]):
            if scales[view]:
                _project(tree, scratch, r, view, scales[view], weight == 0, beliefs)
