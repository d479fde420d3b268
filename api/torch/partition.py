"""The engines that give a batch's log Z and its derivatives, and the choice among them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fgc.base.arrays import AnyIntegers, Integers, Integers32, Reals, binned
from fgc.base.errors import ConvergenceWarning, LimitError
from fgc.base.team import Team
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.problem import Problem
from fgc.runtime.core import scoring
from fgc.runtime.core.options import Options
from fgc.runtime.learning.inference import Inference, exact
from fgc.torch import derivatives
from fgc.torch.devices import HOST, on_host, selected, shared


class ExactPartition:
    """Exact inference, on the device of the problem's theta. Second derivatives are taken on the host.

    It raises a LimitError if that is out of reach.
    """

    def __init__(self, problem: Problem, device: torch.device, options: Options) -> None:
        self.device, self.examples, self._problem, self._options = device, problem.graph.examples, problem, options
        self._team, self._seconds = Team(options.threads), np.inf if options.method == "exact" else options.time
        with selected(device):
            options = replace(options, device=device.type)
            self._first = exact(problem, self._team, options=options, seconds=self._seconds)

    def log_z(self, theta: Tensor) -> Reals:
        with selected(self.device):
            return self._first.log_z(shared(theta), self._team)

    def gradient(self, theta: Tensor, mu: Tensor, weights: Reals) -> Reals:
        with selected(self.device):
            return self._first.gradient(shared(theta), shared(mu), weights, self._team)

    def covariance(self, theta: Reals, direction: Reals | None, weights: Reals) -> tuple[Reals, Reals]:
        return self._second.covariance(theta, direction, weights, self._team)

    @cached_property
    def _second(self) -> Inference:
        problem = replace(self._problem, theta=on_host(torch.as_tensor(self._problem.theta)))
        options = replace(self._options, device="cpu")
        try:
            return exact(problem, self._team, options=options, seconds=self._seconds, goal="covariance")
        except LimitError as error:
            raise LimitError(
                "a derivative of marginals needs variable elimination to fit", hint=error.message
            ) from None


@dataclass(frozen=True)
class MeanScore:
    """The mean score of some assignments.

    Of one, it is the log Z of that evidence; of draws, a stand-in with log Z's gradient on average.
    """

    problem: Problem
    states: AnyIntegers  # [rows, variables]
    drawn: bool = False

    @property
    def examples(self) -> int:
        return self.problem.graph.examples

    def log_z(self, theta: Tensor) -> Reals:
        return self._score(shared(theta))

    def gradient(self, theta: Tensor, mu: Tensor, weights: Reals) -> None:
        if self.problem.circuit is not None:
            scoring.tally(self.problem, shared(mu), self.states, weights / len(self.states))
            return
        at, scale, example = self._reads
        amounts = scale * weights[example]
        for row in at:
            np.add.at(shared(mu), row, amounts)

    def covariance(self, theta: Reals, direction: Reals | None, weights: Reals) -> tuple[Reals, Reals]:
        """A score is linear in theta, but for a circuit's constants."""
        assert direction is not None
        return self._score(direction) - self._score(np.zeros_like(theta)), np.zeros_like(theta)

    def gathered(self, theta: Tensor) -> Tensor:
        """[1, examples]: `log_z` without a circuit, in tensors, which stay on their device."""
        at, scale, example = (torch.as_tensor(array, device=theta.device) for array in self._reads)
        return theta.new_zeros(self.examples).index_add(0, example, scale * theta[at].sum(dim=0))[None]

    def _score(self, theta: Reals) -> Reals:
        if self.problem.circuit is not None:
            return np.asarray(scoring.scores(replace(self.problem, theta=theta), self.states).mean(axis=0))
        at, scale, example = self._reads
        return binned(example, scale * theta[at].sum(axis=0), self.examples)

    @cached_property
    def _reads(self) -> tuple[Integers, Reals, Integers32]:
        """(the entries of theta [rows, variables + factors], what each counts for in the mean, whose each is)."""
        graph = self.problem.graph
        at = np.concatenate([graph.first + self.states, graph.addresses(self.states)], axis=1)
        scale = np.concatenate([np.ones(graph.variables), graph.scale]) / len(at)
        return at, scale, np.concatenate([graph.example, graph.factor_example])


