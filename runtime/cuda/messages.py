"""The kernel of belief propagation and mean field, in log space. A thread renews all that one variable is told.

    m[f, v](k)   = reduce over y with y[v] = k of (table[f](y) + sum over u other than v of cavity[f, u](y[u]))
    total[v]     = own[v] + sum over f of m[f, v] - level[v],    where the level makes exp(total[v]) sum to 1
    cavity[f, v] = total[v] - m[f, v]

`reduce` is log-sum-exp or max. For mean field, m is the table's mean under exp(cavity), and a cavity is the total.
Messages are not stored, since they are totals less cavities. A state that is ruled out has -inf in both.
Variables go a colour at a time, and a thread takes `width` states of its own against `width` of a neighbour's.
Each variable is padded to a multiple of `width` with states that are ruled out.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numba import cuda

from fgc.runtime.cuda.device import DeviceArray
from fgc.runtime.cuda.graphs import Scopes
from fgc.runtime.cuda.kernels import Cooperative, function, wait
from fgc.runtime.cuda.slices import WARP, locate

int32: Any = np.int32
Rule = Literal["sum", "max", "mean"]
_NEGLIGIBLE = -750.0  # a log probability: around a loop of hard constraints, such a one may fall without end


class Wiring(NamedTuple):
    colours: DeviceArray  # [colours + 2]: the first variable of each, and of those that have no choice
    card: DeviceArray
    degree: DeviceArray
    cells: DeviceArray  # the slices of a vector over all states
    edges: DeviceArray  # the slices of the variables' edges
    entries: DeviceArray  # the slices of the cavities, a row for each edge
    form: DeviceArray  # [edges]: a row of `forms`
    opposite: DeviceArray  # [edges]: where the cavity of the factor's next slot begins
    forms: DeviceArray  # [forms, 8]: as `message` unpacks them. Pairs that have the same table share two
    at: DeviceArray  # [slots]: where its cavity begins
    barrier: DeviceArray


class Messages(NamedTuple):
    """All are of one floating type."""

    tables: DeviceArray
    scale: DeviceArray  # [edges]
    own: DeviceArray  # [cells]: less each variable's largest
    field: DeviceArray  # [cells]: a total before its level is known
    total: DeviceArray
    cavity: DeviceArray


@function
def row(scopes: Scopes, f: int, free: Any, number: int, cavity: DeviceArray, at: DeviceArray, logs: Any) -> Any:
    """(an entry of f's table, `logs` plus its cavities), where `number` counts over all slots but the two `free`."""
    entry = scopes.base[f]
    for slot in range(scopes.start[f], scopes.start[f + 1]):
        if slot != free[0] and slot != free[1]:
            state, number = number % scopes.card[slot], number // scopes.card[slot]
            entry += state * scopes.stride[slot]
            logs += cavity[at[slot] + WARP * state]
    return entry, logs


@function
def rows(scopes: Scopes, f: int, free: Any) -> int:
    """How many numbers `row` takes."""
    count = 1
    for slot in range(scopes.start[f], scopes.start[f + 1]):
        if slot != free[0] and slot != free[1]:
            count *= scopes.card[slot]
    return count


@function
def _rows(wiring: Wiring, v: int) -> tuple[int, int, int, int]:
    """(a variable's states, its first cell, its first edge, the end of its edges)."""
    edge = locate(wiring.edges, v)[0]
    return wiring.card[v], locate(wiring.cells, v)[0], edge, edge + WARP * wiring.degree[v]


@function
def _link(wiring: Wiring, state: Messages, e: int) -> tuple[int, int, Any, int]:
    """What is read of an edge before its message can be: its form, the opposite cavity, its scale, its own cavity."""
    return wiring.form[e], wiring.opposite[e], state.scale[e], locate(wiring.entries, e)[0]


@functools.cache
def iterator(rule: Rule, width: int, real: Any) -> Cooperative:
    """The kernel for that rule, in that floating type."""
    summed, mean = rule == "sum", rule == "mean"
    zero, one, never, negligible = real(0), real(1), real(-math.inf), real(_NEGLIGIBLE)
    lowest, tiny = real(np.finfo(real).min / 4), np.finfo(real).tiny

    @function
    def message(
        scopes: Scopes, wiring: Wiring, state: Messages, link: Any, low: int, card: int, out: DeviceArray
    ) -> None:
        """Sets `out` to m at `width` states from `low`. Its table is `count` matrices over this slot and the next."""
        form, opposite, scale = wiring.forms[link[0]], link[1], link[2]
        entry, down, across, theirs, count, top, rest = form[0], form[1], form[2], form[3], form[4], lowest, zero
        peak, given, value = cuda.local.array(width, real), cuda.local.array(width, real), cuda.local.array(width, real)
        for k in range(width):
            peak[k], out[k] = lowest, zero
        for number in range(count):
            if count > 1:
                entry, rest = row(scopes, form[5], (form[6], form[7]), number, state.cavity, wiring.at, zero)
            for first in range(0, theirs, width):
                for j in range(width):
                    given[j] = rest + state.cavity[opposite + WARP * first + WARP * j]
                    top = max(top, given[j])
                    if mean:
                        given[j] = max(math.exp(given[j]), tiny) if given[j] > never else zero
                for k in range(width):
                    begin, before = entry + min(low + k, card - 1) * down, peak[k]
                    for j in range(width):
                        score = state.tables[begin + min(first + j, theirs - 1) * across]
                        if mean:
                            out[k] += given[j] * score if given[j] > zero else zero
                        else:
                            value[j] = given[j] + scale * score
                            peak[k] = max(peak[k], value[j])
                    if summed:
                        out[k] *= math.exp(before - peak[k])
                        for j in range(width):
                            out[k] += math.exp(value[j] - peak[k])
        for k in range(width):
            if mean:
                out[k] *= scale
            elif peak[k] > lowest:
                out[k] = peak[k] - top + (math.log(out[k]) if summed else zero)
            else:
                out[k] = never

    @function
    def gather(scopes: Scopes, wiring: Wiring, state: Messages, v: int, damping: Any, floor: Any) -> Any:
        """Sets the fields, and leaves the messages in place of the cavities. Returns the most that one moved.

        A damping of 1 keeps the messages as they are.
        """
        card, cell, edge, end = _rows(wiring, v)
        field, total, moved = (
            cuda.local.array(width, real),
            cuda.local.array(width, real),
            cuda.local.array(width, real),
        )
        old, new, change = cuda.local.array(width, real), cuda.local.array(width, real), zero
        for low in range(0, card, width):
            for k in range(width):
                total[k], moved[k] = state.total[cell + WARP * low + WARP * k], zero
                field[k] = total[k] if mean and damping == one else state.own[cell + WARP * low + WARP * k]
            ahead = _link(wiring, state, edge) if edge < end else (int32(0), int32(0), zero, int32(0))
            for e in range(edge, edge if mean and damping == one else end, WARP):
                link, place, ahead = ahead, ahead[3], _link(wiring, state, min(e + WARP, end - WARP))
                for k in range(0 if mean else width):
                    old[k] = state.cavity[place + WARP * low + WARP * k]
                if damping < one:
                    message(scopes, wiring, state, link, low, card, new)
                for k in range(width):
                    if not mean:
                        old[k] = total[k] - max(old[k], lowest)
                        new[k] = new[k] if damping < one else old[k]
                        if old[k] > never and new[k] > never:
                            step = max(new[k], floor) - old[k]
                            moved[k], new[k] = max(moved[k], abs(step)), old[k] + (one - damping) * step
                        else:
                            new[k] = never
                        state.cavity[place + WARP * low + WARP * k] = new[k]
                    field[k] += new[k]
            for k in range(width):
                state.field[cell + WARP * low + WARP * k] = field[k]
                change = max(change, moved[k] / (one - total[k])) if total[k] > negligible else change
        return change

    @function
    def spread(wiring: Wiring, state: Messages, v: int) -> tuple[Any, Any]:
        """Sets the totals and the cavities. Returns (the level, the most that a total moved)."""
        card, cell, edge, end = _rows(wiring, v)
        total, old, peak, mass, change = (
            cuda.local.array(width, real),
            cuda.local.array(width, real),
            lowest,
            zero,
            zero,
        )
        for low in range(0, card, width):
            before = peak
            for k in range(width):
                total[k] = state.field[cell + WARP * low + WARP * k]
                peak = max(peak, total[k])
            mass *= math.exp(before - peak)
            for k in range(width):
                mass += math.exp(total[k] - peak)
        if mean and mass == zero:  # no state is allowed beside the neighbours' beliefs, so this one waits for theirs
            return never, zero
        rest = real(math.log(mass)) if mass > zero else zero
        for low in range(0, card, width):
            for k in range(width):
                old[k] = state.total[cell + WARP * low + WARP * k]
                total[k] = state.field[cell + WARP * low + WARP * k] - peak - rest
            for k in range(width):
                state.total[cell + WARP * low + WARP * k], higher = total[k], max(old[k], total[k])
                if min(old[k], total[k]) > never:
                    step = abs(total[k] - old[k]) if higher > negligible else total[k] - old[k]
                    change = max(change, step / (one - higher))
                elif higher > never:
                    change = max(change, one)
            for e in range(edge, end, WARP):
                place = locate(wiring.entries, e)[0]
                for k in range(width):
                    old[k] = zero if mean else state.cavity[place + WARP * low + WARP * k]
                for k in range(width):
                    state.cavity[place + WARP * low + WARP * k] = total[k] - max(old[k], lowest)
        return (peak + rest if mass > zero else never), change

    def iterations(
        scopes: Scopes,
        wiring: Wiring,
        state: Messages,
        levels: DeviceArray,
        damping: Any,
        floor: Any,
        tol: float,
        changes: DeviceArray,
    ) -> None:
        """Makes an iteration for each of the `changes`, which are zeros, or until one is below `tol`."""
        for iteration in range(len(changes)):
            for colour in range(len(wiring.colours) - 1):
                change = zero
                for v in range(wiring.colours[colour] + cuda.grid(1), wiring.colours[colour + 1], cuda.gridsize(1)):
                    told = gather(scopes, wiring, state, v, damping, floor)
                    level, believed = spread(wiring, state, v)
                    change = max(change, told, believed)
                    if damping == one:
                        levels[v] = level
                if change > changes[iteration]:
                    cuda.atomic.max(changes, iteration, np.float64(change))
                wait(wiring.barrier)
            if changes[iteration] < tol:
                break

    return Cooperative(iterations, rule, width, real, registers=max(4 * width * real().nbytes, 96))
