"""The instances of a `for`: what a bare index runs over, and which instances its subscripts drop."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.checker.names import children, meaning
from fgc.compiler.checker.values import describe
from fgc.compiler.ir import Node
from fgc.compiler.schema import Axis
from fgc.grammar import syntax as s


@dataclass(frozen=True)
class Keep:
    """A condition under which a subscript is in range. If it is `index + shift` on the index's own axis, that too."""

    condition: Node
    index: Node | None = None
    shift: int = 0


@dataclass
class OpenLoop:
    """One `for`, while its body is being checked."""

    branch: int  # the number of `if` branches around it
    loops: list[Node] = field(default_factory=list)
    bare: dict[Node, Axis] = field(default_factory=dict)
    guard: Node = ir.TRUE
    guard_keeps: list[Keep] = field(default_factory=list)
    keeps: list[Keep] = field(default_factory=list)

    def keep(self, position: Node, axis: Axis, condition: Node) -> None:
        index, shift = _shifted(position)
        on_own_axis = index in self.bare and self.bare[index] == axis and axis.is_range
        self.keeps.append(Keep(condition, index, shift) if on_own_axis else Keep(condition))

    @property
    def passes(self) -> int:
        """How often its loops of constant length run, if no guard cuts them short."""
        known = [(low, stop) for low, stop in (loop.args for loop in self.loops) if low.op == stop.op == "const"]
        return math.prod(max(stop.detail - low.detail, 0) for low, stop in known) if self.guard == ir.TRUE else 1

    def steps(self, keeps: list[Keep]) -> tuple[Node, ...]:
        """The loops, narrowed, with each condition as early as it can be tested."""
        before, after = ([k.condition for k in part if k.index is None] for part in (self.guard_keeps, keeps))
        waiting = list(dict.fromkeys(c for whole in [*before, self.guard, *after] for c in ir.conjuncts(whole)))
        unbound = {loop.detail for loop in self.loops}
        steps: list[Node] = []
        for loop in self.loops:
            shifts = [0, *(k.shift for k in self.guard_keeps + keeps if k.index == loop.detail)]
            low, stop = loop.args
            steps.append(
                loop.having(ir.apply("-", low, ir.const(min(shifts))), ir.apply("-", stop, ir.const(max(shifts))))
            )
            unbound.remove(loop.detail)
            later: list[Node] = []
            for condition in waiting:  # one that can fail may rely on those before it
                (later if condition.indices & unbound or (later and condition.fallible) else steps).append(condition)
            waiting = later
        return tuple(steps)


def _shifted(node: Node) -> tuple[Node, int]:
    """(x, c) for `x + c`."""
    if node.op in ("+", "-") and node.args[1].op == "const":
        inner, shift = _shifted(node.args[0])
        return inner, shift + node.args[1].detail * (1 if node.op == "+" else -1)
    if node.op == "+" and node.args[0].op == "const":
        inner, shift = _shifted(node.args[1])
        return inner, shift + node.args[0].detail
    return node, 0


def axis_of_bare(index: s.Name, users: list[s.Node]) -> Axis:
    """The one axis on which the index stands alone as a subscript."""
    found: Axis | None = None
    waiting = users[::-1]
    while waiting:
        node = waiting.pop()
        waiting += reversed(list(children(node)))
        if not isinstance(node, s.Subscript):
            continue
        for subscript, axis in zip(node.indices, getattr(meaning(node.name), "axes", ()), strict=False):
            if axis is None or meaning(subscript) is not meaning(index):
                continue
            if found is not None and axis != found:
                message = f"`{index.id}` runs over {describe(found)}, but here it stands on {describe(axis)}"
                raise ModelError(message, subscript.span, f"write its range, as in `for {index.id} in {found.name}`")
            found = axis
    if found is None:
        hint = f"write its range, as in `for {index.id} in 0..9`"
        raise ModelError(f"`{index.id}` never stands alone as a subscript, so it has no range", index.span, hint)
    return found
