"""A target's labels as the caller spells them, in scikit-learn's sorted order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fgc.base.arrays import Array, Integers
from fgc.compiler.schema import Axis, Field, Label, Schema
from fgc.runtime import data
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.data.scalars import is_missing


@dataclass(frozen=True)
class Classes:
    """The classes that scikit-learn sees.

    `values` are sorted, and `values[k]` is the label at `positions[k]` of the model's `labels`.
    """

    values: Array
    positions: Integers
    labels: Array

    @staticmethod
    def of(target: Field, parameters: Parameters, given: Sequence[Any], codes: Sequence[Label] | None) -> Classes:
        """The classes, from the distinct values of `y`. A label that `y` lacks takes the type of those that it has."""
        assert isinstance(target.type, Axis)
        labels = list(target.type.labels_for(parameters.sizes, parameters.domains))
        values = list[Any](labels)
        if codes:
            values = [codes.index(label) for label in labels]
        elif given:
            if len(kinds := set(map(type, given))) == 1 and isinstance(labels[0], int):
                values = list(map(kinds.pop(), labels))
            schema = Schema({target.name: replace(target, axes=())}, dict.fromkeys(target.type.sizes))
            sizes = {size: parameters.sizes[size] for size in target.type.sizes}
            read = data.read(schema, {target.name: given}, domains=parameters.domains, sizes=sizes)
            for value, position in zip(given, read.columns[target.name].values.tolist(), strict=True):
                if position >= 0:
                    values[position] = value
        order = np.argsort(values)
        return Classes(np.array(values)[order], order, np.array(labels)[order])

    def named(self, labels: Any) -> Array:
        """The caller's values for an array of the model's labels."""
        order = np.argsort(self.labels)
        found = np.asarray(labels).astype(self.labels.dtype)
        values: Array = self.values[order[np.searchsorted(self.labels, found, sorter=order)]]
        return values


def distinct(y: Iterable[Any], axes: int) -> list[Any]:
    """The labels that `y` names, in which each example has so many axes."""
    return [value.item() if isinstance(value, np.generic) else value for value in dict.fromkeys(_leaves(y, axes + 1))]


def _leaves(values: Any, depth: int) -> Iterator[Any]:
    if isinstance(values, np.ndarray) and values.dtype != object:
        yield from (value for value in np.unique(np.ma.compressed(values)).tolist() if value == value)
    elif isinstance(values, Set):
        yield from values
    elif not depth:
        if isinstance(values, str | int | float | np.generic) and not is_missing(values):
            yield values
    elif isinstance(values, Iterable) and not isinstance(values, str | Mapping):
        for value in values:
            yield from _leaves(value, depth - 1)


def encoding(target: Field, parameters: Parameters, given: Sequence[Any]) -> list[Label] | None:
    """The labels that the codes 0, 1, ... stand for, if `y` holds codes: a closed domain's, in the declared order.

    Integers stand for themselves. But scikit-learn's ensembles pass all their ranks, so that 0, 1 are -1, 1.
    """
    axis = target.type
    if not isinstance(axis, Axis) or axis.open or axis.sizes - parameters.sizes.keys():
        return None
    labels = axis.labels_for(parameters.sizes, {})
    if not given or not all(value in range(len(labels)) for value in given):
        return None
    if all(int(value) in labels or str(int(value)) in labels for value in given):
        return None
    if not any(isinstance(label, str) for label in labels):
        return sorted(labels) if len(given) == len(labels) and not target.axes else None
    return list(labels)


def decoded(y: Any, codes: Sequence[Label], axes: int) -> Any:
    """A value of so many axes, with labels in place of its codes."""
    if isinstance(y, Set):
        return {decoded(each, codes, 0) for each in y}
    if axes and isinstance(y, Iterable):
        return [decoded(each, codes, axes - 1) for each in y]
    return codes[int(y)] if isinstance(y, int | float | np.number | np.bool_) and not is_missing(y) else y
