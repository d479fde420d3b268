"""What a model expects of its examples: axes, and the sizes, data and variables that lie along them."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, Literal

import numpy as np

from fgc.base import limits
from fgc.base.errors import LimitError

Label = bool | int | str
Domains = Mapping[str, tuple[Label, ...]]  # the labels collected so far for each open domain

_OPERATORS = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": np.floor_divide,
    "%": np.mod,
    "**": np.power,
    "min": np.minimum,
    "max": np.maximum,
}


@dataclass(frozen=True)
class Arithmetic:
    """Integer arithmetic on sizes. An operand is an integer, a size's name, or more arithmetic."""

    operator: str
    left: Extent
    right: Extent


Extent = int | str | Arithmetic


def value_of(extent: Extent, sizes: Mapping[str, Any]) -> Any:
    """An integer, or an array of them where the sizes are arrays over examples."""
    if isinstance(extent, Arithmetic):
        operator, left, right = _OPERATORS[extent.operator], value_of(extent.left, sizes), value_of(extent.right, sizes)
        with np.errstate(all="ignore"):
            if extent.operator not in ("//", "%") and (abs(operator(left, right, dtype=float)) > limits.INTEGER).any():
                raise LimitError("with these sizes, the length or an end of an axis is past 2**62")
            return operator(left, right)
    return sizes[extent] if isinstance(extent, str) else extent


def sizes_in(extent: Extent) -> frozenset[str]:
    if isinstance(extent, Arithmetic):
        return sizes_in(extent.left) | sizes_in(extent.right)
    return frozenset([extent] if isinstance(extent, str) else [])


composed = partial(unicodedata.normalize, "NFC")  # the form in which all text is compared


def spelling(label: object) -> str:
    """The text by which a label is matched. A time at midnight is spelt as its date, as a .csv file has it."""
    if isinstance(label, np.datetime64):
        label = label.astype("M8[us]").item()
    if isinstance(label, datetime):
        return str(label).removesuffix(" 00:00:00")
    return str(label).lower() if isinstance(label, bool | np.bool_) else str(label)


def as_subscript(label: object) -> str:
    """A label's spelling, in quotes unless it is a word or no text at all."""
    if isinstance(label, str) and not label.isidentifier():
        return '"' + label.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return spelling(label)


@dataclass(frozen=True)
class Axis:
    """An ordered set of labels, in one of three forms.

    Listed: `labels`, which are all bools, all integers or all strings (a mixed list keeps its integers as such).
    Open: the domain named `open`, whose labels come from training data.
    Otherwise a range: the `count` integers from `low`. The axis `n` has `count == "n"` and `low == 0`.
    """

    name: str = field(compare=False)  # as the model spells it
    labels: tuple[Label, ...] | None = None
    open: str | None = None
    low: Extent = 0
    count: Extent = 0
    is_bool: bool = False  # (False, True) == (0, 1) in Python

    @property
    def is_range(self) -> bool:
        return self.labels is None and self.open is None

    @property
    def sizes(self) -> frozenset[str]:
        return sizes_in(self.low) | sizes_in(self.count)

    def extent(self, sizes: Mapping[str, Any], domains: Domains) -> Any:
        """The number of labels: an integer, or an array of them where the sizes are arrays over examples."""
        if self.labels is not None:
            return len(self.labels)
        if self.open is not None:
            return len(domains.get(self.open, ()))
        count = value_of(self.count, sizes)
        return max(count, 0) if isinstance(count, int) else np.maximum(count, 0)

    def labels_for(self, sizes: Mapping[str, int], domains: Domains) -> tuple[Label, ...] | range:
        """The labels, in one example."""
        if self.labels is not None:
            return self.labels
        if self.open is not None:
            return domains.get(self.open, ())
        low = int(value_of(self.low, sizes))
        return range(low, low + int(self.extent(sizes, domains)))


BOOL = Axis("bool", labels=(False, True), is_bool=True)


@dataclass(frozen=True)
class Field:
    """A `data` or `var` declaration. The type of a "var" is an axis.

    A `var` of type `real` or `int` has the role "observed": it is never summed over, and is read as data with gaps.
    """

    name: str
    role: Literal["data", "var", "observed"]
    axes: tuple[Axis, ...]
    type: Axis | Literal["int", "real", "text", "bag"]
    # Its `from`: a header, a pattern such as "day*", a number from 1, or the headers that fill the last axis.
    column: str | int | tuple[str, ...] | None = None


@dataclass(frozen=True)
class Schema:
    fields: Mapping[str, Field]  # in the order of declaration
    sizes: Mapping[str, str | int | None] = field(default_factory=dict)  # each size, with its `from` column
    group_by: str | int | None = None
    # The model's `Factor`s, which tell where data may be missing. Without them it may not be.
    factors: tuple[Any, ...] | None = field(default=None, compare=False, repr=False)
