"""A part of the training set, with its own feature vocabulary. Corpora and minibatches are made of these."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fgc.base.arrays import Array, Flags, Integers, Reals, binned
from fgc.base.errors import DataError, ImpossibleError
from fgc.base.team import Team
from fgc.compiler import ir
from fgc.compiler.batch import MISSING, Batch
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.grounding import instances
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.checks import weight_shape
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.grounding.hidden_reals import HiddenReals
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.ir.program import Program
from fgc.compiler.problem import Problem
from fgc.runtime.core import scoring
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.exact.quadrature import completed
from fgc.runtime.exact.routes import Router, router_for
from fgc.runtime.learning import examples
from fgc.runtime.learning.feature_counts import Entries, FeatureCounts, reach

_PART_STATES = 2**20  # whose scores, beliefs and weights' rows stay in the processor's cache
_CHUNK_SLOTS = 2**20  # of repeated inputs that are on the ground at once


class ForbiddenExample(DataError, ImpossibleError):
    """An example's probability is 0 under any weights."""


@dataclass(frozen=True, eq=False)
class Labelled:
    """Examples on the ground, with their labels as `Layout.observed` gives them."""

    ground: Ground
    examples: Integers  # their numbers in the part
    weights: Reals
    states: Integers
    ruled_out: Integers
    complete: Flags  # [examples]: whether every label is known


