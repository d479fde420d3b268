"""The probability integral transform of a variable's entries, each given what comes before it (Rosenblatt).

A new variable beside each entry tells on which *side* of the recorded value a draw from its `~` would fall: below, at
or above. The marginal of that variable, given only the evidence before the entry, is the entry's predictive
distribution function. In a directed model one sweep gives them all, with the factors taken parents first. Any other
model takes one query for each position.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import networkx as nx
import numpy as np

from fgc.base.arrays import Flags, Integers, Reals, offsets, owners, runs
from fgc.base.errors import ConvergenceWarning, LimitError, caller_level
from fgc.base.team import Team, progress
from fgc.compiler import ir
from fgc.compiler.analysis.components import components
from fgc.compiler.batch import MISSING, Batch, Column
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.graph import Graph
from fgc.compiler.grounding import instances
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.evaluate import Evaluator
from fgc.compiler.grounding.families import Families, integrated
from fgc.compiler.grounding.ground import Ground, clamped
from fgc.compiler.grounding.hidden_reals import HiddenReals
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.grounding.tables import UndefinedScore, Views, bad_score, graph_of
from fgc.compiler.ir import Node
from fgc.compiler.ir.densities import NEVER
from fgc.compiler.ir.families import FAMILIES
from fgc.compiler.ir.hidden_reals import node
from fgc.compiler.ir.program import Conditional, Factor, Program
from fgc.compiler.ir.terms import split
from fgc.compiler.problem import Problem
from fgc.compiler.schedule.proofs import is_time
from fgc.compiler.schema import Axis, Field, value_of
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.options import Options
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.exact import filtering
from fgc.runtime.exact.quadrature import even
from fgc.runtime.learning import examples
from fgc.runtime.learning.prediction import Predictor
from fgc.runtime.predictive.ancestry import UNREACHED, ancestral_order, family_graph
from fgc.runtime.predictive.readings import as_data, entrywise, recorded, require_families, with_child
from fgc.runtime.queries import inference

_SIDES = Axis("side", labels=("below", "at", "above"))
_CHUNK_STATES = 2**19
_SIDE, _READ, _OWN, _EVIDENCE = range(4)  # the order of the factors of one entry
_RULES = ((41, 25), (69, 75), (109, 300), (177, 1500), (287, 10**4))  # nodes, and the spreads that they reach
_SETTLED = 1e-4  # in a probability
_QUERY_SECONDS = 1e-3  # beside its inference


def normal_scores(sides: Reals, random: np.random.Generator) -> Reals:
    """Quantile residuals (Dunn and Smyth) from the probabilities [entries, 3] of the sides. Tails keep their digits."""
    from scipy.special import ndtri

    below, at, above = sides.T
    share = random.random(len(at))
    lower, upper = (np.maximum(each, np.finfo(float).tiny) for each in (below + share * at, above + (1 - share) * at))
    return np.asarray(np.where(lower < upper, ndtri(lower), -ndtri(upper)))


def sequence_axis(compiled: Compiled, field: Field) -> Axis | None:
    """The axis along which its entries are taken: the one that factors cross, or else the first."""
    return next(iter(filtering.crossed(compiled, field.axes) or field.axes), None)


def times(field: Field, axis: Axis | None, batch: Batch) -> Integers | None:
    """For each cell of all examples, its label on that axis, if the field has it."""
    for number in (number for number, each in enumerate(field.axes) if axis and is_time(each, axis)):
        cells, own = batch.cells(field.axes).astype(np.int64), field.axes[number]
        length, stride, low = (
            np.broadcast_to(each, batch.count).astype(np.int64).repeat(cells)
            for each in (batch.cells([own]), batch.cells(field.axes[number + 1 :]), value_of(own.low, batch.sizes))
        )
        return np.asarray(runs(np.zeros_like(cells), cells) // stride % length + low)
    return None


def sides(compiled: Compiled, parameters: Parameters, batch: Batch, name: str, options: Options) -> Reals:
    """[cells, 3]: p(below), p(at), p(above) for each entry. It is NaN for one that has no value, or no distribution."""
    program, batch = compiled.program, batch.with_gaps(compiled.program.schema)
    axis = sequence_axis(compiled, program.schema.fields[name])
    if (reals := HiddenReals.of(program, batch)) is None:
        return _sides(_Target(entrywise(program), name, axis, parameters, options), batch)
    # Given fewer entries, a hidden real lies further from its posterior and is wider. So do the nodes of an even rule.
    predictor, program, found = Predictor(compiled, parameters), entrywise(reals.compiled.program), None
    grid = predictor.quadrature(reals, options).grid
    for count, reach in _RULES:
        nodes, last = predictor.with_nodes(replace(grid, rule=even(count, reach))), found
        try:
            found = _sides(_Target(program, name, axis, nodes, options), reals.with_nodes(count))
        except (LimitError, UndefinedScore):
            if last is None:
                raise
            break
        found[reals.marks.get(name, slice(0))] = np.nan
        if last is not None and not (abs(found - last) > _SETTLED).any():
            return found
    doubt = "these residuals are in doubt: their integrals over the hidden reals have not settled"
    warnings.warn(doubt, ConvergenceWarning, caller_level())
    assert found is not None
    return found


def _sides(target: _Target, batch: Batch) -> Reals:
    program = target.program
    solve = _by_sweep if program.is_directed and not program.network else _by_queries
    pieces = examples.pieces(examples.states(target.with_sides.schema, batch), _CHUNK_STATES)
    found = [np.zeros((0, len(_SIDES.labels or ())))]
    with progress("examples", batch.count) as advance:
        for numbers in pieces:
            found.append(solve(target, batch.take(numbers)))
            advance(len(numbers))
    return np.concatenate(found)


@dataclass(frozen=True, eq=False)
class _Target:
    """The variable to transform, in its model."""

    program: Program
    name: str
    axis: Axis | None
    parameters: Parameters
    options: Options

    @property
    def field(self) -> Field:
        return self.program.schema.fields[self.name]

    @cached_property
    def side(self) -> Field:
        return Field(f"{self.name} side", "var", self.field.axes, _SIDES)

    @cached_property
    def with_sides(self) -> Program:
        """The program with the variable of sides, and a `~` for it beside each of the target's."""
        program = self.program
        own = [f for f in program.factors if f.conditional and f.conditional.child.name == self.name]
        schema = replace(program.schema, fields={**program.schema.fields, self.side.name: self.side})
        return replace(program, schema=schema, factors=(*program.factors, *(_side_of(f, self.side) for f in own)))


