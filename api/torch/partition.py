"""log Z of each example as a differentiable function of theta, whose gradient is the beliefs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fgc.base.arrays import Array
from fgc.base.team import Team
from fgc.compiler.problem import Problem
from fgc.runtime.circuits import evaluation


class Engine(Protocol):
    def log_z(self, theta: Any, team: Team) -> Any: ...

    def gradient(self, theta: Any, mu: Any, weights: Any, team: Team) -> Any: ...


@dataclass(frozen=True)
class MeanScore:
    """Of one assignment, the log Z of that evidence; of draws, a stand-in with log Z's gradient on average."""

    problem: Problem
    states: Array  # [rows, variables]

    def log_z(self, theta: Array, team: Team) -> Any:
        return evaluation.scores(Problem(self.problem.graph, theta, self.problem.circuit), self.states).mean(axis=0)

    def gradient(self, theta: Array, mu: Array, weights: Array, team: Team) -> None:
        evaluation.tally(self.problem, mu, self.states, weights / len(self.states))


def log_z(theta: Tensor, engine: Engine, team: Team) -> Tensor:
    if isinstance(engine, MeanScore) and theta.is_cuda:  # a gather, which can stay on the device
        graph = engine.problem.graph
        at = np.concatenate([graph.first + engine.states, graph.addresses(engine.states)], axis=1)
        example = np.concatenate([graph.example, graph.example[graph.var[graph.start[:-1]]]])
        scale = theta.new_tensor(np.concatenate([np.ones(graph.variables), graph.scale]))
        scores = scale * theta[torch.as_tensor(at, device=theta.device)].mean(dim=0)
        return theta.new_zeros(graph.examples).index_add(0, torch.as_tensor(example, device=theta.device), scores)
    result: Tensor = _LogZ.apply(theta, engine, team)  # type: ignore[no-untyped-call]
    return result


def shared(tensor: Tensor) -> Any:
    """The same memory, as an engine takes it."""
    return tensor.detach() if tensor.is_cuda else tensor.detach().numpy()


class _LogZ(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, theta: Tensor, engine: Engine, team: Team) -> Tensor:
        context.save_for_backward(theta)
        context.engine, context.team = engine, team
        return torch.as_tensor(engine.log_z(shared(theta), team), device=theta.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, None, None]:
        (theta,) = context.saved_tensors
        mu = torch.zeros_like(theta)
        context.engine.gradient(shared(theta), shared(mu), slopes.cpu().contiguous().numpy(), context.team)
        return mu, None, None
