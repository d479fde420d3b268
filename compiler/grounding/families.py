"""The arcs of a model's `~` factors on the ground, from each parent entry to its child; and the checks on them."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from fgc.base.arrays import Flags, Integers, offsets
from fgc.base.errors import DataError, ModelError
from fgc.compiler import ir
from fgc.compiler.batch import Batch, intervention
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Conditional, Factor, Program
from fgc.compiler.schema import Field, Schema, spelling

NEVER_SUMMED = (
    "an entry that is read may be missing only if it is a `real` with a `~`, which the exact likelihood, `marginals`, "
    "`filter`, `map`, `expect` and `sample` integrate out"
)
_SHOWN = 8  # entries of a cycle


def _not_intervened(conditional: Conditional, batch: Batch) -> list[Node]:
    """The guard, if one is needed, that drops the instances whose child was set by an intervention."""
    if (key := intervention(conditional.child.name)) not in batch.columns:
        return []
    address = ir.apply("+", Node("start", ir.INT, (), key), conditional.cell)
    return [ir.apply("not", ir.load(Node("data", ir.BOOL, (), key), address))]


def unless_set(factor: Factor, batch: Batch) -> list[Node]:
    """The guard that a factor's own steps lack, if its child has labels and was set by an intervention."""
    conditional = factor.conditional
    return _not_intervened(conditional, batch) if conditional and conditional.child.role == "var" else []


def entries_read(evaluator: Evaluator, node: Node, frame: Frame) -> Iterator[tuple[str, Frame, Integers]]:
    """For each reading of a variable or of data: (its name, the rows that read it, the cell within their example)."""
    match node:
        case _ if not (frame.count and (node.states or node.reads_data)):
            pass
        case Node("state", (cell, *_)):
            yield node.detail.name, frame, frame.full(evaluator.value(cell, frame))
            yield from entries_read(evaluator, cell, frame)
        case Node("load", (Node("data") as array, address)) if address.is_static:
            cell = ir.apply("-", address, Node("start", ir.INT, (), array.detail))
            yield array.detail, frame, frame.full(evaluator.value(cell, frame))
            yield from entries_read(evaluator, address, frame)
        case Node("check", (_, value)):
            yield from entries_read(evaluator, value, frame)
        case Node("if", (test, then, otherwise)) if test.is_static and test.indices <= frame.columns.keys():
            yield from entries_read(evaluator, test, frame)
            undecided = _reads_gap(evaluator, test, frame)  # such a row may take either branch
            decided = frame.take(np.flatnonzero(~undecided)) if undecided.any() else frame
            for branch, condition in ((then, test), (otherwise, ir.apply("not", test))):
                yield from entries_read(evaluator, branch, evaluator.through(decided, [condition]))
                yield from entries_read(evaluator, branch, frame.take(np.flatnonzero(undecided)))
        case _ if node.op in ir.REDUCTIONS:
            yield from read_by_steps(evaluator, node.args[:-1], node.args[-1], frame)
        case _:
            for argument in node.args:
                yield from entries_read(evaluator, argument, frame)


def read_by_steps(
    evaluator: Evaluator, steps: Sequence[Node], body: Node, frame: Frame
) -> Iterator[tuple[str, Frame, Integers]]:
    """`entries_read` of a body within loops and guards; and of those, if the data have gaps."""
    for at, step in enumerate(steps if evaluator.inputs.batch.gaps else ()):
        if step.reads_data:
            yield from entries_read(evaluator, step, evaluator.through(frame, steps[:at]))
    yield from entries_read(evaluator, body, evaluator.through(frame, steps))


def _reads_gap(evaluator: Evaluator, test: Node, frame: Frame) -> Flags:
    """[rows]: whether a static expression reads a missing entry of a `real` or `int` variable."""
    found = np.zeros(frame.count, bool)
    for name, rows, cell in entries_read(evaluator, test, frame.marked()) if test.fallible else ():
        column = evaluator.inputs.batch.columns[name]
        found[rows.columns["origin"][np.isnan(column.values[column.start[rows.columns["example"]] + cell])]] = True
    return found


def names_read(schema: Schema, *nodes: Node) -> set[str]:
    """The variables, of any type."""
    read = {
        p.detail.name if p.op == "state" else p.detail for n in nodes for p in n.walk() if p.op in ("state", "data")
    }
    return {name for name in read if name in schema.fields and schema.fields[name].role != "data"}


