"""The best spanning tree with one root, by Chu, Liu and Edmonds, in Tarjan's O(n**2) form for dense graphs.

Each node takes its best parent. A cycle becomes one node, whose arcs score what they gain over the arc that they
displace. An arc from the root is taken only by a node that has no other (Gabow and Tarjan), so that a second one
proves that there is no tree.
"""

from __future__ import annotations

import math

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals
from fgc.base.jit import kernel

_NEW, _ON_PATH, _DONE = range(3)


def best_tree(w: Reals) -> Integers32 | None:
    """[n]: each word's parent, counted from 1, for the scores w[word, parent]; None if no tree is allowed."""
    n = len(w)
    parents, word, room = np.empty(n, np.int32), np.empty((n, n + 1), np.int32), np.empty((7, 2 * n), np.int64)
    return parents if _contract(w.copy(), word, room, parents) else None


@kernel
def _contract(gain: Reals, word: Integers32, room: Integers, parents: Integers32) -> bool:
    """Nodes from n on are cycles. Each keeps its arcs in one member's `row`: their gain, and the word they enter."""
    n, nodes, roots = len(gain), len(gain), 0
    state, row, cycle, top, path, parent, entered = room[0], room[1], room[2], room[3], room[4], room[5], room[6]
    for v in range(n):
        state[v], row[v], cycle[v], top[v] = _NEW, v, -1, v  # `top` is the outermost node around a word
        word[v] = v
    for first in range(n):
        v, depth = top[first], 0
        while state[v] == _NEW:
            own, choice, most = gain[row[v]], 0, -math.inf
            for j in range(n):
                if own[j + 1] > most and top[j] != v:
                    choice, most = j + 1, own[j + 1]
            roots += choice == 0
            if roots > 1 or own[choice] == -math.inf:
                return False
            state[v], parent[v], entered[v], path[depth] = _ON_PATH, choice, word[row[v], choice], v
            depth += 1
            if choice == 0:
                break
            v = top[choice - 1]
            if state[v] == _ON_PATH:
                merged, shift = gain[row[v]], gain[row[v], parent[v]]
                for j in range(n + 1):
                    merged[j] -= shift
                while path[depth - 1] != v:
                    depth -= 1
                    u = path[depth]
                    cycle[u], shift = nodes, gain[row[u], parent[u]]
                    for j in range(n + 1):
                        if gain[row[u], j] - shift > merged[j]:
                            merged[j], word[row[v], j] = gain[row[u], j] - shift, word[row[u], j]
                state[nodes], row[nodes], cycle[nodes], cycle[v] = _NEW, row[v], -1, nodes
                for j in range(n):
                    top[j] = nodes if cycle[top[j]] == nodes else top[j]
                v, nodes, depth = nodes, nodes + 1, depth - 1
        for k in range(depth):
            state[path[k]] = _DONE
    # From the outside in, a node's arc displaces that of every node between it and the word that it enters.
    for v in range(nodes - 1, -1, -1):
        if parent[v] >= 0:
            u = entered[v]
            parents[u] = parent[v]
            while u != v:
                parent[u], u = -1, cycle[u]
    return True
