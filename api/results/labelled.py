"""Arrays with the names and labels of an example's variables: the base classes of results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Integers
from fgc.base.errors import DataError, nearest
from fgc.base.extras import optional
from fgc.base.files import PathLike
from fgc.compiler.batch import Batch
from fgc.compiler.schema import Axis, Domains, Field, Label, Schema, spelling
from fgc.results import markup
from fgc.runtime import data
from fgc.runtime.core.report import Report
from fgc.weights import UnknownName

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fgc.plots.canvas import Panel

_MOST_CELLS = 40  # of a result that Jupyter shows as a table
_KEPT = 1024  # sets of sizes


@dataclass(frozen=True)
class Example:
    """The shapes and labels of one example."""

    schema: Schema
    sizes: Mapping[str, int]
    domains: Domains
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for each size whose positions have names
    _shapes: dict[tuple[str, bool], tuple[int, ...]] = field(default_factory=dict, compare=False, repr=False)
    _labels: dict[str, Array] = field(default_factory=dict, compare=False, repr=False)  # by variable

    @staticmethod
    def of(schema: Schema, batch: Batch, example: int = 0) -> Example:
        names = {
            size: [
                batch.words[code] for code in column.values[column.start[example] : column.start[example + 1]].tolist()
            ]
            for size, column in batch.names.items()
        }
        return Example(schema, batch.sizes_of(example), batch.domains, names)

    @staticmethod
    def shared(known: dict[Any, Example], schema: Schema, batch: Batch, example: int = 0) -> Example:
        """The one among those `known` that has the same sizes, unless positions have names. They are of one model."""
        if batch.names:
            return Example.of(schema, batch, example)
        key = tuple([(name, size.item(example)) for name, size in batch.sizes.items()])
        if (found := known.get(key)) is None:
            if len(known) >= _KEPT:
                known.clear()
            found = known[key] = Example.of(schema, batch, example)
        return found

    def along(self, axis: Axis) -> Sequence[Label]:
        named = isinstance(axis.count, str) and axis.low == 0 and self.names.get(axis.count)
        return named or axis.labels_for(self.sizes, self.domains)

    def shape(self, name: str, *, labelled: bool = False) -> tuple[int, ...]:
        """The shape of a variable or of data; if `labelled`, with a last axis for its labels."""
        if (found := self._shapes.get((name, labelled))) is None:
            axes = (*self.schema.fields[name].axes, *([self.type(name)] if labelled else ()))
            found = self._shapes[name, labelled] = tuple(int(axis.extent(self.sizes, self.domains)) for axis in axes)
        return found

    def entry(self, target: str) -> tuple[str, Integers, tuple[int, ...]]:
        """(the name, the cells, their shape) of `y` or `y[3]`."""
        return data.entry(self.schema, target, self.sizes, self.domains, self.names)

    def type(self, target: str) -> Axis:
        found = self.field(target).type
        if not isinstance(found, Axis):
            raise DataError(f"`{target}` has no labels", hint=f"it is `{found}`")
        return found

    def field(self, target: str) -> Field:
        return self.schema.fields.get(target) or self.schema.fields[target.partition("[")[0].strip()]

    def labels(self, target: str) -> Sequence[Label]:
        return self.along(self.type(target))

    def axes(self, target: str) -> dict[str, Sequence[Label]]:
        """The labels along each axis that the target leaves free, under distinct names."""
        name, _, shape = self.entry(target)
        axes, found = self.schema.fields[name].axes, dict[str, Sequence[Label]]()
        for number, axis in enumerate(axes[len(axes) - len(shape) :]):
            title = axis.name if axis.name.isidentifier() else "index"
            found[f"{title}_{number}" if title in found else title] = self.along(axis)
        return found

    def labelled(self, target: str, positions: AnyIntegers) -> Any:
        """Labels: an array or, for one position, a plain value."""
        if not positions.ndim:
            return self.labels(target)[int(positions)]
        if (found := self._labels.get(name := self.field(target).name)) is None:
            if isinstance(labels := self.labels(target), range):
                return positions.astype(np.int64) + labels.start
            found = self._labels[name] = _array(tuple(labels), tuple(map(type, labels)))
        return found[positions]


@lru_cache(16)
def _array(labels: tuple[Label, ...], kinds: tuple[type, ...]) -> Array:
    """The kinds are part of the key, since True equals 1."""
    return np.array(labels, object if len(set(kinds)) > 1 else None)


class Displayed(ABC):
    report: Report

    @abstractmethod
    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        """The result as a table: (a header, rows)."""

    def to_frame(self) -> Any:
        """`rows` as a pandas frame, with the report in its `attrs`."""
        header, rows = self.rows()
        frame = optional("pandas", "frames").DataFrame(rows, columns=header)
        frame.attrs["report"] = self.report.as_dict()
        return frame

    def plot(self, path: PathLike | None = None) -> Figure:
        """A matplotlib figure that suits the shape, which is saved if there is a path."""
        from fgc import plots

        return plots.plot([self._panels], path)

    def __repr__(self) -> str:
        return "\n".join([*self._lines(), f"[{self.report}]"])

    def _repr_html_(self) -> str:
        if self._size() > _MOST_CELLS:
            return markup.preformatted(repr(self))
        return markup.table(*self.rows(), self._caption())

    @abstractmethod
    def _lines(self) -> list[str]:
        """The text for a terminal, shortened if it is long."""

    def _panels(self) -> list[Panel]:
        return []

    def _size(self) -> int:
        return 1

    def _caption(self) -> str:
        return str(self.report)


@dataclass(frozen=True, eq=False, repr=False)
class ByVariable(Displayed, Mapping[str, Any]):
    """Arrays by variable, or by the targets that were asked for. An entry such as `"y[3]"` may be looked up too."""

    _values: Mapping[str, Any]
    example: Example
    report: Report

    _leading = 0  # axes before the variable's own

    def __getitem__(self, target: str) -> Any:
        if isinstance(target, str) and target in self._values:
            return self._values[target]
        name = target.partition("[")[0].strip() if isinstance(target, str) else None
        if name not in self._values:
            raise UnknownName(f"this result has no `{target}`", hint=nearest(str(target), self._values))
        try:
            _, cells, shape = self.example.entry(target)
        except DataError as error:
            raise UnknownName(error.message, hint=error.hint) from None
        whole = np.asarray(self._values[name])
        before, after = (
            whole.shape[: self._leading],
            whole.shape[self._leading + len(self.example.schema.fields[name].axes) :],
        )
        found = whole.reshape(*before, -1, *after).take(cells, self._leading).reshape(before + shape + after)
        return found if found.ndim else found.item()

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Mapping)
            and self.keys() == other.keys()
            and all(np.array_equal(self[k], other[k]) for k in self)
        )

    @property
    def discrete(self) -> list[str]:
        """The targets that have labels. Draws may hold `real` and `int` variables too."""
        return [target for target in self if self.example.field(target).role == "var"]

    def labels(self, target: str) -> list[Label]:
        return list(self.example.labels(target))

    def positions(self, target: str) -> Integers:
        """The labels of an assignment or of draws, as their places in `labels(target)`."""
        place = {label: at for at, label in enumerate(self.labels(target))}
        labels = np.asarray(self[target])
        return np.array([place[label] for label in labels.ravel().tolist()], np.int64).reshape(labels.shape)

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        """One row for each entry of each variable."""
        return ["variable", "label"], [
            row for target in self for row in zip(self._entries(target), np.ravel(self[target]).tolist(), strict=True)
        ]

    def _size(self) -> int:
        return sum(map(np.size, self.values()))

    def _entries(self, target: str) -> list[str]:
        axes = [list(map(spelling, labels)) for labels in self.example.axes(target).values()]
        opening = f"{target.rstrip()[:-1]}, " if "[" in target else f"{target}["
        return [f"{opening}{', '.join(labels)}]" for labels in product(*axes)] if axes else [target]
