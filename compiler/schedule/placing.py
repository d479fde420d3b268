"""A term, placed on a schedule's axes: it counts at the last position that it reads, and looks back from there.

`for i: T[y[i], y[i+1]]` on y[n] becomes `T[y at lag 1, y at lag 0]`, for the positions from 1 to before n.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Factor, SufficientStatistic
from fgc.compiler.ir.terms import Term
from fgc.compiler.schedule.polynomials import difference, extreme, replaced, shifted
from fgc.compiler.schema import Axis, Field

POSITION = Node("index", ir.INT, (), (-1, "t", None))
_MOST_OFFSETS = 4
_FLIPPED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "=="}


class Unscheduled(Exception):
    """The model is no plate or scan, or not one that pays. The message says what stands in the way."""


@dataclass(frozen=True)
class Slot:
    """A hidden variable, so many positions back. One that does not lie along the rows has the lag `None`."""

    field: Field
    lag: int | None

    @cached_property
    def index(self) -> Node:
        """Stands for its state."""
        return Node("index", ir.INT, (), (-2, (self.field, self.lag), None))

    @property
    def count(self) -> Node:
        assert isinstance(self.field.type, Axis)
        return ir.count(self.field.type)


@cache
def plate_index(number: int) -> Node:
    """Stands for the position on that axis of the hidden variables."""
    return Node("index", ir.INT, (), (-3, f"plate{number}", None))


@dataclass(frozen=True, eq=False)
class Score:
    """A term as it is placed on a schedule.

    At each position from `low` to before `stop`, `value` is added once for each pass through `steps`.
    """

    factor: Factor | None
    steps: tuple[Node, ...]  # the last guards may read states
    value: Node
    slots: frozenset[Slot] = frozenset()
    low: Node = ir.ZERO
    stop: Node = ir.ONE
    statistics: tuple[SufficientStatistic, ...] = ()
    reach: int | None = None  # if a subscript may leave the rows' axis, the greatest lag; its range must be checked

    @property
    def parts(self) -> tuple[Node, ...]:
        statistics = (part for each in self.statistics for part in each.parts)
        return (*self.steps, self.value, self.low, self.stop, *statistics)

    @property
    def indices(self) -> frozenset[Node]:
        """The indices that its parts read."""
        return frozenset().union(*(part.indices for part in self.parts))

    def having(self, parts: list[Node]) -> Score:
        """The score with those in place of its `parts`."""
        count = len(self.steps)
        value, low, stop, *rest = parts[count:]
        left = iter(rest)
        statistics = tuple(each.rewritten(lambda _: next(left)) for each in self.statistics)
        return replace(self, steps=tuple(parts[:count]), value=value, low=low, stop=stop, statistics=statistics)


def subscripts(state: Node) -> tuple[Node, ...]:
    """The subscripts of a variable's entry, one for each axis."""
    count = len(state.detail.axes)
    if count > 1 and len(state.args) == 1:
        raise Unscheduled(f"a guard inside a reduction chooses which entries of `{state.detail.name}` are read")
    return state.args[len(state.args) - count :]


def by_offset(score: Score) -> Iterator[Score]:
    """The score, split on each short loop over an offset, as in `for i, o in 1..2: T[o, y[i], y[i+o]]`."""
    along = [each for state in ir.slots(*score.steps, score.value) for each in subscripts(state)]
    for loop in (step for step in score.steps if step.op == "loop" and all(end.op == "const" for end in step.args)):
        offsets = range(*(end.detail for end in loop.args))
        if len(offsets) <= _MOST_OFFSETS and any({loop.detail} < ir.unchecked(each).indices for each in along):
            yield from (each for some in passes(score, loop) for each in by_offset(some))
            return
    yield score


def passes(score: Score, loop: Node) -> Iterator[Score]:
    """The score at each value of one of its loops, whose ends are constants."""
    rest = replace(score, steps=tuple(step for step in score.steps if step is not loop))
    for value in range(*(end.detail for end in loop.args)):
        yield rest.having([ir.folded(part, {loop.detail: ir.const(value)}) for part in rest.parts])


def unconditional(score: Score) -> Iterator[Score]:
    """The score, split on each condition that alone keeps a variable's subscript in range."""
    for part in score.value.walk():
        test = part.args[0] if part.op == "if" else None
        bound = frozenset(step.detail for step in score.steps if step.op == "loop")
        decided = test and test.is_static and not test.fallible and test.indices <= bound
        if test and decided and any(state.fallible for state in part.states):
            for holds in (True, False):
                case = score.having([ir.folded(each, {test: ir.const(holds)}) for each in score.parts])
                guard = test if holds else ir.apply("not", test)
                yield from unconditional(replace(case, steps=(*score.steps, guard)))
            return
    yield score


