"""Filtering on a ground graph, for a model that is no scan or reads data ahead; and the choice of the axis of time.

A term counts from the last position that it reads, of a variable or of data, and a label from its own. The marginal at
t is that under all that counts by t. Terms are taken in that order, and one table is carried along: that of the
*frontier*, the variables that have terms on both sides of the cut.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

import numpy as np

from fgc.base.arrays import Integers, Reals, owners, runs
from fgc.base.errors import DataError, ImpossibleError, LimitError, OptionError, amount, listing
from fgc.base.jit import kernel
from fgc.compiler import ir
from fgc.compiler.analysis.components import components
from fgc.compiler.emit.compiled import Compiled
from fgc.compiler.graph import Graph
from fgc.compiler.grounding import instances
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.ground import Ground, clamped
from fgc.compiler.grounding.tables import Views, graph_of
from fgc.compiler.ir import Node
from fgc.compiler.ir.terms import Term
from fgc.compiler.ir.unrolling import unrolled
from fgc.compiler.schedule.polynomials import difference, polynomial
from fgc.compiler.schedule.proofs import is_time
from fgc.compiler.schema import Axis, Field, Schema, value_of
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Result, Want
from fgc.runtime.core.methods import METHODS
from fgc.runtime.core.options import Options
from fgc.runtime.core.report import Report
from fgc.runtime.exact.select import ExactInference

_ALWAYS = -(2**62)  # the time of what does not lie along the axis
_SECONDS_PER_ENTRY = 3e-8
_WIDEST = 64  # variables of a frontier; `memory` allows far fewer


def axis_of_time(compiled: Compiled, targets: Sequence[Field], along: str | None, named: bool) -> Axis:
    """The one that `along` names, or that the targets have, or that factors cross. `named` targets must all have it."""
    axes = dict.fromkeys(axis for field in targets for axis in field.axes)
    axes = {axis: None for axis in axes if not named or all(axis in field.axes for field in targets)}
    if not axes:
        raise DataError("`filter` runs along an axis of its targets, and they need one in common")
    found = (crossed(compiled, axes) or list(axes)) if along is None else [a for a in axes if a.name == str(along)]
    if len(found) != 1:
        message = "it is not clear which axis is time" if along is None else f"the targets have no axis `{along}`"
        raise OptionError(message, hint=f"set the option `along` to one of {listing(axis.name for axis in axes)}")
    return found[0]


def crossed(compiled: Compiled, axes: Iterable[Axis]) -> list[Axis]:
    """The axes along which some term reads variables a fixed number of positions apart."""
    return [axis for axis in axes if any(_crosses(term, axis) for term in compiled.terms)]


def _crosses(term: Term, axis: Axis) -> bool:
    states = [state for state in ir.slots(*term.parts) if len(state.args) >= len(state.detail.axes)]
    along = (zip(state.args[::-1], state.detail.axes[::-1], strict=False) for state in states)
    positions = [position for each in along for position, own in each if own == axis and position.indices]
    return any(difference(a, b) for a, b in combinations(positions, 2))


def marginals(ground: Ground, weights: Weights, axis: Axis, targets: Integers, options: Options) -> Result:
    """The filtered marginals of one example.

    `mu` is valid at the own entries of the targets, which are variables along that axis.
    """
    budget, layout = Budget(options), ground.layout
    when = np.full(len(layout.card), _ALWAYS)
    for name, field in layout.fields.items():
        when[layout.span(name)] = _times(ground, field, axis)

    # A factor for each variable's label, and those of the terms.
    scores, seen = label_scores(ground), np.arange(len(when))
    theta, times = [scores], [when[seen]]
    views = [
        Views(np.ones(len(seen), np.int64), seen, np.ones(len(seen), np.int64), layout.first[seen], np.ones(len(seen)))
    ]
    for term in _local_terms(ground, axis, when.max()):
        more, scores, frame = instances.term_tables(ground, term, weights, sum(map(len, theta)))
        views, theta, times = [*views, more], [*theta, scores], [*times, _last_read(ground, axis, term, frame)]
    graph = graph_of(layout, views, trim=False)

    # Last at its time comes a factor of zeros for each target, which marks where it is read.
    reads = np.append(np.full(graph.factors, -1), layout.first[targets])
    graph = with_unary(graph, targets, np.full(len(targets), sum(map(len, theta))), 0)
    rank = np.argsort(np.lexsort((-graph.degree, when)))  # within a time, leaves come after what they hang on
    latest = np.maximum.reduceat(rank[graph.var], graph.start[:-1])
    component = components(graph)[graph.var[graph.start[:-1]]]
    order = np.lexsort((latest, reads >= 0, np.concatenate([*times, when[targets]]), component))
    mu = swept(graph.with_factors(order), np.concatenate([*theta, [0.0]]), reads[order], budget, "`filter`")
    if ground.circuit is not None and len(last := targets[when[targets] == when.max()]):  # by then all factors count
        problem = clamped(ground.problem(weights, budget.team), *layout.observed())
        own = runs(layout.first[last], layout.card[last])
        engine = ExactInference(METHODS["cpu"][0], problem, want := Want("marginals"))
        engine.affordable(budget)
        mu[own] = engine.solve(problem.theta, want, budget).mu[own]
    return Result(Report("exact", exact=True, seconds=time.perf_counter() - budget.began), mu=mu)


def _local_terms(ground: Ground, axis: Axis, end: int) -> Iterator[Term]:
    """The terms, with each short reduction written out. A long one is left out, and must count only at the `end`."""
    for term in ground.compiled.terms:
        if not term.is_global:
            yield term
            continue
        hard = term.coefficient.type == ir.BOOL
        value = ir.choose(term.coefficient, ir.const(0.0), ir.const(-math.inf)) if hard else term.coefficient
        value = ir.choose(term.condition, ir.apply("*", value, term.weight) if term.weight else value, ir.const(0.0))
        if (local := unrolled(value)) is not None:
            yield Term(term.factor, term.steps, local)
            continue
        evaluator = Evaluator(ground.inputs, term.factor.span)
        frame = evaluator.through(evaluator.examples(), term.steps)
        if (_last_read(ground, axis, term, frame) < end).any():
            hint = "give the reduction a constant range over few variables, as `for k in 0..3`"
            raise LimitError(
                "`filter` takes a long reduction only if it reads the last position", term.factor.span, hint
            )


def _last_read(ground: Ground, axis: Axis, term: Term, frame: Frame) -> Integers:
    """For each instance of a term, the latest time of an entry that it reads."""
    found, evaluator = np.full(frame.count, _ALWAYS), Evaluator(ground.inputs, term.factor.span)

    def visit(node: Node, rows: Frame) -> None:
        if not (rows.count and (node.states or node.reads_data)):
            return
        if node.op in ir.REDUCTIONS:
            for step in (step for step in node.args[:-1] if step.indices <= rows.columns.keys()):
                visit(step, rows)
            visit(node.args[-1], evaluator.through(rows, node.args[:-1]))
            return
        if node.op == "if" and node.args[0].is_static:
            visit(node.args[0], rows)
            for branch, test in ((node.args[1], node.args[0]), (node.args[2], ir.apply("not", node.args[0]))):
                visit(branch, evaluator.through(rows, [test]))
            return
        for field, cell in _entry(node, ground.compiled.program.schema):
            each = _times(ground, field, axis)
            cells = rows.full(evaluator.value(cell, rows)).clip(0, len(each) - 1)
            np.maximum.at(found, rows.columns["origin"], each[cells]) if len(each) else None
        for argument in node.args:
            visit(argument, rows)

    for part in (*term.steps, *term.parts):
        visit(part, frame.marked())
    return found


def _entry(node: Node, schema: Schema) -> Iterator[tuple[Field, Node]]:
    """(a declaration, its cell in the example), if the node reads one. A subscript that is a variable counts as 0."""
    if node.op == "state":
        yield node.detail, ir.unchecked(node.args[0])
    elif node.op == "load":
        address = ir.unchecked(ir.rewrite(node.args[1], lambda part: ir.ZERO if part.op == "state" else None))
        for start in (factor for key in polynomial(address) for factor, _ in key if factor.op == "start"):
            if start.detail in schema.fields and address.is_static:
                yield schema.fields[start.detail], ir.apply("-", address, start)


def _times(ground: Ground, field: Field, axis: Axis) -> Integers:
    """Each cell's time: its label on the last of its axes that is that one, or is a range over the same sizes."""
    sizes, domains = ground.batch.sizes_of(0), ground.batch.domains
    shape = [int(each.extent(sizes, domains)) for each in field.axes]
    for number, each in reversed(list(enumerate(field.axes))):
        if is_time(each, axis):
            along = np.arange(shape[number]) + int(value_of(each.low, sizes))
            return np.tile(along.repeat(math.prod(shape[number + 1 :])), math.prod(shape[:number]))
    return np.full(math.prod(shape), _ALWAYS)


