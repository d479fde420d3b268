"""A `~` whose child is a weight, as the log density of that weight. Arguments are in Stan's order."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.checker.distributions import argument
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.names import ARGUMENTS, PRIORS, Distribution, meaning
from fgc.compiler.checker.values import Value, label
from fgc.compiler.ir import REAL, Node, densities
from fgc.compiler.ir.program import Prior, Weight
from fgc.grammar import syntax as s

_ZERO, _ONE = ir.const(0.0), ir.const(1.0)
_subtract, _times, _over = (partial(ir.apply, op) for op in "-*/")
_log, _lgamma, _minus = (partial(ir.apply, op) for op in ("log", "lgamma", "neg"))


def weight_of(node: Distribution) -> Weight | None:
    """The child, if it is a weight."""
    found = meaning(node.child.name if isinstance(node.child, s.Subscript) else node.child)
    return found if isinstance(found, Weight) else None


def checked(checker: Expressions, node: Distribution, weight: Weight) -> Prior:
    """Without the steps of its line."""
    if weight.sparse or weight.text_axes:
        message = f"`{weight.name}` has entries only for what the data hold, so it takes no prior"
        raise ModelError(message, node.child.span, "`l2` is a normal prior about 0")
    if weight.simplex != (node.family == "dirichlet"):
        hint = None if weight.simplex else f"declare it as `simplex weight {weight.name}[...]`"
        raise ModelError("`dirichlet` is the prior of a row of a simplex, which has no other", node.span, hint)
    if node.family == "dirichlet":
        return _dirichlet(checker, node, weight)
    if node.family not in (*_FAMILIES, "def"):
        hint = f"priors are {', '.join(['normal', *PRIORS])}, and any def of a log density"
        raise ModelError(f"`{node.family}` gives no real number, and `{weight.name}` is a weight", node.span, hint)
    x = checker.value(node.child).node
    if node.loop is not None:
        stand_in = Node("child", REAL)
        density = ir.real(
            checker.bound(meaning(node.loop.index), Value(stand_in, node.span), node.arguments[0]).number()
        )
        parents = ir.substitute(density, {stand_in: stand_in.having(x)})  # it varies with x, which is no parent
        return Prior(node.span, node.family, (), ir.substitute(density, {stand_in: x}), x, (), (parents,))
    family = _FAMILIES[node.family]
    if weight.lower < family.lower or weight.upper > family.upper:
        bounds = f"> {family.lower:g}" + f" < {family.upper:g}" * (family.upper < math.inf)
        message = f"`{weight.name}` may take values that `{node.family}` does not give"
        raise ModelError(message, node.child.span, f"declare it with the bounds `{bounds}`")
    arguments = [
        argument(checker.value(written), written, what, 0.0, strict=True)
        for written, what in zip(node.arguments, family.positive, strict=True)
    ]
    score = _subtract(family.density(x, *arguments), _log_mass(family, node, weight, arguments))
    return Prior(node.span, node.family, (), score, x, (), tuple(arguments))


def _dirichlet(checker: Expressions, node: Distribution, weight: Weight) -> Prior:
    assert node.loop is not None
    axis, index, (written,) = weight.label_axes[-1], meaning(node.loop.index), node.arguments
    counter = ir.index("", axis)
    loop = ir.loop(counter, ir.ZERO, ir.count(axis))
    p, given = (checker.bound(index, label(axis, counter, node.span), part, loop) for part in (node.child, written))
    alpha = argument(given, written, "a concentration", 0.0, strict=True)
    total = partial(ir.reduce, "sum", (loop,))
    each = _subtract(densities.times_log(_subtract(alpha, _ONE), p.node), _lgamma(alpha))
    score = ir.apply("+", _lgamma(total(alpha)), total(each))
    return Prior(node.span, node.family, (), score, p.node, (loop,), (alpha,))


def finished(prior: Prior, steps: tuple[Node, ...]) -> Prior:
    """With the steps of its line."""
    for part in (part for node in (*steps, *prior.parts) for part in node.walk()):
        if part.op in ("state", "start", "row"):
            message = "a prior counts once for all examples, so it cannot read their data or variables"
            raise ModelError(message, prior.span)
    return replace(prior, steps=steps)


# Truncation


def _log_mass(family: _Family, node: Distribution, weight: Weight, arguments: list[Node]) -> Node:
    """The log probability that the family gives to the weight's bounds; or 0, if that is the same for all weights."""
    below, above = weight.lower > family.lower, weight.upper < family.upper
    if not (below or above) or weight.lower == weight.upper or not any(each.weighted for each in arguments):
        return _ZERO
    lower, upper = ir.const(weight.lower), ir.const(weight.upper)
    if family.centre is not None and below != above and arguments[family.centre] == (lower if below else upper):
        return _ZERO  # one half, as in a half-normal
    for number in (number for number in family.shapes if arguments[number].weighted):
        message = (
            f"the bounds of `{weight.name}` truncate `{node.family}`, whose distribution function cannot be "
            f"differentiated in `{ARGUMENTS[node.family][number]}`"
        )
        raise ModelError(message, node.arguments[number].span, "make that a constant, or widen the bounds")
    assert family.log_tails is not None
    (under_lower, over_lower), (under_upper, over_upper) = (family.log_tails(x, *arguments) for x in (lower, upper))
    if below != above:
        return over_lower if below else under_upper
    # The smaller tails are subtracted, since they keep their digits.
    return ir.choose(
        ir.apply("<", over_lower, under_lower),
        _log_difference(over_lower, over_upper),
        _log_difference(under_upper, under_lower),
    )


