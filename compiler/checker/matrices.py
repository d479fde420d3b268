"""The distributions that take a square table, and read an array that is derived from all of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from fgc.base.errors import ModelError, Span
from fgc.compiler import ir
from fgc.compiler.checker import arguments, subscripts
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.names import Declared, Distribution, Index, Ref, meaning
from fgc.compiler.checker.values import Value, describe, label
from fgc.compiler.ir import BOOL, INT, REAL, Fault, Node
from fgc.compiler.ir.densities import log, normal
from fgc.compiler.ir.derived import Function
from fgc.compiler.ir.families import NOT_NEGATIVE, POSITIVE, Argument
from fgc.compiler.ir.program import ROUNDING, Branch, Factor, Law, Prior, SufficientStatistic, Table, Weight
from fgc.compiler.schema import Axis, Field
from fgc.grammar import syntax as s

_ZERO, _ONE = ir.const(0.0), ir.const(1.0)
_BAD_RATE = "a rate must be finite and at least 0"


def _over(axis: Axis) -> tuple[Node, Node]:
    """(a new index, its loop)."""
    return (counter := ir.index("", axis)), ir.loop(counter, ir.ZERO, ir.count(axis))


@dataclass(frozen=True)
class _Square:
    """A square table, as an argument gives it."""

    array: Any  # what its name stands for
    axis: Axis
    matrix: Node  # the sum of its entries
    span: Span

    @staticmethod
    def of(checker: Expressions, node: s.Node, family: str) -> _Square:
        name, indices = (node.name, node.indices) if isinstance(node, s.Subscript) else (node, ())
        if isinstance(name, Ref) and name.declared is None:
            raise name.unknown()
        axes: Any = getattr(array := meaning(name), "axes", ())
        if not isinstance(name, Ref) or len(axes) != len(indices) + 2:
            hint = "a `let` can work one out; subscripts, such as a hidden state, may choose among several"
            raise ModelError(f"`{family}` takes a square table: an array with two subscripts short", node.span, hint)
        if None in axes or axes[-1] != axes[-2]:
            raise ModelError(f"the last two axes of `{name.id}` must be equal, and none can be `text`", node.span)
        row, column = (Ref(node.span, "", Declared(Index(), node.span), {}) for _ in range(2))
        (i, over_i), (j, over_j) = _over(axes[-1]), _over(axes[-1])
        checker.bound(row.meaning, label(axes[-1], i, node.span), row)
        written = s.Subscript(node.span, name, (*indices, row, column))
        entry = ir.real(checker.bound(column.meaning, label(axes[-1], j, node.span), written).number())
        if (matrix := ir.reduce("sum", (over_i, over_j), entry)).is_global:
            raise ModelError("each entry of this table must read the same variables", node.span)
        return _Square(array, axes[-1], matrix, node.span)

    @property
    def side(self) -> Node:
        return ir.count(self.axis)

    def entry(self, row: Node, column: Node) -> Node:
        over_i, over_j, entry = self.matrix.args
        return subscripts.at_position(subscripts.at_position(entry, over_i.detail, row), over_j.detail, column)

    def derived(self, function: str, place: Node, cell: Node, key: Node = _ZERO) -> Node:
        key = key if function == "whitening" else ir.reduce("sum", (), key)
        return Node("derived", REAL, (place, self.matrix, key, cell), Function(function))

    def defined(self, value: Node, message: str, hint: str | None = None) -> Node:
        """The value, with a check that it is no NaN."""
        return ir.check(ir.apply("==", value, value), value, Fault(message, self.span, hint))

    def label(self, node: Distribution, child: Value) -> Node:
        """The child's position on the table's axis."""
        if child.axis != self.axis or child.position is None:
            message = (
                f"`{node.family}` gives a label of {describe(self.axis)} here, which the left of `~` does not take"
            )
            raise ModelError(message, node.child.span, "the two need the same labels in the same order")
        return child.position


def _among_all(field: Field, cell: Node) -> Node:
    """The place of a cell among those of all examples."""
    return Node("origin", INT, (), field) + cell


def stationary(checker: Expressions, node: Distribution, field: Field, cell: Node, child: Value) -> Law:
    """`categorical(stationary(move))`"""
    table, whole = _Square.of(checker, node.arguments[0], "stationary"), _ZERO
    p, name = table.derived("stationary", table.label(node, child), _among_all(field, cell)), table.array.name
    if isinstance(table.array, Weight) and not table.array.simplex:
        hint = f"declare it as `simplex weight {name}[...]`"
        raise ModelError(f"nothing makes the rows of `{name}` sum to 1", table.span, hint)
    if not isinstance(table.array, Weight):
        (i, over_i), (j, over_j) = _over(table.axis), _over(table.axis)
        near = ir.apply("<=", ir.apply("abs", ir.reduce("sum", (over_j,), table.entry(i, j)) - 1), ir.const(ROUNDING))
        sound = ir.reduce("all", (over_i,), ir.both(near, ir.apply(">=", table.entry(i, i), _ZERO)))
        whole = ir.check(sound, _ZERO, Fault(f"each row of `{name}` must be at least 0 and sum to 1", table.span))
    hint = "it needs probabilities, and just one set of states that is never left"
    p = table.defined(p, f"`{name}` has no single stationary row", hint)
    return Law(whole + log(p), (table.matrix,), (Branch("categorical", ()),))


# Chains in continuous time


def ctmc(checker: Expressions, node: Distribution, field: Field, cell: Node, child: Value) -> Law:
    """P = exp(elapsed Q). A recorded entry into a state of `exact` has the density sum of P[from, k] Q[k, to]."""
    rates, given = _Square.of(checker, node.arguments[0], "ctmc"), checker.value(node.arguments[2])
    to, origin = rates.label(node, child), checker.position(node.arguments[1], rates.axis, rates.array.name)
    if not given.node.is_static:
        hint = "let them choose the rates, as in `ctmc(rate[group], ...)`, or scale those in a `let`"
        raise ModelError("the time that has elapsed cannot read a weight or a variable with labels", given.span, hint)
    elapsed = arguments.ranged(checker, given, Argument("elapsed", "the time that has elapsed", NOT_NEGATIVE))
    finite = ir.apply("<", elapsed, ir.const(math.inf))
    elapsed = arguments.checked(finite, elapsed, given, "the time that has elapsed must be finite")
    if isinstance(table := rates.array, Table) and (table.values * (1 - np.eye(table.values.shape[-1])) < 0).any():
        raise ModelError(_BAD_RATE, rates.span)
    if isinstance(rates.array, Weight) and rates.array.lower < 0:
        hint = "declare it with the bound `> 0`, and with a guard such as `if a != b` for the moves that can happen"
        raise ModelError(f"nothing keeps the rates in `{rates.array.name}` from falling below 0", rates.span, hint)

    def probability(state: Node) -> Node:
        return rates.derived("transitions", origin * rates.side + state, _among_all(field, cell), elapsed)

    p = probability(to)
    for written in node.arguments[3:]:
        if not isinstance(written, s.Set):
            raise ModelError("the states that are entered at an exact time are a set, such as `{4}`", written.span)
        places = [checker.position(item, rates.axis, rates.array.name) for item in written.items]
        exact = reduce(ir.either, (ir.apply("==", to, place) for place in places), ir.FALSE)
        # After a visit at which nothing was recorded, a chain that is in the state has only now entered it.
        seen = _recorded(field, origin.args[0]) if origin.op == "state" and origin.detail is field else ir.TRUE
        entered = ir.both(exact, ir.choose(seen, ir.apply("!=", origin, to), ir.TRUE))
        k, over_k = _over(rates.axis)
        ways = ir.choose(ir.apply("!=", k, to), probability(k) * rates.entry(k, to), _ZERO)
        p = ir.choose(ir.both(_recorded(field, cell), entered), ir.reduce("sum", (over_k,), ways), p)
    p = rates.defined(p, _BAD_RATE)
    sketch = rates.matrix.having(*rates.matrix.args[:2], elapsed * ir.real(rates.side) * rates.matrix.args[2])
    return Law(log(p), (ir.real(origin), ir.real(given.number()), rates.matrix), (Branch("ctmc", ()),), (), sketch)


def _recorded(field: Field, cell: Node) -> Node:
    return ir.load(Node("recorded", BOOL, (), (field, ())), _among_all(field, cell))


def with_witnesses(factors: Sequence[Factor]) -> tuple[Factor, ...]:
    """A hidden state counts as recorded where a variable is, which has its axes and a `~` that reads it."""
    conditionals = [factor.conditional for factor in factors if factor.conditional]

    def change(node: Node) -> Node | None:
        if node.op != "recorded":
            return None
        for plain in (factor for factor in factors if not factor.conditional):
            message = (
                "a time of entry has a density, so beside the `exact` states of `ctmc`, every factor must be a `~`"
            )
            raise ModelError(message, plain.span)
        field, alike = node.detail[0], [each for each in conditionals if each.child.axes == node.detail[0].axes]
        readers = (
            c.child for c in alike if any(state.detail is field for part in c.arguments for state in part.states)
        )
        return Node("recorded", BOOL, (), (field, tuple(dict.fromkeys(each.name for each in (field, *readers)))))

    return tuple(replace(each, body=ir.rewrite(each.body, change)) if each.body.derives else each for each in factors)


# The multivariate normal


@dataclass(frozen=True)
class _Whitening:
    """The entries of what `matrix_functions.whitening` gives. `present` is a row, as a sum."""

    table: _Square
    cell: Node
    present: Node

    @staticmethod
    def of(table: _Square, cell: Node, present: Node | None = None) -> _Whitening:
        if isinstance(table.array, Weight) and not table.array.symmetric:
            hint = f"declare it as `covariance weight {table.array.name}[...]`"
            raise ModelError(f"nothing makes `{table.array.name}` symmetric and positive definite", table.span, hint)
        return _Whitening(table, cell, present or ir.reduce("all", (_over(table.axis)[1],), ir.TRUE))

    def entry(self, i: Node, j: Node) -> Node:
        return self.table.derived("whitening", i * (2 * self.table.side + 1) + j, self.cell, self.present)

    def log_diagonal(self, i: Node) -> Node:
        return self.table.defined(
            self.entry(i, self.table.side), "a covariance must be symmetric and positive definite"
        )

    def completing(self, i: Node, j: Node) -> Node:
        return self.entry(i, j + (self.table.side + 1))


@dataclass(frozen=True)
class Row:
    """A row on the left of `~`. The other fields are of its entry at the index of `loop`."""

    loop: Node
    value: Node
    address: Node  # among all cells of the variable or the weight
    present: Node = ir.TRUE
    complete: Node = ir.TRUE  # whether the whole row is present


def multi_normal(checker: Expressions, node: Distribution, row: Row) -> Law:
    """Each entry is normal given those before it, where the entries that are present come before the missing ones:

    log p(x[i] | those) = log W[i, i] - (sum over j of W[i, j] (x[j] - mean[j]))**2 / 2 - log(2 pi) / 2
    """
    assert node.loop is not None
    table, written, i = _Square.of(checker, node.arguments[1], "multi_normal"), node.arguments[0], row.loop.detail
    index, axis, (j, over_j) = meaning(node.loop.index), i.detail[2], _over(i.detail[2])
    entry = written if isinstance(written, s.Subscript) and meaning(written.indices[-1]) is index else None
    for span, along in ((written.span, meaning(entry.name).axes[-1] if entry else axis), (table.span, table.axis)):
        if along != axis:
            raise ModelError(f"this must lie along {describe(axis)}, as the left of `~` does", span)
    mean = ir.real(checker.bound(index, label(axis, i, node.span), written, row.loop).number())
    gap, here = row.value - mean, row.present
    other, there = ir.substitute(gap, {i: j}), ir.substitute(here, {i: j})
    k, over_k = _over(axis)
    pattern = ir.reduce("all", (over_k,), ir.substitute(here, {i: k}))
    w = _Whitening.of(table, ir.folded(row.address, {i: ir.ZERO}), pattern)
    z = ir.reduce("sum", (over_j,), ir.choose(there, w.entry(i, j) * other, _ZERO))
    each = w.log_diagonal(i) - 0.5 * ir.apply("**", z, ir.const(2.0)) - math.log(math.tau) / 2
    before = ir.choose(ir.apply("==", there, here), ir.apply("<", j, i), there)
    given = mean - ir.reduce("sum", (over_j, before), w.entry(i, j) * other) / w.entry(i, i), 1 / w.entry(i, i)
    return Law(
        ir.reduce("sum", (row.loop,), ir.choose(here, each, _ZERO)),
        (ir.reduce("sum", (row.loop,), mean), table.matrix),
        (Branch("normal", given),),
        _moments(w, row, mean, shared=entry is not None and _is_chosen_by(checker, table, entry)),
        ir.reduce(
            "sum", (row.loop,), ir.choose(here, normal(row.value, mean, ir.apply("sqrt", table.entry(i, i))), _ZERO)
        ),
    )


def _is_chosen_by(checker: Expressions, table: _Square, entry: s.Subscript) -> bool:
    """Whether that is an entry of a weight, and instances that read the same row of it have the same table."""
    if not isinstance(array := meaning(entry.name), Weight):
        return False
    pairs = zip(entry.indices[:-1], array.axes[:-1], strict=True)
    places = [ir.unchecked(checker.position(index, axis, array.name)) for index, axis in pairs if axis]
    rest = ir.substitute(ir.unchecked(table.matrix), {place: ir.ZERO for place in places if place.op != "const"})
    return not (rest.states or rest.indices or rest.by_example)


def _moments(w: _Whitening, row: Row, mean: Node, *, shared: bool) -> list[SufficientStatistic]:
    """A row's moments. A missing entry is its regression on the others, and adds its residual covariance.

    The plain average is the best mean if all its rows have a `shared` covariance.
    """
    i, table, found = row.loop.detail, w.table, []
    (j, _), (k, over_k) = _over(table.axis), _over(table.axis)
    gap, present = row.value - mean, row.present
    term = ir.choose(ir.substitute(present, {i: k}), w.completing(i, k) * ir.substitute(gap, {i: k}), _ZERO)
    residual = ir.choose(ir.substitute(present, {i: j}), _ZERO, w.completing(i, j))
    cases = (row.complete, gap, _ZERO), (ir.apply("not", row.complete), ir.reduce("sum", (over_k,), term), residual)
    for holds, deviation, more in (case for case in cases if case[0] != ir.FALSE):
        if mean.op == "weight" and i in mean.indices:
            precision, steps = 1 / table.entry(i, i), (holds, row.loop)
            found.append(SufficientStatistic("mean", mean, (mean + deviation) * precision, precision, shared, steps))
        if isinstance(table.array, Weight) and table.array.covariance and (entry := table.entry(i, j)).op == "weight":
            product, lower = deviation * ir.substitute(deviation, {i: j}) + more, ir.loop(j, ir.ZERO, i + 1)
            found.append(SufficientStatistic("covariance", entry, product, _ONE, steps=(holds, row.loop, lower)))
    return found


def normal_prior(checker: Expressions, node: Distribution, weight: Weight) -> Prior:
    """`multi_normal` on a row of a weight."""
    assert node.loop is not None
    if weight.lower > -math.inf or weight.upper < math.inf or weight.ordered or weight.is_guarded:
        message = f"`{weight.name}` would truncate `multi_normal`, which has no distribution function to differentiate"
        raise ModelError(message, node.child.span, "declare it with no bound, order or guard")
    i, over_i = _over(weight.label_axes[-1])
    x = checker.bound(meaning(node.loop.index), label(weight.label_axes[-1], i, node.span), node.child, over_i).node
    law = multi_normal(checker, node, Row(over_i, x, x.args[0]))
    return Prior(node.span, node.family, (), law.score, x, (over_i,), law.parents)


def inv_wishart(checker: Expressions, node: Distribution, weight: Weight) -> Prior:
    """With S**-1 = W' W: log p = (nu + d + 1) sum of log W[i, i] - trace(W scale W') / 2, and a constant."""
    if not weight.covariance:
        hint = f"declare it as `covariance weight {weight.name}[...]`"
        raise ModelError("`inv_wishart` is the prior of a covariance", node.child.span, hint)
    table, written = _Square.of(checker, node.child, "inv_wishart"), node.arguments[1]
    (i, over_i), (j, over_j), (k, over_k) = (_over(table.axis) for _ in range(3))
    cell, given, d = table.entry(ir.ZERO, ir.ZERO).args[0], checker.value(node.arguments[0]), ir.real(table.side)
    nu, w = ir.real(given.number()), _Whitening.of(table, cell)
    nu = arguments.checked(ir.apply(">", nu, d - 1), nu, given, "`nu` must be above the length of a row, less 1")
    named = meaning(written.name if isinstance(written, s.Subscript) else written)
    if len(getattr(named, "axes", ())) > len(getattr(written, "indices", ())):
        if (scale := _Square.of(checker, written, "inv_wishart")).axis != table.axis:
            raise ModelError(f"this must lie along {describe(table.axis)}, as the left of `~` does", written.span)
        trace = ir.reduce("sum", (over_j, over_k), w.entry(i, j) * scale.entry(j, k) * w.entry(i, k))
        log_scale, parent = -2 * _Whitening.of(scale, cell).log_diagonal(i), scale.matrix
    else:  # that number times the identity
        parent = arguments.ranged(checker, checker.value(written), Argument("scale", "a scale", POSITIVE))
        trace, log_scale = parent * ir.reduce("sum", (over_j,), w.entry(i, j) * w.entry(i, j)), ir.apply("log", parent)
    constant = nu / 2 * (log_scale - math.log(2)) - ir.apply("lgamma", (nu - ir.real(i)) / 2)
    each = (nu + d + 1) * w.log_diagonal(i) - trace / 2 + constant - ir.real(i) * (math.log(math.pi) / 2)
    upper = (over_i, ir.loop(j, i, table.side))
    return Prior(node.span, node.family, (), ir.reduce("sum", (over_i,), each), table.entry(i, j), upper, (nu, parent))