def label_scores(ground: Ground) -> Reals:
    """The log likelihood of each state under the labels, laid out as own scores."""
    layout, scores = ground.layout, np.zeros(ground.layout.size)
    states, ruled_out = layout.observed()
    seen = np.flatnonzero(states >= 0)
    scores[runs(layout.first[seen], layout.card[seen])] = -np.inf
    scores[layout.first[seen] + states[seen]] = 0.0
    scores[ruled_out] = -np.inf
    for at, logs in layout.soft_evidence():
        scores[at] = logs
    return scores


def with_unary(graph: Graph, variables: Integers, base: Integers, stride: int) -> Graph:
    return graph.extended(np.arange(len(variables) + 1), variables, np.full(len(variables), stride), base)


def swept(graph: Graph, theta: Reals, reads: Integers, budget: Budget, query: str) -> Reals:
    """The graph's factors are in order. One that marks a read has that variable's place in `reads`."""
    options, factor = budget.options, owners(graph.start)
    first, last = np.full(graph.variables, graph.factors), np.zeros(graph.variables, np.int64)
    np.minimum.at(first, graph.var, factor)
    np.maximum.at(last, graph.var, factor)
    bits = np.log2(graph.card)
    changes = np.bincount(first, bits, graph.factors + 1) - np.bincount(last + 1, bits, graph.factors + 1)
    sizes = np.round(2 ** np.minimum(np.cumsum(changes)[:-1], _WIDEST))  # of the table that each factor is added to
    needed, seconds = 40 * sizes.max(), sizes.sum() * _SECONDS_PER_ENTRY
    if needed > options.memory or (options.method == "auto" and seconds > options.time):
        message = f"{query} needs {amount(needed)} and {seconds:.3g} s or more, as too much is linked across one time"
        raise LimitError(
            message, hint="raise `memory` or `time`; or ask for `marginals` of the evidence up to one time"
        )
    mu, room = np.zeros(int((graph.first + graph.card).max())), int(sizes.max())
    card, var = graph.card.astype(np.int64), graph.var.astype(np.int64)
    arrays = card, graph.start, var, graph.stride, graph.base, graph.scale, theta
    scratch = np.zeros((4, room)), np.zeros(room, np.int64), np.zeros((6, _WIDEST), np.int64)
    if not _sweep(*arrays, reads, last, mu, *scratch):
        raise ImpossibleError("no state fits the constraints and the evidence")
    return mu


