"""A front end for numba that lowers an emitted function in one pass over its syntax tree.

numba's own goes through bytecode, SSA and type inference to a fixed point, which takes seconds for 300 lines.
Emitted code needs none of that: a variable keeps the type of its first assignment, and every loop is over a `range`.
Operators and calls are still typed and lowered by numba, so the function means what it would under `njit`. Under
NUMBA_BOUNDSCHECK, `jit.emitted_kernel` uses that instead, and so the tests compare the two.

The parts into which the array `work` is divided must not overlap, and a read-only argument must overlap no result.
"""

from __future__ import annotations

import ast
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_SHORT, _MOST_COPIES = 4, 16  # passes of a loop that is unrolled; of a nest of them
_ARITHMETIC = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
_ORDERS = {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">=", operator.eq: "=="}


class _Value(NamedTuple):
    llvm: Any
    type: Any
    region: str | None = None  # of a pointer: no other region shares memory with it


def lowered(function: Callable[..., int]) -> Callable[..., int]:
    """A function of the same name and parameters, whose one line is an intrinsic that stands for the whole body."""

    def typed(_: Any, arguments: Any) -> Any:
        def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
            (tree,) = ast.parse(inspect.getsource(function)).body
            assert isinstance(tree, ast.FunctionDef)
            given = map(_Value, cgutils.unpack_tuple(builder, values[0]), arguments)
            return _Lowering(context, builder, function.__globals__).function(tree, list(given))

        return types.int64(arguments), build

    code, names = function.__code__, {"body": intrinsic(typed), "__name__": function.__module__}
    parameters = ", ".join(code.co_varnames[: code.co_argcount])
    exec(f"def {function.__name__}({parameters}):\n    return body(({parameters},))", names)
    stub: Callable[..., int] = names[function.__name__]
    return stub


@cache
def _resolved(typing: Any, function: Any, kinds: tuple[Any, ...]) -> tuple[Any, Any]:
    """(numba's type of the function, its signature for those arguments). Few functions need to know a literal."""
    kind = typing.resolve_value_type(function)
    plain = tuple(map(types.unliteral, kinds))
    signature = typing.resolve_function_type(kind, kinds if getattr(function, "_prefer_literal", False) else plain, {})
    assert signature is not None, (function, kinds)
    return kind, signature


def _loop_hints(module: Any, *, short: bool) -> Any:
    """One vector at a time, since more would double the time to compile. An unrolled loop would not vectorise."""
    hints = [
        ["llvm.loop.interleave.count", ir.IntType(32)(1)],
        ["llvm.loop.unroll.full" if short else "llvm.loop.unroll.disable"],
    ]
    node = module.add_metadata([*map(module.add_metadata, hints), str(len(module.metadata))])
    node.operands = (node, *node.operands[:-1])  # LLVM wants each loop's own node, which begins with itself
    return node


def _copies(statements: Sequence[ast.AST]) -> float:
    """The most that unrolling would make of one statement; infinitely many, if a loop is long."""
    found = 1.0
    for node in statements:
        match node:
            case ast.For(_, ast.Call(_, [ast.Constant(int(passes))]), body) if passes <= _SHORT:
                found = max(found, max(passes, 1) * _copies(body))
            case ast.For():
                return math.inf
            case ast.If(_, body, otherwise):
                found = max(found, _copies([*body, *otherwise]))
    return found


def _region_tag(module: Any, region: str) -> Any:
    """LLVM takes accesses of different types never to overlap, so each region is given a type."""
    zero = ir.IntType(64)(0)
    kind = module.add_metadata([region, module.add_metadata(["regions"]), zero])
    return module.add_metadata([kind, kind, zero])


