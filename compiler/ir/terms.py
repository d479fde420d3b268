"""A factor as a sum of terms, each `coefficient * weight` where a condition holds.

Splitting keeps scopes small (`first[y[0]] + last[y[n-1]]` would close a cycle), turns the linear part of a global
factor into local terms, and leaves each weight where its gradient is just the coefficient. What is not linear in the
weights stays in the coefficient, and is differentiated. A `~` is never split, so that its table sums to 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Factor
from fgc.compiler.ir.unrolling import unrolled

_NOTHING, _UNIT, _FORBIDDEN = ir.const(0.0), ir.const(1.0), ir.const(float("-inf"))


@dataclass(frozen=True, eq=False)
class Term:
    """One instance for each pass through `steps`. A global requirement has its condition as a BOOL coefficient."""

    factor: Factor
    steps: tuple[Node, ...]
    coefficient: Node = _UNIT
    weight: Node | None = None
    condition: Node = ir.TRUE  # on variables

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.condition, self.coefficient, *([self.weight] if self.weight else []))

    @property
    def is_global(self) -> bool:
        return any(part.is_global for part in self.parts)

    @property
    def is_linear(self) -> bool:
        return not self.coefficient.weighted

    def within(self, steps: Sequence[Node]) -> Term:
        """Inside those too. A guard that has a loop of its own over one of their indices gets a new index for it."""
        bound = {step.detail for step in steps if step.op == "loop"}

        def renamed(node: Node) -> Node | None:
            own = {loop.detail for loop in node.args if loop.op == "loop"} & bound
            return ir.with_indices(node, {old: ir.index(*old.detail[1:]) for old in own}) if own else None

        return replace(self, steps=(*(ir.rewrite(step, renamed) for step in self.steps), *steps))

    def given(self, condition: Node) -> Term:
        if condition.is_static:
            return replace(self, steps=(*self.steps, *ir.conjuncts(condition)))
        return replace(self, condition=ir.both(self.condition, condition))


def split(factor: Factor) -> list[Term]:
    whole, body = Term(factor, factor.steps), _one_state_each(factor.body)
    if factor.hard:
        return list(_required(body, whole))
    unsplit = factor.conditional or factor.whole
    terms = [replace(whole, coefficient=factor.body)] if unsplit else _added(body, whole)
    return [_tabulated(term) if unsplit or not term.is_linear else term for term in terms]


def opened(term: Term) -> list[Term]:
    """A weight times a long sum, as that weight times each of its terms."""
    return list(_added(term.coefficient, term)) if term.weight and term.coefficient.is_global else [term]


def _one_state_each(body: Node) -> Node:
    """A branch checks its subscripts. If a condition reads the same entry unchecked, the two are one table axis."""
    checked = (state for state in body.states if state.fallible)
    twins = {state: plain for state in checked if (plain := ir.unchecked(state)) in body.states}
    return ir.substitute(body, twins) if twins else body


def _tabulated(term: Term) -> Term:
    """The term as one expression, with its reductions over different variables written out if they are short."""
    value = ir.apply("*", term.coefficient, term.weight) if term.weight else term.coefficient
    term = replace(term, coefficient=value, weight=None)
    if not term.is_global:
        return term
    if (local := unrolled(ir.choose(term.condition, value, _NOTHING))) is not None:
        return replace(term, coefficient=local, condition=ir.TRUE)
    if not term.is_linear:
        hint = (
            "multiply a reduction by a plain weight; or give it a constant range over few variables, as `for k in 1..4`"
        )
        raise ModelError("a score over this many variables must be linear in the weights", term.factor.span, hint)
    return term


def _added(node: Node, term: Term) -> Iterator[Term]:
    def wrapped(part: Node, wrap: Callable[[Node], Node]) -> Iterator[Term]:
        return (replace(found, coefficient=wrap(found.coefficient)) for found in _added(part, term))

    def opens(part: Node, beside: Node) -> bool:
        """Whether `part` is to be split, with `beside` applied to each piece."""
        if not _is_linear(beside) or (part.weighted and beside.weighted):
            return part.is_global and not beside.is_global
        if part.weighted or beside.weighted:
            return part.weighted
        if beside.op == "const" and math.isinf(beside.detail):  # times a piece that is 0, it would be NaN
            return False
        return (part.is_global and not beside.is_global) or (beside.is_static and not part.is_static)

    must = node.weighted or node.is_global
    match node:
        case Node("+" | "-", (a, b)) if must or a.states != b.states:
            yield from _added(a, term)
            yield from _added(b if node.op == "+" else ir.apply("neg", b), term)
        case Node("neg", (a,)):
            yield from wrapped(a, lambda piece: ir.apply("neg", piece))
        case Node("*" | "/", (a, b)) if opens(a, b) and (_is_linear(a) or a.is_global or not b.is_global):
            yield from wrapped(a, lambda piece: ir.apply(node.op, piece, b))
        case Node("/", (a, b)) if b.weighted and a.is_global and not b.is_global:
            yield from wrapped(a, lambda piece: ir.apply("/", piece, b))
        case Node("*", (a, b)) if opens(b, a):
            yield from wrapped(b, lambda piece: ir.apply("*", a, piece))
        case Node("sum", (*steps, body)) if must:
            yield from _added(body, term.within(steps))
        case Node("if", (test, a, b)) if not test.weighted and (
            node.weighted or (node.states and test.is_static) or (must and not test.is_global)
        ):
            yield from _added(a, term.given(test))
            yield from _added(b, term.given(ir.apply("not", test)))
        case Node("weight"):
            yield replace(term, weight=node)
        case _ if node != _NOTHING or node.named:
            yield replace(term, coefficient=node)


def _is_linear(node: Node) -> bool:
    """Whether the node is linear in the weights."""
    if not node.weighted or node.op == "weight":
        return True
    if node.op in ("*", "/", "if"):
        plain = {"*": sum(a.weighted for a in node.args) == 1, "/": not node.args[1].weighted}
        return plain.get(node.op, not node.args[0].weighted) and all(map(_is_linear, node.args))
    return node.op in ("+", "-", "neg", "sum") and all(map(_is_linear, node.args))


def _required(node: Node, term: Term) -> Iterator[Term]:
    match node:
        case Node("if", (a, b, ir.FALSE)):
            yield from _required(a, term)
            yield from _required(b, term.given(a) if b.fallible else term)
        case Node("all", (*steps, body)) if node.is_global:
            yield from _required(body, term.within(steps))
        case Node("if", (test, a, b)) if test.is_static or (node.is_global and not test.is_global):
            yield from _required(a, term.given(test))
            yield from _required(b, term.given(ir.apply("not", test)))
        case _ if node.is_global or term.condition.is_global:
            yield replace(term, coefficient=node)
        case _ if node != ir.TRUE:
            yield replace(term, coefficient=ir.choose(node, _NOTHING, _FORBIDDEN))
