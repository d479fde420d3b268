"""A graph laid out on the device for the kernel of `messages.py`. Several iterations may share it, one at a time."""

from __future__ import annotations

import math

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, distinct, owners
from fgc.compiler.analysis.incidence import Incidence, incidence
from fgc.compiler.graph import Graph
from fgc.runtime.core.factor_tables import sizes
from fgc.runtime.cuda import device, graphs
from fgc.runtime.cuda.device import upload
from fgc.runtime.cuda.graphs import JointTables
from fgc.runtime.cuda.messages import Wiring
from fgc.runtime.cuda.slices import WARP, Colouring, Slices

_WIDEST = 8  # states that a thread holds at once


class WiredGraph:
    """All but `graph` is in the order of the `colouring`. The memory that is checked includes two iterations'."""

    def __init__(self, graph: Graph, memory: float = math.inf) -> None:
        self.graph, self.colouring = graph, Colouring(graph)
        self.joint = joint = JointTables(self.colouring.graph)
        card, around = joint.graph.card, incidence(joint.graph)
        owner, degree, most = owners(around.start), np.diff(around.start), int(card.max(initial=1))
        self.width = math.ceil(most / math.ceil(most / _WIDEST))
        padded = -(-card // self.width) * self.width
        self.cells, edges = Slices(card, padded, self.colouring.rank), Slices(degree)
        edge = edges.first(owner) + WARP * (np.arange(len(owner)) - around.start[owner])
        lengths = np.zeros(edges.size, np.int32)
        lengths[edge] = padded[owner]
        entries = Slices(lengths)
        self.entries, self.terms = entries.size, float(sizes(joint.graph) @ np.diff(joint.graph.start))
        needed = graphs.own_bytes(graph) + joint.bytes + 52.0 * self.cells.size + 20.0 * entries.size
        needed += 24.0 * edges.size + 56.0 * graph.variables
        device.reserve("passing messages", needed, memory, max(self.cells.size, entries.size))

        at, (form, forms, following) = np.empty(len(owner), np.int32), _forms(joint, around)
        at[around.slot] = entries.first(edge)
        colours = np.append(self.colouring.bounds, graph.variables)
        rows = [upload(a, np.int32) for a in (colours, card, degree, self.cells.start, edges.start, entries.start)]
        links = [edges.spread(form.astype(np.int32)), edges.spread(at[following]), upload(forms, np.int32), upload(at)]
        self.wiring = Wiring._make([*rows, *links, device.zeros(1, np.int64)])
        self.own, self.scopes = graphs.own_scores(self.colouring.graph), joint.upload()
        scale = joint.graph.scale[around.factor]
        self.scale = edges.spread(scale)
        self.weight = float(np.bincount(owner, abs(scale)).max(initial=0))  # the largest sum of a variable's scales


def _forms(joint: JointTables, around: Incidence) -> tuple[Integers, Integers, Integers]:
    """(each edge's form, the forms as `Wiring` has them, the slot that follows each edge's in its factor)."""
    graph = joint.graph
    begin, end = graph.start[around.factor], graph.start[around.factor + 1]
    following = np.where(around.slot + 1 < end, around.slot + 1, begin)
    like = np.where(end - begin == 2, graph.start[joint.exemplar[around.factor]] + around.slot - begin, around.slot)
    edge, form = distinct([like])
    f, slot, along = around.factor[edge], around.slot[edge], following[edge]
    ours, theirs = graph.card[graph.var[slot]], graph.card[graph.var[along]]
    count = sizes(graph.with_factors(f)).astype(np.int64) // ours // theirs
    forms: list[AnyIntegers] = [joint.base[f], joint.stride[slot], joint.stride[along], theirs, count, f, slot, along]
    return form, np.stack(forms, axis=1, dtype=np.int64), following
