"""A transition in pieces (see `schedule/pieces.py`), as a short circuit of tensors from a message to `ahead`.

    tensor[b] = the sum over its edges, and their loops, of source[a] * weights

A total drops an axis. A running sum has an edge from its own entry before. A diagonal reads its source at an offset.
Each pass is written once for an edge, whose share of its target carries beliefs back as a dense table's entry does.

In a sum, a product that is above 0 is rounded up to FAINT, each table is scaled by its peak, and each piece by what its
peaks lack of the highest piece's. In logarithms, a tensor takes a pass for its greatest terms and one for the others.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import NamedTuple

from fgc.base.scalars import FAINT
from fgc.compiler import ir
from fgc.compiler.emit import recurrences, stages
from fgc.compiler.emit.arguments import Lowering, argument
from fgc.compiler.emit.loops import Derived, local
from fgc.compiler.emit.passes import Passes
from fgc.compiler.emit.recurrences import LOG, MAX, SUM, Semiring
from fgc.compiler.emit.stages import COUNT, Rows, Stage, flattened, product
from fgc.compiler.emit.tiles import Tile
from fgc.compiler.ir import Node
from fgc.compiler.ir.unrolling import short_sums_unrolled
from fgc.compiler.schedule.gaps import rate
from fgc.compiler.schedule.pieces import Move, Piece, is_fixed_width
from fgc.compiler.schedule.placing import Score, Slot
from fgc.compiler.schedule.plates import Schedule, shared_sizes
from fgc.compiler.schedule.polynomials import difference, extreme, shifted

_plus, _minus = (partial(ir.apply, op) for op in "+-")


class _Loop(NamedTuple):
    counter: Node
    low: Node
    stop: Node
    step: int = 1


class _Arrays(NamedTuple):
    """Of a tensor: its values, their tangents' means, its beliefs and their derivatives."""

    value: str
    mean: str
    belief: str
    d_belief: str


@dataclass(frozen=True)
class _Edge:
    source: int | None  # the number of a tensor; None for the message
    start: Node  # the address there
    end: Node
    loops: tuple[_Loop, ...]
    weights: tuple[tuple[Stage, Node], ...] = ()  # each table, and the address in it
    scale: int | None = None  # the number of the piece that it completes

    def fused(self) -> _Edge:
        whole = {loop.counter for loop in self.loops if loop.low == ir.ZERO and loop.step == 1}
        places = self.start, self.end, *(place for _, place in self.weights)

        def adjoin(outer: Node, inner: Node, count: Node) -> bool:
            strides = [(rate(place, outer), rate(place, inner)) for place in places]
            even = all(a and b and difference(a, ir.apply("*", b, count)) == 0 for a, b in strides)
            return even and {outer, inner} <= whole

        stops = stages.fused([(loop.counter, loop.stop) for loop in self.loops], adjoin)
        if not (gone := {loop.counter: ir.ZERO for loop in self.loops if loop.counter not in stops}):
            return self
        start, end, *others = (ir.folded(place, gone) for place in places)
        loops = tuple(loop._replace(stop=stops[loop.counter]) for loop in self.loops if loop.counter in stops)
        weights = tuple((stage, place) for (stage, _), place in zip(self.weights, others, strict=True))
        return replace(self, start=start, end=end, loops=loops, weights=weights)


@dataclass
class _Path:
    """A piece, as far as it has been laid out."""

    tensor: int | None
    axes: list[Slot]
    tables: list[Stage] = field(default_factory=list)


