"""Derived arrays: functions of a whole matrix, which are worked out before the scores, once for each distinct argument.

| op | args | detail | is |
| --- | --- | --- | --- |
| derived | place, matrix, key, cell | a `Function` | the entry at that place of its value |
| origin | | a `Field` | as `start`, even where a variable has no column |
| recorded | | (a `Field`, names) | an array: for each cell, whether that of one of those names was observed |
| present | | a `Field` | an array: for each cell, how many entries of its row are `scored` |
| keyed | | a `Derivation` | an array: for each `cell`, the number of its argument |
| derivation | | a `Derivation` | an array: the values for all arguments, if they read no weight |

The `matrix` is written as the sum of its entries, over a loop for the row and one for the column. So an analysis sees
what it reads, and a rewrite changes that, as in any other expression. The `key` is a row that is written
likewise, and reads neither weights nor states. The `cell` is an integer that tells the instances apart.

numpy evaluates such a node as it stands. For kernels, `lowered` makes it an entry of one more weight.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from fgc.base import matrix_functions
from fgc.base.errors import Span
from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Factor


class Function(NamedTuple):
    name: str  # in base/matrix_functions.py

    def size(self, side: Node) -> Node:
        """The count of entries of one value."""
        return side * {"stationary": ir.ONE, "transitions": side, "whitening": 2 * side + 1}[self.name]

    @property
    def call(self) -> matrix_functions.MatrixFunction:
        found: matrix_functions.MatrixFunction = getattr(matrix_functions, self.name)
        return found


@dataclass(frozen=True, eq=False)
class Derivation:
    """One function of one matrix, for each pass through `steps`. Its values are [arguments, states, places]."""

    name: str  # no weight's
    span: Span
    function: Function
    matrix: Node
    key: Node
    cell: Node
    steps: tuple[Node, ...]
    condition: Node  # on states: where it fails, the matrix may have no entries

    @property
    def slots(self) -> tuple[Node, ...]:
        return ir.slots(self.matrix, self.condition)

    @property
    def side(self) -> Node:
        return self.matrix.args[0].args[1]

    @cached_property
    def varies(self) -> bool:
        """Whether instances may differ in their argument, other than by their states."""
        blank = dict.fromkeys(self.slots, ir.ZERO)
        parts = (ir.substitute(part, blank) for part in (self.matrix, self.key, self.condition))
        return any(part.indices or part.by_example for part in parts)

    def entry(self, place: Node) -> Node:
        """An entry of the derived array, as kernels read it."""
        number = ir.load(Node("keyed", ir.INT, (), self), self.cell) if self.varies else None
        for slot in self.slots:
            number = slot if number is None else number * ir.count(slot.detail.type) + slot
        address = place if number is None else number * self.function.size(self.side) + place
        if self.matrix.weighted:
            return Node("weight", ir.REAL, (address,), self.name)
        return ir.load(Node("derivation", ir.REAL, (), self), address)


def lowered(factors: tuple[Factor, ...]) -> tuple[tuple[Factor, ...], tuple[Derivation, ...]]:
    """(the factors with no `derived` node in their scores and statistics, what they read in its place)."""
    found: list[Derivation] = []
    return tuple(_lowered(factor, found) if factor.body.derives else factor for factor in factors), tuple(found)


def _lowered(factor: Factor, found: list[Derivation]) -> Factor:
    readings: dict[tuple[Any, ...], list[tuple[Node, ...]]] = {}  # the loops and tests around each

    def gather(node: Node, around: tuple[Node, ...]) -> None:
        if node.op == "derived":
            readings.setdefault((node.detail, *node.args[1:]), []).append(around)
        for at, argument in enumerate(node.args):
            if argument.derives:
                tests = (node.args[0], ir.apply("not", node.args[0]))[at - 1 : at] if node.op == "if" and at else ()
                gather(argument, (*around, *(node.args[:at] if node.op in ir.REDUCTIONS else tests)))

    def entry(node: Node) -> Node | None:
        return own[(node.detail, *node.args[1:])].entry(node.args[0]) if node.op == "derived" else None

    gather(factor.body, ())
    own, read = dict[tuple[Any, ...], Derivation](), partial(ir.rewrite, change=entry)
    for (function, matrix, key, cell), (first, *others) in readings.items():
        common = [step for step in first if all(step in each for each in others)]
        reached = _reaching([matrix, key, cell], factor.steps, common)
        found.append(Derivation(f"derived {len(found)}", factor.span, function, matrix, key, cell, *reached))
        own[function, matrix, key, cell] = found[-1]
    if (conditional := factor.conditional) is not None:
        conditional = replace(conditional, statistics=tuple(each.rewritten(read) for each in conditional.statistics))
    return replace(factor, body=read(factor.body), conditional=conditional)


def _reaching(parts: list[Node], outer: tuple[Node, ...], around: list[Node]) -> tuple[tuple[Node, ...], Node]:
    """(the steps to the instances, a condition on states), from the loops and tests around all readings."""
    needed = set[Node]().union(*(part.indices for part in parts))
    for step in reversed(around):
        needed |= step.indices if step.op == "loop" and step.detail in needed else set()
    steps, condition, bound = list(outer), ir.TRUE, {step.detail for step in outer if step.op == "loop"}
    for step in around:
        if step.op == "loop" and step.detail in needed:
            steps.append(step)
            bound.add(step.detail)
        elif step.op != "loop" and step.indices <= bound and step.is_static:
            steps.append(step)
        elif step.op != "loop" and step.indices <= bound and not step.weighted and parts[0].fallible:
            condition = ir.both(condition, step)
    return tuple(steps), condition
