"""Forward-backward and Viterbi on tiles of chains, one chain in each lane of a vector.

    alpha[t] = (alpha[t - 1] @ move[t]) * emit[t] / c[t]        log Z = sum of log c[t]
    beta[t - 1] = move[t] @ r[t],  r[t] = emit[t] / c[t] * beta[t]
    p(state[t]) = alpha[t] * beta[t]                 p(state[t - 1], state[t]) = outer(alpha[t - 1], r[t]) * move[t]

With max for the sum and + for the product, these are Viterbi's recursion and the max-marginals. A tile's history is
laid out [step, state, chain], as wide as it has chains; the current rows are always WIDTH wide. Each step has one more
row than states, which holds 1 / c in alpha's history and 0 in r's.

Nothing may be lost to underflow, since a faint state can dominate later. So whatever is above zero is rounded up to
FAINT, and alpha and beta are upper bounds. What that adds to Z, as a share of it, is at most FAINT * beta / c at each
place. A chain where this could matter is given up, as NaN.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fgc.base import rng, simd
from fgc.base.arrays import Array
from fgc.base.jit import inline, kernel
from fgc.base.simd import select, store, store_first
from fgc.compiler.analysis.linear_chains import Tiles
from fgc.runtime.exact import blocks, transfer
from fgc.runtime.exact.shuffle import WIDTH, load, load_first, splat
from fgc.runtime.exact.transfer import FEW, HIGH, LABELS, LOW, SLOTS, SOURCES, STATES, VARIES, StepPatterns

FAINT = 1e-150  # the product of two is within the range of float64
_STRONG = 1e120  # the most that beta / c may be
_NOTHING = 1e-140  # a belief below this may come of the rounding alone, and is given as 0
SPAN = 32  # steps whose history stays in the cache while transitions are counted


class WindowCells(NamedTuple):
    """Each step has a score for each of its labels. Those of window w are adjacent, from `first[w]` on."""

    first: Array  # int64 [windows], as are the rest, which count from `first`
    length: Array
    begin: Array  # of the core
    end: Array


class TransitionTables(NamedTuple):
    """Scores for a maximum, and otherwise exp(score - shift). A varying table's shift is just before it."""

    maximum: bool
    faint: bool  # whether any entry was rounded up
    shared: Array  # vector n is at WIDTH * n, and the kinds' shifts are in `shifts`
    shifts: Array
    varying: Array  # vector n is at where + WIDTH * n
    where: Array  # int64 [steps of the tiles * WIDTH]


class Room(NamedTuple):
    alpha: Array  # history
    r: Array  # history
    emit: Array  # history of the labels: their scores, then emit after the way forward, and beliefs after the way back
    rows: Array  # [2, (states + 1) * WIDTH]
    square: Array
    place: Array  # int64 [steps]: where each begins in a history of states
    numbers: Array  # int64 [WIDTH + SPAN], the first WIDTH of them 0


def workspace(history: int, steps: int, states: int, with_r: bool) -> Room:
    """The arrays for tiles of up to that many steps, and entries of history."""
    rows = (states + 1) * WIDTH
    size = history // 2 + rows + WIDTH * WIDTH  # scores arrive in whole squares
    alpha, r, emit = (simd.aligned(count, make=np.empty) for count in (size, size * with_r, size))
    numbers = np.empty(steps, np.int64), np.zeros(WIDTH + SPAN, np.int64)
    return Room(alpha, r, emit, simd.aligned(2 * rows).reshape(2, -1), simd.aligned(WIDTH**2), *numbers)


class Wanted(NamedTuple):
    """Where the answers go. An empty array asks for none."""

    totals: Array  # [windows]: the core's part of log Z or of the best score
    weights: Array  # [windows]
    mu: Array  # like the scores: gains the labels' beliefs times the weights; for a maximum, their losses
    shared: Array  # like the tables: gain the transitions' beliefs over `move`, times the weights
    varying: Array
    seams: Array  # [windows, 2, 2, states]: just before the core and at its last step, alpha and r
    paths: Array  # int32 [draws, steps]
    ends: Array  # int64 [windows, 2]: the state at a core's last step, if it is not -1; gets that before the core
    streams: Array  # uint64 [tiles]


