"""Dependencies that are optional, or that take too long to import for every run."""

from __future__ import annotations

import importlib
import re
from contextlib import suppress
from typing import Any

from fgc.base.errors import Error


class MissingExtraError(Error, ImportError):
    pass


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        message = f"this needs {module.partition('.')[0]}, which is not installed"
        raise MissingExtraError(message, hint=how_to_install(extra)) from None


def how_to_install(extra: str) -> str:
    """The hint for a missing extra. It names the extra's own packages, since no index need know of fgc."""
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        own = (line for line in metadata.requires("fgc") or () if re.search(f"extra == .{extra}.$", line))
        if packages := " ".join(f'"{line.partition(";")[0].strip()}"' for line in own):
            return f"install it with: pip install {packages}"
    return f'install it, in a clone of fgc, with: pip install ".[{extra}]"'


class Deferred:
    """A module that is imported when one of its attributes is first used."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as `inspect` and `pickle` ask
            raise AttributeError(name)
        setattr(self, name, value := getattr(importlib.import_module(self._module), name))
        return value
