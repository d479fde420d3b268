"""Tables of scores in the workspace: the loops that fill one from its terms, and those that pull its gradient back.

    fill:  table[row, states] += score(w)            pull:  g[address] += belief[row, states] * d score / d w[address]

A table for a block of rows has one of two layouts. With the *rows* innermost, a loop runs over the rows for each state,
and all that is the same for every row is worked out before it. That suits few states, and densities. With the *states*
innermost, a term that walks along a row of a weight adds whole vectors. That suits taggers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from typing import Literal

from fgc.compiler import ir
from fgc.compiler.emit.derivatives import backward
from fgc.compiler.emit.loops import Derived, LoopPrinter, Output, local
from fgc.compiler.ir import Node
from fgc.compiler.ir.derivatives import is_flat, tangent
from fgc.compiler.ir.unrolling import short_sums_unrolled
from fgc.compiler.schedule.placing import POSITION, Score
from fgc.compiler.schedule.polynomials import difference, polynomial

BEGIN, END, COUNT = local("begin"), local("end"), local("count")  # of the present block of rows
AHEAD = 8  # cells after the present one, whose keys' rows are fetched; an array of rows has as many to spare
NEGLIGIBLE = 1e-100  # a belief below this may come of rounding up alone
_BLOCK_ENTRIES, _BLOCK_ROWS = 4096, 256  # a block of them stays in the first cache
_HELD = 32  # the longest row that is summed in registers
_SHORT = 32  # passes of a loop
_STREAMS = 6  # columns that are fetched ahead
_SHORT_ROW = 4  # states, up to which rows of data are read in order, and shuffled into the layout
_DEEP = 4  # loops in a nest, above which they are fused
_plus, _times = (partial(ir.apply, op) for op in "+*")


def product(counts: Sequence[Node]) -> Node:
    return reduce(_times, counts, ir.ONE)


def flattened(axes: Sequence[tuple[Node, Node]]) -> Node:
    """The place in C order of (position, count) on each axis."""
    found = ir.ZERO
    for position, count in axes:
        found = _plus(_times(found, count) if found != ir.ZERO else found, position)
    return found


@dataclass(frozen=True)
class Rows:
    index: Node
    stop: Node | None  # of the positions; None if the rows are examples, of which a term covers all
    block: Node  # the most that are taken at once
    lanes: int  # of a vector of rows; a block is a whole number of them

    @staticmethod
    def of(index: Node, stop: Node | None, entries: Node) -> Rows:
        """Blocks of rows that have that many entries each.

        An odd number of vectors puts a row's states in different sets of the cache.
        """
        lanes = 32 if entries.op == "const" and 32 * entries.detail <= _BLOCK_ENTRIES else 8
        pairs = ir.apply("//", ir.const(_BLOCK_ENTRIES // (2 * lanes)), ir.apply("max", entries, ir.ONE))
        pairs = ir.apply("min", pairs, ir.const(_BLOCK_ROWS // (2 * lanes)))
        return Rows(index, stop, _plus(_times(pairs, ir.const(2 * lanes)), ir.const(lanes)), lanes)


@dataclass(frozen=True, eq=False)
class Stage:
    """One table, and the terms that add up to it. Without `rows` it has one row."""

    arrays: Derived
    axes: tuple[tuple[Node, Node], ...]  # (an index, its count)
    scores: tuple[Score, ...]
    rows: Rows | None = None
    layout: Literal["rows", "states"] = "states"
    is_part: bool = False  # of a later stage's scores, whose pull reads its values. Its gradient is no belief

    @property
    def size(self) -> Node:
        """The count of entries in one row."""
        return product([count for _, count in self.axes])

    @property
    def room(self) -> Node:
        return _times(self.rows.block, self.size) if self.rows else self.size

    def at(self, entry: Node, row: Node) -> Node:
        """The place of a state, for a row that is counted within its block."""
        if self.rows is None:
            return entry
        if self.layout == "rows":
            return _plus(_times(entry, self.rows.block) if entry != ir.ZERO else entry, row)
        return _plus(_times(row, self.size), entry)

    @property
    def present(self) -> Node:
        """The place of the states and the row that the indices stand at."""
        return self.at(flattened(self.axes), ir.apply("-", self.rows.index, BEGIN) if self.rows else ir.ZERO)

    def entry(self) -> Node:
        """The stage's present entry, as a weight that a later stage reads."""
        return Node("weight", ir.REAL, (self.present,), self.arrays)

    def belief(self) -> Node:
        return ir.load(local(self.arrays.gradient, ir.REAL), self.present)

    def tangent(self, *, itself: bool = False) -> Stage:
        """The stage of its derivative along a direction of the weights, or along the scores."""
        if itself:
            return replace(self, arrays=_tangent_of(self.arrays))
        scores = (replace(score, value=_with_derived_tangents(tangent(score.value))) for score in self.scores)
        kept = tuple(score for score in scores if score.value != ir.const(0.0))
        return replace(self, arrays=_tangent_of(self.arrays), scores=kept)


