"""The schedule of blocked Gibbs: for each variable of each block, where its table lies and what is added into it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base import rng
from fgc.base.arrays import AnyIntegers, Integers, Integers32, Reals, Unsigned32, offsets
from fgc.base.jit import allocating_kernel
from fgc.compiler.analysis.edges import POTTS
from fgc.runtime.core.factors import signed
from fgc.runtime.core.refusals import reserve
from fgc.runtime.mcmc.block_growth import Partitioner
from fgc.runtime.mcmc.lane_tables import LaneLayout, LaneTables

# A bucket: its variable; its separator's number of states; where its table [separator, variable] and its message
# [separator] lie in the workspace; and where its rows of `separators` and `inputs` begin.
VARIABLE, SIZE, TABLE, MESSAGE, SEPARATOR, INPUTS = range(6)
# An input is a child's message, or (if REACH is not 0) an edge of `LaneTables`. For state s of the separator and k
# of the variable, it is read at AT + places[INDEX + s] + k * STEP; an edge's other variables add less than REACH.
EDGE, AT, STEP, INDEX, REACH = range(5)

_HARD = 8.0  # the strength that a zero adds to a table
_PARTITIONS = 64
_SETUP_SECONDS = 0.25
_PLACE_SECONDS = 2e-8  # to list and copy one entry of `places`
_MOST_ENTRIES = 2**23  # bounds the variables times 2**width


class Blocks(NamedTuple):
    """Sweep t draws the blocks of partition `t % partitions`, one after another."""

    partitions: AnyIntegers  # uint32 [partitions + 1]: the first block of each
    blocks: AnyIntegers  # uint32 [blocks + 1]: the first bucket of each
    buckets: AnyIntegers  # uint32 [buckets + 1, 6]
    separators: AnyIntegers  # uint32 [rows, 2]: (variable, stride)
    inputs: AnyIntegers  # uint32 [inputs, 5]
    places: Unsigned32

    def work(self) -> int:
        """The number of vectors of workspace that a sweep needs."""
        return int((self.buckets[:, MESSAGE] + self.buckets[:, SIZE]).max())

    def seconds(self, card: Integers32) -> float:
        """The cost model of one group's sweep."""
        rows, inputs = self.buckets[:-1].astype(np.int64), np.diff(self.buckets[:, INPUTS])
        entries = rows[:, SIZE] * card[rows[:, VARIABLE]]
        nanoseconds = 170 * len(rows) + 16 * inputs.sum() + 16 * rows[:, SIZE].sum() + entries @ (5 + 1.5 * inputs)
        return 1e-9 * float(nanoseconds) / (len(self.partitions) - 1)


def _strengths(layout: LaneLayout) -> Reals:
    """[factors]: how far apart a factor's scores are; for a Potts edge, without what its variables could own."""
    split = layout.edges.split(layout.theta)
    return np.where(split.kind == POTTS, abs(split.weight), layout.spreads(_HARD))


