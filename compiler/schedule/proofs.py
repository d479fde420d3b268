"""What the text of a model proves for all sizes, so that no instance has to be looked at."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from fgc.compiler import ir
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Conditional, Program
from fgc.compiler.schedule.placing import POSITION, Score, Unscheduled, covered, plate_index
from fgc.compiler.schedule.plates import Schedule
from fgc.compiler.schedule.polynomials import UNIT, difference, polynomial
from fgc.compiler.schema import Axis, Field


def has_sound_families(program: Program) -> bool:
    """Whether no entry has two `~` or is its own ancestor, and each discrete variable has one everywhere or nowhere."""
    families, names = defaultdict[Field, list[Conditional]](list), graphlib.TopologicalSorter[str]()
    for conditional in program.conditionals:
        child, reads = conditional.child, [node for part in conditional.arguments for node in part.walk()]
        families[child].append(conditional)
        names.add(child.name, *{node.detail.name for node in reads if node.op == "state"} - {child.name})
        names.add(child.name, *{node.detail for node in reads if node.op == "data"})
        own = (node.args[0] for node in reads if node.op == "state" and node.detail is child)
        if any((difference(cell, conditional.cell) or 0) >= 0 for cell in own):
            return False
    try:
        names.prepare()
    except graphlib.CycleError:
        return False
    return all(_tile(field, some) for field, some in families.items())


def _tile(field: Field, family: Sequence[Conditional]) -> bool:
    """Whether the children are ranges that lie end to end along the field's one axis."""
    if not field.axes:
        return len(family) == 1 and not family[0].steps
    try:
        ranges = [covered(each.steps, each.cell) for each in family]
    except Unscheduled:
        return False
    length, reached = ir.count(field.axes[0]), ir.ZERO
    if len(field.axes) > 1 or any(score.steps or score.low.op != "const" for score in ranges):
        return False
    for score in sorted(ranges, key=lambda score: score.low.detail):
        if difference(score.low, reached) != 0:
            return False
        reached = (
            score.stop.args[score.stop.args[0] == length]
            if score.stop.op == "min" and length in score.stop.args
            else score.stop
        )
    return difference(reached, length) == 0


def is_causal(schedule: Schedule, time: Axis) -> bool:
    """Whether no term reads data from a later position than it counts at, so that the forward pass is the filter."""
    if schedule.rows is None or schedule.axes[schedule.rows] != time:
        return False
    fields = schedule.program.schema.fields
    for score in (score for score in schedule.scores if score.slots):
        for node in (node for part in score.parts for node in part.walk() if node.op in ("load", "weight")):
            address = node.args[-1]
            for start in (factor for key in polynomial(address) for factor, _ in key if factor.op == "start"):
                if not _is_past(score, fields[start.detail], ir.apply("-", address, start), time, schedule):
                    return False
    return True


def is_time(axis: Axis, time: Axis) -> bool:
    """Whether it is the axis of time, or a range over the same sizes such as `1..n-1`."""
    return axis == time or (bool(time.sizes) and axis.sizes == time.sizes)


def _is_past(score: Score, field: Field, cell: Node, time: Axis, schedule: Schedule) -> bool:
    timed = [number for number, axis in enumerate(field.axes) if is_time(axis, time)]
    if not timed:
        return True
    if len(timed) > 1 or field.axes[timed[0]].low != time.low or all(slot.lag is None for slot in score.slots):
        return False
    counts = [ir.folded(ir.count(axis), schedule.short.known if schedule.short else {}) for axis in field.axes]
    strides = [reduce(lambda a, b: ir.apply("*", a, b), counts[number + 1 :], ir.ONE) for number in range(len(counts))]
    rest = ir.apply("-", cell, ir.apply("*", POSITION, strides[timed[0]]))
    own = {slot.index: slot.field.type for slot in score.slots}
    own |= {plate_index(number): schedule.axes[number] for number in schedule.plates}
    for index in cell.indices - {POSITION}:  # each must be the whole subscript of another axis
        axis = own.get(index, index.detail[2])
        places = [number for number, each in enumerate(field.axes) if each == axis and number not in timed]
        lesser = (ir.apply("-", rest, ir.apply("*", index, strides[number])) for number in places)
        rest = next(
            (each for each in lesser if not any(index in f.indices for k in polynomial(each) for f, _ in k)), rest
        )
    terms, stride = polynomial(rest), strides[timed[0]]
    if all(times < 0 and not any(f.indices or f.op != "size" for f, _ in key) for key, times in terms.items()):
        return True
    return (
        terms.keys() == {UNIT} and cell.indices == {POSITION} and stride.op == "const" and terms[UNIT] < stride.detail
    )
