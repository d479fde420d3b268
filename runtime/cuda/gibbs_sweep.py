"""The Gibbs sampler's kernels: a thread moves one variable of one colour in a group of 16 chains.

Scores are the CPU's `LaneScores`, in float32, as logarithms to base 2. A word of `states` holds one variable in
`32 // width` chains, with a bit for each state of each, and the thread holds a score for each bit: so a Potts edge adds
its weight to the scores whose bits are set in the neighbour's word. With more than 32 states, a word is one chain's
state, and the scores lie in `work`.

A draw's random number is a function of the seed, the sweep, the variable and the chain (Philox-4x32-10; Salmon, Moraes,
Dror and Shaw, 2011), so no generator has state and no result depends on the grid.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from fgc.base.simd import LANES
from fgc.runtime.cuda.device import DeviceArray
from fgc.runtime.cuda.graphs import Scopes
from fgc.runtime.cuda.kernels import Cooperative, Each, function, power_of_two, wait
from fgc.runtime.cuda.slices import WARP, locate
from fgc.runtime.mcmc.lane_tables import LaneTables

BITS = 32
AT_ONCE = 4  # neighbours whose words are asked for before any is used
float32: Any = np.float32
int32: Any = np.int32
uint32: Any = np.uint32
uint64: Any = np.uint64


class Conditionals(NamedTuple):
    colours: DeviceArray  # [colours + 1]: the first variable of each
    card: DeviceArray
    cells: DeviceArray  # the slices of `own`
    own: DeviceArray  # padded with -inf
    edges: DeviceArray  # the slices of the Potts edges
    other: DeviceArray
    weight: DeviceArray  # padded with 0, to a positive multiple of AT_ONCE
    tables: LaneTables


class Population(NamedTuple):
    width: int  # bits for each chain in a word
    states: DeviceArray  # uint32 [words, variables]
    work: DeviceArray  # float32 [2, states, threads], for more than 32 states
    barrier: DeviceArray


class Gathered(NamedTuple):
    """What sweeps add to. Each array that is empty is left out."""

    sums: DeviceArray  # float32 [groups, cells]: of the conditionals
    score: DeviceArray  # [parts, chains]: zeros between uses; in parts, so that few threads add to one number
    traced: DeviceArray  # [3 + indicators, chains]: the last score, sums of its square and of it, and of indicators
    watched: DeviceArray  # [indicators, 3]: the variable, a modulus, and the remainder of the states that count


@function
def _halves(word: Any) -> tuple[Any, Any]:
    return uint32(word >> uint64(32)), uint32(word & uint64(0xFFFFFFFF))


@function
def philox(key: tuple[int, int], a: int, b: int, c: int, d: int) -> tuple[int, int, int, int]:
    """Four random 32-bit words, from two of key and four of counter."""
    k0, k1, w, x, y, z = uint32(key[0]), uint32(key[1]), uint32(a), uint32(b), uint32(c), uint32(d)
    for _ in range(10):
        p, q = _halves(uint64(w) * uint64(0xD2511F53)), _halves(uint64(y) * uint64(0xCD9E8D57))
        w, x, y, z = uint32(q[0] ^ x ^ k0), q[1], uint32(p[0] ^ z ^ k1), p[1]
        k0, k1 = _halves(uint64(k0) + uint64(0x9E3779B9))[1], _halves(uint64(k1) + uint64(0xBB67AE85))[1]
    return w, x, y, z


@function
def _state(word: int, lane: int, width: int) -> Any:
    return int32(word) if width > BITS else int32(cuda.ffs(uint32(word >> uint32(lane * width))) - 1)


@function
def _code(state: int, lane: int, width: int) -> Any:
    return uint32(state) if width > BITS else uint32(uint32(1) << uint32(lane * width + state))


@function
def state_of(population: Population, v: int, chain: int) -> Any:
    lanes = max(BITS // population.width, 1)
    return _state(population.states[chain // lanes, v], chain % lanes, population.width)


@Each
def pack(i: int, rows: DeviceArray, rank: DeviceArray, population: Population) -> None:
    """Sets one variable in one group from `rows`, which is [chains, variables] in the order of the model."""
    lanes, group, v = max(BITS // population.width, 1), i // len(rank), i % len(rank)
    for first in range(group * LANES, (group + 1) * LANES, lanes):
        word = uint32(0)
        for lane in range(lanes):
            word = uint32(word | _code(int32(rows[first + lane, v]), lane, population.width))
        population.states[first // lanes, rank[v]] = word


@Each
def unpack(i: int, rows: DeviceArray, rank: DeviceArray, population: Population) -> None:
    group, v = i // len(rank), i % len(rank)
    for chain in range(group * LANES, (group + 1) * LANES):
        rows[chain, v] = state_of(population, rank[v], chain)


@Each
def flush(cell: int, partial: DeviceArray, sums: DeviceArray) -> None:
    """Moves the groups' float32 sums to a float64 total."""
    for group in range(len(partial)):
        sums[cell] += partial[group, cell]
        partial[group, cell] = 0


