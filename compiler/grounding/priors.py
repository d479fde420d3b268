"""A program's priors on the ground: the log density of all weights, and which entries it covers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from fgc.base.arrays import Flags, Integers
from fgc.base.errors import ModelError
from fgc.base.team import Team
from fgc.compiler import ir
from fgc.compiler.batch import Batch
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.calls import Weights, prepared
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Factor, Program
from fgc.compiler.schema import Domains, Schema, spelling

_FEW = 100_000  # entries, whose check does not hold up compiling


class Priors:
    """The priors, as the one factor of a model without variables, so theta sums to log p(weights).

    `sizes` are those that shape weights. Entries are numbered through all weights that the priors name, in C order.
    """

    def __init__(self, program: Program, sizes: Mapping[str, int], domains: Domains) -> None:
        self._program, self._team = program, Team(1)
        for prior in program.priors:
            read = {part.detail for node in prior.parts for part in node.walk() if part.op == "size"}
            for size in read - sizes.keys():
                raise ModelError(f"a prior cannot read `{size}`, which may differ between examples", prior.span)
        sums = (ir.reduce("sum", p.steps, p.score) if p.steps else p.score for p in program.priors)
        factor = Factor(None, program.priors[0].span, (), reduce(partial(ir.apply, "+"), sums), whole=True)
        names = ir.weights_in(*(node for prior in program.priors for node in prior.parts))
        self.weights = {name: program.weights[name] for name in names}
        alone = replace(program, schema=Schema({}, dict.fromkeys(sizes)), weights=self.weights, factors=(factor,))
        batch = Batch(1, {name: np.array([size]) for name, size in sizes.items()}, {}, domains=domains)
        self.ground = Ground(Compiled(alone), batch, {})
        self._entries, count = {}, 0
        for name, shape in self.ground.shapes.items():
            own = count + np.arange(np.prod(shape, dtype=int)).reshape(shape)
            self._entries[name] = np.minimum(own, own.swapaxes(-1, -2)) if self.weights[name].symmetric else own
            count += own.size
        self._covered = self._checked(count)

    def log_density(self, weights: Weights, gradient: Weights, scale: float = 1.0) -> float:
        """Adds its gradient, times `scale`. Raises UndefinedScore if an argument is out of its range."""
        weights = prepared(weights)
        value = float(self.ground.fill(weights, self._team).sum())
        self.ground.pull(np.full(self.ground.size, scale), gradient, self._team, weights)
        return value

    def lacking(self, name: str, free: Flags) -> str | None:
        """The weight, or the first of those entries of it, that has no prior."""
        if name not in self._entries:
            return name if free.any() else None
        held = self._covered[entries := self._entries[name][free]]
        return None if held.all() else self._title(int(entries[~held][0])) if held.any() else name

    def _checked(self, count: int) -> Flags:
        """[entries]: which have a prior. None may have two, or be its own ancestor."""
        covered, arcs = np.zeros(count, np.int64), [np.zeros((2, 0), np.int64)]
        for prior in self._program.priors:
            evaluator = Evaluator(self.ground.inputs, prior.span)
            frame = evaluator.through(evaluator.examples(), (*prior.steps, *prior.row))
            child = self._read(evaluator, prior.child, frame)
            np.add.at(covered, child, 1)
            for entry in np.flatnonzero(covered > 1)[:1].tolist():
                halves = self.weights[prior.child.detail].symmetric
                hint = "the halves of a symmetric weight are one: add `if i <= j`" if halves else None
                raise ModelError(f"`{self._title(entry)}` has two priors", prior.span, hint)
            for node in prior.arguments:
                arcs += self._arcs(evaluator, node, Frame(frame.count, {**frame.columns, "child": child}))
        self._refuse_cycle(np.concatenate(arcs, axis=1))
        return covered > 0

    def _read(self, evaluator: Evaluator, weight: Node, frame: Frame) -> Integers:
        entries: Integers = self._entries[weight.detail].ravel()[frame.full(evaluator.value(weight.args[0], frame))]
        return entries

    def _arcs(self, evaluator: Evaluator, node: Node, frame: Frame) -> Iterator[Integers]:
        """[2, arcs]: from each entry that the expression reads, to the frame's child."""
        if node.op == "weight":
            yield np.stack([self._read(evaluator, node, frame), frame.columns["child"]])
        elif node.op in ir.REDUCTIONS and node.weighted:
            yield from self._arcs(evaluator, node.args[-1], evaluator.through(frame, node.args[:-1]))
        elif node.op == "if" and not node.args[0].weighted:
            for test, branch in ((node.args[0], node.args[1]), (ir.apply("not", node.args[0]), node.args[2])):
                yield from self._arcs(evaluator, branch, evaluator.through(frame, [test]))
        elif node.weighted and node.op != "child":
            for argument in node.args:
                yield from self._arcs(evaluator, argument, frame)

    def _refuse_cycle(self, arcs: Integers) -> None:
        if not arcs.size:
            return
        import networkx as nx

        graph: nx.DiGraph[int] = nx.DiGraph(arcs.T.tolist())
        if not nx.is_directed_acyclic_graph(graph):
            cycle = [self._title(arc[0]) for arc in nx.find_cycle(graph)]
            last = next(p for p in self._program.priors if p.child.detail == cycle[0].partition("[")[0])
            raise ModelError(f"the priors form a cycle: {' -> '.join([*cycle, cycle[0]])}", last.span)

    def _title(self, entry: int) -> str:
        name = next(name for name, entries in self._entries.items() if entry in entries)
        batch, at = self.ground.batch, np.argwhere(self._entries[name] == entry)[0].tolist()
        axes = (axis.labels_for(batch.sizes_of(0), batch.domains) for axis in self.weights[name].label_axes)
        return name + f"[{', '.join(spelling(labels[k]) for labels, k in zip(axes, at, strict=True))}]" * bool(at)


def check_without_data(program: Program) -> None:
    """Checks the priors, as far as the shapes of the weights are known without examples."""
    nodes = [node for prior in program.priors for node in prior.parts]
    axes = [axis for name in ir.weights_in(*nodes) for axis in program.weights[name].label_axes]
    waits = any(part.op in ("size", "count") for node in nodes for part in node.walk())
    if waits or program.open_labels or any(axis.sizes or axis.open for axis in axes):
        return
    if sum(math.prod(program.weights[name].shape({}, {})) for name in ir.weights_in(*nodes)) <= _FEW:
        Priors(program, {}, {})
