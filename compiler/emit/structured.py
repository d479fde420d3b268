"""The passes over a transition in pieces, which `tensors.py` has laid out as a circuit.

Each pass is written once for an edge, whose share of its target carries beliefs back as a dense table's entry does.

In a sum, a product that is above 0 is rounded up to FAINT, each table is scaled by its peak, and each piece by what its
peaks lack of the highest piece's. In logarithms, a tensor takes a pass for its greatest terms and one for the others.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple

from fgc.base.scalars import FAINT
from fgc.compiler import ir
from fgc.compiler.emit import semirings
from fgc.compiler.emit.arguments import Lowering
from fgc.compiler.emit.loops import local
from fgc.compiler.emit.passes import Passes
from fgc.compiler.emit.semirings import LOG, MAX, SUM, Semiring
from fgc.compiler.emit.stages import COUNT, Rows, Stage
from fgc.compiler.emit.tensors import Edge, Loop, PieceCircuit
from fgc.compiler.emit.tiles import Tile
from fgc.compiler.ir import Node
from fgc.compiler.schedule.pieces import Piece
from fgc.compiler.schedule.plates import Schedule
from fgc.compiler.schedule.polynomials import extreme, shifted

_minus = partial(ir.apply, "-")


class _Arrays(NamedTuple):
    """The names of a tensor's arrays: its values, their tangents' means, its beliefs and their derivatives."""

    value: str
    mean: str
    belief: str
    d_belief: str


class Structured:
    """A `Transition`."""

    keeps_ahead = False

    def __init__(self, passes: Passes, schedule: Schedule, lower: Lowering, rows: Rows, semiring: Semiring) -> None:
        assert schedule.split
        self.passes, self.printer, self.semiring, self.tangent = passes, passes.printer, semiring, passes.tangent
        self.schedule, self.lower, self.rows, self.tile = schedule, lower, rows, Tile(passes.printer)
        self.reaches = {name: lower(node) for name, node in schedule.split.reaches.items()}
        self.circuit = PieceCircuit(schedule, lower, rows)
        self.stages = self.circuit.stages
        self.shared, self.varying = ([s for s in self.stages if bool(s.rows) == varies] for varies in (False, True))
        self.fixed = [part for stage in self.shared for score in stage.scores for part in (*score.steps, score.value)]
        self.fixed += self.reaches.values()
        for number, move in enumerate(self.circuit.pieces[0].moves):
            self.printer.name(move.gap, f"e{number}")

    # Its tables.

    def prepare(self) -> None:
        pass

    def open(self) -> None:
        for name, node in self.reaches.items():
            self.printer.line(f"{name.detail} = {self.printer.text(node)}")
        self.passes.open(self.shared)
        self._exponentiate(self.shared)

    def close(self) -> None:
        self.passes.close(self.shared)

    def fill(self, *, keep: bool) -> None:
        self._fill()
        if self.semiring is SUM:
            semirings.add_peaks(self.printer)
            for stage in self.circuit.slopes:  # one above 0 would raise what has been rounded up
                with self.printer.loop("r", COUNT if stage.rows else ir.ONE) as row:
                    self.printer.line(f"safe &= {semirings.cell(self.printer, stage, ir.ZERO, row)} <= 1.0")

    def restore(self) -> None:
        self._fill()
        self.passes.clear_gradients(self.varying)

    def pull(self) -> None:
        self.passes.close(self.varying)

    def _exponentiate(self, some: Sequence[Stage]) -> None:
        printer = self.printer
        for stage in some:
            if self.semiring is not SUM:
                semirings.find_peaks(printer, stage)
                continue
            semirings.exponentiate(printer, stage, SUM)
            peaks = printer.allocate(f"{stage.arrays.values}_peaks", self.rows.block if stage.rows else ir.ONE)
            with printer.loop("r", COUNT if stage.rows else ir.ONE) as row:
                own, peak = semirings.cell(printer, stage, ir.ZERO, row), f"peaks[{printer.text(row)}]"
                printer.line(
                    f"{own} *= higher(exp({peak}), {FAINT})"
                    if stage in self.circuit.slopes
                    else f"{peaks}[{printer.text(row)}] = {peak}"
                )

    def _fill(self) -> None:
        """Fills and exponentiates the tables that vary.

        In a sum, it leaves each row's scale in `peaks`, and each piece's below that in `scale0, scale1, ...`.
        """
        printer = self.printer
        self.passes.fill(self.varying)
        self._exponentiate(self.varying)
        if self.semiring is not SUM:
            return
        with printer.loop("r", COUNT):
            printer.line("peak = -1e308")
            for number, tables in enumerate(self.circuit.scaled):
                peaks = [f"{stage.arrays.values}_peaks[{'r' if stage.rows else 0}]" for stage in tables]
                printer.line(f"level{number} = {' + '.join(peaks) or '0.0'}")
                printer.line(f"peak = higher(peak, level{number})")
            for number in range(len(self.circuit.scaled)):
                scale = f"higher(decay(level{number} - peak), {FAINT})"
                printer.line(f"{printer.allocate(f'scale{number}', self.rows.block)}[r] = {scale}")
            printer.line(f"peaks[r] = peak if begin + r >= {self.schedule.order} else 0.0")

    # The passes over it.

    @contextmanager
    def _within(self, loops: Sequence[Loop], direction: int = 1) -> Iterator[None]:
        printer, depth = self.printer, len(self.printer.blocks)
        for counter, low, stop, step in loops:
            if step * direction > 0:
                printer.enter([ir.loop(counter, low, stop)])
            else:
                ends = ", ".join(printer.text(shifted(end, -1)) for end in (stop, low))
                printer.open(f"for {printer.text(counter)} in range({ends}, -1)")
        yield
        printer.close(depth)

    def _steps(
        self, message: _Arrays, ahead: _Arrays
    ) -> Iterator[list[tuple[_Arrays, Node, list[tuple[Edge, _Arrays]]]]]:
        """In a branch for the first positions and one for the rest: each tensor, its size, its edges and sources."""
        printer = self.printer
        own = [
            _Arrays(*(f"{stem}{at}" for stem in ("part", "mean", "belief", "d_belief")))
            for at in range(len(self.circuit.tensors))
        ]

        def sourced(target: _Arrays, edges: Sequence[Edge]) -> list[tuple[Edge, _Arrays]]:
            return [
                (e.fused(), message if e.source is None else target if e.source < 0 else own[e.source]) for e in edges
            ]

        printer.line("t = begin + r")
        with printer.block(f"if t < {self.schedule.order}"):
            yield [(ahead, self.circuit.size, sourced(ahead, [self.circuit.opening]))]
        with printer.block("else"):
            tensors = [
                (arrays, size, sourced(arrays, edges))
                for arrays, (size, edges) in zip(own, self.circuit.tensors, strict=True)
            ]
            yield [*tensors, (ahead, self.circuit.size, sourced(ahead, self.circuit.edges))]

    def _set(self, array: str, size: Node, value: str) -> None:
        with self.printer.loop("k", size) as entry:
            at = self.printer.text(entry)
            self.printer.line(f"{self.printer.allocate(array, size)}[{at}] = {value.format(at)}")

    def _factors(self, edge: Edge) -> list[str]:
        scale = [f"scale{edge.scale}[r]"] * (self.semiring is SUM and edge.scale is not None)
        return [*scale, *(f"{stage.arrays.values}[{self.printer.text(at)}]" for stage, at in edge.weights)]

    def _term(self, edge: Edge, source: _Arrays) -> str:
        factors = [*self._factors(edge), f"{source.value}[{self.printer.text(edge.start)}]"]
        return reduce("faint_product({}, {})".format, factors) if self.semiring is SUM else " + ".join(factors)

    def _mean(self, edge: Edge, source: _Arrays) -> str:
        tangents = (f"d_{stage.arrays.values}[{self.printer.text(at)}]" for stage, at in edge.weights)
        return " + ".join([f"{source.mean}[{self.printer.text(edge.start)}]", *tangents])

    def forward(self, before: str, mean: str) -> None:
        for tensors in self._steps(_Arrays(before, mean, "", ""), _Arrays("ahead", "mean_ahead", "", "")):
            for target, size, edges in tensors:
                self._sum(target, size, edges)
                if self.tangent:
                    self._set(target.mean, size, "0.0")
                for edge, source in edges if self.tangent else ():
                    with self._within(edge.loops):
                        end = self.printer.text(edge.end)
                        self._share(edge, source, target)
                        self.printer.line(
                            f"{target.mean}[{end}] += share * ({self._mean(edge, source)}) if share > 0 else 0.0"
                        )

    def _sum(self, target: _Arrays, size: Node, edges: Sequence[tuple[Edge, _Arrays]]) -> None:
        printer, semiring = self.printer, self.semiring
        self._set(target.value, size, "-1e308" if semiring is LOG else semiring.zero)
        for edge, source in edges:
            with self._within(edge.loops):
                own = f"{target.value}[{printer.text(edge.end)}]"
                printer.line(f"{own} = {semiring.fold}({own}, {self._term(edge, source)})")
        if semiring is not LOG:
            return
        self._set(sums := f"{target.value}_sums", size, "0.0")
        ratios = f"{target.value}_ratios"
        for edge, source in edges:
            with self._within([loop._replace(step=1) for loop in edge.loops]):
                end = printer.text(edge.end)
                term = f"decay({self._term(edge, source)} - {target.value}[{end}])"
                if source is not target:
                    printer.line(f"{sums}[{end}] = plus({sums}[{end}], {term})")
                    continue
                printer.line(f"{printer.allocate(ratios, size)}[{end}] = {term}")
            with self._within(edge.loops):  # only this loop of a running sum cannot be vectorised
                end = printer.text(edge.end)
                printer.line(
                    f"{sums}[{end}] = plus({sums}[{end}], {ratios}[{end}] * {sums}[{printer.text(edge.start)}])"
                )
        self._set(target.value, size, f"{target.value}[{{0}}] + log({sums}[{{0}}])")

    def _share(self, edge: Edge, source: _Arrays, target: _Arrays) -> None:
        self.printer.line(f"term, whole = {self._term(edge, source)}, {target.value}[{self.printer.text(edge.end)}]")
        self.printer.line(f"share = {self.semiring.share('term', 'whole')}")

    def backward(self) -> None:
        """Prints the step back.

        With no logarithms or tangent, each belief goes back divided by its entry, which takes only products.
        """
        divided = self.semiring is not LOG and not self.tangent
        message, ahead = (
            _Arrays("kept", "means", "gamma", "d_gamma"),
            _Arrays("ahead", "mean_ahead", "alpha", "d_ahead"),
        )
        for tensors in self._steps(message, ahead._replace(belief="ahead") if divided else ahead):
            for arrays, size in [(message, self.circuit.size), *((arrays, size) for arrays, size, _ in tensors[:-1])]:
                for array in (arrays.belief, *[arrays.d_belief] * self.tangent):
                    self._set(array, size, MAX.zero if self.semiring is MAX else "0.0")
            for target, _, edges in tensors[::-1]:
                for edge, source in edges[::-1]:
                    with self._within(edge.loops, -1 if source is target else 1):
                        self._hand_back(edge, source, target, divided=divided)
        if divided:
            self._set("gamma", self.circuit.size, f"gamma[{{0}}] {self.semiring.times} kept[{{0}}]")

    def _hand_back(self, edge: Edge, source: _Arrays, target: _Arrays, *, divided: bool) -> None:
        printer = self.printer
        start, end = printer.text(edge.start), printer.text(edge.end)
        pulled = [(stage, printer.text(at)) for stage, at in edge.weights if self.passes.wants_beliefs(stage)]
        if divided:
            printer.line(f"flow = {f' {self.semiring.times} '.join([*self._factors(edge), f'{target.belief}[{end}]'])}")
            sums = [(f"{source.belief}[{start}]", "flow")]
            sums += [(f"{stage.arrays.gradient}[{at}]", f"flow * {source.value}[{start}]") for stage, at in pulled]
        else:
            self._share(edge, source, target)
            printer.line(f"xi = share * {target.belief}[{end}]")
            sums = [(f"{source.belief}[{start}]", "xi")]
            sums += [(f"{'d_' * self.tangent}{stage.arrays.gradient}[{at}]", "xi") for stage, at in pulled]
        if self.tangent:
            excess = f"{self._mean(edge, source)} - {target.mean}[{end}]"
            printer.line(f"d_xi = share * {target.d_belief}[{end}] + xi * ({excess}) if xi != 0 else 0.0")
            sums += [
                (f"{source.d_belief}[{start}]", "d_xi"),
                *((f"{stage.arrays.gradient}[{at}]", "d_xi") for stage, at in pulled),
            ]
        for place, amount in sums:
            printer.line(f"{place} = {'higher' if self.semiring is MAX else 'plus'}({place}, {amount})")

    def choose(self) -> None:
        """`ahead` gets the score of each earlier state with the present one, which is -inf in all pieces but one."""
        printer, frontier = self.printer, self.schedule.frontier
        assert self.semiring is not SUM
        for number, slot in enumerate(frontier):
            digit = ir.apply(
                "%",
                ir.apply("//", local("state"), self.circuit.size_of(frontier[number + 1 :])),
                self.circuit.count(slot),
            )
            printer.line(f"{printer.text(slot.index)} = {printer.text(digit)}")
        self._set("ahead", self.circuit.size, "-np.inf")
        with printer.block(f"if t < {self.schedule.order}"):
            printer.line(f"ahead[{printer.text(self.circuit.opening.start)}] = 0.0")
        with printer.block("else"):
            for piece in self.circuit.pieces:
                self._column(piece)
        self.semiring.choose(printer, self.circuit.size, lambda at: f"ahead[{printer.text(at)}]")
        printer.line("state = chosen")

    def _column(self, piece: Piece) -> None:
        printer, depth = self.printer, len(self.printer.blocks)
        pinned = {slot.index: ir.const(label) for slot, label in piece.pinned.items()}
        at, loops, terms = dict(pinned), list[Loop](), list[str]()
        printer.enter(ir.apply("==", slot.index, pinned[slot.index]) for slot in piece.pinned if slot.lag == 0)
        for move in (move for move in piece.moves if move.earlier.index not in pinned):
            later, count = move.later.index, self.circuit.count(move.later)
            low = extreme("max", _minus(later, self.lower(move.high)), ir.ZERO) if move.high else ir.ZERO
            stop = extreme("min", shifted(_minus(later, self.lower(move.low)), 1), count) if move.low else count
            loops.append(Loop(move.earlier.index, low, stop))
            if move.is_band:
                at[move.gap] = _minus(_minus(later, move.earlier.index), self.circuit.band(move)[0])
        with self._within(loops):
            groups = [piece.before, *(scores for _, scores in piece.joint[:-1])]
            groups.append((*(score for _, scores in piece.joint[-1:] for score in scores), *piece.after))
            terms += [
                f"{stage.arrays.values}[{printer.text(place)}]"
                for some in groups
                for stage, place in self.circuit.weights(piece, some, at)
            ]
            for move in piece.slopes:
                assert move.nearest
                excess = _minus(_minus(move.later.index, move.earlier.index), self.lower(move.nearest))
                distance = printer.text(excess if move.side > 0 else ir.apply("neg", excess), 5)
                terms += [
                    f"({stage.arrays.values}[{printer.text(place)}] * {distance} if {distance} > 0 else 0.0)"
                    for stage, place in self.circuit.slope(piece, move)
                ]
            source = printer.text(self.circuit.address(self.circuit.sources, pinned))
            printer.line(f"ahead[{source}] = higher(ahead[{source}], {' + '.join([f'kept[{source}]', *terms])})")
        printer.close(depth)
