"""Typed values of LLVM, and the operations on them from which `one_pass` builds a kernel.

numba types and lowers each operation, so it means what it would under `njit`. The commonest are written directly, as
the few instructions to which numba's many would be reduced.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, errors, types

from fgc.base.simd import DATA, SHAPE


class Value(NamedTuple):
    llvm: Any  # of a tuple, its members' Values, since LLVM is slow over large structures
    type: Any
    region: str | None = None  # of a pointer: no other region shares memory with it


def non_literal(kind: Any) -> Any:
    """The type of a variable that holds a value of this type: that of the literal 1 is int64."""
    return kind.literal_type if isinstance(kind, types.Literal) else kind


def tuple_of(members: Sequence[Value]) -> Value:
    return Value(tuple(members), types.Tuple([non_literal(member.type) for member in members]))


def leaves(values: Iterable[Value]) -> Iterator[Value]:
    """The values with every tuple replaced by its members."""
    for value in values:
        yield from leaves(value.llvm) if isinstance(value.type, types.BaseTuple) else [value]


def from_leaves(kind: Any, found: Iterator[Any]) -> Value:
    members = isinstance(kind, types.BaseTuple)
    return Value(tuple(from_leaves(each, found) for each in kind) if members else next(found), kind)


@cache
def _function_type(typing: Any, function: Any) -> Any:
    return typing.resolve_value_type(function)


@cache
def _signature(typing: Any, function: Any, kinds: tuple[Any, ...]) -> Any:
    """None if the function takes no such arguments."""
    with suppress(errors.TypingError):
        return typing.resolve_function_type(function, kinds, {})


def _region_tag(module: Any, region: str) -> Any:
    """LLVM takes accesses of different types never to overlap, so each region is given a type."""
    zero = ir.IntType(64)(0)
    kind = module.add_metadata([region, module.add_metadata(["regions"]), zero])
    return module.add_metadata([kind, kind, zero])


class Operations:
    """Operations on values, which are written where the builder stands."""

    def __init__(self, context: Any, builder: Any) -> None:
        self._context, self._typing, self._builder = context, context.typing_context, builder
        self._lowerings: dict[tuple[Any, Any], Any] = {}
        self._tag = cache(partial(_region_tag, builder.module))

    def constant(self, constant: Any) -> Value:
        if type(constant) is tuple:
            return tuple_of(list(map(self.constant, constant)))
        kind = types.literal(constant) if type(constant) in (int, bool) else self._typing.resolve_value_type(constant)
        if isinstance(kind, types.Callable | types.Module):
            return Value(self._context.get_dummy_value(), kind)
        return self.typed(self._context.get_constant_generic(self._builder, non_literal(kind), constant), kind)

    def typed(self, llvm: Any, kind: Any) -> Value:
        if isinstance(kind, types.BaseTuple):
            llvm = tuple(self.typed(self._builder.extract_value(llvm, k), each) for k, each in enumerate(kind))
        return Value(llvm, kind)

    def cast(self, value: Value, kind: Any) -> Any:
        """LLVM's value, as that type."""
        if isinstance(value.type, types.BaseTuple):
            members = [self.cast(member, each) for member, each in zip(value.llvm, kind, strict=True)]
            return self._context.make_tuple(self._builder, kind, members)
        own = non_literal(value.type)
        return value.llvm if kind in (own, value.type) else self._context.cast(self._builder, value.llvm, own, kind)

    def common(self, values: Sequence[Value]) -> Value | None:
        """The type and region of a variable that may hold any of them, if there is one."""
        kinds = list(dict.fromkeys(non_literal(each.type) for each in values))
        regions = {each.region for each in values}
        kind = self._typing.unify_types(*kinds) if kinds[1:] else kinds[0]
        if kind is None or isinstance(kind, types.Optional):
            return None
        return Value(None, kind, None if len(regions) > 1 else regions.pop())

    def attribute(self, owner: Value, name: str) -> Value:
        kind = owner.type
        if isinstance(kind, types.Module):
            return self.constant(getattr(kind.pymod, name))
        if isinstance(kind, types.BaseNamedTuple):
            field: Value = owner.llvm[kind.fields.index(name)]
            return field
        own = self._typing.resolve_getattr(kind, name)
        return self.typed(
            self._context.get_getattr(kind, name)(self._context, self._builder, kind, owner.llvm, name), own
        )

    def set_attribute(self, record: Value, name: str, value: Value) -> None:
        signature = self._typing.resolve_setattr(record.type, name, non_literal(value.type))
        self._context.get_setattr(name, signature)(self._builder, (record.llvm, self.cast(value, signature.args[1])))

    def signature(self, function: Any, arguments: Sequence[Value]) -> Any:
        """The signature of a call of a function's type. Few functions need to know a literal."""
        given = tuple(each.type for each in arguments)
        literal = any(getattr(each, "prefer_literal", False) for each in getattr(function, "templates", ()))
        found = _signature(self._typing, function, given if literal else tuple(map(non_literal, given)))
        found = found or self._typing.resolve_function_type(function, given, {})
        if found is None:
            raise errors.TypingError(f"{function} does not take {given}")
        return found

    def apply(self, function: Any, *arguments: Value) -> Value:
        return self.call(_function_type(self._typing, function), *arguments)

    def call(self, kind: Any, *arguments: Value) -> Value:
        """Calls the function of that type."""
        if isinstance(kind, types.Function) and (found := self._directly(kind.typing_key, *arguments)):
            return found
        signature = self.signature(kind, arguments)
        if any(isinstance(each, types.StarArgTuple | types.StarArgUniTuple) for each in signature.args):
            arguments = (tuple_of(arguments),)
        values = [self.cast(value, each) for value, each in zip(arguments, signature.args, strict=True)]
        if (kind, signature) not in self._lowerings:
            self._lowerings[kind, signature] = self._context.get_function(kind, signature)
        return self.typed(self._lowerings[kind, signature](self._builder, values), signature.return_type)

    def _directly(self, function: Any, *arguments: Value) -> Value | None:
        match arguments:
            case [Value(members, types.BaseTuple()), Value(_, types.IntegerLiteral(literal_value=k))] if (
                function is operator.getitem
            ):
                member: Value = members[k]
                return member
            case [Value(_, types.Array() | types.CPointer()) as array, place, *stored] if function in (
                operator.getitem,
                operator.setitem,
            ):
                return self._access(array, list(leaves([place])), *stored)
            case [Value(array, types.Array())] if function is len:
                return Value(self._builder.extract_value(array, [SHAPE, 0]), types.intp)
            case [Value(_, types.float64) as x, Value(_, types.IntegerLiteral(literal_value=2))] if (
                function is operator.pow
            ):
                return self.apply(operator.mul, x, x)
            case [x, y] if function in (operator.is_, operator.is_not) and y.type == types.none:
                return self.constant(function(x.type, y.type))
            case [_, _, *_] if function in (max, min):
                order = operator.gt if function is max else operator.lt
                return reduce(lambda x, y: self._extremum(order, x, y), arguments)
        return None

    def _extremum(self, order: Any, x: Value, y: Value) -> Value:
        """The maximum or minimum of two values: as in Python, the first of the two unless the second surpasses it."""
        kind = self._typing.unify_types(non_literal(x.type), non_literal(y.type))
        x, y = (Value(self.cast(each, kind), kind) for each in (x, y))
        return Value(self._builder.select(self.apply(order, y, x).llvm, y.llvm, x.llvm), kind)

    def _access(self, array: Value, subscripts: list[Value], stored: Value | None = None) -> Value | None:
        """Loads or stores one entry, through a pointer or of a contiguous array."""
        builder, kind = self._builder, array.type
        if not all(isinstance(each.type, types.Integer) for each in subscripts):
            return None
        if isinstance(kind, types.CPointer):
            data, offset = array.llvm, self.cast(subscripts[0], types.intp)
        elif kind.layout == "C" and kind.aligned and kind.ndim == len(subscripts) and (kind.mutable or not stored):
            data, offset = builder.extract_value(array.llvm, DATA), None
            for axis, subscript in enumerate(subscripts):
                at, length = self.cast(subscript, types.intp), builder.extract_value(array.llvm, [SHAPE, axis])
                if subscript.type.signed and getattr(subscript.type, "literal_value", -1) < 0:
                    at = builder.select(cgutils.is_neg_int(builder, at), builder.add(at, length), at)
                offset = builder.add(builder.mul(offset, length), at) if axis else at
        else:
            return None
        place, model = builder.gep(data, [offset], inbounds=True), self._context.data_model_manager[kind.dtype]
        if stored:
            access = builder.store(model.as_data(builder, self.cast(stored, kind.dtype)), place)
        else:
            access = builder.load(place)
        if array.region:
            access.set_metadata("tbaa", self._tag(array.region))
        return stored or Value(model.from_data(builder, access), kind.dtype)
