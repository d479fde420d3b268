"""Filtering: p(y[t] | the evidence up to t), for every t, by one sweep each way.

Factors are taken in the order of time. The *frontier* at a cut is the set of variables that have factors on both sides.

    alpha(frontier) = the sum over the past, with its evidence
    beta(frontier)  = the sum over the future, with none

The product is the filtered distribution of the frontier. Where the future is made of `~` factors, beta is a constant.
"""

from __future__ import annotations

import math
import time
from dataclasses import replace

import numpy as np

from fgc.base.arrays import Array, offsets, owners, runs
from fgc.base.errors import ImpossibleError, LimitError, OptionError, amount
from fgc.base.jit import kernel
from fgc.compiler.analysis.components import components
from fgc.compiler.graph import Graph
from fgc.compiler.grounding import families, instances
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.schema import Axis, Field, value_of
from fgc.runtime.core import factor_tables
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Result
from fgc.runtime.core.options import Options
from fgc.runtime.core.report import Report
from fgc.runtime.exact.plain_forms import plain_form

_ALWAYS = -(2**62)  # the time of what does not lie along the axis
_SECONDS_PER_ENTRY = 3e-8
_WIDEST = 64  # variables of a frontier; `memory` allows far fewer


def marginals(ground: Ground, weights: Weights, axis: Axis, targets: Array, options: Options) -> Result:
    """Of one example. `mu` is valid at the own entries of the targets, which are variables along that axis."""
    if options.method not in ("auto", "exact") or options.device != "cpu":
        raise OptionError("`filter` is exact, and runs on the CPU", hint="leave out `method` and `device`")
    budget, layout, program = Budget(options), ground.layout, ground.compiled.program
    hide = families.without_evidence if program.is_directed else families.integrated
    free = Ground(ground.compiled, hide(program, ground.batch), ground.keys).problem(weights, budget.team)
    plain = plain_form(free, budget).problem(free.theta)
    graph, when = factor_tables.own_factors(plain.graph), np.full(plain.graph.variables, _ALWAYS)
    for name, field in layout.fields.items():
        when[layout.span(name)] = _times(ground, field, axis)
    theta, times = [plain.theta], [np.maximum.reduceat(when[graph.var], graph.start[:-1])]

    # The evidence: a factor for each labelled variable, and one for each observed number that has a `~`.
    scores, seen = _labels(ground)
    graph = _with_unary(graph, seen, len(plain.theta) + layout.first[seen], 1)
    theta, times = [*theta, scores], [*times, when[seen]]
    for factor in program.factors:
        if factor.conditional and factor.conditional.child.role == "observed":
            views, scores, cells = instances.conditional_tables(ground, factor, weights, sum(map(len, theta)))
            graph = graph.extended(offsets(views.arity), views.var, views.stride, views.base)
            theta, times = [*theta, scores], [*times, _times(ground, factor.conditional.child, axis)[cells]]

    # Last at its time comes a factor of zeros for each target, which marks where it is read.
    reads = np.append(np.full(graph.factors, -1), layout.first[targets])
    graph = _with_unary(graph, targets, np.full(len(targets), sum(map(len, theta))), 0)
    rank = np.argsort(np.lexsort((-graph.degree, when)))  # within a time, leaves come after what they hang on
    latest = np.maximum.reduceat(rank[graph.var], graph.start[:-1])
    component = components(graph)[graph.var[graph.start[:-1]]]
    order = np.lexsort((latest, reads >= 0, np.concatenate([*times, when[targets]]), component))
    mu = _filtered(
        graph.with_factors(order), np.concatenate([*theta, [0.0]]), order < len(times[0]), reads[order], budget
    )
    return Result(Report("exact", exact=True, seconds=time.perf_counter() - budget.began), mu=mu)


def _times(ground: Ground, field: Field, axis: Axis) -> Array:
    """Of each cell: its label on the last of its axes that is that one, or that is a range over the same sizes."""
    sizes, domains = ground.batch.sizes_of(0), ground.batch.domains
    shape = [int(each.extent(sizes, domains)) for each in field.axes]
    for number, each in reversed(list(enumerate(field.axes))):
        if each == axis or (axis.sizes and each.sizes == axis.sizes):
            along = np.arange(shape[number]) + int(value_of(each.low, sizes))
            return np.tile(along.repeat(math.prod(shape[number + 1 :])), math.prod(shape[:number]))
    return np.full(math.prod(shape), _ALWAYS)