def plan_blocks(layout: LaneLayout, width: int, seed: int, memory: float, seconds: float = np.inf) -> Blocks:
    """As many partitions as are quick to find and fit in `memory` and `seconds`, which two may exceed.

    A large graph gets less than `width`.
    """
    graph, scores = layout.graph, layout.scores
    width = min(width, max(2, (_MOST_ENTRIES // (1 + int(np.count_nonzero(graph.card > 1)))).bit_length() - 1))
    needed = 1000 * graph.variables + 200 * len(graph.var)
    reserve("planning the sampler's blocks", needed, memory, 'set `blocks="single"`')
    partitioner = Partitioner(graph, _strengths(layout), width)
    random = np.random.default_rng(rng.streams(seed, 2))
    parts: list[Blocks] = []
    held, each = 0, 3e-4 + 2.5e-6 * np.count_nonzero(graph.card > 1) + 1e-7 * len(graph.var)
    for _ in range(int(np.clip(_SETUP_SECONDS / each, 2, _PARTITIONS))):
        order, bounds = partitioner.draw(random)
        buckets, separators, inputs, index = _schedule(scores.card, scores.tables, order, bounds)
        shaped = (buckets.reshape(-1, 6), separators.reshape(-1, 2), inputs.reshape(-1, 5))
        parts.append(Blocks(np.array([0, len(bounds) - 1]), bounds, *shaped, index))
        if len(bounds) <= 2:  # one block holds everything, and draws are independent
            return _joined(parts[-1:])
        held += sum(array.nbytes for array in parts[-1])
        seconds -= each + _PLACE_SECONDS * len(index)
        if 4 * held > memory or (seconds < 0 and len(parts) > 1):
            break
    return _joined(parts)


def _joined(parts: list[Blocks]) -> Blocks:
    buckets = separators = inputs = index = 0
    for part in parts:
        part.blocks[:] += buckets
        part.buckets[:, SEPARATOR:] += separators, inputs
        part.inputs[:, INDEX] += index
        buckets, separators, inputs = part.blocks[-1], *part.buckets[-1, SEPARATOR:]
        index += len(part.places)
    columns: list[list[AnyIntegers]] = [
        [offsets(np.array([len(part.blocks) - 1 for part in parts]))],
        [part.blocks[:-1] for part in parts] + [parts[-1].blocks[-1:]],
        [part.buckets[:-1] for part in parts] + [parts[-1].buckets[-1:]],
        [part.separators for part in parts],
        [part.inputs for part in parts],
        [part.places for part in parts],
    ]
    return Blocks(*(np.concatenate(column, dtype=np.uint32, casting="unsafe") for column in columns))


@allocating_kernel
def _schedule(
    card: Integers32, tables: LaneTables, order: Integers, bounds: Integers
) -> tuple[Integers, Integers, Integers, Unsigned32]:
    """The flat `buckets`, `separators`, `inputs` and `places` of one partition.

    A factor goes to the first of its variables in the block, and a message to the first of its separator.
    """
    place = np.zeros(len(card), np.int64)
    for i, v in enumerate(order):
        place[v] = i
    stride, seen = np.zeros(len(card), np.int64), np.zeros(len(card), np.int64)
    child, sibling = np.zeros(len(order), np.int64), np.zeros(len(order), np.int64)  # linked lists, numbered from 1
    buckets, separators, inputs, index = [0][:0], [0][:0], [0][:0], [np.uint32(0)][:0]
    for block in range(len(bounds) - 1):
        low, high, used = bounds[block], bounds[block + 1], 0
        for i in range(low, high):
            # What each input reads: `terms` holds (variable, stride), and `reads` (edge, at, step, reach, terms' end).
            v, terms, reads = order[i], [0][:0], [0][:0]
            for e in range(tables.start[v], tables.start[v + 1]):
                reach, first, begin = 1, True, len(terms)
                for t in range(tables.terms[e], tables.terms[e + 1]):
                    u, step = signed(tables.var[t]), signed(tables.stride[t])
                    if low <= place[u] < high:
                        first = first and place[u] > i
                        terms.extend((u, step))
                    else:
                        reach += (card[u] - 1) * step
                if first:
                    reads.extend((signed(e), signed(tables.at[e]), signed(tables.span[e]), reach, len(terms)))
                else:
                    del terms[begin:]
            c = child[i]
            while c:
                end = buckets[6 * c + SEPARATOR] if c < i else len(separators) // 2
                step = 0
                for t in range(buckets[6 * (c - 1) + SEPARATOR], end):
                    if separators[2 * t] == v:
                        step = separators[2 * t + 1]
                    else:
                        terms.extend((separators[2 * t], separators[2 * t + 1]))
                reads.extend((0, buckets[6 * (c - 1) + MESSAGE], step, 0, len(terms)))
                c = sibling[c - 1]

            size, parent, begin = 1, high, len(separators)
            for t in range(0, len(terms), 2):
                u = terms[t]
                if seen[u] != i + 1:
                    separators.extend((u, size))
                    seen[u], size, parent = i + 1, size * card[u], min(parent, place[u])
            if parent < high:
                sibling[i], child[parent] = child[parent], i + 1
            buckets.extend((v, size, used, used + size * card[v], begin // 2, len(inputs) // 5))
            used += size * (card[v] + 1)

            for r in range(0, len(reads), 5):
                at, mine = len(index), range(reads[r - 1] if r else 0, reads[r + 4], 2)
                inputs.extend((reads[r], reads[r + 1], reads[r + 2], at, reads[r + 3]))
                index.append(np.uint32(0))
                for t in mine:
                    stride[terms[t]] = terms[t + 1]
                for t in range(begin, len(separators), 2):
                    u, known = separators[t], separators[t + 1]
                    for s in range(at, at + (card[u] - 1) * known):
                        index.append(np.uint32(index[s] + stride[u]))
                    stride[u] = 0
    buckets.extend((0, 0, 0, 0, len(separators) // 2, len(inputs) // 5))
    return np.array(buckets), np.array(separators), np.array(inputs), np.array(index)
