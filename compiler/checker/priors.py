"""A `~` whose child is a weight, as the log density of that weight. Arguments are in Stan's order."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.checker import arguments, matrices
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.names import Distribution, meaning
from fgc.compiler.checker.values import Value, label
from fgc.compiler.ir import REAL, Node, densities
from fgc.compiler.ir.families import FAMILIES, POSITIVE, Argument, Family, Range
from fgc.compiler.ir.program import Prior, Weight
from fgc.grammar import syntax as s

_ZERO = ir.const(0.0)
_PRIORS = [name for name, family in FAMILIES.items() if family.gives == "real"]


def weight_of(node: Distribution) -> Weight | None:
    """The child, if it is a weight."""
    found = meaning(node.child.name if isinstance(node.child, s.Subscript) else node.child)
    return found if isinstance(found, Weight) else None


def checked(checker: Expressions, node: s.Node, weight: Weight, *, normalise: bool = False) -> Prior:
    """The prior, without the steps of its line. With `normalise`, even a constant truncation is divided out."""
    assert isinstance(node, Distribution)
    if weight.sparse or weight.text_axes:
        message = f"`{weight.name}` has entries only for what the data hold, so it takes no prior"
        raise ModelError(message, node.child.span, "`l2` is a normal prior about 0")
    if node.family == "inv_wishart":
        return matrices.inv_wishart(checker, node, weight)
    if weight.covariance:
        raise ModelError("the prior of a covariance is `inv_wishart`", node.span, "as in `S ~ inv_wishart(nu, scale)`")
    if node.family == "multi_normal" and not weight.simplex:
        return matrices.normal_prior(checker, node, weight)
    if node.family == "if" and not weight.simplex:
        test = checker.condition(node.arguments[0]).truth()
        with checker.branch():
            a, b = (checked(checker, each, weight, normalise=normalise or test.weighted) for each in node.arguments[1:])
        if a.row or b.row:
            raise ModelError("`if` cannot choose the prior of a row", node.span, "give each its own line, with a guard")
        read = [ir.choose(c, x, _ZERO) for c, p in ((test, a), (ir.apply("not", test), b)) for x in p.arguments]
        name = "def" if "def" in (a.family, b.family) else "if"
        return Prior(node.span, name, (), ir.choose(test, a.score, b.score), a.child, (), (ir.real(test), *read))
    if weight.simplex != (node.family == "dirichlet"):
        hint = None if weight.simplex else f"declare it as `simplex weight {weight.name}[...]`"
        raise ModelError("`dirichlet` is the prior of a row of a simplex, which has no other", node.span, hint)
    if node.family == "dirichlet":
        return _dirichlet(checker, node, weight)
    if node.family not in (*_PRIORS, "def"):
        hint = f"priors are {', '.join(_PRIORS)}, dirichlet, and any def of a log density"
        if node.family == "point":
            raise ModelError("a prior needs a density", node.span, "the option `fixed` holds a weight at a value")
        raise ModelError(f"`{node.family}` gives no real number, and `{weight.name}` is a weight", node.span, hint)
    x = checker.value(node.child).node
    if node.loop is not None:
        stand_in = Node("child", REAL)
        density = ir.real(
            checker.bound(meaning(node.loop.index), Value(stand_in, node.span), node.arguments[0]).number()
        )
        parents = ir.substitute(density, {stand_in: stand_in.having(x)})  # it varies with x, which is no parent
        return Prior(node.span, node.family, (), ir.substitute(density, {stand_in: x}), x, (), (parents,))
    family, (_, given) = FAMILIES[node.family], arguments.of_family(checker, node)
    support = _support(node.family, given, weight)
    if weight.lower < support.low or weight.upper > support.high:
        message = f"`{weight.name}` may take values that `{node.family}` does not give"
        hint = "> -pi < pi" if family.circular else support.bounds
        raise ModelError(message, node.child.span, f"declare it with the bounds `{hint}`")
    score = family.log_density(x, *given)
    if normalise or any(each.weighted for each in given):
        score -= _log_mass(family, support, node, weight, given)
    return Prior(node.span, node.family, (), score, x, (), given)


def _support(name: str, given: tuple[Node, ...], weight: Weight) -> Range:
    """The values that a prior gives. Those of an angle are any one turn."""
    if name == "uniform" and all(each.op == "const" for each in given):
        return Range(given[0].detail, given[1].detail)
    if not FAMILIES[name].circular:
        return FAMILIES[name].support
    low = weight.lower if math.isfinite(weight.lower) else -math.pi
    return Range(
        low, weight.upper if math.isclose(weight.upper - low, 2 * math.pi, rel_tol=1e-4) else low + 2 * math.pi
    )


def _dirichlet(checker: Expressions, node: Distribution, weight: Weight) -> Prior:
    assert node.loop is not None
    axis, index, (written,) = weight.label_axes[-1], meaning(node.loop.index), node.arguments
    counter = ir.index("", axis)
    loop = ir.loop(counter, ir.ZERO, ir.count(axis))
    p, given = (checker.bound(index, label(axis, counter, node.span), part, loop) for part in (node.child, written))
    alpha = arguments.ranged(checker, given, Argument("alpha", "a concentration", POSITIVE))
    row = (loop, *weight.guards_at(p.node.args[0]))
    total = partial(ir.reduce, "sum", row)
    each = densities.times_log(alpha - 1, p.node) - ir.apply("lgamma", alpha)
    score = ir.apply("lgamma", total(alpha)) + total(each)
    return Prior(node.span, node.family, (), score, p.node, row, (alpha,))


def finished(prior: Prior, steps: tuple[Node, ...]) -> Prior:
    """The prior with the steps of its line."""
    for part in (part for node in (*steps, *prior.parts) for part in node.walk()):
        if part.op in ("state", "start", "row"):
            message = "a prior counts once for all examples, so it cannot read their data or variables"
            raise ModelError(message, prior.span)
    return replace(prior, steps=steps)


def _log_mass(family: Family, support: Range, node: Distribution, weight: Weight, given: tuple[Node, ...]) -> Node:
    """The log probability that the family gives to the weight's bounds, which truncate it."""
    below, above = weight.lower > support.low, weight.upper < support.high
    if not (below or above) or weight.lower == weight.upper:
        return _ZERO
    lower, upper = ir.const(weight.lower), ir.const(weight.upper)
    if family.centre is not None and below != above and given[family.centre] == (lower if below else upper):
        return ir.const(-math.log(2))  # as in a half-normal
    reason = f"the bounds of `{weight.name}` truncate"
    arguments.refuse_shapes(node, given, reason, "make that a constant, or widen the bounds")
    if family.log_tails is None:
        raise ModelError(f"{reason} `{node.family}`, which has no distribution function to differentiate", node.span)
    at_lower, at_upper = family.tails(lower, *given), family.tails(upper, *given)
    return densities.log_between(at_lower, at_upper) if below and above else at_lower[1] if below else at_upper[0]
