"""Rewrites of the expressions of a `~`, so that numpy can evaluate them at known labels."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.ir.densities import NEVER, normal
from fgc.compiler.ir.families import FAMILIES
from fgc.compiler.ir.program import Conditional, Factor, Program
from fgc.compiler.schema import Field
from fgc.runtime.queries.forecasts import in_turn


def recorded(field: Field, cell: Node) -> Node:
    """What the examples hold at that entry of a variable: a number, or the position of a label."""
    address = ir.apply("+", Node("start", ir.INT, (), field.name), cell)
    return ir.load(Node("data", ir.INT if field.role == "var" else ir.REAL, (), field.name), address)


def as_data(node: Node, known: Container[str]) -> Node:
    """The node with the weights, and the labels of the `known` variables, read as data are."""

    def change(part: Node) -> Node | None:
        is_known = part.op == "state" and part.detail.name in known
        return recorded(part.detail, part.args[0]) if is_known else None

    return ir.with_constant_weights(ir.rewrite(node, change))


def with_child(node: Node, conditional: Conditional, label: Node) -> Node:
    """The node with that position for the label of the child."""
    own = (conditional.child.name, conditional.cell)
    return ir.substitute(node, {state: label for state in node.states if (state.detail.name, state.args[0]) == own})


def entrywise(program: Program) -> Program:
    """The program with each `~` of a row as one `~` for each entry, given those before it.

    The distribution is the same.
    """

    def singly(factor: Factor) -> Factor:
        if not (own := factor.conditional) or not own.row:
            return factor
        value, body = recorded(own.child, own.cell), NEVER
        for branch in own.branches:
            body = ir.choose(branch.condition, normal(value, *branch.arguments), body)
        each = replace(in_turn(own), row=(), statistics=(), sketch=None)
        return replace(factor, steps=(*own.steps, ir.apply("==", value, value)), body=body, conditional=each)

    has_rows = any(each.row for each in program.conditionals)
    return replace(program, factors=tuple(map(singly, program.factors))) if has_rows else program


def require_families(factor: Factor, wanted: str) -> None:
    """A def of a log density tells neither how to draw a number nor its distribution function."""
    assert factor.conditional
    if factor.conditional.child.role == "observed" and any(
        b.family not in FAMILIES for b in factor.conditional.branches
    ):
        message = f"`{factor.conditional.child.name}` has a def for its distribution, which gives no {wanted}"
        raise ModelError(message, factor.span, "use a built-in family")
