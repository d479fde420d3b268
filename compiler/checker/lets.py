"""One `let` line, as a `Let`."""

from __future__ import annotations

from collections.abc import Callable

from fgc.base import limits
from fgc.base.errors import LimitError, ModelError
from fgc.compiler import ir
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.loops import axis_of_bare
from fgc.compiler.checker.names import Ref, children, meaning
from fgc.compiler.checker.subscripts import ZEROS
from fgc.compiler.checker.values import label
from fgc.compiler.ir.program import Let
from fgc.compiler.schema import Axis, Field
from fgc.grammar import syntax as s


def checked(checker: Expressions, line: s.Let, axis_of: Callable[[s.Node], Axis]) -> Let:
    if len(line.loops) > limits.AXES:
        raise LimitError(f"`{line.name.id}` has more than {limits.AXES} axes", line.name.span)
    users, axes, indices = [node for node in (line.guard, line.body) if node], [], []
    _refuse_variables(users)
    for loop in line.loops:
        axes.append(axis_of(loop.axis) if loop.axis else axis_of_bare(loop.index, users))
        indices.append(ir.index(loop.index.id, axes[-1]))
        checker.bound(meaning(loop.index), label(axes[-1], indices[-1], loop.span), loop.index)
    guard = checker.value(line.guard).static("a guard").truth() if line.guard else ir.TRUE
    body = checker.value(line.body)
    value = body.node if body.node.type == ir.BOOL else body.number()
    value = ir.choose(guard, value, ir.FALSE if value.type == ir.BOOL else ZEROS[value.type])
    return Let(line.name.id, tuple(axes), line.span, tuple(indices), guard, value)


def _refuse_variables(nodes: list[s.Node]) -> None:
    waiting = nodes[::-1]
    while waiting:
        waiting += reversed(list(children(node := waiting.pop())))
        if isinstance(node, Ref) and isinstance(node.meaning, Field) and node.meaning.role == "var":
            hint = "give it an axis, and subscript it by the variable where it is read; or write a `def`"
            raise ModelError(f"`{node.id}` is a variable with labels, which a `let` cannot read", node.span, hint)
