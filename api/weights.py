"""Reading and changing weights by name and label."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, Reals, floats
from fgc.base.errors import DataError, nearest
from fgc.compiler import indexes
from fgc.compiler.grounding import guards
from fgc.compiler.ir.program import Program, Weight, is_positive_definite, sums_to_one
from fgc.compiler.schema import Label, composed, spelling
from fgc.runtime.core.parameters import Parameters, labelled


class UnknownName(DataError, KeyError):
    """A name that a mapping of weights lacks."""


@dataclass(frozen=True, eq=False, repr=False)
class View(Mapping[str, Reals]):
    _program: Program
    _parameters: Parameters

    def __getitem__(self, name: str) -> Reals:
        weight = declared(self._program, name)
        stored = _stored(weight, self._parameters)
        view = stored[1:] if weight.text_axes else stored.view()
        view.flags.writeable = False
        return view

    def __iter__(self) -> Iterator[str]:
        return iter(self._program.weights)

    def __len__(self) -> int:
        return len(self._program.weights)

    def __repr__(self) -> str:
        return repr(dict(self))


def declared(program: Program, name: str) -> Weight:
    if name not in program.weights:
        raise UnknownName(f"the model has no weight `{name}`", hint=nearest(str(name), program.weights))
    return program.weights[name]


def _stored(weight: Weight, parameters: Parameters) -> Reals:
    """An axis whose size or labels are not known yet is empty."""
    if weight.name in parameters.values:
        return parameters.values[weight.name]
    sizes = {size: 0 for axis in weight.label_axes for size in axis.sizes} | dict(parameters.sizes)
    return parameters.start(weight, weight.shape(sizes, parameters.domains))


def keys(program: Program, parameters: Parameters, name: str) -> list[tuple[str, ...]]:
    if not declared(program, name).text_axes:
        raise DataError(f"the weight `{name}` has no `text` axis")
    return parameters.all_keys(program)[name].texts()


def entry(program: Program, parameters: Parameters, name: str, labels: Sequence[Label]) -> float:
    weight = declared(program, name)
    words, columns, positions = located(weight, parameters, [tuple(labels)])
    rows = [parameters.all_keys(program)[name].rows(words, columns)] if weight.text_axes else []
    return float(_stored(weight, parameters)[(*rows, *positions)].item())


def ranked(
    program: Program, parameters: Parameters, name: str, count: int | None
) -> list[tuple[tuple[Label, ...], float]]:
    weight = declared(program, name)
    stored = _stored(weight, parameters)
    held = np.flatnonzero(stored)
    held = held[np.argsort(-stored.ravel()[held], kind="stable")][:count]
    entries = labelled(weight, parameters.keys.get(name), held, parameters.sizes, parameters.domains)
    return [(entry.labels, value) for entry, value in zip(entries, stored.ravel()[held].tolist(), strict=True)]


def changed(program: Program, parameters: Parameters, name: str, given: Any) -> Parameters:
    weight = declared(program, name)
    parameters = _changed(program, parameters, weight, in_order(weight, parameters, given))
    values = parameters.values[name]
    if wanted := guards.misfit(weight, values, parameters.passing(weight, values.shape)):
        raise DataError(f"the weight `{name}` must be {wanted}")
    if weight.simplex and not sums_to_one(parameters.values[name]):
        raise DataError(f"`{name}` is a simplex, so each row along its last axis must sum to 1")
    if weight.covariance and not is_positive_definite(parameters.values[name]):
        raise DataError(f"`{name}` is a covariance, so it must be positive definite in its last two axes")
    return parameters


def in_order(weight: Weight, parameters: Parameters, given: Any) -> Any:
    """A series or a frame in the order of the axes' labels or, if its rows are keys of `text` axes, as entries."""
    if weight.text_axes and indexes.is_labelled(type(given)) and not indexes.indexes(given)[0].is_default:
        return indexes.entries(given)
    orders: list[indexes.Order] = [lambda _: None] * bool(weight.text_axes)
    for axis in weight.label_axes:
        if axis.open and axis.open not in parameters.domains:
            return given  # `_changed` says that its shape is not known
        orders.append(indexes.order_on(weight.name, axis, parameters.domains[axis.open] if axis.open else None))
    return indexes.aligned(weight.name, given, orders)


def as_numbers(weight: Weight, given: Any) -> Reals:
    try:
        numbers = floats(given)
    except (TypeError, ValueError):
        raise DataError(f"the weight `{weight.name}` takes numbers, in rows of equal length") from None
    check_bounds(weight, numbers[(numbers != 0) | (not weight.is_guarded)])
    return numbers


