"""An exact method whose cost is unknown, tried beside an approximation."""

from __future__ import annotations

import copy
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

from fgc.base.arrays import Reals
from fgc.base.errors import LimitError
from fgc.base.team import Team
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Engine, Result, Want

_HEAD_START = 0.1  # of the time


class Attempt(Engine):
    """The exact method has one core. The approximation has the others, and is cut short once it is not needed."""

    def __init__(self, exact: Algorithm, otherwise: Engine) -> None:
        self._exact, self._otherwise = exact, otherwise

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        apart, team = copy.copy(budget), budget.team
        apart.team = Team(1)
        with ThreadPoolExecutor(1) as pool:
            try:
                exact = pool.submit(self._exact.solve, theta, want, apart)
                wait([exact], _HEAD_START * budget.left)
                budget.team = _Until(exact, team)
                try:
                    found = None if _succeeded(exact) else self._otherwise.solve(theta, want, budget)
                except LimitError:
                    if exact.exception():
                        raise
                with suppress(LimitError):
                    found = exact.result()
                    return replace(found, report=replace(found.report, reason=f"; but {found.report.method} finished"))
                assert found is not None
                return found
            finally:
                budget.team, apart.team.stop[0] = team, 1


def _succeeded(future: Future[Result]) -> bool:
    return future.done() and future.exception() is None


class _Until(Team):
    def __init__(self, future: Future[Result], team: Team) -> None:
        super().__init__(max(team.threads - 1, 1))
        self._future, self._team = future, team

    def late(self) -> bool:
        return _succeeded(self._future) or self._team.late()
