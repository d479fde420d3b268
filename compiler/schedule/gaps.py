"""Rewrites of a pair score in terms of the *gap* between its two states, which is the later less the earlier.

A comparison that reads the states only through their gap is settled once the gap is far enough from 0. So is an `abs`,
a `min` or a `max`. What is left of the score there is often a sum of terms that each read one of the states.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, partial

from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.schedule.polynomials import difference, shifted
from fgc.compiler.schema import Field

_NOTHING = ir.const(0.0)
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_KINKS = ("abs", "min", "max")
_FAR = 4096  # the gap at which a comparison of constants is tried, for a guess at how it ends

# What a comparison comes to, if that can be told. With a guess at that, it is settled from where the guess holds.
Settle = Callable[[Node, Node | None], Node | None]


@cache
def gap_index(field: Field) -> Node:
    return Node("index", ir.INT, (), (-5, field, None))


def rate(node: Node, index: Node) -> Node | None:
    """The amount by which the node grows with the index, if it is linear in that."""
    zero = _NOTHING if node.type == ir.REAL else ir.ZERO
    if node == index or index not in node.indices:
        return ir.ONE if node == index else zero
    if node.op in ("*", "/") and index not in node.args[1].indices:
        inner = rate(node.args[0], index)
        return inner and ir.apply(node.op, inner, node.args[1])
    if node.op == "*" and index not in node.args[0].indices:
        inner = rate(node.args[1], index)
        return inner and ir.apply("*", node.args[0], inner)
    branches = node.op == "if" and index not in node.args[0].indices
    if not (branches or node.op in ("+", "-", "neg", "real")):
        return None
    rates = [found for part in node.args[branches:] if (found := rate(part, index))]
    if len(rates) < len(node.args) - branches:
        return None
    return ir.choose(node.args[0], *rates) if branches else ir.apply(node.op, *rates)


def _excess(node: Node) -> Node:
    """A comparison's left side less its right. Any other node is itself."""
    return ir.apply("-", *node.args) if node.op in ir.COMPARISONS and node.args[0].type in (ir.INT, ir.REAL) else node


def _constant_rate(node: Node, index: Node) -> float | None:
    found = rate(_excess(node), index)
    return found.detail if found and found.op == "const" else None


def by_gap(node: Node, earlier: Node, later: Node, gap: Node) -> Node:
    """The node with each part that depends only on the two states' difference written in terms of that."""

    def change(part: Node) -> Node | None:
        if not {earlier, later} <= part.indices:
            return part
        up, down = _constant_rate(part, later), _constant_rate(part, earlier)
        return ir.folded(part, {earlier: ir.ZERO, later: gap}) if up and down == -up else None

    return ir.rewrite(node, change)


def simplified(node: Node, by: dict[Node, Node], states: frozenset[Node]) -> Node:
    """`ir.folded`, which also drops what a failed test multiplies, and spells a test for a first label as `== 0`."""
    if node in by or not node.args:
        return by.get(node, node)
    args = [simplified(part, by, states) for part in node.args]
    if node.op == "*" and _NOTHING in args:
        return _NOTHING
    if node.op == "if":
        return args[1] if args[1] == args[2] else ir.choose(*args)
    if node.op == "check":
        return ir.check(args[0], args[1], node.detail)
    found = ir.apply(node.op, *args) if node.op in ir.FUNCTIONS else node.having(*args)
    if found.op not in ir.COMPARISONS or args[0].type != ir.INT or found.fallible:
        return found
    if (excess := difference(*args)) is not None:
        return ir.apply(node.op, ir.const(excess), ir.ZERO)
    for state in found.indices & states:
        if {difference(_excess(found), state), difference(ir.apply("neg", _excess(found)), state)} & {0, -1}:
            first, second, third = (ir.folded(found, {state: ir.const(label)}) for label in range(3))
            if first != second == third:
                is_first = by.get(test := ir.apply("==", state, ir.ZERO), test)
                return is_first if first == ir.TRUE else ir.apply("not", is_first)
    return found


def as_branches(node: Node) -> Node:
    """An `abs`, a `min` or a `max` as an `if`, with the same derivative at its bend."""
    first, last = node.args[0], node.args[-1]
    if node.op != "abs":
        return ir.choose(ir.apply("<=" if node.op == "min" else ">=", first, last), first, last)
    zero, negated = _NOTHING if node.type == ir.REAL else ir.ZERO, ir.apply("neg", first)
    rest = ir.choose(ir.apply(">", first, zero), first, zero) if first.weighted else first
    return ir.choose(ir.apply("<", first, zero), negated, rest)


def unwrapped(node: Node, state: Node, count: Node) -> Node | None:
    """`(state + offset) % count` as an `if`."""
    if node.op != "%" or node.type != ir.INT or _constant_rate(node.args[0], state) != 1:
        return None
    if difference(ir.apply("max", modulus := ir.unchecked(node.args[1]), ir.ZERO), count) != 0:
        extents = count.args[:1] if count.op == "max" else (count,)
        if all(difference(modulus, extent) != 0 for extent in extents):
            return None
    moved = ir.apply("+", state, ir.apply("%", ir.folded(node.args[0], {state: ir.ZERO}), modulus))
    return ir.choose(ir.apply("<", moved, modulus), moved, ir.apply("-", moved, modulus))


def has_kink(node: Node) -> bool:
    return node.op in _KINKS


