"""A query on a schedule as one numba function, from weights and columns to the answer.

    tables that depend only on the weights
    for each example, and each position of its plates, perhaps four at a time:
        for each block of rows:    scores, their exponentials, the forward pass
        for each block, last first:    the backward pass, and the pull of its beliefs to the weights
    the pull of the tables

Lengths are arguments. Nothing is kept for a position but its forward message, and its transition if that varies.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Literal

from fgc.base.errors import Span
from fgc.compiler import ir
from fgc.compiler.emit import arguments, semirings, stages
from fgc.compiler.emit.arguments import EXAMPLE, Literals, Lowering
from fgc.compiler.emit.dense import Stepwise, Tabulated, takes_vectors
from fgc.compiler.emit.hessian import add_hessian
from fgc.compiler.emit.lifting import lifted
from fgc.compiler.emit.loops import Derived, LoopPrinter, Output, Status, local
from fgc.compiler.emit.passes import Passes
from fgc.compiler.emit.recurrences import Frontier, Plate, Scan, Transition
from fgc.compiler.emit.semirings import LOG, MAX, SUM, is_few
from fgc.compiler.emit.stages import Rows, Stage, product
from fgc.compiler.emit.structured import Structured
from fgc.compiler.emit.tabulation import Key, inner_links, keyed, tabulated
from fgc.compiler.emit.tiles import Across, Tile
from fgc.compiler.ir import Node
from fgc.compiler.ir.unrolling import short_sums_unrolled
from fgc.compiler.schedule.placing import POSITION, Score, Slot, plate_index
from fgc.compiler.schedule.plates import Schedule
from fgc.compiler.schedule.polynomials import difference

OnlyInPieces = Literal["entropy", "max_marginals"]  # with a dense table, the ground graph costs no more
Query = Literal[
    "log_z", "gradient", "counts", "curvature", "hessian", "marginals", "filter", "map", "draws", OnlyInPieces
]

_HEADER = f'''"""A query that fgc emitted for one model.