class Partition:
    """The partition function of one ground.

    Its exact engine is kept from one theta to the next, unless it relies on theta's zeros.
    """

    def __init__(self, ground: Ground) -> None:
        self._ground = ground
        self._kept: ExactPartition | None = None

    def problem(self, theta: Tensor, states: Integers | None) -> Problem:
        """The problem on the host, given the states that are not negative."""
        return self._conditioned(on_host(theta), states)

    def exact(self, theta: Tensor, states: Integers | None, options: Options) -> ExactPartition | None:
        """The exact engine, or `None` if it does not fit.

        It is on theta's GPU if that takes the graph, and otherwise on the host.
        """
        states = states if states is not None and (states[self._ground.graph.card > 1] >= 0).any() else None
        if states is None and self._kept:
            return self._kept
        if options.method not in ("auto", "exact"):
            return None
        engine = None
        if theta.is_cuda and self._ground.circuit is None:
            with suppress(LimitError):
                engine = ExactPartition(self._conditioned(shared(theta), states), theta.device, options)
        try:
            engine = engine or ExactPartition(self.problem(theta, states), HOST, options)
        except LimitError:
            if options.method == "exact":
                raise
            warnings.warn("exact inference does not fit, so this is approximate", ConvergenceWarning, stacklevel=2)
        if states is None and theta.detach().min() > -np.inf:
            self._kept = engine
        return engine

    def log_z(
        self,
        theta: Tensor,
        evidence: Sequence[Integers | None],
        options: Options,
        draw: Callable[[Problem], AnyIntegers],
    ) -> tuple[Tensor, bool]:
        """([kinds of evidence, examples], whether all are exact). Those that are not are the mean score of draws."""
        engines = [self._engine(theta, states, options, draw) for states in evidence]
        if drawn := any(isinstance(engine, MeanScore) and engine.drawn for engine in engines):
            theta = derivatives.once(theta, "where inference is not exact, log Z and `nll` have only one derivative")
        return values(theta, engines), not drawn

    def _engine(
        self, theta: Tensor, states: Integers | None, options: Options, draw: Callable[[Problem], AnyIntegers]
    ) -> ExactPartition | MeanScore:
        if states is not None and states.min(initial=0) >= 0:
            return MeanScore(self._conditioned(np.zeros(0), None), states[None])
        if engine := self.exact(theta, states, options):
            return engine
        problem = self.problem(theta, states)
        return MeanScore(problem, draw(problem), drawn=True)

    def _conditioned(self, theta: Reals, states: Integers | None) -> Problem:
        problem = Problem(self._ground.graph, theta, self._ground.circuit)
        return problem if states is None else problem.condition(states)


def values(theta: Tensor, engines: Sequence[ExactPartition | MeanScore]) -> Tensor:
    """[engines, examples]: the log Z that each gives, as a differentiable function of theta."""

    def summed(theta: Tensor, engines: Sequence[ExactPartition | MeanScore]) -> Tensor:
        return derivatives.log_z(
            theta, engines, [theta.requires_grad and isinstance(e, ExactPartition) for e in engines]
        )

    def from_gpu(engine: ExactPartition | MeanScore) -> Tensor:
        if isinstance(engine, MeanScore) and engine.problem.circuit is None:
            return engine.gathered(theta)
        return summed(theta.to(engine.device if isinstance(engine, ExactPartition) else HOST), [engine]).to(
            theta.device
        )

    return torch.cat([from_gpu(engine) for engine in engines]) if theta.is_cuda else summed(theta, engines)