@kernel
def _sweep(
    card: Integers,
    start: Integers,
    var: Integers,
    stride: Integers,
    base: Integers,
    scale: Reals,
    theta: Reals,
    reads: Integers,
    ends: Integers,
    mu: Reals,
    reals: Reals,
    places: Integers,
    work: Integers,
) -> bool:
    """Returns whether any state is left. A variable leaves the frontier after its factor in `ends`."""
    table, following, peaks, scores = reals[0], reals[1], reals[2], reals[3]
    alive, old, steps_in, steps_theta, steps_out, digits = work[0], work[1], work[2], work[3], work[4], work[5]
    width, size = 0, 1
    for f in range(len(base)):
        if reads[f] >= 0:
            v, step = var[start[f]], 1
            for k in range(width):
                step *= card[alive[k]] if alive[k] > v else 1
            peak, total = -np.inf, 0.0
            for i in range(size):
                peak = max(peak, table[i])
            for i in range(size):
                scores[i] = math.exp(table[i] - peak)
                total += scores[i]
            for i in range(size):
                mu[reads[f] + i // step % card[v]] += scores[i] / total

        for k in range(width):
            old[k], steps_theta[k] = 1, 0
        for slot in range(start[f], start[f + 1]):
            v, k = var[slot], 0
            if card[v] == 1:
                continue
            while k < width and alive[k] < v:
                k += 1
            if k == width or alive[k] != v:
                for j in range(width, k, -1):
                    alive[j], old[j], steps_theta[j] = alive[j - 1], old[j - 1], steps_theta[j - 1]
                alive[k], old[k], width = v, 0, width + 1
            steps_theta[k] = stride[slot]
        entries, before, size = 1, 1, 1
        for k in range(width - 1, -1, -1):
            count, stays = card[alive[k]], ends[alive[k]] != f
            steps_in[k], steps_out[k], digits[k] = before * old[k], size * stays, 0
            entries, before, size = entries * count, before * (count if old[k] else 1), size * (count if stays else 1)

        for i in range(size):
            peaks[i], following[i] = -np.inf, 0.0
        source, address, place = 0, base[f], 0
        for i in range(entries):
            scores[i], places[i] = table[source] + scale[f] * theta[address], place
            peaks[place] = max(peaks[place], scores[i])
            for k in range(width - 1, -1, -1):
                digits[k] += 1
                move = 1 if digits[k] < card[alive[k]] else 1 - digits[k]
                source, address, place = (
                    source + move * steps_in[k],
                    address + move * steps_theta[k],
                    place + move * steps_out[k],
                )
                if move == 1:
                    break
                digits[k] = 0
        for i in range(entries if size < entries else 0):
            if scores[i] > -np.inf:
                following[places[i]] += math.exp(scores[i] - peaks[places[i]])
        peak = -np.inf
        for i in range(size):
            peak = max(peak, peaks[i])
        if peak == -np.inf:
            return False
        for i in range(size):
            table[i] = peaks[i] - peak + (math.log(following[i]) if following[i] > 0 else 0.0)

        left = 0
        for k in range(width):
            if ends[alive[k]] != f:
                alive[left], left = alive[k], left + 1
        width = left
    return True
