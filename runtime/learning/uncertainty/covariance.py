"""The covariance of fitted weights, and the log likelihood, for each way of fitting.

| objective | covariance |
| --- | --- |
| the likelihood | the inverse of the observed information H: exact, or from draws |
| pseudo-likelihood, or `robust` | the sandwich H^-1 J H^-1, where J is the variance of the gradient (Godambe) |
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fgc.base.arrays import Flags, Reals
from fgc.base.errors import LimitError, OptionError
from fgc.base.team import Team
from fgc.compiler.problem import Problem
from fgc.runtime.core.options import Options
from fgc.runtime.core.report import Report
from fgc.runtime.learning import inference
from fgc.runtime.learning.inference import Gradient
from fgc.runtime.learning.information import Information, confirmed, resolved
from fgc.runtime.learning.losses.likelihood import Likelihood
from fgc.runtime.learning.losses.pseudolikelihood import PseudoLikelihood
from fgc.runtime.learning.objective import LossOf, Smooth, Task
from fgc.runtime.learning.optimisers.convergence import on_strict_bounds
from fgc.runtime.learning.parameter_vector import Space
from fgc.runtime.learning.prediction import Predictor
from fgc.runtime.learning.shard import Part
from fgc.runtime.learning.uncertainty.dimension import dimension
from fgc.runtime.learning.uncertainty.reweighting import Reweighted

_NEGLIGIBLE = 1e-6  # a probability below it lies on the bound, unless the examples' count makes up for that
_CLUSTERS, _CLUSTERS_PER_WEIGHT = 30, 5  # examples that are enough for a sandwich over examples
_MOST_SCORES = 2**24  # slopes of examples that are held at once
_STEP = 3e-3  # standard errors
_AT_THE_OPTIMUM = 1e-3  # likewise
_ALONG, _ALONG_A_CURVE = 1e-5, 1e-3  # the cosine with a flat direction that error in that direction explains


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """All in the coordinates x of a `Space`."""

    x: Reals
    information: Information
    spread: Reals  # `spread @ spread.T` is the covariance
    bounded: Flags  # like x: whether the entry lies on a bound, and is taken as known
    tolerance: float
    distance: float  # to the stationary point, in standard errors: the Newton decrement
    log_likelihood: float  # NaN where it is out of reach
    report: Report
    source: str  # of the standard errors, in words
    log_likelihood_stderr: float = 0.0  # NaN for an estimate whose error is not known
    log_pseudolikelihood: float | None = None
    parameters: int = 0  # for AIC and BIC

    def stderr(self, slopes: Reals) -> Reals:
        """The standard errors of functions with those gradients [..., x], by the delta method.

        One that is not determined has NaN.
        """
        flat, scale = self.information.flat, self.information.scale
        lengths = np.linalg.norm(slopes * scale, axis=-1)[..., None] * np.linalg.norm(flat / scale[:, None], axis=0)
        loose = (abs(slopes @ flat) > self.tolerance * lengths).any(axis=-1)
        found = np.linalg.norm(slopes @ self.spread, axis=-1)
        return np.where(loose | ((found == 0) & slopes[..., self.bounded].any(axis=-1)), np.nan, found)


def uncertainty(task: Task, options: Options, *, robust: bool = False) -> Uncertainty:
    """The uncertainty of the task's initial weights. Of its options it reads only the objective."""
    exact = _exact(task, options)
    if task.options.objective == "likelihood":
        if robust and not exact:
            hint = 'a fit with `objective = "pseudolikelihood"` has a sandwich'
            raise OptionError("`robust` needs the exact likelihood of each example", hint=hint)
        found = _measured(task, exact) if exact else _sampled(task, options)
        found = _sandwich(task, found, partial(_scores, options=options), local=False) if robust else found
    else:
        found = _measured(task, _total(task, partial(PseudoLikelihood, memory=options.memory)))
        true = -exact(found.x)[0] if exact else math.nan
        local = not robust and task.counts.total < max(_CLUSTERS, _CLUSTERS_PER_WEIGHT * len(found.spread.T))
        found = _sandwich(task, found, partial(_scatter, local=local, memory=options.memory), local=local)
        found = replace(found, log_likelihood=true, log_pseudolikelihood=found.log_likelihood)
    return replace(found, parameters=_parameters(task, found, options, exact=exact is not None))


def _parameters(task: Task, found: Uncertainty, options: Options, *, exact: bool) -> int:
    """The model's `dimension`. Where that needs inference which is out of reach, the Hessian tells what is flat."""
    space, firm = task.space, len(found.information.signs)
    free = int((task.penalty.lower < task.penalty.upper).sum()) - len(space.coordinates.rows)  # each sums to 1
    # A Hessian off the optimum shows curvature along a ridge that bends.
    least = firm if task.convex or found.distance < _AT_THE_OPTIMUM else 0
    if least < free and (exact or task.program.is_directed):
        engine = inference.for_likelihood(options)
        if (rank := dimension(task, found.x, found.information.scale, engine)) is not None:
            return min(max(rank, least), free)
    return free - len(found.information.flat.T)


def _total(task: Task, loss: LossOf) -> Smooth:
    return Smooth([task.corpus.total(task.space, loss)], task.space.coordinates)