def of_term(term: Term, statistics: tuple[SufficientStatistic, ...]) -> Score:
    """A term's score, not yet placed."""
    value = ir.apply("*", term.coefficient, term.weight) if term.weight else term.coefficient
    return Score(term.factor, (*term.steps, *ir.conjuncts(term.condition)), value, statistics=statistics)


def placed(score: Score, axes: tuple[Axis, ...], rows: int | None) -> Score:
    """`axes` are those of the hidden variables, and number `rows` is the one whose positions are taken in blocks."""
    states = ir.slots(*score.steps, score.value)
    if not states:
        return score
    along = {state: list(subscripts(state)) for state in states}
    positions = {state: each.pop(rows) for state, each in along.items() if rows is not None and len(each) == len(axes)}
    plates = [number for number in range(len(axes)) if number != rows]
    lags = _lags(positions)
    slots = {state: Slot(state.detail, lags.get(state)) for state in states}
    score = score.having([ir.substitute(part, {s: slot.index for s, slot in slots.items()}) for part in score.parts])
    score, taken = replace(score, slots=frozenset(slots.values())), frozenset[Node]()
    for number, subscript in zip(plates, along[states[0]], strict=True):
        if any(each[plates.index(number)].fallible for each in along.values()) or subscript.indices & taken:
            raise Unscheduled(f"a subscript may leave the axis `{axes[number].name}`")
        score, low, stop = _bound(score, subscript, plate_index(number))
        lower = [ir.apply(">=", plate_index(number), low)] * (difference(low, ir.ZERO) != 0)
        upper = [ir.apply("<", plate_index(number), stop)] * (difference(stop, ir.count(axes[number])) != 0)
        score, taken = replace(score, steps=(*lower, *upper, *score.steps)), taken | subscript.indices
    if not positions:
        return score
    last = min(positions, key=lags.__getitem__)
    if positions[last].indices & taken:
        raise Unscheduled(f"a factor runs along a diagonal of `{last.detail.name}`")
    score, low, stop = _bound(score, ir.unchecked(positions[last]), POSITION)
    reach = max(lags.values()) if any(position.fallible for position in positions.values()) else None
    return _narrowed(replace(score, low=low, stop=stop, reach=reach))


def covered(steps: tuple[Node, ...], subscript: Node) -> Score:
    """A score of 0 whose range is that of the subscript, with the steps that the range does not account for."""
    score, low, stop = _bound(Score(None, steps, ir.const(0.0)), ir.unchecked(subscript), POSITION)
    return _narrowed(replace(score, low=low, stop=stop))


def _lags(positions: Mapping[Node, Node]) -> dict[Node, int]:
    offsets = {state: difference(position, next(iter(positions.values()))) for state, position in positions.items()}
    known = {state: offset for state, offset in offsets.items() if offset is not None}
    assert len(known) == len(offsets)  # the graph of templates has shown it
    return {state: max(known.values()) - offset for state, offset in known.items()}


def _bound(score: Score, subscript: Node, position: Node) -> tuple[Score, Node, Node]:
    """The score in terms of `position`, and that one's range. The loop that the subscript follows is taken out."""
    if not subscript.indices:
        return score, subscript, shifted(subscript, 1)
    for loop in (step for step in score.steps if step.op == "loop" and not step.indices and not step.fallible):
        if (offset := difference(subscript, loop.detail)) is not None:
            rest = replace(score, steps=tuple(step for step in score.steps if step is not loop))
            moved = rest.having([replaced(part, {loop.detail: shifted(position, -offset)}) for part in rest.parts])
            return moved, shifted(loop.args[0], offset), shifted(loop.args[1], offset)
    raise Unscheduled("a variable's subscript is no fixed offset from an index")


def _narrowed(score: Score) -> Score:
    """The score with guards that compare the position with a size, as `t == 0` does, folded into its range."""
    low, stop, steps = score.low, score.stop, []
    for step in score.steps:
        negated = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "!=": "=="}
        test = step.args[0] if step.op == "not" else step
        op = negated.get(test.op) if step.op == "not" else test.op
        if op not in _FLIPPED or test.args[0].type != ir.INT or test.fallible or test.reads_data:
            steps.append(step)
            continue
        (a, b), op = (test.args[::-1], _FLIPPED[op]) if test.args[1].indices else (test.args, op)
        if b.indices or (offset := difference(a, POSITION)) is None:
            steps.append(step)
            continue
        if op in (">", ">=", "=="):
            low = extreme("max", low, shifted(b, (op == ">") - offset))
        if op in ("<", "<=", "=="):
            stop = extreme("min", stop, shifted(b, (op != "<") - offset))
    return replace(score, low=low, stop=stop, steps=tuple(steps))
