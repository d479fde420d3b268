"""A scan's transition as a few pieces, each of which is applied without a table of all pairs of states.

The pair score is split where it tests one state, or compares the two. In a piece, each variable then makes one move:

| the gap, `later - earlier`, is | the score may read | a step takes |
| --- | --- | --- |
| anything | the earlier state, or the later | a total |
| at least, or at most, some number | those, or the gap times a slope | a running sum |
| within a band | anything | a pass for each diagonal |
| anything | anything | a dense table, over that variable alone |

The pieces do not overlap, so their sum needs no subtraction, and holds in any semiring.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce

from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.schedule import gaps, graphs
from fgc.compiler.schedule.gaps import gap_index
from fgc.compiler.schedule.placing import POSITION, Score, Slot, Unscheduled, plate_index
from fgc.compiler.schedule.plates import Schedule
from fgc.compiler.schedule.polynomials import difference, extreme, shifted
from fgc.compiler.schema import Field

_MOST_PIECES, _MOST_SPLITS = 16, 300
_FEW = 4  # labels, up to which a variable's are taken one at a time
_NARROW = 3  # diagonals, up to which each is a piece, so that what it rules out is dropped
_NOTHING, _FORBIDDEN = ir.const(0.0), ir.const(-math.inf)


@dataclass(frozen=True)
class Move:
    """The gaps that a variable may have in a piece, from `low` to `high`. An end that is `None` is open."""

    earlier: Slot
    later: Slot
    low: Node | None = None
    high: Node | None = None
    dense: bool = False

    @property
    def gap(self) -> Node:
        return gap_index(self.later.field)

    @property
    def is_total(self) -> bool:
        return self.low is None and self.high is None and not self.dense

    @property
    def side(self) -> int:
        """The side on which a running sum's gaps are open; 0 for any other move."""
        return (self.high is None) - (self.low is None)

    @property
    def nearest(self) -> Node | None:
        """The only gap of a diagonal, or the first of a running sum."""
        if self.low and self.high:
            return self.low if difference(self.low, self.high) == 0 else None
        return self.low or self.high

    @property
    def is_band(self) -> bool:
        """Whether it has several diagonals."""
        return self.low is not None and self.nearest is None

    @property
    def is_outward(self) -> bool:
        """Whether a running sum's gaps are known not to cross 0."""
        ends = [self.nearest]
        while end := ends and ends.pop():
            if end.op == "local" or (end.op == "const" and end.detail * self.side >= 0):
                return True
            ends += end.args if end.op == ("max" if self.side > 0 else "min") else ()
        return False

    def __str__(self) -> str:
        name = f"`{self.later.field.name}`"
        if self.dense or self.is_total:
            return f"a {'dense table' if self.dense else 'total'} over {name}"
        if self.side:
            return f"a running sum {'up' if self.side > 0 else 'down'} {name}"
        assert self.low and self.high
        width = difference(self.high, self.low)
        return f"{'a band' if width is None else f'{width + 1} diagonals' if width else 'a diagonal'} of {name}"


@dataclass(frozen=True, eq=False)
class Piece:
    """A part of a transition. Its scores are added, and earlier states summed out, in the order of these fields."""

    moves: tuple[Move, ...]
    pinned: Mapping[Slot, int]  # the slots that have one label here
    before: tuple[Score, ...]  # these read the earlier states alone
    slopes: Mapping[Move, tuple[Score, ...]]  # of running sums: what each further unit of the gap adds
    joint: tuple[tuple[tuple[Move, ...], tuple[Score, ...]], ...]  # bands and dense tables that scores link, with those
    after: tuple[Score, ...]

    @property
    def scores(self) -> list[Score]:
        some = [self.before, *self.slopes.values(), *(scores for _, scores in self.joint), self.after]
        return [score for scores in some for score in scores]

    def __str__(self) -> str:
        moves = Counter(str(move) for move in self.moves if move.earlier not in self.pinned)
        return " and ".join(move + f" ({n} times)" * (n > 1) for move, n in moves.items()) or "one state to all"


