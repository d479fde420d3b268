"""Hidden reals as variables with labels: a rewrite from one `Program` to another, for any rule of quadrature.

For a `real` variable h with Q nodes, the integral of p(h) f(h) becomes a sum over the labels of one more variable:

    h node ~ uniform on Q labels        h = (h at)[row, h node]        log p(h) gains (h mass)[row, h node]

`h row` is data, which numbers the hidden entries and is -1 at the others. `h at` and `h mass` are weights, so nodes
move without a new ground or new code, and the gradient in `h mass` is the posterior over the nodes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Branch, Conditional, Factor, Program, Weight
from fgc.compiler.ir.unrolling import gathered_singly
from fgc.compiler.schema import Axis, Field

NODES = "quadrature nodes"  # the size that counts them
_NODES = Axis(NODES, count=NODES)
_LINE, _POSITIVE = (-math.inf, math.inf), (0.0, math.inf)
_SUPPORTS = {
    **dict.fromkeys(("normal", "student_t", "cauchy", "def"), _LINE),
    **dict.fromkeys(("gamma", "exponential", "lognormal", "weibull"), _POSITIVE),
    "beta": (0.0, 1.0),
    "von_mises": (-math.pi, math.pi),
}


def node(name: str) -> str:
    return f"{name} node"


def row(name: str) -> str:
    return f"{name} row"


def rows(name: str) -> str:
    """The size that counts the hidden entries of all examples."""
    return f"{name} rows"


def at(name: str) -> str:
    return f"{name} at"


def mass(name: str) -> str:
    """The logarithm of Q times each node's weight in the rule."""
    return f"{name} mass"


@lru_cache(64)
def integrable(program: Program) -> tuple[str, ...]:
    """The `real` variables that have a `~`, and that a factor reads as a parent."""
    parts = [part for f in program.factors for part in (f.conditional.arguments if f.conditional else (f.body,))]
    read = {each.detail for part in parts for each in part.walk() if each.op == "data"}
    return tuple(name for name in program.densities if name in read and program.schema.fields[name].type == "real")


def support(program: Program, name: str) -> tuple[float, float]:
    """The interval that a hidden real is integrated over. Its density must be smooth inside."""
    laws = ((f, f.conditional.branches) for f in program.factors if f.conditional and f.conditional.child.name == name)
    found = [(factor, _support(branch)) for factor, branches in laws for branch in branches]
    for factor, each in found:
        if each is None or each != found[0][1]:
            hint = "give it smooth families with one fixed range, such as `normal`, `gamma` or `beta`"
            raise ModelError(f"`{name}` is hidden, and this `~` cannot be integrated by quadrature", factor.span, hint)
    assert found[0][1] is not None
    return found[0][1]


def _support(branch: Branch) -> tuple[float, float] | None:
    if branch.censored:
        return None
    if branch.family == "uniform" and all(end.op == "const" for end in branch.arguments):
        return branch.arguments[0].detail, branch.arguments[1].detail
    return _SUPPORTS.get(branch.family)


def discretised(program: Program, partly: Mapping[str, bool]) -> Program:
    """The program with nodes for those variables. Each comes with whether some of its entries are not hidden."""
    fields, weights, sizes = dict(program.schema.fields), dict(program.weights), {**program.schema.sizes, NODES: None}
    spans = {factor.conditional.child.name: factor.span for factor in program.factors if factor.conditional}
    for name in partly:
        fields[node(name)] = Field(node(name), "var", fields[name].axes, _NODES)
        fields[row(name)], sizes[rows(name)] = Field(row(name), "data", fields[name].axes, "int"), None
        for title in (at(name), mass(name)):
            weights[title] = Weight(title, (Axis(rows(name), count=rows(name)), _NODES), spans[name], nonlinear=True)
    rewrite = _Rewrite(fields, partly)

    def quantity(expression: str) -> Factor:
        found = rewrite.factor(program.quantity(expression))
        return replace(found, body=ir.with_constant_weights(found.body))

    factors = [*map(rewrite.factor, program.factors)]
    factors += [Factor(None, spans[name], *rewrite.uniform(name)) for name in partly]
    schema = replace(program.schema, fields=fields, sizes=sizes)
    return replace(program, schema=schema, quantity=quantity, weights=weights, factors=tuple(factors), priors=())


