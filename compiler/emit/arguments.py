"""What an emitted query takes from outside, and scores rewritten to read just that.

An `argument` node stands for an array or a number that the runtime supplies. Its detail is a node that says which:

| node | is |
| --- | --- |
| any array of `ir` | as `Inputs` gives it |
| window | an array from one of its cells on, less some at its end: the detail is (first, dropped) |
| a function of arrays | taken cell by cell, once, before the kernel runs |
| sizes, starts | [examples]: a size; where the cells of a name begin |
| evidence, likelihoods, given | of a hidden variable: see `evidence` |
| anything else | a number that is the same for all examples |
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce

from fgc.compiler import ir
from fgc.compiler.emit.stages import flattened
from fgc.compiler.ir import Node
from fgc.compiler.schedule.placing import POSITION, Score, Slot, Unscheduled, plate_index
from fgc.compiler.schedule.plates import Schedule, shared_sizes
from fgc.compiler.schedule.polynomials import difference
from fgc.compiler.schedule.strands import Strand
from fgc.compiler.schema import Field

EXAMPLE = Node("index", ir.INT, (), (-4, "example", None))
FIRST_SOFT = -4  # the evidence of the first cell that has likelihoods; later ones count down from it
_LITERAL = 32  # the largest constant of the text that is written into the code
_COSTLY = ("lgamma", "digamma", "log", "exp")
_LOOKED_UP = ("row", *ir.ON_TEXT)

Literals = Mapping[Node, int]  # the counts of labels that are written into the code


def argument(node: Node) -> Node:
    return Node("argument", node.type, (), node)


def cell(schedule: Schedule, field: Field) -> Node:
    """The place of a hidden variable's present entry among those of all examples."""
    numbers = range(len(schedule.axes)) if field.axes == schedule.axes else schedule.plates
    places = [(POSITION if n == schedule.rows else plate_index(n), ir.count(schedule.axes[n])) for n in numbers]
    if isinstance(field, Strand):
        assert schedule.short
        places.insert(field.number, (ir.const(field.place), ir.const(schedule.short.count)))
    found = flattened(places)
    return ir.apply("+", Node("start", ir.INT, (), field.name), found)


def unary(schedule: Schedule, slot: Slot, value: Node, *steps: Node) -> Score:
    """A score for each entry of a hidden variable."""
    along = schedule.rows is not None and slot.lag is not None
    stop = ir.count(schedule.axes[schedule.rows or 0]) if along else ir.ONE
    return Score(None, steps, value, frozenset([slot]), stop=stop)


def evidence(schedule: Schedule, slot: Slot) -> Score:
    """The mask of what is known of a variable, which counts if anything is `given`.

    A cell's `evidence` is its label; or below 0 and above FIRST_SOFT, nothing; or else names a row of `likelihoods`,
    which are logarithms.
    """
    name, nothing = slot.field.name, ir.const(0.0)
    label = ir.load(Node("evidence", ir.INT, (), name), cell(schedule, slot.field))
    row = ir.apply("*", ir.apply("-", ir.const(FIRST_SOFT), label), slot.count)
    soft = ir.load(Node("likelihoods", ir.REAL, (), name), ir.apply("+", row, slot.index))
    hard = ir.choose(ir.apply("==", label, slot.index), nothing, ir.const(-math.inf))
    value = ir.choose(ir.apply(">", label, ir.const(FIRST_SOFT)), nothing, soft)
    return unary(
        schedule, slot, ir.choose(ir.apply(">=", label, ir.ZERO), hard, value), Node("given", ir.BOOL, (), name)
    )


def _needed(steps: tuple[Node, ...]) -> tuple[Node, ...]:
    return tuple(step for step in steps if step != ir.TRUE)


