"""`child ~ distribution` as a score, the log probability of the child, with what EM and sampling need to know of it.

Over labels, a distribution is a score for each label c, and log p(child) = score(child) - logsumexp over c of score(c).
The second term is left out where the scores are known to be normalised.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.checker import axes, subscripts
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.loops import axis_of_bare
from fgc.compiler.checker.names import PRIORS, Distribution, Ref, meaning
from fgc.compiler.checker.values import Value, describe, is_fixed, label
from fgc.compiler.ir import BOOL, INT, REAL, Fault, Node
from fgc.compiler.ir.densities import normal, times_log
from fgc.compiler.ir.program import ROUNDING, Conditional, Factor, SufficientStatistic, Table, Weight, sums_to_one
from fgc.compiler.schema import Axis, Field
from fgc.grammar import syntax as s

_ZERO, _ONE, _NEVER = ir.const(0.0), ir.const(1.0), ir.const(-math.inf)
_STANDARD = ("<bayes>", "<chains>")
_add, _subtract, _times, _over = (partial(ir.apply, op) for op in "+-*/")
_log, _lgamma = partial(ir.apply, "log"), partial(ir.apply, "lgamma")


@dataclass(frozen=True)
class CheckedDistribution:
    """A `~` before the instances of its factor are known."""

    score: Node
    conditional: Conditional

    def factor(self, line: s.Factor, steps: tuple[Node, ...]) -> Factor:
        child, name = self.conditional.child, line.name.id if line.name else None
        if child.role == "data":  # the model is conditional on data, so this is a factor like any other
            return Factor(name, line.span, steps, self.score)
        guards = (_scored(child, self.conditional.cell),) if child.role == "observed" else ()
        return Factor(
            name, line.span, (*steps, *guards), self.score, conditional=replace(self.conditional, steps=steps)
        )


def _scored(child: Field, cell: Node) -> Node:
    """The condition that a `real` or `int` child is not missing, and was not set by an intervention."""
    return ir.load(Node("scored", BOOL, (), child.name), _address(child, cell))


def _address(child: Field, cell: Node) -> Node:
    return ir.apply("+", Node("start", INT, (), child.name), cell)


def as_it_is(checker: Expressions, node: Distribution) -> Node | None:
    """The score of a standard def's `~` whose probabilities are fixed. They need not sum to 1."""
    if node.span.source.name not in _STANDARD:
        return None
    if node.loop is None:
        found = checked(checker, node).score
    else:
        child = checker.value(node.child)
        found = _log(ir.real(checker.bound(meaning(node.loop.index), child, node.arguments[0]).number()))
    return None if found.weighted else found


def checked(checker: Expressions, node: Distribution) -> CheckedDistribution:
    field, cell, child = _child(checker, node)
    if node.loop is not None:
        score, argument, statistics = _by_label(checker, node, node.loop, field, cell, child)
        arguments: tuple[Node, ...] = (argument,)
    else:
        given = [checker.value(argument) for argument in node.arguments]
        arguments = tuple(ir.real(value.number()) for value in given)
        score, statistics = _FAMILIES[node.family](_Call(checker, node, field, child, given))
    reads = [part.detail for argument in arguments for part in argument.walk() if part.op == "weight"]
    statistics = [replace(each, closed=reads.count(each.weight.detail) == 1) for each in statistics]
    return CheckedDistribution(score, Conditional(field, cell, (), node.family, arguments, tuple(statistics)))


