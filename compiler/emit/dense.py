"""A transition as a table over a step's clique.

Tables that depend only on the weights, and perhaps on a few labels or keys at a position, are filled once. Before them
comes one for each position that has too few before it, with the scores that it has. Any other is filled at each step.

With many labels a step is a product of matrices: the messages of a tile's lanes times the table, and on the way back
times its transpose. The beliefs of a block's steps are one more product, `alpha' ratios`, which the table multiplies
at the end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fgc.base.transitions import ROWS
from fgc.compiler import ir
from fgc.compiler.emit import semirings
from fgc.compiler.emit.loops import local
from fgc.compiler.emit.passes import Passes
from fgc.compiler.emit.recurrences import LONGEST, Frontier
from fgc.compiler.emit.semirings import LOG, MAX, SUM, Semiring, is_few
from fgc.compiler.emit.stages import BEGIN, COUNT, Rows, Stage, flattened, product
from fgc.compiler.emit.tabulation import Key
from fgc.compiler.emit.tiles import Across, Tile, padded
from fgc.compiler.ir import Node

_KEPT = 8  # labels, above which `ahead` is kept for the way back
_TILED = 2**18  # entries of a track's messages, up to which several tracks' are kept at once
_ROW, _NUMBER = local("r"), ir.index("table")


def takes_vectors(passes: Passes, frontier: Frontier, semiring: Semiring) -> bool:
    """Whether a step is a product of matrices, rather than printed entry by entry."""
    return not is_few(frontier.labels) and semiring is not LOG and not passes.tangent


class _Dense:
    """What both kinds of `Transition` here have in common. The table is the last of the `stages`."""

    def __init__(self, passes: Passes, frontier: Frontier, stages: list[Stage], semiring: Semiring) -> None:
        self.passes, self.printer, self.frontier, self.semiring = passes, passes.printer, frontier, semiring
        self.stages, self.move, self.tangent, self.tile = stages, stages[-1], passes.tangent, Tile(passes.printer)
        self.vectors = takes_vectors(passes, frontier, semiring)
        self.keeps_ahead = self.vectors and not is_few(frontier.labels, _KEPT)
        self.fixed: list[Node] = []
        self.pitch = frontier.labels  # from one row of a table to the next

    def _select(self, *names: str) -> None:
        """Points those arrays at the table of row r."""

    def _place(self, entry: Node) -> Node:
        """The place in the array of an entry of the step's table."""
        return entry

    def _pair(self, group: Node, i: Node, j: Node) -> Node:
        return self._place(self.frontier.target(group, i) * self.pitch + j)

    def _square(self, array: str, group: Node) -> str:
        """One group's part of a table, as a matrix."""
        place = self._place(group * self.frontier.labels * self.pitch if group != ir.ZERO else group)
        return f"pointer({array}, {self.printer.text(place)}), {self.printer.text(self.pitch)}"

    def _term(self, before: str, group: Node, i: Node, j: Node) -> str:
        source, pair = map(self.printer.text, (self.frontier.source(group, i), self._pair(group, i, j)))
        return f"{before}[{source}] {self.semiring.times} move[{pair}]"

    def _slope(self, mean: str, group: Node, i: Node, j: Node) -> str:
        source, pair = map(self.printer.text, (self.frontier.source(group, i), self._pair(group, i, j)))
        return f"{mean}[{source}] + d_move[{pair}]"

    def _multiply(self, out: str, message: str, step: Node, table: str) -> None:
        labels, lanes = self.printer.text(self.frontier.labels), "lanes" if self.tile.across else "1"
        arguments = [out, message, self.printer.text(step), table, lanes, labels, labels]
        self.printer.line(f"{'sum_product' if self.semiring is SUM else 'max_sum'}({', '.join(arguments)})")

    def forward(self, before: str, mean: str) -> None:
        self._select("move", *["d_move"] * self.tangent)
        printer, frontier, matrix = self.printer, self.frontier, self.tile.matrix
        with printer.loop("group", frontier.groups) as group:
            if self.vectors:
                ends = matrix("ahead", frontier.target(group, ir.ZERO)), matrix(before, frontier.source(group))
                self._multiply(*ends, frontier.middle, self._square("move", group))
                return
            with printer.loop("j", frontier.labels) as j:
                target = printer.text(frontier.target(group, j))
                self.semiring.reduce(printer, "reached", frontier.labels, lambda i: self._term(before, group, i, j))
                printer.line(f"ahead[{target}] = reached")
                if self.tangent:
                    printer.line("moment = 0.0")
                    with printer.loop("i", frontier.labels) as i:
                        printer.line(f"part = {self.semiring.share(self._term(before, group, i, j), 'reached')}")
                        printer.line(f"moment += part * ({self._slope(mean, group, i, j)}) if part > 0 else 0.0")
                    printer.line(f"mean_ahead[{target}] = moment")

    def _step_back(self, beliefs: str, store: str) -> None:
        """An entry at a time. It prints `beliefs[entry] store` that entry's, if they are wanted."""
        printer, frontier, semiring = self.printer, self.frontier, self.semiring
        with printer.loop("group", frontier.groups) as group, printer.loop("i", frontier.labels) as i:
            printer.line(f"belief = {'d_belief = ' * self.tangent}{MAX.zero if semiring is MAX else 0.0}")
            with printer.loop("j", frontier.labels) as j:
                target, term = printer.text(frontier.target(group, j)), self._term("kept", group, i, j)
                if semiring is not LOG and not self.tangent:
                    printer.line(f"xi = {term} {semiring.times} ahead[{target}]")
                else:
                    printer.line(f"part = {semiring.share(term, f'ahead[{target}]')}")
                    printer.line(f"xi = part * alpha[{target}]")
                printer.line(f"belief = {'higher' if semiring is MAX else 'plus'}(belief, xi)")
                results = [("", "xi")] * self.passes.wants_beliefs(self.move)
                if self.tangent:
                    gap = f"{self._slope('means', group, i, j)} - mean_ahead[{target}]"
                    printer.line(f"d_xi = part * d_ahead[{target}] + xi * ({gap}) if xi != 0 else 0.0")
                    printer.line("d_belief += d_xi")
                    results = [("d_", "xi"), ("", "d_xi")]
                for prefix, value in results:
                    printer.line(f"{prefix}{beliefs}[{printer.text(self._pair(group, i, j))}] {store} {value}")
            for prefix in ("", "d_")[: 1 + self.tangent]:
                printer.line(f"{prefix}gamma[{printer.text(frontier.source(group, i))}] = {prefix}belief")

    def _beliefs_before(self) -> None:
        """Prints the earlier step's beliefs, from `alpha`.

        A step back has left there each group's table times its ratios.
        """
        printer, frontier = self.printer, self.frontier
        with printer.loop("i", frontier.labels) as i, printer.loop("group", frontier.groups) as group:
            source, own = map(printer.text, (frontier.source(group, i), frontier.target(group, i)))
            printer.line(f"gamma[{source}] = kept[{source}] {self.semiring.times} alpha[{own}]")

    def choose(self) -> None:
        printer, frontier, state = self.printer, self.frontier, local("state")
        self._select("move")
        group = ir.apply("//", state, frontier.labels) if frontier.groups != ir.ONE else ir.ZERO
        j = ir.apply("%", state, frontier.labels) if frontier.groups != ir.ONE else state
        self.semiring.choose(printer, frontier.labels, lambda i: self._term("kept", group, i, j))
        printer.line(f"state = {printer.text(frontier.source(group, local('chosen')))}")


