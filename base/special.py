"""Special functions for emitted kernels."""

from __future__ import annotations

import math

from fgc.base.jit import inline

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B(2), B(4), ...
_TERMS, _EPSILON, _TINY = 100_000, 1e-15, 1e-300  # of a series or a continued fraction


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
    """The digamma function.

    It is found by reflection below 0, the recurrence psi(x) = psi(x + 1) - 1/x up to 10, and then the asymptotic
    series.
    """
    total = 0.0
    if x < 0:
        total, x = -math.pi / math.tan(math.pi * x), 1.0 - x
    while x < 10:
        total, x = total - 1.0 / x, x + 1.0
    y = 1.0 / (x * x)
    series = y * (1 / 12 - y * (1 / 120 - y * (1 / 252 - y * (1 / 240 - y * (1 / 132 - y * 691 / 32760)))))
    return total + math.log(x) - 0.5 / x - series


@inline
def polygamma(n: float, x: float) -> float:
    """The nth derivative of digamma, for a small n from 1: (-1)^(n + 1) n! times the sum over k of (x + k)^-(n + 1).

    Terms are added until x is 20, and the rest is Euler and Maclaurin's series. Far below 0 it is NaN.
    """
    if not x > -_TERMS:
        return math.nan
    total = 0.0
    while x < 20:
        total, x = total + 1.0 / x ** int(n + 1), x + 1.0
    power = (1.0 / x) ** int(n)
    term = (n + 1) / 2 * power / (x * x)
    total += power / n + power / x / 2
    for k in range(len(_BERNOULLI)):
        total += _BERNOULLI[k] * term
        term *= (n + 2 * k + 2) * (n + 2 * k + 3) / ((2 * k + 3) * (2 * k + 4) * x * x)
    for k in range(2, int(n) + 1):
        total *= k
    return float(total if n % 2 else -total)


@inline
def _scaled_bessel(order: float, x: float) -> float:
    """exp(-x) I(x), of the order 0 or 1 and for x from 0: by the power series, or from 20 on by Hankel's."""
    total = term = 1.0 if x >= 20 else (x / 2) ** order
    for k in range(1, 100):
        term *= ((2 * k - 1) ** 2 - 4 * order) / (8 * k * x) if x >= 20 else x * x / (4 * k * (k + order))
        total += term
        if not abs(term) > 1e-17 * total:
            break
    return total / math.sqrt(2 * math.pi * x) if x >= 20 else total * math.exp(-x)


@inline
def log_i0e(x: float) -> float:
    """log I0(x) - |x|, for the modified Bessel function I0."""
    return math.log(_scaled_bessel(0.0, abs(x)))


@inline
def bessel_ratio(x: float) -> float:
    """I1(x) / I0(x), which is the derivative of log I0."""
    return math.copysign(_scaled_bessel(1.0, abs(x)) / _scaled_bessel(0.0, abs(x)), x)


@inline
def Phi(x: float) -> float:
    """The standard normal distribution function."""
    return math.erfc(-x / math.sqrt(2.0)) / 2


@inline
def log_Phi(x: float) -> float:
    """log(Phi(x)). Where Phi would underflow, it takes the asymptotic series of Mills' ratio."""
    if x > -35:
        return math.log1p(-Phi(-x)) if x > 0 else math.log(Phi(x))
    y = 1 / (x * x)
    series = y * (1 - 3 * y * (1 - 5 * y * (1 - 7 * y * (1 - 9 * y * (1 - 11 * y)))))
    return math.log1p(-series) - x * x / 2 - math.log(-x * math.sqrt(2 * math.pi))


@inline
def _lentz(a: float, b: float, c: float, d: float) -> tuple[float, float]:
    """Lentz's step for the term a / (b + ...) of a continued fraction, whose value is then multiplied by c * d."""
    return (b + a / c) or _TINY, 1 / ((b + a * d) or _TINY)


@inline
def _log_gamma_tail(shape: float, x: float, above: bool) -> float:
    """The log of a regularised incomplete gamma function: a series for the lower tail, or a fraction for the upper."""
    if not 0 < x < math.inf:
        return x if x != x else 0.0 if (x <= 0) == above else -math.inf
    lower = x < shape + 1
    if lower:
        total = term = 1 / shape
        for k in range(1, _TERMS):
            term *= x / (shape + k)
            total += term
            if term < _EPSILON * total:
                break
    else:
        total = d = 1 / (x + 1 - shape)
        c = math.inf
        for k in range(1, _TERMS):
            c, d = _lentz(k * (shape - k), x + 1 - shape + 2 * k, c, d)
            total *= c * d
            if abs(c * d - 1) < _EPSILON:
                break
    tail = shape * math.log(x) - x - math.lgamma(shape) + math.log(total)
    return math.log1p(-math.exp(tail)) if lower == above else tail


@inline
def log_gamma_cdf(shape: float, x: float) -> float:
    """The log probability that a gamma variable of rate 1 is below x."""
    return _log_gamma_tail(shape, x, False)


@inline
def log_gamma_sf(shape: float, x: float) -> float:
    """The log probability that a gamma variable of rate 1 is above x."""
    return _log_gamma_tail(shape, x, True)


@inline
def _log_incomplete_beta(a: float, b: float, x: float) -> float:
    """log I_x(a, b), by a continued fraction that converges quickly for x below (a + 1) / (a + b + 2)."""
    total, c, d = 1.0, math.inf, 1.0
    for k in range(1, _TERMS):
        m = k // 2
        c, d = _lentz((-(a + m) * (a + b + m) if k % 2 else m * (b - m)) * x / ((a + k - 1) * (a + k)), 1.0, c, d)
        total *= c * d
        if not abs(c * d - 1) >= _EPSILON:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return a * math.log(x) + b * math.log1p(-x) - log_beta + math.log(total / a)


@inline
def log_beta_cdf(a: float, b: float, x: float) -> float:
    """The log probability that a beta variable is below x."""
    if not 0 < x < 1:
        return x if x != x else 0.0 if x >= 1 else -math.inf
    if x < (a + 1) / (a + b + 2):
        return _log_incomplete_beta(a, b, x)
    return math.log1p(-math.exp(_log_incomplete_beta(b, a, 1 - x)))


@inline
def log_student_cdf(nu: float, z: float) -> float:
    """The log of Student's distribution function. Its two tails beyond |z| hold I_x(nu/2, 1/2), x = nu / (nu + z^2)."""
    x = nu / (nu + z * z)
    if x < (nu + 2) / (nu + 5):
        tails = _log_incomplete_beta(nu / 2, 0.5, x)
    else:
        tails = math.log1p(-math.exp(_log_incomplete_beta(0.5, nu / 2, z * z / (nu + z * z)))) if z else 0.0
    return tails - math.log(2.0) if z < 0 else math.log1p(-math.exp(tails) / 2)
