"""Smaller problems whose states are states of a pairwise model, for a search that goes from coarse to fine.

Both kinds are graphs over the same theta: one ties neighbours to a common label, and one keeps a few labels of each.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, Integers32, Reals, distinct, offsets
from fgc.base.jit import kernel
from fgc.compiler.analysis.edges import Edges
from fgc.compiler.analysis.incidence import Incidence, incidence
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import Factors, contiguous, factors_of

_SHRINKING = 0.8  # the share of the variables that may be left, for a level to be worth making


def seconds_to_merge(graph: Graph) -> float:
    return 1e-3 + 2e-7 * len(graph.var)


def merged(graph: Graph, theta: Reals) -> tuple[Graph, Integers32] | None:
    """(a graph with pairs of neighbours tied, each variable's number in it), or None if few want to agree.

    A variable is tied to the free neighbour that pulls it most (heavy-edge matching). Scores are kept: a state of the
    result scores as `state[number]` does.
    """
    edges, pairs, count = Edges(graph), np.diff(graph.start) == 2, graph.variables
    pulls = np.zeros((len(edges.shown), 2))
    _find_pulls(factors_of(graph), contiguous(theta), edges.shown, pulls)
    if np.isnan(pulls).any():
        return None
    pull = abs(graph.scale) * pulls[edges.view, (graph.scale < 0).astype(np.int64)]
    leader = np.full(count, -1)
    _match(incidence(graph, pull > 0), pull, leader)
    leads = leader == np.arange(count)
    if np.count_nonzero(leads & (graph.card > 1)) > _SHRINKING * np.count_nonzero(graph.card > 1) or leads.all():
        return None
    number = (np.cumsum(leads, dtype=np.int32) - 1)[leader]

    # Pair factors that now have the same ends and the same table become one, with the sum of their scales.
    slot = graph.start[:-1][pairs]
    u, v = number[graph.var[slot]], number[graph.var[slot + 1]]
    first, which = distinct([u, v, edges.view[pairs]])
    slot, u, v, scale = slot[first], u[first], v[first], np.bincount(which, graph.scale[pairs])
    down, along, base, apart = graph.stride[slot], graph.stride[slot + 1], graph.base[pairs][first], u != v

    # A pair within one variable reads its table's diagonal, and a follower's own scores become a factor.
    single, follows = graph.start[:-1][~pairs], np.count_nonzero(~leads)
    lone = np.concatenate([number[graph.var[single]], u[~apart], number[~leads]])
    coarse = Graph(
        graph.card[leads],
        graph.first[leads],
        offsets(np.repeat([1, 2], [len(lone), int(apart.sum())])),
        np.concatenate([lone, np.stack([u, v], 1)[apart].ravel()]),
        np.concatenate(
            [
                graph.stride[single],
                (down + along)[~apart],
                np.ones(follows, np.int64),
                np.stack([down, along], 1)[apart].ravel(),
            ]
        ),
        np.concatenate([graph.base[~pairs], base[~apart], graph.first[~leads], base[apart]]),
        np.concatenate([graph.scale[~pairs], scale[~apart], np.ones(follows), scale[apart]]),
        graph.example[leads],
        graph.examples,
    )
    return coarse, number


def windows(graph: Graph, states: AnyIntegers, width: int) -> tuple[Graph, Integers32]:
    """(the graph with only `width` consecutive labels about each variable's state, the first of those labels)."""
    low = np.clip(states - width // 2, 0, np.maximum(graph.card - width, 0)).astype(np.int32)
    card = np.minimum(graph.card, width).astype(np.int32)
    return replace(graph, card=card, first=graph.first + low, base=graph.addresses(low)), low


@kernel
def _find_pulls(factors: Factors, theta: Reals, shown: Integers32, pulls: Reals) -> None:
    """pulls[view, the scale is negative]: by how much equal labels beat the mean of their rows.

    It is 0 unless each row is highest on the diagonal, and NaN for a table that forbids a pair, which takes no scale.
    """
    for view in range(len(shown)):
        slot, at = factors.start[shown[view]], factors.base[shown[view]]
        if factors.start[shown[view] + 1] - slot != 2:
            continue
        rows, columns = factors.card[factors.var[slot]], factors.card[factors.var[slot + 1]]
        down, along, total, low, high = factors.stride[slot], factors.stride[slot + 1], 0.0, 0.0, 0.0
        for k in range(rows):
            for j in range(columns):
                lead = theta[at + k * down + min(k, columns - 1) * along] - theta[at + k * down + j * along]
                total, low, high = total + lead, min(low, lead), max(high, lead)
        if not abs(total) < np.inf:
            pulls[view, 0] = np.nan
        elif rows == columns:
            pulls[view, 0], pulls[view, 1] = total / rows**2 * (low == 0), -total / rows**2 * (high == 0)


@kernel
def _match(around: Incidence, pull: Reals, leader: Integers) -> None:
    for v in range(len(leader)):
        if leader[v] < 0:
            leader[v], mate, most = v, v, 0.0
            for e in range(around.start[v], around.start[v + 1]):
                if leader[around.other[e]] < 0 and pull[around.factor[e]] > most:
                    mate, most = around.other[e], pull[around.factor[e]]
            leader[mate] = v
