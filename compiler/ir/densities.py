"""Log densities as expressions. Each takes the value, and then its family's arguments in Stan's order."""

from __future__ import annotations

import math
from functools import partial, reduce

from fgc.compiler import ir
from fgc.compiler.ir import Node

_ZERO, _HALF, _ONE = ir.const(0.0), ir.const(0.5), ir.const(1.0)
_subtract, _times, _over = (partial(ir.apply, op) for op in "-*/")
_log, _lgamma, _minus = (partial(ir.apply, op) for op in ("log", "lgamma", "neg"))


def _sum(*terms: Node) -> Node:
    return reduce(partial(ir.apply, "+"), terms)


def times_log(count: Node, x: Node) -> Node:
    """count * log(x), which is 0 for a count of 0."""
    return ir.choose(ir.apply("==", count, _ZERO), _ZERO, _times(count, _log(x)))


def normal(x: Node, mean: Node, sd: Node) -> Node:
    z = _over(_subtract(x, mean), sd)
    return _subtract(_subtract(_times(ir.const(-0.5), _times(z, z)), _log(sd)), ir.const(math.log(2 * math.pi) / 2))


def beta(x: Node, a: Node, b: Node) -> Node:
    powers = times_log(_subtract(a, _ONE), x), times_log(_subtract(b, _ONE), _subtract(_ONE, x))
    return _subtract(_sum(*powers, _lgamma(_sum(a, b))), _sum(_lgamma(a), _lgamma(b)))


def gamma(x: Node, shape: Node, rate: Node) -> Node:
    powers = times_log(_subtract(shape, _ONE), x), _times(shape, _log(rate))
    return _subtract(_sum(*powers), _sum(_times(rate, x), _lgamma(shape)))


def student_t(x: Node, nu: Node, location: Node, scale: Node) -> Node:
    z, power = _over(_subtract(x, location), scale), _times(_HALF, _sum(nu, _ONE))
    width = _sum(_lgamma(_times(_HALF, nu)), _times(_HALF, _log(_times(ir.const(math.pi), nu))), _log(scale))
    return _sum(_lgamma(power), _minus(width), _minus(_times(power, _log(_sum(_ONE, _over(_times(z, z), nu))))))


def lognormal(x: Node, mu: Node, sigma: Node) -> Node:
    return _subtract(normal(_log(x), mu, sigma), _log(x))


def exponential(x: Node, rate: Node) -> Node:
    return _subtract(_log(rate), _times(rate, x))
