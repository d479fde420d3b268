"""One `factor` or `require` line, as a `Factor`, or as a `Prior` if it is a `~` of a weight."""

from __future__ import annotations

from dataclasses import replace

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.checker import distributions, priors
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.loops import Keep, OpenLoop
from fgc.compiler.checker.names import Distribution
from fgc.compiler.checker.values import Value
from fgc.compiler.ir.program import Factor, Prior
from fgc.grammar import syntax as s


def checked(checker: Expressions, line: s.Factor) -> Factor | Prior:
    if isinstance(line.body, Distribution):
        return _distributed(checker, line, line.body)
    with checker.binding(line.loops, line.guard, line.body) as binder:
        keeps: list[list[Keep]] = []
        body = (
            checker.value(line.body).truth()
            if line.hard
            else ir.real(_added(checker, line.body, binder, keeps).number())
        )
        binder.keeps += [keep for part in keeps for keep in part]
    if line.hard and body.weighted:
        raise ModelError(
            "a requirement cannot read a weight", line.body.span, "a weight's bounds go in its declaration"
        )
    alike = tuple(dict.fromkeys(binder.steps(part) for part in keeps))
    factor = Factor(line.name.id if line.name else None, line.span, binder.steps(binder.keeps), body, line.hard)
    if len(alike) < 2:
        return factor
    if all(step.op == "loop" for steps in alike for step in steps):
        raise factor.unlike_terms()
    return replace(factor, alike=alike)


def _distributed(checker: Expressions, line: s.Factor, node: Distribution) -> Factor | Prior:
    if line.hard:
        raise ModelError("`~` gives a probability, which is no condition", node.span, "write `factor` for `require`")
    if weight := priors.weight_of(node):
        with checker.binding(line.loops, line.guard, node) as binder:
            prior = priors.checked(checker, node, weight)
        guards = () if prior.row else weight.guards_at(prior.child.args[0])
        return priors.finished(prior, (*binder.steps(binder.keeps), *guards))
    with checker.binding(line.loops, line.guard, node) as binder:
        fixed = distributions.as_it_is(checker, node)
    if fixed is not None:
        return Factor(None, line.span, binder.steps(binder.keeps), fixed)
    with checker.binding(line.loops, line.guard, node) as binder:
        found = distributions.checked(checker, node)
    return found.factor(line, binder.steps(binder.keeps))


def _added(checker: Expressions, node: s.Node, binder: OpenLoop, keeps: list[list[Keep]]) -> Value:
    """The value of a score, with what each of its added terms would keep."""
    if isinstance(node, s.Operation) and node.operator in ("+", "-"):
        return checker.operation(node, [_added(checker, operand, binder, keeps) for operand in node.operands])
    value = checker.value(node)
    keeps.append(binder.keeps)
    binder.keeps = []
    return value
