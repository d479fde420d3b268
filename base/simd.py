"""An explicit vector type for numba. LLVM splits a vector that is wider than the machine's registers.

Arithmetic, bit and comparison operators work lane by lane; a scalar operand is cast to the vector's element type.
Comparisons give masks, for `select`, `&`, `|`, `~` and `any_lane`. Everything here is lowered straight to LLVM, so
using it compiles no Python. Floating-point operations may be fused, but infinities keep their meaning.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from fgc.base.arrays import Array

LANES = 16
DATA, SHAPE = 4, 5  # fields of numba's arrays
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FUSED = ("contract",)
# 1 + r + r**2 * (the Chebyshev interpolant of the rest of exp), which is within 2e-17 for |r| <= log(2) / 2.
_EXP = [1.0, 1.0, 0.5000000000000001, 0.16666666666666669, 0.041666666666624164, 0.008333333333330065]
_EXP += [0.0013888888917196719, 0.00019841269863040545, 2.4801521322368428e-05, 2.755726848030982e-06]
_EXP += [2.7620075880109014e-07, 2.510037583265786e-08]


def aligned(count: int, dtype: Any = np.float64, make: Callable[..., Array] = np.zeros) -> Array:
    """An array that begins on a cache line, by default of zeros.

    It is followed by a spare line, so no vector straddles two.
    """
    size = count * np.dtype(dtype).itemsize
    raw = make(size + 128, np.uint8)
    skip = -raw.ctypes.data % 64
    found: Array = raw[skip : skip + size].view(dtype)
    return found


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int = LANES) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), vector.lanes))


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_I32, lanes), None))


def _as(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    return broadcast(builder, context.cast(builder, value, kind, vector.element), vector.lanes)


def _common(*kinds: Any) -> Vector | None:
    vectors = {kind for kind in kinds if isinstance(kind, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def llvm(builder: Any, name: str, result: Any, *arguments: Any, on: Any = None) -> Any:
    """Calls the intrinsic `llvm.NAME`, in its form for the vector type `on` (by default, that of the result)."""
    on = on or result
    return _call(builder, f"{name}.v{on.count}{on.element.intrinsic_name}", result, *arguments)


def _compare(builder: Any, element: Any, symbol: str, x: Any, y: Any) -> Any:
    if isinstance(element, types.Float):
        return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, x, y)
    return (builder.icmp_signed if getattr(element, "signed", False) else builder.icmp_unsigned)(symbol, x, y)


def _operator(functions: list[Any], build: Callable[..., Any], *, mask: bool = False, arity: int = 2) -> None:
    class Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, kinds: tuple[Any, ...], _: object) -> Any:
            vector = _common(*kinds)
            if vector is None or len(kinds) != arity:
                return None
            return (Vector(types.boolean, vector.lanes) if mask else vector)(*map(types.unliteral, kinds))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _common(*signature.args)
        assert vector is not None
        operands = [_as(context, builder, *pair, vector) for pair in zip(values, signature.args, strict=True)]
        return build(builder, vector.element, *operands)

    for function in functions:
        infer_global(function)(Typing)
        others = (types.Number, types.Boolean) if arity == 2 else ()
        for kinds in [(Vector,) * arity, *((Vector, o) for o in others), *((o, Vector) for o in others)]:
            lower_builtin(function, *kinds)(lower)


def _arithmetic(name: str, on_floats: str, on_signed: str, on_unsigned: str | None = None) -> None:
    def build(builder: Any, element: Any, x: Any, y: Any) -> Any:
        if isinstance(element, types.Float):
            return getattr(builder, on_floats)(x, y, flags=_FUSED)
        return getattr(builder, on_signed if getattr(element, "signed", False) else on_unsigned or on_signed)(x, y)

    _operator([getattr(operator, name), getattr(operator, "i" + name.rstrip("_"))], build)


def _comparison(name: str, symbol: str) -> None:
    _operator([getattr(operator, name)], lambda b, element, x, y: _compare(b, element, symbol, x, y), mask=True)


for _row in [("add", "fadd", "add"), ("sub", "fsub", "sub"), ("mul", "fmul", "mul"), ("truediv", "fdiv", "")]:
    _arithmetic(*_row)
for _name, _instruction in {"and_": "and_", "or_": "or_", "xor": "xor", "lshift": "shl"}.items():
    _arithmetic(_name, "", _instruction)
_arithmetic("rshift", "", "ashr", "lshr")
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _comparison(_name, _symbol)
_operator([operator.neg], lambda b, element, x: b.fneg(x) if isinstance(element, types.Float) else b.neg(x), arity=1)
_operator([operator.invert], lambda b, _, x: b.xor(x, _full(x.type, -1)), arity=1)


def _full(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [kind.element(value)] * kind.count) if isinstance(kind, ir.VectorType) else kind(value)


def _check(context: Any, builder: Any, array: Any, value: Any, offset: Any, count: Any) -> None:
    """Under NUMBA_BOUNDSCHECK, raises IndexError unless `count` entries from `offset` lie in the array."""
    if config.BOUNDSCHECK and isinstance(array, types.Array):
        size = context.make_array(array)(context, builder, value).nitems
        with builder.if_then(builder.icmp_signed(">", count, _I64(0))):
            cgutils.do_boundscheck(context, builder, offset, builder.add(builder.sub(size, count), _I64(1)))


def data_of(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """The address of the first entry of an array, or a pointer as it is."""
    return value if isinstance(kind, types.CPointer) else builder.extract_value(value, DATA)


def address(context: Any, builder: Any, array: Any, value: Any, offset: Any, lanes: int, count: Any = None) -> Any:
    """The address in an array of a vector, of which all lanes are used, or the first `count`."""
    whole = _I64(lanes)
    used = whole if count is None else builder.select(builder.icmp_signed("<", count, whole), count, whole)
    _check(context, builder, array, value, offset, used)
    start = builder.gep(data_of(context, builder, array, value), [offset])
    return builder.bitcast(start, context.get_value_type(Vector(array.dtype, lanes)).as_pointer())


def _leading(builder: Any, count: Any, lanes: int) -> Any:
    """The mask of the lanes before `count`."""
    numbers = ir.Constant(ir.VectorType(_I32, lanes), list(range(lanes)))
    capped = builder.select(builder.icmp_signed("<", count, _I64(lanes)), count, _I64(lanes))
    return builder.icmp_signed("<", numbers, broadcast(builder, builder.trunc(capped, _I32), lanes))


@cache
def width(lanes: int) -> tuple[Any, Any, Any]:
    """`splat(scalar)`, `load(array, offset)` and `load_first(array, offset, count, rest)` for that many lanes."""

    def splat(_: Any, scalar: Any) -> Any:
        kind = types.unliteral(scalar)
        return Vector(kind, lanes)(kind), lambda _, builder, __, args: broadcast(builder, args[0], lanes)

    def load(_: Any, array: Any, offset: Any) -> Any:
        def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return builder.load(address(context, builder, array, args[0], args[1], lanes), align=1)

        return Vector(array.dtype, lanes)(array, types.intp), build

    def load_first(_: Any, array: Any, offset: Any, count: Any, rest: Any) -> Any:
        vector = Vector(array.dtype, lanes)

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            others = _as(context, builder, args[3], signature.args[3], vector)
            where = address(context, builder, array, args[0], args[1], lanes, args[2])
            return llvm(builder, "masked.load", others.type, where, _I32(1), _leading(builder, args[2], lanes), others)

        return vector(array, types.intp, types.intp, types.unliteral(rest)), build

    return intrinsic(splat), intrinsic(load), intrinsic(load_first)


splat, load, load_first = width(LANES)


def _store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], address(context, builder, array, args[0], args[1], vector.lanes), align=1)

    return (types.none(array, types.intp, vector), build) if vector.element == array.dtype else None


def _store_first(_: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        where = address(context, builder, array, args[0], args[1], vector.lanes, args[2])
        with builder.if_else(builder.icmp_signed(">=", args[2], _I64(vector.lanes))) as (whole, part):
            with whole:  # on AMD's processors before Zen 4, a masked store costs twenty plain ones
                builder.store(args[3], where, align=1)
            with part:
                mask = _leading(builder, args[2], vector.lanes)
                llvm(builder, "masked.store", ir.VoidType(), args[3], where, _I32(1), mask, on=args[3].type)

    return (types.none(array, types.intp, types.intp, vector), build) if vector.element == array.dtype else None


def _gather(_: Any, array: Any, offset: Any, indices: Any) -> Any:
    """array[offset + indices], lane by lane."""
    vector = Vector(array.dtype, indices.lanes)

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        start = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        result = ir.Constant(context.get_value_type(vector), ir.Undefined)
        for lane in range(vector.lanes):
            index = context.cast(builder, builder.extract_element(args[2], _I32(lane)), indices.element, types.intp)
            _check(context, builder, array, args[0], builder.add(args[1], index), _I64(1))
            result = builder.insert_element(result, builder.load(builder.gep(start, [index])), _I32(lane))
        return result

    return vector(array, types.intp, indices), build


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def _lanes(builder: Any, x: Any, y: Any, picks: range) -> Any:
    return builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(_I32, len(picks)), list(picks)))


def _permute(_: Any, vector: Any, indices: Any) -> Any:
    """vector[indices % 16], for float32 and int32. LLVM does not find x86's instructions for it inside a loop."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        features = context.codegen().magic_tuple()[2].split(",")
        if "+avx512f" in features:
            return _call(builder, "x86.avx512.permvar.sf.512", args[0].type, *args)
        if "+avx2" in features:
            tables, picks = ([_lanes(builder, x, x, range(k, k + 8)) for k in (0, 8)] for x in args)
            found = [[_call(builder, "x86.avx2.permps", table.type, table, pick) for pick in picks] for table in tables]
            low, high = (_lanes(builder, x, y, range(LANES)) for x, y in found)
            upper = builder.icmp_unsigned("!=", builder.and_(args[1], _full(args[1].type, 8)), _full(args[1].type, 0))
            return builder.select(upper, high, low)
        within, result = builder.and_(args[1], _full(args[1].type, LANES - 1)), args[0]
        for lane in map(_I32, range(LANES)):
            picked = builder.extract_element(args[0], builder.extract_element(within, lane))
            result = builder.insert_element(result, picked, lane)
        return result

    fits = (vector, indices) == (Vector(types.float32), Vector(types.int32))
    return (vector(vector, indices), build) if fits else None