class _Rewrite:
    def __init__(self, fields: Mapping[str, Field], partly: Mapping[str, bool]) -> None:
        self._fields, self._partly = fields, partly

    def factor(self, factor: Factor) -> Factor:
        for name in (name for part in _discrete_parts(factor) for name in self._read_by(part)):
            hint = "a hidden real may be read by the arguments of a `~`, or by a score"
            raise ModelError(
                f"`{name}` is hidden, and this reads it in a guard, a subscript or an elapsed time", factor.span, hint
            )
        body, conditional = self._values(factor.body), factor.conditional
        if conditional is None:
            return replace(factor, body=body)
        if (name := conditional.child.name) in self._partly:
            share = self._entry(mass(name), name, conditional.cell, ir.const(0.0))
            body = ir.apply("+", body, ir.reduce("sum", conditional.row, share) if conditional.row else share)
        statistics = tuple(
            one for each in conditional.statistics for one in gathered_singly(each.rewritten(self._values))
        )
        arguments = tuple(map(self._values, conditional.arguments))
        branches = tuple(
            replace(each, arguments=tuple(map(self._values, each.arguments)), condition=self._values(each.condition))
            for each in conditional.branches
        )
        conditional = replace(conditional, arguments=arguments, statistics=statistics, branches=branches, sketch=None)
        return replace(factor, body=body, conditional=conditional)

    def uniform(self, name: str) -> tuple[tuple[Node, ...], Node, bool, tuple[()], Conditional]:
        """The fields of the `~` of the nodes. An entry that is not hidden takes the first label."""
        field, steps, cell = self._fields[node(name)], list[Node](), ir.ZERO
        for axis in field.axes:
            steps.append(ir.loop(counter := ir.index("", axis), ir.ZERO, ir.count(axis)))
            cell = ir.apply("+", ir.apply("*", cell, ir.count(axis)), counter) if steps[1:] else counter
        state, even = self._state(name, cell), ir.apply("neg", ir.apply("log", ir.real(ir.count(_NODES))))
        if self._partly[name]:
            first = ir.choose(ir.apply("==", state, ir.ZERO), ir.const(0.0), ir.const(-math.inf))
            even = ir.choose(ir.apply(">=", self._row(name, cell), ir.ZERO), even, first)
        return tuple(steps), even, False, (), Conditional(field, cell, tuple(steps), "def", ())

    def _read_by(self, part: Node) -> list[str]:
        return [each.detail for each in part.walk() if each.op == "data" and each.detail in self._partly]

    def _values(self, expression: Node) -> Node:
        def change(part: Node) -> Node | None:
            is_checked = part.op == "check" and part.args[0].op == "==" and part.args[0].args == (part.args[1],) * 2
            load = part.args[1] if is_checked else part
            if load.op != "load" or load.args[0].op != "data" or (name := load.args[0].detail) not in self._partly:
                return None
            return self._entry(at(name), name, ir.folded(load.args[1], {_start(name): ir.ZERO}), part)

        return ir.rewrite(expression, change)

    def _entry(self, weight: str, name: str, cell: Node, otherwise: Node) -> Node:
        """A weight's value at the node of a hidden entry."""
        number = self._row(name, cell)
        address = ir.apply("+", ir.apply("*", number, ir.count(_NODES)), self._state(name, cell))
        entry = Node("weight", ir.REAL, (address,), weight)
        return ir.choose(ir.apply(">=", number, ir.ZERO), entry, otherwise) if self._partly[name] else entry

    def _row(self, name: str, cell: Node) -> Node:
        return ir.load(Node("data", ir.INT, (), row(name)), ir.apply("+", _start(row(name)), cell))

    def _state(self, name: str, cell: Node) -> Node:
        return Node("state", ir.INT, (cell,), self._fields[node(name)])


def _start(name: str) -> Node:
    return Node("start", ir.INT, (), name)


def _discrete_parts(factor: Factor) -> Iterator[Node]:
    """A factor's guards, ranges and subscripts; and a requirement's condition."""
    yield from factor.steps
    for part in factor.body.walk():
        if part.op in ("weight", "load", "state") or factor.hard:
            yield from part.args[part.op == "load" :]
        elif part.op == "derived":
            yield part.args[2]
        elif part.op in ir.REDUCTIONS:
            yield from part.args[:-1]