@dataclass(frozen=True, eq=False)
class Split:
    """A transition in pieces. `reaches` defines the ends of bands that are searched for, once for each example."""

    pieces: tuple[Piece, ...]
    reaches: Mapping[Node, Node]
    obstacle: str  # why a variable of many labels has a dense table, if one has

    def __str__(self) -> str:
        count, pieces = len(self.pieces), "; ".join(map(str, self.pieces))
        reason = f", as {self.obstacle}" * bool(self.obstacle)
        return f"its transition is in {count} piece{'s' * (count > 1)}: {pieces}{reason}"


def is_fixed_width(move: Move, sizes: frozenset[str]) -> bool:
    """Whether constants and those sizes give the ends of a band."""
    parts = (part for end in (move.low, move.high) if end for part in end.walk())
    return all(part.op in ("const", *ir.FUNCTIONS) or (part.op == "size" and part.detail in sizes) for part in parts)


@lru_cache(256)
def in_pieces(
    schedule: Schedule, hidden: tuple[Field, ...], few: tuple[tuple[Field, int], ...], dense: int
) -> Schedule | str:
    """The schedule with its variables in that order and its transition split, or what stands in the way.

    `few` has the counts of labels that are written into the code. The first `dense` variables keep whole tables.
    """
    schedule = replace(schedule, hidden=hidden)
    try:
        return replace(schedule, split=_Splitter(schedule, dict(few), hidden[:dense]).split())
    except Unscheduled as obstacle:
        return str(obstacle)


@dataclass(frozen=True)
class _Region:
    """A part of the pairs of states, and the scores as they read there."""

    moves: tuple[Move, ...]
    scores: tuple[Score, ...]
    tests: tuple[Node, ...] = ()  # that hold, each on the states of one side
    pinned: tuple[tuple[Slot, int], ...] = ()

    def making(self, move: Move) -> _Region:
        return replace(self, moves=tuple(move if each.later == move.later else each for each in self.moves))

    @property
    def free(self) -> list[Move]:
        """The moves whose earlier state is summed out before the later is known."""
        return [move for move in self.moves if move.is_total or move.side]


