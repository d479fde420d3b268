"""Dask collections and futures as sources of examples. Their partitions are computed on the workers, and stay there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from fgc.base.errors import DataError
from fgc.base.extras import optional
from fgc.compiler.schema import Schema
from fgc.runtime.cluster.workers import Future, Workers, dask, distributed
from fgc.runtime.data.frames import FRAME, frame_table, is_frame
from fgc.runtime.data.layout import layout_of
from fgc.runtime.data.parts import inputs
from fgc.runtime.data.sources import listed


class Origin(NamedTuple):
    """A reader counts a partition's rows and examples from its start. This says where that is."""

    name: str
    rows: int = 0  # before it

    def placed(self, error: DataError) -> DataError:
        if error.file in (None, FRAME):
            error.file, error.row = self.name, error.row and error.row + self.rows
        return error

    def place(self, within: Callable[..., str], example: int, *at: object) -> str:
        place = within(example, *at).removeprefix(f"{FRAME}, ")
        row = place.removeprefix("row ")
        return f"{self.name}, {f'row {int(row) + self.rows}' if row.isdecimal() else place}"


class Partitions(NamedTuple):
    """The partitions of a Dask collection that hold anything."""

    futures: list[Future]
    origins: list[Origin]
    sizes: list[int]


def are_dask(sources: Any) -> bool:
    given = sources if isinstance(sources, list | tuple) else [sources]
    kinds = {isinstance(source, distributed.Future) or dask.is_dask_collection(source) for source in given}
    if len(kinds) > 1:
        raise DataError("some of the sources are Dask's and others are not", hint="wrap the others in `dask.delayed`")
    return kinds == {True}


def computed(workers: Workers, schema: Schema, sources: Any) -> Partitions:
    """A bag, a data frame, a delayed source or the future of one; or a list of those."""
    found = Partitions([], [], [])
    done = 0
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        cut = hasattr(type(source), "to_delayed")
        futures = workers.client.compute(list(source.to_delayed()) if cut else [source])
        sizes = workers.ask(_size, futures)
        held = [k for k, size in enumerate(sizes) if size]
        origins = [Origin(f"partition {done + k}") for k in held]
        own = Partitions([futures[k] for k in held], origins, [sizes[k] for k in held])
        own = _mended(workers, schema, own) if cut and is_frame(source) else own
        found = Partitions(found.futures + own.futures, found.origins + own.origins, found.sizes + own.sizes)
        done += len(futures)
    if not found.futures:
        raise DataError("no examples are given")
    return found


def _size(partition: Any) -> int:
    return len(partition) if is_frame(partition) else len(listed(partition))


def _mended(workers: Workers, schema: Schema, cut: Partitions) -> Partitions:
    """Dask cuts a frame at any row. Rows that go on with the example before them move to its partition."""
    edges = workers.ask(partial(_edges, schema), cut.futures)
    strays = [0] + [
        first if _first_rows(schema, _stacked([before.iloc[1:], after.iloc[:1]])) == 2 else 0
        for (_, before), (first, after) in pairwise(edges)
    ]
    starting = [k for k, size in enumerate(cut.sizes) if strays[k] < size]
    found = Partitions([], [], [])
    for k, following in pairwise([*starting, len(edges)]):
        rows = [slice(strays[k], None), *map(slice, strays[k + 1 : following + 1])]
        number = k * len(workers) // len(edges)
        found.futures.append(workers.start(number, partial(_stitched, rows), *cut.futures[k : k + len(rows)]))
        found.origins.append(Origin(FRAME, sum(found.sizes)))
        found.sizes.append(cut.sizes[k] - strays[k] + sum(strays[k + 1 : following + 1]))
    return found


def _edges(schema: Schema, frame: Any) -> tuple[int, Any]:
    """(the rows of its first example, a frame of its first and last row)."""
    return _first_rows(schema, frame), frame.iloc[[0, -1]]


def _first_rows(schema: Schema, frame: Any) -> int:
    return int(layout_of(schema, inputs(schema), frame_table(frame), excerpt=True).start[1])


def _stitched(rows: Sequence[slice], *frames: Any) -> Any:
    return _stacked([frame.iloc[own] for frame, own in zip(frames, rows, strict=True)])


def _stacked(frames: Sequence[Any]) -> Any:
    return optional("pandas", "frames").concat(frames)
