"""The option `fixed`, from names and labels to entries of the weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fgc import weights as by_label
from fgc.base.arrays import Reals
from fgc.base.errors import DataError, OptionError, nearest
from fgc.compiler.grounding.keys import Keys
from fgc.compiler.ir.program import Program, Weight
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.data.evidence import name_and_subscripts
from fgc.runtime.learning.feature_counts import Entries
from fgc.runtime.learning.fixed import Fixed

_Item = tuple[str, list[str], Any]  # (as it was written, its subscripts, its value)


def fixed_names(program: Program, given: Mapping[str, Any]) -> dict[str, list[_Item]]:
    """The items by weight. This much can be checked without the examples."""
    found: dict[str, list[_Item]] = {}
    for text, value in given.items():
        name, labels = (text, []) if text in program.weights else name_and_subscripts(text)
        if name not in program.weights:
            raise OptionError(f"`fixed` names `{name}`, which is not a weight", hint=nearest(name, program.weights))
        if len(labels) > len(program.weights[name].axes):
            raise OptionError(f"`fixed` names `{text}`, which has too many subscripts")
        found.setdefault(name, []).append((text, labels, value))
    return found


def fixed_entries(program: Program, known: Parameters, given: Mapping[str, Any]) -> dict[str, Fixed]:
    """The entries of the weights that are held fixed.

    `known` has the labels and sizes of the examples. Of two items that name one entry, the later counts.
    """
    found = {}
    for name, items in fixed_names(program, given).items():
        try:
            found[name] = _of_weight(program.weights[name], known, items)
        except DataError as error:
            raise OptionError(f"in `fixed`, {error.message}", hint=error.hint) from None
    return found


def _of_weight(weight: Weight, known: Parameters, items: list[_Item]) -> Fixed:
    keys, indices, whole = Keys.empty(weight.text_axes) if weight.text_axes else None, [], False
    for text, labels, value in items:
        words, texts, positions = by_label.located(
            replace(weight, axes=weight.axes[: len(labels)]), known, [(*labels,)]
        )
        if keys is not None and len(texts) == weight.text_axes:
            keys, row = keys.grown(words, texts)
            positions.insert(0, row)
        elif keys is not None and (labels or value is not None):
            hint = f'name single keys; or `["{weight.name}"]` keeps all the values that it has'
            raise DataError(f"`{text}` runs along a `text` axis, which has no end", hint=hint)
        elif keys is not None:
            whole = True
            continue
        indices.append((text, tuple(int(each[0]) for each in positions), _numbers(weight, known, labels, value)))
    shape = weight.shape(known.sizes, known.domains, len(keys or ()))
    values, named, passes = np.full(shape, np.nan), np.zeros(shape, bool), known.passing(weight, shape)
    for text, index, numbers in indices:
        own = np.zeros(shape, bool)
        own[index] = True
        if numbers.ndim and numbers.shape != (wanted := shape[len(index) :]):
            raise DataError(f"`{text}` has the shape {list(wanted)}, not {list(numbers.shape)}")
        if (numbers.ndim or len(index) == len(shape)) and (~passes[index] & (abs(numbers) > 0)).any():
            raise DataError(f"`{text}` must be 0 where the guard of `{weight.name}` fails")
        values[index], named[index] = numbers, True
        if weight.symmetric:
            values = np.where(own.swapaxes(-1, -2) & ~own, values.swapaxes(-1, -2), values)
            named |= named.swapaxes(-1, -2)
            if not np.array_equal(values, values.swapaxes(-1, -2), equal_nan=True):
                raise DataError(f"the weight `{weight.name}` is symmetric, but this value is not")
    by_label.check_bounds(weight, values[passes & ~np.isnan(values)])
    return Fixed(Entries.of(keys, values, named & passes), whole)


def _numbers(weight: Weight, known: Parameters, labels: list[str], value: Any) -> Reals:
    """NaN stands for the present value."""
    if value is None:
        return np.array(np.nan)
    rest = replace(weight, axes=weight.axes[len(labels) :])
    return by_label.as_numbers(weight, by_label.in_order(rest, known, value))
