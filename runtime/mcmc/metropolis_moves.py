"""Markov chains for any problem with a circuit, as kernels that move one assignment.

A step proposes a new state for one variable, a swap of two variables' states, or new states for two. Partners share a
global factor or a table. No choice looks at the present state and each move can be undone by one as likely, so
Barker's rule gives detailed balance for

    exp(beta * score(y) - penalty * violation(y)),

which with an infinite penalty is the model, tempered. Swaps keep a permutation or a count, and pairs a parity.

Constraints that cross, as in a Latin square or a code, need more variables to change at once. A block move runs the
chain with a finite penalty on a random block, through forbidden states, until it has been in allowed ones a fixed
number of times; it is taken back if that takes too long. Such a path read backwards is another, so the move is
reversible for the model itself, whatever the penalty. The penalties are tuned during burn-in.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fgc.base.arrays import Bytes, Flags, Integers, Integers32, Reals, Unsigned64
from fgc.base.jit import inline, kernel
from fgc.base.rng import below, uniform
from fgc.base.simd import stopped
from fgc.runtime.global_factors.constraints import REQUIRE
from fgc.runtime.mcmc.incremental import BROKEN, SCORE, VIOLATION, ScoreWorkspace, Wiring, address, load, settle, trial

_BLOCK_SWEEPS = 12  # the greatest length of a block move, in sweeps of its block
_KEPT = 0.75  # the share of block moves that should end in time


class Proposals(NamedTuple):
    """A group is the variables with a choice under one root of the circuit."""

    card: Integers
    free: Integers  # the variables that have a choice
    tries: Integers  # [variables]: its steps in a sweep
    shares: Reals  # [variables, 2]: the probabilities of a single move, and of a single move or a swap
    start: Integers  # the members of group g are member[start[g]:start[g + 1]]
    member: Integers
    begin: Integers  # the groups of v are group[begin[v]:begin[v + 1]]
    group: Integers
    root: Integers  # [groups]: its node
    blocks: Integers  # the sizes of block moves


class Chain(NamedTuple):
    ladder: Integers  # [rungs, variables]: the model's assignment first, then hotter ones
    penalties: Reals  # [rungs, sizes of blocks]: those of the block moves
    refused: Reals  # [rungs]: how many exchanges with the next rung were refused
    random: Unsigned64  # [1]


class Walker(NamedTuple):
    """A thread's scratch, beside its workspace."""

    random: Unsigned64  # the chain's stream, copied to a cache line that no other thread writes
    block: Integers  # [variables]
    before: Integers  # [variables]: the state of a member of the block before the move; -1 for other variables
    hotter: Reals  # [examples]: the score on the rung above
    exchanged: Flags  # [examples]
    stop: Bytes


class Temperatures(NamedTuple):
    """Sweeps of a ladder of assignments, which exchange states after each (parallel tempering)."""

    beta: Reals  # [sweeps, rungs]; an infinite one takes only what gains
    penalty: Reals  # [sweeps]
    repair: bool  # whether to step only where a constraint is broken (min-conflicts)
    tuning: float  # the rate at which the penalties of block moves are tuned


@inline
def _partner(wiring: Wiring, moves: Proposals, random: Unsigned64, v: int) -> int:
    """A variable that shares something with v, or v itself."""
    factors = wiring.factors
    groups, tables = moves.begin[v + 1] - moves.begin[v], factors.begin[v + 1] - factors.begin[v]
    if groups and (not tables or uniform(random, 0) < 0.7):
        g = moves.group[moves.begin[v] + below(random, 0, groups)]
        return int(moves.member[moves.start[g] + below(random, 0, moves.start[g + 1] - moves.start[g])])
    if not tables:
        return v
    f = factors.factor[factors.begin[v] + below(random, 0, tables)]
    return int(factors.var[factors.start[f] + below(random, 0, factors.start[f + 1] - factors.start[f])])


@inline
def _another(moves: Proposals, random: Unsigned64, y: Integers, v: int) -> int:
    state = below(random, 0, moves.card[v] - 1)
    return state + int(state >= y[v])


@inline
def _propose(
    wiring: Wiring, moves: Proposals, work: ScoreWorkspace, walker: Walker, y: Integers, v: int, block: int
) -> int:
    """Writes a move of v for `trial`, within the block if that has a size. Returns how many variables it changes."""
    random = walker.random
    kind = uniform(random, 0)
    u = v if kind < moves.shares[v, 0] else _partner(wiring, moves, random, v)
    if block and walker.before[u] < 0:
        u = walker.block[below(random, 0, block)]
    work.moved[0] = v
    if u == v:
        work.target[0] = _another(moves, random, y, v)
        return 1
    work.moved[1] = u
    if kind < moves.shares[v, 1]:
        work.target[0], work.target[1] = y[u], y[v]
        return 2 if y[u] != y[v] and y[u] < moves.card[v] and y[v] < moves.card[u] else 0
    work.target[0], work.target[1] = _another(moves, random, y, v), _another(moves, random, y, u)
    return 2


@inline
def _in_conflict(wiring: Wiring, moves: Proposals, theta: Reals, cells: Reals, y: Integers, v: int) -> bool:
    conflict: bool = theta[wiring.first[v] + y[v]] == -math.inf
    for f in wiring.factors.factor[wiring.factors.begin[v] : wiring.factors.begin[v + 1]]:
        conflict |= theta[address(wiring.factors, y, f)] == -math.inf
    for g in moves.group[moves.begin[v] : moves.begin[v + 1]]:
        value = cells[3 * moves.root[g]]
        conflict |= value > 0 if wiring.gate[moves.root[g]] == REQUIRE else value == -math.inf
    return conflict


