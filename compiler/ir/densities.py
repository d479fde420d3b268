"""Log densities and the logarithms of tails, as expressions that are compiled and differentiated like any other."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

from fgc.compiler import ir
from fgc.compiler.ir import Node

NEVER = ir.const(-math.inf)
_ZERO, _ONE = ir.const(0.0), ir.const(1.0)
_exp, _lgamma, _softplus = (partial(ir.apply, op) for op in ("exp", "lgamma", "softplus"))

Tails = tuple[Node, Node]  # log P(X <= x), log P(X > x)


# Pieces of formulas


def log(x: Node) -> Node:
    """log(x), without the round trip through a link function, which would underflow."""
    return x.args[0] if x.op == "exp" else -_softplus(-x.args[0]) if x.op == "sigmoid" else ir.apply("log", x)


def complement(p: Node) -> Node:
    return ir.apply(p.op, -p.args[0]) if p.op in ("sigmoid", "Phi") else 1 - p


def times_log(count: Node, x: Node) -> Node:
    """count * log(x), which is 0 for a count of 0."""
    return ir.choose(ir.apply("==", count, _ZERO), _ZERO, count * log(x))


def _log1m_exp(x: Node) -> Node:
    """log(1 - exp(x))"""
    return log(-ir.apply("expm1", x))


def log_between(low: Tails, high: Tails) -> Node:
    """The log probability between two points. The smaller tails are subtracted, since they keep their digits."""
    upper, lower = low[1] + _log1m_exp(high[1] - low[1]), high[0] + _log1m_exp(low[0] - high[0])
    return ir.choose(ir.apply("<", low[1], low[0]), upper, lower)


def _log_beta(a: Node, b: Node) -> Node:
    return _lgamma(a) + _lgamma(b) - _lgamma(a + b)


def _of_trials(k: Node, n: Node, rest: Node) -> Node:
    """The log of n choose k, plus the rest; k is at most n."""
    return ir.choose(ir.apply(">", k, n), NEVER, _lgamma(n + 1) - (_lgamma(k + 1) + _lgamma(n - k + 1)) + rest)


# Log densities


def normal(x: Node, mean: Node, sd: Node) -> Node:
    z = (x - mean) / sd
    return -0.5 * (z * z) - log(sd) - math.log(math.tau) / 2


def student_t(x: Node, nu: Node, location: Node, scale: Node) -> Node:
    z, power = (x - location) / scale, 0.5 * (nu + 1)
    height = _lgamma(power) - _lgamma(0.5 * nu) - 0.5 * log(math.pi * nu) - log(scale)
    return height - power * ir.apply("log1p", z * z / nu)


def gamma(x: Node, shape: Node, rate: Node) -> Node:
    return (shape * log(rate) - _lgamma(shape)) + _power(x, shape) - rate * x


def beta(x: Node, a: Node, b: Node) -> Node:
    return _power(x, a) + _power(complement(x), b) - _log_beta(a, b)


def _power(x: Node, shape: Node) -> Node:
    """(shape - 1) log(x). A weight x may lie on its bound 0, where a constant shape of 1 must give 0."""
    return (shape - 1) * log(x) if shape.weighted else times_log(shape - 1, x)


def weibull(x: Node, shape: Node, scale: Node) -> Node:
    return log(shape) - shape * log(scale) + _power(x, shape) - weibull_hazard(x, shape, scale)


def weibull_hazard(x: Node, shape: Node, scale: Node) -> Node:
    """The cumulative hazard of the Weibull distribution."""
    return _exp(shape * (log(x) - log(scale)))


def uniform(x: Node, lower: Node, upper: Node) -> Node:
    return ir.choose(ir.both(ir.apply("<=", x, upper), ir.apply("<=", lower, x)), -log(upper - lower), NEVER)


def von_mises(x: Node, mean: Node, kappa: Node) -> Node:
    return kappa * (ir.apply("cos", x - mean) - 1) - (ir.apply("log_i0e", kappa) + math.log(math.tau))


def binomial(k: Node, n: Node, p: Node) -> Node:
    return _of_trials(k, n, times_log(k, p) + times_log(n - k, complement(p)))


def beta_binomial(k: Node, n: Node, a: Node, b: Node) -> Node:
    return _of_trials(k, n, _lgamma(k + a) + _lgamma(n - k + b) - _lgamma(n + a + b) - _log_beta(a, b))


def neg_binomial(k: Node, mean: Node, size: Node) -> Node:
    """The Poisson density, times terms that vanish as the size grows. Stirling's series keeps their digits there."""
    stirling = (k + size - 0.5) * ir.apply("log1p", k / size) - k - k / (12 * size * (k + size))
    rising = ir.choose(ir.apply(">", size, ir.const(1e4)), stirling, _lgamma(k + size) - _lgamma(size) - k * log(size))
    return times_log(k, mean) - _lgamma(k + 1) + rising - (k + size) * ir.apply("log1p", mean / size)


