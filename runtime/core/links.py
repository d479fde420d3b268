"""Pair factors as links between variables, laid out for kernels that hold a variable's states in SIMD lanes.

A link is one direction of a pair factor: an edge of `Incidence`. Its table has a row for each state of one end, so
that what the other end needs is a combination of contiguous rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fgc.base import simd
from fgc.base.arrays import AnyIntegers, Array, Integers, Integers32, Reals, offsets
from fgc.base.jit import kernel
from fgc.compiler.analysis.incidence import Incidence
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import Factors

LANES = 8
splat, load, load_first = simd.width(LANES)
_Real = TypeVar("_Real", bound=np.floating[Any])


class Links(NamedTuple):
    """Where messages lie: a variable's incoming ones end to end, in the order of its links.

    All but `place` have the dtype that `links_of` was asked for.
    """

    place: Integers  # [variables + 1]: where its states lie in a vector over all states
    inbox: Array  # [variables + 1]
    target: Array  # [links]: the message that goes out along the link
    of_slot: Array  # [slots]: the message that a pair factor sends to that slot's variable


def links_of(graph: Graph, around: Incidence, length: Integers32, dtype: type = np.int64) -> Links:
    """The links for the incidence of the pair factors, and messages to v that have `length[v]` entries."""
    inbox: Array = offsets(np.diff(around.start) * length).astype(dtype, copy=False)
    links = Links(offsets(length), inbox, np.empty(len(around.other), dtype), np.empty(len(graph.var), dtype))
    _address(graph.start, around, links)
    return links


@kernel
def _address(start: Integers, around: Incidence, links: Links) -> None:
    for v in range(len(links.place) - 1):
        at, length = np.int64(links.inbox[v]), links.place[v + 1] - links.place[v]
        for e in range(around.start[v], around.start[v + 1]):
            links.of_slot[around.slot[e]], at = at, at + length
    for e in range(len(links.target)):
        links.target[e] = links.of_slot[2 * start[around.factor[e]] + 1 - around.slot[e]]


def aligned(count: int, dtype: type[_Real]) -> NDArray[_Real]:
    """Aligned zeros, with LANES more than asked for, so that a vector may be read at any entry."""
    return simd.aligned(count + LANES, dtype)


def table_places(factors: Factors, chosen: AnyIntegers) -> Integers:
    """[2 * len(chosen) + 1]: table 2i + j is that of `chosen[i]`, with the states of its slot j along a row."""
    slot = factors.start[chosen]
    return offsets(np.repeat(factors.card[factors.var[slot]].astype(np.int64) * factors.card[factors.var[slot + 1]], 2))


def pair_tables(factors: Factors, theta: Reals, chosen: AnyIntegers) -> tuple[Integers, Reals]:
    """(places, entries) of those pair factors' tables, without their scales, as `table_places` lays them out."""
    places = table_places(factors, chosen)
    entries = np.empty(places[-1])
    _copy(factors, theta, chosen.astype(np.int64), entries)
    return places, entries


@kernel
def _copy(factors: Factors, theta: Reals, chosen: Integers, entries: Reals) -> None:
    at = 0
    for f in chosen:
        for side in range(2):
            along, down = factors.start[f] + side, factors.start[f] + 1 - side
            for row in range(factors.card[factors.var[down]]):
                for k in range(factors.card[factors.var[along]]):
                    entries[at] = theta[factors.base[f] + row * factors.stride[down] + k * factors.stride[along]]
                    at += 1
