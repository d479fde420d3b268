"""Reading sizes off the shapes of the values, and checking every shape against its declaration."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fgc.base.arrays import Integers
from fgc.base.errors import DataError
from fgc.compiler.schema import Arithmetic, Domains, Field, Schema, sizes_in, value_of
from fgc.runtime.data.cells import UNKNOWN, CellFault, Given, shown
from fgc.runtime.data.parts import SourcePart
from fgc.runtime.data.scalars import integer, is_missing


def solve(
    schema: Schema, fields: Mapping[str, Field], part: SourcePart, fixed: Mapping[str, int]
) -> dict[str, Integers]:
    """Each size in each example. The first value to tell one decides it; `check_shape` holds the rest to that."""
    sizes = {name: _stated(name, part, fixed) for name in schema.sizes}
    indirect = []
    for name, given in part.values.items():
        for axis, lengths in zip(fields[name].axes, given.shapes.T, strict=True):
            if isinstance(axis.count, str):
                np.copyto(sizes[axis.count], lengths, where=sizes[axis.count] < 0)
            elif isinstance(axis.count, Arithmetic):
                indirect.append((axis.count, lengths))
    for _ in sizes:  # each round settles a size, or none ever will
        for extent, lengths in indirect:
            invert(extent, lengths, sizes)
    for name, size in sizes.items():
        if size.min() < 0:
            _settle(name, size, fields, part)
    return sizes


def _stated(name: str, part: SourcePart, fixed: Mapping[str, int]) -> Integers:
    """A size as the caller or the source states it outright."""
    size = np.full(part.count, _length(name, fixed[name]) if name in fixed else UNKNOWN)
    if (given := part.values.get(name)) is None:
        return size
    cells, lengths = given.cells.shared(), []
    for index, value in enumerate(cells.values):
        try:
            lengths.append(size[0] if is_missing(value) else _length(name, value))
            if name in fixed and lengths[-1] != size[0]:
                raise DataError(f"the size `{name}` is given as {lengths[-1]}, but is fixed at {size[0]}")
        except DataError as error:
            raise given.error(CellFault(cells.first_with(index), error.message)) from None
    return cells.spread(np.array(lengths, np.int64))


def _length(name: str, value: object) -> int:
    length = integer(value)
    if length is None or length < 0:
        raise DataError(f"the size `{name}` must be a whole number, 0 or more, not {shown(value)}")
    return length


def invert(extent: Arithmetic, lengths: Integers, sizes: Mapping[str, Integers]) -> None:
    """Solves `extent == lengths` for a size, in the examples where it is the only unknown and the extent is linear."""
    names = sizes_in(extent)
    for name in sorted(names):
        todo = (sizes[name] < 0) & (lengths >= 0)
        for other in names - {name}:
            todo &= sizes[other] >= 0
        if todo.any():
            known = {other: sizes[other][todo] for other in names}
            at_zero, at_one, at_two = (value_of(extent, {**known, name: known[name] * 0 + k}) for k in range(3))
            slope = at_one - at_zero
            guess = (lengths[todo] - at_zero) // np.where(slope == 0, 1, slope)
            linear = (slope != 0) & (at_two - at_one == slope) & (guess >= 0)
            sizes[name][todo] = np.where(linear, guess, UNKNOWN)


def _settle(name: str, size: Integers, fields: Mapping[str, Field], part: SourcePart) -> None:
    """An empty list hides the lengths of its later axes: such an example takes the size that the others have."""
    for key, given in part.values.items():
        for k, axis in enumerate(fields[key].axes):
            if axis.count == name:
                size[(size < 0) & (given.shapes[:, :k] == 0).any(axis=1)] = size.max()
    if size.min() < 0:
        raise part.place(int(size.argmin())).error(
            f"the size `{name}` cannot be read off the data", f"give it a value, as in `{name} = 10`"
        )


def check_shape(field: Field, given: Given, sizes: Mapping[str, Integers], domains: Domains) -> None:
    for k, axis in enumerate(field.axes):
        lengths, extent = given.shapes[:, k], axis.extent(sizes, domains)
        wrong = lengths != extent
        if np.count_nonzero(wrong) and (wrong := wrong & (lengths >= 0)).any():
            example = int(wrong.argmax())
            expected = np.broadcast_to(extent, len(lengths))[example]
            along = f" along axis {k + 1}" if len(field.axes) > 1 else ""
            raise (
                given.where(example, 0)
                ._replace(column=None)
                .error(
                    f"`{field.name}` has length {lengths[example]}{along}, where {expected} is expected",
                    f"it is declared as {declaration(field)}"
                    + "".join(f", and `{name}` is {sizes[name][example]}" for name in sorted(axis.sizes)),
                )
            )


def declaration(field: Field) -> str:
    axes = ", ".join(axis.name for axis in field.axes)
    return f"`{field.name}[{axes}]`" if axes else f"`{field.name}`, with no axes"
