"""The schedule of a model whose hidden variables lie on plates and along at most one scan.

A *plate* is an axis that no factor crosses; the examples are always one. A *scan* is an axis that factors cross only by
fixed offsets. Its *frontier* holds the variables of the last `order` positions, and any that lie on no scan. This is
the analysis of tensor variable elimination (Obermeyer and others, 2019), with a Markov dimension.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Program
from fgc.compiler.ir.terms import Term, opened
from fgc.compiler.ir.unrolling import unrolled
from fgc.compiler.schedule import graphs
from fgc.compiler.schedule.placing import (
    Score,
    Slot,
    Unscheduled,
    by_offset,
    of_term,
    placed,
    subscripts,
    unconditional,
)
from fgc.compiler.schedule.polynomials import UNIT, polynomial
from fgc.compiler.schedule.strands import ShortAxis, whole
from fgc.compiler.schema import Axis, Field

if TYPE_CHECKING:
    from fgc.compiler.schedule.pieces import Split

_MOST_NODES = 6000  # of all terms together; numba takes about a second for each thousand
MOST_SLOTS = 12  # of one table, each of which is a nested loop


@dataclass(frozen=True, eq=False)
class Schedule:
    program: Program
    hidden: tuple[Field, ...]
    axes: tuple[Axis, ...]  # of the hidden variables
    rows: int | None  # the axis whose positions are taken in blocks; without one, the examples are
    order: int  # of the scan along the rows; 0 if they are a plate
    width: int  # the treewidth of one step
    scores: tuple[Score, ...]
    split: Split | None = None  # the transition, unless it is one dense table
    short: ShortAxis | None = None  # if one is written out, so that `hidden` has strands

    @cached_property
    def variables(self) -> list[Field]:
        """The hidden ones, as they were declared."""
        return list(dict.fromkeys(map(whole, self.hidden)))

    @property
    def length(self) -> Node:
        """The length of the rows' axis."""
        assert self.rows is not None
        return ir.count(self.axes[self.rows])

    @property
    def plates(self) -> list[int]:
        """The axes other than that of the rows."""
        return [number for number in range(len(self.axes)) if number != self.rows]

    @property
    def carried(self) -> list[Slot]:
        """The variables that lie on no scan, and so stay in the frontier."""
        return [Slot(field, None) for field in self.hidden if self.rows is None or field.axes != self.axes]

    def at(self, *lags: int) -> list[Slot]:
        along = [field for field in self.hidden if self.rows is not None and field.axes == self.axes]
        return [Slot(field, lag) for lag in lags for field in along]

    @property
    def frontier(self) -> list[Slot]:
        """The slots that are carried on after a step. The last changes fastest in a message."""
        return [*self.carried, *self.at(*range(self.order - 1, 0, -1), 0)]

    @property
    def clique(self) -> list[Slot]:
        """A transition's slots. For each state of the earlier ones, the last two positions are a square table."""
        return [*self.carried, *self.at(*range(self.order - 1, 0, -1), self.order, 0)] if self.order else self.frontier

    def moves(self, score: Score) -> bool:
        """Whether it reads the position that a step forgets, and so belongs to the transition."""
        return bool(self.order) and any(slot.lag == self.order for slot in score.slots)

    def __str__(self) -> str:
        def names(slots: Sequence[Slot]) -> str:
            spelt = (s.field.name + {None: "", 0: "[t]"}.get(s.lag, f"[t-{s.lag}]") for s in slots)
            return ", ".join(dict.fromkeys(spelt)) or "nothing"

        plates = ["the examples", *(f"`{self.axes[number].name}`" for number in self.plates)]
        plates += [f"`{self.axes[self.rows].name}`"] if self.rows is not None and not self.order else []
        line = f"plates: {', '.join(plates)}"
        if self.short:
            line += f"; the {self.short.count} places of `{self.short.axis.name}` are written out"
        if self.order and self.rows is not None:
            line += (
                f"; a scan of order {self.order} along `{self.axes[self.rows].name}`, carrying {names(self.frontier)}"
            )
        return f"{line}; each step sums out {names(self.at(self.order) or self.carried)}, at width {self.width}"


def schedule(
    program: Program, terms: Sequence[Term], observed: frozenset[str], short: ShortAxis | None = None
) -> Schedule:
    """The schedule that reads those variables as data. At a gap in one of the `leaves`, its `~` is left out.

    A `real` among them has no gaps, so its rows need no mask, and they all share one factor of a covariance.
    """
    if program.network:
        raise Unscheduled("it holds a network's tables")
    terms = [each for term in terms for each in opened(term)]
    terms = list(map(short.localised, terms)) if short else terms
    for term in (term for term in terms if term.is_global):
        raise Unscheduled(f"{term.factor.title} has a global factor")
    if any(term.coefficient.derives for term in terms):
        raise Unscheduled("it derives arrays in numpy")
    gappy = observed & leaves(program)
    scores = [each for term in terms for each in by_offset(_conditioned(term, observed, gappy))]
    scores = [each for score in scores for each in short.stranded(score)] if short else scores
    scores = [case for score in scores for case in unconditional(score)]
    if sum(part.size for score in scores for part in score.parts) > _MOST_NODES:
        raise Unscheduled("its factors are too many or too long to compile as one function")
    for score in scores:
        if any(step.op == "==" and step.is_static and len(step.indices) > 1 for step in score.steps):
            raise Unscheduled(f"a guard of {score.factor and score.factor.title} joins two indices")
    hidden = tuple(f for f in program.schema.fields.values() if f.role == "var" and f.name not in observed)
    hidden = tuple(each for field in hidden for each in short.strands(field)) if short else hidden
    axes = max((field.axes for field in hidden), key=len, default=())
    rows = _rows(_reads(hidden, scores), hidden, axes)
    scores = [placed(score, axes, rows) for score in scores]
    order = max((slot.lag or 0 for score in scores for slot in score.slots), default=0)
    found = Schedule(program, hidden, axes, rows, order, 0, tuple(scores), short=short)
    if rows is not None and found.carried:  # they link the rows
        found = replace(found, order=max(order, 1))
    if len(found.frontier) > MOST_SLOTS:
        raise Unscheduled(f"a step would hold more than {MOST_SLOTS} variables")
    return replace(found, width=_treewidth(found))


