"""The module's queries of a plate or a scan, by its emitted functions. Data that need a gradient count as weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgc.base.arrays import Reals
from fgc.base.team import Team
from fgc.compiler.batch import Batch
from fgc.compiler.grounding.calls import prepared
from fgc.compiler.grounding.families import integrated
from fgc.compiler.ir.program import Program
from fgc.runtime.core.options import Options
from fgc.runtime.exact.batches import ByName
from fgc.runtime.exact.routes import Router
from fgc.runtime.exact.scheduled import Scheduled
from fgc.runtime.queries import inference
from fgc.torch.batches import Padded
from fgc.torch.derivatives import possible, uncompiled
from fgc.torch.devices import on_host

Grounded = Callable[[Mapping[str, Tensor]], Tensor]  # the same value by the ground graph, which has two derivatives


class EmittedCall:
    """Each query raises `Unscheduled` or `Declined` if the ground graph must answer it."""

    def __init__(
        self, program: Program, router: Router, given: Padded, tensors: Mapping[str, Tensor], options: Options
    ) -> None:
        self._program, self._router, self.given, self._tensors = program, router, given, tensors
        self._options, self.team = replace(options, time=options.time / max(given.count, 1)), Team(options.threads)
        self._batch = given.examples(unchecked=tensors)
        columns = self._batch.columns
        self.weights = prepared(
            {
                name: columns[name].values if name in columns else np.asarray(on_host(tensor.double()), order="C")
                for name, tensor in tensors.items()
            }
        )

    def _engine(self, batch: Batch, wanted: Collection[str] = ()) -> Scheduled:
        return self._router.scheduled(batch, self._options, wanted)

    def log_z(self, grounded: Grounded) -> Tensor:
        return self._sum([(self._engine(self._batch), 1.0)], grounded)

    def nll(self, grounded: Grounded) -> Tensor:
        labelled = self._engine(self._batch)
        if self._program.is_directed:
            return torch.from_numpy(labelled.directed_log_z()) + self._sum([(labelled, -1.0)], grounded)
        free = integrated(self._program, self._batch)
        return self._sum([(self._engine(free), 1.0), (labelled, -1.0)], grounded)

    def _sum(self, terms: Sequence[tuple[Scheduled, float]], grounded: Grounded) -> Tensor:
        # Views, so that no input is a function of another.
        inputs = {name: tensor.view_as(tensor) for name, tensor in self._tensors.items()}
        eager = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs.values())
        function: Any = _SignedLogZ
        found: Tensor = function.apply(self, terms, eager, grounded, list(inputs), *inputs.values())
        return found

    def marginals(self) -> ByName:
        return self._by_variable(Scheduled.marginals)

    def map(self) -> ByName:
        return self._by_variable(Scheduled.map)

    def sample(self, count: int, seed: int) -> ByName:
        variables = self._router.variables.values()
        inference.reserve_draws(
            count, sum(int(self._batch.cells(each.axes).sum()) for each in variables), self._options
        )
        return self._by_variable(lambda engine, weights, team: engine.draws(weights, count, seed, team))

    def _by_variable(self, ask: Callable[..., tuple[ByName, Reals]]) -> ByName:
        found, totals = ask(self._engine(self._batch, self._router.variables), self.weights, self.team)
        possible(totals)
        return found

    def gradient(self, terms: Sequence[tuple[Scheduled, float]], shares: Reals) -> tuple[Reals, dict[str, Reals]]:
        """(each example's signed sum of log Z, the gradient of `shares` times those, by tensor)."""
        sums = {name: np.zeros(each.shape) for name, each in self.weights.items()}
        values = sum(
            sign * possible(engine.gradient(self.weights, sums, sign * shares, self.team)) for engine, sign in terms
        )
        padded = {name: self.given.padded(name, each) for name, each in sums.items() if name in self._batch.columns}
        return np.asarray(values), sums | padded


class _SignedLogZ(torch.autograd.Function):
    """A signed sum of log Zs, for autograd.

    If `eager`, it finds the gradient at once, which serves if the examples weigh the same.
    """

    @staticmethod
    def forward(
        context: Any,
        call: EmittedCall,
        terms: Sequence[tuple[Scheduled, float]],
        eager: bool,
        grounded: Grounded,
        names: list[str],
        *inputs: Tensor,
    ) -> Tensor:
        context.save_for_backward(*inputs)
        context.parts, context.gradient = (call, terms, grounded, names), None
        if eager:
            values, context.gradient = call.gradient(terms, np.ones(call.given.count))
        else:
            values = np.sum([sign * possible(engine.log_z(call.weights, call.team)) for engine, sign in terms], axis=0)
        return torch.from_numpy(values)

    @staticmethod
    @uncompiled
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        call, terms, grounded, names = context.parts
        inputs = dict(zip(names, context.saved_tensors, strict=True))
        if torch.is_grad_enabled():  # this gradient is to be differentiated
            varying = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
            each = torch.autograd.grad(grounded(inputs), [*varying.values()], slopes, True, True, allow_unused=True)
            return *[None] * 5, *map(dict(zip(varying, each, strict=True)).get, names)
        shares = on_host(slopes.contiguous())
        same = context.gradient is not None and shares.min() == shares.max()
        sums, scale = (context.gradient, shares[0]) if same else (call.gradient(terms, shares)[1], 1.0)
        return *[None] * 5, *(torch.as_tensor(sums[name] * scale, dtype=inputs[name].dtype) for name in names)
