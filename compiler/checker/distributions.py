"""`child ~ distribution` as a score, the log probability of the child, with what EM and sampling need to know of it.

Over labels, a distribution is a score for each label c, and log p(child) = score(child) - logsumexp over c of score(c).
The second term is left out where the scores are known to be normalised.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.checker import arguments, axes, matrices, operators, subscripts, values
from fgc.compiler.checker.expressions import Expressions
from fgc.compiler.checker.loops import axis_of_bare
from fgc.compiler.checker.names import CENSORED, Distribution, Ref, meaning
from fgc.compiler.checker.values import Value, describe, is_fixed, label
from fgc.compiler.ir import BOOL, INT, REAL, Fault, Node
from fgc.compiler.ir.densities import NEVER, ORDINAL, log
from fgc.compiler.ir.families import FAMILIES, Family
from fgc.compiler.ir.program import (
    ROUNDING,
    Branch,
    Conditional,
    Factor,
    Law,
    SufficientStatistic,
    Table,
    Weight,
    sums_to_one,
)
from fgc.compiler.schema import Axis, Field
from fgc.grammar import syntax as s

_ZERO, _ONE = ir.const(0.0), ir.const(1.0)
_STANDARD = ("<bayes>", "<chains>")


@dataclass(frozen=True)
class CheckedDistribution:
    """A `~` before the instances of its factor are known."""

    score: Node
    conditional: Conditional

    def factor(self, line: s.Factor, steps: tuple[Node, ...]) -> Factor:
        child, name = self.conditional.child, line.name.id if line.name else None
        if child.role == "data":  # the model is conditional on data, so this is a factor like any other
            return Factor(name, line.span, steps, self.score)
        conditional = replace(self.conditional, steps=(*steps, *self.conditional.row))
        for loop in conditional.row:
            scored = ir.apply(">", _present(child, conditional.cell, loop), ir.ZERO)
            return Factor(name, line.span, (*steps, scored), self.score, conditional=conditional)
        guards = (_scored(child, conditional.cell),) if child.role == "observed" else ()
        return Factor(name, line.span, (*steps, *guards), self.score, conditional=conditional)


def _scored(child: Field, cell: Node) -> Node:
    """The condition that a `real` or `int` child is not missing, and was not set by an intervention."""
    return ir.load(Node("scored", BOOL, (), child.name), _address(child, cell))


def _present(child: Field, cell: Node, loop: Node) -> Node:
    """How many entries of its row are `_scored`."""
    return ir.load(Node("present", INT, (), child), _address(child, ir.folded(cell, {loop.detail: ir.ZERO})))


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
        found = log(ir.real(checker.bound(meaning(node.loop.index), child, node.arguments[0]).number()))
    return None if found.weighted else found


def checked(checker: Expressions, node: Distribution) -> CheckedDistribution:
    child = _row(checker, node) or _Child(*_child(checker, node))
    law = _law(checker, node, child)
    if child.field.type == "real" and (atoms := _atoms(law.branches)):
        law = _law(checker, node, replace(child, atoms=atoms))
    reads = [part.detail for parent in law.parents for part in parent.walk() if part.op == "weight"]
    statistics = (replace(s, closed=s.closed and reads.count(s.weight.detail) == 1) for s in law.statistics)
    conditional = Conditional(child.field, child.cell, (), node.family, law.parents, tuple(statistics), law.branches)
    row = (child.row.loop,) if child.row else ()
    return CheckedDistribution(law.score, replace(conditional, row=row, sketch=law.sketch))


@dataclass(frozen=True)
class _Child:
    field: Field
    cell: Node
    value: Value
    atoms: tuple[tuple[Node, Node], ...] = ()  # of a `real`: (a condition, a value that a `point` then gives)
    shared: bool = False  # a variable or a weight chooses its family, so another one may give a value that this cannot
    row: matrices.Row | None = None

    def off_atoms(self, density: Node) -> Node:
        """A log density, less the values that have a probability of their own."""
        hits = [ir.both(condition, ir.apply("==", self.value.node, value)) for condition, value in self.atoms]
        return ir.choose(reduce(ir.either, hits, ir.FALSE), NEVER, density)


def _law(checker: Expressions, node: s.Node, child: _Child) -> Law:
    assert isinstance(node, Distribution)
    if node.family == "dirichlet":
        raise ModelError("`dirichlet` is a prior, so the left of `~` is a row of a simplex weight", node.child.span)
    if node.family == "inv_wishart":
        raise ModelError("`inv_wishart` is a prior, so the left of `~` is a covariance weight", node.child.span)
    if node.family == "if":
        return _chosen(checker, node, child)
    if child.row and node.family != "multi_normal":
        raise ModelError("this gives one entry, where `multi_normal` in another branch gives a row", node.span)
    if child.row:
        return matrices.multi_normal(checker, node, child.row)
    if node.family in ("ctmc", "stationary"):
        of_table = matrices.ctmc if node.family == "ctmc" else matrices.stationary
        return of_table(checker, node, child.field, child.cell, child.value)
    if node.family in CENSORED:
        return _censored(checker, node, child)
    if node.family in ORDINAL:
        return _ordinal(checker, node, child)
    if node.family == "point":
        return _point(checker, node, child)
    if node.loop is None:
        return _of_family(checker, node, child)
    score, parents, statistics = _by_label(checker, node, node.loop, child.field, child.cell, child.value)
    return Law(child.off_atoms(score), (parents,), (Branch(node.family, ()),), statistics)


def _child(checker: Expressions, node: Distribution) -> tuple[Field, Node, Value]:
    """(its declaration, its cell, its value)."""
    span = node.child.span
    name, indices = (node.child.name, node.child.indices) if isinstance(node.child, s.Subscript) else (node.child, ())
    if isinstance(name, Ref) and name.declared is None:
        raise name.unknown()
    field = meaning(name)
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


def _row(checker: Expressions, node: s.Node) -> _Child | None:
    """The child of a `multi_normal` in any branch: the entry of its row at a new index."""
    assert isinstance(node, Distribution)
    if node.family != "multi_normal":
        return (_row(checker, node.arguments[1]) or _row(checker, node.arguments[2])) if node.family == "if" else None
    assert node.loop is not None and isinstance(node.child, s.Subscript)
    field = meaning(node.child.name)
    if not isinstance(field, Field) or field.type != "real":
        raise ModelError("`multi_normal` gives a row of a `var` of type `real`", node.child.span)
    loop = ir.loop(counter := ir.index("", field.axes[-1]), ir.ZERO, ir.count(field.axes[-1]))
    checker.bound(meaning(node.loop.index), label(field.axes[-1], counter, node.span), node.loop.index)
    _, cell, value = _child(checker, replace(node, in_def=False))
    complete = ir.apply("==", _present(field, cell, loop), loop.args[1])
    row = matrices.Row(loop, value.node, Node("origin", INT, (), field) + cell, _scored(field, cell), complete)
    return _Child(field, cell, value, row=row)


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
        near = ir.apply("<=", ir.apply("abs", parents - 1), ir.const(ROUNDING))
        hint = "declare the table as a `simplex weight`, or give scores to `categorical_logit`"
        whole = ir.check(near, _ZERO, Fault("these probabilities do not sum to 1", body.span, hint))
        return log(chosen) + whole, parents, []
    return log(chosen), parents, [SufficientStatistic("share", chosen, _ONE, _ZERO)] if chosen.op == "weight" else []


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
    return _at(each, step, position) - ir.reduce("logsumexp", (step,), each)


def _ordinal(checker: Expressions, node: Distribution, child: _Child) -> Law:
    axis, position, (written, row) = child.value.axis, child.value.position, node.arguments
    assert node.loop is not None and isinstance(row, s.Subscript)
    if axis is None or position is None:
        raise _mismatch(node, child.field, "a label", "give it a domain or a range, in order")
    table, z = meaning(row.name), ir.real(checker.value(written).number())
    if (along := table.axes[-1]) is None:
        raise ModelError("cuts cannot lie along a `text` axis", row.span)
    counter, count = ir.index("", along), ir.count(along)
    step = ir.loop(counter, ir.ZERO, count)
    cut = ir.real(checker.bound(meaning(node.loop.index), label(along, counter, row.span), row, step).number())
    message = f"there is one cut between each two labels of {describe(axis)}"
    if (fits := ir.apply("==", count + 1, ir.count(axis))) == ir.FALSE:
        raise ModelError(f"{message}, which makes {ir.count(axis).detail - 1}, not {count.detail}", row.span)
    sound = ir.check(fits, _ZERO, Fault(message, row.span))
    if not (isinstance(table, Weight) and table.ordered and not table.is_guarded and cut.op == "weight"):
        rising = ir.apply("<", ir.substitute(cut, {counter: counter - 1}), cut)
        hint = f"declare them as `ordered weight {table.name}[...]`" if isinstance(table, Weight) else None
        fault = Fault("these cuts do not increase", row.span, hint)
        if isinstance(table, Table) and not (table.values[..., :-1] < table.values[..., 1:]).all():
            raise ModelError(fault.message, row.span)
        sound += ir.check(ir.reduce("all", (ir.loop(counter, ir.ONE, count),), rising), _ZERO, fault)
    places = ir.apply("max", position - 1, ir.ZERO), ir.apply("min", position, count - 1)
    below, above = (subscripts.at_position(cut, counter, place) for place in places)
    score = ORDINAL[node.family](z, below, above, ir.apply(">", position, ir.ZERO), ir.apply("<", position, count))
    score = ir.choose(ir.both(fits, ir.apply(">", count, ir.ZERO)), score, _ZERO)
    # A start has cuts that make the labels about equally likely, unless hidden states need their own.
    off_even = ir.apply("**", cut - log(ir.real(counter + 1) / ir.real(count - counter)), ir.const(2.0))
    sketch = None if cut.states else ir.reduce("sum", (step,), off_even) + ir.apply("**", z, ir.const(2.0))
    return Law(sound + score, (z, ir.reduce("sum", (step,), cut)), (Branch(node.family, ()),), (), sketch)


# Distributions with numbers for arguments


def _of_family(checker: Expressions, node: Distribution, child: _Child) -> Law:
    family, field, (axis, position) = FAMILIES[node.family], child.field, (child.value.axis, child.value.position)
    plain, given = arguments.of_family(checker, node)
    branches = (Branch(node.family, plain),)
    if family.gives == "truth":
        if axis is None or position is None or not _is_binary(axis):
            raise _mismatch(node, field, "`bool`, or the labels 0 and 1", "`categorical` takes any labels")
        x = ir.apply("==", position, ir.ONE)
        return Law(family.log_density(x, *given), plain, branches, family.statistics(ir.real(x), *plain))
    if family.gives == "int" and axis is not None and position is not None and axis.is_range:
        counter = ir.index("", axis)
        count = ir.real(label(axis, counter, child.value.span).node)
        each = ir.choose(family.support.holds(count), family.log_density(count, *given), NEVER)
        return Law(_normalised(each, ir.loop(counter, ir.ZERO, ir.count(axis)), position), plain, branches)
    x = _number(node, family, child)
    inside, statistics = family.support.holds(x), family.statistics(x, *plain)
    if child.shared:
        score, statistics = ir.choose(inside, family.log_density(x, *given), NEVER), _only_if(inside, statistics)
    else:
        score = family.log_density(_supported(node, family, child, x), *given)
    return Law(child.off_atoms(score), plain, branches, statistics)


def _number(node: Distribution, family: Family, child: _Child) -> Node:
    """The child as a real, if it has the type that the family gives."""
    if child.field.type == family.gives:
        return ir.real(child.value.node)
    if family.gives == "int":
        raise _mismatch(node, child.field, "a count", "declare it as `int`, or with a range such as `0..9`")
    hint = "over labels, use a def such as `def bell(x, m, s) = -((x - m) / s) ** 2 / 2`"
    raise _mismatch(node, child.field, "a `real`", hint if child.value.axis else "declare it as `real`")


def _supported(node: Distribution, family: Family, child: _Child, x: Node) -> Node:
    """x, with a check that the family can give it."""
    name, span = child.field.name, child.value.span
    if family.gives == "int":
        fault = Fault(f"`{name}` is below 0, and `{node.family}` gives a count", span)
    else:
        hint = f"for exact zeros, write `point(0) if ... else {node.family}(...)`" if family.support.open else None
        fault = Fault(f"`{name}` must be {family.support}, since it is drawn from `{node.family}`", span, hint)
    return ir.check(family.support.holds(x), x, fault)


def _point(checker: Expressions, node: Distribution, child: _Child) -> Law:
    given, axis = checker.value(node.arguments[0], child.value.axis), child.value.axis
    if given.node.weighted:
        raise ModelError("a score needs a derivative, so a weight cannot stand in `point`", given.span)
    if axis is None or child.value.position is None:
        value = ir.real(given.integer() if child.field.type == "int" else given.number())
        score = FAMILIES["point"].log_density(ir.real(child.value.node), value)
        return Law(score, (value,), (Branch("point", (value,)),))
    at, held = values.position(given, axis)
    if held == ir.FALSE and given.node.op == "const":
        raise values.outside(axis, given.node.detail, given.span)
    at = ir.check(held, at, Fault(f"this value is not in {describe(axis)}", given.span))
    return Law(FAMILIES["point"].log_density(child.value.position, at), (ir.real(at),), (Branch("point", ()),))


# Compositions


def _chosen(checker: Expressions, node: Distribution, child: _Child) -> Law:
    """`A if condition else B`."""
    condition = checker.condition(node.arguments[0])
    test = condition.truth()
    with checker.branch():
        child = replace(child, shared=child.shared or not test.is_static)
        then, otherwise = (_law(checker, each, child) for each in node.arguments[1:])

    def chosen(first: Node, second: Node) -> Node:
        return operators.conditional(condition, Value(first, node.span), Value(second, node.span), node.span).node

    parents = [chosen(each, _ZERO) for each in then.parents] + [chosen(_ZERO, each) for each in otherwise.parents]
    branches, statistics = list[Branch](), list[SufficientStatistic]()
    for law, holds in ((then, test), (otherwise, ir.apply("not", test))):
        if holds != ir.FALSE:
            branches += [replace(each, condition=ir.both(holds, each.condition)) for each in law.branches]
            statistics += _only_if(holds, law.statistics)
    sketch = (then.sketch or otherwise.sketch) and chosen(
        then.sketch or then.score, otherwise.sketch or otherwise.score
    )
    return Law(chosen(then.score, otherwise.score), (ir.real(test), *parents), tuple(branches), statistics, sketch)


def _only_if(condition: Node, statistics: Sequence[SufficientStatistic]) -> list[SufficientStatistic]:
    """The statistics, gathered where the condition holds. An entry that may not exist elsewhere gets none."""
    return [
        replace(each, above=ir.choose(condition, each.above, _ZERO), below=ir.choose(condition, each.below, _ZERO))
        for each in statistics
        if condition == ir.TRUE or not each.weight.fallible
    ]


def _atoms(branches: Sequence[Branch]) -> tuple[tuple[Node, Node], ...]:
    """The value of each `point`, with what must hold for it to be read, as in `point(y[t-1]) if t > 0 else ...`."""
    found = []
    for branch in (branch for branch in branches if branch.family == "point"):
        guards = [part for part in ir.conjuncts(branch.condition) if part.is_static and branch.arguments[0].fallible]
        found.append((reduce(ir.both, guards, ir.TRUE), branch.arguments[0]))
    return tuple(found)


def _censored(checker: Expressions, node: Distribution, child: _Child) -> Law:
    (inner,) = node.arguments
    assert isinstance(inner, Distribution)
    if child.value.axis is not None:
        raise _mismatch(node, child.field, "a `real` or an `int`", "a label may be observed as a set of labels")
    if (family := FAMILIES.get(inner.family)) is None or family.log_tails is None:
        hint = f"write `{node.family}(A) if c else {node.family}(B)`" if inner.family == "if" else None
        what = {"def": "a def", "if": "an `if`"}.get(inner.family, f"`{inner.family}`")
        raise ModelError(
            f"{what} has no distribution function to differentiate, so it cannot be censored", inner.span, hint
        )
    plain, given = arguments.of_family(checker, inner)
    arguments.refuse_shapes(inner, given, f"`{node.family}` reads the tail of", "make that a constant")
    x = _number(inner, family, child)
    starts = [replace(each, closed=False) for each in _only_if(family.support.holds(x), family.statistics(x, *plain))]
    score = family.tails(x, *given)[CENSORED.index(node.family)]
    return Law(score, plain, (Branch(inner.family, plain, censored=node.family),), starts)
