"""Which entries of a batch are hidden reals: missing, with a `~`, and read by a factor that counts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import combinations

import numpy as np

from fgc.base.arrays import Flags, Integers, Reals
from fgc.base.errors import ModelError, listing
from fgc.compiler.batch import MISSING, Batch, Column
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.evaluate import Evaluator
from fgc.compiler.grounding.families import Families, entries_read
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.ir import hidden_reals as names
from fgc.compiler.ir.program import Program

MOST_LINKED = 3


@dataclass(frozen=True, eq=False)
class HiddenReals:
    """The hidden reals of one batch. `marks` flags them among the cells of each variable that has any."""

    program: Program
    batch: Batch
    marks: Mapping[str, Flags]
    linked: int  # the most that one sum runs over together

    @staticmethod
    def of(program: Program, batch: Batch) -> HiddenReals | None:
        """None if there is none."""
        if not (integrable := names.integrable(program)):
            return None
        columns = batch.columns
        gappy = [n for n in integrable if n not in columns or np.isnan(columns[n].values).any()]
        if not (gappy and batch.count):
            return None
        batch = batch.with_gaps(program.schema)
        inputs = Inputs(batch, {})
        families = Families(program.schema, program.factors, inputs)
        spans = {
            field.name: families.start[field.name][0] + np.arange(len(batch.columns[field.name].values))
            for field in families.fields
            if field.role == "observed"
        }
        parent, reader = _readings(program, families, inputs, gappy)
        missing, hidden, open_to = np.zeros((3, max(families.count, reader.max(initial=0) + 1)), bool)
        for name, span in spans.items():
            missing[span] = np.isnan(batch.columns[name].values)
        open_to[families.children] = True
        parent, reader = (each[(missing & open_to)[parent]] for each in (parent, reader))
        hidden[parent[~missing[reader]]] = True
        while len(more := parent[hidden[reader] & ~hidden[parent]]):  # the missing ancestors of a hidden entry
            hidden[more] = True
        if not (marks := {name: hidden[spans[name]] for name in gappy if hidden[spans[name]].any()}):
            return None
        each = sum(np.diff(np.r_[0, m.cumsum()][batch.columns[name].start]) for name, m in marks.items())
        counted, own = hidden[reader] | ~missing[reader], np.flatnonzero(hidden)
        entries, readers, longest = [parent[counted], own], [reader[counted], own], 1
        for name in {each.child.name for each in program.conditionals if each.row} & marks.keys():
            side = int(np.max(program.schema.fields[name].axes[-1].extent(batch.sizes, batch.domains)))
            cells, longest = np.flatnonzero(marks[name]), max(longest, side)  # its `~` reads all nodes of a row
            entries.append(spans[name][cells])
            readers.append(len(hidden) + spans[name][cells - cells % side])
        linked = max(1 if np.max(each) == 1 else _linked(np.concatenate(entries), np.concatenate(readers)), longest)
        if linked > MOST_LINKED:
            raise _too_many(program, list(marks))
        return HiddenReals(program, batch, marks, linked)

    @cached_property
    def supports(self) -> dict[str, tuple[float, float]]:
        return {name: names.support(self.program, name) for name in self.marks}

    @cached_property
    def compiled(self) -> Compiled:
        """The program in which the nodes are labels."""
        return _compiled(self.program, tuple((name, not marks.all()) for name, marks in self.marks.items()))

    def filled(self, values: Mapping[str, Reals | float]) -> Batch:
        """The batch with those numbers at the hidden entries, as if they were observed."""
        columns = dict(self.batch.columns)
        for name, marks in self.marks.items():
            columns[name] = replace(columns[name], values=columns[name].values.copy())
            columns[name].values[marks] = values[name]
        return replace(self.batch, columns=columns)

    def with_nodes(self, count: int) -> Batch:
        """The batch for `compiled`. A hidden entry holds a number that nothing reads, so that its `~` counts."""
        batch = self.filled(dict.fromkeys(self.marks, 0.0))
        columns, sizes = dict(batch.columns), {**batch.sizes, names.NODES: np.full(batch.count, count)}
        for name, marks in self.marks.items():
            columns[names.row(name)] = Column(np.where(marks, marks.cumsum() - 1, -1), columns[name].start)
            sizes[names.rows(name)] = np.full(batch.count, marks.sum())
            if not marks.all():
                columns[names.node(name)] = Column(np.where(marks, MISSING, 0), columns[name].start)
        return replace(batch, columns=columns, sizes=sizes)


@lru_cache(32)
def _compiled(program: Program, partly: tuple[tuple[str, bool], ...]) -> Compiled:
    return Compiled(names.discretised(program, dict(partly)))


def _readings(program: Program, families: Families, inputs: Inputs, wanted: list[str]) -> Integers:
    """[2, readings]: an entry of those variables, and its reader. That is a child, or a number past all entries."""
    found, free = [np.zeros((2, 0), np.int64)], families.count
    for factor in program.factors:
        parts = factor.conditional.arguments if factor.conditional else (factor.body,)
        if not any(each.op == "data" and each.detail in wanted for part in parts for each in part.walk()):
            continue
        if factor.conditional:
            evaluator, frame, readers = families.instances(factor, factor.conditional)
        else:
            evaluator = Evaluator(inputs, factor.span)
            frame = evaluator.through(evaluator.examples(), factor.steps)
            readers, free = free + np.arange(frame.count), free + frame.count
        for name, rows, cell in (read for part in parts for read in entries_read(evaluator, part, frame.marked())):
            if name in wanted:
                entries = families.start[name][rows.columns["example"]] + cell
                found.append(np.stack([entries, readers[rows.columns["origin"]]]))
    return np.concatenate(found, axis=1)


def _linked(entries: Integers, readers: Integers) -> int:
    """The treewidth plus 1 of the graph in which a reader's entries are a clique; or any number past the limit.

    A graph has treewidth w <= 2 just if it can be emptied by eliminating vertices of degree w or less.
    """
    cliques, neighbours = defaultdict[int, set[int]](set), defaultdict[int, set[int]](set)
    shared = np.bincount(readers)[readers] > 1
    for entry, reader in zip(entries[shared].tolist(), readers[shared].tolist(), strict=True):
        cliques[reader].add(entry)
    for clique in cliques.values():
        if len(clique) > MOST_LINKED:
            return len(clique)
        for entry in clique:
            neighbours[entry] |= clique - {entry}
    for width in range(MOST_LINKED):
        waiting = list(neighbours)
        while waiting:
            if (entry := waiting.pop()) in neighbours and len(neighbours[entry]) <= width:
                waiting += (around := neighbours.pop(entry))
                for other in around:
                    neighbours[other].discard(entry)
                for a, b in combinations(around, 2):
                    neighbours[a].add(b)
                    neighbours[b].add(a)
        if not neighbours:
            return width + 1
    return MOST_LINKED + 1


def _too_many(program: Program, hidden: list[str]) -> ModelError:
    span = next(f.span for f in program.factors if f.conditional and f.conditional.child.name == hidden[-1])
    message = f"more than {MOST_LINKED} hidden entries of {listing(f'`{name}`' for name in hidden)} are linked at once"
    hint = "declare them as a `weight`, whose `~` is then a prior, and draw them with `sample_weights`"
    return ModelError(f"{message}, which is past quadrature", span, hint)