class Part:
    """`inputs` holds one example for each distinct input: the `firsts` of the groups, whose weights are `totals`.

    A directed model has no log Z to share, so only examples that are equal in their labels too are one group.
    """

    left_out = 0  # incomplete examples, which the first part of a batch counts

    def __init__(
        self, compiled: Compiled, batch: Batch, weights: Reals, groups: tuple[Integers, Integers] | None = None
    ) -> None:
        self.compiled, self.batch, self.weights, program = compiled, batch, weights, compiled.program
        self.firsts, self.group = groups or _groups(program, batch)
        distinct = len(self.firsts) == batch.count
        self.inputs = batch if distinct else batch.take(self.firsts)
        self.totals = weights if distinct else binned(self.group, weights)
        self.keys = Parameters().all_keys(program)
        self.keys = self.ground.keys if self.keys else {}  # only the instances tell which keys are read
        inputs = Inputs(self.inputs, self.keys)
        self.shapes = {name: weight_shape(program, name, inputs) for name in program.weights}
        self._on_nodes: dict[int, Part] = {}

    @cached_property
    def ground(self) -> Ground:
        """The ground of the `inputs`. The exact likelihood of plates and scans does without it."""
        return Ground(self.compiled, self.inputs, self.keys, grow=True)

    @cached_property
    def is_complete(self) -> bool:
        """Whether every variable with labels has one in every example."""
        return bool(examples.complete(self.compiled.program.schema, self.batch).all())

    @cached_property
    def reals(self) -> HiddenReals | None:
        """The hidden reals of the examples that a likelihood sums over."""
        return HiddenReals.of(self.compiled.program, self.inputs if self.compiled.program.is_directed else self.batch)

    def on_nodes(self, count: int) -> Part:
        """The examples of `reals`, with that many nodes for the labels of each hidden real."""
        assert self.reals is not None
        if count not in self._on_nodes:
            shares = self.totals if self.compiled.program.is_directed else self.weights
            self._on_nodes[count] = Part(self.reals.compiled, self.reals.with_nodes(count), shares)
        return self._on_nodes[count]

    @cached_property
    def completed(self) -> Part:
        """The part with arbitrary numbers for hidden reals, so that a ground can tell what reads what."""
        return Part(self.compiled, completed(self.compiled.program, self.batch), self.weights) if self.reals else self

    def forget_ground(self) -> None:
        vars(self).pop("ground", None)

    @cached_property
    def router(self) -> Router:
        return router_for(self.compiled, self.keys)

    def zeros(self) -> dict[str, Reals]:
        return {name: np.zeros(shape) for name, shape in self.shapes.items()}

    def problem(self, team: Team, ground: Ground | None = None) -> Problem:
        """The problem of the linear terms, at weights of 0. The states that it forbids are forbidden at any."""
        return (ground or self.ground).problem(self.zeros(), team, linear_only=True)

    def labelled(self) -> Iterator[Labelled]:
        """Every example once: first those of `ground`, then the repeated inputs, grounded a chunk at a time."""
        if self.compiled.program.is_directed:
            yield replace(self._labelled(self.ground, self.firsts), weights=self.totals)
            return
        yield self._labelled(self.ground, self.firsts)
        graph, circuit = self.ground.graph, self.ground.circuit
        rest = np.flatnonzero(self.firsts[self.group] != np.arange(self.batch.count))
        if not len(rest):
            return
        rest = rest[np.argsort(examples.complete(self.compiled.program.schema, self.batch)[rest], kind="stable")]
        slots = np.bincount(graph.example, graph.card) + np.bincount(graph.example[graph.var], minlength=graph.examples)
        slots += np.bincount(circuit.example, minlength=graph.examples) if circuit else 0
        keys = {name: replace(each) for name, each in self.ground.keys.items()}  # whose hash tables are not kept
        for piece in examples.pieces(slots[self.group[rest]], _CHUNK_SLOTS):
            yield self._labelled(Ground(self.compiled, self.batch.take(rest[piece]), keys), rest[piece])

    def _labelled(self, ground: Ground, numbers: Integers) -> Labelled:
        states, ruled_out = ground.layout.observed()
        complete = np.bincount(ground.graph.example[states < 0], minlength=len(numbers)) == 0
        return Labelled(ground, numbers, self.weights[numbers], states, ruled_out, complete)

    def tally(self, chunk: Labelled, statistics: dict[str, Reals], team: Team) -> float:
        """Adds the sufficient statistics of its complete examples. Returns the part of their score with no weight."""
        if not chunk.complete.any():
            return 0.0
        mu, score = self.observed(chunk, self.problem(team, chunk.ground))
        chunk.ground.pull(mu, statistics, team)
        return score

    def observed(self, chunk: Labelled, problem: Problem) -> tuple[Reals, float]:
        """(beliefs that are certain of the labels, the score), each summed over its complete examples by weight."""
        weights, states, mu = chunk.weights * chunk.complete, np.maximum(chunk.states, 0), np.zeros(chunk.ground.size)
        if not chunk.complete.any():
            return mu, 0.0
        scores = np.where(chunk.complete, scoring.scores(problem, states), 0.0)
        self.refuse_forbidden(chunk.examples, scores)
        scoring.tally(problem, mu, states, weights)
        return mu, float((weights * scores).sum())

    def refuse_forbidden(self, numbers: Integers, log_z: Reals, weights: Weights | None = None) -> None:
        """Names the first of those examples whose score or log Z is -inf and, if it can, the line that it breaks."""
        for number in numbers[log_z == -np.inf][:1]:
            ground = Ground(self.compiled, self.batch.take(np.array([number])), self.keys)
            states, place = ground.layout.observed()[0], self.batch.place(int(number))
            hint = "mend its labels, or give it 0 in `example_weights`"
            for factor in self.compiled.factors if states.min() >= 0 else ():
                curved = any(self.compiled.program.weights[name].nonlinear for name in ir.weights_in(factor.body))
                if (weights or not curved) and instances.score(
                    ground, factor, weights or self.zeros(), states
                ) == -np.inf:
                    where = instances.broken(ground, factor, weights or self.zeros(), states)
                    fault = "have probability 0 at the start values" if curved else "break a constraint"
                    message = f"{place}: the labels of this example {fault} {where or ''}"
                    if factor.on_tags:
                        hint = f"if spans begin with I, as in IOB1, use `iob1` and not `bio`; otherwise {hint}"
                    raise ForbiddenExample(message.rstrip(), factor.span, hint)
            raise ForbiddenExample(f"{place}: no state fits the constraints and the labels of this example", hint=hint)

    def feature_counts(self, team: Team) -> FeatureCounts:
        """Every entry of a dense weight is free, so only those of sparse weights and of keys are counted."""
        program, total = self.compiled.program, float(self.weights.sum())
        counted = {name for name, weight in program.weights.items() if weight.sparse or weight.text_axes}
        counts, touched = self._touches(team) if counted else (self.zeros(), self.zeros())
        for name in (
            name
            for name, weight in program.weights.items()
            if name not in counted and (weight.nonlinear or not counted)
        ):
            counts[name][...] = touched[name][...] = total / max(counts[name].size, 1)
        shaping = {size for weight in program.weights.values() for axis in weight.label_axes for size in axis.sizes}
        columns = {
            name: self.batch.columns.get(name)
            for name in [*examples.variable_names(program.schema), *program.densities]
        }
        seen = (name for name, column in columns.items() if column and _has_labels(column.values))
        return FeatureCounts(
            {name: Entries.of(self.keys.get(name), counts[name], touched[name]) for name in counts},
            self.batch.domains,
            {size: int(self.batch.sizes[size][0]) for size in sorted(shaping)},
            self.batch.count,
            total,
            frozenset(seen),
            self.is_complete and not self.reals,
            self.left_out,
        )

    def _touches(self, team: Team) -> tuple[Weights, Weights]:
        """(how often the labels touch each entry; its sum under random positive beliefs, where no values cancel)."""
        counts, touched, random = self.zeros(), self.zeros(), np.random.default_rng(0)
        curved = [weight for weight in self.compiled.program.weights.values() if weight.nonlinear]
        generic = self._generic(random) if any(weight.sparse or weight.text_axes for weight in curved) else None

        def pull(ground: Ground, mu: Reals, sums: Weights) -> None:
            return ground.pull(mu, sums, team, generic) if generic else ground.pull_linear(mu, sums, team)

        for chunk in self.labelled():
            ground = chunk.ground
            mu = reach(ground.graph.condition(chunk.states), ground.size, chunk.ruled_out, chunk.weights)
            if ground.circuit is not None:
                mu += self._circuit_reach(chunk, team)
            pull(ground, mu, counts)
            held = np.flatnonzero(mu != 0)
            mu[held] *= 1 + random.random(len(held))
            pull(ground, mu, touched)
        for name in self.keys:
            touched[name][0] = 0
        return counts, touched

    def _generic(self, random: np.random.Generator) -> Weights:
        """Weights near their start, at which a score that reads an entry has a slope in it."""
        known = Parameters(domains=self.batch.domains, sizes=self.batch.sizes_of(0))
        values = known.arrays(self.compiled.program, self.ground.shapes)
        for name, weight in self.compiled.program.weights.items():
            moved = values[name] + random.uniform(-0.1, 0.1, values[name].shape)
            moves = known.passing(weight, moved.shape) & (
                weight.start is None and not (weight.simplex or weight.ordered)
            )
            values[name] = np.where(weight.allows(moved) & moves, moved, values[name])
        return values

    def _circuit_reach(self, chunk: Labelled, team: Team) -> Reals:
        """A global factor over a hidden variable could touch any entry of its weights."""
        problem, mu = self.problem(team, chunk.ground), np.zeros(chunk.ground.size)
        circuit_only = Problem(problem.graph.with_factors(np.zeros(0, np.int64)), problem.theta, problem.circuit)
        scoring.tally(circuit_only, mu, np.maximum(chunk.states, 0), chunk.weights * chunk.complete)
        mu[: chunk.ground.layout.size] = 0
        for place in chunk.ground.copies.values():
            mu[place] = abs(mu[place]) + chunk.weights[~chunk.complete].sum() / max(place.stop - place.start, 1)
        return mu