class Tabulated(_Dense):
    """A table for each value of the `keys`, whose scores are those of the `stage`.

    `moves` holds them, `backs` their transposes, and `pairs` gathers their beliefs.
    """

    def __init__(
        self, passes: Passes, frontier: Frontier, stage: Stage, keys: Sequence[Key], rows: Rows, semiring: Semiring
    ) -> None:
        scores = (replace(s, steps=(ir.apply(">=", _NUMBER, s.low), *s.steps)) for s in stage.scores)
        super().__init__(passes, frontier, [replace(stage, scores=tuple(scores))], semiring)
        self.keys, self.rows, self.counted = keys, rows, passes.pulls and passes.wants_beliefs(stage)
        self.fixed = [part for score in stage.scores for part in (*score.steps, score.value)]
        self.pitch = self.printer.define("pitch", padded(frontier.labels)) if self.vectors else frontier.labels
        self.room = self.printer.define("table_room", frontier.size * self.pitch)
        self.tables = product([key.choices for key in keys]) + frontier.order

    def share_among(self, across: Across) -> None:
        """Makes tiles of neighbours that are known to have the same tables, if that pays."""
        if self.keeps_ahead and not self.keys:
            fits = ir.apply("//", ir.const(_TILED), ir.apply("max", LONGEST * self.frontier.size, ir.ONE))
            self.tile = Tile(self.printer, across, ir.apply("min", fits, ir.ONE) * (ROWS - 1) + 1)

    @contextmanager
    def _each_table(self) -> Iterator[Node]:
        """Yields its number."""
        printer, depth, rest = (
            self.printer,
            len(self.printer.blocks),
            ir.apply("max", _NUMBER - self.frontier.order, ir.ZERO),
        )
        printer.enter([ir.loop(_NUMBER, ir.ZERO, self.tables)])
        for key in reversed(self.keys):
            choices = ir.apply("max", key.choices, ir.ONE)
            printer.line(f"{printer.text(key.counter)} = {printer.text(ir.apply('%', rest, choices))}")
            rest = ir.apply("//", rest, choices)
        yield _NUMBER
        printer.close(depth)

    def _number(self) -> Node:
        """The number of the table of row r."""
        position, order = BEGIN + _ROW, ir.const(self.frontier.order)
        if not self.keys:
            return ir.apply("min", position, order)
        self.printer.line(f"{self.printer.text(self.rows.index)} = begin + r")
        keyed = flattened([(key.value, key.choices) for key in self.keys]) + order
        return ir.choose(ir.apply(">=", position, order), keyed, position)

    def _select(self, *names: str) -> None:
        if names:
            self.printer.line(f"table = {self.printer.text(self._number() * self.room)}")
        for name in names:
            self.printer.line(f"{name} = pointer({name}s, table)")

    def _copy(self, source: str, target: str, number: Node, *, transposed: bool = False) -> None:
        """Prints a copy from the stage to one of the tables.

        A row's padding is cleared, as a subnormal number would be slow.
        """
        printer, labels = self.printer, self.frontier.labels
        printer.allocate(target, self.tables * self.room)
        with printer.loop("group", self.frontier.groups) as group, printer.loop("i", labels) as i:
            row = self.frontier.target(group, i)
            if self.vectors:
                with printer.block(f"for j in range({printer.text(labels)}, {printer.text(self.pitch)})"):
                    printer.line(f"{target}[{printer.text(number * self.room + row * self.pitch)} + j] = 0.0")
            with printer.loop("j", labels) as j:
                entry = self.frontier.target(group, j) * labels + i if transposed else row * labels + j
                place = number * self.room + row * self.pitch + j
                printer.line(f"{target}[{printer.text(place)}] = {source}[{printer.text(entry)}]")

    def open(self) -> None:
        """A table with a score that has no value gets the shift NaN, and so is a fault only where it is used."""
        printer, stage, values = self.printer, self.move, self.move.arrays.values
        for array in ("pairs", "d_pairs")[: self.counted + (self.counted and self.tangent)]:
            with printer.block(f"for k in range({printer.text(self.tables * self.room)})"):
                printer.line(f"{printer.allocate(array, self.tables * self.room)}[k] = 0.0")
        printer.allocate("shifts", self.tables)
        with self._each_table() as number:
            printer.line("was_sound, sound = sound, True")
            self.passes.open([stage])
            semirings.exponentiate(printer, stage, self.semiring, refuse=False)
            printer.line(f"shifts[{printer.text(number)}], sound = peaks[0] if sound else np.nan, was_sound")
            self._copy(values, "moves", number)
            if self.vectors and self.passes.goes_back:
                self._copy(values, "backs", number, transposed=True)
            if self.tangent:
                self._copy(f"d_{values}", "d_moves", number)

    def close(self) -> None:
        if not self.counted:
            return
        printer, labels = self.printer, self.frontier.labels
        with self._each_table() as number:
            for prefix, stage in zip(("", "d_"), self.passes.twins(self.stages), strict=False):
                with printer.loop("i", self.frontier.size) as row, printer.loop("j", labels) as j:
                    place = printer.text(number * self.room + row * self.pitch + j)
                    belief = f"{prefix}pairs[{place}]" + f" * moves[{place}]" * self.vectors
                    printer.line(f"{stage.arrays.gradient}[{printer.text(row * labels + j)}] = {belief}")
            self.passes.close(self.stages)

    @contextmanager
    def _runs(self) -> Iterator[tuple[Node, Node]]:
        """A loop over a block, which yields (a table's number, the count of rows from r that have it)."""
        first, count = ir.apply("max", self.frontier.order - BEGIN, ir.ZERO), COUNT - _ROW
        stop = COUNT if self.keys else ir.apply("min", first + 1, COUNT)
        with self.printer.block(f"for r in range({self.printer.text(stop)})"):
            yield self._number(), ir.ONE if self.keys else ir.choose(ir.apply("<", _ROW, first), ir.ONE, count)

    def fill(self, *, keep: bool) -> None:
        printer = self.printer
        with self._runs() as (number, count):
            printer.line(f"total += shifts[{printer.text(number)}] * {printer.text(count, 5)}")
        with printer.block("if total != total"):
            printer.line("return UNDEFINED")

    def prepare(self) -> None:
        if self.vectors and self.counted:
            self.tile.allocate("ratios", self.rows.block * self.frontier.size)

    def restore(self) -> None:
        pass

    def backward(self) -> None:
        printer, frontier = self.printer, self.frontier
        if not self.vectors:
            self._select(*["pair"] * self.counted, *["d_pair"] * self.tangent)
            self._step_back("pair", "+=")
            return
        self._select("back")
        with printer.loop("group", frontier.groups) as group:
            out, ratios = (self.tile.matrix(name, frontier.target(group, ir.ZERO)) for name in ("alpha", "ahead"))
            self._multiply(out, ratios, ir.ONE, self._square("back", group))
        with self.tile.step():
            self._beliefs_before()
            if self.counted:
                with printer.loop("k", frontier.size) as state:
                    printer.line(f"ratios[{printer.text(_ROW * frontier.size + state)}] = ahead[k]")

    def pull(self) -> None:
        if not (self.vectors and self.counted):
            return
        printer, frontier, text = self.printer, self.frontier, self.printer.text
        kept, labels = frontier.size * (1 + self.keeps_ahead), text(frontier.labels)
        with self._runs() as (number, count), printer.loop("group", frontier.groups) as group:
            printer.line(f"pair = pointer(pairs, {text(number * self.room)})")
            alphas = f"pointer(history, {text((BEGIN + _ROW) * kept + frontier.source(group))})"
            ratios = f"pointer(ratios, {text(_ROW * frontier.size + frontier.target(group, ir.ZERO))})"
            matrices = self._square("pair", group), alphas, text(frontier.middle), text(kept), ratios
            sources = f"{labels} if begin + r >= {frontier.order} else 1"  # before the first position, only state 0
            printer.line(f"add_product({', '.join([*matrices, text(frontier.size), sources, text(count), labels])})")