class Structured:
    """A `Transition`."""

    keeps_ahead = False

    def __init__(self, passes: Passes, schedule: Schedule, lower: Lowering, rows: Rows, semiring: Semiring) -> None:
        assert schedule.split
        self.passes, self.printer, self.semiring, self.tangent = passes, passes.printer, semiring, passes.tangent
        self.schedule, self.lower, self.rows, self.pieces = schedule, lower, rows, schedule.split.pieces
        self.reaches = {name: lower(node) for name, node in schedule.split.reaches.items()}
        self.sources = [*schedule.carried, *schedule.at(*range(schedule.order, 0, -1))]  # the axes of the message
        self.size, self.tile = self._size(schedule.frontier), Tile(passes.printer)
        self._tables: dict[object, Stage] = {}
        self.tensors: list[tuple[Node, tuple[_Edge, ...]]] = []  # each one's size, and its edges
        self.slopes: list[Stage] = []
        self.scaled: list[list[Stage]] = []  # the tables of each piece, but for its slopes
        self.edges = tuple(self._laid_out(number, piece) for number, piece in enumerate(self.pieces))
        first = {slot.index: ir.ZERO for slot in schedule.at(schedule.order)}
        ends = self._address(self.sources, first), self._address(schedule.frontier, {})
        self.opening = _Edge(None, *ends, self._loops(schedule.frontier, {}))  # for positions with too few before
        self.stages = list(self._tables.values())
        self.shared, self.varying = ([s for s in self.stages if bool(s.rows) == varies] for varies in (False, True))
        self.fixed = [part for stage in self.shared for score in stage.scores for part in (*score.steps, score.value)]
        self.fixed += self.reaches.values()
        for number, move in enumerate(self.pieces[0].moves):
            self.printer.name(move.gap, f"e{number}")

    # The circuit.

    def _count(self, slot: Slot) -> Node:
        return self.lower(slot.count)

    def _size(self, axes: Sequence[Slot]) -> Node:
        return product(list(map(self._count, axes)))

    def _address(self, axes: Sequence[Slot], at: Mapping[Node, Node]) -> Node:
        return flattened([(at.get(slot.index, slot.index), self._count(slot)) for slot in axes])

    def _loops(self, axes: Sequence[Slot], at: Mapping[Node, Node]) -> tuple[_Loop, ...]:
        return tuple(_Loop(slot.index, ir.ZERO, self._count(slot)) for slot in axes if slot.index not in at)

    def _band(self, move: Move) -> tuple[Node, Node, Node]:
        """(its first gap, the count of its diagonals, the most that there can be). `move.gap` counts them from 0."""
        assert move.low and move.high
        last = shifted(move.later.count, -1)
        low, high = extreme("max", move.low, ir.apply("neg", last)), extreme("min", move.high, last)
        width = shifted(_minus(high, low), 1)
        most = (
            extreme("max", width, ir.ZERO)
            if is_fixed_width(move, shared_sizes(self.schedule))
            else _plus(last, move.later.count)
        )
        room = self.lower(most)
        return self.lower(low), self.lower(width), room if room.op == "const" else argument(most)

    def _weights(
        self, piece: Piece, scores: Sequence[Score], at: Mapping[Node, Node], *, slope: bool = False
    ) -> tuple[tuple[Stage, Node], ...]:
        """The scores as tables, one for those that read the same states. Those of fewer states come first."""
        groups: dict[tuple[tuple[tuple[Node, Node], ...], bool], list[Score]] = {}
        for score in map(self.lower.score, scores):
            read, axes = score.indices, list[tuple[Node, Node]]()
            for move in (move for move in piece.moves if move.gap in read):
                low, width, room = self._band(move)
                score = score.having([ir.substitute(part, {move.gap: _plus(low, move.gap)}) for part in score.parts])
                score = replace(score, steps=(ir.apply("<", move.gap, width), *score.steps))
                axes.append((move.gap, room))
            axes += [(slot.index, self._count(slot)) for slot in self._by_field() if slot.index in read]
            shared = stages.is_shared(score, self.schedule.order, self.rows.stop)
            groups.setdefault((tuple(axes), shared), []).append(replace(score, value=short_sums_unrolled(score.value)))
        found = []
        for (indices, shared), some in sorted(groups.items(), key=lambda group: len(group[0][0])):
            arrays = Derived(name := f"move{len(self._tables)}", f"g_{name}")
            stage = Stage(arrays, indices, tuple(some), None if shared else self.rows)
            stage = self._tables.setdefault((indices, shared, slope, *(s.parts for s in some)), stage)
            found.append((stage, ir.substitute(stage.present, at)))
        return tuple(found)

    def _by_field(self) -> list[Slot]:
        """The slots of a step, with those of the variable that has most labels last."""
        return sorted(self.schedule.clique, key=lambda slot: self.schedule.hidden.index(slot.field))

    def _tensor(self, axes: Sequence[Slot], *edges: _Edge) -> int:
        """Pieces that begin alike share their tensors. An edge from the tensor itself has the source -1."""
        if (found := (self._size(axes), edges)) not in self.tensors:
            self.tensors.append(found)
        return self.tensors.index(found)

    def _laid_out(self, number: int, piece: Piece) -> _Edge:
        """Adds the piece's tensors, and returns its edge into `ahead`."""
        pinned = {slot.index: ir.const(label) for slot, label in piece.pinned.items()}
        path, runs = _Path(None, self.sources), [move for move in piece.moves if move.side]
        totals = [move.earlier for move in piece.moves if move.is_total]
        if runs or piece.before or any(slot.index not in pinned for slot in totals):
            self._gather(
                piece, path, [slot for slot in path.axes if slot not in totals], pinned, runs[:1], piece.before
            )
        for move in runs[1:]:
            self._gather(piece, path, path.axes, pinned, [move], ())
        for moves, scores in piece.joint[:-1]:
            later = {move.earlier: move.later for move in moves}
            axes = [later.get(slot, slot) for slot in path.axes]
            path.tensor, path.axes = self._tensor(axes, self._across(piece, path, axes, moves, scores, pinned)), axes
        moves, scores = piece.joint[-1] if piece.joint else ((), ())
        moves += tuple(move for move in piece.moves if move.nearest)
        edge = self._across(piece, path, self.schedule.frontier, moves, (*scores, *piece.after), pinned)
        self.scaled.append(path.tables)
        return replace(edge, scale=number)

    def _gather(
        self,
        piece: Piece,
        path: _Path,
        axes: list[Slot],
        pinned: Mapping[Node, Node],
        runs: Sequence[Move],
        scores: Sequence[Score],
    ) -> None:
        """Goes on to a tensor with those axes, which sums over any others, and along each of the `runs`."""
        weights = self._weights(piece, scores, pinned)
        ends = self._address(path.axes, pinned), self._address(axes, pinned)
        edges = [_Edge(path.tensor, *ends, self._loops(path.axes, pinned), weights)]
        for move in runs:
            state, count = move.earlier.index, self._count(move.earlier)
            along = _Loop(state, ir.ONE, count) if move.side > 0 else _Loop(state, ir.ZERO, shifted(count, -1), -1)
            loops = tuple(along if loop.counter == state else loop for loop in self._loops(axes, pinned))
            start = self._address(axes, {**pinned, state: shifted(state, -move.side)})
            edges.append(_Edge(-1, start, ends[1], loops, self._slope(piece, move)))
        path.tensor, path.axes = self._tensor(axes, *edges), axes
        path.tables += [stage for stage, _ in weights]

    def _slope(self, piece: Piece, move: Move) -> tuple[tuple[Stage, Node], ...]:
        found = self._weights(piece, piece.slopes.get(move, ()), {}, slope=True)
        self.slopes += [stage for stage, _ in found]
        return found

    def _across(
        self,
        piece: Piece,
        path: _Path,
        axes: Sequence[Slot],
        moves: Sequence[Move],
        scores: Sequence[Score],
        pinned: Mapping[Node, Node],
    ) -> _Edge:
        """The edge that takes those variables from their earlier state to their later, in a tensor with those axes."""
        at, outer, inner = dict(pinned), list[_Loop](), {loop.counter: loop for loop in self._loops(axes, pinned)}
        for move in moves:
            later, count = move.later.index, self._count(move.later)
            if move.dense:
                outer += self._loops([move.earlier], pinned)
                continue
            if move.nearest:
                gap = self.lower(move.nearest)
            else:
                low, width, _ = self._band(move)
                gap = _plus(low, move.gap)
                outer.append(_Loop(move.gap, ir.ZERO, width))
            source, low, stop = (
                _minus(later, gap),
                extreme("max", gap, ir.ZERO),
                extreme("min", _plus(count, gap), count),
            )
            if move.side and not move.is_outward:  # past its end, a running sum is a total
                last = shifted(count, -1)
                source = ir.apply("min", source, last) if move.side > 0 else ir.apply("max", source, ir.ZERO)
                low, stop = (low, count) if move.side > 0 else (ir.ZERO, stop)
            at[move.earlier.index], inner[later] = source, _Loop(later, low, stop)
        weights = self._weights(piece, scores, at)
        path.tables += [stage for stage, _ in weights]
        ends = self._address(path.axes, at), self._address(axes, pinned)
        return _Edge(path.tensor, *ends, (*outer, *inner.values()), weights)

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
            recurrences.add_peaks(self.printer)
            for stage in self.slopes:  # one above 0 would raise what has been rounded up
                with self.printer.loop("r", COUNT if stage.rows else ir.ONE) as row:
                    self.printer.line(f"safe &= {recurrences.cell(self.printer, stage, ir.ZERO, row)} <= 1.0")

    def restore(self) -> None:
        self._fill()
        self.passes.clear_gradients(self.varying)

    def pull(self) -> None:
        self.passes.close(self.varying)

    def _exponentiate(self, some: Sequence[Stage]) -> None:
        printer = self.printer
        for stage in some:
            if self.semiring is not SUM:
                recurrences.find_peaks(printer, stage)
                continue
            recurrences.exponentiate(printer, stage, SUM)
            peaks = printer.allocate(f"{stage.arrays.values}_peaks", self.rows.block if stage.rows else ir.ONE)
            with printer.loop("r", COUNT if stage.rows else ir.ONE) as row:
                own, peak = recurrences.cell(printer, stage, ir.ZERO, row), f"peaks[{printer.text(row)}]"
                printer.line(
                    f"{own} *= higher(exp({peak}), {FAINT})"
                    if stage in self.slopes
                    else f"{peaks}[{printer.text(row)}] = {peak}"
                )

    def _fill(self) -> None:
        """In a sum, it leaves each row's scale in `peaks`, and each piece's below that in `scale0, scale1, ...`."""
        printer = self.printer
        self.passes.fill(self.varying)
        self._exponentiate(self.varying)
        if self.semiring is not SUM:
            return
        with printer.loop("r", COUNT):
            printer.line("peak = -1e308")
            for number, tables in enumerate(self.scaled):
                peaks = [f"{stage.arrays.values}_peaks[{'r' if stage.rows else 0}]" for stage in tables]
                printer.line(f"level{number} = {' + '.join(peaks) or '0.0'}")
                printer.line(f"peak = higher(peak, level{number})")
            for number in range(len(self.scaled)):
                scale = f"higher(decay(level{number} - peak), {FAINT})"
                printer.line(f"{printer.allocate(f'scale{number}', self.rows.block)}[r] = {scale}")
            printer.line(f"peaks[r] = peak if begin + r >= {self.schedule.order} else 0.0")

    # The passes over it.

    @contextmanager
    def _within(self, loops: Sequence[_Loop], direction: int = 1) -> Iterator[None]:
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
    ) -> Iterator[list[tuple[_Arrays, Node, list[tuple[_Edge, _Arrays]]]]]:
        """In a branch for the first positions and one for the rest: each tensor, its size, its edges and sources."""
        printer = self.printer
        own = [
            _Arrays(*(f"{stem}{at}" for stem in ("part", "mean", "belief", "d_belief")))
            for at in range(len(self.tensors))
        ]

        def sourced(target: _Arrays, edges: Sequence[_Edge]) -> list[tuple[_Edge, _Arrays]]:
            return [
                (e.fused(), message if e.source is None else target if e.source < 0 else own[e.source]) for e in edges
            ]

        printer.line("t = begin + r")
        with printer.block(f"if t < {self.schedule.order}"):
            yield [(ahead, self.size, sourced(ahead, [self.opening]))]
        with printer.block("else"):
            tensors = [
                (arrays, size, sourced(arrays, edges)) for arrays, (size, edges) in zip(own, self.tensors, strict=True)
            ]
            yield [*tensors, (ahead, self.size, sourced(ahead, self.edges))]

    def _set(self, array: str, size: Node, value: str) -> None:
        with self.printer.loop("k", size) as entry:
            at = self.printer.text(entry)
            self.printer.line(f"{self.printer.allocate(array, size)}[{at}] = {value.format(at)}")

    def _factors(self, edge: _Edge) -> list[str]:
        scale = [f"scale{edge.scale}[r]"] * (self.semiring is SUM and edge.scale is not None)
        return [*scale, *(f"{stage.arrays.values}[{self.printer.text(at)}]" for stage, at in edge.weights)]

    def _term(self, edge: _Edge, source: _Arrays) -> str:
        factors = [*self._factors(edge), f"{source.value}[{self.printer.text(edge.start)}]"]
        return reduce("faint_product({}, {})".format, factors) if self.semiring is SUM else " + ".join(factors)

    def _mean(self, edge: _Edge, source: _Arrays) -> str:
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

    def _sum(self, target: _Arrays, size: Node, edges: Sequence[tuple[_Edge, _Arrays]]) -> None:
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

    def _share(self, edge: _Edge, source: _Arrays, target: _Arrays) -> None:
        self.printer.line(f"term, whole = {self._term(edge, source)}, {target.value}[{self.printer.text(edge.end)}]")
        self.printer.line(f"share = {self.semiring.share('term', 'whole')}")

    def backward(self) -> None:
        """With no logarithms or tangent, each belief goes back divided by its entry, which takes only products."""
        divided = self.semiring is not LOG and not self.tangent
        message, ahead = (
            _Arrays("kept", "means", "gamma", "d_gamma"),
            _Arrays("ahead", "mean_ahead", "alpha", "d_ahead"),
        )
        for tensors in self._steps(message, ahead._replace(belief="ahead") if divided else ahead):
            for arrays, size in [(message, self.size), *((arrays, size) for arrays, size, _ in tensors[:-1])]:
                for array in (arrays.belief, *[arrays.d_belief] * self.tangent):
                    self._set(array, size, MAX.zero if self.semiring is MAX else "0.0")
            for target, _, edges in tensors[::-1]:
                for edge, source in edges[::-1]:
                    with self._within(edge.loops, -1 if source is target else 1):
                        self._hand_back(edge, source, target, divided=divided)
        if divided:
            self._set("gamma", self.size, f"gamma[{{0}}] {self.semiring.times} kept[{{0}}]")

    def _hand_back(self, edge: _Edge, source: _Arrays, target: _Arrays, *, divided: bool) -> None:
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
            digit = ir.apply("%", ir.apply("//", local("state"), self._size(frontier[number + 1 :])), self._count(slot))
            printer.line(f"{printer.text(slot.index)} = {printer.text(digit)}")
        self._set("ahead", self.size, "-np.inf")
        with printer.block(f"if t < {self.schedule.order}"):
            printer.line(f"ahead[{printer.text(self.opening.start)}] = 0.0")
        with printer.block("else"):
            for piece in self.pieces:
                self._column(piece)
        self.semiring.choose(printer, self.size, lambda at: f"ahead[{printer.text(at)}]")
        printer.line("state = chosen")

    def _column(self, piece: Piece) -> None:
        printer, depth = self.printer, len(self.printer.blocks)
        pinned = {slot.index: ir.const(label) for slot, label in piece.pinned.items()}
        at, loops, terms = dict(pinned), list[_Loop](), list[str]()
        printer.enter(ir.apply("==", slot.index, pinned[slot.index]) for slot in piece.pinned if slot.lag == 0)
        for move in (move for move in piece.moves if move.earlier.index not in pinned):
            later, count = move.later.index, self._count(move.later)
            low = extreme("max", _minus(later, self.lower(move.high)), ir.ZERO) if move.high else ir.ZERO
            stop = extreme("min", shifted(_minus(later, self.lower(move.low)), 1), count) if move.low else count
            loops.append(_Loop(move.earlier.index, low, stop))
            if move.is_band:
                at[move.gap] = _minus(_minus(later, move.earlier.index), self._band(move)[0])
        with self._within(loops):
            groups = [piece.before, *(scores for _, scores in piece.joint[:-1])]
            groups.append((*(score for _, scores in piece.joint[-1:] for score in scores), *piece.after))
            terms += [
                f"{stage.arrays.values}[{printer.text(place)}]"
                for some in groups
                for stage, place in self._weights(piece, some, at)
            ]
            for move in piece.slopes:
                assert move.nearest
                excess = _minus(_minus(move.later.index, move.earlier.index), self.lower(move.nearest))
                distance = printer.text(excess if move.side > 0 else ir.apply("neg", excess), 5)
                terms += [
                    f"({stage.arrays.values}[{printer.text(place)}] * {distance} if {distance} > 0 else 0.0)"
                    for stage, place in self._slope(piece, move)
                ]
            source = printer.text(self._address(self.sources, pinned))
            printer.line(f"ahead[{source}] = higher(ahead[{source}], {' + '.join([f'kept[{source}]', *terms])})")
        printer.close(depth)
