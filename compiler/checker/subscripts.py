"""Reading an entry of a variable, data, a constant, a weight or a `let`: subscripts become an address."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Protocol

from fgc.base.errors import LimitError, ModelError, Span
from fgc.compiler import ir
from fgc.compiler.checker.names import Ref, meaning
from fgc.compiler.checker.operators import on_each_text
from fgc.compiler.checker.values import Value, label
from fgc.compiler.grounding.families import NEVER_SUMMED
from fgc.compiler.ir import BOOL, INT, REAL, TEXT, Fault, Node
from fgc.compiler.ir.program import Let, Lookup, Table, Weight
from fgc.compiler.schema import Axis, Field
from fgc.grammar import syntax as s

_NUMBERS = ("no", "one", "two", "three", "four", "five")
ZEROS = {BOOL: ir.ZERO, INT: ir.ZERO, REAL: ir.const(0.0)}
_ELEMENTS = {"int": INT, "real": REAL, "text": TEXT, "b": BOOL, "i": INT, "f": REAL, "O": TEXT}


class SubscriptChecker(Protocol):
    """Checks the expression in one subscript. `array` is the name that it stands on, for messages."""

    def position(self, node: s.Node, axis: Axis, array: str) -> Node:
        """A subscript's place on an axis of labels."""

    def key(self, node: s.Node, array: str) -> Node:
        """A subscript's text, on a `text` axis."""


def read(checker: SubscriptChecker, name: Ref, indices: Sequence[s.Node], span: Span) -> Value:
    array = name.meaning
    _count(name, indices, span)
    if isinstance(array, Weight):
        return Value(_weight(checker, array, indices), span)
    if isinstance(array, Let):
        return Value(_written_out(checker, array, indices, span), span)
    if isinstance(array, Lookup):
        return Value(_looked_up(checker, array, indices, span), span)
    if isinstance(array, Table):
        at = _address(
            [checker.position(i, axis, name.id) for i, axis in zip(indices, array.axes, strict=True)], array.axes
        )
        if at.op == "const":
            return Value(ir.const(array.values.item(at.detail), named=True), span)
        return Value(ir.load(Node("table", _ELEMENTS[array.values.dtype.kind], (), array), at), span)
    if array.type == "bag":
        raise ModelError(f"the bag `{name.id}` can only subscript a `text` axis of a weight", span)
    positions = [checker.position(index, axis, name.id) for index, axis in zip(indices, array.axes, strict=True)]
    cell = _cell(array, positions)
    if array.role != "data" and cell.states:
        raise ModelError("a variable cannot subscript another variable", span, "use `sum(x[k] * (y == k) for k)`")
    if array.role == "var":
        return label(array.type, Node("state", INT, (cell, *positions) if positions[1:] else (cell,), array), span)
    if array.role == "observed":
        value = ir.load(Node("data", REAL, (), name.id), cell)
        missing = Fault(f"this reads an entry of `{name.id}` that is missing", span, NEVER_SUMMED)
        value = ir.check(ir.apply("==", value, value), value, missing)
        return Value(ir.apply("int", value) if array.type == "int" else value, span)
    if isinstance(array.type, Axis):
        return label(array.type, ir.load(Node("data", INT, (), name.id), cell), span)
    return Value(ir.load(Node("data", _ELEMENTS[array.type], (), name.id), cell), span)


def entry(checker: SubscriptChecker, name: Ref, indices: Sequence[s.Node], span: Span) -> Node:
    """The cell of a variable or of data, counted within its example."""
    _count(name, indices, span)
    axes = name.meaning.axes
    return _address([checker.position(index, axis, name.id) for index, axis in zip(indices, axes, strict=True)], axes)


def at_position(each: Node, counter: Node, position: Node) -> Node:
    """An expression of an index that runs over an axis, at a position there which may read variables."""
    known = [part for node in each.walk() for part in _known_first(node)]
    nested = any(part.op == "loop" for part in position.walk())  # it may hold the very loops that it would stand in
    if not (nested or position.states) or not (nested or any(counter in part.indices for part in known)):
        return ir.folded(each, {counter: position})
    own = ir.index("", counter.detail[2])
    term = ir.choose(ir.apply("==", own, position), ir.number(ir.substitute(each, {counter: own})), ZEROS[each.type])
    total = ir.reduce("sum", (ir.loop(own, ir.ZERO, ir.count(counter.detail[2])),), term)
    return ir.apply("!=", total, ir.ZERO) if each.type == BOOL else total


def _written_out(checker: SubscriptChecker, let: Let, indices: Sequence[s.Node], span: Span) -> Node:
    """A `let` at those indices. Its reductions get new ones, since one reading may stand inside another."""
    positions = [checker.position(index, axis, let.name) for index, axis in zip(indices, let.axes, strict=True)]
    bound = sorted({part.detail for part in let.value.walk() if part.op == "loop"}, key=lambda old: old.detail[0])
    value = ir.with_indices(let.value, {old: ir.index(*old.detail[1:]) for old in bound}) if bound else let.value
    try:
        for counter, position in zip(let.indices, positions, strict=True):
            value = at_position(value, counter, position)
    except OverflowError:
        raise LimitError(ir.OVERFLOW, span, "write a real, such as 10.0 ** 30") from None
    return value


def _known_first(node: Node) -> tuple[Node, ...]:
    """The arguments that are worked out before any state is known: ranges, guards, keys and a variable's cell."""
    return node.args[:-1] if node.op in ir.REDUCTIONS else node.args if node.op in ("state", "row", *ir.ON_TEXT) else ()


