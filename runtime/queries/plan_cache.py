"""The grounds and exact plans of a small model whose sizes give its graph, such as a Bayesian network.

On a small graph, grounding and planning cost many times what inference does. So the plan is made for the graph without
evidence, and evidence is -inf in theta. Whether that is done depends on the graph and the options alone, never on what
was asked before. Two threads may both make what is missing; nothing is changed once it is made.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals
from fgc.base.jit import kernel
from fgc.base.records import changed
from fgc.base.team import Team
from fgc.compiler.batch import Batch
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.calls import prepared
from fgc.compiler.grounding.ground import Ground, clamped
from fgc.compiler.grounding.layout import Run
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget, most_instances
from fgc.runtime.core.engine import Result, Want
from fgc.runtime.core.options import Options
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.queries import inference, planner

_SHAPES, _PLANS = 256, 16  # sets of sizes that a model keeps, and plans for each
_SMALL = 2**17  # entries of theta, slots of factors and instances, together
_CHEAP = 2e-3  # seconds of exact inference: about what it costs to condition a graph and plan again


class Shape:
    """The ground of one example, with what holds for every other that has its graph."""

    def __init__(self, ground: Ground, parameters: Parameters) -> None:
        self.ground, self.weights = ground, prepared(parameters.arrays(ground.compiled.program, ground.shapes))
        self.small = ground.size + len(ground.graph.var) + sum(len(tables.at) for tables in ground.tables) <= _SMALL
        _ = ground.layout.runs  # once, for its copies too
        self._plans: list[dict[tuple[Any, ...], planner.Planned | None]] = [{}]  # one, which its copies share
        self._free: Problem | None = None

    def refilled(self) -> Shape:
        """A copy for other data, which shares all but theta."""
        return changed(self, _free=None)

    def free(self, ground: Ground, threads: int | None) -> Problem:
        """The problem without evidence, which is filled once."""
        self._free = self._free or ground.problem(self.weights, Team(threads))
        return self._free

    def answer(
        self,
        query: str,
        free: Problem,
        states: Integers,
        ruled_out: Integers,
        options: Options,
        targets: Collection[Run] = (),
    ) -> Result:
        """The marginals, log Z or MAP state given the evidence, as if from the problem that `clamped` makes."""
        here = options.method in ("auto", "exact") and options.device == "cpu" and options.client is None
        planned = self._planned(query, options.method, options.time, options.memory) if here else None
        if planned is None:
            asked = np.concatenate([np.arange(run.first, run.stop) for run in targets]) if targets else None
            return inference.answer(clamped(free, states, ruled_out), query, options, targets=asked)
        theta = free.theta.copy()
        rule_out(theta, free.graph.first, free.graph.card, states, -np.inf)
        if len(ruled_out):
            theta[ruled_out] = -np.inf
        found = inference.answer(Problem(free.graph, theta, free.circuit), query, options, planned)
        if query == "marginals":  # exactly 1, as a conditioned graph gives it
            found.mu[(free.graph.first + states)[states >= 0]] = 1.0
        return changed(found, states=found.states * (states < 0)) if query == "map" else found

    def _planned(self, *key: Any) -> planner.Planned | None:
        plans = self._plans[0]
        if key not in plans:
            self._plans[0] = plans = {**(plans if len(plans) < _PLANS else {}), key: self._plan(*key)}
        return plans[key]

    def _plan(self, name: str, method: str, time: float, memory: int) -> planner.Planned | None:
        if not self.small or (self.ground.circuit is not None and not self.ground.circuit.is_only_trees):
            return None
        query, options = inference.QUERIES[name], Options(method, time, memory)
        blank, want = Problem(self.ground.graph, np.zeros(self.ground.size), self.ground.circuit), Want(query.goal)
        exact = planner.engine(blank, want, options, "exact")
        if exact.cost(Budget(Options("auto", _CHEAP, memory))).seconds > min(time, _CHEAP):
            return None
        return planner.plan(blank, query, want, Budget(options), exact=exact)


class Shapes:
    """The cached shapes of one model, of which the least recently used are dropped."""

    def __init__(self, compiled: Compiled, parameters: Parameters) -> None:
        self._compiled, self._parameters = compiled, parameters
        self._fields = compiled.program.schema.fields
        self.variables = frozenset(name for name, field in self._fields.items() if field.role == "var")
        # With a time of entry in `ctmc`, the tables depend on which states were observed.
        self._timed = any(p.op == "recorded" for f in compiled.factors if f.body.derives for p in f.body.walk())
        self._slot: Callable[[Hashable], list[Shape]] = lru_cache(_SHAPES)(lambda _: [])

    def of(self, batch: Batch, options: Options | None = None) -> tuple[Shape, Ground]:
        """The shape and the ground of one example, which was read over the model's own domains."""
        # An intervention adds a column and changes the graph; soft evidence has amounts, and changes theta.
        soft = any(column.amounts is not None for name, column in batch.columns.items() if name in self.variables)
        cached = not (soft or self._timed) and batch.columns.keys() <= self._fields.keys()
        cached = cached and self._compiled.only_kernels_read_data
        data = [column.values for name, column in batch.columns.items() if name not in self.variables]
        slot = self._slot(frozenset(batch.sizes_of(0).items())) if cached else []
        if slot:
            return slot[0].refilled() if data else slot[0], slot[0].ground.of_same_sizes(batch)
        keys, most = self._parameters.all_keys(self._compiled.program), most_instances(options) if options else math.inf
        ground = Ground(self._compiled, batch, keys, most=most)
        shape = Shape(ground, self._parameters)
        if shape.small and not slot and sum(map(len, data)) <= _SMALL:
            slot.append(shape)
        return shape, ground


@kernel
def rule_out(table: Reals, first: Integers, card: Integers32, states: Integers, value: float) -> None:
    """Writes `value` at the other states of each variable whose state is not negative. `table` is laid out as theta."""
    for v in range(len(states)):
        for k in range(card[v] if states[v] >= 0 else 0):
            if k != states[v]:
                table[first[v] + k] = value
