"""Rewrites a kernel's source so that its integers have 32 bits, as a GPU's registers do.

numba widens every integer to 64 bits, tests every index for a negative one, and divides to count a loop's turns. That
makes a kernel two or three times as long, on twice the registers. So in fgc's kernels:

- signed integers are int32, and `device.reserve` refuses an array that they could not index;
- an index, and each side of `//` and `%`, is never negative;
- the step of a `range` is positive, or a negative constant.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba.cuda import extending, types

F = TypeVar("F", bound=Callable[..., Any])


@extending.intrinsic  # type: ignore[untyped-decorator]
def _narrow(typing_context: Any, value: Any) -> Any:
    """An int64 as an int32, and anything else as it is."""
    result = types.int32 if types.unliteral(value) == types.int64 else value
    return result(value), lambda context, builder, _, arguments: context.cast(builder, *arguments, value, result)


@extending.intrinsic  # type: ignore[untyped-decorator]
def _index(typing_context: Any, base: Any, offset: Any) -> Any:
    """Their sum, as C takes it: it cannot overflow, so a constant offset becomes part of the instruction that loads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        terms = (context.cast(builder, *term, types.int32) for term in zip(arguments, signature.args, strict=True))
        return context.cast(builder, builder.add(*terms, flags=["nsw"]), types.int32, types.int64)

    return types.uint64(base, offset), generate


_HELPERS = {"_narrow": _narrow, "_index": _index, "_int32": np.int32, "_uint32": np.uint32}


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _each(change: Callable[[ast.expr], ast.expr], node: ast.expr) -> ast.expr:
    """The change to a node, or to each of its items if it is a tuple."""
    return ast.Tuple([change(item) for item in node.elts], ast.Load()) if isinstance(node, ast.Tuple) else change(node)


class _Narrowing(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        left, right = self.visit(node.left), self.visit(node.right)
        if isinstance(node.op, ast.FloorDiv | ast.Mod):
            return _call("_int32", ast.BinOp(_call("_uint32", left), node.op, _call("_uint32", right)))
        return _call("_narrow", ast.BinOp(left, node.op, right))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        return ast.Subscript(self.visit(node.value), _each(self._subscript, node.slice), node.ctx)

    def _subscript(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return _call("_index", self.visit(node.left), self.visit(node.right))
        return (
            node if isinstance(node, ast.Constant | ast.Slice) else _call("_index", self.visit(node), ast.Constant(0))
        )

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        value = _each(lambda item: _call("_narrow", self.visit(item)), node.value)
        return ast.Assign([self.visit(target) for target in node.targets], value)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        return self.visit_Assign(ast.Assign([node.target], value))

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        """`for x in range(...)`, as a `while`."""
        assert isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) == "range"
        given, i = [ast.unparse(argument) for argument in node.iter.args], f"_{node.lineno}"
        start, stop, step = ["0", *given, "1"] if len(given) == 1 else [*given, "1"][:3]
        setting, loop = ast.parse(
            f"{i}, {i}_stop = {start}, {stop}\n"
            f"while {i} {'>' if step.startswith('-') else '<'} {i}_stop:\n"
            f"    {ast.unparse(node.target)}, {i} = {i}, {i} + ({step})"
        ).body
        cast(ast.While, loop).body += node.body
        return [self.visit(setting), self.visit(loop)]


def narrowed(function: F) -> F:
    """The same function, with its integers in 32 bits."""
    lines, first = inspect.getsourcelines(function)
    [definition] = ast.parse(textwrap.dedent("".join(lines))).body
    assert isinstance(definition, ast.FunctionDef)
    ast.increment_lineno(definition, first - 1)
    definition.decorator_list, definition.body = [], _Narrowing().visit(ast.Module(definition.body, [])).body
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = _HELPERS | {name: cell.cell_contents for name, cell in cells}
    module = ast.parse(f"def enclosing({', '.join(closure)}): return {definition.name}")
    cast(ast.FunctionDef, module.body[0]).body.insert(0, definition)
    found: dict[str, Callable[..., F]] = {}
    exec(compile(ast.fix_missing_locations(module), inspect.getfile(function), "exec"), function.__globals__, found)
    rewritten = found["enclosing"](**closure)
    rewritten.__qualname__ = function.__qualname__
    return rewritten