def _log_difference(a: Node, b: Node) -> Node:
    """log(exp(a) - exp(b))"""
    return ir.apply("+", a, _log(_minus(ir.apply("expm1", _subtract(b, a)))))


def _normal_tails(x: Node, mean: Node, sd: Node) -> tuple[Node, Node]:
    z = _over(_subtract(x, mean), sd)
    return ir.apply("log_Phi", z), ir.apply("log_Phi", _minus(z))


def _student_tails(x: Node, nu: Node, location: Node, scale: Node) -> tuple[Node, Node]:
    z = _over(_subtract(x, location), scale)
    return ir.apply("log_student_cdf", nu, z), ir.apply("log_student_cdf", nu, _minus(z))


def _gamma_tails(x: Node, shape: Node, rate: Node) -> tuple[Node, Node]:
    return ir.apply("log_gamma_cdf", shape, _times(rate, x)), ir.apply("log_gamma_sf", shape, _times(rate, x))


@dataclass(frozen=True)
class _Family:
    density: Callable[..., Node]
    log_tails: Callable[..., tuple[Node, Node]] | None  # (log P(below x), log P(above x)), of the density's arguments
    positive: tuple[str, ...]  # for each argument, what it is if it must be above 0
    lower: float = -math.inf
    upper: float = math.inf
    centre: int | None = None  # the argument about which it is symmetric
    shapes: tuple[int, ...] = ()  # the arguments in which its tails have no derivative


_FAMILIES = {
    "normal": _Family(densities.normal, _normal_tails, ("", "a standard deviation"), centre=0),
    "student_t": _Family(
        densities.student_t, _student_tails, ("the degrees of freedom", "", "a scale"), centre=1, shapes=(0,)
    ),
    "lognormal": _Family(densities.lognormal, lambda x, *rest: _normal_tails(_log(x), *rest), ("", "a scale"), 0.0),
    "exponential": _Family(densities.exponential, lambda x, rate: _gamma_tails(x, _ONE, rate), ("a rate",), 0.0),
    "gamma": _Family(densities.gamma, _gamma_tails, ("a shape", "a rate"), 0.0, shapes=(0,)),
    "beta": _Family(densities.beta, None, ("a shape", "a shape"), 0.0, 1.0, shapes=(0, 1)),
}