@kernel
def _walk(
    wiring: Wiring,
    moves: Proposals,
    theta: Reals,
    work: ScoreWorkspace,
    walker: Walker,
    y: Integers,
    beta: float,
    penalty: float,
    repair: bool,
    block: int,
) -> bool:
    """Steps at each free variable in turn or, given its size, one block move. Returns whether that was kept."""
    visits, following, v, example, kept = 0, 0, 0, 0, True
    for u in walker.block[:block]:
        visits += moves.tries[u]
    steps = _BLOCK_SWEEPS * visits
    while kept and (visits or not block):
        if steps and (not repair or work.totals[example, BROKEN]):
            steps -= 1
            v = walker.block[below(walker.random, 0, block)] if block else v
            count, example = _propose(wiring, moves, work, walker, y, v, block), wiring.example[v]
        elif block:
            count, kept = block, False
            for k in range(block):
                work.moved[k], work.target[k] = walker.block[k], walker.before[walker.block[k]]
        elif following < len(moves.free) and not stopped(walker.stop):
            v, following, count = moves.free[following], following + 1, 0
            example = wiring.example[v]
            steps = moves.tries[v] if not repair or _in_conflict(wiring, moves, theta, work.cells, y, v) else 0
        else:
            break
        if count:
            change, writes = trial(wiring, theta, work, y, count)
            if penalty == math.inf and change[BROKEN]:
                keep = change[BROKEN] < 0
            elif beta == math.inf:
                keep = change[SCORE] > 1e-12
            else:
                gain = beta * change[SCORE] - (penalty * change[VIOLATION] if penalty < math.inf else 0.0)
                keep = gain > -30 and uniform(walker.random, 0) * (1 + math.exp(-gain)) < 1
            settle(work, y, example, count, change, writes, keep or not kept)
        visits -= block > 0 and not work.totals[example, BROKEN]
    return kept


@inline
def _grow(wiring: Wiring, moves: Proposals, walker: Walker, y: Integers, most: int) -> int:
    """Picks a block of neighbours around a random variable, and returns its size."""
    v, size = moves.free[below(walker.random, 0, len(moves.free))], 0
    for _ in range(8 * most):
        if walker.before[v] < 0:
            walker.block[size], walker.before[v] = v, y[v]
            size += 1
            if size == most:
                break
        v = _partner(wiring, moves, walker.random, walker.block[below(walker.random, 0, size)])
    return size


@inline
def _exchange(wiring: Wiring, work: ScoreWorkspace, walker: Walker, chain: Chain, beta: Reals, rung: int) -> None:
    """Offers the states of this rung and the hotter one to each other, example by example."""
    ladder = chain.ladder
    for example in range(len(work.totals)):
        gain = (beta[rung] - beta[rung + 1]) * (walker.hotter[example] - work.totals[example, SCORE])
        walker.exchanged[example] = math.log(uniform(walker.random, 0)) < gain
        if walker.exchanged[example]:
            work.totals[example, SCORE] = walker.hotter[example]
        else:
            chain.refused[rung] += 1
    for v in range(ladder.shape[1]):
        if walker.exchanged[wiring.example[v]]:
            ladder[rung, v], ladder[rung + 1, v] = ladder[rung + 1, v], ladder[rung, v]


@kernel
def advance(
    wiring: Wiring,
    moves: Proposals,
    theta: Reals,
    work: ScoreWorkspace,
    walker: Walker,
    schedule: Temperatures,
    chain: Chain,
    states: Integers32,
    totals: Reals,
) -> None:
    """Moves a chain, and leaves its first rung's states and totals after each sweep.

    With an infinite penalty, block moves take about as many steps as the scan does.
    """
    ladder, penalties = chain.ladder, chain.penalties
    for sweep in range(len(schedule.penalty)):
        penalty = schedule.penalty[sweep]
        for rung in range(len(ladder) - 1, -1, -1):
            y, beta = ladder[rung], schedule.beta[sweep, rung]
            load(wiring, theta, work, y)
            _walk(wiring, moves, theta, work, walker, y, beta, penalty, schedule.repair, 0)
            for size in range(len(moves.blocks) if penalty == math.inf > beta else 0):
                due = len(moves.free) / (len(moves.blocks) * _BLOCK_SWEEPS / 2 * moves.blocks[size])
                for _ in range(0 if stopped(walker.stop) else int(due + uniform(walker.random, 0))):
                    block = _grow(wiring, moves, walker, y, moves.blocks[size])
                    kept = _walk(wiring, moves, theta, work, walker, y, beta, penalties[rung, size], False, block)
                    penalties[rung, size] = max(penalties[rung, size] * math.exp(schedule.tuning * (_KEPT - kept)), 0.1)
                    for v in walker.block[:block]:
                        walker.before[v] = -1
            if rung + 1 < len(ladder):
                _exchange(wiring, work, walker, chain, schedule.beta[sweep], rung)
            for example in range(len(work.totals)):
                walker.hotter[example] = work.totals[example, SCORE]
        for v in range(ladder.shape[1]):
            states[sweep, v] = ladder[0, v]
        for example in range(len(work.totals)):
            for k in range(4):
                totals[sweep, example, k] = work.totals[example, k]
