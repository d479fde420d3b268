"""A transition in pieces (see `schedule/pieces.py`), laid out as a short circuit of tensors from a message to `ahead`.

    tensor[b] = the sum over its edges, and their loops, of source[a] * weights

A total drops an axis. A running sum has an edge from its own entry before. A diagonal reads its source at an offset.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from fgc.compiler import ir
from fgc.compiler.emit import stages
from fgc.compiler.emit.arguments import Lowering, argument
from fgc.compiler.emit.loops import Derived
from fgc.compiler.emit.stages import Rows, Stage, flattened, product
from fgc.compiler.ir import Node
from fgc.compiler.ir.unrolling import short_sums_unrolled
from fgc.compiler.schedule.gaps import rate
from fgc.compiler.schedule.pieces import Move, Piece, is_fixed_width
from fgc.compiler.schedule.placing import Score, Slot
from fgc.compiler.schedule.plates import Schedule, shared_sizes
from fgc.compiler.schedule.polynomials import difference, extreme, shifted

_plus, _minus = (partial(ir.apply, op) for op in "+-")


class Loop(NamedTuple):
    counter: Node
    low: Node
    stop: Node
    step: int = 1


@dataclass(frozen=True)
class Edge:
    source: int | None  # the number of a tensor; None for the message
    start: Node  # the address there
    end: Node
    loops: tuple[Loop, ...]
    weights: tuple[tuple[Stage, Node], ...] = ()  # each table, and the address in it
    scale: int | None = None  # the number of the piece that it completes

    def fused(self) -> Edge:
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


class PieceCircuit:
    """`tensors` lie between the message and `ahead`, into which each piece has one of the `edges`."""

    def __init__(self, schedule: Schedule, lower: Lowering, rows: Rows) -> None:
        assert schedule.split
        self.schedule, self.lower, self.rows, self.pieces = schedule, lower, rows, schedule.split.pieces
        self.sources = [*schedule.carried, *schedule.at(*range(schedule.order, 0, -1))]  # the axes of the message
        self.size = self.size_of(schedule.frontier)
        self._tables: dict[object, Stage] = {}
        self.tensors: list[tuple[Node, tuple[Edge, ...]]] = []  # each one's size, and its edges
        self.slopes: list[Stage] = []
        self.scaled: list[list[Stage]] = []  # the tables of each piece, but for its slopes
        self.edges = tuple(self._laid_out(number, piece) for number, piece in enumerate(self.pieces))
        first = {slot.index: ir.ZERO for slot in schedule.at(schedule.order)}
        ends = self.address(self.sources, first), self.address(schedule.frontier, {})
        self.opening = Edge(None, *ends, self._loops(schedule.frontier, {}))  # for positions with too few before
        self.stages = list(self._tables.values())

    def count(self, slot: Slot) -> Node:
        return self.lower(slot.count)

    def size_of(self, axes: Sequence[Slot]) -> Node:
        return product(list(map(self.count, axes)))

    def address(self, axes: Sequence[Slot], at: Mapping[Node, Node]) -> Node:
        return flattened([(at.get(slot.index, slot.index), self.count(slot)) for slot in axes])

    def _loops(self, axes: Sequence[Slot], at: Mapping[Node, Node]) -> tuple[Loop, ...]:
        return tuple(Loop(slot.index, ir.ZERO, self.count(slot)) for slot in axes if slot.index not in at)

    def band(self, move: Move) -> tuple[Node, Node, Node]:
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

    def weights(
        self, piece: Piece, scores: Sequence[Score], at: Mapping[Node, Node], *, slope: bool = False
    ) -> tuple[tuple[Stage, Node], ...]:
        """The scores as tables, one for those that read the same states. Those of fewer states come first."""
        groups: dict[tuple[tuple[tuple[Node, Node], ...], bool], list[Score]] = {}
        for score in map(self.lower.score, scores):
            read, axes = score.indices, list[tuple[Node, Node]]()
            for move in (move for move in piece.moves if move.gap in read):
                low, width, room = self.band(move)
                score = score.having([ir.substitute(part, {move.gap: _plus(low, move.gap)}) for part in score.parts])
                score = replace(score, steps=(ir.apply("<", move.gap, width), *score.steps))
                axes.append((move.gap, room))
            axes += [(slot.index, self.count(slot)) for slot in self._by_field() if slot.index in read]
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

    def _tensor(self, axes: Sequence[Slot], *edges: Edge) -> int:
        """Pieces that begin alike share their tensors. An edge from the tensor itself has the source -1."""
        if (found := (self.size_of(axes), edges)) not in self.tensors:
            self.tensors.append(found)
        return self.tensors.index(found)

    def _laid_out(self, number: int, piece: Piece) -> Edge:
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
        weights = self.weights(piece, scores, pinned)
        ends = self.address(path.axes, pinned), self.address(axes, pinned)
        edges = [Edge(path.tensor, *ends, self._loops(path.axes, pinned), weights)]
        for move in runs:
            state, count = move.earlier.index, self.count(move.earlier)
            along = Loop(state, ir.ONE, count) if move.side > 0 else Loop(state, ir.ZERO, shifted(count, -1), -1)
            loops = tuple(along if loop.counter == state else loop for loop in self._loops(axes, pinned))
            start = self.address(axes, {**pinned, state: shifted(state, -move.side)})
            edges.append(Edge(-1, start, ends[1], loops, self.slope(piece, move)))
        path.tensor, path.axes = self._tensor(axes, *edges), axes
        path.tables += [stage for stage, _ in weights]

    def slope(self, piece: Piece, move: Move) -> tuple[tuple[Stage, Node], ...]:
        found = self.weights(piece, piece.slopes.get(move, ()), {}, slope=True)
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
    ) -> Edge:
        """The edge that takes those variables from their earlier state to their later, in a tensor with those axes."""
        at, outer, inner = dict(pinned), list[Loop](), {loop.counter: loop for loop in self._loops(axes, pinned)}
        for move in moves:
            later, count = move.later.index, self.count(move.later)
            if move.dense:
                outer += self._loops([move.earlier], pinned)
                continue
            if move.nearest:
                gap = self.lower(move.nearest)
            else:
                low, width, _ = self.band(move)
                gap = _plus(low, move.gap)
                outer.append(Loop(move.gap, ir.ZERO, width))
            source, low, stop = (
                _minus(later, gap),
                extreme("max", gap, ir.ZERO),
                extreme("min", _plus(count, gap), count),
            )
            if move.side and not move.is_outward:  # past its end, a running sum is a total
                last = shifted(count, -1)
                source = ir.apply("min", source, last) if move.side > 0 else ir.apply("max", source, ir.ZERO)
                low, stop = (low, count) if move.side > 0 else (ir.ZERO, stop)
            at[move.earlier.index], inner[later] = source, Loop(later, low, stop)
        weights = self.weights(piece, scores, at)
        path.tables += [stage for stage, _ in weights]
        ends = self.address(path.axes, at), self.address(axes, pinned)
        return Edge(path.tensor, *ends, (*outer, *inner.values()), weights)
