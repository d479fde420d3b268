"""Contraction trees: bucket elimination as a sequence of products of two tables.

A step makes the table `out = sum of a * b` over the variables that no other table holds. The leaves are the variables'
own scores, then the factors, then a table of one entry, the unit, which pairs with a table that has no other partner.
Variables are named by their rank in the order, and every table lays its axes out by rank, the last changing fastest.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals, offsets, runs
from fgc.base.jit import inline, kernel
from fgc.compiler.graph import Graph

_WINDOW = 32  # tables of one bucket among which the best pair is sought


class Tree(NamedTuple):
    """Table t is over `scope[start[t]:start[t + 1]]`. Tables after the unit are made by steps."""

    card: Integers  # [ranks]
    start: Integers  # [tables + 1]
    scope: Integers32
    operands: Integers  # [tables, 2]: the smaller table first; -1 for a leaf
    size: Reals  # [tables]
    work: Reals  # [tables]: the products that its step takes; 0 for a leaf


class Leaves(NamedTuple):
    """Leaf t is `scale[t] * theta[base[t] + sum of stride * state]`, with `stride` beside the tree's `scope`."""

    base: Integers  # [leaves], without the unit
    scale: Reals  # [leaves]
    stride: Integers


@kernel
def _sort_scopes(start: Integers, scope: Integers32, stride: Integers) -> None:
    """Sorts each scope, by insertion. The leaves' strides move with their variables."""
    for t in range(len(start) - 1):
        for s in range(start[t], start[t + 1]):
            while s > start[t] and scope[s - 1] > scope[s]:
                scope[s - 1], scope[s] = scope[s], scope[s - 1]
                if s < len(stride):
                    stride[s - 1], stride[s] = stride[s], stride[s - 1]
                s -= 1


@inline
def _union(tree: Tree, a: int, b: int, at: int) -> tuple[int, float]:
    """Writes the union of two scopes from `scope[at]` on. Returns where it ends and its number of entries."""
    start, scope = tree.start, tree.scope
    i, j, entries = start[a], start[b], 1.0
    while i < start[a + 1] or j < start[b + 1]:
        x = scope[i] if i < start[a + 1] else len(tree.card)
        y = scope[j] if j < start[b + 1] else len(tree.card)
        scope[at] = min(x, y)
        entries *= tree.card[scope[at]]
        i, j, at = i + (x <= y), j + (y <= x), at + 1
    return at, entries


@kernel
def _join_buckets(tree: Tree, unit: int, head: Integers, link: Integers, held: Integers) -> int:
    """Returns the number of tables, or -1 if their scopes do not fit."""
    card, start, scope, operands, size, work = tree
    for t in range(unit):
        for s in range(start[t], start[t + 1]):
            size[t] *= card[scope[s]]
        link[t], head[scope[start[t]]] = head[scope[start[t]]], t
    t = unit + 1
    for rank in range(len(card)):
        waiting, count = head[rank], 0
        if link[waiting] < 0:
            held[0], count = unit, 1
        while waiting >= 0 or count > 1:
            while waiting >= 0 and count < _WINDOW:
                held[count], waiting, count = waiting, link[waiting], count + 1
            if start[t] + 256 > len(scope):
                return -1
            # The smallest table goes with the partner that enlarges it least.
            chosen = 0
            for i in range(count):
                chosen = i if size[held[i]] < size[held[chosen]] else chosen
            a, count = held[chosen], count - 1
            held[chosen], least, chosen = held[count], np.inf, 0
            for i in range(count if count > 1 else 0):
                if size[held[i]] < least:
                    entries = _union(tree, a, held[i], start[t])[1]
                    if entries < least:
                        least, chosen = entries, i
            operands[t, 0], operands[t, 1] = a, held[chosen]
            start[t + 1], work[t] = _union(tree, a, held[chosen], start[t])
            size[t], held[chosen] = work[t], t
            t += 1
        out = t - 1  # the bucket's last product sums over its variable, which comes first in the scope
        size[out] /= card[rank]
        start[t] -= 1
        for s in range(start[out], start[t]):
            scope[s] = scope[s + 1]
        if start[t] > start[out]:
            link[out], head[scope[start[out]]] = head[scope[start[out]]], out
    return t


