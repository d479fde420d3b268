"""What a model has learned or been told, apart from its text."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Integers, Reals
from fgc.compiler.grounding import guards
from fgc.compiler.ir.program import Program, Weight
from fgc.compiler.schema import Domains, Label, spelling

if TYPE_CHECKING:
    from fgc.compiler.grounding.keys import Keys


@dataclass(frozen=True, eq=False)
class Parameters:
    """Nothing in it is ever written to."""

    values: Mapping[str, Reals] = field(default_factory=dict)  # in the stored shape; only those fitted or set
    keys: Mapping[str, Keys] = field(default_factory=dict)  # of those with `text` axes
    domains: Domains = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)  # those that the caller fixed, or that shape `values`

    def all_keys(self, program: Program) -> dict[str, Keys]:
        """Each weight's keys, with none yet for a weight that has not been fitted or set."""
        from fgc.compiler.grounding.keys import Keys

        keyed = [weight for weight in program.weights.values() if weight.text_axes]
        return {weight.name: self.keys.get(weight.name, Keys.empty(weight.text_axes)) for weight in keyed}

    def arrays(self, program: Program, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Reals]:
        """Every weight: its value, or else its start."""
        return {
            name: self.values[name] if name in self.values else self.start(weight, shapes[name])
            for name, weight in program.weights.items()
        }

    def unset(self, program: Program) -> list[str]:
        return [name for name, weight in program.weights.items() if name not in self.values and weight.start is None]

    def passing(self, weight: Weight, shape: tuple[int, ...]) -> Flags:
        """The entries that pass the weight's guard, in that stored shape."""
        return guards.passing(weight, shape, self.sizes, self.domains)

    def start(self, weight: Weight, shape: tuple[int, ...]) -> Reals:
        values = np.full(shape, weight.first_value(shape))
        if weight.text_axes:
            values[0] = 0.0
        if weight.is_guarded:
            values = np.where(self.passing(weight, shape), values, 0.0)
            values /= values.sum(axis=-1, keepdims=True) if weight.simplex else 1.0
        return values


class Entry(NamedTuple):
    """One number of a weight."""

    name: str
    labels: tuple[Label, ...]  # in the declared order
    at: int  # its flat place in the stored array

    @property
    def title(self) -> str:
        return f"{self.name}[{', '.join(map(spelling, self.labels))}]" if self.labels else self.name


def labelled(
    weight: Weight, keys: Keys | None, at: Integers, sizes: Mapping[str, int], domains: Domains
) -> list[Entry]:
    """The entries at those flat places of the stored array."""
    if not (len(at) and weight.axes):
        return [Entry(weight.name, (), 0)] * len(at)
    places = list(np.unravel_index(at, weight.shape(sizes, domains, len(keys or ()))))
    texts = iter(zip(*keys.take(places.pop(0)).texts(), strict=True) if keys is not None else ())
    columns = []
    for axis in weight.axes:
        labels = axis.labels_for(sizes, domains) if axis else None
        columns.append(next(texts) if labels is None else [labels[k] for k in places.pop(0).tolist()])
    return [Entry(weight.name, tuple(labels), place) for place, *labels in zip(at.tolist(), *columns, strict=True)]