def _count(name: Ref, indices: Sequence[s.Node], span: Span) -> None:
    def counted(number: int, one: str, several: str) -> str:
        return f"{_NUMBERS[number] if number < len(_NUMBERS) else number} {one if number < 2 else several}"

    wanted = len(getattr(name.meaning, "axes", ()))
    if wanted != len(indices):
        has, given = counted(wanted, "axis", "axes"), counted(len(indices), "subscript is", "subscripts are")
        raise ModelError(
            f"`{name.id}` has {has}, but {given} given", span, name.declared.note if name.declared else None
        )


def _cell(field: Field, positions: list[Node]) -> Node:
    return _address(positions, field.axes, Node("start", INT, (), field.name) if field.role != "var" else None)


def _address(positions: list[Node], axes: Sequence[Axis], start: Node | None = None, row: Node | None = None) -> Node:
    """C order, summed with the parts that change least first, so that they leave the inner loops as one number."""
    parts, stride = [], ir.ONE
    for position, axis in zip(positions[::-1], axes[::-1], strict=True):
        parts.append(ir.apply("*", position, stride))
        stride = ir.apply("*", ir.count(axis), stride)
    parts += [part for part in (start, row and ir.apply("*", row, stride)) if part]
    parts.reverse()
    parts.sort(
        key=lambda part: (bool(part.states), max((i.detail[0] for i in part.indices if not part.states), default=-1))
    )
    return reduce(partial(ir.apply, "+"), parts, ir.ZERO)


def row_of(lookup: Lookup, keys: Sequence[Node], span: Span, kind: ir.Type = INT) -> Node:
    """The row for those keys, which is 0 if it has none; or as TEXT, the value of a constant of texts."""
    keys = [on_each_text(Node("lower", TEXT, (key,)), span) for key in keys] if lookup.ignore_case else keys
    return on_each_text(Node("lookup", kind, tuple(keys), lookup), span)


def _looked_up(checker: SubscriptChecker, lookup: Lookup, indices: Sequence[s.Node], span: Span) -> Node:
    subscripts, table = list(zip(indices, lookup.axes, strict=True)), lookup.table
    keys = [checker.key(index, lookup.name) for index, axis in subscripts if axis is None]
    if (kind := _ELEMENTS[table.values.dtype.kind]) == TEXT:
        return row_of(lookup, keys, span, TEXT)
    positions = [checker.position(index, axis, lookup.name) for index, axis in subscripts if axis is not None]
    at = _address(positions, table.axes[1:], row=row_of(lookup, keys, span))
    if at.op == "const":
        return ir.const(table.values.item(at.detail), named=True)
    return ir.load(Node("table", kind, (), table), at)


def _checks_on_states(node: Node) -> Iterator[Node]:
    """The checks on states that are made whenever the node is evaluated, in that order."""
    if node.states and node.fallible and node.op not in ir.REDUCTIONS:
        for argument in node.args[:1] if node.op in ("if", "check") else node.args:
            yield from _checks_on_states(argument)
        if node.op == "check":
            yield from [node] * bool(node.args[0].states)
            yield from _checks_on_states(node.args[1])


def _weight(checker: SubscriptChecker, weight: Weight, indices: Sequence[s.Node]) -> Node:
    positions, keys, loops, amounts = [], [], [], []
    for index, axis in zip(indices, weight.axes, strict=True):
        bag = index.name if isinstance(index, s.Subscript) else index
        if axis is not None:
            positions.append(checker.position(index, axis, weight.name))
        elif isinstance(bag, Ref) and isinstance(meaning(bag), Field) and bag.meaning.type == "bag":
            _count(bag, getattr(index, "indices", ()), index.span)
            along = zip(getattr(index, "indices", ()), bag.meaning.axes, strict=True)
            cell, item = _cell(bag.meaning, [checker.position(*each, bag.id) for each in along]), ir.index("item")
            bounds = Node("bounds", INT, (), bag.id)
            loops.append(ir.loop(item, ir.load(bounds, cell), ir.load(bounds, ir.apply("+", cell, ir.ONE))))
            keys.append(ir.load(Node("items", TEXT, (), bag.id), item))
            amounts.append(ir.load(Node("amounts", REAL, (), bag.id), item))
        else:
            keys.append(checker.key(index, weight.name))
    # Keys are looked up before any kernel runs, so w[f(y)] is the sum over labels c of w[f(c)] * (y == c).
    labels = {state: ir.index("label") for state in ir.slots(*keys, *loops)}
    checks = list(dict.fromkeys(check for node in (*loops, *keys) for check in _checks_on_states(node)))
    checks = [check for check in checks if not check.indices & {loop.detail for loop in loops}]
    # A label that has no key is left out of the sum, and is a fault only in a state that reads the weight.
    guards = [check.args[0] for check in checks]
    keys, loops, amounts = ([ir.substitute(n, labels) for n in part] for part in (keys, guards + loops, amounts))
    loops[:0] = [ir.loop(counter, ir.ZERO, ir.count(state.detail.type)) for state, counter in labels.items()]
    amounts += [ir.real(ir.apply("==", state, counter)) for state, counter in labels.items()]
    for check in reversed(checks):
        amounts[-1] = ir.check(check.args[0], amounts[-1], check.detail)
    row = Node("row", INT, tuple(keys), weight.name) if keys else None
    entry = Node("weight", REAL, (_address(positions, weight.label_axes, row=row),), weight.name)
    term = reduce(partial(ir.apply, "*"), [*amounts, entry])
    return ir.reduce("sum", tuple(loops), term) if loops else term
