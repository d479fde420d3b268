"""A cheaper contraction tree by simulated annealing (after Kalachev, Panteleev and Yung's local transformations).

A move turns ((a, b), c) into ((a, c), b). It changes one table, to (a | c) & (b | out) as sets of variables, and the
cost of two steps; it is judged by the ratio of that cost, so cheap regions are put in order as keenly as dear ones.
Beyond what any order gives, it learns to multiply small tables together first, so that large ones are seldom written.
"""

from __future__ import annotations

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from numba.extending import intrinsic

from fgc.base import rng, simd
from fgc.base.arrays import Flags, Integers, Integers32, Reals, Unsigned64, offsets, owners, runs
from fgc.base.jit import inline, kernel
from fgc.compiler.analysis.components import sorted_set
from fgc.compiler.analysis.schedule import SECONDS_PER_ENTRY, SECONDS_PER_PRODUCT, SECONDS_PER_STEP, run_seconds
from fgc.compiler.analysis.trees import Tree
from fgc.compiler.analysis.treewidth import Effort

_WORDS = 8  # of a set, in one vector
_splat, _load, _ = simd.width(_WORDS)
_FINE = 64  # sizes are whole numbers of this part of a bit
_ENTRIES = 2.0 ** (np.arange(100 * _FINE) / _FINE)
_MOST_WORDS = 2**21  # of all sets together
_HOT, _COLD = 1.5, 9.0  # the power of the cost ratio in the chance of a move
_LEVELS = 32


class _State(NamedTuple):
    operands: Integers  # [nodes, 2]: the steps come first, the root last of them
    sets: Integers  # [nodes * words]
    work: Reals  # [steps]
    size: Reals  # [steps]


def _population(_: Any, vector: Any) -> Any:
    return vector(vector), lambda _, builder, __, args: simd.llvm(builder, "ctpop", args[0].type, args[0])


_ones = intrinsic(_population)


@inline
def _entries(bits: Any, table: Reals) -> float:
    entries: float = table[np.uint64(min(simd.lane_sum(bits), len(table) - 1))]
    return entries


@kernel
def _anneal(state: _State, bits: Integers, table: Reals, tolerances: Reals, sweeps: int, stream: Unsigned64) -> None:
    """`bits[word]` is the size of each variable in that word; a move may raise its cost by one of the `tolerances`."""
    operands, sets, work, size = state
    steps, words, write = len(work), len(bits), SECONDS_PER_ENTRY / SECONDS_PER_PRODUCT
    for _ in range(sweeps):
        for t in range(steps):
            draw = rng.below(stream, 0, 4 * len(tolerances))
            side, inner = draw & 1, draw >> 1 & 1
            side = side if operands[t, side] < steps else 1 - side
            x, c = operands[t, side], operands[t, 1 - side]
            if x >= steps:
                continue
            a, b = operands[x, inner], operands[x, 1 - inner]
            first = made = second = _splat(0)
            for w in range(0, words, _WORDS):
                both, other = _load(sets, a * words + w) | _load(sets, c * words + w), _load(sets, b * words + w)
                new, weight = both & (other | _load(sets, t * words + w)), _load(bits, w)
                first, made = first + _ones(both) * weight, made + _ones(new) * weight
                second = second + _ones(new | other) * weight
            work_x, size_x, work_t = _entries(first, table), _entries(made, table), _entries(second, table)
            if work_x + work_t + write * size_x <= (work[x] + work[t] + write * size[x]) * tolerances[draw >> 2]:
                operands[x, 1 - inner], operands[t, 1 - side] = c, b
                work[x], size[x], work[t] = work_x, size_x, work_t
                for w in range(0, words, _WORDS):
                    both = _load(sets, a * words + w) | _load(sets, c * words + w)
                    simd.store(sets, x * words + w, both & (_load(sets, b * words + w) | _load(sets, t * words + w)))


@kernel
def _settle(tree: Tree, steps: Integers, open_: Flags) -> None:
    """Marks the steps worth moving: those that enlarge a table, and all above them."""
    for t in steps:
        a, b = tree.operands[t, 0], tree.operands[t, 1]
        open_[t] = open_[a] or open_[b] or tree.size[t] > max(tree.size[a], tree.size[b])


def _seconds(state: _State) -> float:
    return float(SECONDS_PER_PRODUCT * state.work.sum() + SECONDS_PER_ENTRY * state.size.sum())


