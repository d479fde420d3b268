"""Special functions for emitted kernels."""

from __future__ import annotations

import math

from fgc.base.jit import inline


@inline
def sigmoid(x: float) -> float:
    small = math.exp(-abs(x))
    return (1.0 if x >= 0 else small) / (1.0 + small)


@inline
def softplus(x: float) -> float:
    """log(1 + exp(x))"""
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


@inline
def lgamma(x: float) -> float:
    return math.inf if x <= 0 and x == x // 1 else math.lgamma(x)


@inline
def digamma(x: float) -> float:
    """By reflection below 0, the recurrence psi(x) = psi(x + 1) - 1/x up to 10, and then the asymptotic series."""
    total = 0.0
    if x < 0:
        total, x = -math.pi / math.tan(math.pi * x), 1.0 - x
    while x < 10:
        total, x = total - 1.0 / x, x + 1.0
    y = 1.0 / (x * x)
    series = y * (1 / 12 - y * (1 / 120 - y * (1 / 252 - y * (1 / 240 - y * (1 / 132 - y * 691 / 32760)))))
    return total + math.log(x) - 0.5 / x - series


@inline
def trigamma(x: float) -> float:
    """The derivative of `digamma`, by the derivative of each of its steps."""
    total, reflected, sign = 0.0, 0.0, 1.0
    if x < 0:
        reflected, sign, x = (math.pi / math.sin(math.pi * x)) ** 2, -1.0, 1.0 - x
    while x < 10:
        total, x = total + 1.0 / (x * x), x + 1.0
    y = 1.0 / (x * x)
    series = y * (1 / 6 - y * (1 / 30 - y * (1 / 42 - y * (1 / 30 - y * (5 / 66 - y * 691 / 2730)))))
    return reflected + sign * (total + 0.5 * y + (1.0 + series) / x)