def _side_of(factor: Factor, side: Field) -> Factor:
    require_families(factor, "distribution function")
    own = factor.conditional
    assert own
    value, state = recorded(own.child, own.cell), Node("state", ir.INT, (own.cell,), side)
    if isinstance(own.child.type, Axis):
        label, count = ir.index(""), ir.count(own.child.type)

        def total(low: Node, stop: Node) -> Node:
            return ir.reduce("logsumexp", (ir.loop(label, low, stop),), with_child(factor.body, own, label))

        ranges = (ir.ZERO, value), (value, value + 1), (value + 1, count)
        logs, known = [total(*ends) - total(ir.ZERO, count) for ends in ranges], ir.apply(">=", value, ir.ZERO)
    else:
        logs, known = [NEVER] * 3, ir.apply("==", value, value)
        for branch in own.branches:
            function = partial(FAMILIES[branch.family].log_side, censored=branch.censored)
            calls = (Node("call", ir.REAL, (value, *branch.arguments), partial(function, k)) for k in range(3))
            logs = [ir.choose(branch.condition, call, rest) for call, rest in zip(calls, logs, strict=True)]
    body = ir.choose(ir.apply("==", state, ir.ZERO), logs[0], ir.choose(ir.apply("==", state, ir.ONE), *logs[1:]))
    steps = (*own.steps, known)
    return Factor(None, factor.span, steps, body, conditional=Conditional(side, own.cell, steps, "def", own.arguments))


def _is_known(column: Column) -> Flags:
    return np.asarray(~np.isnan(column.values) if column.values.dtype.kind == "f" else column.values >= 0)


def _tables(
    ground: Ground, factors: Sequence[Factor], weights: Weights, known: Sequence[str], offset: int
) -> Iterator[tuple[str, Views, Reals, Integers]]:
    """For each `~` that reads a variable not `known`: (its child, its views, their scores, the child's cells)."""
    for factor in factors:
        conditional = factor.conditional
        assert conditional
        (term,) = split(replace(factor, body=as_data(factor.body, known)))
        if term.is_global:
            raise LimitError("this `~` has too many hidden parents for a table", factor.span)
        if term.coefficient.states:
            views, scores, frame = instances.term_tables(ground, term, weights, offset)
            if not (scores < np.inf).all():
                raise bad_score(factor)
            first = offsets(ground.batch.cells(conditional.child.axes).astype(np.int64))[frame.columns["example"]]
            cells = frame.full(first + Evaluator(ground.inputs).value(conditional.cell, frame))
            yield conditional.child.name, views, scores, cells
            offset += len(scores)