def _tangent_of(arrays: Derived) -> Derived:
    return Derived(f"d_{arrays.values}", f"d_{arrays.gradient}")


def _with_derived_tangents(node: Node) -> Node:
    def change(part: Node) -> Node | None:
        if part.op != "direction":
            return None
        if isinstance(part.detail, Derived):
            return Node("weight", ir.REAL, part.args, _tangent_of(part.detail))
        return ir.load(Node("argument", ir.REAL, (), Node("direction", ir.REAL, (), part.detail)), part.args[0])

    return ir.rewrite(node, change)


def is_shared(score: Score, order: int, length: Node | None) -> bool:
    """Whether a score of a scan is the same at every position that has enough before it."""
    assert length is not None
    covers = difference(score.low, ir.const(order)) == 0 and difference(score.stop, length) == 0
    return covers and not any(POSITION in part.indices for part in (*score.steps, score.value))


def is_short(step: Node) -> bool:
    """Whether it is a loop that, where each of several states has one, runs around that over the rows."""
    return (
        step.op == "loop" and step.args[0] == ir.ZERO and step.args[1].op == "const" and step.args[1].detail <= _SHORT
    )


def counted(stage: Stage, score: Score) -> list[Score]:
    """Scores whose gradient is its sufficient statistics, or that hand beliefs on to an earlier stage."""
    if isinstance(score.value.detail, Derived) and not score.statistics:
        return [score]
    terms, looped = [], []
    for each in score.statistics:
        own = [
            _times(Node("frozen", ir.REAL, (value,)) if value.weighted else value, output)
            for kind, value in (("above", each.above), ("below", each.below))
            if value != ir.const(0.0)
            for output in [Node("weight", ir.REAL, each.weight.args, Output(kind, each.weight.detail))]
        ]
        if not each.steps:
            terms += own
            continue
        whole = short_sums_unrolled(reduce(_within, each.steps[::-1], reduce(_plus, own)))
        if whole.op == "sum" and stage.layout == "rows" and stage.axes and is_short(each.steps[0]):
            looped.append(replace(score, steps=(*score.steps, *each.steps), value=reduce(_plus, own)))
        else:
            terms.append(whole)
    return [replace(score, value=reduce(_plus, terms, ir.const(0.0))), *looped]


def _within(body: Node, step: Node) -> Node:
    return ir.reduce("sum", (step,), body) if step.op == "loop" else ir.choose(step, body, ir.const(0.0))


def as_row(score: Score, last: Node) -> tuple[Node, Node] | None:
    """(a coefficient, a weight or an array at its state 0), if the last state only walks along a row of that."""
    coefficient, read = score.value.args if score.value.op == "*" else (ir.const(1.0), score.value)
    if read.op not in ("weight", "load") or read.type != ir.REAL or coefficient.weighted:
        return None
    address = read.args[-1]
    checks = [part for part in address.walk() if part.op == "check"]
    if any(last in part.indices for part in (coefficient, *score.steps, *checks)):
        return None
    moving = {key: times for key, times in polynomial(address).items() if any(last in f.indices for f, _ in key)}
    if moving != polynomial(last):
        return None
    return coefficient, read.having(*read.args[:-1], ir.folded(address, {last: ir.ZERO}))


def stride(load: Node, row: Node) -> int | None:
    """How far its address moves from one row to the next, if that is a constant."""
    return difference(ir.substitute(load.args[1], {row: row + 1}), load.args[1])


def columns(stage: Stage) -> list[Node]:
    """Some loads of numbers that lie side by side, one for each row."""
    assert stage.rows
    row, found = stage.rows.index, dict[Node, Node]()
    for score in (score for score in stage.scores if score.factor):
        own = {loop.detail for part in score.parts for loop in part.walk() if loop.op == "loop"}
        own |= {index for index, _ in stage.axes}
        for load in (node for part in score.parts for node in part.walk() if node.op == "load"):
            plain = load.type != ir.BOOL and not (load.indices & own or load.fallible)
            if plain and load.args[0].op == "argument" and stride(load, row) == 1:
                found[load.args[0]] = load
    return list(found.values())[:_STREAMS]


