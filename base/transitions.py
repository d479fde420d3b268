"""Products of small matrices, for the dense transitions of emitted scans.

    out[m * out_row + j] = sum over i of a[m * a_row + i * a_step] * b[i * b_row + j]

`sum_product(out, out_row, a, a_row, a_step, b, b_row, rows, inner, columns)` is that. `add_product` adds it to `out`,
and `max_sum` has max and + in place of the sum and the product. They read and write whole vectors, so the last row of
`b` must be followed by a spare vector, and whatever follows a row of `out` is lost.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic

from fgc.base import simd
from fgc.base.jit import inline

ROWS = 4  # that share each load of `b`
_LANES, _MOST_VECTORS = 8, 4  # of a row that is summed in registers
_I64, _VECTOR = ir.IntType(64), ir.VectorType(ir.DoubleType(), _LANES)
_splat, _load, _load_first = simd.width(_LANES)


class _Product:
    """Builds the loops straight in LLVM, where each size of block that stays in registers gets its own."""

    def __init__(self, builder: Any, arguments: list[Any], *, maximum: bool, adds: bool) -> None:
        self._builder, self._maximum, self._adds = builder, maximum, adds
        self._out, self._out_row, self._a, self._a_row, self._a_step, self._b, self._b_row = arguments[:7]
        self._rows, self._inner, self._columns = arguments[7:]

    def build(self, widest: int) -> None:
        """`widest` is the count of vectors of which ROWS rows fit the registers."""
        builder = self._builder
        whole = builder.and_(self._rows, _I64(-ROWS))
        for low, stop, rows, most in ((_I64(0), whole, ROWS, widest), (whole, self._rows, 1, _MOST_VECTORS)):
            with self._range(low, stop, rows) as (m, _), self._range(_I64(0), self._columns, most * _LANES) as (j, _):
                self._by_width(builder.sub(self._columns, j), most, partial(self._block, m, j, rows))

    def _range(self, low: Any, stop: Any, step: int) -> Any:
        return cgutils.for_range_slice(self._builder, low, stop, _I64(step))

    def _by_width(self, left: Any, vectors: int, block: Callable[[int], None]) -> None:
        if vectors == 1:
            return block(1)
        with self._builder.if_else(self._builder.icmp_signed(">", left, _I64((vectors - 1) * _LANES))) as (wide, other):
            with wide:
                block(vectors)
            with other:
                return self._by_width(left, vectors - 1, block)

    def _vectors(self, array: Any, row: Any, step: Any, column: Any, count: int) -> list[Any]:
        builder = self._builder
        first = builder.gep(array, [builder.add(builder.mul(row, step), column)])
        return [builder.bitcast(builder.gep(first, [_I64(n * _LANES)]), _VECTOR.as_pointer()) for n in range(count)]

    def _block(self, top: Any, left: Any, rows: int, vectors: int) -> None:
        builder, zero = self._builder, _VECTOR([-math.inf if self._maximum else 0.0] * _LANES)
        numbers = [builder.add(top, _I64(m)) for m in range(rows)]
        places = [self._vectors(self._out, m, self._out_row, left, vectors) for m in numbers]
        sums = [[cgutils.alloca_once(builder, _VECTOR) for _ in row] for row in places]
        pairs = [pair for both in zip(sums, places, strict=True) for pair in zip(*both, strict=True)]
        for total, place in pairs:
            builder.store(builder.load(place, align=8) if self._adds else zero, total)
        with self._range(_I64(0), self._inner, 1) as (i, _):
            row = [builder.load(place, align=8) for place in self._vectors(self._b, i, self._b_row, left, vectors)]
            for m, totals in zip(numbers, sums, strict=True):
                at = builder.add(builder.mul(m, self._a_row), builder.mul(i, self._a_step))
                x = builder.insert_element(_VECTOR(ir.Undefined), builder.load(builder.gep(self._a, [at])), _I64(0))
                x = builder.shuffle_vector(x, x, ir.VectorType(ir.IntType(32), _LANES)(None))
                for total, y in zip(totals, row, strict=True):
                    builder.store(self._folded(builder.load(total), x, y), total)
        for total, place in pairs:
            builder.store(builder.load(total), place, align=8)

    def _folded(self, total: Any, x: Any, y: Any) -> Any:
        builder = self._builder
        if not self._maximum:
            return builder.fadd(total, builder.fmul(x, y, flags=["contract"]), flags=["contract"])
        term = builder.fadd(x, y)
        return builder.select(builder.fcmp_ordered(">", term, total), term, total)


def _check(context: Any, builder: Any, kinds: Any, arguments: Any) -> None:
    """Raises IndexError unless the last entry of each matrix lies in its array."""
    _, out_row, _, a_row, a_step, _, b_row, *counts = arguments
    m, i, j = (builder.sub(count, _I64(1)) for count in counts)
    lasts = {0: (m, out_row, j, _I64(1)), 2: (m, a_row, i, a_step), 5: (i, b_row, j, _I64(1))}
    with builder.if_then(builder.icmp_signed(">=", i, _I64(0))):
        for at, last in lasts.items():
            if isinstance(kinds[at], types.Array):
                size = context.make_array(kinds[at])(context, builder, arguments[at]).nitems
                cgutils.do_boundscheck(
                    context, builder, builder.add(builder.mul(*last[:2]), builder.mul(*last[2:])), size
                )


def _product(name: str) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if config.BOUNDSCHECK:
            _check(context, builder, signature.args, arguments)
        pairs = zip(signature.args, arguments, strict=True)
        given = [x if kind == types.intp else simd.data_of(context, builder, kind, x) for kind, x in pairs]
        kind = ir.FunctionType(ir.VoidType(), [x.type for x in given])
        function = cgutils.get_or_insert_function(builder.module, kind, f"fgc.{name}")
        if function.is_declaration:
            function.linkage, inner = "internal", ir.IRBuilder(function.append_basic_block())
            wide = "+avx512f" in context.codegen().magic_tuple()[2].split(",")
            loops = _Product(inner, list(function.args), maximum=name == "max_sum", adds=name == "add_product")
            loops.build(_MOST_VECTORS if wide else 1)
            inner.ret_void()
        # A copy of all the loops within a scan's own would take seconds to compile.
        short = isinstance(given[-1], ir.Constant) and given[-1].constant <= _LANES
        builder.call(function, given, attrs=["alwaysinline" if short else "noinline"])

    def typed(
        _: Any, out: Any, out_row: Any, a: Any, a_row: Any, a_step: Any, b: Any, b_row: Any, m: Any, i: Any, j: Any
    ) -> Any:
        return types.none(out, types.intp, a, types.intp, types.intp, b, *[types.intp] * 4), build

    return intrinsic(typed)


sum_product, add_product, max_sum = map(_product, ("sum_product", "add_product", "max_sum"))


@inline
def smooth(back: Any, alpha: Any, stride: int, table: Any, ratio: Any, count: int) -> None:
    """A step back through a table that serves only that step, and is replaced by its beliefs:

    back[i] = sum over j of table[i, j] * ratio[j]            table[i, j] *= alpha[i * stride] * ratio[j]
    """
    last = count - 1 & -_LANES
    end = _load_first(ratio, last, count - last, 0.0)
    for i in range(count):
        x, row = alpha[i * stride], i * count
        total = _load_first(table, row + last, count - last, 0.0) * end
        simd.store_first(table, row + last, count - last, x * total)
        for j in range(0, last, _LANES):
            terms = _load(table, row + j) * _load(ratio, j)
            total += terms
            simd.store(table, row + j, x * terms)
        back[i] = simd.lane_sum(total)