@Each
def tally(
    f: int, scopes: Scopes, population: Population, chains: int, weights: DeviceArray, counts: DeviceArray
) -> None:
    """Adds its example's weight to the entry that a factor reads in each chain."""
    for chain in range(chains):
        entry = scopes.base[f]
        for slot in range(scopes.start[f], scopes.start[f + 1]):
            entry += state_of(population, scopes.var[slot], chain) * scopes.stride[slot]
        cuda.atomic.add(counts, (f % len(counts), entry), scopes.scale[f] * weights[scopes.example[f]])


@function
def _rows(model: Conditionals, v: int) -> tuple[int, int, int, int]:
    (cell, cells), (edge, degree) = locate(model.cells, v), locate(model.edges, v)
    return cell, cells, edge, degree


@function
def _fetch(model: Conditionals, states: DeviceArray, edge: int, weight: DeviceArray, word: DeviceArray) -> None:
    for i in range(AT_ONCE):
        weight[i], word[i] = model.weight[edge + WARP * i], states[model.other[edge + WARP * i]]


@function
def _trace(population: Population, gathered: Gathered, measured: bool) -> None:
    _, parts, traced, watched = gathered
    chains = traced.shape[1]
    for i in range(cuda.grid(1), (1 + len(watched)) * chains, cuda.gridsize(1)):
        q, chain = i // chains - 1, i % chains
        if q >= 0:
            traced[3 + q, chain] += state_of(population, watched[q, 0], chain) % watched[q, 1] == watched[q, 2]
            continue
        score = 0.0 if measured else traced[0, chain]
        for part in range(len(parts) if measured else 0):
            score += parts[part, chain]
        for part in range(len(parts) if measured else 0):
            parts[part, chain] = 0
        traced[0, chain] = score
        traced[1, chain] += score * score
        traced[2, chain] += score