def clear(printer: LoopPrinter, stage: Stage, array: str) -> None:
    def zeros(entry: Node, row: Node) -> None:
        printer.line(f"{array}[{printer.text(stage.at(entry, row))}] = 0.0")

    if stage.rows and stage.layout == "states":
        with printer.loop("k", _times(COUNT, stage.size)) as entry:
            printer.line(f"{array}[{printer.text(entry)}] = 0.0")
    else:
        each_entry(printer, stage, zeros)


def each_entry(printer: LoopPrinter, stage: Stage, body: Callable[[Node, Node], None]) -> None:
    """Prints `body(state, row)` inside loops over a block, in the order of the layout."""
    rows = COUNT if stage.rows else ir.ONE
    if stage.layout == "rows":
        with printer.loop("k", stage.size) as entry, printer.loop("r", rows) as row:
            body(entry, row)
    else:
        with printer.loop("r", rows) as row, printer.loop("k", stage.size) as entry:
            body(entry, row)


def fill(printer: LoopPrinter, whole: Stage) -> None:
    table = whole.arrays.values
    first, rest = _opening(printer, whole, whole.scores)
    if first is None:
        clear(printer, whole, table)
    else:
        stage = _as_read(whole, first)
        for value in _nest(printer, stage, first, _state_loops(stage), flat=True):
            printer.line(f"{table}[{printer.text(stage.present)}] = {printer.text(value)}")
    for score in rest:
        _describe(printer, score)
        stage = _as_read(whole, score)
        if row := _vector_form(stage, score):
            _add_rows(printer, stage, score, *row, pull=False)
            continue
        for part, states, unread in _by_states(stage, score):
            for value in _nest(printer, stage, part, states, flat=True):
                value = printer.held(value) if unread else value
                printer.enter(unread)
                printer.line(f"{table}[{printer.text(stage.present)}] += {printer.text(value)}")


def pull(printer: LoopPrinter, whole: Stage, scores: Sequence[Score], belief: Node | None = None) -> None:
    """Prints the pull of those scores, which have the stage's states.

    The `belief` is by default the stage's gradient.
    """
    first, rest = _opening(printer, whole, [score for score in scores if not is_flat(score.value)])
    for score in [first, *rest] if first else rest:
        _describe(printer, score)
        score = score.having([_without_value_checks(part) for part in score.parts])
        stage = whole if belief else _as_read(whole, score)
        if belief is None and (row := _vector_form(stage, score)):
            _add_rows(printer, stage, score, *row, pull=True)
            continue
        for part, states, unread in _by_states(stage, score):
            for value in _nest(printer, stage, part, states, flat=False):
                adjoint = belief or stage.belief()
                adjoint = printer.held(ir.reduce("sum", unread, adjoint) if unread else adjoint)
                if stage.rows is None and part.value.op != "weight":  # an entry that no row reads may have no value
                    printer.enter([ir.apply("!=", adjoint, ir.const(0.0))])
                _pull_entry(printer, part.value, value, adjoint, 0.0 if stage.is_part else NEGLIGIBLE)


def _pull_entry(printer: LoopPrinter, written: Node, hoisted: Node, adjoint: Node, negligible: float) -> None:
    """Prints the pull of a value, as it is `written` and with its invariants `hoisted`. It leaves branches open."""
    if written.op == hoisted.op == "+" and _is_linear(written.args[0]):
        backward(printer, hoisted.args[0], adjoint)
    elif written.op == hoisted.op == "if" and is_flat(written.args[2]):
        printer.enter(hoisted.args[:1])
    else:
        if not _is_linear(written):  # a state that is ruled out may have an infinite derivative
            printer.open(f"if not abs({printer.text(adjoint)}) <= {negligible}")
        backward(printer, hoisted, adjoint)
        return
    _pull_entry(printer, written.args[1], hoisted.args[1], adjoint, negligible)


