"""What each gate computes: the one definition behind evaluation, tabulation and the sampler.

A sum is carried as two floats, high + low (Dekker's double-double), and rounded once. So its value does not depend on
the order of its terms, and a counter, a sampler's running total and a fresh evaluation agree on `sum(...) <= limit`.
"""

from __future__ import annotations

import math

import numpy as np

from fgc.base.arrays import Reals
from fgc.base.jit import inline, kernel
from fgc.base.special import Phi, lgamma
from fgc.compiler.circuit import Gate
from fgc.compiler.tree_rules import is_tree


def add_exactly(high: Reals, low: Reals, term: Reals) -> tuple[Reals, Reals]:
    """(high, low) + term, by Knuth's two-sum, for finite floats or arrays of them."""
    total = high + term
    share = total - high
    low = low + ((high - (total - share)) + (term - share))
    high = total + low
    return high, low - (high - total)


accumulate = inline(add_exactly)


@inline
def summed(operands: Reals, begin: int, end: int) -> tuple[float, float]:
    """(high, low) of the sum of operands[begin:end]."""
    plain = high = low = 0.0
    for k in range(begin, end):
        plain += operands[k]
        high, low = accumulate(high, low, operands[k])  # type: ignore[arg-type, assignment]
    return (high, low) if math.isfinite(high) else (plain, 0.0)


@inline
def _reduced(gate: int, operands: Reals, begin: int, end: int) -> float:
    if gate == Gate.SUM:
        return summed(operands, begin, end)[0]
    if gate == Gate.CLASHES:
        clashes = 0.0
        for k in range(begin, end):
            equal = 0
            for earlier in range(begin, k):
                equal += operands[earlier] == operands[k]
            clashes += equal > 0
        return clashes
    best: float = operands[begin]
    for k in range(begin + 1, end):
        x = operands[k]
        if x != x or (x < best if gate == Gate.MIN else x > best):
            best = x
    return best


@kernel
def compute(gate: int, operands: Reals, begin: int, end: int, values: Reals) -> float:
    """The value of a gate, other than a leaf or a constant, whose children are operands[begin:end]."""
    if gate <= Gate.CLASHES:
        return _reduced(gate, operands, begin, end)
    if gate >= Gate.SPANNING_TREE:
        return 1.0 if is_tree(gate, operands[begin:end]) else 0.0
    a: float = operands[begin]
    b: float = operands[end - 1]
    if gate == Gate.EQUAL:
        return 1.0 if a == b else 0.0
    if gate == Gate.LESS:
        return 1.0 if a < b else 0.0
    if gate == Gate.LESS_EQUAL:
        return 1.0 if a <= b else 0.0
    if gate == Gate.NOT:
        return 1.0 if a == 0 else 0.0
    if gate == Gate.MULTIPLY:
        return a * b
    if gate == Gate.DIVIDE:
        return a / b
    if gate == Gate.FLOOR_DIVIDE:
        return a // b
    if gate == Gate.MODULO:
        return a % b
    if gate == Gate.POWER:
        return a * a if b == 2 else math.pow(a, b)
    if gate == Gate.NEGATE:
        return -a
    if gate == Gate.ABS:
        return abs(a)
    if gate == Gate.EXP:
        return math.exp(a)
    if gate == Gate.LOG:
        return math.log(a)
    if gate == Gate.SQRT:
        return math.sqrt(a)
    if gate == Gate.LOG1P:
        return math.log1p(a)
    if gate == Gate.EXPM1:
        return math.expm1(a)
    if gate == Gate.COS:
        return math.cos(a)
    if gate == Gate.SIN:
        return math.sin(a)
    if gate == Gate.TANH:
        return math.tanh(a)
    if gate == Gate.PHI:
        return Phi(a)
    if gate == Gate.LGAMMA:
        return lgamma(a)
    if gate == Gate.IF:
        return b if a == 0 else float(operands[begin + 1])
    return float(values[int(a)]) if 0 <= a < len(values) else math.nan


@kernel
def _compute_rows(gate: int, operands: Reals, arity: int, values: Reals, out: Reals) -> None:
    for row in range(len(out)):
        out[row] = compute(gate, operands, row * arity, (row + 1) * arity, values)


def apply(gate: int, children: list[Reals], values: Reals) -> Reals:
    """The gate, elementwise over arrays that broadcast."""
    operands = np.stack(np.broadcast_arrays(*children), axis=-1, dtype=np.float64)
    out = np.empty(operands.shape[:-1])
    _compute_rows(int(gate), operands.ravel(), len(children), values, out.reshape(-1))
    return out
