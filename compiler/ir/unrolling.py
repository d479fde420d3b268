"""Short reductions over different variables, written out term by term, so that their factor has an ordinary table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial, reduce

from fgc.base import limits
from fgc.compiler import ir
from fgc.compiler.ir import Fault, Node
from fgc.compiler.ir.program import SufficientStatistic

_TERMS = 256  # passes through the loops of one reduction
_ENTRIES = 2**16  # of the table
_SHORT = {"sum": 8, "logsumexp": 4}  # terms
_UNGUARDED = Fault("a term that its guard drops was read", None)


class _TooLong(Exception):
    pass


def unrolled(node: Node) -> Node | None:
    """The node with no global reduction left. None if a range is not constant, or the table would be large."""
    try:
        local = _written_out(node)
    except _TooLong:
        return None
    counts = [ir.count(slot.detail.type) for slot in ir.slots(local)]
    return local if math.prod(c.detail if c.op == "const" else 2 for c in counts) <= _ENTRIES else None


def gathered_singly(statistic: SufficientStatistic) -> list[SufficientStatistic]:
    """The statistic with any loops that choose its variables written out. They must be short and constant."""
    if not ir.reduce("sum", statistic.steps, statistic.above).is_global:
        return [statistic]
    try:
        passes = list(_passes(statistic.steps, {}, ir.TRUE))
    except _TooLong:  # as the score then is, which is refused
        return []
    return [statistic.having(*(ir.folded(part, at) for part in statistic.parts[:3]), guard) for at, guard in passes]


def short_sums_unrolled(node: Node) -> Node:
    """The node with its sums and softmax normalisers of a few weighted terms written out, so that it vectorises."""
    if not node.weighted:
        return node
    node = node.having(*map(short_sums_unrolled, node.args))
    if node.op not in _SHORT or len(node.args) != 2 or node.args[0].op != "loop":
        return node
    (low, stop), counter = node.args[0].args, node.args[0].detail
    if not (low.op == stop.op == "const" and 0 < stop.detail - low.detail <= _SHORT[node.op]):
        return node
    terms = [ir.folded(node.args[1], {counter: ir.const(value)}) for value in range(low.detail, stop.detail)]
    if any(part.op == "loop" and counter in part.indices for part in node.args[1].walk()):  # as over a triangle
        terms = list(map(short_sums_unrolled, terms))
    return _log_sum(terms) if node.op == "logsumexp" else reduce(partial(ir.apply, "+"), terms)


def _log_sum(terms: list[Node]) -> Node:
    peak = reduce(partial(ir.apply, "max"), [*terms, ir.const(-1e308)])
    peak = Node("frozen", ir.REAL, (peak,)) if peak.weighted else peak  # any number would do, so it has no derivative
    total = reduce(partial(ir.apply, "+"), [ir.apply("exp", ir.apply("-", term, peak)) for term in terms])
    return ir.apply("+", peak, ir.apply("log", total))


def _written_out(node: Node) -> Node:
    if not node.is_global:
        return node
    bound = {step.detail for step in node.args if step.op == "loop"}
    if not any(state.indices & bound for state in node.states):
        return node.having(*map(_written_out, node.args))
    if node.op in ("clashes", *ir.TREES):
        raise _TooLong
    far = math.inf if node.type == ir.REAL else limits.INTEGER
    zero = 0.0 if node.type == ir.REAL else 0
    nothing = ir.const({"sum": zero, "logsumexp": -far, "least": far, "greatest": -far, "all": True}[node.op])
    terms = []
    for values, guard in _passes(node.args[:-1], {}, ir.TRUE):
        term = _written_out(ir.folded(node.args[-1], values))
        terms.append(term if guard == ir.TRUE else ir.choose(guard, _shielded(term, guard), nothing))
        if len(terms) > _TERMS or sum(term.size for term in terms) > limits.EXPRESSION_NODES:
            raise _TooLong
    if node.op == "logsumexp" and terms:
        peak = reduce(partial(ir.apply, "max"), terms)
        total = reduce(partial(ir.apply, "+"), [ir.apply("exp", ir.apply("-", term, peak)) for term in terms])
        return ir.apply("+", peak, ir.apply("log", total))
    combine = ir.both if node.op == "all" else partial(ir.apply, {"least": "min", "greatest": "max"}.get(node.op, "+"))
    return reduce(combine, terms) if terms else nothing


def _passes(steps: tuple[Node, ...], values: dict[Node, Node], guard: Node) -> Iterator[tuple[dict[Node, Node], Node]]:
    """For each pass through the steps: (the indices' values, what is left of the guards)."""
    if guard == ir.FALSE:
        return
    if not steps:
        yield values, guard
    elif steps[0].op != "loop":
        yield from _passes(steps[1:], values, ir.both(guard, ir.folded(steps[0], values)))
    else:
        low, stop = (ir.folded(end, values) for end in steps[0].args)
        if not low.op == stop.op == "const" or stop.detail - low.detail > _TERMS:
            raise _TooLong
        for value in range(low.detail, stop.detail):
            yield from _passes(steps[1:], {**values, steps[0].detail: ir.const(value, named=True)}, guard)


def _shielded(term: Node, guard: Node) -> Node:
    """A guard may be all that keeps a variable's subscript in range. A checked one is read only where it is needed."""
    return ir.substitute(term, {s: s.having(ir.check(guard, s.args[0], _UNGUARDED)) for s in term.states})
