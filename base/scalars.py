"""What emitted loops are made of: pointers, and scalar functions that LLVM can vectorise since they call nothing.

Each is lowered straight to LLVM, so using it compiles no Python. A pointer has no shape and no negative subscripts,
which halves the time that numba takes over a loop. Under NUMBA_BOUNDSCHECK a pointer into an array is a checked slice.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic

from fgc.base.simd import address, broadcast, build_exp, build_log, data_of

FAINT = 1e-115  # what a scan rounds a smaller factor up to, unless that is 0
_REAL, _INTEGER = ir.DoubleType(), ir.IntType(64)


def _checked_slice(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    view = context.make_array(signature.args[0])(context, builder, args[0])
    view.data, view.nitems = builder.gep(view.data, [args[1]]), builder.sub(view.nitems, args[1])
    view.shape = cgutils.pack_array(builder, [view.nitems])
    return view._getvalue()


def _pointer(_: Any, array: Any, offset: Any) -> Any:
    """`array[offset:]`, of an array or a pointer."""
    if config.BOUNDSCHECK and isinstance(array, types.Array):
        return array(array, types.intp), _checked_slice

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.gep(data_of(context, builder, array, args[0]), [args[1]])

    return types.CPointer(array.dtype)(array, types.intp), build


def _registers(_: Any, count: Any) -> Any:
    """Room on the stack for a constant count of reals. Once its loops are unrolled, LLVM keeps them in registers."""

    def build(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        whole = cgutils.alloca_once(builder, ir.ArrayType(_REAL, count.literal_value))
        return builder.bitcast(whole, _REAL.as_pointer())

    return (types.CPointer(types.float64)(count), build) if isinstance(count, types.IntegerLiteral) else None


def _add_constant_row(_: Any, target: Any, to: Any, source: Any, at: Any, coefficient: Any, count: Any) -> Any:
    """`add_row` for a constant count, in vectors that do not overlap, so that no load waits for a store."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        done = 0
        while left := count.literal_value - done:
            lanes = min(1 << left.bit_length() - 1, 8)
            own, other = (
                address(context, builder, signature.args[k], args[k], builder.add(args[k + 1], _INTEGER(done)), lanes)
                for k in (0, 2)
            )
            term = builder.fmul(broadcast(builder, args[4], lanes), builder.load(other, align=8), flags=("contract",))
            builder.store(builder.fadd(builder.load(own, align=8), term, flags=("contract",)), own, align=8)
            done += lanes

    kinds = target, types.intp, source, types.intp, types.float64, count
    return (types.none(*kinds), build) if isinstance(count, types.IntegerLiteral) else None


def _of_one(build: Callable[[Any, Any], Any]) -> Any:
    def typed(_: Any, x: Any) -> Any:
        return types.float64(types.float64), lambda _, builder, __, args: build(builder, *args)

    return intrinsic(typed)


def _of_two(build: Callable[[Any, Any, Any], Any]) -> Any:
    def typed(_: Any, x: Any, y: Any) -> Any:
        return types.float64(types.float64, types.float64), lambda _, builder, __, args: build(builder, *args)

    return intrinsic(typed)


def _where(builder: Any, x: Any, symbol: str, bound: float, then: Any, otherwise: Any) -> Any:
    """`then` if `x symbol bound`, and so never for NaN."""
    then, otherwise = (_REAL(each) if isinstance(each, float) else each for each in (then, otherwise))
    return builder.select(builder.fcmp_ordered(symbol, x, _REAL(bound)), then, otherwise)


def _exp(builder: Any, x: Any) -> Any:
    """The exponential over the whole range: near its ends, exp(x) = exp(x -+ 64) * exp(+-64)."""
    shift = _where(builder, x, ">", 700.0, 64.0, _where(builder, x, "<", -700.0, -64.0, 0.0))
    scale = _where(builder, x, ">", 700.0, math.exp(64), _where(builder, x, "<", -700.0, math.exp(-64), 1.0))
    return _where(builder, x, "<", math.inf, builder.fmul(build_exp(builder, builder.fsub(x, shift)), scale), x)


def _log(builder: Any, x: Any) -> Any:
    """The logarithm over the whole range: a subnormal number is first scaled up."""
    found = build_log(builder, builder.fmul(x, _where(builder, x, "<", 1e-300, 2.0**64, 1.0)))
    found = builder.fsub(found, _where(builder, x, "<", 1e-300, 64 * math.log(2), 0.0))
    return _where(builder, x, ">=", 0.0, _where(builder, x, "<", math.inf, found, x), math.nan)


def _log1p(builder: Any, y: Any, log: Callable[[Any, Any], Any] = _log) -> Any:
    """The second term puts back what 1 + y rounds away. Where it is NaN, the logarithm is infinite."""
    whole = builder.fadd(_REAL(1.0), y)
    lost = builder.fdiv(builder.fsub(y, builder.fsub(whole, _REAL(1.0))), whole)
    return builder.fadd(log(builder, whole), _where(builder, lost, "<", math.inf, lost, 0.0))


def _softplus(builder: Any, x: Any) -> Any:
    """max(x, 0) + log(1 + exp(-|x|))"""
    y = build_exp(builder, _where(builder, x, ">", 0.0, builder.fneg(x), x))
    return builder.fadd(_where(builder, x, "<=", 0.0, 0.0, x), _log1p(builder, y, build_log))


def _sigmoid(builder: Any, x: Any) -> Any:
    small = _exp(builder, _where(builder, x, ">", 0.0, builder.fneg(x), x))
    return builder.fdiv(_where(builder, x, ">=", 0.0, 1.0, small), builder.fadd(_REAL(1.0), small))


def _extremum(name: str, *flags: str) -> Any:
    def build(builder: Any, x: Any, y: Any) -> Any:
        function = builder.module.declare_intrinsic(f"llvm.{name}", [_REAL], ir.FunctionType(_REAL, [_REAL] * 2))
        return builder.call(function, [x, y], fastmath=flags)

    return _of_two(build)


def _faint_product(builder: Any, x: Any, y: Any) -> Any:
    product = builder.fmul(x, y)
    product = _where(builder, product, ">", FAINT, product, FAINT)
    return _where(builder, x, ">", 0.0, _where(builder, y, ">", 0.0, product, 0.0), 0.0)


pointer, registers = intrinsic(_pointer), intrinsic(prefer_literal=True)(_registers)
add_constant_row = intrinsic(prefer_literal=True)(_add_constant_row)
exp, log, softplus, sigmoid = map(_of_one, (_exp, _log, _softplus, _sigmoid))
log1p = _of_one(_log1p)
decay = _of_one(build_exp)  # exp of a number that is at most 0
plus = _of_two(lambda builder, x, y: builder.fadd(x, y, flags=("reassoc", "nsz", "contract")))  # summed in any order
# The same for a running total. Since 0 is not its identity, LLVM does not move it into the branch that made a term.
accrue = _of_two(lambda builder, x, y: builder.fadd(x, y, flags=("reassoc",)))
higher = _extremum("maxnum", "nnan", "nsz")  # of two numbers that are not NaN, in any order
faint_product = _of_two(_faint_product)  # of two numbers that are not negative: 0 if one is, and else at least FAINT
