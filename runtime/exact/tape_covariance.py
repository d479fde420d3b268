"""The Hessian of log Z times many directions, on a `Tape`.

This is the expectation semiring (Li and Eisner). A term's share of its entry of t is r = a * b / t.

    up      mean[t]        = sum of r * (mean[a] + mean[b])
    down    covariance[a] += r * (covariance[t] + belief[t] * (mean[a] + mean[b] - mean[t]))

The directions lie in the lanes, and examples take turns. Evidence leaves most terms no share, and a table with one
entry left is certain: it covaries with nothing, and a product with it has the other operand's moments. Only the other
terms are listed for an example, so a row of a network costs what its gaps cost.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base import simd
from fgc.base.arrays import Bytes, Flags, Integers, Reals
from fgc.base.jit import inline, kernel
from fgc.base.simd import LANES, load, splat, store
from fgc.compiler.analysis.tape import Tape
from fgc.runtime.exact.tape_passes import Inputs, Workspace, up


class Moments(NamedTuple):
    """One thread's workspace. `mean` and `covariance` have a row for each score, and then for made slots."""

    mean: Reals  # [rows * width]; for the scores, the directions
    covariance: Reals  # [rows * width]
    width: int  # a multiple of LANES
    row: Integers  # [slots]; a certain or blank entry has the unit's, whose mean is 0
    belief: Reals  # [slots]
    terms: Integers  # [products, 3]: the slots t, a and b, and then their rows
    shares: Reals  # [products, 2]: r, and the belief of t


def moments(tape: Tape, directions: Reals, blank: Flags) -> Moments:
    """The workspace of a tape's moments, for directions that are [scores, count].

    `blank` marks the variables whose own scores take no part.
    """
    scores, count = directions.shape
    rows, width, products = scores + tape.slots - tape.made, count + -count % LANES, len(tape.operands)
    mean, covariance = simd.aligned(rows * width), simd.aligned(rows * width)
    mean.reshape(rows, width)[:scores, :count] = directions
    lists = np.empty((products, 3), np.int64), np.empty((products, 2))
    row = np.arange(tape.slots)
    row[tape.masked : tape.gathered] *= ~blank[tape.masks[:, 0]].repeat(tape.masks[:, 1])
    return Moments(mean, covariance, width, row, np.zeros(tape.slots), *lists)


@inline
def _value(tape: Tape, scores: Reals, space: Workspace, slot: int, lane: int) -> float:
    found: float = scores[slot] if slot < tape.masked else space.value[np.uint64(slot * LANES + lane)]
    return found


@kernel
def _list_terms(tape: Tape, scores: Reals, space: Workspace, lane: int, linear: bool, work: Moments) -> int:
    """Lists one example's terms from the root down, with the unit for a certain operand. Returns how many."""
    row, belief, slot = work.row, work.belief, tape.gathered
    for n in range(len(tape.gathers)):
        for k in range(tape.gathers[n, 1]):
            row[slot], slot = tape.gathers[n, 0] + k * tape.gathers[n, 2] + space.selected[n * LANES + lane], slot + 1
    t, p, count = tape.slots, len(tape.operands), 0
    belief[t - 1] = 1.0
    for step in range(len(tape.steps) - 1, -1, -1):
        terms, scale, before = tape.steps[step, 1], space.scale[step * LANES + lane], count
        for _ in range(tape.steps[step, 0]):
            t, p = t - 1, p - terms
            mass = belief[np.uint64(t)]
            if mass == 0:
                continue
            belief[t], row[t], total = 0.0, 0, space.value[t * LANES + lane]
            for q in range(p, p + terms):
                a, b = tape.operands[q, 0], tape.operands[q, 1]
                x, y = _value(tape, scores, space, a, lane), _value(tape, scores, space, b, lane)
                share = 1.0 if terms == 1 else x * y * (scale / total) if linear else np.exp(x + y + scale - total)
                if share * mass > 0:
                    belief[a] += share * mass
                    belief[b] += share * mass
                    work.terms[count, 0], work.terms[count, 1], work.terms[count, 2] = t, a, b
                    work.shares[count, 0], work.shares[count, 1], count = share, mass, count + 1
        if count == before + 1:
            count = before
        for side in range(1, 3):
            certain = True
            for i in range(before + 1, count):
                certain &= work.terms[i, side] == work.terms[before, side]
            for i in range(before, count if certain else before):
                work.terms[i, side] = 0
    return count


@kernel
def _give_rows(work: Moments, count: int, scores: int) -> int:
    """Turns the terms' slots into rows, from the leaves up. Those that are left end at `count`; returns their first."""
    row, terms, shares, first, free, last = work.row, work.terms, work.shares, count, scores, -1
    for i in range(count - 1, -1, -1):
        t, a, b = terms[i, 0], row[terms[i, 1]], row[terms[i, 2]]
        if t != last:
            last = t
            if (a == 0 or b == 0) and (i == 0 or terms[i - 1, 0] != t):
                row[t] = a + b
                continue
            row[t], free = free, free + 1
        first -= 1
        terms[first, 0], terms[first, 1], terms[first, 2] = row[t], a, b
        shares[first, 0], shares[first, 1] = shares[i, 0], shares[i, 1]
    return first


@kernel
def _covary(work: Moments, first: int, count: int, weight: float) -> None:
    mean, covariance, width, _, _, terms, shares = work
    for i in range(count - 1, first - 1, -1):
        t, a, b = terms[i, 0] * width, terms[i, 1] * width, terms[i, 2] * width
        share, fresh = shares[i, 0], i == count - 1 or terms[i, 0] != terms[i + 1, 0]
        for k in range(0, width, LANES):
            so_far = splat(0.0) if fresh else load(mean, t + k)
            store(mean, t + k, so_far + share * (load(mean, a + k) + load(mean, b + k)))
            if fresh:
                store(covariance, t + k, splat(0.0))
    for i in range(first, count):
        t, a, b = terms[i, 0] * width, terms[i, 1] * width, terms[i, 2] * width
        share, mass = shares[i, 0], shares[i, 1] * weight
        for k in range(0, width, LANES):
            excess = load(mean, a + k) + load(mean, b + k) - load(mean, t + k)
            moment = share * (load(covariance, t + k) + mass * excess)
            store(covariance, a + k, load(covariance, a + k) + moment)
            store(covariance, b + k, load(covariance, b + k) + moment)


@kernel
def covary(
    tape: Tape,
    inputs: Inputs,
    space: Workspace,
    blocks: Integers,
    logs: int | None,
    shares: Reals,
    work: Moments,
    stop: Bytes,
) -> int:
    """Adds each example's covariances times its share. It refuses blocks as `tape_passes.solve` does."""
    refused = 0
    for block in blocks:
        found, safe = up(tape, inputs, space, block, logs)
        if not safe:
            blocks[refused], refused = block, refused + 1
            continue
        store(space.belief, 0, found)
        for lane in range(min(LANES, len(shares) - block * LANES)):
            if simd.stopped(stop):
                return 0
            if space.belief[lane] > -np.inf:
                count = _list_terms(tape, inputs.scores, space, lane, logs is None, work)
                _covary(work, _give_rows(work, count, len(inputs.scores)), count, shares[block * LANES + lane])
    return refused