def _ranks(target: _Target, batch: Batch) -> dict[str, Integers]:
    """Each entry's place in the sweep. Before one of the target come the evidence at earlier times, and ancestors."""
    program = target.program
    families = Families(program.schema, program.factors, Inputs(batch, target.parameters.all_keys(program)))
    families.check()
    spans = {
        f.name: families.start[f.name][0] + np.arange(n)
        for f, n in zip(families.fields, families.cells.sum(1), strict=True)
    }
    roots = []
    for field in (field for field in families.fields if field.name in batch.columns):
        column, when = batch.columns[field.name], times(field, target.axis, batch)
        if when is not None or field is target.field:
            seen = _is_known(column) if field.role == "observed" else column.values != MISSING
            keys = spans[field.name], field is not target.field, 0 if when is None else when, owners(column.start)
            roots.append(np.stack(np.broadcast_arrays(*keys))[:, seen])
    every = np.concatenate(roots, axis=1)
    # The density of a hidden real comes before whatever reads its nodes.
    nodes = [np.stack([span, spans[node(name)]]) for name, span in spans.items() if node(name) in spans]
    rank = ancestral_order(np.hstack([families.arcs(), *nodes]), families.count, every[0, np.lexsort(every)])[0]
    return {name: rank[span] for name, span in spans.items()}


def _by_sweep(target: _Target, batch: Batch) -> Reals:
    program, parameters, side = target.with_sides, target.parameters, target.side.name
    ranks, is_known = _ranks(target, batch), _is_known(batch.columns[target.name])
    ranks[side] = np.where(is_known, ranks[target.name], UNREACHED)
    ground = Ground(Compiled(program, ()), batch, parameters.all_keys(program))
    layout, weights = ground.layout, parameters.arrays(program, ground.shapes)
    Families(program.schema, program.factors, ground.inputs).check_gaps(program.factors)
    whole = [name for name in layout.fields if name in batch.columns and _is_known(batch.columns[name]).all()]

    theta, read = [filtering.label_scores(ground)], np.zeros(0, np.int64)
    views, places = list[Views](), list[Integers]()
    for child, more, scores, cells in _tables(ground, program.factors, weights, whole, layout.size):
        theta, views = [*theta, scores], [*views, more]
        places.append(4 * ranks[child][cells] + (_SIDE if child == side else _OWN))
        read = np.append(read, cells[is_known[cells]]) if child == side else read
    graph, asked = graph_of(layout, views, trim=False), layout.span(side).start + read
    reads = np.append(np.full(graph.factors, -1), layout.first[asked])
    graph = filtering.with_unary(graph, asked, np.full(len(asked), sum(map(len, theta))), 0)
    places.append(4 * ranks[side][read] + _READ)
    for name in (name for name in layout.fields if name in batch.columns):  # sets of labels, and soft evidence
        partly = np.flatnonzero(batch.columns[name].values < MISSING)
        graph = filtering.with_unary(graph, (own := layout.span(name).start + partly), layout.first[own], 1)
        places.append(4 * ranks[name][partly] + _EVIDENCE)

    order = np.argsort(place := np.concatenate(places), kind="stable")
    order = order[place[order] >= 0]
    graph, reads = graph.with_factors(order), np.append(reads, np.full(len(place) - len(reads), -1))[order]
    graph = graph.condition(np.where(graph.degree > 0, layout.observed()[0], 0))
    found = np.full((len(is_known), 3), np.nan)
    if len(read):
        budget = Budget(replace(target.options, method="exact"))
        mu = filtering.swept(graph, np.concatenate([*theta, [0.0]]), reads, budget, "`residuals`")
        found[read] = mu[layout.first[asked][:, None] + np.arange(3)]
    return found


