"""Belief propagation and mean field on a GPU: their state between runs, and what is read from it, in float64.

As on the CPU, a large graph iterates in float32 where its tables and the tolerance allow it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import cuda

from fgc.base.arrays import AnyIntegers, Integers32, Reals
from fgc.base.team import Team
from fgc.runtime.core.factors import by_example, constrained, most_likely
from fgc.runtime.cuda import device, graphs, messages
from fgc.runtime.cuda.device import DeviceArray, converted, download, empty, upload, zeros
from fgc.runtime.cuda.graphs import OwnScores, Scopes, accumulate, logarithm, own_score
from fgc.runtime.cuda.kernels import Each
from fgc.runtime.cuda.messages import Messages, Rule, Wiring, row, rows
from fgc.runtime.cuda.slices import WARP, locate
from fgc.runtime.cuda.wiring import WiredGraph
from fgc.runtime.variational.factor_messages import FLOOR
from fgc.runtime.variational.schedule import Progress, iterate
from fgc.runtime.variational.starts import Start

DAMPING = 0.5
_LARGE = 2**17  # entries of the cavities, below which float32 gains little
_SINGLE_TOL, _SINGLE_REACH = 1e-5, 32.0  # for float32: the least tolerance, and the largest sum of a variable's tables
_LOWEST = -1e30  # an own score that is finite stays so in float32
_LAUNCH_TERMS = 3e10  # of all messages in one launch, between looks at the clock


class _Iteration:
    """Each `run` continues from the last one's messages, whatever its theta; the other methods read its result."""

    def __init__(self, wired: WiredGraph, rule: Rule, damping: float) -> None:
        self.graph, self.damping, self._wired, self._rule = wired.graph, damping, wired, rule
        self._total, self._cavity = zeros(wired.cells.size), zeros(wired.entries)
        self._peaks, self._levels = empty(self.graph.variables), empty(self.graph.variables)
        self._own = self._field = empty(0)

    def marginals(self) -> Reals:
        """Zeros for a variable whose every state is ruled out."""
        return self._wired.cells.gather(self._probabilities())

    def log_z(self) -> Reals:
        """[examples]: Bethe's estimate, which is the sum of the levels and of each log Z[f]; or mean field's bound."""
        state, graph = self._settled(), self._wired.joint.graph
        if self._rule == "mean":
            _free_energy(graph.variables, self._wired.wiring, state, self._levels)
        return by_example(graph, download(self._peaks) + download(self._levels), download(self._factor_terms(state)))

    def add_mu(self, mu: Any, weights: Reals) -> None:
        wired, state, each = self._wired, self._settled(), upload(weights, np.float64)
        counts, terms = wired.joint.new_counts(), self._factor_terms(state)
        _count(terms.size, wired.scopes, wired.wiring.at, state, self._rule == "mean", terms, each, counts)
        with device.updating(mu) as total:
            wired.joint.add_counts(counts, total)
            graphs.add_marginals(
                self.graph.variables, wired.own, wired.wiring.cells, self._probabilities(), each, total
            )

    def decode(self) -> Integers32:
        """Each variable's best state by itself. Where beliefs tie, the states may not fit together."""
        return most_likely(self.graph.card, self.marginals())

    def _iterate(self, theta: Any, forbidding: Reals, iterations: int, tol: float, team: Team) -> Progress:
        wired, self._theta = self._wired, device.resident(theta)
        self._tables, largest = wired.joint.read(self._theta)
        reach = float(download(largest)[0]) * wired.weight
        self._floor = FLOOR * (1 + reach)
        single = wired.entries > _LARGE and reach < _SINGLE_REACH and not 0 < tol < _SINGLE_TOL
        single = single and not (len(forbidding) and constrained(self.graph, forbidding))
        state, most = self._state(np.float32 if single else np.float64), int(_LAUNCH_TERMS / (1e7 + wired.terms)) + 1
        self._read: Messages | None = None

        def changes() -> Iterator[float]:
            for done in range(0, iterations, most):
                yield from download(self._launch(state, self.damping, min(most, iterations - done), tol)).tolist()

        return iterate(changes().__next__, iterations, tol, team)

    def _state(self, real: type) -> Messages:
        """The messages in that type, with the totals and cavities that they give under the present theta."""
        wired, self._total, self._cavity = self._wired, converted(self._total, real), converted(self._cavity, real)
        if (self._own.size, self._own.dtype) != (wired.cells.size, real):
            self._own, self._field = empty(wired.cells.size, real), empty(wired.cells.size, real)
        _shift_own(self.graph.variables, wired.own, wired.wiring.cells, self._theta, self._own, self._peaks)
        scores = (converted(self._tables, real), converted(wired.scale, real), self._own)
        state = Messages(*scores, self._field, self._total, self._cavity)
        self._launch(state, 1.0, 1, 0.0)
        return state

    def _settled(self) -> Messages:
        self._read = self._read or self._state(np.float64)
        return self._read

    def _launch(self, state: Messages, damping: float, iterations: int, tol: float) -> DeviceArray:
        wired, real, changes = self._wired, state.total.dtype.type, zeros(iterations)
        numbers = (real(damping), real(self._floor), float(tol), changes)
        kernel = messages.iterator(self._rule, wired.width, real)
        kernel(wired.colouring.largest, wired.scopes, wired.wiring, state, self._levels, *numbers)
        return changes

    def _probabilities(self) -> DeviceArray:
        state = self._settled()
        _exponentiate(state.total.size, state.total, state.field)
        return state.field

    def _factor_terms(self, state: Messages) -> DeviceArray:
        wired, terms = self._wired, empty(self._wired.joint.graph.factors)
        _factor_term(terms.size, wired.scopes, wired.wiring.at, state, self._rule == "mean", terms)
        return terms


