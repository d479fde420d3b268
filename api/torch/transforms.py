"""The table of transforms in tensors: from a parameter to the weight that it stands for."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from fgc.base.arrays import Flags
from fgc.compiler.ir.program import Weight
from fgc.runtime.learning.transforms import Coordinates, Freedom, constrained
from fgc.torch import devices


class Transform:
    """A parameter has its weight's shape. Its entries that fail the guard have no effect."""

    def __init__(self, weight: Weight, passes: Flags) -> None:
        self._weight, self._passes, mapped = weight, passes, []
        if weight.is_transformed:
            places = np.where(passes, np.arange(passes.size).reshape(passes.shape), -1)
            mapped.append(Freedom(weight, places, np.full(passes.shape, np.nan)))
        self.coordinates = Coordinates(passes.size, mapped)

    def declared(self, x: Tensor) -> Tensor:
        if not self._weight.is_transformed:
            return self._guarded(x)
        x = self._guarded(x.to(devices.home(x.device)).double())
        if self._weight.covariance:
            u = x.tril(-1) + torch.eye(x.shape[-1], device=x.device)
            return u * x.diagonal(0, -2, -1).exp().unsqueeze(-2) @ u.mT
        if self._weight.simplex:  # the outer guard keeps the slope of log 0 from the other entries
            return self._guarded(x * x / (x * x).sum(-1, keepdim=True))
        w = flat = x.flatten()
        for stage in self.coordinates.stages:
            places = torch.tensor(stage.places, device=x.device)
            lower = self._weight.lower if stage.previous is None else w[torch.tensor(stage.previous, device=x.device)]
            w = w.index_put((places,), constrained(stage.kind, flat[places], lower, self._weight.upper, torch.exp))
        return w.reshape(x.shape)

    def _guarded(self, x: Tensor) -> Tensor:
        return torch.where(torch.tensor(self._passes, device=x.device), x, 0.0) if self._weight.is_guarded else x
