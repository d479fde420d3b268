"""Exact inference on the components that are cheap, beside approximate inference on the others."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fgc.base.arrays import Flags, Reals
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Algorithm, Engine, Result, Want
from fgc.runtime.core.refusals import possible


class ByComponent(Engine):
    """`easy` marks the variables that are solved as `whole` would; `rest` has the others, and gives the report."""

    def __init__(self, easy: Flags, whole: Algorithm, rest: Engine) -> None:
        self._easy, self._rest = easy, rest
        self._exact = type(whole)(whole.method, whole.problem.restricted(easy), whole.want)
        self._hard_examples = len(np.unique(whole.problem.graph.example[~easy]))

    def solve(self, theta: Reals, want: Want, budget: Budget) -> Result:
        easy, seconds = self._easy, self._exact.cost(budget).seconds
        start = None if want.start is None else want.start[~easy]
        known = self._exact.solve(theta, want, budget)
        total = float(possible(known.values).sum())
        budget.spend(seconds)
        with budget.at_most(self._hard_examples * budget.options.time):
            found = self._rest.solve(theta, replace(want, start=start), budget)
        if want.goal == "marginals":
            return replace(found, mu=known.mu + found.mu)
        states = np.empty((*found.states.shape[:-1], len(easy)), np.int32)
        if want.goal != "log_z":
            states[..., easy], states[..., ~easy] = known.states, found.states
        values = found.values + (known.values if len(known.values) == len(found.values) else total)
        return replace(found, values=values, states=states, lower=found.lower + total, upper=found.upper + total)
