"""A minimum cut, by Boykov and Kolmogorov's search trees ("An experimental comparison of min-cut/max-flow algorithms
for energy minimization in vision", 2004).

One tree grows from the source and one from the sink, along arcs that have capacity left. Where they touch, flow is
pushed along the path. Nodes whose arc to their parent it saturates are orphans, and find a new parent or leave the
tree. A node's two terminal arcs are one number, its `excess`: from the source if positive, to the sink if negative.
Capacities may be infinite.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array, Bytes, Flags, Integers8, Reals, Unsigned32
from fgc.base.jit import inline, kernel
from fgc.base.simd import stopped
from fgc.base.team import Team

_SOURCE, _FREE, _SINK = 1, 0, -1
_ROOT, _ORPHAN = -1, -2  # in place of an arc to the parent
_FAR = 2**31 - 1
_NODE = np.dtype(
    [
        ("arc", np.int32),  # from the node to its parent
        ("parent", np.uint32),
        ("time", np.int32),  # the path after which `depth` was last known to be right
        ("depth", np.int32),
    ]
)


class FlowNetwork(NamedTuple):
    """The arcs out of node v are start[v]..start[v + 1] - 1. Indices are unsigned, and so need no test of sign."""

    start: Unsigned32  # [nodes + 1]
    head: Unsigned32  # [arcs]
    reverse: Unsigned32  # [arcs]
    capacity: Reals  # [arcs]
    excess: Reals  # [nodes]


class Trees(NamedTuple):
    side: Integers8  # [nodes]
    node: Array  # _NODE [nodes]
    waiting: Flags  # [nodes]: whether it is in `active`
    active: Unsigned32  # a ring, whose length is a power of 2, of the nodes that may yet grow
    orphans: Unsigned32  # another


def sink_side(network: FlowNetwork, team: Team) -> Flags | None:
    """[nodes]: the smallest sink side of a minimum cut, or None if every cut is infinite.

    The network is left holding the residual capacities of a maximum flow.
    """
    nodes = len(network.excess)
    rings = np.empty((2, 1 << nodes.bit_length()), np.uint32)
    trees = Trees(np.zeros(nodes, np.int8), np.zeros(nodes, _NODE), np.zeros(nodes, np.bool_), *rings)
    [finite] = team.map(lambda _: _saturate(network, trees, team.stop), [0], 1e-5 * len(network.head))
    return trees.side == _SINK if finite else None


@kernel
def _saturate(network: FlowNetwork, trees: Trees, stop: Bytes) -> bool:
    start, head, reverse, capacity, _ = network
    side, node, active, ring = trees.side, trees.node, trees.active, len(trees.active) - 1
    first, last, time = 0, _plant(network, trees), 0
    while first < last:
        v, bridge = active[first & ring], np.int64(-1)
        for e in range(start[v], start[v + 1] if side[v] != _FREE else start[v]):
            u, back = head[e], reverse[e]
            if capacity[e if side[v] == _SOURCE else back] > 0:
                if side[u] == -side[v]:
                    bridge = np.int64(e if side[v] == _SOURCE else back)
                    break
                # A free node joins; one of this tree moves if that brings it nearer to the terminal.
                if side[u] == _FREE or (node[u].time <= node[v].time and node[u].depth > node[v].depth):
                    node[u].arc, node[u].parent, node[u].time, node[u].depth = back, v, node[v].time, node[v].depth + 1
                if side[u] == _FREE:
                    side[u], last = side[v], _activate(trees, u, last)
        if bridge < 0:
            trees.waiting[v], first = False, first + 1
            continue
        time, done, orphans = time + 1, 0, _augment(network, trees, bridge)
        if orphans < 0 or stopped(stop):
            return False
        while done < orphans:
            orphans, last = _adopt(network, trees, trees.orphans[done & ring], time, orphans, last)
            done += 1
    return True


@inline
def _activate(trees: Trees, v: int, last: int) -> int:
    if trees.waiting[v]:
        return last
    trees.waiting[v], trees.active[last & (len(trees.active) - 1)] = True, v
    return last + 1


@inline
def _orphan(trees: Trees, v: int, orphans: int) -> int:
    trees.node[v].arc, trees.orphans[orphans & (len(trees.orphans) - 1)] = _ORPHAN, v
    return orphans + 1


@inline
def _push(network: FlowNetwork, v: int, e: int, flow: float) -> None:
    """Moves excess along an arc, which changes every cut by the same amount."""
    flow = flow if abs(flow) < math.inf else 0.0
    network.capacity[e] -= flow
    network.capacity[network.reverse[e]] += flow
    network.excess[v] -= flow
    network.excess[network.head[e]] += flow


@inline
def _plant(network: FlowNetwork, trees: Trees) -> int:
    """Makes a root of each node that has excess, once two sweeps that need no search have made those few.

    The first saturates the paths of one arc, and the second hands what is left on to later nodes.
    """
    start, head, reverse, capacity, excess = network
    for v in range(len(excess)):
        for e in range(start[v], start[v + 1]):
            _push(network, v, e, max(min(excess[v], capacity[e], -excess[head[e]]), 0.0))
    for v in range(len(excess)):
        for e in range(start[v], start[v + 1]):
            if head[e] > v:
                _push(network, v, e, min(max(excess[v], -capacity[reverse[e]]), capacity[e]))
    last = 0
    for v in range(len(excess)):
        if excess[v] != 0:
            trees.side[v], trees.node[v].arc, trees.node[v].depth = _SOURCE if excess[v] > 0 else _SINK, _ROOT, 1
            last = _activate(trees, v, last)
    return last


@inline
def _augment(network: FlowNetwork, trees: Trees, bridge: np.int64) -> int:
    """Pushes all it can over an arc from the source's tree to the sink's. Returns the orphans, or -1 for no limit."""
    _, head, reverse, capacity, excess = network
    node, flow, orphans = trees.node, capacity[bridge], 0
    for side in (_SOURCE, _SINK):
        v = head[reverse[bridge] if side == _SOURCE else np.uint32(bridge)]
        while node[v].arc != _ROOT:
            up = np.uint32(node[v].arc)
            flow, v = min(flow, capacity[reverse[up] if side == _SOURCE else up]), node[v].parent
        flow = min(flow, side * excess[v])
    if flow == math.inf:
        return -1
    capacity[bridge] -= flow
    capacity[reverse[bridge]] += flow
    for side in (_SOURCE, _SINK):
        v = head[reverse[bridge] if side == _SOURCE else np.uint32(bridge)]
        while node[v].arc != _ROOT:
            up = np.uint32(node[v].arc)
            along, against = (reverse[up], up) if side == _SOURCE else (up, reverse[up])
            capacity[along] -= flow
            capacity[against] += flow
            if capacity[along] == 0:
                orphans = _orphan(trees, v, orphans)
            v = node[v].parent
        excess[v] -= side * flow
        if excess[v] == 0:
            orphans = _orphan(trees, v, orphans)
    return orphans


@inline
def _depth(node: Array, u: int, time: int) -> int:
    """The arcs from u to its terminal, noted along the way; or _FAR if its line ends in an orphan."""
    v, depth = u, 0
    while node[v].time != time:
        if node[v].arc == _ORPHAN:
            return _FAR
        if node[v].arc == _ROOT:
            node[v].time, node[v].depth = time, 1
        else:
            v, depth = node[v].parent, depth + 1
    depth += node[v].depth
    v, left = u, depth
    while node[v].time != time:
        node[v].time, node[v].depth = time, left
        v, left = node[v].parent, left - 1
    return int(depth)


@inline
def _adopt(network: FlowNetwork, trees: Trees, v: int, time: int, orphans: int, last: int) -> tuple[int, int]:
    """Gives an orphan its shallowest possible parent, or frees it. Returns the ends of the two rings."""
    start, head, reverse, capacity, _ = network
    side, node, best, least = trees.side[v], trees.node, np.int64(0), _FAR
    for e in range(start[v], start[v + 1]):
        if trees.side[head[e]] == side and capacity[reverse[e] if side == _SOURCE else e] > 0:
            depth = _depth(node, head[e], time)
            if depth < least:
                best, least = np.int64(e), depth
    if least < _FAR:
        node[v].arc, node[v].parent, node[v].time, node[v].depth = best, head[best], time, least + 1
        return orphans, last
    trees.side[v] = _FREE
    for e in range(start[v], start[v + 1]):
        u = head[e]
        if trees.side[u] == side:
            if capacity[reverse[e] if side == _SOURCE else e] > 0:
                last = _activate(trees, u, last)
            if node[u].arc >= 0 and node[u].parent == v:
                orphans = _orphan(trees, u, orphans)
    return orphans, last
