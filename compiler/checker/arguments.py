"""The arguments of a family of distributions, each with a check of its range unless its form vouches for it."""

from __future__ import annotations

import math
from collections.abc import Mapping

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.names import Distribution
from fgc.compiler.checker.values import Value
from fgc.compiler.ir import Fault, Node
from fgc.compiler.ir.families import ANY, FAMILIES, NOT_NEGATIVE, POSITIVE, PROBABILITY, Argument, Range
from fgc.compiler.ir.program import Weight


def of_family(checker: Expressions, node: Distribution) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """(the arguments as reals, the same with their checks)."""
    given, wanted = [checker.value(each) for each in node.arguments], FAMILIES[node.family].arguments
    found = [ranged(checker, *pair) for pair in zip(given, wanted, strict=True)]
    for number in (number for number, argument in enumerate(wanted) if argument.follows):
        message = f"`{wanted[number].name}` must be above `{wanted[number - 1].name}`"
        found[number] = checked(ir.apply(">", found[number], found[number - 1]), found[number], given[number], message)
    return tuple(ir.real(value.number()) for value in given), tuple(found)


def ranged(checker: Expressions, given: Value, wanted: Argument) -> Node:
    """One argument as a real, with its check."""
    value = ir.real(given.integer() if wanted.whole else given.number())
    if _range(value, checker.weights).within(wanted.range):
        return value
    hint = f"declare it with the bounds `{wanted.range.bounds}`" if value.op == "weight" else None
    if hint and checker.weights[value.detail].is_guarded:
        hint += ", and read no entry that fails its guard"
    return checked(wanted.range.holds(value), value, given, f"{wanted.what} must be {wanted.range}", hint)


def checked(condition: Node, value: Node, given: Value, message: str, hint: str | None = None) -> Node:
    if condition == ir.FALSE:
        raise ModelError(message, given.span)
    return ir.check(condition, value, Fault(message, given.span, hint))


def _range(node: Node, weights: Mapping[str, Weight]) -> Range:
    """A range that holds every value of the expression, by its form."""
    match node:
        case Node("weight"):
            weight = weights[node.detail]
            if weight.is_guarded and not weight.lower < 0 < weight.upper:  # some entries are 0
                return Range(min(weight.lower, 0.0), max(weight.upper, 0.0))
            return Range(
                weight.lower, weight.upper, weight.strict[0] and (weight.strict[1] or weight.upper == math.inf)
            )
        case Node("const"):
            return Range(node.detail, node.detail)
        case Node("exp"):
            return POSITIVE
        case Node("sigmoid" | "Phi"):
            return PROBABILITY
        case Node("+" | "*" | "/" | "sqrt") | Node("**", (_, Node("const"))):
            parts = [_range(part, weights) for part in node.args[: 1 if node.op == "**" else 2]]
            if all(part.within(POSITIVE) for part in parts):
                return POSITIVE
            if node.op in ("+", "*") and all(part.within(NOT_NEGATIVE) for part in parts):
                return NOT_NEGATIVE
    return ANY


def refuse_shapes(node: Distribution, given: tuple[Node, ...], reason: str, hint: str) -> None:
    """Refuses a weight in an argument in which the family's distribution function has no derivative."""
    for argument, value, written in zip(FAMILIES[node.family].arguments, given, node.arguments, strict=True):
        if argument.shape and value.weighted:
            flaw = f"whose distribution function cannot be differentiated in `{argument.name}`"
            raise ModelError(f"{reason} `{node.family}`, {flaw}", written.span, hint)