def _child(checker: Expressions, node: Distribution) -> tuple[Field, Node, Value]:
    """(its declaration, its cell, its value)."""
    span = node.child.span
    name, indices = (node.child.name, node.child.indices) if isinstance(node.child, s.Subscript) else (node.child, ())
    if isinstance(name, Ref) and name.declared is None:
        raise name.unknown()
    field = meaning(name)
    if node.family in PRIORS:
        raise ModelError(
            f"`{node.family}` is a prior, so the left of `~` is a weight", span, "a def serves for a `real`"
        )
    if not (isinstance(name, Ref) and isinstance(field, Field)):
        raise ModelError("the left of `~` is one entry of a variable", span)
    if field.role == "data" and not node.in_def:
        raise ModelError(f"`{field.name}` is data, which has no distribution", span, "declare it as a `var`")
    cell = subscripts.entry(checker, name, indices, span)
    if cell.states:
        raise ModelError("a variable cannot subscript the left of `~`", span)
    if field.role != "observed":
        return field, cell, checker.value(node.child)
    value = ir.load(Node("data", REAL, (), field.name), _address(field, cell))
    return field, cell, Value(ir.apply("int", value) if field.type == "int" else value, span)


def _mismatch(node: Distribution, field: Field, wanted: str, hint: str | None = None) -> ModelError:
    kind = describe(field.type) if isinstance(field.type, Axis) else f"`{field.type}`"
    return ModelError(f"`{node.family}` gives {wanted}, but `{field.name}` takes {kind}", node.child.span, hint)


# Distributions that are written as a value for each label


def _by_label(
    checker: Expressions, node: Distribution, loop: s.Loop, field: Field, cell: Node, child: Value
) -> tuple[Node, Node, list[SufficientStatistic]]:
    """(the score, an expression that reads the parents, the statistics)."""
    index, (body,) = meaning(loop.index), node.arguments
    if child.axis is None or child.position is None:
        if node.family != "def":
            raise _mismatch(node, field, "a label", "give it a domain or a range; or use `poisson` or `normal`")
        # The def reads its child through an array of its own, so that the child is not taken for a parent.
        data, own = (Node(op, REAL, (), field.name) for op in ("data", "child"))
        density = ir.real(
            checker.bound(index, replace(child, node=ir.substitute(child.node, {data: own})), body).number()
        )
        return ir.substitute(density, {own: data}), ir.choose(_scored(field, cell), density, _ZERO), []
    axis = child.axis
    if node.family != "def":
        axis = axes.axis(checker.value, loop.axis) if loop.axis else axis_of_bare(loop.index, [body])
        if axis != child.axis and not (_is_binary(axis) and _is_binary(child.axis)):
            raise _mismatch(
                node, field, f"a label of {describe(axis)}", "the two need the same labels in the same order"
            )
    counter = ir.index("", axis)
    step = ir.loop(counter, ir.ZERO, ir.count(axis))
    each = ir.real(checker.bound(index, label(axis, counter, child.span), body, step).number())
    parents = ir.reduce("sum", (step,), each)
    if node.family != "categorical":
        return _normalised(each, step, child.position), parents, []
    chosen = _at(each, step, child.position)
    if not _is_distribution(body, loop, each, counter):
        chosen = ir.check(ir.apply(">=", chosen, _ZERO), chosen, Fault("a probability here is below 0", body.span))
        near = ir.apply("<=", ir.apply("abs", _subtract(parents, _ONE)), ir.const(ROUNDING))
        hint = "declare the table as a `simplex weight`, or give scores to `categorical_logit`"
        return (
            _add(_log(chosen), ir.check(near, _ZERO, Fault("these probabilities do not sum to 1", body.span, hint))),
            parents,
            [],
        )
    return _log(chosen), parents, [SufficientStatistic("share", chosen, _ONE, _ZERO)] if chosen.op == "weight" else []


def _is_binary(axis: Axis) -> bool:
    return is_fixed(axis) and tuple(axis.labels_for({}, {})[:3]) == (0, 1)