# Tails


def _symmetric(op: str, z: Node, *shapes: Node) -> Tails:
    return ir.apply(op, *shapes, z), ir.apply(op, *shapes, -z)


def normal_tails(x: Node, mean: Node, sd: Node) -> Tails:
    return _symmetric("log_Phi", (x - mean) / sd)


def student_tails(x: Node, nu: Node, location: Node, scale: Node) -> Tails:
    return _symmetric("log_student_cdf", (x - location) / scale, nu)


def gamma_tails(x: Node, shape: Node, rate: Node) -> Tails:
    return ir.apply("log_gamma_cdf", shape, rate * x), ir.apply("log_gamma_sf", shape, rate * x)


def hazard_tails(hazard: Node) -> Tails:
    return _log1m_exp(-hazard), -hazard


def uniform_tails(x: Node, lower: Node, upper: Node) -> Tails:
    x = ir.apply("min", ir.apply("max", x, lower), upper)
    return log((x - lower) / (upper - lower)), log((upper - x) / (upper - lower))


def _log_sum(density: Callable[..., Node], low: Node, high: Node, *arguments: Node) -> Node:
    """The log probability of the counts from `low` to `high`."""
    count = ir.index("")
    step = ir.loop(count, ir.apply("int", low), ir.apply("int", high) + 1)
    return ir.reduce("logsumexp", (step,), density(ir.real(count), *arguments))


def summed_tails(density: Callable[..., Node], k: Node, *arguments: Node) -> Tails:
    """The tails of any family of counts. Where the upper tail is lost in rounding, it is summed over the next 1,000."""
    below = _log_sum(density, _ZERO, k, *arguments)
    far = _log_sum(density, k + 1, k + 1000, *arguments)
    return below, ir.choose(ir.apply("<", below, ir.const(-1e-10)), _log1m_exp(below), far)


# Ordered labels: a label is the interval between two cuts in which z plus noise falls. Each of these takes
# (z, the cut below, the cut above, whether there is one below, whether there is one above).


def _ordered_logistic(z: Node, below: Node, above: Node, has_below: Node, has_above: Node) -> Node:
    """sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a))"""
    ends = ir.choose(has_below, _softplus(below - z), _ZERO) + ir.choose(has_above, _softplus(z - above), _ZERO)
    return ir.choose(ir.both(has_below, has_above), _log1m_exp(below - above), _ZERO) - ends


def _ordered_probit(z: Node, below: Node, above: Node, has_below: Node, has_above: Node) -> Node:
    low, high = _symmetric("log_Phi", below - z), _symmetric("log_Phi", above - z)
    return ir.choose(has_below, ir.choose(has_above, log_between(low, high), low[1]), high[0])


ORDINAL: Mapping[str, Callable[..., Node]] = {"ordered_logistic": _ordered_logistic, "ordered_probit": _ordered_probit}
