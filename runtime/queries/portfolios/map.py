"""Approximate MAP. Methods take turns until one's state meets a bound, and the best state is kept."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from fgc.base.arrays import Array
from fgc.base.errors import LimitError
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Engine, Result, Want, reaches
from fgc.runtime.core.refusals import impossible, none_found
from fgc.runtime.core.scoring import scores


class Relay(Engine):
    """Each method starts from the best state so far."""

    def __init__(self, engines: Sequence[Algorithm]) -> None:
        self._engines = engines

    def solve(self, theta: Array, want: Want, budget: Budget) -> Result:
        best: Result | None = None
        upper, first, last = math.inf, self._engines[0], self._engines[-1]
        for number, engine in enumerate(self._engines):
            try:
                with budget.share(1 / (len(self._engines) - number)):
                    found = engine.solve(theta, replace(want, start=best.states if best else want.start), budget)
            except LimitError:
                if best is None and engine is last:
                    raise
                continue
            upper = min(upper, found.upper)
            if len(found.states) or not engine.problem.graph.variables:
                found = replace(found, values=scores(engine.at(theta), found.states))
                if not reaches(best.value if best else -math.inf, found.value):
                    best = found
            if upper == -math.inf:
                raise impossible()
            if best and (reaches(best.value, upper) or budget.team.late()):
                break
        if best is None:
            raise none_found(last.method.name)
        proved, method = reaches(best.value, upper), best.report.method
        gap = 0.0 if proved else upper - best.value if upper < math.inf else None
        reason = "" if method == first.method.name else f"; but {method} found a better state"
        report = replace(best.report, exact=proved, proved=proved, gap=gap, reason=reason)
        return replace(best, report=report.doubting(None) if proved else report, upper=upper)
