"""Where a call computes, and how a tensor's memory reaches an engine."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fgc.base.arrays import Reals

HOST = torch.device("cpu")


def home(device: torch.device) -> torch.device:
    """Where the tables for tensors on that device are built. They are float64, which MPS, for one, does not have."""
    return device if device.type == "cuda" else HOST


def on_host(tensor: Tensor) -> Reals:
    return tensor.detach().cpu().numpy()


def shared(tensor: Tensor) -> Any:
    """The same memory, as an engine takes it.

    numba's kernels run on the default stream, which does not wait for PyTorch's others. They have ended by the time
    that an engine returns.
    """
    if not tensor.is_cuda:
        return tensor.detach().numpy()
    torch.cuda.current_stream(tensor.device).synchronize()
    return tensor.detach()


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Within it, engines allocate and run on that GPU."""
    if device.type != "cuda":
        return nullcontext()
    from fgc.runtime.cuda import require_gpu

    require_gpu()
    from numba import cuda

    context: AbstractContextManager[object] = cuda.gpus[device.index]
    return context