def _measured(task: Task, loss: Smooth) -> Uncertainty:
    """The uncertainty from the Hessian of that total loss."""
    coordinates, report = task.space.coordinates, Report("exact", True)
    value, gradient = loss(x := coordinates.free(task.space.initial))
    product = partial(loss.hessian, x, gradient)
    with np.errstate(all="ignore"):
        matrix = np.nan_to_num(product(np.eye(len(x))), posinf=0.0, neginf=0.0)
    bounded, held = _held(task, x)
    bounded |= on_strict_bounds(coordinates, loss, x, matrix.diagonal(), 1.0)
    found = confirmed(resolved((matrix + matrix.T) / 2, product, ~(bounded | held)), loss, x, value, gradient, 1.0)
    if (down := found.signs < 0).any():
        found = found.without(down)
        report = report.doubting("the weights are at a saddle of the likelihood of these examples")
    tolerance, distance = _ALONG if task.convex else _ALONG_A_CURVE, float(np.linalg.norm(gradient @ found.axes))
    return Uncertainty(
        x,
        found,
        found.axes,
        bounded,
        tolerance,
        distance,
        -value,
        report,
        "the observed information of the exact likelihood",
    )


def _held(task: Task, x: Reals) -> tuple[Flags, Flags]:
    """bool, like x: (the entries on a bound; the largest of each row of a simplex, where only ratios matter)."""
    w, held = task.space.initial, np.zeros(len(x), bool)
    bounded = (x <= task.penalty.lower) | (x >= task.penalty.upper)
    for row in task.space.coordinates.rows:
        bounded[row] = w[row] * max(task.counts.total / 100, 1) < _NEGLIGIBLE
        bounded[row] |= (~bounded[row]).sum() == 1
        held[row[w[row].argmax()]] = True
    return bounded, held


def _exact(task: Task, options: Options) -> Smooth | None:
    """The total negative log likelihood, unless a fit would take it by an approximate method."""
    if options.method not in ("auto", "exact"):
        return None
    try:
        exact = inference.for_likelihood(options)
        return _total(task, partial(Likelihood, inference=exact))
    except LimitError:
        if options.method == "exact" and task.options.objective == "likelihood":
            raise
        return None


def _sampled(task: Task, options: Options) -> Uncertainty:
    """Whatever is easy, such as summing out hidden labels given the rest, is still exact."""
    share, samplers = replace(options, time=options.time / len(task.corpus.map(lambda *_: 0))), list[Reweighted]()

    def of(problem: Problem, team: Team) -> Gradient:
        if easy := options.method == "auto" and inference.easily(problem, team, options):
            return easy
        samplers.append(sampler := Reweighted(problem, share, calls=2 * len(task.space) + 6))
        return sampler

    found = _measured(task, _total(task, partial(Likelihood, inference=of)))
    if not samplers:
        return found
    report = min((sampler.report for sampler in samplers), key=lambda report: report.converged)
    errors = [sampler.stderr for sampler in samplers]
    return replace(
        found,
        report=replace(report, exact=False).doubting(report.doubt or found.report.doubt),
        source=f"the observed information in {min(sampler.count for sampler in samplers):,} draws",
        log_likelihood_stderr=math.hypot(*errors),
    )


def _sandwich(task: Task, found: Uncertainty, scatter: Callable[..., Reals], *, local: bool) -> Uncertainty:
    """J is summed over examples; or if `local`, over pairs of labels that share a factor.

    That assumes the model: given the rest, the terms of other pairs are independent (Comets and Janzura).
    """
    axes = found.information.axes
    rank = axes.shape[1]
    sums = task.corpus.sum(partial(scatter, space=task.space, x=found.x, axes=axes))
    values, vectors = np.linalg.eigh(sums[1:].reshape(rank, rank))
    found = replace(found, source=f"the sandwich over {'neighbouring labels' if local else 'examples'}")
    if sums[0] < 2 * rank or values.min(initial=0) < -1e-6:
        doubt = "too few of the labels are independent of each other for a sandwich; fit the likelihood instead"
        if not local:
            doubt = f"a sandwich for {rank:,} parameters needs {2 * rank:,} examples, and there are {sums[0]:,.10g}"
        return replace(found, spread=axes * np.nan, report=found.report.doubting(doubt))
    return replace(found, spread=axes @ (vectors * np.sqrt(values.clip(0))))


def _scores(part: Part, team: Team, *, space: Space, x: Reals, axes: Reals, options: Options) -> Reals:
    """The scatter of the examples' gradients, as in `_scatter`, for the likelihood.

    An example's weight says how many times it was seen.
    """
    options, rank = replace(options, method="exact", threads=team.threads), axes.shape[1]
    predictor, found = Predictor(part.compiled, space.parameters(x)), np.zeros((rank, rank))
    for some in np.array_split(np.arange(part.batch.count), 1 + part.batch.count * rank // _MOST_SCORES):
        batch, slopes = part.batch.take(some), np.empty((rank, len(some)))
        for row, step in zip(slopes, _STEP * axes.T, strict=True):
            up, down = (predictor.at(space.parameters(at)).losses(batch, None, options) for at in (x + step, x - step))
            row[:] = (up - down) / (2 * _STEP)
        found += slopes * part.weights[some] @ slopes.T
    return np.append(part.weights.sum(), found)


def _scatter(part: Part, team: Team, *, space: Space, x: Reals, axes: Reals, local: bool, memory: int) -> Reals:
    """The count of independent terms and J along the axes, end to end."""
    loss, binding = PseudoLikelihood(part, team, memory=memory), space.bind(part.ground.keys)
    gather, pairs = loss.dependence(local=local)

    def terms(at: Reals) -> Reals:
        binding.differentiate(
            lambda weights, gradient: loss(weights, gradient, team, each), space.coordinates.declared(at)
        )
        return np.asarray(gather @ each)

    each = np.zeros(gather.shape[1])
    slopes = np.array([terms(x + step) - terms(x - step) for step in _STEP * axes.T]) / (2 * _STEP)
    slopes = slopes.reshape(axes.shape[1], gather.shape[0])
    independent = (1 / pairs.diagonal() / np.diff(pairs.indptr)).sum()
    return np.append(independent, slopes @ (pairs @ slopes.T))