def shared_sizes(schedule: Schedule) -> frozenset[str]:
    """The sizes that shape a weight or give a hidden variable its labels. All examples must agree on them."""
    axes = [axis for weight in schedule.program.weights.values() for axis in weight.label_axes]
    axes += [field.type for field in schedule.hidden if isinstance(field.type, Axis)]
    return frozenset().union(*(axis.sizes for axis in axes))


def leaves(program: Program) -> frozenset[str]:
    """The variables that nothing reads but their own `~`. Summing out an entry of one gives 1."""
    read, children = set[str](), set[str]()
    for factor in program.factors:
        conditional, parts = factor.conditional, (factor.body,)
        if conditional and conditional.child.role == "var":
            children.add(conditional.child.name)
        read |= {
            state.detail.name for part in (conditional.arguments if conditional else parts) for state in part.states
        }
    return frozenset(children - read)


def _conditioned(term: Term, observed: frozenset[str], gappy: frozenset[str]) -> Score:
    def label(field: Field, cell: Node) -> Node:
        address = ir.apply("+", Node("start", ir.INT, (), field.name), cell)
        return ir.load(Node("data", ir.INT, (), field.name), address)

    def change(node: Node) -> Node | None:
        return label(node.detail, node.args[0]) if node.op == "state" and node.detail.name in observed else None

    conditional = term.factor.conditional
    score = of_term(term, conditional.statistics if conditional else ())
    score = score.having([ir.rewrite(unrolled(part) or part, change) for part in score.parts])
    if conditional and conditional.row and conditional.child.name in observed:
        score = score.having([_without_gaps(part, conditional.child) for part in score.parts])
    if conditional and conditional.child.name in gappy:
        known = ir.apply(">=", label(conditional.child, conditional.cell), ir.ZERO)
        return replace(score, steps=(*score.steps, known))
    return score


def _without_gaps(node: Node, child: Field) -> Node:
    def known(array: Node) -> Node | None:
        match array:
            case Node("scored") if array.detail == child.name:
                return ir.TRUE
            case Node("present") if array.detail is child:
                return ir.count(child.axes[-1])
            case Node("keyed") if not replace(array.detail, key=_without_gaps(array.detail.key, child)).varies:
                return ir.ZERO
        return None

    loads = {part: known(part.args[0]) for part in node.walk() if part.op == "load"}
    return ir.folded(node, {load: value for load, value in loads.items() if value is not None})


def _reads(hidden: Sequence[Field], scores: Sequence[Score]) -> tuple[graphs.Read, ...]:
    """The edges between the terms and the hidden variables. Subscripts that differ by a constant share a number."""
    numbers: dict[object, int] = {}

    def numbered(subscript: Node) -> graphs.Subscript:
        terms = polynomial(subscript)
        varying = frozenset(term for term in terms.items() if term[0] != UNIT)
        return numbers.setdefault(varying, len(numbers)), terms.get(UNIT, 0)

    return tuple(
        graphs.Read(term, hidden.index(state.detail), tuple(map(numbered, subscripts(state))))
        for term, score in enumerate(scores)
        for state in ir.slots(*score.steps, score.value)
    )


def _rows(reads: tuple[graphs.Read, ...], hidden: Sequence[Field], axes: tuple[Axis, ...]) -> int | None:
    """The axis that terms cross, or that some variable lacks; or else the last one that has a size."""
    if not axes:
        return None
    possible = set(range(len(axes)))
    for field in (field for field in hidden if field.axes != axes):
        possible &= {number for number in possible if field.axes == (*axes[:number], *axes[number + 1 :])}
    if not possible:
        raise Unscheduled("the hidden variables lie along different axes")
    candidates = sorted(possible, key=lambda number: (bool(axes[number].sizes), number), reverse=True)
    if (rows := graphs.rows_axis(reads, len(axes), tuple(candidates))) is None:
        raise Unscheduled("its factors cross more than one axis, or cross one by no fixed offset")
    return rows


def _treewidth(found: Schedule) -> int:
    """The treewidth of one step's graph, in which each term is a clique, and so is the incoming message."""
    step = list(dict.fromkeys(found.clique))
    incoming = [slot for slot in step if found.order and slot.lag != 0]
    each = (incoming, *(score.slots for score in found.scores))
    cliques = (tuple(k for k, slot in enumerate(step) if slot in slots) for slots in each)
    return graphs.treewidth(len(step), tuple(dict.fromkeys(cliques)))