class Lowering:
    """Rewrites nodes so that they read only indices, weights and arguments."""

    def __init__(self, schedule: Schedule, literals: Literals) -> None:
        self._fields, self._shared, self._literals = schedule.program.schema.fields, shared_sizes(schedule), literals

    def score(self, score: Score) -> Score:
        score = score.having([self(part) for part in score.parts])
        statistics = (replace(s, steps=_needed(s.steps)) for s in score.statistics if ir.FALSE not in s.steps)
        return replace(score, steps=_needed(score.steps), statistics=tuple(statistics))

    def __call__(self, node: Node) -> Node:
        if node in self._literals:
            return ir.const(self._literals[node])
        match node:
            case Node("const"):
                small = node.type == ir.BOOL or (node.type == ir.INT and abs(node.detail) <= _LITERAL)
                return ir.const(node.detail) if node.type != ir.TEXT and (small or not node.named) else argument(node)
            case Node("size") if node.detail not in self._shared:
                return ir.load(argument(Node("sizes", ir.INT, (), node.detail)), EXAMPLE)
            case Node("size" | "count" | "key_count" | "length" | "given"):
                return argument(node)
            case Node("origin"):
                return self(Node("start", ir.INT, (), node.detail.name))
            case Node("start"):
                axes = self._fields[node.detail].axes
                if all(axis.sizes <= self._shared for axis in axes):
                    return self(reduce(partial(ir.apply, "*"), map(ir.count, axes), EXAMPLE))
                return ir.load(argument(Node("starts", ir.INT, (), self._twin(node).detail)), EXAMPLE)
            case Node("load", (array, address)):
                return ir.load(argument(array), self(address))
            case Node("direction", (address,)):
                return ir.load(argument(Node("direction", ir.REAL, (), node.detail)), self(address))
        if node.op in _LOOKED_UP and not (node.indices or node.by_example):
            return argument(node)
        if node.op in _LOOKED_UP or (node.op in _COSTLY and node.reads_data and not node.weighted):
            if (lifted := self._lifted(node)) is not None:
                return lifted
            if node.op in _LOOKED_UP:
                raise Unscheduled(
                    "a key, or a function of text, reads its arrays at places that are not a fixed offset apart"
                )
        args = [self(each) for each in node.args]
        if node.op == "if":
            return ir.choose(*args)
        if node.op == "check":
            return ir.check(args[0], args[1], node.detail)
        return ir.apply(node.op, *args) if node.op in ir.FUNCTIONS else node.having(*args)

    def _twin(self, start: Node) -> Node:
        """The start of the first name that has the same axes, which is the same number."""
        axes = self._fields[start.detail].axes
        return Node("start", ir.INT, (), next(name for name, field in self._fields.items() if field.axes == axes))

    def _lifted(self, node: Node) -> Node | None:
        """f(A[a], B[a + 1]) as f(A, B from 1 on)[a], which is worked out once for each cell of A."""
        loads, checks, waiting = list[Node](), list[Node](), list(node.args)
        while waiting:
            part = waiting.pop(0)
            if part.op == "load":
                loads.append(part)
            elif part.op == "check":
                checks.append(part)
                waiting.append(part.args[1])
            elif part.op in ir.FUNCTIONS or part.op in ir.ON_TEXT:
                waiting += part.args
            elif part.op != "const":
                return None
        places = [ir.rewrite(each.args[1], lambda p: self._twin(p) if p.op == "start" else None) for each in loads]
        offsets = [difference(place, places[0]) for place in places]
        known = [offset for offset in offsets if offset is not None]
        by_cell = all(any(part.op == "start" for part in place.walk()) for place in places)
        if not loads or len(known) < len(loads) or not (by_cell or len({each.args[0] for each in loads}) == 1):
            return None
        low, span = min(known), max(known) - min(known)
        arrays = {
            each: Node("window", each.type, each.args[:1], (offset - low, span)) if span else each.args[0]
            for each, offset in zip(loads, known, strict=True)
        }
        whole = ir.unchecked(ir.substitute(node, arrays))
        address = loads[known.index(low)].args[1]
        for each in (part for load in loads for part in load.args[1].walk() if part.op == "check"):
            address = ir.check(each.args[0], address, each.detail)
        found = ir.load(
            argument(Node("rows", ir.INT, whole.args, node.detail) if node.op == "row" else whole), self(address)
        )
        return reduce(lambda value, each: ir.check(self(each.args[0]), value, each.detail), checks, found)
