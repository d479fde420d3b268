"""New values for the variables of some examples, given their data: ancestral sampling.

Variables are drawn in stages, parents first. A stage is one variable, or those that are each other's ancestors. Labels
that depend on each other, along a chain or through factors that are no `~`, are drawn jointly by inference. Any other
stage is drawn in waves, of which each holds the entries whose parents are all drawn.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise

import networkx as nx
import numpy as np

from fgc.base.arrays import Array, Integers, offsets
from fgc.base.errors import ModelError
from fgc.base.team import Team
from fgc.compiler import ir
from fgc.compiler.batch import MISSING, Batch, Column
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.checks import check_labels, weight_shape
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.families import Families, integrated, names_read
from fgc.compiler.grounding.ground import Ground, clamped
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.grounding.layout import Layout
from fgc.compiler.grounding.tables import bad_score
from fgc.compiler.ir import Node
from fgc.compiler.ir.program import Conditional, Factor, Program
from fgc.compiler.ir.unrolling import short_sums_unrolled
from fgc.compiler.schedule.placing import Unscheduled
from fgc.compiler.schedule.proofs import has_sound_families
from fgc.compiler.schema import Axis
from fgc.runtime.core.options import Options
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.core.report import Report
from fgc.runtime.exact.batches import Declined
from fgc.runtime.exact.routes import Router
from fgc.runtime.learning import examples
from fgc.runtime.predictive.ancestry import ancestral_order, family_graph
from fgc.runtime.predictive.readings import as_data, require_families, with_child
from fgc.runtime.queries import inference
from fgc.runtime.queries.forecasts import drawn, in_turn

_BLOCK = 2**15  # instances whose values stay in the processor's cache
_SCORES = 2**22  # of the labels of a block
_CHUNK_STATES = 2**19
_STREAM = 1  # `default_rng(seed)` may have drawn the data, and the noise must not repeat them
_EXACT = Report("exact", True)


@dataclass(frozen=True, eq=False)
class _Stage:
    """Some variables, and the model that holds just their factors."""

    names: tuple[str, ...]
    program: Program
    is_recursive: bool  # whether an entry of them may read another

    @cached_property
    def compiled(self) -> Compiled:
        return Compiled(self.program)

    @cached_property
    def is_chosen(self) -> bool:
        """Whether values that earlier stages draw may choose its instances, or their parents."""
        parts = [step for each in self.program.conditionals for step in each.steps]
        if self.is_recursive:
            parts += [part for each in self.program.conditionals for part in each.arguments]
        return bool(names_read(self.program.schema, *parts) - {*self.names})

    @property
    def is_joint(self) -> bool:
        return self.is_recursive and all(self.program.schema.fields[name].role == "var" for name in self.names)


@lru_cache(32)
def _stages(program: Program) -> list[_Stage]:
    graph, order = family_graph(program), program.random_variables
    if (labels := examples.variable_names(program.schema)) and (program.network or not program.is_directed):
        nx.add_cycle(graph, labels)
    groups, found = nx.condensation(graph), []
    for group in nx.lexicographical_topological_sort(
        groups, lambda g: min(map(order.index, groups.nodes[g]["members"]))
    ):
        names = tuple(sorted(groups.nodes[group]["members"], key=order.index))
        has_labels = any(name in labels for name in names)
        own = tuple(f for f in program.factors if (f.conditional.child.name in names if f.conditional else has_labels))
        for factor in (factor for factor in own if factor.conditional):
            require_families(factor, "draws")
        read = names_read(program.schema, *(part for factor in own for part in (*factor.steps, factor.body)))
        fields = {n: f for n, f in program.schema.fields.items() if f.role == "data" or n in read or n in names}
        part = replace(program, schema=replace(program.schema, fields=fields), factors=own, priors=())
        has_rows = any(each.row for each in part.conditionals)
        found.append(_Stage(names, part, len(names) > 1 or has_rows or graph.has_edge(names[0], names[0])))
    return found


def unrecorded(program: Program) -> str | None:
    """Why the draws are not what a study would record, if they are not."""
    for each in program.conditionals:
        if any(branch.censored for branch in each.branches):
            return f"the model does not say how `{each.child.name}` comes to be censored, so its draws are true values"
    return None


class Simulator:
    """Draws the variables of one batch, under any values of the weights.

    A number that has no `~` keeps the value that the batch gives.
    """

    def __init__(self, compiled: Compiled, known: Parameters, batch: Batch, options: Options) -> None:
        self._program = program = compiled.program
        self._keys, self._options, self._given = known.all_keys(program), options, batch
        batch = replace(batch.with_gaps(program.schema), unseen={})
        inputs, columns = Inputs(batch, self._keys), dict(batch.columns)
        self._shapes = {name: weight_shape(program, name, inputs) for name in program.weights}
        check_labels(compiled, batch.domains)
        if not program.is_directed:
            integrated(program, batch)  # which refuses a number that a score reads
        if not has_sound_families(program):
            Families(program.schema, program.factors, inputs).check()
        for name in examples.variable_names(program.schema):
            start = offsets(batch.cells(program.schema.fields[name].axes).astype(np.int64))
            columns[name] = Column(np.broadcast_to(MISSING, start[-1]), start)
        self._blank, self._stages = replace(batch, columns=columns), _stages(program)
        self._routers = {stage: Router(stage.compiled, self._keys) for stage in self._stages if stage.is_joint}
        self._waves: dict[_Stage, _Waves] = {}

    def complete(self, parameters: Parameters, seed: int) -> tuple[Batch, Report]:
        """The examples with every entry drawn, hidden ones too; and the report of the least exact draw."""
        weights, columns = parameters.arrays(self._program, self._shapes), dict(self._blank.columns)
        batch, report = replace(self._blank, columns=columns), _EXACT
        for number, stage in enumerate(self._stages):
            random = np.random.default_rng([seed, _STREAM, number])
            own = replace(
                batch, columns={name: c for name, c in columns.items() if name in stage.program.schema.fields}
            )
            values = self._by_schedule(stage, own, weights, random) if stage.is_joint else None
            if values is None and stage.is_joint and (stage.program.network or not self._program.is_directed):
                values, report = self._on_ground(stage, own, weights, random)
            elif values is None:
                if stage not in self._waves or stage.is_chosen:
                    self._waves[stage] = _Waves(stage, Inputs(_undecided(own, stage.names), self._keys))
                values = self._waves[stage].drawn(own, weights, random)
            columns |= {name: Column(each, columns[name].start) for name, each in values.items()}
        return batch, report

    def with_gaps(self, complete: Batch) -> Batch:
        """The complete batch, without the entries that the given examples lack."""
        if doubt := unrecorded(self._program):  # under the examples' own marks of censoring, they would bias a fit
            raise ModelError(doubt, hint="`complete=True` gives those values, which you can then censor")
        columns = dict(complete.columns)
        for name in self._program.random_variables:
            if (given := self._given.columns.get(name)) is None:
                del columns[name]
                continue
            gap = np.nan if given.values.dtype.kind == "f" else MISSING
            if (gaps := np.isnan(given.values) if given.values.dtype.kind == "f" else given.values == MISSING).any():
                columns[name] = Column(np.where(gaps, gap, columns[name].values), given.start)
        return replace(complete, columns=columns)

    def _by_schedule(
        self, stage: _Stage, batch: Batch, weights: Weights, random: np.random.Generator
    ) -> Mapping[str, Integers] | None:
        try:
            engine = self._routers[stage].scheduled(batch, self._options, stage.names, hidden=stage.names)
            states, log_z = engine.draws(weights, 1, int(random.integers(2**63)), Team(self._options.threads))
        except (Unscheduled, Declined):
            return None
        return {name: states[name][0] for name in stage.names} if log_z.min(initial=0) > -np.inf else None

    def _on_ground(
        self, stage: _Stage, batch: Batch, weights: Weights, random: np.random.Generator
    ) -> tuple[Mapping[str, Array], Report]:
        found, reports = {name: [np.zeros(0, np.int64)] for name in stage.names}, [_EXACT]
        for numbers in examples.pieces(examples.states(stage.program.schema, batch), _CHUNK_STATES):
            ground = Ground(stage.compiled, batch.take(numbers), self._keys)
            problem = clamped(ground.problem(weights, Team(self._options.threads)), *ground.layout.observed())
            result = inference.sample(problem, 1, replace(self._options, seed=int(random.integers(2**63))))
            reports.append(result.report)
            for name, pieces in found.items():
                pieces.append(result.states[0, ground.layout.span(name)].astype(np.int64))
        values = {name: np.concatenate(pieces) for name, pieces in found.items()}
        return values, min(reports, key=lambda report: (report.converged, report.exact))


def _undecided(batch: Batch, names: tuple[str, ...]) -> Batch:
    """The batch with gaps for the numbers of those names, so that their old values choose no branch."""
    columns = {name: c for name, c in batch.columns.items() if name in names and c.values.dtype.kind == "f"}
    gaps = {name: Column(np.broadcast_to(np.nan, len(c.values)), c.start) for name, c in columns.items()}
    return replace(batch, columns={**batch.columns, **gaps})


class _Law:
    """One `~`, with its instances in the order of their waves."""

    def __init__(self, factor: Factor, frame: Frame, cells: Integers, known: list[str]) -> None:
        assert factor.conditional
        self.factor, self.frame, self.cells, self._known = factor, frame, cells, known
        self.child = factor.conditional.child
        branches = [
            replace(each, arguments=tuple(map(self._as_data, each.arguments)), condition=self._as_data(each.condition))
            for each in factor.conditional.branches
        ]
        self._conditional: Conditional = replace(factor.conditional, branches=tuple(branches))
        self._scores: list[Node] = []  # of each label

    def _as_data(self, node: Node) -> Node:
        unfrozen = ir.rewrite(short_sums_unrolled(node), lambda part: part.args[0] if part.op == "frozen" else None)
        return as_data(unfrozen, self._known)

    def drawn(self, evaluator: Evaluator, frame: Frame, random: np.random.Generator) -> Array:
        evaluator.span = self.factor.span
        if not isinstance(self.child.type, Axis):
            return drawn(self._conditional, evaluator, frame, random)
        counts = evaluator.value(ir.count(self.child.type), frame)
        scores = np.full((int(np.max(counts)), frame.count), -np.inf)
        for label in range(len(self._scores), len(scores)):
            self._scores.append(self._as_data(with_child(self.factor.body, self._conditional, ir.const(label))))
        for label, row in enumerate(scores):
            rows = np.flatnonzero(counts > label) if label >= np.min(counts) else None
            row[slice(None) if rows is None else rows] = evaluator.value(
                self._scores[label], frame if rows is None else frame.take(rows)
            )
        totals = np.exp(scores, out=scores)
        for before, row in pairwise(totals):
            row += before
        if not (sound := (totals[-1] > 0) & (totals[-1] < np.inf)).all():
            raise bad_score(self.factor, evaluator.place(frame, int(sound.argmin())))
        return np.asarray((totals[:-1] <= random.random(frame.count) * totals[-1]).sum(axis=0))


class _Waves:
    """The instances of a stage, in blocks that each come after all their parents."""

    def __init__(self, stage: _Stage, inputs: Inputs) -> None:
        schema, self._stage, self._keys = stage.program.schema, stage, inputs.keys
        families, known = Families(schema, stage.program.factors, inputs), examples.variable_names(schema)
        self._laws, depths = list[_Law](), list[Integers]()
        instances = [families.instances(*pair)[1:] for pair in families.factors]
        if stage.is_recursive:
            arcs = families.arcs([(factor, in_turn(conditional)) for factor, conditional in families.factors])
            depth = ancestral_order(arcs, families.count, np.concatenate([each for _, each in instances]))[1]
        for (factor, conditional), (frame, children) in zip(families.factors, instances, strict=True):
            if stage.is_recursive:
                order = np.argsort(depth[children], kind="stable")
                frame, children = frame.take(order), children[order]
                depths.append(depth[children])
            self._laws.append(_Law(factor, frame, children - families.start[conditional.child.name][0], known))
        levels = np.arange(max((each.max(initial=0) for each in depths), default=0) + 2)
        each = [np.searchsorted(own, levels) for own in depths] or [
            np.array([0, law.frame.count]) for law in self._laws
        ]
        self._bounds = np.array(each, np.int64).reshape(len(self._laws), len(levels))

    def drawn(self, batch: Batch, weights: Weights, random: np.random.Generator) -> dict[str, Array]:
        values = {name: self._undrawn(name, batch, random) for name in self._stage.names}
        columns = {**batch.columns, **{name: Column(each, batch.columns[name].start) for name, each in values.items()}}
        evaluator = Evaluator(Inputs(replace(batch, columns=columns), self._keys, weights))  # it sees each new value
        for law, rows in self._blocks(batch):
            values[law.child.name][law.cells[rows]] = law.drawn(evaluator, law.frame.take(rows), random)
        return values

    def _undrawn(self, name: str, batch: Batch, random: np.random.Generator) -> Array:
        """The entries that have no `~`, with gaps at the others. Such a label is uniform."""
        field, column = self._stage.program.schema.fields[name], batch.columns[name]
        values, orphans = np.array(column.values), np.ones(len(column.values), bool)
        for law in (law for law in self._laws if law.child is field):
            orphans[law.cells] = False
        if not isinstance(field.type, Axis):
            values[~orphans] = np.nan
            return values
        if not (counts := batch.cells([field.type])).all():
            Layout(self._stage.program.schema, batch)  # which says that it has no label to take
        if orphans.any():
            values[orphans] = random.integers(counts.astype(np.int64).repeat(np.diff(column.start))[orphans])
        return values

    def _blocks(self, batch: Batch) -> Iterator[tuple[_Law, Integers]]:
        types = (law.child.type for law in self._laws)
        labels = (batch.cells([each]).max(initial=1) if isinstance(each, Axis) else 1 for each in types)
        sizes = [int(np.clip(_SCORES // count, 1, _BLOCK)) for count in labels]
        for wave, number in zip(*np.nonzero(np.diff(self._bounds).T), strict=True):
            first, stop = self._bounds[number, wave : wave + 2].tolist()
            size = sizes[number]
            for begin in range(first, stop, size):
                yield self._laws[number], np.arange(begin, min(begin + size, stop))
