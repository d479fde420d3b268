"""Terms that differ from row to row only by labels, as a table that is filled once and a lookup in it for each row.

`x[t] ~ categorical(emit[z[t]])` takes a logarithm for each label and state, and none for each position. Likewise
`by[pos[t], y[t-1], y[t]]` is a transition for each key, which is exponentiated once.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from fgc.compiler import ir
from fgc.compiler.emit.arguments import EXAMPLE, Lowering
from fgc.compiler.emit.loops import Derived
from fgc.compiler.emit.stages import Stage, flattened, is_shared
from fgc.compiler.ir import Node
from fgc.compiler.schedule.placing import POSITION, Score, plate_index
from fgc.compiler.schedule.plates import Schedule
from fgc.compiler.schema import Axis

_CHEAP = 8  # nodes, beside the addresses that they read


def tabulated(schedule: Schedule, score: Score, lower: Lowering, name: str) -> tuple[Stage, Score] | None:
    """(the table, the lookup), both lowered; or None if the score reads more than labels, or is cheap as it is."""
    indices = {slot.index for slot in score.slots}
    cut = next((at for at, step in enumerate(score.steps) if step.indices & indices), len(score.steps))
    steps, conditions = score.steps[:cut], score.steps[cut:]
    labels: dict[Node, tuple[Node, Node]] = {}  # for each that is read: the index that stands for it, and its count

    def stand_in(node: Node) -> Node | None:
        field = schedule.program.schema.fields[node.args[0].detail] if _reads_a_cell(node) else None
        if field is None or not isinstance(field.type, Axis) or node.indices & indices or node.fallible:
            return None
        return labels.setdefault(node, (ir.index(""), lower(ir.count(field.type))))[0]

    body = replace(score, steps=conditions, low=ir.ZERO, stop=ir.ONE)
    body = lower.score(body.having([ir.rewrite(part, stand_in) for part in body.parts]))
    read = frozenset().union(*(part.indices for part in body.parts))
    steps = tuple(map(lower, steps))
    loops = [step for step in steps if step.op == "loop" and step.detail in read]
    own = [(loop.detail, loop.args[1]) for loop in loops if not loop.indices and not loop.fallible]
    states = [(slot.index, lower(slot.count)) for slot in schedule.clique if slot in score.slots]
    axes = (*own, *labels.values(), *states)
    if not read <= {index for index, _ in axes} or any(count.indices for _, count in axes):
        return None
    if any(p.op == "check" and p.type != ir.REAL for part in body.parts for p in part.walk()):
        return None
    if _cost(body.value) + sum(map(_cost, body.steps)) < _CHEAP or any(
        lower(low).indices for low, _ in (e.args for e in loops)
    ):
        return None
    inside = {index for index, _ in own}
    kept = [step for step in steps if step.op != "loop" and step.indices and step.indices <= inside]
    ranges = [ir.apply(">=", loop.detail, loop.args[0]) for loop in loops if loop.args[0] != ir.ZERO]
    if any(step.fallible for step in kept) or any(
        loop.args[0].op != "const" or loop.args[0].detail < 0 for loop in loops
    ):
        return None
    assert not read & {POSITION, EXAMPLE}
    body = replace(body.having([_undefined_as_nan(part) for part in body.parts]), steps=(*ranges, *kept, *body.steps))
    table = Stage(Derived(name, f"g_{name}"), axes, (body,))
    address = flattened([*own, *((lower(label), count) for label, (_, count) in labels.items()), *states])
    lookup = Node("weight", ir.REAL, (address,), table.arrays)
    return table, replace(score, steps=steps, value=lookup, low=lower(score.low), stop=lower(score.stop), statistics=())


class Key(NamedTuple):
    """A label, a text's row or a truth value, which the data give at each position."""

    counter: Node  # stands for it in the tables' scores
    value: Node
    choices: Node


def keyed(schedule: Schedule, lower: Lowering) -> tuple[list[Key], list[Score]] | None:
    """The keys of a scan's transition, if it differs between positions only by those; and its scores, all lowered."""
    keys: dict[Node, Key] = {}
    plates = {*map(plate_index, schedule.plates)}

    def stand_in(node: Node) -> Node | None:
        field = schedule.program.schema.fields[node.args[0].detail] if _reads_a_cell(node) else None
        if node.type == ir.BOOL:
            choices = ir.const(2)
        elif node.op == "row":
            choices = Node("key_count", ir.INT, (), node.detail)
        elif field and isinstance(field.type, Axis):
            choices = ir.count(field.type)
        else:
            return None
        if node.weighted or node.fallible or node.indices - plates != {POSITION} or not _reads_nearby(node):
            return None
        if node not in keys:  # a gap is below 0, and the guard that leaves it out is another key
            keys[node] = Key(ir.index(""), ir.apply("max", ir.number(lower(node)), ir.ZERO), lower(choices))
        return ir.apply("!=", keys[node].counter, ir.ZERO) if node.type == ir.BOOL else keys[node].counter

    moving = [score for score in schedule.scores if schedule.moves(score)]
    scores = [lower.score(score.having([ir.rewrite(part, stand_in) for part in score.parts])) for score in moving]
    if not all(is_shared(score, schedule.order, lower(schedule.length)) for score in scores):
        return None
    # Tables for all keys must serve all examples, and a key that never occurs must put no subscript out of range.
    parts = [part for score in scores for part in (*score.steps, score.value)] + [key.choices for key in keys.values()]
    checked = any(p.op == "check" and p.type != ir.REAL for part in parts for p in part.walk())
    if keys and (checked or any(part.indices & {EXAMPLE, *plates} for part in parts)):
        return None
    return list(keys.values()), scores


def inner_links(schedule: Schedule, lower: Lowering) -> list[Score] | None:
    """The scores that read earlier positions but not the earliest, if each is the same wherever it has enough before.

    They can then join the transition's tables, and leave a step with a score for each label alone.
    """
    found = [s for s in schedule.scores if not schedule.moves(s) and any(slot.lag != 0 for slot in s.slots)]
    for score in map(lower.score, found):
        read = {index for part in (*score.steps, score.value) for index in part.indices}
        lag, outer = max(slot.lag or 0 for slot in score.slots), {EXAMPLE, *map(plate_index, schedule.plates)}
        if read & outer or not is_shared(score, lag, lower(schedule.length)):
            return None
    return None if schedule.carried else found


def _reads_nearby(node: Node) -> bool:
    """Whether it reads the position only to find cells of the data, so that it needs no guard."""
    if node.op == "load":
        return _reads_a_cell(node) and not node.args[1].reads_data
    return node != POSITION and node.op not in ir.REDUCTIONS and all(map(_reads_nearby, node.args))


def _reads_a_cell(node: Node) -> bool:
    return node.op == "load" and node.args[0].op == "data"


def _cost(node: Node) -> int:
    """Roughly, in additions."""
    if node.op in ("weight", "load") or not node.args:
        return 1
    dear = node.op in ir.REDUCTIONS or (node.op in ir.FUNCTIONS and node.op.isalpha() and len(node.op) > 2)
    free = node.op in ("real", "int", "not", "neg", "abs", "min", "max")
    return (0 if free else _CHEAP if dear else 1) + sum(map(_cost, node.args))


def _undefined_as_nan(node: Node) -> Node:
    """An entry that fails a check is then a fault only if some row reads it."""

    def change(part: Node) -> Node | None:
        if part.op != "check":
            return None
        return ir.choose(_undefined_as_nan(part.args[0]), _undefined_as_nan(part.args[1]), _NAN)

    return ir.rewrite(node, change)


_NAN = ir.const(math.nan)
