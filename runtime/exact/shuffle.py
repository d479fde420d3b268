"""Moving float64 lanes within and between vectors of eight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from fgc.base import simd

WIDTH = 8
splat, load, load_first = simd.width(WIDTH)


def _call(builder: Any, name: str, *arguments: Any) -> Any:
    signature = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}"), arguments)


def _pick(builder: Any, x: Any, y: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes)))


def _by_halves(builder: Any, vector: Any, indices: Any) -> Any:
    """AVX2 shuffles 32-bit lanes within half of the vector: each half of the result chooses between two of those."""
    words = ir.VectorType(ir.IntType(32), WIDTH)

    def full(value: int) -> Any:
        return ir.Constant(indices.type, [value] * WIDTH)

    pairs = builder.add(builder.mul(indices, full(2 + (2 << 32))), full(1 << 32))  # the words 2i and 2i + 1
    halves, results = (range(4), range(4, 8)), []
    for source in halves:
        floats = builder.bitcast(_pick(builder, vector, vector, source), ir.VectorType(ir.FloatType(), WIDTH))
        low, high = (
            _call(builder, "avx2.permps", floats, builder.bitcast(_pick(builder, pairs, pairs, h), words))
            for h in halves
        )
        results.append(builder.bitcast(_pick(builder, low, high, range(2 * WIDTH)), vector.type))
    return builder.select(builder.icmp_unsigned("==", builder.and_(indices, full(4)), full(0)), *results)


def _shuffle(_: Any, vector: Any, indices: Any) -> Any:
    """vector[indices % 8], for int64 indices below 2**30 that stay the same through a loop.

    LLVM recognises the lane-by-lane form only while it sees the indices being taken apart, and it moves that out of
    such a loop. So on x86 the instruction is named outright.
    """

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        features = context.codegen().magic_tuple()[2].split(",")
        if "+avx512f" in features:
            return _call(builder, "avx512.permvar.df.512", *args)
        if "+avx2" in features:
            return _by_halves(builder, *args)
        result = args[0]
        for lane in map(ir.IntType(64), range(WIDTH)):
            index = builder.and_(builder.extract_element(args[1], lane), lane.type(WIDTH - 1))
            result = builder.insert_element(result, builder.extract_element(args[0], index), lane)
        return result

    return vector(vector, indices), build


shuffle = intrinsic(_shuffle)
