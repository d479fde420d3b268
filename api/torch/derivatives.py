"""log Z, the beliefs and the entropy as functions of theta for autograd. A derivative that we lack raises.

    d log Z / d theta = mu        d mu / d theta = Cov(phi, phi)        d entropy / d theta = -Cov(phi, score)

where phi(y) counts how often the assignment y reads each entry of theta.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from fgc.base.arrays import Reals
from fgc.base.errors import ImpossibleError, LimitError
from fgc.torch.devices import on_host

F = TypeVar("F")
uncompiled: Callable[[F], F] = torch.compiler.disable  # inference is numpy and numba, which torch.compile cannot trace

_NO_WEIGHTS = np.zeros(0)
_THIRD = "log Z has two derivatives, and marginals and the entropy have one: the next cannot be given"


class TensorEngine(Protocol):
    """An engine for one batch under one kind of evidence.

    `weights` and the results that are arrays are over the examples.
    """

    @property
    def examples(self) -> int: ...

    def log_z(self, theta: Tensor) -> Reals: ...

    def gradient(self, theta: Tensor, mu: Tensor, weights: Reals) -> Any:
        """Adds the weighted beliefs to mu. An engine that has to sum returns log Z as well."""

    def covariance(self, theta: Reals, direction: Reals | None, weights: Reals) -> tuple[Reals, Reals]:
        """(the mean of the direction as a score, the weighted Hessian of log Z times it). `None` is the score."""


def log_z(theta: Tensor, engines: Sequence[TensorEngine], eager: Sequence[bool]) -> Tensor:
    """Log Z, as [engines, examples].

    An `eager` engine finds its beliefs at once; they serve if examples weigh the same.
    """
    return _apply(_LogZ, theta, engines, eager)


def beliefs(theta: Tensor, engine: TensorEngine) -> tuple[Tensor, Reals]:
    """(mu, each example's log Z)."""
    weights, mu = np.ones(engine.examples), torch.zeros_like(theta)
    values = engine.gradient(theta, mu, weights)
    return _apply(_Beliefs, theta, torch.from_numpy(weights), engine, [mu]), values


def entropy(theta: Tensor, engine: TensorEngine, log_z: Reals) -> Tensor:
    """Each example's entropy, given its log Z."""
    return _apply(_Entropy, theta, engine, log_z)


def possible(log_z: Reals) -> Reals:
    """The examples' log Z, if none is -inf."""
    if log_z.min(initial=0) == -np.inf:
        raise ImpossibleError("the model and the labels of an example allow no state")
    return log_z


def final(value: Tensor, message: str, *inputs: Tensor) -> Tensor:
    """The value, as a function of the inputs whose derivative raises a LimitError. Without this it would be 0."""
    return _apply(_Final, message, [value.detach()], *inputs) if torch.is_grad_enabled() else value


def once(theta: Tensor, message: str) -> Tensor:
    """theta, for a function whose second derivative would be wrong."""
    return _apply(_Once, theta, message)


def _apply(function: Any, *arguments: Any) -> Tensor:
    result: Tensor = function.apply(*arguments)
    return result


class _LogZ(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, theta: Tensor, engines: Sequence[TensorEngine], eager: Sequence[bool]) -> Tensor:
        context.save_for_backward(theta)
        context.engines, context.beliefs, values = engines, {}, []
        for number, engine in enumerate(engines):
            if eager[number]:
                mu = context.beliefs[number] = torch.zeros_like(theta)
                values.append(engine.gradient(theta, mu, np.ones(engine.examples)))
            else:
                values.append(engine.log_z(theta))
        return torch.as_tensor(np.stack(values), device=theta.device)

    @staticmethod
    @uncompiled
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, None, None]:
        (theta,) = context.saved_tensors
        total, again = torch.zeros_like(theta), torch.is_grad_enabled()
        for number, (engine, weights) in enumerate(zip(context.engines, on_host(slopes.contiguous()), strict=True)):
            mu = torch.zeros_like(theta) if again else total
            if number in context.beliefs and weights.min() == weights.max():
                mu.add_(context.beliefs[number], alpha=weights[0])
            else:
                engine.gradient(theta, mu, weights)
            if again:
                total = total + _apply(_Beliefs, theta, slopes[number], engine, [mu])
        return total, None, None


class _Beliefs(torch.autograd.Function):
    """The sum of `weights[example]` times its beliefs. The caller finds it, and hides it from autograd in a list."""

    @staticmethod
    def forward(context: Any, theta: Tensor, weights: Tensor, engine: TensorEngine, mu: list[Tensor]) -> Tensor:
        context.save_for_backward(theta, weights)
        context.engine = engine
        return mu[0]

    @staticmethod
    @uncompiled
    def backward(context: Any, direction: Tensor) -> tuple[Tensor, Tensor, None, None]:
        theta, weights = context.saved_tensors
        means, product = context.engine.covariance(on_host(theta), on_host(direction), on_host(weights))
        slopes = torch.as_tensor(product, device=theta.device), torch.as_tensor(means, device=weights.device)
        of_theta, of_weights = (final(slope, _THIRD, theta, weights, direction) for slope in slopes)
        return of_theta, of_weights, None, None


class _Entropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, theta: Tensor, engine: TensorEngine, log_z: Reals) -> Tensor:
        context.save_for_backward(theta)
        context.engine = engine
        mean = engine.covariance(on_host(theta), None, _NO_WEIGHTS)[0]
        return torch.as_tensor(np.maximum(log_z - mean, 0.0), device=theta.device)

    @staticmethod
    @uncompiled
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, None, None]:
        (theta,) = context.saved_tensors
        product = context.engine.covariance(on_host(theta), None, -on_host(slopes))[1]
        return final(torch.as_tensor(product, device=theta.device), _THIRD, theta, slopes), None, None


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, message: str, value: list[Tensor], *inputs: Tensor) -> Tensor:
        context.message = message
        return value[0]

    @staticmethod
    def backward(context: Any, slope: Tensor) -> None:
        raise LimitError(context.message, hint="call `.detach()` on what needs no derivative")


class _Once(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, theta: Tensor, message: str) -> Tensor:
        context.save_for_backward(theta)
        context.message = message
        return theta.view_as(theta)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        return final(slope, context.message, *context.saved_tensors, slope), None
