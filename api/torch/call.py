"""One call of the module. As for any other caller, a plate or a scan is answered by its emitted function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from fgc.compiler.schedule.placing import Unscheduled
from fgc.runtime.core.options import Options
from fgc.runtime.exact.batches import ByName, Declined
from fgc.runtime.queries import inference
from fgc.torch.batches import Padded
from fgc.torch.devices import HOST
from fgc.torch.emitted import EmittedCall
from fgc.torch.grounded import GroundCall, Grounds

R = TypeVar("R")


@dataclass
class Call:
    """The ground graph serves other models, a GPU, the entropy, the best few, and all that takes a covariance."""

    grounds: Grounds
    given: Padded
    tensors: Mapping[str, Tensor]  # the weights, and the data that stay tensors
    device: torch.device
    options: Options
    draws: int
    seed: Callable[[], int]

    @property
    def exact(self) -> bool:
        """Whether all results so far are."""
        return "_ground" not in vars(self) or self._ground.exact

    def nll(self) -> Tensor:
        return self._either(lambda call: call.nll(lambda tensors: self._on_ground(tensors).nll()), GroundCall.nll)

    def log_z(self) -> Tensor:
        return self._either(lambda call: call.log_z(lambda tensors: self._on_ground(tensors).log_z()), GroundCall.log_z)

    def marginals(self) -> dict[str, Tensor]:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors.values()):
            return self._ground.marginals()
        return self._either(
            lambda call: {name: torch.from_numpy(mu) for name, mu in call.marginals().items()}, GroundCall.marginals
        )

    def map(self) -> ByName:
        return self._either(EmittedCall.map, GroundCall.map)

    def sample(self, count: int) -> ByName:
        return self._either(lambda call: call.sample(count, self.seed()), lambda call: call.sample(count))

    def entropy(self) -> Tensor:
        return self._ground.entropy()

    def top(self, count: int) -> tuple[ByName, Tensor]:
        return self._ground.top(count)

    def _either(self, emitted: Callable[[EmittedCall], R], grounded: Callable[[GroundCall], R]) -> R:
        router = self.grounds.router(self._data)
        if self.device == HOST and not inference.has_counts(self.options):
            with suppress(Unscheduled, Declined):
                return emitted(EmittedCall(self.grounds.program, router, self.given, self.tensors, self.options))
        return grounded(self._ground)

    @cached_property
    def _data(self) -> frozenset[str]:
        return frozenset(self.tensors.keys() & self.given.tensors.keys())

    @cached_property
    def _ground(self) -> GroundCall:
        return self._on_ground(self.tensors)

    def _on_ground(self, tensors: Mapping[str, Tensor]) -> GroundCall:
        filler, partition = self.grounds.of(self.given, self._data, self.device)
        return GroundCall(self.given, filler, partition, tensors, self.options, self.draws, self.seed)
