"""Optional dependencies."""

from __future__ import annotations

import importlib
from typing import Any

from fgc.base.errors import Error


class MissingExtraError(Error, ImportError):
    pass


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        message = f"this needs {module.partition('.')[0]}, which is not installed"
        raise MissingExtraError(message, hint=f'install it with: pip install "fgc[{extra}]"') from None