def _has_labels(values: Array) -> bool:
    return bool((values == values if values.dtype.kind == "f" else values != MISSING).any())


def _groups(program: Program, batch: Batch) -> tuple[Integers, Integers]:
    return examples.equal(batch if program.is_directed else batch.without(examples.variable_names(program.schema)))


def cut(compiled: Compiled, batch: Batch, weights: Reals, team: Team) -> list[Part]:
    """The examples of some weight as parts, with equal inputs in one. The cuts do not depend on the threads."""
    counted = np.flatnonzero(weights * batch.kept)
    parts = _parts(compiled, batch.take(counted), weights[counted], team)
    for part in parts[:1]:
        part.left_out = batch.count - int(batch.kept.sum())
    return parts


def _parts(compiled: Compiled, batch: Batch, weights: Reals, team: Team) -> list[Part]:
    program = compiled.program
    firsts, group = _groups(program, batch)
    # Every part has a copy of the weights that have no keys, which must not outweigh it.
    shared = sum(
        examples.cells(w.label_axes, batch).max(initial=0) for w in program.weights.values() if not w.text_axes
    )
    pieces = examples.pieces(examples.states(program.schema, batch)[firsts], max(_PART_STATES, 4 * shared))
    if len(pieces) == 1:
        return [Part(compiled, batch, weights, (firsts, group))]
    order = np.argsort(group, kind="stable")
    members = np.split(order, np.searchsorted(group[order], [piece[0] for piece in pieces]))[1:]
    return team.map(lambda numbers: Part(compiled, batch.take(numbers), weights[numbers]), members)
