"""A short axis written out: `on[n, M]` becomes M variables along `n`, so that factors may cross both axes.

That makes a scan of a factorial model, of coupled chains, and of a narrow strip of a grid.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.ir.terms import Term
from fgc.compiler.ir.unrolling import unrolled
from fgc.compiler.schedule.placing import Score, Unscheduled, passes, subscripts
from fgc.compiler.schema import Axis, Field


@dataclass(frozen=True, kw_only=True)
class Strand(Field):
    """The entries of `whole` at one place of its short axis. It has the same name, and the other axes."""

    whole: Field
    number: int  # of the short axis, among those of `whole`
    place: int


@dataclass(frozen=True)
class ShortAxis:
    axis: Axis
    count: int
    sizes: tuple[tuple[str, int], ...]  # those that give the count

    @property
    def known(self) -> Mapping[Node, Node]:
        return {Node("size", ir.INT, (), name): ir.const(size) for name, size in self.sizes}

    def strands(self, field: Field) -> list[Field]:
        """Just the field, if it lacks the axis."""
        if self.axis not in field.axes:
            return [field]
        if len(others := tuple(axis for axis in field.axes if axis != self.axis)) + 1 < len(field.axes):
            raise Unscheduled(f"`{field.name}` lies twice along `{self.axis.name}`")
        number, common = field.axes.index(self.axis), (field.name, field.role, others, field.type)
        return [Strand(*common, whole=field, number=number, place=place) for place in range(self.count)]

    def localised(self, term: Term) -> Term:
        """The term with the sizes filled in, and any short reductions over different variables written out."""

        def filled(node: Node) -> Node:
            node = ir.folded(node, self.known)
            return unrolled(node) or node

        coefficient = filled(term.coefficient)
        if coefficient.type == ir.BOOL:  # of a global requirement
            coefficient = ir.choose(coefficient, ir.const(0.0), ir.const(-math.inf))
        steps, weight = tuple(map(filled, term.steps)), term.weight and filled(term.weight)
        return Term(term.factor, steps, coefficient, weight, filled(term.condition))

    def stranded(self, score: Score) -> Iterator[Score]:
        """One score for each pass through the loops that choose a place on the axis, reading strands."""
        score = score.having([ir.folded(part, self.known) for part in score.parts])
        if ir.FALSE in score.steps:
            return
        states = [state for state in ir.slots(*score.parts) if self.axis in state.detail.axes]
        places = {state: subscripts(state)[state.detail.axes.index(self.axis)] for state in states}
        for loop in (step for step in score.steps if step.op == "loop"):
            if any(loop.detail in place.indices for place in places.values()):
                if (
                    any(end.op != "const" for end in loop.args)
                    or loop.args[1].detail - loop.args[0].detail > self.count
                ):
                    raise Unscheduled(f"a loop along `{self.axis.name}` has no fixed range there")
                yield from (each for some in passes(score, loop) for each in self.stranded(some))
                return
        by = {state: self._state(state, place) for state, place in places.items()}
        score = score.having([ir.substitute(part, by) for part in score.parts])
        yield replace(score, steps=tuple(step for step in score.steps if step != ir.TRUE))

    def _state(self, state: Node, place: Node) -> Node:
        if place.op != "const" or not 0 <= place.detail < self.count:
            raise Unscheduled(f"a subscript on the axis `{self.axis.name}` is not fixed")
        number, along = state.detail.axes.index(self.axis), subscripts(state)
        strand = self.strands(state.detail)[place.detail]
        return Node("state", ir.INT, (state.args[0], *along[:number], *along[number + 1 :]), strand)


def whole(field: Field) -> Field:
    return field.whole if isinstance(field, Strand) else field
