"""A `~` whose child is a weight, as the log density of that weight. Arguments are in Stan's order."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.checker.distributions import argument, normal, times_log
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.names import PRIORS, Distribution, meaning
from fgc.compiler.checker.values import Value, label
from fgc.compiler.ir import REAL, Node
from fgc.compiler.ir.program import Prior, Table, Weight
from fgc.grammar import syntax as s

_ONE, _HALF = ir.const(1.0), ir.const(0.5)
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
        return Prior(node.span, (), ir.substitute(density, {stand_in: x}), x, (), (density,))
    family = _FAMILIES[node.family]
    if weight.lower < family.lower or weight.upper > family.upper:
        bounds = f"> {family.lower:g}" + f" < {family.upper:g}" * (family.upper < math.inf)
        message = f"`{weight.name}` may take values that `{node.family}` does not give"
        raise ModelError(message, node.child.span, f"declare it with the bounds `{bounds}`")
    arguments = [
        argument(checker.value(written), written, what, 0.0, strict=True)
        for written, what in zip(node.arguments, family.positive, strict=True)
    ]
    return Prior(node.span, (), family.density(x, *arguments), x, (), tuple(arguments))


def _dirichlet(checker: Expressions, node: Distribution, weight: Weight) -> Prior:
    """Entries that were declared to start at 0 are always 0, and are no part of the row."""
    assert node.loop is not None
    axis, index, (written,) = weight.label_axes[-1], meaning(node.loop.index), node.arguments
    counter = ir.index("", axis)
    loop = ir.loop(counter, ir.ZERO, ir.count(axis))
    p, given = (checker.bound(index, label(axis, counter, node.span), part, loop) for part in (node.child, written))
    alpha, row = argument(given, written, "a concentration", 0.0, strict=True), [loop]
    if weight.start is not None and not weight.start.all():
        start = Node("table", REAL, (), Table(weight.name, weight.label_axes, weight.start))
        row.append(ir.apply(">", ir.load(start, p.node.args[0]), ir.const(0.0)))
    total = partial(ir.reduce, "sum", tuple(row))
    score = _sum(_lgamma(total(alpha)), total(_subtract(times_log(_subtract(alpha, _ONE), p.node), _lgamma(alpha))))
    return Prior(node.span, (), score, p.node, (loop,), (alpha,))


def finished(prior: Prior, steps: tuple[Node, ...]) -> Prior:
    """With the steps of its line."""
    for part in (part for node in (*steps, *prior.parts) for part in node.walk()):
        if part.op in ("state", "start", "row"):
            message = "a prior counts once for all examples, so it cannot read their data or variables"
            raise ModelError(message, prior.span)
    return replace(prior, steps=steps)


def _sum(*terms: Node) -> Node:
    return reduce(partial(ir.apply, "+"), terms)


def _beta(x: Node, a: Node, b: Node) -> Node:
    powers = times_log(_subtract(a, _ONE), x), times_log(_subtract(b, _ONE), _subtract(_ONE, x))
    return _subtract(_sum(*powers, _lgamma(_sum(a, b))), _sum(_lgamma(a), _lgamma(b)))


def _gamma(x: Node, shape: Node, rate: Node) -> Node:
    powers = times_log(_subtract(shape, _ONE), x), _times(shape, _log(rate))
    return _subtract(_sum(*powers), _sum(_times(rate, x), _lgamma(shape)))


def _student_t(x: Node, nu: Node, location: Node, scale: Node) -> Node:
    z, power = _over(_subtract(x, location), scale), _times(_HALF, _sum(nu, _ONE))
    width = _sum(_lgamma(_times(_HALF, nu)), _times(_HALF, _log(_times(ir.const(math.pi), nu))), _log(scale))
    return _sum(_lgamma(power), _minus(width), _minus(_times(power, _log(_sum(_ONE, _over(_times(z, z), nu))))))


@dataclass(frozen=True)
class _Family:
    density: Callable[..., Node]
    positive: tuple[str, ...]  # for each argument, what it is if it must be above 0
    lower: float = -math.inf
    upper: float = math.inf


_FAMILIES = {
    "normal": _Family(normal, ("", "a standard deviation")),
    "student_t": _Family(_student_t, ("the degrees of freedom", "", "a scale")),
    "lognormal": _Family(lambda x, mu, sigma: _subtract(normal(_log(x), mu, sigma), _log(x)), ("", "a scale"), 0.0),
    "exponential": _Family(lambda x, rate: _subtract(_log(rate), _times(rate, x)), ("a rate",), 0.0),
    "gamma": _Family(_gamma, ("a shape", "a rate"), 0.0),
    "beta": _Family(_beta, ("a shape", "a shape"), 0.0, 1.0),
}