@inline
def _read_scores(cells: WindowCells, low: int, used: int, scores: Array, room: Room) -> None:
    """From [window, cell] to a history, a square at a time. Past a window's end its scores are 0."""
    for at in range(0, cells.length[low], WIDTH):
        for i in range(WIDTH):
            w = np.uint64(low + min(i, used - 1))
            store(room.square, i * WIDTH, load_first(scores, cells.first[w] + at, max(cells.length[w] - at, 0), 0.0))
        store(room.square, 0, blocks.transposed(blocks.load(room.square, 0)))
        for i in range(WIDTH):
            store(room.emit, (at + i) * used, load(room.square, i * WIDTH))


@inline
def _add_beliefs(cells: WindowCells, low: int, used: int, good: Any, weights: Any, room: Room, mu: Array) -> None:
    """The other way, for the cores."""
    for at in range(cells.begin[low], simd.lane_max(load_first(cells.end, low, used, 0)), WIDTH):
        for i in range(WIDTH):
            store(room.square, i * WIDTH, select(good, weights * load(room.emit, (at + i) * used), 0.0))
        store(room.square, 0, blocks.transposed(blocks.load(room.square, 0)))
        for i in range(used):
            own, left = cells.first[np.uint64(low + i)] + at, max(cells.end[np.uint64(low + i)] - at, 0)
            store_first(mu, own, left, load_first(mu, own, left, 0.0) + load(room.square, i * WIDTH))


@inline
def _lanes(tables: TransitionTables, room: Room, varies: bool, t: int, alive: int) -> tuple[Array, Array]:
    """For step t of a tile: (the array of its tables, where each lane's is)."""
    if varies:
        return tables.varying, tables.where[np.uint64(t * WIDTH) : np.uint64(t * WIDTH + alive)]
    return tables.shared, room.numbers[: np.uint64(alive)]


