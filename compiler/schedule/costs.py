"""What a schedule would cost on examples of given sizes, and whether the ground graph would serve better."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fgc.base import limits
from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.schedule.placing import POSITION, Slot, Unscheduled, plate_index
from fgc.compiler.schedule.plates import Schedule

_JOINT, _JOINT_OF_A_SCAN = 16, 256  # entries, up to which a step's variables are taken together, however they link
_CONSTRAINED = 32  # states of several variables, above which the transitions that constraints allow are listed
_CACHED, _MANY = 5000, 4000  # entries of a transition; steps, from which a ground graph pays for itself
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


def require_tight(schedule: Schedule, labels: Labels) -> None:
    """Refuses a schedule whose joint table of a step is far larger than variable elimination would need."""
    if not all(0 < labels[field.name] <= limits.STATES for field in schedule.hidden):
        raise Unscheduled("a variable has no labels, or too many")
    most = _JOINT_OF_A_SCAN if schedule.order else _JOINT
    if schedule.width + 1 < len(schedule.clique) and entries(schedule.clique, labels) > most:
        raise Unscheduled("the variables of a step are cheaper to sum out one at a time")
    constrained = any(score.factor and score.factor.hard for score in schedule.scores)
    if constrained and schedule.at(0)[1:] and entries(schedule.at(0), labels) > _CONSTRAINED:
        raise Unscheduled("constraints rule out most transitions")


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
    terms, varies = 0.0, False
    for score in schedule.scores:
        moving = any(POSITION in part.indices for part in (*score.steps, score.value))
        times = examples if not score.slots else 1 if schedule.moves(score) and not moving else steps
        passes = times * _passes(score.steps, score.value, bounds, largest)
        if passes > limits.INSTANCES:
            raise Unscheduled("it has too many instances")
        terms, varies = terms + passes * entries(score.slots, labels), varies or (moving and schedule.moves(score))
    if schedule.order and clique > _CACHED and steps > _MANY and not varies:
        raise Unscheduled("its transitions outgrow the first cache, so that eight chains at once are faster")
    longest = int(bounds.get(POSITION, 1))
    kept = longest * (2 * frontier + clique * varies) if schedule.order else 0
    seconds = _SECONDS_PER_TERM * (terms + steps * frontier) + _SECONDS_PER_PRODUCT * steps * clique
    return Cost(seconds, 8.0 * (kept + 16 * frontier + 4 * clique), terms, longest)


def _passes(steps: Sequence[Node], body: Node, bounds: Mapping[Node, float], largest: Largest) -> float:
    """At most, through those loops and any in the body. The items of a bag count as one, as the data bound them."""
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
