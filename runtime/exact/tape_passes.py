"""The passes over a `Tape`, for a block of examples at a time: a slot holds one number for each of them, in a vector.

A term of entry t is the product of slots a and b, and its share of t is r = a * b / t.

    up      t          = sum of a * b
    down    belief[a] += r * belief[t], and likewise for b

In MAX, the first of the best terms has all the share, so beliefs mark the best state. A step's table is divided by its
peak when it drifts out of range. While every entry above zero is at least `FLOOR`, no product of two can underflow; a
block in which one is not is refused, and the caller turns to LOG_SUM.

An example's code for a variable is its state; or MISSING; or `-2 - k`, where its likelihoods begin at `soft[k]`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fgc.base import simd
from fgc.base.arrays import Bytes, Integers, Integers32, Reals
from fgc.base.jit import inline, kernel
from fgc.base.simd import LANES, load, load_first, splat, store
from fgc.compiler.analysis.tape import Tape
from fgc.compiler.batch import MISSING
from fgc.runtime.exact import shuffle
from fgc.runtime.exact.contraction import MAX

FLOOR = 1e-145
_LOW, _HIGH = 1e-80, 1e30  # of a table that is left as it is
_LEAST = -1e308  # stands for -inf where it is subtracted


class Inputs(NamedTuple):
    """`scores` and `soft` are in the semiring's form: in SUM, exponentiated and at most 1."""

    codes: Integers32  # [rows, examples]
    row: Integers  # [variables]: that of its codes; -1 if it has none
    scores: Reals
    soft: Reals


class Workspace(NamedTuple):
    """One thread's workspace."""

    value: Reals  # [slots * LANES]; shared slots are read from the scores instead
    belief: Reals  # [slots * LANES]
    scale: Reals  # [steps * LANES]: what a step's table was multiplied by; in logarithms, what was added
    selected: Integers  # [gathered tables * LANES]: each example's choice among the scores for a slot


def workspace(tape: Tape) -> Workspace:
    value, belief, scale = (simd.aligned(count * LANES) for count in (tape.slots, tape.slots, len(tape.steps)))
    return Workspace(value, belief, scale, np.empty(len(tape.gathers) * LANES, np.int64))


@inline
def _codes(inputs: Inputs, variable: int, block: int) -> Any:
    """Lanes past the last example have the first state."""
    codes, row, first = inputs.codes, inputs.row[variable], block * LANES
    if row < 0:
        return splat(np.int32(MISSING))
    simd.prefetch(codes, row * codes.shape[1] + first + 2 * LANES)
    return load_first(codes, row * codes.shape[1] + first, codes.shape[1] - first, 0)


@inline
def _enter(tape: Tape, inputs: Inputs, space: Workspace, block: int, linear: bool) -> None:
    """Fills the masked and the gathered slots."""
    codes, row, scores, soft = inputs
    value, selected, slot, zero = space.value, space.selected, tape.masked, 0.0 if linear else -np.inf
    for n in range(len(tape.masks)):
        variable, card = tape.masks[n, 0], tape.masks[n, 1]
        code = _codes(inputs, variable, block)
        for k in range(card):
            store(value, (slot + k) * LANES, simd.select((code == k) | (code < 0), splat(scores[slot + k]), zero))
        for lane in range(min(LANES, codes.shape[1] - block * LANES) if simd.any_lane(code < MISSING) else 0):
            first = -2 - codes[row[variable], block * LANES + lane]
            for k in range(card if first >= 0 else 0):
                own, likelihood = scores[slot + k], soft[first + k]
                value[(slot + k) * LANES + lane] = own * likelihood if linear else own + likelihood
        slot += card
    selector = 0
    for n in range(len(tape.gathers)):
        first, slots, choices, choice = tape.gathers[n, 0], tape.gathers[n, 1], tape.gathers[n, 2], splat(0)
        while selector < tape.gathers[n, 3]:
            state = simd.convert(_codes(inputs, tape.selectors[selector, 0], block), np.int64)
            choice, selector = choice + state * tape.selectors[selector, 1], selector + 1
        store(selected, n * LANES, choice)
        for k in range(slots):
            at, to = first + k * choices, (slot + k) * LANES
            if choices <= shuffle.WIDTH:
                options = shuffle.load_first(scores, at, choices, 0.0)
                for lane in range(0, LANES, shuffle.WIDTH):
                    store(value, to + lane, shuffle.shuffle(options, shuffle.load(selected, n * LANES + lane)))
            else:
                store(value, to, simd.gather(scores, at, choice))
        slot += slots


