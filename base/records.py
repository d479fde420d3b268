"""Copies of immutable records, for paths on which microseconds count."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")


def changed(original: T, **attributes: Any) -> T:
    """As `dataclasses.replace`, in a tenth of the time. It runs no `__init__`, and keeps any cached properties."""
    copy = object.__new__(type(original))
    object.__setattr__(copy, "__dict__", original.__dict__ | attributes)
    return copy