@inline
def _forward(
    tiles: Tiles, low: int, used: int, moves: StepPatterns, tables: TransitionTables, room: Room, stop: Array
) -> Any:
    """Fills the histories. Returns (the lanes' totals, whether anything was rounded up)."""
    row, ahead, maximum, head = room.rows[0], room.rows[1], tables.maximum, tiles.head[low]
    length, end, begin = load_first(tiles.length, low, used, 0), load_first(tiles.end, low, used, 0), tiles.begin[low]
    total, scale = splat(0.0), splat(1.0)  # the product of c is exp(total) * scale
    faint, lost, alive, own = length < 0, length < 0, used, 0
    sources = moves.kinds[moves.kind[head], SOURCES]
    for s in range(sources):
        store(row, s * WIDTH, splat(0.0 if maximum else 1.0))
        store(room.alpha, s * used, splat(0.0 if maximum else 1.0))
    at = (sources + 1) * used
    for t in range(tiles.length[low]):
        if simd.stopped(stop):
            break
        k = moves.kind[np.uint64(head + t)]
        states, labels, varies = moves.kinds[k, STATES], moves.kinds[k, LABELS], moves.kinds[k, VARIES] > 0
        groups, shift, inside = (moves.kinds[k, LOW], moves.kinds[k, HIGH]), splat(tables.shifts[k]), length > t
        if varies or used <= FEW:
            while tiles.length[low + alive - 1] <= t:
                alive -= 1
            table, where = _lanes(tables, room, varies, t, alive)
            transfer.ahead_each(moves, groups, table, where, (row, ahead, room.square), maximum)
            if varies:
                first = np.int64(moves.bounds[groups[0]]) * WIDTH
                shift = shift + simd.gather(table, first - 1, load(tables.where, t * WIDTH))
        else:
            transfer.ahead(moves, groups, tables.shared, row, ahead, maximum)
        core, j, last = (end > t) & (t >= begin), own, own + labels * used
        if maximum:
            c = splat(-np.inf)
            for s in range(states):
                score = load(ahead, s * WIDTH) + load(room.emit, j)
                store(row, s * WIDTH, score)
                c, j = simd.maximum(c, score), j + used if j + used < last else own
            inverse, total = select(c > -np.inf, -c, 0.0), select(core, total + c, total)
            for s in range(states):
                store(row, s * WIDTH, load(row, s * WIDTH) + inverse)
                store(room.alpha, at + s * used, load(row, s * WIDTH))
        else:
            high, c = splat(-1e308), splat(0.0)
            for i in range(labels):
                high = simd.maximum(high, load(room.emit, own + i * used))
            for i in range(labels):
                score = load(room.emit, own + i * used)
                emit, allowed = simd.exp(score - high), inside & (score > -np.inf)
                faint |= allowed & (emit < FAINT)
                emit = select(allowed, simd.maximum(emit, FAINT), 0.0)
                store(row, i * WIDTH, emit)
            for i in range(labels):
                store_first(room.emit, own + i * used, used, load(row, i * WIDTH))
            for base in range(0, states, labels):
                for i in range(labels):
                    reached, emit = load(ahead, (base + i) * WIDTH), load(row, i * WIDTH)
                    alpha = select((reached > 0.0) & (emit > 0.0), simd.maximum(reached * emit, FAINT * FAINT), 0.0)
                    store(ahead, (base + i) * WIDTH, alpha)
                    c = c + alpha
            inverse = select(c > 0.0, 1.0 / c, 0.0)
            for s in range(states):
                alpha = load(ahead, s * WIDTH)
                allowed, alpha = alpha > 0.0, alpha * inverse
                faint |= allowed & (alpha < FAINT)
                alpha = select(allowed, simd.maximum(alpha, FAINT), 0.0)
                store(row, s * WIDTH, alpha)
                store(room.alpha, at + s * used, alpha)
            lost |= inverse > _STRONG
            total, scale = select(core & (c > 0.0), total + (high + shift), total), select(core, scale * c, scale)
            if simd.any_lane(((scale < 1e-100) & (scale > 0.0)) | (scale > 1e100)):
                total, scale = total + simd.log(scale), splat(1.0)
        store(room.alpha, at + states * used, inverse)
        room.place[t], at, own = at, at + (states + 1) * used, last
    return select(lost, np.nan, total + simd.log(scale)), simd.any_lane(faint)


@inline
def _backward(
    tiles: Tiles, low: int, used: int, own: int, moves: StepPatterns, tables: TransitionTables, room: Room, stop: Array
) -> Any:
    """Fills the histories, for `own` cells. Returns the lanes in which rounding up cannot have mattered."""
    row, beta, maximum, head = room.rows[0], room.rows[1], tables.maximum, tiles.head[low]
    length, zero, one = load_first(tiles.length, low, used, 0), -np.inf if maximum else 0.0, 0.0 if maximum else 1.0
    lost, alive, own = length < 0, 1, own * used
    for t in range(tiles.length[low] - 1, max(tiles.begin[low] - 2, -1), -1):
        if simd.stopped(stop):
            break
        k, at, before_end = moves.kind[np.uint64(head + t)], room.place[np.uint64(t)], length > t + 1
        states, labels, varies = moves.kinds[k, STATES], moves.kinds[k, LABELS], moves.kinds[k, VARIES] > 0
        inverse, own, most = load(room.alpha, at + states * used), own - labels * used, splat(0.0)
        for i in range(labels):
            emit, belief = load(room.emit, own + i * used), splat(zero)
            for s in range(i, states, labels):
                alpha, weight = load(room.alpha, at + s * used), select(before_end, load(beta, s * WIDTH), one)
                if maximum:
                    belief, r = simd.maximum(belief, alpha + weight), emit + inverse + weight
                else:
                    weight = select(alpha > 0.0, weight, 0.0)
                    r = select(weight > 0.0, simd.maximum(emit * inverse * weight, FAINT), 0.0)
                    belief, most = belief + alpha * weight, simd.maximum(most, weight)
                store(row, s * WIDTH, r)
            store_first(room.emit, own + i * used, used, belief if maximum else select(belief < _NOTHING, 0.0, belief))
        lost |= (length > t) & (most * simd.maximum(inverse, 1.0) > _STRONG)
        store(row, states * WIDTH, splat(zero))
        for s in range(states + 1 if len(room.r) else 0):
            store_first(room.r, at + s * used, used, load(row, s * WIDTH))
        for s in range(moves.kinds[k, SOURCES]):
            store(beta, s * WIDTH, splat(zero))
        groups = (moves.kinds[k, LOW], moves.kinds[k, HIGH])
        if varies or used <= FEW:
            while alive < used and tiles.length[low + alive] > t:
                alive += 1
            table, where = _lanes(tables, room, varies, t, alive)
            transfer.behind_each(moves, groups, table, where, (row, beta, room.square), maximum)
        else:
            transfer.behind(moves, groups, tables.shared, row, beta, maximum)
    return ~lost