@inline
def _slot(value: Reals, scores: Reals, shared: int, slot: int) -> Any:
    return splat(scores[slot]) if slot < shared else load(value, slot * LANES)


@inline
def _up_scaled(tape: Tape, scores: Reals, space: Workspace) -> tuple[Any, bool]:
    """(log Z, whether it is safe from underflow)."""
    operands, shared, value = tape.operands, tape.masked, space.value
    slot, p, level = tape.made, np.uint64(0), splat(0.0)
    for step in range(len(tape.steps)):
        end, terms, peak, floor = slot + tape.steps[step, 0], tape.steps[step, 1], splat(0.0), splat(np.inf)
        for t in range(slot, end):
            total = splat(0.0)
            for _ in range(terms):
                total += _slot(value, scores, shared, operands[p, 0]) * _slot(value, scores, shared, operands[p, 1])
                p += np.uint64(1)
            store(value, t * LANES, total)
            peak, floor = simd.maximum(peak, total), simd.select(total > 0.0, simd.minimum(floor, total), floor)
        scale = splat(1.0)
        if simd.any_lane((floor < _LOW) | (peak > _HIGH)):
            scale = 1.0 / simd.select(peak > 0.0, peak, 1.0)
            level -= simd.log(scale)
            if simd.any_lane(floor * scale < FLOOR):
                return level, False
            for t in range(slot, end):
                store(value, t * LANES, load(value, t * LANES) * scale)
        store(space.scale, step * LANES, scale)
        slot = end
    return level + simd.log(load(value, (slot - 1) * LANES)), True


@inline
def _term(tape: Tape, scores: Reals, value: Reals, p: int) -> Any:
    """Product p, in logarithms."""
    a, b = tape.operands[p, 0], tape.operands[p, 1]
    return _slot(value, scores, tape.masked, a) + _slot(value, scores, tape.masked, b)


@inline
def _up_in_logs(tape: Tape, scores: Reals, space: Workspace, semiring: int) -> tuple[Any, bool]:
    value, slot, first, level = space.value, tape.made, 0, splat(0.0)
    for step in range(len(tape.steps)):
        end, terms, peak = slot + tape.steps[step, 0], tape.steps[step, 1], splat(-np.inf)
        for t in range(slot, end):
            high = splat(-np.inf)
            for p in range(first, first + terms):
                high = simd.maximum(high, _term(tape, scores, value, p))
            if semiring != MAX and terms > 1:
                total, shift = splat(0.0), simd.maximum(high, _LEAST)
                for p in range(first, first + terms):
                    total += simd.exp(_term(tape, scores, value, p) - shift)
                high += simd.log(total)
            store(value, t * LANES, high)
            peak, first = simd.maximum(peak, high), first + terms
        scale = simd.select(peak > -np.inf, -peak, 0.0)
        for t in range(slot, end):
            store(value, t * LANES, load(value, t * LANES) + scale)
        store(space.scale, step * LANES, scale)
        slot, level = end, level + peak
    return level, True


@inline
def up(tape: Tape, inputs: Inputs, space: Workspace, block: int, logs: int | None) -> tuple[Any, bool]:
    """(log Z of a block, whether it is safe). `logs` is None for SUM, which then compiles by itself."""
    _enter(tape, inputs, space, block, logs is None)
    if logs is None:
        return _up_scaled(tape, inputs.scores, space)
    return _up_in_logs(tape, inputs.scores, space, logs)


