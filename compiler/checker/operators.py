"""The types of operators, functions and reductions, on arguments that are already checked."""

from __future__ import annotations

import re
from functools import reduce

from fgc.base.errors import ModelError, Span
from fgc.compiler import ir
from fgc.compiler.checker import overflow
from fgc.compiler.checker.values import Value, alike, equal
from fgc.compiler.ir import BOOL, INT, TEXT, Fault, Node
from fgc.compiler.schema import composed

_ON_TEXT = {"length" if op == "characters" else op: op for op in ir.TEXT_FUNCTIONS}
ARITIES = dict.fromkeys(
    ("abs", "exp", "log", "sqrt", "sigmoid", "lgamma", "log1p", "expm1", "cos", "sin", "tanh", "Phi"), 1
)
ARITIES |= {name: 1 if ir.TEXT_FUNCTIONS[op].second is None else 2 for name, op in _ON_TEXT.items()}
FUNCTIONS = (*ARITIES, "min", "max")
REDUCTIONS = ("sum", "count", "all", "any", "min", "max", "alldiff", *ir.TREES)


def operation(operator: str, operands: list[Value], span: Span) -> Node:
    if len(operands) == 1:
        if operator == "not":
            return ir.apply("not", operands[0].truth())
        return ir.apply("neg", operands[0].number()) if operator == "-" else operands[0].number()
    left, right = operands
    match operator:
        case "and":
            return ir.both(left.truth(), right.truth())
        case "or":
            return ir.either(left.truth(), right.truth())
        case "implies":
            return ir.choose(left.truth(), right.truth(), ir.TRUE)
        case "==":
            return equal(left, right)
        case "!=":
            return ir.apply("not", equal(left, right))
    a, b = alike(left.number(), right.number())
    if operator == "/" or (operator == "**" and not _natural(right)):
        return ir.apply(operator, ir.real(a), ir.real(b))
    if operator in ("//", "%") and b.type == INT:
        b = ir.check(ir.apply("!=", b, ir.ZERO), b, Fault("this divides by zero", span))
    return overflow.checked(ir.apply(operator, a, b), span)


def _natural(value: Value) -> bool:
    """Whether it is known not to be negative, so that an integer to that power is an integer."""
    if value.node.op == "const":
        return bool(value.node.detail >= 0)
    low = value.axis.low if value.axis and value.axis.is_range else None
    return value.node.type == BOOL or value.node.op == "size" or (isinstance(low, int) and low >= 0)


def conditional(condition: Value, then: Value, otherwise: Value, span: Span) -> Value:
    test = condition.truth()
    parts = ir.conjuncts(test)
    known = [part for part in parts if part.is_static and not part.fallible]
    if known and test.states and then.node.fallible:  # in `x[k-1] if y and k > 0 else 0`, k > 0 can be tested first
        rest = Value(reduce(ir.both, [part for part in parts if part not in known]), span)
        return conditional(
            Value(reduce(ir.both, known), span), conditional(rest, then, otherwise, span), otherwise, span
        )
    if then.axis == otherwise.axis and then.position and otherwise.position:
        position = ir.choose(test, then.position, otherwise.position)
        return Value(ir.choose(test, then.node, otherwise.node), span, then.axis, position)
    if TEXT in (then.node.type, otherwise.node.type):
        return Value(ir.choose(test, then.text(), otherwise.text()), span)
    same = then.node.type == otherwise.node.type
    return Value(
        ir.choose(test, *((then.node, otherwise.node) if same else alike(then.number(), otherwise.number()))), span
    )


def function(name: str, arguments: list[Value], span: Span) -> Node:
    if name not in ARITIES:
        if len(arguments) < 2:
            raise ModelError(f"`{name}` takes two arguments or more, or a `for`", span)
        return _balanced(name, alike(*[argument.number() for argument in arguments]))
    if len(arguments) != ARITIES[name]:
        raise ModelError(f"`{name}` takes {('one argument', 'two arguments')[ARITIES[name] - 1]}", span)
    if name in _ON_TEXT:
        return _text_function(_ON_TEXT[name], arguments[0], arguments[1] if arguments[1:] else None, span)
    return ir.apply(name, arguments[0].number() if name == "abs" else ir.real(arguments[0].number()))


def _balanced(name: str, nodes: list[Node]) -> Node:
    half = len(nodes) // 2
    return ir.apply(name, _balanced(name, nodes[:half]), _balanced(name, nodes[half:])) if half else nodes[0]


