"""Which gaps in `data` the likelihood needs.

A `~` sums to 1 over a child that is missing and that nothing observed depends on, whatever its arguments are. So any
value can stand in a gap that only such factors read. Those children, and theirs, then have no known distribution.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fgc.base.arrays import Flags, Integers, offsets
from fgc.base.errors import DataError
from fgc.compiler import ir
from fgc.compiler.batch import MISSING, Batch, Column
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.families import Families, entries_read, read_by_steps
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Factor
from fgc.compiler.schema import Schema


def traced(schema: Schema, factors: Sequence[Factor], batch: Batch) -> tuple[dict[str, Flags], dict[str, Column]]:
    """(by data: the gaps that are needed; by variable: the entries whose distribution depends on some gap)."""
    inputs = Inputs(batch.with_gaps(schema), {})
    families, needed = Families(schema, factors, inputs), {n: np.zeros_like(c.values) for n, c in batch.gaps.items()}
    counts = np.zeros(families.count, bool)
    readers: list[tuple[str, Integers, Integers]] = []  # (data, gaps, their children)
    for name in (name for name in families.start if name in batch.columns):
        values = batch.columns[name].values
        given = ~np.isnan(values) if values.dtype.kind == "f" else values != MISSING
        counts[families.start[name][0] + np.flatnonzero(given)] = True
    for factor in factors:
        evaluator, own = Evaluator(inputs, factor.span), factor.conditional
        steps, body = (own.steps, own.cell) if own else (factor.steps, _for_all_states(factor.body, needed))
        for name, rows, cell in read_by_steps(evaluator, steps, body, evaluator.examples()):
            if name in needed:
                needed[name][_gaps_among(batch, name, rows, cell)[1]] = True
            elif name in families.start:
                counts[families.start[name][rows.columns["example"]] + cell] = True
        if own:
            _, frame, children = families.instances(factor, own)
            for argument in own.arguments:
                for name, rows, cell in entries_read(evaluator, _for_all_states(argument, needed), frame.marked()):
                    if name in needed:
                        hits, gaps = _gaps_among(batch, name, rows, cell)
                        readers.append((name, gaps, children[rows.columns["origin"][hits]]))
    (parent, child), unknown = families.arcs(), np.zeros(families.count, bool)
    counts = _reached(counts, child, parent)
    for name, gaps, children in readers:
        needed[name][gaps[counts[children]]] = unknown[children] = True
    unknown, found = _reached(unknown, parent, child), {}
    for field, cells in zip(families.fields, families.cells, strict=True):
        if (marks := unknown[families.start[field.name][0] :][: cells.sum()]).any():
            found[field.name] = Column(marks, offsets(cells))
    return needed, found


def unanswerable(name: str, place: str | None = None) -> DataError:
    message = f"the answer for `{name}` depends on data that is missing" + (f" in {place}" if place else "")
    return DataError(message, hint="ask about other targets, or give the data")


def refuse_gaps(factor: Factor, inputs: Inputs) -> None:
    """Refuses a quantity that reads an entry in the batch's `gaps`."""
    batch, evaluator = inputs.batch, Evaluator(inputs, factor.span)
    body = _for_all_states(factor.body, batch.gaps)
    for name, rows, cell in read_by_steps(evaluator, factor.steps, body, evaluator.examples()) if batch.gaps else ():
        if name in batch.gaps and len(_gaps_among(batch, name, rows, cell)[0]):
            raise unanswerable(name)


def without_labels(batch: Batch, examples: Flags, names: Mapping[str, Integers]) -> Batch:
    """The batch with those variables, whose cells by example are given, missing and unknown in the marked examples."""
    columns, gaps = dict(batch.columns), dict(batch.gaps)
    for name, cells in names.items():
        marks = examples.repeat(cells)
        gaps[name] = Column(marks | gaps[name].values if name in gaps else marks, offsets(cells))
        if (column := columns.get(name)) is not None:
            values = np.where(marks, np.nan if column.values.dtype.kind == "f" else MISSING, column.values)
            columns[name] = replace(column, values=values)
    return replace(batch, columns=columns, gaps=gaps, left_out=examples)


def _gaps_among(batch: Batch, name: str, rows: Frame, cell: Integers) -> tuple[Integers, Integers]:
    """(the rows that read a gap, its place in the column). No state that is allowed reads a cell out of range."""
    marks, example = batch.gaps[name], rows.full(rows.columns["example"])
    at = marks.start[example] + cell
    hits = np.flatnonzero((cell >= 0) & (at < marks.start[example + 1]))
    hits = hits[marks.values[at[hits]]]
    return hits, at[hits]


def _for_all_states(node: Node, names: Collection[str]) -> Node:
    """The node with a sum over the labels of each variable that subscripts that data."""

    def change(part: Node) -> Node | None:
        if not (part.op == "load" and part.args[0].op == "data" and part.args[0].detail in names and part.states):
            return None
        indices = {state: ir.index("") for state in ir.slots(part)}
        loops = tuple(ir.loop(index, ir.ZERO, ir.count(state.detail.type)) for state, index in indices.items())
        each = ir.reduce("sum", loops, ir.unchecked(ir.substitute(part, indices)))
        return Node("+", part.type, (each, *(Node("neg", ir.INT, (ir.rewrite(s, change),)) for s in indices)))

    return ir.rewrite(node, change)


def _reached(marked: Flags, tail: Integers, head: Integers) -> Flags:
    """The marked entries, and all that a path of arcs leads to from one."""
    from scipy.sparse import csgraph, csr_array

    root, first = len(marked), np.flatnonzero(marked)
    ends = np.append(tail, np.full(len(first), root)), np.append(head, first)
    graph, found = csr_array((np.ones(len(ends[0])), ends), shape=(root + 1, root + 1)), np.zeros(root + 1, bool)
    found[csgraph.breadth_first_order(graph, root, return_predecessors=False)] = True
    return found[:root]