class GPUBeliefPropagation(_Iteration):
    """A message keeps the share `damping` of its old logarithm. With `maximum`, sums become maxima, for `decode`."""

    def __init__(self, wired: WiredGraph, maximum: bool = False, damping: float = DAMPING) -> None:
        super().__init__(wired, "max" if maximum else "sum", damping)
        self._zeros = np.zeros(0, np.int64)

    def run(self, theta: Any, iterations: int, tol: float, team: Team) -> Progress:
        forbidding = device.if_forbidding(theta)
        before, self._zeros = self._zeros, np.flatnonzero(forbidding == -np.inf)
        if len(before) and not np.array_equal(before, self._zeros):  # what those ruled out may be allowed now
            self._total, self._cavity = zeros(self._total.size), zeros(self._cavity.size)
        return self._iterate(theta, forbidding, iterations, tol, team)


class GPUMeanField(_Iteration):
    """Coordinate ascent."""

    def __init__(self, wired: WiredGraph, memory: float = math.inf) -> None:
        super().__init__(wired, "mean", 0.0)
        self._start = Start(wired.graph, wired.graph, memory)

    def run(self, theta: Any, iterations: int, tol: float, team: Team, states: AnyIntegers | None = None) -> Progress:
        forbidding, q = device.if_forbidding(theta), np.empty(self.graph.card.sum())
        if self._start.prepare(q, forbidding, team, states):
            with np.errstate(divide="ignore"):
                self._total = self._wired.cells.spread(np.log(q, out=q), -np.inf)
        return self._iterate(theta, forbidding, iterations, tol, team)


@Each
def _shift_own(v: int, scores: OwnScores, cells: DeviceArray, theta: DeviceArray, own: DeviceArray, peaks: Any) -> None:
    (cell, padded), peak = locate(cells, v), -math.inf
    for k in range(scores.card[v]):
        peak = max(peak, own_score(scores, theta, v, k))
    for k in range(padded):
        score = own_score(scores, theta, v, k) if k < scores.card[v] else -math.inf
        own[cell + WARP * k] = max(score - peak, _LOWEST) if score > -math.inf else score
    peaks[v] = peak


@Each
def _exponentiate(cell: int, logs: DeviceArray, out: DeviceArray) -> None:
    out[cell] = math.exp(logs[cell])


@Each
def _free_energy(v: int, wiring: Wiring, state: Messages, out: DeviceArray) -> None:
    """A variable's mean own score, and its entropy."""
    cell, out[v] = locate(wiring.cells, v)[0], 0.0
    for at in range(cell, cell + WARP * wiring.card[v], WARP):
        q = math.exp(state.total[at])
        out[v] += q * (state.own[at] - state.total[at]) if q > 0 else 0.0


@Each
def _factor_term(f: int, scopes: Scopes, at: DeviceArray, state: Messages, mean: bool, out: DeviceArray) -> None:
    """log Z[f], which normalises a factor's belief; or its mean score."""
    peak, total = -math.inf, 0.0
    for number in range(rows(scopes, f, (-1, -1))):
        entry, logs = row(scopes, f, (-1, -1), number, state.cavity, at, 0.0)
        score = scopes.scale[f] * state.tables[entry]
        if not mean:
            peak, total = accumulate(peak, total, score + logs)
        elif logs > -math.inf:
            total += math.exp(logs) * score if score > -math.inf else score
    out[f] = total if mean else logarithm(peak, total)


@Each
def _count(
    f: int,
    scopes: Scopes,
    at: DeviceArray,
    state: Messages,
    mean: bool,
    log_z: DeviceArray,
    weights: DeviceArray,
    counts: DeviceArray,
) -> None:
    """Adds a factor's belief to `counts`."""
    weight = scopes.scale[f] * weights[scopes.example[f]]
    for number in range(rows(scopes, f, (-1, -1)) if mean or log_z[f] > -math.inf else 0):
        entry, logs = row(scopes, f, (-1, -1), number, state.cavity, at, 0.0)
        logs += 0.0 if mean else scopes.scale[f] * state.tables[entry] - log_z[f]
        cuda.atomic.add(counts, (f % len(counts), entry), weight * math.exp(logs))