def integrated(program: Program, batch: Batch) -> Batch:
    """`without_evidence`, for Z. A `~` of a `real` or `int` variable integrates to 1 if no other kind reads it."""
    for factor in (f for f in program.factors if not (f.conditional and f.conditional.child.role == "observed")):
        for name in sorted(names_read(program.schema, factor.body).intersection(program.densities)):
            hint = f"make every factor a `~`, or drop the `~` of `{name}` to condition on it"
            raise ModelError(
                f"`{name}` has a `~` and this factor reads it, so Z would be an integral", factor.span, hint
            )
    return without_evidence(program, batch)


def without_evidence(program: Program, batch: Batch) -> Batch:
    """The batch with no labels, and without the `~` of `real` and `int` variables, whose values are then mere data."""
    labelled = [name for name, field in program.schema.fields.items() if field.role == "var"]
    return batch.without(labelled).intervening(program.schema, dict.fromkeys(program.densities, True))


class Families:
    """Entries are numbered by name, then by example, then in C order: first the discrete ones, in `Layout`'s order."""

    def __init__(self, schema: Schema, factors: Sequence[Factor], inputs: Inputs) -> None:
        self._schema, self._inputs, batch = schema, inputs, inputs.batch
        self.factors = [(factor, factor.conditional) for factor in factors if factor.conditional]
        self.fields: list[Field] = [f for role in ("var", "observed") for f in schema.fields.values() if f.role == role]
        self.cells = np.array([batch.cells(field.axes) for field in self.fields], np.int64).reshape(-1, batch.count)
        self._starts = offsets(self.cells.ravel())
        self.start = dict(zip((f.name for f in self.fields), self._starts[:-1].reshape(self.cells.shape), strict=True))
        self.count = int(self._starts[-1])

    def instances(self, factor: Factor, conditional: Conditional) -> tuple[Evaluator, Frame, Integers]:
        """A factor's instances, with the child of each. Those whose child is missing are among them."""
        evaluator = Evaluator(self._inputs, factor.span)
        frame = evaluator.through(
            evaluator.examples(), [*conditional.steps, *_not_intervened(conditional, self._inputs.batch)]
        )
        first = self.start[conditional.child.name][frame.columns["example"]]
        return evaluator, frame, frame.full(first + evaluator.value(conditional.cell, frame))

    @cached_property
    def children(self) -> Integers:
        """The entries that have a `~`. One that has two is an error."""
        each = [self.instances(*pair)[2] for pair in self.factors]
        children = np.concatenate([np.zeros(0, np.int64), *each])
        ordered = np.sort(children, kind="stable")
        for entry in ordered[1:][ordered[1:] == ordered[:-1]][:1].tolist():
            holders = [factor for (factor, _), some in zip(self.factors, each, strict=True) if entry in some]
            hint = f"the other is on line {holders[0].span.line}; narrow one with a range or a guard"
            hint = hint if len(holders) > 1 else "each instance of the factor needs a child of its own"
            raise ModelError(f"`{self.name(entry)}` has more than one `~`", holders[-1].span, hint)
        return children

    def orphans(self) -> Integers:
        """[discrete variables, examples]: how many entries have no `~`."""
        runs = np.searchsorted(self._starts, self.children, "right") - 1
        found: Integers = self.cells - np.bincount(runs, minlength=self.cells.size).reshape(self.cells.shape)
        return found[: sum(field.role == "var" for field in self.fields)]

    def arcs(self, factors: Sequence[tuple[Factor, Conditional]] | None = None) -> Integers:
        """[2, arcs]: parents and children."""
        found = [np.zeros((2, 0), np.int64)]
        for factor, conditional in self.factors if factors is None else factors:
            evaluator, frame, children = self.instances(factor, conditional)
            for argument in conditional.arguments:
                for name, rows, cell in entries_read(evaluator, argument, frame.marked()):
                    if name in self.start:
                        parents = self.start[name][rows.columns["example"]] + cell
                        found.append(np.stack([parents, children[rows.columns["origin"]]]))
        return np.concatenate(found, axis=1)

    def check(self) -> None:
        """Refuses a second `~` for an entry, and a cycle. Only names that are their own ancestors can have one."""
        if not len(self.children):
            return
        parents = [names_read(self._schema, *conditional.arguments) for _, conditional in self.factors]
        names: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        for (_, conditional), read in zip(self.factors, parents, strict=True):
            names.add(conditional.child.name, *read - {conditional.child.name})
        try:
            names.prepare()
            parent, child = self.arcs(
                [f for f, read in zip(self.factors, parents, strict=True) if f[1].child.name in read]
            )
            within = np.equal(*(np.searchsorted(self._starts, ends, "right") for ends in (parent, child)))
            parent, child = parent[within], child[within]
        except graphlib.CycleError:
            parent, child = self.arcs()
        if not (parent < child).all() and (cycle := _cycle(parent, child, self.count)):
            path = [self.name(entry) for entry in cycle[:_SHOWN]] + ["..."] * (len(cycle) > _SHOWN)
            factor = next(pair[0] for pair in self.factors if cycle[0] in self.instances(*pair)[2])
            hint = "no entry can be its own ancestor; for a mutual influence, write a `factor` without `~`"
            raise ModelError(f"the `~` factors form a cycle: {' -> '.join([*path, path[0]])}", factor.span, hint)

    def check_gaps(self, factors: Sequence[Factor]) -> None:
        """Refuses a missing entry of a `real` or `int` variable that an instance of a factor reads."""
        batch = self._inputs.batch
        gaps = {f.name for f in self.fields if f.role == "observed" and np.isnan(batch.columns[f.name].values).any()}
        for factor in factors if gaps else ():
            parts = factor.conditional.arguments if factor.conditional else (factor.body,)
            if not gaps & names_read(self._schema, *parts):
                continue
            evaluator = Evaluator(self._inputs, factor.span)
            guard = unless_set(factor, batch)
            frame = evaluator.through(evaluator.examples(), [*factor.steps, *guard])
            for name, rows, cell in (read for part in parts for read in entries_read(evaluator, part, frame)):
                if name not in gaps:
                    continue
                example, column = rows.full(rows.columns["example"]), batch.columns[name]
                for row in np.flatnonzero(np.isnan(column.values[column.start[example] + cell]))[:1]:
                    where = f" in {batch.place(int(example[row]))}" * (batch.count > 1)
                    entry = self.name(int(self.start[name][example[row]] + cell[row]))
                    raise DataError(f"`{entry}` is missing{where}, and this factor reads it", factor.span, NEVER_SUMMED)

    def name(self, entry: int) -> str:
        """Such as "y[3]"."""
        batch, run = self._inputs.batch, int(np.searchsorted(self._starts, entry, "right")) - 1
        field, cell, labels = self.fields[run // batch.count], entry - int(self._starts[run]), list[str]()
        for axis in reversed(field.axes):
            along = axis.labels_for(batch.sizes_of(run % batch.count), batch.domains)
            cell, at = divmod(cell, len(along))
            labels.insert(0, spelling(along[at]))
        return field.name + (f"[{', '.join(labels)}]" if labels else "")


def _cycle(parent: Integers, child: Integers, count: int) -> list[int]:
    """The entries of one, each a parent of the next; or none."""
    from scipy.sparse import csgraph, csr_array

    if (parent == child).any():
        return [int(parent[(parent == child).argmax()])]
    graph = csr_array((np.ones(len(parent)), (parent, child)), shape=(count, count))
    component = csgraph.connected_components(graph, connection="strong")[1]
    for arc in np.flatnonzero(component[parent] == component[child])[:1]:
        before, path = csgraph.breadth_first_order(graph, child[arc])[1], [int(parent[arc])]
        while path[-1] != child[arc]:
            path.append(int(before[path[-1]]))
        return [path[0], *path[:0:-1]]
    return []


def check_without_data(program: Program) -> None:
    """`Families.check` for the factors of one instance that need no example. The rest wait for one."""
    schema, alone = program.schema, []
    for factor in (f for f in program.factors if f.conditional and not f.conditional.steps):
        if not (factor.body.reads_data or factor.body.is_global):
            alone.append(factor)
    if alone and not schema.sizes and not any(axis.open for axis in program.axes.values()):
        Families(schema, alone, Inputs(Batch(1, {}, {}), {})).check()