def settled(node: Node, gap: Node, settle: Settle, *, tests: bool = True) -> Node:
    """The node with the kinks and `tests` that read the gap settled, innermost first, in the branches left."""
    inner = partial(settled, gap=gap, settle=settle, tests=tests)
    if gap not in node.indices or not node.args:
        return node
    if node.op == "check":
        return ir.check(inner(node.args[0], tests=False), inner(node.args[1]), node.detail)
    if node.op == "if":
        test = inner(node.args[0])
        if test.op == "const":
            return inner(node.args[1 if test.detail else 2])
        return ir.choose(test, *map(inner, node.args[1:]))
    args = list(map(inner, node.args))
    node = ir.apply(node.op, *args) if node.op in ir.FUNCTIONS else node.having(*args)
    if gap in node.indices and has_kink(node):
        test, first, rest = as_branches(node).args
        curved = [rate(part, gap) is None for part in (first, rest)]
        if (found := settle(test, ir.const(curved[1]) if sum(curved) == 1 else None)) is not None:
            return ir.choose(found, first, inner(rest) if rest not in args else rest)
    return (settle(node, None) or node) if tests and gap in node.indices and node.op in ir.COMPARISONS else node


def threshold(test: Node, gap: Node, side: int) -> tuple[Node, Node] | None:
    """The gap from which on a comparison is settled towards that side, and to what. It must be linear in the gap."""
    if not (slope := _constant_rate(test, gap)):
        return None
    rest, op = ir.folded(_excess(test), {gap: ir.ZERO}), test.op if slope > 0 else _MIRRORED[test.op]
    far = ir.apply(op, ir.const(side), ir.ZERO)
    if rest.type == ir.INT and (known := difference(rest, ir.ZERO)) is not None and not rest.fallible:
        rest = ir.const(known)
    if rest.op == "const" and abs(root := -rest.detail / slope) < 2**40:
        near = range(math.floor(root) - 2, math.ceil(root) + 3)[::side]
        differing = [at for at in near if simplified(test, {gap: ir.const(at)}, frozenset()) != far]
        return ir.const(differing[-1] + side if differing else round(root)), far
    if rest.type != ir.INT or abs(slope) != 1:
        return None
    at_root = ir.apply(op, ir.ZERO, ir.ZERO)
    return shifted(ir.apply("neg", rest) if slope > 0 else rest, side * (at_root != far)), far


def searched(test: Node, gap: Node, side: int, count: Node, guess: Node | None) -> tuple[Node, Node] | None:
    """The `threshold` of any comparison that reads no other index, by search.

    The kernel tries every gap on that side of 0.
    """

    def unguarded(part: Node) -> Node | None:
        overflows = part.op == "check" and part.detail.message == ir.OVERFLOW
        return ir.rewrite(part.args[1], unguarded) if overflows else None

    if (test := ir.rewrite(test, unguarded)).fallible or test.indices != {gap}:
        return None
    distance = Node("index", ir.INT, (), (-6, "distance", None))
    signed = ir.apply("*", distance, ir.const(side))
    far = guess or ir.folded(test, {gap: ir.const(side * _FAR)})
    if far.op != "const":
        far = ir.folded(test, {gap: ir.apply("*", shifted(count, -1), ir.const(side))})
    differs = ir.apply("!=", ir.folded(test, {gap: signed}), far)
    last = ir.reduce("greatest", (ir.loop(distance, ir.ZERO, count),), ir.choose(differs, distance, ir.ZERO))
    return ir.apply("*", shifted(last, 1), ir.const(side)), far


def summands(node: Node, mixed: Callable[[Node], bool], states: frozenset[Node]) -> Iterator[Node]:
    """Terms that add up to the node, which is opened as far as it is `mixed`. `states` holds the indices that vary."""

    def free(part: Node) -> bool:
        return not part.indices & states

    def each(part: Node, wrap: Callable[[Node], Node]) -> Iterator[Node]:
        return map(wrap, summands(part, mixed, states))

    match node if mixed(node) else None:
        case Node("+" | "-", (a, b)):
            yield from summands(a, mixed, states)
            yield from each(b, lambda term: term if node.op == "+" else ir.apply("neg", term))
        case Node("neg", (a,)):
            yield from each(a, lambda term: ir.apply("neg", term))
        case Node("real", (a,)) if a.op in ("+", "-", "neg", "*", "if"):
            yield from summands(ir.real(a), mixed, states) if a.type == ir.INT else [node]
        case Node("*" | "/", (a, b)) if free(b):
            yield from each(a, lambda term: ir.apply(node.op, term, b))
        case Node("*", (a, b)) if free(a):
            yield from each(b, lambda term: ir.apply("*", a, term))
        case Node("if", (test, a, b)) if free(test):
            yield from each(a, lambda term: ir.choose(test, term, _NOTHING))
            yield from each(b, lambda term: ir.choose(test, _NOTHING, term))
        case Node("sum", (*steps, body)) if all(map(free, steps)):
            yield from each(body, lambda term: ir.reduce("sum", tuple(steps), term))
        case Node("check", (condition, value)) if not mixed(condition):
            yield from [node.having(condition, _NOTHING), *summands(value, mixed, states)]
        case Node("log", (Node("exp", (a,)),)):
            yield from summands(a, mixed, states)
        case Node(
            "log", (Node("*" | "/" as op, (a, b)),)
        ):  # a factor below 0 gives NaN, which the ground graph answers
            logs = ir.apply("+" if op == "*" else "-", ir.apply("log", a), ir.apply("log", b))
            yield from summands(logs, mixed, states)
        case Node("log", (Node("check", (Node(">=", (a, zero)), value)),)) if a == value and zero == _NOTHING:
            yield from summands(ir.apply("log", value), mixed, states)
        case _ if node != _NOTHING:
            yield node
