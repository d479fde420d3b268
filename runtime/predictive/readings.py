"""Rewrites of the expressions of a `~`, so that numpy can evaluate them at known labels."""

from __future__ import annotations

from collections.abc import Container

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.ir.densities import FAMILIES
from fgc.compiler.ir.program import Conditional, Factor
from fgc.compiler.schema import Field


def recorded(field: Field, cell: Node) -> Node:
    """What the examples hold at that entry of a variable: a number, or the position of a label."""
    address = ir.apply("+", Node("start", ir.INT, (), field.name), cell)
    return ir.load(Node("data", ir.INT if field.role == "var" else ir.REAL, (), field.name), address)


def as_data(node: Node, known: Container[str]) -> Node:
    """With the weights, and the labels of the `known` variables, read as data are."""

    def change(part: Node) -> Node | None:
        is_known = part.op == "state" and part.detail.name in known
        return recorded(part.detail, part.args[0]) if is_known else None

    return ir.with_constant_weights(ir.rewrite(node, change))


def with_child(node: Node, conditional: Conditional, label: Node) -> Node:
    """With that position for the label of the child."""
    own = (conditional.child.name, conditional.cell)
    return ir.substitute(node, {state: label for state in node.states if (state.detail.name, state.args[0]) == own})


def require_families(factor: Factor, wanted: str) -> None:
    """A def of a log density tells neither how to draw a number nor its distribution function."""
    assert factor.conditional
    if factor.conditional.child.role == "observed" and any(
        b.family not in FAMILIES for b in factor.conditional.branches
    ):
        message = f"`{factor.conditional.child.name}` has a def for its distribution, which gives no {wanted}"
        raise ModelError(message, factor.span, "use a built-in family")
