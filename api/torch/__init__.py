"""A model as a PyTorch module."""

from fgc.base.extras import optional

optional("torch", "torch")

from fgc.torch.module import Module  # noqa: E402

__all__ = ["Module"]