def _opening(printer: LoopPrinter, stage: Stage, scores: Sequence[Score]) -> tuple[Score | None, list[Score]]:
    """(a score for every entry of a block, if there is one; the others). It saves passes over the block.

    It is the sum of the terms that are the same for all rows, and of one term that only a guard keeps from some rows.
    """
    if stage.rows is None or stage.layout == "states":
        return None, list(scores)
    row, every = stage.rows.index, [ir.loop(stage.rows.index, BEGIN, END)]
    whole = [s for s in scores if _row_loop(stage, s) == every and len(_by_states(stage, s)) == 1]
    whole = [s for s in whole if all(step.op != "loop" and row in step.indices for step in s.steps)]
    taken = [s for s in whole if row not in s.indices] + [s for s in whole if row in s.indices][:1]
    if not taken:
        return None, list(scores)
    for score in taken:
        _describe(printer, score)
    value = reduce(_plus, [reduce(_within, score.steps[::-1], score.value) for score in taken])
    rest = [score for score in scores if not any(score is each for each in taken)]
    return replace(taken[-1], factor=None, steps=(), value=value, statistics=()), rest


def _by_states(stage: Stage, score: Score) -> list[tuple[Score, list[Node], tuple[Node, ...]]]:
    """Scores that add up to it, each with the loops over the states that it reads, and those over the rest.

    A normaliser is the same for every label of its child, so it is worked out once for them all.
    """
    states = _state_loops(stage)
    if score.value.op == "-" and any(part.op in ir.REDUCTIONS for part in score.value.args[1].walk()):
        own, normaliser = score.value.args
        read = normaliser.indices.union(*(step.indices for step in score.steps))
        if unread := tuple(loop for loop in states if loop.detail not in read):
            shared = replace(score, value=ir.apply("neg", normaliser)), [s for s in states if s not in unread], unread
            return [(replace(score, value=own), states, ()), shared]
    return [(score, states, ())]


def _describe(printer: LoopPrinter, score: Score) -> None:
    if score.factor:
        printer.comment(f"line {score.factor.span.line}: {score.factor.span.text[:200]}")


def _is_linear(node: Node) -> bool:
    if node.op == "+":
        return all(map(_is_linear, node.args))
    if node.op == "*":
        return not node.args[0].weighted and node.args[1].op == "weight"
    return node.op == "weight"


def _without_value_checks(node: Node) -> Node:
    return ir.rewrite(
        node, lambda p: _without_value_checks(p.args[1]) if p.op == "check" and p.type == ir.REAL else None
    )


def _vector_form(stage: Stage, score: Score) -> tuple[Node, Node] | None:
    if stage.rows is None or stage.layout == "rows" or not stage.axes:
        return None
    return as_row(score, stage.axes[-1][0])


def _add_rows(printer: LoopPrinter, stage: Stage, score: Score, coefficient: Node, read: Node, *, pull: bool) -> None:
    """Several rows in turn, as of a window or of dense features, are summed in registers."""
    depth, (last, count) = len(printer.blocks), stage.axes[-1]
    summing = not pull and len(stage.axes) == 1 and any(step.op == "loop" for step in score.steps)
    fixed, own = count.op == "const" and count.detail <= _HELD, stage.arrays.gradient if pull else stage.arrays.values
    add, place = "add_constant_row" if fixed else "add_row", ir.folded(stage.present, {last: ir.ZERO})
    if summing and not fixed:
        printer.line("pending = nothing_pending()")
    printer.enter(_row_loop(stage, score))
    if summing and fixed:
        held = printer.allocate(f"held{count.detail}", count, small=True)
        printer.line(" = ".join([*(f"{held}[{k}]" for k in range(count.detail)), "0.0"]))
    printer.enter(_in_order(score.steps, _state_loops(stage)[:-1]))
    array = printer.array("g" if pull else "w", read) if read.op == "weight" else printer.argument(read.args[0].detail)
    for row in (p for p in read.args[-1].walk() if p.op == "load" and p.args[0].detail.op == "rows"):
        if not read.args[-1].fallible:  # the rows of keys lie anywhere in a large array
            later = ir.substitute(read.args[-1], {row: row.having(row.args[0], _plus(row.args[1], ir.const(AHEAD)))})
            printer.line(f"fetch_row({array}, {printer.text(later)}, {printer.text(count)})")
    ends = [
        f"{held}, 0" if summing and fixed else f"{own}, {printer.text(place)}",
        f"{array}, {printer.text(read.args[-1])}",
    ]
    arguments = ", ".join([*(ends[::-1] if pull else ends), printer.text(coefficient), printer.text(count)])
    printer.line(f"pending = sum_row(pending, {arguments})" if summing and not fixed else f"{add}({arguments})")
    if summing and fixed:
        printer.close(depth + 1)
        printer.line(f"{add}({own}, {printer.text(place)}, {held}, 0, 1.0, {count.detail})")
    printer.close(depth)
    if summing and not fixed:
        printer.line(f"settle(pending, {own})")