class Stepwise(_Dense):
    """A table for each step, which is kept for the way back, where its beliefs replace it."""

    def _place(self, entry: Node) -> Node:
        return self.move.at(entry, _ROW)

    def open(self) -> None:
        pass

    close = prepare = open

    def fill(self, *, keep: bool) -> None:
        self._locate(keep=keep)
        self.passes.fill(self.stages, last_has_room=True)
        semirings.exponentiate(self.printer, self.move, self.semiring)
        semirings.add_peaks(self.printer)

    def restore(self) -> None:
        self._locate(keep=True)

    def _locate(self, *, keep: bool) -> None:
        printer, move = self.printer, self.move
        assert move.rows
        room = (LONGEST + move.rows.block) * move.size if keep else move.room
        for name in (stage.arrays.values for stage in self.passes.twins([move])):
            offset = f"begin * {printer.text(move.size, 5)}" if keep else 0
            printer.line(f"{name} = pointer({printer.allocate(f'{name}s', room)}, {offset})")

    def backward(self) -> None:
        printer, frontier, text = self.printer, self.frontier, self.printer.text
        if not (self.vectors and self.semiring is SUM):
            self._step_back("move", "=")
            return
        with printer.loop("group", frontier.groups) as group:
            own, source = text(frontier.target(group, ir.ZERO)), text(frontier.source(group))
            table = text(self._pair(group, ir.ZERO, ir.ZERO))
            arguments = f"pointer(alpha, {own}), pointer(kept, {source}), {text(frontier.middle)}"
            printer.line(f"smooth({arguments}, pointer(move, {table}), pointer(ahead, {own}), {text(frontier.labels)})")
        self._beliefs_before()

    def pull(self) -> None:
        self.passes.restore(self.stages)
        self.passes.pull(self.stages)