def _select(_: Any, mask: Any, then: Any, otherwise: Any) -> Any:
    vector = _common(then, otherwise) or Vector(types.unliteral(then), mask.lanes)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        choices = [_as(context, builder, args[k], signature.args[k], vector) for k in (1, 2)]
        return builder.select(args[0], *choices)

    return vector(mask, types.unliteral(then), types.unliteral(otherwise)), build


def _extremum(symbol: str) -> Any:
    def extremum(_: Any, x: Any, y: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            other = _as(context, builder, args[1], signature.args[1], x)
            return builder.select(_compare(builder, x.element, symbol, args[0], other), args[0], other)

        return x(x, types.unliteral(y)), build

    return intrinsic(extremum)


def _convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Each lane as another numpy type, such as `np.float32` or an array's `dtype`. A mask gives 0 and 1."""
    source, target = vector.element, dtype.dtype

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, signed = context.get_value_type(signature.return_type), getattr(source, "signed", False)
        wider = target.bitwidth > getattr(source, "bitwidth", 1)
        if isinstance(source, types.Float):
            step = ("fpext" if wider else "fptrunc") if isinstance(target, types.Float) else "fptosi"
        elif isinstance(target, types.Float):
            step = "sitofp" if signed else "uitofp"
        else:
            step = ("sext" if signed else "zext") if wider else "trunc"
        return getattr(builder, step)(args[0], kind)

    return Vector(target, vector.lanes)(vector, dtype), build


def _view(_: Any, vector: Any, dtype: Any) -> Any:
    """The same bits, as another numpy type of the same size."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return Vector(dtype.instance_type, vector.lanes)(vector, dtype), build


def _across(combine: Callable[..., Any]) -> Any:
    def across(_: Any, vector: Any) -> Any:
        def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
            value, lanes = args[0], vector.lanes
            while lanes > 1:
                lanes //= 2
                halves = [_lanes(builder, value, value, range(k, k + lanes)) for k in (0, lanes)]
                value = combine(builder, vector.element, *halves)
            return builder.extract_element(value, _I32(0))

        return vector.element(vector), build

    return intrinsic(across)


def _fold(_: Any, x: Any, y: Any) -> Any:
    """The sums of neighbouring lanes, x's and then y's. A tree of folds sums many vectors for little more than one."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.fadd(*(_lanes(builder, args[0], args[1], range(k, 2 * x.lanes, 2)) for k in (0, 1)))

    return x(x, y), build


def _any_lane(_: Any, mask: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(mask.lanes))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), build


