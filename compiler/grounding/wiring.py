"""Global terms on the ground: each operation becomes a layer of a circuit, with one node for each instance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Integers, Reals, distinct, offsets, runs
from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.circuit import Circuit, Gate
from fgc.compiler.emit.recipe import Recipe
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.families import unless_set
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.grounding.layout import Layout
from fgc.compiler.grounding.tables import Views, graph_of, lay
from fgc.compiler.ir import Node
from fgc.compiler.ir.terms import Term

_GATES = {
    "+": Gate.SUM,
    "*": Gate.MULTIPLY,
    "/": Gate.DIVIDE,
    "//": Gate.FLOOR_DIVIDE,
    "%": Gate.MODULO,
    "**": Gate.POWER,
    "==": Gate.EQUAL,
    "<": Gate.LESS,
    "<=": Gate.LESS_EQUAL,
    "not": Gate.NOT,
    "neg": Gate.NEGATE,
    "abs": Gate.ABS,
    "min": Gate.MIN,
    "max": Gate.MAX,
    "exp": Gate.EXP,
    "log": Gate.LOG,
    "sqrt": Gate.SQRT,
    **{name: Gate[name.upper()] for name in ("log1p", "expm1", "cos", "sin", "tanh", "Phi", "lgamma")},
    "if": Gate.IF,
    "sum": Gate.SUM,
    "least": Gate.MIN,
    "greatest": Gate.MAX,
    "clashes": Gate.CLASHES,
    **{op: Gate[op.upper()] for op in ir.TREES},
}
_NAN = ir.const(float("nan"))


def wire(terms: Sequence[Term], inputs: Inputs, layout: Layout, weight_at: Callable[[str], int]) -> Circuit:
    """`weight_at` gives the place in theta of a copy of a whole weight."""
    wiring = _Wiring(inputs, layout)
    frames: dict[tuple[Node, ...], Frame] = {}
    roots: dict[str, list[AnyIntegers]] = {
        name: [np.zeros(0, np.int32)] for name in ("factor", "address", "required", "term_origin")
    }
    addresses = []
    for number, term in enumerate(terms):
        wiring.term, wiring.evaluator.span = term, term.factor.span
        required = term.coefficient.type == ir.BOOL
        value = ir.choose(term.condition, term.coefficient, ir.TRUE if required else ir.const(0.0))
        address = ir.choose(term.condition, term.weight.args[0], ir.ZERO) if term.weight else ir.ZERO
        guard = unless_set(term.factor, inputs.batch)
        *steps, value, address = _renamed([*term.steps, *guard, value, address], {})
        if tuple(steps) not in frames:
            frames[tuple(steps)] = wiring.evaluator.through(wiring.evaluator.examples(), steps)
        frame = frames[tuple(steps)]
        roots["required" if required else "factor"].append(wiring.nodes(value, frame))
        if not required:
            roots["term_origin"].append(np.full(frame.count, number))
            addresses.append((term.weight, frame, term.weight and wiring.nodes(address, frame)))
    for weight, frame, nodes in addresses:  # only now do the weights have all their rows
        parts = [nodes, wiring.constant(weight_at(weight.detail), frame)] if weight else []
        roots["address"].append(wiring.layer(Gate.SUM, frame, parts) if parts else frame.full(-1))
    gate, constant, example, arity, child = (np.concatenate(column) for column in zip(*wiring.layers, strict=True))
    return Circuit(
        graph_of(layout, wiring.leaves),
        np.concatenate(wiring.values, dtype=np.float64),
        gate.astype(np.int8),
        constant.astype(np.float64),
        offsets(arity),
        child.astype(np.int32),
        example.astype(np.int32),
        origins=tuple(term.factor.span for term in terms),
        **{name: np.concatenate(parts).astype(np.int32) for name, parts in roots.items()},
    )


def _renamed(nodes: Sequence[Node], names: dict[Node, Node]) -> list[Node]:
    """The nodes with indices numbered by depth, so that a reduction that is written twice is one counter."""
    result = []
    for node in nodes:
        if node.op == "index":
            result.append(names[node])
            continue
        result.append(node.having(*_renamed(node.args, names)))
        if node.op == "loop":
            depth = 1 + max((name.detail[0] for name in names.values()), default=0)
            names = {**names, node.detail: Node("index", ir.INT, (), (depth, *node.detail.detail[1:]))}
            result[-1] = ir.loop(names[node.detail], *result[-1].args)
    return result


def _elementary(function: str, x: Node) -> Node:
    """`sigmoid` or `softplus`, in operations that have gates."""
    add, one = partial(ir.apply, "+"), ir.const(1.0)
    if function == "sigmoid":
        return ir.apply("/", one, add(one, ir.apply("exp", ir.apply("neg", x))))
    tail = ir.apply("exp", ir.apply("neg", ir.apply("abs", x)))
    return add(ir.apply("max", x, ir.const(0.0)), ir.apply("log", add(one, tail)))


class _Wiring:
    term: Term

    def __init__(self, inputs: Inputs, layout: Layout) -> None:
        self.evaluator, self.layout = Evaluator(inputs), layout
        self.layers: list[tuple[Array, ...]] = [(np.zeros(0, np.int64),) * 5]
        self.leaves: list[Views] = []
        self.values: list[Reals] = [np.zeros(0)]
        self._count = 0

    def layer(
        self, gate: Gate, frame: Frame, children: Any, constant: Any = 0.0, arity: Integers | None = None
    ) -> Integers:
        """`children` is a column for each argument or, with `arity`, all nodes' children one after another."""
        if arity is None:
            arity, children = frame.full(len(children)), np.array(children, np.int64).T.ravel()
        self.layers.append(
            (frame.full(gate), frame.full(constant), frame.full(frame.columns["example"]), arity, children)
        )
        self._count += frame.count
        return np.arange(self._count - frame.count, self._count)

    def constant(self, value: Any, frame: Frame) -> Integers:
        return self.layer(Gate.CONSTANT, frame, [], value)

    def nodes(self, node: Node, frame: Frame) -> Integers:
        if not frame.count:
            return np.zeros(0, np.int64)
        if ("wired", node) not in frame.known:
            narrowed = frame.narrowed(node) if node.op in ir.REDUCTIONS else None
            frame.known["wired", node] = (
                self._made(node, narrowed[0])[narrowed[1]] if narrowed else self._made(node, frame)
            )
        found: Integers = frame.known["wired", node]
        return found

    def _made(self, node: Node, frame: Frame) -> Integers:
        if node.is_static:
            return self.constant(self.evaluator.value(node, frame), frame)
        if not node.is_global:
            return self._leaf(node, frame)
        match node:
            case Node("int" | "real", (a,)):
                return self.nodes(a, frame)
            case Node("-", (a, b)):
                return self.nodes(ir.apply("+", a, ir.apply("neg", b)), frame)
            case Node(">" | ">=", (a, b)):
                return self.nodes(ir.apply(node.op.replace(">", "<"), b, a), frame)
            case Node("!=", (a, b)):
                return self.nodes(ir.apply("not", ir.apply("==", a, b)), frame)
            case Node("sigmoid" | "softplus", (a,)):
                return self.nodes(_elementary(node.op, a), frame)
            case Node("logsumexp", (*steps, body)):
                peak = ir.reduce("greatest", tuple(steps), body)
                *again, term = _renamed(
                    [*steps, body], {index: index for index in node.indices | {s.detail for s in steps}}
                )
                total = ir.reduce("sum", tuple(again), ir.apply("exp", ir.apply("-", term, peak)))
                return self.nodes(ir.apply("+", peak, ir.apply("log", total)), frame)
            case Node("all", (*steps, body)):
                broken = ir.reduce("sum", tuple(steps), ir.number(ir.apply("not", body)))
                return self.nodes(ir.apply("==", broken, ir.ZERO), frame)
            case Node("check", (condition, value)):
                if not condition.is_static:
                    return self.nodes(ir.choose(condition, value, _NAN), frame)
                self.evaluator.value(node.having(condition, ir.ZERO), frame)
                return self.nodes(value, frame)
            case Node("load", (array, address)):
                first = self.constant(sum(map(len, self.values)), frame)
                self.values.append(self.evaluator.inputs.array(array))
                return self.layer(
                    Gate.LOOKUP, frame, [self.layer(Gate.SUM, frame, [self.nodes(address, frame), first])]
                )
            case Node("if", (test, a, b)) if test.is_static:
                chosen: Array = self.evaluator.branched(
                    test, frame, lambda f: self.nodes(a, f), lambda f: self.nodes(b, f), ir.ZERO
                )
                return chosen
            case Node("if", (test, a, ir.FALSE)):
                return self.layer(Gate.MIN, frame, [self.nodes(test, frame), self.nodes(a, frame)])
            case Node("if", (test, ir.TRUE, b)):
                return self.layer(Gate.MAX, frame, [self.nodes(test, frame), self.nodes(b, frame)])
        if node.op in ir.REDUCTIONS:
            return self._reduction(node, frame)
        return self.layer(_GATES[node.op], frame, [self.nodes(argument, frame) for argument in node.args])

    def _reduction(self, node: Node, frame: Frame) -> Integers:
        terms = self.evaluator.through(frame.marked(), node.args[:-1])
        children, arity = self.nodes(node.args[-1], terms), np.bincount(terms.columns["origin"], minlength=frame.count)
        if node.op == "bracketing" and terms.count:
            self._check_triangle(node, terms)
        result, some, none = np.empty(frame.count, np.int64), np.flatnonzero(arity), np.flatnonzero(arity == 0)
        result[some] = self.layer(_GATES[node.op], frame.take(some), children, arity=arity[some])
        result[none] = self.constant(float(node.op in ir.TREES), frame.take(none))
        return result

    def _check_triangle(self, node: Node, terms: Frame) -> None:
        """The terms of a `bracketing` over n positions are n spans from the first, n - 1 from the next, and so on."""
        origin, first = terms.columns["origin"], terms.columns[node.args[0].detail]
        rows, row = distinct([origin, first])
        positions = np.bincount(origin[rows])
        if not np.array_equal(np.bincount(row), -runs(-positions, positions)):
            message = "`bracketing` needs a term for every span, by its first position and then its last"
            hint = "write `for i, j if i <= j`; to rule spans out, add a `require`"
            raise ModelError(message, self.evaluator.span, hint)

    def _leaf(self, node: Node, frame: Frame) -> Integers:
        term = replace(self.term, steps=(), coefficient=ir.real(node), weight=None, condition=ir.TRUE)
        recipe = Recipe(term, [key for key in frame.columns if isinstance(key, Node)], as_is=True)
        tables, views = lay(recipe, self.evaluator, frame, self.layout, 0)
        assert views is not None
        first = sum(len(earlier.base) for earlier in self.leaves)
        self.leaves.append(replace(views, base=views.base + sum(map(len, self.values))))
        self.values.append(np.zeros(tables.size))
        tables.evaluate(self.values[-1])
        return self.layer(Gate.LEAF, frame, [], first + np.arange(frame.count))
