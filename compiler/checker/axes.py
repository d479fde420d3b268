"""Axes, as declarations and loops write them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from fgc.base.errors import ModelError, Span
from fgc.compiler import ir
from fgc.compiler.checker import overflow
from fgc.compiler.checker.names import Ref, meaning
from fgc.compiler.checker.values import Value, label
from fgc.compiler.ir import Node
from fgc.compiler.schema import BOOL, Arithmetic, Axis, Extent, Label, spelling
from fgc.grammar import syntax as s

ValueOf = Callable[[s.Node], Value]  # checks an expression, such as the end of a range

TYPES = ("int", "real", "text", "bag")


def built_in(node: s.Node) -> str | None:
    """The word, if nothing is declared under it."""
    return node.id if isinstance(node, Ref) and node.declared is None else None


def axis(value_of: ValueOf, node: s.Node, name: str | None = None) -> Axis:
    name = name or node.span.text
    if isinstance(found := meaning(node), Axis):
        return found
    if built_in(node) == "bool":
        return BOOL
    if built_in(node) in TYPES:
        raise ModelError(
            f"`{built_in(node)}` is not an axis", node.span, "an axis is a domain, `bool`, a range or a length"
        )
    if isinstance(node, Ref) and node.declared is None:
        raise node.unknown(("bool", *TYPES))
    if isinstance(node, s.Set):
        return _listed(name, [_label(value_of, item) for item in node.items], node.span)
    low, stop = _bounds(value_of, node)
    count = ir.apply("-", stop, low)
    if count.op == "const" and count.detail < 0:
        raise ModelError(f"`{node.span.text}` would have a length of {count.detail}", node.span)
    return Axis(name, low=_extent(low, node.span), count=_extent(count, node.span))


def _bounds(value_of: ValueOf, node: s.Node) -> tuple[Node, Node]:
    """(low, stop) of a range or a length."""
    if not isinstance(node, s.Range):
        return ir.ZERO, value_of(node).static("a length").integer()
    low, high = (value_of(end).static("a range").integer() for end in (node.low, node.high))
    return low, high.args[0] if high.op == "-" and high.args[1] == ir.ONE else ir.apply("+", high, ir.ONE)


def _extent(node: Node, span: Span) -> Extent:
    if node.op in ("const", "size"):
        extent: Extent = node.detail
        return extent
    if node.op == "check":
        return _extent(node.args[1], span)
    if node.op == "neg":
        return Arithmetic("-", 0, _extent(node.args[0], span))
    if node.op not in ("+", "-", "*", "//", "%", "**", "min", "max"):
        raise ModelError("an axis is made of sizes, constants and arithmetic", span)
    return Arithmetic(node.op, _extent(node.args[0], span), _extent(node.args[1], span))


def _label(value_of: ValueOf, node: s.Node) -> Label:
    if isinstance(node, Ref):
        if node.declared is not None:
            hint = f'quote the label, "{node.id}", or rename what is {node.declared.note}'
            raise ModelError(f"`{node.id}` is both a label and a declared name", node.span, hint)
        return node.id
    value = value_of(node)
    if value.node.op != "const" or value.node.type == ir.REAL:
        raise ModelError("a label is a word, a quoted string or an integer", node.span)
    found: Label = value.node.detail
    return found


def _listed(name: str, labels: list[Label], span: Span) -> Axis:
    if not labels:
        raise ModelError("a domain needs a label", span, "`domain Tag` alone takes its labels from the training data")
    word, times = Counter(map(spelling, labels)).most_common(1)[0]
    if times > 1:
        raise ModelError(f"the label `{word}` is listed twice", span)
    if all(isinstance(x, bool) for x in labels):
        return BOOL if labels == [False, True] else Axis(name, labels=tuple(labels))
    labels = [spelling(x) if isinstance(x, bool) else x for x in labels]
    if isinstance(labels[0], int) and labels == list(range(labels[0], labels[0] + len(labels))):
        return Axis(name, low=labels[0], count=len(labels))
    return Axis(name, labels=tuple(labels))


def running(value_of: ValueOf, name: s.Name, over: Axis | s.Node) -> tuple[Value, Node]:
    """(what the index means, its loop). Unlike an axis, a loop's range may read outer indices and data."""
    if isinstance(over, s.Node) and not (isinstance(over, s.Set) or isinstance(meaning(over), Axis) or built_in(over)):
        low, stop = _bounds(value_of, over)
        if low != ir.ZERO or stop.op not in ("const", "size") or (stop.op == "const" and stop.detail < 0):
            counter = ir.index(name.id)
            counter.magnitude = max(map(overflow.magnitude, (low, stop)))
            return Value(counter, name.span), ir.loop(counter, low, stop)
    found = over if isinstance(over, Axis) else axis(value_of, over)
    counter = ir.index(name.id, found)
    return label(found, counter, name.span), ir.loop(counter, ir.ZERO, ir.count(found))