def _is_distribution(body: s.Node, loop: s.Loop, each: Node, counter: Node) -> bool:
    """Whether it is a whole row of a simplex weight or a constant. Any other such row is refused."""
    if not isinstance(body, s.Subscript) or meaning(body.indices[-1]) is not meaning(loop.index):
        return False
    table = meaning(body.name)
    readings = sum(part == counter for part in each.walk())
    if not isinstance(table, Weight | Table) or readings != 1 or table.axes[-1] != counter.detail[2]:
        return False
    if isinstance(table, Weight) and not table.simplex:
        hint = f"declare it as `simplex weight {table.name}[...]`, or use `categorical_logit`"
        raise ModelError(f"nothing makes the rows of `{table.name}` sum to 1", body.span, hint)
    if isinstance(table, Table) and not sums_to_one(table.values):
        hint = "a row runs along the last axis; `categorical_logit(log(p[c]) for c)` divides by the sum"
        raise ModelError(f"each row of `{table.name}` must be at least 0 and sum to 1", body.span, hint)
    return True


def _at(each: Node, step: Node, position: Node) -> Node:
    """The value for the child's own label."""
    if any(step.detail in state.indices for state in each.states):  # a state cannot choose which variable is read
        return ir.reduce("sum", (step,), ir.choose(ir.apply("==", step.detail, position), each, _ZERO))
    return ir.substitute(each, {step.detail: position})


def _normalised(each: Node, step: Node, position: Node) -> Node:
    return _subtract(_at(each, step, position), ir.reduce("logsumexp", (step,), each))


# Distributions with numbers for arguments


@dataclass(frozen=True)
class _Call:
    checker: Expressions
    node: Distribution
    field: Field
    child: Value
    given: list[Value]

    def argument(
        self, number: int, what: str = "", low: float = -math.inf, high: float = math.inf, *, strict: bool = False
    ) -> Node:
        return argument(self.given[number], self.node.arguments[number], what, low, high, strict=strict)

    def truth(self) -> Node:
        if self.child.axis is None or self.child.position is None or not _is_binary(self.child.axis):
            raise _mismatch(self.node, self.field, "`bool`, or the labels 0 and 1", "`categorical` takes any labels")
        return ir.apply("==", self.child.position, ir.ONE)

    def counted(self, log_probability: Callable[[Node], Node]) -> tuple[Node, Node | None]:
        """(the score, the count as a real; None if the child takes labels, over which the score is normalised)."""
        axis, position = self.child.axis, self.child.position
        if axis is not None and position is not None and axis.is_range:
            counter = ir.index("", axis)
            count = ir.real(label(axis, counter, self.child.span).node)
            each = ir.choose(ir.apply("<", count, _ZERO), _NEVER, log_probability(count))
            return _normalised(each, ir.loop(counter, ir.ZERO, ir.count(axis)), position), None
        if self.field.type != "int":
            raise _mismatch(self.node, self.field, "a count", "declare it as `int`, or with a range such as `0..9`")
        count = ir.real(self.child.node)
        negative = Fault(f"`{self.field.name}` is below 0, and `{self.node.family}` gives a count", self.child.span)
        count = ir.check(ir.apply(">=", count, _ZERO), count, negative)
        return log_probability(count), count


def argument(
    given: Value, written: s.Node, what: str, low: float, high: float = math.inf, *, strict: bool = False
) -> Node:
    """As a real, with a check of its range unless a weight's bounds vouch for it."""
    value = ir.real(given.number())
    weight = meaning(written.name if isinstance(written, s.Subscript) else written)
    if not what or (
        isinstance(weight, Weight)
        and value.op == "weight"
        and (weight.lower > low or (weight.lower == low and (weight.strict[0] or not strict)))
        and weight.upper <= high
    ):
        return value
    inside = ir.apply(">" if strict else ">=", value, ir.const(low))
    inside = ir.both(inside, ir.apply("<=", value, ir.const(high))) if high < math.inf else inside
    wanted = f"from {low:g} to {high:g}" if high < math.inf else f"{'above' if strict else 'at least'} {low:g}"
    bounds = f"> {low:g}" + f" < {high:g}" * (high < math.inf)
    hint = f"declare it with the bounds `{bounds}`" if isinstance(weight, Weight) else None
    if inside == ir.FALSE:
        raise ModelError(f"{what} must be {wanted}", written.span)
    return ir.check(inside, value, Fault(f"{what} must be {wanted}", written.span, hint))


