"""A front end for numba that lowers a kernel, and all that it calls, in one pass over their syntax trees.

numba's own goes through bytecode, SSA and type inference, makes a library of each function that is called, and leaves
LLVM several times the instructions. Kernels are plain enough to do without: assignments, `if`, `while`, calls by
position, and `for` over a range, an array, a tuple or their `enumerate`. Under NUMBA_BOUNDSCHECK numba's own front end
is used, and so the tests compare the two.

A variable has the type of its last assignment. Where paths join, its types are unified, as by numba; a loop whose body
widens one is lowered again. A test whose result is known from the types, such as `x is None`, has only one branch.

In emitted code, the parts into which the array `work` is divided must not overlap, and a read-only argument must
overlap no result.
"""

from __future__ import annotations

import ast
import inspect
import math
import operator
import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import callconv, cgutils, errors, types

from fgc.base.operations import Operations, Value, from_leaves, leaves, non_literal, tuple_of

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Invert: operator.invert,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_SHORT, _MOST_COPIES = 4, 16  # passes of a loop that is unrolled; of a nest of them
_STATUS = ir.IntType(32)  # as in numba's calling convention: 0, or the code of an exception

Scope = dict[Hashable, Value]  # by name. A Value without `llvm` is on the stack, in the slot for its name and type


class _Path(NamedTuple):
    """An unfinished block, and the variables at its end."""

    block: Any
    scope: Scope


class Module:
    """The functions of one LLVM module. Each is lowered once for the types of its arguments."""

    def __init__(self, context: Any, llvm: Any) -> None:
        self.context, self.llvm = context, llvm
        self._lowered: dict[Hashable, tuple[Any, Any]] = {}

    def function(
        self, function: Any, kinds: tuple[Any, ...], *, inline: bool, emitted: bool = False
    ) -> tuple[Any, Any]:
        """(LLVM's function, the type of its result). It takes the places of a result and an exception, and leaves."""
        if (function, kinds) not in self._lowered:
            places = cgutils.voidptr_t, callconv.excinfo_ptr_t.as_pointer()
            given = leaves(from_leaves(kind, repeat(None)) for kind in kinds)
            shape = ir.FunctionType(_STATUS, [*places, *(self.context.get_value_type(leaf.type) for leaf in given)])
            llvm = ir.Function(self.llvm, shape, self.llvm.get_unique_name(f"fgc.{function.__name__}"))
            llvm.linkage = "internal"
            if inline:
                llvm.attributes.add("alwaysinline")
            try:
                self._lowered[function, kinds] = llvm, _Lowering(self, llvm, function, emitted).function(kinds)
            except Exception as error:
                error.add_note(f"in {function.__module__}.{function.__name__}")
                raise
        return self._lowered[function, kinds]

    def call(
        self, builder: Any, callee: tuple[Any, Any], arguments: Sequence[Value], then: Callable[[], object] = tuple
    ) -> Value:
        """`then` writes what follows the call even if it raises."""
        llvm, kind = callee
        result = cgutils.alloca_once(builder, self.context.get_value_type(kind))
        places = builder.bitcast(result, cgutils.voidptr_t), builder.function.args[1]
        status = builder.call(llvm, [*places, *(leaf.llvm for leaf in leaves(arguments))])
        then()
        if sum(isinstance(block.terminator, ir.Ret) for block in llvm.blocks) > 1:  # it can raise
            with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, status)):
                builder.ret(status)
        return Operations(self.context, builder).typed(builder.load(result), kind)


@cache
def _syntax(function: Any) -> ast.FunctionDef:
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(tree, ast.FunctionDef)
    return tree


def _is_constant(node: ast.expr) -> bool:
    """Whether Python folds it, as `-1` or `2**-30`."""
    match node:
        case ast.UnaryOp(_, operand):
            return _is_constant(operand)
        case ast.BinOp(left, _, right):
            return _is_constant(left) and _is_constant(right)
    return isinstance(node, ast.Constant)


