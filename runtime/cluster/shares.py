"""Examples dealt out to the workers, each of which gets one share of consecutive ones.

Files and Dask partitions lie end to end on a line, by their sizes, and the line is cut evenly. A worker reads all that
its stretch touches, and keeps its fraction of the examples of a source that is cut. What is in this process's memory
is read here.
"""

from __future__ import annotations

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fgc.base import files
from fgc.base.arrays import Integers
from fgc.base.errors import DataError, OptionError
from fgc.compiler.batch import Batch
from fgc.compiler.schema import Domains, Schema
from fgc.runtime import data
from fgc.runtime.cluster import partitions
from fgc.runtime.cluster.partitions import Origin
from fgc.runtime.cluster.workers import Future, Workers
from fgc.runtime.core.reading import ReadOptions
from fgc.runtime.data.sources import is_path, listed, matches

_RUNS = 16  # of files that are read together, for each worker
_SLACK = 0.1  # of a share: a cut that near the end of a source moves there


class Share(NamedTuple):
    batch: Batch
    grown: Batch  # the same examples, over domains that hold the unseen labels too


@dataclass(frozen=True)
class Reading:
    """The arguments of `data.read`."""

    schema: Schema
    domains: Domains
    sizes: Mapping[str, int]
    options: Mapping[str, Any]
    grow: bool = False

    def __call__(self, source: Any) -> Share:
        shard = source if isinstance(source, data.Shard) else data.Shard(source, {})
        read = partial(data.read, self.schema, *shard, domains=self.domains, sizes=self.sizes, **self.options)
        batch = read(grow=self.grow)
        return Share(batch, read(grow=True) if batch.unseen else batch)


@dataclass(frozen=True, eq=False)
class Shares:
    """All that the driver knows of the examples. No share is empty."""

    workers: Workers
    held: list[Future]  # each of a `Share`
    counts: list[int]
    domains: Domains  # with every label that was found
    unseen: Mapping[str, Mapping[str, int]]

    @staticmethod
    def of(workers: Workers, reading: Reading, sources: Any) -> Shares:
        held = _dealt(workers, reading, sources)
        found = [(share, *facts) for share, facts in zip(held, workers.ask(_facts, held), strict=True) if facts]
        held, counts, domains, each = map(list, zip(*found, strict=True))
        unseen: dict[str, Counter[str]] = {}
        for name, labels in (item for own in each for item in own.items()):
            unseen.setdefault(name, Counter()).update(labels)
        return Shares(workers, held, counts, data.united(domains), {name: dict(unseen[name]) for name in unseen})


def _facts(share: Share | None) -> tuple[Any, ...] | None:
    return share and (share.batch.count, share.grown.domains, share.batch.unseen)


def _dealt(workers: Workers, reading: Reading, sources: Any) -> list[Future]:
    origins: Sequence[Origin | None]
    if partitions.are_dask(sources):
        if ReadOptions.of(**reading.options).regroup:
            hint = "sort the frame by the column to group by, and leave `regroup` out"
            raise OptionError("`regroup` cannot move rows between the partitions of a Dask collection", hint=hint)
        futures, origins, sizes = partitions.computed(workers, reading.schema, sources)
    else:
        sources = sources if isinstance(sources, Batch) else listed(sources)
        if not (shards := _files(reading, sources, _RUNS * len(workers))):
            whole, ends = reading(sources), np.linspace(0, 1, len(workers) + 1)
            return [workers.send(_fraction(whole, *ends[k : k + 2]), k) for k in range(len(workers))]
        for path in (path for shard in shards for path in _paths(shard)):
            for file in matches(path) or [path]:
                files.note_input(file)  # which only the workers open
        futures, origins = [workers.send(_absolute(shard)) for shard in shards], [None] * len(shards)
        sizes = [1 + sum(os.path.getsize(path) for path in _paths(shard) if os.path.isfile(path)) for shard in shards]
    held = []
    for number, stretch in enumerate(stretches(sizes, len(workers))):
        read = partial(_read, reading, [(origins[k], begin, end) for k, begin, end in stretch])
        held.append(workers.start(number, read, *(futures[k] for k, _, _ in stretch)))
    return held


def stretches(sizes: Sequence[int], count: int) -> Iterator[list[tuple[int, float, float]]]:
    """For each of `count` shares: (a source's number, the fractions of it at which the share begins and ends)."""
    ends = np.cumsum([0, *sizes], dtype=np.float64)
    cuts = np.linspace(0, ends[-1], count + 1)
    nearest = ends[abs(ends - cuts[:, None]).argmin(axis=1)]
    cuts = np.where(abs(nearest - cuts) < _SLACK * cuts[1], nearest, cuts)
    fractions = ((cuts[:, None] - ends[:-1]) / np.diff(ends)).clip(0, 1)
    for begins, stops in zip(fractions[:-1].tolist(), fractions[1:].tolist(), strict=True):
        yield [(k, begin, end) for k, (begin, end) in enumerate(zip(begins, stops, strict=True)) if begin < end]


def _files(reading: Reading, sources: Any, most: int) -> list[data.Shard]:
    """The shards, if the sources are nothing but files."""
    if isinstance(sources, Batch):
        return []
    shards = data.shards(reading.schema, sources, most=most, **reading.options)
    return shards if all(_paths(shard) and all(map(is_path, _paths(shard))) for shard in shards) else []


def _paths(shard: data.Shard) -> list[Any]:
    return [path for paths in (shard.sources, *shard.named.values()) for path in listed(paths)]


def _absolute(shard: data.Shard) -> data.Shard:
    """A worker has a current folder of its own."""

    def absolute(paths: Any) -> list[Path]:
        here = os.getcwd()
        return [Path(glob.escape(here) if matches(path) else here, path) for path in listed(paths)]

    return data.Shard(absolute(shard.sources), {name: absolute(paths) for name, paths in shard.named.items()})


def _read(reading: Reading, stretch: Sequence[tuple[Origin | None, float, float]], *sources: Any) -> Share | None:
    each = zip(stretch, sources, strict=True)
    pieces = [piece for (origin, *ends), source in each if (piece := _fraction(_one(reading, source, origin), *ends))]
    if len(pieces) < 2:
        return pieces[0] if pieces else None
    batch = data.join(reading.schema, [piece.batch for piece in pieces])
    return Share(batch, data.join(reading.schema, [piece.grown for piece in pieces]) if batch.unseen else batch)


def _one(reading: Reading, source: Any, origin: Origin | None) -> Share:
    """A file names itself in messages; a partition needs its origin."""
    if origin is None:
        return reading(source)
    try:
        share = reading(source)
    except DataError as error:
        raise origin.placed(error) from None
    return _both(share, lambda batch: replace(batch, place=partial(origin.place, batch.place)))


def _fraction(share: Share, begin: float, end: float) -> Share | None:
    """The source's unseen labels are counted with its first example."""
    count, unseen = share.batch.count, share.batch.unseen
    numbers: Integers = np.arange(round(begin * count), round(end * count))
    if len(numbers) in (0, count):
        return share if len(numbers) else None
    if numbers[0]:
        share = share._replace(
            batch=replace(share.batch, unseen={name: dict.fromkeys(unseen[name], 0) for name in unseen})
        )
    return _both(share, lambda batch: batch.take(numbers))


def _both(share: Share, change: Callable[[Batch], Batch]) -> Share:
    batch = change(share.batch)
    return Share(batch, change(share.grown) if batch.unseen else batch)
