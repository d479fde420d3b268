"""The log posterior density of the weights, but for a constant, and its gradient."""

from __future__ import annotations

import math
from functools import cached_property, partial
from string import ascii_lowercase

import numpy as np

from fgc.base.arrays import Reals
from fgc.base.errors import LimitError, ModelError
from fgc.base.team import Team
from fgc.compiler.grounding.calls import prepared
from fgc.compiler.grounding.priors import Priors
from fgc.compiler.grounding.tables import UndefinedScore
from fgc.compiler.ir.program import Weight
from fgc.runtime.core.options import Options
from fgc.runtime.exact.routes import Router
from fgc.runtime.exact.scheduled import InPlace, Scheduled
from fgc.runtime.learning import inference
from fgc.runtime.learning.losses.batched import BatchLikelihood
from fgc.runtime.learning.losses.likelihood import Likelihood
from fgc.runtime.learning.objective import Task
from fgc.runtime.learning.posterior.transforms import Transform, WeightLayout

_SECONDS = 1.0  # of one gradient, of which a run needs tens of thousands


def without_prior(entry: str, weight: Weight) -> ModelError:
    if weight.text_axes or weight.sparse:
        hint = "a `text` axis or `sparse` rules a prior out: give it axes of labels"
    else:
        indices = list(ascii_lowercase[8:][: len(weight.axes) - weight.simplex - 2 * weight.covariance])
        loops, subscript = (f" for {', '.join(indices)}", f"[{', '.join(indices)}]") if indices else ("", "")
        guard = f" if {indices[-2]} <= {indices[-1]}" if weight.symmetric and not weight.covariance else ""
        family = (
            "dirichlet(1)" if weight.simplex else "inv_wishart(nu, scale)" if weight.covariance else "normal(0, 10)"
        )
        hint = f"give it one, as in `factor{loops}{guard}: {weight.name}{subscript} ~ {family}`"
    return ModelError(f"`{entry}` has no prior, and so no posterior", weight.span, hint)


class Density:
    """Every free weight must have a prior. It keeps its workspace, so it serves one thread at a time."""

    def __init__(self, task: Task, team: Team) -> None:
        program, space, options = task.program, task.space, task.options
        self._team, self._priors = team, Priors(program, space.sizes, space.domains)
        self.layout = WeightLayout(list(map(space.freedom, program.weights.values())))
        for name, fixed in self.layout.arrays(self.layout.fixed).items():
            if entry := self._priors.lacking(name, ~fixed):
                raise without_prior(entry, program.weights[name])
        seconds = math.inf if options.method == "exact" else _SECONDS
        exact = inference.Exactly(Options(memory=options.memory), seconds)
        try:
            self._losses = task.corpus.map(partial(Likelihood, inference=exact))
        except LimitError as error:
            hint = '`fit` can approximate the posterior mode; `method = "exact"` lifts a limit of time'
            raise LimitError(f"posterior draws need the exact likelihood, and {error.message}", hint=hint) from None
        self._w, self._gradient = np.zeros((2, self.layout.size))
        self._weights, self._slopes = self.layout.arrays(self._w), self.layout.arrays(self._gradient)

    def __call__(self, transform: Transform, u: Reals) -> tuple[float, Reals]:
        """The log density and its gradient, in unconstrained coordinates. Where a score has no value, it is -inf."""
        log_jacobian = transform.declared(u, self._w)
        self._gradient.fill(0.0)
        if math.isfinite(value := log_jacobian - sum([call() for call in self._in_place])):
            np.negative(self._gradient, out=self._gradient)
        else:
            try:
                value = log_jacobian + sum(self._terms())
            except UndefinedScore:
                value = -math.inf
        slopes = transform.chained(self._w, self._gradient)
        return (value, slopes) if math.isfinite(value + slopes.sum()) else (-math.inf, np.zeros(len(u)))

    @cached_property
    def _in_place(self) -> list[InPlace]:
        """The terms of -log density, as emitted functions. A run takes so many gradients that Python's share counts."""
        arrays, ground = (self._weights, self._slopes), self._priors.ground
        engine = Router(ground.compiled, {}).engine(ground.batch, Options())
        calls = [engine.in_place(*arrays, np.full(1, -1.0), self._team) if isinstance(engine, Scheduled) else None]
        for loss in (each.loss for each in self._losses):
            calls += loss.in_place(*arrays, self._team) if isinstance(loss, BatchLikelihood) else [None]
        return list(filter(None, calls)) if all(calls) else [lambda: math.nan]

    def terms(self, w: Reals) -> tuple[float, float]:
        """(the log prior density, the log likelihood), on the declared scale."""
        self._w[:] = w
        return self._terms()

    def _terms(self) -> tuple[float, float]:
        self._gradient[:] = 0.0
        weights = prepared(self._weights)
        with np.errstate(all="ignore"):
            prior = self._priors.log_density(weights, self._slopes, -1.0)
            loss = sum(each(weights, self._slopes, self._team) for each in self._losses)
        np.negative(self._gradient, out=self._gradient)
        return prior, -loss
