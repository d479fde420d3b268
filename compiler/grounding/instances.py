"""Factors as their author wrote them, instance by instance: what each reads, and what it scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Integers, Reals, distinct
from fgc.base.errors import LimitError, OptionError
from fgc.compiler import ir
from fgc.compiler.circuit import Gate
from fgc.compiler.emit.recipe import Recipe
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.families import entries_read, unless_set
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.grounding.tables import Views, bad_score, lay
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Factor
from fgc.compiler.ir.terms import Term, split
from fgc.compiler.schema import Label
from fgc.compiler.tree_rules import is_tree


class Assigned(Evaluator):
    """An evaluator with a state for every variable, and the weights."""

    def __init__(self, ground: Ground, weights: Weights, states: AnyIntegers) -> None:
        super().__init__(Inputs(ground.batch, ground.keys, weights))
        self._layout, self._weights, self._states = ground.layout, weights, states

    def _state(self, variables: Any, frame: Frame) -> Any:
        return self._states[variables]

    def _special(self, node: Node, frame: Frame) -> Any:
        match node:
            case Node("state", (cell, *_)):
                variables = self._layout.variables(node.detail.name, frame.columns["example"], self.value(cell, frame))
                return self._state(variables, frame)
            case Node("weight", (address,)):
                return self._weights[node.detail].ravel()[self.value(address, frame)]
            case Node("clashes", (*steps, body)):
                terms = self.through(frame.marked(), steps)
                origin = terms.columns["origin"]
                firsts, _ = distinct([origin, terms.full(self.value(body, terms))])
                return np.bincount(np.delete(origin, firsts), minlength=frame.count)
            case Node(op, (*steps, body)) if op in ir.TREES:
                terms, gate = self.through(frame.marked(), steps), int(Gate[op.upper()])
                values = terms.full(self.value(body, terms)).astype(np.float64)
                each = np.split(values, np.searchsorted(terms.columns["origin"], np.arange(1, frame.count)))
                return np.array([not len(own) or is_tree(gate, own) for own in each])
        return super()._special(node, frame)


def _values(ground: Ground, factor: Factor, weights: Weights, states: Integers) -> tuple[Evaluator, Frame, Array]:
    evaluator = Assigned(ground, weights, states)
    guard = unless_set(factor, ground.batch)
    frame = evaluator.through(evaluator.examples(), [*factor.steps, *guard])
    return evaluator, frame, frame.full(evaluator.value(factor.body, frame))


def score(ground: Ground, factor: Factor, weights: Weights, states: Integers) -> float:
    """The sum over the factor's instances."""
    evaluator, frame, values = _values(ground, factor, weights, states)
    if factor.hard:
        return 0.0 if values.all() else -np.inf
    if not (values < np.inf).all():
        raise bad_score(factor, evaluator.place(frame, int((values < np.inf).argmin())))
    return float(values.sum())


def broken(ground: Ground, factor: Factor, weights: Weights, states: Integers) -> str | None:
    """Names the first instance of a factor whose `score` is -inf."""
    evaluator, frame, values = _values(ground, factor, weights, states)
    return evaluator.place(frame, int(values.argmin()))


def reads(ground: Ground, term: Term, steps: tuple[Node, ...]) -> tuple[int, Integers, Integers]:
    """(the number of instances, an instance, a variable that it reads), the last two as columns."""
    evaluator = Evaluator(ground.inputs, term.factor.span)
    instances, layout = evaluator.through(evaluator.examples(), steps).marked(), ground.layout
    pairs = [
        (rows.columns["origin"], layout.variables(name, rows.columns["example"], cell))
        for part in term.parts
        for name, rows, cell in (entries_read(evaluator, part, instances) if part.states else ())
        if name in layout.fields
    ]
    columns = np.concatenate([np.zeros((2, 0), np.int64), *pairs], axis=1)
    return instances.count, columns[0], columns[1]


def own_tables(ground: Ground, factor: Factor) -> tuple[Views, dict[str, Sequence[Label]]]:
    """For one example: the factor's instances with a table each, from `ground.size` on, and their axes' labels.

    There is an axis for each index (or one for all, if the instances are no full grid), then one for each variable in
    the order in which the factor reads them.
    """
    if factor.body.is_global:
        raise OptionError(
            f"`{factor.title}` is a global factor, and has no table", hint="ask for `expect` of what it counts"
        )
    evaluator = Evaluator(ground.inputs, factor.span)
    whole = evaluator.examples()
    frame = evaluator.through(whole, factor.steps)
    indices = [step.detail for step in factor.steps if step.op == "loop"]
    recipe = Recipe(Term(factor, (), ir.real(factor.body)), indices, as_is=True)
    _, views = lay(recipe, evaluator, frame, ground.layout, ground.size, share=False)
    assert views is not None
    sizes, domains, axes = ground.batch.sizes_of(0), ground.batch.domains, dict[str, Sequence[Label]]()
    if all(step.op == "loop" and not step.indices for step in factor.steps):
        for step in factor.steps:
            (_, name, axis), values = step.detail.detail, evaluator.through(whole, [step]).columns[step.detail].tolist()
            axes[name] = [axis.labels_for(sizes, domains)[at] for at in values] if axis else values
    else:
        axes["instance"] = range(frame.count)
    for number, slot in enumerate(recipe.slots, 1):
        axes[f"{slot.detail.name} ({number})"] = slot.detail.type.labels_for(sizes, domains)
    return views, axes


def conditional_tables(
    ground: Ground, factor: Factor, weights: Weights, offset: int, guard: Node = ir.TRUE
) -> tuple[Views, Reals, Integers]:
    """The instances of a `~`, with a table each from `offset` on: (their views, their scores, each child's cell)."""
    assert factor.conditional
    (term,) = split(replace(factor, body=ir.with_constant_weights(factor.body)))
    if term.is_global:
        raise LimitError("this `~` has too many parents for a table", factor.span)
    views, scores, frame = term_tables(
        ground, replace(term, steps=(*factor.steps, guard)), weights, offset, share=False
    )
    return views, scores, frame.full(Evaluator(ground.inputs).value(factor.conditional.cell, frame))


def term_tables(
    ground: Ground, term: Term, weights: Weights, offset: int, *, share: bool = True
) -> tuple[Views, Reals, Frame]:
    """(views, scores, instances) of a local term that has a factor for each instance, with tables from `offset` on."""
    evaluator = Evaluator(Inputs(ground.batch, ground.keys, ground.stage.weights(weights)), term.factor.span)
    frame = evaluator.through(evaluator.examples(), [*term.steps, *unless_set(term.factor, ground.batch)])
    value = ir.with_constant_weights(ir.apply("*", term.coefficient, term.weight) if term.weight else term.coefficient)
    indices = [step.detail for step in term.steps if step.op == "loop"]
    recipe = Recipe(Term(term.factor, (), value, None, term.condition), indices, as_is=True)
    tables, views = lay(recipe, evaluator, frame, ground.layout, offset, share=share)
    assert views is not None
    tables.evaluate(scores := np.zeros(offset + tables.size))
    return views, scores[offset:], frame
