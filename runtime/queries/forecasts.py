"""Forecasts: the missing entries of `real` and `int` variables, from their `~` and the states of their parents.

An expression that is linear in them has an exact mean, with each replaced by its conditional mean. Any other is
averaged over draws.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Integers, Reals
from fgc.base.errors import DataError, LimitError, ModelError, ModelWarning, amount, caller_level
from fgc.compiler import ir
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.families import entries_read, names_read
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.grounding.instances import Assigned
from fgc.compiler.ir import Node
from fgc.compiler.ir.families import FAMILIES
from fgc.compiler.ir.program import Conditional, Factor
from fgc.compiler.problem import Problem
from fgc.runtime.core.engine import Result
from fgc.runtime.core.options import Options
from fgc.runtime.queries import inference

_DRAWS, _FEWEST_DRAWS, _CELLS = 40_000, 100, 2**22  # for a mean; fewer, if they would hold more cells
_DRAWN_BYTES = 64  # for each cell of a draw, with the arguments of its distribution


class _NotLinear(Exception):
    pass


class Gaps:
    """The missing numbers of one example. Entries are numbered as in `Families`."""

    def __init__(self, ground: Ground, weights: Weights) -> None:
        self._ground, self._weights, families = ground, weights, ground.families()
        self._families, self._names = families, ground.compiled.program.densities
        self._missing = np.zeros(families.count, bool)
        for name in (field.name for field in families.fields if field.role == "observed"):
            self._missing[families.start[name][0] + np.flatnonzero(np.isnan(ground.batch.columns[name].values))] = True
        self._pairs = [pair for pair in families.factors if pair[1].child.role == "observed"]
        reading = [(f, in_turn(conditional)) for f, conditional in self._pairs]
        arcs = families.arcs(reading) if self._missing.any() else np.zeros((2, 0), np.int64)
        self._parent, self._child = arcs[:, self._missing[arcs].all(axis=0)]  # from one gap to another

    def averaged(self, quantity: Factor) -> Factor | None:
        """A quantity with the same mean, and no missing entry. None if that takes draws."""
        gaps = self._read_by(quantity)
        if not len(gaps):
            return quantity
        try:
            return None if np.isin(gaps, self._child).any() else replace(quantity, body=self._mean(quantity.body))
        except _NotLinear:
            return None

    def simulated(self, quantity: Factor, problem: Problem, options: Options) -> Result:
        """A quantity's mean over draws. `problem` holds the evidence."""
        count = min(max(_CELLS // self._families.count, _FEWEST_DRAWS), _DRAWS)
        found = inference.sample(problem, count, options)
        evaluator = self._drawn(found.states, options)
        frame = Frame(count, {"example": 0, "draw": np.arange(count)})
        values = frame.full(evaluator.value(quantity.body, frame))
        ess = min(found.report.ess or count, count)
        report = replace(found.report, method=f"{found.report.method} draws", exact=False, ess=ess)
        return Result(report, values.mean(keepdims=True), stderr=float(values.std(ddof=1)) / math.sqrt(ess))

    def sample(self, states: AnyIntegers, options: Options) -> dict[str, Array]:
        """[draws, ...] for each variable that has a `~`, given draws of the discrete ones."""
        batch, draws = self._ground.batch, {}
        for name, values in self._drawn(states, options).numbers.items():
            field = self._ground.compiled.program.schema.fields[name]
            values = values.reshape(
                len(values), *(axis.extent(batch.sizes_of(0), batch.domains) for axis in field.axes)
            )
            if gaps := np.isnan(values).any():
                message = f"some draws of `{name}` are NaN: a gap and its parents need built-in distributions and data"
                warnings.warn(message, ModelWarning, caller_level())
            draws[name] = values.astype(np.int64) if field.type == "int" and not gaps else values
        return draws

    def _read_by(self, quantity: Factor) -> Integers:
        """The missing entries that it reads. One that cannot be drawn is an error."""
        evaluator, start = Evaluator(self._ground.inputs, quantity.span), self._families.start
        read = entries_read(evaluator, quantity.body, evaluator.examples())
        entries = np.concatenate([np.zeros(0, np.int64), *(start[n][0] + cell for n, _, cell in read if n in start)])
        gaps: Integers = entries[self._missing[entries]]
        for entry in np.setdiff1d(gaps, np.concatenate([gaps[:0], *(w[2] for w in self._waves())]))[:1].tolist():
            hint = "a forecast needs a `~` with a built-in distribution, and so does each missing parent"
            raise DataError(f"`{self._families.name(entry)}` is missing, and has no forecast", quantity.span, hint)
        return gaps

    def _waves(self) -> list[tuple[Conditional, Frame, Integers]]:
        """The instances that can be drawn, with their children, in groups that come after all their parents."""
        waiting, unknown, waves = [], self._missing.copy(), list[tuple[Conditional, Frame, Integers]]()
        for factor, conditional in (pair for pair in self._pairs if _is_built_in(pair[1])):
            _, frame, children = self._families.instances(factor, conditional)
            rows, name = np.flatnonzero(unknown[children]), conditional.child.name
            if marks := self._ground.batch.gaps.get(name):
                rows = rows[~marks.values[children[rows] - self._families.start[name][0]]]
            waiting.append((conditional, frame.take(rows), children[rows]))
        while True:
            ready, done = unknown.copy(), len(waves)
            ready[self._child[unknown[self._parent]]] = False
            for conditional, frame, children in waiting:
                if len(rows := np.flatnonzero(ready[children])):
                    waves.append((conditional, frame.take(rows), children[rows]))
                    unknown[children[rows]] = False
            if len(waves) == done:
                return waves

    def _drawn(self, states: AnyIntegers, options: Options) -> _Drawn:
        count, columns = len(states), self._ground.batch.columns
        cells = sum(len(columns[name].values) for name in self._names)
        if (needed := count * (8 * cells + _DRAWN_BYTES * int(self._missing.sum()))) > options.memory:
            raise LimitError(f"{count:,} draws need {amount(needed)}", hint="raise the `memory` option")
        numbers = {name: np.tile(columns[name].values, (count, 1)) for name in self._names}
        states = states + np.maximum(self._ground.layout.observed()[0], 0)
        evaluator, random = (
            _Drawn(self._ground, self._weights, states, numbers),
            np.random.default_rng([options.seed, 1]),
        )
        for conditional, frame, children in self._waves():
            name, rows = conditional.child.name, frame.repeat(count, count * frame.count)
            rows.columns["draw"] = draw = np.tile(np.arange(count), frame.count)
            values = drawn(conditional, evaluator, rows, random)
            numbers[name][draw, children.repeat(count) - self._families.start[name][0]] = values
        return evaluator

    def _mean(self, node: Node) -> Node:
        """The expression as a real, with each missing entry replaced by its mean given its parents."""

        def reads(*parts: Node) -> bool:
            return not names_read(self._ground.compiled.program.schema, *parts).isdisjoint(self._names)

        match node:
            case _ if not reads(node):
                return ir.real(node)
            case Node("load", (Node("data") as array, address)) if address.is_static and not reads(address):
                return ir.choose(ir.apply("==", node, node), node, self._conditional_mean(array.detail, address))
            case Node("check", (condition, value)):
                return self._mean(value) if reads(condition) else node.having(condition, self._mean(value))
            case Node("int" | "real", (value,)) if value.type != ir.BOOL:
                return self._mean(value)
            case Node("+" | "-" | "neg"):
                return ir.apply(node.op, *map(self._mean, node.args))
            case Node("*" | "/", (a, b)) if not reads(b) or (node.op == "*" and not reads(a)):
                return ir.apply(node.op, self._mean(a), self._mean(b))
            case Node("if", (test, a, b)) if not reads(test):
                return ir.choose(test, self._mean(a), self._mean(b))
            case Node("sum", (*steps, body)) if not reads(*steps):
                return ir.reduce("sum", tuple(steps), self._mean(body))
        raise _NotLinear

    def _conditional_mean(self, name: str, address: Node) -> Node:
        """A sum over the instances of every `~` of that variable, of which one has the entry for its child."""
        cell, terms = ir.apply("-", address, Node("start", ir.INT, (), name)), [ir.const(0.0)]
        for factor, conditional in (p for p in self._pairs if p[1].child.name == name and _is_built_in(p[1])):
            mean = ir.const(0.0)
            for branch in conditional.branches:
                own = FAMILIES[branch.family].mean(*branch.arguments)
                fault = ir.Fault(f"with these arguments, `{branch.family}` has no mean", factor.span, "use `sample`")
                mean = ir.choose(branch.condition, ir.check(ir.apply("==", own, own), own, fault), mean)
            steps = (*conditional.steps, ir.apply("==", conditional.cell, cell))
            terms.append(ir.reduce("sum", steps, ir.with_constant_weights(mean)))
        return reduce(partial(ir.apply, "+"), terms)


def in_turn(conditional: Conditional) -> Conditional:
    """The conditional, with the earlier entries of its row among each entry's parents."""
    given = (ir.choose(b.condition, each, ir.const(0.0)) for b in conditional.branches for each in b.arguments)
    return replace(conditional, arguments=tuple(given)) if conditional.row else conditional


def _is_built_in(conditional: Conditional) -> bool:
    return all(branch.family in FAMILIES for branch in conditional.branches)


def drawn(conditional: Conditional, evaluator: Evaluator, frame: Frame, random: np.random.Generator) -> Reals:
    """[rows]: a draw of a `real` or `int` child for each instance. Of a censored one, it is the true value."""
    values = np.full(frame.count, np.nan)
    for branch in conditional.branches:
        rows, family = evaluator.through(frame.marked(), [branch.condition]), FAMILIES[branch.family]
        if not rows.count:
            continue
        try:
            found = family.draw(random, *(rows.full(evaluator.value(each, rows)) for each in branch.arguments))
        except ValueError:
            where = f"where `{conditional.child.name}` is to be drawn"
            raise ModelError(f"an argument of `{branch.family}` is out of its range, {where}") from None
        values[rows.columns["origin"]] = found
    return values


class _Drawn(Assigned):
    """Evaluates expressions at draws, over frames with a column "draw".

    `states` and each of `numbers` are [draws, entries].
    """

    def __init__(self, ground: Ground, weights: Weights, states: AnyIntegers, numbers: Mapping[str, Reals]) -> None:
        super().__init__(ground, weights, states)
        self.numbers = numbers

    def _state(self, variables: Any, frame: Frame) -> Any:
        return self._states[frame.columns["draw"], variables]

    def _special(self, node: Node, frame: Frame) -> Any:
        if node.op == "load" and node.args[0].op == "data" and node.args[0].detail in self.numbers:
            return self.numbers[node.args[0].detail][frame.columns["draw"], self.value(node.args[1], frame)]
        if node.op in ir.REDUCTIONS and node.op not in ("clashes", *ir.TREES):
            return self._reduced(node, frame)  # rows that differ only in their draw are not alike
        return super()._special(node, frame)
