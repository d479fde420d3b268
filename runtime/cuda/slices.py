"""Where a thread for each variable finds its numbers, so that the threads of a warp read neighbouring addresses.

Variables are renumbered by colour. Ragged rows are stored in slices of 32 (sliced ELLPACK; Monakov, Lokhmotov and
Avetisyan, 2010): entry k of row r is at `slices[r // 32] + r % 32 + 32 * k`, and each row is padded to the longest
of its slice.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Integers, offsets
from fgc.compiler.analysis.forests import colours
from fgc.compiler.analysis.incidence import incidence
from fgc.compiler.graph import Graph
from fgc.runtime.cuda.device import DeviceArray, download, empty, full, upload
from fgc.runtime.cuda.kernels import Each, function

WARP = 32


class Colouring:
    """`graph` is the given one with its variables renumbered: colour by colour, and last those that have no choice.

    No two variables of one colour share a factor. Within a colour, those with about as much work lie together.
    """

    def __init__(self, graph: Graph) -> None:
        colour = colours(graph, incidence(graph))
        count = int(colour[graph.card > 1].max(initial=-1)) + 1
        colour[graph.card == 1] = count
        magnitudes = (np.frexp(size - 1)[1].astype(np.int8) for size in (graph.degree, graph.card))
        order = np.lexsort((*magnitudes, colour.astype(np.min_scalar_type(count))))
        self.bounds = offsets(np.bincount(colour, minlength=count))[: count + 1]
        self.rank = np.empty(graph.variables, np.int32)  # each variable's new number
        self.rank[order] = np.arange(graph.variables)
        by_variable = {name: getattr(graph, name)[order] for name in ("card", "first", "example")}
        self.graph = replace(graph, var=self.rank[graph.var], **by_variable)
        self.largest = int(np.diff(self.bounds).max(initial=1))


class Slices:
    """The layout of rows that have the given lengths.

    Each may have `room` for more entries. On the host the rows lie end to end: in their order, or in that of `rows`.
    """

    def __init__(self, lengths: AnyIntegers, room: AnyIntegers | None = None, rows: AnyIntegers | None = None) -> None:
        self._lengths, self._rows, room = lengths, rows, lengths if room is None else room
        longest = np.append(room, np.zeros(-len(room) % WARP, room.dtype)).reshape(-1, WARP).max(axis=1)
        self.start = WARP * offsets(longest)
        self.size = int(self.start[-1])

    def first(self, rows: AnyIntegers) -> Integers:
        """Where those rows begin."""
        found: Integers = self.start[rows // WARP] + rows % WARP
        return found

    def spread(self, values: Array, padding: float = 0) -> DeviceArray:
        """A sliced copy of the host's rows."""
        sliced = full(self.size, padding, values.dtype.type)
        _copy_rows(len(self._lengths), *self._places, upload(values), sliced, True)
        return sliced

    def gather(self, sliced: DeviceArray) -> Array:
        """The inverse of `spread`."""
        values = empty(self._lengths.sum(), sliced.dtype)
        _copy_rows(len(self._lengths), *self._places, values, sliced, False)
        return download(values)

    @cached_property
    def _places(self) -> tuple[DeviceArray, DeviceArray]:
        rows = np.arange(len(self._lengths)) if self._rows is None else self._rows
        return upload(offsets(self._lengths[rows]), np.int32), upload(self.first(rows), np.int32)


@function
def locate(slices: DeviceArray, row: int) -> tuple[int, int]:
    """(where a row begins, its length with the padding)."""
    start = slices[row // WARP]
    return start + row % WARP, (slices[row // WARP + 1] - start) // WARP


@Each
def _copy_rows(
    i: int, start: DeviceArray, first: DeviceArray, values: DeviceArray, sliced: DeviceArray, inward: bool
) -> None:
    for k in range(start[i + 1] - start[i]):
        if inward:
            sliced[first[i] + WARP * k] = values[start[i] + k]
        else:
            values[start[i] + k] = sliced[first[i] + WARP * k]