def _labels(ground: Ground) -> tuple[Array, Array]:
    """(the log likelihood of each state under the labels, laid out as own scores; the variables that have any)."""
    layout, scores = ground.layout, np.zeros(ground.layout.size)
    states, ruled_out = layout.observed()
    seen = np.flatnonzero(states >= 0)
    scores[runs(layout.first[seen], layout.card[seen])] = -np.inf
    scores[layout.first[seen] + states[seen]] = 0.0
    scores[ruled_out] = -np.inf
    for at, logs in layout.soft_evidence():
        scores[at] = logs
    return scores, np.flatnonzero(np.logical_or.reduceat(scores != 0, layout.first))


def _with_unary(graph: Graph, variables: Array, base: Array, stride: int) -> Graph:
    return graph.extended(np.arange(len(variables) + 1), variables, np.full(len(variables), stride), base)


def _filtered(graph: Graph, theta: Array, prior: Array, reads: Array, budget: Budget) -> Array:
    """The graph's factors are in order. Those that are not `prior` are evidence, or mark a read."""
    options, factor = budget.options, owners(graph.start)
    first, last = np.full(graph.variables, graph.factors), np.zeros(graph.variables, np.int64)
    np.minimum.at(first, graph.var, factor)
    np.maximum.at(last, graph.var, factor)
    bits = np.log2(graph.card)
    changes = np.bincount(first, bits, graph.factors + 1) - np.bincount(last + 1, bits, graph.factors + 1)
    sizes = np.round(2 ** np.minimum(np.cumsum(changes)[:-1], _WIDEST))  # of the table that each factor is added to
    needed, seconds = 8 * (5 * sizes.max() + sizes[reads >= 0].sum()), sizes.sum() * _SECONDS_PER_ENTRY
    if needed > options.memory or (options.method == "auto" and seconds > options.time):
        message = f"`filter` needs {amount(needed)} and {seconds:.3g} s or more, as too much is linked across one time"
        raise LimitError(
            message, hint="raise `memory` or `time`; or ask for `marginals` of the evidence up to one time"
        )
    kept = offsets(np.where(reads >= 0, sizes, 0).astype(np.int64))
    mu, beta, room = np.zeros(int((graph.first + graph.card).max())), np.zeros(kept[-1]), int(sizes.max())
    graph = replace(graph, card=graph.card.astype(np.int64), var=graph.var.astype(np.int64))
    arrays = graph.card, graph.start, graph.var, graph.stride, graph.base, graph.scale, theta
    for backward, ends in ((True, first), (False, last)):
        scratch = np.zeros((4, room)), np.zeros(room, np.int64), np.zeros((6, _WIDEST), np.int64)
        if not _sweep(*arrays, prior, reads, ends, kept, beta, mu, backward, *scratch):
            raise ImpossibleError("no state fits the constraints and the evidence")
    return mu


@kernel
def _sweep(
    card: Array,
    start: Array,
    var: Array,
    stride: Array,
    base: Array,
    scale: Array,
    theta: Array,
    prior: Array,
    reads: Array,
    ends: Array,
    kept: Array,
    beta: Array,
    mu: Array,
    backward: bool,
    reals: Array,
    places: Array,
    work: Array,
) -> bool:
    """Returns whether any state is left. A variable leaves the frontier after its factor in `ends`.

    The frontier's variables are kept in ascending order, so that both sweeps lay a cut's table out alike.
    """
    table, following, peaks, scores = reals[0], reals[1], reals[2], reals[3]
    alive, old, steps_in, steps_theta, steps_out, digits = work[0], work[1], work[2], work[3], work[4], work[5]
    width, size = 0, 1
    for number in range(len(base)):
        f = len(base) - 1 - number if backward else number
        if reads[f] >= 0 and not backward:
            v, step = var[start[f]], 1
            for k in range(width):
                step *= card[alive[k]] if alive[k] > v else 1
            peak, total = -np.inf, 0.0
            for i in range(size):
                peak = max(peak, table[i] + beta[kept[f] + i])
            for i in range(size):
                scores[i] = math.exp(table[i] + beta[kept[f] + i] - peak)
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
            scores[i], places[i] = table[source] + (scale[f] * theta[address] if prior[f] or not backward else 0), place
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
        for i in range(size if reads[f] >= 0 and backward else 0):
            beta[kept[f] + i] = table[i]
    return True
