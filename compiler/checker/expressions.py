"""Resolved syntax to typed nodes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fgc.base import limits
from fgc.base.errors import LimitError, ModelError, Span, nearest
from fgc.compiler import ir
from fgc.compiler.checker import axes, operators, subscripts, values
from fgc.compiler.checker.loops import Keep, OpenLoop, axis_of_bare
from fgc.compiler.checker.names import ARGUMENTS, Index, Macro, Ref, meaning
from fgc.compiler.checker.values import Value
from fgc.compiler.ir import Fault, Node
from fgc.compiler.ir.program import Lookup, Weight
from fgc.compiler.schema import Axis, Field, spelling
from fgc.grammar import syntax as s


class Expressions:
    """Checks expressions, and keeps track of the loops and branches around the one at work."""

    def __init__(self) -> None:
        self.smooth = True  # whether weights must enter so that there is a derivative
        self.labels: set[str] = set()  # of the domains declared so far
        self.weights: dict[str, Weight] = {}  # likewise
        self.open_labels: list[tuple[str, str, Span]] = []
        self._indices: dict[Index, Value] = {}
        self._binders: list[OpenLoop] = []
        self._branch = 0
        self._tests = 0  # the conditions of `if` around what is being checked

    def bound(self, index: Index, value: Value, body: s.Node, loop: Node | None = None) -> Value:
        """The body, with that value for the index. With a loop, it is a term of a reduction over that loop."""
        self._indices[index] = value
        found = self.value(body)
        if loop:
            self._keep_for_all((loop,))
        return found

    def _keep_for_all(self, steps: tuple[Node, ...]) -> None:
        """An outer instance is kept if a subscript is in range for every term of a reduction."""
        bound = {step.detail for step in steps if step.op == "loop"}
        for outer in self._binders:
            outer.keeps = [
                Keep(ir.reduce("all", steps, k.condition)) if k.condition.indices & bound else k for k in outer.keeps
            ]

    def value(self, node: s.Node, expected: Axis | None = None) -> Value:
        """`expected` is the axis whose labels a bare word may be."""
        value = self._value(node, expected)
        if value.node.size > limits.EXPRESSION_NODES:
            message = f"with its defs and range checks written out, this has over {limits.EXPRESSION_NODES:,} parts"
            raise LimitError(message, node.span)
        return value

    def _value(self, node: s.Node, expected: Axis | None) -> Value:
        match node:
            case s.Literal():
                if expected and expected.open:
                    self.open_labels.append((expected.open, spelling(node.value), node.span))
                return Value(ir.const(node.value), node.span)
            case Ref():
                return self._name(node, expected)
            case s.Subscript(name=Ref() as name):
                if name.declared is None:
                    raise name.unknown()
                return subscripts.read(self, name, node.indices, node.span)
            case s.Operation(operator="==" | "!="):
                return self.operation(node, self._pair(*node.operands))
            case s.Operation():
                return self.operation(node, [self.value(operand) for operand in node.operands])
            case s.Conditional():
                condition = self.condition(node.condition)
                with self.branch():
                    branches = (
                        [self.value(b, expected) for b in (node.then, node.otherwise)]
                        if expected
                        else self._pair(node.then, node.otherwise)
                    )
                return operators.conditional(condition, branches[0], branches[1], node.span)
            case s.Member():
                return self._member(node)
            case s.Call(name=Ref() as name):
                return self._call(name, node)
            case s.Reduction():
                return self._reduction(node)
        kind = "list" if isinstance(node, s.List) else "range" if isinstance(node, s.Range) else "set"
        raise ModelError(f"a {kind} cannot stand here", node.span, "declare it as a `const` or a `domain`")

    def condition(self, node: s.Node) -> Value:
        """The test of an `if`, which may compare weights."""
        self._tests += 1
        found = self.value(node)
        self._tests -= 1
        return found

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Within it, subscripts are checked where they are read, and drop no instance."""
        self._branch += 1
        yield
        self._branch -= 1

    def _pair(self, left: s.Node, right: s.Node) -> list[Value]:
        """Two values, either of which may be a label of the other's axis."""
        if isinstance(left, s.Literal) or (isinstance(left, Ref) and not isinstance(meaning(left), Field | Index)):
            second = self.value(right)
            return [self.value(left, second.axis), second]
        first = self.value(left)
        return [first, self.value(right, first.axis)]

    def _name(self, name: Ref, expected: Axis | None) -> Value:
        listed = expected.labels or () if expected else ()
        if name.declared is None:
            if name.id == "pi" and not (expected and expected.open) and "pi" not in (*listed, *self.labels):
                return Value(ir.const(math.pi), name.span)
            if expected and expected.open:
                self.open_labels.append((expected.open, name.id, name.span))
            elif name.id not in listed and name.id not in self.labels:
                raise name.unknown(listed or tuple(sorted(self.labels)))
            return Value(ir.const(name.id), name.span)
        if name.id in listed:
            hint = f'quote the label, "{name.id}", or rename what is {name.declared.note}'
            raise ModelError(f"`{name.id}` is both a label and a declared name", name.span, hint)
        match name.meaning:
            case Index():
                return replace(self._indices[name.meaning], span=name.span)
            case Node():
                return Value(name.meaning, name.span)
            case Axis() | Macro():
                kind = "domain" if isinstance(name.meaning, Axis) else "def"
                raise ModelError(f"`{name.id}` is a {kind}, not a value", name.span, name.declared.note)
        return subscripts.read(self, name, (), name.span)

    def _refuse_weights(self, place: str, operands: list[Value]) -> None:
        """Where the result would jump as a weight changes."""
        for culprit in (operand for operand in operands if self.smooth and operand.node.weighted):
            hint = "for a soft threshold, use `sigmoid`; `a if w < b else c` may compare weights"
            raise ModelError(f"a score needs a derivative, so a weight cannot stand in {place}", culprit.span, hint)

    def operation(self, node: s.Operation, operands: list[Value]) -> Value:
        if node.operator in ("//", "%", "==", "!=") or (node.operator in ir.COMPARISONS and not self._tests):
            self._refuse_weights(f"`{node.operator}`", operands)
        try:
            return Value(operators.operation(node.operator, operands, node.span), node.span)
        except OverflowError:
            raise LimitError(ir.OVERFLOW, node.span, "write a real, such as 10.0 ** 30") from None

    def _member(self, node: s.Member) -> Value:
        item = self.value(node.item)
        self._refuse_weights("`in`", [item])
        if isinstance(node.among, s.Set):
            members = [self.value(member, item.axis) for member in node.among.items]
            self._refuse_weights("`in`", members)
            return Value(operators.any_of([values.equal(item, member) for member in members]), node.span)
        if isinstance(node.among, s.Range):
            ends = [self.value(node.among.low), self.value(node.among.high)]
            self._refuse_weights("`in`", ends)
            inside = ir.both(
                ir.apply("<=", ends[0].integer(), item.integer()), ir.apply("<=", item.integer(), ends[1].integer())
            )
            return Value(inside, node.span)
        if isinstance(lookup := meaning(node.among), Lookup):
            if lookup.axes.count(None) > 1:
                raise ModelError(f"`in` takes one key, and `{lookup.name}` has several `text` axes", node.span)
            row = subscripts.row_of(lookup, [self.key(node.item, lookup.name)], node.span)
            return Value(ir.apply("!=", row, ir.ZERO), node.span)
        return Value(values.position(item, axes.axis(self.value, node.among))[1], node.span)

    def _call(self, name: Ref, node: s.Call) -> Value:
        if name.declared is not None:
            hint = "subscripts go in square brackets" if hasattr(name.meaning, "axes") else name.declared.note
            raise ModelError(f"`{name.id}` is not a function", name.span, hint)
        if name.id not in operators.FUNCTIONS:
            if name.id in operators.REDUCTIONS:
                raise ModelError(f"`{name.id}` needs a `for`", node.span, f"as in `{name.id}(y[i] for i)`")
            if name.id == "stationary":
                raise ModelError("`stationary` gives a row", name.span, "it stands as `categorical(stationary(move))`")
            if name.id in ARGUMENTS:
                hint = f"as in `factor: x ~ {name.id}({', '.join(ARGUMENTS[name.id])})`"
                raise ModelError(f"`{name.id}` is a distribution, and stands on the right of `~`", name.span, hint)
            raise name.unknown(operators.FUNCTIONS)
        arguments = [self.value(argument) for argument in node.arguments]
        return Value(operators.function(name.id, arguments, node.span), node.span)

    def _reduction(self, node: s.Reduction) -> Value:
        name = node.name.id
        if name not in operators.REDUCTIONS:
            hint = nearest(name, operators.REDUCTIONS) or f"the reductions are {', '.join(operators.REDUCTIONS)}"
            raise ModelError(f"`{name}` is not a reduction", node.name.span, hint)
        with self.binding(node.loops, node.guard, node.body) as binder:
            body = self.value(node.body)
        if name in ("alldiff", *ir.TREES):
            self._refuse_weights(f"`{name}`", [body])
        self._keep_for_all(steps := binder.steps(binder.keeps))
        return Value(operators.reduction(name, steps, body, node.span), node.span)

    @contextmanager
    def binding(self, loops: tuple[s.Loop, ...], guard: s.Node | None, body: s.Node) -> Iterator[OpenLoop]:
        """Brings the indices of a `for` into scope while its body is checked."""
        binder = OpenLoop(self._branch)
        self._binders.append(binder)
        users = [node for node in (*(loop.axis for loop in loops), guard, body) if node]
        for loop in loops:
            value, step = axes.running(self.value, loop.index, loop.axis or axis_of_bare(loop.index, users))
            self._indices[meaning(loop.index)] = value
            binder.loops.append(step)
            if loop.axis is None and value.axis:
                binder.bare[step.detail] = value.axis
        if guard:
            binder.guard = self.value(guard).static("a guard").truth()
        if math.prod(each.passes for each in self._binders) > limits.PASSES:
            raise LimitError(f"this loop would run more than {limits.PASSES:,} times", loops[-1].span)
        binder.guard_keeps, binder.keeps = binder.keeps, []
        yield binder
        self._binders.pop()

    def position(self, node: s.Node, axis: Axis, array: str) -> Node:
        """A subscript's place on its axis: in range, because it is checked or because it drops what is not."""
        value = self.value(node, axis)
        self._refuse_weights("a subscript", [value])
        at, held = values.position(value, axis)
        if held == ir.TRUE:
            return at
        if (
            held == ir.FALSE
            and value.node.op == "const"
            and not self._branch
            and all(b.guard == ir.TRUE for b in self._binders)
        ):
            raise values.outside(axis, value.node.detail, node.span)
        owner = next((binder for binder in reversed(self._binders) if at.indices & binder.bare.keys()), None)
        if owner and owner.branch == self._branch and at.is_static and not at.reads_data:
            owner.keep(at, axis, held)
            return at
        return ir.check(held, at, Fault(f"this subscript of `{array}` leaves {values.describe(axis)}", node.span))

    def key(self, node: s.Node, array: str) -> Node:
        """A subscript on a `text` axis."""
        value = self.value(node)
        self._refuse_weights("a subscript", [value])
        if value.node.is_global:
            raise ModelError(f"a key of `{array}` cannot depend on a global reduction", node.span)
        return value.text()