@inline
def _copy_seams(tiles: Tiles, low: int, used: int, moves: StepPatterns, room: Room, seams: Array, both: bool) -> None:
    """Alpha, and with `both` r too."""
    for lane in range(used):
        for side, t in enumerate((tiles.begin[low] - 1, tiles.end[low + lane] - 1)):
            for s in range(moves.kinds[moves.kind[tiles.head[low] + t], STATES] if t >= 0 else 0):
                at = room.place[t] + s * used + lane
                seams[low + lane, side, 0, s], seams[low + lane, side, 1, s] = room.alpha[at], room.r[at] if both else 0


@inline
def _count(
    tiles: Tiles, low: int, used: int, good: Any, moves: StepPatterns, tables: TransitionTables, room: Room, out: Wanted
) -> None:
    """The transitions of the cores, a span of steps at a time. It weights r's history."""
    head, end, weights = tiles.head[low], load_first(tiles.end, low, used, 0), load_first(out.weights, low, used, 0.0)
    places, last, alive = room.numbers[WIDTH:], simd.lane_max(end), used
    for begin in range(tiles.begin[low], last, SPAN):
        waiting, stop = 0, min(begin + SPAN, last)  # a bit for each kind
        for t in range(begin, stop):
            k, at, counted = moves.kind[np.uint64(head + t)], room.place[np.uint64(t)], good & (end > t)
            for s in range(moves.kinds[k, STATES]):
                store_first(room.r, at + s * used, used, select(counted, weights * load(room.r, at + s * used), 0.0))
            if not (moves.kinds[k, VARIES] or used <= FEW):
                waiting |= 1 << int(np.int64(k))
                continue
            while tiles.length[low + alive - 1] <= t:
                alive -= 1
            rows = room.alpha[at - (moves.kinds[k, SOURCES] + 1) * used :], room.r[at:], room.square
            groups, where = (
                (moves.kinds[k, LOW], moves.kinds[k, HIGH]),
                _lanes(tables, room, moves.kinds[k, VARIES] > 0, t, alive)[1],
            )
            transfer.count_each(moves, groups, rows, used, where, out.varying if moves.kinds[k, VARIES] else out.shared)
        for k in range(len(moves.kinds)):
            if waiting >> k & 1:
                found, back = 0, (moves.kinds[k, SOURCES] + 1) * used
                for t in range(begin, stop):
                    if moves.kind[np.uint64(head + t)] == k:
                        places[found] = room.place[np.uint64(t)] - back
                        found += 1
                groups, pair = (moves.kinds[k, LOW], moves.kinds[k, HIGH]), (room.alpha, room.r[back:])
                transfer.count(moves, groups, pair, places[:found], (used, good), out.shared)


