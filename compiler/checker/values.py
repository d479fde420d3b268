"""Checked expressions, and the ways between a label, its spelling and its position on an axis."""

from __future__ import annotations

import re
from dataclasses import dataclass

from fgc.base.errors import ModelError, Span, listing, nearest
from fgc.compiler import ir
from fgc.compiler.checker import overflow
from fgc.compiler.ir import BOOL, INT, REAL, TEXT, Node
from fgc.compiler.schema import Axis, Label, spelling


@dataclass(frozen=True)
class Value:
    """A checked expression, with its place in the text.

    If it is known to be a label of `axis`, `position` is its place there, and needs no check.
    """

    node: Node
    span: Span
    axis: Axis | None = None
    position: Node | None = None

    def mistyped(self, wanted: str, hint: str | None = None) -> ModelError:
        return ModelError(f"`{self.span.text[:60]}` is {self.node.type.value}, but {wanted} is needed", self.span, hint)

    def truth(self) -> Node:
        if self.node.type != BOOL:
            raise self.mistyped("a truth value", "compare it with something")
        return self.node

    def number(self) -> Node:
        if self.node.type == TEXT:
            raise self.mistyped("a number", "compare it with a label, or use it as a subscript")
        return ir.number(self.node)

    def integer(self) -> Node:
        if self.node.type in (REAL, TEXT):
            raise self.mistyped("an integer", "`//` divides integers" if "/" in self.span.text else None)
        return ir.number(self.node)

    def text(self) -> Node:
        if self.node.type == TEXT:
            return self.node
        if self.node.op == "const" and self.node.type != REAL:
            return ir.const(spelling(self.node.detail))
        if self.axis is None or self.position is None or self.axis.sizes:
            raise self.mistyped("a label or text")
        return ir.load(Node("spellings", TEXT, (), self.axis), self.position)

    def static(self, rule: str, *, data: bool = True) -> Value:
        """Refused, with the rule that it breaks, if it reads variables or weights."""
        if not self.node.is_static or (self.node.reads_data and not data):
            read = "a variable" if self.node.states else "a weight" if self.node.weighted else "data"
            raise ModelError(f"{rule} cannot read {read}", self.span)
        return self


def label_type(axis: Axis) -> ir.Type:
    if axis.labels and all(isinstance(x, bool) for x in axis.labels):
        return BOOL
    return INT if axis.is_range or (axis.labels and not any(isinstance(x, str) for x in axis.labels)) else TEXT


def label(axis: Axis, position: Node, span: Span) -> Value:
    overflow.on_axis(position, axis)
    if axis.is_bool:
        node = ir.apply("==", position, ir.ONE)
    elif axis.is_range:
        node = ir.apply("+", ir.of_extent(axis.low), position)
    else:
        kind = label_type(axis)
        node = ir.load(Node("spellings" if kind == TEXT else "labels", kind, (), axis), position)
    return Value(node, span, axis, position)


def is_fixed(axis: Axis) -> bool:
    """Whether its labels are known without data."""
    return axis.open is None and not axis.sizes


def place(axis: Axis, given: object) -> int | None:
    """The position of a label on a fixed axis."""
    word = spelling(int(given) if isinstance(given, bool) and label_type(axis) == INT else given)
    labels = axis.labels_for({}, {})
    if isinstance(labels, range):
        return labels.index(int(word)) if re.fullmatch(r"0|-?[1-9][0-9]{0,18}", word) and int(word) in labels else None
    words = [spelling(x) for x in labels] + (["0", "1"] if axis.is_bool else [])
    return words.index(word) % len(labels) if word in words else None


def describe(axis: Axis) -> str:
    if not is_fixed(axis):
        return f"`{axis.name}`"
    labels = axis.labels_for({}, {})
    shown = (
        f"{labels.start}..{labels.stop - 1}" if isinstance(labels, range) else f"{{{listing(map(spelling, labels))}}}"
    )
    return shown if axis.name == shown or not axis.name.isidentifier() else f"`{axis.name}`, which is {shown}"


def outside(axis: Axis, given: Label, span: Span) -> ModelError:
    hint = nearest(given, axis.labels or ()) if isinstance(given, str) else None
    if isinstance(given, int) and label_type(axis) == TEXT:
        hint = "values are labels, never positions"
    return ModelError(f"`{spelling(given)}` is not in {describe(axis)}", span, hint)


def position(value: Value, axis: Axis) -> tuple[Node, Node]:
    """(its position on the axis, the condition that it has one)."""
    if value.axis == axis and value.position is not None:
        return value.position, ir.TRUE
    if value.node.op == "const" and value.node.type != REAL and is_fixed(axis):
        at = place(axis, value.node.detail)
        return ir.const(at or 0, named=True), ir.const(at is not None)
    if label_type(axis) == TEXT:
        table = Node("positions", INT, (), axis)  # its last entry serves every later code
        last = ir.apply("-", Node("length", INT, (table,)), ir.ONE)
        found = ir.load(table, ir.apply("min", value.text(), last))
    elif axis.is_range or axis.is_bool:
        found = ir.apply("-", value.integer(), ir.of_extent(axis.low))
        return found, ir.within(found, ir.count(axis))
    else:
        k = ir.index("k")
        hit = ir.choose(ir.apply("==", label(axis, k, value.span).integer(), value.integer()), k, ir.const(-1))
        found = ir.reduce("greatest", (ir.loop(k, ir.ZERO, ir.count(axis)),), hit)
    return found, ir.apply("<=", ir.ZERO, found)


def alike(*nodes: Node) -> list[Node]:
    """Numbers, in one type."""
    return [ir.real(node) for node in nodes] if any(node.type == REAL for node in nodes) else list(nodes)


def equal(left: Value, right: Value) -> Node:
    """Labels match by spelling."""
    if left.position is not None and right.position is not None and left.axis == right.axis:
        return ir.apply("==", left.position, right.position)
    for one, other in ((left, right), (right, left)):
        known = (
            one.axis and one.position and is_fixed(one.axis) and other.node.op == "const" and other.node.type != REAL
        )
        if known and one.axis and one.position:
            at, held = position(other, one.axis)
            if held == ir.TRUE:
                return ir.apply("==", one.position, at)
            # A number that is worked out, or compared with a loop's counter, is no mistyped label.
            if other.node.type == TEXT or not (other.node.named or (one.position.op == "index" and one.axis.is_range)):
                raise outside(one.axis, other.node.detail, other.span)
    if TEXT in (left.node.type, right.node.type):
        return ir.apply("==", left.text(), right.text())
    return ir.apply("==", *alike(left.number(), right.number()))
