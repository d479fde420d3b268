"""What a schedule would cost on examples of given sizes, and whether the ground graph would serve better."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from fgc.base import limits
from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.schedule import graphs
from fgc.compiler.schedule.pieces import Move, in_pieces, is_fixed_width
from fgc.compiler.schedule.placing import POSITION, Score, Slot, Unscheduled, plate_index
from fgc.compiler.schedule.plates import MOST_SLOTS, Schedule, shared_sizes
from fgc.compiler.schedule.polynomials import difference, shifted

_JOINT, _JOINT_OF_A_SCAN = 16, 256  # entries, up to which a step's variables are taken together, however they link
_SMALL = 8  # states of a position, up to which a transition is dense in any case
_PER_EDGE, _PER_FILL = 4, 16  # products of a dense table that cost as much as a term of a piece; as an entry's score
_PER_RUN, _PER_PIECE = 4, 16  # terms that cost as much as a step of a running sum; as the loops of a piece
_PER_ELIMINATION = 500  # products that cost as much as the ground graph's planning for one variable
_OTHER_LANES = 2**21  # entries, at most, of the messages of the tracks that run beside one
_UNKNOWN_BAND = 16  # diagonals, of a band that the data or the weights bound
_SECONDS_PER_PRODUCT, _SECONDS_PER_TERM = 5e-10, 3e-9

Labels = Mapping[str, int]  # the count of each variable's
Largest = Callable[[Node], float]  # the greatest value over the examples of an expression of sizes


class Cost(NamedTuple):
    seconds: float  # of a gradient on one core
    bytes: float
    terms: float  # how many scores are added up
    longest: int  # of the rows' axis


def entries(slots: Sequence[Slot] | frozenset[Slot], labels: Labels) -> int:
    return math.prod(labels[slot.field.name] for slot in slots)


def with_transition(schedule: Schedule, labels: Labels, few: Labels, largest: Largest) -> tuple[Schedule, str]:
    """(the schedule with the cheaper form of its transition, which that is). `few` has the counts that are literal."""
    if not all(0 < labels[field.name] <= limits.STATES for field in schedule.hidden):
        raise Unscheduled("a variable has no labels, or too many")
    form = ""
    if schedule.order and entries(schedule.at(0), labels) > _SMALL:
        hidden = tuple(sorted(schedule.hidden, key=lambda field: labels[field.name]))
        literal, count = tuple((f, few[f.name]) for f in hidden if f.name in few), len(hidden)
        tried = [in_pieces(schedule, hidden, literal, dense) for dense in sorted({0, count - 1, count * (count > 1)})]
        split = [(_edges(each, labels, largest), each) for each in tried if not isinstance(each, str)]
        edges, found = min(split, key=itemgetter(0), default=(math.inf, schedule))
        filled = any(_varies(score) for score in schedule.scores if schedule.moves(score))  # anew at each position
        spared = filled and edges < _dense_products(schedule, labels)  # a dense piece is filled as a dense table is
        if _PER_EDGE * edges < _dense_products(schedule, labels) * (_PER_FILL if spared else 1):
            return found, str(found.split)
        obstacle = tried[0] if isinstance(tried[0], str) else tried[0].split and tried[0].split.obstacle
        obstacle = obstacle or "its pieces would cost more at these sizes"
        form = f"its transition is a dense table, as {obstacle}"
    try:
        _require_tight(schedule, labels)
    except Unscheduled as obstacle:
        raise Unscheduled("; ".join(filter(None, (str(obstacle), form)))) from None
    return schedule, form


def _dense_products(schedule: Schedule, labels: Labels) -> float:
    """The count of products in a step.

    It is over the whole clique, or as the ground graph would take its variables, one at a time.
    """
    hidden, total = schedule.hidden, 0
    linked = (tuple(hidden.index(slot.field) for slot in score.slots) for score in schedule.scores)
    for fields in ([hidden[k] for k in some] for some in graphs.components(len(hidden), tuple(dict.fromkeys(linked)))):
        counts = sorted((labels[slot.field.name] for slot in schedule.clique if slot.field in fields), reverse=True)
        each = _PER_ELIMINATION + _PER_EDGE * math.prod(counts[: schedule.width + 1])
        total += min(math.prod(counts), len(fields) * each)
    return total


def _edges(schedule: Schedule, labels: Labels, largest: Largest) -> float:
    """How many terms a step adds up, of a transition in pieces."""
    assert schedule.split
    total, sizes = 0.0, shared_sizes(schedule)
    for piece in schedule.split.pieces:
        sources = [move.earlier for move in piece.moves if move.earlier not in piece.pinned]
        through = entries(schedule.frontier, labels) / entries(schedule.at(0), labels)
        kept = entries([move.earlier for move in piece.moves if not move.is_total], labels)
        gathered = entries(sources, labels) * any(move.is_total or move.side for move in piece.moves)
        own: float = gathered + kept * sum(_PER_RUN for move in piece.moves if move.side)
        ends = entries([slot for slot in schedule.at(0) if slot not in piece.pinned], labels)
        for number, (moves, _) in enumerate(piece.joint or [((), ())], 1):
            widths = (_width(move, labels, sizes, largest) for move in moves)
            own += (kept if number < len(piece.joint) else ends) * math.prod(widths)
        total += _PER_PIECE + through * own
    return total


def _width(move: Move, labels: Labels, sizes: frozenset[str], largest: Largest) -> float:
    """How many earlier states lead to a later one, by a band or a dense table."""
    count = labels[move.later.field.name]
    if not (move.low and move.high):
        return count
    if not is_fixed_width(move, sizes):
        last = shifted(move.later.count, -1)
        whole = difference(move.high, last) == 0 or difference(ir.apply("neg", move.low), last) == 0
        return count if whole else min(count, _UNKNOWN_BAND)
    return min(count, max(largest(ir.apply("-", move.high, move.low)) + 1, 0))


def _varies(score: Score) -> bool:
    return any(POSITION in part.indices for part in (*score.steps, score.value))


def _require_tight(schedule: Schedule, labels: Labels) -> None:
    """Refuses a schedule whose joint table of a step is far larger than variable elimination would need."""
    if len(schedule.clique) > MOST_SLOTS:
        raise Unscheduled(f"a step would hold more than {MOST_SLOTS} variables")
    # On the ground, the Hessian of several regressions would take a pass for each weight.
    most = _JOINT_OF_A_SCAN if schedule.order or not schedule.width else _JOINT
    if schedule.width + 1 < len(schedule.clique) and entries(schedule.clique, labels) > most:
        raise Unscheduled("the variables of a step are cheaper to sum out one at a time")


def cost(schedule: Schedule, labels: Labels, examples: int, steps: float, largest: Largest) -> Cost:
    """`steps` counts the positions of the hidden variables' axes, in all examples."""
    if steps > limits.INSTANCES:
        raise Unscheduled("it has too many variables")
    frontier, clique = entries(schedule.frontier, labels), entries(schedule.clique, labels)
    indices = {
        number: POSITION if number == schedule.rows else plate_index(number) for number in range(len(schedule.axes))
    }
    bounds = {index: largest(ir.count(schedule.axes[number])) for number, index in indices.items()}
    bounds |= {slot.index: labels[slot.field.name] for slot in schedule.clique}
    counts: dict[Node, float] = {slot.index: labels[slot.field.name] for slot in schedule.clique}
    scores = [(score, counts) for score in schedule.scores if not (schedule.split and schedule.moves(score))]
    for piece in schedule.split.pieces if schedule.split else ():
        widths = {move.gap: _width(move, labels, shared_sizes(schedule), largest) for move in piece.moves}
        scores += [(score, counts | widths) for score in piece.scores]
        bounds |= {move.gap: counts[move.later.index] for move in piece.moves}
    terms, varies, tables = 0.0, False, 0.0
    for score, own in scores:
        moves, moving = own is not counts or schedule.moves(score), _varies(score)
        times = examples if not (score.slots or moves) else 1 if moves and not moving else steps
        passes = times * _passes(score.steps, score.value, bounds, largest)
        if passes > limits.INSTANCES:
            raise Unscheduled("it has too many instances")
        size = (
            entries(score.slots, labels) if own is counts else math.prod(own.get(index, 1) for index in score.indices)
        )
        terms, varies, tables = terms + passes * size, varies or (moving and moves), tables + size * moves
    longest = int(bounds.get(POSITION, 1))
    if schedule.split:
        edges = _edges(schedule, labels, largest)
        seconds = _SECONDS_PER_TERM * (terms + steps * (frontier + edges / 2))
        return Cost(seconds, 8.0 * (longest * 2 * frontier + 64 * frontier + 32 * tables), terms, longest)
    kept = longest * (2 * frontier + clique * varies) if schedule.order else 0
    kept += min(3 * kept, _OTHER_LANES)
    seconds = _SECONDS_PER_TERM * (terms + steps * frontier) + _SECONDS_PER_PRODUCT * steps * clique
    return Cost(seconds, 8.0 * (kept + 16 * frontier + 8 * clique), terms, longest)