It takes the examples from `first` to before `last`, and adds each one's log Z, or best score, to `totals`. Beliefs are
multiplied by `shares`. `w0, w1, ...` are weights, `g0, g1, ...` their gradients, `x0, x1, ...` data, and `s0, s1, ...`
the states of a step's variables. Every array is flat. A `track` is one position of an example's plates, and `finished`
counts those that are done.
"""

import math

import numpy as np

from fgc.base import simd
from fgc.base.jit import emitted_kernel
from fgc.base.rng import uniform
from fgc.base.rows import add_row, fetch_row, nothing_pending, settle, sum_row
from fgc.base.simd import stopped
from fgc.base.transitions import add_product, max_sum, smooth, sum_product
from fgc.base.special import {", ".join(name for name in ir.SPECIAL if name not in ("sigmoid", "softplus"))}
from fgc.base.scalars import accrue, add_constant_row, faint_product, higher, plus, pointer, registers
from fgc.base.scalars import decay, exp, log, log1p, sigmoid, softplus

{", ".join(status.name for status in Status)} = range({len(Status)})
'''
_KEYED_COST = 4  # entries of a lookup that cost as much as one of a transition, which is exponentiated and copied
_SPILL = 16  # times the room of a block's scores, that their parts may take in the second cache
_MANY = 3  # terms that each look up a row of weights, from which even a few states go in the lanes
_SMALL = 16  # entries of a table, up to which a term is worked out for the states that it does not read too


@dataclass(frozen=True)
class Variant:
    """What the code depends on, beside the schedule."""

    query: Query
    literals: tuple[tuple[Node, int], ...] = ()
    tabulate: bool = True
    logarithms: bool = False


@dataclass(frozen=True)
class EmittedQuery:
    """A function named as the query, of `first, last, longest, stop, work, totals, finished` and the `arguments`."""

    source: str
    arguments: tuple[Node, ...]
    arrays: frozenset[Node]


def table_sizes(schedule: Schedule, literals: Literals) -> list[Node]:
    """The counts of entries of the tables that a `Variant` which may `tabulate` has."""
    return _table_sizes(schedule, tuple(literals.items()))


@lru_cache(256)
def _table_sizes(schedule: Schedule, literals: tuple[tuple[Node, int], ...]) -> list[Node]:
    lower = Lowering(schedule, dict(literals))
    scores = [score for score in schedule.scores if not (schedule.split and schedule.moves(score))]
    sizes = [found[0].size for score in scores if (found := tabulated(schedule, score, lower, ""))]
    if schedule.order and not schedule.split and (tables := keyed(schedule, lower)) and tables[0]:
        counts = [*(key.choices for key in tables[0]), *(lower(slot.count) for slot in schedule.clique)]
        sizes.append(product([ir.const(_KEYED_COST), *counts]))
    return sizes


@lru_cache(256)
def emit_query(schedule: Schedule, variant: Variant) -> EmittedQuery:
    return _Emitter(schedule, variant).emitted()


class _Emitter:
    def __init__(self, schedule: Schedule, variant: Variant) -> None:
        self.schedule, self.query, self.lower = schedule, variant.query, Lowering(schedule, dict(variant.literals))
        self.printer = LoopPrinter(Span(schedule.program.source, 0, 0))
        self.passes, self.again = Passes(self.printer, variant.query), variant.logarithms and bool(schedule.order)
        logarithms = self.again or (schedule.split and variant.query in ("draws", "entropy"))
        self.semiring = MAX if variant.query in ("map", "max_marginals") else LOG if logarithms else SUM
        self.tabulate, self.tables = variant.tabulate and self.query != "hessian", list[Stage]()
        self.length = None if schedule.rows is None else self.lower(ir.count(schedule.axes[schedule.rows]))
        self.wide = not is_few(self.lower(product([slot.count for slot in schedule.at(0) or schedule.carried])))

        scores = [*schedule.scores, *(arguments.evidence(schedule, s) for s in (*schedule.carried, *schedule.at(0)))]
        apart = [score for score in scores if not score.slots and self.length is not None]
        moving = [score for score in scores if schedule.moves(score)]
        tables = keyed(schedule, self.lower) if schedule.order and not schedule.split else None
        tables = tables if tables and (self.tabulate or not tables[0]) else None
        groups = schedule.carried, schedule.at(*range(1, schedule.order)), schedule.at(0)
        carried, middle, labels = (product([self.lower(slot.count) for slot in some]) for some in groups)
        self.frontier = Frontier(carried, middle, labels, schedule.order)
        spreads = tables and middle != ir.ONE and takes_vectors(self.passes, self.frontier, self.semiring)
        inner = inner_links(schedule, self.lower) if spreads else None

        widest = schedule.frontier if tables or schedule.split else schedule.clique
        entries = product([self.lower(slot.count) for slot in widest])
        if self.query == "hessian":  # each entry has a row of the design matrix beside it
            entries = ir.apply("*", entries, ir.const(8))
        self.rows = Rows.of(EXAMPLE if self.length is None else POSITION, self.length, entries)
        own = [self._lowered(score) for score in scores if score not in (*apart, *moving, *(inner or ()))]
        levels = {"emit": (schedule.frontier if inner is None else schedule.at(0), own)}
        if schedule.order and not (tables or schedule.split):
            levels["move"] = schedule.clique, list(map(self._lowered, moving))
        parts = [each.size for name in levels for each in self._level(name, *levels[name]) if each.is_part]
        rows = Rows.of(self.rows.index, self.length, entries + ir.apply("//", sum(parts, ir.ZERO), ir.const(_SPILL)))
        self.rows = replace(rows, block=self.printer.define("block", rows.block))
        self.emit = self._level("emit", *levels["emit"])
        self.transition: Transition | None = None
        if schedule.split:
            self.transition = Structured(self.passes, schedule, self.lower, self.rows, self.semiring)
        elif tables:
            self.transition = self._tabulated(tables[0], [*tables[1], *map(self.lower.score, inner or ())])
        elif schedule.order:
            level = self._level("move", *levels["move"])
            self.transition = Stepwise(self.passes, self.frontier, level, self.semiring)
        self.tile = self.transition.tile if self.transition else Tile(self.printer)
        self.constant = Stage(Derived("constant", "g_constant"), (), tuple(map(self._lowered, apart)))

    def _lowered(self, score: Score) -> Score:
        name = f"lookup{len(self.tables)}"
        varies = self.length is None or (difference(score.stop, score.low) != 1 if score.slots else bool(score.steps))
        if varies and self.tabulate and (found := tabulated(self.schedule, score, self.lower, name)):
            self.tables.append(found[0])
            return found[1]
        score = self.lower.score(score if self.query == "counts" else replace(score, statistics=()))
        return replace(score, value=short_sums_unrolled(score.value))

    def _axes(self, slots: Sequence[Slot]) -> tuple[tuple[Node, Node], ...]:
        return tuple((slot.index, self.lower(slot.count)) for slot in slots)

    def _tabulated(self, keys: Sequence[Key], scores: Sequence[Score]) -> Tabulated:
        unrolled = tuple(replace(score, value=short_sums_unrolled(score.value)) for score in scores)
        stage = Stage(Derived("link", "g_link"), self._axes(self.schedule.clique), unrolled)
        found = Tabulated(self.passes, self.frontier, stage, keys, self.rows, self.semiring)
        neighbours: Across = "track" if self.schedule.plates else "example"
        if self._tables_vary(found) not in ("track", neighbours):
            found.share_among(neighbours)
        return found

    def _tables_vary(self, transition: Transition) -> Across | None:
        """Whether the tables that a transition fills for all its steps differ by track, by example or not at all."""
        read = {index for part in transition.fixed for index in part.indices}
        return "track" if read & {*map(plate_index, self.schedule.plates)} else "example" if EXAMPLE in read else None

    def _level(self, name: str, slots: Sequence[Slot], scores: Sequence[Score]) -> list[Stage]:
        """The stages of a block's table, which is the last. In a large one, a term on fewer variables has its own."""
        small, groups = (
            self.query == "hessian" or is_few(product([count for _, count in self._axes(slots)]), _SMALL),
            dict[frozenset[Slot], list[Score]](),
        )
        for score in scores:
            groups.setdefault(frozenset(slots) if small else score.slots, []).append(score)
        whole, found = groups.pop(frozenset(slots), []), list[Stage]()
        for number, (some, own) in enumerate(groups.items()):
            arrays = Derived(f"{name}{number}", f"g_{name}{number}")
            found += lifted(self._stage(arrays, [slot for slot in slots if slot in some], own))
            whole.append(Score(None, (), found[-1].entry(), stop=self.length or ir.ONE))
        last = self._stage(Derived(name, name), slots, whole)
        last = replace(last, layout="states" if self.wide else "rows") if name == "move" else last
        return [last] if self.query == "hessian" else [*found, *lifted(last)]

    def _stage(self, arrays: Derived, slots: Sequence[Slot], scores: Sequence[Score]) -> Stage:
        axes = self._axes(slots)
        varying = [score for score in scores if score.factor and self.rows.index in score.value.indices]
        varying += [score for score in scores if isinstance(score.value.detail, Derived) and not score.factor]
        rows = sum(1 if axes and stages.as_row(score, axes[-1][0]) else -int(score.value.weighted) for score in varying)
        gathered = [
            s for s in varying if axes and (row := stages.as_row(s, axes[-1][0])) and self.rows.index in row[1].indices
        ]
        many = sum(_MANY if any(step.op == "loop" for step in s.steps) else 1 for s in gathered if s.factor) >= _MANY
        along = bool(axes) and (many or not is_few(axes[-1][1], 7)) and (rows > 0 or self.schedule.split is not None)
        return Stage(arrays, axes, tuple(scores), self.rows, "states" if along else "rows")

    def emitted(self) -> EmittedQuery:
        printer = self.printer
        printer.name(EXAMPLE, "example")
        printer.name(POSITION, "t")
        for number, slot in enumerate(self.schedule.clique):
            printer.name(slot.index, f"s{number}")
        for number in self.schedule.plates:
            printer.name(plate_index(number), f"plate{number}")
        printer.allocate("peaks", self.rows.block)
        self.passes.open(self.tables)
        self._plate_of_examples() if self.length is None else self._examples()
        self.passes.close(self.tables)
        names = printer.arguments
        parameters = ["first", "last", "longest", "stop", "work", "totals_", "finished"]
        parameters += [f"{name}_" if node in printer.arrays else name for node, name in names.items()]
        opening = [f"{name} = pointer({name}_, 0)" for node, name in names.items() if node in printer.arrays]
        opening += [
            "totals = pointer(totals_, 0)",
            "used, sound, status = 0, True, DONE",
            *printer.workspace,
            "if used > len(work):",
            "    return -used",
        ]
        lines = [f"def {self.query}({', '.join(parameters)}):", *(f"    {line}" for line in opening), *printer.lines]
        source = "\n".join(
            [
                _HEADER + f"splat, load, _ = simd.width({self.rows.lanes})\n",
                "",
                "@emitted_kernel",
                *lines,
                "    return status\n",
            ]
        )
        return EmittedQuery(source, tuple(names), frozenset(printer.arrays))

    def _answer(self, belief: Node | None = None) -> None:
        """Turns the beliefs of a block's states into marginals, or pulls them to the weights."""
        if self.query in ("marginals", "filter") and len(self.emit[-1].axes) == len(self.schedule.at(0)) == 1:
            self._write_labels("{1}", belief or self.emit[-1].belief())  # a read of a fresh page would fault twice
        elif self.query in ("marginals", "filter"):
            marginals = [self._marginal(slot) for slot in (*self.schedule.carried, *self.schedule.at(0))]
            stages.pull(self.printer, self.emit[-1], marginals, belief)
        elif self.query == "max_marginals":
            self._write_labels("higher({0}, {1})", self.emit[-1].belief())
        self.passes.pull(self.emit, belief)

    def _write_labels(self, update: str, belief: Node) -> None:
        """For each state of each row, its labels' entries of the result get an `update` by its belief."""
        printer, stage, depth = self.printer, self.emit[-1], len(self.printer.blocks)
        printer.enter([ir.loop(POSITION, stages.BEGIN, stages.END), *(ir.loop(s, ir.ZERO, n) for s, n in stage.axes)])
        for slot in (*self.schedule.carried, *self.schedule.at(0)):
            array = printer.argument(Node("marginals", ir.REAL, (), slot.field.name))
            own = f"{array}[{printer.text(self.lower(self._entry(slot)))}]"
            printer.line(f"{own} = {update.format(own, printer.text(belief))}")
        printer.close(depth)

    def _entry(self, slot: Slot) -> Node:
        """The place of a slot's present label, among those of all its variable's cells."""
        return stages.flattened([(arguments.cell(self.schedule, slot.field), ir.ONE), (slot.index, slot.count)])

    def _marginal(self, slot: Slot) -> Score:
        output = Node("weight", ir.REAL, (self._entry(slot),), Output("marginals", slot.field.name))
        return self.lower.score(arguments.unary(self.schedule, slot, output))

    def _write_states(self) -> None:
        """Prints each variable's digit of `state`, at the present position."""
        printer, frontier = self.printer, self.schedule.frontier
        for number, slot in enumerate(frontier):
            if not slot.lag:
                below = self.lower(product([later.count for later in frontier[number + 1 :]]))
                digit = ir.apply("//", local("state"), below) if below != ir.ONE else local("state")
                digit = ir.apply("%", digit, self.lower(slot.count)) if number else digit
                place = printer.text(self.lower(arguments.cell(self.schedule, slot.field)))
                if self.query == "draws":
                    place += f" + draw * {printer.argument(Node('cells', ir.INT, (), slot.field.name), array=False)}"
                printer.line(
                    f"{printer.argument(Node('states', ir.INT, (), slot.field.name))}[{place}] = {printer.text(digit)}"
                )

    @contextmanager
    def _draws(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.query == "draws":
                self.printer.arguments[Node("streams", ir.INT)] = "streams"
                count = self.printer.argument(Node("draws", ir.INT), array=False)
                stack.enter_context(self.printer.block(f"for draw in range({count})"))
            yield

    def _share(self, example: str) -> str:
        sums = self.passes.pulls or self.query == "hessian"
        return f"{self.printer.argument(Node('shares', ir.REAL))}[{example}]" if sums else "1.0"

    @contextmanager
    def _blocks(self, low: str, stop: str, *, backward: bool = False) -> Iterator[None]:
        printer, block = self.printer, self.printer.text(self.rows.block, 5)
        steps = f"({stop} - 1) // {block} * {block}, -1, -{block}" if backward else f"{low}, {stop}, {block}"
        with printer.block(f"for begin in range({steps})"):
            printer.line(f"end = min(begin + {block}, {stop})")
            printer.line(f"{self.tile.steps} = end - begin")
            if not backward:
                with printer.block("if stopped(stop)"):
                    printer.line("return DONE")
            yield

    def _plate(self, plate: Plate, add: str, share: str) -> None:
        """One block of independent rows, from their scores to the answer."""
        printer, (*_, stage) = self.printer, self.emit
        self.passes.fill(self.emit)
        columns = stages.columns(stage)
        if self.length is None:
            arrays = [local("totals", ir.REAL), *[arguments.argument(Node("shares", ir.REAL))] * self.passes.pulls]
            columns += [ir.load(array, EXAMPLE) for array in arrays]
        plate.forward(lambda total: printer.line(add.format(total)), columns)
        if self.query in ("map", "draws") and stage.axes:
            with self._draws(), printer.block(f"for {printer.text(self.rows.index)} in range(begin, end)"):
                plate.choose() if stage.size != ir.ONE else printer.line("state = 0")
                self._write_states()
        elif self.query == "hessian":
            add_hessian(printer, stage, share)
        elif self.query not in ("log_z", "map", "draws"):
            self._answer(plate.beliefs(share, stage.tangent() if self.passes.tangent else None))

    def _plate_of_examples(self) -> None:
        plate = Plate(self.printer, self.emit[-1], self.semiring)
        with self._blocks("first", "last"):
            self._plate(plate, "totals[begin + r] = {}", self._share("begin + r"))

    @contextmanager
    def _tables_for(self, level: Across | None) -> Iterator[None]:
        """Around a loop's body, if the transition's tables are filled and pulled just that often."""
        transition = self.transition if self.transition and level == self._tables_vary(self.transition) else None
        transition.open() if transition else None
        yield
        transition.close() if transition else None

    def _examples(self) -> None:
        printer, tile, length = self.printer, self.tile, self.length
        assert length is not None
        counts, keep = self._plates(), self.query not in ("log_z", "filter", "entropy")
        scan = self.transition and Scan(
            self.passes, self.frontier, self.emit[-1], self.transition, self.semiring, keep=keep
        )
        with self._tables_for(None), tile.loop("example", "first", "last", self._bind_sizes):
            if self.constant.scores and not self.again:
                with tile.tracks() if tile.across == "example" else nullcontext():
                    self._constants()
            with (
                self._tables_for("example"),
                tile.loop("track", "finished[example]", printer.text(product(counts)), self._bind_plates),
            ):
                with tile.tracks():
                    tile.begin_track(length)
                    self._check_ranges()
                if scan:
                    with self._tables_for("track"):
                        self._scan(scan, length)
                else:
                    plate = Plate(printer, self.emit[-1], self.semiring)
                    with self._blocks("0", printer.text(length)):
                        self._plate(plate, "total = plus(total, {})", self._share("example"))
                with tile.tracks():
                    printer.line("totals[example] += total")
                    printer.line("finished[example] = track + 1")

    def _plates(self) -> list[Node]:
        return [self.lower(ir.count(self.schedule.axes[number])) for number in self.schedule.plates]

    def _bind_plates(self) -> None:
        counts = self._plates()
        for at, number in enumerate(self.schedule.plates):
            digit = ir.apply("//", local("track"), product(counts[at + 1 :])) if counts[at + 1 :] else local("track")
            self.printer.line(f"plate{number} = {self.printer.text(ir.apply('%', digit, counts[at]) if at else digit)}")

    def _bind_sizes(self) -> None:
        every = [*self.emit, *(self.transition.stages if self.transition else ()), self.constant]
        parts = (node for stage in every for score in stage.scores for part in score.parts for node in part.walk())
        own = [
            p for p in parts if p.op == "load" and p.args[1] == EXAMPLE and p.args[0].detail.op in ("sizes", "starts")
        ]
        for number, node in enumerate(dict.fromkeys(own)):
            self.printer.bind(f"n{number}", node)
        assert self.length is not None
        self.printer.bind("length", self.length)

    def _constants(self) -> None:
        """The terms that read no hidden variable."""
        printer, stage = self.printer, self.constant
        printer.allocate("constant", ir.ONE, small=True)
        stages.fill(printer, stage)
        printer.line(
            "totals[example] = " + "0.0 if constant[0] > -np.inf else " * (self.query == "entropy") + "constant[0]"
        )
        with printer.block("if not (sound and constant[0] < np.inf)"):
            printer.line("return UNDEFINED")
        if self.passes.pulls:
            source = stage.tangent() if self.passes.tangent else stage
            stages.pull(printer, source, self.passes.pulled(source), local(self._share("example"), ir.REAL))

    def _check_ranges(self) -> None:
        """No instance that its guards keep may read a variable outside the rows' axis."""
        printer, length = self.printer, self.length
        assert length is not None
        if self.schedule.carried:
            with printer.block(f"if {printer.text(length)} < 1"):
                printer.line("return OUT_OF_RANGE")
        for score in map(self.lower.score, (score for score in self.schedule.scores if score.reach is not None)):
            least, depth = ir.const(score.reach or 0), len(printer.blocks)
            before, after = (
                (score.low, ir.apply("min", score.stop, least)),
                (ir.apply("max", score.low, length), score.stop),
            )
            guards = [step for step in score.steps if not step.indices & {slot.index for slot in score.slots}]
            for ends, margin in ((before, difference(score.low, least)), (after, difference(length, score.stop))):
                if margin is None or margin < 0:
                    printer.enter([ir.loop(POSITION, *ends), *guards] if guards else [ir.apply("<", *ends)])
                    printer.line("return OUT_OF_RANGE")
                    printer.close(depth)

    def _scan(self, scan: Scan, length: Node) -> None:
        printer, query, tile, transition = self.printer, self.query, self.tile, scan.transition
        span, block = "span" if tile.across else printer.text(length), partial(tile.block, length, self.rows.block)
        scan.start()
        with self._blocks("0", span):
            with block():
                self.passes.fill(self.emit, last_has_room=bool(tile.across) and scan.emit is self.emit[-1])
                semirings.exponentiate(printer, self.emit[-1], self.semiring)
                semirings.add_peaks(printer)
                scan.spread()
                transition.fill(keep=scan.keep)
            scan.leave_if_unsafe()
            scan.forward(filtered=query == "filter")
            if query == "filter":
                with block():
                    scan.gather()
                    self._answer()
        scan.finish()
        if query == "entropy":
            scan.last_mean()
            printer.line("total -= moment")
        elif query in ("map", "draws"):
            with tile.tracks(), printer.block(f"if size > {self.semiring.zero}"), self._draws():
                scan.last_state()
                with self._blocks("0", printer.text(length), backward=True):
                    transition.restore()
                    scan.trace(partial(self._write_states_at, "t = begin + r"))
        elif scan.keep:
            with printer.block("if possible"):
                with tile.tracks():
                    scan.last_beliefs(self._share("example"))
                with self._blocks("0", span, backward=True):
                    transition.restore()
                    scan.backward()
                    with block():
                        scan.gather()
                        self.passes.restore(self.emit)
                        self._answer()
                        transition.pull()

    def _write_states_at(self, position: str) -> None:
        self.printer.line(position)
        self._write_states()