def _search(best: _State, bits: Integers, effort: Effort) -> _State:
    """Coolings of doubling length, each from the best tree so far."""
    sweep_seconds = len(best.work) * (2e-8 + 1e-9 * len(bits))
    quantiles = -np.log((np.arange(256) + 0.5) / 256)
    stream, spent, sweeps = rng.streams(0, 1), 0.0, 2
    while spent + sweeps * _LEVELS * sweep_seconds < effort.allowed(_seconds(best)):
        state = deepcopy(best)
        for power in np.linspace(_HOT, _COLD, _LEVELS):
            _anneal(state, bits, _ENTRIES, np.exp(quantiles / power), sweeps, stream)
        best = min(best, state, key=_seconds)
        spent, sweeps = spent + sweeps * _LEVELS * sweep_seconds, 2 * sweeps
    return best


def annealed(tree: Tree, steps: Integers, bounds: Integers, effort: Effort) -> Tree:
    """The tree with the steps of the dearer components rearranged; the same object if none is worth it."""
    counts = np.diff(bounds)
    saving = run_seconds(tree, steps, bounds[:-1]) - SECONDS_PER_STEP * counts
    worth = np.flatnonzero(saving * effort.share > 2e-3 + 2e-6 * counts + 2e-7 * len(steps))
    for c in worth:
        tree = _annealed(tree, steps[bounds[c] : bounds[c + 1]], effort._replace(reach=effort.reach / len(worth)))
    return tree


def _annealed(tree: Tree, steps: Integers, effort: Effort) -> Tree:
    open_ = np.zeros(len(tree.size), np.bool_)
    _settle(tree, steps, open_)
    steps = steps[open_[steps]]
    operands = tree.operands[steps]
    nodes = np.concatenate([steps, operands[~open_[operands]]])
    lengths = tree.start[nodes + 1] - tree.start[nodes]
    ranks, which = np.unique(tree.scope[runs(tree.start[nodes], lengths)], return_inverse=True)

    # A word holds variables of one cardinality, so that a set's size is a weighted count of bits.
    cards, kind, counts = np.unique(tree.card[ranks], return_inverse=True, return_counts=True)
    spans = -(-counts // 64)
    bits = np.repeat(np.round(np.log2(cards) * _FINE).astype(np.int64), spans)
    bits = np.pad(bits, (0, -len(bits) % _WORDS))
    if len(steps) < 2 or len(nodes) * len(bits) > _MOST_WORDS:
        return tree
    position = np.empty(len(ranks), np.int64)
    position[np.argsort(kind, kind="stable")] = runs(64 * offsets(spans)[:-1], counts)
    sets, bit = np.zeros(len(nodes) * len(bits), np.int64), position[which]
    np.bitwise_or.at(sets, owners(offsets(lengths)) * len(bits) + (bit >> 6), 1 << (bit & 63))
    number = np.empty(len(tree.size), np.int64)
    number[nodes] = np.arange(len(nodes))
    best = _search(_State(number[operands], sets, tree.work[steps], tree.size[steps]), bits, effort)

    rank_at = np.zeros(64 * len(bits), np.int32)
    rank_at[position] = ranks
    node, word = np.nonzero(best.sets.reshape(len(nodes), -1))
    held, within = np.nonzero(best.sets[node * len(bits) + word, None] >> np.arange(64) & 1)
    return _with_steps(tree, nodes, nodes[best.operands], node[held], rank_at[64 * word[held] + within])


def _with_steps(tree: Tree, nodes: Integers, operands: Integers, node: Integers, rank: Integers32) -> Tree:
    """The tree with new operands for the first of `nodes`, which hold the variables `rank`, in no order."""
    steps, moved = nodes[: len(operands)], node < len(operands)
    lengths = np.diff(tree.start)
    begin = tree.start[:-1].copy()
    lengths[steps] = np.bincount(node[moved], minlength=len(steps))
    begin[steps] = len(tree.scope) + offsets(lengths[steps])[:-1]
    scope = np.concatenate([tree.scope, rank[moved]])[runs(begin, lengths)]
    result = Tree(tree.card, offsets(lengths), scope, tree.operands.copy(), tree.size.copy(), tree.work.copy())
    result.size[steps] = 1
    np.multiply.at(result.size, steps[node[moved]], tree.card[rank[moved]].astype(np.float64))
    result.operands[steps] = np.take_along_axis(operands, np.argsort(result.size[operands], 1), 1)
    # A step's products run over both operands' variables, each once.
    tables = operands.ravel()
    held = scope[runs(result.start[tables], lengths[tables])]
    pairs = sorted_set(np.repeat(steps, lengths[operands].sum(1)) << 32 | held)
    result.work[steps] = 1
    np.multiply.at(result.work, pairs >> 32, tree.card[pairs & 0xFFFFFFFF].astype(np.float64))
    return result
