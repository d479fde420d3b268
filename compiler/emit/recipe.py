"""A local term, divided between numpy and a kernel.

numpy runs the outer loops and evaluates whatever is the same for all states of an instance. Those values are the
kernel's inputs, and instances whose inputs are equal share one table. The kernel runs the inner loops and the states.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property, partial, reduce

from fgc.base.errors import ModelError
from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import SufficientStatistic
from fgc.compiler.ir.terms import Term
from fgc.compiler.ir.unrolling import unrolled

_OUTSIDE_KERNELS = ("row", *ir.ON_TEXT)
_FINITE = ("const", "weight", "real", "+", "-", "*", "neg", "abs", "min", "max", "if")


class Recipe:
    """One local term's division between numpy and a kernel.

    In `inner`, `extents`, `condition`, `coefficient` and `address`, two more ops stand for what was taken out: `input`
    number k is `inputs[k]`, an array or a value for each instance; `slot` number k is the state of `slots[k]`.
    """

    def __init__(
        self, term: Term, bound: Iterable[Node] = (), *, as_is: bool = False, slots: tuple[Node, ...] = ()
    ) -> None:
        """`bound` are indices that the instances have already. `as_is`: every instance is a factor, of scale 1."""
        self.term = term
        self.slots = slots or _ordered_slots(term)
        self.outer, self.inner_steps = _divided(term, self.slots)
        self._bound = frozenset([*bound, *(step.detail for step in self.outer if step.op == "loop")])
        self.cells = tuple(self._cell(slot) for slot in self.slots)  # -1 where a branch that is not taken reads it
        self.own = not as_is and len(self.slots) == 1 and self.cells[0] == self.slots[0].args[0]  # adds to own scores
        self.scale, self.unscaled = (None, term.coefficient) if as_is else self._scaled(term.coefficient)
        self._numbers: dict[Node, int] = {}
        self.arrays: set[int] = set()
        guarded = bool(self.inner_steps) or term.condition != ir.TRUE
        self.extents = tuple(self._hoisted(ir.count(slot.detail.type), False) for slot in self.slots)
        self.inner = tuple(self._hoisted(step, at > 0) for at, step in enumerate(self.inner_steps))
        self.condition = self._hoisted(term.condition, bool(self.inner))
        self.coefficient = self._hoisted(self.unscaled, guarded)
        self.address = term.weight and self._hoisted(term.weight.args[0], guarded)
        conditional = term.factor.conditional if term.coefficient.weighted else None
        self.statistics = tuple(
            self._statistic(each, guarded) for each in (conditional.statistics if conditional else ())
        )
        counted = (part for each in self.statistics for part in each.parts)
        self.weights = ir.weights_in(term.coefficient, *counted)  # those that it is not linear in
        self.inputs = tuple(self._numbers)

    @cached_property
    def spelt_out(self) -> tuple[list[Node], Node, Node, Node]:
        """The term with an index for each state.

        It is (their loops, the entry of the table, the condition, what is added there).
        """
        states = {slot: ir.index("") for slot in self.slots}
        loops, entry = [], ir.ZERO
        for slot, counter in states.items():
            loops.append(ir.loop(counter, ir.ZERO, ir.count(slot.detail.type)))
            entry = ir.apply("+", ir.apply("*", entry, loops[-1].args[1]), counter)
        value = ir.apply("*", self.unscaled, self.term.weight) if self.term.weight else self.unscaled
        return loops, entry, ir.substitute(self.term.condition, states), ir.substitute(value, states)

    def _statistic(self, statistic: SufficientStatistic, guarded: bool) -> SufficientStatistic:
        guarded = guarded or bool(statistic.steps)
        return statistic.rewritten(lambda part: self._hoisted(unrolled(part) or part, guarded))

    def _is_outer(self, node: Node) -> bool:
        return node.is_static and node.indices <= self._bound

    def _cell(self, slot: Node) -> Node:
        def needs(node: Node) -> Node:
            if node == slot or slot not in node.states:
                return ir.const(node == slot)
            if node.op == "if" and self._is_outer(node.args[0]):
                return ir.choose(node.args[0], needs(node.args[1]), needs(node.args[2]))
            return reduce(ir.either, map(needs, node.args))

        if not slot.fallible:
            return slot.args[0]
        return ir.choose(reduce(ir.either, map(needs, self.term.parts)), slot.args[0], ir.const(-1))

    def _scaled(self, coefficient: Node) -> tuple[Node | None, Node]:
        """(scale, the rest): in `J[e] * s[u[e]] * s[v[e]]`, all edges share one table."""
        factors = _factors(coefficient)
        varying = [f for f in factors if self._is_outer(f) and (f.indices or f.by_example) and not f.fallible]
        rest = [factor for factor in factors if factor not in varying]
        if self.own or not self.slots or not varying or not all(map(_is_finite, rest)):
            return None, coefficient
        times = partial(ir.apply, "*")
        return reduce(times, varying), reduce(times, rest, ir.const(1.0))

    def _hoisted(self, node: Node, guarded: bool) -> Node:
        """`guarded`: it may never be evaluated, so that its checks have to wait for the kernel."""
        if node.op == "const" and not node.named and node.type != ir.TEXT:
            return node
        if node.op == "state":
            return Node("slot", ir.INT, (), self.slots.index(node))
        if (
            node.op != "loop"
            and self._is_outer(node)
            and (node.op in _OUTSIDE_KERNELS or not (guarded and node.fallible))
        ):
            return self._input(node)
        if node.op == "row":
            node = self._row_of_arrays(node)
        if node.op == "load":
            array = self._input(node.args[0])
            self.arrays.add(array.detail)
            return node.having(array, self._hoisted(node.args[1], guarded))
        branches = node.op == "if" or node.op in ir.REDUCTIONS
        return node.having(*[self._hoisted(a, guarded or (branches and at > 0)) for at, a in enumerate(node.args)])

    def _row_of_arrays(self, row: Node) -> Node:
        """row(keys[at]) as rows(keys)[at], for keys that only the kernel's own loops reach."""
        if any(key.op != "load" or key.args[1] != row.args[0].args[1] for key in row.args):
            message = f"inside this reduction, the keys of `{row.detail}` must be read at one place of their arrays"
            raise ModelError(
                message, self.term.factor.span, "make the score linear in that weight, or give each key its own"
            )
        return ir.load(Node("rows", ir.INT, tuple(key.args[0] for key in row.args), row.detail), row.args[0].args[1])

    def _input(self, node: Node) -> Node:
        return Node("input", node.type, (), self._numbers.setdefault(node, len(self._numbers)))