def _assigned(nodes: Sequence[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Name(name):
                yield name
            case ast.Assign(parts) | ast.Tuple(parts):
                yield from _assigned(parts)
            case ast.AugAssign(target) | ast.AnnAssign(target):
                yield from _assigned([target])
            case ast.For(target, _, body, otherwise):
                yield from _assigned([target, *body, *otherwise])
            case ast.If(_, body, otherwise) | ast.While(_, body, otherwise):
                yield from _assigned([*body, *otherwise])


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


class _Lowering:
    """Lowers one function's syntax tree to LLVM."""

    def __init__(self, module: Module, llvm: Any, function: Any, emitted: bool) -> None:
        self._module, self._llvm, self._tree, self._emitted = module, llvm, _syntax(function), emitted
        self._globals = function.__builtins__ | function.__globals__ | inspect.getclosurevars(function).nonlocals
        self._builder = ir.IRBuilder(llvm.append_basic_block())
        self._do = Operations(module.context, self._builder)
        self._scope: Scope = {}
        self._slots: dict[Hashable, dict[Any, Any]] = defaultdict(dict)  # by name and type
        self._jumps: dict[type, list[_Path]] = {ast.Return: [], ast.Break: [], ast.Continue: []}

    def function(self, kinds: Sequence[Any]) -> Any:
        """Returns the type of the result."""
        builder, result, given = self._builder, self._llvm.args[0], iter(self._llvm.args[2:])
        for parameter, kind in zip(self._tree.args.args, kinds, strict=True):
            self._scope[parameter.arg] = from_leaves(kind, given)
        self._block([*self._tree.body, ast.Return(None)])
        self._join(self._jumps[ast.Return])
        found = self._variable("return")
        value = self._do.cast(found, non_literal(found.type))
        builder.store(value, builder.bitcast(result, value.type.as_pointer()))
        builder.ret(_STATUS(0))
        return non_literal(found.type)

    def _block(self, statements: Sequence[ast.stmt]) -> list[_Path]:
        """Returns the path that reaches its end, if one does."""
        return [self._here()] if all(map(self._statement, statements)) else []

    def _statement(self, node: ast.stmt) -> bool:
        """Whether the next one is reached."""
        match node:
            case ast.Assign(targets, expression):
                value = self._value(expression)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target, _, expression) if expression:
                self._assign(target, self._value(expression))
            case ast.AugAssign(ast.Subscript(array, place), op, expression):
                entry = self._value(array), self._value(place)
                old = self._do.apply(operator.getitem, *entry)
                self._do.apply(operator.setitem, *entry, self._operate(op, old, self._value(expression)))
            case ast.AugAssign(target, op, expression):
                self._assign(target, self._operate(op, self._value(target), self._value(expression)))
            case ast.If(test, body, otherwise):
                return self._branch(self._value(test), partial(self._block, body), partial(self._block, otherwise))
            case ast.While(test):
                return self._loop(node, partial(self._value, test), lambda: None)
            case ast.For():
                return self._for(node)
            case ast.Return(expression):
                value = self._value(expression or ast.Constant(None))
                self._jumps[ast.Return].append(_Path(self._builder.block, {"return": value}))
                return False
            case ast.Break() | ast.Continue():
                self._jumps[type(node)].append(self._here())
                return False
            case ast.Expr(ast.Constant()) | ast.Pass():
                pass
            case ast.Expr(expression):
                self._value(expression)
            case _:
                raise errors.UnsupportedError(f"a kernel cannot say `{ast.unparse(node)}`")
        return True

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self._scope[name] = value
            case ast.Subscript(array, place):
                self._do.apply(operator.setitem, self._value(array), self._value(place), value)
            case ast.Attribute(record, name):
                self._do.set_attribute(self._value(record), name, value)
            case ast.Tuple(parts):
                members = [self._do.apply(operator.getitem, value, self._do.constant(k)) for k in range(len(parts))]
                for part, member in zip(parts, members, strict=True):
                    self._assign(part, member)
            case _:
                raise errors.UnsupportedError(f"a kernel cannot assign to `{ast.unparse(target)}`")

    def _for(self, node: ast.For) -> bool:
        """Lowers a `for` as a `while` over a counter, whose name is the node."""
        builder, do = self._builder, self._do
        ends, item = self._counting(node.iter)
        kind = do.signature(do.constant(range).type, ends).return_type.dtype
        given = [do.cast(end, kind) for end in ends]
        zero, one = given[0].type(0), given[0].type(1)
        first, stop, step = (zero, given[0], one) if len(given) == 1 else (*given, one)[:3]
        self._scope[node] = Value(first, kind)

        def going() -> Value:
            counter = self._variable(node).llvm
            below = builder.icmp_signed("<", counter, stop)
            if step is not one:
                below = builder.select(
                    cgutils.is_neg_int(builder, step), builder.icmp_signed(">", counter, stop), below
                )
            return Value(below, types.boolean)

        def advance() -> None:
            counter = self._variable(node)
            self._assign(node.target, item(counter))
            self._scope[node] = Value(builder.add(counter.llvm, step, flags=["nsw"]), kind)

        passes = ends[0].type.literal_value if not ends[1:] and isinstance(ends[0].type, types.Literal) else math.inf
        short = passes <= _SHORT and passes * _copies(node.body) <= _MOST_COPIES
        return self._loop(node, going, advance, _loop_hints(builder.module, short=short) if self._emitted else None)

    def _counting(self, node: ast.expr) -> tuple[list[Value], Callable[[Value], Value]]:
        """(the arguments of a range, the item at each of its numbers)."""
        match node:
            case ast.Call(ast.Name("range"), ends):
                return self._values(ends), lambda k: k
            case ast.Call(ast.Name("enumerate"), [items]):
                count, item = self._counting(items)
                assert len(count) == 1, "a range with a start is not enumerated"
                return count, lambda k: tuple_of([k, item(k)])
        whole = self._value(node)
        if isinstance(whole.type, types.RangeType):
            return [self._do.attribute(whole, name) for name in ("start", "stop", "step")], lambda k: k
        unsigned = types.uintp if isinstance(whole.type, types.Array) else types.intp  # which never wraps around
        return [self._do.apply(len, whole)], lambda k: self._do.apply(operator.getitem, whole, Value(k.llvm, unsigned))

    def _loop(
        self, node: ast.For | ast.While, going: Callable[[], Value], advance: Callable[[], None], hints: Any = None
    ) -> bool:
        builder, blocks, entry, outer = self._builder, self._llvm.blocks, self._here(), self._jumps
        carried: Scope = {
            name: Value(None, non_literal(value.type), value.region)
            for name in (*_assigned([node]), node)
            if (value := entry.scope.get(name))
        }
        before, exits = len(blocks), []

        def body() -> list[_Path]:
            advance()
            self._jumps[ast.Continue] += self._block(node.body)
            return []

        while True:
            self._jumps = {kind: [] for kind in outer}
            head = builder.append_basic_block()
            self._resume(_Path(head, entry.scope | carried))
            exits = self._fork(going(), body, lambda: [self._here()])
            latch = self._here() if self._join(self._jumps[ast.Continue]) else None
            # A variable that the body is the first to assign may be read in a later pass, or after the loop.
            new = {
                name: Value(None, non_literal(value.type), value.region)
                for name, value in (latch.scope if latch else {}).items()
                if name in carried or name not in entry.scope
            }
            wider = carried | {
                name: self._do.common([carried.get(name, kind), kind]) or kind
                for name, kind in new.items()
                if name in carried or self._slots[name].keys() - {kind.type}
            }
            if wider == carried:
                break
            del blocks[before:]
            carried = wider
        self._jump(entry, carried, head)
        if latch and (back := self._jump(latch, new | carried, head)) and hints:
            back.set_metadata("llvm.loop", hints)
        outer[ast.Return] += self._jumps[ast.Return]
        breaks, self._jumps = [_Path(block, new | scope) for block, scope in self._jumps[ast.Break]], outer
        for block, scope in exits:
            self._resume(_Path(block, new | scope))
            breaks += self._block(node.orelse)
        return self._join(breaks)

    def _here(self) -> _Path:
        return _Path(self._builder.block, self._scope.copy())

    def _resume(self, path: _Path) -> None:
        self._builder.position_at_end(path.block)
        self._scope = path.scope.copy()

    def _fork(self, test: Value, then: Callable[[], list[_Path]], otherwise: Callable[[], list[_Path]]) -> list[_Path]:
        if isinstance(test.type, types.BooleanLiteral):
            return then() if test.type.literal_value else otherwise()
        scope, blocks, paths = self._scope, [self._builder.append_basic_block() for _ in range(2)], []
        self._builder.cbranch(self._do.cast(test, types.boolean), *blocks)
        for block, branch in zip(blocks, (then, otherwise), strict=True):
            self._resume(_Path(block, scope))
            paths += branch()
        return paths

    def _branch(self, test: Value, then: Callable[[], list[_Path]], otherwise: Callable[[], list[_Path]]) -> bool:
        return self._join(self._fork(test, then, otherwise))

    def _join(self, paths: Sequence[_Path]) -> bool:
        """Goes on where they meet, if there are any. A variable whose types do not unify is forgotten."""
        if len(paths) > 1:
            after, scope = self._builder.append_basic_block(), {}
            for name in {name: None for path in paths for name in path.scope}:
                values = [path.scope.get(name) for path in paths]
                same = all(value is values[0] for value in values)
                if joined := values[0] if same else self._do.common([value for value in values if value]):
                    scope[name] = joined
            for path in paths:
                self._jump(path, scope, after)
            paths = [_Path(after, scope)]
        for path in paths:
            self._resume(path)
        return bool(paths)

    def _jump(self, path: _Path, scope: Scope, target: Any) -> Any:
        """Ends a path, with each variable in the slot in which the target's scope has it."""
        self._resume(path)
        for name, wanted in scope.items():
            value = path.scope.get(name)
            if wanted.llvm is None and value and value[:2] != wanted[:2] and self._do.common([value, wanted]):
                self._builder.store(self._do.cast(self._variable(name), wanted.type), self._slot(name, wanted.type))
        return self._builder.branch(target)

    def _slot(self, name: Hashable, kind: Any) -> Any:
        if kind not in self._slots[name]:
            self._slots[name][kind] = cgutils.alloca_once(self._builder, self._module.context.get_value_type(kind))
        return self._slots[name][kind]

    def _variable(self, name: Hashable) -> Value:
        llvm, kind, region = value = self._scope[name]
        if llvm is None:
            return self._do.typed(self._builder.load(self._slot(name, kind)), kind)._replace(region=region)
        return value

    def _values(self, nodes: Sequence[ast.expr]) -> list[Value]:
        found: list[Value] = []
        for node in nodes:
            found += self._value(node.value).llvm if isinstance(node, ast.Starred) else [self._value(node)]
        return found

    def _value(self, node: ast.expr) -> Value:
        do = self._do
        match node:
            case ast.Name(name):
                return self._variable(name) if name in self._scope else do.constant(self._globals[name])
            case ast.Constant(constant):
                return do.constant(constant)
            case ast.UnaryOp() | ast.BinOp() if _is_constant(node):
                return do.constant(eval(ast.unparse(node)))
            case ast.Attribute(owner, name):
                return do.attribute(self._value(owner), name)
            case ast.Tuple(members):
                return tuple_of(self._values(members))
            case ast.Slice(low, high, step):
                ends = [low or ast.Constant(None), high or ast.Constant(None), *([step] if step else [])]
                return do.apply(slice, *self._values(ends))
            case ast.Subscript(array, place):
                whole = self._value(array)
                if isinstance(whole.type, types.BaseTuple) and isinstance(place, ast.Slice):
                    return tuple_of(eval(f"members[{ast.unparse(place)}]", self._globals, {"members": whole.llvm}))
                return do.apply(operator.getitem, whole, self._value(place))
            case ast.UnaryOp(op, operand):
                return self._operate(op, self._value(operand))
            case ast.BinOp(left, op, right):
                return self._operate(op, self._value(left), self._value(right))
            case ast.Compare(left, ops, others):
                return self._compare(self._value(left), ops, others)
            case ast.BoolOp(op, [first, *rest]):
                found, later = self._value(first), partial(self._value, ast.BoolOp(op, rest) if rest[1:] else rest[0])
                choices = (later, lambda: found) if isinstance(op, ast.And) else (lambda: found, later)
                return self._either(found, *choices)
            case ast.IfExp(test, then, otherwise):
                return self._either(self._value(test), partial(self._value, then), partial(self._value, otherwise))
            case ast.Call(keywords=[]):
                return self._call(node)
        raise errors.UnsupportedError(f"a kernel cannot say `{ast.unparse(node)}`")

    def _operate(self, op: ast.AST, *operands: Value) -> Value:
        return self._do.apply(_OPERATORS[type(op)], *operands)

    def _compare(self, left: Value, ops: Sequence[ast.cmpop], others: Sequence[ast.expr]) -> Value:
        found = self._operate(ops[0], left, right := self._value(others[0]))
        return (
            self._either(found, lambda: self._compare(right, ops[1:], others[1:]), lambda: found) if ops[1:] else found
        )

    def _either(self, test: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        """The value of a conditional expression. Only the branch that is chosen is evaluated."""
        scope, name = self._scope, object()

        def path(choice: Callable[[], Value]) -> list[_Path]:
            value = choice()
            return [_Path(self._builder.block, {name: value})]

        self._branch(test, partial(path, then), partial(path, otherwise))
        found, self._scope = self._variable(name), scope
        return found

    def _call(self, node: ast.Call) -> Value:
        function, arguments = self._value(node.func), self._values(node.args)
        if isinstance(function.type, types.Dispatcher):
            kernel, kinds = function.type.dispatcher, tuple(non_literal(each.type) for each in arguments)
            callee = self._module.function(kernel.py_func, kinds, inline="forceinline" in kernel.targetoptions)
            return self._module.call(self._builder, callee, arguments)
        found = self._do.call(function.type, *arguments)
        if not (self._emitted and isinstance(found.type, types.CPointer)):
            return found
        given = isinstance(node.args[0], ast.Name) and node.args[0].id != "work"  # results may be one array
        own = "results" if given and getattr(arguments[0].type, "mutable", False) else f"line {node.lineno}"
        return found._replace(region=arguments[0].region or own)