def fused(axes: Sequence[tuple[Node, Node]], adjoin: Callable[[Node, Node, Node], bool]) -> dict[Node, Node]:
    """The counts of a deep nest of loops, by index, once each that can has taken the place of the one around it.

    That compiles far sooner. `adjoin(outer, inner, its count)` tells whether they are read only as one number.
    """
    counts = dict(axes)
    for (outer, _), (inner, count) in pairwise(axes if len(axes) > _DEEP else ()):
        if counts[outer].op == count.op == "const" and adjoin(outer, inner, count):
            counts[inner] = _times(counts.pop(outer), count)
    return counts


def _as_read(stage: Stage, score: Score) -> Stage:
    """The stage, with the axes that the score does not read fused."""
    return replace(stage, axes=tuple(fused(stage.axes, lambda a, b, _: not {a, b} & score.indices).items()))


def _state_loops(stage: Stage) -> list[Node]:
    return [ir.loop(index, ir.ZERO, count) for index, count in stage.axes]


def _in_order(steps: Sequence[Node], states: Sequence[Node]) -> list[Node]:
    """The steps, with the loops over states just before the first step that reads one."""
    indices = {loop.detail for loop in states}
    cut = next((at for at, step in enumerate(steps) if step.indices & indices), len(steps))
    return [*steps[:cut], *states, *steps[cut:]]


def _row_loop(stage: Stage, score: Score) -> list[Node]:
    """The loop over the rows of the block that the score covers."""
    if stage.rows is None:
        return []
    index, stop = stage.rows.index, stage.rows.stop
    whole_from, whole_to = difference(score.low, ir.ZERO), stop and difference(score.stop, stop)
    low = BEGIN if stop is None or (whole_from is not None and whole_from <= 0) else ir.apply("max", BEGIN, score.low)
    high = END if stop is None or (isinstance(whole_to, int) and whole_to >= 0) else ir.apply("min", END, score.stop)
    return [ir.loop(index, low, high)]


def _nest(printer: LoopPrinter, stage: Stage, score: Score, states: list[Node], *, flat: bool) -> Iterator[Node]:
    """Opens the score's loops and yields its value once, for the caller to print the body. Then it closes them."""
    depth, rows = len(printer.blocks), _row_loop(stage, score)
    steps = [*states, *score.steps] if stage.is_part else _in_order(score.steps, states)  # a part may outgrow the cache
    copied = score.value.op == "load" and stage.size.op == "const" and stage.size.detail <= _SHORT_ROW
    if not rows or copied or (stage.layout == "states" and (_is_linear(score.value) or not score.value.weighted)):
        printer.enter([*rows, *steps])
        printer.in_rows = bool(rows)
        yield score.value
        printer.in_rows = False
        printer.close(depth)
        return
    (row,), outer, inner = rows, list[Node](), list[Node]()
    moving = {row.detail}
    for step in steps:
        within = bool(step.indices & moving) or (step.fallible and bool(inner))
        (inner if within else outer).append(step)
        moving |= {step.detail} if within and step.op == "loop" else set()
    printer.enter([ir.apply("<", *row.args)] * (row.args != (BEGIN, END)) + outer)
    around, inside = (
        len(printer.blocks),
        moving | {p.detail for s in (*inner, score.value) for p in s.walk() if p.op == "loop"},
    )
    fixed = frozenset().union(*(part.indices for part in (*inner, score.value))) - inside
    inner = [printer.hoisted(step, fixed, guarded=at > 0, flat=True) for at, step in enumerate(inner)]
    value = printer.hoisted(score.value, fixed, guarded=bool(inner), flat=flat)
    invariants = printer.taken_invariants()
    printer.enter([row])
    for _, adjoint in invariants:  # a row's part is added outside its branches, so no mask lies between two additions
        printer.line(f"{printer.text(adjoint)}_row = 0.0")
    printer.enter(inner)
    printer.in_rows = True
    yield value
    printer.in_rows = False
    printer.close(around + 1)
    for name in (printer.text(adjoint) for _, adjoint in invariants):
        printer.line(f"{name} = accrue({name}, {name}_row)")
    printer.close(around)
    for node, adjoint in invariants:
        printer.enter([ir.apply("!=", adjoint, ir.const(0.0))] * (node.op != "weight"))
        backward(printer, node, adjoint)
        printer.close(around)
    printer.close(depth)
