"""fgc: a language and compiler for discrete factor graphs."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fgc.base.errors import (
    ConvergenceWarning,
    DataError,
    Error,
    ImpossibleError,
    LimitError,
    ModelError,
    ModelWarning,
    OptionError,
)

if TYPE_CHECKING:
    from fgc.comparison import compare
    from fgc.loading import compile, load
    from fgc.model import Model
    from fgc.posterior import Posterior

__version__ = "0.3.0"
__all__ = [
    "ConvergenceWarning",
    "DataError",
    "Error",
    "ImpossibleError",
    "LimitError",
    "Model",
    "ModelError",
    "ModelWarning",
    "OptionError",
    "Posterior",
    "compare",
    "compile",
    "load",
]

# These bring numpy and lark with them, so they are imported on first use.
_LAZY = {"compare": "comparison", "compile": "loading", "load": "loading", "Model": "model", "Posterior": "posterior"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fgc' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fgc.{_LAZY[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext fgc` adds the `%%fg` cell."""
    importlib.import_module("fgc.notebook").register(shell)


def __dir__() -> list[str]:
    return __all__
