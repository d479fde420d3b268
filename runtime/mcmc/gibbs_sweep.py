"""The loop that moves a group of 16 Gibbs chains on each rung of a ladder of temperatures.

After each sweep, alternately the even and the odd pairs of rungs offer to exchange states (Syed, Bouchard-Côté,
Deligiannidis and Doucet's non-reversible parallel tempering).
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import Bytes, Flags, Reals, Reals32, Unsigned32
from fgc.base.jit import inline, kernel
from fgc.base.rng import lane_uniform
from fgc.base.simd import LANES, aligned, convert, exp, lane_sum, load, minimum, select, store
from fgc.runtime.mcmc.block_sweep import sweep_blocks
from fgc.runtime.mcmc.blocks import Blocks
from fgc.runtime.mcmc.cluster_sweep import Clusters, sweep_clusters, workspace
from fgc.runtime.mcmc.kernel import Group, Stretch
from fgc.runtime.mcmc.lane_tables import LaneScores, Sites, measure
from fgc.runtime.mcmc.site_sweep import sweep_sites

_TRAIL_BYTES = 2**18
_STRETCH_SECONDS = 0.02


class Moves(NamedTuple):
    """How a sweep is made: over single `sites`, or else over `blocks`."""

    scores: LaneScores
    sites: Sites | None
    blocks: Blocks | None
    work: int  # vectors of workspace
    seconds: float  # of one sweep of one rung, by the cost model
    pinned: Flags | None = None  # with it, a cluster move comes first, which leaves those variables


def sweeps_of(
    moves: Moves,
    group: Group,
    heats: Reals32,
    sweeps: int,
    stop: Bytes,
    marginals: Reals | None = None,
    period: int = 1,
) -> Iterator[Stretch]:
    """Moves a group, and adds the conditionals to `marginals`.

    `heats` is float32 [sweeps or 1, rungs, 2]: (beta, the score of a forbidden entry). The score is measured on every
    `period`-th sweep, and repeated between, or never if that is 0; with several rungs, it must be 1.
    """
    rungs, size = group.states.shape
    most = min(_TRAIL_BYTES // max(group.states[0].nbytes, 256), _STRETCH_SECONDS / moves.seconds / rungs)
    length = max(1, min(int(most), sweeps))
    trail = np.empty((length if length > 1 else 0, size), group.states.dtype)
    measured, record = np.empty(rungs * 2 * LANES), np.empty((length, 2, LANES))
    work = aligned(moves.work * LANES, np.float32)
    clusters = None if moves.pinned is None else workspace(moves.scores, moves.pinned)
    live = (np.arange(LANES) < group.live).astype(np.float32)
    sums = np.empty(0) if marginals is None else marginals
    for done in range(0, sweeps, length):
        if stop[0]:
            return
        count = min(length, sweeps - done)
        now = np.ascontiguousarray(heats[done : done + count] if len(heats) > 1 else heats)
        held = (group.states, group.random, group.refused, work, live, sums, measured, record.ravel(), trail)
        _move(moves.scores, moves.sites, moves.blocks, clusters, now, group.sweeps, count, done, period, *held)
        group.sweeps, group.offers = group.sweeps + count, group.offers + count / 2
        yield Stretch(trail[:count] if length > 1 else group.states[:1], record[:count, 0], record[:count, 1])


@inline
def _log_density(heat: Reals32, measured: Reals, at: int) -> Any:
    broken = load(measured, at + LANES)
    return (load(measured, at) + select(broken > 0, broken * heat[1], 0)) * heat[0]


@inline
def _exchange(states: Bytes, heats: Reals32, rung: int, measured: Reals, random: Unsigned32) -> float:
    """Offers an exchange between `rung` and the next. Returns the mean chance of a refusal."""
    cold, hot, at, beside = heats[rung], heats[rung + 1], rung * 2 * LANES, (rung + 1) * 2 * LANES
    gain = _log_density(cold, measured, beside) - _log_density(cold, measured, at)
    gain += _log_density(hot, measured, at) - _log_density(hot, measured, beside)
    chance = exp(convert(minimum(gain, 0), np.float32))
    accepted = lane_uniform(random) < chance
    for v in range(0, states.shape[1], LANES):
        a, b = load(states[rung], v), load(states[rung + 1], v)
        store(states[rung], v, select(accepted, b, a))
        store(states[rung + 1], v, select(accepted, a, b))
    for k in range(0, 2 * LANES, LANES):
        x, y = load(measured, at + k), load(measured, beside + k)
        store(measured, at + k, select(accepted, y, x))
        store(measured, beside + k, select(accepted, x, y))
    return float(1 - lane_sum(chance) / LANES)


@kernel
def _move(
    scores: LaneScores,
    sites: Sites | None,
    blocks: Blocks | None,
    clusters: Clusters | None,
    heats: Reals32,
    before: int,
    sweeps: int,
    phase: int,
    period: int,
    states: Bytes,
    random: Unsigned32,
    rejected: Reals,
    work: Reals32,
    live: Reals32,
    marginals: Reals,
    measured: Reals,
    record: Reals,
    trail: Bytes,
) -> None:
    rungs, lanes = len(states), load(live, 0)
    for sweep in range(sweeps):
        heat = heats[min(sweep, len(heats) - 1)]
        for rung in range(rungs):
            beta, floor, sums = heat[rung, 0], heat[rung, 1], marginals[: 0 if rung else len(marginals)]
            if clusters is not None:
                sweep_clusters(scores, clusters, states[rung], beta, random)
            if sites is not None:
                sweep_sites(scores, sites, states[rung], beta, floor, random, work, lanes, sums)
            if blocks is not None:
                sweep_blocks(scores, blocks, before + sweep, states[rung], beta, floor, random, work, lanes, sums)
            if period and (phase + sweep) % period == 0:
                measure(scores, states[rung], measured, rung * 2 * LANES)
        for rung in range((before + sweep) & 1, rungs - 1, 2):
            rejected[rung] += _exchange(states, heat, rung, measured, random)
        for at in range(0, 2 * LANES, LANES):
            store(record, sweep * 2 * LANES + at, load(measured, at))
        for v in range(0, states.shape[1] if len(trail) else 0, LANES):
            store(trail[sweep], v, load(states[0], v))
