"""Joint tables, as a statistic that any engine can average."""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, Reals
from fgc.base.errors import LimitError, amount
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.core import factor_tables

_READS = 2**22  # of states, in one step over many draws
_ENTRY_BYTES = 64  # with the copies that an engine makes
_READ_SECONDS = 8e-9


class Joints:
    """The joint tables of several scopes, one after another, each with its last variable changing fastest."""

    def __init__(self, graph: Graph, start: Integers, var: AnyIntegers, memory: int) -> None:
        (self._views, self.start), self.has_counters = factor_tables.blank(graph, start, var), False
        if (needed := _ENTRY_BYTES * int(self.start[-1])) > memory:
            hint = "ask for fewer variables, or raise the `memory` option"
            raise LimitError(f"tables of {self.start[-1]:,} entries need {amount(needed)}", hint=hint)
        self.variables = var
        self.strides, self.seconds = self._views.stride, _READ_SECONDS * (len(var) + 2)

    def pose(self, plain: Problem) -> Problem:
        views, theta = self._views, np.concatenate([plain.theta, np.zeros(self.start[-1])])
        return Problem(plain.graph.extended(views.start, views.var, views.stride, views.base + len(plain.theta)), theta)

    def read(self, mu: Reals) -> Reals:
        return mu[len(mu) - self.start[-1] :]

    def mean(self, states: AnyIntegers) -> Reals:
        total = np.zeros(self.start[-1])
        for some in np.array_split(states, 1 + len(states) * len(self._views.var) // _READS):
            total += np.bincount(self._views.addresses(some).ravel("K"), minlength=len(total))
        return total / len(states)