def _bare(node: Node) -> Node | None:
    """The weight that an argument is, under any check of its range."""
    node = node.args[1] if node.op == "check" else node
    return node if node.op == "weight" else None


def _mean_of(argument: Node, above: Node | None, below: Node = _ONE) -> list[SufficientStatistic]:
    weight = _bare(argument)
    return [SufficientStatistic("mean", weight, above, below)] if weight and above else []


def _bernoulli(call: _Call) -> tuple[Node, list[SufficientStatistic]]:
    truth, p = call.truth(), call.argument(0, "a probability", 0.0, 1.0)
    return ir.choose(truth, _log(p), _log(_subtract(_ONE, p))), _mean_of(p, ir.real(truth))


def _bernoulli_logit(call: _Call) -> tuple[Node, list[SufficientStatistic]]:
    sign = ir.choose(call.truth(), ir.const(-1.0), _ONE)
    return ir.apply("neg", ir.apply("softplus", _times(sign, call.argument(0)))), []


def _binomial(call: _Call) -> tuple[Node, list[SufficientStatistic]]:
    call.given[0].integer()
    n, p = call.argument(0, "the number of trials", 0.0), call.argument(1, "a probability", 0.0, 1.0)

    def log_probability(k: Node) -> Node:
        rest = _subtract(n, k)
        ways = _subtract(_lgamma(_add(n, _ONE)), _add(_lgamma(_add(k, _ONE)), _lgamma(_add(rest, _ONE))))
        value = _add(ways, _add(times_log(k, p), times_log(rest, _subtract(_ONE, p))))
        return ir.choose(ir.apply(">", k, n), _NEVER, value)

    score, count = call.counted(log_probability)
    return score, _mean_of(p, count, n)


def _poisson(call: _Call) -> tuple[Node, list[SufficientStatistic]]:
    rate = call.argument(0, "a rate", 0.0)
    score, count = call.counted(lambda k: _subtract(_subtract(times_log(k, rate), rate), _lgamma(_add(k, _ONE))))
    product = rate.args[1] if rate.op == "check" else rate
    for weight, exposure in (product.args, product.args[::-1]) if product.op == "*" else ():
        if _bare(weight) and not exposure.weighted:
            return score, _mean_of(weight, count, exposure)
    return score, _mean_of(rate, count)


def _normal(call: _Call) -> tuple[Node, list[SufficientStatistic]]:
    if call.field.type != "real":
        raise _mismatch(
            call.node,
            call.field,
            "a `real`",
            "over labels, use a def such as `def bell(x, m, s) = -((x - m) / s) ** 2 / 2`",
        )
    mean, sd = call.argument(0), call.argument(1, "a standard deviation", 0.0, strict=True)
    residual = _subtract(call.child.node, mean)
    score, statistics = normal(call.child.node, mean, sd), []
    # One added weight at a time can take the residual's mean: that of a hidden state, if there is one.
    for weight in sorted(_added_weights(mean), key=lambda weight: not weight.states)[:1]:
        precision = _over(_ONE, _times(sd, sd))
        statistics.append(SufficientStatistic("mean", weight, _times(_add(residual, weight), precision), precision))
    if scale := _bare(sd):
        statistics.append(SufficientStatistic("scale", scale, _times(residual, residual), _ONE))
    return score, statistics


def _added_weights(node: Node) -> Iterator[Node]:
    if node.op == "weight":
        yield node
    for part in node.args if node.op == "+" else node.args[:1] if node.op == "-" else ():
        yield from _added_weights(part)


_FAMILIES: dict[str, Callable[[_Call], tuple[Node, list[SufficientStatistic]]]] = {
    "bernoulli": _bernoulli,
    "bernoulli_logit": _bernoulli_logit,
    "binomial": _binomial,
    "poisson": _poisson,
    "normal": _normal,
}
