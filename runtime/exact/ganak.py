"""Exact log Z of a model of hard constraints, by the model counter Ganak (Sharma, Roy, Soos and Meel).

How long it takes cannot be told beforehand, and it cannot be interrupted. So it runs in a process of its own, for
`time` seconds of the clock. That process ends itself once it is an orphan, so even a killed parent leaves none behind.
"""

from __future__ import annotations

import importlib.util
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from fgc.base.arrays import Reals
from fgc.base.errors import LimitError, OptionError
from fgc.base.extras import optional
from fgc.compiler.plan import Cost
from fgc.runtime.core import factor_tables
from fgc.runtime.core.budget import GRACE, Budget
from fgc.runtime.core.engine import Algorithm, Result, Want
from fgc.runtime.core.report import Report
from fgc.runtime.exact.tabular_forms import tabular_form
from fgc.runtime.search.sat import Formula

_START_SECONDS, _POLL_SECONDS = 0.1, 0.05
_MOST_ENTRIES = 2**24
_COUNTER = """import json, os, sys, threading, time, pyganak
parent, memory, booleans, clauses = json.load(sys.stdin)
def watch():
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
threading.Thread(target=watch, daemon=True).start()
if sys.platform == "linux":
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, (memory, resource.getrlimit(resource.RLIMIT_DATA)[1]))
counter = pyganak.Counter()
counter.new_vars(booleans)
counter.add_clauses(clauses)
print(hex(counter.count()))
"""


class ModelCounting(Algorithm):
    """Model counting, where all allowed states have one score: then Z is their number times the exp of that."""

    def cost(self, budget: Budget) -> Cost:
        applies = importlib.util.find_spec("pyganak") and self._score(self.problem.theta, budget) is not None
        return Cost(_START_SECONDS if applies else math.inf)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        optional("pyganak", "ganak")
        if (score := self._score(theta, budget)) is None:
            raise OptionError("ganak counts the states of a model that has only constraints, one example at a time")
        plain = tabular_form(self.problem, budget).problem(theta)
        count = _counted(Formula(plain.graph, plain.theta), budget)
        return Result(Report("ganak", True), np.array([score + math.log(count) if count else -math.inf]))

    def _score(self, theta: Reals, budget: Budget) -> float | None:
        try:
            plain = tabular_form(self.problem, budget).problem(theta)
        except LimitError:
            return None
        graph = factor_tables.own_factors(plain.graph)
        if graph.examples > 1 or not 0 < factor_tables.sizes(graph).sum() <= _MOST_ENTRIES:
            return None
        start, scores = factor_tables.values(graph, plain.theta)
        highest = np.maximum.reduceat(scores, start[:-1])
        flat = (scores == -np.inf) | (scores == highest.repeat(np.diff(start)))
        return float(highest.sum()) if flat.all() else None


def _counted(formula: Formula, budget: Budget) -> int:
    """The number of the formula's solutions. Raises a LimitError if the counter runs out of time or memory."""
    given = json.dumps([os.getpid(), budget.options.memory, formula.booleans, formula.clauses])
    end, pipe = time.monotonic() + GRACE + budget.left, subprocess.PIPE
    with (
        subprocess.Popen([sys.executable, "-Pc", _COUNTER], stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            talk = pool.submit(process.communicate, given)  # after a timeout, `communicate` would send no more
            while time.monotonic() < end and not budget.team.stop[0]:
                if wait([talk], _POLL_SECONDS).done:
                    if process.returncode:
                        raise LimitError("ganak stopped without a count", hint="raise the `memory` option")
                    return int(talk.result()[0].split()[-1], 16)
        finally:
            process.kill()
    raise LimitError(f"ganak did not finish in {budget.left:.3g} s", hint="raise the `time` option")