def _passes(steps: Sequence[Node], body: Node, bounds: Mapping[Node, float], largest: Largest) -> float:
    """The most passes through those loops and any in the body.

    The items of a bag count as one, as the data bound them.
    """
    found, bounds = 1.0, dict(bounds)
    for loop in (step for step in steps if step.op == "loop"):
        if any(part.op == "bounds" for part in loop.walk()):
            bounds[loop.detail] = 1.0
        elif loop.indices:
            bounds[loop.detail] = sum(_magnitude(end, bounds, largest) for end in loop.args)
            found *= bounds[loop.detail]
        else:
            bounds[loop.detail] = sum(_magnitude(end, bounds, largest) for end in loop.args)
            found *= max(largest(ir.apply("-", *map(ir.real, loop.args[::-1]))), 0)

    def inner(node: Node) -> float:
        if node.op in ir.REDUCTIONS:
            return _passes(node.args[:-1], node.args[-1], bounds, largest)
        return max(map(inner, node.args), default=1.0)

    return found * max(map(inner, (*steps, body)))


def _magnitude(node: Node, bounds: Mapping[Node, float], largest: Largest) -> float:
    """A bound on the absolute value of an end of a range."""
    if node.reads_data or (node.indices and node.op not in ("index", "+", "-", "*", "neg", "min", "max")):
        raise Unscheduled("the data, or more than sums and products, give the length of a loop")
    if node.op == "index" or not node.indices:
        return bounds[node] if node.indices else max(largest(node), largest(ir.apply("neg", node)))
    parts = [_magnitude(part, bounds, largest) for part in node.args]
    return math.prod(parts) if node.op == "*" else sum(parts)