def _are_numbers(_: Any, vector: Any, count: Any) -> Any:
    """Whether none of the first `count` lanes is NaN."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        faults = builder.and_(builder.fcmp_unordered("uno", args[0], args[0]), _leading(builder, args[1], vector.lanes))
        bits = builder.bitcast(faults, ir.IntType(vector.lanes))
        return builder.icmp_unsigned("==", bits, bits.type(0))

    return types.boolean(vector, types.intp), build


def _polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    total = _full(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = builder.fadd(builder.fmul(total, x, flags=_FUSED), _full(x.type, coefficient), flags=_FUSED)
    return total


def _integers_like(kind: Any, integer: Any) -> Any:
    return ir.VectorType(integer, kind.count) if isinstance(kind, ir.VectorType) else integer


def build_exp(builder: Any, x: Any, *, single: bool = False, decaying: bool = False) -> Any:
    """exp(x) = 2**n * exp(r) for |r| <= log(2) / 2. It is 0 below -87 (float32) or -708, and capped as far above.

    A `decaying` x is at most 0, or NaN, which stays.
    """
    reach, mantissa, bias = (87.0, 23, 127) if single else (708.0, 52, 1023)
    high = 0.693359375 if single else 0.6931471803691238  # log 2 in few bits, so that n * high is exact
    low = math.log(2) - high if single else 1.9082149292705877e-10
    kind, bits = x.type, _integers_like(x.type, _I32 if single else _I64)
    vanishes = builder.fcmp_ordered("<", x, _full(kind, -reach))
    if not decaying:
        x = builder.select(builder.fcmp_ordered("<", x, _full(kind, reach)), x, _full(kind, reach))
    magic = 1.5 * 2**mantissa + bias  # adding it leaves n + bias in the low bits
    rounded = _polynomial(builder, x, [magic, 1 / math.log(2)])
    n = builder.fsub(rounded, _full(kind, magic))
    for part in high, low:
        x = builder.fsub(x, builder.fmul(n, _full(kind, part), flags=_FUSED), flags=_FUSED)
    series = _polynomial(builder, x, [1 / math.factorial(k) for k in range(7)] if single else _EXP)
    power = builder.bitcast(builder.shl(builder.bitcast(rounded, bits), _full(bits, mantissa)), kind)
    return builder.select(vanishes, _full(kind, 0.0), builder.fmul(series, power))


def build_log(builder: Any, x: Any, *, single: bool = False) -> Any:
    """log(2**n * m) = n log 2 + 2 atanh((m - 1) / (m + 1)), for m near 1. Zero and subnormal numbers give -inf."""
    mantissa, bias, terms = (23, 127, 5) if single else (52, 1023, 11)
    root_half = ((bias - 1) << mantissa) + int((math.sqrt(2) - 1) * 2**mantissa)  # the bits of sqrt(1/2)
    kind, bits = x.type, _integers_like(x.type, _I32 if single else _I64)
    raw = builder.bitcast(x, bits)
    n = builder.ashr(builder.sub(raw, _full(bits, root_half)), _full(bits, mantissa))
    m = builder.bitcast(builder.sub(raw, builder.shl(n, _full(bits, mantissa))), kind)
    s = builder.fdiv(builder.fsub(m, _full(kind, 1.0)), builder.fadd(m, _full(kind, 1.0)))
    series = builder.fmul(s, _polynomial(builder, builder.fmul(s, s), [2 / (2 * k + 1) for k in range(terms)]))
    whole = builder.sitofp(builder.trunc(n, _integers_like(kind, _I32)), kind)
    result = builder.fadd(builder.fmul(whole, _full(kind, math.log(2)), flags=_FUSED), series, flags=_FUSED)
    tiny = builder.fcmp_ordered("<", x, _full(kind, 2.0 ** (1 - bias)))
    return builder.select(tiny, _full(kind, -math.inf), result)


def _by_lane(build: Callable[..., Any]) -> Any:
    def typed(_: Any, vector: Any) -> Any:
        single = vector.element == types.float32
        return vector(vector), lambda _, builder, __, args: build(builder, args[0], single=single)

    return intrinsic(typed)


def _prefetch(_: Any, array: Any, offset: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> None:
        where = builder.gep(data_of(context, builder, array, args[0]), [args[1]])
        arguments = [builder.bitcast(where, cgutils.voidptr_t), _I32(0), _I32(3), _I32(1)]  # read, keep, data
        _call(builder, "prefetch.p0", ir.VoidType(), *arguments)

    return types.none(array, types.intp), build


def _stopped(_: Any, flag: Any) -> Any:
    """Whether another thread has raised `Team.stop`. A plain read could be hoisted out of its loop."""

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value = builder.load_atomic(context.make_array(flag)(context, builder, args[0]).data, "monotonic", 1)
        return builder.icmp_unsigned("!=", value, value.type(0))

    return types.boolean(flag), build


store, store_first, gather, permute, select = map(intrinsic, (_store, _store_first, _gather, _permute, _select))
convert, view, any_lane, are_numbers = map(intrinsic, (_convert, _view, _any_lane, _are_numbers))
exp, decay, log = _by_lane(build_exp), _by_lane(partial(build_exp, decaying=True)), _by_lane(build_log)
fold, prefetch, stopped = map(intrinsic, (_fold, _prefetch, _stopped))
maximum, minimum = _extremum(">"), _extremum("<")
lane_sum = _across(lambda b, element, x, y: b.fadd(x, y) if isinstance(element, types.Float) else b.add(x, y))
lane_max = _across(lambda b, element, x, y: b.select(_compare(b, element, ">", x, y), x, y))
lane_min = _across(lambda b, element, x, y: b.select(_compare(b, element, "<", x, y), x, y))