@inline
def _trace(tiles: Tiles, tile: int, moves: StepPatterns, tables: TransitionTables, room: Room, wanted: Wanted) -> None:
    """From each window's end: the best state given the next one, or a draw from alpha[t] * move[:, next]."""
    low, used = tiles.bounds[tile], tiles.bounds[tile + 1] - tiles.bounds[tile]
    running, state, head, begin = room.rows[0], room.numbers[WIDTH:], tiles.head[low], tiles.begin[low]
    for path in wanted.paths:
        for t in range(tiles.length[low] - 1, max(begin - 2, -1), -1):
            k = moves.kind[np.uint64(head + min(t + 1, tiles.length[low] - 1))]
            varies, slots = moves.kinds[k, VARIES] > 0, moves.kinds[k, SLOTS]
            table, where = _lanes(tables, room, varies, t + 1, used)
            for lane in range(used):
                w, at = np.uint64(low + lane), room.place[np.uint64(t)] + lane
                if t >= tiles.length[w]:
                    break
                linked, first, stop, entry = t + 1 < tiles.length[w], 0, 0, 0
                if linked:
                    slot = np.int64(moves.slot[np.uint64(slots + state[lane])])
                    group, entry = np.uint64(slot >> 3), where[lane] + (slot & 7)
                    first, stop = int(np.int64(moves.bounds[group])), int(np.int64(moves.bounds[group + np.uint64(1)]))
                else:
                    stop = moves.kinds[moves.kind[head + t], STATES]
                chosen, best, total = first, -np.inf, 0.0
                for n in range(first, stop):
                    s = np.int64(moves.source[np.uint64(n)]) if linked else n
                    score = room.alpha[np.uint64(at + s * used)]
                    if tables.maximum:
                        score += table[np.uint64(entry + n * WIDTH)] if linked else 0.0
                        chosen, best = n if score > best else chosen, max(best, score)
                    else:
                        total += score * (table[np.uint64(entry + n * WIDTH)] if linked else 1.0)
                        running[np.uint64(n - first)] = total
                if not tables.maximum:
                    target = rng.uniform(wanted.streams, tile) * total
                    for n in range(stop - first - 1):
                        chosen += running[n] < target
                state[lane] = 0 if first == stop else np.int64(moves.source[np.uint64(chosen)]) if linked else chosen
                if len(wanted.ends) and t + 1 == tiles.end[w] and wanted.ends[w, 0] >= 0:
                    state[lane] = wanted.ends[w, 0]
                if t < begin:
                    wanted.ends[w, 1] = state[lane]
                elif t < tiles.end[w]:
                    path[np.uint64(tiles.head[w] + t)] = state[lane]


@kernel
def solve(
    tiles: Tiles,
    span: tuple[int, int],
    cells: WindowCells,
    moves: StepPatterns,
    given: TransitionTables,
    scores: Array,
    room: Room,
    wanted: Wanted,
    stop: Array,
) -> None:
    done = 0  # steps of tiles
    for tile in range(span[0], span[1]):
        low, used = tiles.bounds[tile], tiles.bounds[tile + 1] - tiles.bounds[tile]
        where = given.where[done * WIDTH :]
        tables = TransitionTables(given.maximum, given.faint, given.shared, given.shifts, given.varying, where)
        done += tiles.length[low]
        _read_scores(cells, low, used, scores, room)
        full = used == WIDTH and not given.maximum  # the usual case gets its own copy of the loops, with these constant
        summing = TransitionTables(False, given.faint, given.shared, given.shifts, given.varying, where)
        if full:
            totals, faint = _forward(tiles, low, WIDTH, moves, summing, room, stop)
        else:
            totals, faint = _forward(tiles, low, used, moves, tables, room, stop)
        if simd.stopped(stop):
            return
        back = len(wanted.mu) > 0 or faint or given.faint
        if back:
            if full:
                safe = _backward(tiles, low, WIDTH, cells.length[low], moves, summing, room, stop)
            else:
                safe = _backward(tiles, low, used, cells.length[low], moves, tables, room, stop)
            totals = select(safe | (totals == -np.inf), totals, np.nan)
        store_first(wanted.totals, low, used, totals)
        good = load_first(wanted.totals, low, used, -np.inf) > -np.inf
        if len(wanted.seams):
            _copy_seams(tiles, low, used, moves, room, wanted.seams, back)
        if len(wanted.mu):
            _add_beliefs(cells, low, used, good, load_first(wanted.weights, low, used, 0.0), room, wanted.mu)
        if len(wanted.shared):
            _count(tiles, low, used, good, moves, tables, room, wanted)
        _trace(tiles, tile, moves, tables, room, wanted)