class _Splitter:
    def __init__(self, schedule: Schedule, counts: Mapping[Field, int], dense: Sequence[Field]) -> None:
        assert schedule.rows is not None
        self.schedule, self.counts, self.dense = schedule, counts, dense
        self.moves = tuple(map(Move, schedule.at(schedule.order), schedule.at(0)))
        self.slots = {slot.index: slot for slot in schedule.clique}
        self.earlier = frozenset(move.earlier.index for move in self.moves)
        self.later = frozenset(move.later.index for move in self.moves)
        self.gaps = frozenset(move.gap for move in self.moves)
        self.states = frozenset(self.slots) | self.gaps
        self.places = frozenset([POSITION, *map(plate_index, schedule.plates)])
        self.everywhere = Score(None, (), _NOTHING, low=ir.const(schedule.order), stop=schedule.length)
        self.reaches: dict[Node, Node] = {}
        self.obstacle = ""

    def split(self) -> Split:
        scores = [self._unguarded(score) for score in self.schedule.scores if self.schedule.moves(score)]
        waiting, pieces = [self._where(_Region(self.moves, tuple(scores)), {})], list[Piece]()
        for _ in range(_MOST_SPLITS):
            if not waiting or len(pieces) > _MOST_PIECES:
                break
            if (region := waiting.pop()) is None:
                continue
            if score := next((score for score in region.scores if self._is_tangled(score, region)), None):
                waiting += list(self._parts(region, score))[::-1]
            elif move := next((move for move in region.free if self._slopes_across_zero(move, region)), None):
                waiting += self._at_zero(region, move)
            else:
                pieces.append(self._piece(region))
        if waiting or len(pieces) > _MOST_PIECES:
            raise Unscheduled(f"its tests cut it into more than {_MOST_PIECES} pieces")
        if not pieces:
            raise Unscheduled("it rules out every pair of states")
        return Split(tuple(pieces), {name: node for node, name in self.reaches.items()}, self.obstacle)

    def _unguarded(self, score: Score) -> Score:
        """The score with its guards on states in its value, unless sufficient statistics need them apart."""
        cut = next((at for at, step in enumerate(score.steps) if step.indices & self.states), len(score.steps))
        if score.statistics or cut == len(score.steps):
            return score
        value = ir.choose(reduce(ir.both, score.steps[cut:]), score.value, _NOTHING)
        return replace(score, steps=score.steps[:cut], value=value)

    def _is_mixed(self, node: Node) -> bool:
        """Whether it is neither on one side, nor linear in one gap."""
        read = node.indices & self.states
        if read & self.gaps:
            return len(read) > 1 or gaps.rate(node, *read) is None
        return bool(read & self.earlier and read & self.later)

    def _is_everywhere(self, score: Score) -> bool:
        early, late = difference(self.everywhere.low, score.low), difference(score.stop, self.everywhere.stop)
        return not score.steps and early is not None and late is not None and min(early, late) >= 0

    def _where(self, region: _Region, by: dict[Node, Node]) -> _Region | None:
        """The region with those nodes replaced, and each score in its summands. None if no pair is left."""
        simplified = partial(gaps.simplified, by=by, states=frozenset(self.slots))
        tests, scores = tuple(test for test in map(simplified, region.tests) if test != ir.TRUE), list[Score]()
        for score in (score.having(list(map(simplified, score.parts))) for score in region.scores):
            if ir.FALSE not in score.steps:
                terms = [score.value] if score.statistics else gaps.summands(score.value, self._is_mixed, self.states)
                scores += [
                    replace(score, value=term, steps=tuple(s for s in score.steps if s != ir.TRUE)) for term in terms
                ]
        if ir.FALSE in tests or any(score.value == _FORBIDDEN and self._is_everywhere(score) for score in scores):
            return None
        return replace(region, scores=tuple(scores), tests=tests)

    def _is_tangled(self, score: Score, region: _Region) -> bool:
        read = score.indices
        if any(move.gap in read for move in region.free):
            return bool(score.statistics) or self._is_mixed(score.value)
        return any(move.earlier.index in read for move in region.free) and bool(read & (self.later | self.gaps))

    def _parts(self, region: _Region, score: Score) -> Sequence[_Region | None]:
        """The region, split at the first place of the score at which it can be."""
        for move in region.free:
            if move.later.field in self.dense and move.earlier.index in score.indices:
                return [region.making(replace(move, dense=True))]
        for node in self._candidates(*score.steps, score.value):
            if not (node.indices & self.gaps or self._is_mixed(node)):
                if parts := self._by_test(region, score, node):
                    return parts
            elif node.op in ir.COMPARISONS or gaps.has_kink(node):
                for move in (move for move in region.free if move.later.field not in self.dense):
                    compared = move.gap in node.indices or {move.earlier.index, move.later.index} <= node.indices
                    if compared and (parts := self._by_gap(region, move)):
                        return parts
        read = score.indices
        tangled = [move for move in region.free if {move.earlier.index, move.gap} & read]
        few = [slot for index, slot in self.slots.items() if index in read and self._is_few(slot)]
        if few and not all(self._is_few(move.later) for move in tangled):
            return self._by_label(region, few[0])
        move, count = tangled[0], tangled[0].later.count
        if not self._is_few(move.later) and score.factor:
            self.obstacle = (
                f"{score.factor.title} reads both states of `{move.later.field.name}` and does more than compare them"
            )
        if move.is_total:
            return [region.making(replace(move, dense=True))]
        ends = move.low or ir.apply("-", ir.ONE, count), move.high or shifted(count, -1)
        return [region.making(replace(move, low=ends[0], high=ends[1]))]

    @staticmethod
    def _slopes_across_zero(move: Move, region: _Region) -> bool:
        return any(move.gap in score.indices for score in region.scores) and not move.is_outward

    @staticmethod
    def _at_zero(region: _Region, move: Move) -> list[_Region]:
        """A running sum with a slope must begin at a state that exists, so its gaps on the other side are a band."""
        assert move.nearest
        end = extreme("max" if move.side > 0 else "min", move.nearest, ir.ZERO)
        if move.side > 0:
            moves = replace(move, low=end), replace(move, high=ir.const(-1))
        else:
            moves = replace(move, high=end), replace(move, low=ir.ONE)
        return list(map(region.making, moves))

    def _candidates(self, *nodes: Node) -> Iterator[Node]:
        """The parts that read states, from the outside in, but for checks, and subscripts of one side."""
        for node in (node for node in nodes if node.indices & self.states):
            yield node
            inner = self._candidates(*node.args[node.op == "check" :])
            yield from filter(self._is_mixed, inner) if node.op in ("load", "weight") else inner

    def _is_few(self, slot: Slot) -> bool:
        return self.counts.get(slot.field, _FEW + 1) <= _FEW

    def _stands_alone(self, node: Node, score: Score) -> bool:
        """Whether it may be read at any position, outside the score's loops and guards."""
        others = node.indices - self.states
        return (
            not (node.fallible or node.weighted)
            and others <= self.places
            and (not others or self._is_everywhere(score))
        )

    def _by_test(self, region: _Region, score: Score, node: Node) -> Sequence[_Region | None]:
        """The node reads the states of one side."""
        slots = [slot for index, slot in self.slots.items() if index in node.indices]
        branches = (
            gaps.as_branches(node) if gaps.has_kink(node) else gaps.unwrapped(node, slots[0].index, slots[0].count)
        )
        if branches and self._stands_alone(branches.args[0], score):
            return [self._where(region, {node: branches})]
        if node.type != ir.BOOL or node.op in ("not", "if"):
            return ()
        if self._is_few(slots[0]):
            return self._by_label(region, slots[0])
        if not self._stands_alone(node, score):
            return ()
        first = node == ir.apply("==", slots[0].index, ir.ZERO)
        holds = self._pin(region, slots[0], 0) if first else self._given(self._where(region, {node: ir.TRUE}), node)
        return [holds, self._given(self._where(region, {node: ir.FALSE}), ir.apply("not", node))]

    @staticmethod
    def _given(region: _Region | None, test: Node) -> _Region | None:
        return region and replace(region, tests=(*region.tests, test))

    def _by_label(self, region: _Region, slot: Slot) -> Sequence[_Region | None]:
        return [self._pin(region, slot, label) for label in range(self.counts[slot.field])]

    def _pin(self, region: _Region, slot: Slot, label: int) -> _Region | None:
        found = self._where(region, {slot.index: ir.const(label)})
        if any(slot in (move.earlier, move.later) and move.is_total for move in region.moves):
            return found and replace(found, pinned=(*found.pinned, (slot, label)))
        return self._given(found, ir.apply("==", slot.index, ir.const(label)))

    def _by_gap(self, region: _Region, move: Move) -> Sequence[_Region | None]:
        """Into a tail on each side that is open, where all comparisons are settled, and the band between."""
        renamed = partial(gaps.by_gap, earlier=move.earlier.index, later=move.later.index, gap=move.gap)
        region = replace(region, scores=tuple(each.having(list(map(renamed, each.parts))) for each in region.scores))
        parts, band = list[_Region | None](), move
        for side in (side for side in (-1, 1) if move.side in (0, side)):
            ends = list[Node]()
            scores = tuple(self._settled(score, move, side, ends) for score in region.scores)
            if not ends:
                return ()
            end = reduce(partial(extreme, "max" if side > 0 else "min"), filter(None, [*ends, move.nearest]))
            tail = replace(move, low=end) if side > 0 else replace(move, high=end)
            parts.append(self._where(replace(region, scores=scores).making(tail), {}))
            band = replace(band, high=shifted(end, -1)) if side > 0 else replace(band, low=shifted(end, 1))
        assert band.low and band.high
        if (width := difference(band.high, band.low)) is None or width >= _NARROW:
            return [self._where(region.making(band), {}), *parts]
        diagonals = (shifted(band.low, step) for step in range(width + 1))
        return [
            *(self._where(region.making(replace(move, low=at, high=at)), {move.gap: at}) for at in diagonals),
            *parts,
        ]

    def _settled(self, score: Score, move: Move, side: int, ends: list[Node]) -> Score:
        """The score far to that side. `ends` gets the gaps from which on it is so."""

        def settle(test: Node, guess: Node | None) -> Node | None:
            if test.indices & self.states != {move.gap}:
                return None
            found = gaps.threshold(test, move.gap, side)
            if not (found and self._stands_alone(found[0], score)):
                if not (found := gaps.searched(test, move.gap, side, move.later.count, guess)) or score.steps:
                    return None
                name = Node("local", ir.INT, (), f"reach{len(self.reaches)}")
                found = self.reaches.setdefault(found[0], name), found[1]
            ends.append(found[0])
            return found[1]

        return score.having([gaps.settled(part, move.gap, settle) for part in score.parts])

    def _piece(self, region: _Region) -> Piece:
        masks = [replace(self.everywhere, value=ir.choose(test, _NOTHING, _FORBIDDEN)) for test in region.tests]
        slopes, scores = dict[Move, tuple[Score, ...]](), list[Score]()
        for score in region.scores:
            for move in (move for move in region.free if move.gap in score.value.indices):
                slope = gaps.rate(score.value, move.gap)
                assert slope
                slope = slope if move.side > 0 else ir.apply("neg", slope)
                slopes[move] = (*slopes.get(move, ()), replace(score, value=slope))
            known = {move.gap: move.nearest for move in region.moves if move.nearest}
            scores.append(self._guarded(score.having([ir.folded(part, known) for part in score.parts]), region))
        scores += masks
        free = {move.earlier.index for move in region.free}
        before = [score for score in scores if score.indices & free]
        wide = [move for move in region.moves if move.dense or move.is_band]
        links = {
            score: tuple(k for k, move in enumerate(wide) if {move.earlier.index, move.gap} & score.indices)
            for score in scores
            if score not in before
        }
        joint = [
            (tuple(wide[k] for k in some), tuple(score for score in scores if {*links.get(score, ())} & {*some}))
            for some in graphs.components(len(wide), tuple(dict.fromkeys(links.values())))
        ]
        own = [{index for move in moves for index in (move.later.index, move.earlier.index)} for moves, _ in joint]
        sides = self.earlier | self.later
        if any(score.indices & sides - some for some, (_, linked) in zip(own, joint, strict=True) for score in linked):
            joint = [(sum((moves for moves, _ in joint), ()), sum((linked for _, linked in joint), ()))]
        after = tuple(score for score in scores if score in links and not links[score])
        return Piece(region.moves, dict(region.pinned), tuple(before), slopes, tuple(joint), after)

    def _guarded(self, score: Score, region: _Region) -> Score:
        """So that it is worked out only for states that the region has, and reads one state of a band and its gap."""
        guards = list[Node]()
        for move in (move for move in region.moves if move.low or move.high):
            earlier, later, count = move.earlier.index, move.later.index, move.later.count
            read, gap = score.indices, move.gap if move.is_band else move.nearest
            if gap and earlier in read and {later, move.gap} & read:
                source = ir.apply("-", later, gap)
                score = score.having([ir.folded(part, {earlier: source}) for part in score.parts])
                guards += ir.conjuncts(ir.within(source, count))
            elif move.gap in read and later in read:
                guards += ir.conjuncts(ir.within(ir.apply("-", later, move.gap), count))
            elif earlier in read or later in read:
                state, sign = (earlier, "+") if earlier in read else (later, "-")
                least, most = (move.low, move.high) if earlier in read else (move.high, move.low)
                guards += [ir.apply("<", ir.apply(sign, state, least), count)] if least and least != ir.ZERO else []
                guards += [ir.apply(">=", ir.apply(sign, state, most), ir.ZERO)] if most and most != ir.ZERO else []
        read = score.indices & self.states
        guards += [test for test in region.tests if read and test.indices & self.states <= read]
        return replace(score, steps=(*guards, *score.steps))