def _by_queries(target: _Target, batch: Batch) -> Reals:
    """Each entry is given the earlier ones that it is linked to, and other variables, but for numbers that read it."""
    program, column = target.program, batch.columns[target.name]
    is_known, keys = _is_known(column), target.parameters.all_keys(program)
    if has_labels := isinstance(target.field.type, Axis):
        exact = Column(np.where(is_known, column.values, MISSING), column.start)
        ground = Ground(Compiled(program), replace(batch, columns={**batch.columns, target.name: exact}), keys)
    else:
        integrated(program, batch)  # which refuses a number that a score reads
        later = nx.descendants(family := family_graph(program), target.name)
        for name in sorted(later & nx.ancestors(family, target.name)):
            message = f"`{name}` and `{target.name}` read each other, so their residuals need every factor to be a `~`"
            raise LimitError(message)
        unscored = batch.intervening(program.schema, dict.fromkeys([target.name, *later], True))
        ground = Ground(Compiled(replace(target.with_sides, factors=program.factors)), unscored, keys)
    layout, weights = ground.layout, target.parameters.arrays(program, ground.shapes)
    problem, (states, ruled_out) = ground.problem(weights, Team(target.options.threads)), layout.observed()
    graph, theta, cell_of = problem.graph, [problem.theta], np.full(problem.graph.factors, -1)
    is_side, judged = np.zeros(graph.factors, bool), is_known.copy()
    if not has_labels:
        judged[:] = False
        own = [
            f for f in target.with_sides.factors if f.conditional and f.conditional.child in (target.field, target.side)
        ]
        scored = Ground(Compiled(target.with_sides, ()), batch, keys)
        for child, views, scores, cells in _tables(scored, own, weights, (), len(problem.theta)):
            graph = graph.extended(offsets(views.arity), views.var, views.stride, views.base)
            theta, cell_of = [*theta, scores], np.append(cell_of, cells)
            is_side = np.append(is_side, np.full(len(cells), child != target.name))
            judged[cells] |= child != target.name
    problem = Problem(graph, np.concatenate(theta), problem.circuit)
    variables = layout.span(target.name if has_labels else target.side.name).start + np.arange(len(is_known))
    states[variables] = -1
    step = _steps(clamped(problem, states, ruled_out), variables, judged, times(target.field, target.axis, batch))
    found, options = np.full((len(is_known), 3), np.nan), replace(target.options, method="exact")
    for number in range(steps := int(step.max(initial=-1)) + 1):
        factor_step, now = np.append(step, -1)[cell_of], np.flatnonzero(step == number)
        kept = np.flatnonzero(np.where(is_side, factor_step == number, factor_step < number))
        earlier = np.where(judged & (step < number), column.values, -1) if has_labels else 0
        states[variables] = np.where(step == number, -1, earlier)
        given = clamped(replace(problem, graph=graph.with_factors(kept)), states, ruled_out)
        if not number:
            _require_quick(given, steps, target.options)
        mu, asked = inference.marginals(given, options).mu, variables[now]
        if has_labels:
            counts, value = layout.card[asked].astype(np.int64), column.values[now]
            entry, label = np.arange(len(now)).repeat(counts), runs(np.zeros_like(counts), counts)
            slots = 3 * entry + np.sign(label - value[entry]) + 1
            found[now] = np.bincount(slots, mu[runs(layout.first[asked], counts)], 3 * len(now)).reshape(-1, 3)
        else:
            found[now] = mu[layout.first[asked][:, None] + np.arange(3)]
    return found


def _steps(problem: Problem, variables: Integers, judged: Flags, when: Integers | None) -> Integers:
    """For each judged entry, how many come before it among those that it is linked to; -1 for the others."""
    graph: Graph = problem.graph
    group, cells = (components(graph) if problem.circuit is None else graph.example)[variables], np.flatnonzero(judged)
    cells = cells[np.lexsort((cells if when is None else when[cells], group[cells]))]
    step = np.full(len(judged), -1)
    step[cells] = np.arange(len(cells)) - np.searchsorted(group[cells], group[cells])
    return step


def _require_quick(problem: Problem, steps: int, options: Options) -> None:
    """`time` is for each example, as it is in any other query on many."""
    if options.method == "auto":
        cost = inference.plan(problem, "marginals", options).costs.get("exact", np.inf)
        if (seconds := steps * (cost + _QUERY_SECONDS)) > options.time * problem.graph.examples:
            message = f"these residuals take an exact query for each of {steps:,} linked entries, or {seconds:.3g} s"
            raise LimitError(message, hint='raise `time`, or set `method = "exact"`')