def any_of(conditions: list[Node]) -> Node:
    half = len(conditions) // 2
    return (
        ir.either(any_of(conditions[:half]), any_of(conditions[half:]))
        if half
        else reduce(ir.either, conditions, ir.FALSE)
    )


def _text_function(op: str, text: Value, second: Value | None, span: Span) -> Node:
    _, result, kind = ir.TEXT_FUNCTIONS[op]
    rest = [] if second is None else [second.text() if kind == TEXT else second.static("a length").integer()]
    if second and op == "matches":
        if rest[0].op != "const":
            raise ModelError("a pattern is a constant", second.span)
        try:
            re.compile(rest[0].detail)
        except (re.error, RecursionError, OverflowError) as error:
            raise ModelError(f"this is not a regular expression: {error}", second.span) from None
    if second and kind == INT and rest[0].op != "const" and text.node.states:
        raise ModelError("the length must be a constant where the text depends on a variable", second.span)
    return on_each_text(Node(op, result, (text.text(), *rest)), span)


def on_each_text(node: Node, span: Span) -> Node:
    """f(array[at]) as f(array)[at], so that no kernel handles text. The other arguments are then constants."""
    varying = [k for k, argument in enumerate(node.args) if argument.op != "const"]
    if not varying:
        arguments = [composed(a.detail) if a.type == TEXT else a.detail for a in node.args]
        return ir.const(ir.text_function(node)(*arguments), named=True)

    def having(argument: Node) -> Node:
        return node.having(*node.args[: varying[0]], argument, *node.args[varying[0] + 1 :])

    if len(varying) == 1 and node.args[varying[0]].type == TEXT:
        match node.args[varying[0]]:
            case Node("if", (condition, then, otherwise)):
                return ir.choose(condition, on_each_text(having(then), span), on_each_text(having(otherwise), span))
            case Node("load", (array, address)):
                return ir.load(having(array), address)
    if node.states:
        hint = "run over its labels, as in `factor for i, t in Tag: (tag[i] == t) * contains(word[i], t)`"
        raise ModelError("where one of these texts depends on a variable, the other must be a constant", span, hint)
    return node


def _tree(name: str, steps: tuple[Node, ...], body: Value, span: Span) -> Node:
    spans = name == "bracketing"
    hint = f"as in `{name}({'span[i, j] != none for i, j if i <= j' if spans else 'head[i] for i'})`"
    if spans and sum(step.op == "loop" for step in steps) != 2:
        raise ModelError("`bracketing` takes two indices, a span's first position and its last", span, hint)
    tree = ir.reduce(name, steps, body.truth() if spans else body.integer())
    if not any(state.indices - tree.indices for state in tree.states):
        raise ModelError(f"the terms of `{name}` must read different variables", span, hint)
    return tree


def reduction(name: str, steps: tuple[Node, ...], body: Value, span: Span) -> Node:
    if name in ir.TREES:
        return _tree(name, steps, body, span)
    terms = ir.reduce("sum", steps, ir.ONE)
    match name:
        case "sum":
            return overflow.checked(ir.reduce("sum", steps, body.number()), span)
        case "count":
            return ir.reduce("sum", steps, ir.number(body.truth()))
        case "all":
            return ir.reduce("all", steps, body.truth())
        case "any":
            return ir.apply("not", ir.reduce("all", steps, ir.apply("not", body.truth())))
        case "min" | "max":
            extreme = ir.reduce("least" if name == "min" else "greatest", steps, body.number())
            return ir.check(ir.apply("<", ir.ZERO, terms), extreme, Fault(f"this `{name}` has no terms", span))
    item = body.position or ir.number(body.node)
    clashes = ir.reduce("clashes", steps, item)
    if clashes.is_global:
        return ir.apply("==", clashes, ir.ZERO)
    # Where it is local: no term equals any but itself.
    twins = {step.detail: ir.index(step.detail.detail[1]) for step in steps if step.op == "loop"}
    again = [ir.substitute(step, twins) for step in steps]
    again = [ir.loop(twins[step.detail], *step.args) if step.op == "loop" else step for step in again]
    pairs = ir.reduce("sum", (*steps, *again), ir.number(ir.apply("==", item, ir.substitute(item, twins))))
    return ir.apply("==", pairs, terms)