def bucket_tree(graph: Graph, order: Integers, component: Integers32) -> tuple[Tree, Leaves, Integers]:
    """The tree in which each variable is summed over by the last step of its bucket, and its components' roots."""
    variables = graph.variables
    rank = np.empty(variables, np.int32)
    rank[order] = np.arange(variables)
    unit, slots = variables + graph.factors, variables + len(graph.var)
    most = 2 * unit + variables + 2
    room = 4 * slots + 8192
    while True:
        start, scope = np.empty(most + 1, np.int64), np.empty(room, np.int32)
        start[:variables], start[variables : unit + 1] = np.arange(variables), graph.start + variables
        start[unit + 1], scope[:variables], scope[variables:slots] = slots, rank, rank[graph.var]
        stride = np.concatenate([np.ones(variables, np.int64), graph.stride])
        _sort_scopes(start[: unit + 1], scope, stride)
        card = graph.card[order].astype(np.int64)
        tree = Tree(card, start, scope, np.full((most, 2), -1), np.ones(most), np.zeros(most))
        buckets = (np.full(variables, -1), np.empty(most, np.int64), np.empty(_WINDOW, np.int64))
        tables = _join_buckets(tree, unit, *buckets)
        if tables >= 0:
            break
        room *= 4
    views = (np.concatenate([graph.first, graph.base]), np.concatenate([np.ones(variables), graph.scale]), stride)
    steps = tree.operands[:tables], tree.size[:tables], tree.work[:tables]
    tree = Tree(card, start[: tables + 1], scope[: start[tables]], *steps)
    roots = np.flatnonzero(tree.start[unit + 2 :] == tree.start[unit + 1 : -1]) + unit + 1
    summed = order[scope[start[tree.operands[roots].min(1)]]]  # the unit is never the earlier operand
    return tree, Leaves(*views), roots[np.argsort(component[summed])]


@kernel
def _post_order(operands: Integers, roots: Integers, steps: Integers, lengths: Integers, stack: Integers) -> None:
    end = len(steps)
    for c in range(len(roots) - 1, -1, -1):
        stack[0], depth, lengths[c] = roots[c], 1, end
        while depth:
            depth, end = depth - 1, end - 1
            steps[end] = stack[depth]
            for side in range(1, -1, -1):
                if operands[operands[steps[end], side], 0] >= 0:
                    stack[depth] = operands[steps[end], side]
                    depth += 1
        lengths[c] -= end


def post_order(tree: Tree, roots: Integers) -> tuple[Integers, Integers]:
    """(steps, bounds): `steps[bounds[c]:bounds[c + 1]]` make `roots[c]`, the larger operand's subtree first."""
    steps, lengths = np.empty(np.count_nonzero(tree.work), np.int64), np.empty(len(roots), np.int64)
    _post_order(tree.operands, roots, steps, lengths, np.empty(len(steps), np.int64))
    return steps, offsets(lengths)


def in_order_of_use(tree: Tree, leaves: Leaves, steps: Integers) -> tuple[Tree, Leaves, Integers]:
    """Renumbered, so that a pass reads every array from end to end. Also returns each new rank's old one.

    Steps come in the order of `steps`, the leaves of each kind as those use them, and variables as they are summed
    over, which keeps the longest-lived axes of a table the fastest. Scopes come out sorted.
    """
    variables, unit, operands = len(tree.card), len(leaves.base), tree.operands[steps]
    used = operands[operands < unit]
    old = np.concatenate([used[used < variables], used[used >= variables], [unit], steps])
    new = np.empty(len(old), np.int64)
    new[old] = np.arange(len(old))
    operands = np.concatenate([np.full((unit + 1, 2), -1), new[operands]])
    begin = tree.start[old]
    lengths = tree.start[old + 1] - begin
    slots = runs(begin, lengths)
    scope = tree.scope[slots]

    user, summed = np.empty(len(old), np.int64), np.zeros(variables, np.int64)
    user[operands[unit + 1 :]] = np.arange(len(steps))[:, None]
    np.maximum.at(summed, scope, np.repeat(user, lengths))
    old_rank, new_rank = np.argsort(summed, kind="stable"), np.empty(variables, np.int32)
    new_rank[old_rank] = np.arange(variables)
    result = Tree(tree.card[old_rank], offsets(lengths), new_rank[scope], operands, tree.size[old], tree.work[old])
    stride = leaves.stride[slots[: len(leaves.stride)]]
    _sort_scopes(result.start, result.scope, stride)
    return result, Leaves(leaves.base[old[:unit]], leaves.scale[old[:unit]], stride), old_rank