def _ordered_slots(term: Term) -> tuple[Node, ...]:
    """A state that runs along a row of the weight comes last, where the table runs along it too. So does a child."""
    slots = ir.slots(*term.parts)
    address = term.weight.args[0] if term.weight else ir.ZERO
    last = address.args[1] if address.op == "+" else address
    if (conditional := term.factor.conditional) and conditional.child.role == "var":
        last = next((s for s in slots if (s.detail, s.args[0]) == (conditional.child, conditional.cell)), last)
    return tuple(sorted(slots, key=lambda slot: slot == last))


def _divided(term: Term, slots: tuple[Node, ...]) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """(outer steps, inner steps). Trailing loops that choose no variable or key are inner, unless they are joins."""
    steps, cut = term.steps, len(term.steps)
    early = [node for part in (*steps, *term.parts) for node in part.walk() if node.op in _OUTSIDE_KERNELS]
    needed = frozenset().union(*(node.indices for node in (*slots, *early)))
    for at in reversed(range(len(steps))):
        if steps[at].op == "loop" and steps[at].detail not in needed:
            cut = at
        elif steps[at].op in ("loop", "=="):
            break
    alone = term.factor.conditional and not slots  # a learner measures the slopes of each observation
    if alone or any(node.fallible for node in (*slots, *early)):
        cut = len(steps)
    return steps[:cut], steps[cut:]


def _factors(node: Node) -> list[Node]:
    if node.op == "neg":
        return [ir.const(-1.0), *_factors(node.args[0])]
    return [*_factors(node.args[0]), *_factors(node.args[1])] if node.op == "*" and node.states else [node]


def _is_finite(node: Node) -> bool:
    if node.op == "const" and node.type == ir.REAL:
        return bool(abs(node.detail) < float("inf"))
    if node.op == "load" and node.args[0].op == "table" and node.type == ir.REAL:
        return bool((abs(node.args[0].detail.values) < float("inf")).all())
    return node.type != ir.REAL or (node.op in _FINITE and all(map(_is_finite, node.args)))
