"""Integer expressions as polynomials, so that subscripts and the ends of ranges can be compared without data."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from itertools import product

from fgc.compiler import ir
from fgc.compiler.ir import Node

Monomial = frozenset[tuple[Node, int]]  # each factor, with its power
Polynomial = dict[Monomial, int]  # no coefficient is 0
UNIT: Monomial = frozenset()


@lru_cache(4096)
def polynomial(node: Node) -> Polynomial:
    """The expression over its largest parts that are no sum or product. A check counts as the value that it checks."""
    terms = Counter[Monomial]()
    match node:
        case Node("const"):
            terms[UNIT] = int(node.detail)
        case Node("check", (_, value)):
            return polynomial(value)
        case Node("+" | "-", (a, b)):
            terms.update(polynomial(a))
            (terms.update if node.op == "+" else terms.subtract)(polynomial(b))
        case Node("neg", (a,)):
            terms.subtract(polynomial(a))
        case Node("*", (a, b)):
            for (left, x), (right, y) in product(polynomial(a).items(), polynomial(b).items()):
                terms[frozenset((Counter(dict(left)) + Counter(dict(right))).items())] += x * y
        case _:
            terms[frozenset([(node, 1)])] = 1
    return {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}


def difference(a: Node, b: Node) -> int | None:
    """a - b, if that is a constant."""
    terms = polynomial(Node("-", ir.INT, (a, b)))
    return terms.get(UNIT, 0) if terms.keys() <= {UNIT} else None


def shifted(node: Node, by: int) -> Node:
    """node + by, with any constant that it adds already folded in."""
    if node.op in ("+", "-") and node.args[1].op == "const":
        node, by = node.args[0], by + node.args[1].detail * (1 if node.op == "+" else -1)
    return ir.apply("+" if by >= 0 else "-", node, ir.const(abs(by)))


def extreme(op: str, a: Node, b: Node) -> Node:
    """The "min" or "max" of two integers: just one of them, if they differ by a constant."""
    if (gap := difference(a, b)) is None:
        return ir.apply(op, a, b)
    return a if (gap >= 0) == (op == "max") else b


def replaced(node: Node, by: dict[Node, Node]) -> Node:
    """`ir.substitute`, in which (t - 1) + 1 becomes t."""

    def change(part: Node) -> Node | None:
        if part.op in ("+", "-") and part.type == ir.INT and part.args[0] in by and part.args[1].op == "const":
            return shifted(by[part.args[0]], part.args[1].detail * (1 if part.op == "+" else -1))
        return by.get(part)

    return ir.rewrite(node, change)