@inline
def _believe(belief: Reals, a: int, b: int, mass: Any) -> None:
    store(belief, a * LANES, load(belief, a * LANES) + mass)
    store(belief, b * LANES, load(belief, b * LANES) + mass)


@inline
def _down(tape: Tape, scores: Reals, space: Workspace, logs: int | None) -> None:
    """Hands the last slot's belief down to the leaves, and leaves those of made slots 0."""
    operands, shared, value, belief = tape.operands, tape.masked, space.value, space.belief
    t, p = tape.slots, np.uint64(len(operands))
    for step in range(len(tape.steps) - 1, -1, -1):
        terms, scale = tape.steps[step, 1], load(space.scale, step * LANES)
        for _ in range(tape.steps[step, 0]):
            t -= 1
            mass = load(belief, t * LANES)
            store(belief, t * LANES, splat(0.0))
            if terms == 1:
                p -= np.uint64(1)
                _believe(belief, operands[p, 0], operands[p, 1], mass)
                continue
            total = load(value, t * LANES)
            total = simd.select(total > 0.0, scale / total, 0.0) if logs is None else simd.maximum(total, _LEAST)
            p -= np.uint64(terms)
            for q in range(p, p + np.uint64(terms)):
                a, b = operands[q, 0], operands[q, 1]
                x, y = _slot(value, scores, shared, a), _slot(value, scores, shared, b)
                if logs is None:
                    part = x * y * total * mass
                elif logs == MAX:
                    part = simd.select(x + y + scale == total, mass, 0.0)
                    mass -= part
                else:
                    part = simd.exp(x + y + scale - total) * mass
                _believe(belief, a, b, part)


@kernel
def _scatter(tape: Tape, space: Workspace, sums: Reals) -> None:
    """Moves the beliefs of the gathered slots to the scores that they were read from."""
    slot = tape.gathered
    for n in range(len(tape.gathers)):
        for k in range(tape.gathers[n, 1]):
            at = tape.gathers[n, 0] + k * tape.gathers[n, 2]
            for lane in range(LANES):
                choice = space.selected[np.uint64(n * LANES + lane)]
                sums[np.uint64(at + choice)] += space.belief[np.uint64(slot * LANES + lane)]
            store(space.belief, slot * LANES, splat(0.0))
            slot += 1


@kernel
def solve(
    tape: Tape, inputs: Inputs, space: Workspace, blocks: Integers, logs: int | None, log_z: Reals,
    shares: Reals | None, sums: Reals, marginals: Reals | None, origin: int, stop: Bytes,
) -> int:  # fmt: skip
    """Writes log Z of those blocks. Returns how many it refused, which it moves to the front of `blocks`.

    With `shares`, it adds each example's beliefs times its share to `sums`, which is like the scores; or else it writes
    those of the masked slots to `marginals`, which is [blocks from `origin` on, masked slots, LANES].
    """
    refused, masked = 0, tape.gathered - tape.masked
    for block in blocks:
        if simd.stopped(stop):
            break
        found, safe = up(tape, inputs, space, block, logs)
        if not safe:
            blocks[refused], refused = block, refused + 1
            continue
        first = block * LANES
        simd.store_first(log_z, first, len(log_z) - first, found)
        if shares is not None:
            share = load_first(shares, first, len(log_z) - first, 0.0)
            store(space.belief, (tape.slots - 1) * LANES, simd.select(found > -np.inf, share, 0.0))
            _down(tape, inputs.scores, space, logs)
            _scatter(tape, space, sums)
        if marginals is not None:
            for k in range(masked):
                store(marginals, ((block - origin) * masked + k) * LANES, load(space.belief, (tape.masked + k) * LANES))
                store(space.belief, (tape.masked + k) * LANES, splat(0.0))
    if shares is not None:
        for slot in range(tape.gathered):
            sums[slot] += simd.lane_sum(load(space.belief, slot * LANES))
            store(space.belief, slot * LANES, splat(0.0))
    return refused