@functools.cache
def sweeper(most: int, potts: bool, tabled: bool) -> Cooperative:
    """The kernel for variables of up to `most` states, on a graph that has or lacks each kind of edge."""
    width = power_of_two(most)
    wide, lanes = width > BITS, max(BITS // width, 1)
    words, words_drawn = LANES // lanes, max(lanes, 4)  # of states in a group; of random bits for one of them

    @function
    def add_table(tables: LaneTables, e: int, states: DeviceArray, card: int, score: DeviceArray) -> None:
        column, span, scale = cuda.local.array(lanes, np.int32), tables.span[e], tables.scale[e]
        for lane in range(lanes):
            column[lane] = tables.at[e]
        for t in range(tables.terms[e], tables.terms[e + 1]):
            word, stride = states[tables.var[t]], tables.stride[t]
            for lane in range(lanes):
                column[lane] += _state(word, lane, width) * stride
        for k in range(card if wide else most):
            if k < card:
                for lane in range(lanes):
                    score[lane * width + k] += scale * tables.values[column[lane] + k * span]

    @function
    def conditional(model: Conditionals, states: DeviceArray, v: int, rows: Any, whole: bool, score: Any) -> None:
        """Sets `score[lane * width + k]`. Unless `whole`, each factor is shared out among its variables."""
        cell, cells, edge, degree = rows
        weight, word = cuda.local.array(AT_ONCE, np.float32), cuda.local.array(AT_ONCE, np.uint32)
        if potts:
            _fetch(model, states, edge, weight, word)
        for k in range(cells if wide else most):
            own = model.own[cell + WARP * k] if k < cells else float32(-math.inf)
            for lane in range(lanes):
                score[lane * width + k] = own
        while potts:
            for i in range(AT_ONCE):
                amount = weight[i] if whole else weight[i] * float32(0.5)
                if wide:
                    score[word[i]] += amount
                    continue
                for bit in range(BITS):
                    if bit % width < most and word[i] & uint32(1 << bit):
                        score[bit] += amount
            edge, degree = edge + WARP * AT_ONCE, degree - AT_ONCE
            if degree == 0:
                break
            _fetch(model, states, edge, weight, word)
        if tabled:
            tables, card = model.tables, model.card[v]
            for e in range(tables.start[v], tables.start[v + 1]):
                if whole or tables.leads[e]:
                    add_table(tables, e, states, card, score)

    @function
    def draw(score: DeviceArray, at: int, count: int, bits: int, seen: DeviceArray) -> int:
        """A state drawn by inversion, never one of no mass. It adds the probabilities to `seen`."""
        peak, total, below, state = score[at], float32(0), float32(0), int32(0)
        for k in range(1, count):
            peak = max(peak, score[at + k])
        for k in range(count):
            score[at + k] = math.exp2(score[at + k] - peak)
            total += score[at + k]
        target, share = (float32(bits >> 9) * float32(2**-23) + float32(2**-24)) * total, float32(1) / total
        for k in range(count):
            seen[k] += score[at + k] * share
        for k in range(count - 1):
            below += score[at + k]
            state = int32(k + 1) if below <= target else state
        return int(state)

    @function
    def update(
        model: Conditionals, population: Population, sums: DeviceArray, v: int, group: int, key: Any, sweep: Any
    ) -> None:
        if wide:
            score, seen = population.work[0, :, cuda.grid(1)], population.work[1, :, cuda.grid(1)]
        else:
            score, seen = cuda.local.array(BITS, np.float32), cuda.local.array(most, np.float32)
        rows, random = _rows(model, v), cuda.local.array(words_drawn, np.uint32)
        cell, count, summed = rows[0], rows[1] if wide else most, rows[1] if len(sums) else 0
        for k in range(count):
            seen[k] = sums[group][cell + WARP * k] if k < summed else float32(0)
        for w in range(words):
            states, word = population.states[group * words + w], uint32(0)
            conditional(model, states, v, rows, True, score)
            for i in range(0, lanes, 4):
                bits = philox(key, v, group * LANES + w * lanes + i, sweep[0], sweep[1])
                random[i], random[i + 1], random[i + 2], random[i + 3] = bits
            for lane in range(lanes):
                word = uint32(word | _code(draw(score, lane * width, count, random[lane], seen), lane, width))
            states[v] = word
        for k in range(count):
            if k < summed:
                sums[group][cell + WARP * k] = seen[k]

    @function
    def measure(model: Conditionals, population: Population, parts: DeviceArray) -> None:
        """Adds each chain's score to `parts`."""
        score = population.work[0, :, cuda.grid(1)] if wide else cuda.local.array(BITS, np.float32)
        total, threads = cuda.local.array(lanes, np.float64), cuda.gridsize(1)
        each = min(max(threads // len(population.states), 1), len(model.card))  # threads for one word
        for i in range(cuda.grid(1), each * len(population.states), threads):
            states = population.states[i // each]
            for lane in range(lanes):
                total[lane] = 0
            for v in range(i % each, len(states), each):
                word = states[v]
                conditional(model, states, v, _rows(model, v), False, score)
                for lane in range(lanes):
                    chosen = score[word] if wide else float32(0)
                    for k in range(0 if wide else most):
                        chosen = score[lane * width + k] if word & _code(k, lane, width) else chosen
                    total[lane] += chosen
            for lane in range(lanes):
                cuda.atomic.add(parts, (i % len(parts), i // each * lanes + lane), total[lane] * math.log(2))

    def sweeps(
        model: Conditionals, population: Population, gathered: Gathered, key: Any, run: int, count: int, period: int
    ) -> None:
        """Makes `count` sweeps. The score is read at the first, and then once in each `period`."""
        groups = len(population.states) // words
        for sweep in range(count):
            for colour in range(len(model.colours) - 1):
                low, size = model.colours[colour], model.colours[colour + 1] - model.colours[colour]
                for i in range(cuda.grid(1), size * groups, cuda.gridsize(1)):
                    update(model, population, gathered.sums, low + i % size, i // size, key, (run, sweep))
                wait(population.barrier)
            if len(gathered.traced):
                measured = sweep % period == 0
                if measured:
                    measure(model, population, gathered.score)
                    wait(population.barrier)
                _trace(population, gathered, measured)
                wait(population.barrier)

    return Cooperative(sweeps, most, potts, tabled, registers=96)
