"""The choice among samplers by short pilot runs. The one that did best has the rest of the time.

A sampler's own diagnostics cannot see a mode that none of its runs found. Markov chains and importance samplers fail
in different ways, so where both were tried their marginals are compared: two that converged far apart are in doubt.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fgc.base.arrays import Integers32, Reals, offsets, runs
from fgc.base.errors import LimitError
from fgc.compiler.graph import Graph
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Engine, Result, Want
from fgc.runtime.core.report import Report
from fgc.runtime.mcmc.diagnostics import AMPLE
from fgc.runtime.mcmc.kernels import seconds_per_sweep
from fgc.runtime.queries.portfolios import missed_modes
from fgc.runtime.variational.modes import starting_states

_PILOT_SHARE = 0.1  # of the time; and as much, at most, to find the modes in which some chains start
_CHECK_SHARE = 0.2  # that a sampler is sized for, when it only checks on one that has converged
_QUARREL = 0.1  # in mean Hellinger distance
_MISSED = 0.02  # the same, past which a sampler is taken to have missed a mode that was weighed
_FASTER = 2
_SEARCH_SECONDS = 0.05  # for the modes, however few the given `sweeps`


class Race(Engine):
    def __init__(self, engines: Sequence[Algorithm], best_state: missed_modes.MapSearch) -> None:
        self._best_state = best_state
        self._engines = engines

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        searched, starts = (
            missed_modes.search(self._engines[0].at(theta), budget, self._best_state),
            self._starts(theta, budget),
        )
        starts = None if starts is None else np.vstack([searched.states, starts])
        found = self._run(theta, replace(want, start=starts), budget)
        return replace(found, report=searched.judged(found.report))

    def _run(self, theta: Reals, want: Want, budget: Budget) -> Result:
        if len(self._engines) == 1:
            return self._engines[0].solve(theta, want, budget)
        pilots, graph = self._pilots(theta, want, budget), self._engines[0].problem.graph
        for weighed in [pilot for pilot in pilots.values() if pilot.report.modes and pilot.report.converged]:
            pilots = {e: p for e, p in pilots.items() if len(p.mu) and _hellinger(p.mu, weighed.mu, graph) < _MISSED}
        best = max(pilots, key=lambda engine: _merit(engine, pilots[engine]))
        found = best.solve(theta, want, budget)
        reason = "" if best is self._engines[0] else f"; but {best.method.name} did better in pilot runs"
        report = replace(found.report, reason=reason)
        for other in pilots.values():
            trusted = other.report.converged or (other.report.modes and not report.chains)
            comparable = other.report.method != report.method and trusted and len(found.mu)
            if comparable and (distance := _hellinger(found.mu, other.mu, graph)) > _QUARREL:
                apart = f"{distance:.2f} from those of {other.report.method}"
                report = report.doubting(f"its marginals are {apart}, in Hellinger distance")
        return replace(found, report=report)

    def _starts(self, theta: Reals, budget: Budget) -> Integers32 | None:
        """Chains that all begin at random may all miss a mode, and agree."""
        options, chains = budget.options, [engine for engine in self._engines if "sweeps" in engine.method.options]
        if not chains:
            return None
        problem, seconds = chains[0].at(theta), _PILOT_SHARE * budget.left
        if options.sweeps:
            sweeping = options.sweeps * seconds_per_sweep(problem, options.memory, options.chains)
            seconds = max(_PILOT_SHARE * sweeping, _SEARCH_SECONDS)
        with budget.at_most(seconds):
            return starting_states(chains[0].method, problem, budget)

    def _pilots(self, theta: Reals, want: Want, budget: Budget) -> dict[Algorithm, Result]:
        seconds, pilots = _PILOT_SHARE * budget.left, dict[Algorithm, Result]()
        for engine in self._engines:
            converged = [pilot.report for pilot in pilots.values() if pilot.report.converged]
            if not all(_may_add(engine.method.name, report) for report in converged):
                continue
            try:
                with budget.share(_CHECK_SHARE if converged and engine.method.name == "importance" else 1):
                    pilots[engine] = engine.solve(theta, replace(want, pilot=min(seconds, budget.left / 4)), budget)
            except LimitError:
                if not pilots and engine is self._engines[-1]:
                    raise
                continue
            if engine.method.name == "swendsenwang" and _outruns(pilots[engine].report, pilots.values()):
                break
        return pilots


def _outruns(clusters: Report, pilots: Iterable[Result]) -> bool:
    """Whether cluster moves mix where other chains do not, and only need all the time that is left."""
    others = [pilot.report for pilot in pilots if pilot.report is not clusters]
    return not clusters.converged and all(_FASTER * (own.ess or 0) < (clusters.ess or 0) for own in others)


def _may_add(method: str, converged: Report) -> bool:
    """Whether the method is worth a pilot after another's has converged.

    Importance sampling checks on chains, and cluster moves may outrun slow ones. Importance sampling has no way to see
    a mode that it misses.
    """
    if not converged.chains:
        return method == "modes"
    return method == "importance" or (method == "swendsenwang" and (converged.ess or 0) < AMPLE)


def _merit(engine: Algorithm, pilot: Result) -> tuple[bool, bool, bool, float]:
    """Where all have collapsed, chains that can cross barriers have most hope, and any chains beat one population."""
    report, crossing = pilot.report, {"swendsenwang": 2, "tempering": 1}.get(engine.method.name, 0)
    hope = crossing + bool(report.chains) if pilot.collapsed else (report.ess or 0) / max(pilot.seconds, 1e-9)
    return len(pilot.mu) > 0, report.converged, not pilot.collapsed, hope


def _hellinger(p: Reals, q: Reals, graph: Graph) -> float:
    """The mean over the variables that have a choice, between beliefs that are laid out as theta."""
    own = runs(graph.first, graph.card)
    distances = np.sqrt(np.add.reduceat((np.sqrt(p[own]) - np.sqrt(q[own])) ** 2, offsets(graph.card)[:-1]) / 2)
    return float(distances.sum() / max(np.count_nonzero(graph.card > 1), 1))