def check_bounds(weight: Weight, numbers: Reals) -> None:
    if not weight.allows(numbers).all():
        within = "strictly within" if any(weight.strict) else "within"
        raise DataError(
            f"the weight `{weight.name}` must be finite and {within} its bounds, {weight.lower:g} and {weight.upper:g}"
        )


def _changed(program: Program, parameters: Parameters, weight: Weight, given: Any) -> Parameters:
    name = weight.name
    numbers = as_numbers(weight, list(given.values()) if isinstance(given, Mapping) else given)
    if not isinstance(given, Mapping):  # its shape may be the first news of a size
        lengths = zip(weight.label_axes[::-1], numbers.shape[::-1], strict=False)
        sizes = {axis.count: length for axis, length in lengths if isinstance(axis.count, str)}
        parameters = replace(parameters, sizes=sizes | dict(parameters.sizes))
    for axis in weight.label_axes:
        if axis.sizes - parameters.sizes.keys() or (axis.open and axis.open not in parameters.domains):
            hint = "fit the model first" if axis.open else "give the size in `consts`"
            raise DataError(f"the shape of `{name}` is not known, since the labels of `{axis.name}` are not", hint=hint)
    stored = _stored(weight, parameters).copy()
    if isinstance(given, Mapping):
        return _with_entries(program, parameters, weight, stored, list(given), numbers)
    shown = stored[1:] if weight.text_axes else stored
    if numbers.ndim and numbers.shape != shown.shape:
        raise DataError(f"the weight `{name}` has the shape {list(shown.shape)}, not {list(numbers.shape)}")
    passes = parameters.passing(weight, shown.shape)
    shown[...] = numbers if numbers.ndim else np.where(passes, numbers, 0.0)
    check_bounds(weight, shown[passes] if numbers.ndim else numbers)
    if weight.symmetric and not np.array_equal(stored, stored.swapaxes(-1, -2)):
        raise DataError(f"the weight `{name}` is symmetric, but this value is not")
    return replace(parameters, values={**parameters.values, name: stored})


def _with_entries(
    program: Program, parameters: Parameters, weight: Weight, stored: Reals, entries: list[Any], numbers: Reals
) -> Parameters:
    if numbers.ndim > 1:
        raise DataError(f"each entry of `{weight.name}` takes one number")
    words, columns, places = located(weight, parameters, [e if isinstance(e, tuple) else (e,) for e in entries])
    if weight.text_axes:
        grown, rows = parameters.all_keys(program)[weight.name].grown(words, columns)
        stored = np.concatenate([stored, np.zeros((len(grown) + 1 - len(stored), *stored.shape[1:]))])
        parameters, places = replace(parameters, keys={**parameters.keys, weight.name: grown}), [rows, *places]
    check_bounds(weight, numbers[parameters.passing(weight, stored.shape)[tuple(places)]])
    stored[tuple(places)] = numbers if places else numbers.sum()
    if weight.symmetric:
        stored[(*places[:-2], places[-1], places[-2])] = numbers
        if not np.array_equal(stored[tuple(places)], numbers):
            raise DataError(f"the weight `{weight.name}` is symmetric, but these entries are not")
    return replace(parameters, values={**parameters.values, weight.name: stored})


def located(
    weight: Weight, parameters: Parameters, entries: list[tuple[Any, ...]]
) -> tuple[list[str], list[Integers], list[AnyIntegers]]:
    """(words, a column of codes into them for each text axis, a column of positions for each other axis)."""
    for labels in entries:
        if len(labels) != len(weight.axes):
            raise DataError(
                f"an entry of `{weight.name}` has {len(weight.axes)} labels, and {labels!r} has {len(labels)}"
            )
    words: dict[str, int] = {}
    texts, positions = list[Integers](), list[AnyIntegers]()
    for number, axis in enumerate(weight.axes):
        column = [composed(spelling(labels[number])) for labels in entries]
        if axis is None:
            texts.append(np.array([words.setdefault(word, len(words)) for word in column], np.int64))
            continue
        known = axis.labels_for(parameters.sizes, parameters.domains) if axis.sizes <= parameters.sizes.keys() else ()
        place = {composed(spelling(label)): at for at, label in enumerate(known)} | (
            {"0": 0, "1": 1} if axis.is_bool else {}
        )
        for word in set(column) - place.keys():
            raise DataError(f"`{word}` is not a label of `{axis.name}`", hint=nearest(word, place))
        positions.append(np.array([place[word] for word in column], np.int64))
    return list(words), texts, positions