class _Lowering:
    def __init__(self, context: Any, builder: Any, names: dict[str, Any]) -> None:
        self._context, self._builder, self._globals = context, builder, names
        self._variables: dict[str, _Value] = {}  # their places on the stack
        self._breaks: list[Any] = []
        self._exit = builder.append_basic_block("exit")

    def function(self, tree: ast.FunctionDef, arguments: Sequence[_Value]) -> Any:
        for parameter, value in zip(tree.args.args, arguments, strict=True):
            self._assign(ast.Name(parameter.arg), value)
        self._block(tree.body, self._exit)
        self._builder.position_at_end(self._exit)
        return self._cast(self._value(ast.Name("return")), types.int64)

    def _block(self, statements: Sequence[ast.stmt], following: Any) -> None:
        for statement in statements:
            self._statement(statement)
        if not self._builder.block.is_terminated:
            self._builder.branch(following)

    def _statement(self, node: ast.stmt) -> None:
        builder = self._builder
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(parts)):
                for target, value in zip(targets, list(map(self._value, parts)), strict=True):
                    self._assign(target, value)
            case ast.Assign(targets, expression):
                value = self._value(expression)
                for target in targets:
                    self._assign(target, value)
            case ast.AugAssign(target, op, expression):
                self._assign(target, self._call(_OPERATORS[type(op)], self._value(target), self._value(expression)))
            case ast.If(test, body, otherwise):
                *branches, after = (builder.append_basic_block() for _ in range(3))
                builder.cbranch(self._cast(self._value(test), types.boolean), *branches)
                for branch, statements in zip(branches, (body, otherwise), strict=True):
                    builder.position_at_end(branch)
                    self._block(statements, after)
                builder.position_at_end(after)
            case ast.For(target, ast.Call(ast.Name("range"), ends), body):
                self._loop(target, [self._cast(self._value(end), types.int64) for end in ends], body)
            case ast.Return(expression) if expression:
                self._assign(ast.Name("return"), self._value(expression))
                builder.branch(self._exit)
            case ast.Break():
                builder.branch(self._breaks[-1])
            case ast.Expr(expression):
                self._value(expression)
            case _:
                assert isinstance(node, ast.Pass), ast.dump(node)

    def _loop(self, target: ast.expr, ends: list[Any], statements: Sequence[ast.stmt]) -> None:
        builder, zero, one = self._builder, ir.IntType(64)(0), ir.IntType(64)(1)
        low, stop, step = (zero, ends[0], one) if len(ends) == 1 else (*ends, one)[:3]
        entry, (head, body, tail, after) = builder.block, (builder.append_basic_block() for _ in range(4))
        builder.branch(head)
        builder.position_at_end(head)
        counter = builder.phi(low.type)
        going = builder.icmp_signed("<", counter, stop)
        if step is not one:
            going = builder.select(builder.icmp_signed("<", step, zero), builder.icmp_signed(">", counter, stop), going)
        builder.cbranch(going, body, after)
        builder.position_at_end(body)
        self._assign(target, _Value(counter, types.int64))
        self._breaks.append(after)
        self._block(statements, tail)
        self._breaks.pop()
        builder.position_at_end(tail)
        counter.add_incoming(low, entry)
        counter.add_incoming(builder.add(counter, step, flags=["nsw"]), tail)
        short = (
            isinstance(stop, ir.Constant)
            and len(ends) == 1
            and stop.constant <= _SHORT
            and stop.constant * _copies(statements) <= _MOST_COPIES
        )
        builder.branch(head).set_metadata("llvm.loop", _loop_hints(builder.module, short=short))
        builder.position_at_end(after)

    def _assign(self, target: ast.expr, value: _Value) -> None:
        if isinstance(target, ast.Subscript):
            self._call(operator.setitem, self._value(target.value), self._value(target.slice), value)
            return
        assert isinstance(target, ast.Name)
        if target.id not in self._variables:
            kind = types.unliteral(value.type)
            place = cgutils.alloca_once(self._builder, self._context.get_value_type(kind))
            self._variables[target.id] = _Value(place, kind, value.region)
        place, kind, region = self._variables[target.id]
        assert region == value.region, target.id
        assert isinstance(kind, types.Float) or not isinstance(value.type, types.Float), target.id
        self._builder.store(self._cast(value, kind), place)

    def _value(self, node: ast.expr) -> _Value:
        match node:
            case ast.Name(name) if name in self._variables:
                return self._variables[name]._replace(llvm=self._builder.load(self._variables[name].llvm))
            case ast.Name() | ast.Attribute() | ast.Constant():
                constant = self._global(node)
                kind = (
                    types.literal(constant)
                    if type(constant) is int
                    else self._context.typing_context.resolve_value_type(constant)
                )
                return _Value(self._context.get_constant(types.unliteral(kind), constant), kind)
            case ast.Subscript(array, place):
                return self._call(operator.getitem, self._value(array), self._value(place))
            case ast.UnaryOp(op, operand):
                return self._call(_OPERATORS[type(op)], self._value(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._call(_OPERATORS[type(op)], self._value(left), self._value(right))
            case ast.Compare(left, [op, *ops], [middle, *rest]):
                return self._either(
                    ast.Compare(left, [op], [middle]), ast.Compare(middle, ops, rest), ast.Constant(False)
                )
            case ast.BoolOp(op, [first, *rest]):
                others = ast.BoolOp(op, rest) if rest[1:] else rest[0]
                return self._either(
                    first, *((others, ast.Constant(False)) if isinstance(op, ast.And) else (ast.Constant(True), others))
                )
            case ast.IfExp(test, then, otherwise):
                return self._either(test, then, otherwise)
        assert isinstance(node, ast.Call), ast.dump(node)
        found = self._call(self._global(node.func), *(arguments := list(map(self._value, node.args))))
        if not isinstance(found.type, types.CPointer):
            return found
        given = isinstance(node.args[0], ast.Name) and node.args[0].id != "work"  # results may be one array
        own = "results" if given and getattr(arguments[0].type, "mutable", False) else f"line {node.lineno}"
        return found._replace(region=arguments[0].region or own)

    def _global(self, node: ast.expr) -> Any:
        return node.value if isinstance(node, ast.Constant) else eval(ast.unparse(node), self._globals)

    def _either(self, test: ast.expr, *choices: ast.expr) -> _Value:
        """Only the one that is chosen is evaluated."""
        builder, ends = self._builder, []
        *branches, after = (builder.append_basic_block() for _ in range(3))
        builder.cbranch(self._cast(self._value(test), types.boolean), *branches)
        for branch, choice in zip(branches, choices, strict=True):
            builder.position_at_end(branch)
            ends.append((self._value(choice), builder.block))
        kind = self._context.typing_context.unify_types(*(types.unliteral(value.type) for value, _ in ends))
        with builder.goto_block(after):
            joined = builder.phi(self._context.get_value_type(kind))
        for value, block in ends:
            builder.position_at_end(block)
            joined.add_incoming(self._cast(value, kind), builder.block)
            builder.branch(after)
        builder.position_at_end(after)
        return _Value(joined, kind)

    def _call(self, function: Any, *arguments: _Value) -> _Value:
        if (found := self._directly(function, *arguments)) is not None:
            return found
        kind, signature = _resolved(self._context.typing_context, function, tuple(each.type for each in arguments))
        packed = any(isinstance(each, types.StarArgTuple | types.StarArgUniTuple) for each in signature.args)
        wanted = signature.args[0] if packed else signature.args
        values = [self._cast(value, each) for value, each in zip(arguments, wanted, strict=True)]
        if packed:
            values = [self._context.make_tuple(self._builder, wanted, values)]
        return _Value(self._context.get_function(kind, signature)(self._builder, values), signature.return_type)

    def _directly(self, function: Any, first: _Value | None = None, *rest: _Value) -> _Value | None:
        """The commonest operations, as the one instruction that numba would come to."""
        builder, kinds = self._builder, {types.unliteral(each.type) for each in (first, *rest) if each}
        if first and function in (operator.getitem, operator.setitem) and isinstance(first.type, types.CPointer):
            place, kind = builder.gep(first.llvm, [self._cast(rest[0], types.int64)], inbounds=True), first.type.dtype
            access = builder.store(self._cast(rest[1], kind), place) if rest[1:] else builder.load(place)
            access.set_metadata("tbaa", _region_tag(builder.module, str(first.region)))
            return _Value(access, kind)
        if not (first and len(rest) == 1 and kinds in ({types.int64}, {types.float64})):
            return None
        (kind,), operands = kinds, (first.llvm, rest[0].llvm)
        if function in _ARITHMETIC:
            return _Value(getattr(builder, "f" * (kind == types.float64) + _ARITHMETIC[function])(*operands), kind)
        compare = builder.fcmp_ordered if kind == types.float64 else builder.icmp_signed
        return _Value(compare(_ORDERS[function], *operands), types.boolean) if function in _ORDERS else None

    def _cast(self, value: _Value, kind: Any) -> Any:
        plain = types.unliteral(value.type)
        return value.llvm if kind in (plain, value.type) else self._context.cast(self._builder, value.llvm, plain, kind)
