"""Beam search guided by mini-buckets. The beam widens until its state is proved best."""

from __future__ import annotations

import math

import numpy as np

from fgc.base.arrays import Reals
from fgc.base.errors import LimitError
from fgc.compiler.plan import Cost
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Result, Want, reaches
from fgc.runtime.core.refusals import possible
from fgc.runtime.exact.tabular_forms import tabular_form
from fgc.runtime.importance.proposal import MiniBucketProposal
from fgc.runtime.variational import minibuckets

_TIGHTENING_SHARE = 0.4  # of the budget; the beams have the rest
_FIRST_WIDTH, _WIDENING = 16, 8


class BeamSearch(Algorithm):
    def cost(self, budget: Budget) -> Cost:
        try:
            return Cost(minibuckets.least_seconds(tabular_form(self.problem, budget).graph))
        except LimitError:
            return Cost(math.inf)

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        team, plain = budget.team, tabular_form(self.problem, budget).problem(theta)
        with budget.share(_TIGHTENING_SHARE):
            buckets, report = minibuckets.tightened(plain, budget, maximum=True)
        possible(buckets.log_z())
        guide, width = MiniBucketProposal(buckets), _FIRST_WIDTH
        states, value, upper = np.zeros(0, np.int32), -math.inf, guide.bound
        while True:
            (beam,) = team.map(lambda width: guide.search(width, team), [width])
            budget.spend(beam.seconds)
            upper = min(upper, beam.upper)
            if beam.value > value:
                states, value = beam.states[0, : self.problem.graph.variables], beam.value
            wider = min(_WIDENING * width, guide.particles(budget.left, budget.options.memory / 2))
            if reaches(value, upper) or wider < 2 * width or team.late():
                return Result(report, np.array([value]), states=states, upper=upper, finds=states[None][: len(states)])
            width = wider
